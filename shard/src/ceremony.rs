//! The preconditions of a ceremony, and the steps of its checklist.

use counterfoil_verify::Hash;

use crate::error::{CeremonyError, ShardError};

/// The name of each step of a ceremony, and the instructions for the two people who conduct it.
pub const CEREMONY_STEPS: [(&str, &str); 7] = [
    ("Freeze", "The coordinator freezes the shard. The witness confirms that nothing is being sent."),
    ("Inventory", "Confirm that every batch has a verdict. One without a verdict stops the ceremony."),
    ("Quarantine review", "Confirm that each superseded batch has one verdict, citing the batch and the record."),
    ("Bump", "One entry raises the epoch and the token together. If it is interrupted, start again from step 1."),
    ("Announce", "The coordinator reads the new epoch and token aloud. The witness repeats them. Both sign."),
    ("Re-issue", "New batches go out under the new epoch and token only. Old ones are never sent again."),
    ("Post-check", "Replay a superseded batch. It must be refused, and the state's hash must not change."),
];

/// The preconditions that a forced ceremony cannot check. Its epoch record stores this text, and the owners sign it.
const UNCHECKED_PRECONDITIONS: [&str; 3] = [
    "the outbox is quiesced: a majority did not freeze, so the old minter may still be sending",
    "every batch has a verdict: members that did not answer may hold final batches past the cut",
    "the values read back are the latest: the token may have risen, or another ceremony run, elsewhere",
];

/// The state that a coordinator observed when it froze the shard.
#[derive(Debug, Clone, Default)]
pub struct FreezeFindings {
    /// Whether a majority of the group has frozen and reported its heads.
    pub has_majority: bool,
    /// The minter's name, if it still has a batch in flight.
    pub undrained_minter: Option<String>,
    /// The sizes of the reported heads whose entries the coordinator does not store, and so cannot validate.
    pub missing_head_sizes: Vec<u64>,
    /// The superseded batches that have no quarantine verdict in the log.
    pub batches_without_verdict: Vec<Hash>,
}

impl FreezeFindings {
    /// Checks the preconditions of a ceremony. Returns the preconditions that could not be checked, which is an empty
    /// list unless there is no majority and `may_force` is true.
    pub fn check_preconditions(&self, may_force: bool) -> Result<Vec<String>, ShardError> {
        if let Some(&batch) = self.batches_without_verdict.first() {
            return Err(CeremonyError::MissingVerdict { batch }.into());
        }
        if !self.has_majority && may_force {
            return Ok(UNCHECKED_PRECONDITIONS.map(String::from).into());
        }
        if !self.has_majority {
            return Err(CeremonyError::NoMajority.into());
        }
        if let Some(minter) = &self.undrained_minter {
            return Err(CeremonyError::MinterNotDrained { minter: minter.clone() }.into());
        }
        if let Some(&size) = self.missing_head_sizes.first() {
            return Err(CeremonyError::MissingBatch { size }.into());
        }
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;
    use crate::error::ShardErrorKind;

    fn build_valid_findings() -> FreezeFindings {
        FreezeFindings { has_majority: true, ..FreezeFindings::default() }
    }

    #[test]
    fn valid_findings_leave_nothing_unchecked() {
        for may_force in [false, true] {
            assert!(build_valid_findings().check_preconditions(may_force).unwrap().is_empty());
        }
    }

    #[test]
    fn each_unmet_precondition_blocks_even_a_forced_ceremony() {
        let batch = Hash::default();
        let cases = [
            (
                FreezeFindings { undrained_minter: Some("a".into()), ..build_valid_findings() },
                CeremonyError::MinterNotDrained { minter: "a".into() },
            ),
            (
                FreezeFindings { missing_head_sizes: vec![7], ..build_valid_findings() },
                CeremonyError::MissingBatch { size: 7 },
            ),
            (
                FreezeFindings { batches_without_verdict: vec![batch], ..build_valid_findings() },
                CeremonyError::MissingVerdict { batch },
            ),
        ];
        for (findings, expected) in cases {
            for may_force in [false, true] {
                let error = findings.check_preconditions(may_force).unwrap_err();
                assert_eq!(error.kind(), ShardErrorKind::Blocked);
                assert_matches!(error, ShardError::Ceremony(actual) if actual == expected);
            }
        }
    }

    #[test]
    fn ceremony_without_majority_requires_force_and_lists_unchecked_preconditions() {
        let findings = FreezeFindings::default();
        assert_eq!(findings.check_preconditions(false).unwrap_err().kind(), ShardErrorKind::NoMajority);
        assert_eq!(findings.check_preconditions(true).unwrap(), UNCHECKED_PRECONDITIONS);
    }
}
