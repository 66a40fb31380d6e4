//! What all commands share: exit statuses, `--json`, settings, key files and output escaping.

use std::{fs, os::unix::fs::PermissionsExt};

use counterfoil_tests::{process::CommandOutput, workspace_root};
use counterfoil_verify::SigningKey;
use serde_json::json;

use crate::support::{CliFixture, encode_utf16, fetch_proof};

const RIGHT_TO_LEFT_OVERRIDE: char = '\u{202e}';

#[test]
fn each_error_kind_has_its_exit_status_in_text_and_in_json() {
    let (fixture, replica) = CliFixture::with_replica();
    let id = replica.append_receipt(&json!({"n": 1}));
    let proof_file = fixture.write_file("proof", fetch_proof(&replica, &id));
    let other_receipt = fixture.write_file("other", "{}");
    let invalid_token = fixture.write_file("token", "cft_wrong");
    let unknown_id = "0".repeat(64);
    let cases: [(&[&str], i32, &str); 9] = [
        (&["verify", proof_file, "--receipt", other_receipt], 1, "wrong"),
        (&["verify", "missing"], 2, "usage"),
        (&["verify", proof_file, "--policy", proof_file], 2, "usage"),
        (&["proof", "not-an-id"], 2, "usage"),
        (&["append"], 2, "usage"),
        (&["audit", "missing"], 2, "usage"),
        (&["proof", &unknown_id], 3, "not_found"),
        (&["status", "--dir", "never-started"], 4, "try_again"),
        (&["append", other_receipt, "--token-file", invalid_token], 5, "refused"),
    ];
    for (args, exit_code, error_code) in cases {
        let output = replica.run_cli(args).assert_exit_code(exit_code);
        assert_eq!(output.stdout, "");
        assert!(output.stderr.starts_with("error: "), "{output:?}");
        let report = replica.run_cli([args, &["--json"]].concat()).assert_exit_code(exit_code).parse_json();
        assert_eq!(report["ok"], false, "{report}");
        assert_eq!(report["error"]["exit"], exit_code, "{report}");
        assert_eq!(report["error"]["code"], error_code, "{report}");
        assert!(report["error"]["message"].as_str().unwrap().len() > 10, "{report}");
    }
}

#[test]
fn verify_requires_a_policy_instead_of_trusting_the_proof() {
    let proof_path = workspace_root().join("verify/example/refund.tlog-proof");
    CliFixture::new()
        .run_cli(&["verify", proof_path.to_str().unwrap()])
        .assert_exit_code(2)
        .assert_output_contains("--policy FILE");
}

#[test]
fn url_and_token_come_from_flags_or_from_the_environment() {
    let (fixture, replica) = CliFixture::with_replica();
    let receipt_file = fixture.write_file("receipt", "{}");
    let token = &replica.token;
    let run_append =
        |flags: &[&str]| fixture.run_cli(&[&["append", receipt_file, "--url", &replica.url], flags].concat());
    let token_encodings = [
        format!(" {token}\n\n").into(),
        format!("\u{feff}{token}").into(),
        encode_utf16(&format!("{token}\r\n"), u16::to_le_bytes),
    ];
    for bytes in token_encodings {
        run_append(&["--token-file", fixture.write_file("token", bytes)]).assert_exit_code(0);
    }
    let variables = [("COUNTERFOIL_URL", &replica.url), ("COUNTERFOIL_TOKEN", token)];
    CommandOutput::capture(fixture.build_command().args(["append", receipt_file]).envs(variables)).assert_exit_code(0);

    run_append(&[]).assert_exit_code(5).assert_output_contains("--token-file");
    let blank_file = fixture.write_file("blank", "\n");
    run_append(&["--token-file", blank_file]).assert_exit_code(2).assert_output_contains("blank: ");
    // A token that is given in place of its file must not be echoed.
    let output = run_append(&["--token-file", token]).assert_exit_code(2);
    assert!(!output.stderr.contains(token));
}

#[test]
fn completions_name_the_commands_and_their_flags_in_each_shell() {
    let fixture = CliFixture::new();
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        fixture
            .run_cli(&["completions", shell])
            .assert_exit_code(0)
            .assert_output_contains("verify")
            .assert_output_contains("no-body");
    }
    fixture.run_cli(&["completions", "cmd"]).assert_exit_code(2).assert_output_contains("bash");
}

#[test]
fn keygen_writes_a_key_that_only_its_owner_can_read_and_prints_no_secret() {
    let fixture = CliFixture::new();
    let output = fixture.run_cli(&["keygen", "alice.key"]).assert_exit_code(0);
    assert_eq!(fs::metadata(fixture.path("alice.key")).unwrap().permissions().mode() & 0o777, 0o600);
    let signing_key = SigningKey::from_secret_text(&fixture.read_file("alice.key")).unwrap();
    let public_key = format!("{}\n", signing_key.verifier());
    assert_eq!(output.stdout, public_key);
    assert_eq!(fixture.read_file("alice.key.pub"), public_key);
    assert!(public_key.starts_with("alice+"));
    assert!(!output.stderr.contains("PRIVATE"));
    assert_ne!(fixture.run_cli(&["keygen", "second.key", "--name", "alice"]).expect_success(), public_key);
}

#[test]
fn keygen_overwrites_neither_the_private_nor_the_public_key_file() {
    for (existing_file, absent_file) in [("bob.key", "bob.key.pub"), ("bob.key.pub", "bob.key")] {
        let fixture = CliFixture::new();
        fixture.write_file(existing_file, "original");
        fixture
            .run_cli(&["keygen", "bob.key"])
            .assert_exit_code(2)
            .assert_output_contains(&format!("{existing_file}: "));
        assert_eq!(fixture.read_file(existing_file), "original");
        assert!(!fixture.path(absent_file).exists());
    }
}

#[test]
fn control_characters_in_receipts_proofs_and_file_names_are_escaped() {
    let (fixture, replica) = CliFixture::with_replica();
    // JSON forbids a raw ESC in a string, but allows DEL, C1 controls and bidirectional overrides.
    let receipt = "{\"note\":\r\t\"\\u001b[2J \u{9b}2J \u{7f} \u{202e}gnp.exe\"}";
    let id = replica.run_cli(["append", fixture.write_file("receipt", receipt)]).expect_success();
    let proof = fetch_proof(&replica, &id);
    let proof_file = fixture.write_file("\x1b[2Jproof", &proof);
    let forged_file = fixture.write_file("forged", proof.replace("\n\ncounterfoil/", "\n\n\u{9b}2J/"));
    let duplicate_key_file = fixture.write_file("duplicate", "{\"\\u001b\u{9b}\":1,\"\\u001b\u{9b}\":2}");
    let raw_escape_file = fixture.write_file("raw", "\x1b[2J");
    let outputs = [
        fixture
            .run_verify(&[proof_file])
            .assert_exit_code(0)
            .assert_output_contains("\\u009b2J \\u007f \\u202egnp.exe")
            .assert_output_contains("\\u001b[2Jproof"),
        fixture.run_verify(&[proof_file, "--json"]).assert_exit_code(0),
        fixture.run_verify(&[proof_file, forged_file, "\x1b[2Jmissing"]).assert_exit_code(1),
        replica.run_cli(["append", duplicate_key_file]).assert_exit_code(2),
        replica.run_cli(["append", raw_escape_file]).assert_exit_code(2),
    ];
    let is_unsafe =
        |character: char| (character.is_control() && character != '\n') || character == RIGHT_TO_LEFT_OVERRIDE;
    for CommandOutput { stdout, stderr, .. } in outputs {
        assert!(!stdout.contains(is_unsafe), "{stdout:?}");
        assert!(!stderr.contains(is_unsafe), "{stderr:?}");
    }
}
