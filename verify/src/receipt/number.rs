//! The canonical text and the exact value of a JSON number.

use std::{borrow::Cow, cmp::Ordering};

/// Every integer of this many characters is exact as a double.
const MAX_EXACT_INTEGER_LENGTH: usize = 15;

/// Returns the form that the valid JSON number `text` has in a receipt's id: its RFC 8785 form if that has the same
/// decimal value, and otherwise `text`.
#[inline]
pub fn canonicalize_number(text: &str) -> Cow<'_, str> {
    let is_canonical_integer = text.len() <= MAX_EXACT_INTEGER_LENGTH
        && text != "-0"
        && !text.bytes().any(|byte| matches!(byte, b'.' | b'e' | b'E'));
    if is_canonical_integer {
        return text.into();
    }
    let Some(double) = text.parse::<f64>().ok().filter(|double| double.is_finite()) else { return text.into() };
    let mut buffer = ryu_js::Buffer::new();
    let shortest = buffer.format_finite(double);
    if shortest != text && Decimal::from_json_number(shortest) == Decimal::from_json_number(text) {
        shortest.to_owned().into()
    } else {
        text.into()
    }
}

/// The exact value of a JSON number, ordered numerically: `sign × 0.digits × 10^exponent`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decimal {
    /// The result of comparing the number with zero.
    sign: Ordering,
    exponent: i64,
    /// ASCII digits, without leading or trailing zeros.
    digits: Vec<u8>,
}

impl Decimal {
    /// Returns the value of the valid JSON number `text`. An exponent beyond `i64` saturates.
    pub fn from_json_number(text: &str) -> Self {
        let (mantissa, power) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let power = power.parse().unwrap_or(if power.starts_with('-') { i64::MIN } else { i64::MAX });
        let magnitude = mantissa.trim_start_matches('-');
        let (integer, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
        let mut digits: Vec<u8> = integer.bytes().chain(fraction.bytes()).skip_while(|digit| *digit == b'0').collect();
        let exponent = power.saturating_add(digits.len() as i64 - fraction.len() as i64);
        while digits.last() == Some(&b'0') {
            digits.pop();
        }
        if digits.is_empty() {
            return Self { sign: Ordering::Equal, exponent: 0, digits };
        }
        let sign = if text.starts_with('-') { Ordering::Less } else { Ordering::Greater };
        Self { sign, exponent, digits }
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let magnitude_order = (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        self.sign.cmp(&other.sign).then(if self.sign.is_lt() { magnitude_order.reverse() } else { magnitude_order })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_are_ordered_numerically() {
        let ascending =
            ["-1e400", "-10", "-9.5", "-0.01", "0", "1e-400", "0.5", "9007199254740992", "9007199254740993"];
        assert!(ascending.map(Decimal::from_json_number).is_sorted_by(|left, right| left < right));
        assert_eq!(Decimal::from_json_number("1.50e2"), Decimal::from_json_number("150"));
        assert_eq!(Decimal::from_json_number("-0.0"), Decimal::from_json_number("0"));
    }
}
