//! The operations on a feed that moving its segments to a bucket needs.

use std::ops::Range;

use counterfoil_verify::Hash;

use super::Feed;
use crate::{
    Result,
    block::Block,
    disk::Dir,
    segment::{self, SegmentScan},
    segment_object::SegmentObject,
    stub::{self, Stub},
};

impl Feed {
    /// Whether this branch has exactly the leaves that `object`'s name commits to. An unreadable tree counts as no.
    pub(crate) fn contains_object(&self, object: &SegmentObject) -> bool {
        let end = object.span.end;
        end <= self.size() && self.compute_head(end).is_ok_and(|head| head.root.prefix_u64() == object.root)
    }

    pub(crate) fn directory(&self) -> &Dir {
        &self.directory
    }

    /// The first index of the open segment, if it has entries and the feed has lost none.
    pub(crate) fn get_sealable_segment(&self) -> Option<u64> {
        let state = self.state.read();
        (state.loss.is_none() && state.frontier.size() > state.open.first_index).then_some(state.open.first_index)
    }

    /// The span of the segment that starts at `first_index`, if it is sealed and not about to be repacked or repaired.
    pub(crate) fn get_uploadable_span(&self, first_index: u64) -> Option<Range<u64>> {
        let state = self.state.read();
        let position = state.sealed.binary_search(&first_index).ok()?;
        let span = state.find_sealed_span(first_index)?;
        let is_sparse = self.open_sealed_segment(&state, first_index).ok()?.table.is_sparse();
        drop(state);
        let is_packed = || self.maintenance.try_lock().is_some_and(|progress| position < progress.packed_segment_count);
        (!self.is_segment_corrupt(first_index) && (!is_sparse || is_packed())).then_some(span)
    }

    /// Checks that `bytes` are the intact sealed segment that holds `span`, and passes each block to `on_block`.
    pub(crate) fn verify_sealed_segment(
        &self,
        span: &Range<u64>,
        bytes: &[u8],
        mut on_block: impl FnMut(&Block),
    ) -> Result<SegmentScan> {
        let path = self.directory.path().join(segment::format_file_name(span.start));
        let on_block = |block| {
            on_block(&block);
            Ok(())
        };
        let scan = segment::scan_sealed_bytes(&path, bytes, span.start, |_, _| {}, on_block);
        self.record_corruption(scan.and_then(|scan| self.verify_scan_matches_feed(span, &scan).map(|()| scan)))
    }

    /// Closes a cached segment's file, which would otherwise keep its disk space allocated after removal.
    pub(crate) fn evict_cached_segment(&self, first_index: u64) {
        let _state_guard = self.state.write();
        self.shared.segments.remove(&(self.instance_id, first_index));
    }

    /// Whether entry `index` is `writer`'s copy of the receipt `id`, according to its segment's stub. Returns `None` if
    /// the segment has no stub, so the entry must be read. An append that queried the bucket would block every other.
    pub(crate) fn check_remote_duplicate(
        &self,
        index: u64,
        id: &Hash,
        kind: &str,
        writer: &str,
    ) -> Result<Option<bool>> {
        let Some(span) = self.state.read().find_sealed_span(index) else { return Ok(None) };
        let Some(stub) = Stub::open(&self.directory, span.start)? else { return Ok(None) };
        let has_same_fingerprint =
            self.record_corruption(stub.read_fingerprint(&span, index))? == stub::compute_fingerprint(id, kind, writer);
        Ok(Some(has_same_fingerprint && !self.is_erased(index)))
    }
}
