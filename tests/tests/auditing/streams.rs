//! Exports and the live tail.

use std::{
    io::{BufRead, BufReader, Lines},
    process::Stdio,
};

use counterfoil_tests::process::{Cluster, ReplicaProcess};
use reqwest::{Method, blocking::Response};
use serde_json::{Value, json};

use crate::support::{collect_ids, parse_json_lines};

#[test]
fn exports_name_each_placement_and_escape_csv_formulas() {
    let cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    let cells = ["=1+1", " @SUM(A1)", "+x", "-x", "\t=2", "a\n=3", "plain, \"quoted\""];
    let mut ids = replica.append_receipts(cells.iter().map(|cell| json!({"cell": cell, "n": -5})));
    let multiline_request = replica
        .build_request(Method::POST, "/v1/receipts")
        .header("content-type", "application/json")
        .body("{\r\n \"cell\": \"a b\"\n}");
    let appended: Value = multiline_request.send().unwrap().json().unwrap();
    ids.push(appended["id"].as_str().unwrap().into());

    let rows = parse_json_lines(&replica.http_get("/v1/export").text().unwrap());
    assert_eq!(collect_ids(&rows), ids);
    for row in &rows {
        assert_eq!(row["origin"], row["placements"][0]["origin"]);
        assert!(row["index"].is_u64(), "{row}");
    }
    assert_eq!(rows[7]["receipt"], json!({"cell": "a b"}));

    let csv = replica.run_cli(["query", "--csv", "--columns", "cell,n"]).expect_success();
    let lines: Vec<_> = csv.lines().collect();
    assert_eq!(lines[0], r#""id","origin","index","time","writer","kind","cell","n""#);
    let expected_cells = ["'=1+1", "' @SUM(A1)", "'+x", "'-x", r"'\u0009=2", r"a\u000a=3", r#"plain, ""quoted"""#];
    for (index, cell) in expected_cells.into_iter().enumerate() {
        let line = lines[index + 1];
        assert!(line.starts_with(&format!("\"{}\",\"counterfoil/", ids[index])), "{line}");
        assert!(line.ends_with(&format!(r#","{cell}","-5""#)), "{line}");
    }
    assert_eq!(replica.run_cli(["query", "--csv"]).expect_success().lines().count(), ids.len() + 1);
}

/// The server-sent events of `/v1/tail` for the filter `watched=true`.
struct TailStream(Lines<BufReader<Response>>);

struct ReceiptEvent {
    event_id: String,
    receipt_id: String,
}

impl TailStream {
    fn open(replica: &ReplicaProcess, last_event_id: Option<&str>) -> Self {
        let mut request = replica.build_request(Method::GET, "/v1/tail?where=watched=true");
        if let Some(event_id) = last_event_id {
            request = request.header("last-event-id", event_id);
        }
        Self(BufReader::new(request.send().unwrap().error_for_status().unwrap()).lines())
    }

    /// Returns the next `receipt` event, and skips events of other types.
    fn read_receipt_event(&mut self) -> ReceiptEvent {
        let mut lines = self.0.by_ref().map(Result::unwrap).skip_while(|line| line != "event: receipt").skip(1);
        let id_line = lines.next().unwrap();
        let data_line = lines.next().unwrap();
        let data: Value = serde_json::from_str(data_line.strip_prefix("data: ").unwrap()).unwrap();
        ReceiptEvent {
            event_id: id_line.strip_prefix("id: ").unwrap().into(),
            receipt_id: data["id"].as_str().unwrap().into(),
        }
    }
}

#[test]
fn tail_resumes_after_its_last_event() {
    let cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    replica.append_receipt(&json!({"watched": true, "before": true}));
    let mut first_stream = TailStream::open(replica, None);
    let ids = replica.append_receipts((0..4).map(|number| json!({"watched": number != 1, "number": number})));
    let first_event = first_stream.read_receipt_event();
    assert_eq!(first_event.receipt_id, ids[0]);
    drop(first_stream);

    let later_id = replica.append_receipt(&json!({"watched": true}));
    let mut resumed_stream = TailStream::open(replica, Some(&first_event.event_id));
    for expected_id in [&ids[2], &ids[3], &later_id] {
        assert_eq!(resumed_stream.read_receipt_event().receipt_id, *expected_id);
    }
}

#[test]
fn follow_misses_nothing_across_a_restart() {
    let mut cluster = Cluster::start(1, &[]);
    let mut follower = cluster[0]
        .build_command()
        .args(["query", "--follow", "--limit", "2", "watched=true"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // The first line on standard error shows that the tail is open.
    let mut stderr_lines = BufReader::new(follower.stderr.take().unwrap()).lines();
    assert!(stderr_lines.next().unwrap().unwrap().starts_with("Following"));
    let id_before_restart = cluster[0].append_receipt(&json!({"watched": true, "number": 1}));
    cluster.replicas[0].restart();
    let id_after_restart = cluster[0].append_receipt(&json!({"watched": true, "number": 2}));
    let stdout = String::from_utf8(follower.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(collect_ids(&parse_json_lines(&stdout)), [id_before_restart, id_after_restart]);
}
