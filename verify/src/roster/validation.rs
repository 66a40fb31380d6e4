//! The validity rules for records: what each must contain, and whose signatures it needs.

use std::collections::BTreeSet;

use super::Roster;
use crate::{
    Hash, Result, VerifierKey,
    epoch::{Epoch, count_distinct_keys},
    error::RecordError,
    leaf::validate_name,
    quorum::majority_size,
    record::{Change, OwnerCommand, Placements, Record, ReplicaKeys, derive_feed_origin},
};

/// The number of owners who must sign, if the cluster has that many.
const OWNER_THRESHOLD: usize = 2;

/// A set of keys, of which `required_count` must sign a record.
struct SignerSet<'a> {
    keys: Vec<&'a VerifierKey>,
    required_count: usize,
}

impl<'a> SignerSet<'a> {
    fn from_key(key: &'a VerifierKey) -> Self {
        Self { keys: vec![key], required_count: 1 }
    }

    /// The owners that `owner_record` names. Its recovery key can replace one of them.
    fn from_owner_record(owner_record: &'a Record) -> Result<Self, RecordError> {
        let Change::Owners { owners, recovery, .. } = owner_record.change() else {
            return Err(RecordError::NotAnOwnerRecord(owner_record.id()));
        };
        Ok(Self { keys: owners.iter().chain(recovery).collect(), required_count: owners.len().min(OWNER_THRESHOLD) })
    }

    /// Returns how many more of the keys must sign `record`, whose signature lines the caller has verified.
    fn count_missing(&self, record: &Record) -> usize {
        let signatures = &record.note().signatures;
        let signers = self.keys.iter().filter(|key| signatures.iter().any(|line| key.matches_signature(line)));
        self.required_count.saturating_sub(signers.count())
    }
}

impl Roster {
    /// Checks `record` against the records that are already valid.
    pub fn validate_record(&self, record: &Record) -> Result<()> {
        match self.count_missing_signatures(record)? {
            0 => Ok(()),
            missing_count => Err(RecordError::MissingSignatures(missing_count).into()),
        }
    }

    /// Checks everything about `record` but the number of its signatures, and returns how many more it needs.
    pub fn count_missing_signatures(&self, record: &Record) -> Result<usize> {
        let signer_sets = self.get_signer_sets(record)?;
        let note = record.note();
        if !note.signatures.is_sorted_by(|left, right| (&left.name, left.key_id) < (&right.name, right.key_id)) {
            return Err(RecordError::UnsortedSignatures.into());
        }
        let authorized_keys: BTreeSet<_> = signer_sets.iter().flat_map(|set| &set.keys).collect();
        for line in &note.signatures {
            let mut matching_keys = authorized_keys.iter().filter(|key| key.matches_signature(line)).peekable();
            if matching_keys.peek().is_none() {
                let key_name = line.name.clone();
                return Err(RecordError::UnauthorizedSigner { key_name, record_id: record.id() }.into());
            }
            for key in matching_keys {
                key.verify(&note.text, line)?;
            }
        }
        Ok(signer_sets.iter().map(|set| set.count_missing(record)).max().unwrap_or(0))
    }

    /// Returns true if every record that the validation of `record` reads is valid.
    pub(super) fn has_dependencies(&self, record: &Record) -> bool {
        let is_valid = |id: &Hash| self.valid_records.contains_key(id);
        match record.change() {
            Change::Owners { previous, .. } => previous.iter().all(is_valid),
            Change::Command { owner_record: id, .. } | Change::Join { invite: id, .. } => is_valid(id),
            Change::Activate { epoch, .. } => self.get_record(epoch).is_some_and(|epoch_record| {
                epoch_record.epoch().and_then(|epoch| epoch.previous.as_ref()).is_none_or(is_valid)
            }),
            Change::OpenFeed { .. } | Change::Directive { .. } => true,
        }
    }

    fn get_cited_record(&self, id: &Hash) -> Result<&Record, RecordError> {
        self.get_record(id).ok_or(RecordError::UnknownRecord(*id))
    }

    fn get_cited_epoch(&self, id: &Hash) -> Result<&Epoch, RecordError> {
        self.get_cited_record(id)?.epoch().ok_or(RecordError::NotAnEpoch(*id))
    }

    fn get_cited_owners(&self, id: &Hash) -> Result<SignerSet<'_>, RecordError> {
        SignerSet::from_owner_record(self.get_cited_record(id)?)
    }

    /// Validates the content of `record`, and returns the sets that must each reach their required count.
    fn get_signer_sets<'a>(&'a self, record: &'a Record) -> Result<Vec<SignerSet<'a>>> {
        match record.change() {
            Change::Owners { previous, owners, .. } => {
                let new_owners = SignerSet::from_owner_record(record)?;
                let signature_keys = new_owners.keys.iter().copied().filter(|key| key.is_signature_key());
                if owners.is_empty() || count_distinct_keys(signature_keys) != new_owners.keys.len() {
                    return Err(RecordError::InvalidOwners.into());
                }
                if !previous.is_empty() {
                    return previous.iter().map(|id| Ok(self.get_cited_owners(id)?)).collect();
                }
                if record.id() != self.cluster_id {
                    return Err(RecordError::OtherCluster(record.id()).into());
                }
                Ok(vec![new_owners])
            }
            Change::Command { owner_record, command } => {
                validate_command(command)?;
                let owners = self.get_cited_owners(owner_record)?;
                if matches!(command, OwnerCommand::Epoch(_)) && owners.required_count < OWNER_THRESHOLD {
                    return Err(RecordError::ShardNeedsTwoOwners.into());
                }
                Ok(vec![owners])
            }
            Change::Join { invite, keys } => {
                let Some(OwnerCommand::Invite { key, issuer, expires, .. }) = self.get_cited_record(invite)?.command()
                else {
                    return Err(RecordError::NotAnInvite(*invite).into());
                };
                validate_replica_keys(keys)?;
                if keys.replica.name() != key.name() {
                    let invited_name = key.name().into();
                    let replica_name = keys.replica.name().into();
                    return Err(RecordError::InviteNameMismatch { invited_name, replica_name }.into());
                }
                if record.time() > *expires {
                    return Err(RecordError::InviteExpired(*invite).into());
                }
                Ok(vec![SignerSet::from_key(key), SignerSet::from_key(issuer)])
            }
            Change::OpenFeed { replica, feed, .. } => {
                let is_derived = replica.is_signature_key()
                    && feed.is_signature_key()
                    && feed.name() == derive_feed_origin(replica, feed.public_bytes());
                if !is_derived {
                    return Err(RecordError::UnderivedOrigin(feed.name().into()).into());
                }
                Ok(vec![SignerSet::from_key(replica), SignerSet::from_key(feed)])
            }
            Change::Activate { epoch, .. } => {
                let previous_id =
                    self.get_cited_epoch(epoch)?.previous.ok_or(RecordError::FirstEpochActivation(*epoch))?;
                let group = &self.get_cited_epoch(&previous_id)?.group;
                let keys = group.iter().map(|member| &member.witness).collect();
                Ok(vec![SignerSet { keys, required_count: majority_size(group.len()) }])
            }
            Change::Directive { .. } => Err(RecordError::UnexpectedDirective.into()),
        }
    }
}

fn validate_command(command: &OwnerCommand) -> Result<()> {
    match command {
        OwnerCommand::Admit { keys, .. } => validate_replica_keys(keys),
        OwnerCommand::Invite { key, .. } => validate_name(key.name()),
        OwnerCommand::Retire(_) => Ok(()),
        OwnerCommand::Epoch(epoch) => epoch.validate(),
        OwnerCommand::ExternalWitness { key, url } => Ok(validate_external_witness(key, url)?),
        OwnerCommand::Erase { reason, placements } => Ok(validate_erasure(reason, placements)?),
    }
}

fn validate_replica_keys(keys: &ReplicaKeys) -> Result<()> {
    validate_name(keys.replica.name())?;
    if !keys.replica.is_signature_key() || !keys.witness.is_cosignature_key() {
        return Err(RecordError::InvalidReplicaKeys(keys.replica.name().into()).into());
    }
    Ok(())
}

fn validate_external_witness(key: &VerifierKey, url: &str) -> Result<(), RecordError> {
    if !key.is_cosignature_key() {
        return Err(RecordError::InvalidWitnessKey(key.label()));
    }
    let has_http_scheme = url.starts_with("http://") || url.starts_with("https://");
    if !has_http_scheme || !url.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(RecordError::InvalidWitnessUrl);
    }
    Ok(())
}

fn validate_erasure(reason: &str, placements: &[Placements]) -> Result<(), RecordError> {
    if reason.trim().is_empty() {
        return Err(RecordError::MissingErasureReason);
    }
    for Placements { checkpoint, indexes } in placements {
        if !indexes.iter().flat_map(|(start, end)| [start, end]).is_sorted() {
            return Err(RecordError::UnsortedErasureRanges(checkpoint.origin.clone()));
        }
    }
    Ok(())
}
