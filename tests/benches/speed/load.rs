//! Generates HTTP load. The closed-loop client is minimal and single-threaded, because it shares the CPU cores with the
//! server that it measures.

use std::{
    cell::RefCell,
    fmt,
    io::Write,
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use counterfoil_tests::{process::ReplicaProcess, receipts::ReceiptGenerator};
use memchr::memmem;
use parking_lot::Mutex;
use reqwest::Method;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::{JoinSet, LocalSet},
};

use crate::measure::measure_rate;

const BULK_CONNECTION_COUNT: usize = 2;
const INITIAL_BUFFER_BYTES: usize = 8192;
const HEADER_TERMINATOR: &[u8] = b"\r\n\r\n";
/// The end of `Content-Length: `. Servers differ in the case of the rest.
const CONTENT_LENGTH_SUFFIX: &[u8] = b"ength: ";

/// The number of the next receipt that is appended singly. It starts above the numbers that bulk appends use.
static NEXT_RECEIPT_NUMBER: AtomicU64 = AtomicU64::new(1 << 26);

pub struct LoadStats {
    pub requests_per_second: f64,
    pub median_latency: Duration,
    pub p99_latency: Duration,
}

/// Posts a new receipt in each request, on `connection_count` connections for `duration`.
pub fn post_receipts(
    endpoint: AppendEndpoint,
    generator: ReceiptGenerator,
    connection_count: usize,
    duration: Duration,
) -> LoadStats {
    let AppendEndpoint { url, path, token } = endpoint;
    let header = format!(
        "POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n",
        generator.0
    );
    send_for_duration(url, connection_count, duration, move |buffer| {
        buffer.extend_from_slice(header.as_bytes());
        generator.write_receipt(buffer, NEXT_RECEIPT_NUMBER.fetch_add(1, Ordering::Relaxed));
    })
}

/// A route that accepts one receipt in each request.
#[derive(Clone, Copy)]
pub struct AppendEndpoint<'a> {
    pub url: &'a str,
    pub path: &'a str,
    pub token: &'a str,
}

impl<'a> AppendEndpoint<'a> {
    pub fn from_replica(replica: &'a ReplicaProcess, path: &'a str) -> Self {
        Self { url: &replica.url, path, token: &replica.token }
    }
}

pub fn write_get_request(buffer: &mut Vec<u8>, path: fmt::Arguments, token: &str) {
    write!(buffer, "GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n")
        .expect("a write to a vector succeeds");
}

/// Keeps each connection busy for `duration` with the requests that `write_request` writes.
pub fn send_for_duration(
    url: &str,
    connection_count: usize,
    duration: Duration,
    mut write_request: impl FnMut(&mut Vec<u8>) + 'static,
) -> LoadStats {
    run_closed_loop(url, connection_count, move |buffer, elapsed| {
        buffer.clear();
        if elapsed < duration {
            write_request(buffer);
        }
    })
}

/// Sends each of `requests` once, last first. Also returns the response bodies, in the order of their arrival.
pub fn send_all(url: &str, connection_count: usize, mut requests: Vec<Vec<u8>>) -> (LoadStats, Vec<Vec<u8>>) {
    let bodies = Rc::new(RefCell::new(Vec::with_capacity(requests.len())));
    let shared_bodies = bodies.clone();
    let stats = run_closed_loop(url, connection_count, move |buffer, _| {
        if let Some(body_offset) = find_body_offset(buffer) {
            shared_bodies.borrow_mut().push(buffer[body_offset..].to_vec());
        }
        buffer.clear();
        if let Some(request) = requests.pop() {
            buffer.extend(request);
        }
    });
    (stats, bodies.take())
}

/// Sends one request at a time on each connection. Panics on any status but 200 or 201.
///
/// `prepare_request` receives a buffer that holds the connection's previous response, if any, and the elapsed time. It
/// replaces the contents with the next request, or clears the buffer to close the connection.
fn run_closed_loop(
    url: &str,
    connection_count: usize,
    prepare_request: impl FnMut(&mut Vec<u8>, Duration) + 'static,
) -> LoadStats {
    let prepare_request = Rc::new(RefCell::new(prepare_request));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().expect("start a tokio runtime");
    LocalSet::new().block_on(&runtime, async {
        let mut streams = Vec::new();
        for _ in 0..connection_count {
            streams.push(TcpStream::connect(url.trim_start_matches("http://")).await.expect("connect to the server"));
        }
        let start = Instant::now();
        let mut tasks = JoinSet::new();
        for stream in streams {
            tasks.spawn_local(run_connection(stream, start, prepare_request.clone()));
        }
        let mut latencies = tasks.join_all().await.concat();
        let elapsed = start.elapsed();
        latencies.sort();
        LoadStats {
            requests_per_second: latencies.len() as f64 / elapsed.as_secs_f64(),
            median_latency: latencies[latencies.len() / 2],
            p99_latency: latencies[latencies.len() * 99 / 100],
        }
    })
}

/// Returns the latency of each request, measured from the previous response.
async fn run_connection(
    mut stream: TcpStream,
    start: Instant,
    prepare_request: Rc<RefCell<impl FnMut(&mut Vec<u8>, Duration)>>,
) -> Vec<Duration> {
    let mut buffer = Vec::with_capacity(INITIAL_BUFFER_BYTES);
    let mut latencies = Vec::new();
    let mut request_start = Instant::now();
    loop {
        prepare_request.borrow_mut()(&mut buffer, request_start - start);
        if buffer.is_empty() {
            return latencies;
        }
        stream.write_all(&buffer).await.expect("send a request");
        read_response(&mut stream, &mut buffer).await;
        let response_time = Instant::now();
        latencies.push(response_time - request_start);
        request_start = response_time;
    }
}

/// Replaces the contents of `response` with one whole response.
async fn read_response(stream: &mut TcpStream, response: &mut Vec<u8>) {
    response.clear();
    let mut total_length = None;
    while total_length.is_none_or(|length| response.len() < length) {
        let byte_count = stream.read_buf(response).await.expect("read a response");
        assert!(byte_count > 0, "the server closed the connection");
        total_length = total_length.or_else(|| parse_total_length(response));
    }
    let is_success = response.starts_with(b"HTTP/1.1 200") || response.starts_with(b"HTTP/1.1 201");
    assert!(is_success, "unexpected response: {}", String::from_utf8_lossy(response));
}

/// Returns the length of the header and the body together, or `None` if the header is incomplete.
fn parse_total_length(response: &[u8]) -> Option<usize> {
    let body_offset = find_body_offset(response)?;
    let value_offset = memmem::find(response, CONTENT_LENGTH_SUFFIX)? + CONTENT_LENGTH_SUFFIX.len();
    let digits = response[value_offset..].iter().take_while(|byte| byte.is_ascii_digit());
    let body_length = digits.fold(0, |length, digit| length * 10 + usize::from(digit - b'0'));
    Some(body_offset + body_length)
}

fn find_body_offset(response: &[u8]) -> Option<usize> {
    Some(memmem::find(response, HEADER_TERMINATOR)? + HEADER_TERMINATOR.len())
}

/// Appends the receipts `0..receipt_count` as JSON Lines, generating each batch as it is sent. Returns the receipts per
/// second.
pub fn append_in_bulk(replica: &ReplicaProcess, generator: ReceiptGenerator, receipt_count: u64) -> f64 {
    let batches = Mutex::new(generator.split_into_batches(receipt_count));
    let take_batch = || batches.lock().next();
    let send_batches = || {
        while let Some(numbers) = take_batch() {
            let request = replica
                .build_request(Method::POST, "/v1/receipts")
                .header("content-type", "application/x-ndjson")
                .body(generator.generate_lines(numbers.clone()));
            let response = request.send().and_then(|response| response.bytes()).expect("append a batch");
            assert_eq!(memmem::find_iter(&response, br#""duplicate":false"#).count(), numbers.count());
        }
    };
    measure_rate(receipt_count, || {
        thread::scope(|scope| {
            for _ in 0..BULK_CONNECTION_COUNT {
                scope.spawn(send_batches);
            }
        })
    })
}
