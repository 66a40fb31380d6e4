//! Why an evidence file was rejected.

use crate::{Error, ErrorKind, Hash};

/// Why an evidence file was rejected. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EvidenceError {
    /// A proof or a bundle does not verify under the policy.
    #[error(transparent)]
    Verification(#[from] Error),
    /// The text is JSON, but not evidence of a fork.
    #[error("the file is not a proof, a bundle or evidence of a fork")]
    UnknownFormat,
    /// Evidence of a fork does not verify.
    #[error("the evidence does not show a fork: {0}")]
    InvalidFork(Error),
    /// A proof without a body does not commit to the given artifact's receipt.
    #[error(
        "artifact check failed: the file {name:?} is not the one logged, or has been renamed (a proof without a body \
         needs the name)"
    )]
    ArtifactNotCommitted {
        /// The given file's name.
        name: String,
    },
    /// The subject is an artifact, and the proved receipt does not record one.
    #[error("artifact check failed: the proof is of a receipt that names no artifact")]
    NotAnArtifact,
    /// The proved receipt records another size or digest.
    #[error("artifact check failed: the log has SHA-256 {logged}, but this file has {given}")]
    ArtifactMismatch {
        /// The digest in the receipt.
        logged: Hash,
        /// The digest of the given file.
        given: Hash,
    },
    /// The subject is a request, and the proved entry has no grant.
    #[error("request check failed: the proved entry is neither a capability nor a redemption")]
    NotACapability,
    /// The grant is for another request.
    #[error("request check failed: the grant is for the request {granted}, not for {given}")]
    RequestMismatch {
        /// The request digest in the grant.
        granted: Hash,
        /// The digest of the given request.
        given: Hash,
    },
    /// A signer is required, and the receipt is not a valid envelope.
    #[error("signer check failed: the receipt is not a DSSE envelope, or has a field that differs from its payload")]
    NotAnEnvelope,
    /// The envelope has no valid signature by the required key.
    #[error("signer check failed: {signer} did not sign the envelope")]
    EnvelopeNotSigned {
        /// The required key's label.
        signer: String,
    },
    /// A bundle's first line names the bundle format, but is not a valid header.
    #[error("the bundle's first line is not a valid header: {0}")]
    MalformedBundleHeader(serde_json::Error),
    /// A bundle's line is neither a match nor the trailer.
    #[error("line {line_number}: {cause}")]
    MalformedBundleLine {
        /// The line's number, from 1.
        line_number: u64,
        /// The error from parsing the line as a match.
        cause: serde_json::Error,
    },
    /// A bundle's match does not verify.
    #[error("line {line_number}: {cause}")]
    InvalidBundleMatch {
        /// The line's number, from 1.
        line_number: u64,
        /// The check that failed.
        cause: Box<EvidenceError>,
    },
    /// A bundle has no trailer.
    #[error("bundle check failed: the bundle is truncated before its trailer line")]
    TruncatedBundle,
    /// A bundle has content after its trailer.
    #[error("bundle check failed: line {line_number} follows the trailer line")]
    LineAfterTrailer {
        /// The line's number, from 1.
        line_number: u64,
    },
}

impl EvidenceError {
    /// Whether the evidence is invalid, unreadable or incomplete.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Verification(error) | Self::InvalidFork(error) => error.kind(),
            Self::InvalidBundleMatch { cause, .. } => cause.kind(),
            Self::UnknownFormat | Self::MalformedBundleHeader(_) | Self::MalformedBundleLine { .. } => {
                ErrorKind::Unreadable
            }
            Self::ArtifactNotCommitted { .. }
            | Self::NotAnArtifact
            | Self::ArtifactMismatch { .. }
            | Self::NotACapability
            | Self::RequestMismatch { .. }
            | Self::NotAnEnvelope
            | Self::EnvelopeNotSigned { .. }
            | Self::TruncatedBundle
            | Self::LineAfterTrailer { .. } => ErrorKind::Invalid,
        }
    }
}
