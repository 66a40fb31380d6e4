//! Token revocation, writer attribution, and secrets on disk.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use counterfoil_verify::Hash;
use reqwest::Method;
use serde_json::json;

use crate::support::{SingleReplica, expect_json, parse_proof};

/// Returns the HTTP status of `GET /v1/status` with `token`.
fn probe_token(replica: &SingleReplica, token: &str) -> u16 {
    let request = replica.build_anonymous_request(Method::GET, "/v1/status").bearer_auth(token);
    request.send().unwrap().status().as_u16()
}

/// Returns `root` and every file and directory under it.
fn list_paths_recursively(root: &Path) -> Vec<PathBuf> {
    let mut paths = vec![root.to_owned()];
    if root.is_dir() {
        for entry in fs::read_dir(root).unwrap() {
            paths.extend(list_paths_recursively(&entry.unwrap().path()));
        }
    }
    paths
}

#[test]
fn revocation_takes_effect_immediately_and_survives_sigkill() {
    let mut replica = SingleReplica::start(&[]);
    let tokens = ["agent", "agent", "other"].map(|name| replica.create_token(name, "read"));
    let probe_tokens = |replica: &SingleReplica| tokens.each_ref().map(|token| probe_token(replica, token));
    assert_eq!(probe_tokens(&replica), [200, 200, 200]);

    let report = replica.run_cli(["token", "revoke", "agent", "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(report["revoked"], 2);
    assert_eq!(probe_tokens(&replica), [401, 401, 200]);

    replica.restart_with_flags(&[]);
    assert_eq!(probe_tokens(&replica), [401, 401, 200]);
    replica.run_cli(["token", "revoke", "agent"]).assert_exit_code(3);
    let live_tokens = replica.get_json("/v1/tokens");
    let live_names: Vec<_> = live_tokens.as_array().unwrap().iter().map(|token| &token["name"]).collect();
    assert_eq!(live_names, ["admin", "other"]);
}

#[test]
fn leaf_writer_is_the_token_name() {
    let replica = SingleReplica::start(&[]);
    let receipt = json!({"writer": "mallory"});
    for name in ["alice", "bob"] {
        let token = replica.create_token(name, "write");
        let request = replica.build_anonymous_request(Method::POST, "/v1/receipts?proof=true&wait=quorum");
        let result = expect_json(request.bearer_auth(token).json(&receipt).send().unwrap(), 201);
        assert_eq!(replica.read_policy().verify(&parse_proof(&result)).unwrap().stamp().writer, name);
    }
    let id = Hash::digest(receipt.to_string());
    let placements = &replica.get_json(&format!("/v1/receipts/{id}"))["placements"];
    assert_eq!(placements[0]["writer"], "alice");
    assert_eq!(placements[1]["writer"], "bob");
}

#[test]
fn only_the_hash_of_a_token_is_stored() {
    let mut replica = SingleReplica::start(&[]);
    let token = replica.create_token("agent", "read");
    assert_eq!(probe_token(&replica, &token), 200);
    assert!(replica.stop().success());

    // Segments are compressed, so the decoded entries are searched as well as the files.
    let mut stored_bytes = Vec::new();
    let opened_replica = replica.open_data_directory();
    let feed = opened_replica.get_own_feed().unwrap();
    for index in 0..feed.size() {
        stored_bytes.extend_from_slice(opened_replica.store().read_entry(&feed, index).unwrap().body());
    }
    for path in list_paths_recursively(replica.temp_directory.path()) {
        if path.is_file() {
            stored_bytes.extend(fs::read(path).unwrap());
        }
    }
    let stored_text = String::from_utf8_lossy(&stored_bytes);
    assert!(stored_text.contains(&Hash::digest(&token).to_string()));
    assert!(!stored_text.contains(token.trim_start_matches("cft_")));
}

#[test]
fn data_directory_is_accessible_only_to_its_owner() {
    let mut replica = SingleReplica::start(&["--tls"]);
    replica.run_cli(["invite", "--out", "replica/next.invite"]).expect_success();
    assert!(replica.stop().success());
    for file_name in ["owner.key", "replica.key", "witness.key", "tls.key", "admin.token", "next.invite"] {
        assert!(replica.data_directory.join(file_name).is_file(), "{file_name} is missing");
    }
    for path in list_paths_recursively(&replica.data_directory) {
        let mode = path.metadata().unwrap().permissions().mode() & 0o777;
        let expected_mode = if path.is_dir() { 0o700 } else { 0o600 };
        assert_eq!(mode, expected_mode, "{}", path.display());
    }
}
