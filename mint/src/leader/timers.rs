//! The events that a minter writes because time has passed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use counterfoil_shard::{
    entry::Event,
    signer::{PurposeKind, Signer, transitions::PurposeState},
};
use counterfoil_verify::leaf::Time;

use super::{
    signing::SigningTrigger,
    term::{LeaderTerm, WriteError},
};
use crate::member::{Job, LedgerReplica};

/// The most pending requests that one call resumes.
const MAX_RESUMED_REQUESTS: usize = 32;
/// An entry that only expires capabilities is written no sooner than this after the previous entry.
const MIN_TICK_INTERVAL_MS: u64 = 1000;
const KEY_LOOKUP_INTERVAL: Duration = Duration::from_secs(2);

impl LeaderTerm {
    /// Writes the events that are due. One that cannot be written is skipped.
    pub(super) fn process_timers(self: &Arc<Self>) {
        let mut replica = self.member.ledger_replica.lock();
        let now = self.get_shard_time(&replica);
        let grants = &replica.ledger.grants;
        let is_tick_due = grants.next_expiry().is_some_and(|expiry| expiry <= now)
            && now.0 >= grants.clock().0 + MIN_TICK_INTERVAL_MS;
        let throttle_summary = self.admission.lock().take_summary_if_due(&replica.ledger.signer, now);
        if let Some(throttle_summary) = throttle_summary {
            let _ = self.write_event_locked(&mut replica, throttle_summary);
        }
        if is_tick_due {
            let _ = self.write_event_locked(&mut replica, Event::Tick {});
        }
        self.resume_due_requests(&mut replica, now);
        self.prepare_unpinned_keys(&replica.ledger.signer);
    }

    /// Advances the pending requests that are due at `now` and not in flight.
    fn resume_due_requests(self: &Arc<Self>, replica: &mut LedgerReplica, now: Time) {
        let mut guards = Vec::new();
        for request_id in replica.ledger.signer.find_due_requests(now) {
            guards.extend(self.try_mark_in_flight(request_id));
            if guards.len() == MAX_RESUMED_REQUESTS {
                break;
            }
        }
        for guard in guards {
            let result = self.write_event_locked(replica, Event::Resume { request: guard.request_id, signing: None });
            if let Err(WriteError::SignatureRequired(request)) = result {
                tokio::spawn(guard.sign_request(request, SigningTrigger::Resume, Instant::now()));
            }
        }
    }

    /// Starts to open the key of each shadow or armed purpose that needs one and has none pinned.
    fn prepare_unpinned_keys(self: &Arc<Self>, signer: &Signer) {
        for (name, purpose) in &signer.purposes {
            let is_enabled = matches!(purpose.state, PurposeState::Shadow | PurposeState::Armed);
            let needs_key =
                signer.register.purposes.get(name).is_some_and(|config| config.kind != PurposeKind::Capability);
            if !is_enabled || !needs_key || purpose.key_id.is_some() {
                continue;
            }
            let mut last_lookups = self.last_key_lookups.lock();
            if last_lookups.get(name).is_some_and(|last_lookup| last_lookup.elapsed() <= KEY_LOOKUP_INTERVAL) {
                continue;
            }
            last_lookups.insert(name.clone(), Instant::now());
            let term = self.clone();
            let name = name.clone();
            tokio::spawn(async move {
                let result = term.prepare_purpose_key(name).await;
                term.member.record_job_result(Job::OpenPurposeKey, result);
            });
        }
    }
}
