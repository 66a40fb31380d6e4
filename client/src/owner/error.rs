//! The error type of owner operations.

use counterfoil_api::ShardState;
use counterfoil_verify::{
    self as verify, Hash, VerifierKey,
    leaf::Time,
    roster::MAX_WITNESSES,
    shard::{EpochNumber, FencingToken},
};

use crate::{Error, ErrorKind};

/// The result of an owner operation.
pub type Result<T, E = OwnerError> = std::result::Result<T, E>;

/// Why an owner operation failed. A message does not repeat its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message describes it and its fields")]
pub enum OwnerError {
    /// A request failed, or an argument is invalid.
    #[error(transparent)]
    Client(#[from] Error),
    /// The roster's rules do not allow the record, or one of its signatures.
    #[error(transparent)]
    RecordRejected(verify::Error),
    #[error("the proposal has been changed since {signer} signed it; ask for the file again")]
    ProposalAltered { signer: String },

    #[error("{name} is already a member; choose another name, or retire it first")]
    AlreadyMember { name: String },
    #[error("the cluster already has {MAX_WITNESSES} witnesses, which is the maximum")]
    TooManyWitnesses,
    #[error("no replica or outside witness has the name or key {name:?}")]
    MemberNotFound { name: String },
    #[error("several members are named {name:?}; give one of the keys {}", format_keys(.keys))]
    AmbiguousMember { name: String, keys: Vec<VerifierKey> },
    #[error("the replica {replica} responded with something other than the rotation of its own key")]
    UnexpectedRotation { replica: String },

    #[error("with two owners every change needs both, so without a recovery key one lost key would lock everyone out")]
    RecoveryKeyRequired,
    #[error("no owner has the name or key {name:?}")]
    OwnerNotFound { name: String },
    #[error("several owners are named {name:?}; give the public key")]
    AmbiguousOwner { name: String },
    #[error("{name} is the last owner; add another first")]
    LastOwner { name: String },

    #[error("the shard {shard} has no current epoch")]
    NoCurrentEpoch { shard: String },
    #[error("the signing key is not the key of an owner whom the record of the shard {shard} names")]
    NotDirectiveSigner { shard: String },
    #[error("the replica planned an epoch of the shard {shard} whose {field} differs from the request")]
    UnexpectedPlan { shard: String, field: &'static str },
    #[error("the shard {shard} is {state}")]
    ShardNotActive { shard: String, state: ShardState },
    #[error("no batch of the shard {shard} has a quarantine verdict to review")]
    NoQuarantineVerdict { shard: String },
    #[error("the {replica_count} replicas have not converged")]
    NotConverged { replica_count: usize },

    #[error("the record {record} is not a ceremony's record")]
    NotCeremonyRecord { record: Hash },
    #[error("it is a record of the shard {actual}, not of {expected}")]
    OtherShard { expected: String, actual: String },
    /// `records` are the tied epoch records, one of which the ceremony must keep.
    #[error("the shard {shard} is contested between {} records", .records.len())]
    ShardContested { shard: String, records: Vec<Hash> },
    #[error("a ceremony takes the keys of two distinct owners")]
    TwoOwnersRequired,
    #[error("the key {signer} has signed the record already; a ceremony takes two distinct owners")]
    AlreadySigned { signer: String },
    #[error("the coordinator's signature is invalid, so the record has been changed; ask for the file again")]
    CeremonyRecordAltered,
    #[error("{signer} is not the key of an owner whom the record names")]
    NotCeremonySigner { signer: String },
    #[error("epoch {epoch} and token {token} are not the record's values, so it was not signed")]
    ReadBackMismatch { epoch: EpochNumber, token: FencingToken },
    /// [`CeremonyParticipants::read_back`](super::CeremonyParticipants::read_back) failed.
    #[error(transparent)]
    ReadBackFailed(std::io::Error),
    #[error("the ceremony of {time} had this reason; a new one needs another")]
    ReasonReused { time: Time },
    #[error("the higher record {current_record} has superseded it")]
    Superseded { current_record: Hash },
    /// The witness did not sign after the coordinator had frozen the shard.
    #[error("the shard {shard} is frozen until a ceremony ends, so run this again")]
    ShardLeftFrozen { shard: String, source: Box<OwnerError> },
    #[error(
        "the epoch is bumped to {epoch}, but its post-check has not passed \
         (run this again to finish it, or with another reason for a new ceremony)"
    )]
    PostCheckIncomplete { epoch: EpochNumber, source: Box<OwnerError> },

    #[error("an erasure needs a reason of 1 to {max_bytes} bytes")]
    InvalidErasureReason { max_bytes: usize },
    #[error("an erasure needs at least one filter")]
    EmptyErasureQuery,
    #[error("the confirmation is not a value that a dry run returned")]
    InvalidConfirmation,
    #[error("these are not the filters of the dry run that is being confirmed")]
    ConfirmationMismatch,
    #[error("no such receipt is on this replica; it may have been erased already")]
    ReceiptNotFound,
}

impl OwnerError {
    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Client(error) => error.kind(),
            Self::ShardLeftFrozen { source, .. } | Self::PostCheckIncomplete { source, .. } => source.kind(),
            Self::ProposalAltered { .. } | Self::UnexpectedRotation { .. } | Self::UnexpectedPlan { .. } => {
                ErrorKind::VerificationFailed
            }
            Self::AmbiguousMember { .. }
            | Self::AmbiguousOwner { .. }
            | Self::RecoveryKeyRequired
            | Self::NotCeremonyRecord { .. }
            | Self::ReadBackFailed(_)
            | Self::InvalidErasureReason { .. }
            | Self::EmptyErasureQuery
            | Self::InvalidConfirmation
            | Self::ConfirmationMismatch => ErrorKind::InvalidInput,
            Self::MemberNotFound { .. }
            | Self::OwnerNotFound { .. }
            | Self::NoQuarantineVerdict { .. }
            | Self::ReceiptNotFound => ErrorKind::NotFound,
            Self::ShardNotActive { .. } | Self::NotConverged { .. } => ErrorKind::Unavailable,
            Self::RecordRejected(_)
            | Self::AlreadyMember { .. }
            | Self::TooManyWitnesses
            | Self::LastOwner { .. }
            | Self::NoCurrentEpoch { .. }
            | Self::NotDirectiveSigner { .. }
            | Self::OtherShard { .. }
            | Self::ShardContested { .. }
            | Self::TwoOwnersRequired
            | Self::AlreadySigned { .. }
            | Self::CeremonyRecordAltered
            | Self::NotCeremonySigner { .. }
            | Self::ReadBackMismatch { .. }
            | Self::ReasonReused { .. }
            | Self::Superseded { .. } => ErrorKind::Refused,
        }
    }
}

impl From<verify::Error> for OwnerError {
    fn from(error: verify::Error) -> Self {
        Self::Client(error.into())
    }
}

fn format_keys(keys: &[VerifierKey]) -> String {
    keys.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
