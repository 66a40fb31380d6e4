//! Errors found when a member replays a minter's entries.

use counterfoil_shard::{ShardError, ShardErrorKind};

/// How a sequence of entries breaks the ledger rules.
#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("entry {index} has an invalid leaf header or no body")]
    InvalidLeaf { index: u64 },
    #[error("entry {index} is invalid")]
    InvalidEntry { index: u64, source: ShardError },
    #[error("an entry has an invalid signature of its requester or holder")]
    InvalidSignature,
}

impl ReplayError {
    pub(super) fn kind(&self) -> ShardErrorKind {
        match self {
            Self::InvalidEntry { source, .. } => source.kind(),
            Self::InvalidLeaf { .. } | Self::InvalidSignature => ShardErrorKind::InvalidRequest,
        }
    }
}
