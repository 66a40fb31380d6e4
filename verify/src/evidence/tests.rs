//! Evidence that release 0.1.0 wrote, checked against matching and mismatching subjects.

use std::{assert_matches, fs, path::Path};

use super::*;
use crate::{
    ErrorKind, Hash, Policy, Proof, VerifierKey,
    artifact::{Artifact, ArtifactReceipt},
    dsse::UnverifiedEnvelope,
    leaf::Time,
    proof::ProofExtra,
    receipt,
};

fn read_fixture(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/0.1.0").join(name)).unwrap()
}

fn load_policy() -> Policy {
    read_fixture("trust.policy").parse().unwrap()
}

fn load_proof(name: &str) -> Proof {
    read_fixture(&format!("proofs/{name}.tlog-proof")).parse().unwrap()
}

fn load_key(name: &str) -> VerifierKey {
    read_fixture(name).trim().parse().unwrap()
}

fn get_body(proof: &Proof) -> Vec<u8> {
    ProofExtra::from_proof(proof).unwrap().body.unwrap().to_vec()
}

fn remove_body(proof: &Proof) -> Proof {
    let extra = ProofExtra { body: None, ..ProofExtra::from_proof(proof).unwrap() };
    Proof { extra: Some(extra.encode()), ..proof.clone() }
}

fn build_receipt_subject(json: &[u8]) -> Subject {
    Subject::Receipt { json: json.to_vec(), file_bytes: None }
}

fn bind_proof(
    proof: &Proof,
    subject: &Subject,
    signer: Option<&dyn EnvelopeSigner>,
) -> Result<Option<SubjectMatch>, EvidenceError> {
    match Evidence::Proof(Box::new(proof.clone())).verify(&load_policy(), subject, signer)? {
        EvidenceFinding::Entry(finding) => Ok(finding.subject_match),
        other => panic!("expected an entry, got {other:?}"),
    }
}

fn verify_bundle(lines: &[&str], signer: Option<&dyn EnvelopeSigner>) -> Result<Option<BundleFinding>, EvidenceError> {
    verify_bundle_lines(&load_policy(), lines.iter().map(Ok), signer)
}

#[test]
fn receipt_binds_by_id_with_a_body_and_by_bytes_without_one() {
    let proof = load_proof("receipt");
    let body = get_body(&proof);
    let reformatted = [b"{ ", &body[1..]].concat();
    assert_matches!(bind_proof(&proof, &Subject::Any, None), Ok(None));
    assert_matches!(bind_proof(&proof, &build_receipt_subject(&reformatted), None), Ok(Some(SubjectMatch::ReceiptId)));
    assert_eq!(bind_proof(&proof, &build_receipt_subject(b"{}"), None).unwrap_err().kind(), ErrorKind::Invalid);

    let bodiless = remove_body(&proof);
    let error = bind_proof(&bodiless, &build_receipt_subject(&reformatted), None).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    let subject = Subject::Receipt { json: reformatted, file_bytes: Some(body) };
    assert_matches!(bind_proof(&bodiless, &subject, None), Ok(Some(SubjectMatch::ReceiptBytes)));
}

#[test]
fn other_receipt_does_not_bind_as_an_artifact() {
    let artifact = Artifact { name: "app.tar".into(), size: 1, sha256: Hash::digest("a") };
    let subject = Subject::Artifact(ArtifactReceipt { artifact });
    let proof = load_proof("receipt");
    assert_matches!(bind_proof(&proof, &subject, None), Err(EvidenceError::NotAnArtifact));
    assert_matches!(bind_proof(&remove_body(&proof), &subject, None), Err(EvidenceError::ArtifactNotCommitted { .. }));
}

#[test]
fn envelope_needs_the_required_signer() {
    let proof = load_proof("signed-decision");
    let body = get_body(&proof);
    let writer = load_key("writer.key.pub");
    let payload = build_receipt_subject(&UnverifiedEnvelope::parse(&body).unwrap().payload);
    assert_matches!(bind_proof(&proof, &payload, Some(&writer)), Ok(Some(SubjectMatch::EnvelopePayload)));

    let other_key = load_key("replica/requester.key.pub");
    assert_matches!(bind_proof(&proof, &Subject::Any, Some(&other_key)), Err(EvidenceError::EnvelopeNotSigned { .. }));

    let bodiless = remove_body(&proof);
    assert_matches!(bind_proof(&bodiless, &build_receipt_subject(&body), Some(&writer)), Ok(_));
    for proof in [bodiless, load_proof("receipt"), load_proof("capability")] {
        assert_matches!(bind_proof(&proof, &Subject::Any, Some(&writer)), Err(EvidenceError::NotAnEnvelope));
    }
}

#[test]
fn capability_and_redemption_bind_only_to_their_request() {
    let request = Subject::Request(receipt::id(read_fixture("request.json").as_bytes()).unwrap());
    let other_request = Subject::Request(Hash::digest("other"));
    for (name, expected_attempt) in [("capability", None), ("redemption", Some("first"))] {
        let evidence = Evidence::Proof(Box::new(load_proof(name)));
        let Ok(EvidenceFinding::Entry(finding)) = evidence.verify(&load_policy(), &request, None) else {
            panic!("the {name} does not verify");
        };
        assert_eq!(finding.subject_match, Some(SubjectMatch::Request));
        let capability = finding.capability.unwrap();
        assert_eq!(capability.attempt.as_deref(), expected_attempt);
        assert!(capability.is_expired(capability.grant.expires));
        assert!(!capability.is_expired(Time(capability.grant.expires.0 - 1)));
        assert_matches!(
            bind_proof(&load_proof(name), &other_request, None),
            Err(EvidenceError::RequestMismatch { .. })
        );
    }
    assert_matches!(bind_proof(&load_proof("receipt"), &request, None), Err(EvidenceError::NotACapability));
}

#[test]
fn json_that_is_not_fork_evidence_has_an_unknown_format() {
    assert_matches!(" {\"a\": 1}".parse::<Evidence>(), Err(EvidenceError::UnknownFormat));
    assert_matches!(read_fixture("proofs/receipt.tlog-proof").parse(), Ok(Evidence::Proof(_)));
}

#[test]
fn bundle_must_be_whole_and_end_at_its_trailer() {
    let text = read_fixture("receipts.bundle");
    let lines: Vec<_> = text.lines().collect();
    let finding = verify_bundle(&[&[""], &lines[..], &[" "]].concat(), None).unwrap().unwrap();
    assert_eq!(finding.bundle.ids.len(), lines.len() - 2);

    assert_matches!(verify_bundle(&lines[1..], None), Ok(None));
    assert_matches!(verify_bundle(&lines[..lines.len() - 1], None), Err(EvidenceError::TruncatedBundle));
    assert_matches!(verify_bundle(&[&lines[..], &["{}"]].concat(), None), Err(EvidenceError::LineAfterTrailer { .. }));
    assert_matches!(
        verify_bundle(&[lines[0], "", "{}"], None),
        Err(EvidenceError::MalformedBundleLine { line_number: 3, .. })
    );
    assert_matches!(
        verify_bundle(&[lines[0], lines[1], lines[1]], None),
        Err(EvidenceError::InvalidBundleMatch { line_number: 3, .. })
    );
    let other_key = load_key("replica/requester.key.pub");
    assert_matches!(verify_bundle(&lines, Some(&other_key)), Err(EvidenceError::InvalidBundleMatch { .. }));
}

#[test]
fn raw_entry_never_satisfies_a_required_signer() {
    let proof = load_proof("signed-decision");
    let subject = Subject::RawEntry(ProofExtra::from_proof(&proof).unwrap().leaf.to_vec());
    let evidence = Evidence::Proof(Box::new(proof));
    let policy = load_policy();
    let signer = load_key("writer.key.pub");
    assert_matches!(evidence.verify(&policy, &subject, Some(&signer)), Err(EvidenceError::NotAnEnvelope));
}
