//! SHA-256 digests.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};

use crate::text;

/// Continues "not a valid …".
pub(crate) const HASH_SYNTAX_MESSAGE: &str = "id or hash: it must be 64 hex digits";

/// A SHA-256 digest. It is lower-case hex in text and JSON, and 32 bytes in binary encodings.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Hash(pub [u8; 32]);

impl Hash {
    /// Hashes `bytes`.
    pub fn digest(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Hashes the concatenation of `parts`.
    #[inline]
    pub fn digest_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }

    /// Parses 64 hex digits in either case. The length check rejects the `0x` prefix that `const_hex` allows.
    pub(crate) fn from_hex(hex: &str) -> Option<Self> {
        const_hex::decode_to_array(hex).ok().filter(|_| hex.len() == 64).map(Self)
    }

    /// Parses the base64 form that checkpoints and proofs use.
    pub fn from_base64(encoded: &str) -> Option<Self> {
        text::decode_base64(encoded)?.try_into().ok().map(Self)
    }

    /// Returns the base64 form that checkpoints and proofs use.
    pub fn to_base64(&self) -> String {
        text::encode_base64(self.0)
    }

    /// The first eight bytes as a big-endian integer, for use as an index key.
    pub fn prefix_u64(&self) -> u64 {
        u64::from_be_bytes(std::array::from_fn(|index| self.0[index]))
    }
}

impl fmt::Display for Hash {
    /// A precision truncates the hex digits, as in `{hash:.12}`.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(const_hex::Buffer::<32>::new().format(&self.0))
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl Serialize for Hash {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(const_hex::Buffer::<32>::new().format(&self.0))
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return Deserialize::deserialize(deserializer).map(Self);
        }
        let hex = String::deserialize(deserializer)?;
        Self::from_hex(&hex).ok_or_else(|| de::Error::custom(format_args!("not a valid {HASH_SYNTAX_MESSAGE}")))
    }
}
