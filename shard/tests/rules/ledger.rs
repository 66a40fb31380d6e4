//! Redemption, and the entries that a member accepts from a correct or faulty minter.

use std::assert_matches;

use counterfoil_shard::{
    ReplayError, ShardError, ShardErrorKind,
    entry::{Entry, Event},
};
use counterfoil_verify::{
    Hash,
    leaf::{LeafHeader, Time},
    shard::{EpochNumber, FencingToken, Grant, Redemption, SIGNER_KIND},
};

use crate::fixture::{LedgerFixture, NO_PROBATION, ReplayFailure, build_capability_payload, derive_key};

fn build_mint_event(fixture: &LedgerFixture, ttl_seconds: u64) -> Event {
    let request = fixture.build_sign_request("agent", "capability", build_capability_payload("agent", ttl_seconds));
    Event::Request { request, is_awaited: true, signing: None }
}

fn mint_capability(fixture: &mut LedgerFixture, ttl_seconds: u64) -> Grant {
    fixture.write_event(build_mint_event(fixture, ttl_seconds)).unwrap().grant.unwrap()
}

fn build_redeem_event(grant: &Grant, signer: &str, attempt: &str) -> Event {
    Event::Redeem(Redemption::new(&derive_key(signer), grant.clone(), grant.request, attempt))
}

/// Returns the entry that the minter would write for `event`, without changing the ledger.
fn preview_entry(fixture: &LedgerFixture, event: Event) -> Entry {
    fixture.ledger.clone().apply_event(&fixture.feed, fixture.now, fixture.ledger.size, event).unwrap()
}

#[track_caller]
fn expect_replay_error(fixture: &LedgerFixture, entry: &Entry) -> ShardError {
    match fixture.replay_entry(entry) {
        Err(ReplayFailure::Rejected(error)) => error,
        other => panic!("expected a rejection, got {other:?}"),
    }
}

#[test]
fn entry_with_other_epoch_or_token_is_rejected_and_changes_nothing() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    let valid_entry = preview_entry(&fixture, build_mint_event(&fixture, 60));
    let expected_hash = fixture.member_ledger.compute_hash();
    for (epoch, token, expected_kind) in [
        (5, 9, ShardErrorKind::StaleEpoch),
        (4, 9, ShardErrorKind::StaleEpoch),
        (1, 9, ShardErrorKind::StaleEpoch),
        (7, 9, ShardErrorKind::StaleEpoch),
        (5, 8, ShardErrorKind::StaleEpoch),
        (6, 8, ShardErrorKind::StaleToken),
        (6, 10, ShardErrorKind::StaleToken),
    ] {
        let entry = Entry { epoch: EpochNumber(epoch), token: FencingToken(token), ..valid_entry.clone() };
        let header = fixture.build_header(&entry);
        let result = fixture.member_ledger.replay_entry(&fixture.feed, header, &entry.to_json(), &mut Vec::new());
        assert_eq!(result.unwrap_err().kind(), expected_kind, "epoch {epoch}, token {token}");
        assert_eq!(fixture.member_ledger.compute_hash(), expected_hash, "epoch {epoch}, token {token}");
    }
    fixture.replay_entry(&valid_entry).unwrap();

    let grant = mint_capability(&mut fixture, 60);
    let old_minter_entry = preview_entry(&fixture, build_redeem_event(&grant, "agent", "first"));
    let takeover = fixture.write_event(Event::Takeover { minter: "b".into() }).unwrap();
    assert_eq!(takeover.token, FencingToken(10));
    let error = expect_replay_error(&fixture, &Entry { batch: fixture.ledger.size, ..old_minter_entry });
    assert_eq!(error.kind(), ShardErrorKind::StaleToken);
    // A takeover does not invalidate capabilities.
    fixture.write_event(build_redeem_event(&grant, "agent", "first")).unwrap();
}

#[test]
fn capability_from_other_epoch_is_rejected() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    let grant = mint_capability(&mut fixture, 60);
    for epoch in [5, 4, 1, 7].map(EpochNumber) {
        let error = fixture.expect_rejection(build_redeem_event(&Grant { epoch, ..grant.clone() }, "agent", "first"));
        assert_eq!(error.kind(), ShardErrorKind::StaleEpoch);
    }
}

#[test]
fn altered_capability_is_rejected_with_specific_kind() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    let grant = mint_capability(&mut fixture, 60);
    let other_hash = Hash::digest("other");
    for (altered, expected_kind) in [
        (Grant { shard: "other".into(), ..grant.clone() }, ShardErrorKind::WrongShard),
        (Grant { record: other_hash, ..grant.clone() }, ShardErrorKind::StaleToken),
        (Grant { nonce: other_hash, ..grant.clone() }, ShardErrorKind::UnknownCapability),
    ] {
        assert_eq!(fixture.expect_rejection(build_redeem_event(&altered, "agent", "first")).kind(), expected_kind);
    }
    let redemption = Redemption::new(&derive_key("agent"), grant, other_hash, "first");
    assert_eq!(fixture.expect_rejection(Event::Redeem(redemption)).kind(), ShardErrorKind::OtherRequest);
}

#[test]
fn member_rejects_second_redemption_and_unsigned_or_altered_entries() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    let spent_grant = mint_capability(&mut fixture, 60);
    let unspent_grant = mint_capability(&mut fixture, 60);
    let second_redemption = preview_entry(&fixture, build_redeem_event(&spent_grant, "agent", "second"));
    fixture.write_event(build_redeem_event(&spent_grant, "agent", "first")).unwrap();
    let error = expect_replay_error(&fixture, &Entry { batch: fixture.ledger.size, ..second_redemption });
    assert_eq!(error.kind(), ShardErrorKind::Spent);

    let forged_redemption = preview_entry(&fixture, build_redeem_event(&unspent_grant, "minter", "forged"));
    assert_matches!(fixture.replay_entry(&forged_redemption), Err(ReplayFailure::InvalidSignature));

    let mut request = fixture.build_sign_request("agent", "capability", build_capability_payload("agent", 60));
    request.payload = build_capability_payload("minter", 60);
    let forged_mint = preview_entry(&fixture, Event::Request { request, is_awaited: true, signing: None });
    assert_matches!(fixture.replay_entry(&forged_mint), Err(ReplayFailure::InvalidSignature));

    let mut extended_mint = preview_entry(&fixture, build_mint_event(&fixture, 60));
    extended_mint.grant.as_mut().unwrap().expires.0 += 1;
    let error = expect_replay_error(&fixture, &extended_mint);
    assert_matches!(error, ShardError::Replay(ReplayError::FieldMismatch { field, .. }) if field == "grant.expires");

    let unrequested_mint = Entry { grant: Some(unspent_grant), ..preview_entry(&fixture, Event::Tick {}) };
    let error = expect_replay_error(&fixture, &unrequested_mint);
    assert_matches!(error, ShardError::Replay(ReplayError::FieldMismatch { field, .. }) if field == "grant");
}

#[test]
fn replay_mismatch_reports_field_and_both_values() {
    let fixture = LedgerFixture::open_armed(NO_PROBATION);
    let mut entry = preview_entry(&fixture, build_mint_event(&fixture, 3601));
    let trace = entry.trace.as_mut().unwrap();
    let original_cause = trace.cause.replace("reworded".into()).unwrap();
    let error = expect_replay_error(&fixture, &entry);
    let ShardError::Replay(ReplayError::FieldMismatch { index, field, logged, expected }) = error else {
        panic!("expected a field mismatch, got {error:?}");
    };
    assert_eq!(index, fixture.ledger.size);
    assert_eq!(field, "trace.cause");
    assert_eq!(logged, "\"reworded\"");
    assert_eq!(expected, format!("\"{original_cause}\""));
}

#[test]
fn replay_rejects_invalid_time_batch_kind_and_json() {
    let fixture = LedgerFixture::open_armed(NO_PROBATION);
    let entry = preview_entry(&fixture, build_mint_event(&fixture, 60));
    let header = fixture.build_header(&entry);
    let replay = |header, body: &[u8]| match fixture.member_ledger.clone().replay_entry(
        &fixture.feed,
        header,
        body,
        &mut Vec::new(),
    ) {
        Err(ShardError::Replay(error)) => error,
        other => panic!("expected a replay error, got {other:?}"),
    };
    let earlier_header = LeafHeader { time: Time(header.time.0 - 1), ..header };
    assert_matches!(replay(earlier_header, &entry.to_json()), ReplayError::TimeBeforeClock { .. });
    assert_matches!(replay(header, &Entry { batch: 0, ..entry.clone() }.to_json()), ReplayError::InvalidBatch { .. });
    let wrong_kind_header = LeafHeader { kind: SIGNER_KIND, ..header };
    assert_matches!(replay(wrong_kind_header, &entry.to_json()), ReplayError::KindMismatch { .. });
    assert_matches!(replay(header, b"{}"), ReplayError::MalformedEntry { .. });
}

#[test]
fn expired_capabilities_are_evicted_with_no_grace_period() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    let first_grant = mint_capability(&mut fixture, 10);
    let second_grant = mint_capability(&mut fixture, 10);
    let long_lived_grant = mint_capability(&mut fixture, 3600);
    fixture.now = Time(first_grant.expires.0 - 1);
    fixture.write_event(build_redeem_event(&first_grant, "agent", "before-expiry")).unwrap();
    fixture.now = second_grant.expires;
    let error = fixture.expect_rejection(build_redeem_event(&second_grant, "agent", "at-expiry"));
    assert_eq!(error.kind(), ShardErrorKind::Expired);
    fixture.write_event(Event::Tick {}).unwrap();
    assert_eq!(fixture.ledger.grants.live_count(), 1);

    fixture.now.0 -= 9000;
    for grant in [first_grant, second_grant] {
        let error = fixture.expect_rejection(build_redeem_event(&grant, "agent", "after-clock-rollback"));
        assert_eq!(error.kind(), ShardErrorKind::Expired);
    }
    fixture.write_event(build_redeem_event(&long_lived_grant, "agent", "first")).unwrap();
}
