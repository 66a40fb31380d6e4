//! Input that may be valid, but that this version of the crate cannot check.

/// The unsupported feature in an [`Error::Unsupported`](super::Error::Unsupported).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unsupported {
    /// An unknown version of a format.
    #[error("version of {0}: upgrade Counterfoil to read it")]
    Version(Format),
    /// A proof without Counterfoil's extra data. [`Policy::verify_entry`](crate::Policy::verify_entry) checks such a
    /// proof against the entry's bytes.
    #[error("proof: it comes from another kind of log, so its entry must be given separately")]
    ForeignProof,
    /// A key of another algorithm than Ed25519.
    #[error("signature type {key_type:#04x} of the key {key_label}: only Ed25519 can be checked")]
    SignatureType {
        /// The key's signed-note type byte.
        key_type: u8,
        /// The key's name and key ID.
        key_label: String,
    },
}

/// A format that carries a version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum Format {
    /// A query result with proofs.
    #[strum(to_string = "bundle")]
    Bundle,
    /// Evidence of a fork.
    #[strum(to_string = "fork evidence")]
    Fork,
    /// A Merkle leaf.
    #[strum(to_string = "leaf")]
    Leaf,
    /// A C2SP tlog-proof file.
    #[strum(to_string = "tlog-proof")]
    Proof,
    /// The data in a proof's `extra` line.
    #[strum(to_string = "Counterfoil proof")]
    ProofExtra,
    /// A signed record.
    #[strum(to_string = "record")]
    Record,
}
