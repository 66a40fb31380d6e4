//! The ledger's stored formats, checked against data that release 0.1.0 wrote.
//!
//! Replay recomputes each entry's trace and compares it with the stored one, and epoch records hash the signer's
//! JSON. A failure here means that existing shards would stop: change the code, never the files in `golden/`.
//!
//! The feed of epoch 1 has a group of three. The feed of epoch 2 has a group of one, and starts from the hand-over of
//! epoch 1. Together they hold every event, directive, request state, guard name and trace cause.

use std::path::Path;

use counterfoil_shard::{
    entry::Entry,
    ledger::Ledger,
    signer::{Ack, SignPayload, SignRequest, Signer, transitions::RequestState},
};
use counterfoil_verify::{
    Hash, Head, SigningKey, VerifierKey,
    leaf::{LeafHeader, Time},
    record::Record,
    roster::Roster,
    shard::{EpochNumber, FencingToken, Grant, Redemption},
};
use serde::Deserialize;
use serde_json::value::RawValue;
use strum::VariantArray;

/// Each feed's file stem, and the hash of the ledger after its last entry.
const FEEDS: [(&str, &str); 2] = [
    ("epoch-1", "6b237342d5e65f5ad3f3a6670aef9c3a35f7d7731fe194c195819b2d1518b5a1"),
    ("epoch-2", "465be140de738792808fff2e627a50f7643edfb501948a38920a46a5c7d2a6c5"),
];

/// One line of a feed file.
#[derive(Deserialize)]
struct FeedLine {
    kind: String,
    time: Time,
    body: Box<RawValue>,
}

fn read_bytes(file_name: &str) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(file_name);
    std::fs::read(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

fn read_text(file_name: &str) -> String {
    String::from_utf8(read_bytes(file_name)).unwrap()
}

fn read_record(stem: &str) -> Record {
    read_text(&format!("{stem}.record")).parse().unwrap()
}

fn read_feed(stem: &str) -> Vec<FeedLine> {
    read_text(&format!("{stem}.jsonl")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Replays a feed as a group member does, and verifies its requesters' and holders' signatures.
fn replay_feed(stem: &str) -> Ledger {
    let record = read_record(stem);
    let roster = Roster::from_chain(&[read_record("owners"), record.clone()]).unwrap();
    let feed = roster.get_epoch_feed_by_record(&record.id()).unwrap();
    let mut ledger = Ledger::default();
    for (index, line) in read_feed(stem).iter().enumerate() {
        let header = LeafHeader { kind: &line.kind, time: line.time, writer: "counterfoil" };
        let mut messages = Vec::new();
        if let Err(error) = ledger.replay_entry(feed, header, line.body.get().as_bytes(), &mut messages) {
            panic!("entry {index} of {stem} does not replay: {error}\n{}", line.body);
        }
        for message in messages {
            assert!(
                message.is_valid(),
                "the signature in entry {index} of {stem} does not cover {:?}",
                message.message
            );
        }
    }
    ledger
}

fn create_public_key() -> VerifierKey {
    SigningKey::from_seed("holder", &[1; 32]).unwrap().verifier().clone()
}

#[test]
fn released_feeds_replay_to_the_same_state_hash() {
    for (stem, expected_hash) in FEEDS {
        assert_eq!(replay_feed(stem).compute_hash().to_string(), expected_hash, "{stem}");
    }
}

#[test]
fn released_entries_encode_to_the_same_bytes() {
    for line in FEEDS.iter().flat_map(|(stem, _)| read_feed(stem)) {
        let entry: Entry = serde_json::from_str(line.body.get()).unwrap();
        assert_eq!(String::from_utf8(entry.to_json()).unwrap(), line.body.get());
    }
}

#[test]
fn released_feeds_enter_every_request_state() {
    let lines = FEEDS.iter().flat_map(|(stem, _)| read_feed(stem));
    let traces = lines.filter_map(|line| serde_json::from_str::<Entry>(line.body.get()).unwrap().trace);
    let entered_states: Vec<_> = traces.flat_map(|trace| trace.steps).collect();
    for state in RequestState::VARIANTS {
        assert!(entered_states.contains(state), "no trace enters the state {state}");
    }
}

#[test]
fn released_snapshots_decode_and_encode_to_the_same_bytes() {
    for (stem, expected_hash) in FEEDS {
        let snapshot = read_bytes(&format!("{stem}.snapshot"));
        let decoded: Ledger = postcard::from_bytes(&snapshot).unwrap();
        assert_eq!(decoded.compute_hash().to_string(), expected_hash, "{stem}");
        assert!(postcard::to_vec(&replay_feed(stem)).unwrap() == snapshot, "the snapshot of {stem} differs");
    }
}

#[test]
fn handover_has_the_hash_in_the_next_epoch_record() {
    let handover = replay_feed("epoch-1").signer.into_handover_json(true);
    assert_eq!(Some(Hash::digest(handover)), read_record("epoch-2").epoch().unwrap().state);
}

/// No field in `signer.json` has its default value.
#[test]
fn signer_state_and_handover_keep_their_json() {
    let json = read_text("signer.json");
    let signer: Signer = serde_json::from_str(&json).unwrap();
    assert_eq!(serde_json::to_string(&signer).unwrap(), json.trim_end());
    assert_eq!(signer.clone().into_handover_json(false), read_text("handover.json").trim_end());
    assert_eq!(signer.into_handover_json(true), read_text("handover-forced.json").trim_end());
}

#[test]
fn requesters_sign_the_released_texts() {
    let [first, second, third] = [1, 2, 3].map(|byte| Hash([byte; 32]));
    let holder = create_public_key();
    let payloads = [
        (
            SignPayload::Capability { request: first, holder: holder.clone(), ttl_seconds: 60 },
            format!("capability {first} {holder} 60"),
        ),
        (
            SignPayload::Checkpoint { head: Head { size: 5, root: first }, old_size: 4, proof: vec![second, third] },
            format!("checkpoint 5 {first} 4 {second} {third}"),
        ),
        (SignPayload::Digest(first), format!("digest {first}")),
        (SignPayload::Mac("bWFj".into()), "mac bWFj".into()),
    ];
    for (payload, payload_line) in payloads {
        for destination in [None, Some("account-7")] {
            let request = SignRequest {
                shard: "main".into(),
                requester: "agent".into(),
                purpose: "release".into(),
                time: Time(1234),
                nonce: "00ff".into(),
                destination: destination.map(Into::into),
                payload: payload.clone(),
                signature: "c2ln".into(),
            };
            let destination_line = destination.unwrap_or_default();
            let expected =
                format!("counterfoil/sign/v1\nmain\nagent\nrelease\n1234\n00ff\n{destination_line}\n{payload_line}\n");
            assert_eq!(request.to_signed_text(), expected);
            assert_eq!(request.id(), Hash::digest(expected));
        }
    }
    let ack = Ack { shard: "main".into(), requester: "agent".into(), request: first, signature: "c2ln".into() };
    assert_eq!(ack.to_signed_text(), format!("counterfoil/ack/v1\n{first}\n"));
}

#[test]
fn holders_sign_the_released_text() {
    let [record, nonce, request, presented] = [1, 2, 3, 4].map(|byte| Hash([byte; 32]));
    let holder = create_public_key();
    let grant_id =
        Hash::digest(format!("counterfoil/grant/v1\nmain\n5\n{record}\n6\n{nonce}\n{request}\n{holder}\n1234\n"));
    let grant = Grant {
        shard: "main".into(),
        epoch: EpochNumber(5),
        record,
        token: FencingToken(6),
        nonce,
        request,
        holder,
        expires: Time(1234),
    };
    let redemption = Redemption { grant, request: presented, attempt: "attempt-1".into(), signature: "c2ln".into() };
    assert_eq!(redemption.to_signed_text(), format!("counterfoil/redeem/v1\n{grant_id}\n{presented}\nattempt-1\n"));
}

#[test]
fn purpose_keys_sign_the_released_messages() {
    let root = Hash([1; 32]);
    let checkpoint = SignPayload::Checkpoint { head: Head { size: 5, root }, old_size: 4, proof: Vec::new() };
    let expected_checkpoint = format!("example.com/log\n5\n{}\n", root.to_base64());
    assert_eq!(checkpoint.to_signing_input("example.com/log"), expected_checkpoint.as_bytes());
    assert_eq!(SignPayload::Digest(root).to_signing_input(""), root.0);
    assert_eq!(SignPayload::Mac("bWFj".into()).to_signing_input(""), b"mac");
}
