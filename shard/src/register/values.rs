//! The register's values that are parsed from strings: budgets, durations and key backends.

use std::{fmt, num::NonZeroU32, ops::RangeInclusive, time::Duration};

use counterfoil_verify::duration::parse_duration;
use serde::Deserialize;

pub const MILLIS_PER_SECOND: u64 = 1000;
pub const MILLIS_PER_DAY: u64 = 86_400 * MILLIS_PER_SECOND;
/// One second to one week.
const BUDGET_PERIOD_SECONDS: RangeInclusive<u64> = 1..=7 * 86_400;
/// One second to one year.
const DURATION_MILLIS: RangeInclusive<u64> = MILLIS_PER_SECOND..=366 * MILLIS_PER_DAY;

/// The reason why a string is not a valid register value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ValueError {
    #[error("budget {text:?} is invalid; write a count above zero per s, m, h, d or w, such as \"100/s\"")]
    InvalidBudget { text: String },
    #[error("the unit M in {text:?} could mean minutes or months; write \"min\", or use days")]
    AmbiguousUnit { text: String },
    #[error("duration {text:?} is invalid; write one second to one year, with its unit, such as \"30s\" or \"24h\"")]
    InvalidDuration { text: String },
    /// The text is omitted, because it may be a private key that was pasted by mistake.
    #[error("a purpose's `key` must be \"file\", \"pkcs11:LABEL\" or \"kms:KEY_ID\"")]
    InvalidKeyBackend,
}

/// A rate limit of `count` requests per `period`. All of them may arrive in one burst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Budget {
    pub count: NonZeroU32,
    pub period: Duration,
}

impl Budget {
    pub(super) const fn per_second(count: u32) -> Self {
        Self { count: NonZeroU32::new(count).expect("default budgets are not zero"), period: Duration::from_secs(1) }
    }

    /// The time in which the budget regains one request. It is never zero.
    pub fn refill_interval(self) -> Duration {
        (self.period / self.count.get()).max(Duration::from_nanos(1))
    }

    /// Divides the rate and the burst size by `divisor`. The burst size is at least 1.
    pub fn divide_by(self, divisor: NonZeroU32) -> Self {
        let count = NonZeroU32::new(self.count.get() / divisor).unwrap_or(NonZeroU32::MIN);
        let period = self.refill_interval().saturating_mul(divisor.get()).saturating_mul(count.get());
        Self { count, period }
    }

    fn parse(text: &str) -> Option<Self> {
        let (count, unit) = text.split_once('/')?;
        let count = count.trim().parse().ok()?;
        let unit = unit.trim();
        let period = parse_duration(&format!("1{}", unit.to_lowercase())).ok()?;
        let is_valid = unit.starts_with(char::is_alphabetic) && BUDGET_PERIOD_SECONDS.contains(&period.as_secs());
        is_valid.then_some(Self { count, period })
    }
}

impl TryFrom<String> for Budget {
    type Error = ValueError;

    fn try_from(text: String) -> Result<Self, ValueError> {
        Self::parse(&text).ok_or(ValueError::InvalidBudget { text })
    }
}

/// A duration in milliseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct DurationMillis(pub u64);

impl DurationMillis {
    pub(super) const fn from_seconds(seconds: u64) -> Self {
        Self(seconds * MILLIS_PER_SECOND)
    }

    /// The number of whole seconds.
    pub fn as_seconds(self) -> u64 {
        self.0 / MILLIS_PER_SECOND
    }
}

impl fmt::Display for DurationMillis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", Duration::from_millis(self.0))
    }
}

impl TryFrom<String> for DurationMillis {
    type Error = ValueError;

    fn try_from(text: String) -> Result<Self, ValueError> {
        if text.split(|character: char| !character.is_alphabetic()).any(|unit| unit == "M") {
            return Err(ValueError::AmbiguousUnit { text });
        }
        match parse_duration(&text.to_lowercase()).map(|duration| duration.as_millis() as u64) {
            Ok(millis) if DURATION_MILLIS.contains(&millis) => Ok(Self(millis)),
            _ => Err(ValueError::InvalidDuration { text }),
        }
    }
}

/// The store that holds a purpose's private key.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum KeyBackend {
    #[default]
    File,
    /// A PKCS#11 token, with the key's label.
    Pkcs11(String),
    /// AWS KMS, with the key's id, alias or ARN.
    Kms(String),
}

impl TryFrom<String> for KeyBackend {
    type Error = ValueError;

    fn try_from(text: String) -> Result<Self, ValueError> {
        match text.split_once(':').filter(|(_, key_name)| !key_name.is_empty()) {
            None if text.eq_ignore_ascii_case("file") => Ok(Self::File),
            Some((scheme, label)) if scheme.eq_ignore_ascii_case("pkcs11") => Ok(Self::Pkcs11(label.into())),
            Some((scheme, id)) if scheme.eq_ignore_ascii_case("kms") => Ok(Self::Kms(id.into())),
            _ => Err(ValueError::InvalidKeyBackend),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse<T: TryFrom<String>>(text: &str) -> Result<T, T::Error> {
        T::try_from(text.into())
    }

    #[test]
    fn budget_requires_positive_count_and_one_unit() {
        assert_eq!(parse("100 / S"), Ok(Budget::per_second(100)));
        for text in ["fast", "0/s", "1/0s", "1/ms", "1/year", "1/s 18446744073709551614s 1000ms"] {
            assert_eq!(parse::<Budget>(text), Err(ValueError::InvalidBudget { text: text.into() }));
        }
    }

    #[test]
    fn divided_budget_keeps_its_rate_when_burst_rounds_up() {
        let budget = Budget::per_second(5).divide_by(NonZeroU32::new(10).unwrap());
        assert_eq!(budget, Budget { count: NonZeroU32::MIN, period: Duration::from_secs(2) });
    }

    #[test]
    fn duration_requires_unambiguous_unit_and_valid_range() {
        assert_eq!(parse("24H"), Ok(DurationMillis(MILLIS_PER_DAY)));
        assert_eq!(parse::<DurationMillis>("1M"), Err(ValueError::AmbiguousUnit { text: "1M".into() }));
        for text in ["24", "999ms", "367d", "18446744073709551615s 1000ms", "18446744073709553s"] {
            assert_eq!(parse::<DurationMillis>(text), Err(ValueError::InvalidDuration { text: text.into() }));
        }
    }

    #[test]
    fn key_backend_requires_known_scheme_and_key_name() {
        assert_eq!(parse("File"), Ok(KeyBackend::File));
        assert_eq!(parse("pkcs11:label"), Ok(KeyBackend::Pkcs11("label".into())));
        assert_eq!(parse("KMS:arn:aws:kms"), Ok(KeyBackend::Kms("arn:aws:kms".into())));
        for text in ["", "kms:", "file:path"] {
            assert_eq!(parse::<KeyBackend>(text), Err(ValueError::InvalidKeyBackend));
        }
    }
}
