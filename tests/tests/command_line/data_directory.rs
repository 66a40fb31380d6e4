//! Compares a real replica's data directory with its description in docs/formats.md.

use std::fs;

use counterfoil_verify::Hash;
use serde_json::{Value, json};

use crate::support::CliFixture;

const FORMATS_PAGE: &str = include_str!("../../../docs/formats.md");
const FRAME_HEADER_BYTES: usize = 15;
const HEADER_FRAME: u8 = 1;
const BLOCK_FRAME: u8 = 2;
const HEAD_FRAME: u8 = 3;

struct Frame<'a> {
    kind: u8,
    payload: &'a [u8],
}

/// Splits a file into frames, and asserts that only zero padding follows them.
fn parse_frames(mut bytes: &[u8]) -> Vec<Frame<'_>> {
    let mut frames = Vec::new();
    while let [0xcf, 0x01, kind, after_kind @ ..] = bytes {
        let payload_length = u32::from_le_bytes(*after_kind.first_chunk().unwrap());
        let (payload, remaining) = bytes[FRAME_HEADER_BYTES..].split_at(payload_length as usize);
        frames.push(Frame { kind: *kind, payload });
        bytes = remaining;
    }
    assert!(bytes.iter().all(|byte| *byte == 0));
    frames
}

/// Returns the length-prefixed version marker at the start of a file's header frame.
fn parse_version_marker(bytes: &[u8]) -> &str {
    let Frame { kind: HEADER_FRAME, payload: [length, after_length @ ..] } = parse_frames(bytes)[0] else {
        panic!("the first frame is not a header");
    };
    str::from_utf8(&after_length[..usize::from(*length)]).unwrap()
}

#[test]
fn data_directory_has_the_documented_names_frames_and_version_markers() {
    let (fixture, mut replica) = CliFixture::with_replica();
    replica.append_receipt(&json!({"n": 1}));
    let origin = replica.get_status()["feeds"][0]["origin"].as_str().unwrap().to_owned();
    let invite = replica.run_cli(["invite"]).assert_exit_code(0).parse_json();
    replica.stop();
    let feed_directory = replica.data_directory.join(format!("feeds/{:.32}.00", Hash::digest(&origin)));
    let feed_descriptor = fs::read(feed_directory.join("feed")).unwrap();
    let segment = fs::read(feed_directory.join("0000000000000000.segment")).unwrap();
    let settings: Value = serde_json::from_str(&fixture.read_file("replica/replica.json")).unwrap();
    let expected_rows = [
        ("`feed` file", parse_version_marker(&feed_descriptor)),
        ("segment", parse_version_marker(&segment)),
        ("`replica.json`", settings["format"].as_str().unwrap()),
        ("invite file", invite["format"].as_str().unwrap()),
    ];
    for (format, marker) in expected_rows {
        assert!(FORMATS_PAGE.contains(&format!("| {format} | `{marker}` |")), "{format}: {marker}");
    }
    let frame_kinds: Vec<_> = parse_frames(&segment).iter().map(|frame| frame.kind).collect();
    assert!(frame_kinds.len() > 1, "{frame_kinds:?}");
    assert!(frame_kinds[1..].chunks(2).all(|pair| pair == [BLOCK_FRAME, HEAD_FRAME]), "{frame_kinds:?}");
}
