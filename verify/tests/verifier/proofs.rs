//! Claim T1: one proof and one pinned policy decide the verdict, and every byte of the proof is checked.

use counterfoil_verify::{
    Error, ErrorKind, Hash, Policy, Proof, SignedCheckpoint,
    error::{InclusionError, ParseError, ProofError, RecordError},
    leaf::{self, Time},
    proof::ProofExtra,
    receipt,
    record::{Change, Record, Role},
    shard::{self, Capability},
};

use crate::{
    assert_fails,
    fixture::{
        Cluster, NOW_SECONDS, PROVED_INDEX, Replica, build_body, build_proof, derive_key_from_secret, edit_extra,
        sign_record,
    },
};

/// A policy that was pinned when `founder` was the only replica, and a proof from `joiner`, whose key only the proof's
/// records lead to.
struct ProofFixture {
    founder: Replica,
    joiner: Replica,
    cluster: Cluster,
    policy: Policy,
    proof: Proof,
}

impl ProofFixture {
    fn new() -> Self {
        let [founder, joiner] = ["a", "b"].map(Replica::new);
        let mut cluster = Cluster::new("owner", &[&founder]);
        let policy = cluster.build_policy();
        let (invite, invite_key) = cluster.add_invite("b", &founder, Time(100));
        cluster.add_join(&invite, &joiner, &[&invite_key, &founder.key]);
        let proof = cluster.build_proof(&joiner, &[&founder]);
        Self { founder, joiner, cluster, policy, proof }
    }
}

fn is_valid_proof(policy: &Policy, file_content: &[u8]) -> bool {
    let proof = str::from_utf8(file_content).ok().and_then(|text| text.parse::<Proof>().ok());
    proof.is_some_and(|proof| policy.verify(&proof).is_ok())
}

/// Yields each offset twice, with a copy of `bytes` that has the lowest bit or the letter-case bit flipped there.
fn generate_bit_flips(bytes: &[u8]) -> impl Iterator<Item = (usize, Vec<u8>)> {
    (0..bytes.len()).flat_map(move |offset| {
        [0x01, 0x20].map(|mask| {
            let mut flipped = bytes.to_vec();
            flipped[offset] ^= mask;
            (offset, flipped)
        })
    })
}

#[test]
fn valid_proof_gives_the_body_the_writer_and_the_cosigners() {
    let ProofFixture { joiner, policy, proof, .. } = ProofFixture::new();
    let verified = policy.verify(&proof).unwrap();
    let body = build_body(PROVED_INDEX);
    assert_eq!(verified.body(), Some(body.as_slice()));
    assert_eq!(verified.id(), receipt::id(&body).ok());
    assert_eq!(verified.stamp().kind, leaf::RECEIPT_KIND);
    assert_eq!(verified.stamp().writer, "ci");
    assert_eq!(verified.checkpoint().log_key, *joiner.feed_key.verifier());
    assert_eq!(verified.checkpoint().cosigners[0].time, Some(Time::from_seconds(NOW_SECONDS)));
}

#[test]
fn flipping_any_byte_of_a_proof_fails() {
    let ProofFixture { policy, proof, .. } = ProofFixture::new();
    let file_content = proof.to_string().into_bytes();
    assert!(is_valid_proof(&policy, &file_content));
    for (offset, flipped) in generate_bit_flips(&file_content) {
        assert!(!is_valid_proof(&policy, &flipped), "byte {offset} is not checked");
    }
}

#[test]
fn flipping_any_byte_of_the_extra_data_fails_even_if_the_policy_lists_the_feed() {
    let ProofFixture { founder, cluster, policy, .. } = ProofFixture::new();
    let proof = cluster.build_proof(&founder, &[&founder]);
    assert!(policy.logs().contains(founder.feed_key.verifier()));
    assert!(policy.verify(&proof).is_ok());
    for (offset, flipped) in generate_bit_flips(proof.extra.as_ref().unwrap()) {
        assert!(
            policy.verify(&Proof { extra: Some(flipped), ..proof.clone() }).is_err(),
            "byte {offset} is not checked"
        );
    }
}

#[test]
fn truncated_proof_and_trailing_extra_data_fail() {
    let ProofFixture { policy, proof, .. } = ProofFixture::new();
    let file_content = proof.to_string();
    for length in 0..file_content.trim_end().len() {
        assert!(!is_valid_proof(&policy, &file_content.as_bytes()[..length]), "the first {length} bytes verify");
    }
    for suffix in ["\n", "body 2\n{}\n", "note 2\nhi\n"] {
        let extra = Some([proof.extra.as_deref().unwrap(), suffix.as_bytes()].concat());
        assert_fails!(
            policy.verify(&Proof { extra, ..proof.clone() }),
            Error::Malformed(ParseError::Proof(ProofError::InvalidExtraFields))
        );
    }
}

#[test]
fn valid_proof_of_another_receipt_does_not_bind() {
    let ProofFixture { policy, proof, .. } = ProofFixture::new();
    let verified = policy.verify(&proof).unwrap();
    assert_eq!(verified.bind_receipt(b"{\n \"action\": \"refund\", \"order\": 2.0\n}").ok(), verified.id());
    let other_body = build_body(PROVED_INDEX + 1);
    assert_fails!(verified.bind_receipt(&other_body), Error::OtherReceipt { .. });
    assert_fails!(policy.verify(&edit_extra(&proof, |extra| extra.body = Some(&other_body))), Error::AlteredBody);
}

#[test]
fn proof_without_a_body_binds_only_the_logged_bytes_with_the_logged_salt() {
    let ProofFixture { policy, proof, .. } = ProofFixture::new();
    let body = build_body(PROVED_INDEX);
    let bodiless = edit_extra(&proof, |extra| extra.body = None);
    let verified = policy.verify(&bodiless).unwrap();
    assert_eq!(verified.body(), None);
    assert_eq!(verified.id(), None);
    assert!(verified.bind_receipt(&[b" ", body.as_slice(), b"\r\n"].concat()).is_ok());
    assert_fails!(verified.bind_receipt(&build_body(PROVED_INDEX + 1)), Error::OtherBytes);
    assert_fails!(verified.bind_receipt(br#"{"action":"refund","order":2}"#), Error::OtherBytes);
    let with_other_salt = edit_extra(&bodiless, |extra| extra.salt[0] ^= 1);
    assert_fails!(policy.verify(&with_other_salt).unwrap().bind_receipt(&body), Error::OtherBytes);
}

#[test]
fn entry_of_one_kind_is_not_accepted_as_another() {
    let ProofFixture { founder, policy, proof: receipt_proof, .. } = ProofFixture::new();
    let prove_kind = |kind| build_proof(&founder.feed_key, vec![], kind, &[&founder.witness_key]);
    let token_proof = prove_kind("token");
    assert_fails!(policy.verify(&token_proof).unwrap().bind_receipt(&build_body(PROVED_INDEX)), Error::OtherKind(_));
    assert_fails!(policy.verify(&prove_kind(shard::MINT_KIND)), Error::BadRecord(RecordError::KindNotAllowed { .. }));
    assert_fails!(receipt_proof.to_string().parse::<Capability>(), Error::Malformed(ParseError::NotACapability));
}

#[test]
fn surplus_or_missing_path_hashes_fail() {
    let ProofFixture { policy, proof, .. } = ProofFixture::new();
    let path = proof.path.as_slice();
    let root = [proof.checkpoint.head().root];
    for path in [[path, &root].concat(), [&root, path].concat(), path[1..].into(), vec![]] {
        assert_fails!(
            policy.verify(&Proof { path, ..proof.clone() }),
            Error::NotIncluded(InclusionError::WrongPathLength { .. })
        );
    }
}

#[test]
fn key_named_only_by_the_proof_is_not_trusted() {
    let ProofFixture { founder, cluster, policy, .. } = ProofFixture::new();
    let outsider = Replica::new("outsider");
    // The pinned witness cosigns every proof, so only the trust chain varies.
    let verify_chain = |records| {
        let proof = build_proof(&outsider.feed_key, records, leaf::RECEIPT_KIND, &[&founder.witness_key]);
        policy.verify(&proof).map(|_| ())
    };
    assert_fails!(verify_chain(vec![]), Error::UnknownLog(_));
    assert_fails!(verify_chain(vec![cluster.first_record.clone(), outsider.sign_feed_opening()]), Error::UnknownLog(_));

    let command = outsider.build_admission(Role::Writer);
    let admission = Record::new(Time(9), Change::Command { owner_record: cluster.first_record.id(), command });
    let verify_admission = |signers: &[_]| {
        let signed = sign_record(admission.clone(), signers);
        verify_chain(vec![cluster.first_record.clone(), signed, outsider.sign_feed_opening()])
    };
    let impostor_key = derive_key_from_secret("owner", "impostor");
    assert_fails!(verify_admission(&[]), Error::BadRecord(RecordError::MissingSignatures(1)));
    for signer in [&outsider.key, &impostor_key] {
        assert_fails!(verify_admission(&[signer]), Error::BadRecord(RecordError::UnauthorizedSigner { .. }));
    }
    assert_eq!(verify_admission(&[&cluster.first_owner]), Ok(()));
}

#[test]
fn checkpoint_must_be_signed_by_its_own_feed_key() {
    let ProofFixture { founder, joiner, policy, proof, .. } = ProofFixture::new();
    let text = &proof.checkpoint.note().text;
    for signer in [&founder.feed_key, &joiner.key, &derive_key_from_secret(joiner.origin(), "impostor")] {
        let signatures = vec![signer.sign(text), founder.witness_key.cosign(text, NOW_SECONDS)];
        let checkpoint = SignedCheckpoint::new(joiner.origin(), proof.checkpoint.head(), signatures);
        assert_fails!(policy.verify(&Proof { checkpoint, ..proof.clone() }), Error::Unsigned(_));
    }
}

#[test]
fn member_cannot_open_a_feed_under_another_members_origin() {
    let ProofFixture { founder, joiner, cluster, .. } = ProofFixture::new();
    let impostor = Replica { feed_key: derive_key_from_secret(founder.origin(), "impostor"), ..joiner };
    assert_fails!(
        cluster.build_roster().validate_record(&impostor.sign_feed_opening()),
        Error::BadRecord(RecordError::UnderivedOrigin(_))
    );
}

#[test]
fn records_of_another_cluster_are_not_trusted_even_with_the_same_names_or_owner() {
    let ProofFixture { founder, cluster, policy, .. } = ProofFixture::new();
    let impostor = Replica::with_secret("a", "impostor");
    let other_owner_proof = Cluster::new("other", &[&impostor]).build_proof(&impostor, &[&founder]);
    assert_fails!(policy.verify(&other_owner_proof), Error::UnknownLog(_));

    let first_record = Record::new(Time(77), cluster.first_record.change().clone()).signed_with(&cluster.first_owner);
    let mut other_cluster =
        Cluster { first_owner: cluster.first_owner.clone(), records: vec![first_record.clone()], first_record };
    other_cluster.admit_replica(&impostor, Role::Witness);
    let same_owner_proof = other_cluster.build_proof(&impostor, &[&founder]);
    assert_fails!(policy.verify(&same_owner_proof), Error::UnknownLog(_));
    for index in 0..2 {
        let with_pinned_record =
            edit_extra(&same_owner_proof, |extra| extra.records.insert(index, cluster.first_record.clone()));
        assert_fails!(policy.verify(&with_pinned_record), Error::BadRecord(RecordError::OtherCluster(_)));
    }
}

#[test]
fn surplus_repeated_missing_or_reordered_records_fail() {
    let ProofFixture { founder, policy, proof, .. } = ProofFixture::new();
    let [owners, invite, join, opening] = &ProofExtra::from_proof(&proof).unwrap().records[..] else {
        panic!("the trust chain of a joined replica must have four records")
    };
    let surplus_opening = founder.sign_feed_opening();
    let oversigned_owners = owners.signed_with(&founder.key);
    for records in [
        vec![owners, invite, join, opening, &surplus_opening],
        vec![owners, invite, join, opening, opening],
        vec![owners, invite, opening, join],
        vec![owners, invite, opening],
        vec![&oversigned_owners, invite, join, opening],
    ] {
        let edited = edit_extra(&proof, |extra| extra.records = records.into_iter().cloned().collect());
        assert_fails!(policy.verify(&edited), error if error.kind() == ErrorKind::Invalid);
    }
}

#[test]
fn witness_named_only_by_the_proof_does_not_count() {
    let ProofFixture { joiner, cluster, policy, .. } = ProofFixture::new();
    assert_fails!(policy.verify(&cluster.build_proof(&joiner, &[&joiner])), error if error.kind() == ErrorKind::Incomplete);
}

#[test]
fn invalid_proof_without_a_quorum_is_invalid_rather_than_incomplete() {
    let ProofFixture { joiner, cluster, policy, .. } = ProofFixture::new();
    let mut proof = cluster.build_proof(&joiner, &[]);
    proof.path[0] = Hash::default();
    assert_fails!(policy.verify(&proof), Error::NotIncluded(InclusionError::RootMismatch(PROVED_INDEX)));
}

#[test]
fn proof_and_policy_with_crlf_and_a_byte_order_mark_verify() {
    let ProofFixture { policy, proof, .. } = ProofFixture::new();
    let convert_to_windows = |text: String| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let policy: Policy = convert_to_windows(policy.to_string()).parse().unwrap();
    assert!(is_valid_proof(&policy, convert_to_windows(proof.to_string()).as_bytes()));
    assert!(is_valid_proof(&policy, proof.to_string().trim_end().as_bytes()));
    assert_eq!(proof.to_string().replace('\n', "\r").parse::<Proof>(), Err(ProofError::LoneCarriageReturn.into()));
}

#[test]
fn padded_lines_verify_but_a_signed_trailing_space_is_kept() {
    let ProofFixture { policy, proof, .. } = ProofFixture::new();
    assert!(is_valid_proof(&policy, proof.to_string().replace('\n', " \t \r\n").as_bytes()));
    let signatures = proof.checkpoint.note().signatures.clone();
    let checkpoint = SignedCheckpoint::new("an origin ", proof.checkpoint.head(), signatures);
    let with_trailing_space = Proof { checkpoint, ..proof };
    assert_eq!(with_trailing_space.to_string().parse(), Ok(with_trailing_space));
}
