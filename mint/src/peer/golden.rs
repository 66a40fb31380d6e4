//! Every variant of the postcard messages between replicas.

mod json;

use bytes::Bytes;
use counterfoil_api::ErrorCode;
use counterfoil_log::{CosignedHead, SignedHead};
use counterfoil_shard::{
    ShardErrorKind,
    group::{FreezeReport, Incarnation, Promises, Vote, VoteError},
};
use counterfoil_verify::shard::{Ballot, Custody, FencingToken};

use super::{
    request::{ResponseStatus, ShardResponse},
    wire::{KeyRequest, MemberRequest, PeerEnvelope, PeerInfo, PeerRequest, PeerResponse, RoutingNotice, WireError},
};
use crate::{
    error::ResourceFailure,
    golden::{
        assert_lines, create_chunk, create_hash, create_head, create_key, create_record, round_trip_json,
        round_trip_postcard,
    },
};

const INCARNATION: Incarnation = Incarnation { number: 3, boot_id: 400 };

fn create_vote() -> Vote {
    Vote { member_index: 1, incarnations: vec![INCARNATION, Incarnation { number: 5, boot_id: 600 }] }
}

#[test]
fn envelopes_keep_their_bytes() {
    let epoch = create_hash(b'E');
    let envelopes = [
        PeerEnvelope::Request(1, PeerRequest::GetInfo { epoch: Some(epoch) }),
        PeerEnvelope::Request(2, PeerRequest::Member(epoch, MemberRequest::CommitNonces)),
        PeerEnvelope::Request(3, PeerRequest::Key(KeyRequest::DkgFinish { session: create_hash(b'S') })),
        PeerEnvelope::Request(4, PeerRequest::Forward { epoch, json: Bytes::from_static(b"json"), timeout_ms: 1500 }),
        PeerEnvelope::Response(5, Ok(PeerResponse::Done)),
        PeerEnvelope::Response(6, Err(WireError::Timeout)),
        PeerEnvelope::Notice(RoutingNotice::Minting { epoch, token: FencingToken(7) }),
        PeerEnvelope::Notice(RoutingNotice::Frozen { epoch }),
    ];
    assert_lines("envelopes.txt", &envelopes.map(round_trip_postcard));
}

#[test]
fn member_requests_keep_their_bytes() {
    let key = create_key("feed");
    let cosigned =
        CosignedHead { signed_head: SignedHead::sign(&key, create_head(4)), cosignatures: vec![key.cosign("text", 9)] };
    let requests = [
        MemberRequest::CatchUp(INCARNATION),
        MemberRequest::Cosign {
            proposer: create_vote(),
            signed_head: SignedHead::sign(&key, create_head(3)),
            chunk: Some(create_chunk()),
            cosignatures: Some(cosigned),
        },
        MemberRequest::Freeze { authority: create_record(), ballot: Ballot { round: 7, boot_id: 8 } },
        MemberRequest::Endorse { record: create_record(), ballot: Ballot { round: 9, boot_id: 10 } },
        MemberRequest::CommitNonces,
        MemberRequest::SignShare {
            base: create_head(5),
            frames: Bytes::from_static(b"frames"),
            package: Bytes::from_static(b"package"),
        },
    ];
    assert_lines("member-calls.txt", &requests.map(round_trip_postcard));
}

#[test]
fn key_requests_keep_their_bytes() {
    let session = create_hash(b'S');
    let requests = [
        KeyRequest::CreateKey { shard: "main".into(), custody: Custody::File },
        KeyRequest::CreateKey { shard: "main".into(), custody: Custody::Pkcs11("label".into()) },
        KeyRequest::CreateKey { shard: "main".into(), custody: Custody::Frost },
        KeyRequest::FetchKey { shard: "main".into(), public_key: "public".into() },
        KeyRequest::DkgBegin { session, group: vec![create_key("member").cosignature_verifier()], threshold: 2 },
        KeyRequest::DkgDeal { session, packages: [(3, Bytes::from_static(b"package"))].into() },
        KeyRequest::DkgFinish { session },
        KeyRequest::DkgShare { session, transcript: create_hash(b'T'), share: b"share".to_vec().into() },
    ];
    assert_lines("key-calls.txt", &requests.map(round_trip_postcard));
}

#[test]
fn responses_keep_their_bytes() {
    let key = create_key("member");
    let endorsed = Some((Ballot { round: 9, boot_id: 10 }, create_record()));
    let responses = [
        PeerResponse::Done,
        PeerResponse::Info(PeerInfo { boot_id: 400, has_etcd: true, can_vote: false, link_count: 2 }),
        PeerResponse::Promises(Promises {
            incarnations: vec![INCARNATION],
            heads: [create_head(1), create_head(2)].into(),
            freeze_ballot: Some(Ballot { round: 7, boot_id: 8 }),
            endorsed: endorsed.clone(),
        }),
        PeerResponse::Voted(create_vote(), key.cosign("text", 9)),
        PeerResponse::Frozen {
            report: FreezeReport { vote: create_vote(), heads: [create_head(3)].into(), endorsed },
            has_undrained_outbox: true,
        },
        PeerResponse::PublicKey(key.verifier().clone()),
        PeerResponse::SecretKey(String::from("secret").into()),
        PeerResponse::FrostPackage(Bytes::from_static(b"package")),
        PeerResponse::SignatureShare(Bytes::from_static(b"share"), Bytes::from_static(b"commitment")),
        PeerResponse::Forwarded(ShardResponse { status: ResponseStatus::Created, json: Bytes::from_static(b"json") }),
    ];
    assert_lines("responses.txt", &responses.map(round_trip_postcard));
}

#[test]
fn error_responses_keep_their_bytes() {
    let errors = [
        WireError::VoteRejected(VoteError::CatchingUp),
        WireError::VoteRejected(VoteError::Superseded),
        WireError::VoteRejected(VoteError::ProposerSuperseded(INCARNATION)),
        WireError::VoteRejected(VoteError::Frozen),
        WireError::VoteRejected(VoteError::DivergentHistory),
        WireError::VoteRejected(VoteError::HigherBallot(Ballot { round: 7, boot_id: 8 })),
        WireError::Behind(9),
        WireError::NotLeader,
        WireError::Rejected { kind: ShardErrorKind::Frozen, detail: "detail".into() },
        WireError::Timeout,
    ];
    assert_lines("error-responses.txt", &errors.map(round_trip_postcard));
}

#[test]
fn resource_failures_of_format_level_2_keep_their_bytes() {
    let failures =
        [ResourceFailure::Corruption, ResourceFailure::Storage, ResourceFailure::KeyStore, ResourceFailure::Etcd];
    let errors = failures.map(|failure| WireError::ResourceFailed { failure, detail: "detail".into() });
    assert_lines("resource-failures.txt", &errors.map(round_trip_postcard));
}

/// Each line has a code's postcard bytes, its JSON between peers, its text in decisions, and whether it is logged.
#[test]
fn error_codes_keep_their_encodings() {
    let codes = [
        ShardErrorKind::Spent,
        ShardErrorKind::Expired,
        ShardErrorKind::OtherRequest,
        ShardErrorKind::OtherHolder,
        ShardErrorKind::WrongShard,
        ShardErrorKind::StaleEpoch,
        ShardErrorKind::StaleToken,
        ShardErrorKind::UnknownCapability,
        ShardErrorKind::Frozen,
        ShardErrorKind::Contested,
        ShardErrorKind::NoMajority,
        ShardErrorKind::Stopped,
        ShardErrorKind::Overloaded,
        ShardErrorKind::Throttled,
        ShardErrorKind::NotAdmitted,
        ShardErrorKind::Refused,
        ShardErrorKind::Shadowed,
        ShardErrorKind::Blocked,
        ShardErrorKind::Forbidden,
        ShardErrorKind::NotFound,
        ShardErrorKind::InvalidRequest,
    ];
    let lines = codes.map(|code| {
        let binary = round_trip_postcard(code);
        let json = round_trip_json(code);
        format!("{binary} {json} {} {}", ErrorCode::from(code), code.is_logged_as_decision())
    });
    assert_lines("error-codes.txt", &lines);
}
