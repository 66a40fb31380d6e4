//! Parsing that `broker.toml` and `rules.toml` share.

use std::{ops::RangeInclusive, time::Duration};

use counterfoil_api::parse_duration;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};

/// The provisioner limits a lease to three hours, which must cover a rotation interval plus a statement's timeout.
const DURATION_RANGE: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_hours(1);

/// A syntax or type error in a TOML file.
///
/// It has no source, because the parser's error quotes the line, which may hold a misplaced password.
#[derive(Debug, thiserror::Error)]
#[error("line {line_number}: {message}")]
pub struct TomlError {
    pub line_number: usize,
    pub message: String,
}

pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, TomlError> {
    toml::from_str(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let newline_count = text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        TomlError { line_number: newline_count + 1, message: error.message().into() }
    })
}

/// Deserializes a string such as `"30s"` to a duration in [`DURATION_RANGE`].
pub fn deserialize_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    match parse_duration(&String::deserialize(deserializer)?) {
        Ok(duration) if DURATION_RANGE.contains(&duration) => Ok(duration),
        _ => {
            Err(D::Error::custom("expected a duration of at least 1ms and at most an hour, such as \"30s\" or \"5m\""))
        }
    }
}
