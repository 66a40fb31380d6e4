//! Appending, fetching and proving receipts, and the replica's status and metrics.

use counterfoil_api::ErrorCode;
use counterfoil_verify::{Hash, Proof, VerifierKey, leaf::Time};
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    JSON, JSON_LINES, SingleReplica, assert_detail_contains, build_numbered_lines, expect_json, expect_json_lines,
    expect_problem, parse_proof,
};

#[test]
fn receipt_is_stored_once_and_returned_verbatim() {
    let replica = SingleReplica::start(&[]);
    let receipt = "{\"z\": 1.50,\n  \"a\": \"é\"}";
    let id = Hash::digest(r#"{"a":"é","z":1.5}"#);
    let index = replica.get_feed_size();
    let origin = replica.get_status()["feeds"][0]["origin"].take();

    let first_result = expect_json(replica.post_receipts("", JSON, format!(" {receipt}\r\n")), 201);
    assert_eq!(first_result, json!({"id": id, "origin": origin, "index": index, "duplicate": false}));
    let equivalent_receipt = r#"{"a":"\u00e9","z":15e-1}"#;
    let response = replica.post_receipts("", "Application/JSON; charset=utf-8", equivalent_receipt);
    assert_eq!(expect_json(response, 200), json!({"id": id, "origin": origin, "index": index, "duplicate": true}));

    let body = replica.http_get(&format!("/v1/receipts/{id}")).text().unwrap();
    assert!(body.contains(receipt), "{body}");
    let fetched: Value = serde_json::from_str(&body).unwrap();
    assert_eq!(fetched["id"], json!(id));
    let [placement] = fetched["placements"].as_array().unwrap().as_slice() else {
        panic!("expected one placement in {fetched}");
    };
    assert_eq!(placement["origin"], origin);
    assert_eq!(placement["index"], index);
    assert_eq!(placement["writer"], "admin");
    placement["time"].as_str().unwrap().parse::<Time>().unwrap();
}

#[test]
fn proofs_from_append_and_fetch_verify_under_the_initial_policy() {
    let replica = SingleReplica::start(&[]);
    let policy = replica.read_policy();
    let query = "?proof=true&wait=quorum";
    let single_result = expect_json(replica.post_receipts(query, JSON, r#"{"n":0}"#), 201);
    let bulk_results = expect_json_lines(replica.post_receipts(query, JSON_LINES, "{\"n\":1}\n{\"n\":0}\n"));
    assert_eq!(bulk_results.len(), 2);
    for result in bulk_results.iter().chain([&single_result]) {
        let id: Hash = result["id"].as_str().unwrap().parse().unwrap();
        let response = replica.http_get(&format!("/v1/receipts/{id}/proof"));
        assert_eq!(response.status(), 200);
        let fetched_proof = response.text().unwrap().parse().unwrap();
        for proof in [parse_proof(result), fetched_proof] {
            assert_eq!(policy.verify(&proof).unwrap().id(), Some(id));
        }
    }

    let path = format!("/v1/receipts/{}/proof?body=false", single_result["id"].as_str().unwrap());
    let proof_without_body: Proof = replica.http_get(&path).text().unwrap().parse().unwrap();
    let verified = policy.verify(&proof_without_body).unwrap();
    assert_eq!(verified.body(), None);
    verified.bind_receipt(br#"{"n":0}"#).unwrap();
}

#[test]
fn decision_requires_an_outcome_and_is_not_a_duplicate_of_a_receipt() {
    let replica = SingleReplica::start(&[]);
    for content_type in [JSON, JSON_LINES] {
        let response = replica.post_receipts("?kind=decision", content_type, r#"{"n":1}"#);
        assert_detail_contains(&expect_problem(response, 400, ErrorCode::InvalidReceipt), "outcome");
    }

    let body = r#"{"outcome":"approved"}"#;
    let receipt_result = expect_json(replica.post_receipts("", JSON, body), 201);
    let decision_result = expect_json(replica.post_receipts("?kind=decision&proof=true&wait=quorum", JSON, body), 201);
    let repeated_results = expect_json_lines(replica.post_receipts("?kind=decision", JSON_LINES, body));
    assert_eq!(repeated_results[0]["duplicate"], true);
    assert_eq!(replica.read_policy().verify(&parse_proof(&decision_result)).unwrap().stamp().kind, "decision");

    let id = receipt_result["id"].as_str().unwrap();
    let placements = &replica.get_json(&format!("/v1/receipts/{id}"))["placements"];
    assert_eq!(placements[0]["kind"], "receipt");
    assert_eq!(placements[1]["kind"], "decision");
}

#[test]
fn bulk_append_keeps_order_across_commits_and_detects_duplicates() {
    const UNIQUE_COUNT: u64 = 30_000;
    const LINE_COUNT: u64 = UNIQUE_COUNT + 2;
    let replica = SingleReplica::start(&[]);
    let first_index = replica.get_feed_size();
    let build_receipt = |line_index: u64| format!(r#"{{"n":{}}}"#, line_index % UNIQUE_COUNT);
    let body: String = (0..LINE_COUNT).map(|line_index| build_receipt(line_index) + "\r\n\n").collect();

    let results = expect_json_lines(replica.post_receipts("", JSON_LINES, format!("\u{feff}{body}")));
    assert_eq!(results.len() as u64, LINE_COUNT);
    for (line_index, result) in (0..).zip(results) {
        assert_eq!(result["id"], json!(Hash::digest(build_receipt(line_index))));
        assert_eq!(result["index"], first_index + line_index % UNIQUE_COUNT);
        assert_eq!(result["duplicate"], line_index >= UNIQUE_COUNT);
    }
    assert_eq!(replica.get_feed_size(), first_index + UNIQUE_COUNT);
    assert!(expect_json_lines(replica.post_receipts("", JSON_LINES, "\n")).is_empty());
}

#[test]
fn invalid_line_is_reported_by_number_and_nothing_is_logged() {
    let replica = SingleReplica::start(&[]);
    let initial_size = replica.get_feed_size();
    let invalid_lines: [&[u8]; _] = [b"{\"a\":", b"{\"a\":1,\"a\":2}", b"[1]", b"7", b"{} {}", b"{\"a\":\"\xff\"}"];
    for invalid_line in invalid_lines {
        let body = [b"{\"n\":1}\n\n{\"n\":2}\n", invalid_line, b"\n{\"n\":3}\n"].concat();
        let problem = expect_problem(replica.post_receipts("", JSON_LINES, body), 400, ErrorCode::InvalidReceipt);
        assert_eq!(problem["line"], 4);
        assert_detail_contains(&problem, "line 4");
        expect_problem(replica.post_receipts("", JSON, invalid_line), 400, ErrorCode::InvalidReceipt);
    }

    let long_body = build_numbered_lines(40_000) + "}";
    let problem = expect_problem(replica.post_receipts("", JSON_LINES, long_body), 400, ErrorCode::InvalidReceipt);
    assert_eq!(problem["line"], 40_001);
    assert_eq!(replica.get_feed_size(), initial_size);
}

#[test]
fn every_client_error_returns_a_problem_document() {
    let replica = SingleReplica::start(&[]);
    let known_id = replica.append_receipt(&json!({"n": 1}));
    let unknown_id = Hash::digest("absent");
    let missing_paths = [
        "/nowhere",
        &format!("/v1/receipts/{unknown_id}"),
        &format!("/v1/receipts/{unknown_id}/proof"),
        &format!("/feeds/{unknown_id}/checkpoint"),
    ];
    for path in missing_paths {
        expect_problem(replica.http_get(path), 404, ErrorCode::NotFound);
    }
    for path in ["/v1/receipts/abc", "/v1/receipts/%ff/proof", &format!("/v1/receipts/{known_id}/proof?bodi=false")] {
        expect_problem(replica.http_get(path), 400, ErrorCode::InvalidRequest);
    }
    for query in ["?wait=forever", "?kind=token", "?proof=maybe", "?wiat=quorum"] {
        expect_problem(replica.post_receipts(query, JSON, "{}"), 400, ErrorCode::InvalidRequest);
    }
    expect_problem(replica.post_receipts("", JSON, ""), 400, ErrorCode::InvalidReceipt);
    expect_problem(replica.post_receipts("", "text/plain", "{}"), 415, ErrorCode::UnsupportedMediaType);

    let post_with_encoding = |encoding| {
        let request = replica.build_request(Method::POST, "/v1/receipts").json(&json!({}));
        request.header("content-encoding", encoding).send().unwrap()
    };
    expect_problem(post_with_encoding("br"), 415, ErrorCode::UnsupportedMediaType);
    expect_problem(post_with_encoding("gzip"), 400, ErrorCode::InvalidRequest);

    let response = replica.build_request(Method::PUT, "/v1/receipts").send().unwrap();
    expect_problem(response, 405, ErrorCode::MethodNotAllowed);
    for body in [json!([]), json!({"name": "a", "scopes": []}), json!({"name": "a\nb", "scopes": ["read"]})] {
        let response = replica.build_request(Method::POST, "/v1/tokens").json(&body).send().unwrap();
        expect_problem(response, 400, ErrorCode::InvalidRequest);
    }
}

#[test]
fn status_health_and_metrics_reflect_the_feed() {
    let replica = SingleReplica::start(&[]);
    let initial_status = replica.get_status();
    replica.append_receipts([1, 2, 2].map(|number| json!({"n": number})));
    let status = replica.get_status();
    let feed = &status["feeds"][0];
    assert_ne!(status["superroot"], initial_status["superroot"]);
    assert_eq!(feed["size"], initial_status["feeds"][0]["size"].as_u64().unwrap() + 2);
    for field in ["forks", "shards", "alarms"] {
        assert_eq!(status[field], json!([]), "{field}");
    }
    assert!(status["notes"][0].as_str().unwrap().contains("one witness"), "{status}");
    let key: VerifierKey = feed["vkey"].as_str().unwrap().parse().unwrap();
    assert_eq!(feed["origin"], key.name());
    for hash in [&status["superroot"], &feed["root"]] {
        let hex = hash.as_str().unwrap();
        assert_eq!(hex.parse::<Hash>().unwrap().to_string(), hex.to_lowercase());
    }

    assert_eq!(replica.build_anonymous_request(Method::GET, "/healthz").send().unwrap().status(), 200);
    let metrics = replica.http_get("/metrics").text().unwrap();
    let expected_lines = [
        "counterfoil_receipts_total 2",
        "counterfoil_duplicates_total 1",
        "counterfoil_healthy 1",
        &format!("counterfoil_feed_entries{{origin={},branch=\"\"}} {}", feed["origin"], feed["size"]),
    ];
    for expected_line in expected_lines {
        assert!(metrics.lines().any(|line| line == expected_line), "{expected_line} is not in {metrics}");
    }
}
