//! Errors of the etcd client. No message holds a password.

use std::error::Error as _;

use counterfoil_api::format_root_cause;
use counterfoil_shard::ShardErrorKind;

/// An invalid etcd configuration, or a failed etcd request.
#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    /// The URL may hold a password, so the message omits it.
    #[error("an etcd endpoint URL contains `@`; give the user with --etcd-user, not in the URL")]
    CredentialsInUrl,
    #[error("etcd endpoint {url:?} must start with http:// or https://")]
    UnsupportedScheme { url: String },
    #[error("the password would be sent unencrypted to etcd endpoint {url:?}; use https")]
    PlaintextPassword { url: String },
    #[error("cannot use etcd endpoint {url:?}")]
    InvalidEndpoint { url: String, source: tonic::transport::Error },
    #[error("shard {shard} is fenced by etcd; start this replica with --etcd")]
    NotConfigured { shard: String },
    /// Every node failed. The status is that of the last attempt.
    #[error("etcd request failed: {}", format_status(.0))]
    Request(Box<tonic::Status>),
}

impl EtcdError {
    pub(super) fn kind(&self) -> ShardErrorKind {
        match self {
            Self::NotConfigured { .. } | Self::Request(_) => ShardErrorKind::Overloaded,
            Self::CredentialsInUrl
            | Self::UnsupportedScheme { .. }
            | Self::PlaintextPassword { .. }
            | Self::InvalidEndpoint { .. } => ShardErrorKind::InvalidRequest,
        }
    }
}

/// Formats only the root cause of `status`, because its own `Display` dumps the metadata and every transport layer.
fn format_status(status: &tonic::Status) -> String {
    let cause = status.source().map_or_else(|| status.message().to_owned(), format_root_cause);
    match status.code() {
        tonic::Code::ResourceExhausted => format!("{cause}; compact and defragment etcd, then disarm its alarm"),
        _ => cause,
    }
}
