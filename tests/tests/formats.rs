//! The examples in docs/formats.md that need more than the `verify` crate, whose own tests cover the rest.

#[path = "../../verify/tests/verifier/formats_page.rs"]
mod formats_page;

use counterfoil_log::Chunk;
use counterfoil_tests::ledger_fixture::{build_epoch, build_epoch_record, build_owners_record};
use counterfoil_verify::{Error, record::Record, roster::Roster};
use formats_page::{decode_hex, get_example, get_example_value};

#[test]
fn chunk_matches_its_example() {
    let hex_columns = get_example("chunk").lines().map(|line| line.rsplit(' ').next().unwrap());
    let encoded: Vec<u8> = hex_columns.flat_map(decode_hex).collect();
    let chunk = Chunk::decode(&encoded).unwrap();
    assert_eq!(chunk.encode(), encoded);
    let blocks = chunk.decode_blocks().unwrap();
    assert_eq!(blocks[0].entry(3).encode_leaf(), get_example_value("leaf", "leaf").as_bytes());
    // Each entry is a flags byte, a leaf header with a 2-byte length, and a body with a 4-byte length.
    let uncompressed_size: usize =
        blocks[0].entries().map(|entry| 1 + 2 + entry.header.len() + 4 + entry.body().unwrap().len()).sum();
    assert_eq!(decode_hex(&get_example_value("chunk", "block"))[12..], (uncompressed_size as u32).to_le_bytes());
}

#[test]
fn epoch_record_matches_its_example_and_its_thresholds_are_signed() {
    let record = build_epoch_record(build_epoch(1, 1, None));
    assert!(record.as_str() == get_example("epoch-record"), "docs/formats.md should show:\n{record}");
    let weakened: Record = record.as_str().replace(r#""m_pol":2"#, r#""m_pol":1"#).parse().unwrap();
    assert!(Roster::from_chain(&[build_owners_record(), record]).is_ok());
    assert!(matches!(Roster::from_chain(&[build_owners_record(), weakened]), Err(Error::BadSignature(_))));
}
