//! Sending and receiving lines of JSON on a broker's Unix socket.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use counterfoil_client::ErrorKind;
use counterfoil_verify::broker::Status;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use crate::{
    protocol::Reply,
    request::{MAX_REQUEST_BYTES, MAX_REQUEST_KIBIBYTES},
};

/// Limit on a line that the broker reads. A ticket has the largest request and a capability.
pub(crate) const MAX_CALL_BYTES: usize = 2 * MAX_REQUEST_BYTES;
/// Limit on a line that an agent reads: the largest result, with every byte escaped.
const MAX_REPLY_BYTES: usize = 256 << 20;
/// How long the peer may take to read a line.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a connection cannot be opened, or a line cannot be parsed.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("cannot reach a broker at {}: {source}; check that it is running", .path.display())]
    Connect { path: PathBuf, source: io::Error },
    #[error("the line is over {limit} bytes; a request may have {MAX_REQUEST_KIBIBYTES} KiB, so send it in parts")]
    LineTooLong { limit: usize },
    #[error("the line is not a valid message: {0}")]
    Malformed(#[from] serde_json::Error),
}

impl ConnectionError {
    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Connect { .. } => ErrorKind::Unavailable,
            Self::LineTooLong { .. } | Self::Malformed(_) => ErrorKind::InvalidInput,
        }
    }
}

/// Either end of a connection to a broker's socket.
pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub(crate) fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    /// Connects to the broker that listens on the socket at `path`.
    pub async fn connect(path: &Path) -> Result<Self, ConnectionError> {
        match UnixStream::connect(path).await {
            Ok(stream) => Ok(Self::new(stream)),
            Err(source) => Err(ConnectionError::Connect { path: path.into(), source }),
        }
    }

    /// Sends `call`, and returns its last reply or its `dispatched` reply. Earlier replies go to `on_progress`.
    ///
    /// The result has the request's digest if any reply had it, even if the connection then fails.
    pub async fn send_call(&mut self, call: &impl Serialize, mut on_progress: impl FnMut(&Reply)) -> Reply {
        // A broker that rejects a call may disconnect before all of it is sent. Its reply can still be read.
        let _ = self.send(call).await;
        let mut digest = None;
        loop {
            let reply = self.read_reply().await;
            digest = reply.request.or(digest);
            if !reply.more || reply.status == Status::Dispatched {
                return Reply { request: digest, ..reply };
            }
            on_progress(&reply);
        }
    }

    /// Ends a lease, and waits until the broker has revoked its login.
    pub async fn release_lease(mut self) -> Reply {
        let _ = self.0.shutdown().await;
        self.read_reply().await
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        // A `RawValue` may have newlines between its tokens.
        for byte in &mut line {
            if *byte == b'\n' {
                *byte = b' ';
            }
        }
        line.push(b'\n');
        tokio::time::timeout(WRITE_TIMEOUT, self.0.write_all(&line)).await?
    }

    /// Reads and parses a line of at most `limit` bytes. Returns `None` once the peer has disconnected.
    pub(crate) async fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> Option<Result<T, ConnectionError>> {
        let mut line = Vec::new();
        (&mut self.0).take(limit as u64 + 1).read_until(b'\n', &mut line).await.ok()?;
        if line.len() > limit {
            return Some(Err(ConnectionError::LineTooLong { limit }));
        }
        line.ends_with(b"\n").then(|| Ok(serde_json::from_slice(&line)?))
    }

    /// Waits until the peer disconnects, or sends data while it should be waiting for a reply.
    pub(crate) async fn wait_closed(&mut self) {
        let _ = self.0.fill_buf().await;
    }

    /// Reads the next reply. If there is none, the request may have been executed, so the status is `Unknown`.
    async fn read_reply(&mut self) -> Reply {
        match self.receive(MAX_REPLY_BYTES).await {
            Some(Ok(reply)) => reply,
            Some(Err(error)) => Reply::new(Status::Unknown, format_args!("cannot read the broker's reply: {error}")),
            None => Reply::new(
                Status::Unknown,
                "the broker closed the connection; check the request's status before sending it again",
            ),
        }
    }
}

/// Makes one call on a new connection to the socket at `path`. See [`Connection::send_call`].
pub async fn call_broker(path: &Path, call: &impl Serialize, on_progress: impl FnMut(&Reply)) -> Reply {
    match Connection::connect(path).await {
        Ok(mut connection) => connection.send_call(call, on_progress).await,
        Err(error) => Reply::new(Status::NotRun, error),
    }
}

#[cfg(test)]
mod tests {
    use counterfoil_verify::Hash;

    use super::*;
    use crate::protocol::Call;

    fn create_connection_pair() -> (Connection, Connection) {
        let (agent, broker) = UnixStream::pair().unwrap();
        (Connection::new(agent), Connection::new(broker))
    }

    #[tokio::test]
    async fn a_lost_connection_gives_an_unknown_status_with_the_digest() {
        let (mut agent, mut broker) = create_connection_pair();
        let digest = Some(Hash([7; 32]));
        broker.send(&Reply { status: Status::Allowed, more: true, request: digest, ..Reply::default() }).await.unwrap();
        drop(broker);
        let mut progress = Vec::new();
        let reply = agent.send_call(&Call::Scopes {}, |reply| progress.push(reply.status)).await;
        assert_eq!(progress, [Status::Allowed]);
        assert_eq!(reply.status, Status::Unknown);
        assert_eq!(reply.request, digest);
    }

    #[tokio::test]
    async fn a_line_over_the_limit_is_rejected() {
        let (mut agent, mut broker) = create_connection_pair();
        agent.send(&"1234567").await.unwrap();
        agent.send(&"12345678").await.unwrap();
        assert!(matches!(broker.receive::<String>(10).await, Some(Ok(_))));
        assert!(matches!(broker.receive::<String>(10).await, Some(Err(ConnectionError::LineTooLong { limit: 10 }))));
    }
}
