//! Forks. A replica stores every branch, so it can identify each and produce the evidence at any time.

use std::sync::Arc;

use counterfoil_verify::fork::{self, Fork};

use super::Store;
use crate::{Feed, Result, StoredEntry};

impl Store {
    /// The origins that have forked.
    pub fn list_forked_origins(&self) -> Vec<Arc<str>> {
        let origins: Vec<_> = self
            .feeds
            .read()
            .iter()
            .filter(|(_, branches)| branches.len() > 1)
            .map(|(origin, _)| origin.clone())
            .collect();
        origins.into_iter().filter(|origin| self.is_forked(origin)).collect()
    }

    /// Whether the feed `origin` has more than one branch.
    pub fn is_forked(&self, origin: &str) -> bool {
        self.list_branches(origin).len() > 1
    }

    /// The id of a branch of a forked feed: the prefix of its root just after it diverges from the last of the others.
    pub fn compute_branch_id(&self, feed: &Arc<Feed>) -> Result<Option<String>> {
        let others = self.list_branches(feed.origin()).into_iter().filter(|other| !Arc::ptr_eq(other, feed));
        let longest_shared_size = others.map(|other| feed.common_prefix_size(&other)).max();
        longest_shared_size
            .map(|size| Ok(format!("{:.16}", feed.compute_head(feed.size().min(size + 1))?.root)))
            .transpose()
    }

    /// The id of the branch that includes `stored`, if its feed has forked and no other branch includes it.
    pub fn find_entry_branch_id(&self, stored: &StoredEntry) -> Result<Option<String>> {
        match self.find_branches_with_entry(stored).as_slice() {
            [only] => self.compute_branch_id(only),
            _ => Ok(None),
        }
    }

    /// Evidence that `origin` has forked, which `Policy::verify_fork` checks, or `None` if it has not.
    pub fn build_fork_evidence(&self, origin: &str) -> Result<Option<Fork>> {
        let mut heads: Vec<_> =
            self.list_branches(origin).into_iter().filter_map(|feed| Some((feed.signed_head()?, feed))).collect();
        heads.sort_by_key(|(signed, _)| signed.head);
        let [(shorter, _), (longer, feed), ..] = heads.as_slice() else { return Ok(None) };
        Ok(Some(Fork {
            format: fork::FORMAT.into(),
            records: self.metadata().roster.get_trust_chain(origin),
            shorter: shorter.to_checkpoint(feed.key(), &[]),
            longer: longer.to_checkpoint(feed.key(), &[]),
            other_root: feed.compute_head(shorter.head.size)?.root,
            proof: feed.prove_consistency(shorter.head.size, &longer.head)?,
        }))
    }
}
