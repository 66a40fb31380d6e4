//! Progress reports.

/// One step of an audit. The unit is bytes for a [data directory](crate::Source::DataDirectory), and otherwise entries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Progress {
    /// How much was checked in this step.
    pub increment: u64,
    /// How much the whole audit checks.
    pub total: u64,
}

/// Receives each step of an audit. It may be called from several threads at once.
pub type ProgressCallback<'a> = &'a (dyn Fn(Progress) + Sync);
