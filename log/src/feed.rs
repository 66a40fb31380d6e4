//! One feed on disk, or one branch of a forked feed.
//!
//! ```text
//! feed           its key, and where it branched
//! N.segment      its entries: the only source of truth
//! N.moved        the stub of a segment that has moved to a bucket
//! acknowledged   how many entries are known to be durable
//! cosigned       the cosignatures gathered so far
//! index/         the tree and the index, rebuilt if missing
//! ```

mod archiving;
mod commit;
mod cosigned;
mod derived;
mod descriptor;
mod erasure;
#[cfg(test)]
mod golden;
mod maintenance;
mod marker;
mod proofs;
mod read;
mod recovery;
mod tail;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

pub(crate) use commit::CommitAuthority;
pub use cosigned::CosignedHead;
use counterfoil_verify::{Hash, Head, VerifierKey, merkle::Frontier, record::Placements};
pub(crate) use descriptor::FeedDescriptor;
pub(crate) use marker::read_acknowledged_size;
use parking_lot::{Mutex, RwLock};
pub(crate) use read::EntryReader;
pub use read::StoredEntry;

use crate::{
    Corruption, Error, Result, SignedHead,
    disk::{Dir, File},
    index::{MemIndex, Run},
    segment::{SealedSegment, SegmentTable},
    tree::{PendingTreeNodes, TreeFiles},
};

pub(crate) const META_FILE: &str = "feed";
pub(crate) const MARKER_FILE: &str = "acknowledged";
pub(crate) const INDEX_DIRECTORY: &str = "index";
pub(crate) const COSIGNED_FILE: &str = "cosigned";
/// The most accounted bytes in one commit, and so in one step of sync.
pub(crate) const MAX_COMMIT_BYTES: u64 = 4 << 20;
/// Appended to the name of a corrupt segment when it is detached from the feed.
const CORRUPT_SUFFIX: &str = ".damaged";
/// The number of sealed segments that a store keeps open.
const MAX_OPEN_SEGMENTS: usize = 400;

/// The state that all the feeds of a store share.
pub(crate) struct SharedFeedState {
    /// A segment is sealed at this many entries, unless its size in bytes seals it sooner.
    segment_entries: u64,
    /// Open sealed segments, by feed instance id and first index.
    segments: quick_cache::sync::Cache<(u64, u64), Arc<SealedSegment>>,
    next_instance_id: AtomicU64,
}

impl SharedFeedState {
    pub fn new(segment_entries: u64) -> Self {
        Self { segment_entries, segments: quick_cache::sync::Cache::new(MAX_OPEN_SEGMENTS), next_instance_id: 0.into() }
    }
}

/// One append-only log on disk, or one branch of a forked one. It can be shared between threads.
pub struct Feed {
    shared: Arc<SharedFeedState>,
    /// Unique within the store, and higher for a branch than for its parent.
    instance_id: u64,
    directory: Dir,
    key: VerifierKey,
    origin: Arc<str>,
    /// A branch stores its entries from `start` on, and reads the earlier ones from its parent.
    parent: Option<Arc<Feed>>,
    start: u64,
    /// Set once the feed's writer may not append to it any more.
    closed: AtomicBool,
    // Locks are taken in the order of these fields.
    maintenance: Mutex<maintenance::MaintenanceProgress>,
    tail: Mutex<tail::SegmentTail>,
    state: RwLock<FeedState>,
    cosigned: Mutex<cosigned::CosignatureStore>,
    tombstones: RwLock<BTreeMap<Hash, Vec<Placements>>>,
    /// Corruption that has been detected and not yet repaired, by file.
    corruptions: Mutex<BTreeMap<std::path::PathBuf, Corruption>>,
}

/// The state that readers see. It changes only after the disk has.
struct FeedState {
    frontier: Frontier,
    signed: Option<SignedHead>,
    /// The first index of each sealed segment.
    sealed: Vec<u64>,
    tree: TreeFiles,
    runs: Vec<Arc<Run>>,
    open: OpenSegment,
    /// Set while entries that were once durable are missing.
    loss: Option<DataLoss>,
}

/// Entries that were once durable and cannot be read.
struct DataLoss {
    /// The size at which the feed is complete again.
    required_size: u64,
    corruption: Corruption,
}

/// The segment being appended to, and all that is derived from it.
struct OpenSegment {
    first_index: u64,
    file: Arc<File>,
    table: SegmentTable,
    tree_nodes: PendingTreeNodes,
    mem_index: MemIndex,
}

impl Feed {
    /// The feed's name in checkpoints.
    pub fn origin(&self) -> &Arc<str> {
        &self.origin
    }

    /// The key that signs the feed's heads.
    pub fn key(&self) -> &VerifierKey {
        &self.key
    }

    /// The index of the first entry that this branch stores itself, and not in a parent branch.
    pub fn start_index(&self) -> u64 {
        self.start
    }

    /// The number of durable entries, including those in parent branches.
    pub fn size(&self) -> u64 {
        self.state.read().frontier.size()
    }

    /// The number of entries before the open segment.
    pub fn sealed_size(&self) -> u64 {
        self.state.read().open.first_index
    }

    /// The size and root of the durable entries.
    pub fn head(&self) -> Head {
        let state = self.state.read();
        state.signed.map_or_else(|| state.frontier.head(), |signed| signed.head)
    }

    /// The signed head of everything durable. A feed with no entries of its own has none.
    pub fn signed_head(&self) -> Option<SignedHead> {
        self.state.read().signed
    }

    /// The corruption that hides once-durable entries, if any. Such a feed is neither extended nor cosigned.
    pub fn data_loss(&self) -> Option<Corruption> {
        self.state.read().loss.as_ref().map(|loss| loss.corruption.clone())
    }

    /// The corruption that has been detected and not yet repaired.
    pub fn list_corruptions(&self) -> Vec<Corruption> {
        self.data_loss().into_iter().chain(self.corruptions.lock().values().cloned()).collect()
    }

    /// Whether the feed's writer must continue in a new feed.
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
    }

    pub(crate) fn instance_id(&self) -> u64 {
        self.instance_id
    }

    /// The branch that stores entry `index` of this one.
    pub(crate) fn find_storing_branch(&self, index: u64) -> &Self {
        self.parent.as_ref().filter(|_| index < self.start).map_or(self, |parent| parent.find_storing_branch(index))
    }

    /// The number of entries that this branch shares with `other`, a branch of the same feed.
    pub(crate) fn common_prefix_size(&self, other: &Self) -> u64 {
        let (older, newer) = if self.instance_id <= other.instance_id { (self, other) } else { (other, self) };
        match &newer.parent {
            _ if older.instance_id == newer.instance_id => self.size(),
            Some(parent) => newer.start.min(parent.common_prefix_size(older)),
            None => 0,
        }
    }

    /// Returns `result`, after recording any corruption that it reports in this feed's files for repair and alarms.
    fn record_corruption<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(Error::Corrupted(corruption)) = &result
            && corruption.file.starts_with(self.directory.path())
        {
            let previous = self.corruptions.lock().insert(corruption.file.clone(), corruption.clone());
            if previous.is_none() {
                tracing::error!("{corruption}");
            }
        }
        result
    }

    fn index_directory(&self) -> Dir {
        self.directory.child(INDEX_DIRECTORY)
    }
}
