//! The signer's operations on requests. Each evaluates one request and then stores the result. On error, the signer is
//! unchanged.

use counterfoil_verify::{Hash, VerifierKey, leaf::Time};
use serde::{Deserialize, Serialize};

use super::{
    PendingRequest, PurposeRecord, Signer,
    evaluation::{ApplyError, Evaluation, EvaluationInput, EvaluationOutput, SigningOutcome},
    replay_cache::ReplayCache,
    request::{SignPayload, SignRequest},
    rules::hash_destination,
    trace::Trace,
    transitions::REQUEST_MACHINE,
};
use crate::{
    error::{RequestError, ShardError},
    limits::{MAX_KNOWN_DESTINATIONS, MAX_PENDING_REQUESTS},
    register::PurposeKind,
    stored_text::{RequestState, RuleViolation, StopCode, StopReason, ThrottleCode},
};

/// A signed, fresh request that admission denied.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ThrottledRequest {
    /// The id of the request.
    pub request: Hash,
    pub time: Time,
    pub requester: String,
    pub purpose: String,
    pub code: ThrottleCode,
}

/// The result of advancing one request.
pub struct TransitionResult {
    pub request_id: Hash,
    pub trace: Trace,
    /// The capability that the ledger must mint.
    pub capability: Option<ReleasedCapability>,
}

/// The payload of a capability request that the signer has released.
pub struct ReleasedCapability {
    /// The digest of the request that the capability authorizes.
    pub request: Hash,
    pub holder: VerifierKey,
    pub ttl_seconds: u64,
}

impl PendingRequest {
    fn new(requester: &str, purpose: &str, now: Time) -> Self {
        Self {
            requester: requester.into(),
            purpose: purpose.into(),
            state: REQUEST_MACHINE.initial_state,
            received_at: now,
            request: None,
            is_released: false,
            cleared_by: None,
            is_key_replaced: false,
            send_count: 0,
            sent_at: now,
        }
    }

    /// Clones every field except `request`, which an evaluation borrows instead.
    fn clone_without_request(&self) -> Self {
        Self { request: None, requester: self.requester.clone(), purpose: self.purpose.clone(), ..*self }
    }
}

impl PurposeRecord {
    /// Records the checkpoint head and the destination of a request that was released.
    fn record_release(&mut self, request: &SignRequest) {
        if let SignPayload::Checkpoint { head, .. } = request.payload {
            self.signed_head = Some(head);
        }
        if let Some(hash) = hash_destination(request)
            && !self.known_destination_hashes.contains(&hash)
        {
            self.known_destination_hashes.push(hash);
        }
    }

    fn evict_oldest_destinations(&mut self) {
        let excess_count = self.known_destination_hashes.len().saturating_sub(MAX_KNOWN_DESTINATIONS);
        self.known_destination_hashes.drain(..excess_count);
    }
}

impl Signer {
    /// Returns `stale` or `replay` if the request of `requester` with this `time` and `id` must not be processed.
    pub fn find_freshness_violation(
        &self,
        replay_cache: &ReplayCache,
        now: Time,
        requester: &str,
        time: Time,
        id: Hash,
    ) -> Option<ThrottleCode> {
        let is_in_current_epoch = self.requesters.get(requester).is_some_and(|record| time > record.replay_cutoff);
        if !is_in_current_epoch || !replay_cache.is_fresh(time, now, self.register.limits.freshness_window.0) {
            return Some(ThrottleCode::Stale);
        }
        replay_cache.contains(time, id).then_some(ThrottleCode::Replay)
    }

    /// Advances a newly admitted request as far as possible. If `is_awaited` is true, a capability is acknowledged as
    /// soon as it is minted.
    pub fn receive_request(
        &mut self,
        replay_cache: &mut ReplayCache,
        now: Time,
        request: &SignRequest,
        is_awaited: bool,
        signing: Option<&SigningOutcome>,
    ) -> Result<TransitionResult, ApplyError> {
        let SignRequest { requester, purpose, time, .. } = request;
        let id = request.id();
        request.validate()?;
        self.check_freshness(replay_cache, now, requester, *time, id)?;

        let is_acked = is_awaited && request.payload.kind() == PurposeKind::Capability;
        let input = EvaluationInput { request: Some(request), signing, is_throttled: false, is_acked };
        let output = Evaluation::new(self, now, PendingRequest::new(requester, purpose, now), input).run()?;
        if !REQUEST_MACHINE.is_terminal(output.pending.state) && self.pending_requests.len() >= MAX_PENDING_REQUESTS {
            return Err(ApplyError::Rejected(RequestError::TooManyPendingRequests.into()));
        }
        let result = self.store_output(id, now, Some(request), output);
        self.record_request_id(replay_cache, now, requester, *time, id);
        Ok(result)
    }

    /// Produces the trace of a throttled request, and adds the request to `replay_cache`.
    pub fn record_throttled_request(
        &mut self,
        replay_cache: &mut ReplayCache,
        now: Time,
        throttled: &ThrottledRequest,
    ) -> Result<TransitionResult, ApplyError> {
        let ThrottledRequest { request: id, time, requester, purpose, code } = throttled;
        self.check_freshness(replay_cache, now, requester, *time, *id)?;

        let input = EvaluationInput { is_throttled: true, ..EvaluationInput::default() };
        let output = Evaluation::new(self, now, PendingRequest::new(requester, purpose, now), input).run()?;
        let mut result = self.store_output(*id, now, None, output);
        result.trace.guard = Some(StopCode::Throttle(*code));
        self.record_request_id(replay_cache, now, requester, *time, *id);
        Ok(result)
    }

    /// Advances the pending request `id`, because time has passed, the key store has returned `signing`, or the
    /// requester `acked_by` has acknowledged it. A requester can acknowledge only its own delivered requests.
    pub fn resume_request(
        &mut self,
        now: Time,
        id: &Hash,
        signing: Option<&SigningOutcome>,
        acked_by: Option<&str>,
    ) -> Result<TransitionResult, ApplyError> {
        let is_resumable = |pending: &&PendingRequest| {
            acked_by.is_none_or(|requester| requester == pending.requester && pending.state == RequestState::Delivered)
        };
        let Some(pending) = self.pending_requests.get(id).filter(is_resumable) else {
            return Err(ApplyError::Rejected(RequestError::NoPendingResult { id: *id }.into()));
        };
        let request = pending.request.clone();
        let input =
            EvaluationInput { request: request.as_deref(), signing, is_throttled: false, is_acked: acked_by.is_some() };
        let output = Evaluation::new(self, now, pending.clone_without_request(), input).run()?;
        if output.steps.is_empty() && signing.is_none() {
            let error = RequestError::NoEnabledTransition { id: *id, state: output.pending.state };
            return Err(ApplyError::Rejected(error.into()));
        }
        Ok(self.store_output(*id, now, request.as_deref(), output))
    }

    /// Iterates over the ids of the pending requests that [`Self::resume_request`] can advance at `now`.
    pub fn find_due_requests(&self, now: Time) -> impl Iterator<Item = Hash> {
        self.pending_requests.iter().filter(move |(_, pending)| self.is_request_due(now, pending)).map(|(id, _)| *id)
    }

    fn is_request_due(&self, now: Time, pending: &PendingRequest) -> bool {
        // A released request is waiting for the minter to send its signature.
        if pending.state == RequestState::Released {
            return true;
        }
        let input = EvaluationInput { request: pending.request.as_deref(), ..EvaluationInput::default() };
        Evaluation::new(self, now, pending.clone_without_request(), input).has_enabled_transition()
    }

    /// Rejects a request that has, or may have, a trace already, so that no request has two.
    fn check_freshness(
        &self,
        replay_cache: &ReplayCache,
        now: Time,
        requester: &str,
        time: Time,
        id: Hash,
    ) -> Result<(), ShardError> {
        match self.find_freshness_violation(replay_cache, now, requester, time, id) {
            Some(code) => Err(RequestError::NotFresh { id, code }.into()),
            None => Ok(()),
        }
    }

    /// Records a request, so that its replays are rejected in this epoch and in later ones.
    fn record_request_id(&mut self, replay_cache: &mut ReplayCache, now: Time, requester: &str, time: Time, id: Hash) {
        replay_cache.evict_stale(now, self.register.limits.freshness_window.0);
        replay_cache.insert(time, id);
        if let Some(record) = self.requesters.get_mut(requester) {
            record.latest_request_time = record.latest_request_time.max(time);
        }
    }

    /// Stores the `output` of evaluating the request `id`, and builds its trace.
    fn store_output(
        &mut self,
        id: Hash,
        now: Time,
        request: Option<&SignRequest>,
        output: EvaluationOutput,
    ) -> TransitionResult {
        let EvaluationOutput { mut pending, mut requester, steps, stop_reason } = output;
        let released_request = request.filter(|_| steps.contains(&RequestState::Released));

        if matches!(stop_reason, Some(StopReason::Rule(_))) {
            requester.last_rule_refusal = Some(now);
        }
        if let Some(record) = self.requesters.get_mut(&pending.requester) {
            *record = requester;
        }

        if let Some(record) = self.purposes.get_mut(&pending.purpose) {
            if matches!(stop_reason, Some(StopReason::Rule(RuleViolation::NotAppendOnly { .. }))) {
                record.alarm_request_id = Some(id);
            }
            if let Some(request) = released_request {
                record.record_release(request);
            } else if pending.state == RequestState::Shadowed
                && let Some(SignRequest { payload: SignPayload::Checkpoint { head, .. }, .. }) = request
            {
                record.shadow_head = Some(*head);
            }
            record.evict_oldest_destinations();
        }

        let capability = match released_request.map(|request| &request.payload) {
            Some(SignPayload::Capability { request, holder, ttl_seconds }) => {
                Some(ReleasedCapability { request: *request, holder: holder.clone(), ttl_seconds: *ttl_seconds })
            }
            _ => None,
        };
        let trace = Trace {
            requester: pending.requester.clone(),
            purpose: pending.purpose.clone(),
            steps,
            state: pending.state,
            guard: stop_reason.map(|reason| StopCode::Guard(reason.guard())),
            cause: stop_reason.map(|reason| reason.to_string()),
        };

        if REQUEST_MACHINE.is_terminal(pending.state) {
            self.pending_requests.remove(&id);
        } else {
            pending.request = request.filter(|_| pending.state != RequestState::Delivered).cloned().map(Box::new);
            self.pending_requests.insert(id, pending);
        }
        TransitionResult { request_id: id, trace, capability }
    }
}
