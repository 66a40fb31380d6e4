//! Admission control: authentication, budgets, load shedding and lockouts.

use counterfoil_shard::{
    ShardErrorKind,
    admission::AdmissionController,
    entry::Event,
    signer::{
        SignRequest,
        ThrottleCode::{self, *},
        transitions::RequesterState,
    },
};
use counterfoil_verify::{leaf::Time, shard::DirectiveAction};

use crate::fixture::{
    LedgerFixture, NO_PROBATION, PURPOSE_LINES, PURPOSES, SECONDS_PER_DAY, build_capability_payload,
    build_digest_payload, derive_key, format_requester_line,
};

/// A ledger behind an admission controller. Each requester has the default budget of 100 requests per second.
struct AdmissionFixture {
    shard: LedgerFixture,
    admission: AdmissionController,
}

impl AdmissionFixture {
    fn new(register_lines: &str) -> Self {
        Self { shard: LedgerFixture::open_armed(register_lines), admission: AdmissionController::default() }
    }

    /// Runs admission as a minter does, and writes the request or the denial's events.
    fn submit_request(&mut self, request: &SignRequest) -> Result<(), ThrottleCode> {
        let signer = &self.shard.ledger.signer;
        let replay_cache = &self.shard.ledger.replay_cache;
        let is_signed = signer.build_request_message(request).is_ok_and(|message| message.is_valid());
        let result =
            self.admission.admit_request(signer, replay_cache, self.shard.now, request, request.id(), is_signed);
        if let Err(denial) = result {
            for event in denial.events {
                self.shard.write_event(event).unwrap();
            }
            return Err(denial.code);
        }
        self.shard.receive_request(request);
        Ok(())
    }

    /// Builds a request with the wrong kind of payload. A rule refuses it, so it does not fill the inbox.
    fn build_probe(&self, requester: &str, purpose: &str) -> SignRequest {
        let payload = if purpose == "digest" { build_capability_payload(requester, 1) } else { build_digest_payload() };
        self.shard.build_sign_request(requester, purpose, payload)
    }

    fn submit_probe(&mut self, requester: &str, purpose: &str) -> Result<(), ThrottleCode> {
        self.submit_request(&self.build_probe(requester, purpose))
    }

    /// Submits probes until one is denied. Returns the number admitted, and the denial's code.
    fn submit_until_denied(&mut self, requester: &str, purpose: &str) -> (usize, ThrottleCode) {
        let mut admitted_count = 0;
        loop {
            match self.submit_probe(requester, purpose) {
                Ok(()) => admitted_count += 1,
                Err(code) => return (admitted_count, code),
            }
        }
    }

    fn take_summary(&mut self) -> Option<Event> {
        self.admission.take_summary_if_due(&self.shard.ledger.signer, self.shard.now)
    }
}

#[test]
fn requester_cannot_consume_budget_of_purpose_that_it_may_not_use() {
    let mut fixture = AdmissionFixture::new("");
    let purpose_line = "purpose.limited = { kind = \"mac\", budget = \"30/h\" }\n";
    let lines = [PURPOSE_LINES, NO_PROBATION, purpose_line, &format_requester_line("other", &[])].concat();
    fixture.shard.set_register(&lines, &["agent"], &["limited"]).unwrap();
    assert_eq!(fixture.submit_until_denied("other", "limited").1, RequesterBudget);
    assert_eq!(fixture.submit_until_denied("agent", "limited"), (30, PurposeBudget));
}

#[test]
fn forged_stale_and_replayed_requests_consume_no_budget_and_cause_no_lockout() {
    let mut fixture = AdmissionFixture::new("probation.days = 0\nlockout.strikes = 3");
    let genuine = fixture.build_probe("agent", "mac");
    assert_eq!(fixture.submit_request(&genuine), Ok(()));

    let now = fixture.shard.now.0;
    let build_dated_request =
        |time| SignRequest::new(&derive_key("agent"), Time(time), ["main", "mac"], None, build_digest_payload());
    let cases = [
        (fixture.build_probe("unregistered", "mac"), UnknownRequester),
        (SignRequest { requester: "agent".into(), ..fixture.build_probe("other", "mac") }, BadSignature),
        (SignRequest { purpose: "digest".into(), ..genuine.clone() }, BadSignature),
        (build_dated_request(now - 60_001), Stale),
        (build_dated_request(now + 60_001), Stale),
        (genuine.clone(), Replay),
    ];
    let size_before = fixture.shard.ledger.size;
    for (request, code) in cases.iter().cycle().take(900) {
        assert_eq!(fixture.submit_request(request), Err(*code));
    }
    assert_eq!(fixture.shard.ledger.size, size_before);
    assert_eq!(fixture.submit_until_denied("agent", "mac"), (100, RequesterBudget));

    // Widening the window does not make an evicted request fresh again.
    fixture.shard.advance_clock_seconds(61);
    assert_eq!(fixture.submit_probe("agent", "mac"), Ok(()));
    let lines = format!("{PURPOSE_LINES}signer.fresh = \"10m\"");
    fixture.shard.set_register(&lines, &["agent", "other"], &PURPOSES).unwrap();
    assert_eq!(fixture.submit_request(&genuine), Err(Stale));
}

#[test]
fn probation_gets_one_tenth_of_requester_and_purpose_budgets() {
    let mut fixture = AdmissionFixture::new("");
    assert_eq!(fixture.submit_until_denied("agent", "mac"), (10, RequesterBudget));
    fixture.shard.advance_clock_seconds(1);
    assert_eq!(fixture.submit_until_denied("agent", "mac"), (10, RequesterBudget));

    let mut fixture = AdmissionFixture::new("purpose.mac.budget = \"50/m\"");
    assert_eq!(fixture.submit_until_denied("agent", "mac"), (5, RequesterBudget));
}

#[test]
fn purpose_and_signer_budgets_are_enforced() {
    let mut fixture =
        AdmissionFixture::new("probation.days = 0\npurpose.mac.budget = \"30/m\"\nsigner.budget = \"70/h\"");
    assert_eq!(fixture.submit_until_denied("agent", "mac"), (30, PurposeBudget));
    assert_eq!(fixture.submit_until_denied("other", "digest"), (40, SignerBudget));
}

#[test]
fn overloaded_purpose_admits_only_active_requesters() {
    let mut fixture = AdmissionFixture::new("probation.days = 0\npurpose.mac.budget = \"20/s\"");
    assert_eq!(fixture.submit_until_denied("agent", "mac"), (20, PurposeBudget));
    fixture.shard.advance_clock_seconds(29);
    assert_eq!(fixture.submit_probe("other", "mac"), Err(Shield));
    assert_eq!(fixture.submit_probe("agent", "mac"), Ok(()));
    fixture.shard.advance_clock_seconds(1);
    assert_eq!(fixture.submit_probe("other", "mac"), Ok(()));
}

#[test]
fn lockouts_double_until_suspension_and_reinstatement_restarts_probation() {
    let mut fixture = AdmissionFixture::new("lockout = { strikes = 3, max = \"8s\" }");
    for (lockout_seconds, code) in [(1, LockedOut), (2, LockedOut), (4, LockedOut), (8, Suspended)] {
        assert_eq!(fixture.submit_until_denied("agent", "mac").1, RequesterBudget);
        for expected in [RequesterBudget, RequesterBudget, code] {
            assert_eq!(fixture.submit_probe("agent", "mac"), Err(expected));
        }
        fixture.shard.now.0 += lockout_seconds * 1000 - 1;
        assert_eq!(fixture.submit_probe("agent", "mac"), Err(code));
        assert_eq!(fixture.submit_probe("other", "mac"), Ok(()));
        fixture.shard.now.0 += 1;
    }
    fixture.shard.advance_clock_seconds(30 * SECONDS_PER_DAY);
    assert_eq!(fixture.submit_probe("agent", "mac"), Err(Suspended));
    fixture.shard.apply_action(DirectiveAction::Reinstate { requester: "agent".into() }).unwrap();
    assert_eq!(fixture.submit_probe("agent", "mac"), Ok(()));
    assert_eq!(fixture.shard.ledger.signer.requesters["agent"].state, RequesterState::Probation);
}

#[test]
fn flood_is_logged_as_counts_and_counted_request_cannot_be_replayed() {
    let mut fixture = AdmissionFixture::new("lockout.strikes = 1000000");
    assert_eq!(fixture.take_summary(), None);
    fixture.submit_until_denied("agent", "mac");
    let size_before = fixture.shard.ledger.size;
    let requests: Vec<_> = (0..2000).map(|_| fixture.build_probe("agent", "mac")).collect();
    for request in &requests {
        assert_eq!(fixture.submit_request(request), Err(RequesterBudget));
    }
    // Each summary interval traces ten denials, and `submit_until_denied` caused the first.
    assert_eq!(fixture.shard.ledger.size, size_before + 9);

    fixture.shard.advance_clock_seconds(10);
    let summary = serde_json::to_string(&fixture.take_summary().unwrap()).unwrap();
    assert_eq!(summary, r#"{"throttled":{"agent requester_budget":1991}}"#);
    assert_eq!(fixture.submit_request(&requests[0]), Err(Replay));
    assert_eq!(fixture.submit_request(&requests[1999]), Err(Replay));
}

#[test]
fn unacknowledged_results_fill_only_their_requesters_inbox() {
    let mut fixture = AdmissionFixture::new("probation.days = 0\nsigner.inbox = 3");
    let cases = [("agent", Ok(())), ("agent", Ok(())), ("agent", Ok(())), ("agent", Err(InboxFull)), ("other", Ok(()))];
    for (requester, expected) in cases {
        let request = fixture.shard.build_sign_request(requester, "digest", build_digest_payload());
        assert_eq!(fixture.submit_request(&request), expected);
    }
}

#[test]
fn denial_is_retryable_unless_waiting_cannot_resolve_it() {
    let mut admission = AdmissionController::default();
    for code in [UnknownRequester, BadSignature, Suspended] {
        assert_eq!(admission.record_denial("agent", code).to_error().kind(), ShardErrorKind::NotAdmitted);
    }
    for code in [LockedOut, Stale, Replay, Shield, RequesterBudget, PurposeBudget, SignerBudget, InboxFull] {
        assert_eq!(admission.record_denial("agent", code).to_error().kind(), ShardErrorKind::Throttled);
    }
}
