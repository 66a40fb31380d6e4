//! Parsers that assert that a value survives a round trip. Each returns `None` if its input is invalid.

use std::{fmt::Debug, str::FromStr};

use serde::{Serialize, de::DeserializeOwned};

/// Parses `text`, and asserts that formatting and parsing the value gives an equal value.
pub fn check_text_round_trip<T: FromStr<Err: Debug> + ToString + PartialEq + Debug>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    Some(value)
}

/// Parses `text` in a format with one encoding per value, and asserts that formatting the value reproduces `text`.
pub fn check_exact_round_trip<T: FromStr + ToString>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string(), text);
    Some(value)
}

/// Parses the JSON `bytes`, and asserts that the value's serialization is unchanged by another round trip.
pub fn check_json_round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let value: T = serde_json::from_slice(bytes).ok()?;
    let json = to_json(&value);
    assert_eq!(to_json(&serde_json::from_str::<T>(&json).unwrap()), json);
    Some(value)
}

/// Serializes `value` as compact JSON.
pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap()
}
