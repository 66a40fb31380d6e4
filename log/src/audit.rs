//! Audits: every body and leaf is hashed again, up to checkpoints that the auditor's own policy accepts.
//!
//! Nothing that the replica reports is trusted. The roster, too, is rebuilt from the entries.

mod head_match;
mod local;

use std::{collections::BTreeSet, convert::Infallible};

use counterfoil_verify::{
    ErrorKind, Head, Policy, SignedCheckpoint,
    leaf::{LeafHasher, Time},
    merkle::Frontier,
    record::{Change, Record},
    roster::Roster,
    shard::{self, Shard},
};
pub use head_match::{HeadMatch, match_head};
pub use local::audit_directory;
use rayon::prelude::*;
use serde::Serialize;

use crate::{
    Chunk, InvalidInput, Result,
    block::{Block, LeafHeaderReader},
    metadata,
    store::ErasedRanges,
};

/// What an audit found.
#[derive(Debug, Default, Serialize)]
pub struct AuditReport {
    pub feeds: Vec<FeedReport>,
    /// How many entries were hashed.
    #[serde(rename = "entries")]
    pub entry_count: u64,
    /// Evidence that is wrong.
    pub problems: Vec<String>,
    /// The origins that have forked.
    pub forks: BTreeSet<String>,
    /// What could not be confirmed yet.
    pub unconfirmed: Vec<String>,
    /// What is harmless, such as a write that a crash cut short.
    pub notes: Vec<String>,
    /// What a check of completeness shows, unless there are problems.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confirmed: Option<String>,
}

/// What an audit found about one feed or branch.
#[derive(Debug, Serialize)]
pub struct FeedReport {
    pub origin: String,
    #[serde(flatten)]
    pub head: Head,
    #[serde(rename = "erased")]
    pub erased_count: u64,
    /// How many of its entries the policy's quorum has cosigned, or the owners kept when they retired its key.
    #[serde(rename = "cosigned")]
    pub cosigned_size: u64,
    /// Whether it has forked or its key has been retired, so that nothing more of it will be cosigned.
    #[serde(rename = "closed")]
    pub is_closed: bool,
    /// When the quorum last cosigned them.
    pub cosigned_at: Option<Time>,
}

/// What a scan of a feed's entries collects, to be evaluated once the whole roster is known.
#[derive(Default)]
pub(crate) struct FeedScanState {
    records: Vec<Record>,
    erased_ranges: ErasedRanges,
    recorded_heads: Vec<Head>,
}

impl FeedScanState {
    fn add_block(&mut self, block: &Block) {
        let mut header_reader = LeafHeaderReader::default();
        let roster_entries = block
            .entries()
            .filter(|entry| header_reader.read(entry).is_some_and(|header| header.kind == metadata::ROSTER_KIND));
        self.records.extend(roster_entries.filter_map(|entry| entry.body()).flat_map(metadata::parse_roster_records));
        self.erased_ranges.add_block(block);
    }

    fn append(&mut self, other: Self) {
        self.records.extend(other.records);
        self.erased_ranges.0.extend(other.erased_ranges.0);
    }
}

/// A feed whose entries have been hashed.
pub struct ReplayedFeed {
    origin: String,
    head: Head,
    /// Checkpoints that the entries were found to lead to, one of them at `head`.
    checkpoints: Vec<SignedCheckpoint>,
    scan_state: FeedScanState,
}

impl ReplayedFeed {
    /// The feed's head at `size`, if that was among the sizes that its replay recorded.
    pub fn get_recorded_head(&self, size: u64) -> Option<Head> {
        self.scan_state.recorded_heads.iter().find(|head| head.size == size).copied()
    }

    /// Whether entry `index` has no body.
    pub fn is_erased(&self, index: u64) -> bool {
        self.scan_state.erased_ranges.0.iter().any(|(range, _)| range.contains(&index))
    }
}

/// Finds the positions in `feeds` of the branches of `origin` that lead to `expected`.
///
/// The feeds must have been replayed with `expected.size` among their sizes to record.
pub fn match_replayed_head(feeds: &[ReplayedFeed], origin: &str, expected: &Head) -> HeadMatch<usize> {
    match_head_with(feeds, origin, expected, |position, size| feeds[position].get_recorded_head(size))
}

fn match_head_with(
    feeds: &[ReplayedFeed],
    origin: &str,
    expected: &Head,
    get_head: impl Fn(usize, u64) -> Option<Head>,
) -> HeadMatch<usize> {
    let branches = feeds.iter().enumerate().filter(|(_, feed)| feed.origin == origin);
    let sizes = branches.map(|(position, feed)| (position, feed.head.size));
    let Ok(found) = match_head(expected, sizes, |position| Ok::<_, Infallible>(get_head(*position, expected.size)));
    found
}

/// Hashes a feed that arrives in chunks.
pub struct FeedReplay {
    target: SignedCheckpoint,
    sizes_to_record: Vec<u64>,
    frontier: Frontier,
    scan_state: FeedScanState,
}

impl FeedReplay {
    /// Starts a replay up to `target`, which also records the feed's head at each of `sizes_to_record`.
    pub fn new(target: SignedCheckpoint, sizes_to_record: Vec<u64>) -> Self {
        Self { target, sizes_to_record, frontier: Frontier::default(), scan_state: FeedScanState::default() }
    }

    /// Hashes the next `chunk`, and returns its entries up to the target. They are unverified until [`Self::finish`].
    pub fn add_chunk(&mut self, chunk: &Chunk) -> Result<Vec<Block>> {
        let remaining = self.frontier.size()..self.target.head().size;
        if chunk.base.size != remaining.start {
            return Err(
                InvalidInput::SkippedEntry { origin: self.target.origin().into(), index: remaining.start }.into()
            );
        }
        let mut blocks = chunk.decode_blocks()?;
        for block in &mut blocks {
            block.retain_range(&remaining);
        }
        let hash_block = |hasher: &mut LeafHasher, block: &Block| {
            block.entries().map(|entry| entry.compute_leaf_hash(hasher)).collect::<Vec<_>>()
        };
        let leaves: Vec<_> = blocks.par_iter().map_init(LeafHasher::default, hash_block).collect();
        for leaf in leaves.into_iter().flatten() {
            self.frontier.push(leaf);
            if self.sizes_to_record.contains(&self.frontier.size()) {
                self.scan_state.recorded_heads.push(self.frontier.head());
            }
        }
        for block in &blocks {
            self.scan_state.add_block(block);
        }
        self.scan_state.records.extend(chunk.tombstone_records.iter().cloned());
        Ok(blocks)
    }

    /// Checks that the entries hash to the target. Those `earlier` checkpoints that match a recorded head count toward
    /// the quorum.
    pub fn finish(self, earlier: &[SignedCheckpoint]) -> Result<ReplayedFeed> {
        let origin = self.target.origin().to_owned();
        let head = self.target.head();
        if self.frontier.head() != head {
            return Err(InvalidInput::RootMismatch { origin, size: head.size }.into());
        }
        let passed = earlier.iter().filter(|checkpoint| {
            checkpoint.origin() == origin && self.scan_state.recorded_heads.contains(&checkpoint.head())
        });
        let checkpoints = std::iter::once(self.target).chain(passed.cloned()).collect();
        Ok(ReplayedFeed { origin, head, checkpoints, scan_state: self.scan_state })
    }
}

/// Builds the roster from the records in `feeds`.
fn rebuild_roster(policy: &Policy, feeds: &[ReplayedFeed]) -> Roster {
    let iter_records = || feeds.iter().flat_map(|feed| &feed.scan_state.records);
    let is_first_owner_record =
        |record: &&Record| matches!(record.change(), Change::Owners { previous, .. } if previous.is_empty());
    // Any member can log a foreign record, so the cluster is the one that leads to the policy's owners.
    let clusters: BTreeSet<_> = iter_records().filter(is_first_owner_record).map(Record::id).collect();
    let rosters = clusters.into_iter().map(|cluster| {
        let mut roster = Roster::new(cluster);
        roster.extend(iter_records().cloned());
        roster
    });
    rosters.max_by_key(|roster| roster.descends_from(policy)).unwrap_or(Roster::new(Default::default()))
}

impl AuditReport {
    /// Evaluates replayed `feeds` under `policy`, and adds one [`FeedReport`] for each, in order.
    ///
    /// `get_head` returns the head that the feed at a position of `feeds` had at a size.
    pub fn evaluate_feeds(
        &mut self,
        policy: &Policy,
        feeds: &[ReplayedFeed],
        get_head: impl Fn(usize, u64) -> Option<Head>,
    ) {
        let roster = rebuild_roster(policy, feeds);

        let mut present_origins = BTreeSet::new();
        for feed in feeds {
            let is_first_branch = present_origins.insert(feed.origin.as_str());
            if !is_first_branch {
                self.forks.insert(feed.origin.clone());
            }
        }
        // A retired key may have been stolen, so its feeds must lead to the heads that the owners kept.
        let mut kept_sizes = vec![0; feeds.len()];
        let retired = roster
            .retirements()
            .flat_map(|retirement| &retirement.heads)
            .map(|checkpoint| (checkpoint.origin(), checkpoint.head()));
        let epochs = roster.shards().values().flat_map(Shard::activated_records).filter_map(Record::epoch);
        let cut = epochs.flat_map(|epoch| &epoch.cut).map(|checkpoint| (checkpoint.origin.as_str(), checkpoint.head));
        for (origin, kept) in retired.chain(cut) {
            let entries = format!("the {} entries of {origin} that the owners kept", kept.size);
            match match_head_with(feeds, origin, &kept, &get_head) {
                HeadMatch::TooShort => self.unconfirmed.push(format!("not all of {entries} are here")),
                HeadMatch::Diverged => self.problems.push(format!("other entries stand in place of {entries}")),
                HeadMatch::Found(positions) => {
                    for position in positions {
                        kept_sizes[position] = kept.size.max(kept_sizes[position]);
                    }
                }
            }
        }
        for (feed, kept) in feeds.iter().zip(kept_sizes) {
            self.evaluate_feed(policy, &roster, feed, kept);
        }
        for origin in roster.get_expected_origins(policy).difference(&present_origins) {
            self.problems
                .push(format!("the feed {origin} is missing: it was left out, or has not reached this replica"));
        }
        for (name, current) in roster.shards().iter().filter_map(|(name, shard)| Some((name, shard.current_record()?)))
        {
            if !present_origins.contains(shard::derive_epoch_origin(name, &current.id()).as_str()) {
                self.unconfirmed.push(format!("the shard {name} has begun an epoch, but its feed is not here"));
            }
        }
        for member in roster.find_writers_without_feed() {
            self.unconfirmed.push(format!("{} is a member, but no feed of its key is here", member.name()));
        }
        if feeds.is_empty() {
            self.problems.push("there is no feed here".into());
        }
    }

    /// Reports the erased bodies of `feed` that no effective tombstone names.
    fn evaluate_erasures(&mut self, roster: &Roster, feed: &ReplayedFeed) {
        let origin = &feed.origin;
        if let Err(error) = feed.scan_state.erased_ranges.verify_tombstones(roster, origin) {
            self.problems.push(error.to_string());
        }
        let cited: BTreeSet<_> = feed.scan_state.erased_ranges.0.iter().map(|(_, tombstone)| *tombstone).collect();
        for tombstone in cited {
            let has_lapsed = roster.get_record(&tombstone).is_some()
                && roster.effective_commands().all(|(record, _)| record.id() != tombstone);
            if has_lapsed {
                self.problems.push(format!(
                    "bodies in {origin} were erased under the tombstone {tombstone}, which the present owners have not \
                     kept; `counterfoil owner settle --keep` would keep it"
                ));
            }
        }
    }

    /// Adds the report of `feed`, of which the owners kept the first `kept` entries.
    fn evaluate_feed(&mut self, policy: &Policy, roster: &Roster, feed: &ReplayedFeed, kept: u64) {
        let origin = &feed.origin;
        let erased_count = feed.scan_state.erased_ranges.0.iter().map(|(range, _)| range.end - range.start).sum();
        let writer = roster.get_feed_writer(origin);
        // Only a record of the current owners closes a feed. Otherwise a server could close one to hide its end.
        let is_closed = self.forks.contains(origin) || roster.is_feed_retired(origin);
        let mut report = FeedReport {
            origin: origin.clone(),
            head: feed.head,
            erased_count,
            cosigned_size: 0,
            is_closed,
            cosigned_at: None,
        };
        for checkpoint in &feed.checkpoints {
            match policy.verify_feed(roster, checkpoint) {
                Ok(verified) if checkpoint.head().size > report.cosigned_size => {
                    report.cosigned_size = checkpoint.head().size;
                    report.cosigned_at = verified.cosigned_at;
                }
                Err(error) if error.kind() != ErrorKind::Incomplete => {
                    self.problems.push(format!("{origin}: {error}"));
                    break;
                }
                _ => {}
            }
        }
        self.evaluate_erasures(roster, feed);
        report.cosigned_size = report.cosigned_size.max(kept);
        let uncosigned_entries = format!("the last {} entries of {origin}", feed.head.size - report.cosigned_size);
        match writer {
            _ if report.cosigned_size == feed.head.size => {}
            Some(writer) if policy.is_quorum_met(|key| *key == writer.keys.witness) => {
                self.notes.push(format!(
                    "{uncosigned_entries} are signed by their writer, which the policy also accepts as their witness"
                ));
            }
            _ if is_closed => {
                self.notes.push(format!(
                    "{uncosigned_entries} are signed, and will not be cosigned because the feed is closed"
                ));
            }
            _ => {
                let quorum = roster.get_epoch_feed(origin).map_or(policy, |feed| &feed.quorum).describe_quorum();
                self.unconfirmed.push(format!("{uncosigned_entries} are signed, but lack the quorum of {quorum}"))
            }
        }
        self.feeds.push(report);
    }
}
