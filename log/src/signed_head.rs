//! A feed's head together with the signature of the feed's key.

use counterfoil_verify::{Head, SignedCheckpoint, SigningKey, VerifierKey, note::Signature};
use serde::{Deserialize, Serialize};

use crate::{
    Result,
    frame::{self, FrameKind},
};

/// No head frame is longer.
pub(crate) const MAX_HEAD_FRAME_BYTES: usize = 128;

/// A head, and the signature of its feed's key over the checkpoint text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedHead {
    pub head: Head,
    /// The 64 bytes in two halves, because serde has no impl for arrays that long.
    signature: [[u8; 32]; 2],
}

impl SignedHead {
    /// Signs `head` as the feed whose origin is `key`'s name.
    pub fn sign(key: &SigningKey, head: Head) -> Self {
        let signature = key.sign_bytes(head.to_checkpoint_text(key.verifier().name()).as_bytes());
        Self { head, signature: std::array::from_fn(|half| signature.as_chunks().0[half]) }
    }

    /// The head of a checkpoint, if `key` signed it.
    pub fn from_checkpoint(checkpoint: &SignedCheckpoint, key: &VerifierKey) -> Option<Self> {
        let signature_line =
            checkpoint.note().signatures.iter().find(|signature_line| key.matches_signature(signature_line))?;
        let signed = Self { head: checkpoint.head(), signature: signature_line.bytes.as_chunks().0.try_into().ok()? };
        signed.verify(key).is_ok().then_some(signed)
    }

    /// Checks the signature against the feed's `key`.
    pub fn verify(&self, key: &VerifierKey) -> Result<()> {
        Ok(key.verify_bytes(self.head.to_checkpoint_text(key.name()).as_bytes(), self.signature.as_flattened())?)
    }

    /// The checkpoint, with `cosignatures` after the signature of the feed's `key`.
    pub fn to_checkpoint(&self, key: &VerifierKey, cosignatures: &[Signature]) -> SignedCheckpoint {
        let feed_signature = Signature::from_key(key, self.signature.as_flattened().into());
        SignedCheckpoint::new(
            key.name(),
            self.head,
            std::iter::once(feed_signature).chain(cosignatures.iter().cloned()).collect(),
        )
    }

    /// The head frame that a segment stores.
    pub fn encode_frame(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(MAX_HEAD_FRAME_BYTES);
        frame::push_value(&mut bytes, FrameKind::Head, self);
        bytes
    }
}
