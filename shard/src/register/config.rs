//! The register's tables and their defaults.

use std::num::NonZeroU8;

use counterfoil_verify::VerifierKey;
use serde::{Deserialize, Serialize};

use super::values::{Budget, DurationMillis, KeyBackend, MILLIS_PER_DAY};

const ONE_HOUR: DurationMillis = DurationMillis::from_seconds(3600);
const ONE_DAY: DurationMillis = DurationMillis(MILLIS_PER_DAY);

/// The `[signer]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SignerLimits {
    /// The budget for all requests together.
    pub budget: Budget,
    /// The maximum difference between a request's time and the shard clock.
    #[serde(rename = "fresh")]
    pub freshness_window: DurationMillis,
    /// How long after its arrival a held request expires.
    #[serde(rename = "hold")]
    pub hold_timeout: DurationMillis,
    /// How long the signer waits for an acknowledgement after each send.
    #[serde(rename = "ack")]
    pub ack_timeout: DurationMillis,
    /// The maximum number of pending requests of one requester.
    #[serde(rename = "inbox")]
    pub inbox_capacity: usize,
    /// How long a purpose admits only active requesters after its budget is exhausted.
    #[serde(rename = "shield")]
    pub shed_duration: DurationMillis,
    /// The number of throttled requests that are logged individually in each `summary_interval`.
    #[serde(rename = "traced")]
    pub max_traced_throttles: u8,
    /// The interval between entries that count the other throttled requests.
    #[serde(rename = "summary")]
    pub summary_interval: DurationMillis,
}

impl Default for SignerLimits {
    fn default() -> Self {
        Self {
            budget: Budget::per_second(20_000),
            freshness_window: DurationMillis::from_seconds(60),
            hold_timeout: ONE_DAY,
            ack_timeout: DurationMillis::from_seconds(300),
            inbox_capacity: 64,
            shed_duration: DurationMillis::from_seconds(30),
            max_traced_throttles: 10,
            summary_interval: DurationMillis::from_seconds(10),
        }
    }
}

/// The `[probation]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProbationConfig {
    /// The number of days without a rule violation after which a requester becomes active.
    pub days: u16,
    /// Until a requester is active, its budgets are divided by this.
    #[serde(rename = "one_in")]
    pub budget_divisor: NonZeroU8,
}

impl Default for ProbationConfig {
    fn default() -> Self {
        Self { days: 7, budget_divisor: const { NonZeroU8::new(10).unwrap() } }
    }
}

/// The `[lockout]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LockoutConfig {
    /// The number of requests over a requester's budget, within `window`, that causes a lockout.
    #[serde(rename = "strikes")]
    pub violation_limit: u32,
    pub window: DurationMillis,
    /// The length of the first lockout. Each further lockout is twice as long.
    #[serde(rename = "first")]
    pub initial_duration: DurationMillis,
    /// A lockout of this length suspends the requester.
    #[serde(rename = "max")]
    pub max_duration: DurationMillis,
    /// After this long without a lockout, the next one has `initial_duration` again.
    #[serde(rename = "forget")]
    pub reset_after: DurationMillis,
}

impl Default for LockoutConfig {
    fn default() -> Self {
        Self {
            violation_limit: 100,
            window: DurationMillis::from_seconds(10),
            initial_duration: DurationMillis::from_seconds(1),
            max_duration: ONE_HOUR,
            reset_after: ONE_DAY,
        }
    }
}

/// The kind of payload that a purpose signs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum PurposeKind {
    Capability,
    Checkpoint,
    Digest,
    Mac,
}

/// A `[purpose.NAME]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PurposeConfig {
    pub kind: PurposeKind,
    #[serde(default = "default_purpose_budget")]
    pub budget: Budget,
    #[serde(default, rename = "key")]
    pub key_backend: KeyBackend,
    /// The maximum lifetime of a capability.
    #[serde(default = "default_max_ttl")]
    pub max_ttl: DurationMillis,
    /// For a checkpoint purpose, the origin of the log whose checkpoints it signs.
    pub origin: Option<String>,
    /// Whether arming the purpose requires `owner_approval`.
    #[serde(default, rename = "money")]
    pub is_monetary: bool,
    /// The owners' statement that a monetary purpose may be armed.
    #[serde(rename = "go")]
    pub owner_approval: Option<String>,
    /// The allowed destinations. `None` allows any.
    pub destinations: Option<Vec<String>>,
    /// How long a request for a new destination is held.
    pub destination_hold: Option<DurationMillis>,
}

impl PurposeConfig {
    /// Returns false if the purpose is monetary and its `go` is absent or blank.
    pub fn can_be_armed(&self) -> bool {
        !self.is_monetary || self.owner_approval.as_ref().is_some_and(|approval| !approval.trim().is_empty())
    }
}

/// A `[requester.NAME]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RequesterConfig {
    /// The key that signs the requester's requests and acknowledgements.
    pub key: VerifierKey,
    /// The purposes that the requester may use.
    pub purposes: Vec<String>,
    #[serde(default = "default_requester_budget")]
    pub budget: Budget,
}

fn default_purpose_budget() -> Budget {
    Budget::per_second(10_000)
}

fn default_max_ttl() -> DurationMillis {
    ONE_HOUR
}

fn default_requester_budget() -> Budget {
    Budget::per_second(100)
}
