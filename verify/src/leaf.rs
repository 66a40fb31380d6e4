//! The leaf: one JSON line that commits to a body without revealing it.
//!
//! ```text
//! {"v":1,"kind":"receipt","time":"2027-01-02T08:00:00.000Z","writer":"ci","sha256":"<hex of SHA-256(salt ‖ body)>"}
//! ```
//!
//! The bytes before the hex digits are the leaf's header, which `docs/formats.md` calls its stamp. Entries that are
//! written together share a header, so it is stored and hashed once for all of them.

use std::{fmt, str::FromStr};

use jiff::Timestamp;
use sha2::{Digest, Sha256};

pub use crate::kind::{DECISION_KIND, RECEIPT_KIND, is_receipt_kind, is_searchable_kind};
use crate::{
    Error, Hash, Result,
    error::{Format, ParseError, Unsupported},
    merkle::LEAF_PREFIX,
    text,
};

const VERSION_1_PREFIX: &str = r#"{"v":1,"#;
const LEAF_SUFFIX: &[u8] = br#""}"#;
const MAX_NAME_LENGTH: usize = 64;

/// Random bytes that are hashed with a body, so that a leaf cannot confirm a guess at the body.
pub type Salt = [u8; 16];

/// Returns `SHA-256(salt ‖ body)`.
#[inline]
pub fn compute_commitment(salt: &Salt, body: &[u8]) -> Hash {
    Hash::digest_parts(&[salt, body])
}

/// Checks a kind, or the name of a writer, replica or shard: 1 to 64 of `A-Z a-z 0-9 . _ - @`.
pub fn validate_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte);
    if name.is_empty() || name.len() > MAX_NAME_LENGTH || !name.bytes().all(is_allowed) {
        return Err(ParseError::Name.into());
    }
    Ok(())
}

/// Milliseconds since 1970. Its text form is RFC 3339 in UTC, with three decimals.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub u64);

impl Time {
    /// Converts seconds since 1970, such as a cosignature's timestamp. It saturates.
    pub fn from_seconds(seconds: u64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    /// Whole seconds since 1970.
    pub fn as_seconds(self) -> u64 {
        self.0 / 1000
    }
}

// Leaves, records and stored trace causes contain this text, so it must not change.
impl fmt::Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let milliseconds = i64::try_from(self.0).ok();
        let timestamp = milliseconds.and_then(|milliseconds| Timestamp::from_millisecond(milliseconds).ok());
        write!(formatter, "{:.3}", timestamp.unwrap_or(Timestamp::MAX))
    }
}

impl FromStr for Time {
    type Err = Error;

    fn from_str(rfc_3339: &str) -> Result<Self> {
        let timestamp: Timestamp = rfc_3339.parse().map_err(|_| ParseError::Time)?;
        let milliseconds = timestamp.as_millisecond().try_into().map_err(|_| ParseError::Time)?;
        Ok(Self(milliseconds))
    }
}

text::impl_serde_as_text!(Time);

/// The metadata that a leaf states about its entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LeafHeader<'a> {
    /// The entry's kind, such as [`RECEIPT_KIND`].
    pub kind: &'a str,
    /// When the replica logged the entry, by its own clock.
    pub time: Time,
    /// The name of the access token that sent the entry.
    pub writer: &'a str,
}

impl<'a> LeafHeader<'a> {
    /// Returns the leaf up to its commitment. `kind` and `writer` must pass [`validate_name`].
    pub fn encode(&self) -> String {
        let Self { kind, time, writer } = self;
        format!(r#"{VERSION_1_PREFIX}"kind":"{kind}","time":"{time}","writer":"{writer}","sha256":""#)
    }

    /// Parses a leaf up to its commitment.
    pub fn decode(encoded_header: &'a [u8]) -> Result<Self> {
        let Some(fields) = encoded_header.strip_prefix(VERSION_1_PREFIX.as_bytes()) else {
            return Err(Unsupported::Version(Format::Leaf).into());
        };
        Ok(Self::parse_fields(fields).ok_or(ParseError::LeafHeader)?)
    }

    fn parse_fields(fields: &'a [u8]) -> Option<Self> {
        let rest = str::from_utf8(fields).ok()?;
        let (kind, rest) = rest.strip_prefix(r#""kind":""#)?.split_once('"')?;
        let (time, rest) = rest.strip_prefix(r#","time":""#)?.split_once('"')?;
        let writer = rest.strip_prefix(r#","writer":""#)?.strip_suffix(r#"","sha256":""#)?;
        validate_name(kind).ok()?;
        validate_name(writer).ok()?;
        Some(Self { kind, time: time.parse().ok()?, writer })
    }
}

/// Returns the leaf that has `encoded_header` and `commitment`.
pub fn encode_leaf(encoded_header: &[u8], commitment: &Hash) -> Vec<u8> {
    [encoded_header, const_hex::Buffer::<32>::new().format(&commitment.0).as_bytes(), LEAF_SUFFIX].concat()
}

/// Splits `leaf` into its encoded header and its commitment.
pub fn split_leaf(leaf: &[u8]) -> Result<(&[u8], Hash)> {
    let split = || {
        let (encoded_header, hex) = leaf.strip_suffix(LEAF_SUFFIX)?.split_last_chunk::<64>()?;
        let commitment = Hash::from_hex(str::from_utf8(hex).ok()?)?;
        // Encoding the leaf again rejects upper-case hex.
        (encode_leaf(encoded_header, &commitment) == leaf).then_some((encoded_header, commitment))
    };
    Ok(split().ok_or(ParseError::LeafCommitment)?)
}

/// Computes leaf hashes, and reuses the hash state for consecutive leaves with the same header.
#[derive(Default)]
pub struct LeafHasher {
    last_header: Vec<u8>,
    /// The hash state after the leaf prefix and `last_header`.
    header_state: Option<Sha256>,
}

impl LeafHasher {
    /// Returns the Merkle leaf hash of [`encode_leaf`]`(encoded_header, commitment)`.
    #[inline]
    pub fn hash_leaf(&mut self, encoded_header: &[u8], commitment: &Hash) -> Hash {
        if self.last_header != encoded_header {
            encoded_header.clone_into(&mut self.last_header);
            self.header_state = None;
        }
        let header_state = self
            .header_state
            .get_or_insert_with(|| Sha256::new_with_prefix([LEAF_PREFIX]).chain_update(encoded_header));
        let mut hasher = header_state.clone();
        hasher.update(const_hex::Buffer::<32>::new().format(&commitment.0).as_bytes());
        hasher.update(LEAF_SUFFIX);
        Hash(hasher.finalize().into())
    }
}
