//! Corruption cases that the random scenarios rarely reach. Machine 2's copy of machine 0's feed is corrupted.

use counterfoil_tests::sim::{Simulation, StopMode};
use counterfoil_verify::Hash;

use crate::support::{MINUTE, get_own_feed};

/// An offset within a segment's header.
const HEADER_BYTE_OFFSET: usize = 20;

/// Flips a bit in the header of the segment at `index_from_end`, where 0 is the last segment.
fn corrupt_segment_header(sim: &Simulation, index_from_end: usize) {
    let disk = &sim.machines[2].disk;
    let feed_directory = format!("{:.32}", Hash::digest(&**get_own_feed(sim, 0).origin()));
    let is_segment = |path: &str| path.contains(&feed_directory) && path.ends_with(".segment");
    let mut segment_paths = disk.read_all_files().into_keys().filter(|path| path.to_str().is_some_and(is_segment));
    let segment_path = segment_paths.nth_back(index_from_end).unwrap();
    disk.corrupt_file(&segment_path, |bytes| bytes[HEADER_BYTE_OFFSET] ^= 1);
}

fn finish_scrub_pass(sim: &Simulation) {
    while !sim.store(2).scrub_next_segment() {}
}

fn scrub_and_repair(sim: &mut Simulation) {
    finish_scrub_pass(sim);
    let has_corruption = sim.store(2).list_feeds().iter().any(|feed| !feed.list_corruptions().is_empty());
    assert!(has_corruption, "the scrub detected no corruption");
    sim.run_until("the repair", MINUTE, |sim| sim.check_agreement().is_ok());
}

#[test]
fn a_corrupt_empty_segment_is_repaired_while_running_and_after_a_restart() {
    let mut sim = Simulation::new(1, 3);
    // The first repair seals the segment, so the last segment is empty from then on.
    corrupt_segment_header(&sim, 0);
    scrub_and_repair(&mut sim);

    corrupt_segment_header(&sim, 0);
    scrub_and_repair(&mut sim);

    corrupt_segment_header(&sim, 0);
    sim.stop_machine(2, StopMode::Crash);
    sim.start_machine(2);
    finish_scrub_pass(&sim);
    sim.assert_invariants();
}

#[test]
fn a_replica_starts_and_is_repaired_with_its_last_two_segments_corrupt() {
    let mut sim = Simulation::new(1, 3);
    corrupt_segment_header(&sim, 0);
    scrub_and_repair(&mut sim);
    sim.append_receipts(0, 3);
    sim.run_until_quiescent();

    sim.stop_machine(2, StopMode::Crash);
    corrupt_segment_header(&sim, 0);
    corrupt_segment_header(&sim, 1);
    sim.start_machine(2);
    sim.assert_invariants();
}
