//! Why evidence was not accepted.
//!
//! An [`Error`] names the check that failed, and holds an enum for the rule within that check. Its `Display` is the
//! complete message, so it has no `source`.

mod check;
mod parse;
mod record;
mod unsupported;

use std::str::FromStr;

pub use check::{BundleError, ConsistencyError, ForkError, InclusionError, TileError};
pub use parse::{CheckpointError, KeyError, NoteError, ParseError, PolicyLineError, ProofError, QueryError};
pub use record::{EpochError, RecordError};
pub use unsupported::{Format, Unsupported};

use crate::{Hash, json::JsonError};

/// The result of parsing or checking evidence.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why evidence was not accepted. [`Error::kind`] groups the variants by what a caller should do next.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input is not in the expected format.
    #[error("not a valid {0}")]
    Malformed(ParseError),
    /// The input uses a version or an algorithm that this crate does not implement.
    #[error("unsupported {0}")]
    Unsupported(Unsupported),
    /// A receipt is not an acceptable JSON object.
    #[error("not a valid receipt: {0}")]
    Json(#[source] JsonError),
    /// A signature line of the key with this label does not verify.
    #[error("signature check failed: the signature of {0} does not match the signed text")]
    BadSignature(String),
    /// The note has no signature line of the key with this label.
    #[error("signature check failed: the note has no signature of {0}")]
    Unsigned(String),
    /// The policy does not list the log with this origin, and no record leads to it from the policy's owners.
    #[error("trust check failed: the policy does not lead to the log {0:?}")]
    UnknownLog(String),
    /// A record, or a chain of records, is invalid.
    #[error("record check failed: {0}")]
    BadRecord(RecordError),
    /// The cosignatures do not meet the quorum.
    #[error("quorum check failed: the policy needs {needed}; cosigned by {}", join_cosigners(.cosigners))]
    NoQuorum {
        /// A description of the quorum.
        needed: String,
        /// The names of the policy's witnesses that cosigned.
        cosigners: Vec<String>,
    },
    /// An inclusion proof is invalid.
    #[error("inclusion check failed: {0}")]
    NotIncluded(InclusionError),
    /// A consistency proof is invalid.
    #[error("consistency check failed: {0}")]
    Inconsistent(ConsistencyError),
    /// A tile or an entry bundle does not match the checkpoint.
    #[error("tile check failed: {0}")]
    BadTile(TileError),
    /// The body does not match the commitment in its leaf.
    #[error("body check failed: the receipt in the proof is not the one that was logged")]
    AlteredBody,
    /// The proof is valid, but for another receipt.
    #[error("receipt check failed: the proof is for receipt {proved}, not for {given}")]
    OtherReceipt {
        /// The id of the receipt in the proof.
        proved: Hash,
        /// The id of the caller's receipt.
        given: Hash,
    },
    /// The proof has no body, and the caller's bytes do not match the commitment in its leaf.
    #[error(
        "receipt check failed: these are not the logged bytes (a proof without a body needs the receipt byte for \
         byte as it was logged, layout included)"
    )]
    OtherBytes,
    /// The proof is valid, but for an entry of this kind, which is not a receipt.
    #[error("receipt check failed: the proof is for an entry of the kind {0:?}, not for a receipt")]
    OtherKind(String),
    /// A bundle does not answer its query.
    #[error("bundle check failed: {0}")]
    BadBundle(BundleError),
    /// Fork evidence shows no fork.
    #[error("fork check failed: {0}")]
    NotAFork(ForkError),
}

/// The category of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The evidence failed a check.
    Invalid,
    /// The input cannot be parsed, or uses a version or an algorithm that this crate does not implement.
    Unreadable,
    /// Every check passed, but the quorum needs more cosignatures.
    Incomplete,
}

impl Error {
    /// Returns whether the evidence is invalid, unreadable or incomplete.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Malformed(_) | Self::Unsupported(_) | Self::Json(_) => ErrorKind::Unreadable,
            Self::NoQuorum { .. } => ErrorKind::Incomplete,
            _ => ErrorKind::Invalid,
        }
    }
}

fn join_cosigners(names: &[String]) -> String {
    if names.is_empty() { "none of its witnesses".into() } else { names.join(", ") }
}

/// Implements `From<$cause> for Error`. `#[from]` would also make the cause a `source`, and a caller that prints the
/// chain would then show it twice.
macro_rules! impl_from_causes {
    ($($cause:ty => $constructor:expr;)*) => {$(
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Self {
                $constructor(cause)
            }
        }
    )*};
}

impl_from_causes! {
    ParseError => Self::Malformed;
    NoteError => |cause| Self::Malformed(ParseError::Note(cause));
    CheckpointError => |cause| Self::Malformed(ParseError::Checkpoint(cause));
    ProofError => |cause| Self::Malformed(ParseError::Proof(cause));
    QueryError => |cause| Self::Malformed(ParseError::Query(cause));
    Unsupported => Self::Unsupported;
    JsonError => Self::Json;
    RecordError => Self::BadRecord;
    EpochError => |cause| Self::BadRecord(RecordError::Epoch(cause));
    InclusionError => Self::NotIncluded;
    ConsistencyError => Self::Inconsistent;
    TileError => Self::BadTile;
    BundleError => Self::BadBundle;
    ForkError => Self::NotAFork;
}

// This impl is here because errors contain hashes, so the `hash` module cannot depend on `Error`.
impl FromStr for Hash {
    type Err = Error;

    fn from_str(hex: &str) -> Result<Self> {
        Self::from_hex(hex).ok_or(Error::Malformed(ParseError::Hash))
    }
}
