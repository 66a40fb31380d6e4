//! U3: a Byzantine peer cannot forge, drop, reorder or delay another replica's entries.

use std::time::Duration;

use counterfoil_log::{ErrorKind, ImportOutcome};
use counterfoil_tests::sim::{ByzantineFault, Forgery, Simulation, StopMode, forge_chunk};

use crate::support::{MINUTE, SECOND, append_offline, export_own_chunks, get_own_feed, isolate_machine};

#[test]
fn every_forgery_is_rejected_without_changing_the_disk() {
    let mut sim = Simulation::new(1, 3);
    let forger = sim.replica(1).clone();
    let sender_key = forger.public_key();
    let base_size = get_own_feed(&sim, 0).size();
    let writer_copy = sim.open_replica_copy(0);
    sim.append_receipts(0, 3);
    append_offline(&mut sim, &writer_copy, 3);
    // The first chunk extends the feed and the second forks it. The store validates the two cases separately.
    let cases = [
        (export_own_chunks(sim.replica(0), base_size).remove(0), ImportOutcome::Extended),
        (export_own_chunks(&writer_copy, base_size).remove(0), ImportOutcome::Forked),
    ];
    for (valid_chunk, expected_outcome) in cases {
        forger.store().import_chunk(&valid_chunk, &sender_key).unwrap();
        let initial_files = sim.machines[2].disk.read_all_files();
        for forgery in Forgery::ALL {
            let forged_chunk = forge_chunk(&forger, &valid_chunk, forgery).unwrap();
            let result = sim.store(2).import_chunk(&forged_chunk, &sender_key);
            assert!(
                matches!(&result, Err(error) if error.kind() == ErrorKind::InvalidInput),
                "{forgery:?}: {result:?}"
            );
            assert!(sim.machines[2].disk.read_all_files() == initial_files, "{forgery:?} changed the disk");
        }
        assert_eq!(sim.store(2).import_chunk(&valid_chunk, &sender_key).unwrap(), expected_outcome);
    }
}

/// Returns the time that machine 3 takes to catch up once it can reach honest machine 2. The writer is down, and
/// machine 1, which applies `fault`, has been the only peer of machine 3 for `exclusive_duration`.
fn measure_catch_up_time(fault: ByzantineFault, exclusive_duration: Duration) -> Duration {
    let mut sim = Simulation::new(1, 4);
    isolate_machine(&mut sim, 3);
    // There are enough chunks that a delay on each would exceed the test's limit.
    for _ in 0..11 {
        assert_eq!(sim.append_receipts(0, 2000).len(), 2000);
    }
    let last_batch_id = sim.append_receipts(0, 2000)[0];
    sim.run_until("machines 1 and 2 to store the last batch", MINUTE, |sim| {
        sim.has_receipt(1, &last_batch_id) && sim.has_receipt(2, &last_batch_id)
    });
    sim.stop_machine(0, StopMode::Crash);
    sim.set_byzantine_faults(1, &[fault]);
    sim.network.clear_faults();
    sim.network.partition(&[2], &[3]);
    sim.run_for(exclusive_duration);
    sim.network.clear_faults();
    sim.run_until("machine 3 to catch up", 2 * MINUTE, |sim| sim.has_receipt(3, &last_batch_id))
}

#[test]
fn a_byzantine_peer_delays_catch_up_by_at_most_three_seconds() {
    let mut cases: Vec<_> = ByzantineFault::all().into_iter().map(|fault| (fault, SECOND)).collect();
    cases.push((ByzantineFault::WithholdEntries, 35 * SECOND));
    let mut slow_cases = Vec::new();
    for (fault, exclusive_duration) in cases {
        let catch_up_time = measure_catch_up_time(fault, exclusive_duration);
        if catch_up_time > 3 * SECOND {
            slow_cases.push((fault, exclusive_duration, catch_up_time));
        }
    }
    assert_eq!(slow_cases, []);
}

#[test]
fn an_unreachable_or_slow_witness_does_not_delay_the_quorum() {
    const QUORUM_TIMEOUT: Duration = Duration::from_millis(5);
    for fault in [None, Some(ByzantineFault::DelayEntries), Some(ByzantineFault::AdvertiseFalseHeads)] {
        let mut sim = Simulation::new(1, 3);
        match fault {
            Some(fault) => sim.set_byzantine_faults(2, &[fault]),
            None => sim.network.partition(&[2], &[0, 1]),
        }
        for _ in 0..40 {
            let id = sim.append_receipts(0, 1)[0];
            sim.run_until("the quorum", QUORUM_TIMEOUT, |sim| sim.get_proof(0, &id).is_some());
            sim.run_for(SECOND / 4);
        }
    }
}

#[test]
fn invalid_messages_are_attributed_only_to_the_forger() {
    for fault in [ByzantineFault::Forge(Forgery::Body), ByzantineFault::ForgeCosignatures] {
        let mut sim = Simulation::new(1, 3);
        sim.set_byzantine_faults(2, &[fault]);
        sim.append_receipts(2, 1);
        sim.append_receipts(1, 1);
        sim.run_for(2 * SECOND);
        let peers = sim.machines[0].get_status().peers;
        let get_invalid_count = |index: usize| peers[&sim.replica(index).public_key()].invalid_message_count;
        assert_eq!(get_invalid_count(1), 0, "{fault:?}");
        assert!(get_invalid_count(2) > 0, "{fault:?}");
    }
}
