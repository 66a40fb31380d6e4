//! The stable classification of shard errors.

use serde::{Deserialize, Serialize};

/// The class of a shard error, which determines the error code that a client receives.
///
/// Peers exchange this type, by position in postcard and by name in JSON. Do not add, remove, reorder or rename a
/// variant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ShardErrorKind {
    /// The capability has already been redeemed.
    Spent,
    /// The capability has expired.
    Expired,
    /// The capability is for another request digest.
    OtherRequest,
    /// The capability's holder did not sign the redemption.
    OtherHolder,
    /// The capability, request or directive names another shard.
    WrongShard,
    /// The epoch is not the shard's current epoch.
    StaleEpoch,
    /// The fencing token or the epoch record is not current.
    StaleToken,
    /// The shard did not mint the capability.
    UnknownCapability,
    /// A ceremony has frozen the shard.
    Frozen,
    /// Several epoch records tie.
    Contested,
    /// A majority of the group is unreachable.
    NoMajority,
    /// The feed has forked or is invalid, or the epoch record has lapsed. Recovery requires a ceremony.
    Stopped,
    /// A queue or table is full.
    #[serde(rename = "Busy")]
    Overloaded,
    /// Admission denied the request, and a later request may succeed.
    Throttled,
    /// Admission denied the request for a reason that waiting does not resolve.
    NotAdmitted,
    /// A rule, a mode or the key store refused a sign request or a directive.
    Refused,
    /// The purpose is in shadow mode, so nothing was signed.
    Shadowed,
    /// A precondition of a ceremony is not met.
    Blocked,
    /// The sender or signer is not authorized.
    Forbidden,
    /// The shard, purpose or request does not exist.
    NotFound,
    /// The input is malformed.
    #[serde(rename = "Invalid")]
    InvalidRequest,
}

impl ShardErrorKind {
    /// Returns true if a mint or redemption that fails with this kind is logged as a decision. The kinds that a flood
    /// of requests can cause are only counted.
    pub fn is_logged_as_decision(self) -> bool {
        !matches!(
            self,
            Self::Overloaded
                | Self::Throttled
                | Self::NotAdmitted
                | Self::Shadowed
                | Self::NotFound
                | Self::InvalidRequest
        )
    }
}
