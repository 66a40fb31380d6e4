//! The ceremony that starts a shard's epoch.

use counterfoil_verify::{
    Hash,
    record::Record,
    shard::{Custody, EpochNumber, Fence, FencingToken},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The values that a ceremony's operators read back before they began.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadBack {
    /// The shard's current epoch.
    pub epoch: EpochNumber,
    /// The shard's current fencing token.
    pub token: FencingToken,
}

/// The owners' settings for a shard's first or next epoch. An omitted setting is unchanged.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CeremonyPlan {
    /// The reason for the epoch, in one sentence.
    #[serde(default)]
    #[schema(required, min_length = 1)]
    pub reason: String,
    /// For a ceremony: an owner's directive to freeze the epoch that the new one follows.
    pub freeze: Option<Record>,
    /// For a ceremony: the values that must match the shard's.
    pub read_back: Option<ReadBack>,
    /// Whether to proceed without a majority of the group.
    #[serde(default)]
    pub force: bool,
    /// The names of the group's members.
    #[schema(min_items = 1)]
    pub group: Option<Vec<String>>,
    /// The name of the member that mints.
    pub minter: Option<String>,
    /// Where the minter commits each batch.
    pub fence: Option<Fence>,
    /// Where the shard's key is stored.
    pub custody: Option<Custody>,
    /// The number of machines that must sign a batch.
    #[schema(maximum = 65535)]
    pub m_code: Option<u16>,
    /// The number of owners who must sign a change of register or policy.
    #[schema(maximum = 65535)]
    pub m_pol: Option<u16>,
}

/// The result of activating an epoch.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ActivateResponse {
    /// The record that took effect. It is another ceremony's if that one may already have had a majority.
    pub record: Record,
}

/// The completed checklist of a ceremony.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CeremonyReport {
    /// The id of the epoch's record.
    pub record: Hash,
    /// The evidence for steps 5 to 7. That for the other steps is in the record.
    pub evidence: Vec<String>,
}
