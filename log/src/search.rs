//! Query execution. The index only narrows the scan: every match is confirmed by reading the receipt.
//!
//! A result is a function of the query and the heads that it covers, so it is the same on every replica. Each head has
//! one scanner. Scanners read in index order and are merged by time logged, and a receipt with several placements
//! appears at the earliest one that matches.

mod count;
mod duplicates;
mod scanner;
mod scope;

use std::collections::VecDeque;

pub use count::{Grouping, MatchCounts};
use counterfoil_verify::{Hash, leaf::Time, query::Query, receipt};
use duplicates::DuplicateIdFilter;
use scanner::FeedScanner;
pub use scope::{HeadRef, HeadRefSet, SearchScope};

use crate::{InvalidInput, Result, StoredEntry, feed::EntryReader};

/// A receipt that matches.
pub struct Hit {
    pub id: Hash,
    /// The position in [`SearchScope::heads`] of the head that it was found under.
    pub head_index: usize,
    /// The placement at which it was found.
    pub matched_entry: StoredEntry,
    /// All its placements under the scope's heads, earliest first.
    pub placements: Vec<StoredEntry>,
}

/// Selects the one placement at which a receipt is reported.
struct HitDeduplicator {
    reader: EntryReader,
    duplicate_filter: DuplicateIdFilter,
}

impl HitDeduplicator {
    fn new() -> Self {
        Self { reader: EntryReader::default(), duplicate_filter: DuplicateIdFilter::default() }
    }

    /// The hit for entry `index` under the head at `head_index`, unless the receipt is reported at another placement or
    /// was before `since`.
    fn resolve_hit(
        &mut self,
        scope: &SearchScope,
        query: &Query,
        head_index: usize,
        index: u64,
    ) -> Result<Option<Hit>> {
        let matched_entry = self.reader.read_entry(&scope.scan_ranges[head_index].0, index)?;
        let Some(id) = matched_entry.entry().body().and_then(|body| receipt::id(body).ok()) else { return Ok(None) };
        let mut placements = Vec::new();
        if self.duplicate_filter.may_have_duplicate(scope, &matched_entry.feed, index)? {
            placements = EntryReader::default().find_placements_except(
                &scope.feeds,
                &id,
                Some(matched_entry.body()),
                Some(&matched_entry),
            )?;
        }
        placements.retain(|other| scope.contains_entry(other));
        let takes_precedence = |other: &StoredEntry| {
            query.matches_leaf_header(&other.header())
                && (scope.is_before_since(other) || other.sort_key() < matched_entry.sort_key())
        };
        if placements.iter().any(takes_precedence) {
            return Ok(None);
        }
        placements.push(matched_entry.clone());
        if placements.len() > 1 {
            placements.sort_by_cached_key(StoredEntry::sort_key);
        }
        Ok(Some(Hit { id, head_index, matched_entry, placements }))
    }
}

/// The scanner of one head, with the index and time of each match that it has read ahead.
struct BufferedScanner {
    scanner: FeedScanner,
    matches: VecDeque<(u64, Time)>,
}

/// A running query, which yields one receipt at a time.
pub struct Search {
    scope: SearchScope,
    query: Query,
    is_newest_first: bool,
    scanners: Vec<BufferedScanner>,
    deduplicator: HitDeduplicator,
}

impl Search {
    /// Starts a search, or resumes from the [`Self::positions`] of an earlier one with the same scope.
    pub fn new(scope: SearchScope, mut query: Query, is_newest_first: bool, positions: Option<&[u64]>) -> Result<Self> {
        scope.resolve_query(&mut query)?;
        let head_count = scope.scan_ranges.len();
        if let Some(positions) = positions
            && positions.len() != head_count
        {
            return Err(InvalidInput::CursorMismatch { position_count: positions.len(), head_count }.into());
        }
        let mut scanners = Vec::new();
        for (head_index, (feed, span)) in scope.scan_ranges.iter().enumerate() {
            let remaining = match positions.map(|positions| positions[head_index].clamp(span.start, span.end)) {
                None => span.clone(),
                Some(position) if is_newest_first => span.start..position,
                Some(position) => position..span.end,
            };
            let scanner = FeedScanner::new(feed.clone(), remaining, &query, is_newest_first)?;
            scanners.push(BufferedScanner { scanner, matches: VecDeque::new() });
        }
        Ok(Self { scope, query, is_newest_first, scanners, deduplicator: HitDeduplicator::new() })
    }

    /// The heads that the search covers.
    pub fn scope(&self) -> &SearchScope {
        &self.scope
    }

    /// The query, with its anchor resolved.
    pub fn query(&self) -> &Query {
        &self.query
    }

    /// For each head, the boundary between the entries that have been returned and those that have not.
    pub fn positions(&self) -> Vec<u64> {
        let get_position = |BufferedScanner { scanner, matches }: &BufferedScanner| {
            matches.front().map_or(scanner.position(), |(index, _)| index + u64::from(self.is_newest_first))
        };
        self.scanners.iter().map(get_position).collect()
    }

    /// The next matching receipt, or `None` at the end of the scope.
    pub fn next_hit(&mut self) -> Result<Option<Hit>> {
        loop {
            for BufferedScanner { scanner, matches } in &mut self.scanners {
                while matches.is_empty() {
                    let Some(batch) = scanner.read_next_matches(&self.query, |header, _| header.time)? else { break };
                    matches.extend(batch);
                }
            }
            let fronts = self.scanners.iter().enumerate().filter_map(|(head_index, scanner)| {
                scanner.matches.front().map(|(index, time)| (*time, head_index, *index))
            });
            let next = if self.is_newest_first { fronts.max() } else { fronts.min() };
            let Some((_, head_index, index)) = next else { return Ok(None) };
            self.scanners[head_index].matches.pop_front();
            if let Some(hit) = self.deduplicator.resolve_hit(&self.scope, &self.query, head_index, index)? {
                return Ok(Some(hit));
            }
        }
    }
}
