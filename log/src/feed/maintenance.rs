//! Background work on a feed: merging the index, packing, scrubbing and repairing.
//!
//! Packing, repair and erasure all rewrite one sealed segment, through the same check that its leaves are unchanged.

use std::{ops::Range, sync::Arc};

use counterfoil_verify::leaf::LeafHasher;

use super::{
    Feed,
    derived::{index_segment, require_span_end},
    erasure,
};
use crate::{
    CorruptionCause, Error, InvalidInput, Result, SignedHead,
    block::{self, Block},
    disk::Dir,
    index::{self, Posting, Run, SortedStream},
    segment::{self, ScanEnd, SegmentHeader, SegmentScan},
    stub::Stub,
    tree::PendingTreeNodes,
};

/// What maintenance remembers between rounds.
pub(super) struct MaintenanceProgress {
    /// How many sealed segments have been considered for packing.
    pub packed_segment_count: usize,
    purge_state: erasure::PurgeState,
}

impl MaintenanceProgress {
    /// The initial progress. The two newest sealed segments are considered again, in case a restart interrupted
    /// packing.
    pub fn load(directory: &Dir, sealed_count: usize) -> Self {
        Self { packed_segment_count: sealed_count.saturating_sub(2), purge_state: erasure::load_purge_state(directory) }
    }
}

impl Feed {
    /// Runs one round of every maintenance job except scrubbing.
    pub(crate) fn run_maintenance(&self) -> Result<()> {
        self.maintain_tail()?;
        self.seal_corrupt_segment()?;
        let mut progress = self.maintenance.lock();
        // Each job runs even if an earlier one fails on corruption that a peer has yet to repair.
        let results = [
            self.purge_erased_bodies(&mut progress.purge_state),
            self.rebuild_corrupt_index(),
            self.merge_runs(),
            self.pack_sparse_segments(&mut progress),
        ];
        self.record_corruption(results.into_iter().collect())
    }

    fn merge_runs(&self) -> Result<()> {
        loop {
            let runs = self.state.read().runs.clone();
            let Some(mergeable) = index::find_runs_to_merge(&runs) else { return Ok(()) };
            self.replace_runs(
                mergeable[0].span.start..mergeable[mergeable.len() - 1].span.end,
                mergeable.iter().map(|run| run.stream_postings()).collect(),
            )?;
        }
    }

    /// Merges sorted `streams` into one run for `span`, which replaces the runs that covered it.
    pub(super) fn replace_runs(&self, span: Range<u64>, streams: Vec<SortedStream>) -> Result<()> {
        let postings = index::merge_streams(streams)
            .map(|posting| posting.map(|(key, index)| Posting::new(key, index - span.start)));
        let run = Run::write(&self.index_directory(), span.clone(), postings)?;
        self.install_runs(span, vec![Arc::new(run)])
    }

    fn install_runs(&self, span: Range<u64>, new_runs: Vec<Arc<Run>>) -> Result<()> {
        let mut state = self.state.write();
        let [from, to] = [span.start, span.end].map(|bound| state.runs.partition_point(|run| run.span.start < bound));
        let old_runs: Vec<_> = state.runs.splice(from..to, new_runs.iter().cloned()).collect();
        drop(state);
        let mut stale_runs = old_runs.iter().filter(|old_run| new_runs.iter().all(|run| run.span != old_run.span));
        stale_runs.try_for_each(|run| run.remove(&self.index_directory()))
    }

    fn rebuild_corrupt_index(&self) -> Result<()> {
        let index_directory = self.index_directory();
        if !self.corruptions.lock().keys().any(|file| file.starts_with(index_directory.path())) {
            return Ok(());
        }
        let mut runs = Vec::new();
        for span in self.list_sealed_spans() {
            runs.push(Arc::new(index_segment(&self.directory, self.start, span)?.1));
        }
        self.install_runs(self.start..runs.last().map_or(self.start, |run| run.span.end), runs)?;
        self.corruptions.lock().retain(|file, _| !file.starts_with(index_directory.path()));
        tracing::info!("rebuilt the index of {}", self.origin);
        Ok(())
    }

    pub(super) fn list_sealed_spans(&self) -> Vec<Range<u64>> {
        let state = self.state.read();
        state.sealed.iter().filter_map(|first_index| state.find_sealed_span(*first_index)).collect()
    }

    /// Repacks sealed segments in which single-entry commits have left one block each.
    fn pack_sparse_segments(&self, progress: &mut MaintenanceProgress) -> Result<()> {
        for span in self.list_sealed_spans().into_iter().skip(progress.packed_segment_count) {
            progress.packed_segment_count += 1;
            let sealed = self.open_sealed_segment(&self.state.read(), span.start)?;
            if sealed.table.is_sparse() {
                let blocks = self.read_blocks(span.clone()).collect::<Result<Vec<_>>>()?;
                self.rewrite_segment(span, &blocks, sealed.table.heads().collect())?;
            }
        }
        Ok(())
    }

    /// Replaces the sealed segment at `span` with `blocks` and `heads`, after checking that the leaves are the same.
    pub(super) fn rewrite_segment(&self, span: Range<u64>, blocks: &[Block], heads: Vec<SignedHead>) -> Result<()> {
        let entries = block::collect_entries(blocks);
        let mut hasher = LeafHasher::default();
        let header = SegmentHeader { frontier: self.compute_frontier(span.start)?, signed_head: None };
        let mut frontier = header.frontier.clone();
        for entry in &entries {
            frontier.push(entry.compute_leaf_hash(&mut hasher));
        }
        if frontier.head() != self.compute_head(span.end)? {
            return Err(InvalidInput::RootMismatch { origin: self.origin.to_string(), size: span.end }.into());
        }
        let name = segment::format_file_name(span.start);
        self.directory.stage_file(&name, |file| file.write(0, &segment::encode_segment(&header, &entries, &heads)))?;
        self.tail.lock().stored_bytes = None;
        let _state_guard = self.state.write();
        self.shared.segments.remove(&(self.instance_id, span.start));
        self.directory.publish_file(&name)
    }

    /// Verifies the segment that holds entry `index` and the data derived from it, and records any corruption. Returns
    /// the next segment's first index, or `None` after the open segment.
    pub(crate) fn scrub_segment(&self, index: u64) -> Option<u64> {
        let _maintenance_guard = self.maintenance.lock();
        let span = self.state.read().find_sealed_span(index.max(self.start));
        let _ = self.record_corruption(
            span.as_ref().map_or_else(|| self.scrub_open_segment(), |span| self.scrub_sealed_segment(span)),
        );
        span.map(|span| span.end)
    }

    fn scrub_sealed_segment(&self, span: &Range<u64>) -> Result<()> {
        let mut tree_nodes = PendingTreeNodes::default();
        let scan = segment::scan_sealed_file(
            &self.directory,
            span.start,
            |level, hash| tree_nodes.add_node(level, hash),
            |_| Ok(()),
        )?;
        self.verify_scan_matches_feed(span, &scan)?;
        Stub::open(&self.directory, span.start)?.map_or(Ok(()), |stub| stub.verify_checksums())?;
        self.state.read().tree.verify_hashes(span.start, &tree_nodes)?;
        let run = self.state.read().runs.iter().find(|run| run.span.start == span.start).cloned();
        run.map_or(Ok(()), |run| run.verify_checksums())
    }

    /// Checks that a scan found this feed's entries, and all of `span`.
    pub(super) fn verify_scan_matches_feed(&self, span: &Range<u64>, scan: &SegmentScan) -> Result<()> {
        require_span_end(&self.directory, span, scan)?;
        if scan.frontier.head() != self.compute_head(span.end)? {
            let path = self.directory.path().join(segment::format_file_name(span.start));
            let cause = CorruptionCause::RootMismatch { first_index: span.start, last_index: span.end - 1 };
            return Err(Error::corrupted(&path, 0, cause));
        }
        Ok(())
    }

    fn scrub_open_segment(&self) -> Result<()> {
        let tail = self.tail.lock();
        if tail.write_error.is_some() || tail.orphaned_segments.is_some() {
            return Ok(());
        }
        let file = tail.file.clone();
        let length = tail.length;
        let first_index = self.state.read().open.first_index;
        drop(tail);
        match segment::scan_segment(file.path(), &file.read(0, length as usize)?, first_index, |_, _| {}, |_| Ok(()))?
            .end
        {
            ScanEnd::Torn(corruption) | ScanEnd::Corrupted(corruption) => Err(Error::Corrupted(corruption)),
            ScanEnd::Open | ScanEnd::Sealed => Ok(()),
        }
    }

    /// The span of a corrupt sealed segment, whose entries [`crate::Store::repair_segment`] needs from a peer.
    pub fn find_corrupt_span(&self) -> Option<Range<u64>> {
        let state = self.state.read();
        let first_index = state.sealed.iter().find(|first_index| self.is_segment_corrupt(**first_index))?;
        state.find_sealed_span(*first_index)
    }

    pub(crate) fn is_segment_corrupt(&self, first_index: u64) -> bool {
        self.corruptions.lock().keys().any(|file| file.ends_with(segment::format_file_name(first_index)))
    }

    /// Seals a corrupt open segment. That saves its tree from memory, so a restart loses nothing after the corruption.
    fn seal_corrupt_segment(&self) -> Result<()> {
        let first_index = self.state.read().open.first_index;
        if !self.is_segment_corrupt(first_index) {
            return Ok(());
        }
        self.seal_open_segment()?;
        self.repair_empty_segment(first_index)
    }

    /// Rewrites the header of an empty open segment. It cannot be sealed, so no peer would repair it.
    fn repair_empty_segment(&self, first_index: u64) -> Result<()> {
        let tail = self.tail.lock();
        let state = self.state.read();
        let header = SegmentHeader { frontier: state.frontier.clone(), signed_head: state.signed }.encode_frame();
        if state.frontier.size() == first_index && tail.length == header.len() as u64 {
            tail.file.write(0, &header).and_then(|()| tail.file.sync())?;
            self.corruptions.lock().retain(|file, _| !file.ends_with(segment::format_file_name(first_index)));
        }
        Ok(())
    }

    /// Replaces the corrupt segment at `span`. The caller must have verified the signatures of `heads`.
    pub(crate) fn repair_segment(
        &self,
        span: Range<u64>,
        mut blocks: Vec<Block>,
        mut heads: Vec<SignedHead>,
    ) -> Result<()> {
        let _maintenance_guard = self.maintenance.lock();
        if self.state.read().find_sealed_span(span.start) != Some(span.clone()) {
            return Err(Error::WriteConflict { origin: self.origin.clone(), index: span.start });
        }
        for block in &mut blocks {
            block.retain_range(&span);
            self.redact_erased_bodies(block);
        }
        heads.retain(|signed| {
            span.contains(&signed.head.size.wrapping_sub(1)) && self.contains_head(&signed.head).unwrap_or(false)
        });
        heads.sort_by_key(|signed| signed.head);
        heads.dedup_by_key(|signed| signed.head);
        self.rewrite_segment(span.clone(), &blocks, heads)?;
        self.corruptions.lock().retain(|file, _| !file.ends_with(segment::format_file_name(span.start)));
        tracing::info!("repaired entries {} to {} of {}", span.start, span.end - 1, self.origin);
        Ok(())
    }
}
