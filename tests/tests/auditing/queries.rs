//! Queries over HTTP and the command line.

use counterfoil_api::ErrorCode;
use counterfoil_tests::{
    find_vectors_directory,
    process::{Cluster, Signal, wait_for_convergence},
    wait_until,
};
use counterfoil_verify::error::QueryError;
use reqwest::blocking::Response;
use serde_json::{Value, json};

use crate::support::{collect_ids, query_ids};

/// Asserts that `response` is a problem document with `expected_code`, and returns its `detail`.
#[track_caller]
fn assert_problem(response: Response, expected_code: ErrorCode) -> String {
    assert_eq!(response.status(), expected_code.http_status(), "{}", response.url());
    let problem: Value = response.json().unwrap();
    assert_eq!(problem["code"], expected_code.to_string(), "{problem}");
    problem["detail"].as_str().unwrap().into()
}

#[test]
fn every_path_is_searchable_immediately_without_a_schema() {
    let cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    let ids = replica.append_receipts([
        r#"{"n":1,"a":{"b":"\u0078"},"big":1E3,"at":"2026-03-31T23:30:00+02:00"}"#,
        r#"{"n":"1","a.b":"x","tags":["p",{"q":[1.50]}],"at":"2026-04-01T01:00:00Z"}"#,
        r#"{"n":9223372036854775809,"k=v":true,"note":"Refund DENIED"}"#,
        r#"{"n":9223372036854775808,"until":"9999-12-31T23:59:59Z"}"#,
    ]);
    for (args, expected_indexes) in [
        (&["n=1"][..], &[0, 1][..]),
        (&["a.b=x", "--newest"], &[1, 0]),
        (&["tags=p", "tags.q=1.5"], &[1]),
        (&["n=9223372036854775809"], &[2]),
        (&["n>9223372036854775808"], &[2]),
        (&[r"k\=v=true"], &[2]),
        (&["note^=Refund", "--text", "denied"], &[2]),
        (&["at<=2026-03-31"], &[0]),
        (&["at>2026-03-31"], &[1]),
        (&["--writer", "admin", "--kind", "receipt", "--from", "24h", "--limit", "3"], &[0, 1, 2]),
        (&["--to", "24h"], &[]),
        (&["a=x"], &[]),
        (&["big^=10", "big=1000"], &[0]),
        (&["until>2030-01-01", "--to", "9999-12-31"], &[3]),
    ] {
        let expected_ids: Vec<_> = expected_indexes.iter().map(|index| ids[*index].as_str()).collect();
        assert_eq!(query_ids(replica, args), expected_ids, "{args:?}");
    }
    assert_eq!(replica.run_cli(["query", "n=1", "--count"]).expect_success(), "2\n");
    let counts = replica.get_json("/v1/counts?group_by=a.b");
    assert_eq!(counts["groups"], json!([{"key": null, "count": 2}, {"key": "x", "count": 2}]));
    let timeline = replica.get_json("/v1/counts?bucket=1d");
    assert_eq!(timeline["bucket_seconds"], 86_400);
    assert_eq!(timeline["groups"][0]["count"], 4);
}

#[test]
fn unknown_or_ambiguous_parameters_are_rejected() {
    let cluster = Cluster::start(1, &[]);
    for (parameters, expected_detail) in [
        ("wher=a=1", "\"wher\"".into()),
        ("where=a", QueryError::MissingOperator("a".into()).to_string()),
        ("where=a!=1", QueryError::UnknownOperator.to_string()),
        ("where=a+=+1", QueryError::SpaceBeforeOperator("a = 1".into()).to_string()),
        ("from=01/02/2026", QueryError::InvalidTime("01/02/2026".into()).to_string()),
        ("from=2026-01-02T03:04:05", QueryError::MissingTimeZone("2026-01-02T03:04:05".into()).to_string()),
        ("from=3M", QueryError::InvalidTime("3M".into()).to_string()),
        ("writer=a&writer=b", QueryError::RepeatedParameter("writer").to_string()),
        ("limit=0", "limit".into()),
        ("cursor=nonsense", "cursor".into()),
        ("as_of=12", "as_of".into()),
    ] {
        let response = cluster[0].http_get(&format!("/v1/receipts?{parameters}"));
        let detail = assert_problem(response, ErrorCode::InvalidRequest);
        assert!(detail.contains(&expected_detail), "{parameters}: {detail}");
    }
    cluster[0]
        .run_cli(["query", "--from", "yesterday"])
        .assert_exit_code(2)
        .assert_output_contains(&QueryError::InvalidTime("yesterday".into()).to_string());
}

#[test]
fn refs_are_followed_in_both_directions() {
    let cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    let ids = replica.append_receipts((1..=3).map(|number| json!({"request": number})));
    let decision_id = replica.append_receipt(&json!({"outcome": "allow", "refs": [ids[0], ids[2]]}));
    let effect_id = replica.append_receipt(&json!({"rows": 1, "refs": [decision_id]}));
    assert_eq!(query_ids(replica, &["--refs-of", &decision_id]), [&*ids[0], &*ids[2]]);
    assert_eq!(query_ids(replica, &["--refs", &ids[2]]), [&*decision_id]);
    assert_eq!(query_ids(replica, &["--related", &decision_id]), [&*ids[0], &*ids[2], &*effect_id]);
}

#[test]
#[ignore = "needs the public test vectors"]
fn payload_of_an_envelope_from_the_public_vectors_is_searchable() {
    let samples_directory = find_vectors_directory("audit-samples");
    let cluster = Cluster::start(1, &[]);
    let append_sample = |file_name: &str| {
        cluster[0].run_cli(["append", samples_directory.join(file_name).to_str().unwrap()]).expect_success()
    };
    let clone_id = append_sample("intoto-clone-dsse.776a00e2.json");
    append_sample("intoto-package-dsse.2f89b927.json");
    assert_eq!(query_ids(&cluster[0], &["payload.name=clone-dsse", "payload.command=git"]), [clone_id.trim()]);
}

#[test]
fn pagination_neither_skips_nor_repeats_across_replicas_and_concurrent_appends() {
    let cluster = Cluster::start(2, &[]);
    let build_receipt = |number: usize| {
        let filler_length = if number < 12 { 1_000_000 } else { 1 };
        json!({"set": "x", "number": number, "filler": "y".repeat(filler_length)})
    };
    // Receipts 25 to 29 are logged on both replicas.
    let mut expected_ids = cluster[0].append_receipts((0..30).map(build_receipt));
    let second_replica_ids = cluster[1].append_receipts((25..40).map(build_receipt));
    expected_ids.extend_from_slice(&second_replica_ids[5..]);
    wait_for_convergence(&cluster.replicas);
    let first_page = cluster[0].get_json("/v1/receipts?where=set=x&limit=11");
    assert!(first_page["receipts"].as_array().unwrap().len() < 11, "a page must end after 8 MiB");

    let mut page = first_page.clone();
    let mut receipts = Vec::new();
    let mut later_ids = Vec::new();
    loop {
        receipts.extend_from_slice(page["receipts"].as_array().unwrap());
        let Some(cursor) = page["next"].as_str() else { break };
        let page_index = later_ids.len() + 1;
        let replica = &cluster[page_index % 2];
        later_ids.push(replica.append_receipt(&build_receipt(100 + page_index)));
        // A cursor is valid only with the filters that produced it.
        let response = cluster[0].http_get(&format!("/v1/receipts?where=set=z&cursor={cursor}"));
        assert_problem(response, ErrorCode::InvalidRequest);
        page = replica.get_json(&format!("/v1/receipts?where=set=x&limit=11&cursor={cursor}"));
    }
    assert_eq!(collect_ids(&receipts), expected_ids);
    assert_eq!(receipts[27]["placements"].as_array().unwrap().len(), 2);

    wait_for_convergence(&cluster.replicas);
    let heads = first_page["as_of"].as_str().unwrap();
    for replica in &cluster.replicas {
        assert_eq!(query_ids(replica, &["set=x", "--as-of", heads]), expected_ids);
        assert_eq!(query_ids(replica, &["set=x", "--since", heads]), later_ids);
    }
}

/// Returns the `stale_seconds` that the first replica reports for the feed of `replica_name`.
fn get_stale_seconds(cluster: &Cluster, replica_name: &str) -> Option<u64> {
    let page = cluster[0].get_json("/v1/receipts?where=nothing=here");
    let heads = page["heads"].as_array().unwrap();
    let head = heads.iter().find(|head| head["origin"].as_str().unwrap().contains(replica_name)).unwrap();
    head["stale_seconds"].as_u64()
}

#[test]
fn query_result_reports_a_stale_feed() {
    let mut cluster = Cluster::start(2, &[]);
    wait_until("the peer to advertise its heads", || cluster[0].get_status()["peers"][0]["lag"] == 0);
    wait_until("a fresh head", || get_stale_seconds(&cluster, "replica-2") == Some(0));
    cluster.replicas[1].send_signal(Signal::STOP);
    cluster[0].append_receipt(&json!({"while": "the peer is stopped"}));
    let unreplicated_heads = cluster[0].get_json("/v1/heads")["as_of"].as_str().unwrap().to_owned();
    wait_until("the head to become stale", || get_stale_seconds(&cluster, "replica-2") > Some(5));
    assert_eq!(get_stale_seconds(&cluster, "replica-1"), Some(0));
    cluster[0]
        .run_cli(["query", "nothing=here"])
        .assert_exit_code(0)
        .assert_output_contains("warning: counterfoil/replica-2");

    for replica in &mut cluster.replicas {
        replica.kill();
    }
    cluster.replicas[1].restart();
    assert_problem(cluster[1].http_get(&format!("/v1/receipts?as_of={unreplicated_heads}")), ErrorCode::Behind);
}
