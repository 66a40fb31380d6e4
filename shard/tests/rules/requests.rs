//! The life of a sign request: rules, holds, delivery and expiry.

use std::assert_matches;

use counterfoil_shard::{
    DirectiveError, RequestError, ShardError,
    entry::Event,
    signer::{
        Ack, SignPayload, SignRequest, SigningOutcome, ThrottleCode,
        transitions::{PurposeState, RequesterState},
    },
};
use counterfoil_verify::{
    Hash, Head, SigningKey, merkle,
    shard::{DirectiveAction, Mode},
};

use crate::fixture::{
    LedgerFixture, NO_PROBATION, PURPOSE_LINES, PURPOSES, RELEASED, SECONDS_PER_DAY, build_capability_payload,
    build_digest_payload, build_epoch, build_mac_payload, build_request_event, derive_key, derive_public_key,
    format_trace,
};

const PROBATION_HELD: &str = "received admitted checked held: probation-hold";

fn get_agent_state(fixture: &LedgerFixture) -> RequesterState {
    fixture.ledger.signer.requesters["agent"].state
}

fn build_payment_request(fixture: &LedgerFixture, destination: Option<&str>) -> SignRequest {
    let destination = destination.map(Into::into);
    SignRequest::new(&derive_key("agent"), fixture.now, ["main", "pay"], destination, build_digest_payload())
}

fn build_checkpoint_payload(leaves: &[Hash], old_size: u64, proof: &[Hash]) -> SignPayload {
    let head = Head { size: leaves.len() as u64, root: merkle::compute_root(leaves) };
    SignPayload::Checkpoint { head, old_size, proof: proof.into() }
}

fn open_next_epoch(fixture: LedgerFixture, may_have_lost_entries: bool) -> LedgerFixture {
    let current = fixture.feed.epoch();
    let next = build_epoch(current.epoch.0 + 1, current.token.0 + 1, Some(Hash::default()));
    LedgerFixture::open_epoch(next, Some(fixture.ledger.signer.into_handover_json(may_have_lost_entries)))
}

#[test]
fn result_is_acknowledged_or_resent_once_and_then_expires() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    let acked_id = fixture.assert_request_trace("digest", build_digest_payload(), RELEASED);
    let unacked_id = fixture.assert_request_trace("digest", build_digest_payload(), RELEASED);
    assert_eq!(fixture.deliver_signature(acked_id), "delivered");
    assert_eq!(fixture.deliver_signature(unacked_id), "delivered");

    fixture.advance_clock_seconds(299);
    assert!(!fixture.has_due_requests());
    fixture.advance_clock_seconds(1);
    assert_eq!(fixture.resume_request(acked_id), "lost delivered");
    assert_eq!(fixture.resume_request(unacked_id), "lost delivered");

    let build_ack = |requester| Event::Ack(Ack::new(&derive_key(requester), "main", acked_id));
    let error = fixture.expect_rejection(build_ack("other"));
    assert_matches!(error, ShardError::Request(RequestError::NoPendingResult { .. }));
    let entry = fixture.write_event(build_ack("agent")).unwrap();
    assert_eq!(format_trace(&entry.trace.unwrap()), "acked");

    fixture.advance_clock_seconds(300);
    assert_eq!(fixture.resume_request(unacked_id), "lost expired");
    assert!(fixture.ledger.signer.pending_requests.is_empty());
    let error = fixture.expect_rejection(build_ack("agent"));
    assert_matches!(error, ShardError::Request(RequestError::NoPendingResult { .. }));
}

#[test]
fn shadow_mode_evaluates_and_traces_without_calling_key_store() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    for (purpose, payload) in
        [("digest", build_digest_payload()), ("capability", build_capability_payload("agent", 60))]
    {
        fixture.set_mode(purpose, Mode::Shadow).unwrap();
        let request = fixture.build_sign_request("agent", purpose, payload);
        let entry = fixture.write_event(Event::Request { request, is_awaited: true, signing: None }).unwrap();
        assert_eq!(format_trace(&entry.trace.unwrap()), "received admitted checked shadowed");
        assert_eq!(entry.grant, None);
    }
    let payload = build_capability_payload("agent", 3601);
    fixture.assert_request_trace("capability", payload, "received admitted refused: sign-ttl");
}

#[test]
fn probation_holds_each_purpose_until_released_and_ends_after_seven_days_without_violation() {
    let mut fixture = LedgerFixture::open_armed("");
    assert_eq!(get_agent_state(&fixture), RequesterState::Registered);
    let first_id = fixture.assert_request_trace("digest", build_digest_payload(), PROBATION_HELD);
    let second_id = fixture.assert_request_trace("digest", build_digest_payload(), PROBATION_HELD);
    assert_eq!(get_agent_state(&fixture), RequesterState::Probation);
    assert!(!fixture.has_due_requests());

    // One owner's release ends the hold for the whole purpose.
    let release = fixture.build_directive(DirectiveAction::Release { request: first_id }, &["ada"]);
    fixture.write_directive(&release).unwrap();
    assert_eq!(fixture.resume_request(first_id), "checked released");
    assert_eq!(fixture.resume_request(second_id), "checked released");
    fixture.assert_request_trace("digest", build_digest_payload(), RELEASED);

    let unreleased_id = fixture.assert_request_trace("mac", build_mac_payload(), PROBATION_HELD);
    fixture.advance_clock_seconds(SECONDS_PER_DAY);
    assert_eq!(fixture.resume_request(unreleased_id), "expired");

    // A rule violation on the second day restarts the seven days.
    fixture.assert_request_trace("mac", build_digest_payload(), "received admitted refused: sign-kind");
    for (seconds, expected) in [(7 * SECONDS_PER_DAY - 1, RequesterState::Probation), (1, RequesterState::Active)] {
        fixture.advance_clock_seconds(seconds);
        fixture.assert_request_trace("digest", build_digest_payload(), RELEASED);
        assert_eq!(get_agent_state(&fixture), expected);
    }
    fixture.assert_request_trace("mac", build_mac_payload(), RELEASED);
}

#[test]
fn new_destination_is_held_and_rules_are_checked_again_when_hold_ends() {
    let build_lines = |destinations: &[&str]| {
        let config = format!("kind = \"digest\", destination_hold = \"1h\", destinations = {destinations:?}");
        format!("{PURPOSE_LINES}{NO_PROBATION}purpose.pay = {{ {config} }}")
    };
    let mut fixture = LedgerFixture::open_armed("");
    fixture.set_register(&build_lines(&["x", "y", "z"]), &["agent"], &["pay"]).unwrap();
    fixture.set_mode("pay", Mode::Armed).unwrap();
    for destination in [None, Some("unlisted")] {
        let trace = fixture.receive_request(&build_payment_request(&fixture, destination));
        assert_eq!(format_trace(&trace), "received admitted refused: sign-destination");
    }

    let requests = ["x", "y", "z"].map(|destination| build_payment_request(&fixture, Some(destination)));
    for request in &requests {
        assert_eq!(format_trace(&fixture.receive_request(request)), "received admitted checked held: destination-hold");
    }
    let [x_id, y_id, z_id] = requests.map(|request| request.id());
    fixture.advance_clock_seconds(3599);
    assert!(!fixture.has_due_requests());
    fixture.set_register(&build_lines(&["x", "z"]), &["agent"], &["pay"]).unwrap();
    fixture.advance_clock_seconds(1);
    assert_eq!(fixture.resume_request(x_id), "checked released");
    assert_eq!(fixture.resume_request(y_id), "refused: sign-destination");
    let trace = fixture.receive_request(&build_payment_request(&fixture, Some("x")));
    assert_eq!(format_trace(&trace), RELEASED);

    // Lockouts double from one second, so the thirteenth reaches the one-hour maximum.
    for _ in 0..13 {
        fixture.write_event(Event::Lockout { requester: "agent".into() }).unwrap();
    }
    assert_eq!(get_agent_state(&fixture), RequesterState::Suspended);
    assert_eq!(fixture.resume_request(z_id), "checked refused: sign-known-requester");
}

#[test]
fn each_hold_needs_its_own_release_and_replacing_key_refuses_held_requests() {
    let mut fixture = LedgerFixture::open_armed("");
    let lines = format!("{PURPOSE_LINES}purpose.pay = {{ kind = \"digest\", destination_hold = \"1h\" }}");
    fixture.set_register(&lines, &["agent"], &["pay"]).unwrap();
    fixture.set_mode("pay", Mode::Armed).unwrap();
    let requests = ["x", "attacker"].map(|destination| build_payment_request(&fixture, Some(destination)));
    for request in &requests {
        let trace = fixture.receive_request(request);
        assert_eq!(format_trace(&trace), PROBATION_HELD);
        // The cause is stored text, so its wording is fixed.
        assert!(trace.cause.unwrap().contains("besides, a new destination"));
    }
    let [legitimate_id, stolen_key_id] = requests.map(|request| request.id());

    let release = fixture.build_directive(DirectiveAction::Release { request: legitimate_id }, &["ada"]);
    fixture.write_directive(&release).unwrap();
    assert!(!fixture.has_due_requests());
    assert_matches!(fixture.write_directive(&release), Err(DirectiveError::NotHeld { .. }));
    fixture.advance_clock_seconds(1);
    fixture.apply_action(DirectiveAction::Release { request: legitimate_id }).unwrap();
    assert_eq!(fixture.resume_request(legitimate_id), "checked released");

    let old_key = derive_public_key("agent").to_string();
    let new_key = SigningKey::from_seed("agent", &[7; 32]).unwrap().verifier().to_string();
    let text = fixture.ledger.signer.register.text.replace(&old_key, &new_key);
    fixture.apply_action(DirectiveAction::Register { text }).unwrap();
    fixture.advance_clock_seconds(3600);
    assert_eq!(fixture.resume_request(stolen_key_id), "checked refused: sign-known-requester");
}

#[test]
fn repeated_and_shadowed_checkpoints_raise_no_alarm() {
    let leaves = ["a", "b"].map(|entry| merkle::hash_leaf(entry.as_bytes()));
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    for (mode, expected) in [(Mode::Shadow, "received admitted checked shadowed"), (Mode::Armed, RELEASED)] {
        fixture.set_mode("log", mode).unwrap();
        for size in [1, 1, 2, 2] {
            let payload = build_checkpoint_payload(&leaves[..size], size as u64 - 1, &leaves[1..size]);
            fixture.assert_request_trace("log", payload, expected);
        }
    }
    assert_eq!(fixture.ledger.signer.purposes["log"].alarm_request_id, None);
}

#[test]
fn lowering_max_lockout_does_not_suspend_for_earlier_lockout() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    fixture.assert_request_trace("digest", build_digest_payload(), RELEASED);
    fixture.write_event(Event::Lockout { requester: "agent".into() }).unwrap();
    fixture.advance_clock_seconds(2);
    let lines = format!("{PURPOSE_LINES}{NO_PROBATION}lockout.max = \"1s\"");
    fixture.set_register(&lines, &["agent"], &PURPOSES).unwrap();
    fixture.assert_request_trace("digest", build_digest_payload(), RELEASED);
}

#[test]
fn checkpoint_is_signed_only_if_it_extends_last_signed_even_after_ceremony() {
    let [a, b, c, forked_b] = ["a", "b", "c", "forked b"].map(|entry| merkle::hash_leaf(entry.as_bytes()));
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    fixture.assert_request_trace("log", build_checkpoint_payload(&[a, b], 0, &[]), RELEASED);
    let old_request = fixture.build_sign_request("agent", "digest", build_digest_payload());
    fixture.receive_request(&old_request);

    let mut fixture = open_next_epoch(fixture, false);
    let error = fixture.expect_rejection(build_request_event(&old_request, None));
    assert_matches!(error, ShardError::Request(RequestError::NotFresh { code: ThrottleCode::Stale, .. }));
    assert_eq!(fixture.resume_request(old_request.id()), "refused: sign-fresh");

    fixture.advance_clock_seconds(1);
    for (cause_prefix, payload) in [
        ("a fork", build_checkpoint_payload(&[a, forked_b, c], 2, &[c])),
        ("a fork", build_checkpoint_payload(&[a, forked_b], 2, &[])),
        ("a rollback", build_checkpoint_payload(&[a], 0, &[])),
        ("a gap", build_checkpoint_payload(&[a, b, c, forked_b], 3, &[])),
    ] {
        let request = fixture.build_sign_request("agent", "log", payload);
        let trace = fixture.receive_request(&request);
        assert_eq!(format_trace(&trace), "received admitted refused: sign-extends-only");
        // The cause is stored text, so its wording is fixed.
        assert!(trace.cause.unwrap().starts_with(cause_prefix), "expected {cause_prefix}");
        assert_eq!(fixture.ledger.signer.purposes["log"].alarm_request_id, Some(request.id()));
    }
    fixture.assert_request_trace("log", build_checkpoint_payload(&[a, b, c], 2, &[c]), RELEASED);

    let fixture = open_next_epoch(fixture, true);
    assert_eq!(fixture.ledger.signer.purposes["log"].state, PurposeState::Shadow);
    assert_eq!(fixture.ledger.signer.purposes["digest"].state, PurposeState::Armed);
}

#[test]
fn key_store_failure_refuses_request_and_keeps_signed_head() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    let request = fixture.build_sign_request("agent", "log", build_checkpoint_payload(&[Hash::default()], 0, &[]));
    let failure = SigningOutcome::Failed("token removed".into());
    let trace = fixture.write_with_key_store(failure, |signing| build_request_event(&request, signing));
    assert_eq!(format_trace(&trace), "received admitted checked refused: sign-key-store");
    assert_eq!(fixture.ledger.signer.purposes["log"].signed_head, None);
    fixture.assert_request_trace("log", request.payload, RELEASED);
}
