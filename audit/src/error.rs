//! The crate's error type, and its classification.

use std::{io, path::PathBuf};

use counterfoil_api::ErrorCode;
use counterfoil_client::{self as client, ErrorKind};
use counterfoil_log as log;
use counterfoil_verify::{self as verify, Hash, evidence::EvidenceError, tile::Tile};

/// The result of an audit operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an audit or a monitor operation could not finish. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A request failed.
    #[error(transparent)]
    Client(#[from] client::Error),
    /// A checkpoint, a tile or a query is invalid.
    #[error(transparent)]
    Verification(#[from] verify::Error),
    /// A bundle is invalid.
    #[error(transparent)]
    Evidence(#[from] EvidenceError),
    /// A data directory, a bucket or the monitor's state file cannot be read or written.
    #[error(transparent)]
    Storage(#[from] log::Error),
    /// The caller's reader failed.
    #[error(transparent)]
    Read(io::Error),
    /// A file cannot be accessed.
    #[error("{}: {source}", .path.display())]
    File {
        /// The file's path.
        path: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
    /// The path is nothing that can be audited.
    #[error("{} is neither a URL, a replica's directory, nor a directory with a checkpoint and tiles", .path.display())]
    UnknownDirectory {
        /// The path that was given.
        path: PathBuf,
    },
    /// The URL serves neither a tiled log nor the API.
    #[error("{url} has no checkpoint, and is not a replica")]
    UnknownServer {
        /// The URL that was given.
        url: String,
    },
    /// The bucket prefix holds no tiled log.
    #[error("{url} has no checkpoint; name one feed of a site that `serve --publish` wrote")]
    MissingBucketCheckpoint {
        /// The bucket's URL.
        url: String,
    },
    /// A tile that the checkpoint covers does not exist, in its partial or its full form.
    #[error("{tile} is missing")]
    MissingTile {
        /// The tile.
        tile: Tile,
    },
    /// A request for a feed's entries failed.
    #[error("{origin}: {source}")]
    FeedDownload {
        /// The feed's origin.
        origin: String,
        /// The request's error.
        source: client::Error,
    },
    /// A feed's entries are malformed, or do not hash to its checkpoint.
    #[error(transparent)]
    InvalidEntries(log::Error),
    /// A replica served a checkpoint that the policy rejects, for another reason than missing cosignatures.
    #[error("{origin}: {source}")]
    InvalidCheckpoint {
        /// The checkpoint's origin.
        origin: String,
        /// The check that failed.
        source: verify::Error,
    },
    /// A completeness check was requested of a source that is not a running replica.
    #[error("a completeness check needs a replica's URL, since only a running replica shows how fresh its heads are")]
    ReplicaRequired,
    /// The text is not a saved response to a query.
    #[error("the file is neither a bundle nor a response from /v1/receipts: {source}")]
    MalformedQueryPage {
        /// The parser's error.
        source: serde_json::Error,
    },
    /// A saved response covers only a part of its query's result.
    #[error("the response has more pages, or was requested with `since`")]
    PartialQueryPage,
    /// A receipt in a saved response does not hash to its id.
    #[error("the content given for receipt {id} has another id")]
    ReceiptIdMismatch {
        /// The id in the response.
        id: Hash,
    },
    /// A PEM file holds no supported public key.
    #[error("the PEM file must hold a PUBLIC KEY that is Ed25519, ECDSA P-256 or P-384, or RSA")]
    UnsupportedPemKey,
    /// The text is not a monitor's state in the format that this version reads.
    #[error("the file is not a monitor's state, or is of a later version")]
    UnsupportedMonitorState,
    /// The path of the monitor's state has no file name.
    #[error("the state path {} does not name a file", .path.display())]
    InvalidStatePath {
        /// The path that was given.
        path: PathBuf,
    },
    /// A monitor was given no client.
    #[error("a monitor needs at least one replica")]
    NoReplicas,
    /// The webhook request failed. Its error is dropped, because that would contain the URL, which is often a secret.
    #[error("the webhook did not accept the alerts ({alert_count} new); they will be sent again")]
    WebhookFailed {
        /// How many alerts the request held.
        alert_count: usize,
    },
}

impl Error {
    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        match self {
            // A replica that reports its own corruption has failed the audit. It is not merely unavailable.
            Self::FeedDownload { source, .. } if source.code() == Some(&ErrorCode::Damaged) => {
                ErrorKind::VerificationFailed
            }
            Self::Client(source) | Self::FeedDownload { source, .. } => source.kind(),
            Self::Verification(error) => error.kind().into(),
            Self::Evidence(error) => error.kind().into(),
            Self::Storage(error) => classify_storage_error(error),
            Self::MissingTile { .. }
            | Self::InvalidEntries(_)
            | Self::InvalidCheckpoint { .. }
            | Self::ReceiptIdMismatch { .. } => ErrorKind::VerificationFailed,
            Self::UnknownServer { .. } | Self::MissingBucketCheckpoint { .. } => ErrorKind::NotFound,
            Self::WebhookFailed { .. } => ErrorKind::Unavailable,
            Self::Read(_)
            | Self::File { .. }
            | Self::UnknownDirectory { .. }
            | Self::ReplicaRequired
            | Self::MalformedQueryPage { .. }
            | Self::PartialQueryPage
            | Self::UnsupportedPemKey
            | Self::UnsupportedMonitorState
            | Self::InvalidStatePath { .. }
            | Self::NoReplicas => ErrorKind::InvalidInput,
        }
    }
}

/// Returns the class of an error from a data directory or a bucket.
pub fn classify_storage_error(error: &log::Error) -> ErrorKind {
    if let Some(error) = error.as_verify_error() {
        return error.kind().into();
    }
    match error.kind() {
        log::ErrorKind::Corrupt => ErrorKind::VerificationFailed,
        log::ErrorKind::BucketUnavailable => ErrorKind::Unavailable,
        log::ErrorKind::Locked | log::ErrorKind::Refused => ErrorKind::Refused,
        _ => ErrorKind::InvalidInput,
    }
}
