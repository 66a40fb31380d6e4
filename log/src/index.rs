//! The index: from a key to the entries that may have it. It is derived from the segments.
//!
//! Keys are short hashes, so a hit is only a candidate, and the caller reads the entry to confirm it. Each sealed
//! segment adds one sorted run, and runs are merged in the background. The open segment's keys are in memory.

mod bloom;
pub mod keys;
mod run;

use std::{ops::Range, sync::Arc};

use foldhash::{HashMap, HashSet};
use itertools::Itertools;
pub use keys::IndexKey;
pub use run::Run;

use crate::{Result, disk::Dir};

/// A field's key is recorded once for each group of this many entries in which it occurs.
pub const GROUP_ENTRIES: u64 = 32;
/// The number of runs that one merge combines.
const MERGE_WIDTH: usize = 4;
/// The capacity that [`MemIndex::group_keys`] keeps from one group to the next.
const RETAINED_GROUP_KEYS: usize = 1024;

/// A key and an entry's offset within a run, in one sortable number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Posting(u64);

impl Posting {
    const OFFSET_BITS: u32 = 24;

    pub fn new(key: IndexKey, offset: u64) -> Self {
        Self(key.0 << Self::OFFSET_BITS | offset)
    }

    pub fn key(self) -> IndexKey {
        IndexKey(self.0 >> Self::OFFSET_BITS)
    }

    pub fn offset(self) -> u64 {
        self.0 & ((1 << Self::OFFSET_BITS) - 1)
    }
}

/// The keys of one segment's entries, in memory.
#[derive(Default)]
pub struct MemIndex {
    /// The first offset of each exact key. Any others are in `repeats`.
    exact: HashMap<IndexKey, u32>,
    repeats: HashMap<IndexKey, Vec<u32>>,
    fields: Vec<Posting>,
    /// The number of the entry group being added.
    group: u64,
    /// The field keys that have been recorded for `group`.
    group_keys: HashSet<IndexKey>,
}

impl MemIndex {
    /// Adds a key of entry `index`, in the segment that starts at `first_index`.
    #[inline]
    pub fn add_key(&mut self, first_index: u64, index: u64, key: IndexKey) {
        let offset = (index - first_index) as u32;
        if key.is_exact() {
            let first_offset = *self.exact.entry(key).or_insert(offset);
            if first_offset != offset {
                self.repeats.entry(key).or_default().push(offset);
            }
            return;
        }
        if self.group != index / GROUP_ENTRIES {
            self.group = index / GROUP_ENTRIES;
            self.group_keys.clear();
            self.group_keys.shrink_to(RETAINED_GROUP_KEYS);
        }
        let is_new_in_group = self.group_keys.insert(key);
        if is_new_in_group {
            self.fields.push(Posting::new(key, offset.into()));
        }
    }

    /// Appends the indexes recorded under `key` to `found`, for the segment that starts at `first_index`.
    pub fn find_indexes(&self, first_index: u64, key: IndexKey, found: &mut Vec<u64>) {
        if !key.is_exact() {
            found.extend(
                self.fields.iter().filter(|posting| posting.key() == key).map(|posting| first_index + posting.offset()),
            );
        } else if let Some(offset) = self.exact.get(&key) {
            let offsets = std::iter::once(offset).chain(self.repeats.get(&key).into_iter().flatten());
            found.extend(offsets.map(|offset| first_index + u64::from(*offset)));
        }
    }

    pub fn field_count(&self) -> usize {
        self.fields.len()
    }

    pub fn exact_postings(&self) -> impl Iterator<Item = Posting> {
        let repeats = self.repeats.iter().flat_map(|(key, offsets)| offsets.iter().map(move |offset| (key, offset)));
        self.exact.iter().chain(repeats).map(|(key, offset)| Posting::new(*key, (*offset).into()))
    }

    pub fn to_sorted_postings(&self) -> Vec<Posting> {
        let mut postings: Vec<_> = self.exact_postings().chain(self.fields.iter().copied()).collect();
        postings.sort_unstable();
        postings
    }
}

/// Opens the widest runs that cover consecutive entries from `indexes.start`, without passing `indexes.end`.
pub fn open_covering_runs(directory: &Dir, indexes: Range<u64>) -> Result<Vec<Arc<Run>>> {
    let spans: Vec<_> = directory.list()?.iter().filter_map(|name| Run::parse_span(name)).collect();
    let mut runs = Vec::new();
    let mut next_index = indexes.start;
    while let Some(end) =
        spans.iter().filter(|span| span.start == next_index && span.end <= indexes.end).map(|span| span.end).max()
    {
        runs.push(Arc::new(Run::open(directory, next_index..end)?));
        next_index = end;
    }
    Ok(runs)
}

/// Removes every run in `directory` but `kept`: those that merges, rebuilds and crashes have left behind.
pub fn remove_stale_runs(directory: &Dir, kept: &[Arc<Run>]) -> Result<()> {
    let is_stale = |name: &&String| Run::parse_span(name).is_some_and(|span| kept.iter().all(|run| run.span != span));
    directory.list()?.iter().filter(is_stale).try_for_each(|name| directory.remove(name))
}

/// Finds adjacent runs to merge: the oldest has at most two fifths of their entries, and all their offsets fit in a
/// posting.
pub fn find_runs_to_merge(runs: &[Arc<Run>]) -> Option<&[Arc<Run>]> {
    runs.windows(MERGE_WIDTH).find(|window| {
        let oldest = &window[0].span;
        let total = window[MERGE_WIDTH - 1].span.end - window[0].span.start;
        (oldest.end - oldest.start) * 5 <= total * 2 && total <= 1 << Posting::OFFSET_BITS
    })
}

/// Sorted keys, each with the index of an entry.
pub type SortedStream<'a, T = (IndexKey, u64)> = Box<dyn Iterator<Item = Result<T>> + 'a>;

/// Merges sorted streams into one.
pub fn merge_streams<'a, T: Ord + Copy + 'a>(
    streams: Vec<SortedStream<'a, T>>,
) -> impl Iterator<Item = Result<T>> + 'a {
    // An error sorts first, so that it surfaces at once.
    streams.into_iter().kmerge_by(|left, right| left.as_ref().ok() < right.as_ref().ok())
}
