//! Signing a record, counting its signatures, and committing it.

use counterfoil_verify::{
    SigningKey, VerifierKey,
    record::{Change, Record},
    shard::DirectiveSignatures,
};

use super::{
    error::{OwnerError, Result},
    session::OwnerSession,
};
use crate::Client;

/// A private key with which a proposal may be signed.
pub enum OwnerKey {
    /// A key that the user chose. It is an error if its signature does not count.
    Required(SigningKey),
    /// A default key, which may no longer be an owner's. It is skipped if its signature does not count.
    Optional(SigningKey),
}

/// What became of a proposal.
#[derive(Debug, Clone)]
#[must_use = "a pending proposal has no effect"]
pub enum ProposalOutcome {
    /// The record had enough signatures, and is in force.
    Committed {
        /// The signed record.
        record: Record,
    },
    /// The record needs more signatures. Nothing was sent.
    Pending {
        /// The record, with the signatures that it has so far.
        record: Record,
        /// The number of signatures that it still needs.
        missing_count: usize,
    },
}

/// The names in a proposal's signature lines.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ProposalSigners {
    /// Known owners whose signatures are valid.
    pub verified: Vec<String>,
    /// Signers whose keys are unknown, so that their signatures could not be checked.
    pub unchecked: Vec<String>,
}

impl OwnerSession {
    /// Signs `record` with as many of `keys` as it needs, in order, and commits it if it then has enough signatures.
    pub async fn propose(&self, record: &Record, keys: &[OwnerKey]) -> Result<ProposalOutcome> {
        let mut record = record.clone();
        let mut missing_count = self.count_missing_signatures(&record)?;
        for key in keys {
            if missing_count == 0 {
                break;
            }
            let (OwnerKey::Required(signing_key) | OwnerKey::Optional(signing_key)) = key;
            let signed_record = record.signed_with(signing_key);
            match self.count_missing_signatures(&signed_record) {
                Ok(count) => {
                    record = signed_record;
                    missing_count = count;
                }
                Err(_) if matches!(key, OwnerKey::Optional(_)) => {}
                Err(error) => return Err(error),
            }
        }
        if missing_count > 0 {
            return Ok(ProposalOutcome::Pending { record, missing_count });
        }
        commit_record(&self.client, &record).await?;
        Ok(ProposalOutcome::Committed { record })
    }

    /// Returns the number of signatures that `record` still needs. It fails if one that it has does not count.
    ///
    /// A directive's signers are those in its shard's epoch record. Any other record's are the roster's owners.
    pub fn count_missing_signatures(&self, record: &Record) -> Result<usize> {
        let Change::Directive { shard, .. } = record.change() else {
            return self.roster.count_missing_signatures(record).map_err(OwnerError::RecordRejected);
        };
        let epoch = self.roster.shards().get(shard).and_then(|shard| shard.current_record()?.epoch());
        let epoch = epoch.ok_or_else(|| OwnerError::NoCurrentEpoch { shard: shard.clone() })?;
        match DirectiveSignatures::count(record, epoch, Some(self.roster.policy().owners())) {
            Some(signatures) if signatures.valid_count >= record.note().signatures.len() => {
                Ok(signatures.missing_count())
            }
            _ => Err(OwnerError::NotDirectiveSigner { shard: shard.clone() }),
        }
    }
}

/// Puts a fully signed record into force: a directive goes to its shard's signer, and any other to the roster.
pub async fn commit_record(client: &Client, record: &Record) -> Result<()> {
    if let Change::Directive { shard, .. } = record.change() {
        client.submit_directive(shard, record).await?;
    } else {
        client.submit_record(record).await?;
    }
    Ok(())
}

/// Checks a proposal's signatures offline. It fails if one that claims to be by one of `owners` is invalid.
pub fn check_proposal_signatures(record: &Record, owners: &[VerifierKey]) -> Result<ProposalSigners> {
    let mut signers = ProposalSigners::default();
    for signature in &record.note().signatures {
        match owners.iter().find(|owner| owner.matches_signature(signature)) {
            Some(owner) if record.note().verify(owner).is_err() => {
                return Err(OwnerError::ProposalAltered { signer: owner.name().into() });
            }
            Some(_) => signers.verified.push(signature.name.to_string()),
            None => signers.unchecked.push(signature.name.to_string()),
        }
    }
    Ok(signers)
}

#[cfg(test)]
mod tests {
    use counterfoil_verify::{leaf::Time, shard::DirectiveAction};

    use super::*;

    fn build_signed_kill(keys: [&SigningKey; 2]) -> Record {
        let action = DirectiveAction::Kill { purpose: "payout".into() };
        let record = Record::new(Time(1), Change::Directive { shard: "main".into(), prior_directive_count: 0, action });
        record.signed_with(keys[0]).signed_with(keys[1])
    }

    #[test]
    fn only_known_owners_are_reported_as_verified_and_a_changed_text_fails() {
        let alice = SigningKey::from_seed("alice", &[1; 32]).unwrap();
        let bob = SigningKey::from_seed("bob", &[2; 32]).unwrap();
        let owners = [alice.verifier().clone()];
        let record = build_signed_kill([&alice, &bob]);
        let expected = ProposalSigners { verified: vec!["alice".into()], unchecked: vec!["bob".into()] };
        assert_eq!(check_proposal_signatures(&record, &owners).unwrap(), expected);

        let altered: Record = record.as_str().replace("payout", "refund").parse().unwrap();
        assert!(matches!(check_proposal_signatures(&altered, &owners), Err(OwnerError::ProposalAltered { .. })));
    }
}
