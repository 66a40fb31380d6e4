//! Ceremonies that are forced on both sides of a partition, and feeds that fork.

use counterfoil_api::ErrorCode;
use counterfoil_tests::{
    partition_proxy::PartitionProxy,
    process::{EXIT_REFUSED, EXIT_VERIFICATION_FAILED, ReplicaProcess, wait_for_convergence},
    shard::{BlockingRequester, ShardFixture, get_shard_status, wait_for_state},
    wait_until,
};
use serde_json::Value;

use crate::support::{
    assert_mint_fails, assert_mints_and_redeems, expect_error_code, list_decisions, redeem_capability,
};

/// Starts a shard whose replicas reach each other through `proxy`, and waits until they have converged.
fn start_shard(proxy: &PartitionProxy, replica_count: usize, shard_flags: &[&str]) -> ShardFixture {
    let shard = ShardFixture::from_cluster(proxy.start_cluster(replica_count, &[]), shard_flags);
    wait_for_convergence(&shard.cluster.replicas);
    shard
}

fn list_quarantined_batches(replica: &ReplicaProcess) -> Vec<Value> {
    replica.get_json("/v1/shards/main")["quarantine"].as_array().unwrap().clone()
}

/// Waits until the record of the ceremony with `report` is the current one on `replica`.
#[track_caller]
fn wait_for_record(replica: &ReplicaProcess, report: &Value) {
    wait_until("the record to become current", || get_shard_status(replica, "main")["record"] == report["record"]);
}

#[test]
fn an_exact_tie_is_contested_until_a_ceremony_names_both() {
    let proxy = PartitionProxy::default();
    let shard = start_shard(&proxy, 3, &[]);
    proxy.isolate_processes(shard.cluster.replicas.iter().map(ReplicaProcess::pid));
    let kept_report = shard.run_ceremony(1, "The others are down.", &["--force"]);
    let overruled_report = shard.run_ceremony(2, "The others are down.", &["--force"]);
    let kept_capability = shard.create_requester(1).mint("during the partition");
    let overruled_capability = shard.create_requester(2).mint("during the partition");
    proxy.clear_partition();

    for replica in &shard.cluster.replicas {
        wait_for_state(replica, "main", "contested");
    }
    let requester = shard.create_requester(0);
    assert_mint_fails(&requester, ErrorCode::Contested);
    let result = shard.create_requester(1).try_redeem(&kept_capability, "first");
    assert_eq!(expect_error_code(result), ErrorCode::Contested);
    let decisions = list_decisions(&shard.cluster[1], &ErrorCode::Contested);
    assert_eq!(decisions.iter().filter(|decision| decision["action"] == "redeem").count(), 1);
    shard
        .try_run_ceremony(0, "One coordinator.", &[])
        .assert_exit_code(EXIT_REFUSED)
        .assert_output_contains(&format!("--keep {}", overruled_report["record"].as_str().unwrap()));

    let flags = ["--keep", kept_report["record"].as_str().unwrap(), "--group", "replica-1,replica-2,replica-3"];
    let report = shard.run_ceremony(0, "One coordinator.", &flags);
    assert_eq!(report["epoch"], 3);
    assert_eq!(report["token"], 3);
    assert_eq!(report["forced"], false);
    wait_for_convergence(&shard.cluster.replicas);
    let batches = list_quarantined_batches(&shard.cluster[0]);
    assert!(batches.len() >= 2, "{batches:?}");
    for batch in &batches {
        assert_eq!(batch["origin"], overruled_capability.proof().checkpoint.origin());
        assert_eq!(batch["was_final"], true);
    }
    shard.cluster[0]
        .run_cli(["proof", &kept_capability.id().to_string(), "--policy", "pinned.policy"])
        .assert_exit_code(0);
    shard.cluster[0]
        .run_cli(["proof", &overruled_capability.id().to_string(), "--json"])
        .assert_problem(EXIT_VERIFICATION_FAILED, ErrorCode::Quarantined);
    assert_eq!(redeem_capability(&requester, &overruled_capability, "first"), Err(ErrorCode::StaleEpoch));
    assert_mints_and_redeems(&requester);
}

#[test]
fn the_higher_token_wins_and_final_batches_after_a_forced_cut_get_verdicts() {
    let proxy = PartitionProxy::default();
    let mut shard = start_shard(&proxy, 3, &[]);
    proxy.isolate_processes([shard.cluster[2].pid()]);
    let forced_report = shard.run_ceremony(2, "The others seem to be down.", &["--force"]);
    let epoch_2_capability = shard.create_requester(2).mint("on the forced side");
    // The majority of epoch 1 serves until it receives the forced record. This writes two final batches.
    let requester = shard.create_requester(0);
    assert_mints_and_redeems(&requester);
    proxy.clear_partition();
    wait_for_record(&shard.cluster[0], &forced_report);
    wait_until("both final batches to get verdicts", || {
        let batches = list_quarantined_batches(&shard.cluster[2]);
        batches.iter().filter(|batch| batch["was_final"] == true && batch["verdict"].is_string()).count() == 2
    });

    // Both sides force a successor of epoch 2. The restart gives replica-3 a token that replica-1 has not seen.
    wait_for_convergence(&shard.cluster.replicas);
    proxy.isolate_processes([shard.cluster[0].pid(), shard.cluster[1].pid()]);
    shard.cluster.replicas[2].restart();
    let lower_report = shard.run_ceremony(0, "Once more.", &["--force", "--group", "replica-1"]);
    wait_until("replica-3 to start a new term", || get_shard_status(&shard.cluster[2], "main")["token"] == 3);
    let higher_report = shard.run_ceremony(2, "Once more.", &["--force", "--group", "replica-3"]);
    assert_eq!([&lower_report["epoch"], &higher_report["epoch"]], [3, 3]);
    assert_eq!([&lower_report["token"], &higher_report["token"]], [3, 4]);
    let lower_token_capability = requester.mint("under the lower token");
    proxy.clear_partition();

    wait_for_record(&shard.cluster[0], &higher_report);
    assert_eq!(redeem_capability(&requester, &lower_token_capability, "first"), Err(ErrorCode::StaleToken));
    assert_eq!(redeem_capability(&requester, &epoch_2_capability, "first"), Err(ErrorCode::StaleEpoch));
}

#[test]
fn a_fork_of_a_shards_feed_stops_it_until_a_ceremony() {
    let proxy = PartitionProxy::default();
    let mut shard = start_shard(&proxy, 2, &["--group", "replica-1"]);
    let requester = shard.create_requester(0);
    let clone_directory = shard.cluster.path("clone");
    shard.cluster.replicas[0].snapshot_data_directory(&clone_directory);
    proxy.isolate_processes([shard.cluster[1].pid()]);
    let clone = ReplicaProcess::start(&clone_directory, &[]);
    requester.mint("at the original");
    BlockingRequester::new(&clone.url, &clone.token, requester.key.clone(), shard.read_policy()).mint("at the clone");
    proxy.clear_partition();

    wait_for_state(&shard.cluster[0], "main", "stopped");
    assert_mint_fails(&requester, ErrorCode::Stopped);
    drop(clone);
    assert_eq!(shard.run_ceremony(0, "Its feed forked.", &[])["epoch"], 2);
    assert_mints_and_redeems(&requester);
}
