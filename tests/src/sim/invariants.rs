//! The invariants that must hold after a cluster has recovered from its faults.

use std::{sync::Arc, time::Duration};

use counterfoil_log::{Feed, Store};
use counterfoil_verify::{Hash, Proof, leaf::LeafHasher, merkle::Frontier, receipt};

use super::{Simulation, history::AcknowledgedReceipt};

const QUIESCENCE_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long the superroot must stay unchanged: enough for a witness to log a new feed's opening and for that entry to
/// replicate.
const STABILITY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a quiescent cluster is observed, to check that it writes nothing.
const IDLE_INTERVAL: Duration = Duration::from_secs(6);

impl Simulation {
    /// Returns the indexes of the running machines that are expected to agree.
    pub fn list_honest_machines(&self) -> Vec<usize> {
        let is_honest = |index: &usize| !self.machines[*index].is_excluded && self.machines[*index].is_running();
        (0..self.machines.len()).filter(is_honest).collect()
    }

    fn iter_expected_receipts(&self) -> impl Iterator<Item = &AcknowledgedReceipt> {
        self.machines.iter().filter(|machine| !machine.is_excluded).flat_map(|machine| &machine.expected_state.receipts)
    }

    /// Checks that the honest replicas have the same heads, no corruption, and a quorum for every open feed. Returns
    /// their superroot, or a description of the first violation.
    pub fn check_agreement(&self) -> Result<Hash, String> {
        let honest_indexes = self.list_honest_machines();
        let reference_index = honest_indexes[0];
        let reference_heads = self.store(reference_index).list_heads();
        for &index in &honest_indexes {
            if !self.machines[index].is_accepting_writes() {
                return Err(format!("machine {index} does not accept writes yet"));
            }
            let heads = self.store(index).list_heads();
            if heads != reference_heads {
                let extra_heads = heads.iter().filter(|head| !reference_heads.contains(head));
                let missing_heads = reference_heads.iter().filter(|head| !heads.contains(head));
                let difference: Vec<_> = extra_heads.chain(missing_heads).collect();
                return Err(format!("machines {reference_index} and {index} differ in heads {difference:?}"));
            }
            self.check_feeds(index)?;
        }
        Ok(self.store(reference_index).compute_superroot())
    }

    /// Checks that no feed on machine `index` is corrupt, and that every open feed has a quorum at its full size.
    fn check_feeds(&self, index: usize) -> Result<(), String> {
        let store = self.store(index);
        let metadata = store.metadata();
        for feed in store.list_feeds() {
            let origin = feed.origin();
            let corruptions = feed.list_corruptions();
            if !corruptions.is_empty() {
                return Err(format!("feed {origin} is corrupt on machine {index}: {corruptions:?}"));
            }
            let is_open = !store.is_forked(origin)
                && metadata.roster.get_feed_writer(origin).is_some_and(|writer| writer.is_active());
            if is_open && feed.get_quorum_size(metadata.roster.policy()) != feed.size() {
                return Err(format!("feed {origin} has no quorum at size {} on machine {index}", feed.size()));
            }
        }
        Ok(())
    }

    /// Checks agreement, that the honest replicas have the same cosignatures, and that each can prove every expected
    /// receipt. Returns their superroot.
    fn check_quiescence(&self) -> Result<Hash, String> {
        let superroot = self.check_agreement()?;
        let honest_indexes = self.list_honest_machines();
        for &index in &honest_indexes {
            self.check_same_cosignatures(honest_indexes[0], index)?;
        }
        for receipt in self.iter_expected_receipts() {
            for &index in &honest_indexes {
                self.check_receipt_provable(index, receipt)?;
            }
        }
        Ok(superroot)
    }

    fn check_same_cosignatures(&self, reference_index: usize, index: usize) -> Result<(), String> {
        let list_cosignatures = |feed: &Feed| -> Vec<_> {
            feed.list_cosigned_heads().into_iter().map(|cosigned| (cosigned.size(), cosigned.cosignatures)).collect()
        };
        for feed in self.store(index).list_feeds() {
            let origin = feed.origin();
            let reference_feed = self.store(reference_index).find_branch_with_head(origin, &feed.head()).ok().flatten();
            if reference_feed.is_none_or(|reference| list_cosignatures(&reference) != list_cosignatures(&feed)) {
                return Err(format!("machines {reference_index} and {index} have different cosignatures of {origin}"));
            }
        }
        Ok(())
    }

    fn check_receipt_provable(&self, index: usize, receipt: &AcknowledgedReceipt) -> Result<(), String> {
        let store = self.store(index);
        let placements = store.find_placements(&receipt.id).map_err(|error| error.to_string())?;
        if !placements.iter().any(|entry| *entry.feed.origin() == receipt.origin && entry.index == receipt.index) {
            return Err(format!("machine {index} does not store {receipt:?}"));
        }
        if !store.has_quorum(&placements) {
            return Err(format!("machine {index} has no quorum for {receipt:?}"));
        }
        Ok(())
    }

    /// Runs until the honest replicas agree, can prove every expected receipt, and have stopped writing. Returns their
    /// superroot.
    #[track_caller]
    pub fn run_until_quiescent(&mut self) -> Hash {
        let deadline = self.now() + QUIESCENCE_TIMEOUT;
        let mut previous_superroot = None;
        loop {
            match self.check_quiescence() {
                Ok(superroot) if previous_superroot == Some(superroot) => return superroot,
                Err(violation) if self.now() > deadline => {
                    panic!("the cluster is not quiescent after {QUIESCENCE_TIMEOUT:?}: {violation}")
                }
                result => previous_superroot = result.ok(),
            }
            assert!(
                self.now() < deadline + 4 * STABILITY_INTERVAL,
                "the superroot is still changing after {QUIESCENCE_TIMEOUT:?}"
            );
            self.run_for(if previous_superroot.is_some() { STABILITY_INTERVAL } else { POLL_INTERVAL });
        }
    }

    /// Runs until the cluster is quiescent, then asserts every invariant.
    #[track_caller]
    pub fn assert_invariants(&mut self) {
        let superroot = self.run_until_quiescent();
        self.run_for(IDLE_INTERVAL);
        let honest_indexes = self.list_honest_machines();
        for &index in &honest_indexes {
            let store = self.store(index);
            assert_eq!(store.compute_superroot(), superroot, "the superroot of machine {index} changed while idle");
            self.assert_no_head_retracted(index);
            for feed in store.list_feeds() {
                self.assert_feed_authentic(store, &feed);
            }
        }
        // Every replica has a quorum for every receipt, so each full proof is built by just one, in rotation.
        for (receipt, &index) in self.iter_expected_receipts().zip(honest_indexes.iter().cycle()) {
            let proof = self.get_proof(index, &receipt.id).expect("a receipt with a quorum should have a proof");
            self.assert_proof_valid(&receipt.id, &proof);
        }
        for (id, proof) in &self.history.proofs {
            self.assert_proof_valid(id, proof);
        }
        for index in (0..self.machines.len()).filter(|index| self.machines[*index].is_running()) {
            self.assert_witness_consistent(index);
        }
    }

    fn assert_proof_valid(&self, id: &Hash, proof: &Proof) {
        let verified =
            self.pinned_policy.verify(proof).unwrap_or_else(|error| panic!("the proof of {id} is invalid: {error}"));
        assert_eq!(verified.id(), Some(*id));
    }

    /// Asserts that machine `index` has every head that it reported, and every head that a recorded proof uses.
    fn assert_no_head_retracted(&self, index: usize) {
        let store = self.store(index);
        let has_head = |origin: &str, head| matches!(store.find_branch_with_head(origin, &head), Ok(Some(_)));
        for checkpoint in &self.machines[index].expected_state.heads {
            assert!(has_head(&checkpoint.origin, checkpoint.head), "machine {index} has retracted {checkpoint:?}");
        }
        for (id, Proof { checkpoint, .. }) in &self.history.proofs {
            assert!(
                has_head(checkpoint.origin(), checkpoint.head()),
                "machine {index} lacks the head that proved {id}"
            );
        }
    }

    /// Asserts that `feed` has only submitted receipts and valid signatures. It recomputes the root from the entries,
    /// so that the check does not depend on the store's tree.
    fn assert_feed_authentic(&self, store: &Store, feed: &Arc<Feed>) {
        let origin = feed.origin();
        let mut frontier = Frontier::default();
        let mut hasher = LeafHasher::default();
        for block in feed.read_blocks(0..feed.size()) {
            for entry in block.expect("every block should be readable").entries() {
                let body = entry.body().unwrap_or_else(|| panic!("an entry of {origin} has no body"));
                if entry.is_receipt() {
                    let was_submitted = receipt::id(body).is_ok_and(|id| self.history.submitted_ids.contains(&id));
                    assert!(was_submitted, "{origin} contains a receipt that no client submitted");
                }
                frontier.push(entry.compute_leaf_hash(&mut hasher));
            }
        }

        let signed_head = feed.signed_head().expect("every feed should have a signed head");
        let metadata = store.metadata();
        let feed_key = &metadata.roster.feed_openings()[&**origin].key;
        assert_eq!(frontier.head(), signed_head.head, "the entries of {origin} do not match its signed head");
        assert!(signed_head.verify(feed_key).is_ok(), "the head of {origin} has an invalid signature");

        for cosigned in feed.list_cosigned_heads() {
            let text = cosigned.signed_head.head.to_checkpoint_text(origin);
            for cosignature in &cosigned.cosignatures {
                let key = metadata.roster.cosigners().iter().find(|key| key.matches_signature(cosignature));
                let is_valid = key.is_some_and(|key| key.verify(&text, cosignature).is_ok());
                assert!(is_valid, "{origin} has an invalid cosignature by {}", cosignature.name);
            }
        }
    }

    /// Asserts that, for each origin, one branch on machine `index` contains every head that its witness cosigned. The
    /// heads are then consistent, and the witness still stores them. Restored and cloned witnesses are exempt.
    fn assert_witness_consistent(&self, index: usize) {
        let witness_key = self.replica(index).witness_key();
        if self.history.restored_witnesses.contains(witness_key.name()) {
            return;
        }
        for ((witness_name, origin), heads) in &self.history.cosigned_heads {
            if witness_name != witness_key.name() {
                continue;
            }
            let has_all_heads = |feed: &Arc<Feed>| heads.iter().all(|head| feed.contains_head(head).unwrap_or(false));
            let is_consistent = self.store(index).list_branches(origin).iter().any(has_all_heads);
            assert!(is_consistent, "no branch of {origin} contains all the heads that {witness_name} cosigned");
        }
    }
}
