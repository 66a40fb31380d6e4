//! The reasons why a register is invalid.

use super::values::DurationMillis;
use crate::limits::{MAX_ORIGIN_BYTES, MAX_PENDING_REQUESTS, MAX_REGISTER_ESCAPES, MAX_REGISTER_PURPOSES};

/// An error in a register's text. Its message includes that of `cause`.
#[derive(Debug, Clone, thiserror::Error)]
#[error("line {line} of the register: {cause}")]
pub struct RegisterParseError {
    /// The line number, starting at 1.
    pub line: usize,
    pub cause: RegisterError,
}

impl RegisterParseError {
    /// Creates an error for the line of `text` that contains the byte `offset`.
    pub(super) fn new(text: &str, offset: usize, cause: RegisterError) -> Self {
        let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        Self { line, cause }
    }
}

/// The rule that a register violates.
#[derive(Debug, Clone, thiserror::Error)]
pub enum RegisterError {
    #[error("the register is {size} bytes, and the limit is 64 KiB")]
    TooLarge { size: usize },
    #[error("the register has more than {MAX_REGISTER_ESCAPES} quotes, backslashes, tabs and line breaks")]
    TooManyEscapes,
    /// The TOML parser's message for a syntax error, an unknown key or an invalid value.
    #[error("{message}")]
    Toml { message: String },
    #[error("`format` is {actual:?}, and this version reads only {expected:?}")]
    UnsupportedFormat { actual: String, expected: &'static str },
    #[error(transparent)]
    InvalidName(counterfoil_verify::Error),

    #[error("`fresh` is {window}, and must be at most 10m")]
    FreshnessWindowTooLong { window: DurationMillis },
    #[error("`inbox` is {capacity}, and must be from 1 to {MAX_PENDING_REQUESTS}")]
    InvalidInboxCapacity { capacity: usize },
    #[error("`first` is {initial}, and must be at most `max`, which is {max}")]
    InitialLockoutTooLong { initial: DurationMillis, max: DurationMillis },
    #[error("`strikes` is 0, and must be at least 1")]
    ZeroViolationLimit,

    #[error("the register has more than {MAX_REGISTER_PURPOSES} purposes")]
    TooManyPurposes,
    #[error("purpose {purpose} mints capabilities, which the shard's key signs; remove its `key`")]
    CapabilityWithKey { purpose: String },
    #[error("purpose {purpose} signs checkpoints, which require Ed25519; use a file or PKCS#11 key instead of KMS")]
    CheckpointWithKms { purpose: String },
    #[error("purpose {purpose} signs checkpoints, so it needs an `origin`")]
    MissingOrigin { purpose: String },
    #[error("purpose {purpose} does not sign checkpoints; remove its `origin`")]
    UnexpectedOrigin { purpose: String },
    #[error(
        "the `origin` of purpose {purpose} must be 1 to {MAX_ORIGIN_BYTES} bytes with no space or plus sign, and must \
         not start with counterfoil/"
    )]
    InvalidOrigin { purpose: String },
    #[error("the `go` of purpose {purpose} is {approval:?}, but any `go` counts as approval; to deny it, remove `go`")]
    NegativeApproval { purpose: String, approval: String },
    #[error(
        "the `destination_hold` of purpose {purpose} is {destination_hold}, and must be shorter than `hold`, which is \
         {hold_timeout}; otherwise its held requests expire"
    )]
    DestinationHoldTooLong { purpose: String, destination_hold: DurationMillis, hold_timeout: DurationMillis },
    #[error("the `max_ttl` of purpose {purpose} is {max_ttl}, and must be at most 24h")]
    MaxTtlTooLong { purpose: String, max_ttl: DurationMillis },
    #[error("purposes {other_purpose} and {purpose} have the same `key`; each purpose needs its own")]
    SharedPurposeKey { purpose: String, other_purpose: String },

    #[error("requester {requester} lists purpose {purpose:?}, but there is no [purpose.{purpose}]")]
    UnknownPurpose { requester: String, purpose: String },
    #[error("requester {requester} must have an Ed25519 key and be named after it; write [requester.{key_name:?}]")]
    RequesterKeyMismatch { requester: String, key_name: String },
    #[error("requesters {other_requester} and {requester} have the same `key`; each requester needs its own")]
    SharedRequesterKey { requester: String, other_requester: String },
}
