//! C2SP tlog-witness, with a replica as the witness and as the log.

use std::fs;

use counterfoil_tests::{
    process::{Cluster, ReplicaProcess},
    wait_until,
};
use counterfoil_verify::{
    Hash, Head, SignedCheckpoint, SigningKey, VerifierKey,
    merkle::{self, compute_root},
    witness::AddCheckpointRequest,
};
use reqwest::{Method, blocking::Response};
use serde_json::json;

use crate::support::{append_with_quorum, get_id, has_alarm_naming, path_to_str};

const ORIGIN: &str = "example.test/log";

fn get_witness_key(witness: &ReplicaProcess) -> VerifierKey {
    witness.get_status()["replica"]["outside_witness_key"].as_str().unwrap().parse().unwrap()
}

/// Builds a request to advance from `old_size` to the tree of all `leaves`.
fn build_request(log_key: &SigningKey, leaves: &[Hash], old_size: u64) -> AddCheckpointRequest {
    let origin = log_key.verifier().name();
    let head = Head { size: leaves.len() as u64, root: compute_root(leaves) };
    let proof = match old_size {
        0 => Vec::new(),
        _ => merkle::prove_consistency(&mut &*leaves, old_size, head.size).unwrap(),
    };
    let checkpoint = SignedCheckpoint::new(origin, head, vec![log_key.sign(&head.to_checkpoint_text(origin))]);
    AddCheckpointRequest { old_size, proof, checkpoint }
}

fn post_checkpoint(witness: &ReplicaProcess, body: &impl ToString) -> Response {
    witness.build_anonymous_request(Method::POST, "/add-checkpoint").body(body.to_string()).send().unwrap()
}

#[test]
fn witness_cosigns_only_extensions_and_gives_each_rejection_its_status() {
    let temp_directory = tempfile::tempdir().unwrap();
    let create_key = |name, seed| SigningKey::from_seed(name, &[seed; 32]).unwrap();
    let log_key = create_key(ORIGIN, 1);
    let policy_path = temp_directory.path().join("logs.policy");
    fs::write(&policy_path, format!("log {}\nquorum none\n", log_key.verifier())).unwrap();
    let mut witness =
        ReplicaProcess::start(&temp_directory.path().join("witness"), &["--witness-logs", path_to_str(&policy_path)]);
    let witness_key = get_witness_key(&witness);
    let build_leaves = |branch| Vec::from_iter((0..9).map(|index| merkle::hash_leaf(&[branch, index])));
    let leaves = build_leaves(0);
    let forked_leaves = build_leaves(1);
    let assert_cosigns = |witness: &ReplicaProcess, request: AddCheckpointRequest| {
        let line = post_checkpoint(witness, &request).error_for_status().unwrap().text().unwrap();
        let cosignature = line.strip_suffix('\n').unwrap().parse().unwrap();
        let timestamp = witness_key.verify(&request.checkpoint.note().text, &cosignature).unwrap();
        assert!(timestamp.is_some_and(|timestamp| timestamp > 0));
    };
    assert_cosigns(&witness, build_request(&log_key, &leaves[..3], 0));
    assert_cosigns(&witness, build_request(&log_key, &leaves[..5], 3));

    // The latest cosigned head must survive SIGKILL.
    witness.restart();
    for (expected_status, request) in [
        (404, build_request(&create_key("example.test/other", 1), &leaves, 0)),
        (403, build_request(&create_key(ORIGIN, 2), &leaves, 5)),
        (400, AddCheckpointRequest { old_size: 5, ..build_request(&log_key, &leaves[..4], 0) }),
        (409, build_request(&log_key, &leaves, 3)),
        (409, build_request(&log_key, &forked_leaves, 0)),
        (422, build_request(&log_key, &forked_leaves, 5)),
        (422, build_request(&log_key, &forked_leaves[..5], 5)),
        (422, AddCheckpointRequest { proof: Vec::new(), ..build_request(&log_key, &leaves, 5) }),
    ] {
        let response = post_checkpoint(&witness, &request);
        assert_eq!(response.status(), expected_status, "{request}");
        if expected_status == 409 {
            assert_eq!(response.headers()["content-type"], "text/x.tlog.size");
            assert_eq!(response.text().unwrap(), "5\n");
        }
    }
    assert_eq!(post_checkpoint(&witness, &"not a request").status(), 400);
    assert_cosigns(&witness, build_request(&log_key, &leaves[..5], 5));
    assert_cosigns(&witness, build_request(&log_key, &leaves, 5));
}

#[test]
fn log_collects_external_cosignatures_that_a_stricter_policy_can_require() {
    let mut cluster = Cluster::start(1, &[]);
    let mut witness =
        ReplicaProcess::start(&cluster.path("witness"), &["--witness-logs", path_to_str(&cluster.policy_file)]);
    let witness_key = get_witness_key(&witness);
    let pinned_policy = fs::read_to_string(&cluster.policy_file).unwrap();
    let mut strict_lines: Vec<_> = pinned_policy.lines().filter(|line| !line.starts_with("quorum ")).collect();
    let strict_quorum =
        format!("witness external {witness_key}\ngroup both all replicas:majority external\nquorum both\n");
    strict_lines.push(&strict_quorum);
    fs::write(cluster.path("strict.policy"), strict_lines.join("\n")).unwrap();
    let fetch_proof = |cluster: &Cluster, id: &str| cluster[0].run_cli(["proof", id, "--policy", "strict.policy"]);

    let first = append_with_quorum(&cluster[0], &json!({"n": 1}));
    fetch_proof(&cluster, get_id(&first)).assert_exit_code(4);
    cluster[0].run_cli(["witness", &witness_key.to_string(), &witness.url]).expect_success();
    wait_until("the external cosignature", || fetch_proof(&cluster, get_id(&first)).exit_code == 0);

    // A restarted log does not know the size that the witness last cosigned, and learns it from a 409 response.
    witness.kill();
    cluster.replicas[0].restart();
    let second = append_with_quorum(&cluster[0], &json!({"n": 2}));
    wait_until("an alarm that names the witness", || has_alarm_naming(&cluster[0], witness_key.name()));
    witness.restart();
    wait_until("the next external cosignature", || fetch_proof(&cluster, get_id(&second)).exit_code == 0);
    fs::write(cluster.path("witnessed"), fetch_proof(&cluster, get_id(&second)).expect_success()).unwrap();
    cluster
        .run_offline(["verify", "witnessed", "--policy", "strict.policy"])
        .assert_exit_code(0)
        .assert_output_contains(&format!("external ({})", witness_key.label()));
    cluster.run_offline(["verify", "witnessed"]).assert_exit_code(0);
    wait_until("the alarm to clear", || cluster[0].get_status()["alarms"] == json!([]));
}
