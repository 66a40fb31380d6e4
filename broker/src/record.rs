//! The receipts that a broker logs. Each receipt of a request has its digest, and lists the earlier ones in `refs`.
//!
//! The serialized names and the caveats are stored in the log, and never change.

use std::fmt;

use counterfoil_api::now;
use counterfoil_verify::{
    Hash, VerifierKey,
    broker::{Status, Step, StepSummary, derive_request_state},
    leaf::Time,
};
use serde::{Deserialize, Serialize};

use crate::request::Request;

/// The `type` of every record.
pub(crate) const RECORD_TYPE: &str = "counterfoil.broker/v1";

/// The caveat of [`Sink::Sealed`].
pub const SEALED_CAVEAT: &str = "Risk tier: sealed login. Shares protect its password at rest only.";

/// How a request reaches its target.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sink {
    /// The broker runs the statement under a leased role that other requests reuse.
    Pooled,
    /// The broker runs the statement under a role that is leased for it alone.
    Leased,
    /// The broker runs the statement under a sealed login.
    Sealed,
    /// The agent receives the password of a leased role.
    #[serde(rename = "handed_out")]
    LeasedCredentials,
    /// The proxy forwards a tool call.
    Proxied,
}

impl Sink {
    /// The warning that approval prompts and records carry, if this sink gives weaker guarantees.
    pub(crate) fn caveat(self) -> Option<&'static str> {
        match self {
            Self::Pooled | Self::Leased => None,
            Self::Sealed => Some(SEALED_CAVEAT),
            Self::LeasedCredentials => {
                Some("Weaker mode: a handed-out login is not bound to one request, nor receipted.")
            }
            Self::Proxied => Some("Weaker mode: a proxy does not stop an agent that can reach the tool itself."),
        }
    }
}

/// Writes the serialized name.
impl fmt::Display for Sink {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Identifies a PostgreSQL transaction, so that its status can be queried after a crash.
#[derive(Clone, Serialize, Deserialize)]
pub struct TransactionId {
    /// The value of `pg_current_xact_id()`.
    pub xid: String,
    /// Changes when PostgreSQL crashes or fails over, after which it may reuse `xid`.
    #[serde(rename = "server_life")]
    pub server_instance_id: String,
}

/// One receipt of a broker or of an approver. Which fields are set depends on `step`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    #[serde(rename = "type")]
    pub format: String,
    pub step: Step,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Status>,
    pub time: Time,
    /// The broker's name.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub broker: String,
    /// The agent's name.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub agent: String,
    /// `DATABASE/SCOPE` or `SERVER/TOOL`, or the database that was unsealed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub target: String,
    /// The request's digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Hash>,
    /// The ids of the request's earlier receipts, its capability and its redemption.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub refs: Vec<Hash>,
    /// The reason for `outcome`.
    #[serde(rename = "why", skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The request itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Request>,
    /// The SHA-256 of the rules file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<Hash>,
    /// The text that an approver sees and signs.
    #[serde(rename = "shown", skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// The deadline for an approver's response.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Time>,
    /// The keys that may respond.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub approvers: Vec<VerifierKey>,
    /// The key that responded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approver: Option<VerifierKey>,
    /// The approver's signature, in base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
    /// The holders whose shares unsealed the database.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shareholders: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sink: Option<Sink>,
    /// The sink's caveat.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caveat: Option<String>,
    /// The PostgreSQL role that logs in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login: Option<String>,
    /// Set for a statement that may write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<TransactionId>,
    /// The dispatch's sequence number, which counts the dispatches of one broker across its restarts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
    /// Every dispatch with a lower sequence number has a logged outcome, except those in `also_open`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_from: Option<u64>,
    /// The sequence numbers below `open_from` that have no logged outcome.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub also_open: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub row_count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sqlstate: Option<String>,
    /// The SHA-256 of a tool's response.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response: Option<Hash>,
}

impl Record {
    /// Returns a record of `step` with the current time.
    pub fn new(step: Step) -> Self {
        Self { format: RECORD_TYPE.into(), step, time: now(), ..Self::default() }
    }

    /// Returns the next record of the same request. `id` is the receipt id of this record.
    pub(crate) fn build_successor(&self, id: Hash, step: Step) -> Self {
        Self {
            broker: self.broker.clone(),
            agent: self.agent.clone(),
            target: self.target.clone(),
            request: self.request,
            refs: [&self.refs[..], &[id]].concat(),
            sequence: self.sequence,
            ..Self::new(step)
        }
    }

    /// Returns true if the record is logged with the kind `decision`, and not `receipt`.
    pub(crate) fn is_decision(&self) -> bool {
        matches!(self.step, Step::Evaluated | Step::ApproverResponse | Step::Approval)
    }
}

/// A record as a replica reports it.
#[derive(Serialize)]
pub struct LoggedRecord {
    /// The receipt id.
    pub id: Hash,
    /// The name of the token that first appended it.
    pub writer: String,
    pub record: Record,
}

/// Returns the current status of a request with these `records`, and the record that determines it.
pub(crate) fn derive_request_status(records: &[LoggedRecord]) -> Option<(Status, &LoggedRecord)> {
    let summaries: Vec<_> = records
        .iter()
        .map(|logged| &logged.record)
        .map(|record| StepSummary { step: record.step, outcome: record.outcome, expires: record.expires })
        .collect();
    let state = derive_request_state(&summaries, now())?;
    Some((state.status, &records[state.record_index]))
}
