//! Every name and sentence that the signer stores in a trace. **The wording here must never change.**
//!
//! An entry's trace holds state names, a guard name and a cause. They are stored in the shard's feed, and every member
//! recomputes them on replay and compares them with the stored text, including members that run an earlier release.
//! One changed character therefore stops every shard whose feed contains it. Renaming a variant changes its text too.
//!
//! The text also depends on the `Display` format of [`Time`], which [`StopReason::DestinationHold`] includes.
//! `tests/golden.rs` replays feeds that contain every cause.

use std::fmt;

use counterfoil_verify::leaf::Time;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr, VariantArray};

/// The state of a sign request. Each request reaches exactly one terminal state.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, IntoStaticStr, VariantArray,
)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum RequestState {
    Received,
    Admitted,
    Throttled,
    Checked,
    Held,
    Refused,
    Shadowed,
    Released,
    Delivered,
    Acked,
    Lost,
    Expired,
}

/// The state of a requester, which is a machine or person that the register allows to send requests.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, IntoStaticStr, VariantArray,
)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum RequesterState {
    Registered,
    Probation,
    Active,
    Suspended,
    Retired,
}

/// The state of a purpose's key. Only an armed purpose signs.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, IntoStaticStr, VariantArray,
)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum PurposeState {
    Enrolled,
    Shadow,
    Armed,
    Killed,
    Retired,
}

/// A named check that can refuse or hold a request, or refuse a directive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr, VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum Guard {
    /// The request passed admission.
    SignAdmitted,
    /// The requester may send requests, and still has the key that signed this one.
    SignKnownRequester,
    /// The request is recent, is not a replay, and belongs to this epoch.
    SignFresh,
    /// The request satisfies all of its purpose's rules. A trace names the rule that failed.
    SignRules,
    /// The purpose is armed.
    SignArmed,
    /// A money purpose has the owners' `go`.
    SignOwnerGo,
    /// Enough owners signed the directive.
    OwnerArm,
    /// The purpose exists, and the requester may use it.
    SignPurpose,
    /// The payload is of the purpose's kind.
    SignKind,
    /// The destination is present if it is required, and is allowed.
    SignDestination,
    /// A capability's lifetime is within the purpose's `max_ttl`.
    SignTtl,
    /// A checkpoint extends the last one that was signed.
    SignExtendsOnly,
    /// The key store produced the signature.
    SignKeyStore,
    /// Holds the requests of a requester on probation until an owner releases one for that purpose.
    ProbationHold,
    /// Holds a request for a new destination.
    DestinationHold,
}

/// The reason why admission throttled a request.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, IntoStaticStr, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum ThrottleCode {
    /// The register does not list the requester.
    UnknownRequester,
    /// The requester is suspended or retired.
    Suspended,
    /// The requester's lockout has not ended.
    LockedOut,
    /// The requester's key did not sign the request.
    BadSignature,
    /// The request's time is outside the freshness window, or belongs to an earlier epoch.
    Stale,
    /// The request has been received before.
    Replay,
    /// The purpose is shedding load, and the requester is not active.
    Shield,
    /// The requester's budget is exhausted.
    RequesterBudget,
    /// The purpose's budget is exhausted.
    PurposeBudget,
    /// The budget for all requests is exhausted.
    SignerBudget,
    /// The requester has too many pending requests.
    InboxFull,
    /// The minter or its key store is overloaded.
    Busy,
}

/// The name of the check that stopped a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(untagged)]
pub enum StopCode {
    #[strum(transparent)]
    Guard(Guard),
    #[strum(transparent)]
    Throttle(ThrottleCode),
}

/// The reason why a request is refused or held. Its `Display` text is the trace's `cause`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopReason<'a> {
    Rule(RuleViolation<'a>),
    UnknownPurpose,
    PurposeNotArmed(PurposeState),
    RequesterDisabled(RequesterState),
    RequesterKeyReplaced,
    /// The key store's own message, which the event stores.
    KeyStoreFailure(&'a str),
    /// The request was signed but not sent before its epoch ended.
    EpochEnded,
    /// `destination_hold_until` is set if a destination hold applies too.
    ProbationHold {
        destination_hold_until: Option<Time>,
    },
    DestinationHold {
        until: Time,
    },
}

/// A violation of one of a purpose's rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RuleViolation<'a> {
    PurposeNotAllowed { requester: &'a str, purpose: &'a str },
    WrongKind { purpose: &'a str },
    MissingDestination { purpose: &'a str },
    UnlistedDestination { purpose: &'a str },
    TtlTooLong { purpose: &'a str, max_seconds: u64 },
    NotAppendOnly { conflict: CheckpointConflict, last_size: u64 },
}

/// How a checkpoint fails to extend the last signed checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
pub enum CheckpointConflict {
    /// It is smaller.
    #[strum(to_string = "a rollback")]
    Rollback,
    /// Its consistency proof is invalid.
    #[strum(to_string = "a fork")]
    Fork,
    /// Its consistency proof starts from another size.
    #[strum(to_string = "a gap")]
    Gap,
}

impl StopReason<'_> {
    /// The guard that the trace names.
    pub fn guard(self) -> Guard {
        match self {
            Self::Rule(RuleViolation::PurposeNotAllowed { .. }) | Self::UnknownPurpose => Guard::SignPurpose,
            Self::Rule(RuleViolation::WrongKind { .. }) => Guard::SignKind,
            Self::Rule(RuleViolation::MissingDestination { .. } | RuleViolation::UnlistedDestination { .. }) => {
                Guard::SignDestination
            }
            Self::Rule(RuleViolation::TtlTooLong { .. }) => Guard::SignTtl,
            Self::Rule(RuleViolation::NotAppendOnly { .. }) => Guard::SignExtendsOnly,
            Self::PurposeNotArmed(_) => Guard::SignArmed,
            Self::RequesterDisabled(_) | Self::RequesterKeyReplaced => Guard::SignKnownRequester,
            Self::KeyStoreFailure(_) => Guard::SignKeyStore,
            Self::EpochEnded => Guard::SignFresh,
            Self::ProbationHold { .. } => Guard::ProbationHold,
            Self::DestinationHold { .. } => Guard::DestinationHold,
        }
    }
}

impl fmt::Display for StopReason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Rule(violation) => write!(f, "{violation}"),
            Self::UnknownPurpose => f.write_str("the register has no such purpose"),
            Self::PurposeNotArmed(state) => write!(f, "the purpose is {state}"),
            Self::RequesterDisabled(state) => write!(f, "the requester is {state}"),
            Self::RequesterKeyReplaced => f.write_str("owners have replaced the key that signed it"),
            Self::KeyStoreFailure(message) => f.write_str(message),
            Self::EpochEnded => f.write_str("a ceremony ended its epoch"),
            Self::ProbationHold { destination_hold_until } => {
                f.write_str("a requester on probation has its first request of each purpose held")?;
                match destination_hold_until {
                    Some(until) => write!(f, "; besides, {}", Self::DestinationHold { until }),
                    None => Ok(()),
                }
            }
            Self::DestinationHold { until } => write!(f, "a new destination is held until {until}"),
        }
    }
}

impl fmt::Display for RuleViolation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PurposeNotAllowed { requester, purpose } => {
                write!(f, "the register does not let {requester} ask for {purpose}")
            }
            Self::WrongKind { purpose } => write!(f, "the key of {purpose} does not sign that kind of thing"),
            Self::MissingDestination { purpose } => write!(f, "a request for {purpose} must give its destination"),
            Self::UnlistedDestination { purpose } => {
                write!(f, "the register does not list that destination for {purpose}")
            }
            Self::TtlTooLong { purpose, max_seconds } => {
                write!(f, "a capability of {purpose} lasts at most {max_seconds} s")
            }
            Self::NotAppendOnly { conflict, last_size } => {
                write!(f, "{conflict}: it does not lead on from the last signed, of size {last_size}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;

    /// Asserts that `values` display, serialize and deserialize as the space-separated `expected_names`.
    #[track_caller]
    fn assert_names<T>(values: &[T], expected_names: &str)
    where
        T: fmt::Debug + fmt::Display + PartialEq + Serialize + DeserializeOwned,
    {
        let names: Vec<_> = values.iter().map(T::to_string).collect();
        assert_eq!(names.join(" "), expected_names);
        for (value, name) in values.iter().zip(names) {
            assert_eq!(serde_json::to_value(value).unwrap(), name);
            assert_eq!(serde_json::from_value::<T>(name.into()).unwrap(), *value);
        }
    }

    #[test]
    fn state_names_are_stable() {
        assert_names(
            RequestState::VARIANTS,
            "received admitted throttled checked held refused shadowed released delivered acked lost expired",
        );
        assert_names(RequesterState::VARIANTS, "registered probation active suspended retired");
        assert_names(PurposeState::VARIANTS, "enrolled shadow armed killed retired");
    }

    #[test]
    fn state_names_honor_format_width() {
        assert_eq!(format!("{:<6}|", RequestState::Held), "held  |");
    }

    #[test]
    fn guard_names_are_stable() {
        let codes: Vec<_> = Guard::VARIANTS.iter().copied().map(StopCode::Guard).collect();
        assert_names(
            &codes,
            "sign-admitted sign-known-requester sign-fresh sign-rules sign-armed sign-owner-go owner-arm sign-purpose \
             sign-kind sign-destination sign-ttl sign-extends-only sign-key-store probation-hold destination-hold",
        );
    }

    #[test]
    fn throttle_codes_are_stable() {
        let codes: Vec<_> = ThrottleCode::VARIANTS.iter().copied().map(StopCode::Throttle).collect();
        assert_names(
            &codes,
            "unknown_requester suspended locked_out bad_signature stale replay shield requester_budget purpose_budget \
             signer_budget inbox_full busy",
        );
    }

    #[test]
    fn time_format_in_causes_is_stable() {
        let reason = StopReason::DestinationHold { until: Time(1_800_000_000_000) };
        assert_eq!(reason.to_string(), "a new destination is held until 2027-01-15T08:00:00.000Z");
    }
}
