//! The minter's handler for each [`ShardRequest`].
//!
//! A handler decides at once, under the ledger lock, and responds only when every entry that the response depends on
//! is final.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use counterfoil_api::{InboxResponse, MintResponse, RedeemResponse};
use counterfoil_shard::{
    SYSTEM_WRITER, ShardErrorKind,
    entry::{Entry, Event},
    ledger::build_redemption_message,
    signer::{Ack, PurposeKind, SignRequest, get_remediation_hint, transitions::RequestState},
};
use counterfoil_verify::{
    Hash,
    leaf::{LeafHeader, validate_name},
    record::Record,
    shard::{DirectiveSignatures, Redemption, SIGNER_KIND},
};

use super::{
    signing::Delivery,
    status::build_signer_status,
    term::{LeaderTerm, WriteError, WrittenEntry},
};
use crate::{
    blocking::run_blocking,
    error::{RequestError, ServiceError},
    history::{build_trace, compute_batch_id},
    peer::request::{ProbeResponse, ResponseStatus, ShardRequest, ShardResponse},
};

const INBOX_PAGE_SIZE: usize = 64;
/// A trace waits at least this long for its entries, because the key store may have used up the caller's deadline.
const MIN_TRACE_TIMEOUT: Duration = Duration::from_millis(500);

type HandlerResult = Result<ShardResponse, ServiceError>;

impl LeaderTerm {
    /// Handles `request`. After `deadline`, it waits for a commit only while the shard is making progress.
    pub async fn handle_request(self: &Arc<Self>, request: &ShardRequest, deadline: Instant) -> HandlerResult {
        match request {
            ShardRequest::Mint(request) => self.handle_mint(request, deadline).await,
            ShardRequest::Redeem(redemption) => self.handle_redeem(redemption, deadline).await,
            ShardRequest::Sign(request) => {
                self.process_sign_request(request, Delivery::Inbox, deadline).await?;
                self.respond_with_trace(request.id(), ResponseStatus::Ok, deadline).await
            }
            ShardRequest::Ack(ack) => self.handle_ack(ack, deadline).await,
            ShardRequest::Inbox(requester) => self.handle_inbox(requester, deadline).await,
            ShardRequest::Directive(directive) => self.handle_directive(directive, deadline).await,
            ShardRequest::SignerStatus => self.respond_with_signer_status(deadline).await,
            ShardRequest::Probe(entry_json) => {
                let term = self.clone();
                let entry_json = entry_json.clone();
                run_blocking(move || term.handle_probe(&entry_json)).await
            }
        }
    }

    async fn handle_mint(self: &Arc<Self>, request: &SignRequest, deadline: Instant) -> HandlerResult {
        if request.payload.kind() != PurposeKind::Capability {
            return Err(RequestError::NotCapabilityRequest { request_id: request.id() }.into());
        }
        let WrittenEntry { entry, commit_handle } =
            self.process_sign_request(request, Delivery::Response, deadline).await?;
        let proof = self.wait_for_proof(commit_handle, deadline).await?;
        let trace = entry.trace.ok_or(ServiceError::NoMajority)?;
        if let Some(grant) = entry.grant {
            return Ok(ShardResponse::new(ResponseStatus::Created, &MintResponse { capability: proof, grant }));
        }
        let request_id = entry.subject.unwrap_or_default();
        let remedy = get_remediation_hint(trace.state, trace.guard).unwrap_or_default();
        match trace.state {
            RequestState::Held => self.respond_with_trace(request_id, ResponseStatus::Accepted, deadline).await,
            RequestState::Shadowed => Err(RequestError::Shadowed { purpose: trace.purpose, remedy, request_id }.into()),
            _ => {
                let guard = trace.guard.map(|code| code.to_string()).unwrap_or_default();
                let cause = trace.cause.unwrap_or_default();
                Err(RequestError::Refused { guard, cause, remedy, request_id }.into())
            }
        }
    }

    async fn handle_redeem(&self, redemption: &Redemption, deadline: Instant) -> HandlerResult {
        validate_name(&redemption.attempt).map_err(RequestError::InvalidAttemptId)?;
        if !self.verifier.verify_signature(build_redemption_message(redemption)).await {
            return Err(RequestError::OtherHolder { holder: redemption.grant.holder.label() }.into());
        }
        let error = match self.write_event(Event::Redeem(redemption.clone())) {
            Ok(written) => {
                let proof = self.wait_for_proof(written.commit_handle, deadline).await?;
                return Ok(ShardResponse::new(ResponseStatus::Created, &RedeemResponse { proof, repeat: false }));
            }
            Err(error) => error,
        };
        if error.kind() == ShardErrorKind::Expired {
            // Move the ledger's clock past the expiry, so that a later minter with a slower clock also refuses.
            let ledger_clock = self.member.ledger_replica.lock().ledger.grants.clock();
            if ledger_clock < redemption.grant.expires {
                self.write_event(Event::Tick {})?;
            }
        }
        if matches!(error.kind(), ShardErrorKind::Spent | ShardErrorKind::Expired) {
            // The entry that spent or expired the capability may not be final yet.
            self.wait_for_all_commits(deadline).await?;
        }
        Err(error)
    }

    async fn handle_ack(&self, ack: &Ack, deadline: Instant) -> HandlerResult {
        self.write_ack(ack)?;
        self.respond_with_trace(ack.request, ResponseStatus::Ok, deadline).await
    }

    fn write_ack(&self, ack: &Ack) -> Result<(), ServiceError> {
        let signed_ack = self.member.ledger_replica.lock().ledger.signer.build_ack_message(ack)?;
        if !signed_ack.is_valid() || validate_name(&ack.shard).is_err() {
            return Err(RequestError::UnsignedAck { request_id: ack.request }.into());
        }
        let mut replica = self.member.ledger_replica.lock();
        // The requester's key may have been replaced while the signature was verified. The group would reject the entry.
        if replica.ledger.signer.build_ack_message(ack)?.key != signed_ack.key {
            return Ok(());
        }
        match self.write_event_locked(&mut replica, Event::Ack(ack.clone())).map_err(WriteError::into_service_error) {
            Err(error) if error.kind() != ShardErrorKind::NotFound => Err(error),
            // If the request has already ended, the acknowledgement is probably a repeat, which the trace shows.
            _ => Ok(()),
        }
    }

    async fn handle_inbox(&self, requester: &str, deadline: Instant) -> HandlerResult {
        let mut delivered: Vec<_> = {
            let pending_requests = &self.member.ledger_replica.lock().ledger.signer.pending_requests;
            pending_requests
                .iter()
                .filter(|(_, pending)| pending.requester == requester && pending.state == RequestState::Delivered)
                .map(|(request_id, pending)| (pending.received_at, *request_id))
                .collect()
        };
        delivered.sort();
        delivered.truncate(INBOX_PAGE_SIZE);
        self.wait_for_all_commits(deadline).await?;
        let context = self.member.context.clone();
        let results = run_blocking(move || {
            delivered.iter().map(|(_, request_id)| build_trace(context.store(), request_id)).collect::<Result<_, _>>()
        })
        .await?;
        Ok(ShardResponse::new(ResponseStatus::Ok, &InboxResponse { results }))
    }

    async fn handle_directive(&self, directive: &Record, deadline: Instant) -> HandlerResult {
        // The ledger counts the owners in the epoch's record. Only the minter excludes those that have since retired.
        let metadata = self.member.context.store().metadata();
        let current_owners = metadata.roster.policy().owners();
        if let Some(signatures) = DirectiveSignatures::count(directive, self.member.epoch(), Some(current_owners)) {
            signatures.require_complete().map_err(RequestError::UnsignedDirective)?;
        }
        self.write_event(Event::Directive(directive.clone()))?;
        self.respond_with_signer_status(deadline).await
    }

    /// Step 7 of the ceremony: replays an entry of an earlier epoch on the live ledger, with the code that members
    /// use for batches. It blocks.
    fn handle_probe(&self, entry_json: &str) -> HandlerResult {
        let entry: Entry = serde_json::from_str(entry_json)
            .map_err(|source| ServiceError::InvalidJson { subject: "the probe entry", source })?;
        let current_epoch = self.member.epoch().epoch;
        // Only an entry of another epoch is certain to leave the ledger unchanged.
        if entry.epoch >= current_epoch {
            return Err(RequestError::ProbeNotStale { probe_epoch: entry.epoch, current_epoch }.into());
        }
        let feed = self.member.get_feed()?.ok_or(ServiceError::NoMajority)?;
        let first_batch = compute_batch_id(&feed.read_block(0)?.entry(0));

        let mut replica = self.member.ledger_replica.lock();
        let ledger_hash_before = replica.ledger.compute_hash();
        let header = LeafHeader { kind: SIGNER_KIND, time: self.get_shard_time(&replica), writer: SYSTEM_WRITER };
        let result =
            replica.ledger.replay_entry(&self.member.epoch_feed, header, entry_json.as_bytes(), &mut Vec::new());
        let response = ProbeResponse {
            first_batch,
            rejection: result.err().map(|error| error.kind()),
            ledger_hash_before,
            ledger_hash_after: replica.ledger.compute_hash(),
        };
        Ok(ShardResponse::new(ResponseStatus::Ok, &response))
    }

    async fn respond_with_trace(&self, request_id: Hash, status: ResponseStatus, deadline: Instant) -> HandlerResult {
        self.wait_for_all_commits(deadline.max(Instant::now() + MIN_TRACE_TIMEOUT)).await?;
        let context = self.member.context.clone();
        let trace = run_blocking(move || build_trace(context.store(), &request_id)).await?;
        Ok(ShardResponse::new(status, &trace))
    }

    async fn respond_with_signer_status(&self, deadline: Instant) -> HandlerResult {
        let status = build_signer_status(&self.member, Some(self));
        self.wait_for_all_commits(deadline).await?;
        Ok(ShardResponse::new(ResponseStatus::Ok, &status))
    }
}
