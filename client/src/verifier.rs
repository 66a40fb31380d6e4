//! Verifying a shard's proofs. The proofs of one batch share a checkpoint, whose signatures are verified once.

use std::{
    collections::VecDeque,
    sync::{Mutex, PoisonError},
};

use counterfoil_verify::{Hash, Policy, Proof, SignedCheckpoint, proof::ProofExtra, roster::Roster, shard};

use crate::{ProofMismatch, Result};

const MAX_CACHED_CHECKPOINTS: usize = 8;

pub(crate) struct Verifier {
    policy: Policy,
    cache: Mutex<VerifierCache>,
}

#[derive(Default)]
struct VerifierCache {
    /// Built from the records of the last proof, which change only with a ceremony or a change of owners.
    roster: Option<Roster>,
    /// Checkpoints that have been verified under the policy, newest first.
    checkpoints: VecDeque<SignedCheckpoint>,
}

impl Verifier {
    pub fn new(policy: Policy) -> Self {
        Self { policy, cache: Mutex::default() }
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Verifies that `proof` is of a committed entry of the epoch whose record is `epoch_record`. Returns its body.
    pub fn verify_shard_entry<'a>(&self, proof: &'a Proof, epoch_record: &Hash) -> Result<&'a [u8]> {
        let (extra, record_texts) = ProofExtra::parse_without_records(proof)?;
        self.verify_checkpoint(proof, &record_texts, epoch_record)?;
        let head = proof.checkpoint.head();
        let (header, _) =
            counterfoil_verify::verify_leaf(extra.leaf, &extra.salt, extra.body, proof.index, &head, &proof.path)?;
        if !shard::is_shard_kind(header.kind) {
            return Err(ProofMismatch::EntryKind { kind: header.kind.into() }.into());
        }
        Ok(extra.body.ok_or(ProofMismatch::MissingBody)?)
    }

    fn verify_checkpoint(&self, proof: &Proof, record_texts: &[&[u8]], epoch_record: &Hash) -> Result<()> {
        let origin = proof.checkpoint.origin();
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let VerifierCache { roster, checkpoints } = &mut *cache;
        let has_same_records = |roster: &Roster| {
            let chain = roster.get_trust_chain(origin);
            chain.iter().map(|record| record.as_str().as_bytes()).eq(record_texts.iter().copied())
        };
        let roster = match roster {
            Some(cached) if has_same_records(cached) => cached,
            stale => stale.insert(Roster::from_chain(&ProofExtra::from_proof(proof)?.records)?),
        };
        if roster.get_epoch_feed(origin).is_none_or(|feed| feed.record.id() != *epoch_record) {
            return Err(ProofMismatch::Epoch { record: *epoch_record }.into());
        }
        if !checkpoints.contains(&proof.checkpoint) {
            self.policy.verify_feed(roster, &proof.checkpoint)?;
            checkpoints.push_front(proof.checkpoint.clone());
            checkpoints.truncate(MAX_CACHED_CHECKPOINTS);
        }
        Ok(())
    }
}
