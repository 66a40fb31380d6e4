//! C2SP checkpoints, and the superroot over a set of them.
//!
//! A checkpoint is a signed note whose text is the log's origin, the tree size in decimal and the root in base64, one
//! on each line. Extension lines may follow.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Hash, Head, Result,
    error::CheckpointError,
    note::{Note, Signature},
    text,
};

impl Head {
    /// Returns the text that the log `origin` signs for this head.
    pub fn to_checkpoint_text(&self, origin: &str) -> String {
        format!("{origin}\n{}\n{}\n", self.size, self.root.to_base64())
    }
}

/// A tree head of a named log.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Checkpoint {
    /// The log's name.
    pub origin: String,
    /// The size and root of the log's tree.
    #[serde(flatten)]
    pub head: Head,
}

impl FromStr for Checkpoint {
    type Err = Error;

    /// Parses a checkpoint's text, ignoring its extension lines.
    fn from_str(checkpoint_text: &str) -> Result<Self> {
        let mut lines = checkpoint_text.split_terminator('\n');
        if lines.clone().any(str::is_empty) {
            return Err(CheckpointError::EmptyLine.into());
        }
        let origin = lines.next().ok_or(CheckpointError::MissingOrigin)?.into();
        let size = lines.next().and_then(text::parse_decimal).ok_or(CheckpointError::InvalidSize)?;
        let root = lines.next().and_then(Hash::from_base64).ok_or(CheckpointError::InvalidRoot)?;
        Ok(Self { origin, head: Head { size, root } })
    }
}

/// A checkpoint with unverified signature lines.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SignedCheckpoint {
    checkpoint: Checkpoint,
    note: Note,
}

impl SignedCheckpoint {
    /// Creates a checkpoint with no extension lines.
    pub fn new(origin: &str, head: Head, signatures: Vec<Signature>) -> Self {
        Self {
            note: Note { text: head.to_checkpoint_text(origin), signatures },
            checkpoint: Checkpoint { origin: origin.into(), head },
        }
    }

    /// The log's name.
    pub fn origin(&self) -> &str {
        &self.checkpoint.origin
    }

    /// The size and root of the log's tree.
    pub fn head(&self) -> Head {
        self.checkpoint.head
    }

    /// The checkpoint's text and signature lines.
    pub fn note(&self) -> &Note {
        &self.note
    }
}

impl FromStr for SignedCheckpoint {
    type Err = Error;

    fn from_str(signed_note: &str) -> Result<Self> {
        let note: Note = signed_note.parse()?;
        Ok(Self { checkpoint: note.text.parse()?, note })
    }
}

impl fmt::Display for SignedCheckpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.note.fmt(formatter)
    }
}

text::impl_serde_as_text!(SignedCheckpoint);

/// Returns one hash for a replica's whole state. It depends on the set of `checkpoints`, not on their order.
pub fn compute_superroot(mut checkpoints: Vec<Checkpoint>) -> Hash {
    checkpoints.sort();
    checkpoints.dedup();
    let mut preimage = String::from("counterfoil/superroot/v1\n");
    for Checkpoint { origin, head } in &checkpoints {
        preimage += &head.to_checkpoint_text(origin);
    }
    Hash::digest(preimage)
}
