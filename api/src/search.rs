//! The parameters and responses of queries.

use std::borrow::Cow;

use counterfoil_verify::{Hash, leaf::Time, query::Query, record::Placements};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::receipts::{LoggedReceipt, Placement};

/// The order of a query's matches, by the time logged.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum SortOrder {
    /// Oldest first.
    #[default]
    Oldest,
    /// Newest first.
    Newest,
}

/// The format of an export.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum ExportFormat {
    /// One [`MatchedReceipt`] on each line.
    #[default]
    #[serde(rename = "jsonl")]
    #[strum(serialize = "jsonl")]
    JsonLines,
    /// A header row, then one row for each match.
    Csv,
    /// Evidence of every match, which verifies offline.
    Bundle,
}

/// What a response covers, so that an empty result cannot hide a lagging replica.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Coverage {
    /// The filters as the replica parsed them, with absolute times.
    pub query: Query,
    /// The time from which relative times were counted.
    pub at: Time,
    /// The abbreviated heads, for the parameters `as_of` and `since`.
    pub as_of: String,
    /// The request's `since`, if it had one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    /// The head of each feed at which the query was evaluated.
    pub heads: Vec<CoveredHead>,
    /// The members of which this replica has no feed.
    pub missing_replicas: Vec<String>,
}

/// The head of one feed in a response's coverage.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CoveredHead {
    /// The feed's origin.
    pub origin: String,
    /// The number of entries covered.
    pub size: u64,
    /// The Merkle root of those entries.
    pub root: Hash,
    /// The number of those entries that the quorum has cosigned.
    pub cosigned_size: u64,
    /// The time since the feed was last known to end at this head. Null if that was never known.
    pub stale_seconds: Option<u64>,
}

/// One page of matches.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct QueryPage {
    /// The matching receipts.
    pub receipts: Vec<LoggedReceipt>,
    /// The `cursor` of the next page, or null on the last page.
    pub next: Option<String>,
    /// What all the pages cover.
    #[serde(flatten)]
    pub coverage: Coverage,
}

/// A receipt with the placement at which it matched: one line of an export, or one `receipt` event of a tail.
// It repeats the fields of `LoggedReceipt` because serde cannot deserialize a flattened `RawValue`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct MatchedReceipt<'a> {
    /// The origin of the feed in which the receipt matched.
    #[serde(borrow)]
    pub origin: Cow<'a, str>,
    /// The matching entry's index in that feed.
    pub index: u64,
    /// The receipt's id.
    pub id: Hash,
    /// The bytes of the earliest placement.
    #[schema(value_type = Object)]
    pub receipt: Box<RawValue>,
    /// The entries that hold the receipt, earliest first.
    pub placements: Vec<Placement>,
}

/// The number of matches, in total and by group.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CountResponse {
    /// The number of distinct receipts that match.
    pub count: u64,
    /// Time buckets in chronological order, or other groups by descending count.
    pub groups: Vec<CountGroup>,
    /// With `bucket`: the width of each bucket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bucket_seconds: Option<u64>,
    /// What the count covers.
    #[serde(flatten)]
    pub coverage: Coverage,
}

/// The matches that share a key.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CountGroup {
    /// The shared value, or the start of the bucket. Null for the receipts that lack the field.
    pub key: Option<String>,
    /// The number of receipts in the group.
    pub count: u64,
}

/// The placements that match, in the form that a tombstone uses.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PlacementSelection {
    /// The number of receipts selected.
    pub receipts: u64,
    /// Their matching placements, grouped by checkpoint.
    pub placements: Vec<Placements>,
    /// The number of those receipts that also have a placement that does not match, and would stay readable.
    pub partly: u64,
    /// Whether more placements match than one tombstone can name.
    pub more: bool,
}
