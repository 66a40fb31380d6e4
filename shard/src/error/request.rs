//! Errors from validating, admitting and advancing a sign request.

use counterfoil_verify::Hash;

use super::ShardErrorKind;
use crate::{
    limits::{MAX_DESTINATION_BYTES, MAX_HOLDER_NAME_BYTES, MAX_LIVE_GRANTS, MAX_PENDING_REQUESTS, MAX_PROOF_HASHES},
    stored_text::{RequestState, ThrottleCode},
};

/// The reason why a sign request or an acknowledgement is rejected. A request that a guard refuses is not an error:
/// it gets an entry whose trace names the guard.
#[derive(Debug, Clone, thiserror::Error)]
pub enum RequestError {
    #[error("the request's `{field}` is invalid")]
    InvalidName { field: &'static str, source: Box<counterfoil_verify::Error> },
    #[error(
        "the request's `destination` ({length} bytes) must be 1 to {MAX_DESTINATION_BYTES} bytes of printable text"
    )]
    InvalidDestination { length: usize },
    #[error("the capability's `holder` must be an Ed25519 key with a name of at most {MAX_HOLDER_NAME_BYTES} bytes")]
    InvalidHolder,
    #[error("the capability's `ttl_seconds` is 0, and must be at least 1")]
    ZeroTtl,
    #[error("the checkpoint's `proof` has {hash_count} hashes, and the limit is {MAX_PROOF_HASHES}")]
    ProofTooLong { hash_count: usize },
    #[error("the request's `mac` must be 1 to 4,096 bytes, in base64")]
    InvalidMacInput,
    #[error("the request is for shard {actual:?}, not for shard {expected:?}")]
    WrongShard { actual: String, expected: String },
    #[error("the register does not list requester {requester:?}")]
    UnknownRequester { requester: String },
    /// Admission denied the request. `trace_id` is set if the denial is logged with a trace.
    #[error("{code}: {hint}{}", .trace_id.map(|id| format!(". Trace: {id}")).unwrap_or_default())]
    Denied { code: ThrottleCode, hint: &'static str, trace_id: Option<Hash> },
    /// `code` is `stale` or `replay`.
    #[error("{code}: request {id} is too old or has been received before; send a new request")]
    NotFresh { id: Hash, code: ThrottleCode },
    #[error("the shard has reached its limit of {MAX_LIVE_GRANTS} unexpired capabilities")]
    TooManyGrants,
    #[error("the signer has reached its limit of {MAX_PENDING_REQUESTS} pending requests")]
    TooManyPendingRequests,
    #[error("no result of request {id} is waiting for this requester; the request has ended, or is held")]
    NoPendingResult { id: Hash },
    #[error("request {id} has no enabled transition from state {state}")]
    NoEnabledTransition { id: Hash, state: RequestState },
}

impl RequestError {
    pub(super) fn kind(&self) -> ShardErrorKind {
        match self {
            Self::InvalidName { .. }
            | Self::InvalidDestination { .. }
            | Self::InvalidHolder
            | Self::ZeroTtl
            | Self::ProofTooLong { .. }
            | Self::InvalidMacInput => ShardErrorKind::InvalidRequest,
            Self::WrongShard { .. } => ShardErrorKind::WrongShard,
            Self::UnknownRequester { .. } => ShardErrorKind::Forbidden,
            Self::Denied {
                code: ThrottleCode::UnknownRequester | ThrottleCode::BadSignature | ThrottleCode::Suspended,
                ..
            } => ShardErrorKind::NotAdmitted,
            Self::Denied { .. } | Self::NotFresh { .. } => ShardErrorKind::Throttled,
            Self::TooManyGrants | Self::TooManyPendingRequests => ShardErrorKind::Overloaded,
            Self::NoPendingResult { .. } | Self::NoEnabledTransition { .. } => ShardErrorKind::NotFound,
        }
    }
}
