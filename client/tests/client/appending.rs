//! Appends, and the request batcher.

use counterfoil_api::ErrorCode;
use counterfoil_client::{AppendOptions, Error, ReceiptBatch, ReceiptKind, RetryPolicy};
use counterfoil_verify::receipt;
use futures_util::future::join_all;
use serde_json::json;

use crate::mock::{
    FIXTURE_ATTEMPT, MockResponse, MockServer, RecordedRequest, build_client, build_problem, configure_client,
    load_capability, load_policy, load_requester_key, read_fixture,
};

const QUEUE_CAPACITY: usize = 4096;
const MAX_BATCH_RECEIPTS: usize = 128;

fn build_receipt(number: usize) -> Vec<u8> {
    json!({"number": number}).to_string().into()
}

/// Acknowledges each receipt of `request`, with its position in the request as its index.
fn acknowledge_receipts(request: &RecordedRequest, status: u16) -> MockResponse {
    let receipts = request.body.split(|byte| *byte == 0x1e).filter(|json| !json.is_empty());
    let lines = receipts.enumerate().map(|(index, json)| {
        json!({"id": receipt::id(json).unwrap(), "origin": "feed", "index": index, "duplicate": false}).to_string()
    });
    MockResponse::new(status, &[], lines.collect::<Vec<_>>().join("\n"))
}

#[test]
fn bulk_append_checks_each_acknowledgement() {
    let server = MockServer::start_with_handler(|request| acknowledge_receipts(request, 200));
    let client = build_client(&[&server.url]);
    let mut batch = ReceiptBatch::default();
    let ids = [0, 1].map(|number| batch.push(&build_receipt(number)).unwrap());
    let appended = client.append_batch(batch.clone(), AppendOptions::default()).unwrap();
    assert!(appended.receipts.iter().map(|receipt| receipt.id).eq(ids));
    assert!(!appended.is_quorum_missing);

    batch.push_with_id(ids[0], &build_receipt(2));
    assert!(matches!(client.append_batch(batch, AppendOptions::default()), Err(Error::InvalidResponse { .. })));
}

#[test]
fn append_that_lacks_the_requested_quorum_is_not_a_success() {
    let server = MockServer::start_with_handler(|request| acknowledge_receipts(request, 202));
    let client = build_client(&[&server.url]);
    let options = AppendOptions { kind: ReceiptKind::Decision, wait_for_quorum: true };
    let decision = br#"{"outcome": "allowed"}"#;
    assert!(matches!(client.append_receipt(decision, options), Err(Error::NoQuorum)));
    let (_, acknowledgement) = client.start_append_queue(options).submit_receipt(decision.into()).unwrap();
    assert!(matches!(client.block_on(acknowledgement), Err(Error::NoQuorum)));
    assert!(server.get_requests().iter().all(|sent| sent.target == "/v1/receipts?kind=decision&wait=quorum"));
}

// The following tests have a single-threaded runtime, so the batcher sends nothing until the test awaits.

#[tokio::test]
async fn queue_sends_valid_receipts_in_order_in_one_request_even_if_abandoned() {
    let server = MockServer::start_with_handler(|request| acknowledge_receipts(request, 200));
    let queue = configure_client(&[&server.url]).build().unwrap().start_append_queue(AppendOptions::default());
    drop(queue.submit_receipt(build_receipt(0)).unwrap());
    assert!(matches!(queue.submit_receipt(b"[]".into()), Err(Error::InvalidArgument { .. })));
    let pending = [1, 2].map(|number| queue.submit_receipt(build_receipt(number)).unwrap().1);
    let indexes: Vec<_> = join_all(pending).await.into_iter().map(|result| result.unwrap().index).collect();
    assert_eq!(indexes, [1, 2]);
    assert_eq!(server.count_requests(), 1);
}

#[tokio::test]
async fn queue_is_bounded_and_an_outage_fails_all_of_it_with_one_request() {
    let server = MockServer::start([MockResponse::LOST]);
    let client = configure_client(&[&server.url]).retry_policy(RetryPolicy::NONE).build().unwrap();
    let queue = client.start_append_queue(AppendOptions::default());
    let pending: Vec<_> =
        (0..QUEUE_CAPACITY).map(|number| queue.submit_receipt(build_receipt(number)).unwrap().1).collect();
    assert!(matches!(queue.submit_receipt(build_receipt(0)), Err(Error::QueueFull { .. })));
    assert!(join_all(pending).await.iter().all(|result| result.as_ref().is_err_and(Error::is_unreachable)));
    let requests = server.get_requests();
    assert_eq!(requests.len(), 1);
    assert_eq!(requests[0].body.iter().filter(|byte| **byte == 0x1e).count(), MAX_BATCH_RECEIPTS);
}

#[tokio::test]
async fn exhaustive_queue_sends_the_receipts_behind_an_outage() {
    let server = MockServer::start([MockResponse::LOST, MockResponse::LOST]);
    let client = configure_client(&[&server.url]).retry_policy(RetryPolicy::NONE).build().unwrap();
    let queue = client.start_exhaustive_append_queue(AppendOptions::default());
    join_all((0..=MAX_BATCH_RECEIPTS).map(|number| queue.submit_receipt(build_receipt(number)).unwrap().1)).await;
    assert_eq!(server.get_requests().len(), 2);
}

#[tokio::test]
async fn batched_redemptions_get_their_own_results_and_leave_a_replica_without_a_majority() {
    let no_majority = json!([{"status": 503, "body": build_problem(503, "no_majority")}]);
    let partitioned = MockServer::start([MockResponse::from_json(no_majority)]);
    let healthy = MockServer::start([MockResponse::from_json(json!([
        {"status": 201, "body": {"proof": read_fixture("proofs/redemption.tlog-proof"), "repeat": false}},
        {"status": 409, "body": build_problem(409, "spent")},
    ]))]);
    let client = configure_client(&[&partitioned.url, &healthy.url]).policy(load_policy()).build().unwrap().batching();
    let key = load_requester_key();
    let capability = load_capability();
    let redeem = |attempt| client.redeem(&key, &capability, capability.grant().request, attempt);

    assert_eq!(redeem(FIXTURE_ATTEMPT).await.unwrap_err().code(), Some(&ErrorCode::NoMajority));
    let (first, second) = tokio::join!(biased; redeem(FIXTURE_ATTEMPT), redeem("second"));
    assert_eq!(first.unwrap().request(), capability.grant().request);
    assert_eq!(second.unwrap_err().code(), Some(&ErrorCode::Spent));
    assert_eq!([partitioned.count_requests(), healthy.count_requests()], [1, 1]);
}
