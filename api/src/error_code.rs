//! The stable `code` of a problem document.

use counterfoil_shard::ShardErrorKind;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{ObjectBuilder, RefOr, Schema, Type},
};

/// The cause of a failed request, for programs. The spelling of each code is stable.
#[derive(
    Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumString, strum::EnumIter,
)]
#[serde(into = "String", from = "String")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// A parameter or the body is malformed.
    InvalidRequest,
    /// A receipt in the body is not a valid JSON object.
    InvalidReceipt,
    /// The token is missing, unknown or revoked.
    Unauthenticated,
    /// The token's scope or the signing key does not allow the request.
    Forbidden,
    /// The replica's role, an owner's record or a signer rule refuses the request.
    Refused,
    /// The route or the resource does not exist.
    NotFound,
    /// The route does not accept the method.
    MethodNotAllowed,
    /// The request body did not arrive in time.
    Timeout,
    /// The owners erased the receipt.
    Erased,
    /// The request exceeds a size limit.
    TooLarge,
    /// The route does not accept the content type or encoding.
    UnsupportedMediaType,
    /// A checkpoint is inconsistent with the one that the witness has stored.
    Inconsistent,
    /// The `Idempotency-Key` was used with another request, or the token that it issued has been revoked.
    IdempotencyConflict,
    /// The entry belongs to a superseded batch.
    Quarantined,
    /// A queue or a memory budget is full. The request can be repeated shortly.
    Overloaded,
    /// The disk or the bucket failed.
    Storage,
    /// Stored data is corrupt.
    Damaged,
    /// The replica does not hold the requested heads yet.
    Behind,
    /// The entry is not cosigned by a quorum yet.
    NoQuorum,
    /// The health check failed.
    Unhealthy,
    /// The key store is unreachable or misconfigured, for example with a wrong PIN.
    KeyStore,
    /// A call to etcd failed.
    Etcd,
    /// The feature needs a format level that some replicas have not logged.
    UpgradeRequired,
    /// The capability was redeemed by another attempt.
    Spent,
    /// The capability has expired.
    Expired,
    /// The capability was minted for another request digest.
    OtherRequest,
    /// The redemption is not signed by the capability's holder.
    OtherHolder,
    /// The capability was minted by another shard.
    WrongShard,
    /// The request names an epoch that a ceremony has superseded.
    #[strum(serialize = "REJECT_STALE_EPOCH")]
    StaleEpoch,
    /// The request carries a superseded fencing token.
    StaleToken,
    /// The shard's ledger has no such capability.
    UnknownCapability,
    /// A ceremony has frozen the shard.
    Frozen,
    /// Two epoch records of the shard tie.
    Contested,
    /// A majority of the shard's group is unreachable.
    NoMajority,
    /// The shard's feed has forked or is invalid, so it needs a ceremony.
    Stopped,
    /// The requester exceeded its budget.
    Throttled,
    /// The requester is unknown or suspended, or its signature is invalid.
    NotAdmitted,
    /// The purpose is in shadow mode, so nothing is signed.
    Shadowed,
    /// A precondition of a ceremony does not hold.
    Blocked,
    /// A code that this version does not know, as sent by a newer replica.
    #[strum(default)]
    Unknown(String),
}

impl ErrorCode {
    /// Returns the HTTP status with which a replica sends this code.
    pub fn http_status(&self) -> u16 {
        match self {
            Self::InvalidRequest | Self::InvalidReceipt => 400,
            Self::Unauthenticated => 401,
            Self::Forbidden
            | Self::Refused
            | Self::OtherRequest
            | Self::OtherHolder
            | Self::NotAdmitted
            | Self::Shadowed => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::Timeout => 408,
            Self::Quarantined
            | Self::UpgradeRequired
            | Self::Spent
            | Self::Expired
            | Self::WrongShard
            | Self::StaleEpoch
            | Self::StaleToken
            | Self::UnknownCapability
            | Self::Blocked => 409,
            Self::Erased => 410,
            Self::TooLarge => 413,
            Self::UnsupportedMediaType => 415,
            Self::Inconsistent | Self::IdempotencyConflict => 422,
            Self::Throttled => 429,
            Self::Unknown(_) => 500,
            Self::Overloaded
            | Self::Storage
            | Self::Damaged
            | Self::Behind
            | Self::NoQuorum
            | Self::Unhealthy
            | Self::KeyStore
            | Self::Etcd
            | Self::Frozen
            | Self::Contested
            | Self::NoMajority
            | Self::Stopped => 503,
        }
    }
}

impl PartialSchema for ErrorCode {
    fn schema() -> RefOr<Schema> {
        let known_codes = Self::iter().filter(|code| !matches!(code, Self::Unknown(_))).map(String::from);
        ObjectBuilder::new()
            .schema_type(Type::String)
            .description(Some("The cause of a failed request. Each code is stable, and later versions may add codes."))
            .enum_values(Some(known_codes))
            .into()
    }
}

impl ToSchema for ErrorCode {}

impl From<ShardErrorKind> for ErrorCode {
    fn from(kind: ShardErrorKind) -> Self {
        match kind {
            ShardErrorKind::Spent => Self::Spent,
            ShardErrorKind::Expired => Self::Expired,
            ShardErrorKind::OtherRequest => Self::OtherRequest,
            ShardErrorKind::OtherHolder => Self::OtherHolder,
            ShardErrorKind::WrongShard => Self::WrongShard,
            ShardErrorKind::StaleEpoch => Self::StaleEpoch,
            ShardErrorKind::StaleToken => Self::StaleToken,
            ShardErrorKind::UnknownCapability => Self::UnknownCapability,
            ShardErrorKind::Frozen => Self::Frozen,
            ShardErrorKind::Contested => Self::Contested,
            ShardErrorKind::NoMajority => Self::NoMajority,
            ShardErrorKind::Stopped => Self::Stopped,
            ShardErrorKind::Overloaded => Self::Overloaded,
            ShardErrorKind::Throttled => Self::Throttled,
            ShardErrorKind::NotAdmitted => Self::NotAdmitted,
            ShardErrorKind::Refused => Self::Refused,
            ShardErrorKind::Shadowed => Self::Shadowed,
            ShardErrorKind::Blocked => Self::Blocked,
            ShardErrorKind::Forbidden => Self::Forbidden,
            ShardErrorKind::NotFound => Self::NotFound,
            ShardErrorKind::InvalidRequest => Self::InvalidRequest,
        }
    }
}

impl From<ErrorCode> for String {
    fn from(code: ErrorCode) -> Self {
        code.to_string()
    }
}

impl From<String> for ErrorCode {
    fn from(text: String) -> Self {
        Self::from(text.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_round_trips_through_json() {
        for code in ErrorCode::iter().chain([ErrorCode::Unknown("from_a_later_version".into())]) {
            let json = serde_json::to_string(&code).unwrap();
            assert_eq!(serde_json::from_str::<ErrorCode>(&json).unwrap(), code);
        }
    }
}
