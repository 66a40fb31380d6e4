//! The ceremony, run through the command line as two owners would run it.

use std::{fs, thread};

use counterfoil_api::ErrorCode;
use counterfoil_client::MintOptions;
use counterfoil_tests::{
    partition_proxy::PartitionProxy,
    process::{
        CommandOutput, EXIT_REFUSED, EXIT_TRY_AGAIN, EXIT_USAGE, EXIT_VERIFICATION_FAILED, Signal, build_cli_command,
        wait_for_convergence,
    },
    shard::{ShardFixture, get_shard_status, read_key, wait_for_state},
    wait_for, wait_until,
};
use reqwest::Method;
use serde_json::json;

use crate::support::{
    assert_mints_and_redeems, build_mint_options, expect_error_code, kill_all_replicas, list_decisions,
    redeem_capability, restart_all_replicas, wait_for_alarm, write_file,
};

/// Indexes into `ShardFixture::owner_key_files`.
const COORDINATOR: usize = 0;
const WITNESS: usize = 1;

const STEP_COUNT: usize = 7;
/// A sheet has a checkbox for each step and for each of two preconditions.
const CHECKBOX_COUNT: usize = STEP_COUNT + 2;
const PAGE_LINE_COUNT: usize = 60;
const PAGE_COLUMN_COUNT: usize = 80;

/// Runs a command on the first replica with one owner's key, and with `input` on standard input.
fn run_as_owner(shard: &ShardFixture, owner_index: usize, args: &[&str], input: &str) -> CommandOutput {
    let mut command = shard.cluster[0].build_command();
    command.args(args).arg("--key").arg(&shard.owner_key_files[owner_index]);
    CommandOutput::capture_with_input(&mut command, input.as_bytes())
}

/// Repeats `run_command` for as long as it exits with the status "try again".
#[track_caller]
fn retry_command(run_command: impl Fn() -> CommandOutput) -> CommandOutput {
    wait_for("a definite exit status", || Some(run_command()).filter(|output| output.exit_code != EXIT_TRY_AGAIN))
}

/// Freezes the shard, and writes a record that both owners have signed to `file`. The reason is the file's name.
fn write_signed_record(shard: &ShardFixture, file: &str, flags: &[&str]) {
    let args = [&["ceremony", "propose", "--yes", "--reason", file, "--out", file], flags].concat();
    wait_until("the proposal to succeed", || run_as_owner(shard, COORDINATOR, &args, "").exit_code == 0);
    run_as_owner(shard, WITNESS, &["ceremony", "sign", "--yes", file], "").expect_success();
}

fn commit_record(shard: &ShardFixture, replica_index: usize, file: &str) -> CommandOutput {
    retry_command(|| shard.cluster[replica_index].run_cli(["ceremony", "commit", "--json", file]))
}

#[track_caller]
fn assert_epoch_and_token(shard: &ShardFixture, expected_epoch: u64, expected_token: u64) {
    let status = get_shard_status(&shard.cluster[0], "main");
    assert_eq!(status["epoch"], expected_epoch);
    assert_eq!(status["token"], expected_token);
}

#[track_caller]
fn assert_fits_one_page(sheet: &str) {
    assert!(sheet.lines().count() <= PAGE_LINE_COUNT, "{sheet}");
    assert!(sheet.lines().all(|line| line.chars().count() <= PAGE_COLUMN_COUNT), "{sheet}");
}

/// Writes the coordinator's record to the file `next`, after checking that invalid proposals do not freeze the shard.
fn propose_interactively(shard: &ShardFixture) {
    // A long reason must wrap on the sheet.
    let reason = "The minter's machine is to be replaced, ".repeat(4) + "at last.";
    let run_propose = |reason: &str, flags: &[&str], input: &str| {
        let args = [&["ceremony", "propose", "--reason", reason, "--minter", "replica-2", "--out", "next"], flags];
        retry_command(|| run_as_owner(shard, COORDINATOR, &args.concat(), input))
    };
    run_propose("Two. Sentences.", &[], "1 1\n").assert_exit_code(EXIT_REFUSED).assert_output_contains("Sentences");
    run_propose(&reason, &["--json"], "1 2\n")
        .assert_problem(EXIT_REFUSED, ErrorCode::Blocked)
        .assert_output_contains("token 1");
    run_propose(&reason, &[], "").assert_exit_code(EXIT_USAGE).assert_output_contains("--yes");
    run_as_owner(shard, COORDINATOR, &["ceremony", "propose", "--yes", "--reason", "A test.", "--out", "no/such"], "")
        .assert_exit_code(EXIT_USAGE)
        .assert_output_contains("no/such");
    assert_mints_and_redeems(&shard.create_requester(2));

    run_propose(&reason, &[], "1, 1\r\n")
        .assert_exit_code(0)
        .assert_output_contains("[x] 1. Freeze")
        .assert_output_contains("[x] 3. Quarantine review");
}

/// Adds the witness's signature to the file `next` with no replica configured, after checking each refusal to sign.
fn sign_offline(shard: &ShardFixture) {
    let run_sign = |owner_index: usize, input: &str| {
        let mut command = build_cli_command();
        command.current_dir(shard.cluster.temp_directory.path());
        command.args(["ceremony", "sign", "next", "--key"]).arg(&shard.owner_key_files[owner_index]);
        CommandOutput::capture_with_input(&mut command, input.as_bytes())
    };
    let read_record = || fs::read_to_string(shard.cluster.path("next")).unwrap();
    let record = read_record();

    let coordinator_key = read_key(&shard.owner_key_files[COORDINATOR]);
    run_sign(COORDINATOR, "2 2\n")
        .assert_exit_code(EXIT_REFUSED)
        .assert_output_contains(&format!("key {}", coordinator_key.verifier().name()));
    shard
        .run_as_requester(0, &["ceremony", "sign", "next", "--yes"])
        .assert_exit_code(EXIT_REFUSED)
        .assert_output_contains("client")
        .assert_output_contains("--recovery");
    assert_eq!(read_record(), record);

    let altered_record = record.replace("at last", "or not");
    write_file(shard, "next", &altered_record);
    run_sign(WITNESS, "2 2\n").assert_exit_code(EXIT_REFUSED).assert_output_contains("next: ");
    assert_eq!(read_record(), altered_record);

    // Trailing spaces and other line endings do not alter the record.
    let reformatted_record = record.replace('\n', "  \r");
    write_file(shard, "next", &reformatted_record);
    run_sign(WITNESS, "2 3\n").assert_exit_code(EXIT_REFUSED).assert_output_contains("token 3");
    assert_eq!(read_record(), reformatted_record);
    // A line without two numbers is followed by a prompt with an example.
    run_sign(WITNESS, "22\n2 2\n")
        .assert_exit_code(0)
        .assert_output_contains("`3 7`")
        .assert_output_contains("replica-2 (minter)");
}

#[test]
fn two_owners_are_guided_through_all_seven_steps_with_one_key_offline() {
    let shard = ShardFixture::start(3);
    let requester = shard.create_requester(2);
    let spent = requester.mint("spent");
    let unspent = requester.mint("unspent");
    assert_eq!(redeem_capability(&requester, &spent, "first"), Ok(()));

    propose_interactively(&shard);
    wait_for_state(&shard.cluster[2], "main", "frozen");
    assert_eq!(expect_error_code(requester.try_redeem(&unspent, "first")), ErrorCode::Frozen);
    assert_eq!(list_decisions(&shard.cluster[2], &ErrorCode::Frozen).len(), 1);
    // The record has only the coordinator's signature.
    commit_record(&shard, 0, "next").assert_problem(EXIT_REFUSED, ErrorCode::Blocked).assert_output_contains("lacks 1");

    sign_offline(&shard);
    shard.cluster[0]
        .run_cli(["owner", "commit", "next"])
        .assert_exit_code(EXIT_REFUSED)
        .assert_output_contains("ceremony commit");
    assert_epoch_and_token(&shard, 1, 1);

    let report = commit_record(&shard, 1, "next").assert_exit_code(0).parse_json();
    let evidence = report["evidence"].as_array().unwrap();
    assert_eq!(evidence.len(), STEP_COUNT);
    assert!(evidence[STEP_COUNT - 1].as_str().unwrap().starts_with("A probe batch"), "{report}");
    wait_for_convergence(&shard.cluster.replicas);
    let repeated_report = commit_record(&shard, 2, "next").assert_exit_code(0).parse_json();
    assert_eq!(repeated_report, report, "a repeated commit must change nothing");
    assert_epoch_and_token(&shard, 2, 2);
    assert_eq!(shard.find_minter_index(0), 1);

    assert_eq!(redeem_capability(&requester, &unspent, "first"), Err(ErrorCode::StaleEpoch));
    assert_eq!(redeem_capability(&requester, &spent, "second"), Err(ErrorCode::StaleEpoch));
    assert_eq!(redeem_capability(&requester, &spent, "first"), Ok(()), "a final redemption must stay provable");
    assert_mints_and_redeems(&requester);

    let blank_sheet = shard.cluster.run_offline(["ceremony", "sheet"]).expect_success();
    let filled_sheet = shard.cluster[0].run_cli(["ceremony", "sheet", "--last"]).expect_success();
    for (sheet, checked_count) in [(blank_sheet, 0), (filled_sheet, CHECKBOX_COUNT)] {
        assert_fits_one_page(&sheet);
        assert_eq!(sheet.matches("[x]").count(), checked_count, "{sheet}");
    }
    wait_for_convergence(&shard.cluster.replicas);
    shard.cluster[0].run_cli(["audit", &shard.cluster[0].url, "--policy", "pinned.policy"]).assert_exit_code(0);
}

#[test]
fn a_ceremony_requires_two_distinct_owners_and_only_an_owner_can_freeze() {
    let shard = ShardFixture::start(1);
    let owner_key = shard.owner_key_files[COORDINATOR].to_str().unwrap();
    for second_key in [owner_key, "client.key"] {
        let args = ["ceremony", "run", "--yes", "--reason", "A test.", "--coordinator", owner_key];
        shard.cluster[0]
            .run_cli([&args[..], &["--second", second_key]].concat())
            .assert_exit_code(EXIT_REFUSED)
            .assert_output_contains("`counterfoil owner list`");
    }
    shard
        .run_as_requester(0, &["ceremony", "propose", "--yes", "--json", "--reason", "A test."])
        .assert_problem(EXIT_REFUSED, ErrorCode::Forbidden);
    shard
        .run_as_owners(0, &["shard", "create", "--json"])
        .assert_problem(EXIT_REFUSED, ErrorCode::Blocked)
        .assert_output_contains("shard main");
    assert_mints_and_redeems(&shard.create_requester(0));
}

#[test]
fn an_interrupted_ceremony_starts_again_and_never_bumps_twice() {
    let mut shard = ShardFixture::start(3);
    write_signed_record(&shard, "abandoned", &[]);
    kill_all_replicas(&mut shard);
    restart_all_replicas(&mut shard);
    wait_for_state(&shard.cluster[1], "main", "frozen");
    assert_eq!(shard.run_ceremony(0, "Again from step 1.", &[])["epoch"], 2);
    commit_record(&shard, 0, "abandoned").assert_problem(EXIT_REFUSED, ErrorCode::StaleEpoch);

    // This ceremony is interrupted after its record is activated, and before its post-check.
    write_signed_record(&shard, "unfinished", &[]);
    let activation = json!({"record": fs::read_to_string(shard.cluster.path("unfinished")).unwrap()});
    wait_until("the record to be activated", || {
        let response = shard.cluster[0].build_request(Method::POST, "/v1/activations").json(&activation).send();
        response.unwrap().status() == 200
    });
    // The first run finishes the post-check, and the second finds its report.
    for _ in 0..2 {
        assert_eq!(shard.run_ceremony(0, "unfinished", &[])["epoch"], 3);
    }
    // The same reason with another configuration is refused, with the time of the ceremony that had that reason.
    let status = get_shard_status(&shard.cluster[0], "main");
    shard
        .try_run_ceremony(0, "unfinished", &["--minter", "replica-3"])
        .assert_exit_code(EXIT_REFUSED)
        .assert_output_contains(status["since"].as_str().unwrap());
    assert_epoch_and_token(&shard, 3, 3);
}

#[test]
fn two_concurrent_ceremonies_bump_the_epoch_once() {
    let shard = ShardFixture::start(3);
    write_signed_record(&shard, "first", &[]);
    write_signed_record(&shard, "second", &[]);
    let outputs = thread::scope(|scope| {
        let first_commit = scope.spawn(|| commit_record(&shard, 1, "first"));
        let second_commit = scope.spawn(|| commit_record(&shard, 2, "second"));
        [first_commit.join().unwrap(), second_commit.join().unwrap()]
    });
    assert!(outputs.iter().any(|output| output.exit_code == 0), "{outputs:?}");

    wait_for_convergence(&shard.cluster.replicas);
    let detail = shard.cluster[0].get_json("/v1/shards/main");
    assert_eq!(detail["epoch"], 2);
    assert_eq!(detail["records"].as_array().unwrap().len(), 2);
    assert_mints_and_redeems(&shard.create_requester(0));
}

#[test]
fn a_superseded_minters_batch_is_quarantined_with_one_verdict_and_replayed_at_the_next_ceremony() {
    let proxy = PartitionProxy::default();
    let shard = ShardFixture::from_cluster(proxy.start_cluster(3, &[]), &[]);
    let requester = shard.create_requester(0);
    let (capability, uncommitted_entry_id) = shard.create_uncommitted_redemption(&proxy);
    let report = shard.run_ceremony(1, "The minter is partitioned.", &[]);
    assert_eq!(report["forced"], false);
    assert_eq!(shard.find_minter_index(1), 1);
    proxy.clear_partition();
    assert_eq!(redeem_capability(&requester, &capability, "cut-off"), Err(ErrorCode::StaleEpoch));

    let list_batches = |replica_index: usize| {
        let output = shard.cluster[replica_index].run_cli(["shard", "quarantine", "--json"]);
        output.assert_exit_code(0).parse_json()["batches"].take()
    };
    wait_until("a verdict on every replica", || (0..3).all(|index| list_batches(index)[0]["verdict"].is_string()));
    wait_for_convergence(&shard.cluster.replicas);
    let batches = list_batches(0);
    assert_eq!(list_batches(1), batches);
    assert_eq!(list_batches(2), batches);
    let [batch] = batches.as_array().unwrap().as_slice() else { panic!("expected one batch: {batches}") };
    let mut verdicts = list_decisions(&shard.cluster[2], &ErrorCode::StaleEpoch);
    verdicts.retain(|decision| decision["outcome"] == "quarantined");
    let [verdict] = verdicts.as_slice() else { panic!("expected one verdict: {verdicts:?}") };
    assert_eq!(verdict["batch"], batch["batch"]);
    assert_eq!(verdict["superseded_by"], report["record"]);
    assert_eq!(batch["was_final"], false);
    assert_eq!(get_shard_status(&shard.cluster[2], "main")["quarantined"], 1);
    shard.cluster[2]
        .run_cli(["proof", &uncommitted_entry_id, "--json"])
        .assert_problem(EXIT_VERIFICATION_FAILED, ErrorCode::Quarantined);

    let case =
        shard.cluster[1].run_cli(["shard", "quarantine", "--open-case", "--json"]).assert_exit_code(0).parse_json();
    shard.cluster[1]
        .run_cli(["case", "show", case["case"].as_str().unwrap()])
        .assert_exit_code(0)
        .assert_output_contains(batch["verdict"].as_str().unwrap());

    let next_report = shard.run_ceremony(2, "Once more.", &[]);
    let post_check_evidence = next_report["evidence"][STEP_COUNT - 1].as_str().unwrap();
    let batch_id_prefix = &batch["batch"].as_str().unwrap()[..16];
    assert!(post_check_evidence.contains(batch_id_prefix), "{post_check_evidence}");
    assert!(post_check_evidence.contains("REJECT_STALE_EPOCH"), "{post_check_evidence}");
}

#[test]
fn a_group_without_a_majority_needs_a_forced_ceremony_that_lists_its_unchecked_conditions() {
    let mut shard = ShardFixture::start(3);
    let requester = shard.create_requester(2);
    let capability = requester.mint("before the outage");
    wait_for_convergence(&shard.cluster.replicas);
    shard.cluster.replicas[0].kill();
    shard.cluster.replicas[1].send_signal(Signal::KILL);
    shard
        .try_run_ceremony(2, "Two machines are lost.", &[])
        .assert_problem(EXIT_TRY_AGAIN, ErrorCode::NoMajority)
        .assert_output_contains("--force");

    let report = shard.run_ceremony(2, "Two machines are lost.", &["--force"]);
    assert_eq!(report["forced"], true);
    assert_eq!(report["unchecked"].as_array().unwrap().len(), 3, "{report}");
    assert_eq!(get_shard_status(&shard.cluster[2], "main")["group"], json!(["replica-3"]));
    assert_eq!(redeem_capability(&requester, &capability, "first"), Err(ErrorCode::StaleEpoch));
    assert_mints_and_redeems(&requester);
    let sheet = shard.cluster[2]
        .run_cli(["ceremony", "sheet", "--epoch", "2"])
        .assert_output_contains("FORCED")
        .assert_output_contains("NOT CHECKED")
        .expect_success();
    assert_fits_one_page(&sheet);
    let unknown_shard_options = MintOptions { shard: "none".into(), ..build_mint_options() };
    assert_eq!(expect_error_code(requester.try_mint(&unknown_shard_options)), ErrorCode::NotFound);
}

#[test]
fn a_forced_record_is_refused_once_the_majority_returns_and_its_frozen_member_raises_an_alarm() {
    let proxy = PartitionProxy::default();
    let shard = ShardFixture::from_cluster(proxy.start_cluster(3, &[]), &["--minter", "replica-2"]);
    proxy.isolate_processes([shard.cluster[0].pid()]);
    write_signed_record(&shard, "forced", &["--force"]);
    proxy.clear_partition();

    assert_mints_and_redeems(&shard.create_requester(1));
    wait_for_alarm(&shard.cluster[0], "frozen this member");
    assert_eq!(get_shard_status(&shard.cluster[0], "main")["votes"], false);
    wait_for_convergence(&shard.cluster.replicas);
    commit_record(&shard, 0, "forced")
        .assert_problem(EXIT_REFUSED, ErrorCode::Blocked)
        .assert_output_contains("step 1");
}

#[test]
fn a_redemption_stays_provable_if_its_minter_crashes_right_after_responding() {
    let mut shard = ShardFixture::start(3);
    let requester = shard.create_requester(0);
    let capability = requester.mint("the last request");
    shard.cluster.replicas[2].send_signal(Signal::STOP);
    assert_eq!(redeem_capability(&requester, &capability, "first"), Ok(()));
    shard.cluster.replicas[0].kill();
    shard.cluster.replicas[2].send_signal(Signal::CONT);

    shard.run_ceremony(1, "The minter has crashed.", &[]);
    assert_eq!(redeem_capability(&shard.create_requester(1), &capability, "first"), Ok(()));
}
