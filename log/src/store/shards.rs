//! Which entries of a shard's feeds a ceremony has superseded.

use counterfoil_verify::{Hash, shard::AppliedExtent};

use super::Store;
use crate::{Feed, Result, StoredEntry};

impl Store {
    /// The index of the first entry of `feed` that is in quarantine, if any, and the id of the record that superseded
    /// it.
    ///
    /// No entry is known to lie past a cut until every head of the cut is stored.
    pub fn find_first_superseded_entry(&self, feed: &Feed) -> Result<Option<(u64, Hash)>> {
        let Some(AppliedExtent::UpTo { heads, superseded_by }) =
            self.metadata().roster.get_applied_extent(feed.origin())
        else {
            return Ok(None);
        };
        let mut kept_size = 0;
        for head in heads {
            let Some(branch) = self.find_branch_with_head(feed.origin(), &head)? else { return Ok(None) };
            kept_size = branch.common_prefix_size(feed).min(head.size).max(kept_size);
        }
        Ok((kept_size < feed.size()).then_some((kept_size, superseded_by)))
    }

    /// The id of the record that superseded `stored`, if that entry is in quarantine.
    pub fn find_superseding_record(&self, stored: &StoredEntry) -> Result<Option<Hash>> {
        Ok(self
            .find_first_superseded_entry(&stored.feed)?
            .filter(|(first_index, _)| stored.index >= *first_index)
            .map(|(_, superseded_by)| superseded_by))
    }
}
