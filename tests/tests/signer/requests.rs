//! Sign requests and owner directives, through the signer's commands and routes.

use std::{fs, process::Command};

use counterfoil_api::{ErrorCode, SignerMessage, TraceResponse, now};
use counterfoil_client::Error as ClientError;
use counterfoil_shard::signer::{REGISTER_TEMPLATE, SignPayload, SignRequest};
use counterfoil_tests::{
    etcd::EtcdCluster,
    process::{
        Cluster, CommandOutput, EXIT_NOT_FOUND, EXIT_REFUSED, EXIT_TRY_AGAIN, EXIT_USAGE, Signal, wait_for_convergence,
    },
    shard::{RUNTIME, ShardFixture, retry_while_unavailable},
    wait_for, wait_until, workspace_root,
};
use counterfoil_verify::{Hash, SignedCheckpoint, VerifierKey, merkle, text::decode_base64};
use serde_json::Value;

use crate::support::{
    arm_purposes, assert_signs_with_key, expect_sign_refusal, get_key_id, list_key_files, wait_for_alarm, write_file,
};

const MAX_MAC_INPUT_BYTES: usize = 4096;
const MAC_BYTES: usize = 32;

/// Returns the state of each step of `trace`.
fn list_step_states(trace: &Value) -> Vec<&str> {
    trace["steps"].as_array().unwrap().iter().map(|step| step["state"].as_str().unwrap()).collect()
}

/// Builds a request to the purpose `release` to sign the digest of `content`.
fn build_sign_request(shard: &ShardFixture, content: &str) -> SignRequest {
    let payload = SignPayload::Digest(Hash::digest(content));
    SignRequest::new(&shard.create_requester(0).key, now(), ["main", "release"], None, payload)
}

fn send_sign_request(
    shard: &ShardFixture,
    replica_index: usize,
    request: &SignRequest,
) -> Result<TraceResponse, ClientError> {
    let client = shard.create_requester(replica_index).client;
    RUNTIME.block_on(client.send_signer_message(&SignerMessage::Request(request.clone())))
}

#[test]
fn signer_setup_takes_a_new_replica_to_its_first_capability() {
    let cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    fs::write(cluster.path("request.json"), r#"{"action": "try"}"#).unwrap();
    let mint_args = ["mint", "--request", "request.json"];
    replica.run_cli(mint_args).assert_exit_code(EXIT_USAGE).assert_output_contains("signer setup");

    // Setup names the second owner's key file, and the trace of the held request that it released.
    let capability = replica
        .run_cli(["signer", "setup"])
        .assert_output_contains("second-owner.key")
        .assert_output_contains("`counterfoil trace ")
        .expect_success();
    fs::write(cluster.path("capability"), capability).unwrap();
    replica.run_cli(["verify", "capability", "--request", "request.json"]).assert_exit_code(0);
    cluster.run_offline(["verify", "capability"]).assert_exit_code(0);
    replica.run_cli(["redeem", "capability", "--request", "request.json"]).assert_exit_code(0);
    replica.run_cli(mint_args).assert_exit_code(0);
    replica.run_cli(["signer", "show"]).assert_exit_code(0).assert_output_contains("requester  probation");

    let owners = replica.run_cli(["owner", "list", "--json"]).expect_success();
    replica.run_cli(["signer", "setup"]).assert_exit_code(0);
    assert_eq!(replica.run_cli(["owner", "list", "--json"]).expect_success(), owners, "setup must be idempotent");

    replica.run_cli(["signer", "kill", "capability"]).assert_exit_code(0);
    replica
        .run_cli([&mint_args[..], &["--json"]].concat())
        .assert_problem(EXIT_REFUSED, ErrorCode::Refused)
        .assert_output_contains("sign-armed");
}

/// Replaces the register with one whose only requester is `newcomer`, by way of a proposal file.
fn register_newcomer_by_proposal(shard: &ShardFixture) {
    let replica = &shard.cluster[0];
    let requester_table = shard.build_requester_table("newcomer", r#"["capability"]"#, "100/s");
    let register = format!("{REGISTER_TEMPLATE}{requester_table}");
    // The file is saved as a Windows editor saves it: UTF-16 with a byte order mark, and CRLF.
    let windows_text = format!("\u{feff}{}", register.replace('\n', "\r\n"));
    write_file(shard, "utf16.toml", windows_text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let proposal = replica
        .run_cli(["signer", "register", "utf16.toml", "--proposal", "proposal", "--json"])
        .assert_exit_code(EXIT_TRY_AGAIN);
    assert_eq!(proposal.parse_json()["signatures_missing"], 1);

    let commit_proposal = || replica.run_cli(["owner", "commit", "proposal", "--json"]);
    commit_proposal().assert_problem(EXIT_REFUSED, ErrorCode::Forbidden).assert_output_contains("owner-arm");
    shard
        .cluster
        .run_offline(["owner", "sign", "proposal", "--key", "second.key"])
        .assert_exit_code(0)
        .assert_output_contains("[requester.newcomer]");
    commit_proposal().assert_exit_code(0);
    // The directive cannot be replayed. The fixture applied two before it.
    commit_proposal().assert_problem(EXIT_REFUSED, ErrorCode::Refused).assert_output_contains("count 2");
    assert_eq!(replica.run_cli(["signer", "register"]).expect_success(), register);
}

#[test]
fn a_second_owner_signs_a_register_offline_and_a_held_mint_reaches_the_inbox() {
    let shard = ShardFixture::start(1);
    let replica = &shard.cluster[0];
    register_newcomer_by_proposal(&shard);
    shard.set_register("main", "[signer]\nack = 5").assert_exit_code(EXIT_USAGE).assert_output_contains("line 3");

    write_file(&shard, "request.json", "{}");
    shard
        .run_as_requester(0, &["mint", "--request", "request.json", "--json"])
        .assert_problem(EXIT_REFUSED, ErrorCode::NotAdmitted)
        .assert_output_contains("unknown_requester");
    let run_as_newcomer =
        |args: &[&str]| CommandOutput::capture(replica.build_command().args(args).args(["--key", "newcomer.key"]));
    let held_mint = run_as_newcomer(&["mint", "--request", "request.json"]).assert_exit_code(EXIT_TRY_AGAIN);
    let signer = replica.get_json("/v1/shards/main/signer");
    let request_id = signer["open"][0]["id"].as_str().unwrap();
    let release_command = format!("counterfoil signer release {request_id}");
    held_mint.assert_output_contains(&release_command);
    replica
        .run_cli(["trace", request_id])
        .assert_exit_code(0)
        .assert_output_contains("probation-hold")
        .assert_output_contains(&release_command);

    replica.run_cli(["signer", "release", request_id]).assert_exit_code(0);
    wait_until("the result to reach the inbox", || run_as_newcomer(&["inbox"]).stdout.contains(request_id));
    write_file(&shard, "capability", replica.run_cli(["trace", request_id, "--result"]).expect_success());
    run_as_newcomer(&["redeem", "capability", "--request", "request.json"]).assert_exit_code(0);
    run_as_newcomer(&["inbox", "--ack"]).assert_exit_code(0);

    let trace = replica.get_json(&format!("/v1/traces/{request_id}"));
    assert_eq!(
        list_step_states(&trace),
        ["received", "admitted", "checked", "held", "checked", "released", "delivered", "acked"]
    );
    for step in trace["steps"].as_array().unwrap() {
        write_file(&shard, "step", replica.run_cli(["proof", step["entry"].as_str().unwrap()]).expect_success());
        shard.cluster.run_offline(["verify", "step"]).assert_exit_code(0).assert_output_contains(request_id);
    }
    let metrics = replica.http_get("/metrics").text().unwrap();
    assert!(metrics.contains(r#"signer_requests_total{shard="main",end="acked"} 1"#), "{metrics}");
}

#[test]
fn a_signed_checkpoint_is_an_ordinary_note_and_a_fork_is_an_alarm_on_every_member() {
    let shard = ShardFixture::start(3);
    let purpose_lines = r#"
        purpose.log = { kind = "checkpoint", origin = "example.com/log" }
        purpose.hook.kind = "mac""#;
    arm_purposes(&shard, purpose_lines, &["log", "hook"]);
    let write_checkpoint = |origin: &str, old_size: u64, only_leaf: &str| {
        let root = merkle::hash_leaf(only_leaf.as_bytes()).to_base64();
        write_file(&shard, "checkpoint", format!("old {old_size}\r\n\r\n{origin}\r\n1\r\n{root}\r\n"));
    };
    let sign_args = ["sign", "log", "--checkpoint", "checkpoint"];

    write_checkpoint("example.com/other", 0, "first");
    shard.run_as_requester(1, &sign_args).assert_exit_code(EXIT_REFUSED).assert_output_contains("example.com/other");

    write_checkpoint("example.com/log", 0, "first");
    let report = shard.run_as_requester(1, &[&sign_args[..], &["--json"]].concat()).assert_exit_code(0).parse_json();
    let checkpoint: SignedCheckpoint = report["checkpoint"].as_str().unwrap().parse().unwrap();
    let key: VerifierKey = report["vkey"].as_str().unwrap().parse().unwrap();
    checkpoint.note().verify(&key).unwrap();

    write_checkpoint("example.com/log", 1, "rewritten");
    expect_sign_refusal(&shard, 1, &sign_args, "sign-extends-only");
    for replica in &shard.cluster.replicas {
        wait_for_alarm(replica, "sign-extends-only");
    }

    let request_mac = |input: &str| {
        write_file(&shard, "input", input);
        shard.run_as_requester(2, &["sign", "hook", "--mac", "input"])
    };
    let mac = request_mac("one").expect_success();
    assert_eq!(decode_base64(mac.trim()).unwrap().len(), MAC_BYTES);
    assert_eq!(request_mac("one").expect_success(), mac);
    assert_ne!(request_mac("other").expect_success(), mac);
    request_mac(&"x".repeat(MAX_MAC_INPUT_BYTES + 1)).assert_exit_code(EXIT_USAGE).assert_output_contains("4,096");
}

/// Sends a request while the standbys are paused, so that its entry cannot become final, and checks that its signature
/// is not readable. If the minter released the signature, kills the minter and returns the request and its index.
///
/// Returns `None` if the minter detected the loss of its majority before it wrote the entry.
fn kill_minter_after_release(shard: &mut ShardFixture) -> Option<(SignRequest, usize)> {
    let minter_index = shard.find_minter_index(0);
    let request = build_sign_request(shard, "interrupted");
    let standby_indexes = [(minter_index + 1) % 3, (minter_index + 2) % 3];
    for index in standby_indexes {
        shard.cluster.replicas[index].send_signal(Signal::STOP);
    }
    let error = send_sign_request(shard, minter_index, &request).unwrap_err();
    assert_eq!(error.code(), Some(&ErrorCode::NoMajority), "{error:?}");

    let minter = &mut shard.cluster.replicas[minter_index];
    let entries = minter.run_cli(["query", "--kind", "signer", &format!("subject={}", request.id())]).expect_success();
    assert!(!entries.contains(r#""sent""#), "{entries}");
    minter.run_cli(["trace", &request.id().to_string()]).assert_exit_code(EXIT_NOT_FOUND);
    let is_released = entries.contains("released");
    if is_released {
        minter.kill();
    }
    for index in standby_indexes {
        shard.cluster.replicas[index].send_signal(Signal::CONT);
    }
    is_released.then_some((request, minter_index))
}

#[test]
fn no_signature_can_be_read_before_its_entry_is_final_and_every_request_has_one_end_across_a_failover() {
    let etcd = EtcdCluster::start(1);
    let mut shard = ShardFixture::from_cluster(Cluster::start(3, &["--etcd", &etcd.format_endpoints()]), &[]);
    arm_purposes(&shard, r#"purpose.release.kind = "digest""#, &["release"]);
    let key_id = wait_for("the purpose's key to be pinned", || {
        let signer: Value = shard.cluster[0].http_get("/v1/shards/main/signer").json().ok()?;
        signer["purposes"][1]["key"].as_str().map(String::from)
    });
    wait_until("the standbys to fetch the feed's key and the purpose's key", || {
        shard.cluster.replicas.iter().all(|replica| list_key_files(replica).len() >= 2)
    });
    let unacknowledged =
        retry_while_unavailable(|| send_sign_request(&shard, 0, &build_sign_request(&shard, "a release"))).unwrap();

    let (interrupted, minter_index) = wait_for("an entry that is not final", || kill_minter_after_release(&mut shard));
    let standby_index = (minter_index + 1) % 3;
    let client = shard.create_requester(standby_index).client;
    let results = wait_for("both results to reach the inbox", || {
        RUNTIME.block_on(client.get_inbox("main", "client")).ok().filter(|results| results.len() == 2)
    });
    assert_eq!(results[0].id, unacknowledged.id);
    assert_eq!(results[0].signature, unacknowledged.signature);
    assert_eq!(results[1].id, interrupted.id());
    let replay_error = retry_while_unavailable(|| send_sign_request(&shard, standby_index, &interrupted)).unwrap_err();
    assert_eq!(replay_error.code(), Some(&ErrorCode::Throttled), "{replay_error:?}");
    assert_signs_with_key(&shard, standby_index, "release", &key_id);
    assert_eq!(get_key_id(&shard, standby_index, "release"), key_id);

    shard.cluster.replicas[minter_index].restart();
    shard.run_as_requester(standby_index, &["inbox", "--ack"]).assert_exit_code(0);
    wait_for_convergence(&shard.cluster.replicas);
    for result in results {
        let trace = shard.cluster[minter_index].get_json(&format!("/v1/traces/{}", result.id));
        assert_eq!(list_step_states(&trace), ["received", "admitted", "checked", "released", "delivered", "acked"]);
    }
}

#[test]
fn the_alert_rules_are_valid_and_name_only_metrics_that_exist() {
    // A labeled counter is absent from /metrics until it is first incremented.
    const LABELED_COUNTERS: [&str; 3] = ["refusals_total", "signer_throttled_total", "signer_requests_total"];

    let rules_path = workspace_root().join("docs/alerts.yml");
    CommandOutput::capture(Command::new("promtool").args(["check", "rules"]).arg(&rules_path)).assert_exit_code(0);
    let rules = fs::read_to_string(rules_path).unwrap();
    let words = rules.split(|character: char| !character.is_ascii_lowercase() && character != '_');
    let metric_names: Vec<_> = words.filter(|word| word.starts_with("counterfoil_")).collect();
    assert!(metric_names.len() > 10, "{metric_names:?}");

    let shard = ShardFixture::start(2);
    let metrics = shard.cluster[0].http_get("/metrics").text().unwrap();
    for name in metric_names {
        let is_labeled_counter = LABELED_COUNTERS.iter().any(|suffix| name.ends_with(suffix));
        assert!(is_labeled_counter || metrics.contains(name), "{name} is not in /metrics");
    }
}
