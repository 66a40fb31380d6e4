//! Idempotency keys, which make a request safe to retry after a lost response.
//!
//! The server keeps no table of keys. It derives an identifier from the key, the request's log entry contains that
//! identifier, and a retry looks it up there. A key therefore survives a restart and never expires.

use counterfoil_verify::{Hash, SigningKey};
use hkdf::Hkdf;
use sha2::Sha256;

// A retry may cross an upgrade, so these HKDF labels must not change.
const CASE_EDIT_LABEL: &[u8] = b"counterfoil/idempotency/case-edit/v1";
const TOKEN_SECRET_LABEL: &[u8] = b"counterfoil/idempotency/token-secret/v1";

/// An `Idempotency-Key`, scoped to the token that sent it.
///
/// The scope is the token's secret, not its hash, which is public. No other client can predict the derived values.
pub struct IdempotencyKey(Hkdf<Sha256>);

impl IdempotencyKey {
    /// Binds `key` to `bearer_secret`, the secret of the calling token.
    pub fn new(key: &str, bearer_secret: &[u8]) -> Self {
        Self(Hkdf::new(Some(key.as_bytes()), bearer_secret))
    }

    /// Derives the public identifier of a case edit. Every replica derives the same one.
    pub fn derive_case_edit_id(&self) -> Hash {
        self.expand(&[CASE_EDIT_LABEL])
    }

    /// Derives the secret bytes of a new token. They depend on `replica_key`, so that the holder of a revoked admin
    /// token cannot compute the tokens that it issued.
    pub fn derive_token_entropy(&self, replica_key: &SigningKey) -> Hash {
        self.expand(&[TOKEN_SECRET_LABEL, replica_key.seed()])
    }

    fn expand(&self, info: &[&[u8]]) -> Hash {
        let mut output = Hash::default();
        self.0.expand_multi_info(info, &mut output.0).expect("32 bytes is a valid HKDF output length");
        output
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn derived_values_depend_on_every_input() {
        let replica_keys = [1, 2].map(|seed_byte| SigningKey::from_seed("alpha", &[seed_byte; 32]).unwrap());
        let mut derived_values = BTreeSet::new();
        for (key, bearer_secret) in [("a", "secret"), ("b", "secret"), ("a", "other")] {
            let key = IdempotencyKey::new(key, bearer_secret.as_bytes());
            derived_values.insert(key.derive_case_edit_id());
            derived_values.extend(replica_keys.iter().map(|replica_key| key.derive_token_entropy(replica_key)));
        }
        assert_eq!(derived_values.len(), 9);
    }

    #[test]
    fn derived_values_match_golden() {
        let key = IdempotencyKey::new("key", b"secret");
        let replica_key = SigningKey::from_seed("alpha", &[1; 32]).unwrap();
        assert_eq!(
            key.derive_case_edit_id().to_string(),
            "0c24fbe3b226c762e39309b6ed7844832450063ffa6d1b24281530ae4c32d22a"
        );
        assert_eq!(
            key.derive_token_entropy(&replica_key).to_string(),
            "0798bb9610f4b5993f84f6fb44319a0b28aa8ec2469d48bce7f9a2d2401d518f"
        );
    }
}
