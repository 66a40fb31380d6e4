//! A client's request to a shard, and the minter's response. Replicas forward both as JSON.

use bytes::Bytes;
use counterfoil_shard::{
    ShardErrorKind,
    signer::{Ack, SignRequest},
};
use counterfoil_verify::{Hash, record::Record, shard::Redemption};
use serde::{Deserialize, Serialize};

/// Enough for a response with a proof, so that the buffer does not grow.
const RESPONSE_CAPACITY_BYTES: usize = 8 << 10;

/// A request that only a shard's minter can handle. The serialized variant names are part of the peer protocol.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ShardRequest {
    /// Mints a capability. The caller waits for it.
    Mint(SignRequest),
    /// Redeems a capability.
    Redeem(Redemption),
    /// Submits a sign request, whose result goes to the requester's inbox.
    #[serde(rename = "Send")]
    Sign(SignRequest),
    /// Acknowledges a result, which removes it from the inbox.
    Ack(Ack),
    /// Lists the oldest unacknowledged results of the named requester.
    Inbox(String),
    /// Applies a directive that owners have signed.
    #[serde(rename = "Direct")]
    Directive(Record),
    /// Returns the signer's status.
    #[serde(rename = "Describe")]
    SignerStatus,
    /// Replays this body of an entry of an earlier epoch against the ledger, which must reject it.
    Probe(String),
}

/// How a shard completed a request. Peers encode it as the HTTP status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "u16", from = "u16")]
pub enum ResponseStatus {
    /// The body has a status, a trace, an inbox or the result of an earlier attempt.
    Ok,
    /// The body has a new capability or redemption.
    Created,
    /// The request is held until an owner releases it. The body has its trace.
    Accepted,
}

impl From<ResponseStatus> for u16 {
    fn from(status: ResponseStatus) -> Self {
        match status {
            ResponseStatus::Ok => 200,
            ResponseStatus::Created => 201,
            ResponseStatus::Accepted => 202,
        }
    }
}

impl From<u16> for ResponseStatus {
    fn from(http_status: u16) -> Self {
        match http_status {
            201 => Self::Created,
            202 => Self::Accepted,
            _ => Self::Ok,
        }
    }
}

/// The response to a [`ShardRequest`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ShardResponse {
    /// How the request completed.
    pub status: ResponseStatus,
    /// The body, already encoded, so that a replica that forwards it does not parse it.
    pub json: Bytes,
}

impl ShardResponse {
    pub(crate) fn new(status: ResponseStatus, body: &impl Serialize) -> Self {
        let mut json = Vec::with_capacity(RESPONSE_CAPACITY_BYTES);
        serde_json::to_writer(&mut json, body).expect("a response body is plain data");
        Self { status, json: json.into() }
    }
}

/// The body of the response to [`ShardRequest::Probe`].
#[derive(Serialize, Deserialize)]
pub struct ProbeResponse {
    /// The id of the current epoch's first batch.
    pub first_batch: Hash,
    /// Why the ledger rejected the entry, if it did.
    #[serde(rename = "verdict")]
    pub rejection: Option<ShardErrorKind>,
    #[serde(rename = "before")]
    pub ledger_hash_before: Hash,
    #[serde(rename = "after")]
    pub ledger_hash_after: Hash,
}
