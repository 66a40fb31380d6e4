//! Cases, including edits on both sides of a partition.

use std::fs;

use counterfoil_tests::process::{Cluster, wait_for_convergence};
use serde_json::json;

use crate::support::query_ids;

#[test]
fn concurrent_edits_merge_and_each_can_be_proved() {
    let mut cluster = Cluster::start(2, &[]);
    let ids = cluster[0].append_receipts([json!({"number": 1}), json!({"number": 2})]);
    let stdout = cluster[0].run_cli(["case", "open", "Refunds at night", "--link", &ids[0]]).expect_success();
    let case_id = stdout.trim();
    wait_for_convergence(&cluster.replicas);
    let edits: [&[&str]; 2] = [
        &["--title", "From the first", "--status", "investigating", "--note", "seen here", "--unlink", &ids[0]],
        &["--title", "From the second", "--assignee", "audit-team", "--note", "seen there", "--link", &ids[1]],
    ];
    // Each replica applies its edit while the other is stopped.
    for (index, edit_flags) in edits.into_iter().enumerate() {
        for replica in &mut cluster.replicas {
            replica.stop();
        }
        cluster.replicas[index].restart();
        let output = cluster[index].run_cli([&["case", "edit", case_id, "--json"], edit_flags].concat());
        let edited = output.assert_exit_code(0).parse_json();
        assert_eq!(edited["history"].as_array().unwrap().len(), 2);
    }
    cluster.replicas[0].restart();
    wait_for_convergence(&cluster.replicas);

    let case_path = format!("/v1/cases/{case_id}");
    let merged = cluster[0].get_json(&case_path);
    assert_eq!(cluster[1].get_json(&case_path), merged);
    assert_eq!(merged["status"], "investigating");
    assert_eq!(merged["assignee"], "audit-team");
    assert_eq!(merged["receipts"], json!([ids[1]]));
    assert!(merged["title"].as_str().unwrap().starts_with("From the"));
    let note_texts: Vec<_> = merged["notes"].as_array().unwrap().iter().map(|note| &note["text"]).collect();
    assert_eq!(note_texts, ["seen here", "seen there"]);
    fs::write(cluster.path("change"), cluster[0].run_cli(["case", "proof", case_id, "3"]).expect_success()).unwrap();
    cluster.run_offline(["verify", "change"]).assert_exit_code(0).assert_output_contains("seen there");
    cluster[1].run_cli(["case", "list"]).assert_exit_code(0).assert_output_contains(case_id);
    assert_eq!(query_ids(&cluster[0], &[]), ids, "a query must not return case entries");
}

#[test]
fn invalid_edit_changes_nothing() {
    let cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    replica.run_cli(["case", "open", " "]).assert_exit_code(2);
    replica.run_cli(["case", "open", "Title", "--link", &"0".repeat(64)]).assert_exit_code(3);
    replica.run_cli(["case", "edit", "0123456789abcdef", "--note", "x"]).assert_exit_code(3);
    assert_eq!(replica.get_json("/v1/cases"), json!({"cases": []}));
}
