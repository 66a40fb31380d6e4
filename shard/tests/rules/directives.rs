//! Owner directives, purposes' keys, and the size of the state that they can create.

use std::assert_matches;

use counterfoil_shard::{
    DirectiveError, ShardError,
    entry::Event,
    signer::{
        ApplyError, MAX_PENDING_REQUESTS, SignPayload, Signer, SigningOutcome,
        transitions::{PurposeState, RequesterState},
    },
};
use counterfoil_verify::{
    Head, receipt,
    shard::{DirectiveAction, Mode},
    text,
};
use serde_json::json;

use crate::fixture::{
    LedgerFixture, NO_PROBATION, OWNERS, PURPOSE_LINES, PURPOSES, RELEASED, build_capability_payload,
    build_digest_payload, build_mac_payload, build_mode_action, build_request_event, format_trace,
};

#[test]
fn kill_needs_one_owner_stops_next_signature_and_lifts_only_to_shadow() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    let unsent_id = fixture.assert_request_trace("digest", build_digest_payload(), RELEASED);
    let in_flight_request = fixture.build_sign_request("agent", "digest", build_digest_payload());
    let result = fixture.write_event(build_request_event(&in_flight_request, None));
    assert_matches!(result, Err(ApplyError::SignatureRequired(_)));

    let kill_action = DirectiveAction::Kill { purpose: "digest".into() };
    let non_owner_kill = fixture.build_directive(kill_action.clone(), &["agent"]);
    assert_matches!(fixture.write_directive(&non_owner_kill), Err(DirectiveError::Unauthorized(_)));
    // Another directive that is applied first does not invalidate a kill.
    let kill = fixture.build_directive(kill_action, &["bo"]);
    fixture.set_mode("mac", Mode::Shadow).unwrap();
    fixture.write_directive(&kill).unwrap();

    let entry = fixture.write_event(build_request_event(&in_flight_request, Some(SigningOutcome::Signed))).unwrap();
    assert_eq!(format_trace(&entry.trace.unwrap()), "received admitted refused: sign-armed");
    assert_eq!(fixture.deliver_signature(unsent_id), "refused: sign-armed");
    assert_matches!(fixture.set_mode("digest", Mode::Armed), Err(DirectiveError::PurposeKilled { .. }));

    let lift_action = DirectiveAction::LiftKill { purpose: "digest".into() };
    let one_owner_lift = fixture.build_directive(lift_action.clone(), &["bo"]);
    assert_matches!(fixture.write_directive(&one_owner_lift), Err(DirectiveError::Unauthorized(_)));
    fixture.apply_action(lift_action).unwrap();
    assert_eq!(fixture.ledger.signer.purposes["digest"].state, PurposeState::Shadow);

    // Neither a kill nor a mode change can be replayed from the log.
    assert_matches!(fixture.write_directive(&kill), Err(DirectiveError::Outdated { .. }));
    let arm = fixture.build_directive(build_mode_action("digest", Mode::Armed), &OWNERS);
    fixture.write_directive(&arm).unwrap();
    fixture.set_mode("digest", Mode::Shadow).unwrap();
    assert_matches!(fixture.write_directive(&arm), Err(DirectiveError::Outdated { .. }));
}

#[test]
fn money_purpose_is_armed_only_with_owner_approval() {
    let unapproved_lines = format!("{PURPOSE_LINES}purpose.pay.kind = \"digest\"\npurpose.pay.money = true\n");
    let approved_lines = format!("{unapproved_lines}purpose.pay.go = \"Agreed on 2 January.\"");
    let mut fixture = LedgerFixture::open_armed("");
    fixture.set_register(&unapproved_lines, &["agent"], &["pay"]).unwrap();
    assert_matches!(fixture.set_mode("pay", Mode::Armed), Err(DirectiveError::MissingOwnerApproval { .. }));
    fixture.assert_request_trace("pay", build_digest_payload(), "received admitted refused: sign-armed");

    fixture.set_register(&approved_lines, &["agent"], &["pay"]).unwrap();
    fixture.set_mode("pay", Mode::Armed).unwrap();
    let result = fixture.set_register(&unapproved_lines, &["agent"], &["pay"]);
    assert_matches!(result, Err(DirectiveError::PurposeArmed { .. }));
}

#[test]
fn purpose_key_never_signs_for_another_purpose() {
    let mut fixture = LedgerFixture::open_armed(NO_PROBATION);
    // In the order of `PURPOSES`.
    let payloads = [
        build_capability_payload("agent", 1),
        build_digest_payload(),
        build_mac_payload(),
        SignPayload::Checkpoint { head: Head::empty(), old_size: 0, proof: vec![] },
    ];
    for (purpose, matching_payload) in PURPOSES.iter().zip(&payloads) {
        for payload in payloads.iter().filter(|payload| *payload != matching_payload) {
            fixture.assert_request_trace(purpose, payload.clone(), "received admitted refused: sign-kind");
        }
    }

    let build_pin = |purpose: &str, key: &str| Event::PinKey { purpose: purpose.into(), key: key.into() };
    let shard_key = format!("ed25519:{}", text::encode_base64(fixture.feed.key.public_bytes()));
    fixture.write_event(build_pin("digest", "ed25519:one")).unwrap();
    assert_matches!(fixture.expect_rejection(build_pin("log", "ed25519:one")), ShardError::KeyInUse { .. });
    assert_matches!(fixture.expect_rejection(build_pin("log", &shard_key)), ShardError::KeyInUse { .. });
    assert_matches!(fixture.expect_rejection(build_pin("digest", "ed25519:two")), ShardError::KeyNotPinnable { .. });

    // A former key stays reserved for its purpose.
    let build_lines =
        |label| format!("{PURPOSE_LINES}{NO_PROBATION}purpose.pay = {{ kind = \"digest\", key = \"pkcs11:{label}\" }}");
    fixture.set_register(&build_lines("old"), &["agent"], &[]).unwrap();
    fixture.write_event(build_pin("pay", "ed25519:old")).unwrap();
    fixture.set_register(&build_lines("new"), &["agent"], &[]).unwrap();
    assert_matches!(fixture.expect_rejection(build_pin("log", "ed25519:old")), ShardError::KeyInUse { .. });
    fixture.write_event(build_pin("pay", "ed25519:old")).unwrap();

    fixture.set_register(PURPOSE_LINES, &["agent"], &["mac"]).unwrap();
    fixture.assert_request_trace("digest", build_digest_payload(), "received admitted refused: sign-purpose");
}

#[test]
fn purposes_and_requesters_removed_from_register_are_permanently_retired() {
    let mut fixture = LedgerFixture::open_armed("");
    let lines_without_mac = PURPOSE_LINES.replace("purpose.mac.kind = \"mac\"\n", "");
    let result = fixture.set_register(&lines_without_mac, &["agent"], &[]);
    assert_matches!(result, Err(DirectiveError::PurposeArmed { .. }));

    fixture.set_mode("mac", Mode::Shadow).unwrap();
    fixture.set_register(&lines_without_mac, &["other"], &[]).unwrap();
    assert_eq!(fixture.ledger.signer.requesters["agent"].state, RequesterState::Retired);
    assert_eq!(fixture.ledger.signer.purposes["mac"].state, PurposeState::Retired);

    let result = fixture.set_register(PURPOSE_LINES, &["other"], &[]);
    assert_matches!(result, Err(DirectiveError::PurposeRetired { .. }));
    let result = fixture.set_register(&lines_without_mac, &["agent"], &[]);
    assert_matches!(result, Err(DirectiveError::RequesterRetired { .. }));
}

/// Builds the state through its stored JSON, with every table and list at its limit.
#[test]
fn largest_signer_state_fits_in_open_entry() {
    const TIME: &str = "2027-01-02T00:00:00Z";
    /// Space for the entry's fields other than its event.
    const ENTRY_OVERHEAD_BYTES: usize = 1024;
    let build_name = |number: usize| format!("{number:064}");
    let mut signer = serde_json::to_value(&LedgerFixture::open_armed("").ledger.signer).unwrap();

    let mut requester = signer["requesters"]["agent"].clone();
    requester["cleared"] = vec![u32::MAX; 64].into();
    requester["last_rule_refusal"] = TIME.into();
    let mut purpose = signer["vaults"]["log"].clone();
    purpose["former_keys"] = vec![u64::MAX; 32].into();
    purpose["destinations"] = vec![u64::MAX; 128].into();
    purpose["key"] = "k".repeat(300).into();
    let pending = json!({
        "requester": build_name(0), "purpose": build_name(0), "state": "delivered", "received": TIME, "request": null,
        "is_released": false, "sends": 1, "sent_at": TIME,
    });
    for (field, count, value) in [
        ("requesters", 256, requester),
        ("vaults", 64, purpose),
        ("open", MAX_PENDING_REQUESTS, pending),
        ("policies", 64, build_name(0).into()),
    ] {
        signer[field] = (0..count).map(|number| (build_name(number), value.clone())).collect();
    }
    signer["register"] =
        format!("format = 'counterfoil/register/v1'#{}{}", "\\".repeat(16_384), "x".repeat(49_000)).into();

    let state = serde_json::from_value::<Signer>(signer).unwrap().into_handover_json(false);
    let event_size = serde_json::to_vec(&Event::Open { minter: build_name(0), state: Some(state) }).unwrap().len();
    assert!(event_size + ENTRY_OVERHEAD_BYTES < receipt::MAX_BYTES, "the event is {event_size} bytes");
}
