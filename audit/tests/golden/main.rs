//! Reports, alerts and the monitor's state file, compared with what release 0.1.0 wrote for the same input.
//!
//! `data/responses.json` holds what a 0.1.0 replica served from `tests/fixtures/0.1.0`, after two more receipts were
//! appended between the monitor's first and second rounds. The other files are the output of the 0.1.0 command line.

mod mock;

use std::{
    assert_matches, fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use counterfoil_audit::{
    AlertKind, AuditReport, ClaimedResult, CompletenessOptions, Credentials, Error, ErrorKind, Monitor, MonitorOptions,
    MonitorState, Round, Source, Verdict,
};
use counterfoil_verify::{Policy, query::Query, text::encode_base64};
use mock::{MockReplica, Responses, WEBHOOK_PATH};
use serde_json::{Value, json};

/// Replaces the recorded replica's URL in the golden files.
const URL_PLACEHOLDER: &str = "http://replica.invalid";

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/0.1.0").join(name)
}

fn load_policy() -> Policy {
    fs::read_to_string(get_fixture_path("trust.policy")).unwrap().parse().unwrap()
}

fn read_golden(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/data").join(name)).unwrap()
}

fn read_golden_json(name: &str) -> Value {
    serde_json::from_str(&read_golden(name)).unwrap()
}

fn load_responses() -> Responses {
    serde_json::from_str(&read_golden("responses.json")).unwrap()
}

fn assert_report_matches(report: &AuditReport, name: &str) {
    let mut expected = read_golden_json(name);
    // The command line adds these two fields.
    expected.as_object_mut().unwrap().retain(|field, _| field != "ok" && field != "error");
    assert_eq!(json!(report), expected);
}

fn check_query_page(page: &Value) -> AuditReport {
    let replica = MockReplica::start(load_responses());
    let claim = ClaimedResult::from_query_page(&page.to_string()).unwrap();
    let options = CompletenessOptions { max_age: Duration::MAX, heads_only: false };
    Source::Replica(replica.create_client()).check_completeness(&load_policy(), &claim, options, &|_| {}).unwrap()
}

fn load_state(name: &str, replica: &MockReplica) -> MonitorState {
    read_golden(name).replace(URL_PLACEHOLDER, &replica.url).parse().unwrap()
}

/// Runs a round in which every recorded cosignature is stale.
fn run_round(replica: &MockReplica, state: &MonitorState, webhook_path: &str) -> Round {
    let webhook_url = Some(format!("{}{webhook_path}", replica.url));
    let options = MonitorOptions { webhook_url, ..MonitorOptions::new(Duration::ZERO) };
    let query = Query::try_from(vec![("where".to_owned(), "golden=match".to_owned())]).unwrap();
    Monitor::new(load_policy(), &[replica.create_client()], options).unwrap().run_round(state, &query)
}

#[test]
fn data_directory_report_is_unchanged() {
    let source = Source::open::<Error>(get_fixture_path("replica").to_str().unwrap(), |_| unreachable!()).unwrap();
    assert_report_matches(&source.audit(&load_policy(), &|_| {}).unwrap(), "directory-report.json");
    assert_matches!(source.require_replica(), Err(Error::ReplicaRequired));
}

#[test]
fn replica_report_is_unchanged() {
    let replica = MockReplica::start(load_responses());
    let hashed_count = AtomicU64::new(0);
    let report = Source::Replica(replica.create_client())
        .audit(&load_policy(), &|progress| {
            hashed_count.fetch_add(progress.increment, Ordering::Relaxed);
        })
        .unwrap();
    assert_report_matches(&report, "replica-report.json");
    assert_eq!(hashed_count.into_inner(), report.entry_count);
}

#[test]
fn completeness_reports_are_unchanged() {
    let mut page = read_golden_json("query-page.json");
    assert_report_matches(&check_query_page(&page), "complete-report.json");
    page["receipts"] = json!([]);
    assert_report_matches(&check_query_page(&page), "incomplete-report.json");
}

#[test]
fn misattributed_receipt_fails_the_completeness_check() {
    let mut page = read_golden_json("query-page.json");
    page["receipts"][0]["placements"][0]["writer"] = "other".into();
    let report = check_query_page(&page);
    assert_matches!(Verdict::from_report(&report, &[]), Verdict::Failed { problems: [_], .. });
    assert_eq!(report.confirmed, None);
}

#[test]
fn altered_or_partial_query_page_is_rejected() {
    let mut page = read_golden_json("query-page.json");
    page["receipts"][0]["receipt"] = json!({"altered": true});
    assert_matches!(ClaimedResult::from_query_page(&page.to_string()), Err(Error::ReceiptIdMismatch { .. }));
    page["next"] = "cursor".into();
    assert_matches!(ClaimedResult::from_query_page(&page.to_string()), Err(Error::PartialQueryPage));
}

#[test]
fn server_that_is_not_a_replica_gets_no_token() {
    let tiled_log = MockReplica::start([("/checkpoint".into(), encode_base64("text"))].into());
    let other_server = MockReplica::start(Responses::new());
    let open_source = |server: &MockReplica| {
        Source::open(&server.url, |credentials| {
            assert_eq!(credentials, Credentials::Anonymous);
            Ok::<_, Error>(server.create_client())
        })
    };
    assert!(matches!(open_source(&tiled_log), Ok(Source::Tiles(_))));
    assert!(matches!(open_source(&other_server), Err(Error::UnknownServer { .. })));
}

#[test]
fn monitor_alerts_webhook_body_and_state_file_are_unchanged() {
    let replica = MockReplica::start(load_responses());
    let round = run_round(&replica, &load_state("monitor-state-before.json", &replica), WEBHOOK_PATH);
    assert_eq!(json!(round.alerts), read_golden_json("monitor-report.json")["alerts"]);
    assert_eq!(replica.webhook_bodies.try_recv().unwrap(), read_golden("webhook-body.json"));

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state.json");
    round.next_state.unwrap().save(&path).unwrap();
    let saved = fs::read_to_string(path).unwrap().replace(&replica.url, URL_PLACEHOLDER);
    assert_eq!(saved, read_golden("monitor-state-after.json"));
}

#[test]
fn alerts_that_were_delivered_are_not_new() {
    let replica = MockReplica::start(load_responses());
    let round = run_round(&replica, &load_state("monitor-state-after.json", &replica), WEBHOOK_PATH);
    assert!(round.alerts.iter().any(|alert| alert.kind == AlertKind::Stale));
    assert!(round.new_alerts.iter().all(|alert| alert.kind != AlertKind::Stale));
}

#[test]
fn failed_webhook_yields_no_state_and_hides_its_url() {
    let replica = MockReplica::start(load_responses());
    let round = run_round(&replica, &load_state("monitor-state-before.json", &replica), "/secret-path");
    let error = round.next_state.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(!format!("{error} {error:?}").contains("secret-path"));
}

#[test]
fn state_of_a_later_version_is_rejected() {
    let later_state = read_golden("monitor-state-after.json").replace("monitor/v1", "monitor/v2");
    assert_matches!(later_state.parse::<MonitorState>(), Err(Error::UnsupportedMonitorState));
}

#[test]
fn alert_kinds_keep_their_names_and_order() {
    use AlertKind::*;
    let kinds = [Fork, Rollback, BadEvidence, Match, Stale, Unreachable];
    let expected_names = ["fork", "rollback", "bad_evidence", "match", "stale", "unreachable"];
    assert!(kinds.is_sorted());
    assert_eq!(json!(kinds), json!(expected_names));
    assert_eq!(kinds.map(|kind| kind.to_string()), expected_names);
}
