//! Having the signer sign the checkpoints of an outside log.

use counterfoil_api::{PurposeStatus, TraceResponse};
use counterfoil_verify::{Checkpoint, SignedCheckpoint, VerifierKey, note::Signature, text};

use crate::{Client, Error, ProofMismatch, Result};

impl Client {
    /// Fails if `purpose` signs for a log other than `origin`. Call it before asking for a checkpoint's signature.
    ///
    /// A sign request has no origin. The signer would record another log's head as its own log's, and would then refuse
    /// to sign that log's real history.
    pub async fn check_purpose_origin(&self, shard: &str, purpose: &str, origin: &str) -> Result<()> {
        match self.find_purpose(shard, purpose).await?.and_then(|status| status.origin) {
            Some(expected) if expected != origin => {
                Err(Error::OtherLog { purpose: purpose.into(), expected, actual: origin.into() })
            }
            _ => Ok(()),
        }
    }

    /// Attaches the signature in `result` to `checkpoint`, and verifies it under the key that the replica reports for
    /// the purpose. Returns the signed checkpoint and that key.
    pub async fn assemble_signed_checkpoint(
        &self,
        result: &TraceResponse,
        checkpoint: &Checkpoint,
    ) -> Result<(SignedCheckpoint, VerifierKey)> {
        let purpose = self.find_purpose(&result.shard, &result.purpose).await?;
        let public_key = purpose.as_ref().and_then(parse_ed25519_key);
        let public_key = public_key.ok_or_else(|| ProofMismatch::PurposeKey { purpose: result.purpose.clone() })?;
        let key = VerifierKey::from_ed25519(&checkpoint.origin, &public_key);
        let signature = result.signature.as_deref().and_then(text::decode_base64).unwrap_or_default();
        let signed =
            SignedCheckpoint::new(&checkpoint.origin, checkpoint.head, vec![Signature::from_key(&key, signature)]);
        signed.note().verify(&key)?;
        Ok((signed, key))
    }

    async fn find_purpose(&self, shard: &str, purpose: &str) -> Result<Option<PurposeStatus>> {
        Ok(self.get_signer_status(shard).await?.purposes.into_iter().find(|status| status.name == purpose))
    }
}

fn parse_ed25519_key(purpose: &PurposeStatus) -> Option<[u8; 32]> {
    text::decode_base64(purpose.key.as_ref()?.strip_prefix("ed25519:")?)?.try_into().ok()
}
