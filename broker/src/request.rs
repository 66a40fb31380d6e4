//! An agent's request. Its digest, its approval prompt and what is executed are all derived from this one value.

use counterfoil_verify::{Hash, json::JsonError, receipt};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{
    format_version::FormatVersion,
    name::{InvalidName, validate_name},
    params::Param,
    random::generate_random_hex,
};

pub(crate) const MAX_REQUEST_KIBIBYTES: usize = 256;
/// Limit on a request's JSON.
pub(crate) const MAX_REQUEST_BYTES: usize = MAX_REQUEST_KIBIBYTES << 10;

/// One action by one agent. Its JSON is logged and hashed, so its field names never change.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    version: FormatVersion,
    /// Chosen by the broker, so that an earlier approval does not apply to a request that is sent again.
    pub(crate) nonce: String,
    pub(crate) agent: String,
    pub(crate) action: Action,
    /// The agent's own explanation, which nothing verifies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reason: Option<String>,
}

/// What a request asks for.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Sql(SqlAction),
    Lease(LeaseAction),
    Tool(ToolAction),
}

/// Run one statement in a scope.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SqlAction {
    pub database: String,
    pub scope: String,
    pub statement: String,
    pub params: Vec<Param>,
}

/// Give the agent a login with a scope, for a number of seconds.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeaseAction {
    pub database: String,
    pub scope: String,
    pub seconds: u64,
}

/// Let the proxy forward one call to a tool of an MCP server.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolAction {
    pub server: String,
    pub name: String,
    /// The call's `params`, without `name` and `_meta`.
    pub params: Box<RawValue>,
}

/// Why a request is malformed.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("the statement contains a NUL character; check its encoding")]
    NulInStatement,
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error("the request has {byte_count} bytes, over the limit of {MAX_REQUEST_KIBIBYTES} KiB; send it in parts")]
    TooLarge { byte_count: usize },
    #[error("cannot encode the request: {0}")]
    Encode(#[from] serde_json::Error),
    #[error("the request cannot be logged as a receipt: {0}")]
    InvalidReceipt(#[from] JsonError),
}

impl Request {
    /// Returns a request with a new nonce.
    pub fn new(agent: &str, action: Action, reason: Option<String>) -> Self {
        Self { version: FormatVersion, nonce: generate_random_hex::<16>(), agent: agent.into(), action, reason }
    }

    /// Validates the request, and returns its digest: the id that its JSON has as a receipt.
    pub fn compute_digest(&self) -> Result<Hash, RequestError> {
        match &self.action {
            Action::Sql(sql) if sql.statement.contains('\0') => return Err(RequestError::NulInStatement),
            Action::Sql(SqlAction { database, scope, .. }) | Action::Lease(LeaseAction { database, scope, .. }) => {
                validate_name(database)?;
                validate_name(scope)?;
            }
            Action::Tool(tool) => validate_name(&tool.server)?,
        }
        let json = serde_json::to_vec(self)?;
        if json.len() > MAX_REQUEST_BYTES {
            return Err(RequestError::TooLarge { byte_count: json.len() });
        }
        Ok(receipt::id(&json)?)
    }
}

impl Action {
    /// The names of the database and of the scope. A tool call has neither.
    pub(crate) fn scope(&self) -> Option<(&str, &str)> {
        match self {
            Self::Sql(SqlAction { database, scope, .. }) | Self::Lease(LeaseAction { database, scope, .. }) => {
                Some((database, scope))
            }
            Self::Tool(_) => None,
        }
    }

    /// Returns `DATABASE/SCOPE` or `SERVER/TOOL`.
    pub(crate) fn format_target(&self) -> String {
        match self {
            Self::Sql(SqlAction { database, scope, .. }) | Self::Lease(LeaseAction { database, scope, .. }) => {
                format!("{database}/{scope}")
            }
            Self::Tool(tool) => format!("{}/{}", tool.server, tool.name),
        }
    }
}
