//! The messages that replicas exchange. Postcard encodes them by position, so the order of variants and fields is
//! part of the peer protocol.

use bytes::Bytes;
use counterfoil_log::{Chunk, CosignedHead};
use counterfoil_verify::{Hash, Head, record::Record};
use serde::{Deserialize, Serialize};

/// Maximum size of an encoded message from a member.
pub const MAX_MESSAGE_BYTES: usize = 24 << 20;
/// Maximum size of a link's first message, whose sender is not yet known to be a member.
pub const MAX_FIRST_MESSAGE_BYTES: usize = 256 << 10;
const MAX_ORIGIN_BYTES: usize = 128;

/// A message on a peer link.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// A member's first message. `boot_id` distinguishes the sending process from a restarted or cloned one.
    Hello { credentials: Vec<Record>, boot_id: Hash },
    /// The first message of a replica that uses an invite.
    Join(Record),
    /// The response to [`Self::Join`], with the roster's records.
    JoinAccepted(Vec<Record>),
    /// The reason why the sender closes the link. If the receiver's key is retired, `records` prove it.
    Rejected { reason: String, records: Vec<Record> },
    /// The hash of the sender's feed summaries.
    Digest(Hash),
    /// A summary of every branch that the sender stores.
    Summary { feeds: Vec<FeedSummary>, is_reply_requested: bool },
    /// A new head of the sender's own feed, for a peer to which it cannot push the entries.
    AdvertiseHead { origin: String, head: Head },
    /// Requests the entries after the largest of `known_heads` that is on the branch of `target_head`.
    FetchRequest { origin: String, target_head: Head, known_heads: Vec<Head>, is_repair: bool },
    /// A chunk of the branch whose head is `tip`. `cosigned_checkpoints` accompany a chunk that ends at `tip`.
    Entries { chunk: Box<Chunk>, tip: Head, cosigned_checkpoints: Vec<CosignedHead>, is_repair: bool },
    /// The response to a [`Self::FetchRequest`] that the sender cannot serve.
    NotFound { origin: String, is_repair: bool },
    /// Cosigned checkpoints of the feed `origin`.
    Cosignatures { origin: String, checkpoints: Vec<CosignedHead> },
    /// A message between a shard's members, or from another replica to its minter. It shares gossip's links, and
    /// gossip ignores it.
    Shard(Bytes),
}

/// The state of one branch of a feed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FeedSummary {
    pub origin: String,
    pub head: Head,
    /// A 64-bit hash of the cosignatures stored for the branch.
    pub cosignature_hash: u64,
}

impl Message {
    /// Encodes the message for a peer link.
    pub fn encode(&self) -> Vec<u8> {
        encode_postcard(self)
    }

    /// Decodes a message. Returns `None` if `bytes` are malformed or hold an oversized origin.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok().filter(Self::has_valid_origin_lengths)
    }

    /// Bounds the origins that a node keeps in memory before it can validate them.
    fn has_valid_origin_lengths(&self) -> bool {
        match self {
            Self::Summary { feeds, .. } => feeds.iter().all(|feed| feed.origin.len() <= MAX_ORIGIN_BYTES),
            Self::AdvertiseHead { origin, .. } => origin.len() <= MAX_ORIGIN_BYTES,
            Self::Entries { chunk, .. } => chunk.origin.len() <= MAX_ORIGIN_BYTES,
            _ => true,
        }
    }
}

pub fn encode_postcard(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("plain data always encodes into a Vec")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_messages_with_origin(length: usize) -> [Message; 2] {
        let origin = "o".repeat(length);
        let summary = FeedSummary { origin: origin.clone(), head: Head::empty(), cosignature_hash: 0 };
        [
            Message::AdvertiseHead { origin, head: Head::empty() },
            Message::Summary { feeds: vec![summary], is_reply_requested: false },
        ]
    }

    #[test]
    fn decode_enforces_origin_length_limit() {
        for message in build_messages_with_origin(MAX_ORIGIN_BYTES) {
            assert_eq!(Message::decode(&message.encode()), Some(message));
        }
        for message in build_messages_with_origin(MAX_ORIGIN_BYTES + 1) {
            assert_eq!(Message::decode(&message.encode()), None);
        }
    }

    #[test]
    fn decode_rejects_truncated_message() {
        let bytes = Message::Digest(Hash([7; 32])).encode();
        for length in 0..bytes.len() {
            assert_eq!(Message::decode(&bytes[..length]), None, "length {length}");
        }
    }
}
