//! The index can be rebuilt from the segments, and lets a replica start without reading them.

use std::{ops::Range, path::PathBuf};

use counterfoil_log::{Replica, disk::Disk};
use counterfoil_tests::faulty_disk::FaultyDisk;

use crate::{
    instrumented_disk::InstrumentedDisk,
    support::{
        PopulatedReplica, RECEIPT_COUNT, append_receipts, build_options, build_options_with_segment_size, find_files,
        finish_scrub, get_file_name, start_replica, to_duplicate, try_start_replica,
    },
};

/// Returns the index runs and tree levels, which are derived from the segments.
fn find_derived_files(disk: &FaultyDisk) -> Vec<(PathBuf, Vec<u8>)> {
    [find_files(disk, ".index"), find_files(disk, "tree-level")].concat()
}

/// Asserts that maintenance on `disk` restores the derived files byte for byte, and that every duplicate is detected.
#[track_caller]
fn assert_index_is_rebuilt(populated: &PopulatedReplica, disk: &FaultyDisk, case: &str) {
    let replica = start_replica(disk, build_options(1));
    finish_scrub(&replica);
    replica.store().run_maintenance().unwrap();
    assert_eq!(populated.get_feed(&replica).list_corruptions(), [], "{case}");
    assert!(find_derived_files(disk) == find_derived_files(&populated.disk), "{case}: the rebuilt files differ");
    let duplicates: Vec<_> = populated.append_results.iter().map(to_duplicate).collect();
    assert_eq!(append_receipts(&replica, 0..RECEIPT_COUNT).unwrap(), duplicates, "{case}");
}

#[test]
fn a_deleted_index_is_rebuilt() {
    let populated = PopulatedReplica::new();
    let disk_without_index = populated.disk.simulate_restart();
    for (path, _) in find_derived_files(&populated.disk) {
        disk_without_index.remove(&path).unwrap();
        let disk_without_file = populated.disk.simulate_restart();
        disk_without_file.remove(&path).unwrap();
        assert_index_is_rebuilt(&populated, &disk_without_file, get_file_name(&path));
    }
    assert_index_is_rebuilt(&populated, &disk_without_index, "every derived file deleted");
}

#[test]
fn a_corrupt_index_is_rebuilt() {
    let populated = PopulatedReplica::new();
    for (path, content) in find_derived_files(&populated.disk) {
        for offset in (0..content.len()).step_by(97).chain([content.len() - 1]) {
            let case = format!("byte {offset} of {}", get_file_name(&path));
            let flipped_disk = populated.copy_and_corrupt(&path, |bytes| bytes[offset] ^= 4);
            assert_index_is_rebuilt(&populated, &flipped_disk, &case);
            let truncated_disk = populated.copy_and_corrupt(&path, |bytes| bytes.truncate(offset));
            assert_index_is_rebuilt(&populated, &truncated_disk, &case);
        }
    }
}

/// Returns the number of bytes that a replica with `segment_count` full segments reads while it starts.
fn measure_startup_reads(segment_count: u32) -> u64 {
    const SEGMENT_ENTRIES: u32 = 1000;
    let disk = FaultyDisk::default();
    let replica = start_replica(&disk, build_options_with_segment_size(SEGMENT_ENTRIES.into(), 0));
    for segment_index in 0..segment_count {
        let first_number = segment_index * SEGMENT_ENTRIES;
        append_receipts(&replica, first_number..first_number + SEGMENT_ENTRIES).unwrap();
        replica.store().run_maintenance().unwrap();
    }
    let instrumented_disk = InstrumentedDisk::new(disk.simulate_restart());
    let options = build_options_with_segment_size(SEGMENT_ENTRIES.into(), 1);
    let restarted = try_start_replica(instrumented_disk.replica_directory(), options).unwrap();
    assert_eq!(restarted.store().compute_superroot(), replica.store().compute_superroot());
    instrumented_disk.read_byte_count()
}

#[test]
fn startup_reads_no_more_of_a_log_ten_times_the_size() {
    let small_log_bytes = measure_startup_reads(7);
    let large_log_bytes = measure_startup_reads(70);
    // Startup reads one page of each index run, and the number of runs varies as they merge.
    assert!(
        large_log_bytes <= small_log_bytes + 4096,
        "startup read {small_log_bytes} bytes of 7 segments, and {large_log_bytes} bytes of 70"
    );
}

#[test]
fn an_idle_feed_is_sealed_if_its_open_segment_is_large() {
    let replica = start_replica(&FaultyDisk::default(), build_options_with_segment_size(1 << 16, 0));
    let feed = replica.get_own_feed().unwrap();
    let append_and_maintain = |numbers: Range<u32>, maintenance_rounds: u32| {
        append_receipts(&replica, numbers).unwrap();
        for _ in 0..maintenance_rounds {
            replica.store().run_maintenance().unwrap();
        }
    };
    for (numbers, maintenance_rounds) in [(0..100, 200), (100..9000, 100), (9000..9001, 100)] {
        append_and_maintain(numbers.clone(), maintenance_rounds);
        assert_eq!(feed.sealed_size(), 0, "after receipts {numbers:?}");
    }
    append_and_maintain(9001..9002, 200);
    assert_eq!(feed.sealed_size(), feed.size());
}

/// Finishes the current scrub pass, and returns the number of steps before the last.
fn count_remaining_scrub_steps(replica: &Replica) -> usize {
    let mut step_count = 0;
    while !replica.store().scrub_next_segment() {
        step_count += 1;
    }
    step_count
}

#[test]
fn the_scrub_resumes_from_its_position_after_a_restart() {
    let disk = PopulatedReplica::new().disk.simulate_restart();
    let replica = start_replica(&disk, build_options(1));
    let full_pass_steps = count_remaining_scrub_steps(&replica);
    let is_pass_complete = replica.store().scrub_next_segment();
    assert!(!is_pass_complete);
    replica.store().flush().unwrap();

    let restarted = start_replica(&disk.simulate_restart(), build_options(2));
    assert_eq!(count_remaining_scrub_steps(&restarted), full_pass_steps - 1);
}
