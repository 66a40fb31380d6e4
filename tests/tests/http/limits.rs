//! Limits on the size and nesting depth of receipts, and on the memory of requests in progress.

use std::io::Write;

use counterfoil_api::ErrorCode;
use counterfoil_tests::wait_for;
use serde_json::json;

use crate::support::{
    GZIP_HEADERS, JSON, JSON_LINES, MIB, SingleReplica, assert_detail_contains, compress_gzip, expect_json,
    expect_json_lines, expect_problem, finish_request, parse_proof,
};

/// Returns a receipt of exactly `byte_count` bytes.
fn build_receipt(byte_count: usize) -> String {
    let padding = "x".repeat(byte_count - r#"{"a":""}"#.len());
    format!(r#"{{"a":"{padding}"}}"#)
}

/// Returns `line_count` small receipts as JSON Lines, each padded with spaces to exactly 1 MiB.
fn build_padded_lines(line_count: usize) -> Vec<u8> {
    let mut body = Vec::new();
    for number in 1..=line_count {
        write!(body, "\n{{\"n\":{number}}}").unwrap();
        body.resize(number * MIB, b' ');
    }
    body
}

#[test]
fn receipt_size_is_limited_to_one_mebibyte() {
    let replica = SingleReplica::start(&[]);
    let result = expect_json(replica.post_receipts("?proof=true&wait=quorum", JSON, build_receipt(MIB) + "\n"), 201);
    assert_eq!(replica.read_policy().verify(&parse_proof(&result)).unwrap().body().unwrap().len(), MIB);
    let bulk_results = expect_json_lines(replica.post_receipts("", JSON_LINES, build_receipt(MIB)));
    assert_eq!(bulk_results[0]["id"], result["id"]);

    expect_problem(replica.post_receipts("", JSON, build_receipt(MIB + 1)), 413, ErrorCode::TooLarge);
    let response = replica.post_receipts("", JSON_LINES, format!("{{}}\n{}", build_receipt(MIB + 1)));
    assert_eq!(expect_problem(response, 413, ErrorCode::TooLarge)["line"], 2);
    // The Content-Length header alone causes the rejection.
    finish_request(replica.begin_post(JSON, 2 * MIB, &[]), b"").assert_problem(413, ErrorCode::TooLarge);
}

#[test]
fn receipt_depth_is_limited_to_64_levels() {
    let replica = SingleReplica::start(&[]);
    for (opening, closing) in [("[", "]"), (r#"{"a":"#, "}")] {
        let build_nested_receipt =
            |depth: usize| format!(r#"{{"a":{}1{}}}"#, opening.repeat(depth - 1), closing.repeat(depth - 1));
        let result = expect_json(replica.post_receipts("", JSON, build_nested_receipt(64)), 201);
        let id = result["id"].as_str().unwrap();
        let fetched_body = replica.http_get(&format!("/v1/receipts/{id}")).text().unwrap();
        assert!(fetched_body.contains(&build_nested_receipt(64)));
        for depth in [65, 100_000] {
            let response = replica.post_receipts("", JSON, build_nested_receipt(depth));
            assert_detail_contains(&expect_problem(response, 400, ErrorCode::InvalidReceipt), "64");
        }
    }
}

#[test]
fn decompressed_request_size_is_limited_to_64_mebibytes() {
    let replica = SingleReplica::start(&[]);
    let initial_size = replica.get_feed_size();
    let body_at_limit = compress_gzip(&build_padded_lines(64));
    finish_request(replica.begin_post(JSON_LINES, 64 * MIB + 1, &[]), b"").assert_problem(413, ErrorCode::TooLarge);
    let body_over_limit = [body_at_limit.clone(), compress_gzip(b" ")].concat();
    replica.post_raw(JSON_LINES, GZIP_HEADERS, &body_over_limit).assert_problem(413, ErrorCode::TooLarge);
    // About 0.5 MiB, which would decompress to 512 MiB.
    let gzip_bomb = body_at_limit.repeat(8);
    for content_type in [JSON, JSON_LINES] {
        replica.post_raw(content_type, GZIP_HEADERS, &gzip_bomb).assert_problem(413, ErrorCode::TooLarge);
    }
    let truncated_body = &body_at_limit[..body_at_limit.len() / 16];
    replica.post_raw(JSON_LINES, GZIP_HEADERS, truncated_body).assert_problem(400, ErrorCode::InvalidRequest);
    assert_eq!(replica.get_feed_size(), initial_size);

    replica.post_raw(JSON_LINES, GZIP_HEADERS, &body_at_limit).assert_status(200);
    assert_eq!(replica.get_feed_size(), initial_size + 64);
}

#[test]
fn overload_returns_503_with_retry_after_and_single_appends_succeed() {
    let replica = SingleReplica::start(&[]);
    // The memory budget fits only one of the two uploads. Neither completes, because its last byte is withheld.
    let body = compress_gzip(&build_padded_lines(48));
    let (body_prefix, last_byte) = body.split_at(body.len() - 1);
    let mut uploads: Vec<_> = (0..2).map(|_| replica.begin_post(JSON_LINES, body.len(), GZIP_HEADERS)).collect();
    for upload in &mut uploads {
        // The replica may close the rejected connection during this write.
        let _ = upload.write_all(body_prefix);
        upload.set_nonblocking(true).unwrap();
    }
    let rejected_index =
        wait_for("a response to one upload", || uploads.iter().position(|upload| upload.peek(&mut [0]).is_ok()));
    for upload in &uploads {
        upload.set_nonblocking(false).unwrap();
    }
    let rejected_upload = uploads.remove(rejected_index);
    let pending_upload = uploads.remove(0);

    let response = finish_request(rejected_upload, b"");
    response.assert_problem(503, ErrorCode::Overloaded);
    assert!(response.text.contains("retry-after: 1\r\n"), "{}", response.text);
    replica.append_receipt(&json!({"small": true}));

    finish_request(pending_upload, last_byte);
    replica.post_raw(JSON_LINES, GZIP_HEADERS, &body).assert_status(200);
}
