//! The signature lines of C2SP signed notes.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, error::ParseError, text};

/// The number of bytes of the timestamp that starts a cosignature.
pub(crate) const TIMESTAMP_LENGTH: usize = 8;
const COSIGNATURE_LENGTH: usize = TIMESTAMP_LENGTH + ed25519_dalek::SIGNATURE_LENGTH;

/// An unverified signature line: `— name base64(keyID ‖ bytes)`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Signature {
    /// The name of the signer's key.
    pub name: String,
    /// The ID of the signer's key.
    pub key_id: [u8; 4],
    /// The signature. A cosignature starts with its timestamp.
    pub bytes: Vec<u8>,
}

impl Signature {
    /// The timestamp of an Ed25519 cosignature, in seconds since 1970. Returns `None` if the line has another length,
    /// or if the timestamp is 2^63 or more, which C2SP forbids.
    pub fn time(&self) -> Option<u64> {
        let seconds = u64::from_be_bytes(*self.bytes.first_chunk()?);
        (self.bytes.len() == COSIGNATURE_LENGTH && seconds < 1 << 63).then_some(seconds)
    }

    fn parse_line(line: &str) -> Option<Self> {
        let (name, encoded) = line.strip_prefix("— ")?.split_once(' ')?;
        let decoded = text::decode_base64(encoded)?;
        let (key_id, bytes) = decoded.split_first_chunk()?;
        if !is_valid_key_name(name) || bytes.is_empty() {
            return None;
        }
        Some(Self { name: name.into(), key_id: *key_id, bytes: bytes.into() })
    }
}

impl FromStr for Signature {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        Ok(Self::parse_line(line).ok_or(ParseError::SignatureLine)?)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "— {} {}", self.name, text::encode_base64([self.key_id.as_slice(), &self.bytes].concat()))
    }
}

pub(crate) fn is_valid_key_name(name: &str) -> bool {
    let is_forbidden = |character: char| character == '+' || character.is_whitespace() || character.is_control();
    !name.is_empty() && !name.contains(is_forbidden)
}
