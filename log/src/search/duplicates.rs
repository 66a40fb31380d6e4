//! Which entries may share their id with another.
//!
//! Few do. So once a search has looked up many ids one by one, a single pass over the sorted ids of every feed
//! finds them all, and the other entries need no lookup.

use foldhash::HashMap;

use super::SearchScope;
use crate::{
    Feed, Result,
    index::{self, IndexKey, SortedStream},
};

/// One lookup costs about as much as this many entries of the full pass.
const ENTRIES_PER_LOOKUP: u64 = 256;
/// The full pass is considered once in this many lookups.
const LOOKUPS_PER_CHECK: u64 = 64;
const WORD_BITS: u64 = u64::BITS as u64;

/// Rules out entries that cannot share their id with another.
#[derive(Default)]
pub struct DuplicateIdFilter {
    lookup_count: u64,
    /// After the full pass: by feed instance id, a bitmap of the entries whose index key occurs more than once.
    bitmaps: Option<HashMap<u64, Vec<u64>>>,
}

impl DuplicateIdFilter {
    /// Whether another placement may have the id of entry `index` of `feed`. Always true before the full pass.
    pub fn may_have_duplicate(&mut self, scope: &SearchScope, feed: &Feed, index: u64) -> Result<bool> {
        self.lookup_count += 1;
        let count_entries = || scope.heads.iter().map(|(_, head)| head.size).sum::<u64>();
        if self.bitmaps.is_none()
            && self.lookup_count.is_multiple_of(LOOKUPS_PER_CHECK)
            && self.lookup_count * ENTRIES_PER_LOOKUP > count_entries()
        {
            self.bitmaps = Some(build_bitmaps(scope)?);
        }
        let Some(bitmaps) = &self.bitmaps else { return Ok(true) };
        let bitmap = bitmaps.get(&feed.find_storing_branch(index).instance_id());
        let word = bitmap.and_then(|bitmap| bitmap.get((index / WORD_BITS) as usize));
        Ok(word.is_some_and(|word| word >> (index % WORD_BITS) & 1 == 1))
    }
}

/// An exact key, the instance id of a feed, and the index of an entry with that key.
type FeedPosting = (IndexKey, u64, u64);

/// Merges the exact keys of every feed in `scope`, and marks the entries whose key repeats.
fn build_bitmaps(scope: &SearchScope) -> Result<HashMap<u64, Vec<u64>>> {
    let snapshots: Vec<_> = scope.feeds.iter().map(|feed| (feed.instance_id(), feed.snapshot_index())).collect();
    let mut streams: Vec<SortedStream<FeedPosting>> = Vec::new();
    for (instance_id, (runs, open_keys)) in &snapshots {
        streams.push(Box::new(open_keys.iter().map(|(key, index)| Ok((*key, *instance_id, *index)))));
        for run in runs {
            let exact =
                run.stream_postings().take_while(|posting| posting.as_ref().map_or(true, |(key, _)| key.is_exact()));
            streams.push(Box::new(exact.map(|posting| posting.map(|(key, index)| (key, *instance_id, index)))));
        }
    }
    let mut bitmaps = HashMap::<u64, Vec<u64>>::default();
    let mut previous: Option<FeedPosting> = None;
    for posting in index::merge_streams(streams) {
        let posting = posting?;
        if let Some(previous) = previous
            && previous.0 == posting.0
        {
            for (_, instance_id, index) in [previous, posting] {
                let bitmap = bitmaps.entry(instance_id).or_default();
                let word = (index / WORD_BITS) as usize;
                bitmap.resize(bitmap.len().max(word + 1), 0);
                bitmap[word] |= 1 << (index % WORD_BITS);
            }
        }
        previous = Some(posting);
    }
    Ok(bitmaps)
}
