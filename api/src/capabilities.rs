//! Minting and redeeming capabilities.

use counterfoil_shard::signer::SignRequest;
use counterfoil_verify::{
    Hash,
    leaf::Time,
    shard::{EpochNumber, Grant, Redemption},
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::error_code::ErrorCode;

/// The maximum number of items in one `POST /v1/batch`.
pub const MAX_BATCH_ITEMS: usize = 256;

/// A minted capability.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct MintResponse {
    /// The capability, which is the `.tlog-proof` of its mint entry.
    pub capability: String,
    /// What the capability allows.
    pub grant: Grant,
}

/// A committed redemption.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RedeemResponse {
    /// The `.tlog-proof` of the redemption's entry.
    pub proof: String,
    /// Whether this attempt had already succeeded.
    pub repeat: bool,
}

/// One request of a batch.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum BatchItem {
    /// A request to mint a capability.
    Mint(SignRequest),
    /// A request to redeem a capability.
    Redeem {
        /// The shard that the caller trusts. The default is the one that the grant names.
        shard: Option<String>,
        /// The signed attempt.
        redemption: Redemption,
    },
}

/// The response that an item of a batch would have got on its own route.
#[derive(Debug, Deserialize, ToSchema)]
pub struct BatchItemResponse<'a> {
    /// The HTTP status.
    pub status: u16,
    /// The route's response body, or a problem document.
    #[serde(borrow)]
    #[schema(value_type = Object)]
    pub body: &'a RawValue,
}

/// The decision that a replica logs when a mint or redemption that it forwarded fails.
#[derive(Debug, Serialize, Deserialize)]
pub struct RefusalDecision {
    /// The request that failed.
    #[serde(flatten)]
    pub action: RefusedAction,
    /// Whether the failure is final.
    pub outcome: RefusalOutcome,
    /// The `code` of the problem document.
    pub code: ErrorCode,
    /// The `detail` of the problem document.
    pub detail: String,
    /// The name of the token that sent the request.
    pub sender: String,
    /// The time of the failure.
    pub time: Time,
}

/// The request that a [`RefusalDecision`] records.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "lowercase")]
pub enum RefusedAction {
    /// A request to mint a capability.
    Mint {
        /// The shard that was asked.
        shard: String,
        /// The requester that signed the request.
        requester: String,
        /// The purpose that the request names.
        purpose: String,
        /// The request's id, by which its trace is found.
        trace: Hash,
    },
    /// An attempt to redeem a capability.
    Redeem {
        /// The shard that was asked.
        shard: String,
        /// The epoch in the grant.
        epoch: EpochNumber,
        /// The nonce in the grant.
        nonce: Hash,
        /// The request digest in the attempt.
        request: Hash,
        /// The attempt's id.
        attempt: String,
    },
}

/// The outcome of a [`RefusalDecision`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RefusalOutcome {
    /// The request had no effect.
    Refused,
    /// The shard had no majority, so the request may still be committed.
    Unconfirmed,
}
