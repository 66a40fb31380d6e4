//! A scripted HTTP server, and the clients and data that the tests share.

use std::{
    collections::HashMap,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpListener,
    path::Path,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use counterfoil_client::{Client, ClientBuilder, RetryPolicy, blocking};
use counterfoil_verify::{Policy, SigningKey, shard::Capability};
use serde_json::{Value, json};
use tokio::net::TcpSocket;

pub const TOKEN: &str = "cft_test-token";
pub const FAST_RETRIES: RetryPolicy =
    RetryPolicy { max_retries: 3, initial_delay: Duration::from_millis(1), max_delay: Duration::from_secs(2) };

#[derive(Debug, Clone)]
pub struct RecordedRequest {
    /// The path and the query string.
    pub target: String,
    /// Keyed by lowercase name.
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

/// The bytes that the server writes before it closes the connection.
#[derive(Clone)]
pub struct MockResponse(Vec<u8>);

impl MockResponse {
    /// No response: the request was received, and its response is lost.
    pub const LOST: Self = Self(Vec::new());

    pub fn new(status: u16, headers: &[&str], body: impl AsRef<[u8]>) -> Self {
        let body = body.as_ref();
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let head =
            format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
        Self([head.as_bytes(), body].concat())
    }

    pub fn from_json(body: Value) -> Self {
        Self::new(200, &[], body.to_string())
    }

    pub fn from_problem(status: u16, code: &str, headers: &[&str]) -> Self {
        Self::new(status, headers, build_problem(status, code).to_string())
    }

    /// The same response, with the connection closed `byte_count` bytes before its end.
    pub fn truncate_by(mut self, byte_count: usize) -> Self {
        self.0.truncate(self.0.len() - byte_count);
        self
    }
}

pub struct MockServer {
    pub url: String,
    requests: Arc<Mutex<Vec<RecordedRequest>>>,
}

impl MockServer {
    /// Sends `responses` in order, and repeats the last one.
    pub fn start(responses: impl Into<Vec<MockResponse>>) -> Self {
        let mut responses = responses.into();
        Self::start_with_handler(move |_| if responses.len() > 1 { responses.remove(0) } else { responses[0].clone() })
    }

    /// Serves one request on each connection, one connection at a time.
    pub fn start_with_handler(mut handler: impl FnMut(&RecordedRequest) -> MockResponse + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Ok(request) = read_request(&stream) else { continue };
                requests.lock().unwrap().push(request.clone());
                // The client may have stopped reading.
                let _ = stream.write_all(&handler(&request).0);
            }
        });
        server
    }

    pub fn get_requests(&self) -> Vec<RecordedRequest> {
        self.requests.lock().unwrap().clone()
    }

    pub fn count_requests(&self) -> usize {
        self.requests.lock().unwrap().len()
    }
}

pub fn read_request(stream: impl Read) -> io::Result<RecordedRequest> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let target = head.first().and_then(|line| line.split(' ').nth(1)).ok_or(io::ErrorKind::UnexpectedEof)?;
    let headers: HashMap<_, _> = head
        .iter()
        .filter_map(|line| line.split_once(": "))
        .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        .collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body)?;
    Ok(RecordedRequest { target: target.into(), headers, body })
}

/// A loopback port that refuses connections. It is bound, so that no other process can listen on it.
pub struct ClosedPort {
    pub url: String,
    _socket: TcpSocket,
}

impl ClosedPort {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        Self { url: format!("http://{}", socket.local_addr().unwrap()), _socket: socket }
    }
}

/// A builder with a token and [`FAST_RETRIES`].
pub fn configure_client(urls: &[&str]) -> ClientBuilder {
    Client::builder(&urls.join(",")).token(TOKEN).retry_policy(FAST_RETRIES)
}

pub fn build_client(urls: &[&str]) -> blocking::Client {
    configure_client(urls).build_blocking().unwrap()
}

pub fn build_problem(status: u16, code: &str) -> Value {
    json!({"type": "about:blank", "title": "Error", "status": status, "code": code, "detail": "a scripted error"})
}

/// Reads a file that release 0.1.0 wrote.
pub fn read_fixture(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/0.1.0").join(name)).unwrap()
}

pub fn load_policy() -> Policy {
    read_fixture("trust.policy").parse().unwrap()
}

pub fn load_requester_key() -> SigningKey {
    SigningKey::from_secret_text(&read_fixture("replica/requester.key")).unwrap()
}

pub fn load_capability() -> Capability {
    read_fixture("proofs/capability.tlog-proof").parse().unwrap()
}

/// The attempt id of the fixture's redemption.
pub const FIXTURE_ATTEMPT: &str = "first";

/// The response to [`FIXTURE_ATTEMPT`].
pub fn build_redeem_response() -> MockResponse {
    MockResponse::from_json(json!({"proof": read_fixture("proofs/redemption.tlog-proof"), "repeat": false}))
}

/// Redeems the fixture's capability.
pub fn redeem_fixture(
    client: &blocking::Client,
    attempt: &str,
) -> counterfoil_client::Result<counterfoil_client::Redeemed> {
    let capability = load_capability();
    client.redeem(&load_requester_key(), &capability, capability.grant().request, attempt)
}
