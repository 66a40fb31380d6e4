//! The body of an error response.

use counterfoil_verify::{Hash, leaf::Time};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error_code::ErrorCode;

/// An error (RFC 9457).
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ProblemDocument {
    /// Always `about:blank`.
    pub r#type: String,
    /// The reason phrase of `status`.
    pub title: String,
    /// The HTTP status.
    pub status: u16,
    /// The cause, for programs.
    pub code: ErrorCode,
    /// The cause, for people. Its wording may change.
    pub detail: String,
    /// The number of the invalid line of the request body, counted from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    /// With `erased`: the tombstone that erased the entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tombstone: Option<TombstoneInfo>,
    /// For a refused mint or redemption: the id of the decision that records it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decision: Option<Hash>,
}

/// The tombstone that erased an entry's body.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TombstoneInfo {
    /// The id of the owner-signed record.
    pub record: Hash,
    /// The reason that the owners gave.
    pub reason: String,
    /// The time in the record.
    pub time: Time,
    /// The key names in the record's signature lines.
    pub signers: Vec<String>,
}
