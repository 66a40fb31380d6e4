//! Values that are typed as verified or redeemed, checked against the proofs of a real replica.

use counterfoil_client::{Error, ErrorKind, MintOptions, ProofMismatch, ProofVerdict};
use counterfoil_verify::{Hash, Policy, Proof, shard::Redemption};
use serde_json::json;

use crate::mock::{
    FIXTURE_ATTEMPT, MockResponse, MockServer, build_client, build_redeem_response, load_capability, load_policy,
    load_requester_key, read_fixture, redeem_fixture,
};

/// A policy that trusts none of the fixture cluster's owners or logs.
fn build_foreign_policy() -> Policy {
    format!("log {}\nquorum none\n", read_fixture("writer.key.pub").trim()).parse().unwrap()
}

#[test]
fn calls_that_verify_send_nothing_without_a_policy() {
    let server = MockServer::start([build_redeem_response()]);
    let client = build_client(&[&server.url]);
    let minted = client.mint(&load_requester_key(), &MintOptions::new(Hash::default()));
    assert!(matches!(minted, Err(Error::PolicyRequired)));
    assert!(matches!(redeem_fixture(&client, FIXTURE_ATTEMPT), Err(Error::PolicyRequired)));
    assert!(matches!(client.get_verified_proof(Hash::default()), Err(Error::PolicyRequired)));
    assert_eq!(server.count_requests(), 0);
}

#[test]
fn redemption_is_accepted_only_under_the_clusters_policy() {
    let server = MockServer::start([build_redeem_response()]);
    let client = build_client(&[&server.url]).with_policy(load_policy());
    assert_eq!(redeem_fixture(&client, FIXTURE_ATTEMPT).unwrap().request(), load_capability().grant().request);

    let error = redeem_fixture(&client.with_policy(build_foreign_policy()), FIXTURE_ATTEMPT).unwrap_err();
    assert!(matches!(error, Error::Verification(_)), "{error:?}");
    assert_eq!(error.kind(), ErrorKind::VerificationFailed);
}

#[test]
fn redemption_with_a_wrong_inclusion_path_is_refused_even_if_its_checkpoint_is_cached() {
    let mut altered: Proof = read_fixture("proofs/redemption.tlog-proof").parse().unwrap();
    altered.path[0] = Hash::default();
    let altered_response = MockResponse::from_json(json!({"proof": altered, "repeat": false}));
    let server = MockServer::start([build_redeem_response(), altered_response]);
    let client = build_client(&[&server.url]).with_policy(load_policy());
    redeem_fixture(&client, FIXTURE_ATTEMPT).unwrap();
    assert_eq!(redeem_fixture(&client, FIXTURE_ATTEMPT).unwrap_err().kind(), ErrorKind::VerificationFailed);
}

#[test]
fn valid_proof_of_another_attempt_or_shard_is_refused() {
    let server = MockServer::start([build_redeem_response()]);
    let client = build_client(&[&server.url]).with_policy(load_policy());
    let grant = load_capability().grant().clone();
    let redemption = Redemption::new(&load_requester_key(), grant.clone(), grant.request, FIXTURE_ATTEMPT);
    for result in [redeem_fixture(&client, "second"), client.redeem_at("payments", &redemption)] {
        assert!(matches!(result, Err(Error::ProofMismatch(ProofMismatch::Redemption { .. }))), "{result:?}");
    }
}

#[test]
fn valid_capability_of_an_earlier_mint_request_is_refused() {
    let capability = load_capability();
    let response = json!({"capability": capability.to_string(), "grant": capability.grant()});
    let server = MockServer::start([MockResponse::from_json(response)]);
    let client = build_client(&[&server.url]).with_policy(load_policy());
    let result = client.mint(&load_requester_key(), &MintOptions::new(capability.grant().request));
    assert!(matches!(result, Err(Error::ProofMismatch(ProofMismatch::Capability { .. }))), "{result:?}");
}

#[test]
fn receipt_proof_is_verified_under_the_policy_and_bound_to_its_id() {
    let text = read_fixture("proofs/receipt.tlog-proof");
    let id = load_policy().verify(&text.parse().unwrap()).unwrap().id().unwrap();
    let server = MockServer::start([MockResponse::new(200, &[], text)]);
    let client = build_client(&[&server.url]);
    assert_eq!(client.get_proof(id, true).unwrap().verdict.unwrap(), ProofVerdict::Unverified);

    let client = client.with_policy(load_policy());
    assert_eq!(client.get_verified_proof(id).unwrap().id(), id);
    assert_eq!(client.get_verified_proof(Hash::default()).unwrap_err().kind(), ErrorKind::VerificationFailed);
    let other_entry = client.get_entry_proof("example.org/log", 0).unwrap();
    assert!(matches!(other_entry.verdict, Err(Error::ProofMismatch(ProofMismatch::Placement { .. }))));

    let client = client.with_policy(build_foreign_policy());
    assert_eq!(client.get_verified_proof(id).unwrap_err().kind(), ErrorKind::VerificationFailed);
}

#[test]
fn proof_without_the_quorum_is_fetched_again() {
    let text = read_fixture("proofs/receipt.tlog-proof");
    let server = MockServer::start([MockResponse::new(202, &[], &text), MockResponse::new(200, &[], &text)]);
    assert!(build_client(&[&server.url]).get_proof(Hash::default(), true).unwrap().verdict.is_ok());
    assert_eq!(server.count_requests(), 2);
}
