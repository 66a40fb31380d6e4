//! Changing the owners and the recovery key.

use counterfoil_api::now;
use counterfoil_verify::{
    Hash, VerifierKey,
    record::{Change, Record},
};

use super::{
    error::{OwnerError, Result},
    session::{OwnerSession, matches_name_or_key},
};

/// The keys that an owner record names.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct OwnerSet {
    /// The owners.
    pub owners: Vec<VerifierKey>,
    /// An offline key that can replace one lost owner key.
    pub recovery: Option<VerifierKey>,
}

/// What happens to the recovery key when an owner is added.
#[derive(Debug, Clone)]
pub enum RecoveryOption {
    /// Keep the current key. It is an error if that leaves exactly two owners with none.
    Keep,
    /// Keep the current key, even if there is none.
    AllowMissing,
    /// Use this key.
    Replace(VerifierKey),
}

impl OwnerSet {
    /// Returns the keys that `record` names, or `None` if it is not an owner record.
    pub fn from_record(record: &Record) -> Option<Self> {
        let Change::Owners { owners, recovery, .. } = record.change() else { return None };
        Some(Self { owners: owners.clone(), recovery: recovery.clone() })
    }

    /// Adds `owner`.
    pub fn add_owner(&mut self, owner: VerifierKey, recovery: RecoveryOption) -> Result<()> {
        match recovery {
            RecoveryOption::Keep if self.owners.len() == 1 && self.recovery.is_none() => {
                return Err(OwnerError::RecoveryKeyRequired);
            }
            RecoveryOption::Keep | RecoveryOption::AllowMissing => {}
            RecoveryOption::Replace(key) => self.recovery = Some(key),
        }
        self.owners.push(owner);
        Ok(())
    }

    /// Removes the one owner that `name_or_key` identifies, unless it is the last.
    pub fn remove_owner(&mut self, name_or_key: &str) -> Result<()> {
        let name = name_or_key.to_owned();
        match self.owners.iter().filter(|key| matches_name_or_key(key, name_or_key)).count() {
            0 => Err(OwnerError::OwnerNotFound { name }),
            1 if self.owners.len() == 1 => Err(OwnerError::LastOwner { name }),
            1 => {
                self.owners.retain(|key| !matches_name_or_key(key, name_or_key));
                Ok(())
            }
            _ => Err(OwnerError::AmbiguousOwner { name }),
        }
    }
}

impl OwnerSession {
    /// Returns the current owners and recovery key. It fails while owner changes conflict.
    pub fn get_owner_set(&self) -> Result<OwnerSet> {
        Ok(OwnerSet::from_record(self.get_owner_record()?).unwrap_or_default())
    }

    /// Builds the owner record that follows every current one, which also settles a conflict between them.
    ///
    /// It keeps each command that is in force on any side of a conflict, and those whose ids are in `also_retained`.
    pub fn build_owner_change(&self, owner_set: OwnerSet, also_retained: &[Hash]) -> Record {
        let tips = self.roster.owner_tips();
        let is_retained = |record: &&Record| {
            also_retained.contains(&record.id()) || tips.iter().any(|tip| tip.authorizes_command(record))
        };
        let change = Change::Owners {
            previous: tips.iter().map(Record::id).collect(),
            owners: owner_set.owners,
            recovery: owner_set.recovery,
            retained_commands: self.roster.records().filter(is_retained).map(Record::id).collect(),
        };
        Record::new(now(), change)
    }
}

#[cfg(test)]
mod tests {
    use counterfoil_verify::SigningKey;

    use super::*;

    fn create_key(name: &str, seed: u8) -> VerifierKey {
        SigningKey::from_seed(name, &[seed; 32]).unwrap().verifier().clone()
    }

    #[test]
    fn a_second_owner_needs_a_recovery_key_or_a_waiver() {
        let mut set = OwnerSet { owners: vec![create_key("alice", 1)], recovery: None };
        let result = set.add_owner(create_key("bob", 2), RecoveryOption::Keep);
        assert!(matches!(result, Err(OwnerError::RecoveryKeyRequired)));
        set.add_owner(create_key("bob", 2), RecoveryOption::AllowMissing).unwrap();
        set.add_owner(create_key("carol", 3), RecoveryOption::Keep).unwrap();
        assert_eq!(set.owners.len(), 3);
    }

    #[test]
    fn removal_needs_exactly_one_match_and_another_owner() {
        let first = create_key("alice", 1);
        let mut set = OwnerSet { owners: vec![first.clone(), create_key("alice", 2)], recovery: None };
        assert!(matches!(set.remove_owner("bob"), Err(OwnerError::OwnerNotFound { .. })));
        assert!(matches!(set.remove_owner("alice"), Err(OwnerError::AmbiguousOwner { .. })));
        set.remove_owner(&first.to_string()).unwrap();
        assert!(matches!(set.remove_owner("alice"), Err(OwnerError::LastOwner { .. })));
    }
}
