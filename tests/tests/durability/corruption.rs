//! Corruption is detected and located. It is never served as valid data, or truncated as if it were a torn write.

use std::path::{Path, PathBuf};

use counterfoil_log::{
    Error, Replica, ReplicaOptions, Result,
    disk::{Access, Dir, Disk},
};
use counterfoil_tests::faulty_disk::{DiskFault, FaultyDisk};
use counterfoil_verify::{
    merkle,
    tile::{self, Tile},
};

use crate::support::{
    PopulatedReplica, RECEIPT_COUNT, append_receipts, audit_disk, build_options, build_receipt, find_files,
    finish_scrub, format_body, get_file_name, iter_batches, list_frame_offsets, start_replica, to_duplicate,
    try_start_replica,
};

const HASH_BYTES: usize = 32;
const FRAME_KIND_OFFSET: usize = 2;
const SEGMENT_END_FRAME_KIND: u8 = 5;

/// Returns the segments, tree levels and index runs.
fn find_data_files(populated: &PopulatedReplica) -> Vec<(PathBuf, Vec<u8>)> {
    let files_by_kind = [".segment", "tree-level", ".index"].map(|pattern| find_files(&populated.disk, pattern));
    assert!(files_by_kind.iter().all(|files| files.len() >= 2));
    files_by_kind.concat()
}

fn flip_bit(bytes: &mut [u8], offset: usize) {
    bytes[offset] ^= 1 << (offset % 8);
}

fn copy_and_flip_bit(populated: &PopulatedReplica, path: &Path, offset: usize) -> FaultyDisk {
    populated.copy_and_corrupt(path, |bytes| flip_bit(bytes, offset))
}

/// Returns the start of the hash or frame that contains `offset`. A segment's table and end frame count as one frame.
fn get_reported_offset(path: &Path, content: &[u8], offset: usize) -> usize {
    let file_name = get_file_name(path);
    if file_name.starts_with("tree-level") {
        return offset / HASH_BYTES * HASH_BYTES;
    }
    let is_segment_end =
        |start: usize| file_name.ends_with(".segment") && content[start + FRAME_KIND_OFFSET] == SEGMENT_END_FRAME_KIND;
    list_frame_offsets(content).into_iter().rfind(|&start| start <= offset && !is_segment_end(start)).unwrap()
}

#[test]
fn the_audit_finds_and_locates_a_flipped_bit_in_any_byte() {
    let populated = PopulatedReplica::new();
    assert_eq!(audit_disk(&populated.disk, &populated.policy).problems, [""; 0]);
    for (path, content) in find_data_files(&populated) {
        let expected_prefix = format!("{} ", path.display());
        for offset in 0..content.len() {
            let disk = copy_and_flip_bit(&populated, &path, offset);
            let problems = audit_disk(&disk, &populated.policy).problems;
            let expected_location = format!("byte {}:", get_reported_offset(&path, &content, offset));
            assert!(
                matches!(&problems[..], [problem]
                    if problem.starts_with(&expected_prefix) && problem.contains(&expected_location)),
                "flipped byte {offset} of {path:?}: expected one problem at {expected_location} {problems:?}"
            );
        }
    }
}

/// Returns the value, or `None` if `result` reports corruption. Panics on any other error.
#[track_caller]
fn ignore_corruption_error<T>(result: Result<T>) -> Option<T> {
    match result {
        Ok(value) => Some(value),
        Err(Error::Corrupted(_)) => None,
        Err(error) => panic!("expected success or a corruption error, got {error:?}"),
    }
}

/// Reads every receipt, proof and tile. Each read must return the correct value or report corruption.
fn assert_reads_are_correct_or_fail(populated: &PopulatedReplica, replica: &Replica) {
    let feed = populated.get_feed(replica);
    let leaf_hashes: Vec<_> = populated.leaves.iter().map(|leaf| merkle::hash_leaf(leaf)).collect();
    let head = feed.head();
    let size = head.size as usize;
    assert_eq!(head.root, merkle::compute_root(&leaf_hashes[..size]));
    for (number, original) in (0..).zip(&populated.append_results) {
        let lookup_result = replica.store().find_placements(&build_receipt(number).id());
        let Some(entries) = ignore_corruption_error(lookup_result) else { continue };
        let indexed_bodies: Vec<_> = entries.iter().map(|entry| (entry.index, entry.body())).collect();
        assert_eq!(indexed_bodies, [(original.index, format_body(number).as_bytes())]);
        assert_eq!(entries[0].entry().encode_leaf(), populated.leaves[original.index as usize]);
        let leaf_hash = leaf_hashes[original.index as usize];
        if let Some(proof) = ignore_corruption_error(feed.prove_inclusion(leaf_hash, original.index, &head)) {
            merkle::verify_inclusion(leaf_hash, original.index, &head, &proof).unwrap();
        }
        let append_result = append_receipts(replica, number..number + 1);
        if let Some(results) = ignore_corruption_error(append_result) {
            assert_eq!(results, [to_duplicate(original)]);
        }
    }
    let hash_tile = Tile { level: Some(0), index: 0, width: head.size };
    if let Some(bytes) = ignore_corruption_error(feed.read_tile(hash_tile)).flatten() {
        assert_eq!(tile::parse_hashes(hash_tile, &bytes).unwrap(), leaf_hashes[..size]);
    }
    let entry_bundle = Tile { level: None, index: 0, width: head.size };
    if let Some(bytes) = ignore_corruption_error(feed.read_tile(entry_bundle)).flatten() {
        assert_eq!(tile::parse_entries(entry_bundle, &bytes).unwrap(), populated.leaves[..size]);
    }
}

#[test]
fn a_flipped_bit_is_never_served_as_valid_and_the_scrub_finds_it() {
    let populated = PopulatedReplica::new();
    for (path, content) in find_data_files(&populated) {
        for offset in (0..content.len()).step_by(29) {
            let disk = populated.disk.simulate_restart();
            let running = Replica::open(disk.replica_directory(), build_options(1)).unwrap();
            disk.corrupt_file(&path, |bytes| flip_bit(bytes, offset));
            let restarted = Replica::open(disk.simulate_restart().replica_directory(), build_options(2)).unwrap();
            assert_reads_are_correct_or_fail(&populated, &restarted);

            finish_scrub(&running);
            let corruptions = populated.get_feed(&running).list_corruptions();
            assert_ne!(corruptions, [], "the scrub missed byte {offset} of {path:?}");
            assert_reads_are_correct_or_fail(&populated, &running);
        }
    }
}

/// Asserts that a replica on `disk`, whose newest segment has lost acknowledged entries, reports the loss.
#[track_caller]
fn assert_data_loss_is_reported(populated: &PopulatedReplica, disk: &FaultyDisk, case: &str) {
    let (path, _) = populated.read_newest_segment();
    assert_ne!(audit_disk(disk, &populated.policy).problems, [""; 0], "{case}");
    let corrupt_content = disk.read_all_files().remove(&path);
    let replica = start_replica(disk, build_options(1));
    assert!(populated.get_feed(&replica).data_loss().is_some(), "{case} was treated as a torn write");
    let lookup_result = replica.store().find_placements(&build_receipt(RECEIPT_COUNT - 1).id());
    assert!(matches!(lookup_result, Err(Error::Corrupted(_))), "{case}: a lost receipt must not read as absent");
    let new_results = append_receipts(&replica, 500..501).unwrap();
    assert_ne!(&new_results[0].origin, populated.origin(), "{case} caused a fork");
    assert!(disk.read_all_files().get(&path) == corrupt_content.as_ref(), "{case}: the corrupt file was modified");
}

/// Returns the end offset of the last block in an open `segment`. Only a signed head follows, which can be recreated.
fn get_entries_end(segment: &[u8]) -> usize {
    list_frame_offsets(segment).pop().unwrap()
}

#[test]
fn truncated_or_zeroed_acknowledged_entries_are_never_treated_as_a_torn_write() {
    let populated = PopulatedReplica::new();
    let (path, segment) = populated.read_newest_segment();
    let entries_end = get_entries_end(&segment);
    for length in 0..entries_end {
        let disk = populated.copy_and_corrupt(&path, |bytes| bytes.truncate(length));
        assert_data_loss_is_reported(&populated, &disk, &format!("truncation to {length} bytes"));
    }
    for offset in list_frame_offsets(&segment).into_iter().filter(|&offset| offset < entries_end) {
        let disk = populated.copy_and_corrupt(&path, |bytes| bytes[offset..].fill(0));
        assert_data_loss_is_reported(&populated, &disk, &format!("zeroing from byte {offset}"));
    }
    let disk = populated.disk.simulate_restart();
    disk.remove(&path).unwrap();
    assert_data_loss_is_reported(&populated, &disk, "a missing segment");
}

#[test]
fn a_flipped_bit_in_the_last_batch_is_not_treated_as_a_torn_write_even_without_the_marker() {
    let populated = PopulatedReplica::new();
    let (path, segment) = populated.read_newest_segment();
    let (marker_path, _) = find_files(&populated.disk, "acknowledged").remove(0);
    for offset in 0..get_entries_end(&segment) {
        let disk = copy_and_flip_bit(&populated, &path, offset);
        // The marker is not synced, so a power loss can leave it empty.
        disk.corrupt_file(&marker_path, Vec::clear);
        assert_data_loss_is_reported(&populated, &disk, &format!("a flipped bit in byte {offset}"));
    }
}

#[test]
fn a_lost_last_signature_is_recreated() {
    let populated = PopulatedReplica::new();
    let (path, segment) = populated.read_newest_segment();
    for offset in get_entries_end(&segment)..segment.len() {
        let truncated_disk = populated.copy_and_corrupt(&path, |bytes| bytes.truncate(offset));
        let flipped_disk = copy_and_flip_bit(&populated, &path, offset);
        for disk in [truncated_disk, flipped_disk] {
            let replica = start_replica(&disk, build_options(1));
            assert_eq!(populated.get_feed(&replica).list_corruptions(), []);
            assert_eq!(disk.read_all_files()[&path], segment);
        }
    }
}

fn build_accept_loss_options(seed: u8) -> ReplicaOptions {
    ReplicaOptions { accept_loss: true, ..build_options(seed) }
}

/// Returns a copy of the disk in which the last batch is corrupt, and the content of the corrupt segment.
fn copy_and_corrupt_last_batch(populated: &PopulatedReplica) -> (FaultyDisk, Vec<u8>) {
    let (path, segment) = populated.read_newest_segment();
    let disk = copy_and_flip_bit(populated, &path, get_entries_end(&segment) - 1);
    let corrupt_segment = disk.read_all_files().remove(&path).unwrap();
    (disk, corrupt_segment)
}

fn count_receipts_before_last_batch() -> u32 {
    iter_batches().last().unwrap().start
}

#[test]
fn accepting_a_loss_keeps_the_intact_entries_and_the_corrupt_file() {
    let populated = PopulatedReplica::new();
    let (disk, corrupt_segment) = copy_and_corrupt_last_batch(&populated);
    start_replica(&disk, build_accept_loss_options(1));

    let replica = start_replica(&disk, build_options(2));
    assert_eq!(populated.get_feed(&replica).list_corruptions(), []);
    let (_, preserved_segment) = find_files(&disk, ".damaged").remove(0);
    assert_eq!(preserved_segment, corrupt_segment);
    let results = append_receipts(&replica, 0..RECEIPT_COUNT).unwrap();
    let (intact_results, lost_results) = results.split_at(count_receipts_before_last_batch() as usize);
    for (result, original) in intact_results.iter().zip(&populated.append_results) {
        assert!(result.is_duplicate, "{result:?}");
        assert_eq!(result.index, original.index);
    }
    for result in lost_results {
        assert!(!result.is_duplicate, "{result:?}");
        assert_ne!(&result.origin, populated.origin());
    }
    assert_eq!(audit_disk(&disk, &populated.policy).problems, [""; 0]);
}

#[test]
fn a_crash_while_accepting_a_loss_never_reopens_the_truncated_feed() {
    let populated = PopulatedReplica::new();
    let last_intact_id = build_receipt(count_receipts_before_last_batch() - 1).id();
    for operation in 0..u64::MAX {
        let (disk, corrupt_segment) = copy_and_corrupt_last_batch(&populated);
        disk.inject_fault(operation, DiskFault::Crash);
        // The start fails unless it needs fewer operations than `operation`.
        let _ = try_start_replica(disk.replica_directory(), build_accept_loss_options(1));
        for options in [build_options(2), build_accept_loss_options(2)] {
            let restarted_disk = disk.simulate_restart();
            let replica = start_replica(&restarted_disk, options);
            let new_results = append_receipts(&replica, 500..501).unwrap();
            assert_ne!(&new_results[0].origin, populated.origin(), "a crash at operation {operation} caused a fork");
            let entry_count = replica.store().find_placements(&last_intact_id).map(|entries| entries.len());
            assert!(matches!(entry_count, Ok(1)), "a crash at operation {operation} lost entries: {entry_count:?}");
            let is_preserved = restarted_disk.read_all_files().values().any(|content| *content == corrupt_segment);
            assert!(is_preserved, "a crash at operation {operation} lost the corrupt file");
        }
        if !disk.has_crashed() {
            break;
        }
    }
}

#[test]
fn a_read_past_the_end_of_a_file_reports_corruption_without_allocating() {
    let temp_directory = tempfile::tempdir().unwrap();
    let file = Dir::local(temp_directory.path()).open("empty", Access::Write).unwrap();
    assert!(matches!(file.read(0, 1 << 60), Err(Error::Corrupted(_))));
}
