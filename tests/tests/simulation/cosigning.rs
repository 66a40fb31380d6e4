//! Quorums form under load, and cosignatures are renewed.

use std::time::Duration;

use counterfoil_tests::sim::{Simulation, StopMode};

use crate::support::{MINUTE, SECOND, get_own_feed};

const RENEWAL_INTERVAL_SECONDS: u64 = 60;
const WRITE_INTERVAL: Duration = Duration::from_millis(20);

#[test]
fn cosignatures_are_renewed_without_new_entries_while_the_writer_is_down() {
    let mut sim = Simulation::new(1, 3);
    let id = sim.append_receipts(2, 1)[0];
    let superroot = sim.run_until_quiescent();
    sim.stop_machine(2, StopMode::Crash);
    for _ in 0..4 {
        sim.run_for(MINUTE + 7 * SECOND);
        let proof = sim.get_proof(0, &id).unwrap();
        let verified = sim.pinned_policy.verify(&proof).unwrap();
        let now = sim.replica(0).now().as_seconds();
        let ages = verified.checkpoint().cosigners.iter().map(|cosigner| now - cosigner.time.unwrap().as_seconds());
        let is_renewed: Vec<_> = ages.map(|age| age <= RENEWAL_INTERVAL_SECONDS).collect();
        assert_eq!(is_renewed, [true, true, false]);
    }
    assert_eq!(sim.store(0).compute_superroot(), superroot);
}

/// Writes on all five machines every [`WRITE_INTERVAL`], and returns the largest number of machine 0's entries that
/// lacked a quorum at one time.
fn measure_max_quorum_lag(mut sim: Simulation) -> u64 {
    assert_eq!(sim.pinned_policy.min_cosigner_count(), 3);
    let feed = get_own_feed(&sim, 0);
    let mut max_lag = 0;
    for _ in 0..250 {
        for index in 0..5 {
            sim.append_bulk_receipts(index, 1);
        }
        sim.run_for(WRITE_INTERVAL);
        max_lag = max_lag.max(feed.size() - feed.get_quorum_size(&sim.pinned_policy));
    }
    max_lag
}

#[test]
fn a_quorum_of_three_in_five_forms_under_continuous_writes() {
    let mut sim = Simulation::new(1, 5);
    // Each witness receives a head at a different time, and always after the next write.
    sim.network.latency = Duration::from_millis(25);
    sim.network.jitter = Duration::from_millis(50);
    let max_lag = measure_max_quorum_lag(sim);
    assert!(max_lag <= 20, "{max_lag} entries lacked a quorum");
}

#[test]
fn a_quorum_forms_under_continuous_writes_through_an_intermediary() {
    let mut sim = Simulation::new(1, 5);
    sim.network.partition(&[0], &[2, 3, 4]);
    sim.run_for(7 * SECOND);
    let max_lag = measure_max_quorum_lag(sim);
    assert!(max_lag <= 150, "{max_lag} entries lacked a quorum");
}
