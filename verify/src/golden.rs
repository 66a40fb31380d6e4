//! Golden tests for the formats that are signed, hashed or stored. Released versions read the bytes in `tests/golden`,
//! so a failure here is a compatibility break: fix the code, not the file.

use std::{fmt::Debug, fs, path::Path};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Checkpoint, Hash, Head, Proof, SignedCheckpoint, SigningKey, VerifierKey, bundle, dsse,
    fork::{self, Fork},
    leaf::{self, LeafHeader, Time},
    proof::ProofExtra,
    query::Query,
    record::{Change, OwnerCommand, Placements, Record, ReplicaKeys, Retirement, Role},
    shard::{
        self, Ballot, Custody, DirectiveAction, Epoch, EpochMember, EpochNumber, Fence, FencingToken, Grant, Mode,
        Redemption, Thresholds,
    },
    witness,
};

const TIME: Time = Time(1_800_000_000_123);
const EXPIRY_TIME: Time = Time(1_800_000_600_456);

/// Asserts that `actual` equals the content of `tests/golden/{file_name}`, and returns that content.
#[track_caller]
pub(crate) fn assert_golden(file_name: &str, actual: &str) -> String {
    let expected = read_golden(file_name);
    assert!(actual == expected, "tests/golden/{file_name} differs from the encoded value {actual:?}");
    expected
}

fn read_golden(file_name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(file_name);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// Asserts that `value` encodes to the golden file, and that the file decodes to `value`.
#[track_caller]
fn assert_golden_json<T: Serialize + DeserializeOwned + Debug>(file_name: &str, value: &T) {
    let golden = assert_golden(file_name, &(serde_json::to_string(value).unwrap() + "\n"));
    let decoded: T = serde_json::from_str(&golden).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{value:?}"));
}

/// Asserts that the golden file holds one signed record for each of `changes`, with a line of `---` between records.
#[track_caller]
fn assert_golden_records(file_name: &str, changes: impl IntoIterator<Item = Change>) {
    let changes = Vec::from_iter(changes);
    let encoded = Vec::from_iter(changes.iter().map(|change| sign_record(change.clone()).to_string()));
    let golden = assert_golden(file_name, &encoded.join("---\n"));
    for (text, change) in golden.split("---\n").zip(&changes) {
        let decoded: Record = text.parse().unwrap();
        assert_eq!(decoded.change(), change);
        assert_eq!(decoded.time(), TIME);
    }
}

fn build_hash(byte: u8) -> Hash {
    Hash([byte; 32])
}

fn build_signing_key(seed: u8) -> SigningKey {
    SigningKey::from_seed(&format!("key-{seed}"), &[seed; 32]).unwrap()
}

fn build_public_key(seed: u8) -> VerifierKey {
    build_signing_key(seed).verifier().clone()
}

fn build_witness_key(seed: u8) -> VerifierKey {
    build_signing_key(seed).cosignature_verifier()
}

fn sign_record(change: Change) -> Record {
    Record::new(TIME, change).signed_with(&build_signing_key(1))
}

fn build_record(byte: u8) -> Record {
    sign_record(Change::Activate { epoch: build_hash(byte), ballot: Ballot { round: 1, boot_id: 2 } })
}

fn build_checkpoint(size: u8) -> Checkpoint {
    Checkpoint { origin: format!("origin-{size}"), head: Head { size: size.into(), root: build_hash(size) } }
}

fn sign_checkpoint(size: u8) -> SignedCheckpoint {
    let Checkpoint { origin, head } = build_checkpoint(size);
    let text = head.to_checkpoint_text(&origin);
    let signatures = vec![build_signing_key(2).sign(&text), build_signing_key(3).cosign(&text, TIME.as_seconds())];
    SignedCheckpoint::new(&origin, head, signatures)
}

fn build_replica_keys() -> ReplicaKeys {
    ReplicaKeys { replica: build_public_key(4), witness: build_witness_key(5) }
}

fn wrap_command(command: OwnerCommand) -> Change {
    Change::Command { owner_record: build_hash(6), command }
}

fn build_query(parameters: &[(&str, &str)]) -> Query {
    let mut query = Query::default();
    for (name, value) in parameters {
        query.add_filter(name, value, TIME).unwrap();
    }
    query
}

/// `Change::Command` and `Change::Directive` have a test for each of their payloads.
#[test]
fn change_variants_match_golden() {
    let changes = [
        Change::Owners {
            previous: vec![build_hash(1), build_hash(2)],
            owners: vec![build_public_key(2), build_public_key(3)],
            recovery: Some(build_public_key(4)),
            retained_commands: vec![build_hash(3)],
        },
        Change::Owners {
            previous: vec![],
            owners: vec![build_public_key(2)],
            recovery: None,
            retained_commands: vec![],
        },
        Change::Join { invite: build_hash(4), keys: build_replica_keys() },
        Change::OpenFeed { replica: build_public_key(6), feed: build_public_key(7), nonce: build_hash(5) },
        Change::Activate { epoch: build_hash(6), ballot: Ballot { round: 7, boot_id: 8 } },
    ];
    assert_golden_records("changes.txt", changes);
}

#[test]
fn command_variants_match_golden() {
    let retirement = Retirement { key: build_public_key(6), heads: vec![sign_checkpoint(7)] };
    let placements = Placements { checkpoint: build_checkpoint(9), indexes: vec![(1, 2), (4, 8)] };
    let commands = [
        OwnerCommand::Admit { keys: build_replica_keys(), role: Role::Witness, replaces: None },
        OwnerCommand::Admit { keys: build_replica_keys(), role: Role::Writer, replaces: Some(retirement.clone()) },
        OwnerCommand::Invite {
            key: build_public_key(7),
            role: Role::Mirror,
            issuer: build_public_key(8),
            expires: EXPIRY_TIME,
        },
        OwnerCommand::Retire(retirement),
        OwnerCommand::ExternalWitness { key: build_witness_key(9), url: "https://witness.example".into() },
        OwnerCommand::Erase { reason: "retention expired".into(), placements: vec![placements] },
    ];
    assert_golden_records("orders.txt", commands.map(wrap_command));
}

#[test]
fn epoch_records_match_golden() {
    let successor = Epoch {
        shard: "payments".into(),
        epoch: EpochNumber(11),
        token: FencingToken(12),
        previous: Some(build_hash(1)),
        overrules: vec![build_hash(2)],
        forced: true,
        reason: "The leader failed".into(),
        key: build_public_key(2),
        custody: Custody::Pkcs11("token-label".into()),
        fence: Fence::Etcd,
        group: vec![
            EpochMember { name: "alpha".into(), witness: build_witness_key(3), can_mint: true, boot_id: Some(13) },
            EpochMember { name: "beta".into(), witness: build_witness_key(4), can_mint: false, boot_id: None },
        ],
        thresholds: Thresholds { m_code: 1, n_code: 2, m_pol: 3, n_pol: 4 },
        directive_signers: vec![build_public_key(5)],
        cut: vec![build_checkpoint(14)],
        state: Some(build_hash(3)),
        evidence: vec!["checked condition".into()],
        unchecked: vec!["unchecked condition".into()],
    };
    let initial = Epoch {
        previous: None,
        overrules: vec![],
        forced: false,
        custody: Custody::File,
        fence: Fence::Embedded,
        cut: vec![],
        state: None,
        evidence: vec![],
        unchecked: vec![],
        ..successor.clone()
    };
    let threshold = Epoch { custody: Custody::Frost, ..initial.clone() };
    let changes = [successor, initial, threshold].map(|epoch| wrap_command(OwnerCommand::Epoch(Box::new(epoch))));
    assert_golden_records("epochs.txt", changes);
}

#[test]
fn directive_actions_match_golden() {
    let actions = [
        DirectiveAction::Register { text: "[purpose.release]\n".into() },
        DirectiveAction::Mode { purpose: "release".into(), mode: Mode::Shadow },
        DirectiveAction::Mode { purpose: "deploy".into(), mode: Mode::Armed },
        DirectiveAction::Kill { purpose: "refund".into() },
        DirectiveAction::LiftKill { purpose: "export".into() },
        DirectiveAction::Reinstate { requester: "agent".into() },
        DirectiveAction::Release { request: build_hash(1) },
        DirectiveAction::Policy { name: "broker".into(), sha256: build_hash(2) },
        DirectiveAction::Freeze { epoch: build_hash(3) },
    ];
    assert_golden_records(
        "acts.txt",
        actions.map(|action| Change::Directive { shard: "payments".into(), prior_directive_count: 7, action }),
    );
}

#[test]
fn grant_and_redemption_match_golden() {
    let grant = Grant {
        shard: "payments".into(),
        epoch: EpochNumber(2),
        record: build_hash(3),
        token: FencingToken(4),
        nonce: build_hash(5),
        request: build_hash(6),
        holder: build_public_key(7),
        expires: EXPIRY_TIME,
    };
    let redemption = Redemption::new(&build_signing_key(7), grant, build_hash(8), "attempt-9");
    assert_golden_json("redemption.json", &redemption);
    assert_golden("redemption-signed-text.txt", &redemption.to_signed_text());
}

#[test]
fn shard_origin_matches_golden() {
    let expected = "counterfoil/shard:payments/abababababababababababababababab";
    assert_eq!(shard::derive_epoch_origin("payments", &build_hash(0xab)), expected);
    assert!(shard::is_epoch_origin(expected));
}

#[test]
fn leaves_of_every_kind_match_golden() {
    let kinds = [leaf::RECEIPT_KIND, leaf::DECISION_KIND, shard::MINT_KIND, shard::REDEMPTION_KIND, shard::SIGNER_KIND];
    let headers = kinds.map(|kind| LeafHeader { kind, time: TIME, writer: "ci" });
    let commitment = leaf::compute_commitment(&[1; 16], br#"{"order":2}"#);
    let leaves =
        headers.map(|header| String::from_utf8(leaf::encode_leaf(header.encode().as_bytes(), &commitment)).unwrap());
    let golden = assert_golden("leaves.jsonl", &(leaves.join("\n") + "\n"));
    for (line, header) in golden.lines().zip(headers) {
        let (encoded_header, decoded_commitment) = leaf::split_leaf(line.as_bytes()).unwrap();
        assert_eq!(LeafHeader::decode(encoded_header).unwrap(), header);
        assert_eq!(decoded_commitment, commitment);
    }
}

#[test]
fn proof_and_extra_match_golden() {
    let with_body = ProofExtra {
        leaf: b"leaf",
        salt: [0xa1; 16],
        records: vec![build_record(2), build_record(3)],
        body: Some(b"{}"),
    };
    let without_body = ProofExtra { body: None, records: vec![], ..with_body.clone() };
    for (file_name, extra) in [("with-body.tlog-proof", with_body), ("without-body.tlog-proof", without_body)] {
        let proof = Proof {
            extra: Some(extra.encode()),
            index: 4,
            path: vec![build_hash(5), build_hash(6)],
            checkpoint: sign_checkpoint(7),
        };
        let decoded: Proof = assert_golden(file_name, &proof.to_string()).parse().unwrap();
        assert_eq!(decoded, proof);
        assert_eq!(ProofExtra::from_proof(&decoded).unwrap(), extra);
    }
}

#[test]
fn bundle_lines_match_golden() {
    let header = bundle::BundleHeader {
        format: bundle::FORMAT.into(),
        at: TIME,
        query: build_query(&[("where", "actor=agent")]),
        anchor: Some(r#"{"refs":[]}"#.into()),
        checkpoints: vec![sign_checkpoint(1)],
        records: vec![build_record(2)],
    };
    let matched = bundle::BundleMatch {
        id: build_hash(3),
        receipt: r#"{"actor":"agent"}"#.into(),
        leaf: "leaf".into(),
        salt: [0xa4; 16],
        checkpoint: 5,
        index: 6,
        path: vec![build_hash(7)],
    };
    assert_golden_json("bundle-header.json", &header);
    assert_golden_json("bundle-match.json", &matched);
    assert_golden_json("bundle-end.json", &bundle::BundleTrailer { receipts: 8 });
}

#[test]
fn query_parameters_match_golden() {
    let id = build_hash(1).to_string();
    let queries = vec![
        build_query(&[
            ("where", "actor=agent"),
            ("where", "path^=/etc"),
            ("where", "amount>=1.5"),
            ("where", "amount<9"),
            ("where", "due<=2027-01-02T08:00:00Z"),
            ("where", "due>2026-01-02T08:00:00Z"),
            ("text", "Refund"),
            ("writer", "ci"),
            ("kind", "decision"),
            ("from", "24h"),
            ("to", "2027-02-01"),
            ("id", &id),
        ]),
        build_query(&[("refs", &id), ("older_than", "2027-02-01")]),
        build_query(&[("refs_of", &id)]),
        build_query(&[("related", &id)]),
    ];
    assert_golden_json("queries.json", &queries);
}

#[test]
fn fork_evidence_matches_golden() {
    let evidence = Fork {
        format: fork::FORMAT.into(),
        records: vec![build_record(1)],
        shorter: sign_checkpoint(2),
        longer: sign_checkpoint(3),
        other_root: build_hash(4),
        proof: vec![build_hash(5)],
    };
    assert_golden_json("fork.json", &evidence);
}

#[test]
fn dsse_envelope_matches_golden() {
    let body = br#"{"action":"refund","outcome":"allow","refs":["a"]}"#;
    let envelope = dsse::sign_envelope(body, &build_signing_key(1)).unwrap();
    let golden = assert_golden("dsse-envelope.json", str::from_utf8(&envelope).unwrap());
    let decoded = dsse::UnverifiedEnvelope::parse(golden.as_bytes()).unwrap();
    assert_eq!(decoded.payload, body);
    assert!(decoded.is_signed(|message, signature| build_public_key(1).verify_bytes(message, signature).is_ok()));
}

#[test]
fn witness_request_matches_golden() {
    let request = witness::AddCheckpointRequest {
        old_size: 1,
        proof: vec![build_hash(2), build_hash(3)],
        checkpoint: sign_checkpoint(4),
    };
    let golden = assert_golden("add-checkpoint.txt", &request.to_string());
    assert_eq!(golden.parse::<witness::AddCheckpointRequest>().unwrap(), request);
}
