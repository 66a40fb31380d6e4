//! Errors from redeeming a capability and from replaying a feed.

use std::sync::Arc;

use counterfoil_verify::{Hash, leaf::Time, shard::FencingToken};

use super::ShardErrorKind;

/// The reason why a capability cannot be redeemed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RedemptionError {
    #[error("the capability was minted by shard {actual:?}, not by shard {expected:?}")]
    WrongShard { actual: String, expected: String },
    #[error("the capability was minted under epoch record {record}, which lost to another record of the same epoch")]
    OverruledRecord { record: Hash },
    #[error("the capability is for request {granted}, not for {presented}")]
    OtherRequest { granted: Hash, presented: Hash },
    #[error("the capability expired at {expires}")]
    Expired { expires: Time },
    #[error("the capability with nonce {nonce} has been redeemed already")]
    Spent { nonce: Hash },
    #[error(
        "the capability was minted under fencing token {token}, before the shard's only replica last started; the \
         current token is {current_token}"
    )]
    MintedBeforeRestart { token: FencingToken, current_token: FencingToken },
    #[error("this shard minted no capability that matches the one with nonce {nonce}")]
    UnknownCapability { nonce: Hash },
}

impl RedemptionError {
    pub(super) fn kind(&self) -> ShardErrorKind {
        match self {
            Self::WrongShard { .. } => ShardErrorKind::WrongShard,
            Self::OverruledRecord { .. } | Self::MintedBeforeRestart { .. } => ShardErrorKind::StaleToken,
            Self::OtherRequest { .. } => ShardErrorKind::OtherRequest,
            Self::Expired { .. } => ShardErrorKind::Expired,
            Self::Spent { .. } => ShardErrorKind::Spent,
            Self::UnknownCapability { .. } => ShardErrorKind::UnknownCapability,
        }
    }
}

/// A defect in an entry that a correct minter would not write. `index` is the entry's index in the epoch's feed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ReplayError {
    #[error("entry {index} is not a valid shard entry")]
    MalformedEntry { index: u64, source: Arc<serde_json::Error> },
    #[error("entry {index} has time {time}, which is before the shard clock, {clock}")]
    TimeBeforeClock { index: u64, time: Time, clock: Time },
    #[error("entry {index} has batch {actual}, expected {current_batch} or {index}")]
    InvalidBatch { index: u64, actual: u64, current_batch: u64 },
    #[error("entry {index} is invalid: entry 0, and no other entry, must be an `open` event")]
    MisplacedOpen { index: u64 },
    #[error("the state in the `open` event does not match the epoch record: its hash is {}, expected {}",
        format_optional_hash(.actual), format_optional_hash(.expected))]
    HandoverMismatch { actual: Option<Hash>, expected: Option<Hash> },
    #[error("the state in the `open` event is not a valid signer state")]
    MalformedHandover { source: Arc<serde_json::Error> },
    #[error("entry {index} requires a signature, but its `signing` field has no key store outcome")]
    MissingSigningOutcome { index: u64 },
    /// `field` is a dotted path such as `trace.cause`. `logged` and `expected` are JSON, and may be truncated.
    #[error("entry {index} does not match the replayed result: field {field} is {logged}, expected {expected}")]
    FieldMismatch { index: u64, field: String, logged: String, expected: String },
    #[error("entry {index} has leaf kind {logged:?}, expected {expected:?}")]
    KindMismatch { index: u64, logged: String, expected: &'static str },
    #[error("the subject at the start of entry {index} is {}, expected {}",
        format_optional_hash(.logged), format_optional_hash(.expected))]
    SubjectMismatch { index: u64, logged: Option<Hash>, expected: Option<Hash> },
}

fn format_optional_hash(hash: &Option<Hash>) -> String {
    hash.map_or_else(|| "none".into(), |hash| hash.to_string())
}
