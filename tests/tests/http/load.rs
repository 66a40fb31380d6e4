//! Many concurrent clients at each limit, with a bound on the replica's peak memory.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

use counterfoil_api::ErrorCode;
use counterfoil_tests::{process::read_process_memory_kib, wait_until};
use reqwest::Method;
use serde_json::json;

use crate::support::{
    GZIP_HEADERS, JSON, JSON_LINES, MIB, RawResponse, SingleReplica, build_numbered_lines, compress_gzip, expect_json,
    expect_problem, finish_request,
};

const MIN_OPEN_FILE_LIMIT: u64 = 16_000;

/// Raises the limit on open files, and starts a replica that inherits it.
fn start_replica() -> SingleReplica {
    let limit = rlimit::increase_nofile_limit(1 << 16).unwrap();
    assert!(limit > MIN_OPEN_FILE_LIMIT, "the open file limit is {limit}, expected over {MIN_OPEN_FILE_LIMIT}");
    SingleReplica::start(&[])
}

/// Opens a connection, and sends as much of `bytes` as the replica accepts.
fn connect_and_send(replica: &SingleReplica, bytes: &[u8]) -> TcpStream {
    let mut stream = replica.open_connection();
    // Without this, thousands of closed connections would keep their ports in TIME_WAIT while later tests run.
    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
    let _ = stream.write_all(bytes);
    stream
}

fn open_connections(replica: &SingleReplica, connection_count: usize, bytes: &[u8]) -> Vec<TcpStream> {
    (0..connection_count).map(|_| connect_and_send(replica, bytes)).collect()
}

/// Asserts that a small append succeeds, and that the replica's peak memory is at most `limit_megabytes`.
///
/// The append uses a new connection, so the replica accepts it after all those that the test has opened.
#[track_caller]
fn assert_available_within_memory(replica: &SingleReplica, limit_megabytes: u64) {
    let stream = connect_and_send(replica, &replica.format_post_head(JSON, 2, &[]));
    let response = finish_request(stream, b"{}");
    // The status is 200 if an earlier call appended the same receipt.
    assert!(matches!(response.parse_status(), 200 | 201), "{}", response.text);
    let peak_megabytes = read_process_memory_kib(replica.pid(), "VmHWM") / 1000;
    println!("peak memory: {peak_megabytes} MB, limit: {limit_megabytes} MB");
    assert!(peak_megabytes <= limit_megabytes);
}

/// Reads a response up to the end of its status code, and returns that code.
#[track_caller]
fn read_status(mut stream: &TcpStream) -> u16 {
    let mut prefix = [0; "HTTP/1.1 200".len()];
    stream.read_exact(&mut prefix).unwrap();
    RawResponse { text: String::from_utf8_lossy(&prefix).into() }.parse_status()
}

#[test]
fn ten_thousand_idle_connections_use_bounded_memory_and_stay_open() {
    let replica = start_replica();
    let idle_connections = open_connections(&replica, 10_000, b"");
    assert_available_within_memory(&replica, 160);
    for mut stream in &idle_connections {
        stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    }
    for stream in &idle_connections {
        assert_eq!(read_status(stream), 200);
    }
    assert_available_within_memory(&replica, 420);
}

#[test]
fn unterminated_long_headers_use_bounded_memory() {
    let replica = start_replica();
    let unterminated_head = format!("GET /healthz HTTP/1.1\r\nX: {}", "x".repeat(120_000));
    let stalled_connections = open_connections(&replica, 2000, unterminated_head.as_bytes());
    assert_available_within_memory(&replica, 256);

    drop(stalled_connections);
    let large_receipt = json!({"a": "x".repeat(500_000)});
    wait_until("a large append to succeed", || {
        let result = replica.build_request(Method::POST, "/v1/receipts").json(&large_receipt).send();
        result.is_ok_and(|response| response.status().is_success())
    });
}

#[test]
fn stalled_bodies_use_bounded_memory_and_time_out() {
    let replica = start_replica();
    let mut stalled_connections = Vec::new();
    for (content_type, content_length) in [(JSON, MIB), (JSON_LINES, 64 * MIB)] {
        let mut partial_request = replica.format_post_head(content_type, content_length, &[]);
        partial_request.push(b'{');
        stalled_connections.extend(open_connections(&replica, 500, &partial_request));
    }
    let partial_gzip_request = [replica.format_post_head(JSON, MIB, GZIP_HEADERS), compress_gzip(b"{}")].concat();
    let _gzip_connections = open_connections(&replica, 2000, &partial_gzip_request);
    assert_available_within_memory(&replica, 256);
    for stream in &stalled_connections {
        assert_eq!(read_status(stream), 408);
    }
}

#[test]
fn concurrent_gzip_bombs_are_all_rejected() {
    let replica = start_replica();
    let gzip_bomb = compress_gzip(&vec![b' '; MIB]).repeat(512);
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                // A request reaches either its own size limit or the shared memory budget first.
                let response = replica.post_raw(JSON_LINES, GZIP_HEADERS, &gzip_bomb);
                match response.parse_status() {
                    503 => response.assert_problem(503, ErrorCode::Overloaded),
                    _ => response.assert_problem(413, ErrorCode::TooLarge),
                }
            });
        }
    });
    assert_available_within_memory(&replica, 384);
}

#[test]
fn unread_responses_use_bounded_memory() {
    let replica = start_replica();
    let padding = "x".repeat(MIB - 100);
    replica.append_receipts((0..8).map(|number| json!({"n": number, "a": padding})));
    let request = format!("GET /v1/receipts HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {}\r\n\r\n", replica.token);
    let mut unread_connections = Vec::new();
    let mut statuses = Vec::new();
    for _ in 0..48 {
        let stream = connect_and_send(&replica, request.as_bytes());
        statuses.push(read_status(&stream));
        unread_connections.push(stream);
    }
    assert_eq!(statuses.first(), Some(&200));
    assert_eq!(statuses.last(), Some(&503));
    assert_available_within_memory(&replica, 256);

    // Responses to writes have their own budget, which slow readers cannot exhaust.
    let response = replica.post_receipts("?proof=true", JSON, json!({"a": padding}).to_string());
    assert!(expect_json(response, 201)["proof"].is_string());

    drop(unread_connections);
    wait_until("a search to succeed", || replica.http_get("/v1/receipts").status() == 200);
}

#[test]
fn request_is_limited_to_one_million_receipts() {
    const MAX_RECEIPT_COUNT: usize = 1_000_000;
    let replica = start_replica();
    let response = replica.post_receipts("", JSON_LINES, build_numbered_lines(MAX_RECEIPT_COUNT + 1));
    expect_problem(response, 413, ErrorCode::TooLarge);

    let response = replica.post_raw(JSON_LINES, &[], build_numbered_lines(MAX_RECEIPT_COUNT).as_bytes());
    assert_eq!(response.text.matches("\n{\"id\"").count(), MAX_RECEIPT_COUNT);
    assert_available_within_memory(&replica, 320);
}
