//! A shard whose members crash, are restored from a snapshot, or are cloned.

use std::{
    fs,
    time::{Duration, Instant},
};

use counterfoil_api::ErrorCode;
use counterfoil_client::MintOptions;
use counterfoil_tests::{
    process::{ReplicaProcess, Signal},
    shard::{BlockingRequester, ShardFixture, get_shard_status, retry_while_unavailable, wait_for_state},
    wait_until,
};
use serde_json::json;

use crate::support::{
    assert_mint_fails, assert_mints_and_redeems, build_mint_options, expect_error_code, kill_all_replicas,
    list_decisions, redeem_capability, restart_all_replicas, wait_for_alarm, write_file,
};

/// The bound of claim M6, plus a margin for a machine that runs other tests.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);

#[test]
fn without_its_majority_a_shard_refuses_quickly_and_other_services_continue() {
    let mut shard = ShardFixture::start(3);
    shard.create_shard("single", &["--group", "replica-1"]);
    let requester = shard.create_requester(0);
    let capability = requester.mint("before the outage");
    write_file(&shard, "capability", capability.to_string());
    shard.cluster.replicas[1].kill();
    shard.cluster.replicas[2].send_signal(Signal::STOP);

    for attempt in ["first", "second"] {
        let started_at = Instant::now();
        assert_eq!(expect_error_code(requester.try_redeem(&capability, attempt)), ErrorCode::NoMajority);
        let elapsed = started_at.elapsed();
        assert!(elapsed < REFUSAL_TIMEOUT, "attempt {attempt} was refused after {elapsed:?}");
    }
    assert_mint_fails(&requester, ErrorCode::NoMajority);
    let decisions = list_decisions(&shard.cluster[0], &ErrorCode::NoMajority);
    assert_eq!(decisions.iter().filter(|decision| decision["attempt"] == "second").count(), 1);

    let other_shard_options = MintOptions { shard: "single".into(), ..build_mint_options() };
    let other_capability = retry_while_unavailable(|| requester.try_mint(&other_shard_options)).unwrap();
    assert_eq!(redeem_capability(&requester, &other_capability, "first"), Ok(()));
    shard.cluster[0].append_receipt(&json!({"still": "logging"}));
    shard.cluster.run_offline(["verify", "capability"]).assert_exit_code(0);
    assert!(wait_for_state(&shard.cluster[0], "main", "no_majority")["minter"].is_null());

    // A restarted member has no vote until both other members have responded to its catch-up request.
    shard.cluster.replicas[1].restart();
    assert_mint_fails(&requester, ErrorCode::NoMajority);
    assert_eq!(get_shard_status(&shard.cluster[1], "main")["votes"], false);
    shard.cluster.replicas[2].send_signal(Signal::CONT);
    let outcomes = ["first", "second"].map(|attempt| redeem_capability(&requester, &capability, attempt));
    assert!(outcomes.contains(&Ok(())) && outcomes.contains(&Err(ErrorCode::Spent)), "{outcomes:?}");
}

#[test]
fn a_restored_minter_recovers_its_feed_and_spends_nothing_twice() {
    let mut shard = ShardFixture::start(3);
    let requester = shard.create_requester(0);
    let spent = requester.mint("spent");
    let unspent = requester.mint("unspent");
    let snapshot_directory = shard.cluster.path("snapshot");
    shard.cluster.replicas[0].snapshot_data_directory(&snapshot_directory);

    // Only the minter and replica-2 store the redemption, and replica-2 is paused when the snapshot is restored.
    shard.cluster.replicas[2].send_signal(Signal::STOP);
    assert_eq!(redeem_capability(&requester, &spent, "first"), Ok(()));
    shard.cluster.replicas[1].send_signal(Signal::STOP);
    shard.cluster.replicas[0].kill();
    shard.cluster.replicas[2].restart();
    shard.cluster.replicas[0].restore_from(&snapshot_directory);
    for _ in 0..2 {
        assert_eq!(expect_error_code(requester.try_redeem(&spent, "second")), ErrorCode::NoMajority);
    }

    shard.cluster.replicas[1].send_signal(Signal::CONT);
    assert_eq!(redeem_capability(&requester, &spent, "second"), Err(ErrorCode::Spent));
    assert_eq!(redeem_capability(&requester, &unspent, "first"), Ok(()));
    let status = get_shard_status(&shard.cluster[0], "main");
    assert_eq!(status["epoch"], 1);
    assert!(status["token"].as_u64() > Some(1), "{status}");
}

#[test]
fn a_cloned_minter_fences_off_the_original() {
    let mut shard = ShardFixture::start(3);
    let original_requester = shard.create_requester(0);
    let capability = original_requester.mint("a request");
    let clone_directory = shard.cluster.path("clone");
    shard.cluster.replicas[0].snapshot_data_directory(&clone_directory);
    let mut clone = ReplicaProcess::start(&clone_directory, &[]);
    wait_until("the clone to mint", || get_shard_status(&shard.cluster[1], "main")["token"].as_u64() > Some(1));
    wait_until("the original to lose its vote", || get_shard_status(&shard.cluster[0], "main")["votes"] == false);
    wait_for_alarm(&shard.cluster[0], "another process");

    let key = original_requester.key.clone();
    let clone_requester = BlockingRequester::new(&clone.url, &clone.token, key, shard.read_policy());
    assert_eq!(redeem_capability(&clone_requester, &capability, "at-the-clone"), Ok(()));
    // The code depends on whether the original has a route to the new minter.
    let code = expect_error_code(original_requester.try_redeem(&capability, "at-the-original"));
    assert!(matches!(code, ErrorCode::NoMajority | ErrorCode::Spent), "{code}");

    // The original regains its vote only after it has replayed the clone's entries.
    clone.kill();
    assert_eq!(redeem_capability(&original_requester, &capability, "at-the-original"), Err(ErrorCode::Spent));
}

#[test]
fn stopping_every_member_loses_nothing_and_a_member_can_rebuild_its_state_from_the_feed() {
    let mut shard = ShardFixture::start(3);
    let requester = shard.create_requester(1);
    let spent = requester.mint("spent");
    let unspent = requester.mint("unspent");
    assert_eq!(redeem_capability(&requester, &spent, "first"), Ok(()));

    // replica-1 shuts down and saves a snapshot, replica-2 loses its state store, and replica-3 is only killed.
    shard.cluster.replicas[0].stop();
    kill_all_replicas(&mut shard);
    fs::remove_dir_all(shard.cluster[1].data_directory.join("shards")).unwrap();
    restart_all_replicas(&mut shard);

    assert_eq!(redeem_capability(&requester, &spent, "second"), Err(ErrorCode::Spent));
    assert_eq!(redeem_capability(&requester, &spent, "first"), Ok(()));
    assert_eq!(redeem_capability(&requester, &unspent, "first"), Ok(()));
    assert_eq!(get_shard_status(&shard.cluster[0], "main")["epoch"], 1);
}

#[test]
fn a_minter_with_no_group_refuses_what_was_minted_before_it_started() {
    let mut shard = ShardFixture::start(1);
    let requester = shard.create_requester(0);
    let capability = requester.mint("a request");
    let snapshot_directory = shard.cluster.path("snapshot");
    shard.cluster.replicas[0].snapshot_data_directory(&snapshot_directory);
    assert_eq!(redeem_capability(&requester, &capability, "first"), Ok(()));

    shard.cluster.replicas[0].restore_from(&snapshot_directory);
    assert_eq!(redeem_capability(&requester, &capability, "second"), Err(ErrorCode::StaleToken));
    assert_mints_and_redeems(&requester);
}
