//! Time expressions in queries. An expression that could mean two different times is rejected.

use std::{ops::Range, time::Duration};

use jiff::{
    SignedDuration, Timestamp,
    civil::{Date, DateTime},
    tz::Offset,
};

use crate::{error::QueryError, leaf::Time, text};

const DATE_LENGTH: usize = "2027-01-31".len();
/// A duration's number is below this value, so that the duration in milliseconds fits an `i64`.
const UNIT_COUNT_LIMIT: u64 = 1 << 32;
const NANOSECONDS_PER_MILLISECOND: u128 = 1_000_000;

/// Parses a whole number followed by `s`, `m` (minutes), `h`, `d` or `w`.
pub fn parse_duration(expression: &str) -> Option<Duration> {
    let unit_start = expression.find(|character: char| !character.is_ascii_digit())?;
    let (digits, unit) = expression.split_at(unit_start);
    let unit_count = text::parse_decimal(digits).filter(|count| *count < UNIT_COUNT_LIMIT)?;
    match unit {
        "s" | "S" => Some(Duration::from_secs(unit_count)),
        // `M` is rejected, because some tools read it as months.
        "m" | "min" => Some(Duration::from_mins(unit_count)),
        "h" | "H" => Some(Duration::from_hours(unit_count)),
        "d" | "D" => Some(Duration::from_hours(unit_count * 24)),
        "w" | "W" => Some(Duration::from_hours(unit_count * 24 * 7)),
        _ => None,
    }
}

/// Parses a date as that day in UTC, or an RFC 3339 instant as an empty range.
pub(super) fn parse_absolute_time(expression: &str) -> Option<Range<Timestamp>> {
    // This conventional value for "never" is one day past jiff's last instant.
    if expression.starts_with("9999-12-31") {
        return Some(Timestamp::MAX..Timestamp::MAX);
    }
    match expression.as_bytes() {
        [_, _, _, _, b'-', _, _, b'-', _, _] => {
            let date: Date = expression.parse().ok()?;
            let start = Offset::UTC.to_timestamp(date.into()).ok()?;
            Some(start..start.checked_add(SignedDuration::from_hours(24)).ok()?)
        }
        [_, _, _, _, b'-', _, _, b'-', ..] => expression.parse().ok().map(|instant| instant..instant),
        _ => None,
    }
}

/// Parses a duration as the instant that long before `now`, or as 1970 if that is earlier.
fn parse_relative_time(expression: &str, now: Time) -> Option<Range<Timestamp>> {
    let age = parse_duration(expression)?;
    let instant = Timestamp::from_millisecond(now.0.saturating_sub(age.as_millis() as u64) as i64).ok()?;
    Some(instant..instant)
}

/// Parses a date, an RFC 3339 instant, or a duration before `now`. An instant gives an empty range.
pub(super) fn parse_time_expression(expression: &str, now: Time) -> Result<Range<Timestamp>, QueryError> {
    if let Some(range) = parse_absolute_time(expression).or_else(|| parse_relative_time(expression, now)) {
        return Ok(range);
    }
    if expression.len() > DATE_LENGTH && expression.parse::<DateTime>().is_ok() {
        return Err(QueryError::MissingTimeZone(expression.into()));
    }
    Err(QueryError::InvalidTime(expression.into()))
}

/// Returns the first time at or after `instant` that a leaf can state.
pub(super) fn round_up_to_leaf_time(instant: Timestamp) -> Time {
    let milliseconds = (instant.as_nanosecond().max(0) as u128).div_ceil(NANOSECONDS_PER_MILLISECOND) as u64;
    Time(milliseconds.min(Timestamp::MAX.as_millisecond() as u64))
}
