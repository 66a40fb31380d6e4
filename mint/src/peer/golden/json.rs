//! The JSON that a replica forwards to a shard's minter, and that the minter returns.

use counterfoil_api::{
    InboxResponse, MintResponse, PendingRequestStatus, PurposeStatus, RedeemResponse, RequesterStatus, SignerStatus,
    TraceResponse, TraceStep,
};
use counterfoil_shard::{
    ShardErrorKind,
    signer::{
        Ack, PurposeKind, SignPayload, SignRequest,
        transitions::{PurposeState, RequestState, RequesterState},
    },
};
use counterfoil_verify::{
    leaf::Time,
    shard::{EpochNumber, FencingToken, Grant, Redemption},
};

use crate::{
    golden::{assert_lines, create_hash, create_key, create_record, round_trip_json},
    peer::request::{ProbeResponse, ShardRequest},
};

fn create_sign_request() -> SignRequest {
    SignRequest {
        shard: "main".into(),
        requester: "agent".into(),
        purpose: "release".into(),
        time: Time(1000),
        nonce: "00ff".into(),
        destination: Some("account-7".into()),
        payload: SignPayload::Digest(create_hash(1)),
        signature: "c2ln".into(),
    }
}

fn create_grant() -> Grant {
    Grant {
        shard: "main".into(),
        epoch: EpochNumber(2),
        record: create_hash(2),
        token: FencingToken(3),
        nonce: create_hash(3),
        request: create_hash(4),
        holder: create_key("holder").verifier().clone(),
        expires: Time(2000),
    }
}

fn create_signer_status() -> SignerStatus {
    let purposes =
        [PurposeKind::Capability, PurposeKind::Checkpoint, PurposeKind::Digest, PurposeKind::Mac].map(|kind| {
            PurposeStatus {
                name: "release".into(),
                kind: Some(kind),
                mode: PurposeState::Armed,
                key: Some("ed25519:a2V5".into()),
                origin: Some("example.com/log".into()),
                size: Some(2),
                alarm: Some(create_hash(1)),
            }
        });
    let requester =
        RequesterStatus { name: "agent".into(), state: RequesterState::Active, locked_until: Some(Time(2000)) };
    let open_request = PendingRequestStatus {
        id: create_hash(2),
        requester: "agent".into(),
        purpose: "release".into(),
        state: RequestState::Held,
        received: Time(3000),
        request: Some(create_sign_request()),
    };
    SignerStatus {
        register: "text".into(),
        directives: 1,
        purposes: purposes.into(),
        requesters: vec![requester],
        open: vec![open_request],
        policies: [("broker".into(), create_hash(3))].into(),
        live: 3,
        ended: [(RequestState::Acked, 4)].into(),
        throttled: [("replay".into(), 5)].into(),
    }
}

#[test]
fn forwarded_requests_keep_their_json() {
    let redemption = Redemption {
        grant: create_grant(),
        request: create_hash(5),
        attempt: "attempt-1".into(),
        signature: "c2ln".into(),
    };
    let ack =
        Ack { shard: "main".into(), requester: "agent".into(), request: create_hash(6), signature: "c2ln".into() };
    let requests = [
        ShardRequest::Mint(create_sign_request()),
        ShardRequest::Redeem(redemption),
        ShardRequest::Sign(create_sign_request()),
        ShardRequest::Ack(ack),
        ShardRequest::Inbox("agent".into()),
        ShardRequest::Directive(create_record()),
        ShardRequest::SignerStatus,
        ShardRequest::Probe("body".into()),
    ];
    assert_lines("forwarded-requests.jsonl", &requests.map(round_trip_json));
}

#[test]
fn forwarded_responses_keep_their_json() {
    let trace = TraceResponse {
        id: create_hash(1),
        shard: "main".into(),
        requester: "agent".into(),
        purpose: "release".into(),
        state: RequestState::Refused,
        steps: vec![TraceStep { state: RequestState::Received, time: Time(1000), entry: create_hash(2) }],
        guard: Some("sign-kind".into()),
        cause: Some("cause text".into()),
        remedy: Some("remedy text".into()),
        signature: Some("c2ln".into()),
        capability: Some("proof text".into()),
    };
    let probe_result = ProbeResponse {
        first_batch: create_hash(1),
        rejection: Some(ShardErrorKind::StaleEpoch),
        ledger_hash_before: create_hash(2),
        ledger_hash_after: create_hash(3),
    };
    let lines = [
        round_trip_json(MintResponse { capability: "proof text".into(), grant: create_grant() }),
        round_trip_json(RedeemResponse { proof: "proof text".into(), repeat: true }),
        round_trip_json(InboxResponse { results: vec![trace] }),
        round_trip_json(create_signer_status()),
        round_trip_json(probe_result),
    ];
    assert_lines("forwarded-responses.jsonl", &lines);
}
