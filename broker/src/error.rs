//! The crate's top-level error type, and its conversion to a reply.

use std::{ffi::OsString, io, path::PathBuf};

use counterfoil_client::ErrorKind;
use counterfoil_verify::{Hash, broker::Status};
use rmcp::service::ServerInitializeError;
use tokio::task::JoinError;

use crate::{
    config::ConfigError, connection::ConnectionError, journal::JournalError, params::ParamListError,
    postgres::PostgresError, protocol::Reply, request::RequestError, shard_gateway::ShardError, shares::ShareError,
};

/// The result of a broker operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a broker operation failed. [`Error::kind`] groups the variants by what the caller should do next.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error(transparent)]
    Params(#[from] ParamListError),
    #[error(transparent)]
    Postgres(#[from] PostgresError),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Shard(#[from] ShardError),
    #[error(transparent)]
    Share(#[from] ShareError),

    #[error("the broker's client has no trust policy, so it cannot verify capabilities")]
    PolicyRequired,
    #[error("a broker is already serving {}; stop it first", .path.display())]
    SocketInUse { path: PathBuf },
    #[error("cannot listen on {}: {source}", .path.display())]
    Listen { path: PathBuf, source: io::Error },
    #[error("database {name}: {source}")]
    Database { name: String, source: Box<PostgresError> },
    #[error("the log acknowledged start record {id}, but a query by id returned no result")]
    StartRecordMissing { id: Hash },
    #[error("the broker's rules are not the ones that the owners signed as {name}; restart it with the signed file")]
    RulesSuperseded { name: String },

    #[error("there is no scope {database}/{scope}")]
    UnknownScope { database: String, scope: String },
    #[error("this broker has no sealed database {name}")]
    UnknownSealedDatabase { name: String },
    #[error("{limit} requests of agent {agent} are already waiting for approval; try again later")]
    TooManyPendingApprovals { agent: String, limit: usize },
    #[error("{limit} dispatches have no logged outcome yet; try again")]
    TooManyOpenDispatches { limit: usize },
    #[error("the approval prompt of request {digest} is not printable ASCII")]
    UnprintablePrompt { digest: Hash },

    #[error("the ticket's capability is malformed: {0}")]
    MalformedCapability(#[source] Box<counterfoil_verify::Error>),
    #[error("the ticket's signature is invalid: no broker with this broker's key issued the ticket")]
    InvalidTicketSignature,
    #[error("the ticket is another agent's")]
    TicketOfOtherAgent,
    #[error("this broker's rules deny the ticket's request: {reason}")]
    TicketDenied { reason: String },
    #[error("this broker's rules need a person to approve the ticket's request: {reason}")]
    TicketNotApproved { reason: String },

    #[error("{key} is not an approver; give --key for one of: {}", .approvers.join(", "))]
    NotAnApprover { key: String, approvers: Vec<String> },
    #[error("no waiting request has a digest that starts with {prefix}; see `counterfoil approvals list`")]
    ApprovalNotFound { prefix: String },
    #[error("{match_count} waiting requests have a digest that starts with {prefix}; give the whole digest")]
    AmbiguousDigestPrefix { prefix: String, match_count: usize },
    #[error("no broker has logged a request or a receipt with id {id}")]
    RequestNotFound { id: Hash },
    #[error("approval {id} of this request does not match its signature")]
    InvalidApprovalSignature { id: Hash },

    #[error("cannot run {program:?}: {source}")]
    ServerProcess { program: OsString, source: io::Error },
    #[error("cannot start the MCP session: {0}; this command is for an MCP client to run")]
    McpHandshake(#[source] Box<ServerInitializeError>),
    #[error("the MCP server's task failed: {0}")]
    McpTask(#[source] JoinError),
}

impl Error {
    /// The error's class, which determines a reply's status and a command's exit code.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Connection(error) => error.kind(),
            Self::Journal(error) => error.kind(),
            Self::Postgres(error) => error.kind(),
            Self::Shard(error) => error.kind(),
            Self::Share(error) => error.kind(),
            Self::Database { source, .. } => source.kind(),
            Self::Config(_)
            | Self::Params(_)
            | Self::Request(_)
            | Self::PolicyRequired
            | Self::Listen { .. }
            | Self::UnknownScope { .. }
            | Self::UnknownSealedDatabase { .. }
            | Self::UnprintablePrompt { .. }
            | Self::MalformedCapability(_)
            | Self::AmbiguousDigestPrefix { .. }
            | Self::ServerProcess { .. }
            | Self::McpHandshake(_)
            | Self::McpTask(_) => ErrorKind::InvalidInput,
            Self::StartRecordMissing { .. }
            | Self::TooManyPendingApprovals { .. }
            | Self::TooManyOpenDispatches { .. } => ErrorKind::Unavailable,
            Self::SocketInUse { .. }
            | Self::RulesSuperseded { .. }
            | Self::InvalidTicketSignature
            | Self::TicketOfOtherAgent
            | Self::TicketDenied { .. }
            | Self::TicketNotApproved { .. }
            | Self::NotAnApprover { .. } => ErrorKind::Refused,
            Self::ApprovalNotFound { .. } | Self::RequestNotFound { .. } => ErrorKind::NotFound,
            Self::InvalidApprovalSignature { .. } => ErrorKind::VerificationFailed,
        }
    }

    pub(crate) fn from_database(name: &str, source: PostgresError) -> Self {
        Self::Database { name: name.into(), source: Box::new(source) }
    }
}

/// The reply to a call that failed before anything was executed.
impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidInput => Status::Invalid,
            ErrorKind::Unavailable => Status::NotRun,
            ErrorKind::NotFound => Status::NotFound,
            ErrorKind::Refused | ErrorKind::VerificationFailed => Status::Refused,
        };
        Self::new(status, error)
    }
}

/// The last reply to a request that ends without being executed. It is the error type of the request path.
pub struct TerminalReply(pub Box<Reply>);

impl TerminalReply {
    pub fn new(reply: Reply) -> Self {
        Self(Box::new(reply))
    }
}

impl<E> From<E> for TerminalReply
where
    Error: From<E>,
{
    fn from(error: E) -> Self {
        Self::new(Error::from(error).into())
    }
}
