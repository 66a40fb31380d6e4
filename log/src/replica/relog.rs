//! Logging entries again that can no longer be cosigned: the end of a forked feed, or of a replaced key's feed.

use std::{ops::Range, sync::Arc};

use counterfoil_verify::{
    leaf, receipt,
    record::Retirement,
    roster::{Member, MemberStatus},
};

use super::{
    Replica,
    writer::{UnsaltedEntry, WriterState, find_existing_placement},
};
use crate::{Feed, Result, feed::EntryReader, metadata};

/// The most entries that are logged again in one step, so that new writes are not delayed.
const RELOG_STEP_ENTRIES: u64 = 256;

/// Entries of this replica that no witness will cosign any more.
struct UnprovableRange {
    branch: Arc<Feed>,
    /// The position of `branch` among the branches of its feed.
    branch_number: usize,
    indexes: Range<u64>,
}

impl Replica {
    /// The entries of this replica's forked feeds, and of its previous key's feed, that no witness will cosign.
    fn find_unprovable_ranges(&self) -> Vec<UnprovableRange> {
        let metadata = self.store.metadata();
        let roster = &metadata.roster;
        let own_key = self.public_key();
        let pending_origin = self.identity.read().settings.pending_relog_origin.clone();
        let is_own = |member: &&Member| roster.get_member_lineage(&own_key).any(|own| own.keys == member.keys);
        let mut ranges = Vec::new();
        for origin in self.store.list_forked_origins() {
            let Some(writer) = roster.get_feed_writer(&origin).filter(is_own) else { continue };
            let branches = self.store.list_branches(&origin);
            for (branch_number, branch) in branches.iter().enumerate() {
                let provable_sizes = branches
                    .iter()
                    .map(|other| other.get_quorum_size(roster.policy()).min(other.common_prefix_size(branch)));
                let end = match &writer.status {
                    // Of an earlier key's entries, only those that the owners kept are known not to be an attacker's.
                    MemberStatus::Retired(retirement) => self.compute_kept_size(retirement, branch),
                    MemberStatus::Active => branch.size(),
                    MemberStatus::Suspended => 0,
                };
                let start = provable_sizes.max().unwrap_or(0).max(branch.start_index());
                ranges.push(UnprovableRange { branch: branch.clone(), branch_number, indexes: start..end });
            }
        }
        // If the previous key's feed has forked too, either branch may be the work of whoever stole that key.
        if let Some(origin) = pending_origin
            && let [feed] = self.store.list_branches(&origin).as_slice()
            && let Some(MemberStatus::Retired(retirement)) =
                roster.get_feed_writer(&origin).map(|member| &member.status)
        {
            let kept_size =
                retirement.heads.iter().find(|kept| kept.origin() == origin).map_or(0, |kept| kept.head().size);
            ranges.push(UnprovableRange { branch: feed.clone(), branch_number: 0, indexes: kept_size..feed.size() });
        }
        ranges
    }

    /// The size of the prefix of `branch` that the heads in `retirement` cover.
    fn compute_kept_size(&self, retirement: &Retirement, branch: &Feed) -> u64 {
        let origin = &**branch.origin();
        let kept_heads = retirement.heads.iter().filter(|kept| kept.origin() == origin).map(|kept| kept.head());
        let sizes = kept_heads.filter_map(|head| {
            let kept_branch = self.store.find_branch_with_head(origin, &head).ok()??;
            Some(kept_branch.common_prefix_size(branch).min(head.size))
        });
        sizes.max().unwrap_or(0)
    }

    /// Logs one block of unprovable receipts again, with their writers and times. Returns whether there was one.
    pub(super) fn relog_unprovable_entries(&self, writer: &mut WriterState) -> Result<bool> {
        for UnprovableRange { branch, branch_number, indexes } in self.find_unprovable_ranges() {
            let branch_id = (branch.origin().clone(), branch_number);
            let relogged =
                writer.relogged_ranges.get(&branch_id).filter(|relogged| relogged.start <= indexes.start).cloned();
            let relogged = relogged.unwrap_or(indexes.start..indexes.start);
            let step =
                relogged.end.max(indexes.start)..indexes.end.min(relogged.end.max(indexes.start) + RELOG_STEP_ENTRIES);
            if step.is_empty() {
                continue;
            }
            // An existing copy does not count if its feed has forked too, or continues past the head that the owners
            // kept.
            let metadata = self.store.metadata();
            let mut provable_feeds = self.list_own_feeds();
            provable_feeds.retain(|feed| {
                !self.store.is_forked(feed.origin())
                    && metadata.is_entry_authorized(feed.origin(), feed.size().saturating_sub(1))
            });
            // One block at a time bounds the memory, whatever the size of the receipts.
            let mut block = branch.read_block(step.start)?;
            block.retain_range(&step);
            let mut reader = EntryReader::default();
            let mut entries = Vec::new();
            let mut ids = Vec::new();
            // A token issued past the kept head would otherwise lapse with the old key.
            let is_lapsed_token =
                |kind, index| kind == metadata::TOKEN_KIND && !metadata.is_entry_authorized(branch.origin(), index);
            for (entry, index) in block.entries().zip(block.indexes()) {
                if let Some((header, body)) = entry.decode_header().zip(entry.body())
                    && (leaf::is_receipt_kind(header.kind) || is_lapsed_token(header.kind, index))
                    && let Ok(id) = receipt::id(body)
                    && find_existing_placement(&mut reader, &provable_feeds, header.kind, header.writer, &id, body)?
                        .is_none()
                {
                    entries.push(UnsaltedEntry { header: entry.header, body });
                    ids.push(id);
                }
            }
            self.with_feed(writer, |feed, key| self.write_entries(feed, key, feed.size(), &entries, &ids))?;
            writer.relogged_ranges.insert(branch_id, relogged.start..block.indexes().end);
            return Ok(true);
        }
        // Whatever reaches the old feed from now on was not written here.
        let mut identity = self.identity.write();
        if identity.settings.pending_relog_origin.is_some() {
            identity.update_settings(&self.directory, |settings| settings.pending_relog_origin = None)?;
        }
        Ok(false)
    }
}
