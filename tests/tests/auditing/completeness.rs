//! Bundles, and completeness audits of query results from servers that omit data.

use std::fs;

use counterfoil_api::now;
use counterfoil_log::{
    Chunk,
    block::{collect_entries, encode_blocks},
};
use counterfoil_tests::{
    process::{Cluster, CommandOutput, wait_for_convergence},
    wait_until,
};
use counterfoil_verify::{Hash, error::BundleError, evidence::EvidenceError, leaf::Time, receipt};
use serde_json::{Value, json};

use crate::{
    mock::MockServer,
    support::{assert_check_failed, parse_json_lines},
};

/// The bundle or saved query page under test, in the cluster's temporary directory.
const EVIDENCE_FILE: &str = "evidence";
const TOKEN_FILE: &str = "replica-1/admin.token";
const SECOND_ORIGIN_PREFIX: &str = "counterfoil/replica-2";
/// Longer than the two seconds that an audit allows for a receipt to replicate.
const REPLICATION_MARGIN_MS: u64 = 3000;

/// Starts two replicas with 20 receipts each, of which two have the actor `agent-7`.
fn start_populated_cluster() -> Cluster {
    let cluster = Cluster::start(2, &[]);
    for (index, replica) in cluster.replicas.iter().enumerate() {
        let build_receipt = |step| json!({"actor": format!("agent-{}", step % 10), "step": step, "on": index});
        replica.append_receipts((0..20).map(build_receipt));
    }
    wait_for_convergence(&cluster.replicas);
    cluster
}

/// Runs `audit --complete` on [`EVIDENCE_FILE`] against the server at `url`.
fn run_audit(cluster: &Cluster, url: &str, flags: &[&str]) -> CommandOutput {
    cluster.run_offline([&["audit", url, "--complete", EVIDENCE_FILE, "--token-file", TOKEN_FILE], flags].concat())
}

/// Asserts that the audit passes, and confirms a result of `receipt_count` receipts. Returns the JSON report.
#[track_caller]
fn assert_complete(cluster: &Cluster, url: &str, receipt_count: usize) -> Value {
    let report = run_audit(cluster, url, &["--json"]).assert_exit_code(0).parse_json();
    assert!(report["confirmed"].as_str().unwrap().contains(&format!(" {receipt_count} receipt")), "{report}");
    report
}

/// Asserts that the audit exits with status 1, and that one of its problems names `value`.
#[track_caller]
fn assert_audit_fails(cluster: &Cluster, url: &str, value: &str) {
    let report = run_audit(cluster, url, &["--json"]).assert_exit_code(1).parse_json();
    assert_finding(&report, "problems", &[value]);
}

/// Asserts that one element of the report's array `field` contains all of `values`.
#[track_caller]
fn assert_finding(report: &Value, field: &str, values: &[&str]) {
    let mut findings = report[field].as_array().unwrap().iter().map(|finding| finding.as_str().unwrap());
    let has_finding = findings.any(|finding| values.iter().all(|value| finding.contains(value)));
    assert!(has_finding, "no element of {field} names {values:?} in {report:#}");
}

/// Exports a bundle from the first replica to [`EVIDENCE_FILE`], and returns its lines.
fn export_bundle(cluster: &Cluster, filters: &[&str]) -> Vec<Value> {
    cluster[0].run_cli([&["query", "--bundle", EVIDENCE_FILE], filters].concat()).expect_success();
    parse_json_lines(&fs::read_to_string(cluster.path(EVIDENCE_FILE)).unwrap())
}

/// Writes a bundle to [`EVIDENCE_FILE`] as another tool might: with a BOM, CRLF, and its keys in another order.
fn save_bundle(cluster: &Cluster, lines: &[Value]) {
    let text: String = lines.iter().map(|line| format!("{line}\r\n")).collect();
    fs::write(cluster.path(EVIDENCE_FILE), format!("\u{feff}{text}")).unwrap();
}

fn save_empty_bundle(cluster: &Cluster, header: Value) {
    save_bundle(cluster, &[header, json!({"receipts": 0})]);
}

fn has_origin_prefix(checkpoint: &Value, prefix: &str) -> bool {
    checkpoint.as_str().unwrap().starts_with(prefix)
}

fn remove_checkpoints(checkpoints: &mut Vec<Value>, origin_prefix: &str) {
    checkpoints.retain(|checkpoint| !has_origin_prefix(checkpoint, origin_prefix));
}

#[test]
fn bundle_verifies_offline_and_every_alteration_fails() {
    let mut cluster = start_populated_cluster();
    let valid_lines = export_bundle(&cluster, &["actor=agent-7"]);
    run_audit(&cluster, &cluster[1].url, &[])
        .assert_exit_code(0)
        .assert_output_contains("Complete")
        .assert_output_contains("4 receipts");
    cluster.replicas.clear();
    save_bundle(&cluster, &valid_lines);
    let report = cluster.run_offline(["verify", EVIDENCE_FILE, "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(report["results"][0]["receipts"], 4);

    let verify_altered = |alter: fn(&mut Vec<Value>)| {
        let mut lines = valid_lines.clone();
        alter(&mut lines);
        save_bundle(&cluster, &lines);
        cluster.run_offline(["verify", EVIDENCE_FILE]).assert_exit_code(1)
    };
    let first_id: Hash = valid_lines[1]["id"].as_str().unwrap().parse().unwrap();
    assert_check_failed(verify_altered(|lines| lines[1]["receipt"] = lines[2]["receipt"].clone()), "body");
    assert_check_failed(verify_altered(|lines| lines[1]["index"] = 0.into()), "inclusion");
    verify_altered(|lines| lines[2] = lines[1].clone())
        .assert_output_contains(&BundleError::DuplicateReceipt(first_id).to_string());
    verify_altered(|lines| {
        lines.remove(1);
    })
    .assert_output_contains(&BundleError::WrongCount { expected: 4, actual: 3 }.to_string());
    verify_altered(|lines| lines.truncate(3)).assert_output_contains(&EvidenceError::TruncatedBundle.to_string());
    verify_altered(|lines| lines[0]["query"] = json!([["where", "actor=agent-8"]]))
        .assert_output_contains(&BundleError::NotAMatch(first_id).to_string());
}

#[test]
fn omitted_receipt_is_named_and_absence_is_proved() {
    let cluster = start_populated_cluster();
    let url = &cluster[0].url;
    let mut lines = export_bundle(&cluster, &["actor=agent-7"]);
    let omitted = lines.remove(2);
    *lines.last_mut().unwrap() = json!({"receipts": 3});
    save_bundle(&cluster, &lines);
    cluster.run_offline(["verify", EVIDENCE_FILE]).assert_exit_code(0);
    assert_audit_fails(&cluster, url, omitted["id"].as_str().unwrap());

    export_bundle(&cluster, &["actor=nobody"]);
    assert_complete(&cluster, url, 0);
    // A match that is logged after the query is a note, not an omission.
    cluster[1].append_receipt(&json!({"actor": "nobody"}));
    wait_for_convergence(&cluster.replicas);
    let report = assert_complete(&cluster, url, 0);
    assert_finding(&report, "notes", &["1 more receipt"]);
}

#[test]
fn saved_query_page_is_checked_for_extra_and_missing_receipts() {
    let cluster = start_populated_cluster();
    let url = &cluster[1].url;
    let referenced_id = cluster[0].append_receipt(&json!({"request": true}));
    let anchor_id = cluster[0].append_receipt(&json!({"refs": [referenced_id]}));
    wait_for_convergence(&cluster.replicas);
    let save_page = |page: &Value| fs::write(cluster.path(EVIDENCE_FILE), page.to_string()).unwrap();
    let valid_page = cluster[0].get_json("/v1/receipts?where=actor=agent-7");
    save_page(&valid_page);
    assert_complete(&cluster, url, 4);

    let mut padded_page = valid_page.clone();
    padded_page["receipts"].as_array_mut().unwrap().push(cluster[0].get_json(&format!("/v1/receipts/{anchor_id}")));
    save_page(&padded_page);
    assert_audit_fails(&cluster, url, &anchor_id);

    let mut misattributed_page = valid_page.clone();
    misattributed_page["receipts"][0]["placements"][0]["writer"] = "someone".into();
    save_page(&misattributed_page);
    assert_audit_fails(&cluster, url, valid_page["receipts"][0]["id"].as_str().unwrap());

    save_page(&cluster[0].get_json("/v1/receipts?limit=1"));
    run_audit(&cluster, url, &[]).assert_exit_code(2).assert_output_contains("query --bundle");

    let mut related_page = cluster[0].get_json(&format!("/v1/receipts?related={anchor_id}"));
    save_page(&related_page);
    assert_complete(&cluster, url, 1);
    related_page["receipts"] = json!([]);
    save_page(&related_page);
    assert_audit_fails(&cluster, url, &referenced_id);
}

#[test]
fn hidden_feed_tail_is_detected() {
    let cluster = start_populated_cluster();
    let mut old_lines = export_bundle(&cluster, &["actor=agent-7"]);
    let old_feeds = cluster[0].http_get("/v1/feeds").bytes().unwrap();
    let hidden_id = cluster[1].append_receipt(&json!({"actor": "agent-7", "hidden": true}));
    wait_for_convergence(&cluster.replicas);
    let logged_at = now();
    wait_until("the replication margin to pass", || now().0 > logged_at.0 + REPLICATION_MARGIN_MS);
    old_lines[0]["at"] = now().to_string().into();
    save_bundle(&cluster, &old_lines);
    assert_audit_fails(&cluster, &cluster[1].url, &hidden_id);
    run_audit(&cluster, &cluster[1].url, &["--heads-only"])
        .assert_exit_code(0)
        .assert_output_contains("as of its heads");

    // If the audited server hides the tail too, the only evidence is the age of the old checkpoint's cosignatures.
    let proxy = MockServer::start_proxy(
        &cluster[0],
        move |path, body| if path == "/v1/feeds" { old_feeds.to_vec() } else { body },
    );
    let report = run_audit(&cluster, &proxy.url, &["--max-age", "2s", "--json"]).assert_exit_code(4).parse_json();
    assert_finding(&report, "unconfirmed", &[SECOND_ORIGIN_PREFIX, "cosigned"]);
}

/// Re-encodes `chunk` with every body erased, under a tombstone id that does not exist.
fn erase_all_bodies(mut chunk: Chunk) -> Vec<u8> {
    let mut blocks = chunk.decode_blocks().unwrap();
    for block in &mut blocks {
        for index in block.indexes() {
            block.erase_body(index, Hash::default());
        }
    }
    let mut frames = Vec::new();
    encode_blocks(&mut frames, chunk.base.size, &collect_entries(&blocks), |_, _, _| {});
    chunk.frames = frames.into();
    chunk.encode()
}

#[test]
fn hidden_feed_or_body_is_detected() {
    let cluster = start_populated_cluster();
    let mut header = export_bundle(&cluster, &["actor=agent-7", "on=1"]).remove(0);
    remove_checkpoints(header["checkpoints"].as_array_mut().unwrap(), SECOND_ORIGIN_PREFIX);
    save_empty_bundle(&cluster, header);
    let feed_hiding_proxy = MockServer::start_checkpoint_proxy(&cluster[0], |checkpoints| {
        remove_checkpoints(checkpoints, SECOND_ORIGIN_PREFIX);
    });
    let report = run_audit(&cluster, &feed_hiding_proxy.url, &["--json"]).assert_exit_code(1).parse_json();
    assert_finding(&report, "problems", &[SECOND_ORIGIN_PREFIX, "missing"]);

    let body_hiding_proxy = MockServer::start_proxy(&cluster[0], |_, body| match Chunk::decode(&body) {
        Ok(chunk) => erase_all_bodies(chunk),
        Err(_) => body,
    });
    assert_audit_fails(&cluster, &body_hiding_proxy.url, "tombstone");
}

#[test]
fn feed_of_a_rotated_key_can_be_neither_omitted_nor_truncated() {
    let cluster = start_populated_cluster();
    let url = &cluster[0].url;
    let feeds = cluster[0].get_json("/v1/feeds");
    let mut checkpoints = feeds["checkpoints"].as_array().unwrap().iter();
    let early_checkpoint =
        checkpoints.find(|checkpoint| has_origin_prefix(checkpoint, SECOND_ORIGIN_PREFIX)).unwrap().clone();
    let origin = early_checkpoint.as_str().unwrap().lines().next().unwrap().to_owned();
    let late_id = cluster[1].append_receipt(&json!({"actor": "late"}));
    cluster[1].run_cli(["rotate", "--key", "replica-1/owner.key"]).expect_success();
    wait_until("the new feed", || cluster[0].get_status()["feeds"].as_array().unwrap().len() == 3);
    wait_for_convergence(&cluster.replicas);
    let mut header = export_bundle(&cluster, &["actor=late"]).remove(0);
    assert_complete(&cluster, url, 1);
    let feed_url = format!("{url}/feeds/{}", Hash::digest(&origin));
    cluster[0].run_cli(["audit", &feed_url, "--policy", "pinned.policy"]).expect_success();

    remove_checkpoints(header["checkpoints"].as_array_mut().unwrap(), &origin);
    header["at"] = Time(now().0 + REPLICATION_MARGIN_MS).to_string().into();
    save_empty_bundle(&cluster, header);
    assert_audit_fails(&cluster, url, &late_id);

    let truncated_origin = origin.clone();
    let proxy = MockServer::start_checkpoint_proxy(&cluster[0], move |checkpoints| {
        let checkpoint = checkpoints.iter_mut().find(|checkpoint| has_origin_prefix(checkpoint, &truncated_origin));
        *checkpoint.unwrap() = early_checkpoint.clone();
    });
    let output = cluster.run_offline(["audit", &proxy.url, "--token-file", TOKEN_FILE, "--json"]);
    assert_finding(&output.assert_exit_code(4).parse_json(), "unconfirmed", &[&origin, "owners"]);
}

#[test]
fn honest_result_is_not_rejected_by_a_lagging_replica_or_after_its_anchor_arrives() {
    let mut cluster = Cluster::start(3, &[]);
    let referenced_id = cluster[0].append_receipt(&json!({"request": true}));
    let anchor = json!({"refs": [referenced_id]});
    let anchor_id = receipt::id(anchor.to_string().as_bytes()).unwrap();
    export_bundle(&cluster, &["--refs-of", &anchor_id.to_string()]);
    wait_for_convergence(&cluster.replicas);
    cluster.replicas[2].stop();
    cluster[0].append_receipt(&anchor);
    assert_complete(&cluster, &cluster[0].url, 0);

    let header = export_bundle(&cluster, &[]).remove(0);
    let mut checkpoints = header["checkpoints"].as_array().unwrap().iter();
    let checkpoint = checkpoints.find(|checkpoint| has_origin_prefix(checkpoint, "counterfoil/replica-1")).unwrap();
    let [origin, size, ..] = Vec::from_iter(checkpoint.as_str().unwrap().lines())[..] else {
        panic!("{checkpoint} has no size line");
    };
    for replica in &mut cluster.replicas {
        replica.kill();
    }
    cluster.replicas[2].restart();
    let report = run_audit(&cluster, &cluster[2].url, &["--json"]).assert_exit_code(4).parse_json();
    assert_finding(&report, "unconfirmed", &[&format!(" {size} entries of {origin}")]);
}
