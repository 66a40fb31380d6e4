//! Requiring that a receipt is a DSSE envelope signed by a given key.

use super::EvidenceError;
use crate::{VerifierKey, dsse::UnverifiedEnvelope};

/// A public key that can sign DSSE envelopes. Implement it for algorithms that this crate lacks.
pub trait EnvelopeSigner {
    /// Returns the key's name for messages.
    fn format_label(&self) -> String;

    /// Returns true if `signature` is this key's signature of `message`.
    fn is_valid_signature(&self, message: &[u8], signature: &[u8]) -> bool;

    /// Checks that the receipt `body` is an envelope that this key signed.
    fn verify_envelope(&self, body: &[u8]) -> Result<(), EvidenceError> {
        let envelope = UnverifiedEnvelope::parse(body).ok_or(EvidenceError::NotAnEnvelope)?;
        if !envelope.is_signed(|message, signature| self.is_valid_signature(message, signature)) {
            return Err(EvidenceError::EnvelopeNotSigned { signer: self.format_label() });
        }
        Ok(())
    }
}

impl EnvelopeSigner for VerifierKey {
    fn format_label(&self) -> String {
        self.label()
    }

    fn is_valid_signature(&self, message: &[u8], signature: &[u8]) -> bool {
        self.verify_bytes(message, signature).is_ok()
    }
}
