//! A shard's signer: its requests, their traces, and its state.

use std::collections::BTreeMap;

use counterfoil_shard::signer::{
    Ack, PurposeKind, SignRequest,
    transitions::{PurposeState, RequestState, RequesterState},
};
use counterfoil_verify::{Hash, leaf::Time};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A message from a requester to the signer.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SignerMessage {
    /// A request for a signature.
    Request(SignRequest),
    /// An acknowledgement, which removes a result from the requester's inbox.
    Ack(Ack),
}

/// One state that a sign request has reached.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TraceStep {
    /// The state.
    pub state: RequestState,
    /// The time at which the request reached it.
    pub time: Time,
    /// The id of the entry that records the step, with which its proof can be fetched.
    pub entry: Hash,
}

/// The progress of a sign request, from its committed entries.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TraceResponse {
    /// The request's id.
    pub id: Hash,
    /// The shard that handles it.
    pub shard: String,
    /// The requester that signed it.
    pub requester: String,
    /// The purpose that it names.
    pub purpose: String,
    /// Its current state.
    pub state: RequestState,
    /// Each state that it has reached, in order.
    pub steps: Vec<TraceStep>,
    /// The guard, rule, hold or admission layer that stopped it.
    pub guard: Option<String>,
    /// The reason why `guard` stopped it.
    pub cause: Option<String>,
    /// What the requester or the owners can do about that.
    pub remedy: Option<String>,
    /// The resulting signature, in base64.
    pub signature: Option<String>,
    /// The resulting capability, for a request to mint one.
    pub capability: Option<String>,
}

/// A requester's inbox.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct InboxResponse {
    /// The oldest results that the requester has not acknowledged.
    pub results: Vec<TraceResponse>,
}

/// The state of one purpose.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PurposeStatus {
    /// The purpose's name.
    pub name: String,
    /// What it signs, if the register still lists it.
    pub kind: Option<PurposeKind>,
    /// Its mode.
    pub mode: PurposeState,
    /// The scheme and the public part of its key.
    pub key: Option<String>,
    /// For checkpoints: the origin of the log.
    pub origin: Option<String>,
    /// For checkpoints: the size last signed.
    pub size: Option<u64>,
    /// The id of the request that `sign-extends-only` refused.
    pub alarm: Option<Hash>,
}

/// The state of one requester.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RequesterStatus {
    /// The requester's name.
    pub name: String,
    /// Its state.
    pub state: RequesterState,
    /// The end of its lockout, if it has one.
    pub locked_until: Option<Time>,
}

/// A sign request that has not reached a terminal state.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PendingRequestStatus {
    /// The request's id.
    pub id: Hash,
    /// The requester that signed it.
    pub requester: String,
    /// The purpose that it names.
    pub purpose: String,
    /// Its current state.
    pub state: RequestState,
    /// The time at which the minter received it.
    pub received: Time,
    /// The request itself, while it is held.
    pub request: Option<SignRequest>,
}

/// The state of a shard's signer.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SignerStatus {
    /// The text of the register.
    pub register: String,
    /// The number of directives applied, which the next directive must cite.
    pub directives: u64,
    /// Every purpose.
    pub purposes: Vec<PurposeStatus>,
    /// Every requester.
    pub requesters: Vec<RequesterStatus>,
    /// The requests that have not reached a terminal state.
    pub open: Vec<PendingRequestStatus>,
    /// The digest of each policy that owners have approved, by name.
    pub policies: BTreeMap<String, Hash>,
    /// The number of capabilities that have not expired.
    pub live: usize,
    /// The number of requests in each terminal state, since the minter started.
    pub ended: BTreeMap<RequestState, u64>,
    /// The number of throttled requests for each code, since the minter started.
    pub throttled: BTreeMap<String, u64>,
}

impl TraceResponse {
    /// Returns the remedy, with the request's id in place of the placeholder `ID`.
    pub fn format_remedy(&self) -> Option<String> {
        self.remedy.as_ref().map(|remedy| remedy.replace(" ID", &format!(" {}", self.id)))
    }
}
