//! The link protocol. An HTTP connection is upgraded and then secured with mutual TLS. Each frame on it is a
//! big-endian `u32` length followed by an encoded [`Message`].

use std::time::Duration;

use counterfoil_gossip::Message;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    time::timeout,
};

use super::error::LinkError;

/// The route that upgrades a connection to a link.
pub const LINK_PATH: &str = "/v1/gossip";
/// The value of the `Upgrade` header, which also versions the messages.
pub const LINK_PROTOCOL: &str = "counterfoil-gossip/1";
/// A running peer sends a digest every gossip round, so a link that is idle for this long is dead.
pub const LINK_TIMEOUT: Duration = Duration::from_secs(5);

/// Encodes `message` as a frame.
pub fn encode_frame(message: &Message) -> Vec<u8> {
    let payload = message.encode();
    [&(payload.len() as u32).to_be_bytes(), payload.as_slice()].concat()
}

/// Reads one frame of at most `max_length` payload bytes, and returns its message and that length.
/// [`LINK_TIMEOUT`] applies to each read, so a large frame may take longer while bytes keep arriving.
pub async fn read_frame(
    stream: &mut (impl AsyncRead + Unpin),
    max_length: usize,
) -> Result<(Message, usize), LinkError> {
    let length = timeout(LINK_TIMEOUT, stream.read_u32()).await?? as usize;
    if length > max_length {
        return Err(LinkError::MessageTooLarge { length, max_length });
    }
    let mut payload = Vec::with_capacity(length);
    let mut payload_stream = stream.take(length as u64);
    while payload.len() < length {
        let read_count = timeout(LINK_TIMEOUT, payload_stream.read_buf(&mut payload)).await??;
        if read_count == 0 {
            return Err(LinkError::MalformedMessage { length });
        }
    }
    let message = Message::decode(&payload).ok_or(LinkError::MalformedMessage { length })?;
    Ok((message, length))
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[tokio::test]
    async fn oversized_and_truncated_frames_are_rejected() {
        let frame = encode_frame(&Message::Shard(b"abc".as_slice().into()));
        assert_matches!(read_frame(&mut &frame[..], 4).await, Err(LinkError::MessageTooLarge { length: 5, .. }));
        assert_matches!(read_frame(&mut &frame[..8], 5).await, Err(LinkError::MalformedMessage { length: 5 }));
    }
}
