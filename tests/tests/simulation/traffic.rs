//! Which entries are replicated, and bounds on the traffic that replication uses.

use counterfoil_gossip::ROUND_INTERVAL;
use counterfoil_tests::sim::{self, ScaleMeasurement, Simulation, StopMode};
use serde_json::json;

use crate::support::{MINUTE, SECOND, get_own_feed, isolate_machine};

/// Returns the total size of the `Entries` messages that all machines have sent.
fn sum_entry_bytes(sim: &Simulation) -> u64 {
    sim.machines.iter().map(|machine| machine.sent_traffic.entry_bytes).sum()
}

/// Creates a cluster whose last machine is isolated and lacks `missing_entries` entries. Also returns their stored size
/// in bytes.
fn create_lagging_cluster(replica_count: usize, missing_entries: u64) -> (Simulation, u64) {
    let mut sim = Simulation::new(1, replica_count);
    let isolated_index = replica_count - 1;
    isolate_machine(&mut sim, isolated_index);
    let feed = get_own_feed(&sim, 0);
    let initial_bytes = feed.get_stored_bytes().unwrap();
    sim.append_bulk_receipts(0, missing_entries);
    sim.run_until("the connected machines to store the entries", MINUTE, |sim| {
        (1..isolated_index).all(|index| sim.store(index).compute_superroot() == sim.store(0).compute_superroot())
    });
    let missing_bytes = feed.get_stored_bytes().unwrap() - initial_bytes;
    (sim, missing_bytes)
}

#[test]
fn unknown_kinds_are_replicated_through_an_intermediary() {
    const UNKNOWN_KIND: &str = "unknown-kind";
    let mut sim = Simulation::new(1, 3);
    sim.network.partition(&[0], &[2]);
    sim.replica(0).log_entry(UNKNOWN_KIND, "client", &json!({"field": 1})).unwrap();
    sim.run_until_quiescent();
    sim.stop_machine(2, StopMode::PowerLoss);
    sim.start_machine(2);
    let entries = sim.store(2).find_entries_by_kind(UNKNOWN_KIND, |_, _| true).unwrap();
    let bodies: Vec<_> = entries.iter().map(|entry| entry.body()).collect();
    assert_eq!(bodies, [br#"{"field":1}"#]);
}

#[test]
fn a_suffix_is_not_fetched_from_every_peer() {
    let (mut sim, missing_bytes) = create_lagging_cluster(7, 10_000);
    let initial_bytes = sum_entry_bytes(&sim);
    sim.network.clear_faults();
    sim.run_until_converged();
    let sent_bytes = sum_entry_bytes(&sim) - initial_bytes;
    assert!(sent_bytes <= missing_bytes * 11 / 10, "sent {sent_bytes} bytes for {missing_bytes} missing bytes");
}

#[test]
fn a_slow_link_transfers_a_suffix_at_most_twice() {
    let (mut sim, missing_bytes) = create_lagging_cluster(5, 20_000);
    let initial_bytes = sum_entry_bytes(&sim);
    // The first chunk exceeds the fetch timeout, so it is also requested from other peers.
    sim.network.bytes_per_second = 250_000;
    sim.network.clear_faults();
    sim.run_until_converged();
    let sent_bytes = sum_entry_bytes(&sim) - initial_bytes;
    assert!(sent_bytes <= missing_bytes * 2, "sent {sent_bytes} bytes for {missing_bytes} missing bytes");
}

#[test]
fn an_interrupted_catch_up_resumes_from_another_peer() {
    let (mut sim, missing_bytes) = create_lagging_cluster(3, 40_000);
    let initial_bytes = sum_entry_bytes(&sim);
    let origin = get_own_feed(&sim, 0).origin().clone();
    let get_replicated_size = |sim: &Simulation| sim.store(2).list_branches(&origin)[0].size();
    sim.network.bytes_per_second = 5_000_000;
    sim.network.clear_faults();
    sim.run_until("machine 2 to store half of the entries", MINUTE, |sim| get_replicated_size(sim) > 20_000);
    let interrupted_size = get_replicated_size(&sim);
    assert!(interrupted_size < 30_000, "machine 2 already has {interrupted_size} entries");

    sim.stop_machine(2, StopMode::PowerLoss);
    sim.stop_machine(0, StopMode::Crash);
    sim.start_machine(2);
    assert_eq!(get_replicated_size(&sim), interrupted_size);
    sim.run_until_converged();
    let sent_bytes = sum_entry_bytes(&sim) - initial_bytes;
    assert!(sent_bytes <= missing_bytes * 12 / 10, "sent {sent_bytes} bytes for {missing_bytes} missing bytes");
}

#[test]
fn partition_recovery_traffic_is_independent_of_the_log_size() {
    for log_entries in [5_000, 50_000] {
        let recovery = sim::measure_partition_recovery(log_entries, 5_000);
        println!("{recovery:?}");
        assert!(recovery.transferred_bytes <= recovery.missing_bytes * 11 / 10, "{recovery:?}");
        assert!(recovery.transferred_bytes >= recovery.missing_bytes * 9 / 10, "{recovery:?}");
    }
}

#[test]
fn two_idle_replicas_exchange_under_a_kilobyte_per_round() {
    let mut sim = Simulation::new(1, 2);
    sim.append_bulk_receipts(0, 2_000);
    sim.run_until_quiescent();
    let idle_duration = 2 * MINUTE;
    let sent_bytes: u64 = sim.measure_bytes_sent(|sim| sim.run_for(idle_duration)).iter().sum();
    let bytes_per_round = sent_bytes as f64 / idle_duration.div_duration_f64(ROUND_INTERVAL);
    println!("{bytes_per_round} bytes per round");
    assert!((64.0..1000.0).contains(&bytes_per_round), "{bytes_per_round} bytes per round");
}

/// Asserts that each traffic statistic grows by at most the ratio of the peer counts raised to `max_exponent`.
fn assert_growth_bounded(small_cluster: ScaleMeasurement, large_cluster: ScaleMeasurement, max_exponent: f64) {
    let list_statistics = |measurement: ScaleMeasurement| {
        let ScaleMeasurement { convergence_traffic, idle_round_traffic, .. } = measurement;
        [convergence_traffic.mean, convergence_traffic.max, idle_round_traffic.mean, idle_round_traffic.max]
    };
    let peer_ratio = (large_cluster.replica_count - 1) as f64 / (small_cluster.replica_count - 1) as f64;
    let max_ratio = peer_ratio.powf(max_exponent);
    for (small_bytes, large_bytes) in list_statistics(small_cluster).into_iter().zip(list_statistics(large_cluster)) {
        assert!(large_bytes / small_bytes <= max_ratio, "{small_cluster:?} grew to {large_cluster:?}");
    }
}

#[test]
fn traffic_per_replica_grows_less_than_quadratically_with_the_replica_count() {
    let [three, ten, thirty] = [3, 10, 30].map(sim::measure_scale);
    println!("{three:?}\n{ten:?}\n{thirty:?}");
    // Clusters of ten and thirty both have seven witnesses, so linear growth in the peer count is about threefold.
    assert_growth_bounded(ten, thirty, 1.3);
    assert_growth_bounded(three, thirty, 1.6);
    assert!(thirty.convergence_time < SECOND, "{thirty:?}");
}
