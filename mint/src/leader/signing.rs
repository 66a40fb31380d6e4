//! Takes a sign request through admission, the signer's rules and the key store.
//!
//! The key store is called without the ledger lock, so the request is decided again when it returns. The signature
//! enters an entry only after the entry that releases it is final.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use counterfoil_shard::{
    ShardErrorKind,
    entry::Event,
    signer::{SignRequest, SigningOutcome, ThrottleCode, transitions::RequestState},
};
use counterfoil_verify::{Hash, VerifierKey, key::SignedMessage, text};

use super::term::{LeaderTerm, WriteError, WrittenEntry};
use crate::error::{RequestError, ServiceError};

const MAX_IN_FLIGHT: usize = 256;
/// How many characters of a key store's error are logged in the request's entry.
const MAX_FAILURE_CHARS: usize = 300;
/// A signature waits at least this long for its release to be final, because the key store may have used up the
/// caller's deadline.
const MIN_RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

/// How the result of a sign request reaches its requester.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// The caller waits for it.
    Response,
    Inbox,
}

/// The event that needed a signature, and is written again with the key store's outcome.
#[derive(Clone, Copy)]
pub enum SigningTrigger {
    /// The request is new, and not in the feed yet.
    NewRequest(Delivery),
    /// The request is pending in the ledger, and has become due.
    Resume,
}

/// Keeps a request's id in the term's `in_flight` set, so that only one task signs it. The id is removed on drop.
pub struct InFlightGuard {
    term: Arc<LeaderTerm>,
    pub request_id: Hash,
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.term.in_flight.lock().remove(&self.request_id);
    }
}

impl LeaderTerm {
    /// Admits `request`, advances it as far as it can go, and returns its last entry, which may not be final yet.
    pub(super) async fn process_sign_request(
        self: &Arc<Self>,
        request: &SignRequest,
        delivery: Delivery,
        deadline: Instant,
    ) -> Result<WrittenEntry, ServiceError> {
        request.validate()?;
        let signed_request = self.precheck_request(request)?;
        let request_id = Hash::digest(&signed_request.message);
        let requester_key = signed_request.key.clone();
        let is_signature_valid = self.verifier.verify_signature(signed_request).await;
        let verified_key = is_signature_valid.then_some(&requester_key);
        let result = match self.admit_and_write(request, request_id, verified_key, delivery)? {
            Err(WriteError::SignatureRequired(request)) => {
                self.sign_in_new_task(request_id, request, delivery, deadline).await
            }
            result => result.map_err(WriteError::into_service_error),
        };
        if result.as_ref().is_err_and(|error| error.kind() == ShardErrorKind::Overloaded) {
            self.admission.lock().record_denial(&request.requester, ThrottleCode::Busy);
        }
        result
    }

    /// Runs the admission checks that need no signature verification, and returns the signature to verify.
    fn precheck_request(&self, request: &SignRequest) -> Result<SignedMessage, ServiceError> {
        let replica = self.member.ledger_replica.lock();
        let signer = &replica.ledger.signer;
        let now = self.get_shard_time(&replica);
        self.admission.lock().precheck_request(signer, now, request).map_err(|denial| denial.to_error())?;
        Ok(signer.build_request_message(request)?)
    }

    /// Admits `request` and writes its event, under one hold of the ledger lock. `verified_key` is the key under which
    /// its signature is valid, if any. The outer error is a denial of admission, which has been counted.
    fn admit_and_write(
        &self,
        request: &SignRequest,
        request_id: Hash,
        verified_key: Option<&VerifierKey>,
        delivery: Delivery,
    ) -> Result<Result<WrittenEntry, WriteError>, ServiceError> {
        let mut replica = self.member.ledger_replica.lock();
        let mut admission = self.admission.lock();
        let now = self.get_shard_time(&replica);
        let ledger = &replica.ledger;
        // The register may have given the requester another key while the signature was verified.
        let requester = ledger.signer.register.requesters.get(&request.requester);
        let is_signed = requester.is_some_and(|requester| verified_key == Some(&requester.key));
        let decision =
            admission.admit_request(&ledger.signer, &ledger.replay_cache, now, request, request_id, is_signed);
        if let Err(denial) = decision {
            let error = denial.to_error();
            for event in denial.events {
                // The request is denied whether or not its throttle or lockout can be logged.
                let _ = self.write_event_locked(&mut replica, event);
            }
            return Err(error.into());
        }
        let result = self.write_event_locked(&mut replica, create_request_event(request, delivery, None));
        if result.is_err() {
            // The request has spent budget but is not in the ledger, so admission must recognize a replay of it.
            admission.record_request_id(request.time, request_id);
        }
        Ok(result)
    }

    /// Signs a new request in a task of its own, which runs to completion even if the caller disconnects.
    async fn sign_in_new_task(
        self: &Arc<Self>,
        request_id: Hash,
        request: Box<SignRequest>,
        delivery: Delivery,
        deadline: Instant,
    ) -> Result<WrittenEntry, ServiceError> {
        let guard =
            self.try_mark_in_flight(request_id).ok_or(RequestError::SigningQueueFull { limit: MAX_IN_FLIGHT })?;
        let task = tokio::spawn(guard.sign_request(request, SigningTrigger::NewRequest(delivery), deadline));
        task.await.unwrap_or(Err(ServiceError::NoMajority))
    }

    /// Returns `None` if `request_id` is already in flight, or [`MAX_IN_FLIGHT`] requests are.
    pub(super) fn try_mark_in_flight(self: &Arc<Self>, request_id: Hash) -> Option<InFlightGuard> {
        let mut in_flight = self.in_flight.lock();
        if in_flight.len() >= MAX_IN_FLIGHT {
            return None;
        }
        let is_new = in_flight.insert(request_id);
        is_new.then(|| InFlightGuard { term: self.clone(), request_id })
    }
}

impl InFlightGuard {
    /// Has the key store sign `request`, and writes the outcome. If that releases the signature, waits until the
    /// release is final, and then writes the signature. Returns the last entry written.
    pub(super) async fn sign_request(
        self,
        request: Box<SignRequest>,
        trigger: SigningTrigger,
        deadline: Instant,
    ) -> Result<WrittenEntry, ServiceError> {
        let signature = self.term.sign_with_purpose_key(&request.purpose, &request.payload).await;
        let outcome = match &signature {
            Ok(_) => SigningOutcome::Signed,
            Err(error) => SigningOutcome::Failed(error.format_detail().chars().take(MAX_FAILURE_CHARS).collect()),
        };
        let mut written = self.write_outcome(&request, trigger, outcome)?;
        let is_released = written.entry.trace.as_ref().is_some_and(|trace| trace.state == RequestState::Released);
        match signature {
            Ok(signature) if is_released => {
                let deadline = deadline.max(Instant::now() + MIN_RELEASE_TIMEOUT);
                written.commit_handle.wait_for_commit(deadline, || self.term.is_making_progress()).await?;
                self.write_signature(&signature)
            }
            _ => Ok(written),
        }
    }

    fn write_outcome(
        &self,
        request: &SignRequest,
        trigger: SigningTrigger,
        outcome: SigningOutcome,
    ) -> Result<WrittenEntry, ServiceError> {
        let mut replica = self.term.member.ledger_replica.lock();
        let event = match trigger {
            SigningTrigger::Resume => Event::Resume { request: self.request_id, signing: Some(outcome) },
            SigningTrigger::NewRequest(delivery) => {
                // The group would reject the feed for an entry that the requester's current key did not sign.
                if !replica.ledger.signer.build_request_message(request)?.is_valid() {
                    return Err(RequestError::RequesterKeyReplaced { requester: request.requester.clone() }.into());
                }
                create_request_event(request, delivery, Some(outcome))
            }
        };
        self.term.write_event_locked(&mut replica, event).map_err(WriteError::into_service_error)
    }

    /// Writes the entry that delivers `signature`. The event is first tried without it: if the purpose has been killed
    /// since the release, the signature must not appear even in the entry that refuses the request.
    fn write_signature(&self, signature: &[u8]) -> Result<WrittenEntry, ServiceError> {
        let mut replica = self.term.member.ledger_replica.lock();
        let mut write_resume =
            |signing| self.term.write_event_locked(&mut replica, Event::Resume { request: self.request_id, signing });
        let result = match write_resume(None) {
            Err(WriteError::SignatureRequired(_)) => {
                write_resume(Some(SigningOutcome::Sent(text::encode_base64(signature))))
            }
            withheld => withheld,
        };
        result.map_err(WriteError::into_service_error)
    }
}

fn create_request_event(request: &SignRequest, delivery: Delivery, signing: Option<SigningOutcome>) -> Event {
    Event::Request { request: request.clone(), is_awaited: delivery == Delivery::Response, signing }
}
