//! Builds a signer's status from a member's ledger and the minter's counters.

use counterfoil_api::{PendingRequestStatus, PurposeStatus, RequesterStatus, SignerStatus};
use counterfoil_shard::signer::{PendingRequest, PurposeKind, PurposeRecord, Signer, transitions::RequestState};
use counterfoil_verify::Hash;

use super::term::LeaderTerm;
use crate::member::GroupMember;

/// Returns the signer's status as far as `member` has replayed it. Without a `term`, the request counters are empty.
pub fn build_signer_status(member: &GroupMember, term: Option<&LeaderTerm>) -> SignerStatus {
    let replica = member.ledger_replica.lock();
    let now = member.context.replica.now();
    let signer = &replica.ledger.signer;
    let requesters = signer.requesters.iter().map(|(name, requester)| RequesterStatus {
        name: name.clone(),
        state: requester.state,
        locked_until: (now < requester.locked_until).then_some(requester.locked_until),
    });
    let denial_counts = term.map(|term| term.admission.lock().denial_counts.clone()).unwrap_or_default();
    SignerStatus {
        register: signer.register.text.clone(),
        directives: signer.directive_count,
        purposes: signer.purposes.iter().map(|(name, record)| build_purpose_status(signer, name, record)).collect(),
        requesters: requesters.collect(),
        open: signer.pending_requests.iter().map(|(id, pending)| build_request_status(*id, pending)).collect(),
        policies: signer.policies.clone(),
        live: replica.ledger.grants.live_count(),
        throttled: denial_counts.into_iter().map(|(code, count)| (code.to_string(), count)).collect(),
        ended: term.map(|term| term.terminal_state_counts.lock().clone()).unwrap_or_default(),
    }
}

fn build_purpose_status(signer: &Signer, name: &str, record: &PurposeRecord) -> PurposeStatus {
    let config = signer.register.purposes.get(name);
    let kind = config.map(|config| config.kind);
    let signed_size = record.signed_head.map_or(0, |head| head.size);
    PurposeStatus {
        name: name.into(),
        kind,
        mode: record.state,
        key: record.key_id.clone(),
        origin: config.and_then(|config| config.origin.clone()),
        size: (kind == Some(PurposeKind::Checkpoint)).then_some(signed_size),
        alarm: record.alarm_request_id,
    }
}

/// The request itself is included only while it is held, for the owner who decides whether to release it.
fn build_request_status(id: Hash, pending: &PendingRequest) -> PendingRequestStatus {
    PendingRequestStatus {
        id,
        requester: pending.requester.clone(),
        purpose: pending.purpose.clone(),
        state: pending.state,
        received: pending.received_at,
        request: pending.request.as_deref().filter(|_| pending.state == RequestState::Held).cloned(),
    }
}
