//! Pagination, exports and the tail.

use counterfoil_client::{Error, ErrorKind, ExportFormat, QueryOptions, RetryPolicy, TailEvent};
use counterfoil_verify::{Hash, bundle::BundleHeader, query::Query};
use serde_json::json;

use crate::mock::{MockResponse, MockServer, build_client, read_fixture};

fn build_page(id: Hash, next: Option<&str>) -> MockResponse {
    MockResponse::from_json(json!({
        "receipts": [{"id": id, "receipt": {}, "placements": []}], "next": next,
        "query": [], "at": "2027-01-01T00:00:00.000Z", "as_of": "", "heads": [], "missing_replicas": [],
    }))
}

fn build_options() -> QueryOptions {
    QueryOptions::new(Query::try_from(vec![("writer".to_owned(), "ci".to_owned())]).unwrap())
}

#[test]
fn pages_are_fetched_on_demand_and_continue_on_another_replica() {
    let ids = [Hash::digest("first"), Hash::digest("second")];
    let first = MockServer::start([build_page(ids[0], Some("cursor-1")), MockResponse::LOST]);
    let second = MockServer::start([build_page(ids[1], None)]);
    let mut receipts = build_client(&[&first.url, &second.url]).query_receipts(&build_options());
    assert_eq!(receipts.next().unwrap().unwrap().id, ids[0]);
    assert_eq!(first.count_requests(), 1);
    assert_eq!(receipts.next().unwrap().unwrap().id, ids[1]);
    assert!(receipts.next().is_none());
    assert_eq!(second.get_requests()[0].target, "/v1/receipts?writer=ci&cursor=cursor-1");
}

#[test]
fn interrupted_export_ends_with_an_error() {
    for response in [MockResponse::new(200, &[], "one\ntwo\n").truncate_by(4), MockResponse::new(200, &[], "one\ntw")] {
        let server = MockServer::start([response]);
        let client = build_client(&[&server.url]);
        let lines: Vec<_> = client.export_receipts(&build_options(), &ExportFormat::JsonLines).collect();
        assert!(matches!(&lines[..], [Ok(line), Err(Error::Truncated { .. })] if line == "one"), "{lines:?}");
    }
}

#[test]
fn bundle_header_carries_the_callers_query() {
    let bundle = read_fixture("receipts.bundle");
    let server = MockServer::start([MockResponse::new(200, &[], &bundle)]);
    let lines: Vec<_> = build_client(&[&server.url]).export_bundle(&build_options()).map(Result::unwrap).collect();
    assert_eq!(serde_json::from_str::<BundleHeader>(&lines[0]).unwrap().query, build_options().query);
    assert!(lines[1..].iter().eq(bundle.lines().skip(1)));
}

#[test]
fn tail_resumes_after_the_last_complete_event_until_a_permanent_error() {
    let server = MockServer::start([
        MockResponse::new(200, &[], "event: receipt\nid: 1\ndata: one\n\nevent: receipt\nid: 2\ndata: two\n"),
        MockResponse::LOST,
        MockResponse::new(200, &[], "event: receipt\nid: 2\ndata: two\n\n"),
        MockResponse::from_problem(401, "unauthenticated", &[]),
    ]);
    let mut events = build_client(&[&server.url]).with_retry_policy(RetryPolicy::NONE).tail_receipts(&build_options());
    assert!(matches!(events.next(), Some(Ok(TailEvent::Receipt(row))) if row.as_json() == "one"));
    assert!(matches!(events.next(), Some(Ok(TailEvent::ReconnectFailed(_)))));
    assert!(matches!(events.next(), Some(Ok(TailEvent::Receipt(row))) if row.as_json() == "two"));
    assert_eq!(events.next().unwrap().unwrap_err().kind(), ErrorKind::Refused);
    assert!(events.next().is_none());

    let requests = server.get_requests();
    let cursors: Vec<_> = requests.iter().map(|sent| sent.headers.get("last-event-id").map(String::as_str)).collect();
    assert_eq!(cursors, [None, Some("1"), Some("1"), Some("2")]);
}
