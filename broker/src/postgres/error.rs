//! Errors in connecting to PostgreSQL and in managing its logins.

use std::{io, path::PathBuf};

use counterfoil_api::format_root_cause;
use counterfoil_client::ErrorKind;
use deadpool::managed::PoolError;
use rustls::pki_types::InvalidDnsNameError;

use super::{session::QueryError, timeout::OPERATION_TIMEOUT};
use crate::config::ConfigError;

const INSTALL_ADVICE: &str = "have a superuser run the script from `counterfoil broker install`";
/// The SQLSTATE classes of a rejected login and of an unknown database.
const PERMANENT_LOGIN_FAILURE_CLASSES: [&str; 2] = ["28", "3D"];

pub(super) type Result<T, E = PostgresError> = std::result::Result<T, E>;

/// Why an operation in PostgreSQL failed.
///
/// Agents receive these messages, so no variant holds the server's address.
#[derive(Debug, thiserror::Error)]
pub enum PostgresError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("cannot configure TLS: {0}")]
    TlsSetup(#[from] rustls::Error),
    #[error("host is a Unix socket, on which PostgreSQL has no TLS; remove tls and ca")]
    TlsOnUnixSocket,
    #[error("the ca file {} contains no PEM certificate", .path.display())]
    NoCertificate { path: PathBuf },
    #[error("host is not a valid TLS server name: {0}")]
    InvalidServerName(#[from] InvalidDnsNameError),

    #[error("cannot reach PostgreSQL: {0}")]
    Unreachable(#[source] io::Error),
    #[error("PostgreSQL did not accept a connection within {OPERATION_TIMEOUT:?}; check host and port")]
    ConnectTimeout,
    #[error("PostgreSQL offers no TLS; set ssl = on in its configuration")]
    TlsNotOffered,
    #[error("cannot trust PostgreSQL: {0}; check host, and set ca to the server's CA certificate")]
    UntrustedCertificate(#[source] io::Error),
    #[error("cannot log in to PostgreSQL as {user}: {}", format_root_cause(.source))]
    LoginFailed { user: String, source: tokio_postgres::Error },

    #[error(transparent)]
    Query(#[from] QueryError),
    #[error("PostgreSQL did not complete the broker's own query within {OPERATION_TIMEOUT:?}")]
    QueryTimeout,
    #[error("no connection to PostgreSQL became available within {OPERATION_TIMEOUT:?}; try again")]
    AcquireTimeout,
    #[error("the connection pool is closed, because the broker is stopping")]
    PoolClosed,

    #[error("{source}; {INSTALL_ADVICE}")]
    ProvisionerRejected { source: Box<PostgresError> },
    #[error("the broker's functions are not installed; {INSTALL_ADVICE}")]
    NotInstalled(#[source] QueryError),
    #[error("the broker's functions have version {installed:?}, expected {expected:?}; {INSTALL_ADVICE}")]
    VersionMismatch { installed: String, expected: &'static str },
    #[error("the installation check failed: {0}")]
    InstallationRejected(#[source] QueryError),
    #[error("the provisioner {user} can act as a superuser or create roles; use a login that cannot")]
    PrivilegedProvisioner { user: String },
    #[error("the broker needs track_counts = on in PostgreSQL, to detect a statement that changes a role")]
    TrackCountsOff,

    #[error("database {database} is sealed; its shareholders must run `counterfoil broker unseal`")]
    Sealed { database: String },
    #[error("the password of {user} is sealed")]
    PasswordSealed { user: String },
    #[error("database {database} has no scope {scope}")]
    UnknownScope { database: String, scope: String },
    #[error("the scope has no role to lease")]
    NoRoleToLease,
    #[error("{limit} logins are already leased to agents; wait for a lease to end")]
    TooManyLeases { limit: usize },
    #[error("cannot drop {role}: {source}")]
    DropRole { role: String, source: Box<PostgresError> },
}

impl PostgresError {
    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Config(_)
            | Self::TlsSetup(_)
            | Self::TlsOnUnixSocket
            | Self::NoCertificate { .. }
            | Self::InvalidServerName(_)
            | Self::NotInstalled(_)
            | Self::VersionMismatch { .. }
            | Self::UnknownScope { .. }
            | Self::NoRoleToLease => ErrorKind::InvalidInput,
            Self::LoginFailed { source, .. } if is_permanent_login_failure(source) => ErrorKind::Refused,
            Self::TlsNotOffered
            | Self::UntrustedCertificate(_)
            | Self::InstallationRejected(_)
            | Self::PrivilegedProvisioner { .. }
            | Self::TrackCountsOff => ErrorKind::Refused,
            Self::Unreachable(_)
            | Self::ConnectTimeout
            | Self::LoginFailed { .. }
            | Self::Query(_)
            | Self::QueryTimeout
            | Self::AcquireTimeout
            | Self::PoolClosed
            | Self::Sealed { .. }
            | Self::PasswordSealed { .. }
            | Self::TooManyLeases { .. } => ErrorKind::Unavailable,
            Self::ProvisionerRejected { source } | Self::DropRole { source, .. } => source.kind(),
        }
    }

    /// The SQLSTATE, if the server reported an error for a query.
    pub(super) fn sqlstate(&self) -> Option<&str> {
        match self {
            Self::Query(QueryError::Server { sqlstate, .. }) => Some(sqlstate),
            _ => None,
        }
    }
}

impl From<PoolError<PostgresError>> for PostgresError {
    fn from(error: PoolError<PostgresError>) -> Self {
        match error {
            PoolError::Backend(source) => source,
            // The pools have no timeouts and no hooks, so closing is their only other failure.
            _ => Self::PoolClosed,
        }
    }
}

fn is_permanent_login_failure(error: &tokio_postgres::Error) -> bool {
    let Some(sqlstate) = error.code() else { return false };
    PERMANENT_LOGIN_FAILURE_CLASSES.iter().any(|class| sqlstate.code().starts_with(class))
}
