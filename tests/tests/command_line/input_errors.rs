//! The input that `append` rejects, and how it reports that.

use std::fmt::Display;

use counterfoil_tests::process::{CommandOutput, ReplicaProcess};
use counterfoil_verify::json::{Expected, JsonErrorCause};
use serde_json::{Value, json};

use crate::support::{
    CliFixture, assert_append_summary, compress_gzip, encode_utf16, fetch_proof, format_id_lines, format_json_lines,
};

const MAX_RECEIPT_BYTES: usize = 1 << 20;

fn get_feed_size(replica: &ReplicaProcess) -> u64 {
    replica.get_status()["feeds"][0]["size"].as_u64().unwrap()
}

/// Asserts exit status 2, and an error that starts with `source_name` and `line_number` and then contains `cause`.
#[track_caller]
fn assert_input_error(output: &CommandOutput, source_name: &str, line_number: u64, cause: impl Display) {
    assert_eq!(output.exit_code, 2, "{output:#?}");
    let location = format!("error: {source_name}, line {line_number}: ");
    let message = output.stderr.strip_prefix(&location).unwrap_or_else(|| panic!("no {location:?} in {output:#?}"));
    assert!(message.contains(&cause.to_string()), "{cause} is not in {message}");
}

#[test]
fn input_error_names_the_file_the_line_and_the_cause() {
    use JsonErrorCause::{ControlCharacter, DuplicateKey, NotAnObject, NotUtf8, UnclosedString, UnexpectedCharacter};

    let (fixture, replica) = CliFixture::with_replica();
    let cases: [(&[u8], u64, &dyn Display); 17] = [
        (b"{\"a\":1,}", 3, &UnexpectedCharacter(Expected::Key, '}')),
        (b"{'a':1}", 3, &UnexpectedCharacter(Expected::Key, '\'')),
        (b"{\n\"a\": 1,\n\"b\": True\n}", 5, &UnexpectedCharacter(Expected::Value, 'T')),
        (b"{\r\n\"a\": 1,\r\n\"a\": 2\r\n}", 5, &DuplicateKey("a".into())),
        (b"{\"a\":\"cut\n{\"b\":1}\n", 3, &ControlCharacter),
        (b"{\"a\":1\n{\"b\":1}\n", 4, &UnexpectedCharacter(Expected::CommaOrObjectEnd, '{')),
        (b"{\"a\":\"cut", 3, &UnclosedString),
        (b"{\"a\":\"caf\xe9\"}", 3, &NotUtf8),
        (b"42", 3, &NotAnObject),
        (b"\"text\"", 3, &NotAnObject),
        (b"// a comment", 3, &NotAnObject),
        (b"[\nnull]", 4, &NotAnObject),
        (b"[[{}]]", 3, &NotAnObject),
        (b"\xbb{}", 3, &NotAnObject),
        (b"\xef\xbb", 3, &NotAnObject),
        (b"[\n", 4, &"']'"),
        (b"\0\0\0\0", 3, &"UTF-16"),
    ];
    for (case_index, (invalid_input, line_number, cause)) in cases.into_iter().enumerate() {
        let file = fixture.write_file("events.json", [b"{\"good\":1}\n\n", invalid_input].concat());
        let output = replica.run_cli(["append", file]);
        assert_input_error(&output, file, line_number, cause);
        // After the first case, the valid receipt is a duplicate.
        assert_append_summary(&output, 1, usize::from(case_index > 0));
        assert_eq!(output.stdout, format_id_lines(&[json!({"good": 1})]));
    }
    let output = CommandOutput::capture_with_input(replica.build_command().args(["append", "-"]), b"[{}\n{}]");
    assert_input_error(&output, "standard input", 2, Expected::CommaOrArrayEnd);
    let file = fixture.write_file("trailing.json", "[{},\n]");
    assert_input_error(&replica.run_cli(["append", file]), file, 2, "comma");
}

#[test]
fn line_numbers_count_the_decoded_text_across_reads() {
    let (fixture, replica) = CliFixture::with_replica();
    let valid_receipt = format!("{{\r\n\"filler\": \"{}\"\r\n}}\r\n", "é".repeat(100));
    let text = valid_receipt.repeat(3000) + "{\r\n\"a\": ?}";
    let compressed_utf16 = compress_gzip(encode_utf16(&text, u16::to_le_bytes));
    for (contents, duplicate_count) in [(text.into_bytes(), 2999), (compressed_utf16, 3000)] {
        let output = replica.run_cli(["append", fixture.write_file("long", contents)]);
        assert_input_error(&output, "long", 9002, JsonErrorCause::UnexpectedCharacter(Expected::Value, '?'));
        assert_append_summary(&output, 3000, duplicate_count);
    }
}

#[test]
fn failed_append_reports_its_progress_and_is_safe_to_repeat() {
    let (fixture, replica) = CliFixture::with_replica();
    let initial_size = get_feed_size(&replica);
    let receipts: Vec<_> = (0..5).map(|number| json!({"n": number})).collect();
    let valid_text = format_json_lines(&receipts);
    let file = fixture.write_file("events.jsonl", valid_text.replace(":3", ":three"));
    let output = replica.run_cli(["append", file]).assert_output_contains("Running this again is safe");
    assert_input_error(&output, file, 4, Expected::Value);
    assert_eq!(output.stdout, format_id_lines(&receipts[..3]));
    assert_eq!(get_feed_size(&replica), initial_size + 3);

    let output = replica.run_cli(["append", file, "--json"]).assert_exit_code(2);
    let report: Value = serde_json::from_str(output.stdout.lines().last().unwrap()).unwrap();
    assert_eq!(report["ok"], false);
    assert_eq!(report["logged"], 3);
    assert_eq!(report["duplicates"], 3);

    fixture.write_file(file, valid_text);
    let output = replica.run_cli(["append", file]).assert_exit_code(0);
    assert_append_summary(&output, 5, 3);
    assert_eq!(output.stdout, format_id_lines(&receipts));
    assert_eq!(get_feed_size(&replica), initial_size + 5);
}

#[test]
fn error_names_an_unreadable_file() {
    let (fixture, replica) = CliFixture::with_replica();
    let compressed = compress_gzip("{\"a\":1}\n");
    let truncated_file = fixture.write_file("truncated.gz", &compressed[..compressed.len() - 4]);
    // A gzip member ends with four bytes of CRC-32 and four of length.
    let mut corrupt = compressed.clone();
    corrupt[compressed.len() - 6] ^= 1;
    let corrupt_file = fixture.write_file("corrupt.gz", corrupt);
    let directory = "replica";
    for file in ["missing.json", directory, truncated_file, corrupt_file] {
        replica.run_cli(["append", file]).assert_exit_code(2).assert_output_contains(&format!("error: {file}"));
    }
    assert_eq!(replica.run_cli(["append", "missing.json", "--json"]).assert_exit_code(2).parse_json()["logged"], 0);
}

#[test]
fn utf16_without_a_byte_order_mark_is_rejected_with_an_encoding_error() {
    let (fixture, replica) = CliFixture::with_replica();
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let file = fixture.write_file("unmarked.json", &encode_utf16("{\"a\":1}\n", to_bytes)[2..]);
        assert_input_error(&replica.run_cli(["append", file]), file, 1, "UTF-16");
    }
}

#[test]
fn receipt_of_one_mebibyte_is_logged_and_proved_and_a_larger_one_is_rejected() {
    let (fixture, replica) = CliFixture::with_replica();
    let build_input = |size: usize| format!("\n{{\"a\":\"{}\"}}\n", "x".repeat(size - r#"{"a":""}"#.len()));
    let largest_file = fixture.write_file("largest", build_input(MAX_RECEIPT_BYTES));
    let id = replica.run_cli(["append", largest_file]).expect_success();
    let proof_file = fixture.write_file("proof", fetch_proof(&replica, &id));
    // `verify` truncates the content that it prints, and marks that with an ellipsis.
    let output = fixture.run_verify(&[proof_file, "--receipt", largest_file]).assert_output_contains("x …");
    assert!(output.expect_success().len() < 2000);
    for size in [MAX_RECEIPT_BYTES + 1, 5 * MAX_RECEIPT_BYTES] {
        let file = fixture.write_file("oversized", build_input(size));
        assert_input_error(&replica.run_cli(["append", file]), file, 2, "1 MiB");
    }
    // A missing brace in a long file is reported as a syntax error, not as an oversized receipt.
    let file = fixture.write_file("unclosed", "{\"a\":1\n".to_owned() + &"{\"b\":2}\n".repeat(400_000));
    let cause = JsonErrorCause::UnexpectedCharacter(Expected::CommaOrObjectEnd, '{');
    assert_input_error(&replica.run_cli(["append", file]), file, 2, cause);
}

#[test]
fn depth_limit_of_64_excludes_the_enclosing_array() {
    let (fixture, replica) = CliFixture::with_replica();
    let append_nested = |depth: usize| {
        let file = fixture.write_file("deep", format!("[{}1{}]", "{\"a\":".repeat(depth), "}".repeat(depth)));
        replica.run_cli(["append", file])
    };
    let expected_receipt = (0..64).fold(json!(1), |inner, _| json!({"a": inner}));
    assert_eq!(append_nested(64).expect_success(), format_id_lines(&[expected_receipt]));
    for depth in [65, 100_000] {
        assert_input_error(&append_nested(depth), "deep", 1, JsonErrorCause::TooDeep);
    }
}
