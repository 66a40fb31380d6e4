//! Helpers that the auditing tests share.

use std::fs;

use counterfoil_tests::process::{Cluster, CommandOutput, ReplicaProcess};
use serde_json::Value;

pub fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn collect_ids(receipts: &[Value]) -> Vec<String> {
    receipts.iter().map(|receipt| receipt["id"].as_str().unwrap().into()).collect()
}

/// Runs `counterfoil query` with `args`, and returns the ids that it prints.
#[track_caller]
pub fn query_ids(replica: &ReplicaProcess, args: &[&str]) -> Vec<String> {
    let stdout = replica.run_cli([&["query"], args].concat()).expect_success();
    collect_ids(&parse_json_lines(&stdout))
}

/// Fetches the proof of `id` from `replica`, and writes it to `file_name` in the cluster's temporary directory.
#[track_caller]
pub fn save_proof(cluster: &Cluster, replica: &ReplicaProcess, id: &str, file_name: &str) {
    fs::write(cluster.path(file_name), replica.run_cli(["proof", id.trim()]).expect_success()).unwrap();
}

/// Asserts exit status 1, and that the output names `check_name`, such as `inclusion`, as the failed check.
#[track_caller]
pub fn assert_check_failed(output: CommandOutput, check_name: &str) -> CommandOutput {
    output.assert_exit_code(1).assert_output_contains(&format!("{check_name} check failed"))
}
