//! Replicas with small segments, numbered receipts, and access to the files that a replica writes.

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use counterfoil_log::{
    AppendResult, Feed, Replica, ReplicaOptions, Result, StoreLimits, Submission, ValidatedReceipt,
    audit::{AuditReport, audit_directory},
    disk::Dir,
};
use counterfoil_tests::faulty_disk::FaultyDisk;
use counterfoil_verify::{
    Policy,
    leaf::{self, Time},
};

/// The entries per segment: just enough that maintenance packs a segment of single-receipt commits.
pub const SEGMENT_ENTRIES: u64 = 18;
/// The number of receipts in [`iter_batches`].
pub const RECEIPT_COUNT: u32 = 93;
const FRAME_LENGTH_OFFSET: usize = 3;
const FRAME_HEADER_BYTES: usize = 15;

/// Builds options with a fixed clock. `seed` must differ each time that one directory is opened, as the randomness of
/// real processes does.
pub fn build_options(seed: u8) -> ReplicaOptions {
    build_options_with_segment_size(SEGMENT_ENTRIES, seed)
}

pub fn build_options_with_segment_size(segment_entries: u64, seed: u8) -> ReplicaOptions {
    ReplicaOptions {
        limits: StoreLimits { segment_entries, ..StoreLimits::default() },
        clock: Arc::new(|| Time::from_seconds(1_800_000_000)),
        seed: [seed; 32].into(),
        ..ReplicaOptions::new(counterfoil_api::now)
    }
}

pub fn try_start_replica(directory: Dir, options: ReplicaOptions) -> Result<Replica> {
    let replica = Replica::open(directory, options)?;
    replica.start(None)?;
    Ok(replica)
}

#[track_caller]
pub fn start_replica(disk: &FaultyDisk, options: ReplicaOptions) -> Replica {
    try_start_replica(disk.replica_directory(), options).expect("the replica must start")
}

pub fn format_body(number: u32) -> String {
    format!(r#"{{"n":{number}}}"#)
}

pub fn build_receipt(number: u32) -> ValidatedReceipt {
    ValidatedReceipt::new(leaf::RECEIPT_KIND, format_body(number).into()).unwrap()
}

pub fn build_submission(numbers: Range<u32>) -> Submission {
    Submission { writer: "agent".into(), kind: leaf::RECEIPT_KIND, receipts: numbers.map(build_receipt).collect() }
}

/// Appends the receipts with `numbers` in one commit.
pub fn append_receipts(replica: &Replica, numbers: Range<u32>) -> Result<Vec<AppendResult>> {
    replica.append_submissions(&[build_submission(numbers)]).remove(0)
}

/// Returns the result expected from appending again the receipt whose first append returned `original`.
pub fn to_duplicate(original: &AppendResult) -> AppendResult {
    AppendResult { is_duplicate: true, ..original.clone() }
}

/// Yields batches that fill one segment with single-receipt commits, seal enough segments for an index merge, and
/// leave the last segment open.
pub fn iter_batches() -> impl Iterator<Item = Range<u32>> {
    (0..16).map(|number| number..number + 1).chain([16..34, 34..52, 52..70, 70..88, 88..90, 90..93])
}

pub fn get_policy(replica: &Replica) -> Policy {
    replica.store().metadata().roster.policy().clone()
}

pub fn audit_disk(disk: &FaultyDisk, policy: &Policy) -> AuditReport {
    audit_directory(&disk.replica_directory(), policy, |_, _| {}).expect("the audit must be able to read the directory")
}

/// Scrubs every remaining segment of the current pass.
pub fn finish_scrub(replica: &Replica) {
    while !replica.store().scrub_next_segment() {}
}

/// Reads every leaf of `feed` from its segments.
pub fn read_leaves(feed: &Feed) -> Vec<Vec<u8>> {
    let mut leaves = Vec::new();
    for block in feed.read_blocks(0..feed.size()) {
        leaves.extend(block.unwrap().entries().map(|entry| entry.encode_leaf()));
    }
    leaves
}

/// Returns the path and content of each file whose name contains `pattern`, sorted by path.
pub fn find_files(disk: &FaultyDisk, pattern: &str) -> Vec<(PathBuf, Vec<u8>)> {
    disk.read_all_files().into_iter().filter(|(path, _)| get_file_name(path).contains(pattern)).collect()
}

pub fn get_file_name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// Returns the byte offset of each frame in `content`.
pub fn list_frame_offsets(content: &[u8]) -> Vec<usize> {
    let get_next_offset = |offset: &usize| {
        let payload_length = u32::from_le_bytes(*content.get(offset + FRAME_LENGTH_OFFSET..)?.first_chunk()?);
        Some(offset + FRAME_HEADER_BYTES + payload_length as usize)
    };
    std::iter::successors(Some(0), get_next_offset).take_while(|offset| *offset < content.len()).collect()
}

/// A stopped replica that holds [`iter_batches`] in packed, sealed and open segments, with merged and single index
/// runs.
pub struct PopulatedReplica {
    pub disk: FaultyDisk,
    pub policy: Policy,
    /// Indexed by receipt number.
    pub append_results: Vec<AppendResult>,
    pub leaves: Vec<Vec<u8>>,
}

impl PopulatedReplica {
    pub fn new() -> Self {
        let disk = FaultyDisk::default();
        let replica = start_replica(&disk, build_options(0));
        let mut append_results = Vec::new();
        for numbers in iter_batches() {
            append_results.extend(append_receipts(&replica, numbers).unwrap());
        }
        replica.store().run_maintenance().unwrap();
        replica.store().flush().unwrap();
        let leaves = read_leaves(&replica.get_own_feed().unwrap());
        Self { disk, policy: get_policy(&replica), append_results, leaves }
    }

    /// The origin of the feed that holds the receipts.
    pub fn origin(&self) -> &Arc<str> {
        &self.append_results[0].origin
    }

    /// Copies the disk, and applies `modify` to the file at `path` in the copy.
    pub fn copy_and_corrupt(&self, path: &Path, modify: impl FnOnce(&mut Vec<u8>)) -> FaultyDisk {
        let copy = self.disk.simulate_restart();
        copy.corrupt_file(path, modify);
        copy
    }

    pub fn read_newest_segment(&self) -> (PathBuf, Vec<u8>) {
        find_files(&self.disk, ".segment").pop().unwrap()
    }

    /// Returns the feed that holds the receipts. `replica` must have been opened on a copy of the disk.
    pub fn get_feed(&self, replica: &Replica) -> Arc<Feed> {
        replica.store().list_branches(self.origin()).remove(0)
    }
}
