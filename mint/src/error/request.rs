//! Reasons for which a request of a client or a peer is rejected outside the ledger rules.

use counterfoil_shard::ShardErrorKind;
use counterfoil_verify::{
    Hash,
    shard::{EpochNumber, InsufficientSignatures},
};

/// Why a request was rejected.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("the capability was minted by shard {minting_shard:?}, not by {requested_shard:?}")]
    WrongShard { minting_shard: String, requested_shard: String },
    #[error("the attempt id is invalid")]
    InvalidAttemptId(#[source] counterfoil_verify::Error),
    #[error("the redemption is not signed by the holder; only {holder} can redeem the capability")]
    OtherHolder { holder: String },
    #[error("request {request_id} asks for a signature, not a capability; send it to /v1/pipe/send")]
    NotCapabilityRequest { request_id: Hash },
    #[error("purpose {purpose} is in shadow mode; {remedy}. Trace: {request_id}")]
    Shadowed { purpose: String, remedy: &'static str, request_id: Hash },
    /// A guard of the signer failed.
    #[error("{guard}: {cause}; {remedy}. Trace: {request_id}")]
    Refused { guard: String, cause: String, remedy: &'static str, request_id: Hash },
    #[error("the acknowledgement of request {request_id} is not signed by the requester's key")]
    UnsignedAck { request_id: Hash },
    /// Too few owners signed a directive.
    #[error("owner-arm")]
    UnsignedDirective(#[source] InsufficientSignatures),
    #[error("a probe must be an entry of an epoch before {current_epoch}, but is of epoch {probe_epoch}")]
    ProbeNotStale { probe_epoch: EpochNumber, current_epoch: EpochNumber },
    #[error("purpose {purpose} has been dropped from the register")]
    PurposeDropped { purpose: String },
    #[error("this replica has no final entry about request {request_id}; most throttled requests are only counted")]
    TraceNotFound { request_id: Hash },

    #[error("the replica is already handling {limit} requests from its peers; try again shortly")]
    TooManyPeerRequests { limit: usize },
    #[error("the shard's next batch is full; try again shortly")]
    BatchFull,
    #[error("the signing queue is full ({limit} requests in flight); send a new request")]
    SigningQueueFull { limit: usize },
    #[error("the state of request {request_id} changed while the key store was signing it")]
    ChangedWhileSigning { request_id: Hash },
    #[error("the key of requester {requester} was replaced while the key store was signing; send a new request")]
    RequesterKeyReplaced { requester: String },

    #[error("a freeze must be signed by one of the present owners")]
    UnauthorizedFreeze,
    #[error("the calling replica may not send this {request_name} request to shard {shard}, epoch {epoch}")]
    UnauthorizedPeer { request_name: &'static str, shard: String, epoch: EpochNumber },
    #[error("replica {caller} may not fetch keys of shard {shard}: the epoch record does not name it as a minter")]
    UnauthorizedKeyFetch { caller: String, shard: String },
    #[error("the batch that follows entry {base_size} does not lead to the checkpoint to be signed")]
    CheckpointMismatch { base_size: u64 },
}

impl RequestError {
    pub(super) fn kind(&self) -> ShardErrorKind {
        match self {
            Self::WrongShard { .. } => ShardErrorKind::WrongShard,
            Self::OtherHolder { .. } => ShardErrorKind::OtherHolder,
            Self::Shadowed { .. } => ShardErrorKind::Shadowed,
            Self::Refused { .. } => ShardErrorKind::Refused,
            Self::PurposeDropped { .. } | Self::TraceNotFound { .. } => ShardErrorKind::NotFound,
            Self::InvalidAttemptId(_)
            | Self::NotCapabilityRequest { .. }
            | Self::ProbeNotStale { .. }
            | Self::CheckpointMismatch { .. } => ShardErrorKind::InvalidRequest,
            Self::UnsignedAck { .. }
            | Self::UnsignedDirective(_)
            | Self::UnauthorizedFreeze
            | Self::UnauthorizedPeer { .. }
            | Self::UnauthorizedKeyFetch { .. } => ShardErrorKind::Forbidden,
            Self::TooManyPeerRequests { .. }
            | Self::BatchFull
            | Self::SigningQueueFull { .. }
            | Self::ChangedWhileSigning { .. }
            | Self::RequesterKeyReplaced { .. } => ShardErrorKind::Overloaded,
        }
    }
}
