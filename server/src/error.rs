//! Errors that stop a replica from starting.

use std::{io, net::SocketAddr, path::PathBuf};

use counterfoil_verify::Hash;

/// The reason why [`Server::start`](crate::Server::start) failed.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The data directory or a bucket cannot be opened.
    #[error(transparent)]
    Log(#[from] counterfoil_log::Error),
    /// The shard service cannot be created.
    #[error(transparent)]
    ShardService(#[from] counterfoil_mint::ServiceError),
    /// The listen address cannot be bound.
    #[error("cannot listen on {address} (choose another address with --listen)")]
    Listen { address: SocketAddr, source: io::Error },
    /// The TLS certificate or key is unusable.
    #[error("cannot set up TLS")]
    Tls(#[from] TlsError),
    /// The replica that issued the invite did not respond.
    #[error("cannot reach {url} to use the invite (check that it is running, then try again)")]
    Unreachable { url: String, source: io::Error },
    /// The replica that issued the invite rejected the join request.
    #[error("{url} rejected the invite: {reason}")]
    InviteRejected { url: String, reason: String },
    /// The replica that issued the invite neither accepted nor rejected the join request.
    #[error("{url} responded to the invite with an unexpected message")]
    UnexpectedJoinResponse { url: String },
    /// The data directory holds a replica of another cluster than the invite's.
    #[error("{} holds a replica of another cluster than {invited_cluster}; join with an empty --dir", .directory.display())]
    ClusterMismatch { directory: PathBuf, invited_cluster: Hash },
    /// Tiles would be published to the location that stores the segments.
    #[error("--publish overlaps --bucket; keep them apart, because tiles are public and segments hold the receipts")]
    PublishTargetOverlapsBucket,
    /// A background thread cannot be spawned.
    #[error("cannot start a thread")]
    Thread(#[source] io::Error),
}

/// The reason why the TLS configuration for clients cannot be built.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// A self-signed certificate cannot be generated.
    #[error("cannot generate a certificate")]
    Generation(#[source] rcgen::Error),
    /// The certificate is not valid PEM.
    #[error("the certificate is not valid PEM")]
    InvalidCertificate(#[source] rustls::pki_types::pem::Error),
    /// The key is not a PEM private key. The parser's error is omitted because it may quote the key.
    #[error("the key file holds no PEM private key")]
    InvalidKey,
    /// rustls rejected the certificate chain or its key.
    #[error(transparent)]
    Rejected(rustls::Error),
}
