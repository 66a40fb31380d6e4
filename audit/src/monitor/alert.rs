//! The monitor's alerts. Their JSON is sent to webhooks and stored in the state file.

use serde::{Deserialize, Serialize};

/// What an alert reports. The variants are ordered from the most severe to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AlertKind {
    /// A feed's key signed two histories.
    Fork,
    /// A replica serves fewer entries of a feed than it did before.
    Rollback,
    /// A replica served a checkpoint or a tile that does not verify.
    BadEvidence,
    /// A receipt that matches the monitor's query was logged.
    Match,
    /// No replica has served a feed's head with recent cosignatures.
    Stale,
    /// A request to a replica failed.
    Unreachable,
}

impl AlertKind {
    /// Returns true if the alert only means that something cannot be confirmed yet.
    pub fn is_inconclusive(self) -> bool {
        matches!(self, Self::Stale | Self::Unreachable)
    }
}

/// A condition that needs attention. A webhook receives an alert again if any of its fields changes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Alert {
    /// What is reported.
    pub kind: AlertKind,
    /// A feed's origin, a replica's URL or a receipt's id.
    pub subject: String,
    /// A description for people.
    pub detail: String,
}
