//! Tokens across corruption, retirement and key rotation.

use std::fs;

use counterfoil_tests::{
    process::{Cluster, ReplicaProcess, flip_bit_at, wait_for_convergence},
    wait_until,
};

use crate::support::{get_http_status, has_alarm_naming};

const SEGMENT_FILE: &str = "0000000000000000.segment";

#[track_caller]
fn is_token_accepted(replica: &ReplicaProcess, token: &str) -> bool {
    let status = get_http_status(replica, "/v1/policy", token);
    assert!(matches!(status, 200 | 401), "unexpected status {status}");
    status == 200
}

#[test]
fn corruption_neither_undoes_a_revocation_nor_locks_out_the_admin() {
    let mut cluster = Cluster::start(1, &[]);
    let replica = &mut cluster.replicas[0];
    let revoked_token = replica.run_cli(["token", "create", "revoked"]).expect_success();
    replica.run_cli(["token", "revoke", "revoked"]).expect_success();
    replica.stop();
    let mut feed_paths = fs::read_dir(replica.data_directory.join("feeds")).unwrap().map(|entry| entry.unwrap().path());
    let segment_path = feed_paths.find(|path| path.is_dir()).unwrap().join(SEGMENT_FILE);
    for offset_from_end in [150, 1500] {
        flip_bit_at(&segment_path, segment_path.metadata().unwrap().len() - offset_from_end);
        replica.restart();
        assert!(!is_token_accepted(replica, &revoked_token));
        assert!(has_alarm_naming(replica, SEGMENT_FILE));
        replica.stop();
    }
}

#[test]
fn data_directory_token_ends_with_its_replica_and_one_token_can_be_revoked_by_id() {
    let cluster = Cluster::start(3, &[]);
    let issued_token = cluster[2].run_cli(["token", "create", "ci"]).expect_success();
    wait_for_convergence(&cluster.replicas);
    assert!(is_token_accepted(&cluster[0], &cluster[2].token));
    cluster[0].run_cli(["retire", "replica-3"]).expect_success();
    assert!(!is_token_accepted(&cluster[0], &cluster[2].token));
    assert!(is_token_accepted(&cluster[0], &issued_token));

    let tokens = cluster[0].get_json("/v1/tokens");
    let second_token = tokens.as_array().unwrap().iter().find(|token| token["replica"] == "replica-2").unwrap();
    let output = cluster[0].run_cli(["token", "revoke", second_token["id"].as_str().unwrap(), "--json"]);
    assert_eq!(output.assert_exit_code(0).parse_json()["revoked"], 1);
    assert!(!is_token_accepted(&cluster[0], &cluster[1].token));
    assert!(is_token_accepted(&cluster[0], &cluster[0].token));
}

#[test]
fn token_issued_while_a_rotation_is_pending_stays_valid_after_it() {
    let cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    fs::rename(replica.data_directory.join("owner.key"), cluster.path("owner.key")).unwrap();
    replica.run_cli(["rotate", "--proposal", "rotation"]).assert_exit_code(4).assert_output_contains("--key FILE");
    let token = replica.run_cli(["token", "create", "ci"]).expect_success();
    replica.run_cli(["owner", "sign", "rotation", "--key", "owner.key"]).expect_success();
    replica.run_cli(["owner", "commit", "rotation"]).expect_success();
    wait_until("the tokens to be logged in the new feed", || {
        is_token_accepted(replica, &token) && is_token_accepted(replica, &replica.token)
    });
    assert_eq!(replica.get_status()["feeds"].as_array().unwrap().len(), 2);
}
