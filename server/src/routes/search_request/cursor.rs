//! The text of a cursor: `time~fingerprint~as_of~since~positions`, with the positions joined by dots.

use counterfoil_log::search::HeadRefSet;
use counterfoil_verify::{leaf::Time, text};

/// The state from which any replica can resume a search.
pub struct Cursor {
    pub evaluated_at: Time,
    /// Identifies the query and its order.
    pub fingerprint: String,
    pub as_of: HeadRefSet,
    pub since: HeadRefSet,
    /// The position in each feed of `as_of`.
    pub positions: Vec<u64>,
}

impl Cursor {
    /// Parses the output of [`encode_cursor`]. Returns `None` if `encoded` is malformed.
    pub fn parse(encoded: &str) -> Option<Self> {
        let fields: Vec<_> = encoded.split('~').collect();
        let [evaluated_at, fingerprint, as_of, since, positions] = fields[..] else { return None };
        Some(Self {
            evaluated_at: Time(text::parse_decimal(evaluated_at)?),
            fingerprint: fingerprint.into(),
            as_of: as_of.parse().ok()?,
            since: since.parse().ok()?,
            positions: positions.split_terminator('.').map(text::parse_decimal).collect::<Option<_>>()?,
        })
    }
}

/// Encodes the fields of a [`Cursor`]. It borrows them, because a tail encodes a cursor for every match.
pub fn encode_cursor(
    evaluated_at: Time,
    fingerprint: &str,
    as_of: &HeadRefSet,
    since: &HeadRefSet,
    positions: &[u64],
) -> String {
    let positions: Vec<_> = positions.iter().map(u64::to_string).collect();
    format!("{}~{fingerprint}~{as_of}~{since}~{}", evaluated_at.0, positions.join("."))
}
