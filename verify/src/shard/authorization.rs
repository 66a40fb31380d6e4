//! The signature rule for directives.

use crate::{
    VerifierKey,
    epoch::Epoch,
    record::{Change, Record},
};

/// How many owners have signed a directive, and how many must.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DirectiveSignatures {
    /// The number of valid signatures by eligible owners.
    pub valid_count: usize,
    /// The number of signatures that the directive's action requires.
    pub required_count: usize,
}

/// A directive has fewer valid signatures than its action requires.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{} of the owners in the shard's record must sign, and {} did", .0.required_count, .0.valid_count)]
pub struct InsufficientSignatures(pub DirectiveSignatures);

impl DirectiveSignatures {
    /// Counts the signatures of `directive` by the directive signers of `epoch`. Returns `None` if the record is not a
    /// directive.
    ///
    /// With `current_owners`, a signer who is no longer an owner does not count. Replay must pass `None`, because its
    /// result has to depend on the epoch record alone.
    pub fn count(directive: &Record, epoch: &Epoch, current_owners: Option<&[VerifierKey]>) -> Option<Self> {
        let Change::Directive { action, .. } = directive.change() else { return None };
        let is_eligible = |key: &&VerifierKey| current_owners.is_none_or(|owners| owners.contains(key));
        Some(Self {
            valid_count: directive.count_signers(epoch.directive_signers.iter().filter(is_eligible)),
            required_count: action.required_signature_count(epoch.thresholds.m_pol),
        })
    }

    /// The number of signatures that are still required.
    pub fn missing_count(&self) -> usize {
        self.required_count.saturating_sub(self.valid_count)
    }

    /// Fails if any required signature is missing.
    pub fn require_complete(self) -> Result<(), InsufficientSignatures> {
        if self.missing_count() > 0 { Err(InsufficientSignatures(self)) } else { Ok(()) }
    }
}
