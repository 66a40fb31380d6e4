//! Golden tests for the decision that records a rejected mint or redemption. Auditors query its fields by name.

use counterfoil_api::{LoggedReceipt, ProblemDocument, RefusalDecision};
use counterfoil_verify::{Hash, SigningKey, text};
use serde_json::{Value, json};

use super::encode_decision;
use crate::{Config, Server, golden::build_http_client};

/// One mint and one redemption decision, in the encoding of release 0.1.0.
const GOLDEN_DECISIONS: &str = include_str!("../../../tests/golden/refusal-decisions.jsonl");

#[test]
fn refusal_decisions_match_golden() {
    for line in GOLDEN_DECISIONS.lines() {
        let decision: RefusalDecision = serde_json::from_str(line).unwrap();
        assert_eq!(encode_decision(&decision), line);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn logged_redemption_refusal_matches_golden() {
    let mut expected: Value = serde_json::from_str(GOLDEN_DECISIONS.lines().last().unwrap()).unwrap();
    let holder = SigningKey::from_seed("holder", &[1; 32]).unwrap();
    let redemption = json!({
        "grant": {
            "shard": "other", "epoch": expected["epoch"], "record": Hash::default(), "token": 1,
            "nonce": expected["nonce"], "request": Hash::default(), "holder": holder.verifier(),
            "expires": "2027-01-02T08:00:00Z",
        },
        "request": expected["request"], "attempt": expected["attempt"], "signature": text::encode_base64([0; 64]),
    });

    let directory = tempfile::tempdir().unwrap();
    let server = Server::start(Config::new(directory.path())).await.unwrap();
    let token = std::fs::read_to_string(directory.path().join("admin.token")).unwrap();
    let client = build_http_client();
    let request = client.post(format!("{}/v1/redemptions?shard=main", server.url())).json(&redemption);
    let problem: ProblemDocument = request.bearer_auth(token.trim()).send().await.unwrap().json().await.unwrap();
    let request = client.get(format!("{}/v1/receipts/{}", server.url(), problem.decision.unwrap()));
    let logged: LoggedReceipt = request.bearer_auth(token.trim()).send().await.unwrap().json().await.unwrap();
    server.stop().await.unwrap();

    let actual: Value = serde_json::from_str(logged.receipt.get()).unwrap();
    expected["code"] = "wrong_shard".into();
    expected["detail"] = problem.detail.into();
    expected["time"] = actual["time"].as_str().unwrap().into();
    expected.sort_all_objects();
    assert_eq!(logged.receipt.get(), expected.to_string());
}
