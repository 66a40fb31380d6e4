//! Joining, retiring, key rotation and mirrors.

use std::fs;

use counterfoil_client::owner::OwnerError;
use counterfoil_tests::{
    process::{Cluster, CommandOutput, ReplicaProcess, wait_for_convergence},
    wait_until,
};
use counterfoil_verify::Policy;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    append_with_quorum, fetch_and_verify_proof, get_http_status, get_id, get_owner_key_path, path_to_str,
};

/// Runs `serve --join`. It returns only if the invite is rejected.
fn try_join(cluster: &Cluster, invite_file: &str, data_directory: &str) -> CommandOutput {
    cluster.run_offline(["serve", "--listen", "127.0.0.1:0", "--join", invite_file, "--dir", data_directory])
}

fn list_peer_names(replica: &ReplicaProcess) -> Vec<String> {
    replica.get_status()["peers"].as_array().unwrap().iter().map(|peer| peer["name"].as_str().unwrap().into()).collect()
}

fn read_pinned_policy(cluster: &Cluster) -> Policy {
    fs::read_to_string(&cluster.policy_file).unwrap().parse().unwrap()
}

/// Asserts that `status` on `replica` warns about the key that the pinned policy lists for `witness_name`.
#[track_caller]
fn assert_warns_of_retired_witness(cluster: &Cluster, replica: &ReplicaProcess, witness_name: &str) {
    let policy = read_pinned_policy(cluster);
    let witness = policy.witnesses().iter().find(|witness| witness.name == witness_name).unwrap();
    let output = replica.run_cli(["status", "--policy", path_to_str(&cluster.policy_file)]).assert_exit_code(0);
    assert!(output.stderr.starts_with("warning: "), "{output:#?}");
    assert!(output.stderr.contains(&witness.key.label()), "{output:#?}");
}

#[test]
fn invite_admits_one_replica_once_and_only_until_it_expires() {
    let mut cluster = Cluster::start(1, &[]);
    let earlier_id = cluster[0].append_receipt(&json!({"before": "joining"}));
    let mut second = cluster[0].add_replica("second", &[], &[]);
    wait_for_convergence([&cluster[0], &second]);
    assert_eq!(second.get_json(&format!("/v1/receipts/{earlier_id}"))["receipt"], json!({"before": "joining"}));

    // Every rejected invite has the same exit status and no error code, so only the message distinguishes them.
    cluster.replicas[0].restart();
    try_join(&cluster, "second.invite", "duplicate").assert_exit_code(5).assert_output_contains(" used");
    cluster[0].run_cli(["invite", "late", "--expires", "1ms", "--out", "late.invite"]).expect_success();
    try_join(&cluster, "late.invite", "late").assert_exit_code(5).assert_output_contains("expired");
    let already_member = OwnerError::AlreadyMember { name: "second".into() };
    cluster[0].run_cli(["invite", "second"]).assert_exit_code(5).assert_output_contains(&already_member.to_string());
    assert_eq!(list_peer_names(&cluster[0]), ["second"]);

    // `--join` may stay in a service file after the invite file has been deleted.
    fs::remove_file(cluster.path("second.invite")).unwrap();
    second.restart();
    append_with_quorum(&second, &json!({"after": "restarting"}));
}

#[test]
fn token_and_its_revocation_apply_on_every_replica() {
    let cluster = Cluster::start(3, &[]);
    let token = cluster[1].run_cli(["token", "create", "agent"]).expect_success();
    let is_status_everywhere =
        |status| cluster.replicas.iter().all(|replica| get_http_status(replica, "/v1/status", &token) == status);
    wait_until("the token to replicate", || is_status_everywhere(200));
    let append_as_agent = |replica: &ReplicaProcess| {
        let request = replica.build_anonymous_request(Method::POST, "/v1/receipts").bearer_auth(token.trim());
        request.json(&json!({"sent": "twice"})).send().unwrap().json::<Value>().unwrap()
    };
    let appended = append_as_agent(&cluster[0]);
    append_as_agent(&cluster[2]);
    wait_for_convergence(&cluster.replicas);
    let path = format!("/v1/receipts/{}", get_id(&appended));
    let receipt = cluster[1].get_json(&path);
    let writers: Vec<_> =
        receipt["placements"].as_array().unwrap().iter().map(|placement| &placement["writer"]).collect();
    assert_eq!(writers, ["agent", "agent"]);
    for replica in &cluster.replicas {
        assert_eq!(replica.get_json(&path), receipt);
    }

    cluster[2].run_cli(["token", "revoke", "agent"]).expect_success();
    wait_until("the revocation to replicate", || is_status_everywhere(401));
}

#[test]
fn policy_pinned_at_three_replicas_verifies_a_receipt_from_a_fourth_with_a_warning() {
    let cluster = Cluster::start(3, &[]);
    let policy_path = path_to_str(&cluster.policy_file);
    assert_eq!(cluster[0].run_cli(["status", "--policy", policy_path]).assert_exit_code(0).stderr, "");
    let fourth = cluster[0].add_replica("replica-4", &[], &[]);
    let appended = append_with_quorum(&fourth, &json!({"from": "the fourth"}));
    let origin = appended["origin"].as_str().unwrap();
    assert!(!fs::read_to_string(policy_path).unwrap().contains(origin));
    assert_eq!(fetch_and_verify_proof(&cluster, &cluster[1], get_id(&appended))["origin"], origin);

    wait_for_convergence(cluster.replicas.iter().chain([&fourth]));
    let current_policy: Policy = cluster[1].run_cli(["policy", "export"]).expect_success().parse().unwrap();
    let weakness = read_pinned_policy(&cluster).describe_weakness(&current_policy, &[]).unwrap();
    for command in [&["status"][..], &["proof", get_id(&appended)], &["audit", &cluster[1].url]] {
        let output = cluster[1].run_cli([command, &["--policy", policy_path]].concat());
        assert!(output.stderr.starts_with("warning: ") && output.stderr.contains(&weakness), "{output:#?}");
    }
}

#[test]
fn pinned_policy_verifies_receipts_from_before_and_after_a_key_rotation() {
    let mut cluster = Cluster::start(3, &[]);
    let mut appended = vec![append_with_quorum(&cluster[1], &json!({"key": 0}))];
    for (generation, flags) in [(1, &[][..]), (2, &["--witness-key"])] {
        let old_key = cluster[1].get_status()["replica"]["key"].take();
        cluster[1].run_cli([&["rotate", "--key", &get_owner_key_path(&cluster)], flags].concat()).expect_success();
        wait_until("the new key", || cluster[1].get_status()["replica"]["key"] != old_key);
        appended.push(append_with_quorum(&cluster[1], &json!({"key": generation})));
        assert_ne!(appended[generation]["origin"], appended[generation - 1]["origin"]);
    }
    cluster.replicas[1].restart();
    for response in &appended {
        assert_eq!(fetch_and_verify_proof(&cluster, &cluster[2], get_id(response))["origin"], response["origin"]);
    }
    assert_eq!(append_with_quorum(&cluster[1], &json!({"key": 0}))["duplicate"], true);
    assert_warns_of_retired_witness(&cluster, &cluster[2], "replica-2");
}

#[test]
fn retired_replica_keeps_its_entries_and_rejects_writes() {
    let mut cluster = Cluster::start(3, &[]);
    let before_retirement = append_with_quorum(&cluster[2], &json!({"while": "a member"}));
    wait_for_convergence(&cluster.replicas);
    cluster.replicas[2].stop();
    cluster[0].run_cli(["retire", "nobody"]).assert_exit_code(3);
    cluster[0].run_cli(["retire", "replica-3"]).expect_success();
    wait_for_convergence(&cluster.replicas[..2]);
    assert_eq!(list_peer_names(&cluster[1]), ["replica-1"]);

    cluster.replicas[2].restart();
    wait_until("the replica to receive its retirement", || cluster[2].get_status()["replica"]["role"].is_null());
    let request = cluster[2].build_request(Method::POST, "/v1/receipts").json(&json!({"after": "retiring"}));
    assert_eq!(request.send().unwrap().status(), 403);
    assert_eq!(cluster[2].http_get("/healthz").status(), 503);

    fetch_and_verify_proof(&cluster, &cluster[1], get_id(&before_retirement));
    let later_id = cluster[0].append_receipt(&json!({"with": "two left"}));
    fetch_and_verify_proof(&cluster, &cluster[1], &later_id);
    assert_warns_of_retired_witness(&cluster, &cluster[0], "replica-3");
}

#[test]
fn last_witness_cannot_be_retired() {
    let cluster = Cluster::start(1, &[]);
    cluster[0].run_cli(["retire", "replica-1"]).assert_exit_code(5).assert_output_contains("without a witness");
    assert_eq!(cluster[0].get_status()["replica"]["role"], "witness");
}

#[test]
fn mirror_stores_and_proves_everything_but_neither_writes_nor_cosigns() {
    let mut cluster = Cluster::start(1, &[]);
    let mirror = cluster[0].add_replica("auditor", &["--role", "mirror"], &[]);
    let id = cluster[0].append_receipt(&json!({"seen": "by the auditor"}));
    wait_for_convergence([&cluster[0], &mirror]);
    assert_eq!(mirror.get_status()["feeds"].as_array().unwrap().len(), 1);
    let pinned_policy = fs::read_to_string(&cluster.policy_file).unwrap();
    assert_eq!(mirror.run_cli(["policy", "export"]).expect_success(), pinned_policy);
    assert_eq!(get_http_status(&cluster[0], "/v1/status", &mirror.token), 401);
    for token in [&mirror.token, &cluster[0].token] {
        let request = mirror.build_anonymous_request(Method::POST, "/v1/receipts").bearer_auth(token);
        assert_eq!(request.json(&json!({})).send().unwrap().status(), 403);
    }
    cluster.replicas[0].kill();
    assert_eq!(mirror.http_get("/healthz").status(), 200);
    let result = fetch_and_verify_proof(&cluster, &mirror, &id);
    assert_eq!(result["checkpoint"]["cosigners"].as_array().unwrap().len(), 1);
    mirror.run_cli(["audit", &mirror.url, "--policy", path_to_str(&cluster.policy_file)]).assert_exit_code(0);
}
