//! Inclusion proofs, and the cosignatures that give them a quorum.

use std::sync::Arc;

use counterfoil_verify::{Proof, merkle, proof::ProofExtra};

use super::Store;
use crate::{CosignedHead, Feed, Result, StoredEntry, block::Content};

/// A proof, and whether its checkpoint meets the cluster's quorum.
pub struct ProofResult {
    pub proof: Proof,
    pub has_quorum: bool,
}

/// A placement, with a branch and a head under which it can be proved.
struct ProofCandidate<'a> {
    stored: &'a StoredEntry,
    feed: Arc<Feed>,
    cosigned: CosignedHead,
    has_quorum: bool,
}

impl Store {
    /// Whether any of `placements` is under a head that meets its quorum.
    pub fn has_quorum(&self, placements: &[StoredEntry]) -> bool {
        let metadata = self.metadata();
        let is_covered = |stored: &StoredEntry| {
            self.find_branches_with_entry(stored)
                .iter()
                .any(|feed| stored.index < feed.get_quorum_size(metadata.roster.get_quorum_policy(feed.origin())))
        };
        placements.iter().any(is_covered)
    }

    /// Proves the first of `placements` that has a quorum, or else the first. Returns `None` if its body has been
    /// erased.
    pub fn build_proof(&self, placements: &[StoredEntry], with_body: bool) -> Result<Option<ProofResult>> {
        let metadata = self.metadata();
        let candidates = placements
            .iter()
            .flat_map(|stored| self.find_branches_with_entry(stored).into_iter().map(move |feed| (stored, feed)));
        let candidates = candidates.filter_map(|(stored, feed)| {
            let policy = metadata.roster.get_quorum_policy(feed.origin());
            let (cosigned, has_quorum) = feed.find_best_cosigned_head(stored.index + 1, policy)?;
            Some(ProofCandidate { stored, feed, cosigned, has_quorum })
        });
        let Some(best) = candidates.min_by_key(|candidate| !candidate.has_quorum) else { return Ok(None) };
        let ProofCandidate { stored, feed, cosigned, has_quorum } = best;
        let Content::Present { salt, body } = stored.entry().content else { return Ok(None) };
        let leaf = stored.entry().encode_leaf();
        let extra = ProofExtra {
            leaf: &leaf,
            salt,
            records: metadata.roster.get_trust_chain(feed.origin()),
            body: with_body.then_some(body),
        };
        let proof = Proof {
            extra: Some(extra.encode()),
            index: stored.index,
            path: feed.prove_inclusion(merkle::hash_leaf(&leaf), stored.index, &cosigned.signed_head.head)?,
            checkpoint: cosigned.signed_head.to_checkpoint(feed.key(), &cosigned.cosignatures),
        };
        Ok(Some(ProofResult { proof, has_quorum }))
    }

    /// Verifies and stores the cosignatures of known witnesses in `offered`, if its head is stored. Returns the new
    /// ones.
    pub fn add_cosignatures(&self, origin: &str, offered: &CosignedHead) -> Result<Option<CosignedHead>> {
        let Some(feed) = self.find_branch_with_head(origin, &offered.signed_head.head)? else { return Ok(None) };
        // Each branch that shares the head stores its cosignatures, and a branch created later may still lack them.
        let sharing_branches =
            self.list_branches(origin).into_iter().filter(|other| other.common_prefix_size(&feed) >= offered.size());
        let stored_heads: Option<Vec<_>> =
            sharing_branches.map(|branch| branch.get_cosigned_head(offered.size())).collect();
        let is_new = |cosignature: &&_| {
            stored_heads
                .as_ref()
                .is_none_or(|stored_heads| stored_heads.iter().any(|head| head.is_new_cosignature(cosignature)))
        };
        let metadata = self.metadata();
        let text = offered.signed_head.head.to_checkpoint_text(origin);
        let mut cosignatures = Vec::new();
        for key in metadata.roster.cosigners() {
            if let Some(cosignature) = offered.find_cosignature(key).filter(is_new) {
                key.verify(&text, cosignature)?;
                cosignatures.push(cosignature.clone());
            }
        }
        if cosignatures.is_empty() {
            return Ok(None);
        }
        if stored_heads.is_none() && feed.signed_head() != Some(offered.signed_head) {
            offered.signed_head.verify(feed.key())?;
        }
        let added = CosignedHead { signed_head: offered.signed_head, cosignatures };
        self.store_cosigned_head(origin, &added)?;
        Ok(Some(added))
    }

    /// Stores cosignatures that need no verification in every branch that contains their head.
    pub(crate) fn store_cosigned_head(&self, origin: &str, cosigned: &CosignedHead) -> Result<()> {
        let branches = self.list_branches(origin);
        for feed in &branches {
            if branches.len() == 1 || feed.contains_head(&cosigned.signed_head.head)? {
                feed.add_cosigned_head(cosigned);
            }
        }
        Ok(())
    }
}
