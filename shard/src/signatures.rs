//! Batch verification of requesters' and holders' signatures, at about a quarter of the cost of verifying each one.
//!
//! A minter and its members verify different batches, and must still agree on each signature. Only the ZIP 215
//! validation rules give a signature the same result in every batch.

use std::collections::BTreeSet;

use counterfoil_verify::{key::SignedMessage, text};
use ed25519_zebra::{Signature, VerificationKeyBytes, batch};

/// Returns true if every one of `messages` has a valid signature by a key that is not weak.
pub fn verify_batch(messages: &[SignedMessage]) -> bool {
    if messages.is_empty() {
        return true;
    }
    let mut verifier = batch::Verifier::new();
    for message in messages {
        let Some((key, signature)) = decode_key_and_signature(message) else { return false };
        verifier.queue((key, signature, &message.message));
    }
    let distinct_keys: BTreeSet<_> = messages.iter().map(|message| &message.key).collect();
    if distinct_keys.iter().any(|key| key.is_weak()) {
        return false;
    }
    verifier.verify(rand::rng()).is_ok()
}

fn decode_key_and_signature(message: &SignedMessage) -> Option<(VerificationKeyBytes, Signature)> {
    let signature = Signature::from_slice(&text::decode_base64(&message.signature)?).ok()?;
    let key = VerificationKeyBytes::try_from(message.key.public_bytes()).ok()?;
    Some((key, signature))
}

#[cfg(test)]
mod tests {
    use counterfoil_verify::SigningKey;

    use super::*;

    fn sign_message(seed: u8) -> SignedMessage {
        let key = SigningKey::from_seed("requester", &[seed; 32]).unwrap();
        let signature = text::encode_base64(key.sign_bytes(b"text"));
        SignedMessage { key: key.verifier().clone(), message: "text".into(), signature }
    }

    #[test]
    fn valid_batches_verify() {
        assert!(verify_batch(&[]));
        assert!(verify_batch(&[sign_message(1), sign_message(2)]));
    }

    #[test]
    fn one_invalid_message_fails_the_batch() {
        let altered = SignedMessage { message: "other text".into(), ..sign_message(2) };
        let malformed = SignedMessage { signature: "not base64".into(), ..sign_message(2) };
        for invalid in [altered, malformed] {
            assert!(!verify_batch(&[sign_message(1), invalid]));
        }
    }
}
