//! Finding the matches in one range of one feed.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use counterfoil_verify::{
    leaf::LeafHeader,
    query::{Query, RefDirection},
};
use rayon::prelude::*;

use crate::{
    Feed, Result,
    block::LeafHeaderReader,
    index::{GROUP_ENTRIES, IndexKey},
};

/// The most entries that one thread reads at a time.
const SCAN_CHUNK_ENTRIES: u64 = 1024;
const MAX_CHUNKS_PER_READ: usize = 64;
/// Reading this many entry groups is faster than looking up another key, which most entries may have.
const FEW_GROUPS: usize = 16;

/// A cursor over the matches in one range of one feed.
pub struct FeedScanner {
    feed: Arc<Feed>,
    /// The entries not yet read.
    remaining: Range<u64>,
    /// The entry groups in which the index allows a match, or `None` if the index was not consulted.
    groups: Option<VecDeque<u64>>,
    is_reversed: bool,
    /// The number of chunks in the next read. It doubles, so that a first page is fast and a long scan uses every core.
    chunks_per_read: usize,
}

/// Sets of keys, such that a match has at least one key of each set.
fn compute_required_keys(query: &Query) -> Vec<Vec<IndexKey>> {
    let equalities = query.conditions().iter().filter_map(|condition| condition.as_equality());
    let mut sets: Vec<Vec<_>> =
        equalities.map(|(path, texts)| texts.map(|text| IndexKey::from_field(path, text)).collect()).collect();
    let (writer, kind) = query.writer_and_kind();
    sets.extend(
        writer.map(IndexKey::from_writer).into_iter().chain(kind.map(IndexKey::from_kind)).map(|key| vec![key]),
    );
    if !query.ids().is_empty() {
        sets.push(query.ids().iter().map(IndexKey::from_id).collect());
    }
    sets.extend(query.anchor().map(|anchor| {
        let backward_key =
            (anchor.direction == RefDirection::Both).then(|| IndexKey::from_field("refs", &anchor.id.to_string()));
        anchor.referenced_ids.iter().map(IndexKey::from_id).chain(backward_key).collect()
    }));
    sets
}

impl FeedScanner {
    /// Creates a scanner for the entries `remaining` of `feed`, narrowed by the index where that pays.
    pub fn new(feed: Arc<Feed>, remaining: Range<u64>, query: &Query, is_reversed: bool) -> Result<Self> {
        let mut groups: Option<Vec<u64>> = None;
        for keys in compute_required_keys(query) {
            if remaining.end - remaining.start <= SCAN_CHUNK_ENTRIES
                || groups.as_ref().is_some_and(|groups| groups.len() <= FEW_GROUPS)
            {
                break;
            }
            let mut found = Vec::new();
            keys.iter().try_for_each(|key| feed.find_indexes_with_parents(*key, &mut found))?;
            for index in &mut found {
                *index /= GROUP_ENTRIES;
            }
            found
                .retain(|group| (group + 1) * GROUP_ENTRIES > remaining.start && group * GROUP_ENTRIES < remaining.end);
            found.sort();
            found.dedup();
            if let Some(earlier) = &groups {
                let mut earlier = earlier.iter().peekable();
                found.retain(|group| {
                    while earlier.next_if(|other| *other < group).is_some() {}
                    earlier.peek() == Some(&group)
                });
            }
            groups = Some(found);
        }
        Ok(Self { feed, remaining, groups: groups.map(Into::into), is_reversed, chunks_per_read: 1 })
    }

    /// The boundary between the entries that have been read and those that have not.
    pub fn position(&self) -> u64 {
        if self.is_reversed { self.remaining.end } else { self.remaining.start }
    }

    /// Removes the next adjacent groups, up to one chunk, from `groups`, and returns the indexes of their entries.
    fn pop_adjacent_groups(groups: &mut VecDeque<u64>, is_reversed: bool) -> Option<Range<u64>> {
        let first = if is_reversed { groups.pop_back() } else { groups.pop_front() }?;
        let mut adjacent = first..first + 1;
        while (adjacent.end - adjacent.start) * GROUP_ENTRIES < SCAN_CHUNK_ENTRIES {
            let next = if is_reversed {
                groups.pop_back_if(|group| *group + 1 == adjacent.start)
            } else {
                groups.pop_front_if(|group| *group == adjacent.end)
            };
            let Some(group) = next else { break };
            adjacent = adjacent.start.min(group)..adjacent.end.max(group + 1);
        }
        Some(adjacent.start * GROUP_ENTRIES..adjacent.end * GROUP_ENTRIES)
    }

    fn take_next_chunk(&mut self) -> Option<Range<u64>> {
        let Range { start, end } = self.remaining;
        let chunk = match &mut self.groups {
            Some(groups) => Self::pop_adjacent_groups(groups, self.is_reversed).unwrap_or(if self.is_reversed {
                0..0
            } else {
                end..end
            }),
            None if self.is_reversed => end.saturating_sub(SCAN_CHUNK_ENTRIES)..end,
            None => start..start + SCAN_CHUNK_ENTRIES,
        };
        let chunk = chunk.start.clamp(start, end)..chunk.end.clamp(start, end);
        self.remaining = if self.is_reversed { start..chunk.start } else { chunk.end..end };
        (!chunk.is_empty()).then_some(chunk)
    }

    /// Reads the next chunks, and returns each match's index with the value that `project` computes from it, or `None`
    /// at the end.
    pub fn read_next_matches<T: Send>(
        &mut self,
        query: &Query,
        project: impl Fn(&LeafHeader, &[u8]) -> T + Sync,
    ) -> Result<Option<Vec<(u64, T)>>> {
        let count = self.chunks_per_read;
        let chunks: Vec<_> = std::iter::from_fn(|| self.take_next_chunk()).take(count).collect();
        self.chunks_per_read = MAX_CHUNKS_PER_READ.min(count * 2);
        let scan_chunk = |chunk: &Range<u64>| self.read_chunk(chunk.clone(), query, &project);
        match chunks.as_slice() {
            [] => Ok(None),
            [only] => scan_chunk(only).map(Some),
            many => {
                Ok(Some(many.par_iter().map(scan_chunk).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect()))
            }
        }
    }

    fn read_chunk<T>(
        &self,
        mut chunk: Range<u64>,
        query: &Query,
        project: impl Fn(&LeafHeader, &[u8]) -> T,
    ) -> Result<Vec<(u64, T)>> {
        let mut matches = Vec::new();
        while !chunk.is_empty() {
            let (indexes, block) = self.feed.read_block_in_time_range(chunk.start, Some(&query.time_range()))?;
            let block_indexes = chunk.start..chunk.end.min(indexes.end);
            chunk.start = indexes.end;
            let Some(block) = &block else { continue };
            let mut header_reader = LeafHeaderReader::default();
            for index in block_indexes {
                let entry = block.entry(index);
                if let Some((header, body)) = header_reader.read(&entry).zip(entry.body())
                    && query.matches_leaf_header(&header)
                    && query.matches_body(body)
                {
                    matches.push((index, project(&header, body)));
                }
            }
        }
        if self.is_reversed {
            matches.reverse();
        }
        Ok(matches)
    }
}
