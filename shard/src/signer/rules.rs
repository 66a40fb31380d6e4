//! The rules and holds that a purpose applies to a request. They read the signer's state and change nothing.

use counterfoil_verify::{
    Hash, Head,
    leaf::Time,
    witness::{self, WitnessError},
};

use super::{
    PendingRequest, RequesterRecord, Signer,
    request::{SignPayload, SignRequest},
};
use crate::stored_text::{CheckpointConflict, RequesterState, RuleViolation, StopReason};

/// Hashes a purpose name for [`RequesterRecord::cleared_purpose_hashes`].
pub fn hash_purpose(purpose: &str) -> u32 {
    Hash::digest(purpose).prefix_u64() as u32
}

/// Hashes the destination of `request` for [`PurposeRecord::known_destination_hashes`](super::PurposeRecord).
pub fn hash_destination(request: &SignRequest) -> Option<u64> {
    request.destination.as_ref().map(|destination| Hash::digest(destination).prefix_u64())
}

impl RequesterRecord {
    /// Returns true if the probation hold applies to this requester's requests for `purpose`.
    pub(super) fn has_probation_hold(&self, purpose: &str) -> bool {
        self.state == RequesterState::Probation && !self.cleared_purpose_hashes.contains(&hash_purpose(purpose))
    }
}

impl Signer {
    /// Returns the first rule that `request` violates. A purpose that is not in the register has no rules.
    pub(super) fn find_rule_violation<'a>(&self, request: &'a SignRequest) -> Option<RuleViolation<'a>> {
        let SignRequest { requester, purpose, destination, payload, .. } = request;
        let config = self.register.purposes.get(purpose)?;
        let requester_config = self.register.requesters.get(requester);
        if !requester_config.is_some_and(|requester_config| requester_config.purposes.contains(purpose)) {
            return Some(RuleViolation::PurposeNotAllowed { requester, purpose });
        }
        if payload.kind() != config.kind {
            return Some(RuleViolation::WrongKind { purpose });
        }
        if destination.is_none() && (config.destinations.is_some() || config.destination_hold.is_some()) {
            return Some(RuleViolation::MissingDestination { purpose });
        }
        if let Some(destination) = destination
            && let Some(allowed_destinations) = &config.destinations
            && !allowed_destinations.contains(destination)
        {
            return Some(RuleViolation::UnlistedDestination { purpose });
        }
        match payload {
            SignPayload::Capability { ttl_seconds, .. } => {
                let max_seconds = config.max_ttl.as_seconds();
                (*ttl_seconds > max_seconds).then_some(RuleViolation::TtlTooLong { purpose, max_seconds })
            }
            SignPayload::Checkpoint { head, old_size, proof } => {
                let record = self.purposes.get(purpose);
                let last_head = record.and_then(|record| record.shadow_head.or(record.signed_head));
                let last_head = last_head.unwrap_or_else(Head::empty);
                let conflict = find_checkpoint_conflict(&last_head, *old_size, head, proof)?;
                Some(RuleViolation::NotAppendOnly { conflict, last_size: last_head.size })
            }
            SignPayload::Digest(_) | SignPayload::Mac(_) => None,
        }
    }

    /// Returns the hold that applies to `request` at `now`. `pending` is its state, and `requester` its requester's.
    pub(super) fn find_hold(
        &self,
        now: Time,
        request: &SignRequest,
        pending: &PendingRequest,
        requester: &RequesterRecord,
    ) -> Option<StopReason<'static>> {
        if pending.is_released {
            return None;
        }
        let destination_hold_until = self.find_destination_hold_end(request, pending).filter(|until| now < *until);
        if requester.has_probation_hold(&request.purpose) {
            return Some(StopReason::ProbationHold { destination_hold_until });
        }
        destination_hold_until.map(|until| StopReason::DestinationHold { until })
    }

    /// Returns the end of the destination hold, if the purpose has one and the destination of `request` is new.
    fn find_destination_hold_end(&self, request: &SignRequest, pending: &PendingRequest) -> Option<Time> {
        let duration = self.register.purposes.get(&request.purpose)?.destination_hold?;
        let hash = hash_destination(request)?;
        let record = self.purposes.get(&request.purpose);
        let is_known = record.is_some_and(|record| record.known_destination_hashes.contains(&hash));
        (!is_known).then_some(Time(pending.received_at.0 + duration.0))
    }
}

/// Checks that `head` extends `last_head`, by a `proof` from `old_size`.
fn find_checkpoint_conflict(
    last_head: &Head,
    old_size: u64,
    head: &Head,
    proof: &[Hash],
) -> Option<CheckpointConflict> {
    // The last checkpoint may be requested again, because its result may have been lost.
    if head == last_head {
        return None;
    }
    match witness::verify_append_only(last_head, old_size, head, proof) {
        Ok(()) => None,
        Err(_) if head.size < last_head.size => Some(CheckpointConflict::Rollback),
        Err(WitnessError::Inconsistent(_)) => Some(CheckpointConflict::Fork),
        Err(_) => Some(CheckpointConflict::Gap),
    }
}
