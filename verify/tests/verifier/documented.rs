//! The crate reads and writes the examples in docs/formats.md, so that the two cannot diverge.

use counterfoil_verify::{
    Policy, Proof,
    checkpoint::compute_superroot,
    fork::Fork,
    proof::ProofExtra,
    receipt,
    record::{Record, derive_feed_origin},
    roster::Roster,
};

use crate::{
    formats_page::{FORMATS_PAGE, get_example, get_example_value},
    worked_examples::EXAMPLE_PROOF,
};

#[test]
fn ids_and_numbers_match_their_examples() {
    let id = receipt::id(get_example_value("id", "receipt").as_bytes()).unwrap();
    assert_eq!(id.to_string(), get_example_value("id", "id"));

    let table = FORMATS_PAGE.lines().skip_while(|line| !line.starts_with("| Written |")).skip(2);
    let rows: Vec<&str> = table.take_while(|line| !line.is_empty()).collect();
    assert!(rows.len() >= 6);
    for row in rows {
        let code_spans: Vec<&str> = row.split('`').skip(1).step_by(2).collect();
        assert_eq!(receipt::canonicalize_number(code_spans[0]), code_spans[1]);
    }
}

#[test]
fn policy_records_origin_and_superroot_match_their_examples() {
    let policy: Policy = get_example("policy").parse().unwrap();
    let proof: Proof = EXAMPLE_PROOF.parse().unwrap();
    assert_eq!(policy.fingerprint().to_string(), get_example("fingerprint").trim());
    let verified = policy.verify(&proof).unwrap().checkpoint().clone();
    assert_eq!(compute_superroot(vec![verified.checkpoint]).to_string(), get_example("superroot").trim());

    let records = ProofExtra::from_proof(&proof).unwrap().records;
    let roster = Roster::from_chain(&records).unwrap();
    assert_eq!(roster.policy().to_string(), get_example("policy"));
    let origin = derive_feed_origin(&roster.members()[0].keys.replica, verified.log_key.public_bytes());
    assert_eq!(origin, get_example_value("origin", "origin"));
    for record in records {
        assert_eq!(Record::new(record.time(), record.change().clone()).id(), record.id());
    }
}

#[test]
fn fork_evidence_matches_its_example() {
    let policy: Policy = get_example("fork-policy").parse().unwrap();
    let fork: Fork = serde_json::from_str(get_example("fork")).unwrap();
    assert_eq!(policy.verify_fork(&fork).as_ref(), Ok(&policy.logs()[0]));
    assert_eq!(serde_json::to_string_pretty(&fork).unwrap(), get_example("fork").trim());
}
