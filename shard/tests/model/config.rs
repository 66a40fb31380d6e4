//! The faults, bounds and safeguards of one model run.

/// A rule that a run can disable, by altering the inputs or outputs of the production code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Safeguard {
    /// A process that starts does not vote until it has caught up.
    CatchUpAfterStart,
    /// A member records the incarnation of a process that catches up from it.
    RecordIncarnations,
    /// A majority does not count the votes of superseded incarnations.
    IgnoreSupersededVotes,
    /// A process that is catching up still sends its promises to others.
    RespondWhileCatchingUp,
    /// A member cosigns only heads that extend those that it has cosigned.
    CosignOnlyExtensions,
    /// Replay rejects a second redemption.
    ReplayRedemptions,
    /// Replay rejects an entry with the wrong fencing token.
    ReplayTokens,
    /// etcd accepts a batch only if it extends the stored head.
    EtcdFence,
    /// A frozen member cosigns nothing.
    FreezeStopsCosigning,
    /// A cut contains every reported head, not only the longest.
    CutHasEveryHead,
    /// A coordinator proposes the latest endorsed record instead of its own.
    AdoptEndorsedRecord,
    /// A member rejects ballots lower than the one that froze it.
    RejectLowerBallots,
    /// A member that has endorsed one record can endorse another under a higher ballot.
    EndorseAnotherRecord,
}

/// What can happen in a run, and how often.
#[derive(Debug, Clone, Copy)]
pub struct ModelConfig {
    /// With etcd any member can mint. Without it, only member 0 can.
    pub uses_etcd: bool,
    /// etcd can be restored from a backup at any time, so its fence rejects nothing.
    pub can_restore_etcd: bool,
    /// The maximum number of takeovers.
    pub max_terms: u8,
    /// The number of concurrent ceremonies.
    pub ceremony_count: usize,
    pub max_crashes: u8,
    /// One member can restart from its disk as of the start of the epoch.
    pub can_restore_disk: bool,
    /// Like `can_restore_disk`, but the old process keeps running. A run has at most one restore or clone.
    pub can_clone_disk: bool,
    /// A minter can write entries that its own ledger would reject.
    pub has_byzantine_minter: bool,
    pub disabled_safeguard: Option<Safeguard>,
}

impl ModelConfig {
    pub fn is_enabled(&self, safeguard: Safeguard) -> bool {
        self.disabled_safeguard != Some(safeguard)
    }
}
