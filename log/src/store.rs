//! The union of the feeds that a replica holds.

mod forks;
mod proofs;
mod shards;
mod sync;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use counterfoil_verify::{
    Checkpoint, Hash, Head, SigningKey, VerifierKey, checkpoint, record::OwnerCommand, roster::Roster, shard,
};
use parking_lot::{Mutex, RwLock};
pub use proofs::ProofResult;
use serde::{Deserialize, Serialize};
pub(crate) use sync::ErasedRanges;
pub use sync::{Chunk, ImportOutcome};

use crate::{
    ClusterMetadata, Corruption, CorruptionCause, Error, Feed, Result, SignedHead, StoredEntry,
    block::{Entry, LeafHeaderReader},
    disk::Dir,
    feed::{CommitAuthority, EntryReader, FeedDescriptor, SharedFeedState},
    frame,
    index::IndexKey,
    metadata::{self, MetadataEntry},
};

pub(crate) const FEEDS_DIRECTORY: &str = "feeds";
/// A second copy of the metadata entries.
const METADATA_COPY_FILE: &str = "directory-v1";
/// The scrub position at the last shutdown.
const SCRUB_FILE: &str = "scrub-v1";

/// Sizes that tests shrink, and the quota that an operator may change.
#[derive(Debug, Clone, Copy)]
pub struct StoreLimits {
    /// A segment is sealed at this many entries.
    pub segment_entries: u64,
    /// The most bytes of segments that are stored for the feeds of one other replica.
    pub member_quota_bytes: u64,
}

impl Default for StoreLimits {
    fn default() -> Self {
        Self { segment_entries: 1 << 16, member_quota_bytes: 1 << 40 }
    }
}

/// The union of the feeds that a replica holds, and the [`ClusterMetadata`] derived from them.
pub struct Store {
    shared: Arc<SharedFeedState>,
    directory: Dir,
    limits: StoreLimits,
    /// The branches of each origin, in creation order. Only a forked feed has more than one.
    feeds: RwLock<BTreeMap<Arc<str>, Vec<Arc<Feed>>>>,
    metadata: RwLock<Arc<ClusterMetadata>>,
    /// Held during an import, so that two imports cannot create the same branch.
    import_lock: Mutex<()>,
    /// The feed and the entry that the scrub checks next.
    scrub_position: Mutex<ScrubPosition>,
    /// The number of metadata entries in [`METADATA_COPY_FILE`].
    copied_entry_count: Mutex<usize>,
    /// Set once [`Self::load_format_entries`] has succeeded.
    has_loaded_format_entries: AtomicBool,
}

/// The segment that the scrub verifies next. The field order is stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct ScrubPosition {
    /// A position in [`Store::list_feeds`].
    feed_position: usize,
    entry_index: u64,
}

/// One directory under `feeds/`.
pub(crate) struct FeedDirectory {
    pub feed_directory: Dir,
    /// Its position among the branches of its feed.
    pub branch_number: usize,
    pub descriptor: FeedDescriptor,
}

/// Lists the feed directories in the data directory `root`, each branch after its parent.
pub(crate) fn list_feed_directories(root: &Dir) -> Result<Vec<FeedDirectory>> {
    let add_advice = |error| match error {
        Error::Corrupted(Corruption { file, offset, cause }) => {
            Error::corrupted(&file, offset, CorruptionCause::FeedDescriptor(Box::new(cause)))
        }
        other => other,
    };
    let feeds = root.child(FEEDS_DIRECTORY);
    let mut found = Vec::new();
    for name in feeds.list()? {
        let Some(branch_number) = name.rsplit_once('.').and_then(|(_, number)| number.parse().ok()) else { continue };
        let feed_directory = feeds.child(&name);
        if let Some(descriptor) = FeedDescriptor::load(&feed_directory).map_err(add_advice)? {
            found.push(FeedDirectory { feed_directory, branch_number, descriptor });
        }
    }
    Ok(found)
}

/// Reads the second copy of the metadata entries.
pub(crate) fn load_metadata_copy(root: &Dir) -> Result<Vec<MetadataEntry>> {
    Ok(frame::load_value(&root.child(FEEDS_DIRECTORY), METADATA_COPY_FILE)?.unwrap_or_default())
}

impl Store {
    /// Opens the feeds in the data directory `root`. `own_key` is the key of the feed that the replica was writing.
    pub(crate) fn open(root: &Dir, limits: StoreLimits, roster: Roster, own_key: Option<&SigningKey>) -> Result<Self> {
        let shared = Arc::new(SharedFeedState::new(limits.segment_entries));
        let directory = root.child(FEEDS_DIRECTORY);
        directory.create()?;
        directory.sync()?;
        let mut feeds = BTreeMap::<Arc<str>, Vec<Arc<Feed>>>::new();
        for FeedDirectory { feed_directory, branch_number, descriptor } in list_feed_directories(root)? {
            let branches = feeds.entry(descriptor.key.name().into()).or_default();
            let parent = descriptor.branch_point.and_then(|(parent, _)| branches.get(parent).cloned());
            if branch_number != branches.len() || parent.is_some() != descriptor.branch_point.is_some() {
                return Err(Error::corrupted(feed_directory.path(), 0, CorruptionCause::MissingBranch));
            }
            for earlier in branches.iter() {
                earlier.close();
            }
            let signer = own_key.filter(|key| *key.verifier() == descriptor.key && branch_number == 0);
            branches.push(Arc::new(Feed::open(&shared, feed_directory, descriptor, parent, signer)?));
        }
        let copied_entries = load_metadata_copy(root).unwrap_or_default();
        let copied_entry_count = Mutex::new(copied_entries.len());
        let mut metadata = ClusterMetadata::new(roster);
        metadata.apply_entries(copied_entries);
        let store = Self {
            shared,
            limits,
            feeds: RwLock::new(feeds),
            metadata: RwLock::new(Arc::new(metadata)),
            import_lock: Mutex::default(),
            scrub_position: Mutex::new(frame::load_value_or_default(&directory, SCRUB_FILE)),
            copied_entry_count,
            has_loaded_format_entries: false.into(),
            directory,
        };
        store.load_metadata()?;
        Ok(store)
    }

    /// Applies the metadata entries of every feed. Corrupt ones are skipped, and a repair calls this again.
    fn load_metadata(&self) -> Result<()> {
        let ignore_corruption = |error| if matches!(error, Error::Corrupted(_)) { Ok(()) } else { Err(error) };
        let mut reader = EntryReader::default();
        let mut entries = Vec::new();
        for feed in self.list_feeds() {
            let mut indexes = Vec::new();
            if let Err(error) = feed.find_indexes(IndexKey::METADATA, &mut indexes) {
                ignore_corruption(error)?;
                indexes.clear();
                // Maintenance rebuilds the index that the lookup found corrupt.
                feed.run_maintenance()
                    .and_then(|()| feed.find_indexes(IndexKey::METADATA, &mut indexes))
                    .or_else(ignore_corruption)?;
            }
            for index in indexes {
                match reader.read_entry(&feed, index) {
                    Ok(stored) => entries.push(stored),
                    Err(error) => ignore_corruption(error)?,
                }
            }
        }
        self.apply_metadata_entries(&entries);
        self.apply_tombstones();
        Ok(())
    }

    fn apply_metadata_entries(&self, entries: &[StoredEntry]) {
        let entries = entries
            .iter()
            .map(|stored| MetadataEntry::new(stored.feed.origin(), stored.index, stored.header(), stored.body()));
        Arc::make_mut(&mut self.metadata.write()).apply_entries(entries);
    }

    /// Applies the `format` entries that version 0.1.0 indexed, which it did under their kind and not as metadata.
    ///
    /// That lookup loads every Bloom filter and may read from the bucket, so maintenance runs it, not startup.
    fn load_format_entries(&self) -> Result<()> {
        if self.has_loaded_format_entries.load(Ordering::Relaxed) {
            return Ok(());
        }
        let metadata = self.metadata();
        let entries = self.find_entries_by_kind(metadata::FORMAT_KIND, |feed, index| {
            self.is_forked(feed.origin()) || !metadata.has_format_entry(feed.origin(), index)
        })?;
        if !entries.is_empty() {
            self.apply_metadata_entries(&entries);
        }
        self.has_loaded_format_entries.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// A snapshot of the cluster metadata.
    pub fn metadata(&self) -> Arc<ClusterMetadata> {
        self.metadata.read().clone()
    }

    /// Every feed and branch that has entries of its own or has lost them, sorted by origin.
    pub fn list_feeds(&self) -> Vec<Arc<Feed>> {
        self.feeds.read().values().flatten().filter(|feed| is_in_use(feed)).cloned().collect()
    }

    /// The branches of the feed `origin`. There are several only if it has forked.
    pub fn list_branches(&self, origin: &str) -> Vec<Arc<Feed>> {
        self.feeds.read().get(origin).into_iter().flatten().filter(|feed| is_in_use(feed)).cloned().collect()
    }

    /// The first branch of `origin` that has `head`, now or at an earlier size.
    pub fn find_branch_with_head(&self, origin: &str, head: &Head) -> Result<Option<Arc<Feed>>> {
        for feed in self.list_branches(origin) {
            if feed.contains_head(head)? {
                return Ok(Some(feed));
            }
        }
        Ok(None)
    }

    /// The head of every feed and branch, sorted.
    pub fn list_heads(&self) -> Vec<Checkpoint> {
        let heads = self
            .list_feeds()
            .into_iter()
            .filter_map(|feed| Some((feed.origin().to_string(), feed.signed_head()?.head)));
        let mut heads: Vec<_> = heads.map(|(origin, head)| Checkpoint { origin, head }).collect();
        heads.sort();
        heads
    }

    /// One hash of all the heads, which is equal on replicas that hold the same entries.
    pub fn compute_superroot(&self) -> Hash {
        checkpoint::compute_superroot(self.list_heads())
    }

    /// Creates a feed, or with `parent` a branch that diverges from that feed at that index.
    pub(crate) fn create_feed(&self, key: &VerifierKey, parent: Option<(Arc<Feed>, u64)>) -> Result<Arc<Feed>> {
        let branches = self.feeds.read().get(key.name()).cloned().unwrap_or_default();
        let find_branch_number = |parent| branches.iter().position(|branch| Arc::ptr_eq(branch, parent));
        let descriptor = FeedDescriptor {
            key: key.clone(),
            branch_point: parent.as_ref().and_then(|(feed, index)| Some((find_branch_number(feed)?, *index))),
        };
        let directory = self.directory.child(&format!("{:.32}.{:02}", Hash::digest(key.name()), branches.len()));
        descriptor.save(&directory)?;
        let feed = Arc::new(Feed::open(&self.shared, directory, descriptor, parent.map(|(feed, _)| feed), None)?);
        self.feeds.write().entry(feed.origin().clone()).or_default().push(feed.clone());
        Ok(feed)
    }

    /// Commits `entries` to `feed`, and applies those of a metadata kind.
    pub(crate) fn commit_entries(
        &self,
        feed: &Feed,
        first_index: u64,
        entries: &[Entry],
        ids: &[Hash],
        authority: CommitAuthority,
    ) -> Result<SignedHead> {
        let signed = feed.commit_entries(first_index, entries, ids, authority)?;
        let mut header_reader = LeafHeaderReader::default();
        let metadata_entries = entries.iter().zip(first_index..).filter_map(|(entry, index)| {
            let header = header_reader.read(entry).filter(|header| metadata::is_metadata_kind(header.kind))?;
            Some(MetadataEntry::new(feed.origin(), index, header, entry.body()?))
        });
        let metadata_entries: Vec<_> = metadata_entries.collect();
        // A tombstone may have been waiting for the head that it names, which an import can bring.
        let may_enable_tombstone = !metadata_entries.is_empty() || matches!(authority, CommitAuthority::Peer(..));
        if !metadata_entries.is_empty() {
            Arc::make_mut(&mut self.metadata.write()).apply_entries(metadata_entries);
        }
        if may_enable_tombstone {
            self.apply_tombstones();
        }
        Ok(signed)
    }

    /// Applies each tombstone whose head is stored. Until then, its indexes could be another branch's entries.
    fn apply_tombstones(&self) {
        for (record, command) in self.metadata().roster.effective_commands() {
            let OwnerCommand::Erase { placements, .. } = command else { continue };
            for placement_set in placements {
                let is_applied = self
                    .list_branches(&placement_set.checkpoint.origin)
                    .iter()
                    .any(|feed| feed.is_tombstone_applied(record.id(), placement_set));
                if !is_applied
                    && let Ok(Some(feed)) =
                        self.find_branch_with_head(&placement_set.checkpoint.origin, &placement_set.checkpoint.head)
                {
                    feed.apply_tombstone(record.id(), placement_set);
                }
            }
        }
    }

    /// Every placement of the receipt `id`, earliest first. Finding none is an error while any feed has lost entries.
    pub fn find_placements(&self, id: &Hash) -> Result<Vec<StoredEntry>> {
        let feeds = self.list_feeds();
        let found = EntryReader::default().find_placements(&feeds, id, None)?;
        if found.is_empty()
            && let Some(corruption) = feeds.iter().find_map(|feed| feed.data_loss())
        {
            return Err(Error::Corrupted(corruption));
        }
        Ok(found)
    }

    /// Reads entry `index` of `feed`. The result refers to the branch that stores it, which may be a parent.
    pub fn read_entry(&self, feed: &Arc<Feed>, index: u64) -> Result<StoredEntry> {
        let storing_branch = self
            .list_branches(feed.origin())
            .into_iter()
            .find(|branch| std::ptr::eq(&**branch, feed.find_storing_branch(index)));
        EntryReader::default().read_entry(storing_branch.as_ref().unwrap_or(feed), index)
    }

    /// The entries of `kind`, neither searchable nor a metadata kind, at the positions that `is_new` accepts.
    pub fn find_entries_by_kind(
        &self,
        kind: &str,
        mut is_new: impl FnMut(&Arc<Feed>, u64) -> bool,
    ) -> Result<Vec<StoredEntry>> {
        let mut reader = EntryReader::default();
        let mut found = Vec::new();
        for feed in self.list_feeds() {
            let mut indexes = Vec::new();
            feed.find_indexes(IndexKey::from_other_kind(kind), &mut indexes)?;
            for index in indexes.into_iter().filter(|index| is_new(&feed, *index)) {
                let stored = reader.read_entry(&feed, index)?;
                if stored.header().kind == kind {
                    found.push(stored);
                }
            }
        }
        Ok(found)
    }

    /// The entries of the shard feed `origin` that concern `subject`, a request or an attempt, in order.
    pub fn find_entries_by_subject(&self, origin: &str, subject: &Hash) -> Result<Vec<StoredEntry>> {
        let mut reader = EntryReader::default();
        let mut found = Vec::new();
        for feed in self.list_branches(origin) {
            let mut indexes = Vec::new();
            feed.find_indexes(IndexKey::from_id(subject), &mut indexes)?;
            for index in indexes {
                let stored = reader.read_entry(&feed, index)?;
                if shard::parse_subject(stored.body()) == Some(*subject) {
                    found.push(stored);
                }
            }
        }
        Ok(found)
    }

    /// The branches that include `stored`, in the same order on every replica.
    pub fn find_branches_with_entry(&self, stored: &StoredEntry) -> Vec<Arc<Feed>> {
        let mut branches = self.list_branches(stored.feed.origin());
        if branches.len() > 1 {
            branches.retain(|branch| stored.index < branch.common_prefix_size(&stored.feed));
            branches.sort_by_cached_key(|branch| branch.head());
        }
        branches
    }

    /// Merges, packs, erases, recovers from a failed write, and saves cosignatures. A failure in one feed skips no
    /// other.
    pub fn run_maintenance(&self) -> Result<()> {
        let results: Vec<_> =
            self.list_feeds().iter().map(|feed| feed.run_maintenance().and(feed.save_cosigned_heads())).collect();
        results.into_iter().chain([self.load_format_entries(), self.save_metadata_copy()]).collect()
    }

    /// Saves a second copy of the metadata entries, so that corruption cannot undo a revocation or lock every user out.
    fn save_metadata_copy(&self) -> Result<()> {
        let mut copied_entry_count = self.copied_entry_count.lock();
        let metadata = self.metadata();
        if metadata.applied_entries.len() > *copied_entry_count {
            frame::save_value(&self.directory, METADATA_COPY_FILE, &metadata.applied_entries)?;
            *copied_entry_count = metadata.applied_entries.len();
        }
        Ok(())
    }

    /// Verifies the next segment, cycling through all feeds. Returns whether that completed a round.
    pub fn scrub_next_segment(&self) -> bool {
        let feeds = self.list_feeds();
        let mut position = self.scrub_position.lock();
        let ScrubPosition { feed_position, entry_index } = *position;
        *position = match feeds.get(feed_position).and_then(|feed| feed.scrub_segment(entry_index)) {
            Some(entry_index) => ScrubPosition { feed_position, entry_index },
            None if feed_position + 1 < feeds.len() => {
                ScrubPosition { feed_position: feed_position + 1, entry_index: 0 }
            }
            None => ScrubPosition::default(),
        };
        *position == ScrubPosition::default()
    }

    /// Makes durable what is otherwise written lazily: last heads, cosignatures, the scrub position and the metadata
    /// copy.
    pub fn flush(&self) -> Result<()> {
        self.list_feeds().iter().try_for_each(|feed| feed.flush().and(feed.save_cosigned_heads()))?;
        // A scrub round can take days, so without the saved position a replica that restarts more often would never
        // finish one.
        match *self.scrub_position.lock() {
            position if position == ScrubPosition::default() => self.directory.remove(SCRUB_FILE)?,
            position => frame::save_value(&self.directory, SCRUB_FILE, &position)?,
        }
        self.save_metadata_copy()
    }
}

fn is_in_use(feed: &Feed) -> bool {
    feed.size() > feed.start_index() || feed.data_loss().is_some()
}
