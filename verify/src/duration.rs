//! Durations in options and configuration files.

use std::time::Duration;

/// Adding this to a clock reading cannot overflow.
const MAX_DURATION: Duration = Duration::from_hours(1000 * 366 * 24);
/// `humantime` panics on a sum of exactly 2^64 seconds, which cannot be written with this many digits.
const MAX_DIGIT_COUNT: usize = 11;

/// Why [`parse_duration`] rejected its input.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum DurationError {
    /// The text is not a sequence of numbers with units.
    #[error(transparent)]
    Syntax(#[from] humantime::DurationError),
    /// The duration is over 1,000 years, or has more than 11 digits.
    #[error("a duration must be at most 1,000 years, in at most {MAX_DIGIT_COUNT} digits")]
    TooLong,
}

/// Parses a duration of at most 1,000 years, such as `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    if text.bytes().filter(u8::is_ascii_digit).count() > MAX_DIGIT_COUNT {
        return Err(DurationError::TooLong);
    }
    let duration = humantime::parse_duration(text)?;
    if duration > MAX_DURATION {
        return Err(DurationError::TooLong);
    }
    Ok(duration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_summed_and_bounded() {
        assert_eq!(parse_duration("1h 30m"), Ok(Duration::from_mins(90)));
        assert_eq!(parse_duration("1003y"), Err(DurationError::TooLong));
        assert_eq!(parse_duration("18446744073709551615s 1s"), Err(DurationError::TooLong));
        assert!(matches!(parse_duration("soon"), Err(DurationError::Syntax(_))));
    }
}
