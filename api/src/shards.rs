//! The state of a shard.

use counterfoil_verify::{
    Hash,
    leaf::Time,
    record::Record,
    shard::{Custody, EpochNumber, Fence, FencingToken, Thresholds},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ceremony::CeremonyReport;

/// Whether a shard can mint and redeem.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ShardState {
    /// It has a minter with a majority.
    Active,
    /// No minter with a majority of the group is known.
    NoMajority,
    /// A ceremony has frozen it.
    Frozen,
    /// Two of its epoch records tie.
    Contested,
    /// Its feed has forked or is invalid, so it needs a ceremony.
    Stopped,
}

/// The current epoch of a shard, as the responding replica sees it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ShardStatus {
    /// The shard's name.
    pub shard: String,
    /// The current epoch.
    pub epoch: EpochNumber,
    /// The highest fencing token known.
    pub token: FencingToken,
    /// The shard's state.
    pub state: ShardState,
    /// The id of the epoch's record.
    pub record: Hash,
    /// While the shard is contested: the ids of the records that tie with `record`.
    pub rivals: Vec<Hash>,
    /// The time in the epoch's record.
    pub since: Time,
    /// Whether the epoch's ceremony proceeded without a majority.
    pub forced: bool,
    /// The name of the replica that is minting, if one is known.
    pub minter: Option<String>,
    /// The names of the group's members.
    pub group: Vec<String>,
    /// Whether this replica counts toward the majority: it is a member, has caught up, and is not frozen.
    pub votes: bool,
    /// Where the minter commits each batch.
    pub fence: Fence,
    /// Where the shard's key is stored.
    pub custody: Custody,
    /// The numbers of machines and owners that must sign for the shard.
    pub thresholds: Thresholds,
    /// The number of batches in quarantine.
    pub quarantined: usize,
}

/// A batch that a ceremony superseded.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct QuarantinedBatch {
    /// The hash of the batch's first leaf.
    pub batch: Hash,
    /// The epoch in which it was written.
    pub epoch: EpochNumber,
    /// The origin of that epoch's feed.
    pub origin: String,
    /// The index of its first entry.
    pub first: u64,
    /// The number of its entries.
    pub entries: u64,
    /// The id of the record that superseded it.
    pub superseded_by: Hash,
    /// Whether a majority had cosigned it, which only a forced ceremony can override.
    pub was_final: bool,
    /// The id of the decision that cites it, once that is logged.
    pub verdict: Option<Hash>,
}

/// A shard's state and history.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ShardDetail {
    /// The current epoch.
    #[serde(flatten)]
    pub status: ShardStatus,
    /// The activated epoch records, in ascending order.
    pub records: Vec<Record>,
    /// The report of each ceremony whose post-check has run.
    pub sheets: Vec<CeremonyReport>,
    /// The batches in quarantine.
    pub quarantine: Vec<QuarantinedBatch>,
}
