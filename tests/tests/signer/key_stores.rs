//! Keys in files and in a PKCS#11 token.

use std::{fs, process::Command, thread};

use counterfoil_api::ErrorCode;
use counterfoil_tests::{
    process::{Cluster, CommandOutput, EXIT_REFUSED, EXIT_TRY_AGAIN},
    shard::ShardFixture,
    softhsm::{PIN, SoftHsm},
    wait_until,
};
use serde_json::json;

use crate::support::{
    arm_purposes, assert_minter_unavailable, assert_mints_and_redeems, assert_signs_with_key, expect_sign_refusal,
    get_key_id, list_key_files, remove_key_files, wait_for_alarm,
};

const DIGEST: &str = "00000000000000000000000000000000000000000000000000000000000000aa";
const SIGN_RELEASE_ARGS: &[&str] = &["sign", "release", "--digest", DIGEST];
const SIGN_HOOK_ARGS: &[&str] = &["sign", "hook", "--mac", "client.key.pub"];
/// The digits with which both the correct and the wrong PIN begin.
const PIN_PREFIX: &str = "7712";
/// This exceeds the number of threads that one key store may occupy.
const BLOCKED_REQUEST_COUNT: usize = 20;

/// Starts a shard on one replica that can use the token of `hsm`.
fn start_shard(hsm: &SoftHsm, shard_flags: &[&str]) -> ShardFixture {
    let cluster = Cluster::start_with(1, |_, data_directory, _| hsm.start_replica(data_directory, "127.0.0.1:0", &[]));
    ShardFixture::from_cluster(cluster, shard_flags)
}

fn restart_with_pin(shard: &mut ShardFixture, hsm: &SoftHsm, pin: &str) {
    fs::write(hsm.0.path().join("pin"), pin).unwrap();
    let replica = &mut shard.cluster.replicas[0];
    replica.kill();
    *replica = hsm.start_replica(&replica.data_directory, replica.url.trim_start_matches("http://"), &[]);
}

#[test]
fn a_purposes_key_file_stays_with_the_minter_and_moves_with_a_ceremony() {
    let mut shard = ShardFixture::start(3);
    arm_purposes(&shard, r#"purpose.release.kind = "digest""#, &["release"]);
    shard.run_as_requester(1, SIGN_RELEASE_ARGS).expect_success();
    let key_id = get_key_id(&shard, 1, "release");
    // A minter has the feed's key and the purpose's key.
    assert_eq!([0, 1, 2].map(|index| list_key_files(&shard.cluster[index]).len()), [2, 0, 0]);

    shard.run_ceremony(0, "Move the minter.", &["--minter", "replica-2"]);
    wait_until("replica-2 to fetch the key", || list_key_files(&shard.cluster[1]).len() == 2);
    assert_signs_with_key(&shard, 2, "release", &key_id);
    assert!(list_key_files(&shard.cluster[2]).is_empty());

    // A key that no running replica has is not replaced by a new one.
    shard.cluster.replicas[1].kill();
    remove_key_files(&shard.cluster[0]);
    shard.run_ceremony(2, "The minter is lost.", &["--minter", "replica-3"]);
    expect_sign_refusal(&shard, 2, SIGN_RELEASE_ARGS, "sign-key-store");
    shard.cluster.replicas[1].restart();
    wait_until("replica-3 to fetch the key", || list_key_files(&shard.cluster[2]).len() == 2);
    assert_signs_with_key(&shard, 2, "release", &key_id);
}

#[test]
fn a_token_holds_the_shards_key_and_the_purposes_keys_and_its_failure_loses_nothing() {
    let hsm = SoftHsm::start();
    let mut shard = start_shard(&hsm, &["--custody", "pkcs11:shard"]);
    let purpose_lines = r#"
        purpose.release = { kind = "digest", key = "pkcs11:release" }
        purpose.hook = { kind = "mac", key = "pkcs11:hook" }
        purpose.reused = { kind = "digest", key = "pkcs11:shard" }"#;
    arm_purposes(&shard, purpose_lines, &["release", "hook", "reused"]);
    assert_mints_and_redeems(&shard.create_requester(0));
    let mac = shard.run_as_requester(0, SIGN_HOOK_ARGS).expect_success();
    shard.run_as_requester(0, SIGN_RELEASE_ARGS).expect_success();
    let key_id = get_key_id(&shard, 0, "release");
    assert_signs_with_key(&shard, 0, "release", &key_id);
    assert!(list_key_files(&shard.cluster[0]).is_empty());

    // A purpose cannot use the shard's key, and the shard cannot use a purpose's key.
    let trace = expect_sign_refusal(&shard, 0, &["sign", "reused", "--digest", DIGEST], "sign-key-store");
    assert!(trace["cause"].as_str().unwrap().contains("purpose reused"), "{trace}");
    shard
        .try_run_ceremony(0, "Share a key.", &["--custody", "pkcs11:release"])
        .assert_problem(EXIT_REFUSED, ErrorCode::Blocked)
        .assert_output_contains(&key_id);
    shard.run_ceremony(0, "Keep the shard's own key.", &[]);

    restart_with_pin(&mut shard, &hsm, &format!("{PIN_PREFIX}-wrong-pin"));
    wait_for_alarm(&shard.cluster[0], "PIN");
    assert_minter_unavailable(&shard.create_requester(0));
    shard
        .try_run_ceremony(0, "Keep the shard's key in the token.", &[])
        .assert_problem(EXIT_TRY_AGAIN, ErrorCode::KeyStore)
        .assert_output_contains("PIN");
    shard.run_ceremony(0, "Keep the shard's key in a file.", &["--custody", "file"]);
    expect_sign_refusal(&shard, 0, SIGN_HOOK_ARGS, "sign-key-store");

    restart_with_pin(&mut shard, &hsm, PIN);
    assert_eq!(shard.run_as_requester(0, SIGN_HOOK_ARGS).expect_success(), mac);
    assert_signs_with_key(&shard, 0, "release", &key_id);
    assert!(!shard.cluster[0].read_log().contains(&format!("{PIN_PREFIX}-")));
}

#[test]
fn an_unresponsive_token_blocks_only_its_own_purposes() {
    let hsm = SoftHsm::start();
    // The module blocks forever when it opens a configuration file that is a FIFO with no writer.
    let config_path = hsm.0.path().join("softhsm2.conf");
    fs::remove_file(&config_path).unwrap();
    CommandOutput::capture(Command::new("mkfifo").arg(config_path)).expect_success();
    let mut shard = start_shard(&hsm, &[]);
    let purpose_lines = r#"
        purpose.blocked = { kind = "digest", key = "pkcs11:blocked" }
        purpose.release.kind = "digest""#;
    arm_purposes(&shard, purpose_lines, &["blocked", "release"]);

    thread::scope(|scope| {
        for _ in 0..BLOCKED_REQUEST_COUNT {
            scope.spawn(|| expect_sign_refusal(&shard, 0, &["sign", "blocked", "--digest", DIGEST], "sign-key-store"));
        }
    });
    shard.run_as_requester(0, SIGN_RELEASE_ARGS).expect_success();
    shard.cluster[0].append_receipt(&json!({"still": "logging"}));
    assert!(shard.cluster.replicas[0].stop().success());
}
