//! `monitor`, against honest, rolled-back and forked replicas.

use std::{fs, process::Command, sync::Arc};

use counterfoil_tests::{
    process::{Cluster, CommandOutput, ReplicaProcess, wait_for_convergence},
    wait_until,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::mock::MockServer;

const MONITOR_ARGS: [&str; 5] = ["monitor", "--once", "--json", "--state", "state.json"];

/// Runs one round of `monitor` on `replicas`. The state file persists between calls.
fn run_monitor(cluster: &Cluster, replicas: &[&ReplicaProcess], flags: &[&str]) -> CommandOutput {
    let mut args = MONITOR_ARGS.to_vec();
    args.extend(["--token-file", "replica-1/admin.token"]);
    args.extend(replicas.iter().flat_map(|replica| ["--replica", &replica.url]));
    args.extend(flags);
    cluster.run_offline(args)
}

fn list_alert_kinds(output: &CommandOutput) -> Vec<Value> {
    output.parse_json()["alerts"].as_array().unwrap().iter().map(|alert| alert["kind"].clone()).collect()
}

/// Stops the first replica, copies its data directory to `copy_name`, and restarts it.
fn copy_data_directory(cluster: &mut Cluster, copy_name: &str) {
    cluster.replicas[0].stop();
    CommandOutput::capture(Command::new("cp").arg("-a").arg(&cluster[0].data_directory).arg(cluster.path(copy_name)))
        .expect_success();
    cluster.replicas[0].restart();
}

#[test]
fn growth_passes_but_a_rollback_or_a_rewritten_history_raises_an_alert() {
    let mut cluster = Cluster::start(1, &[]);
    let run_round = |cluster: &Cluster| run_monitor(cluster, &[&cluster[0]], &[]);
    run_round(&cluster).assert_exit_code(0);
    copy_data_directory(&mut cluster, "old");
    cluster[0].append_receipts((0..300).map(|number| json!({"number": number})));
    run_round(&cluster).assert_exit_code(0);

    cluster.replicas[0].stop();
    fs::remove_dir_all(&cluster[0].data_directory).unwrap();
    fs::rename(cluster.path("old"), &cluster[0].data_directory).unwrap();
    cluster.replicas[0].restart();
    let output = run_round(&cluster).assert_exit_code(1);
    assert!(list_alert_kinds(&output).contains(&json!("rollback")), "{output:#?}");
    cluster[0].append_receipts((0..600).map(|number| json!({"other": number})));
    let output = run_round(&cluster).assert_exit_code(1);
    assert_eq!(list_alert_kinds(&output), ["fork"]);
}

#[test]
fn replicas_with_different_histories_raise_a_fork_alert() {
    let mut cluster = Cluster::start(1, &[]);
    copy_data_directory(&mut cluster, "clone");
    let cloned_replica = ReplicaProcess::start(&cluster.path("clone"), &[]);
    cluster[0].append_receipts((0..5).map(|number| json!({"number": number})));
    let output = run_monitor(&cluster, &[&cluster[0], &cloned_replica], &[]).assert_exit_code(1);
    assert_eq!(list_alert_kinds(&output), ["fork"]);
}

#[test]
fn feed_that_the_quorum_no_longer_cosigns_is_stale() {
    let mut cluster = Cluster::start(2, &[]);
    run_monitor(&cluster, &[&cluster[0], &cluster[1]], &[]).assert_exit_code(0);
    cluster.replicas[1].stop();
    cluster[0].append_receipt(&json!({"alone": true}));
    wait_until("a stale feed", || {
        let output = run_monitor(&cluster, &[&cluster[0]], &["--max-age", "1s"]);
        list_alert_kinds(&output).contains(&json!("stale"))
    });
    let output = run_monitor(&cluster, &[&cluster[0], &cluster[1]], &[]).assert_exit_code(4);
    assert_eq!(list_alert_kinds(&output), ["unreachable"]);
}

#[test]
fn matching_receipt_reaches_the_webhook_once_even_after_a_failed_delivery() {
    let cluster = Cluster::start(2, &[]);
    let delivered_alerts = Arc::new(Mutex::new(Vec::new()));
    let webhook = MockServer::start({
        let delivered_alerts = delivered_alerts.clone();
        move |path, body| {
            if path != "/up" {
                return (404, Vec::new());
            }
            let payload: Value = serde_json::from_str(body).unwrap();
            delivered_alerts.lock().extend_from_slice(payload["alerts"].as_array().unwrap());
            (200, Vec::new())
        }
    });
    let run_round = |webhook_path: &str| {
        let webhook_url = format!("{}{webhook_path}", webhook.url);
        run_monitor(&cluster, &[&cluster[0]], &["outcome=deny", "--webhook", &webhook_url])
    };
    cluster[0].append_receipt(&json!({"outcome": "deny", "before": "the monitor began"}));
    run_round("/up").assert_exit_code(0);
    let denied_id = cluster[1].append_receipts([json!({"outcome": "deny"}), json!({"outcome": "allow"})]).remove(0);
    wait_for_convergence(&cluster.replicas);
    let output = run_round("/secret-path").assert_exit_code(4);
    assert!(!output.stdout.contains("secret-path") && !output.stderr.contains("secret-path"), "{output:#?}");
    run_round("/up").assert_exit_code(1);
    run_round("/up").assert_exit_code(0);

    let alerts = delivered_alerts.lock();
    assert_eq!(alerts.len(), 1, "{alerts:?}");
    assert_eq!(alerts[0]["kind"], "match");
    assert_eq!(alerts[0]["subject"], denied_id);
}

#[test]
fn feed_that_is_never_served_becomes_stale() {
    let cluster = Cluster::start(2, &[]);
    let proxy = MockServer::start_checkpoint_proxy(&cluster[0], |checkpoints| {
        checkpoints.pop();
    });
    let args = [&MONITOR_ARGS[..], &["--max-age", "1s", "--replica", &proxy.url]].concat();
    let is_hidden_feed_alert = |alert: &Value| {
        alert["kind"] == "stale" && alert["subject"].as_str().unwrap().contains("counterfoil/replica-2")
    };
    wait_until("an alert on the hidden feed", || {
        cluster.run_offline(&args).parse_json()["alerts"].as_array().unwrap().iter().any(is_hidden_feed_alert)
    });
}
