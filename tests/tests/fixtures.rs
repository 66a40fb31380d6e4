//! This version reads the data that each release wrote, which is in tests/fixtures. `scripts/make-fixture` adds the
//! data of a new release.

use std::{fs, path::Path, process::Command};

use counterfoil_tests::{
    process::{CommandOutput, ReplicaProcess, build_cli_command},
    shard::wait_for_state,
    workspace_root,
};
use serde_json::{Value, json};

#[test]
fn the_data_directory_proofs_and_policy_of_every_release_are_readable() {
    let releases: Vec<_> = fs::read_dir(workspace_root().join("tests/fixtures")).unwrap().map(Result::unwrap).collect();
    assert!(!releases.is_empty(), "tests/fixtures is empty");
    for release in releases {
        let temp_directory = tempfile::tempdir().unwrap();
        let mut copy_command = Command::new("cp");
        copy_command.arg("-R").arg(release.path().join(".")).arg(temp_directory.path());
        CommandOutput::capture(&mut copy_command).expect_success();
        check_release(temp_directory.path());
    }
}

/// Checks a writable copy of one release's fixture.
fn check_release(directory: &Path) {
    run_offline(directory, &["verify", "proofs", "receipts.bundle"]);
    run_offline(directory, &["verify", "proofs/signed-decision.tlog-proof", "--signer", "writer.key.pub"]);
    run_offline(directory, &["verify", "proofs/redemption.tlog-proof", "--request", "request.json"]);
    run_offline(directory, &["audit", "replica"]);

    let mut replica = ReplicaProcess::start(&directory.join("replica"), &[]);
    check_receipts(directory, &replica);
    check_shard(directory, &replica);

    // The old policy verifies a receipt that this version appends.
    let new_id = replica.append_receipt(&json!({"new": true}));
    fs::write(directory.join("new.tlog-proof"), replica.run_cli(["proof", &new_id]).expect_success()).unwrap();
    run_offline(directory, &["verify", "new.tlog-proof"]);

    assert_eq!(replica.get_status()["alarms"], json!([]));
    assert!(replica.stop().success());
    run_offline(directory, &["audit", "replica"]);
}

/// Checks the stored receipts, tokens, indexes, erasure and case.
fn check_receipts(directory: &Path, replica: &ReplicaProcess) {
    let results = replica.run_cli(["query", "--token-file", "auditor.token"]).expect_success();
    let expected_results = fs::read_to_string(directory.join("receipts.jsonl")).unwrap();
    assert_eq!(parse_stable_fields(&results), parse_stable_fields(&expected_results));
    assert_ne!(replica.run_cli(["query", "actor=agent-7"]).expect_success(), "");
    assert_eq!(replica.run_cli(["query", "--count", "private=true"]).expect_success().trim(), "0");
    replica
        .run_cli(["audit", &replica.url, "--complete", "receipts.bundle", "--heads-only", "--max-age", "100y"])
        .expect_success();
    replica.run_cli(["case", "list"]).assert_exit_code(0).assert_output_contains("A fixture");

    let append_output = replica.run_cli(["append", "sent.jsonl", "--json"]).expect_success();
    let append_results = parse_json_lines(&append_output);
    assert!(!append_results.is_empty());
    assert!(append_results.iter().all(|result| result["duplicate"] == true), "{append_output}");
}

/// Checks that the shard resumes with its register and its redemptions.
fn check_shard(directory: &Path, replica: &ReplicaProcess) {
    wait_for_state(replica, "main", "active");
    let expected_register = fs::read_to_string(directory.join("register.toml")).unwrap();
    assert_eq!(replica.run_cli(["signer", "register"]).expect_success(), expected_register);
    let redemption = replica
        .run_cli([
            "redeem",
            "proofs/capability.tlog-proof",
            "--request",
            "request.json",
            "--attempt",
            "first",
            "--json",
        ])
        .assert_exit_code(0)
        .parse_json();
    assert_eq!(redemption["repeat"], true);
}

/// Runs a command in `directory` under the release's policy, and asserts that it succeeds.
#[track_caller]
fn run_offline(directory: &Path, args: &[&str]) {
    let mut command = build_cli_command();
    command.current_dir(directory).args(args).args(["--policy", "trust.policy"]);
    CommandOutput::capture(&mut command).expect_success();
}

/// Returns the id, body and time of each query result. A later version may add other fields.
fn parse_stable_fields(results: &str) -> Vec<Value> {
    let select_fields = |result: &Value| json!([result["id"], result["receipt"], result["placements"][0]["time"]]);
    parse_json_lines(results).iter().map(select_fields).collect()
}

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
