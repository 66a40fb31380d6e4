//! The state that results from an epoch's feed. The minter writes entries with the same code that members use to
//! replay them.

mod mismatch;

use std::sync::Arc;

use counterfoil_verify::{
    Hash,
    key::SignedMessage,
    leaf::{LeafHeader, Time},
    roster::EpochFeed,
    shard::{self, Epoch, EpochNumber, FencingToken, Grant, Redemption},
};
use serde::{Deserialize, Serialize};

use crate::{
    entry::{Entry, Event},
    error::{RedemptionError, ReplayError, RequestError, ShardError},
    grants::{GrantError, GrantTable},
    limits::MAX_LIVE_GRANTS,
    register::MILLIS_PER_SECOND,
    signer::{ApplyError, ReplayCache, SignPayload, SignRequest, Signer, Trace, TransitionResult},
};

/// Checks that the `actual` epoch and fencing token equal the `expected` ones. There is no grace window.
pub fn check_fence(
    expected: (EpochNumber, FencingToken),
    actual: (EpochNumber, FencingToken),
) -> Result<(), ShardError> {
    let (expected_epoch, expected_token) = expected;
    let (actual_epoch, actual_token) = actual;
    check_epoch(expected_epoch, actual_epoch)?;
    if actual_token != expected_token {
        return Err(ShardError::StaleToken { actual: actual_token, expected: expected_token });
    }
    Ok(())
}

fn check_epoch(expected: EpochNumber, actual: EpochNumber) -> Result<(), ShardError> {
    if actual != expected {
        return Err(ShardError::StaleEpoch { actual, expected });
    }
    Ok(())
}

/// Checks that the capability in `redemption` belongs to the shard, epoch and epoch record of `feed`, and is for the
/// presented request. It checks neither the holder's signature nor the grant table. The fencing token may differ,
/// because a capability stays valid after a takeover.
pub fn check_binding(feed: &EpochFeed, redemption: &Redemption) -> Result<(), ShardError> {
    let epoch = feed.epoch();
    let grant = &redemption.grant;
    if grant.shard != epoch.shard {
        return Err(RedemptionError::WrongShard { actual: grant.shard.clone(), expected: epoch.shard.clone() }.into());
    }
    check_epoch(epoch.epoch, grant.epoch)?;
    if grant.record != feed.record.id() {
        return Err(RedemptionError::OverruledRecord { record: grant.record }.into());
    }
    if grant.request != redemption.request {
        return Err(RedemptionError::OtherRequest { granted: grant.request, presented: redemption.request }.into());
    }
    Ok(())
}

/// Returns the holder's key, signed text and signature for `redemption`, for the caller to verify.
pub fn build_redemption_message(redemption: &Redemption) -> SignedMessage {
    SignedMessage {
        key: redemption.grant.holder.clone(),
        message: redemption.to_signed_text(),
        signature: redemption.signature.clone(),
    }
}

/// The fields of an entry that are computed from its event.
#[derive(Default)]
struct EventEffect {
    subject: Option<Hash>,
    trace: Option<Trace>,
    grant: Option<Grant>,
}

/// A shard's state after a prefix of an epoch's feed. Snapshots store it with postcard, so its field order is fixed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The number of entries applied.
    pub size: u64,
    /// The fencing token of the last entry.
    pub token: FencingToken,
    /// The index of the first entry in the last batch.
    batch: u64,
    pub grants: GrantTable,
    pub replay_cache: ReplayCache,
    #[serde(with = "signer_as_json")]
    pub signer: Signer,
}

impl Ledger {
    /// Hashes the whole state.
    pub fn compute_hash(&self) -> Hash {
        Hash::digest(postcard::to_vec(self).expect("a ledger always encodes into a Vec"))
    }

    /// Applies `event` as the next entry of the batch that starts at index `batch`, and returns that entry. The caller
    /// must verify a requester's or holder's signature in `event`. On error, the ledger is unchanged.
    pub fn apply_event(&mut self, feed: &EpochFeed, now: Time, batch: u64, event: Event) -> Result<Entry, ApplyError> {
        if matches!(event, Event::Open { .. }) != (self.size == 0) {
            return Err(ApplyError::Rejected(ReplayError::MisplacedOpen { index: self.size }.into()));
        }
        let token = self.compute_token(feed, &event);
        let now = now.max(self.grants.clock());
        let EventEffect { subject, trace, grant } = self.dispatch_event(feed, now, &event)?;
        self.grants.advance_clock(now);
        self.size += 1;
        self.token = token;
        self.batch = batch;
        let epoch = feed.epoch();
        Ok(Entry { subject, shard: epoch.shard.clone(), epoch: epoch.epoch, token, batch, event, trace, grant })
    }

    /// Applies the entry with this `header` and `body`, and checks that the rules produce the same entry. Adds the
    /// entry's requester or holder signature to `unverified_messages`, which the caller must verify.
    ///
    /// An entry with the wrong epoch or fencing token leaves the ledger unchanged. After any other error, the caller
    /// must discard the ledger.
    pub fn replay_entry(
        &mut self,
        feed: &EpochFeed,
        header: LeafHeader,
        body: &[u8],
        unverified_messages: &mut Vec<SignedMessage>,
    ) -> Result<(), ShardError> {
        let index = self.size;
        let logged: Entry = serde_json::from_slice(body)
            .map_err(|error| ReplayError::MalformedEntry { index, source: Arc::new(error) })?;
        check_fence((feed.epoch().epoch, self.compute_token(feed, &logged.event)), (logged.epoch, logged.token))?;
        if header.time < self.grants.clock() {
            return Err(ReplayError::TimeBeforeClock { index, time: header.time, clock: self.grants.clock() }.into());
        }
        if logged.batch != self.batch && logged.batch != index {
            return Err(ReplayError::InvalidBatch { index, actual: logged.batch, current_batch: self.batch }.into());
        }
        unverified_messages.extend(self.build_event_message(&logged.event)?);

        let expected = match self.apply_event(feed, header.time, logged.batch, logged.event.clone()) {
            Ok(entry) => entry,
            Err(ApplyError::Rejected(error)) => return Err(error),
            Err(ApplyError::SignatureRequired(_)) => return Err(ReplayError::MissingSigningOutcome { index }.into()),
        };
        if logged != expected {
            return Err(mismatch::describe_mismatch(index, &logged, &expected).into());
        }
        if header.kind != expected.kind() {
            return Err(
                ReplayError::KindMismatch { index, logged: header.kind.into(), expected: expected.kind() }.into()
            );
        }
        let indexed_subject = shard::parse_subject(body);
        if indexed_subject != expected.subject {
            return Err(
                ReplayError::SubjectMismatch { index, logged: indexed_subject, expected: expected.subject }.into()
            );
        }
        Ok(())
    }

    /// Returns the fencing token of the next entry, if its event is `event`.
    fn compute_token(&self, feed: &EpochFeed, event: &Event) -> FencingToken {
        if self.size == 0 {
            return feed.epoch().token;
        }
        if matches!(event, Event::Takeover { .. }) { self.token.next() } else { self.token }
    }

    /// Returns the requester or holder signature in `event`, if it has one.
    fn build_event_message(&self, event: &Event) -> Result<Option<SignedMessage>, ShardError> {
        match event {
            Event::Redeem(redemption) => Ok(Some(build_redemption_message(redemption))),
            Event::Request { request, .. } => self.signer.build_request_message(request).map(Some),
            Event::Ack(ack) => self.signer.build_ack_message(ack).map(Some),
            _ => Ok(None),
        }
    }

    fn dispatch_event(&mut self, feed: &EpochFeed, now: Time, event: &Event) -> Result<EventEffect, ApplyError> {
        let epoch = feed.epoch();
        match event {
            Event::Request { request, is_awaited, signing } => {
                self.check_request(epoch, request)?;
                let result =
                    self.signer.receive_request(&mut self.replay_cache, now, request, *is_awaited, signing.as_ref())?;
                return Ok(self.apply_transition_result(feed, now, result));
            }
            Event::Resume { request, signing } => {
                let result = self.signer.resume_request(now, request, signing.as_ref(), None)?;
                return Ok(self.apply_transition_result(feed, now, result));
            }
            Event::Ack(ack) => {
                let result = self.signer.resume_request(now, &ack.request, None, Some(&ack.requester))?;
                return Ok(self.apply_transition_result(feed, now, result));
            }
            Event::Throttle(throttled) => {
                let result = self.signer.record_throttled_request(&mut self.replay_cache, now, throttled)?;
                return Ok(self.apply_transition_result(feed, now, result));
            }
            Event::Redeem(redemption) => return Ok(self.redeem_capability(feed, now, redemption)?),
            Event::Open { state, .. } => self.load_handover(epoch, state.as_deref())?,
            // A minter with no other members cannot confirm that its disk has every redemption.
            Event::Takeover { .. } if epoch.group.len() == 1 => self.grants.clear_grants(),
            Event::Directive(directive) => self.signer.apply_directive(epoch, now, directive)?,
            Event::PinKey { purpose, key } => self.signer.pin_key(epoch, purpose, key)?,
            Event::Lockout { requester } => self.signer.lock_out_requester(now, requester)?,
            Event::Takeover { .. } | Event::ThrottleSummary(_) | Event::Tick {} => {}
        }
        Ok(EventEffect::default())
    }

    /// Checks that the grant table has capacity for `request`, and that `request` addresses this shard.
    fn check_request(&self, epoch: &Epoch, request: &SignRequest) -> Result<(), ShardError> {
        if matches!(request.payload, SignPayload::Capability { .. }) && self.grants.live_count() >= MAX_LIVE_GRANTS {
            return Err(RequestError::TooManyGrants.into());
        }
        if request.shard != epoch.shard {
            return Err(
                RequestError::WrongShard { actual: request.shard.clone(), expected: epoch.shard.clone() }.into()
            );
        }
        Ok(())
    }

    /// Mints the capability that the signer released, if there is one.
    fn apply_transition_result(&mut self, feed: &EpochFeed, now: Time, result: TransitionResult) -> EventEffect {
        let TransitionResult { request_id, trace, capability } = result;
        let epoch = feed.epoch();
        let grant = capability.map(|capability| Grant {
            shard: epoch.shard.clone(),
            epoch: epoch.epoch,
            record: feed.record.id(),
            token: self.token,
            nonce: request_id,
            request: capability.request,
            holder: capability.holder,
            expires: Time(now.0.saturating_add(capability.ttl_seconds.saturating_mul(MILLIS_PER_SECOND))),
        });
        if let Some(grant) = &grant {
            self.grants.insert_grant(grant.id(), grant.expires);
        }
        EventEffect { subject: Some(request_id), trace: Some(trace), grant }
    }

    /// Checks `handover_json` against the hash in the epoch record, and loads it as the signer's state.
    fn load_handover(&mut self, epoch: &Epoch, handover_json: Option<&str>) -> Result<(), ShardError> {
        let hash = handover_json.map(Hash::digest);
        if hash != epoch.state {
            return Err(ReplayError::HandoverMismatch { actual: hash, expected: epoch.state }.into());
        }
        if let Some(json) = handover_json {
            self.signer = serde_json::from_str(json)
                .map_err(|error| ReplayError::MalformedHandover { source: Arc::new(error) })?;
        }
        Ok(())
    }

    fn redeem_capability(
        &mut self,
        feed: &EpochFeed,
        now: Time,
        redemption: &Redemption,
    ) -> Result<EventEffect, ShardError> {
        check_binding(feed, redemption)?;
        let grant = &redemption.grant;
        self.grants.redeem_grant(grant.id(), grant.expires, now).map_err(|error| match error {
            GrantError::Expired => RedemptionError::Expired { expires: grant.expires },
            GrantError::Spent => RedemptionError::Spent { nonce: grant.nonce },
            GrantError::Unknown if feed.epoch().group.len() == 1 && grant.token != self.token => {
                RedemptionError::MintedBeforeRestart { token: grant.token, current_token: self.token }
            }
            GrantError::Unknown => RedemptionError::UnknownCapability { nonce: grant.nonce },
        })?;
        let attempt_id = Hash::digest(redemption.to_signed_text());
        Ok(EventEffect { subject: Some(attempt_id), ..EventEffect::default() })
    }
}

/// Embeds the signer's state in a binary snapshot as a JSON string, so that the state has only one stored form.
mod signer_as_json {
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    use crate::signer::Signer;

    pub fn serialize<S: Serializer>(signer: &Signer, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&serde_json::to_string(signer).map_err(ser::Error::custom)?)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Signer, D::Error> {
        serde_json::from_str(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
