//! Appending and reading receipts.

use counterfoil_verify::{Hash, leaf::Time};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

/// The maximum size of a bulk request's body, after decompression.
pub const MAX_REQUEST_BYTES: usize = 64 << 20;
/// The maximum number of receipts in a bulk request.
pub const MAX_REQUEST_RECEIPTS: usize = 1_000_000;

/// The result of appending one receipt.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct AppendResponse<'a> {
    /// The receipt's id.
    pub id: Hash,
    /// The origin of the feed that holds the receipt.
    pub origin: &'a str,
    /// The entry's index in that feed.
    pub index: u64,
    /// Whether this writer had already logged the receipt through this replica.
    pub duplicate: bool,
    /// The `.tlog-proof`, with `proof=true`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proof: Option<String>,
    /// With `proof`: whether the proof has the quorum.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quorum: Option<bool>,
}

/// A receipt and its placements.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LoggedReceipt {
    /// The receipt's id.
    pub id: Hash,
    /// The bytes of the earliest placement.
    #[schema(value_type = Object)]
    pub receipt: Box<RawValue>,
    /// The entries that hold the receipt, earliest first.
    pub placements: Vec<Placement>,
}

/// One entry that holds a receipt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Placement {
    /// The origin of the feed.
    pub origin: String,
    /// The entry's index in the feed.
    pub index: u64,
    /// The name of the token or component that logged the entry.
    pub writer: String,
    /// The time logged, by the clock of the feed's writer.
    pub time: Time,
    /// The entry's kind, such as `receipt` or `decision`.
    pub kind: String,
    /// The branch's id, if the feed has forked and only one branch has this entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// For a shard's entry in quarantine: the id of the record that superseded it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub superseded_by: Option<Hash>,
}
