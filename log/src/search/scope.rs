//! The entries that a search covers: those under its `as_of` heads and not under its `since` heads.

use std::{fmt, ops::Range, str::FromStr, sync::Arc};

use counterfoil_verify::{Hash, Head, query::Query, text};

use crate::{Error, Feed, InvalidInput, Result, Store, StoredEntry, feed::EntryReader};

const MAX_HEADS: usize = 4096;

/// An abbreviated head: the prefixes of its origin's hash and of its root, and its size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeadRef {
    origin: u64,
    size: u64,
    root: u64,
}

impl HeadRef {
    pub fn new(origin: &str, head: &Head) -> Self {
        Self { origin: Hash::digest(origin).prefix_u64(), size: head.size, root: head.root.prefix_u64() }
    }
}

/// A set of heads. In a URL each is `origin.size.root`, and they are joined by `_`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HeadRefSet(Vec<HeadRef>);

impl FromIterator<HeadRef> for HeadRefSet {
    fn from_iter<I: IntoIterator<Item = HeadRef>>(head_refs: I) -> Self {
        let mut head_refs: Vec<_> = head_refs.into_iter().collect();
        head_refs.sort();
        head_refs.dedup();
        Self(head_refs)
    }
}

impl fmt::Display for HeadRefSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let head_refs = self.0.iter().map(|HeadRef { origin, size, root }| format!("{origin:016x}.{size}.{root:016x}"));
        formatter.write_str(&head_refs.collect::<Vec<_>>().join("_"))
    }
}

impl FromStr for HeadRefSet {
    type Err = Error;

    fn from_str(token: &str) -> Result<Self> {
        let parse_hex = |digits: &str| u64::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 16);
        let parse_head = |text: &str| match text.split('.').collect::<Vec<_>>()[..] {
            [origin, size, root] => {
                Some(HeadRef { origin: parse_hex(origin)?, size: text::parse_decimal(size)?, root: parse_hex(root)? })
            }
            _ => None,
        };
        let heads: Option<Self> = token.split_terminator('_').map(parse_head).collect();
        let heads = heads.filter(|heads| heads.0.len() <= MAX_HEADS);
        heads.ok_or_else(|| InvalidInput::MalformedHeads.into())
    }
}

/// The heads that a search covers, resolved to this replica's branches.
pub struct SearchScope {
    /// Every stored feed, in which a receipt's other placements are looked up.
    pub(super) feeds: Vec<Arc<Feed>>,
    /// The covered heads, in the order of their [`HeadRef`]s.
    pub heads: Vec<(Arc<Feed>, Head)>,
    since: Vec<(Arc<Feed>, Head)>,
    /// For each head, the entries that neither an earlier head nor `since` has.
    pub(super) scan_ranges: Vec<(Arc<Feed>, Range<u64>)>,
}

impl Store {
    /// The current head of every feed and branch.
    pub fn current_heads(&self) -> HeadRefSet {
        self.list_heads().iter().map(|checkpoint| HeadRef::new(&checkpoint.origin, &checkpoint.head)).collect()
    }
}

/// Finds the branch and the full head for each of `heads`. Each of `feeds` follows the prefix of its origin's hash.
fn resolve_heads(feeds: &[(u64, Arc<Feed>)], heads: &HeadRefSet) -> Result<Vec<(Arc<Feed>, Head)>> {
    let resolve_head = |head_ref: &HeadRef| {
        for (_, feed) in
            feeds.iter().filter(|(origin, feed)| *origin == head_ref.origin && feed.size() >= head_ref.size)
        {
            let head = feed.compute_head(head_ref.size)?;
            if head.root.prefix_u64() == head_ref.root {
                return Ok((feed.clone(), head));
            }
        }
        Err(Error::ReplicaBehind)
    };
    heads.0.iter().map(resolve_head).collect()
}

/// The size of the prefix of `feed` that `heads` cover.
fn compute_covered_size(heads: &[(Arc<Feed>, Head)], feed: &Feed) -> u64 {
    let same_origin = heads.iter().filter(|(other, _)| other.origin() == feed.origin());
    same_origin.map(|(other, head)| head.size.min(other.common_prefix_size(feed))).max().unwrap_or(0)
}

impl SearchScope {
    /// Resolves `as_of` and `since`. It fails if `store` lacks one of the heads, or has lost entries.
    pub fn new(store: &Store, as_of: &HeadRefSet, since: &HeadRefSet) -> Result<Self> {
        let feeds = store.list_feeds();
        // A result from the remaining entries could not tell what it had missed.
        if let Some(corruption) = feeds.iter().find_map(|feed| feed.data_loss()) {
            return Err(Error::Corrupted(corruption));
        }
        let hashed_feeds: Vec<_> =
            feeds.iter().map(|feed| (Hash::digest(&**feed.origin()).prefix_u64(), feed.clone())).collect();
        let heads = resolve_heads(&hashed_feeds, as_of)?;
        let since = resolve_heads(&hashed_feeds, since)?;
        let compute_scan_range = |(position, (feed, head)): (usize, &(Arc<Feed>, Head))| {
            (
                feed.clone(),
                compute_covered_size(&heads[..position], feed).max(compute_covered_size(&since, feed)).min(head.size)
                    ..head.size,
            )
        };
        Ok(Self { scan_ranges: heads.iter().enumerate().map(compute_scan_range).collect(), feeds, heads, since })
    }

    pub(super) fn contains_entry(&self, stored: &StoredEntry) -> bool {
        stored.index < compute_covered_size(&self.heads, &stored.feed)
    }

    pub(super) fn is_before_since(&self, stored: &StoredEntry) -> bool {
        stored.index < compute_covered_size(&self.since, &stored.feed)
    }

    /// The position in [`Self::heads`] of a head that covers `stored`.
    pub fn find_covering_head(&self, stored: &StoredEntry) -> Option<usize> {
        (0..self.heads.len())
            .find(|position| stored.index < compute_covered_size(&self.heads[*position..=*position], &stored.feed))
    }

    /// The receipt whose `refs` a query follows, if it is under the heads.
    pub fn find_anchor(&self, query: &Query) -> Result<Option<StoredEntry>> {
        let placements = query
            .anchor()
            .map(|anchor| EntryReader::default().find_placements(&self.feeds, &anchor.id, None))
            .transpose()?;
        Ok(placements.into_iter().flatten().find(|stored| self.contains_entry(stored)))
    }

    pub(super) fn resolve_query(&self, query: &mut Query) -> Result<()> {
        Ok(self.find_anchor(query)?.map_or(Ok(()), |anchor| query.resolve_anchor(anchor.body()))?)
    }
}
