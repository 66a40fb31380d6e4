//! Runs three replicas, etcd, the signer and two brokers under mixed load, and injects one fault after another.
//!
//! The test runs one round of faults, or repeats rounds for `COUNTERFOIL_SOAK_MINUTES`.

mod faults;
mod load;
mod resources;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use counterfoil_testkit::TempPostgres;
use counterfoil_tests::{
    SetOnDrop,
    broker::{BrokerFixture, crash_loop},
    etcd::EtcdCluster,
    partition_proxy::PartitionProxy,
    process::{ReplicaProcess, wait_for_convergence},
    shard::ShardFixture,
    wait_until,
};
use faults::{FaultInjector, STABLE_REPLICA_INDEX};
use load::{REPLICA_COUNT, Workload};
use resources::{ResourceUsage, assert_no_leak};
use serde_json::json;

#[test]
fn nothing_acknowledged_is_lost_nothing_runs_twice_and_nothing_leaks() {
    let minutes = std::env::var("COUNTERFOIL_SOAK_MINUTES").map_or(0, |minutes| minutes.parse().unwrap());
    let min_duration = Duration::from_mins(minutes);
    let proxy = PartitionProxy::default();
    let etcd = EtcdCluster::start(3);
    let cluster = proxy.start_cluster(REPLICA_COUNT, &["--etcd", &etcd.format_endpoints(), "--scrub-interval", "1s"]);
    let shard = ShardFixture::from_cluster(cluster, &[]);
    let fixture = BrokerFixture::from_parts(shard, TempPostgres::start(&["fsync=off"]).unwrap());
    fixture.write_config("b", fixture.postgres.port, "");
    // This replica and this broker are never restarted, so any leak in them accumulates.
    let stable_replica = &fixture.shard.cluster[STABLE_REPLICA_INDEX];
    let stable_replica_pid = stable_replica.pid();
    let stable_broker = fixture.start_broker_with_url("a", &stable_replica.url);
    let workload = Workload::new(&fixture);
    let restarted_broker = Some(fixture.start_broker("b"));
    let mut injector = FaultInjector { restarted_broker, fixture, proxy, etcd, workload: &workload };

    let mut replica_samples = Vec::new();
    let mut broker_samples = Vec::new();
    let start = Instant::now();
    run_under_load(&workload, || {
        for round in 0..usize::MAX {
            injector.run_round(round);
            let replica_usage = ResourceUsage::read_from_process(stable_replica_pid);
            let broker_usage = ResourceUsage::read_from_process(stable_broker.pid());
            println!("{:.0?}: {workload}; replica: {replica_usage:?}; broker: {broker_usage:?}", start.elapsed());
            replica_samples.push(replica_usage);
            broker_samples.push(broker_usage);
            if start.elapsed() >= min_duration {
                break;
            }
        }
    });

    let fixture = &mut injector.fixture;
    workload.redemption_history.assert_invariants(&fixture.shard);
    workload.assert_no_receipt_is_lost(&fixture.shard.cluster);
    crash_loop::assert_receipts_match_rows(fixture);
    injector.restarted_broker.take().expect("each round restarts the broker").stop();
    stable_broker.stop();
    wait_until("every role, lease and session to end", || fixture.count_leased_resources() == "0|0|0");
    wait_for_convergence(&fixture.shard.cluster.replicas);
    for replica in &mut fixture.shard.cluster.replicas {
        stop_and_audit(replica);
    }
    assert_no_leak(&replica_samples);
    assert_no_leak(&broker_samples);
}

/// Runs every client of `workload` on its own thread until `scenario` returns or panics.
fn run_under_load(workload: &Workload, scenario: impl FnOnce()) {
    let is_finished = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop_guard = SetOnDrop(is_finished);
        for client in load::list_clients() {
            scope.spawn(move || {
                while !is_finished.load(Ordering::Relaxed) {
                    workload.run_operation(client);
                }
            });
        }
        scenario();
    });
}

fn stop_and_audit(replica: &mut ReplicaProcess) {
    let status = replica.stop();
    assert!(status.success(), "{} ended with {status}", replica.url);
    let audit = replica.run_cli(["audit", replica.data_directory.to_str().unwrap(), "--json"]);
    // The last replicas to stop have no majority for what their minter wrote meanwhile, so their audit exits with 4.
    assert!(matches!(audit.exit_code, 0 | 4), "{audit:?}");
    assert_eq!(audit.parse_json()["problems"], json!([]), "{audit:?}");
}
