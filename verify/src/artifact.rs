//! The receipt that records a file by its name, size and SHA-256.

use serde::{Deserialize, Serialize};

use crate::Hash;

/// A receipt of the form `{"artifact": {"name": …, "size": …, "sha256": …}}`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArtifactReceipt {
    /// The file that the receipt records.
    pub artifact: Artifact,
}

/// A file's identity. The field order is part of the logged bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Artifact {
    /// The file's name, without its directory.
    pub name: String,
    /// The file's size in bytes.
    pub size: u64,
    /// The SHA-256 of the file's contents.
    pub sha256: Hash,
}

impl ArtifactReceipt {
    /// Returns the bytes that are logged.
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("an artifact receipt has only strings and integers")
    }
}
