//! The single-replica fixture, raw HTTP requests, and assertions on responses.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    ops::{Deref, DerefMut},
    time::Duration,
};

use counterfoil_api::ErrorCode;
use counterfoil_log::{Replica, ReplicaOptions, disk::Dir};
use counterfoil_tests::process::ReplicaProcess;
use counterfoil_verify::{Policy, Proof};
use flate2::{Compression, write::GzEncoder};
use reqwest::{
    Method,
    blocking::{Body, Response},
};
use serde_json::Value;
use tempfile::TempDir;

pub const JSON: &str = "application/json";
pub const JSON_LINES: &str = "application/x-ndjson";
pub const GZIP_HEADERS: &[&str] = &["Content-Encoding: gzip"];
pub const MIB: usize = 1 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(90);

/// A replica process without peers. Its data directory is `replica` in `temp_directory`.
pub struct SingleReplica {
    process: ReplicaProcess,
    pub temp_directory: TempDir,
}

impl SingleReplica {
    pub fn start(flags: &[&str]) -> Self {
        let temp_directory = tempfile::tempdir().unwrap();
        let process = ReplicaProcess::start(&temp_directory.path().join("replica"), flags);
        Self { process, temp_directory }
    }

    /// Kills the process if it is running, and starts another with `flags` on a free port.
    pub fn restart_with_flags(&mut self, flags: &[&str]) {
        self.process.kill();
        self.process = ReplicaProcess::start(&self.data_directory, flags);
    }

    /// Opens the data directory in this process. The replica process must have exited.
    pub fn open_data_directory(&self) -> Replica {
        Replica::open(Dir::local(&self.data_directory), ReplicaOptions::new(counterfoil_api::now)).unwrap()
    }

    pub fn read_policy(&self) -> Policy {
        fs::read_to_string(self.policy_file()).unwrap().parse().unwrap()
    }

    pub fn get_feed_size(&self) -> u64 {
        self.get_status()["feeds"][0]["size"].as_u64().unwrap()
    }

    /// Creates a token with the comma-separated `scopes`, and returns its secret.
    pub fn create_token(&self, name: &str, scopes: &str) -> String {
        self.run_cli(["token", "create", name, "--scope", scopes]).expect_success().trim().into()
    }

    /// Sends `POST /v1/receipts`. `query` is empty or starts with `?`.
    pub fn post_receipts(&self, query: &str, content_type: &str, body: impl Into<Body>) -> Response {
        let request = self.build_request(Method::POST, &format!("/v1/receipts{query}"));
        request.header("content-type", content_type).body(body).send().unwrap()
    }

    /// The replica's `host:port`.
    pub fn address(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    /// Opens a TCP connection to the replica, with a read timeout.
    pub fn open_connection(&self) -> TcpStream {
        let stream = TcpStream::connect(self.address()).unwrap();
        stream.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        stream
    }

    /// Returns the request line and headers of a `POST /v1/receipts`.
    pub fn format_post_head(&self, content_type: &str, content_length: usize, extra_headers: &[&str]) -> Vec<u8> {
        let extra_lines: String = extra_headers.iter().map(|header| format!("{header}\r\n")).collect();
        let head = format!(
            "POST /v1/receipts HTTP/1.1\r\nHost: x\r\nConnection: close\r\nAuthorization: Bearer {}\r\n\
             Content-Type: {content_type}\r\nContent-Length: {content_length}\r\n{extra_lines}\r\n",
            self.token
        );
        head.into()
    }

    /// Sends the head of a `POST /v1/receipts`. The caller sends the body, usually with [`finish_request`].
    pub fn begin_post(&self, content_type: &str, content_length: usize, extra_headers: &[&str]) -> TcpStream {
        let mut stream = self.open_connection();
        stream.write_all(&self.format_post_head(content_type, content_length, extra_headers)).unwrap();
        stream
    }

    /// Sends a whole `POST /v1/receipts` over a raw connection.
    pub fn post_raw(&self, content_type: &str, extra_headers: &[&str], body: &[u8]) -> RawResponse {
        finish_request(self.begin_post(content_type, body.len(), extra_headers), body)
    }
}

impl Deref for SingleReplica {
    type Target = ReplicaProcess;

    fn deref(&self) -> &ReplicaProcess {
        &self.process
    }
}

impl DerefMut for SingleReplica {
    fn deref_mut(&mut self) -> &mut ReplicaProcess {
        &mut self.process
    }
}

/// An unparsed HTTP/1.1 response.
pub struct RawResponse {
    pub text: String,
}

impl RawResponse {
    #[track_caller]
    pub fn parse_status(&self) -> u16 {
        let status = self.text.strip_prefix("HTTP/1.1 ").and_then(|rest| rest.get(..3)?.parse().ok());
        status.unwrap_or_else(|| panic!("the response has no status line: {:?}", self.text))
    }

    #[track_caller]
    pub fn assert_status(&self, expected_status: u16) {
        assert_eq!(self.parse_status(), expected_status, "{}", self.text);
    }

    #[track_caller]
    pub fn assert_problem(&self, expected_status: u16, expected_code: ErrorCode) {
        self.assert_status(expected_status);
        assert!(self.text.contains(&format!(r#""code":"{expected_code}""#)), "{}", self.text);
    }
}

/// Sends `remaining_body`, and reads the response until the connection closes.
pub fn finish_request(mut stream: TcpStream, remaining_body: &[u8]) -> RawResponse {
    // A replica that rejects the request may reset the connection before the whole body is sent, so I/O errors are
    // ignored. The caller's assertion on the status detects a missing response.
    let _ = stream.write_all(remaining_body);
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    RawResponse { text: String::from_utf8_lossy(&bytes).into() }
}

pub fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Returns the receipts `{"n":0}`, `{"n":1}` and so on, as JSON Lines.
pub fn build_numbered_lines(line_count: usize) -> String {
    (0..line_count).map(|number| format!("{{\"n\":{number}}}\n")).collect()
}

/// Parses the `proof` field of an append result.
#[track_caller]
pub fn parse_proof(append_result: &Value) -> Proof {
    append_result["proof"].as_str().unwrap().parse().unwrap()
}

/// Asserts the status of `response`, and parses its body as JSON.
#[track_caller]
pub fn expect_json(response: Response, expected_status: u16) -> Value {
    let url = response.url().clone();
    let status = response.status();
    let body = response.text().unwrap();
    assert_eq!(status, expected_status, "{url}: {body}");
    serde_json::from_str(&body).unwrap()
}

/// Asserts that `response` has status 200, and parses its body as JSON Lines.
#[track_caller]
pub fn expect_json_lines(response: Response) -> Vec<Value> {
    assert_eq!(response.status(), 200);
    assert_eq!(response.headers()["content-type"], JSON_LINES);
    response.text().unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that `response` is an RFC 9457 problem document with the given status and code, and returns it.
#[track_caller]
pub fn expect_problem(response: Response, expected_status: u16, expected_code: ErrorCode) -> Value {
    let content_type = response.headers().get("content-type").cloned();
    let problem = expect_json(response, expected_status);
    assert_eq!(content_type.unwrap(), "application/problem+json");
    assert_eq!(problem["status"], expected_status, "{problem}");
    assert_eq!(problem["code"], expected_code.to_string(), "{problem}");
    for field in ["type", "title", "detail"] {
        assert!(problem[field].as_str().is_some_and(|text| !text.is_empty()), "{field} is empty in {problem}");
    }
    problem
}

/// Asserts that the `detail` of `problem` names `expected_value`.
#[track_caller]
pub fn assert_detail_contains(problem: &Value, expected_value: &str) {
    assert!(problem["detail"].as_str().unwrap().contains(expected_value), "{expected_value:?} is not in {problem}");
}
