//! Backups, manual rollbacks of a data directory, forks, and repair.

use std::{fs, process::Command};

use counterfoil_tests::{
    process::{Cluster, CommandOutput, ReplicaProcess, flip_middle_bit, wait_for_convergence},
    wait_for, wait_until,
};
use counterfoil_verify::Hash;
use serde_json::{Value, json};

use crate::support::{
    append_with_quorum, assert_metric, fetch_and_verify_proof, get_id, has_alarm_naming, path_to_str,
};

/// Copies the third replica's data directory, appends a receipt there, then stops it and moves the copy back.
///
/// Returns the response to that append, which only the other replicas still store.
fn roll_back_third_replica(cluster: &mut Cluster) -> Value {
    let data_directory = cluster[2].data_directory.clone();
    let copy_directory = cluster.path("copy");
    cluster.replicas[2].stop();
    CommandOutput::capture(Command::new("cp").arg("-a").args([&data_directory, &copy_directory])).expect_success();
    cluster.replicas[2].restart();
    let rolled_back = append_with_quorum(&cluster[2], &json!({"written": "after the copy"}));
    wait_for_convergence(&cluster.replicas);
    cluster.replicas[2].stop();
    fs::remove_dir_all(&data_directory).unwrap();
    fs::rename(copy_directory, data_directory).unwrap();
    rolled_back
}

/// Asserts that every replica reports no fork, proves each receipt of `appended` in its feed, and passes an audit.
#[track_caller]
fn assert_complete_and_unforked(cluster: &Cluster, appended: &[&Value]) {
    wait_for_convergence(&cluster.replicas);
    for replica in &cluster.replicas {
        assert_eq!(replica.get_status()["forks"], json!([]));
        for response in appended {
            assert_eq!(fetch_and_verify_proof(cluster, replica, get_id(response))["origin"], response["origin"]);
        }
        assert_audit_passes(cluster, replica, &[]);
    }
}

/// Repeats an audit while it exits with status 4 for missing cosignatures, and asserts that it then passes.
#[track_caller]
fn assert_audit_passes(cluster: &Cluster, replica: &ReplicaProcess, flags: &[&str]) {
    let args = [&["audit", &replica.url, "--policy", path_to_str(&cluster.policy_file)], flags].concat();
    let output = wait_for("a conclusive audit", || Some(replica.run_cli(&args)).filter(|output| output.exit_code != 4));
    output.assert_exit_code(0);
}

#[test]
fn restored_backup_writes_a_new_feed_even_with_its_peers_down() {
    let mut cluster = Cluster::start(3, &[]);
    let before_backup = append_with_quorum(&cluster[2], &json!({"written": "before the backup"}));
    let report = cluster[2].run_cli(["backup", "saved", "--json"]).assert_exit_code(0).parse_json();
    // `entries` counts what the audit of the copy has checked.
    assert!(report["entries"].as_u64().unwrap() > before_backup["index"].as_u64().unwrap(), "{report}");
    let after_backup = append_with_quorum(&cluster[2], &json!({"written": "after the backup"}));
    for replica in &mut cluster.replicas {
        replica.kill();
    }
    let data_directory = path_to_str(&cluster[2].data_directory);
    cluster[2].run_cli(["restore", "saved"]).assert_exit_code(2).assert_output_contains(data_directory);
    fs::remove_dir_all(data_directory).unwrap();
    cluster[2].run_cli(["restore", "saved"]).expect_success();

    cluster.replicas[2].restart();
    assert_eq!(cluster[2].http_get(&format!("/v1/receipts/{}", get_id(&before_backup))).status(), 200);
    let receipt = json!({"written": "after the restore"});
    cluster[2].append_receipt(&receipt);
    cluster.replicas[0].restart();
    cluster.replicas[1].restart();
    let after_restore = append_with_quorum(&cluster[2], &receipt);
    assert_ne!(after_restore["origin"], before_backup["origin"]);
    assert_complete_and_unforked(&cluster, &[&before_backup, &after_backup, &after_restore]);
}

#[test]
fn rollback_with_peers_up_recovers_the_feed_and_does_not_fork() {
    let mut cluster = Cluster::start(3, &[]);
    let rolled_back = roll_back_third_replica(&mut cluster);
    cluster.replicas[2].restart();
    let after_rollback = append_with_quorum(&cluster[2], &json!({"written": "after the rollback"}));
    assert_ne!(after_rollback["origin"], rolled_back["origin"]);
    assert_eq!(append_with_quorum(&cluster[2], &json!({"written": "after the copy"}))["duplicate"], true);
    assert_complete_and_unforked(&cluster, &[&rolled_back, &after_rollback]);
}

#[test]
fn rollback_with_peers_down_forks_and_both_branches_stay_provable() {
    let mut cluster = Cluster::start(3, &[]);
    let rolled_back = roll_back_third_replica(&mut cluster);
    let origin = rolled_back["origin"].as_str().unwrap();
    cluster[0].run_cli(["fork"]).assert_exit_code(3);
    cluster.replicas[0].stop();
    cluster.replicas[1].stop();
    cluster.replicas[2].restart();
    let conflicting_id = cluster[2].append_receipt(&json!({"written": "on the other branch"}));
    cluster.replicas[0].restart();
    cluster.replicas[1].restart();

    for replica in &cluster.replicas {
        wait_until("the fork to be detected", || replica.get_status()["forks"] != json!([]));
        let fork = replica.get_status()["forks"][0].take();
        assert_eq!(fork["origin"], origin);
        assert_eq!(fork["branches"].as_array().unwrap().len(), 2, "{fork}");
        replica.run_cli(["status"]).assert_output_contains(&format!("ALARM: {origin}"));
        assert_metric(replica, "counterfoil_forks 1");
        fetch_and_verify_proof(&cluster, replica, get_id(&rolled_back));
        fetch_and_verify_proof(&cluster, replica, &conflicting_id);
    }
    let after_fork = append_with_quorum(&cluster[2], &json!({"written": "after the fork"}));
    assert_ne!(after_fork["origin"], origin);
    wait_for_convergence(&cluster.replicas);
    let audit = cluster[0].run_cli(["audit", &cluster[0].url, "--policy", path_to_str(&cluster.policy_file), "--json"]);
    assert_eq!(audit.assert_exit_code(1).parse_json()["forks"], json!([origin]));
    assert_audit_passes(&cluster, &cluster[0], &["--allow-fork", origin]);

    let mut evidence = cluster[1].run_cli(["fork"]).assert_exit_code(0).parse_json();
    for replica in &mut cluster.replicas {
        replica.kill();
    }
    // Both a proved fork and invalid evidence exit with status 1. Only the former has the field `fork`.
    let verify_evidence = |evidence: &Value| {
        fs::write(cluster.path("fork.json"), evidence.to_string()).unwrap();
        cluster.run_offline(["verify", "fork.json", "--json"]).assert_exit_code(1)
    };
    let report = verify_evidence(&evidence).parse_json();
    assert_eq!(report["results"][0]["fork"]["proved"], true);
    assert_eq!(report["results"][0]["fork"]["origin"], origin);
    evidence["shorter"] = evidence["longer"].clone();
    let report = verify_evidence(&evidence).assert_output_contains("fork check failed").parse_json();
    assert_eq!(report["results"][0]["fork"], Value::Null);
}

/// Appends enough to the first replica that receipts occupy the middle of its segment. Returns the last response.
fn populate_first_replica(cluster: &Cluster) -> Value {
    cluster[0].append_receipts((0..2000).map(|number| json!({"n": number})));
    let last_appended = append_with_quorum(&cluster[0], &json!({"n": 1999}));
    wait_for_convergence(&cluster.replicas);
    last_appended
}

/// Corrupts the first segment of the feed `origin`, and returns that file's path relative to the data directory.
fn corrupt_first_segment(replica: &ReplicaProcess, origin: &Value) -> String {
    let segment_path = format!("feeds/{:.32}.00/0000000000000000.segment", Hash::digest(origin.as_str().unwrap()));
    flip_middle_bit(&replica.data_directory.join(&segment_path));
    segment_path
}

#[test]
fn scrub_detects_corruption_raises_an_alarm_and_repairs_it_from_a_peer() {
    let mut cluster = Cluster::start(2, &["--scrub-interval", "100ms"]);
    let last_appended = populate_first_replica(&cluster);
    cluster.replicas[0].stop();
    let segment_path = corrupt_first_segment(&cluster[1], &last_appended["origin"]);
    wait_until("an alarm that names the segment", || has_alarm_naming(&cluster[1], &segment_path));
    assert_metric(&cluster[1], "counterfoil_damaged_files 1");
    cluster[1].run_cli(["audit", &cluster[1].url]).assert_exit_code(1).assert_output_contains(&segment_path);

    cluster.replicas[0].restart();
    wait_until("the repair", || cluster[1].get_status()["alarms"] == json!([]));
    assert_complete_and_unforked(&cluster, &[&last_appended]);
    cluster.replicas[1].stop();
    assert_eq!(cluster.run_offline(["audit", "replica-2", "--json"]).parse_json()["problems"], json!([]));
}

#[test]
fn writer_that_starts_with_its_own_feed_corrupt_repairs_it_from_a_peer() {
    let mut cluster = Cluster::start(2, &[]);
    let last_appended = populate_first_replica(&cluster);
    cluster.replicas[0].stop();
    let segment_path = corrupt_first_segment(&cluster[0], &last_appended["origin"]);
    cluster.run_offline(["audit", "replica-1"]).assert_exit_code(1).assert_output_contains(&segment_path);

    cluster.replicas[0].restart();
    wait_until("the repair", || cluster[0].get_status()["alarms"] == json!([]));
    let after_repair = append_with_quorum(&cluster[0], &json!({"written": "after the repair"}));
    assert_ne!(after_repair["origin"], last_appended["origin"]);
    assert_complete_and_unforked(&cluster, &[&last_appended, &after_repair]);
}
