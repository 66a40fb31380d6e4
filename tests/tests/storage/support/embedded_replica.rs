//! A replica with a bucket that runs in the test process, on a [`FaultyDisk`].

use std::{fmt::Debug, ops::Range, path::PathBuf, sync::Arc, time::Duration};

use counterfoil_log::{
    AppendResult, BucketFailure, Chunk, Corruption, Error, Feed, OWNER_KEY_FILE, Refusal, Replica, ReplicaOptions,
    Result, StoreLimits, Submission, ValidatedReceipt,
    archive::{Archive, SegmentUploader},
    audit::audit_directory,
    backup,
    bucket::Bucket,
};
use counterfoil_tests::faulty_disk::FaultyDisk;
use counterfoil_verify::{
    Checkpoint, Policy, SigningKey,
    leaf::RECEIPT_KIND,
    record::{Change, OwnerCommand, Placements, Record},
};
use serde_json::Value;

use super::content::{SECRET_NUMBER, build_receipt};

/// A cache size that no test reaches.
pub const UNLIMITED_CACHE_BYTES: u64 = 1 << 30;
const SEGMENT_ENTRIES: u32 = 8;

/// A replica with segments of eight entries. It has no background threads, so a test runs its maintenance.
pub struct EmbeddedReplica {
    pub disk: FaultyDisk,
    pub archive: Arc<Archive>,
    pub replica: Arc<Replica>,
    pub uploader: SegmentUploader,
}

impl EmbeddedReplica {
    #[track_caller]
    pub fn start(disk: &FaultyDisk, bucket: Bucket) -> Self {
        Self::start_with_cache(disk, bucket, UNLIMITED_CACHE_BYTES)
    }

    #[track_caller]
    pub fn start_with_cache(disk: &FaultyDisk, bucket: Bucket, cache_bytes: u64) -> Self {
        Self::try_start(disk, bucket, cache_bytes, false).expect("the replica must start")
    }

    /// Starts a replica as `--recover` does.
    pub fn recover_from_bucket(disk: &FaultyDisk, bucket: Bucket, cache_bytes: u64) -> Result<Self> {
        Self::try_start(disk, bucket, cache_bytes, true)
    }

    fn try_start(disk: &FaultyDisk, bucket: Bucket, cache_bytes: u64, should_recover: bool) -> Result<Self> {
        let options = ReplicaOptions {
            limits: StoreLimits { segment_entries: SEGMENT_ENTRIES.into(), ..StoreLimits::default() },
            ..ReplicaOptions::new(counterfoil_api::now)
        };
        let archive = Archive::new(disk.replica_directory(), bucket)?;
        let replica = Arc::new(Replica::open(archive.directory(), options)?);
        let uploader = archive.attach_replica(&replica, cache_bytes, should_recover)?;
        replica.start(None)?;
        Ok(Self { disk: disk.clone(), archive, replica, uploader })
    }

    /// Appends `receipts` in one commit.
    pub fn append_receipts(&self, receipts: impl IntoIterator<Item = Value>) -> Result<Vec<AppendResult>> {
        let validate = |receipt: Value| ValidatedReceipt::new(RECEIPT_KIND, receipt.to_string().into()).unwrap();
        let receipts = receipts.into_iter().map(validate).collect();
        let submission = Submission { writer: "agent".into(), kind: RECEIPT_KIND, receipts };
        self.replica.append_submissions(&[submission]).remove(0)
    }

    /// Appends the receipts with `numbers`, in commits that each fill one segment.
    pub fn fill_segments(&self, numbers: Range<u32>) -> Vec<AppendResult> {
        let mut results = Vec::new();
        for first_number in numbers.clone().step_by(SEGMENT_ENTRIES as usize) {
            let batch = first_number..numbers.end.min(first_number + SEGMENT_ENTRIES);
            results.extend(self.append_receipts(batch.map(build_receipt)).unwrap());
        }
        results
    }

    /// Runs one round of the uploader, which seals no segment for its age. Returns whether more work is due.
    pub fn run_uploader(&mut self) -> Result<bool> {
        self.uploader.run_maintenance(Duration::MAX)
    }

    /// Runs the store's maintenance, then the uploader until no work is due.
    pub fn run_maintenance(&mut self) -> Result<()> {
        self.replica.store().run_maintenance()?;
        while self.run_uploader()? {}
        Ok(())
    }

    /// Returns the stored body of `receipt`, or `None` if it is absent or erased.
    pub fn read_body(&self, receipt: &Value) -> Result<Option<Value>> {
        let id = ValidatedReceipt::validate_json(RECEIPT_KIND, receipt.to_string().as_bytes()).unwrap();
        let entries = self.replica.store().find_placements(&id)?;
        Ok(entries.first().map(|entry| serde_json::from_slice(entry.body()).unwrap()))
    }

    pub fn read_receipt(&self, number: u32) -> Result<Option<Value>> {
        self.read_body(&build_receipt(number))
    }

    #[track_caller]
    pub fn assert_receipts_readable(&self, numbers: impl IntoIterator<Item = u32>) {
        for number in numbers {
            assert_eq!(self.read_receipt(number).unwrap(), Some(build_receipt(number)));
        }
    }

    /// Asserts that receipt [`SECRET_NUMBER`] is erased, and that the others in `numbers` are readable.
    #[track_caller]
    pub fn assert_only_secret_erased(&self, numbers: Range<u32>) {
        assert_eq!(self.read_receipt(SECRET_NUMBER).unwrap(), None);
        self.assert_receipts_readable(numbers.filter(|&number| number != SECRET_NUMBER));
    }

    /// Commits the owner's tombstone for the entry at `placement`.
    pub fn erase_entry(&self, placement: &AppendResult) {
        let store = self.replica.store();
        let end_index = placement.index + 1;
        let head = store.list_branches(&placement.origin)[0].compute_head(end_index).unwrap();
        let checkpoint = Checkpoint { origin: placement.origin.to_string(), head };
        let placements = vec![Placements { checkpoint, indexes: vec![(placement.index, end_index)] }];
        let command = OwnerCommand::Erase { reason: "test".into(), placements };
        let change = Change::Command { owner_record: store.metadata().roster.cluster_id(), command };
        let key_bytes = self.disk.replica_directory().read(OWNER_KEY_FILE).unwrap().unwrap();
        let owner_key = SigningKey::from_secret_text(str::from_utf8(&key_bytes).unwrap()).unwrap();
        let record = Record::new(self.replica.now(), change).signed_with(&owner_key);
        self.replica.commit_record("owner", &record).unwrap();
    }

    /// Exports the entries of `feed` from `start_index` on, as a peer would receive them.
    pub fn export_chunks(&self, feed: &Feed, start_index: u64) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        let mut next_index = start_index;
        while next_index < feed.size() {
            let chunk = self.replica.store().export_chunk(feed, next_index, feed.signed_head().unwrap()).unwrap();
            next_index = chunk.signed_head.head.size;
            chunks.push(chunk);
        }
        chunks
    }

    pub fn import_chunks(&self, chunks: &[Chunk]) {
        for chunk in chunks {
            self.replica.store().import_chunk(chunk, &self.replica.public_key()).unwrap();
        }
    }

    /// Backs up the keys and settings, and restores them to a new disk.
    pub fn restore_keys_to_new_disk(&self) -> FaultyDisk {
        let backup_directory = FaultyDisk::default().replica_directory();
        backup::create_key_backup(&self.disk.replica_directory(), &backup_directory).unwrap();
        let disk = FaultyDisk::default();
        backup::restore_backup(&backup_directory, &disk.replica_directory(), |_| {}).unwrap();
        disk
    }

    /// Returns the path and content of each file whose path contains `pattern`, sorted by path.
    pub fn find_files(&self, pattern: &str) -> Vec<(PathBuf, Vec<u8>)> {
        self.disk.read_all_files().into_iter().filter(|(path, _)| path.to_string_lossy().contains(pattern)).collect()
    }

    pub fn count_local_segments(&self) -> usize {
        self.find_files(".segment").len()
    }

    pub fn count_moved_segments(&self) -> usize {
        self.find_files(".moved").len()
    }

    pub fn list_corruptions(&self) -> Vec<Corruption> {
        self.replica.store().list_feeds().iter().flat_map(|feed| feed.list_corruptions()).collect()
    }

    /// Scrubs every remaining segment of the current pass.
    pub fn finish_scrub(&self) {
        while !self.replica.store().scrub_next_segment() {}
    }

    pub fn get_policy(&self) -> Policy {
        self.replica.store().metadata().roster.policy().clone()
    }

    /// Audits the data directory and the moved segments, and returns the problems.
    pub fn run_audit(&self) -> Result<Vec<String>> {
        let report = audit_directory(&self.archive.directory(), &self.get_policy(), |_, _| {})?;
        Ok(report.problems)
    }
}

/// Returns the result expected from appending again the receipt whose first append returned `original`.
pub fn to_duplicate(original: &AppendResult) -> AppendResult {
    AppendResult { is_duplicate: true, ..original.clone() }
}

#[track_caller]
pub fn expect_refusal<T: Debug>(result: Result<T>) -> Refusal {
    match result {
        Err(Error::Refused(refusal)) => *refusal,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[track_caller]
pub fn expect_bucket_failure<T: Debug>(result: Result<T>) -> BucketFailure {
    match result {
        Err(Error::BucketUnavailable { cause, .. }) => cause,
        other => panic!("expected a bucket failure, got {other:?}"),
    }
}
