//! Retries and failover, and the requests that must not be repeated.

use std::time::{Duration, Instant};

use counterfoil_api::{AccessScope, CaseEdit, ErrorCode, RotationRequest, TokenRequest};
use counterfoil_client::{Error, ErrorKind, MintOptions, Result, RetryPolicy, blocking};
use counterfoil_shard::signer::SignPayload;
use counterfoil_verify::Hash;
use serde_json::json;

use crate::mock::{
    ClosedPort, FAST_RETRIES, FIXTURE_ATTEMPT, MockResponse, MockServer, build_client, build_redeem_response,
    load_policy, load_requester_key, redeem_fixture,
};

fn build_ok_response() -> MockResponse {
    MockResponse::new(200, &[], "ok")
}

fn build_overloaded_response() -> MockResponse {
    MockResponse::from_problem(503, "overloaded", &[])
}

#[test]
fn read_is_retried_after_each_kind_of_transient_failure() {
    let truncated = build_ok_response().truncate_by(1);
    for failure in [MockResponse::LOST, truncated, build_overloaded_response(), MockResponse::new(429, &[], "")] {
        let server = MockServer::start([failure, build_ok_response()]);
        build_client(&[&server.url]).check_health().unwrap();
        assert_eq!(server.count_requests(), 2);
    }
}

#[test]
fn retries_stop_at_the_limit_of_the_policy() {
    for (policy, expected_count) in [(FAST_RETRIES, 4), (RetryPolicy::NONE, 1)] {
        let server = MockServer::start([build_overloaded_response()]);
        let error = build_client(&[&server.url]).with_retry_policy(policy).check_health().unwrap_err();
        assert_eq!(error.code(), Some(&ErrorCode::Overloaded));
        assert_eq!(server.count_requests(), expected_count);
    }
}

#[test]
fn permanent_error_is_neither_retried_nor_failed_over() {
    let first = MockServer::start([MockResponse::from_problem(403, "forbidden", &[])]);
    let second = MockServer::start([build_ok_response()]);
    assert_eq!(build_client(&[&first.url, &second.url]).check_health().unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!([first.count_requests(), second.count_requests()], [1, 0]);
}

#[test]
fn retry_after_delays_the_retry_or_ends_the_call() {
    let server = MockServer::start([MockResponse::new(503, &["retry-after: 1"], ""), build_ok_response()]);
    let start = Instant::now();
    build_client(&[&server.url]).check_health().unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));

    let server = MockServer::start([MockResponse::new(503, &["retry-after: 3600"], ""), build_ok_response()]);
    assert!(build_client(&[&server.url]).check_health().unwrap_err().is_transient());
    assert_eq!(server.count_requests(), 1);
}

#[test]
fn silent_replica_times_out() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let client = build_client(&[&format!("http://{}", listener.local_addr().unwrap())]);
    let error = client.with_timeout(Duration::from_millis(20)).check_health().unwrap_err();
    assert!(matches!(error, Error::Timeout { .. }), "{error:?}");
}

#[test]
fn failover_needs_no_retries_and_stays_with_the_replica_that_works() {
    let closed = ClosedPort::reserve();
    let overloaded = MockServer::start([build_overloaded_response()]);
    let healthy = MockServer::start([build_ok_response()]);
    let client = build_client(&[&overloaded.url, &closed.url, &healthy.url]).with_retry_policy(RetryPolicy::NONE);
    client.check_health().unwrap();
    client.clone().check_health().unwrap();
    assert_eq!(client.url(), healthy.url);
    assert_eq!([overloaded.count_requests(), healthy.count_requests()], [1, 2]);
}

#[test]
fn throttled_request_does_not_fail_over() {
    let first = MockServer::start([MockResponse::from_problem(429, "throttled", &[]), build_ok_response()]);
    let second = MockServer::start([build_ok_response()]);
    build_client(&[&first.url, &second.url]).check_health().unwrap();
    assert_eq!([first.count_requests(), second.count_requests()], [2, 0]);
}

#[test]
fn pinned_client_and_key_rotation_do_not_fail_over() {
    let closed = ClosedPort::reserve();
    let healthy = MockServer::start([build_ok_response()]);
    let client = build_client(&[&closed.url, &healthy.url]);
    assert!(client.pin_replica().check_health().unwrap_err().is_unreachable());
    assert!(client.prepare_rotation(&RotationRequest { witness: false }).unwrap_err().is_unreachable());
    assert_eq!(healthy.count_requests(), 0);
}

type Call = fn(&blocking::Client) -> Result<()>;

const IDEMPOTENCY_KEY_CALLS: [Call; 3] = [
    |client| client.create_token(&TokenRequest { name: "ci".into(), scopes: vec![AccessScope::Read] }).map(drop),
    |client| client.open_case(&CaseEdit { title: Some("A title".into()), ..CaseEdit::default() }).map(drop),
    |client| client.edit_case("0123", &CaseEdit { note: Some("A note".into()), ..CaseEdit::default() }).map(drop),
];

/// A body that parses both as an issued token and as a case.
fn build_created_response() -> MockResponse {
    MockResponse::from_json(json!({
        "name": "ci", "token": "cft_new",
        "id": "0123", "title": "A title", "status": "open", "notes": [], "receipts": [], "history": [],
    }))
}

#[test]
fn idempotency_key_is_reused_by_retries_and_differs_between_calls() {
    for call in IDEMPOTENCY_KEY_CALLS {
        let server = MockServer::start([MockResponse::LOST, build_overloaded_response(), build_created_response()]);
        let client = build_client(&[&server.url]);
        call(&client).unwrap();
        call(&client).unwrap();
        let keys: Vec<_> = server.get_requests().iter().map(|sent| sent.headers["idempotency-key"].clone()).collect();
        assert_eq!(keys.len(), 4);
        assert!(keys.iter().all(|key| key.len() == 32 && key.bytes().all(|byte| byte.is_ascii_hexdigit())));
        assert!(keys[0] == keys[1] && keys[1] == keys[2] && keys[2] != keys[3], "{keys:?}");
    }
}

#[test]
fn idempotency_key_fails_over_only_until_a_replica_may_have_received_it() {
    for call in IDEMPOTENCY_KEY_CALLS {
        let closed = ClosedPort::reserve();
        let silent = MockServer::start([MockResponse::LOST]);
        let healthy = MockServer::start([build_created_response()]);
        let error = call(&build_client(&[&closed.url, &silent.url, &healthy.url])).unwrap_err();
        assert!(matches!(&error, Error::Unreachable { url, .. } if *url == silent.url), "{error:?}");
        assert_eq!([silent.count_requests(), healthy.count_requests()], [4, 0]);
    }
}

#[test]
fn mint_and_sign_requests_are_sent_once() {
    let calls: [Call; 3] = [
        |client| client.mint(&load_requester_key(), &MintOptions::new(Hash::default())).map(drop),
        |client| client.clone().batching().mint(&load_requester_key(), &MintOptions::new(Hash::default())).map(drop),
        |client| {
            client.sign(&load_requester_key(), ["main", "ci"], None, SignPayload::Digest(Hash::default())).map(drop)
        },
    ];
    for call in calls {
        for failure in [MockResponse::LOST, build_overloaded_response(), MockResponse::new(429, &[], "")] {
            let closed = ClosedPort::reserve();
            let first = MockServer::start([failure.clone()]);
            let second = MockServer::start([failure]);
            let client = build_client(&[&closed.url, &first.url, &second.url]).with_policy(load_policy());
            assert!(call(&client).unwrap_err().is_transient());
            assert_eq!([first.count_requests(), second.count_requests()], [1, 0]);
        }
    }
}

#[test]
fn redemption_with_a_lost_response_repeats_the_same_attempt() {
    let server = MockServer::start([MockResponse::LOST, build_redeem_response()]);
    redeem_fixture(&build_client(&[&server.url]).with_policy(load_policy()), FIXTURE_ATTEMPT).unwrap();
    let requests = server.get_requests();
    assert_eq!(requests.len(), 2);
    assert_eq!(requests[0].body, requests[1].body);
}

#[test]
fn redemption_with_an_error_response_tries_each_replica_once() {
    let servers = [(); 2].map(|()| MockServer::start([MockResponse::from_problem(503, "no_majority", &[])]));
    let client = build_client(&[&servers[0].url, &servers[1].url]).with_policy(load_policy());
    assert_eq!(redeem_fixture(&client, FIXTURE_ATTEMPT).unwrap_err().code(), Some(&ErrorCode::NoMajority));
    assert_eq!(servers.map(|server| server.count_requests()), [1, 1]);
}

#[test]
fn revocation_with_a_lost_response_is_not_reported_as_not_found() {
    let server = MockServer::start([MockResponse::LOST, MockResponse::from_problem(404, "not_found", &[])]);
    let client = build_client(&[&server.url]);
    assert_eq!(client.revoke_tokens("ci").unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(client.revoke_tokens("ci").unwrap_err().kind(), ErrorKind::NotFound);
}
