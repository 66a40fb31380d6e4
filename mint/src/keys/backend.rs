//! The interface of every key backend, and the format of key ids.
//!
//! A key id is a scheme, a colon, and the public key or a fingerprint. Ids are recorded in a shard's feed.

use counterfoil_verify::{VerifierKey, text};

use crate::error::KeyError;

pub const ED25519_ID_PREFIX: &str = "ed25519:";
pub const HMAC_ID_PREFIX: &str = "hmac-sha256:";
/// The name of a new feed key, before an epoch's record gives it the name of the feed.
const SHARD_KEY_NAME: &str = "shard";

/// What a key computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyUsage {
    /// Ed25519 signatures, or in KMS, ECDSA signatures of digests.
    Signature,
    /// HMAC-SHA-256.
    Mac,
}

/// An open key.
pub trait BackendKey: Send + Sync {
    /// Returns the key id.
    fn id(&self) -> &str;

    /// Returns the signature or MAC of `message`. It may block on a device or the network.
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, KeyError>;
}

/// Returns the key id of an Ed25519 key.
pub fn format_key_id(key: &VerifierKey) -> String {
    format!("{ED25519_ID_PREFIX}{}", text::encode_base64(key.public_bytes()))
}

/// Returns the part of `key_id` after its scheme. For a key in a file, that is the public key in base64.
pub fn get_key_id_suffix(key_id: &str) -> Option<&str> {
    key_id.split_once(':').map(|(_, suffix)| suffix)
}

/// Returns the verifier of a new feed key, or `None` if `public_key` does not have the length of an Ed25519 key.
pub fn create_shard_verifier(public_key: &[u8]) -> Option<VerifierKey> {
    Some(VerifierKey::from_ed25519(SHARD_KEY_NAME, public_key.try_into().ok()?))
}
