//! Errors of peer links.

use std::io;

use reqwest::StatusCode;
use tokio::time::error::Elapsed;

/// The reason why a link could not be opened, or ended.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the connection failed")]
    Connect(#[source] reqwest::Error),
    #[error("the server responded {status} instead of upgrading the connection")]
    NotUpgraded { status: StatusCode },
    #[error("the HTTP upgrade failed")]
    Upgrade(#[source] hyper::Error),
    #[error("cannot encode the replica key for TLS")]
    KeyEncoding(#[from] ed25519_dalek::pkcs8::Error),
    #[error("cannot configure TLS")]
    TlsConfig(#[from] rustls::Error),
    #[error("the peer presented no Ed25519 key")]
    MissingPeerKey,
    #[error("the peer's key is not that of {issuer_name}, which issued the invite")]
    WrongIssuer { issuer_name: String },
    #[error("the peer's message has {length} bytes, and the limit is {max_length}")]
    MessageTooLarge { length: usize, max_length: usize },
    #[error("the peer's message of {length} bytes is truncated or malformed")]
    MalformedMessage { length: usize },
    #[error("the peer timed out")]
    Timeout(#[from] Elapsed),
    #[error("the replica is stopping")]
    ShuttingDown,
    #[error(transparent)]
    Io(#[from] io::Error),
}
