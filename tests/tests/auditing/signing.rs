//! Signed receipts, and the options of `verify` that CI jobs use.

use std::fs;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use counterfoil_tests::process::Cluster;
use counterfoil_verify::text::encode_base64;
use rcgen::{KeyPair, PublicKeyData, SigningKey};
use serde_json::json;

use crate::support::{assert_check_failed, query_ids, save_proof};

#[test]
fn signed_receipt_verifies_only_with_its_signer() {
    let cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    replica.run_cli(["keygen", "agent.key"]).expect_success();
    replica.run_cli(["keygen", "other.key"]).expect_success();
    fs::write(cluster.path("decision.json"), r#"{"order": 7, "outcome": "allow"}"#).unwrap();
    let append_args = ["append", "decision.json", "--kind", "decision", "--sign", "agent.key"];
    let id = replica.run_cli(append_args).expect_success();
    assert_eq!(replica.run_cli(append_args).expect_success(), id);
    assert_eq!(query_ids(replica, &["payload.order=7", "order=7", "outcome=allow"]), [id.trim()]);
    assert!(query_ids(replica, &["--text", "eyJvcmRlciI6"]).is_empty(), "the base64 payload must not be searched");
    assert!(replica.run_cli(["query", "--csv", "--columns", "outcome"]).expect_success().ends_with(",\"allow\"\n"));
    save_proof(&cluster, replica, &id, "signed");
    cluster
        .run_offline(["verify", "signed", "--signer", "agent.key.pub", "--receipt", "decision.json"])
        .assert_exit_code(0)
        .assert_output_contains("signed by agent+");
    assert_check_failed(cluster.run_offline(["verify", "signed", "--signer", "other.key.pub"]), "signer")
        .assert_output_contains("other+");

    let envelope = replica.get_json(&format!("/v1/receipts/{}", id.trim()))["receipt"].take();
    let mut with_changed_field = envelope.clone();
    with_changed_field["outcome"] = "deny".into();
    let mut with_added_field = envelope;
    with_added_field["actor"] = "manager".into();
    for receipt in [with_changed_field, with_added_field, json!({"order": 7})] {
        let id = replica.append_receipt(&receipt);
        save_proof(&cluster, replica, &id, "unsigned");
        assert_check_failed(cluster.run_offline(["verify", "unsigned", "--signer", "agent.key.pub"]), "signer");
    }
}

#[test]
fn envelopes_from_other_tools_verify_under_their_pem_keys() {
    let cluster = Cluster::start(1, &[]);
    let verify_with_key = |key: &KeyPair| {
        fs::write(cluster.path("key.pem"), key.public_key_pem()).unwrap();
        cluster.run_offline(["verify", "proof", "--signer", "key.pem"])
    };
    for algorithm in
        [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ED25519, &rcgen::PKCS_RSA_SHA256]
    {
        let signing_key = KeyPair::generate_for(algorithm).unwrap();
        let other_key = KeyPair::generate_for(algorithm).unwrap();
        let signature = signing_key.sign(br#"DSSEv1 28 application/vnd.in-toto+json 9 {"a":"?"}"#).unwrap();
        // The first signature is invalid, and must be skipped.
        let envelope = json!({
            "payloadType": "application/vnd.in-toto+json",
            "payload": BASE64_URL_SAFE_NO_PAD.encode(r#"{"a":"?"}"#),
            "signatures": [
                {"sig": encode_base64(other_key.subject_public_key_info())},
                {"keyid": "", "sig": encode_base64(signature)},
            ],
        });
        let id = cluster[0].append_receipt(&envelope);
        save_proof(&cluster, &cluster[0], &id, "proof");
        verify_with_key(&signing_key).assert_exit_code(0);
        assert_check_failed(verify_with_key(&other_key), "signer");
    }
}

#[test]
fn directories_are_verified_recursively_and_reported_as_junit() {
    let cluster = Cluster::start(1, &[]);
    fs::create_dir_all(cluster.path("proofs/deep")).unwrap();
    cluster.run_offline(["verify", "proofs"]).assert_exit_code(3).assert_output_contains(".tlog-proof");
    let ids = cluster[0].append_receipts([json!({"number": 1}), json!({"number": 2})]);
    save_proof(&cluster, &cluster[0], &ids[0], "proofs/a.tlog-proof");
    save_proof(&cluster, &cluster[0], &ids[1], "proofs/deep/<b>.tlog-proof");
    let report = cluster.run_offline(["verify", "proofs", "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(report["results"].as_array().unwrap().len(), 2);

    let proof_path = cluster.path("proofs/a.tlog-proof");
    let valid_text = fs::read_to_string(&proof_path).unwrap();
    fs::write(&proof_path, valid_text.replace("\nindex ", "\nindex 1")).unwrap();
    cluster
        .run_offline(["verify", "proofs", "--junit", "results.xml"])
        .assert_exit_code(1)
        .assert_output_contains("1 of 2");
    let xml = fs::read_to_string(cluster.path("results.xml")).unwrap();
    for expected in ["tests=\"2\"", "failures=\"1\"", "&lt;b&gt;", "inclusion check failed"] {
        assert!(xml.contains(expected), "{expected} is not in {xml}");
    }
}

#[test]
fn receipt_is_verified_online_under_the_pinned_policy() {
    let cluster = Cluster::start(1, &[]);
    let other_cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    fs::write(cluster.path("two.jsonl"), "{\"number\": 1}\n{\"number\": 2}\n").unwrap();
    replica.append_receipt(&json!({"number": 1}));
    let report = replica.run_cli(["verify", "--online", "two.jsonl", "--json"]).assert_exit_code(3).parse_json();
    let outcomes: Vec<_> = report["results"].as_array().unwrap().iter().map(|result| result["ok"] == true).collect();
    assert_eq!(outcomes, [true, false]);

    replica.run_cli(["append", "two.jsonl", "--artifact", "two.jsonl"]).expect_success();
    replica.run_cli(["verify", "--online", "two.jsonl"]).expect_success();
    let output = replica.run_cli(["verify", "--online", "--artifact", "two.jsonl", "--json"]);
    assert_eq!(output.assert_exit_code(0).parse_json()["results"][0]["matches"], "the artifact's size and SHA-256");
    let other_policy = other_cluster.policy_file.to_str().unwrap();
    assert_check_failed(replica.run_cli(["verify", "--online", "two.jsonl", "--policy", other_policy]), "trust");
}
