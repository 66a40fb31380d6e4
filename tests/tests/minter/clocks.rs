//! A replica whose clock jumps forward and back.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use counterfoil_api::{ErrorCode, now};
use counterfoil_log::ReplicaOptions;
use counterfoil_server::{Config, Server};
use counterfoil_tests::{
    process::{CommandOutput, build_cli_command},
    shard::{BlockingRequester, RUNTIME, read_key},
    wait_until,
};
use counterfoil_verify::leaf::Time;

use crate::support::redeem_capability;

/// 400 days, which exceeds every capability's TTL.
const CLOCK_JUMP_MS: u64 = 400 * 86_400_000;

#[test]
fn a_clock_that_steps_back_revalidates_no_capability_and_no_clock_changes_the_epoch() {
    let temp_directory = tempfile::tempdir().unwrap();
    let data_directory = temp_directory.path();
    let offset_ms = Arc::new(AtomicU64::new(0));
    let clock = Arc::new({
        let offset_ms = offset_ms.clone();
        move || Time(now().0 + offset_ms.load(Ordering::SeqCst))
    });
    let replica_options = ReplicaOptions { clock, ..ReplicaOptions::new(now) };
    let server = RUNTIME.block_on(Server::start(Config { replica_options, ..Config::new(data_directory) })).unwrap();
    let run_cli = |args: &[&str]| {
        CommandOutput::capture(build_cli_command().env("COUNTERFOIL_DIR", data_directory).args(args))
            .assert_exit_code(0)
    };
    run_cli(&["signer", "setup"]);
    let token = fs::read_to_string(data_directory.join("admin.token")).unwrap();
    let policy = fs::read_to_string(data_directory.join("trust.policy")).unwrap().parse().unwrap();
    let key = read_key(&data_directory.join("requester.key"));
    let requester = BlockingRequester::new(server.url(), token.trim(), key, policy);
    let attempted = requester.mint("attempted while expired");
    let unattempted = requester.mint("not attempted while expired");

    offset_ms.store(CLOCK_JUMP_MS, Ordering::SeqCst);
    assert_eq!(redeem_capability(&requester, &attempted, "late"), Err(ErrorCode::Expired));
    wait_until("the expired grants to be removed", || run_cli(&["signer", "show", "--json"]).parse_json()["live"] == 0);

    offset_ms.store(0, Ordering::SeqCst);
    assert_eq!(redeem_capability(&requester, &attempted, "early"), Err(ErrorCode::Expired));
    assert_eq!(redeem_capability(&requester, &unattempted, "early"), Err(ErrorCode::Expired));
    assert_eq!(run_cli(&["shard", "show", "--json"]).parse_json()["epoch"], 1);
    RUNTIME.block_on(server.stop()).unwrap();
}
