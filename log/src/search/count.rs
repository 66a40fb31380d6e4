//! Counting matches, in total or by group.

use std::collections::BTreeMap;

use counterfoil_verify::{
    fields,
    leaf::{LeafHeader, Time},
    query::Query,
};

use super::{HitDeduplicator, SearchScope, scanner::FeedScanner};
use crate::{InvalidInput, Result};

const MAX_GROUPS: usize = 10_000;
const MAX_KEY_BYTES: usize = 512;
const MAX_VALUES: usize = 64;
/// The widths, in seconds, among which one is chosen for a chart. Each divides the next, so buckets can be joined.
const BUCKET_WIDTHS: [u64; 14] =
    [1, 5, 15, 60, 300, 900, 3600, 10_800, 21_600, 86_400, 604_800, 2_419_200, 31_449_600, 3_144_960_000];
const CHART_BUCKETS: u64 = 90;

/// How matches are grouped for counting.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Grouping {
    Ungrouped,
    /// A receipt counts once under each value that it has at this path.
    Field(String),
    Writer,
    Kind,
    /// By time logged, in buckets of this many seconds, or with `None` of a width that suits a chart.
    Time(Option<u64>),
}

/// The result of [`SearchScope::count_matches`].
#[derive(Debug, Default)]
pub struct MatchCounts {
    pub total: u64,
    /// Each group's key and count: times in order, other keys by descending count. Receipts without the field have no
    /// key.
    pub groups: Vec<(Option<String>, u64)>,
    pub bucket_seconds: Option<u64>,
}

/// The group keys of one match.
enum GroupKeys {
    Seconds(u64),
    Texts(Vec<String>),
    TooLarge,
}

impl Grouping {
    fn compute_keys(&self, header: &LeafHeader, body: &[u8]) -> GroupKeys {
        match self {
            Self::Ungrouped | Self::Time(_) => GroupKeys::Seconds(header.time.as_seconds()),
            Self::Writer => GroupKeys::Texts(vec![header.writer.into()]),
            Self::Kind => GroupKeys::Texts(vec![header.kind.into()]),
            Self::Field(path) => {
                let mut texts: Vec<String> =
                    fields::get_values_at_path(body, path).into_iter().map(|value| value.text.into()).collect();
                texts.sort();
                texts.dedup();
                let fits = texts.len() <= MAX_VALUES && texts.iter().map(String::len).sum::<usize>() <= MAX_KEY_BYTES;
                if fits { GroupKeys::Texts(texts) } else { GroupKeys::TooLarge }
            }
        }
    }
}

/// Counts by time. With `may_widen`, the buckets widen whenever they no longer fit a chart.
struct Timeline {
    width: u64,
    may_widen: bool,
    counts: BTreeMap<u64, u64>,
}

impl Timeline {
    fn add_match(&mut self, seconds: u64) {
        *self.counts.entry(seconds - seconds % self.width).or_default() += 1;
        while self.may_widen
            && let Some(((first, _), (last, _))) = self.counts.first_key_value().zip(self.counts.last_key_value())
            && last - first >= CHART_BUCKETS * self.width
            && let Some(wider) = BUCKET_WIDTHS.into_iter().find(|width| *width > self.width)
        {
            self.width = wider;
            for (start, count) in std::mem::take(&mut self.counts) {
                *self.counts.entry(start - start % wider).or_default() += count;
            }
        }
    }
}

impl SearchScope {
    /// Counts the receipts that match `query`, each once.
    pub fn count_matches(&self, mut query: Query, grouping: &Grouping) -> Result<MatchCounts> {
        self.resolve_query(&mut query)?;
        let fixed_width = if let Grouping::Time(width) = grouping { *width } else { None };
        let mut timeline = Timeline {
            width: fixed_width.unwrap_or(1).max(1),
            may_widen: fixed_width.is_none(),
            counts: BTreeMap::new(),
        };
        let mut deduplicator = HitDeduplicator::new();
        let mut total = 0;
        let mut texts = BTreeMap::<Option<String>, u64>::new();
        for (head_index, (feed, span)) in self.scan_ranges.iter().enumerate() {
            let mut scanner = FeedScanner::new(feed.clone(), span.clone(), &query, false)?;
            while let Some(matches) =
                scanner.read_next_matches(&query, |header, body| grouping.compute_keys(header, body))?
            {
                for (index, keys) in matches {
                    if deduplicator.duplicate_filter.may_have_duplicate(self, feed, index)?
                        && deduplicator.resolve_hit(self, &query, head_index, index)?.is_none()
                    {
                        continue;
                    }
                    total += 1;
                    match keys {
                        GroupKeys::Seconds(seconds) => timeline.add_match(seconds),
                        GroupKeys::Texts(keys) if keys.is_empty() => *texts.entry(None).or_default() += 1,
                        GroupKeys::Texts(keys) => {
                            for key in keys {
                                *texts.entry(Some(key)).or_default() += 1;
                            }
                        }
                        GroupKeys::TooLarge => {
                            let error =
                                InvalidInput::GroupKeyTooLarge { max_values: MAX_VALUES, max_bytes: MAX_KEY_BYTES };
                            return Err(error.into());
                        }
                    }
                    if texts.len().max(timeline.counts.len()) > MAX_GROUPS {
                        return Err(InvalidInput::TooManyGroups { max_groups: MAX_GROUPS }.into());
                    }
                }
            }
        }
        let mut groups: Vec<_> = texts.into_iter().collect();
        groups.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let is_by_time = matches!(grouping, Grouping::Time(_));
        let buckets = timeline.counts.into_iter().filter(|_| is_by_time);
        groups.extend(buckets.map(|(start, count)| (Some(Time::from_seconds(start).to_string()), count)));
        Ok(MatchCounts { total, groups, bucket_seconds: is_by_time.then_some(timeline.width) })
    }
}
