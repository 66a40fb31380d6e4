//! Helpers that the cluster tests share.

use std::{fs, path::Path};

use counterfoil_tests::{
    process::{Cluster, ReplicaProcess},
    wait_for,
};
use reqwest::Method;
use serde_json::Value;

pub fn path_to_str(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Appends `receipt`, waits until the quorum has cosigned it, and returns the response body.
#[track_caller]
pub fn append_with_quorum(replica: &ReplicaProcess, receipt: &Value) -> Value {
    wait_for("the quorum", || {
        let response = replica.build_request(Method::POST, "/v1/receipts?wait=quorum").json(receipt).send().unwrap();
        let status = response.status();
        let body: Value = response.json().unwrap();
        assert!(status.is_success(), "{body}");
        (status != 202).then_some(body)
    })
}

/// Returns the receipt id in the response body of an append.
pub fn get_id(appended: &Value) -> &str {
    appended["id"].as_str().unwrap()
}

/// Waits until `replica` serves a proof of `id` with the quorum, and verifies it offline under the pinned policy.
///
/// Returns the proof's result from `verify --json`.
#[track_caller]
pub fn fetch_and_verify_proof(cluster: &Cluster, replica: &ReplicaProcess, id: &str) -> Value {
    let proof = wait_for("a proof with the quorum", || {
        let output = replica.run_cli(["proof", id, "--policy", path_to_str(&cluster.policy_file)]);
        // Status 3 means that the receipt has not arrived yet, and 4 that its cosignatures have not.
        assert!(matches!(output.exit_code, 0 | 3 | 4), "{output:#?}");
        (output.exit_code == 0).then_some(output.stdout)
    });
    fs::write(cluster.path("fetched.tlog-proof"), proof).unwrap();
    let report = cluster.run_offline(["verify", "fetched.tlog-proof", "--json"]).assert_exit_code(0).parse_json();
    let result = &report["results"][0];
    assert_eq!(result["id"], id);
    result.clone()
}

/// Returns the path of the founding owner's private key.
pub fn get_owner_key_path(cluster: &Cluster) -> String {
    path_to_str(&cluster[0].data_directory.join("owner.key")).into()
}

/// Returns the HTTP status of a `GET` of `path` that is authenticated with `token`.
pub fn get_http_status(replica: &ReplicaProcess, path: &str, token: &str) -> u16 {
    let request = replica.build_anonymous_request(Method::GET, path).bearer_auth(token.trim());
    request.send().unwrap().status().as_u16()
}

/// Returns true if one of the replica's alarms contains `value`.
pub fn has_alarm_naming(replica: &ReplicaProcess, value: &str) -> bool {
    replica.get_status()["alarms"].as_array().unwrap().iter().any(|alarm| alarm.as_str().unwrap().contains(value))
}

#[track_caller]
pub fn assert_metric(replica: &ReplicaProcess, expected_line: &str) {
    let metrics = replica.http_get("/metrics").text().unwrap();
    assert!(metrics.lines().any(|line| line == expected_line), "{expected_line} is not in {metrics}");
}
