//! The messages on an agent's socket, each one line of JSON.
//!
//! The agent sends a [`Call`], and reads [`Reply`] lines through the first that is not marked `more`. It may then send
//! another call.

use counterfoil_verify::{Hash, broker::Status};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use zeroize::Zeroizing;

use crate::{
    record::Record,
    request::{LeaseAction, ToolAction},
    ticket::Ticket,
};

/// A message from an agent to the broker.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Call {
    /// Runs a statement, or requests a ticket for it.
    Sql(SqlCall),
    /// Runs the statement of a ticket.
    Ticket(Ticket),
    /// Requests a login. The `dispatched` reply carries it, and the lease ends when the agent disconnects.
    Lease { lease: LeaseAction, reason: Option<String> },
    /// Requests permission for a tool call. After the `dispatched` reply, the caller sends a [`ToolCallReport`].
    Tool(ToolAction),
    /// Returns the status of the agent's request with this digest.
    Status(Hash),
    /// Lists the scopes that the agent may request.
    Scopes {},
}

/// The arguments of [`Call::Sql`].
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SqlCall {
    pub database: String,
    pub scope: String,
    pub statement: String,
    /// The values of `$1`, `$2` and so on.
    #[serde(default)]
    pub params: Vec<Box<RawValue>>,
    /// The PostgreSQL types of the first `params`. An empty name leaves the type to be inferred.
    #[serde(default)]
    pub types: Vec<String>,
    /// The agent's explanation, for an approver.
    pub reason: Option<String>,
    /// Whether to return a [`Ticket`] instead of running the statement.
    #[serde(default)]
    pub hold: bool,
}

/// The proxy's report of how a tool call ended.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolCallReport {
    pub is_error: bool,
    /// The SHA-256 of the server's response.
    pub response: Hash,
}

/// A message from the broker to an agent or a shareholder.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reply {
    pub status: Status,
    /// Whether another reply to the same call will follow.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub more: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The request's digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Hash>,
    /// The id of the request's latest receipt, which lists the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Hash>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sqlstate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub row_count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<Column>>,
    /// An array of rows, each an array of values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ticket: Option<Ticket>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login: Option<LeasedCredentials>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<ScopeInfo>>,
}

/// A column of a result set.
#[derive(Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
}

/// The connection parameters of a login that is leased to an agent.
#[derive(Serialize, Deserialize)]
pub struct LeasedCredentials {
    pub host: String,
    pub port: u16,
    pub dbname: String,
    pub tls: bool,
    /// The root certificates that the broker trusts for the server, in PEM. `None` if it uses the system's.
    pub ca: Option<String>,
    pub user: String,
    pub password: Zeroizing<String>,
}

/// A scope that an agent may request.
#[derive(Serialize, Deserialize)]
pub struct ScopeInfo {
    pub database: String,
    pub scope: String,
    pub writes: bool,
    pub description: String,
}

impl Reply {
    pub(crate) fn new(status: Status, message: impl ToString) -> Self {
        Self { status, message: Some(message.to_string()), ..Self::default() }
    }

    /// Returns the reply that reports `record`. `receipt_id` is `None` if the record is not logged.
    pub(crate) fn from_record(record: &Record, receipt_id: Option<Hash>) -> Self {
        Self {
            status: record.outcome.unwrap_or(Status::Dispatched),
            message: record.reason.clone(),
            request: record.request,
            receipt: receipt_id,
            row_count: record.row_count,
            sqlstate: record.sqlstate.clone(),
            ..Self::default()
        }
    }

    /// Returns true if the call did what was asked.
    pub fn is_success(&self) -> bool {
        self.status.is_executed() || matches!(self.status, Status::Held | Status::Ok)
    }

    /// Returns the status, the message and the SQLSTATE as text for a person.
    pub fn format_summary(&self) -> String {
        let status = self.status.to_string().replace('_', " ");
        let message = self.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
        let sqlstate = self.sqlstate.as_ref().map(|sqlstate| format!(" (SQLSTATE {sqlstate})")).unwrap_or_default();
        format!("{status}{message}{sqlstate}")
    }
}
