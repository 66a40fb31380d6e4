//! The layouts, encodings and compression that `append` accepts.

use counterfoil_tests::process::CommandOutput;
use counterfoil_verify::{Proof, json::JsonErrorCause, proof::ProofExtra};
use serde_json::{Value, json};

use crate::support::{
    CliFixture, assert_append_summary, compress_gzip, compute_id, encode_utf16, fetch_proof, format_id_lines,
    format_json_lines,
};

/// Builds receipts that contain every character that could be mistaken for the end of an object.
fn build_receipts() -> [Value; 3] {
    [
        json!({"note": "}{ ] \" \\", "path": "C:\\"}),
        json!({"nested": {"list": [{"a": []}, {}]}, "who": "Zoë 😀", "lines": "one\r\ntwo"}),
        json!({}),
    ]
}

/// Compresses the two halves of `bytes` as two concatenated gzip members.
fn compress_as_two_members(bytes: &[u8]) -> Vec<u8> {
    let (first_half, second_half) = bytes.split_at(bytes.len() / 2);
    [compress_gzip(first_half), compress_gzip(second_half)].concat()
}

#[test]
fn every_layout_encoding_and_compression_gives_the_same_ids() {
    let (fixture, replica) = CliFixture::with_replica();
    let receipts = build_receipts();
    let [first, second, third] = &receipts;
    let layouts = [
        format_json_lines(&receipts),
        json!(receipts).to_string(),
        format!("{:#}\n", json!(receipts)),
        format!("{first:#}\n{second:#}\n{third:#}"),
        format!("{first}{second}{third}"),
        format!("\n\n{first}\n  \n\t{second}\n\n{third}\n\n"),
        format!("[{first}]\n[]\n[{second},{third}]\n"),
        format!("\x1e{first}\n\x1e{second}\n\x1e{third}\n"),
        format!("{first}\n\u{feff}{second}\n\u{feff}{third}\n"),
    ];
    for layout in layouts {
        let crlf_layout = layout.replace('\n', "\r\n");
        let encodings = [
            layout.clone().into_bytes(),
            crlf_layout.clone().into_bytes(),
            format!("\u{feff}{layout}").into_bytes(),
            encode_utf16(&crlf_layout, u16::to_le_bytes),
            encode_utf16(&layout, u16::to_be_bytes),
        ];
        // The file names have no extension, so compression must be detected from the content.
        let mut file_names = Vec::new();
        for bytes in encodings {
            for contents in [compress_gzip(&bytes), compress_as_two_members(&bytes), bytes] {
                let file_name = format!("input-{}", file_names.len());
                fixture.write_file(&file_name, contents);
                file_names.push(file_name);
            }
        }
        let id_lines = CommandOutput::capture(replica.build_command().arg("append").args(&file_names)).expect_success();
        assert_eq!(id_lines, format_id_lines(&receipts).repeat(file_names.len()), "{layout}");
    }
    let logged = replica.get_json(&format!("/v1/receipts/{}", compute_id(second)));
    assert_eq!(logged["placements"].as_array().unwrap().len(), 1);
}

#[test]
fn standard_input_is_read_in_argument_order() {
    let (fixture, replica) = CliFixture::with_replica();
    let receipts = build_receipts();
    let first_file = fixture.write_file("first", receipts[0].to_string());
    let input = compress_gzip(receipts[1].to_string());
    let third_file = fixture.write_file("third", receipts[2].to_string());
    let args = ["append", first_file, "-", third_file];
    let output = CommandOutput::capture_with_input(replica.build_command().args(args), &input);
    assert_eq!(output.expect_success(), format_id_lines(&receipts));
}

#[test]
fn receipt_bytes_are_preserved_except_for_crlf() {
    let (fixture, replica) = CliFixture::with_replica();
    let receipt_text = "{ \"z\": 1.50,\n  \"big\": 9223372036854775809, \"a\": \"\\u00e9\" }";
    let receipt_file = fixture.write_file("receipt.json", format!("  {receipt_text}\n").replace('\n', "\r\n"));
    let id = replica.run_cli(["append", receipt_file]).expect_success();
    let proof: Proof = fetch_proof(&replica, &id).parse().unwrap();
    assert_eq!(ProofExtra::from_proof(&proof).unwrap().body, Some(receipt_text.as_bytes()));
}

#[test]
fn duplicates_are_reported_with_their_first_placement() {
    let (fixture, replica) = CliFixture::with_replica();
    let [first, second, third] = build_receipts();
    let first_file = fixture.write_file("first", format!("{first}\n{second}\n{first}\n"));
    let output = replica.run_cli(["append", first_file]).assert_exit_code(0);
    assert_append_summary(&output, 3, 1);

    let second_file = fixture.write_file("second", format!("{second:#}{third}{first}{third}"));
    let output = replica.run_cli(["append", second_file, "--json"]).assert_exit_code(0);
    assert_append_summary(&output, 4, 3);
    let responses: Vec<Value> = output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let duplicate_flags: Vec<_> = responses.iter().map(|response| response["duplicate"] == true).collect();
    assert_eq!(duplicate_flags, [true, false, true, true]);
    let indexes: Vec<_> = responses.iter().map(|response| response["index"].as_u64().unwrap()).collect();
    let first_index = indexes[2];
    assert_eq!(indexes, [1, 2, 0, 2].map(|offset| first_index + offset));
}

#[test]
fn input_without_receipts_succeeds_with_a_count_of_zero() {
    let (fixture, replica) = CliFixture::with_replica();
    for contents in [&b""[..], b"\n\n", b"[ ]", b"\xef\xbb\xbf", &compress_gzip("")] {
        let output = replica.run_cli(["append", fixture.write_file("empty", contents)]).assert_exit_code(0);
        assert_append_summary(&output, 0, 0);
        assert_eq!(output.stdout, "");
    }
}

#[test]
fn decision_is_logged_with_its_kind_and_must_have_an_outcome() {
    let (fixture, replica) = CliFixture::with_replica();
    let file = fixture.write_file("decisions.jsonl", "{\"outcome\":\"deny\"}\n{\"verdict\":\"allow\"}\n");
    let output = replica
        .run_cli(["append", "--kind", "decision", file])
        .assert_exit_code(2)
        .assert_output_contains(&format!("line 2: {}", JsonErrorCause::MissingOutcome));
    let proof_file = fixture.write_file("proof", fetch_proof(&replica, &output.stdout));
    let report = fixture.run_verify(&[proof_file, "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(report["results"][0]["kind"], "decision");
}
