//! `Idempotency-Key` on token issuance, case creation and case edits.

use std::sync::{Arc, mpsc};

use counterfoil_api::IDEMPOTENCY_KEY_HEADER;
use counterfoil_log::ReplicaOptions;
use futures_util::future::join_all;
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{JsonResponse, TEST_TIMEOUT, TestReplica, send_request, wait_until};

const CONCURRENT_RETRY_COUNT: usize = 16;

fn build_token_request() -> Value {
    json!({"name": "ci", "scopes": ["read", "write"]})
}

impl TestReplica {
    fn build_post(&self, token: &str, path: &str, body: &Value) -> RequestBuilder {
        self.build_request(Method::POST, path).bearer_auth(token).json(body)
    }

    async fn post_with_key(&self, path: &str, key: &str, body: &Value) -> JsonResponse {
        send_request(self.build_post(&self.admin_token, path, body).header(IDEMPOTENCY_KEY_HEADER, key)).await
    }

    /// Creates a case without a key, and returns its path.
    async fn create_case(&self) -> String {
        let response = send_request(self.build_post(&self.admin_token, "/v1/cases", &json!({"title": "Audit"}))).await;
        format!("/v1/cases/{}", response.body["id"].as_str().unwrap())
    }

    /// Returns one request for each route that takes a key, as its path, key and body.
    async fn prepare_requests(&self) -> [(String, &'static str, Value); 3] {
        [
            ("/v1/tokens".into(), "token-key", build_token_request()),
            ("/v1/cases".into(), "create-key", json!({"title": "Refunds"})),
            (self.create_case().await, "edit-key", json!({"note": "Checked"})),
        ]
    }

    fn count_entries(&self) -> u64 {
        self.server.replica().list_own_feeds().iter().map(|feed| feed.size()).sum()
    }

    async fn get_status_with_token(&self, token: &Value) -> StatusCode {
        send_request(self.build_request(Method::GET, "/v1/status").bearer_auth(token.as_str().unwrap())).await.status
    }
}

#[track_caller]
fn assert_conflict(response: &JsonResponse) {
    assert_eq!(response.status, StatusCode::UNPROCESSABLE_ENTITY, "{response:?}");
    assert_eq!(response.body["code"], "idempotency_conflict");
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_retries_log_one_entry_and_get_the_same_response() {
    let replica = TestReplica::start().await;
    for (path, key, body) in replica.prepare_requests().await {
        let entry_count = replica.count_entries();
        let responses = join_all((0..CONCURRENT_RETRY_COUNT).map(|_| replica.post_with_key(&path, key, &body))).await;
        assert!(responses[0].status.is_success(), "{responses:?}");
        assert_eq!(replica.count_entries(), entry_count + 1, "{path}");
        assert!(responses.iter().all(|response| *response == responses[0]), "{responses:?}");
    }
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_after_a_restart_logs_nothing_and_gets_the_same_response() {
    let replica = TestReplica::start().await;
    let requests = replica.prepare_requests().await;
    let first_responses =
        join_all(requests.iter().map(|(path, key, body)| replica.post_with_key(path, key, body))).await;

    let replica = replica.restart().await;
    let entry_count = replica.count_entries();
    for ((path, key, body), first_response) in requests.iter().zip(&first_responses) {
        assert!(first_response.status.is_success(), "{first_response:?}");
        assert_eq!(replica.post_with_key(path, key, body).await, *first_response);
    }
    assert_eq!(replica.count_entries(), entry_count);
    assert_eq!(replica.get_status_with_token(&first_responses[0].body["token"]).await, StatusCode::OK);
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn key_reused_with_another_request_is_rejected() {
    let replica = TestReplica::start().await;
    let requests = replica.prepare_requests().await;
    for (path, key, body) in &requests {
        assert!(replica.post_with_key(path, key, body).await.status.is_success());
    }
    let (case_path, ..) = &requests[2];
    let other_case_path = replica.create_case().await;

    let entry_count = replica.count_entries();
    for (path, key, body) in [
        ("/v1/tokens", "token-key", json!({"name": "other", "scopes": ["read", "write"]})),
        ("/v1/tokens", "token-key", json!({"name": "ci", "scopes": ["admin"]})),
        ("/v1/cases", "create-key", json!({"title": "Other"})),
        ("/v1/cases", "edit-key", json!({"title": "Other"})),
        (case_path, "edit-key", json!({"note": "Other"})),
        (case_path, "create-key", json!({"title": "Refunds"})),
        (&other_case_path, "edit-key", json!({"note": "Checked"})),
    ] {
        assert_conflict(&replica.post_with_key(path, key, &body).await);
    }
    assert_eq!(replica.count_entries(), entry_count);
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_does_not_restore_a_revoked_token() {
    let replica = TestReplica::start().await;
    let issued = replica.post_with_key("/v1/tokens", "key", &build_token_request()).await;
    let revocation = replica.build_request(Method::DELETE, "/v1/tokens/ci").bearer_auth(&replica.admin_token);
    assert_eq!(send_request(revocation).await.body["revoked"], 1);

    let replica = replica.restart().await;
    let entry_count = replica.count_entries();
    assert_conflict(&replica.post_with_key("/v1/tokens", "key", &build_token_request()).await);
    assert_eq!(replica.count_entries(), entry_count);
    assert_eq!(replica.get_status_with_token(&issued.body["token"]).await, StatusCode::UNAUTHORIZED);
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn another_key_another_token_or_no_key_is_a_new_request() {
    let replica = TestReplica::start().await;
    // The second token has the same name, so only its secret distinguishes it.
    let issued = replica.post_with_key("/v1/tokens", "setup", &json!({"name": "admin", "scopes": ["admin"]})).await;
    let other_token = issued.body["token"].as_str().unwrap();
    for (path, key, body) in replica.prepare_requests().await {
        let entry_count = replica.count_entries();
        let requests = [
            replica.build_post(&replica.admin_token, &path, &body).header(IDEMPOTENCY_KEY_HEADER, key),
            replica.build_post(&replica.admin_token, &path, &body).header(IDEMPOTENCY_KEY_HEADER, format!("{key}-2")),
            replica.build_post(other_token, &path, &body).header(IDEMPOTENCY_KEY_HEADER, key),
            replica.build_post(&replica.admin_token, &path, &body),
            replica.build_post(&replica.admin_token, &path, &body),
        ];
        let responses = join_all(requests.map(send_request)).await;
        assert_eq!(replica.count_entries(), entry_count + 5, "{responses:?}");
    }
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn invalid_key_is_rejected_and_a_failed_request_does_not_use_its_key() {
    let replica = TestReplica::start().await;
    let longest_key = "k".repeat(64);
    for (path, _, body) in replica.prepare_requests().await {
        for keys in [vec![""], vec!["a b"], vec!["é"], vec![&format!("{longest_key}k")], vec!["a", "a"]] {
            let mut request = replica.build_post(&replica.admin_token, &path, &body);
            for key in &keys {
                request = request.header(IDEMPOTENCY_KEY_HEADER, key.as_bytes());
            }
            assert_eq!(send_request(request).await.body["code"], "invalid_request", "{path} {keys:?}");
        }
    }
    let rejected = replica.post_with_key("/v1/cases", &longest_key, &json!({"title": " "})).await;
    assert_eq!(rejected.status, StatusCode::BAD_REQUEST);
    let accepted = replica.post_with_key("/v1/cases", &longest_key, &json!({"title": "Audit"})).await;
    assert_eq!(accepted.status, StatusCode::CREATED);
    replica.stop().await;
}

/// Pauses a request inside its write, at the point where it reads the clock for its entry's time.
#[derive(Default)]
struct ClockBreakpoint {
    /// While this is set, the next request that reads the clock takes it, and blocks until its sender is dropped.
    resume_receiver: Mutex<Option<mpsc::Receiver<()>>>,
}

impl ClockBreakpoint {
    fn pause_if_armed(&self) {
        // Background jobs also read the clock, but on threads of their own.
        if tokio::runtime::Handle::try_current().is_err() {
            return;
        }
        let resume_receiver = self.resume_receiver.lock().take();
        if let Some(receiver) = resume_receiver {
            let _ = receiver.recv_timeout(TEST_TIMEOUT);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn first_attempt_finishes_after_its_client_disconnects() {
    let breakpoint = Arc::new(ClockBreakpoint::default());
    let clock = {
        let breakpoint = breakpoint.clone();
        move || {
            breakpoint.pause_if_armed();
            counterfoil_api::now()
        }
    };
    let replica = TestReplica::start_with_options(ReplicaOptions::new(clock)).await;
    let address = replica.server.url().strip_prefix("http://").unwrap();
    for (path, key, body) in replica.prepare_requests().await {
        let entry_count = replica.count_entries();
        let (resume_sender, resume_receiver) = mpsc::channel();
        *breakpoint.resume_receiver.lock() = Some(resume_receiver);
        let body_text = body.to_string();
        let request = format!(
            "POST {path} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {}\r\nIdempotency-Key: {key}\r\n\
             Content-Length: {}\r\n\r\n{body_text}",
            replica.admin_token,
            body_text.len()
        );
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        wait_until(async || breakpoint.resume_receiver.lock().is_none()).await;

        // The server drops the handler and closes the connection without a response.
        stream.shutdown().await.unwrap();
        assert_eq!(stream.read_to_end(&mut Vec::new()).await.unwrap(), 0);
        drop(resume_sender);
        wait_until(async || replica.count_entries() == entry_count + 1).await;

        assert!(replica.post_with_key(&path, key, &body).await.status.is_success());
        assert_eq!(replica.count_entries(), entry_count + 1, "{path}");
    }
    replica.stop().await;
}
