//! Moving sealed segments: verify, upload, read back, write the stub, and only then remove the file.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use bytes::Bytes;
use counterfoil_verify::{Hash, record::Record};

use super::Archive;
use crate::{
    BucketFailure, Feed, Replica, Result, segment,
    segment_object::SegmentObject,
    stub::{self, CHUNK_BYTES},
};

pub(super) const RECORDS_PREFIX: &str = "records";

/// Performs every write to a replica's bucket. No append waits for it.
pub struct SegmentUploader {
    pub(super) archive: Arc<Archive>,
    pub(super) replica: Arc<Replica>,
    pub(super) holder: Hash,
    pub(super) sweep_state: SweepState,
    /// The keys of the records in the bucket, once they have been listed.
    records: Option<BTreeSet<String>>,
    /// By feed instance id: the open segment's first index, and when it was first seen to have entries.
    open_since: BTreeMap<u64, (u64, Instant)>,
}

/// What the previous sweep of the bucket found, and when periodic work last ran.
#[derive(Default)]
pub(super) struct SweepState {
    pub last_sweep: Option<Instant>,
    pub last_repair: Option<Instant>,
    /// When the records were last read back from the bucket.
    pub last_record_check: Option<Instant>,
    /// Whether a segment has been uploaded since the last sweep.
    pub has_uploaded: bool,
    /// Whether the last sweep had to keep an object that no stub references.
    pub has_leftovers: bool,
    /// An object with entries that no local feed has.
    pub unknown_object: Option<SegmentObject>,
}

fn format_record_key(record: &Record) -> String {
    format!("{RECORDS_PREFIX}/{}.json", record.id())
}

fn encode_record(record: &Record) -> Bytes {
    serde_json::to_vec(record).expect("plain data").into()
}

impl SegmentUploader {
    pub(super) fn new(archive: Arc<Archive>, replica: Arc<Replica>, holder: Hash) -> Self {
        Self {
            archive,
            replica,
            holder,
            sweep_state: SweepState::default(),
            records: None,
            open_since: BTreeMap::new(),
        }
    }

    /// Runs one round of uploads, repairs and sweeps, and returns whether more is due at once. A segment is sealed
    /// early after `max_open_duration`.
    pub fn run_maintenance(&mut self, max_open_duration: Duration) -> Result<bool> {
        if self.archive.outage.lock().is_some() {
            self.archive.require_claim()?;
        }
        let upload_result = self.seal_expired_segments(max_open_duration).and(self.upload_next_segments());
        self.sweep_state.has_uploaded |= matches!(upload_result, Ok(true));
        // An erased body must leave the bucket even while some other segment cannot move.
        let sweep_result = self.repair_segments().and(self.sweep_bucket()).and(self.archive.retry_failed_read());
        if upload_result? {
            return Ok(true);
        }
        sweep_result.map(|()| false)
    }

    pub(super) fn seal_expired_segments(&mut self, max_open_duration: Duration) -> Result<()> {
        for feed in self.replica.store().list_feeds() {
            let Some(first_index) = feed.get_sealable_segment() else { continue };
            let (open_start, seen_at) =
                self.open_since.entry(feed.instance_id()).or_insert((first_index, Instant::now()));
            if *open_start != first_index {
                *open_start = first_index;
                *seen_at = Instant::now();
            }
            if seen_at.elapsed() >= max_open_duration {
                feed.seal_open_segment()?;
            }
        }
        Ok(())
    }

    /// Moves one segment of each feed that has any to move. Returns whether there was one.
    pub(super) fn upload_next_segments(&mut self) -> Result<bool> {
        self.upload_records()?;
        let results: Vec<_> =
            self.replica.store().list_feeds().iter().map(|feed| self.upload_next_segment(feed)).collect();
        results.into_iter().try_fold(false, |any, upload_result| Ok(any | upload_result?))
    }

    fn upload_next_segment(&self, feed: &Feed) -> Result<bool> {
        let archive = &self.archive;
        let path = feed.directory().path();
        if archive.outage.lock().is_some() {
            return Ok(false);
        }
        // The mark precedes the listing, so that a segment sealed during the listing clears it again.
        let was_settled = !archive.changes.lock().drained_directories.insert(path.into());
        if was_settled {
            return Ok(false);
        }
        let names = archive.local.with_path(path).list();
        let local_segments: Vec<_> =
            names.iter().flatten().filter_map(|name| segment::parse_first_index(name)).collect();
        if local_segments.len() != 1 {
            archive.changes.lock().drained_directories.remove(path);
        }
        names?;
        let Some(span) = local_segments.into_iter().find_map(|first_index| feed.get_uploadable_span(first_index))
        else {
            return Ok(false);
        };
        archive.require_holder(self.holder)?;
        let upload_result = self.upload_segment(feed, &span);
        if !matches!(upload_result, Ok(true)) {
            // The upload may have arrived despite the failure.
            archive.needs_sweep.store(true, Ordering::SeqCst);
        }
        upload_result.map(|_| true)
    }

    /// Moves the segment that holds `span`. Returns false if it was rewritten meanwhile, and so must be moved again.
    fn upload_segment(&self, feed: &Feed, span: &Range<u64>) -> Result<bool> {
        let Archive { local, bucket, cache, changes, .. } = &*self.archive;
        let directory = local.with_path(feed.directory().path());
        let name = segment::format_file_name(span.start);
        let path = directory.path().join(&name);
        let mut builder = stub::StubBuilder::default();
        changes.lock().uploading_path = Some(path.clone());
        let bytes = Bytes::from(segment::open_segment(&directory, span.start)?.read_all()?);
        let scan = feed.verify_sealed_segment(span, &bytes, |block| builder.add_block(block))?;
        let (manifest, stub) = builder.finish(feed.origin(), &scan, &bytes);
        let key = manifest.object.to_string();
        bucket.put(&key, bytes.clone())?;
        if bucket.get(&key)?.as_ref() != Some(&bytes) {
            return Err(bucket.unavailable_error(BucketFailure::ReadBackMismatch { key }));
        }

        let mut changes = changes.lock();
        let was_rewritten = changes.uploading_path.take().is_none();
        if was_rewritten {
            return Ok(false);
        }
        directory.replace(&stub::format_file_name(span.start), &stub)?;
        directory.remove(&name)?;
        let lease = cache.acquire_lease(&path);
        drop(changes);
        feed.evict_cached_segment(span.start);
        // The newest entries are the most likely to be read.
        for (hash, chunk) in manifest.chunk_hashes.iter().zip(bytes.chunks(CHUNK_BYTES as usize)) {
            cache.put(&lease, hash, chunk);
        }
        tracing::info!("moved entries {} to {} of {} to the bucket", span.start, span.end - 1, feed.origin());
        Ok(true)
    }

    /// Marks the records that the bucket does not return unchanged, so that they are uploaded again.
    pub(super) fn invalidate_altered_records(&mut self) -> Result<()> {
        for record in self.replica.store().metadata().roster.records() {
            if let Some(uploaded) = &mut self.records
                && self.archive.bucket.get(&format_record_key(record))? != Some(encode_record(record))
            {
                uploaded.remove(&format_record_key(record));
            }
        }
        Ok(())
    }

    /// Uploads the roster's records. Without the tombstones, erased bodies could not be distinguished from tampering.
    pub(super) fn upload_records(&mut self) -> Result<()> {
        let archive = &self.archive;
        let metadata = self.replica.store().metadata();
        let uploaded = match &mut self.records {
            Some(uploaded) => uploaded,
            None => self.records.insert({
                archive.require_holder(self.holder)?;
                archive.bucket.list(RECORDS_PREFIX)?.into_iter().collect()
            }),
        };
        for record in metadata.roster.records() {
            let key = format_record_key(record);
            if !uploaded.contains(&key) {
                archive.require_holder(self.holder)?;
                archive.bucket.put(&key, encode_record(record))?;
                uploaded.insert(key);
            }
        }
        Ok(())
    }
}
