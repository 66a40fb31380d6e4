//! The crate's error type. Every message includes its cause, so callers need only display the error.

mod corruption;
mod invalid_input;
mod refusal;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use corruption::{Corruption, CorruptionCause};
pub use invalid_input::InvalidInput;
pub use refusal::Refusal;

/// The result of an operation on feeds.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed operation. Branch on [`Error::kind`]. One failure can be the result of a whole batch, so it is `Clone`.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{path}: {cause}")]
    Io {
        path: PathBuf,
        #[source]
        cause: Arc<io::Error>,
    },
    #[error("{0}")]
    Corrupted(Corruption),
    #[error("{0} is in use by another Counterfoil process; stop that one, or choose another directory")]
    Locked(PathBuf),
    #[error("{0} has a format that this version cannot read; upgrade Counterfoil")]
    UnsupportedFormat(PathBuf),
    /// Says nothing about what the bucket holds, so it is never treated as corruption or loss.
    #[error("{bucket} is unavailable: {cause}")]
    BucketUnavailable { bucket: String, cause: BucketFailure },
    #[error(transparent)]
    Invalid(Box<InvalidInput>),
    #[error(transparent)]
    Refused(Box<Refusal>),
    #[error("write conflict on {origin} at entry {index}: the feed was closed or changed during the write")]
    WriteConflict { origin: Arc<str>, index: u64 },
    #[error("this replica does not hold the requested heads; try again once it has caught up, or ask another")]
    ReplicaBehind,
    #[error(transparent)]
    Verify(#[from] counterfoil_verify::Error),
}

/// Why a bucket request failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BucketFailure {
    #[error("no response in {seconds} seconds")]
    Timeout { seconds: u64 },
    /// `code` is the S3 error code. The rest of the response is dropped, because it can quote the session token.
    #[error("the server responded {status}{}", code.as_ref().map(|code| format!(" ({code})")).unwrap_or_default())]
    Status { status: reqwest::StatusCode, code: Option<String> },
    /// `detail` is the innermost cause only, because the outer ones quote the request.
    #[error("{detail}")]
    Transport { detail: String },
    #[error("the request was cancelled")]
    Cancelled,
    #[error("the bucket has no readable claim.json; check AWS_ENDPOINT_URL, and that the bucket exists")]
    MissingClaim,
    #[error("reading {key} back did not return the bytes that were written")]
    ReadBackMismatch { key: String },
    #[error("the segment in {key} was rewritten while it was being read")]
    SegmentRewritten { key: String },
    /// The failure occurred while a starting replica was claiming the bucket.
    #[error("{0}; check the URL and the AWS_… variables, then start again")]
    AtStartup(Box<BucketFailure>),
}

impl From<InvalidInput> for Error {
    fn from(error: InvalidInput) -> Self {
        Self::Invalid(Box::new(error))
    }
}

impl From<Refusal> for Error {
    fn from(error: Refusal) -> Self {
        Self::Refused(Box::new(error))
    }
}

/// Lets a disk that is layered on other directories return their errors, which `Error::io` unwraps again.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// The class of an [`Error`], by which callers choose a status, an exit code or a retry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// What a caller or a peer sent is malformed or fails verification.
    InvalidInput,
    /// The request is well formed, but this replica's role, a quota or the cluster's state forbids it.
    Refused,
    /// Stored bytes differ from what was written.
    Corrupt,
    /// A local disk operation failed.
    Storage,
    /// A bucket request failed. This says nothing about what the bucket holds.
    BucketUnavailable,
    /// Another process holds the data directory's lock.
    Locked,
    /// A stored file has a format that this version cannot read.
    Unsupported,
    /// This replica does not hold the requested heads yet.
    Behind,
    /// A feed was closed or changed while a write to it was being prepared.
    Conflict,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { .. } => ErrorKind::Storage,
            Self::Corrupted(_) => ErrorKind::Corrupt,
            Self::Locked(_) => ErrorKind::Locked,
            Self::UnsupportedFormat(_) => ErrorKind::Unsupported,
            Self::BucketUnavailable { .. } => ErrorKind::BucketUnavailable,
            Self::Invalid(_) | Self::Verify(_) => ErrorKind::InvalidInput,
            Self::Refused(_) => ErrorKind::Refused,
            Self::WriteConflict { .. } => ErrorKind::Conflict,
            Self::ReplicaBehind => ErrorKind::Behind,
        }
    }

    /// The verification failure, if that is what this error is. Its kind is [`ErrorKind::InvalidInput`].
    pub fn as_verify_error(&self) -> Option<&counterfoil_verify::Error> {
        if let Self::Verify(error) = self { Some(error) } else { None }
    }

    /// Returns a function that attaches `path` to an I/O error, unless that error wraps an [`Error`] already.
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| cause.downcast().unwrap_or_else(|cause| Self::Io { path: path.into(), cause: Arc::new(cause) })
    }

    pub(crate) fn corrupted(file: &Path, offset: u64, cause: CorruptionCause) -> Self {
        Self::Corrupted(Corruption::new(file, offset, cause))
    }

    /// Whether the cause is a file or directory that does not exist.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}
