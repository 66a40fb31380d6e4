//! The JSON scanner and its users: receipt ids, field lookup and DSSE envelopes. The results are compared with those of
//! `serde_json` and `serde_json_canonicalizer`.
#![no_main]

use counterfoil_fuzz::{
    corpus::write_seeds,
    samples::{RECEIPTS, derive_key},
};
use counterfoil_verify::{
    Hash, dsse, fields,
    json::{Cursor, JsonErrorCause, Token},
    receipt::{self, Decimal},
    shard,
};
use serde_json::{Value, value::RawValue};

const TARGET_NAME: &str = "json";

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| {
    let _ = fields::get_values_at_path(data, "data.order");
    let _ = dsse::UnverifiedEnvelope::parse(data);
    let _ = shard::parse_subject(data);
    fuzz_canonicalization(data);
});

fn fuzz_canonicalization(data: &[u8]) {
    let reference_result = serde_json::from_slice::<Value>(data);
    let canonical = match receipt::canonicalize_json(data) {
        Ok(canonical) => canonical,
        Err(error) => {
            let _ = error.count_preceding_lines(data);
            let is_stricter_rule = matches!(error.cause, JsonErrorCause::DuplicateKey(_) | JsonErrorCause::TooDeep);
            assert!(reference_result.is_err() || is_stricter_rule, "valid JSON was rejected: {error}");
            return;
        }
    };
    // `RawValue` checks only the syntax, so it also accepts numbers outside the range of `f64`.
    serde_json::from_slice::<&RawValue>(data).unwrap();
    assert_eq!(receipt::canonicalize_json(&canonical).unwrap(), canonical);
    let expected_id = canonical.starts_with(b"{").then(|| Hash::digest(&canonical));
    assert_eq!(receipt::id(data).ok(), expected_id);

    let Ok(value) = reference_result else { return };
    if scan_for_exact_numbers(&mut Cursor::new(data).unwrap()) {
        assert_eq!(str::from_utf8(&canonical).unwrap(), serde_json_canonicalizer::to_string(&value).unwrap());
    }
}

/// Consumes the next value, and returns true if RFC 8785 would round none of its numbers. The canonical form differs
/// from RFC 8785 only for numbers that it would round.
fn scan_for_exact_numbers(cursor: &mut Cursor) -> bool {
    let mut is_exact = true;
    match cursor.next_value().unwrap() {
        Token::Number(text) => {
            let rounded = serde_json_canonicalizer::to_string(&text.parse::<f64>().unwrap());
            is_exact =
                rounded.is_ok_and(|rounded| Decimal::from_json_number(&rounded) == Decimal::from_json_number(text));
        }
        Token::Array => {
            while cursor.next_element().unwrap() {
                is_exact &= scan_for_exact_numbers(cursor);
            }
        }
        Token::Object => {
            while cursor.next_key().unwrap().is_some() {
                is_exact &= scan_for_exact_numbers(cursor);
            }
        }
        Token::String(_) | Token::Literal(_) => {}
    }
    is_exact
}

fn seed_corpus() {
    write_seeds(TARGET_NAME, RECEIPTS.lines());
    let key = derive_key("writer");
    write_seeds(TARGET_NAME, RECEIPTS.lines().map(|line| dsse::sign_envelope(line.as_bytes(), &key).unwrap()));
    let edge_cases =
        [r#"{"\ue000":[-0,1e21,1E-7,4.50],"\ud83d\ude00":"\n\u007f","":null}"#, "[9007199254740993,1e999]"];
    write_seeds(TARGET_NAME, edge_cases);
}
