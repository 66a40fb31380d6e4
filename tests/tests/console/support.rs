//! Test data for the console's pages.

use counterfoil_tests::process::ReplicaProcess;
use reqwest::Method;
use serde_json::{Value, json};

/// Appends `receipt_count` receipts numbered from 0, and returns their ids. Every third has the actor `agent-7`.
pub fn append_sample_receipts(replica: &ReplicaProcess, receipt_count: usize) -> Vec<String> {
    let build_receipt = |number| {
        let actor = format!("agent-{}", 7 + number % 3);
        json!({"actor": actor, "n": number, "note": format!("refund order {number}")})
    };
    replica.append_receipts((0..receipt_count).map(build_receipt))
}

/// Creates a case with the given `fields`, and returns its id.
pub fn create_case(replica: &ReplicaProcess, fields: &Value) -> String {
    let response = replica.build_request(Method::POST, "/v1/cases").json(fields).send().unwrap();
    let case: Value = response.json().unwrap();
    case["id"].as_str().unwrap_or_else(|| panic!("the response has no case id: {case}")).into()
}

/// Returns the prefix of a hex hash that the console displays.
pub fn abbreviate_hash(hash: &str) -> &str {
    &hash[..12]
}
