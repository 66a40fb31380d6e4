//! The rules for receipts, and their ids.

use counterfoil_verify::{
    Hash,
    json::{Expected, JsonErrorCause},
    receipt::{self, MAX_BYTES, MAX_DEPTH},
};
use proptest::{prelude::*, sample::Index};
use serde_json::{Map, Value, json};

use crate::build_proptest_config;

fn canonicalize(json: &str) -> String {
    String::from_utf8(receipt::canonicalize_json(json.as_bytes()).unwrap()).unwrap()
}

fn get_error_cause(json: impl AsRef<[u8]>) -> JsonErrorCause {
    receipt::id(json.as_ref()).unwrap_err().cause
}

/// The strings are short, so that keys share prefixes, and use characters whose UTF-8 and UTF-16 orders differ.
fn generate_string() -> impl Strategy<Value = String> {
    prop_oneof!["[a-c\"\\\\/,\\x00-\\x20\\x7fé\u{2028}\u{d7ff}\u{e000}\u{ffff}\u{10000}😀]{0,3}", "\\PC{0,20}"]
}

fn generate_object(values: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    prop::collection::vec((generate_string(), values), 0..6).prop_map(|members| Map::from_iter(members).into())
}

fn generate_receipt() -> impl Strategy<Value = Value> {
    let scalars = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-(1i64 << 53)..1 << 53).prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        (-99_999..99_999, -25..25).prop_map(|(digits, power)| json!(format!("{digits}e{power}").parse::<f64>().ok())),
        generate_string().prop_map(Value::from),
    ];
    generate_object(scalars.prop_recursive(4, 40, 5, |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from), generate_object(inner)]
    }))
}

/// Encodes `value` with its keys reversed, every character escaped, and whitespace wherever JSON allows it.
fn encode_non_canonically(value: &Value) -> String {
    let encode_string =
        |text: &str| format!("\"{}\"", String::from_iter(text.encode_utf16().map(|unit| format!("\\u{unit:04X}"))));
    match value {
        Value::String(text) => encode_string(text),
        Value::Array(items) => {
            format!("[\t{} ]", Vec::from_iter(items.iter().map(encode_non_canonically)).join(" ,\n"))
        }
        Value::Object(members) => {
            let encode_member =
                |(key, value): (&String, _)| format!("{} : {}", encode_string(key), encode_non_canonically(value));
            format!("{{\r\n{}\n}}", Vec::from_iter(members.iter().rev().map(encode_member)).join(" , "))
        }
        scalar => scalar.to_string(),
    }
}

proptest! {
    #![proptest_config(build_proptest_config(1000))]

    #[test]
    fn id_is_the_hash_of_the_rfc_8785_form_for_any_layout(value in generate_receipt()) {
        let expected = serde_json_canonicalizer::to_string(&value).unwrap();
        for encoded in [value.to_string(), format!("{value:#}"), encode_non_canonically(&value), expected.clone()] {
            prop_assert_eq!(&canonicalize(&encoded), &expected);
            prop_assert_eq!(receipt::id(encoded.as_bytes()), Ok(Hash::digest(&expected)));
        }
    }

    #[test]
    fn adjacent_numbers_never_share_an_id(mantissa in 1..u64::MAX, power in -340..310) {
        let [lower, upper] = [mantissa, mantissa + 1].map(|digits| canonicalize(&format!("{digits}e{power}")));
        prop_assert_ne!(lower, upper);
    }

    #[test]
    fn mutated_json_is_accepted_only_if_serde_json_accepts_it(
        value in generate_receipt(),
        position: Index,
        removed_count in 0..3usize,
        inserted_byte in prop::sample::select(&b"\"\\{}[],:0-+.eu \n\x00\xff"[..]),
    ) {
        let mut bytes = value.to_string().into_bytes();
        let offset = position.index(bytes.len());
        bytes.splice(offset..bytes.len().min(offset + removed_count), [inserted_byte]);
        match (receipt::canonicalize_json(&bytes), serde_json::from_slice::<Value>(&bytes)) {
            // serde_json has no error code for a number that overflows a double.
            (Ok(_), Err(error)) => prop_assert!(error.to_string().contains("out of range"), "{error}"),
            (Err(error), Ok(_)) => prop_assert!(matches!(error.cause, JsonErrorCause::DuplicateKey(_)), "{error}"),
            (Ok(canonical), Ok(_)) => prop_assert_eq!(receipt::canonicalize_json(&canonical), Ok(canonical)),
            (Err(_), Err(_)) => {}
        }
    }
}

#[test]
fn number_that_rfc_8785_would_round_keeps_its_text() {
    let too_precise = ["9223372036854775809", "9007199254740993", "900719925474099.3", "0.10000000000000001"];
    let out_of_range = ["1E400", "-1e-400", "1e99999999999999999999"];
    for number in too_precise.into_iter().chain(out_of_range) {
        assert_eq!(canonicalize(number), number);
    }
}

#[test]
fn number_that_rfc_8785_preserves_is_normalized() {
    let cases = [
        ("1.0", "1"),
        ("-0", "0"),
        ("-0.0e7", "0"),
        ("1E2", "100"),
        ("0.10", "0.1"),
        ("0.0000001", "1e-7"),
        ("1000000000000000000000", "1e+21"),
        ("9007199254740992", "9007199254740992"),
    ];
    for (number, expected) in cases {
        assert_eq!(canonicalize(number), expected);
    }
}

#[test]
fn keys_sort_by_utf_16_code_units() {
    let json = "{\"\u{ffff}\":1,\"\u{e000}\":2,\"😀\":3,\"\u{d7ff}\":4,\"a\":5,\"\":6,\"\\n\":7}";
    assert_eq!(canonicalize(json), "{\"\":6,\"\\n\":7,\"a\":5,\"\u{d7ff}\":4,\"😀\":3,\"\u{e000}\":2,\"\u{ffff}\":1}");
}

#[test]
fn duplicate_key_is_rejected_even_if_escaped_or_nested() {
    for json in [r#"{"a":1,"a":1}"#, r#"{"a":1,"b":2,"\u0061":3}"#, r#"{"x":[{"b":0,"a":1,"a":2}]}"#] {
        assert_eq!(get_error_cause(json), JsonErrorCause::DuplicateKey("a".into()), "{json}");
    }
    assert!(receipt::id(br#"{"a":{"a":1},"b":{"a":1},"A":2}"#).is_ok());
}

#[test]
fn input_other_than_one_json_object_is_rejected_with_its_cause() {
    let cases: [(&[u8], JsonErrorCause); _] = [
        (b"[{}]", JsonErrorCause::NotAnObject),
        (b"\"{}\"", JsonErrorCause::NotAnObject),
        (b"", JsonErrorCause::UnexpectedEnd(Expected::Value)),
        (b"{} {}", JsonErrorCause::UnexpectedCharacter(Expected::EndOfInput, '{')),
        (b"{\"a\":1,}", JsonErrorCause::UnexpectedCharacter(Expected::Key, '}')),
        (b"{\"a\":01}", JsonErrorCause::UnexpectedCharacter(Expected::CommaOrObjectEnd, '1')),
        (b"{\"a\":NaN}", JsonErrorCause::UnexpectedCharacter(Expected::Value, 'N')),
        (b"{\"a\":\"\\ud800\"}", JsonErrorCause::InvalidEscape),
        (b"{\"a\":\"\t\"}", JsonErrorCause::ControlCharacter),
        (b"{\"a\":\"\\", JsonErrorCause::UnclosedString),
        (b"{\"a\":\"\xe9\"}", JsonErrorCause::NotUtf8),
    ];
    for (json, expected) in cases {
        assert_eq!(get_error_cause(json), expected, "{}", json.escape_ascii());
    }
}

#[test]
fn limits_are_exactly_one_mebibyte_and_64_levels() {
    assert_eq!(MAX_BYTES, 1 << 20);
    let build_sized = |size: usize| format!(" {{\"a\":\"{}\"}}\n", "x".repeat(size - r#"{"a":""}"#.len()));
    assert!(receipt::id(build_sized(MAX_BYTES).as_bytes()).is_ok());
    assert_eq!(get_error_cause(build_sized(MAX_BYTES + 1)), JsonErrorCause::TooLarge(MAX_BYTES + 1));

    assert_eq!(MAX_DEPTH, 64);
    for (opening, closing) in [("[", "]"), ("{\"a\":", "}")] {
        let build_nested =
            |depth: usize| format!("{{\"a\":{}1{}}}", opening.repeat(depth - 1), closing.repeat(depth - 1));
        assert!(receipt::id(build_nested(MAX_DEPTH).as_bytes()).is_ok());
        assert_eq!(get_error_cause(build_nested(MAX_DEPTH + 1)), JsonErrorCause::TooDeep);
        assert_eq!(get_error_cause(build_nested(100_000)), JsonErrorCause::TooDeep);
    }
}

#[test]
fn decision_needs_a_top_level_outcome() {
    let decision = br#"{"\u006futcome":"deny"}"#;
    assert_eq!(receipt::compute_decision_id(decision), Ok(receipt::id(decision).unwrap()));
    let error = receipt::compute_decision_id(br#"{"data":{"outcome":"deny"}}"#).unwrap_err();
    assert_eq!(error.cause, JsonErrorCause::MissingOutcome);
}
