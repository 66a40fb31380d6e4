//! Locates the field in which a logged entry differs from the replayed one. This runs only after replay has failed.

use counterfoil_verify::text::escape_unprintable;
use serde_json::Value;

use crate::{entry::Entry, error::ReplayError};

/// The minter controls the logged value, so values in the error message are truncated to this length.
const MAX_VALUE_CHARS: usize = 256;

/// Returns an error that names the innermost field in which the entries differ, with both values.
pub fn describe_mismatch(index: u64, logged: &Entry, expected: &Entry) -> ReplayError {
    let [logged_json, expected_json] =
        [logged, expected].map(|entry| serde_json::to_value(entry).expect("an entry always serializes to JSON"));
    let mut path = Vec::new();
    let mut logged_value = &logged_json;
    let mut expected_value = &expected_json;
    while let Some(key) = find_differing_key(logged_value, expected_value) {
        path.push(key);
        logged_value = &logged_value[key];
        expected_value = &expected_value[key];
    }
    ReplayError::FieldMismatch {
        index,
        field: path.join("."),
        logged: format_value(logged_value),
        expected: format_value(expected_value),
    }
}

/// If both values are objects, returns a key whose values differ. An absent key counts as null.
fn find_differing_key<'a>(left: &'a Value, right: &'a Value) -> Option<&'a str> {
    let keys = left.as_object()?.keys().chain(right.as_object()?.keys());
    keys.map(String::as_str).find(|key| left[key] != right[key])
}

fn format_value(value: &Value) -> String {
    escape_unprintable(&value.to_string()).chars().take(MAX_VALUE_CHARS).collect()
}
