//! The client's error type, and its classification.

use std::{sync::Arc, time::Duration};

use counterfoil_api::{ErrorCode, ProblemDocument, TraceResponse, format_root_cause};
use counterfoil_verify::{self as verify, Hash};

/// The result of a client call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type SharedError = Arc<dyn std::error::Error + Send + Sync>;

/// Why a client call failed. [`Error::kind`] groups the variants by what the caller should do next.
///
/// Each `url` is the base URL of the replica that was asked last. No variant holds a token or a query string.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A URL given to the builder is invalid. It is not included, because it may contain a password.
    #[error("URL number {} must start with http:// or https://, and contain no password", .index + 1)]
    InvalidUrl {
        /// The URL's index in the list.
        index: usize,
    },
    /// The token is not a valid header value.
    #[error("the token must be one line of ASCII")]
    InvalidToken,
    /// The CA bundle given to the builder is invalid or empty.
    #[error("the CA bundle contains no valid PEM certificate")]
    InvalidCaBundle,
    /// The client has a token and a plain HTTP URL whose host is not loopback.
    #[error("the token would be sent unencrypted to {url}")]
    PlainHttp {
        /// The plain HTTP URL.
        url: String,
    },
    /// The HTTP client or the runtime could not be created.
    #[error("cannot initialize the client: {}", format_root_cause(.source))]
    Initialization {
        /// The TLS library's or the operating system's error.
        source: SharedError,
    },
    /// An argument is invalid. Nothing was sent.
    #[error("invalid {name}: {source}")]
    InvalidArgument {
        /// What the argument is.
        name: &'static str,
        /// Why it is invalid.
        source: SharedError,
    },
    /// The call returns a verified value, and the client has no policy. Nothing was sent.
    #[error("a trust policy is required to verify the replica's proof, and the client has none")]
    PolicyRequired,
    /// The queue of a request batcher is full, or its runtime has shut down.
    #[error("the request queue is full ({capacity} requests) or closed; try again shortly")]
    QueueFull {
        /// How many requests the queue holds.
        capacity: usize,
    },
    /// The replica's TLS certificate was rejected.
    #[error("cannot trust {url}: {source}")]
    UntrustedCertificate {
        /// The replica's URL.
        url: String,
        /// Why the certificate was rejected.
        source: SharedError,
    },
    /// The connection failed. The request may or may not have taken effect.
    #[error("cannot reach {url}: {}", format_root_cause(.source))]
    Unreachable {
        /// The replica's URL.
        url: String,
        /// The connection's error.
        source: SharedError,
    },
    /// The response did not arrive in time. The request may or may not have taken effect.
    #[error("no response from {url} within {timeout:?}")]
    Timeout {
        /// The replica's URL.
        url: String,
        /// The timeout that expired.
        timeout: Duration,
    },
    /// A streamed response ended before it was complete.
    #[error("the response from {url} ended before it was complete")]
    Truncated {
        /// The replica's URL.
        url: String,
        /// The connection's error, if it failed.
        source: Option<SharedError>,
    },
    /// The replica responded with 401, and the client has no token.
    #[error("{url} requires a token")]
    TokenRequired {
        /// The replica's URL.
        url: String,
    },
    /// The replica responded with an error status and a problem document.
    #[error("{}", .problem.detail)]
    Problem {
        /// The replica's URL.
        url: String,
        /// The HTTP status.
        status: u16,
        /// The response body.
        problem: Arc<ProblemDocument>,
    },
    /// The server responded with a redirect that was not followed, or with an error status and no problem document.
    #[error("{url} responded with HTTP status {status}")]
    UnexpectedStatus {
        /// The server's URL.
        url: String,
        /// The HTTP status.
        status: u16,
    },
    /// A response body, or one line of a streamed body, exceeds the limit.
    #[error("the response from {url} exceeds the limit of {limit} bytes")]
    ResponseTooLarge {
        /// The replica's URL.
        url: String,
        /// The limit in bytes.
        limit: usize,
    },
    /// A successful response has a body that does not fit the request.
    #[error("cannot read the response from {url} ({source}); check that it is a Counterfoil replica")]
    InvalidResponse {
        /// The replica's URL.
        url: String,
        /// The parser's error.
        source: SharedError,
    },
    /// The receipt is stored on the replica, but the cluster's quorum has not cosigned it.
    #[error("the cluster's quorum has not cosigned the entry yet; try again when more replicas are up")]
    NoQuorum,
    /// The signer holds the mint request until an owner releases it. The capability then goes to the inbox.
    #[error("{}", describe_hold(.trace))]
    Held {
        /// The request's trace.
        trace: Arc<TraceResponse>,
    },
    /// A checkpoint is not of the log for which the purpose signs. Nothing was signed.
    #[error("{purpose} signs for the log {expected}, not for {actual}")]
    OtherLog {
        /// The purpose's name.
        purpose: String,
        /// The origin of the purpose's log.
        expected: String,
        /// The checkpoint's origin.
        actual: String,
    },
    /// A proof is malformed, or does not verify under the policy.
    #[error(transparent)]
    Verification(#[from] verify::Error),
    /// A proof is not the one that was requested.
    #[error(transparent)]
    ProofMismatch(#[from] ProofMismatch),
}

/// How a proof differs from the one that was requested.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProofMismatch {
    /// The proof's feed does not belong to the capability's epoch.
    #[error("the proof is not from the feed of the epoch with record {record}")]
    Epoch {
        /// The id of the expected epoch record.
        record: Hash,
    },
    /// The proof's entry is not a shard's.
    #[error("the proof is for an entry of kind {kind:?}, not for a shard entry")]
    EntryKind {
        /// The entry's kind.
        kind: String,
    },
    /// The capability was minted for another sign request.
    #[error("the capability was not minted for sign request {request_id}")]
    Capability {
        /// The id of the sign request that was sent.
        request_id: Hash,
    },
    /// The proof is of another redemption.
    #[error("the proof is not for redemption attempt {attempt:?}")]
    Redemption {
        /// The attempt id that was sent.
        attempt: String,
    },
    /// The proof is of another entry.
    #[error("the proof is not for entry {index} of {origin}")]
    Placement {
        /// The origin of the requested feed.
        origin: String,
        /// The requested index.
        index: u64,
    },
    /// A checkpoint's signature cannot be verified, because its purpose has no suitable key.
    #[error("the purpose {purpose} has no Ed25519 key")]
    PurposeKey {
        /// The purpose's name.
        purpose: String,
    },
    /// The proof lacks the requested body, so it cannot be bound to the receipt's id.
    #[error("the proof does not contain the entry's body")]
    MissingBody,
}

/// The class of an [`Error`]. The command line has one exit status for each, 1 to 5 in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The evidence is wrong.
    VerificationFailed,
    /// The configuration, the request or the response is malformed.
    InvalidInput,
    /// The resource does not exist, or was erased.
    NotFound,
    /// The outcome is not known yet. Try again later.
    Unavailable,
    /// The request was refused, and would be refused again.
    Refused,
}

impl From<verify::ErrorKind> for ErrorKind {
    fn from(kind: verify::ErrorKind) -> Self {
        match kind {
            verify::ErrorKind::Invalid => Self::VerificationFailed,
            verify::ErrorKind::Unreadable => Self::InvalidInput,
            verify::ErrorKind::Incomplete => Self::Unavailable,
        }
    }
}

impl Error {
    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Problem { problem, .. } if problem.code == ErrorCode::Quarantined => ErrorKind::VerificationFailed,
            Self::Problem { status, .. } | Self::UnexpectedStatus { status, .. } => match status {
                401 | 403 | 409 => ErrorKind::Refused,
                404 | 410 => ErrorKind::NotFound,
                408 | 429 | 500..=599 => ErrorKind::Unavailable,
                _ => ErrorKind::InvalidInput,
            },
            Self::Verification(error) => error.kind().into(),
            Self::ProofMismatch(_) => ErrorKind::VerificationFailed,
            Self::TokenRequired { .. } | Self::OtherLog { .. } => ErrorKind::Refused,
            Self::QueueFull { .. }
            | Self::Unreachable { .. }
            | Self::Timeout { .. }
            | Self::Truncated { .. }
            | Self::NoQuorum
            | Self::Held { .. } => ErrorKind::Unavailable,
            Self::InvalidUrl { .. }
            | Self::InvalidToken
            | Self::InvalidCaBundle
            | Self::PlainHttp { .. }
            | Self::Initialization { .. }
            | Self::InvalidArgument { .. }
            | Self::PolicyRequired
            | Self::UntrustedCertificate { .. }
            | Self::ResponseTooLarge { .. }
            | Self::InvalidResponse { .. } => ErrorKind::InvalidInput,
        }
    }

    /// Returns true if the same call may succeed later with no one's intervention.
    ///
    /// This is [`ErrorKind::Unavailable`] without [`Error::Held`], which waits for an owner.
    pub fn is_transient(&self) -> bool {
        self.kind() == ErrorKind::Unavailable && !matches!(self, Self::Held { .. })
    }

    /// Returns true if no complete response arrived, because the connection failed or timed out.
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Timeout { .. })
    }

    /// The replica's problem document, if it sent one.
    pub fn problem(&self) -> Option<&ProblemDocument> {
        match self {
            Self::Problem { problem, .. } => Some(problem),
            _ => None,
        }
    }

    /// The `code` of the replica's problem document, if it sent one.
    pub fn code(&self) -> Option<&ErrorCode> {
        self.problem().map(|problem| &problem.code)
    }

    /// Returns a stable code for reports: the replica's, or one that stands for the client's own error.
    pub fn to_code_string(&self) -> String {
        match self {
            Self::Problem { problem, .. } => problem.code.to_string(),
            Self::Held { .. } => "held".into(),
            Self::Unreachable { .. }
            | Self::Timeout { .. }
            | Self::Truncated { .. }
            | Self::UntrustedCertificate { .. } => "unreachable".into(),
            Self::UnexpectedStatus { .. } => "unreadable".into(),
            Self::TokenRequired { .. } => ErrorCode::Unauthenticated.to_string(),
            Self::QueueFull { .. } => ErrorCode::Overloaded.to_string(),
            Self::NoQuorum => ErrorCode::NoQuorum.to_string(),
            _ => ErrorCode::InvalidRequest.to_string(),
        }
    }

    pub(crate) fn from_argument(name: &'static str, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::InvalidArgument { name, source: Arc::new(source) }
    }

    pub(crate) fn from_response(url: &str, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::InvalidResponse { url: url.into(), source: source.into().into() }
    }

    /// The error for a response with an unsuccessful `status`.
    pub(crate) fn from_status(url: &str, status: u16, body: &[u8]) -> Self {
        match serde_json::from_slice(body) {
            Ok(problem) => Self::Problem { url: url.into(), status, problem: Arc::new(problem) },
            Err(_) => Self::UnexpectedStatus { url: url.into(), status },
        }
    }

    /// The error for a failed connection.
    pub(crate) fn from_connection(url: &str, error: reqwest::Error) -> Self {
        match find_certificate_error(&error) {
            Some(source) => Self::UntrustedCertificate { url: url.into(), source: Arc::new(source.clone()) },
            None => Self::Unreachable { url: url.into(), source: Arc::new(error.without_url()) },
        }
    }
}

fn find_certificate_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    // `io::Error::source` skips the error that it wraps, so that one is reached through `get_ref`.
    let chain = std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        Some(io_error) => io_error.get_ref().map(|inner| inner as _),
        None => error.source(),
    });
    chain.filter_map(|error| error.downcast_ref()).find(|tls_error| {
        matches!(tls_error, rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented)
    })
}

fn describe_hold(trace: &TraceResponse) -> String {
    let cause = trace.cause.as_deref().unwrap_or_default();
    let remedy = trace.format_remedy().unwrap_or_default();
    format!("{cause}; {remedy}, and the capability then goes to the inbox")
}
