//! The encodings that the text formats share.

use std::borrow::Cow;

use base64::{
    alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
    prelude::{BASE64_STANDARD, Engine},
};

pub(crate) const BYTE_ORDER_MARK: char = '\u{feff}';

/// Encodes `bytes` as standard, padded base64.
pub fn encode_base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// Decodes standard, padded base64. It rejects every non-canonical encoding.
pub fn decode_base64(encoded: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(encoded).ok()
}

/// Decodes base64 as DSSE allows it: in the standard or the URL-safe alphabet, with or without padding.
pub(crate) fn decode_base64_lenient(encoded: &str) -> Option<Vec<u8>> {
    let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let decode = |alphabet| GeneralPurpose::new(alphabet, config).decode(encoded).ok();
    decode(&alphabet::STANDARD).or_else(|| decode(&alphabet::URL_SAFE))
}

/// Parses a decimal integer that has no sign and no leading zeros.
pub fn parse_decimal(digits: &str) -> Option<u64> {
    let has_leading_zero = digits != "0" && digits.starts_with('0');
    if has_leading_zero || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    digits.parse().ok()
}

/// Reverts the changes that editors, shells and git make to a text file: a byte order mark, CRLF line ends, and
/// whitespace at either end. The result ends with one LF.
///
/// No signed format allows CR, so this cannot turn one signed text into another.
pub fn normalize_text(file_content: &str) -> String {
    let text = file_content.trim_start_matches(BYTE_ORDER_MARK).trim_ascii();
    if text.contains('\r') { text.replace("\r\n", "\n") + "\n" } else { [text, "\n"].concat() }
}

/// Replaces each character that could control a terminal, or hide or reorder displayed text, with its JSON escape.
pub fn escape_unprintable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return text.into();
    }
    let escape = |character: char| {
        if is_unprintable(character) { format!("\\u{:04x}", u32::from(character)) } else { character.into() }
    };
    text.chars().map(escape).collect()
}

/// Returns true for control characters, zero-width characters, line and paragraph separators, and bidirectional marks.
fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Implements `Serialize` and `Deserialize` for a type through its `Display` and `FromStr`.
macro_rules! impl_serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.to_string())
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use impl_serde_as_text;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_decimal_accepts_only_the_canonical_form() {
        assert_eq!(parse_decimal("0"), Some(0));
        assert_eq!(parse_decimal("18446744073709551615"), Some(u64::MAX));
        for digits in ["", "00", "01", "+1", "-1", " 1", "18446744073709551616"] {
            assert_eq!(parse_decimal(digits), None, "{digits:?}");
        }
    }

    #[test]
    fn only_lenient_base64_accepts_other_alphabets_and_padding() {
        for encoded in ["+/8", "-_8=", "-_8"] {
            assert_eq!(decode_base64(encoded), None);
            assert_eq!(decode_base64_lenient(encoded), decode_base64("+/8="));
        }
    }
}
