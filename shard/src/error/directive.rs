//! Errors from applying an owner directive.

use counterfoil_verify::{Hash, shard::InsufficientSignatures};

use super::ShardErrorKind;
use crate::{
    limits::{MAX_FORMER_KEYS, MAX_POLICIES, MAX_PURPOSE_RECORDS, MAX_REQUESTER_RECORDS},
    register::RegisterParseError,
    stored_text::Guard,
};

/// The reason why the signer rejects a directive.
#[derive(Debug, Clone, thiserror::Error)]
pub enum DirectiveError {
    #[error("record {record} is not a directive")]
    NotADirective { record: Hash },
    #[error("the directive is for shard {actual:?}, not for shard {expected:?}")]
    WrongShard { actual: String, expected: String },
    #[error("{}: the directive is not authorized", Guard::OwnerArm)]
    Unauthorized(#[source] InsufficientSignatures),
    #[error(
        "the directive was proposed at directive count {proposed_at}, and the count is now {current_count}: the signer \
         has changed since, or has followed it already; propose it again"
    )]
    Outdated { proposed_at: u64, current_count: u64 },
    #[error("the signer does not apply a freeze directive; use `counterfoil ceremony propose`")]
    UnexpectedFreeze,

    #[error("the register has no purpose {purpose:?}")]
    UnknownPurpose { purpose: String },
    #[error("purpose {purpose} is killed; run `counterfoil signer lift` first, which puts it in shadow mode")]
    PurposeKilled { purpose: String },
    #[error("purpose {purpose} is already killed")]
    AlreadyKilled { purpose: String },
    #[error("purpose {purpose} is not killed")]
    NotKilled { purpose: String },
    #[error(
        "{}: {purpose} is a money purpose, so arming it requires the owners' `go` in the register",
        Guard::SignOwnerGo
    )]
    MissingOwnerApproval { purpose: String },
    #[error("no suspended requester is named {requester:?}")]
    NotSuspended { requester: String },
    #[error("no held request has id {id}; `counterfoil signer show` lists the held requests")]
    NotHeld { id: Hash },
    #[error("the policy's name is invalid")]
    InvalidPolicyName(#[source] Box<counterfoil_verify::Error>),
    #[error("cannot add policy {name}: a shard stores at most {MAX_POLICIES} policies")]
    TooManyPolicies { name: String },

    #[error(transparent)]
    InvalidRegister(Box<RegisterParseError>),
    #[error("the `kind` and `origin` of purpose {purpose} cannot change; add another purpose")]
    PurposeRedefined { purpose: String },
    #[error(
        "purpose {purpose} is armed; put it in shadow mode before you remove it, change its `key` or remove its `go`"
    )]
    PurposeArmed { purpose: String },
    #[error("purpose {purpose} has reached its limit of {MAX_FORMER_KEYS} former keys; add another purpose")]
    TooManyFormerKeys { purpose: String },
    #[error("purpose {purpose} is permanently retired; choose another name")]
    PurposeRetired { purpose: String },
    #[error("requester {requester} is permanently retired; create a key with another name")]
    RequesterRetired { requester: String },
    #[error(
        "the shard would have {requester_count} requesters and {purpose_count} purposes, including retired ones, and \
         the limits are {MAX_REQUESTER_RECORDS} and {MAX_PURPOSE_RECORDS}; use another shard"
    )]
    TooManyRecords { requester_count: usize, purpose_count: usize },
}

impl DirectiveError {
    pub(super) fn kind(&self) -> ShardErrorKind {
        match self {
            Self::NotADirective { .. }
            | Self::UnexpectedFreeze
            | Self::InvalidPolicyName(_)
            | Self::InvalidRegister(_) => ShardErrorKind::InvalidRequest,
            Self::WrongShard { .. } => ShardErrorKind::WrongShard,
            Self::Unauthorized(_) => ShardErrorKind::Forbidden,
            Self::UnknownPurpose { .. } | Self::NotHeld { .. } => ShardErrorKind::NotFound,
            Self::Outdated { .. }
            | Self::PurposeKilled { .. }
            | Self::AlreadyKilled { .. }
            | Self::NotKilled { .. }
            | Self::MissingOwnerApproval { .. }
            | Self::NotSuspended { .. }
            | Self::TooManyPolicies { .. }
            | Self::PurposeRedefined { .. }
            | Self::PurposeArmed { .. }
            | Self::TooManyFormerKeys { .. }
            | Self::PurposeRetired { .. }
            | Self::RequesterRetired { .. }
            | Self::TooManyRecords { .. } => ShardErrorKind::Refused,
        }
    }
}
