//! The entries of a shard's feed. Each holds an event and the result of applying the rules to it.

use std::collections::BTreeMap;

use counterfoil_verify::{
    Hash,
    record::Record,
    shard::{self, EpochNumber, FencingToken, Grant, Redemption},
};
use serde::{Deserialize, Serialize};

use crate::signer::{Ack, SignRequest, SigningOutcome, ThrottledRequest, Trace};

/// Large enough for a typical mint or redemption entry.
const INITIAL_JSON_CAPACITY: usize = 1024;

/// An input to the ledger. The rest of an entry is determined by its event, its time and the preceding entries.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Event {
    /// The feed's first event. `state` is the signer's hand-over JSON, whose hash is in the epoch record.
    Open { minter: String, state: Option<String> },
    /// A minter has started or taken over. This increments the fencing token.
    Takeover { minter: String },
    /// An owner directive for the signer.
    Directive(Record),
    /// Sets the id of the public `key` that `purpose` signs with.
    #[serde(rename = "key")]
    PinKey { purpose: String, key: String },
    /// An admitted request. If `is_awaited` is true, the caller is waiting for the response, so a capability counts as
    /// acknowledged without passing through the inbox.
    Request { request: SignRequest, is_awaited: bool, signing: Option<SigningOutcome> },
    /// Advances the pending request whose id is `request`.
    Resume { request: Hash, signing: Option<SigningOutcome> },
    /// A requester acknowledges a result.
    Ack(Ack),
    /// A throttled request that is logged individually. Only a few are, in each summary interval.
    Throttle(ThrottledRequest),
    /// The number of other throttled requests, keyed by `"{requester} {code}"`.
    #[serde(rename = "throttled")]
    ThrottleSummary(BTreeMap<String, u64>),
    /// Locks out a requester that has repeatedly exceeded its budget.
    Lockout { requester: String },
    /// Redeems a capability.
    Redeem(Redemption),
    /// Advances the shard clock, so that expired capabilities stay expired if the system clock goes back.
    Tick {},
}

/// The body of one leaf in a shard's feed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// The id of the request or redemption attempt. It must be the first field, because the index reads it there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<Hash>,
    pub shard: String,
    pub epoch: EpochNumber,
    pub token: FencingToken,
    /// The index of the first entry in this entry's batch.
    pub batch: u64,
    pub event: Event,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<Trace>,
    /// The capability that this entry mints.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<Grant>,
}

impl Entry {
    /// The kind in the entry's leaf header.
    pub fn kind(&self) -> &'static str {
        match self.event {
            Event::Redeem(_) => shard::REDEMPTION_KIND,
            _ if self.grant.is_some() => shard::MINT_KIND,
            _ => shard::SIGNER_KIND,
        }
    }

    /// Encodes the entry as it is stored in the feed.
    pub fn to_json(&self) -> Vec<u8> {
        let mut json = Vec::with_capacity(INITIAL_JSON_CAPACITY);
        serde_json::to_writer(&mut json, self).expect("an entry always serializes to JSON");
        json
    }
}
