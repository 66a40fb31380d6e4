//! Keeping sealed segments in a bucket.
//!
//! ```text
//! claim.json                              the cluster, and the one data directory that may write here
//! records/ID.json                         the roster's records, tombstones among them
//! segments/H/FIRST-END-ROOT-DIGEST        a sealed segment, byte for byte
//! ```
//!
//! An [`Archive`] provides a disk on which a moved segment still reads as a file, so the rest of the crate does not
//! know where a segment is. The bucket is not trusted: what it returns is verified against hashes on the local disk.

mod archive_disk;
mod cache;
mod claim;
mod recovery;
mod remote_segment;
mod sweep;
mod uploader;

use std::{
    collections::BTreeSet,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
};

use bytes::Bytes;
use cache::ChunkCache;
pub use claim::BUCKET_FILE;
use claim::BucketBinding;
use parking_lot::Mutex;
pub use uploader::SegmentUploader;

use crate::{
    BucketFailure, Error, InvalidInput, Refusal, Replica, Result,
    bucket::{Bucket, S3_SCHEME},
    disk::Dir,
};

/// The subdirectory that caches chunks of moved segments.
pub const CACHE_DIRECTORY: &str = "cache";

/// A data directory together with the bucket that its sealed segments move to.
pub struct Archive {
    /// The data directory on the local disk, where moved segments are stubs.
    local: Dir,
    bucket: Bucket,
    cache: ChunkCache,
    /// Set by a failed read, so that other reads fail at once and do not each wait for a timeout. The uploader clears
    /// it.
    outage: Mutex<Option<Error>>,
    /// The last failed read, which the uploader retries until it succeeds.
    failed_read: Mutex<Option<ObjectRead>>,
    /// Locked while a segment's file or stub is created or removed.
    changes: Mutex<SegmentChanges>,
    /// Whether the bucket may hold an object that another has replaced.
    needs_sweep: AtomicBool,
}

/// An object's key, and a byte range unless the whole object is read.
type ObjectRead = (String, Option<Range<u64>>);

#[derive(Default)]
struct SegmentChanges {
    /// The segment being uploaded, unless it has been rewritten since it was read.
    uploading_path: Option<PathBuf>,
    /// The feed directories that have no sealed segment left on the local disk.
    drained_directories: BTreeSet<PathBuf>,
}

/// Opens the data directory at `path` with all its segments, local or moved, for a process that only reads it.
pub fn open_read_only(path: &Path) -> Result<Dir> {
    let local = Dir::local(path);
    match Archive::load_bucket_url(&local)? {
        Some(url) => Ok(Archive::new(local, Bucket::open(&url)?)?.directory()),
        None => Ok(local),
    }
}

impl Archive {
    /// The URL of the bucket that the segments of `local` move to, if it has one.
    pub fn load_bucket_url(local: &Dir) -> Result<Option<String>> {
        Ok(BucketBinding::load(local)?.map(|binding| binding.url))
    }

    /// Creates an archive, which caches and changes nothing until [`Self::attach_replica`] is called.
    pub fn new(local: Dir, bucket: Bucket) -> Result<Arc<Self>> {
        if !bucket.url().starts_with(S3_SCHEME) {
            return Err(InvalidInput::NotAnS3Bucket { url: bucket.url().into() }.into());
        }
        let cache = ChunkCache::new(local.child(CACHE_DIRECTORY));
        Ok(Arc::new(Self {
            local,
            bucket,
            cache,
            outage: Mutex::default(),
            failed_read: Mutex::default(),
            changes: Mutex::default(),
            needs_sweep: true.into(),
        }))
    }

    /// The directory in which to open the replica.
    pub fn directory(self: &Arc<Self>) -> Dir {
        Dir::new(Arc::new(archive_disk::ArchiveDisk(self.clone())), self.local.path())
    }

    pub fn bucket(&self) -> &Bucket {
        &self.bucket
    }

    /// Claims the bucket for `replica`. The bucket must be reachable only the first time, or to `recover` what it
    /// holds.
    pub fn attach_replica(
        self: &Arc<Self>,
        replica: &Arc<Replica>,
        cache_bytes: u64,
        recover: bool,
    ) -> Result<SegmentUploader> {
        self.cache.open(cache_bytes)?;
        let binding = self.claim_bucket(replica, recover).map_err(|error| match error {
            Error::BucketUnavailable { bucket, cause } => {
                Error::BucketUnavailable { bucket, cause: BucketFailure::AtStartup(Box::new(cause)) }
            }
            other => other,
        })?;
        let mut uploader = SegmentUploader::new(self.clone(), replica.clone(), binding.holder);
        if recover || !binding.is_ready {
            uploader.recover_from_bucket()?;
            BucketBinding { is_ready: true, ..binding }.save(&self.local)?;
        }
        Ok(uploader)
    }

    /// Reads from the bucket, unless an outage is known. A failure starts one.
    fn read_object(&self, key: String, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        if let Some(error) = &*self.outage.lock() {
            return Err(error.clone());
        }
        let result = self.bucket.get_range(&key, range.clone());
        if let Err(error) = &result {
            *self.outage.lock() = Some(error.clone());
            *self.failed_read.lock() = Some((key, range));
        }
        result
    }

    /// A server can be up and still fail for one object, such as one that a lifecycle rule has put in cold storage.
    fn retry_failed_read(&self) -> Result<()> {
        let Some((key, range)) = self.failed_read.lock().take() else { return Ok(()) };
        let Err(error) = self.bucket.get_range(&key, range.clone()) else { return Ok(()) };
        self.failed_read.lock().get_or_insert((key.clone(), range));
        Err(Refusal::UnreadableObject { key, cause: error }.into())
    }
}
