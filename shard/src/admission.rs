//! Admission control, which limits a flood of requests before any rule runs or any key is used.
//!
//! Only a request that is signed, fresh and new can consume a budget or count toward a lockout, so forging or replaying
//! a requester's requests cannot harm it. The state here is only in the minter's memory, so a takeover refills every
//! budget.

mod buckets;

use std::collections::BTreeMap;

use counterfoil_verify::{Hash, leaf::Time};

use self::buckets::{BucketKey, TokenBuckets};
use crate::{
    entry::Event,
    error::{RequestError, ShardError},
    limits::MAX_PENDING_REQUESTS,
    signer::{ReplayCache, SignRequest, Signer, ThrottledRequest, get_remediation_hint},
    stored_text::{RequestState, RequesterState, StopCode, ThrottleCode},
};

/// Maximum number of unlogged requests that are remembered in order to detect replays.
const MAX_UNLOGGED_REQUESTS: usize = 1 << 18;
/// The name under which all unknown requesters are counted. The sender chooses the name in a request, so counting by
/// that name would use unbounded memory.
const UNKNOWN_REQUESTER_NAME: &str = "?";

/// The result of throttling a request.
#[derive(Debug)]
pub struct AdmissionDenial {
    pub code: ThrottleCode,
    /// The events that the minter must write to the shard's feed.
    pub events: Vec<Event>,
}

impl AdmissionDenial {
    /// Returns the error for the requester, with a remediation hint and the trace id if the denial is logged.
    pub fn to_error(&self) -> ShardError {
        let hint = get_remediation_hint(RequestState::Throttled, Some(StopCode::Throttle(self.code)));
        let trace_id = match self.events.first() {
            Some(Event::Throttle(throttled)) => Some(throttled.request),
            _ => None,
        };
        RequestError::Denied { code: self.code, hint: hint.unwrap_or_default(), trace_id }.into()
    }
}

/// The number of requests over a requester's budget in its current lockout window.
#[derive(Default)]
struct ViolationWindow {
    started_at: Time,
    count: u32,
}

/// The minter's in-memory admission state.
#[derive(Default)]
pub struct AdmissionController {
    buckets: TokenBuckets,
    /// For each purpose that exhausted its budget, the time until which it admits only active requesters.
    shedding_until: BTreeMap<String, Time>,
    /// By requester.
    violation_windows: BTreeMap<String, ViolationWindow>,
    /// Requests that are not in the feed, so that their replays are still detected.
    unlogged_requests: ReplayCache,
    /// The counts for the next [`Event::ThrottleSummary`].
    summary_counts: BTreeMap<String, u64>,
    /// The number of throttled requests logged individually in the current summary interval.
    traced_count: u8,
    next_summary_at: Time,
    /// The number of denials since this minter started, by code.
    pub denial_counts: BTreeMap<ThrottleCode, u64>,
}

impl AdmissionController {
    /// Runs the checks that precede signature verification. They are cheap, and do not penalize the named requester.
    pub fn precheck_request(
        &mut self,
        signer: &Signer,
        now: Time,
        request: &SignRequest,
    ) -> Result<(), AdmissionDenial> {
        let requester = &request.requester;
        let is_registered = signer.register.requesters.contains_key(requester);
        let Some(record) = signer.requesters.get(requester).filter(|_| is_registered) else {
            return Err(self.record_denial(UNKNOWN_REQUESTER_NAME, ThrottleCode::UnknownRequester));
        };
        if !record.can_send_requests() {
            return Err(self.record_denial(requester, ThrottleCode::Suspended));
        }
        if now < record.locked_until {
            return Err(self.record_denial(requester, ThrottleCode::LockedOut));
        }
        Ok(())
    }

    /// Runs every admission check, and charges the budgets. `id` is the id of `request`, `is_signed` is the result of
    /// verifying its signature, and `replay_cache` is the ledger's.
    pub fn admit_request(
        &mut self,
        signer: &Signer,
        replay_cache: &ReplayCache,
        now: Time,
        request: &SignRequest,
        id: Hash,
        is_signed: bool,
    ) -> Result<(), AdmissionDenial> {
        self.precheck_request(signer, now, request)?;
        let requester = &request.requester;
        if !is_signed {
            return Err(self.record_denial(requester, ThrottleCode::BadSignature));
        }
        if let Some(code) = signer.find_freshness_violation(replay_cache, now, requester, request.time, id) {
            return Err(self.record_denial(requester, code));
        }
        if self.unlogged_requests.contains(request.time, id) {
            return Err(self.record_denial(requester, ThrottleCode::Replay));
        }
        let Err(code) = self.charge_budgets(signer, now, request) else { return Ok(()) };

        let mut denial = self.throttle_request(signer, request, id, code);
        if code == ThrottleCode::RequesterBudget {
            let violation_count = self.record_violation(signer, now, requester);
            if violation_count >= signer.register.lockout.violation_limit {
                denial.events.push(Event::Lockout { requester: requester.clone() });
            }
        }
        Err(denial)
    }

    /// Makes any later copy of a request count as a replay, even if the request never reaches the feed.
    pub fn record_request_id(&mut self, time: Time, id: Hash) {
        if self.unlogged_requests.request_count() < MAX_UNLOGGED_REQUESTS {
            self.unlogged_requests.insert(time, id);
        }
    }

    /// Counts a denial that has no entry of its own toward the next summary.
    pub fn record_denial(&mut self, requester: &str, code: ThrottleCode) -> AdmissionDenial {
        *self.summary_counts.entry(format!("{requester} {code}")).or_default() += 1;
        *self.denial_counts.entry(code).or_default() += 1;
        AdmissionDenial { code, events: Vec::new() }
    }

    /// Starts the next summary interval if it is due. Returns the counts of the previous interval, if there are any.
    pub fn take_summary_if_due(&mut self, signer: &Signer, now: Time) -> Option<Event> {
        if now < self.next_summary_at {
            return None;
        }
        let limits = &signer.register.limits;
        self.next_summary_at = Time(now.0 + limits.summary_interval.0);
        self.traced_count = 0;
        self.unlogged_requests.evict_stale(now, limits.freshness_window.0);
        let counts = std::mem::take(&mut self.summary_counts);
        (!counts.is_empty()).then_some(Event::ThrottleSummary(counts))
    }

    /// Charges `request` to the budgets of its requester, its purpose and the signer, in that order, and then checks
    /// the inbox. A failure does not refund the earlier charges. The requester must have passed the precheck.
    fn charge_budgets(&mut self, signer: &Signer, now: Time, request: &SignRequest) -> Result<(), ThrottleCode> {
        let SignRequest { requester, purpose, .. } = request;
        let register = &signer.register;
        let config = register.requesters.get(requester).ok_or(ThrottleCode::UnknownRequester)?;
        let record = signer.requesters.get(requester).ok_or(ThrottleCode::UnknownRequester)?;
        let is_active = record.state == RequesterState::Active;
        // A request that `sign-purpose` will refuse must not consume the budget of the purpose's own requesters.
        let purpose_budget = match register.purposes.get(purpose) {
            Some(purpose_config) if config.purposes.contains(purpose) => Some(purpose_config.budget),
            _ => None,
        };
        self.buckets.advance_clock(now);

        if is_active {
            self.buckets.charge(BucketKey::Requester(requester.clone()), config.budget)?;
        } else {
            if self.shedding_until.get(purpose).is_some_and(|until| now < *until) {
                return Err(ThrottleCode::Shield);
            }
            let divisor = register.probation.budget_divisor.into();
            self.buckets.charge(BucketKey::Requester(requester.clone()), config.budget.divide_by(divisor))?;
            if let Some(budget) = purpose_budget {
                let key = BucketKey::ProbationShare { requester: requester.clone(), purpose: purpose.clone() };
                self.buckets.charge(key, budget.divide_by(divisor))?;
            }
        }
        if let Some(budget) = purpose_budget {
            let result = self.buckets.charge(BucketKey::Purpose(purpose.clone()), budget);
            if result.is_err() {
                self.shedding_until.insert(purpose.clone(), Time(now.0 + register.limits.shed_duration.0));
                return result;
            }
        }
        self.buckets.charge(BucketKey::Signer, register.limits.budget)?;
        if is_inbox_full(signer, requester) {
            return Err(ThrottleCode::InboxFull);
        }
        Ok(())
    }

    /// Denies an authentic request. The first few in each summary interval get their own entries, and the rest are
    /// only counted.
    fn throttle_request(
        &mut self,
        signer: &Signer,
        request: &SignRequest,
        id: Hash,
        code: ThrottleCode,
    ) -> AdmissionDenial {
        if self.traced_count >= signer.register.limits.max_traced_throttles {
            self.record_request_id(request.time, id);
            return self.record_denial(&request.requester, code);
        }
        self.traced_count += 1;
        *self.denial_counts.entry(code).or_default() += 1;
        let throttled = ThrottledRequest {
            request: id,
            time: request.time,
            requester: request.requester.clone(),
            purpose: request.purpose.clone(),
            code,
        };
        AdmissionDenial { code, events: vec![Event::Throttle(throttled)] }
    }

    /// Counts a request over the requester's budget, and returns the count in the current window. A new window starts
    /// when the previous one has expired or has caused a lockout.
    fn record_violation(&mut self, signer: &Signer, now: Time, requester: &str) -> u32 {
        let config = &signer.register.lockout;
        let window = self.violation_windows.entry(requester.into()).or_default();
        if now.0 >= window.started_at.0 + config.window.0 || window.count >= config.violation_limit {
            *window = ViolationWindow { started_at: now, count: 0 };
        }
        window.count += 1;
        window.count
    }
}

fn is_inbox_full(signer: &Signer, requester: &str) -> bool {
    let capacity = signer.register.limits.inbox_capacity;
    // The total is an upper bound on one requester's count, and needs no scan.
    signer.pending_requests.len() >= capacity.min(MAX_PENDING_REQUESTS)
        && signer.pending_requests.values().filter(|pending| pending.requester == requester).count() >= capacity
}
