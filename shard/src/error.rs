//! The errors that a shard's rules return, grouped by operation.

mod directive;
mod kind;
mod ledger;
mod request;

use counterfoil_verify::{
    Hash,
    shard::{EpochNumber, FencingToken},
};

pub use self::{
    directive::DirectiveError,
    kind::ShardErrorKind,
    ledger::{RedemptionError, ReplayError},
    request::RequestError,
};
use crate::state_machine::MissingFactError;

/// The reason why a shard's rules reject an input. [`Self::kind`] gives its stable classification.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ShardError {
    #[error("epoch {actual} is not the shard's current epoch, {expected}")]
    StaleEpoch { actual: EpochNumber, expected: EpochNumber },
    #[error("fencing token is {actual}, expected {expected}")]
    StaleToken { actual: FencingToken, expected: FencingToken },
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Redemption(#[from] RedemptionError),
    #[error(transparent)]
    Directive(#[from] DirectiveError),
    #[error(transparent)]
    Replay(#[from] ReplayError),
    #[error(transparent)]
    Ceremony(#[from] CeremonyError),
    #[error(transparent)]
    MissingFact(#[from] MissingFactError),
    #[error("the key for purpose {purpose} already signs for the shard or for another purpose; give it its own key")]
    KeyInUse { purpose: String },
    #[error("cannot pin a key for purpose {purpose:?}: the purpose does not exist or already has a key")]
    KeyNotPinnable { purpose: String },
    #[error("cannot lock out requester {requester:?}, which does not exist")]
    LockoutOfUnknownRequester { requester: String },
}

impl ShardError {
    /// Returns the class that determines the client's error code.
    pub fn kind(&self) -> ShardErrorKind {
        match self {
            Self::StaleEpoch { .. } => ShardErrorKind::StaleEpoch,
            Self::StaleToken { .. } => ShardErrorKind::StaleToken,
            Self::Request(error) => error.kind(),
            Self::Redemption(error) => error.kind(),
            Self::Directive(error) => error.kind(),
            Self::Ceremony(CeremonyError::NoMajority) => ShardErrorKind::NoMajority,
            Self::Ceremony(_) => ShardErrorKind::Blocked,
            Self::KeyInUse { .. } | Self::KeyNotPinnable { .. } => ShardErrorKind::Refused,
            Self::Replay(_) | Self::MissingFact(_) | Self::LockoutOfUnknownRequester { .. } => {
                ShardErrorKind::InvalidRequest
            }
        }
    }
}

/// An unmet precondition of a ceremony.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CeremonyError {
    #[error("superseded batch {batch} has no quarantine verdict, so the epoch was not bumped; try again in a moment")]
    MissingVerdict { batch: Hash },
    #[error("a majority of the group did not freeze; restart its members, or add --force if they are lost")]
    NoMajority,
    #[error("the outbox is not quiesced: minter {minter} is still sending a batch, so the epoch was not bumped")]
    MinterNotDrained { minter: String },
    #[error(
        "the coordinator does not store the batch that ends at entry {size}, so that batch has no verdict and the \
         epoch was not bumped"
    )]
    MissingBatch { size: u64 },
}
