//! The counters that order a shard's epochs, minters and ceremony attempts.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The position of an epoch in its shard's history. Each ceremony increments it by one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct EpochNumber(pub u64);

impl EpochNumber {
    /// The number of a shard's first epoch.
    pub const FIRST: Self = Self(1);

    /// Returns the number of the following epoch, saturating at `u64::MAX`.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for EpochNumber {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A counter that increases whenever a shard's minter changes. The group rejects a batch with any other token than
/// the current one. The default, 0, is lower than every valid token.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct FencingToken(pub u64);

impl FencingToken {
    /// The token of a shard's first batch.
    pub const FIRST: Self = Self(1);

    /// Returns the token of the following minter, saturating at `u64::MAX`.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for FencingToken {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Identifies one attempt at a ceremony. Ballots are ordered by `round`, then by `boot_id`, and are serialized as the
/// tuple `(round, boot_id)`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub struct Ballot {
    /// The coordinator's attempt counter.
    pub round: u64,
    /// The boot id of the coordinating process, which breaks ties between coordinators in one round.
    pub boot_id: u64,
}

impl From<(u64, u64)> for Ballot {
    fn from((round, boot_id): (u64, u64)) -> Self {
        Self { round, boot_id }
    }
}

impl From<Ballot> for (u64, u64) {
    fn from(ballot: Ballot) -> Self {
        (ballot.round, ballot.boot_id)
    }
}
