//! The main workflow: append, fetch a proof, stop the replica, and verify offline.

use std::{fs, path::Path};

use counterfoil_tests::{find_vectors_directory, process::CommandOutput, workspace_root};
use counterfoil_verify::{
    Error, Proof,
    error::{Format, ProofError, Unsupported},
    evidence::EvidenceError,
    proof::ProofExtra,
};
use serde_json::{Value, json};

use crate::support::{CliFixture, assert_check_failed, compute_id, encode_utf16, fetch_proof, format_id_lines};

/// Returns `proof_text` with one more key in its receipt.
fn alter_proof_body(proof_text: &str) -> String {
    let proof: Proof = proof_text.parse().unwrap();
    let extra = ProofExtra::from_proof(&proof).unwrap();
    let body = [br#"{"approved":true,"#, &extra.body.unwrap()[1..]].concat();
    Proof { extra: Some(ProofExtra { body: Some(&body), ..extra }.encode()), ..proof.clone() }.to_string()
}

/// Reads a file of concatenated JSON objects or arrays of objects.
fn read_receipts(path: &Path) -> Vec<Value> {
    let bytes = fs::read(path).unwrap();
    let mut receipts = Vec::new();
    for value in serde_json::Deserializer::from_slice(&bytes).into_iter::<Value>() {
        match value.unwrap() {
            Value::Array(elements) => receipts.extend(elements),
            receipt => receipts.push(receipt),
        }
    }
    receipts
}

/// Appends the receipts in `sample_path`, and verifies their proofs after the data directory has been deleted.
fn assert_sample_verifies_offline(sample_path: &Path) {
    let receipts = read_receipts(sample_path);
    let (fixture, mut replica) = CliFixture::with_replica();
    let id_lines = replica.run_cli([Path::new("append"), sample_path]).expect_success();
    assert_eq!(id_lines, format_id_lines(&receipts), "{}", sample_path.display());
    // Each proof is saved in a file that is named after its id.
    let ids: Vec<_> = id_lines.lines().collect();
    for id in &ids {
        fixture.write_file(id, fetch_proof(&replica, id));
    }
    assert!(replica.stop().success());
    fixture
        .run_cli(&["audit", "replica", "--policy", "pinned.policy"])
        .assert_exit_code(0)
        .assert_output_contains("Audit passed");
    fs::remove_dir_all(&replica.data_directory).unwrap();

    let report = fixture.run_verify(&[&ids[..], &["--json"]].concat()).assert_exit_code(0).parse_json();
    let verified_ids: Vec<_> = report["results"].as_array().unwrap().iter().map(|result| &result["id"]).collect();
    assert_eq!(verified_ids, ids);
    let receipt_file = fixture.write_file("first.json", format!("{:#}", receipts[0]));
    fixture.run_verify(&[ids[0], "--receipt", receipt_file]).assert_exit_code(0);
    let altered_file = fixture.write_file("altered", alter_proof_body(&fixture.read_file(ids[0])));
    assert_check_failed(fixture.run_verify(&[altered_file]), "body");
}

#[test]
fn shipped_sample_is_logged_proved_and_verified_offline() {
    assert_sample_verifies_offline(&workspace_root().join("cli/samples/agent-actions.jsonl"));
}

#[test]
#[ignore = "needs the public test vectors"]
fn audit_samples_in_the_public_vectors_are_logged_proved_and_verified_offline() {
    let paths = fs::read_dir(find_vectors_directory("audit-samples")).unwrap().map(|entry| entry.unwrap().path());
    let sample_paths: Vec<_> =
        paths.filter(|path| !path.ends_with("LICENSE") && !path.ends_with("SOURCE.txt")).collect();
    assert!(sample_paths.len() >= 5);
    for path in &sample_paths {
        assert_sample_verifies_offline(path);
    }
}

#[test]
fn verify_prints_the_receipt_its_signers_and_their_times() {
    let (fixture, replica) = CliFixture::with_replica();
    let id = replica.append_receipt(&json!({"action": "refund"}));
    let proof_file = fixture.write_file("proof", fetch_proof(&replica, &id));
    let result = fixture.run_verify(&[proof_file, "--json"]).assert_exit_code(0).parse_json()["results"][0].take();
    let get_field = |pointer: &str| result.pointer(pointer).unwrap().as_str().unwrap();
    let get_key_label = |pointer| get_field(pointer).splitn(3, '+').take(2).collect::<Vec<_>>().join("+");
    let witness_label = get_key_label("/checkpoint/cosigners/0/key");
    let cosigned_at = get_field("/checkpoint/cosigners/0/time");
    fixture
        .run_verify(&[proof_file])
        .assert_exit_code(0)
        .assert_output_contains(&id)
        .assert_output_contains(r#"{"action":"refund"}"#)
        .assert_output_contains(&format!("by admin at {}", get_field("/time")))
        .assert_output_contains(&format!("by the log's key {}", get_key_label("/checkpoint/log_key")))
        .assert_output_contains(&format!("by replica-1 ({witness_label}) at {cosigned_at}"));
}

#[test]
fn verify_names_the_check_that_failed() {
    let (fixture, replica) = CliFixture::with_replica();
    let id = replica.append_receipt(&json!({"order": 1}));
    let valid_text = fetch_proof(&replica, &id);
    let proof: Proof = valid_text.parse().unwrap();
    let tree_size = proof.checkpoint.head().size;
    let foreign_text = fs::read_to_string(workspace_root().join("verify/example/refund.tlog-proof")).unwrap();
    let (uncosigned_text, _) = valid_text.trim_end().rsplit_once('\n').unwrap();
    let unsupported_version = Error::Unsupported(Unsupported::Version(Format::Proof)).to_string();
    let missing_checkpoint = ProofError::MissingCheckpoint.to_string();
    let cases = [
        (Proof { index: proof.index ^ 1, ..proof.clone() }.to_string(), 1, "inclusion check failed"),
        (valid_text.replace(&format!("\n{tree_size}\n"), "\n99\n"), 1, "signature check failed"),
        (foreign_text, 1, "trust check failed"),
        (uncosigned_text.into(), 4, "quorum check failed"),
        (valid_text.replace("@v1", "@v2"), 2, &unsupported_version),
        (valid_text[..200].into(), 2, &missing_checkpoint),
        (r#"{"order":1}"#.into(), 2, "--receipt"),
    ];
    for (text, exit_code, cause) in cases {
        fixture
            .run_verify(&[fixture.write_file("bad.tlog-proof", text)])
            .assert_exit_code(exit_code)
            .assert_output_contains("bad.tlog-proof: ")
            .assert_output_contains(cause);
    }

    let valid_file = fixture.write_file("valid", &valid_text);
    let other_receipt = fixture.write_file("other.json", r#"{"order":2}"#);
    assert_check_failed(fixture.run_verify(&[valid_file, "--receipt", other_receipt]), "receipt");
    let two_receipts = fixture.write_file("two.json", "{\"order\":2}\n{\"order\":1}");
    fixture
        .run_verify(&[valid_file, "--receipt", two_receipts])
        .assert_exit_code(2)
        .assert_output_contains("two.json: ");

    // With several files, the status of invalid evidence takes precedence over that of an unreadable file.
    let altered_file = fixture.write_file("altered", alter_proof_body(&valid_text));
    fixture
        .run_verify(&[valid_file, "missing", altered_file])
        .assert_exit_code(1)
        .assert_output_contains("Verified valid")
        .assert_output_contains("2 of 3");
}

#[test]
fn proofs_and_policies_verify_as_git_and_powershell_save_them() {
    let (fixture, replica) = CliFixture::with_replica();
    let id = replica.append_receipt(&json!({"order": 1}));
    let proof = fetch_proof(&replica, &id).replace('\n', "\r\n");
    let policy = fixture.read_file("pinned.policy").replace('\n', "\r\n");
    let encoders: [fn(&str) -> Vec<u8>; 3] =
        [|text| text.into(), |text| format!("\u{feff}{text}").into(), |text| encode_utf16(text, u16::to_le_bytes)];
    for encode in encoders {
        let proof_file = fixture.write_file("proof", encode(&proof));
        let policy_file = fixture.write_file("policy", encode(&policy));
        fixture.run_cli(&["verify", proof_file, "--policy", policy_file]).assert_exit_code(0);
        let stdin_args = ["verify", "-", "--policy", policy_file];
        CommandOutput::capture_with_input(fixture.build_command().args(stdin_args), &encode(&proof))
            .assert_exit_code(0);
    }
}

#[test]
fn proof_without_a_body_hides_the_content_and_needs_the_logged_bytes() {
    let (fixture, replica) = CliFixture::with_replica();
    let receipt_file = fixture.write_file("receipt.json", "{\r\n  \"patient\": \"confidential\"\r\n}\r\n");
    let id = replica.run_cli(["append", receipt_file]).expect_success();
    let proof_text = replica.run_cli(["proof", id.trim(), "--no-body"]).expect_success();
    let extra = String::from_utf8(proof_text.parse::<Proof>().unwrap().extra.unwrap()).unwrap();
    assert!(!extra.contains("confidential"));
    assert!(!extra.contains(id.trim()));

    let proof_file = fixture.write_file("proof", proof_text);
    fixture.run_verify(&[proof_file]).assert_exit_code(0).assert_output_contains("NOT checked");
    let report =
        fixture.run_verify(&[proof_file, "--receipt", receipt_file, "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(report["results"][0]["matches"], "the receipt file, byte for byte");
    let reformatted_file = fixture.write_file("reformatted.json", r#"{"patient":"confidential"}"#);
    assert_check_failed(fixture.run_verify(&[proof_file, "--receipt", reformatted_file]), "receipt")
        .assert_output_contains(&Error::OtherBytes.to_string());
}

#[test]
fn artifact_is_bound_by_its_size_and_hash() {
    let (fixture, replica) = CliFixture::with_replica();
    let artifact_file = fixture.write_file("release 1.bin", "abc");
    let sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    let id = compute_id(&json!({"artifact": {"name": artifact_file, "size": 3, "sha256": sha256}}));
    let output = replica.run_cli(["append", "--artifact", fixture.path(artifact_file).to_str().unwrap()]);
    assert_eq!(output.expect_success().trim(), id);
    let with_body = fixture.write_file("with-body", fetch_proof(&replica, &id));
    let without_body =
        fixture.write_file("without-body", replica.run_cli(["proof", &id, "--no-body"]).expect_success());
    let non_artifact_id = replica.append_receipt(&json!({"sha256": sha256}));
    let non_artifact = fixture.write_file("non-artifact", fetch_proof(&replica, &non_artifact_id));

    fixture.run_verify(&[with_body, without_body, "--artifact", artifact_file]).assert_exit_code(0);
    let renamed_file = fixture.write_file("renamed.bin", "abc");
    fixture.run_verify(&[with_body, "--artifact", renamed_file]).assert_exit_code(0);
    assert_check_failed(fixture.run_verify(&[without_body, "--artifact", renamed_file]), "artifact")
        .assert_output_contains(renamed_file);
    assert_check_failed(fixture.run_verify(&[non_artifact, "--artifact", artifact_file]), "artifact")
        .assert_output_contains(&EvidenceError::NotAnArtifact.to_string());
    fixture.write_file(artifact_file, "abd");
    for proof_file in [with_body, without_body] {
        assert_check_failed(fixture.run_verify(&[proof_file, "--artifact", artifact_file]), "artifact");
    }
}
