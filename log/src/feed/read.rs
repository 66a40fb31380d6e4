//! Reading entries, by index and by key.

use std::{ops::Range, sync::Arc};

use counterfoil_verify::{
    Hash,
    leaf::{self, LeafHeader, Time},
    receipt,
};

use super::{Feed, FeedState};
use crate::{
    CorruptionCause, Error, InvalidInput, Result, SignedHead,
    block::{Block, Content, Entry},
    disk::File,
    index::{IndexKey, Posting, Run},
    segment::{Extent, SealedSegment, SegmentTable},
};

/// An entry that has been read, with its feed and index.
#[derive(Clone)]
pub struct StoredEntry {
    pub feed: Arc<Feed>,
    pub index: u64,
    pub(crate) block: Arc<Block>,
}

impl StoredEntry {
    /// The entry's encoded header and content.
    pub fn entry(&self) -> Entry<'_> {
        self.block.entry(self.index)
    }

    /// The leaf header. One of an unknown version has an empty kind and writer.
    pub fn header(&self) -> LeafHeader<'_> {
        self.entry().decode_header().unwrap_or(LeafHeader { kind: "", time: Time(0), writer: "" })
    }

    /// The body, which is empty if it was erased.
    pub fn body(&self) -> &[u8] {
        self.entry().body().unwrap_or_default()
    }

    /// A key that sorts the placements of a receipt earliest first, identically on every replica.
    pub fn sort_key(&self) -> (Time, Arc<str>, u64, Vec<u8>) {
        let salt = match self.entry().content {
            Content::Present { salt, .. } => salt.into(),
            Content::Erased { .. } => Vec::new(),
        };
        (self.header().time, self.feed.origin.clone(), self.index, salt)
    }
}

/// Reads entries and caches the last block, because adjacent entries tend to be read together.
#[derive(Default)]
pub struct EntryReader {
    /// The last block that was read, after its feed's instance id.
    last: Option<(u64, Arc<Block>)>,
    /// A reusable buffer for index lookups.
    candidates: Vec<u64>,
}

impl EntryReader {
    pub fn read_entry(&mut self, feed: &Arc<Feed>, index: u64) -> Result<StoredEntry> {
        let block = match &self.last {
            Some((instance_id, block)) if *instance_id == feed.instance_id && block.indexes().contains(&index) => {
                block.clone()
            }
            _ => {
                let block = Arc::new(feed.read_block(index)?);
                self.last = Some((feed.instance_id, block.clone()));
                block
            }
        };
        Ok(StoredEntry { feed: feed.clone(), index, block })
    }

    /// The placements of the receipt `id` in `feeds`, earliest first. `known_body` has that id, which saves hashing.
    pub fn find_placements(
        &mut self,
        feeds: &[Arc<Feed>],
        id: &Hash,
        known_body: Option<&[u8]>,
    ) -> Result<Vec<StoredEntry>> {
        self.find_placements_except(feeds, id, known_body, None)
    }

    /// Like [`Self::find_placements`], without the placement `known`, which the caller has already.
    pub fn find_placements_except(
        &mut self,
        feeds: &[Arc<Feed>],
        id: &Hash,
        known_body: Option<&[u8]>,
        known: Option<&StoredEntry>,
    ) -> Result<Vec<StoredEntry>> {
        self.find_placements_where(feeds, id, known_body, |feed, index| {
            Ok(known.is_none_or(|known| {
                known.index != index || known.feed.find_storing_branch(index).instance_id != feed.instance_id
            }))
        })
    }

    /// Like [`Self::find_placements`], but reads only the candidates that `should_read` accepts.
    pub fn find_placements_where(
        &mut self,
        feeds: &[Arc<Feed>],
        id: &Hash,
        known_body: Option<&[u8]>,
        mut should_read: impl FnMut(&Feed, u64) -> Result<bool>,
    ) -> Result<Vec<StoredEntry>> {
        let mut found = Vec::new();
        let mut candidates = std::mem::take(&mut self.candidates);
        for feed in feeds {
            candidates.clear();
            feed.find_indexes(IndexKey::from_id(id), &mut candidates)?;
            for index in &candidates {
                if !should_read(feed, *index)? {
                    continue;
                }
                let stored = self.read_entry(feed, *index)?;
                let has_id = |body| known_body == Some(body) || receipt::id(body).is_ok_and(|body_id| body_id == *id);
                if stored.entry().body().is_some_and(has_id) && leaf::is_searchable_kind(stored.header().kind) {
                    found.push(stored);
                }
            }
        }
        self.candidates = candidates;
        if found.len() > 1 {
            found.sort_by_cached_key(StoredEntry::sort_key);
        }
        Ok(found)
    }
}

fn build_missing_entry_error(file: &File, index: u64) -> Error {
    file.corruption_error(0, CorruptionCause::MissingEntry { index })
}

impl FeedState {
    /// The span of the sealed segment that holds entry `index`.
    pub(super) fn find_sealed_span(&self, index: u64) -> Option<Range<u64>> {
        let next_position = self.sealed.partition_point(|first_index| *first_index <= index);
        let end = self.sealed.get(next_position).copied().unwrap_or(self.open.first_index);
        self.sealed[..next_position].last().map(|first_index| *first_index..end).filter(|span| span.contains(&index))
    }
}

impl Feed {
    /// Opens a sealed segment through the cache. The caller holds the state lock, so that a concurrent rewrite cannot
    /// leave the old file in the cache.
    pub(super) fn open_sealed_segment(
        &self,
        _locked_state: &FeedState,
        first_index: u64,
    ) -> Result<Arc<SealedSegment>> {
        let open = || SealedSegment::open(&self.directory, first_index).map(Arc::new);
        self.record_corruption(self.shared.segments.get_or_insert_with(&(self.instance_id, first_index), open))
    }

    /// The block that holds entry `index`, without the bodies that tombstones name.
    pub fn read_block(&self, index: u64) -> Result<Block> {
        match self.read_block_in_time_range(index, None)? {
            (_, Some(block)) => Ok(block),
            (_, None) => unreachable!("only a range of times skips a block"),
        }
    }

    /// The indexes of the block that holds `index`, and the block itself unless it has no entry logged within `times`.
    pub(crate) fn read_block_in_time_range(
        &self,
        index: u64,
        times: Option<&Range<Time>>,
    ) -> Result<(Range<u64>, Option<Block>)> {
        if let Some(parent) = self.parent.as_ref().filter(|_| index < self.start) {
            let (indexes, mut block) = parent.read_block_in_time_range(index, times)?;
            if let Some(block) = &mut block {
                block.retain_range(&(0..self.start));
            }
            return Ok((indexes.start..indexes.end.min(self.start), block));
        }
        self.with_extent(index, |file, extent, first_index, indexes| {
            if times.is_some_and(|times| !extent.overlaps_time_range(times)) {
                return Ok((indexes, None));
            }
            let block = Some(extent.read_block(file, first_index)?).filter(|block| block.indexes().contains(&index));
            let mut block = block.ok_or_else(|| build_missing_entry_error(file, index))?;
            self.redact_erased_bodies(&mut block);
            Ok((block.indexes(), Some(block)))
        })
    }

    /// Locates the block that holds `index`, one of this branch's own entries. Calls `read`, without the state lock,
    /// with the segment's file, the block's extent, the segment's first index and the block's indexes.
    fn with_extent<T>(&self, index: u64, read: impl FnOnce(&File, Extent, u64, Range<u64>) -> Result<T>) -> Result<T> {
        let state = self.state.read();
        let sealed_segment;
        let open_file;
        let (span, file, table) = match state.find_sealed_span(index) {
            Some(span) => {
                sealed_segment = self.open_sealed_segment(&state, span.start)?;
                (span, &sealed_segment.file, &sealed_segment.table)
            }
            None if index < state.frontier.size() => {
                open_file = state.open.file.clone();
                (state.open.first_index..state.frontier.size(), &*open_file, &state.open.table)
            }
            None => return Err(InvalidInput::IndexOutOfRange { origin: self.origin.to_string(), index }.into()),
        };
        let location = table.find_extent(index - span.start);
        drop(state);
        let Some((extent, offsets)) = location else {
            return self.record_corruption(Err(build_missing_entry_error(file, index)));
        };
        let indexes = span.start + offsets.start..span.end.min(span.start.saturating_add(offsets.end));
        self.record_corruption(read(file, extent, span.start, indexes))
    }

    /// Appends whole block frames from the start of `indexes` to `out` as stored, without redacting erased bodies.
    /// Stops at a block that the range cuts or that is too small to send alone, and returns the first index not copied.
    pub(crate) fn copy_frames(&self, mut indexes: Range<u64>, out: &mut Vec<u8>) -> Result<u64> {
        while !indexes.is_empty() && indexes.start >= self.start {
            let copied = self.with_extent(indexes.start, |file, extent, _, block_indexes| {
                if block_indexes.start != indexes.start
                    || block_indexes.end > indexes.end
                    || !extent.is_full(block_indexes.end - block_indexes.start)
                {
                    return Ok(None);
                }
                extent.copy_frame(file, &block_indexes, out).map(|()| Some(block_indexes.end))
            })?;
            let Some(end) = copied else { break };
            indexes.start = end;
        }
        Ok(indexes.start)
    }

    /// Reads the blocks that hold `indexes`, trimmed to that range. The iterator ends after an error.
    pub fn read_blocks(&self, indexes: Range<u64>) -> impl Iterator<Item = Result<Block>> {
        let mut next_index = indexes.start;
        std::iter::from_fn(move || {
            let remaining = next_index..indexes.end;
            let block = (!remaining.is_empty()).then(|| self.read_block(next_index))?;
            next_index = block.as_ref().map_or(indexes.end, |block| block.indexes().end);
            Some(block.map(|mut block| {
                block.retain_range(&remaining);
                block
            }))
        })
    }

    /// Appends the indexes recorded under `key` to `found`, in order. A branch reports only the entries that it stores.
    pub(crate) fn find_indexes(&self, key: IndexKey, found: &mut Vec<u64>) -> Result<()> {
        let state = self.state.read();
        self.record_corruption(state.runs.iter().try_for_each(|run| run.find_indexes(key, found)))?;
        state.open.mem_index.find_indexes(state.open.first_index, key, found);
        Ok(())
    }

    /// Like [`Self::find_indexes`], unordered and including the parents' entries, even those past the branch point.
    pub(crate) fn find_indexes_with_parents(&self, key: IndexKey, found: &mut Vec<u64>) -> Result<()> {
        self.parent.iter().try_for_each(|parent| parent.find_indexes_with_parents(key, found))?;
        self.find_indexes(key, found)
    }

    /// The sorted runs, and the open segment's exact keys, sorted, each with its entry's index.
    pub(crate) fn snapshot_index(&self) -> (Vec<Arc<Run>>, Vec<(IndexKey, u64)>) {
        let state = self.state.read();
        let to_indexed_key = |posting: Posting| (posting.key(), state.open.first_index + posting.offset());
        let runs = state.runs.clone();
        let mut open_keys = state.open.mem_index.exact_postings().map(to_indexed_key).collect::<Vec<_>>();
        drop(state);
        open_keys.sort_unstable();
        (runs, open_keys)
    }

    /// The nearest signed head with more than `size` entries, where one step of sync ends.
    pub(crate) fn find_next_signed_head(&self, size: u64) -> Result<Option<SignedHead>> {
        if let Some(parent) = self.parent.as_ref().filter(|_| size < self.start)
            && let Some(signed) = parent.find_next_signed_head(size)?.filter(|signed| signed.head.size <= self.start)
        {
            return Ok(Some(signed));
        }
        let state = self.state.read();
        let find_in_table = |table: &SegmentTable| table.heads().find(|signed| signed.head.size > size);
        let first_position = state.sealed.partition_point(|first_index| *first_index <= size).saturating_sub(1);
        for first_index in state.sealed[first_position..].iter().filter(|_| size < state.open.first_index) {
            if let Some(signed) = find_in_table(&self.open_sealed_segment(&state, *first_index)?.table) {
                return Ok(Some(signed));
            }
        }
        Ok(find_in_table(&state.open.table).or(state.signed.filter(|signed| signed.head.size > size)))
    }
}
