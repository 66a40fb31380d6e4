//! The record that a ceremony's two owners sign, and its offline checks.

use counterfoil_verify::{VerifierKey, record::Record, shard::Epoch};

use super::error::{OwnerError, Result};

/// The record of an epoch that follows another one. Its signatures have not been checked.
#[derive(Debug, Clone)]
pub struct CeremonyRecord(Record);

impl CeremonyRecord {
    /// Fails unless `record` begins an epoch other than a shard's first.
    pub fn from_record(record: Record) -> Result<Self> {
        if record.epoch().is_none_or(|epoch| epoch.previous.is_none()) {
            return Err(OwnerError::NotCeremonyRecord { record: record.id() });
        }
        Ok(Self(record))
    }

    /// The underlying record.
    pub fn as_record(&self) -> &Record {
        &self.0
    }

    /// The epoch that the record begins.
    pub fn epoch(&self) -> &Epoch {
        self.0.epoch().expect("the constructor checked that the record has an epoch")
    }

    /// Fails unless the record belongs to `shard`.
    pub fn require_shard(&self, shard: &str) -> Result<()> {
        let actual = &self.epoch().shard;
        if actual != shard {
            return Err(OwnerError::OtherShard { expected: shard.into(), actual: actual.clone() });
        }
        Ok(())
    }

    /// Checks that one owner has signed the record, and that `witness` is an owner unless it is the recovery key.
    ///
    /// The check is offline, so the owners are those that the record itself names.
    pub fn check_signers(&self, witness: &VerifierKey, is_recovery_key: bool) -> Result<()> {
        let owners = &self.epoch().directive_signers;
        if !self.0.is_signed_by_any(owners) {
            return Err(OwnerError::CeremonyRecordAltered);
        }
        if !is_recovery_key && !owners.contains(witness) {
            return Err(OwnerError::NotCeremonySigner { signer: witness.name().into() });
        }
        Ok(())
    }
}
