//! Limits on responses, and the classification of errors.

use std::io::Write;

use counterfoil_client::{Client, Error, ErrorKind, ExportFormat, QueryOptions, RetryPolicy};
use flate2::{Compression, write::GzEncoder};

use crate::mock::{MockResponse, MockServer, build_client, configure_client};

#[test]
fn body_over_the_limit_is_an_error_even_if_compressed() {
    const LIMIT: usize = 1000;
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&[b'x'; LIMIT + 1]).unwrap();
    let server = MockServer::start([
        MockResponse::new(200, &[], [b'x'; LIMIT]),
        MockResponse::new(200, &[], [b'x'; LIMIT + 1]),
        MockResponse::new(200, &["content-encoding: gzip"], encoder.finish().unwrap()),
    ]);
    let client = configure_client(&[&server.url]).max_response_bytes(LIMIT).build_blocking().unwrap();
    assert_eq!(client.get_file("exact").unwrap().unwrap().len(), LIMIT);
    for path in ["plain", "compressed"] {
        assert!(matches!(client.get_file(path), Err(Error::ResponseTooLarge { limit: LIMIT, .. })), "{path}");
    }
}

#[test]
fn streamed_line_over_the_limit_is_an_error() {
    let server = MockServer::start([MockResponse::new(200, &[], "x".repeat((16 << 20) + 1) + "\n")]);
    let mut lines = build_client(&[&server.url]).export_receipts(&QueryOptions::default(), &ExportFormat::JsonLines);
    assert!(matches!(lines.next(), Some(Err(Error::ResponseTooLarge { .. }))));
}

#[test]
fn status_and_code_determine_the_error_kind() {
    let cases = [
        (400, "invalid_request", ErrorKind::InvalidInput),
        (401, "unauthenticated", ErrorKind::Refused),
        (404, "not_found", ErrorKind::NotFound),
        (408, "timeout", ErrorKind::Unavailable),
        (409, "spent", ErrorKind::Refused),
        (409, "quarantined", ErrorKind::VerificationFailed),
        (410, "erased", ErrorKind::NotFound),
        (413, "too_large", ErrorKind::InvalidInput),
        (429, "throttled", ErrorKind::Unavailable),
        (503, "from_a_later_release", ErrorKind::Unavailable),
    ];
    let server = MockServer::start(cases.map(|(status, code, _)| MockResponse::from_problem(status, code, &[])));
    let client = build_client(&[&server.url]).with_retry_policy(RetryPolicy::NONE);
    for (_, code, expected_kind) in cases {
        let error = client.get_status().unwrap_err();
        assert_eq!(error.to_code_string(), code);
        assert_eq!(error.kind(), expected_kind, "{code}");
    }
}

#[test]
fn missing_token_missing_file_and_foreign_body_are_distinguished() {
    let server = MockServer::start([
        MockResponse::from_problem(401, "unauthenticated", &[]),
        MockResponse::new(404, &[], "<html>"),
        MockResponse::new(200, &[], "<html>"),
    ]);
    let client = Client::builder(&server.url).build_blocking().unwrap();
    assert!(matches!(client.get_status(), Err(Error::TokenRequired { .. })));
    assert_eq!(client.get_file("checkpoint").unwrap(), None);
    assert!(matches!(client.get_status(), Err(Error::InvalidResponse { .. })));
}
