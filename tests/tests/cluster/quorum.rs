//! Acknowledgements and proofs, with and without a majority.

use std::{fs, thread};

use counterfoil_tests::{
    process::{Cluster, ReplicaProcess, wait_for_convergence},
    wait_until,
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{append_with_quorum, assert_metric, fetch_and_verify_proof, get_id, path_to_str};

#[test]
fn cosigned_receipt_is_proved_by_peers_while_its_writer_is_down() {
    let mut cluster = Cluster::start(3, &[]);
    let appended = append_with_quorum(&cluster[0], &json!({"writer": "about to be killed"}));
    cluster.replicas[0].kill();
    for survivor in &cluster.replicas[1..] {
        assert_eq!(fetch_and_verify_proof(&cluster, survivor, get_id(&appended))["origin"], appended["origin"]);
    }
    let later = append_with_quorum(&cluster[1], &json!({"two": "of three"}));
    fetch_and_verify_proof(&cluster, &cluster[2], get_id(&later));
    wait_until("the status to show the peer as disconnected and lagging", || {
        let status = cluster[1].get_status();
        let peer = status["peers"].as_array().unwrap().iter().find(|peer| peer["name"] == "replica-1").unwrap();
        peer["connected"] == false && peer["lag"] != 0
    });
    assert_metric(&cluster[1], r#"counterfoil_peer_connected{peer="replica-1"} 0"#);
}

#[test]
fn writes_without_a_majority_are_stored_and_get_202_until_it_returns() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.replicas[1].kill();
    cluster.replicas[2].kill();
    assert_eq!(cluster[0].http_get("/healthz").status(), 200);
    let post_receipt = |query: &str, content_type: &str, number: u32, expected_status: u16| {
        let request = cluster[0].build_request(Method::POST, &format!("/v1/receipts{query}"));
        let response = request.header("content-type", content_type).body(format!("{{\"n\":{number}}}")).send().unwrap();
        assert_eq!(response.status(), expected_status, "{query} as {content_type}");
        response.json::<Value>().unwrap()
    };
    // The requests that wait for the quorum run concurrently, so that their timeouts overlap.
    let appended = thread::scope(|scope| {
        let bulk = scope.spawn(|| post_receipt("?wait=quorum", "application/x-ndjson", 2, 202));
        let without_wait = post_receipt("", "application/json", 0, 201);
        let with_wait = post_receipt("?wait=quorum&proof=true", "application/json", 1, 202);
        [without_wait, with_wait, bulk.join().unwrap()]
    });
    let [_, with_wait, _] = &appended;
    assert_eq!(with_wait["quorum"], false);
    let id = get_id(with_wait);
    assert_eq!(cluster[0].http_get(&format!("/v1/receipts/{id}/proof")).status(), 202);
    let uncosigned_proof = cluster[0].run_cli(["proof", id]).assert_exit_code(4).stdout;
    fs::write(cluster.path("uncosigned"), uncosigned_proof).unwrap();
    cluster.run_offline(["verify", "uncosigned"]).assert_exit_code(4);

    cluster.replicas[2].restart();
    for response in &appended {
        fetch_and_verify_proof(&cluster, &cluster[2], get_id(response));
    }
    cluster.replicas[1].restart();
    wait_for_convergence(&cluster.replicas);
    cluster[1].run_cli(["audit", &cluster[1].url, "--policy", path_to_str(&cluster.policy_file)]).assert_exit_code(0);
}

#[test]
fn replicas_that_serve_tls_connect_without_a_certificate_authority() {
    let temp_directory = tempfile::tempdir().unwrap();
    let first = ReplicaProcess::start(&temp_directory.path().join("first"), &["--tls"]);
    let second = first.add_replica("second", &[], &["--tls"]);
    fs::write(temp_directory.path().join("receipt.json"), "{}").unwrap();
    let id = second.run_cli(["append", "receipt.json"]).expect_success();
    wait_until("a proof from the other replica", || first.run_cli(["proof", id.trim()]).exit_code == 0);
}
