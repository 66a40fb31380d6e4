//! The signer, which decides every sign request and capability request of a shard.
//!
//! Its state is derived from the shard's feed alone, so it survives a restart or failover, and the shard's members can
//! verify each decision. Only [admission](crate::admission) keeps state that is not in the feed.
//!
//! The JSON form of [`Signer`] is hashed into epoch records, so the serialized names and the order of fields are fixed.

mod directives;
mod evaluation;
mod lifecycle;
mod queue;
mod replay_cache;
mod request;
mod rules;
mod trace;
pub mod transitions;

use std::{collections::BTreeMap, sync::Arc};

use counterfoil_verify::{Hash, Head, key::SignedMessage, leaf::Time, shard::Mode};
use serde::{Deserialize, Serialize};

use self::transitions::{MAX_SEND_COUNT, PurposeState, RequestState, RequesterState};
pub use self::{
    evaluation::{ApplyError, SigningOutcome},
    queue::{ReleasedCapability, ThrottledRequest, TransitionResult},
    replay_cache::ReplayCache,
    request::{Ack, SignPayload, SignRequest},
    trace::{Trace, get_remediation_hint},
};
use crate::error::{RequestError, ShardError};
pub use crate::{
    limits::{MAX_PENDING_REQUESTS, MAX_REGISTER_BYTES},
    register::{
        Budget, KeyBackend, PurposeConfig, PurposeKind, REGISTER_TEMPLATE, Register, RegisterError, RegisterParseError,
    },
    stored_text::{Guard, StopCode, ThrottleCode},
};

/// The state of one requester.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RequesterRecord {
    pub state: RequesterState,
    #[serde(rename = "since")]
    probation_started_at: Time,
    /// When a rule last refused one of its requests.
    last_rule_refusal: Option<Time>,
    /// The length of its last lockout.
    lockout_seconds: u64,
    pub locked_until: Time,
    /// Hashes of the purposes for which an owner has ended its probation hold.
    #[serde(rename = "cleared")]
    cleared_purpose_hashes: Vec<u32>,
    /// The latest `time` among its logged requests.
    #[serde(rename = "latest")]
    latest_request_time: Time,
    /// Requests with a `time` up to and including this are stale. They may have been logged in an earlier epoch, whose
    /// replay cache is not handed over.
    #[serde(rename = "floor")]
    replay_cutoff: Time,
}

/// The state of one purpose. It holds no secret.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PurposeRecord {
    pub state: PurposeState,
    /// The mode that the owners last set.
    owner_mode: Option<Mode>,
    #[serde(rename = "kill")]
    is_killed: bool,
    /// The signer's directive count just after a kill was last lifted.
    #[serde(rename = "lifted_after")]
    directive_count_at_lift: u64,
    /// The scheme and public part of its key.
    #[serde(rename = "key")]
    pub key_id: Option<String>,
    /// The head of the last checkpoint that it signed.
    #[serde(rename = "head")]
    pub signed_head: Option<Head>,
    /// The head of the last checkpoint accepted in shadow mode. Cleared on every state transition.
    #[serde(rename = "rehearsed")]
    shadow_head: Option<Head>,
    /// Hashes of the ids of its former PKCS#11 and KMS keys.
    #[serde(rename = "former_keys")]
    former_key_hashes: Vec<u64>,
    /// Hashes of the destinations that it has signed for, oldest first. They are exempt from the destination hold.
    #[serde(rename = "destinations")]
    known_destination_hashes: Vec<u64>,
    /// The last request that `sign-extends-only` refused. Cleared when the owners next set the mode.
    #[serde(rename = "alarm")]
    pub alarm_request_id: Option<Hash>,
}

/// A request that has not reached a terminal state.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingRequest {
    pub requester: String,
    pub purpose: String,
    pub state: RequestState,
    #[serde(rename = "received")]
    pub received_at: Time,
    /// `None` once the result has been delivered or the request's epoch has ended.
    pub request: Option<Box<SignRequest>>,
    /// Whether an owner has ended its destination hold.
    is_released: bool,
    /// A hash of the directive that ended its probation hold. The same directive must not also end its destination
    /// hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cleared_by: Option<u64>,
    /// Whether a new register has replaced the requester key that signed it.
    #[serde(default, rename = "is_disowned", skip_serializing_if = "std::ops::Not::not")]
    is_key_replaced: bool,
    /// The number of times that the result has been sent.
    #[serde(rename = "sends")]
    pub send_count: u8,
    /// When the result was last sent.
    sent_at: Time,
}

/// The signer's replicated state.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Signer {
    pub register: Arc<Register>,
    /// The number of directives applied, excluding releases.
    #[serde(rename = "directives")]
    pub directive_count: u64,
    /// By name, including retired requesters.
    pub requesters: BTreeMap<String, RequesterRecord>,
    /// By name, including retired purposes.
    #[serde(rename = "vaults")]
    pub purposes: BTreeMap<String, PurposeRecord>,
    /// By request id.
    #[serde(rename = "open")]
    pub pending_requests: BTreeMap<Hash, PendingRequest>,
    /// The SHA-256 of each policy file that the owners have approved, by name.
    pub policies: BTreeMap<String, Hash>,
}

impl Signer {
    /// Returns the requester's key, signed text and signature for `request`, for the caller to verify.
    pub fn build_request_message(&self, request: &SignRequest) -> Result<SignedMessage, ShardError> {
        self.build_signed_message(&request.requester, request.to_signed_text(), &request.signature)
    }

    /// Returns the requester's key, signed text and signature for `ack`, for the caller to verify.
    pub fn build_ack_message(&self, ack: &Ack) -> Result<SignedMessage, ShardError> {
        self.build_signed_message(&ack.requester, ack.to_signed_text(), &ack.signature)
    }

    fn build_signed_message(
        &self,
        requester: &str,
        message: String,
        signature: &str,
    ) -> Result<SignedMessage, ShardError> {
        let Some(config) = self.register.requesters.get(requester) else {
            return Err(RequestError::UnknownRequester { requester: requester.into() }.into());
        };
        Ok(SignedMessage { key: config.key.clone(), message, signature: signature.into() })
    }

    /// Returns the state from which the next epoch starts. Pending requests end in that epoch without a result.
    ///
    /// If `may_have_lost_entries` is true, armed checkpoint purposes change to shadow mode, because their recorded
    /// heads may be older than the heads that they signed.
    pub fn into_handover_json(mut self, may_have_lost_entries: bool) -> String {
        for record in self.requesters.values_mut() {
            record.replay_cutoff = record.latest_request_time;
        }
        // These values make every timeout due at once, and prevent a resend.
        for pending in self.pending_requests.values_mut() {
            pending.request = None;
            pending.received_at = Time(0);
            pending.sent_at = Time(0);
            pending.send_count = MAX_SEND_COUNT;
            pending.cleared_by = None;
            pending.is_key_replaced = false;
        }
        if may_have_lost_entries {
            self.disarm_checkpoint_purposes();
        }
        serde_json::to_string(&self).expect("the signer's state always serializes to JSON")
    }

    fn disarm_checkpoint_purposes(&mut self) {
        for (name, record) in &mut self.purposes {
            let kind = self.register.purposes.get(name).map(|config| config.kind);
            if record.state == PurposeState::Armed && kind == Some(PurposeKind::Checkpoint) {
                record.state = PurposeState::Shadow;
                record.owner_mode = Some(Mode::Shadow);
            }
        }
    }
}
