//! Records what the cluster acknowledged, proved and cosigned during a run, for the invariant checks at its end.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use counterfoil_gossip::Message;
use counterfoil_verify::{Checkpoint, Hash, Head, Proof};
use rand::seq::IndexedRandom;

use super::Simulation;

/// How many of a writer's latest receipts [`Simulation::collect_proof`] chooses from.
const RECENT_RECEIPT_COUNT: usize = 12;

/// Observations that hold for the whole cluster, whatever happens to its disks.
#[derive(Default)]
pub struct ClusterHistory {
    /// The id of every receipt that a client sent, acknowledged or not.
    pub submitted_ids: BTreeSet<Hash>,
    /// The proofs that replicas issued, each with its receipt's id.
    pub proofs: Vec<(Hash, Proof)>,
    /// The heads that were sent with a cosignature, by witness name and origin.
    pub cosigned_heads: BTreeMap<(String, String), BTreeSet<Head>>,
    /// The names of witnesses that were restored or cloned, and so may have lost their record of what they cosigned.
    pub restored_witnesses: BTreeSet<String>,
}

/// What one disk must contain. A backup copies it, and a restore replaces it.
#[derive(Clone, Default)]
pub struct ExpectedState {
    pub receipts: Vec<AcknowledgedReceipt>,
    /// The heads that the disk's replica has reported.
    pub heads: BTreeSet<Checkpoint>,
}

/// A receipt and the placement with which a replica acknowledged it.
#[derive(Debug, Clone)]
pub struct AcknowledgedReceipt {
    pub id: Hash,
    pub origin: Arc<str>,
    pub index: u64,
}

impl ClusterHistory {
    /// Adds the cosignatures in `message` to `cosigned_heads`.
    pub fn record_cosignatures(&mut self, message: &Message) {
        let (origin, checkpoints) = match message {
            Message::Cosignatures { origin, checkpoints } => (origin, checkpoints),
            Message::Entries { chunk, cosigned_checkpoints, .. } => (&chunk.origin, cosigned_checkpoints),
            _ => return,
        };
        for cosigned in checkpoints {
            for cosignature in &cosigned.cosignatures {
                let heads = self.cosigned_heads.entry((cosignature.name.clone(), origin.clone())).or_default();
                heads.insert(cosigned.signed_head.head);
            }
        }
    }
}

impl Simulation {
    /// Adds the current heads of machine `index` to its expected state, if it is running.
    pub(super) fn record_heads(&mut self, index: usize) {
        if self.machines[index].is_running() {
            let heads = self.store(index).list_heads();
            self.machines[index].expected_state.heads.extend(heads);
        }
    }

    /// Asks machine `index` to prove a recent receipt of machine `writer_index`, and records the proof if there is one.
    pub(super) fn collect_proof(&mut self, index: usize, writer_index: usize) {
        let receipts = &self.machines[writer_index].expected_state.receipts;
        let recent_receipts = &receipts[receipts.len().saturating_sub(RECENT_RECEIPT_COUNT)..];
        let Some(receipt) = recent_receipts.choose(&mut self.rng) else { return };
        if self.machines[index].is_running()
            && let Some(proof) = self.get_proof(index, &receipt.id)
        {
            self.history.proofs.push((receipt.id, proof));
        }
    }

    /// Returns every head of `origin` that an honest replica has sent with the cosignature of machine `witness_index`.
    pub fn get_cosigned_heads(&self, witness_index: usize, origin: &str) -> BTreeSet<Head> {
        let witness_name = self.replica(witness_index).witness_key().name().into();
        self.history.cosigned_heads.get(&(witness_name, origin.into())).cloned().unwrap_or_default()
    }
}
