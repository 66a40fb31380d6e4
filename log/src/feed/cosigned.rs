//! The cosignatures that a replica has gathered for a feed.

use counterfoil_verify::{Policy, VerifierKey, note::Signature};
use serde::{Deserialize, Serialize};

use super::{COSIGNED_FILE, Feed};
use crate::{Result, SignedHead, frame};

/// This many of the latest cosigned heads are kept even if superseded, because slower witnesses may still cosign them.
const RECENT_HEAD_COUNT: usize = 8;
const MAX_HEAD_COUNT: usize = 64;

/// A signed head with at most one cosignature from each key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CosignedHead {
    pub signed_head: SignedHead,
    pub cosignatures: Vec<Signature>,
}

fn has_same_signer(left: &Signature, right: &Signature) -> bool {
    left.key_id == right.key_id && left.name == right.name
}

impl CosignedHead {
    /// The size of the head.
    pub fn size(&self) -> u64 {
        self.signed_head.head.size
    }

    /// The cosignature that claims to be from `key`.
    pub fn find_cosignature(&self, key: &VerifierKey) -> Option<&Signature> {
        self.cosignatures.iter().find(|cosignature| key.matches_signature(cosignature))
    }

    /// Whether the cosigners satisfy `policy`. The cosignatures are not verified again.
    pub fn meets_quorum(&self, policy: &Policy) -> bool {
        policy.is_quorum_met(|key| self.find_cosignature(key).is_some())
    }

    /// Whether `cosignature` is from a new signer, or later than that signer's stored one. Its bytes start with its
    /// time.
    pub fn is_new_cosignature(&self, cosignature: &Signature) -> bool {
        !self
            .cosignatures
            .iter()
            .any(|stored| has_same_signer(stored, cosignature) && stored.bytes >= cosignature.bytes)
    }

    /// Whether this head is larger than `other` and has all of its signers, so that no policy needs `other`.
    fn supersedes(&self, other: &Self) -> bool {
        self.size() > other.size()
            && other
                .cosignatures
                .iter()
                .all(|cosignature| self.cosignatures.iter().any(|own| has_same_signer(own, cosignature)))
    }
}

/// The cosigned heads of one feed.
#[derive(Default)]
pub(super) struct CosignatureStore {
    /// Smallest first.
    checkpoints: Vec<CosignedHead>,
    is_dirty: bool,
}

impl CosignatureStore {
    /// Loads the saved heads. A backup may have copied them later than the segments, so each is checked against `feed`.
    pub fn load(feed: &Feed) -> Self {
        let mut checkpoints: Vec<CosignedHead> = frame::load_value_or_default(&feed.directory, COSIGNED_FILE);
        checkpoints.retain(|cosigned| feed.contains_head(&cosigned.signed_head.head).unwrap_or(false));
        Self { checkpoints, is_dirty: false }
    }

    fn is_essential(&self, cosigned: &CosignedHead) -> bool {
        !self.checkpoints.iter().rev().any(|other| other.supersedes(cosigned))
    }
}

impl Feed {
    /// The cosigned heads that no other supersedes, smallest first. Replicas that have synced have the same ones.
    pub fn list_cosigned_heads(&self) -> Vec<CosignedHead> {
        let store = self.cosigned.lock();
        store.checkpoints.iter().filter(|cosigned| store.is_essential(cosigned)).cloned().collect()
    }

    /// The stored cosignatures of the head with `size` entries.
    pub fn get_cosigned_head(&self, size: u64) -> Option<CosignedHead> {
        self.cosigned.lock().checkpoints.iter().rev().find(|cosigned| cosigned.size() == size).cloned()
    }

    /// The size of the largest head that meets the quorum of `policy`, or 0.
    pub fn get_quorum_size(&self, policy: &Policy) -> u64 {
        self.cosigned
            .lock()
            .checkpoints
            .iter()
            .rev()
            .find(|cosigned| cosigned.meets_quorum(policy))
            .map_or(0, CosignedHead::size)
    }

    /// The head of at least `size` entries that the most verifiers will accept, and whether it meets `policy`'s quorum.
    pub fn find_best_cosigned_head(&self, size: u64, policy: &Policy) -> Option<(CosignedHead, bool)> {
        let count_witnesses = |cosigned: &CosignedHead| {
            policy.witnesses().iter().filter_map(|witness| cosigned.find_cosignature(&witness.key)).count()
        };
        let store = self.cosigned.lock();
        let best = store
            .checkpoints
            .iter()
            .filter(|cosigned| cosigned.size() >= size)
            .map(|cosigned| (cosigned, cosigned.meets_quorum(policy)))
            .max_by_key(|(cosigned, has_quorum)| (*has_quorum, count_witnesses(cosigned)));
        if let Some((cosigned, has_quorum)) = best {
            return Some((cosigned.clone(), has_quorum));
        }
        drop(store);
        let signed_head = self.signed_head().filter(|signed| signed.head.size >= size)?;
        Some((CosignedHead { signed_head, cosignatures: Vec::new() }, false))
    }

    /// Adds verified cosignatures of a head that the feed contains.
    pub(crate) fn add_cosigned_head(&self, new: &CosignedHead) {
        let mut store = self.cosigned.lock();
        let search = store.checkpoints.binary_search_by_key(&new.size(), CosignedHead::size);
        let (Ok(position) | Err(position)) = search;
        if search.is_err() {
            store.checkpoints.insert(position, CosignedHead { signed_head: new.signed_head, cosignatures: Vec::new() });
        }
        let stored = &mut store.checkpoints[position];
        for cosignature in &new.cosignatures {
            if stored.is_new_cosignature(cosignature) {
                stored.cosignatures.retain(|other| !has_same_signer(other, cosignature));
                stored.cosignatures.push(cosignature.clone());
            }
        }
        stored.cosignatures.sort();
        for position in (0..store.checkpoints.len().saturating_sub(RECENT_HEAD_COUNT)).rev() {
            if !store.is_essential(&store.checkpoints[position]) {
                store.checkpoints.remove(position);
            }
        }
        let excess_count = store.checkpoints.len().saturating_sub(MAX_HEAD_COUNT);
        store.checkpoints.drain(..excess_count);
        store.is_dirty = true;
    }

    /// Writes the cosigned heads to disk, if they have changed.
    pub(crate) fn save_cosigned_heads(&self) -> Result<()> {
        let _maintenance_guard = self.maintenance.lock();
        let was_dirty = std::mem::take(&mut self.cosigned.lock().is_dirty);
        if !was_dirty {
            return Ok(());
        }
        let result = frame::save_value(&self.directory, COSIGNED_FILE, &self.list_cosigned_heads());
        if result.is_err() {
            self.cosigned.lock().is_dirty = true;
        }
        result
    }
}
