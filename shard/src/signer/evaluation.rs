//! Runs the request state machine for one request: computes its facts, checks guards and applies transitions.

use counterfoil_verify::leaf::Time;
use serde::{Deserialize, Serialize};

use super::{
    PendingRequest, RequesterRecord, Signer,
    lifecycle::RequesterEvent,
    request::{SignPayload, SignRequest},
    transitions::{MAX_SEND_COUNT, REQUEST_MACHINE},
};
use crate::{
    error::ShardError,
    state_machine::{
        Condition, Fact,
        FactValue::{Bool, Number, Text},
        Facts, Transition,
    },
    stored_text::{Guard, PurposeState, RequestState, RuleViolation, StopReason},
};

/// The key store's result for a request, as an event records it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SigningOutcome {
    /// The key store signed. The minter withholds the signature until this entry is committed, because a feed's
    /// uncommitted entries can be read.
    #[serde(rename = "made")]
    Signed,
    /// The key store's error message.
    Failed(String),
    /// The signature, in base64.
    Sent(String),
}

/// The reason why an event was not applied.
#[derive(Debug, Clone)]
pub enum ApplyError {
    /// The rules reject the event.
    Rejected(ShardError),
    /// The rules allow this request to be signed. The caller must call the key store, and then apply the event again
    /// with the [`SigningOutcome`].
    SignatureRequired(Box<SignRequest>),
}

impl From<ShardError> for ApplyError {
    fn from(error: ShardError) -> Self {
        Self::Rejected(error)
    }
}

/// The inputs that come from the event being applied.
#[derive(Clone, Copy, Default)]
pub struct EvaluationInput<'a> {
    /// `None` if the request was throttled, has been delivered, or belongs to an earlier epoch.
    pub request: Option<&'a SignRequest>,
    pub signing: Option<&'a SigningOutcome>,
    pub is_throttled: bool,
    pub is_acked: bool,
}

/// The new state of a request and its requester, which the signer has not yet stored.
pub struct EvaluationOutput<'a> {
    pub pending: PendingRequest,
    pub requester: RequesterRecord,
    /// The states entered, in order.
    pub steps: Vec<RequestState>,
    /// The reason for the last refusal or hold among `steps`.
    pub stop_reason: Option<StopReason<'a>>,
}

/// One run of the request machine. It modifies copies of the records, so an error leaves the signer unchanged.
pub struct Evaluation<'s, 'a> {
    signer: &'s Signer,
    now: Time,
    input: EvaluationInput<'a>,
    pending: PendingRequest,
    requester: RequesterRecord,
    steps: Vec<RequestState>,
    stop_reason: Option<StopReason<'a>>,
    rule_violation: Option<RuleViolation<'a>>,
    is_resent: bool,
}

impl<'s, 'a> Evaluation<'s, 'a> {
    pub fn new(signer: &'s Signer, now: Time, pending: PendingRequest, input: EvaluationInput<'a>) -> Self {
        let requester = signer.requesters.get(&pending.requester).cloned().unwrap_or_default();
        Self {
            signer,
            now,
            input,
            pending,
            requester,
            steps: Vec::new(),
            stop_reason: None,
            rule_violation: None,
            is_resent: false,
        }
    }

    /// Applies transitions until none is enabled.
    pub fn run(mut self) -> Result<EvaluationOutput<'a>, ApplyError> {
        match self.pending.state {
            // The trace of a new request begins with the initial state.
            RequestState::Received => self.steps.push(RequestState::Received),
            RequestState::Released => self.check_unsent_signature()?,
            _ => {}
        }
        self.rule_violation = self.input.request.and_then(|request| self.signer.find_rule_violation(request));
        while let Some(transition) =
            REQUEST_MACHINE.find_transition(self.pending.state, &self.compute_facts()).map_err(ShardError::from)?
        {
            match self.find_refusal(transition) {
                Some(reason) => self.refuse_request(reason),
                None => self.apply_transition(transition.to)?,
            }
        }
        let Self { pending, requester, steps, stop_reason, .. } = self;
        Ok(EvaluationOutput { pending, requester, steps, stop_reason })
    }

    /// Returns true if a transition is enabled. It skips the rules, on which no transition from a stored state depends.
    pub fn has_enabled_transition(&self) -> bool {
        matches!(REQUEST_MACHINE.find_transition(self.pending.state, &self.compute_facts()), Ok(Some(_)))
    }

    fn compute_facts(&self) -> Facts {
        let PendingRequest { received_at, sent_at, send_count, .. } = self.pending;
        let limits = &self.signer.register.limits;
        // A capability's entry is its result, so logging the entry sends it.
        let is_sent = self.is_capability() || matches!(self.input.signing, Some(SigningOutcome::Sent(_)));
        Facts::from_values([
            (Fact::AdmissionOk, Bool(!self.input.is_throttled)),
            (Fact::SignMode, Text(self.get_purpose_state().into_str())),
            (Fact::RulesOk, Bool(self.rule_violation.is_none())),
            (Fact::HoldActive, Bool(self.find_hold().is_some())),
            (Fact::KmsFailed, Bool(self.find_key_store_failure().is_some())),
            (Fact::TtlLeft, Number((received_at.0 + limits.hold_timeout.0).saturating_sub(self.now.0))),
            (Fact::Sent, Bool(is_sent)),
            (Fact::AckSeen, Bool(self.input.is_acked)),
            (Fact::AckLate, Bool(self.now.0 >= sent_at.0 + limits.ack_timeout.0)),
            (Fact::ResendDone, Bool(self.is_resent)),
            (Fact::Sends, Number(send_count.into())),
        ])
    }

    /// Returns the reason to refuse the request, if a guard of `transition` fails or `transition` leads to `refused`.
    fn find_refusal(&self, transition: &Transition<RequestState>) -> Option<StopReason<'a>> {
        if let Some(reason) = transition.guards.iter().find_map(|guard| self.find_guard_failure(*guard)) {
            return Some(reason);
        }
        if transition.to != RequestState::Refused {
            return None;
        }
        match transition.conditions {
            [Condition::Is(Fact::RulesOk, _)] => self.find_guard_failure(Guard::SignRules),
            [Condition::Is(Fact::KmsFailed, _)] => self.find_key_store_failure(),
            // The other transitions to `refused` test `sign.mode`.
            _ => self.find_guard_failure(Guard::SignArmed),
        }
    }

    fn find_guard_failure(&self, guard: Guard) -> Option<StopReason<'a>> {
        match guard {
            Guard::SignRules => self.rule_violation.map(StopReason::Rule),
            Guard::SignArmed => match self.get_purpose_state() {
                PurposeState::Armed => None,
                _ if !self.signer.register.purposes.contains_key(&self.pending.purpose) => {
                    Some(StopReason::UnknownPurpose)
                }
                state => Some(StopReason::PurposeNotArmed(state)),
            },
            Guard::SignKnownRequester if !self.requester.can_send_requests() => {
                Some(StopReason::RequesterDisabled(self.requester.state))
            }
            Guard::SignKnownRequester if self.pending.is_key_replaced => Some(StopReason::RequesterKeyReplaced),
            // The table's other guards, `sign-admitted` and `sign-fresh`, are checked before the evaluation starts.
            _ => None,
        }
    }

    /// Handles a request that is released but not sent. Its signature is withheld if the purpose is no longer armed or
    /// the signature cannot be produced again. This transition to `refused` is not in the table.
    fn check_unsent_signature(&mut self) -> Result<(), ApplyError> {
        let reason = self
            .find_guard_failure(Guard::SignArmed)
            .or_else(|| self.input.request.is_none().then_some(StopReason::EpochEnded))
            .or_else(|| self.find_key_store_failure());
        let Some(reason) = reason else { return self.require_signing_outcome() };
        self.refuse_request(reason);
        Ok(())
    }

    fn apply_transition(&mut self, state: RequestState) -> Result<(), ApplyError> {
        match state {
            RequestState::Admitted => {
                self.requester.advance_state(&self.signer.register, self.now, RequesterEvent::Admitted)?;
            }
            RequestState::Held => self.stop_reason = self.find_hold(),
            RequestState::Released => self.require_signing_outcome()?,
            RequestState::Delivered => {
                self.pending.send_count += 1;
                self.pending.sent_at = self.now;
                self.is_resent = false;
            }
            // The result is still in the inbox, so a resend cannot fail.
            RequestState::Lost => self.is_resent = self.pending.send_count < MAX_SEND_COUNT,
            _ => {}
        }
        self.enter_state(state);
        Ok(())
    }

    fn refuse_request(&mut self, reason: StopReason<'a>) {
        self.stop_reason = Some(reason);
        self.enter_state(RequestState::Refused);
    }

    fn enter_state(&mut self, state: RequestState) {
        self.pending.state = state;
        self.steps.push(state);
    }

    /// Returns [`ApplyError::SignatureRequired`] if the request needs the key store and the event has no outcome.
    fn require_signing_outcome(&self) -> Result<(), ApplyError> {
        match self.input.request {
            Some(request) if self.input.signing.is_none() && !self.is_capability() => {
                Err(ApplyError::SignatureRequired(Box::new(request.clone())))
            }
            _ => Ok(()),
        }
    }

    fn get_purpose_state(&self) -> PurposeState {
        self.signer.purposes.get(&self.pending.purpose).map(|record| record.state).unwrap_or_default()
    }

    fn find_hold(&self) -> Option<StopReason<'a>> {
        self.signer.find_hold(self.now, self.input.request?, &self.pending, &self.requester)
    }

    fn find_key_store_failure(&self) -> Option<StopReason<'a>> {
        match self.input.signing {
            Some(SigningOutcome::Failed(message)) => Some(StopReason::KeyStoreFailure(message)),
            _ => None,
        }
    }

    fn is_capability(&self) -> bool {
        matches!(self.input.request, Some(SignRequest { payload: SignPayload::Capability { .. }, .. }))
    }
}
