//! Cluster membership, and claim T2: a pinned policy keeps verifying as the cluster changes.

use std::sync::LazyLock;

use counterfoil_verify::{
    Error, Policy, SigningKey,
    error::RecordError,
    leaf::{self, Time},
    record::{Change, OwnerCommand, Record, Role},
    roster::{MemberStatus, Roster},
};
use proptest::prelude::*;

use crate::{
    assert_fails, build_proptest_config,
    fixture::{Cluster, Replica, build_owner_change, build_proof, derive_key, derive_key_from_secret, sign_record},
};

fn get_member_status(cluster: &Cluster, replica: &Replica) -> MemberStatus {
    cluster.build_roster().get_member(replica.key.verifier().public_bytes()).unwrap().status.clone()
}

fn get_witness_names(cluster: &Cluster) -> Vec<String> {
    cluster.build_policy().witnesses().iter().map(|witness| witness.name.clone()).collect()
}

fn sign_admission(owner_record: &Record, replica: &Replica, signers: &[&SigningKey]) -> Record {
    let change = Change::Command { owner_record: owner_record.id(), command: replica.build_admission(Role::Witness) };
    sign_record(Record::new(Time(50), change), signers)
}

/// Returns the replicas `r1`, `r2` and so on.
fn build_replicas(replica_count: usize) -> Vec<Replica> {
    (1..=replica_count).map(|number| Replica::new(&format!("r{number}"))).collect()
}

/// Has a join, a retirement, a settled owner conflict, one statement with two valid sets of signatures, and invalid
/// records.
static COMPLEX_HISTORY: LazyLock<Cluster> = LazyLock::new(|| {
    let [a, b, c, d, e] = ["a", "b", "c", "d", "e"].map(Replica::new);
    let [alice, bob, recovery] = ["alice", "bob", "recovery"].map(derive_key);
    let mut cluster = Cluster::new("owner", &[&a, &b]);
    let (invite, invite_key) = cluster.add_invite("c", &a, Time(100));
    cluster.add_join(&invite, &c, &[&invite_key, &a.key]);
    cluster.add_first_owner_command(OwnerCommand::Retire(b.build_retirement()));
    let retained_ids = cluster.get_effective_command_ids();
    let alice_record = cluster.transfer_ownership(&[&alice], None);
    let bob_record = cluster.transfer_ownership(&[&bob], None);
    let settlement = build_owner_change(&[&alice_record, &bob_record], &[&alice, &bob], Some(&recovery), &retained_ids);
    let owner_record = cluster.add_record(settlement, &[&alice, &bob]);
    for signers in [&[&alice, &bob][..], &[&bob, &recovery], &[&alice]] {
        cluster.records.push(sign_admission(&owner_record, &d, signers));
    }
    cluster.records.extend([d.sign_feed_opening(), e.sign_feed_opening(), sign_admission(&owner_record, &e, &[&bob])]);
    cluster.admit_replica(&Replica::new("late"), Role::Witness);
    cluster.records.extend(Cluster::new("another", &[&e]).records);
    cluster
});

fn describe_roster(roster: &Roster) -> String {
    let trust_chains: Vec<_> = roster.feed_openings().keys().map(|origin| roster.get_trust_chain(origin)).collect();
    format!("{:?}", (Vec::from_iter(roster.records()), roster.members(), roster.policy(), trust_chains))
}

proptest! {
    #![proptest_config(build_proptest_config(48))]

    #[test]
    fn roster_is_independent_of_arrival_order(
        shuffled in Just([&COMPLEX_HISTORY.records[..], &COMPLEX_HISTORY.records[..5]].concat()).prop_shuffle(),
        batch_size in 1..8usize,
        subset_size in 1..40usize,
    ) {
        // A replica may have only part of the history, so subsets must converge too.
        for records in [&shuffled[..], &shuffled[..subset_size.min(shuffled.len())]] {
            let mut incremental = Roster::new(COMPLEX_HISTORY.first_record.id());
            for batch in records.chunks(batch_size) {
                incremental.extend(batch.to_vec());
            }
            let mut in_order = Roster::new(COMPLEX_HISTORY.first_record.id());
            in_order.extend(COMPLEX_HISTORY.records.iter().filter(|record| records.contains(record)).cloned());
            prop_assert_eq!(describe_roster(&incremental), describe_roster(&in_order));
            let has_changed = incremental.extend(records.to_vec());
            prop_assert!(!has_changed);
        }
    }
}

#[test]
fn only_effective_admissions_make_witnesses() {
    assert_eq!(get_witness_names(&COMPLEX_HISTORY), ["a", "c", "d"]);
}

#[test]
fn change_needs_two_signatures_once_there_are_two_owners() {
    let [alice, bob, carol] = ["alice", "bob", "carol"].map(derive_key);
    let mut cluster = Cluster::new("owner", &[&Replica::new("a")]);
    let owner_record = cluster.transfer_ownership(&[&alice, &bob, &carol], None);
    let roster = cluster.build_roster();
    let admission = sign_admission(&owner_record, &Replica::new("b"), &[]);
    let takeover = Record::new(Time(50), build_owner_change(&[&owner_record], &[&alice], None, &[]));
    for proposal in [admission, takeover] {
        let signed_once = proposal.signed_with(&alice);
        assert_eq!(roster.count_missing_signatures(&signed_once), Ok(1));
        assert_fails!(roster.validate_record(&signed_once), Error::BadRecord(RecordError::MissingSignatures(1)));
        let with_former_owner = signed_once.signed_with(&cluster.first_owner);
        assert_fails!(
            roster.validate_record(&with_former_owner),
            Error::BadRecord(RecordError::UnauthorizedSigner { .. })
        );
        let with_repeated_line: Record =
            format!("{signed_once}{}\n", signed_once.note().signatures[0]).parse().unwrap();
        assert_fails!(roster.validate_record(&with_repeated_line), Error::BadRecord(RecordError::UnsortedSignatures));
        assert_eq!(roster.validate_record(&signed_once.signed_with(&carol)), Ok(()));
    }
}

#[test]
fn one_key_cannot_be_two_owners_or_its_own_recovery_key() {
    let alice = derive_key("alice");
    let alias = derive_key_from_secret("alias", "alice");
    for (owners, recovery) in [(&[&alice, &alias][..], None), (&[&alice], Some(&alias)), (&[], None)] {
        let mut cluster = Cluster::new("owner", &[]);
        let record = cluster.transfer_ownership(owners, recovery);
        assert_fails!(cluster.build_roster().validate_record(&record), Error::BadRecord(RecordError::InvalidOwners));
    }
}

#[test]
fn recovery_key_replaces_one_owner_signature_but_not_two() {
    let [alice, bob, carol, recovery] = ["alice", "bob", "carol", "recovery"].map(derive_key);
    let mut cluster = Cluster::new("owner", &[&Replica::new("a")]);
    let owner_record = cluster.transfer_ownership(&[&alice, &bob], Some(&recovery));
    let replace_bob =
        build_owner_change(&[&owner_record], &[&alice, &carol], None, &cluster.get_effective_command_ids());
    cluster.add_record(replace_bob.clone(), &[&recovery]);
    assert_eq!(cluster.build_roster().get_owner_record(), Ok(&owner_record));
    let replacement = cluster.add_record(replace_bob, &[&recovery, &alice]);
    assert_eq!(cluster.build_roster().get_owner_record(), Ok(&replacement));
}

#[test]
fn replaced_owners_can_add_nothing() {
    let [witness, intruder] = ["a", "intruder"].map(Replica::new);
    let mut cluster = Cluster::new("owner", &[&witness]);
    cluster.transfer_ownership(&[&derive_key("alice")], None);
    let policy = cluster.build_policy();
    let admission = cluster.add_first_owner_command(intruder.build_admission(Role::Witness));
    cluster.records.push(intruder.sign_feed_opening());
    cluster.add_first_owner_command(OwnerCommand::ExternalWitness {
        key: derive_key("external").cosignature_verifier(),
        url: "https://witness.example".into(),
    });
    assert_eq!(get_member_status(&cluster, &intruder), MemberStatus::Suspended);
    assert_eq!(cluster.build_policy(), policy);
    assert_fails!(policy.verify(&cluster.build_proof(&intruder, &[&witness])), Error::UnknownLog(_));

    // Omitting the owner change from the proof does not hide it from a policy that pins it.
    let stale_chain = vec![cluster.first_record.clone(), admission, intruder.sign_feed_opening()];
    let proof = build_proof(&intruder.feed_key, stale_chain, leaf::RECEIPT_KIND, &[&witness.witness_key]);
    assert_fails!(policy.verify(&proof), Error::UnknownLog(_));
}

#[test]
fn replaced_owners_cannot_change_the_witnesses_with_a_backdated_admission() {
    let replicas = build_replicas(8);
    let mut cluster = Cluster::new("owner", &Vec::from_iter(&replicas));
    cluster.transfer_ownership(&[&derive_key("alice")], None);
    let expected = get_witness_names(&cluster);
    let command = replicas[7].build_admission(Role::Witness);
    let backdated = Record::new(Time(0), Change::Command { owner_record: cluster.first_record.id(), command });
    cluster.records.push(backdated.signed_with(&cluster.first_owner));
    assert_eq!(get_witness_names(&cluster), expected);
}

#[test]
fn retirement_applies_even_if_a_concurrent_owner_change_did_not_retain_it() {
    let [a, b] = ["a", "b"].map(Replica::new);
    let mut cluster = Cluster::new("owner", &[&a, &b]);
    cluster.transfer_ownership(&[&derive_key("alice")], None);
    cluster.add_first_owner_command(OwnerCommand::Retire(b.build_retirement()));
    assert_eq!(get_member_status(&cluster, &b), MemberStatus::Retired(b.build_retirement()));
    assert_eq!(get_witness_names(&cluster), ["a"]);
}

#[test]
fn owner_conflict_fails_closed_until_both_sides_settle_it() {
    let [a, b] = ["a", "b"].map(Replica::new);
    let [alice, bob] = ["alice", "bob"].map(derive_key);
    let mut cluster = Cluster::new("owner", &[&a]);
    let policy = cluster.build_policy();
    let mut retained_ids = cluster.get_effective_command_ids();
    let alice_record = cluster.transfer_ownership(&[&alice], None);
    let bob_record = cluster.transfer_ownership(&[&bob], None);
    let admission = cluster.add_command(&alice_record, b.build_admission(Role::Witness), &[&alice]);
    retained_ids.push(admission.id());
    cluster.records.push(b.sign_feed_opening());
    let settlement = build_owner_change(&[&alice_record, &bob_record], &[&alice, &bob], None, &retained_ids);
    cluster.add_record(settlement.clone(), &[&alice]);

    assert_fails!(cluster.build_roster().get_owner_record(), Error::BadRecord(RecordError::OwnerConflict(2)));
    assert_eq!(get_member_status(&cluster, &a), MemberStatus::Active);
    assert_eq!(get_member_status(&cluster, &b), MemberStatus::Suspended);
    assert!(cluster.build_policy().owners().is_empty());
    assert!(policy.verify(&cluster.build_proof(&a, &[&a])).is_ok());
    assert_fails!(policy.verify(&cluster.build_proof(&b, &[&a])), Error::UnknownLog(_));

    let owner_record = cluster.add_record(settlement, &[&alice, &bob]);
    assert_eq!(cluster.build_roster().get_owner_record(), Ok(&owner_record));
    assert!(policy.verify(&cluster.build_proof(&b, &[&a])).is_ok());
}

#[test]
fn invite_used_by_two_keys_admits_neither() {
    let [issuer, joiner] = ["a", "b"].map(Replica::new);
    let second_joiner = Replica::with_secret("b", "a copy of the invite");
    let mut cluster = Cluster::new("owner", &[&issuer]);
    let (invite, invite_key) = cluster.add_invite("b", &issuer, Time(100));
    let signers = [&invite_key, &issuer.key];
    cluster.add_join(&invite, &joiner, &signers);
    // A retry by the same replica, after a lost response, is still one use.
    cluster.add_join(&invite, &joiner, &signers);
    assert_eq!(get_member_status(&cluster, &joiner), MemberStatus::Active);
    cluster.add_join(&invite, &second_joiner, &signers);
    assert_eq!(get_member_status(&cluster, &joiner), MemberStatus::Suspended);
    assert_eq!(get_member_status(&cluster, &second_joiner), MemberStatus::Suspended);
    assert_eq!(cluster.build_policy().logs(), [issuer.feed_key.verifier().clone()]);
}

#[test]
fn join_needs_the_key_issuer_name_and_expiry_of_its_invite() {
    let [issuer, invited, uninvited] = ["a", "b", "c"].map(Replica::new);
    let mut cluster = Cluster::new("owner", &[&issuer]);
    let (invite, invite_key) = cluster.add_invite("b", &issuer, Time(100));
    let validate_join = |time, replica: &Replica, signers: &[&SigningKey]| {
        let join = Record::new(time, Change::Join { invite: invite.id(), keys: replica.public_keys() });
        cluster.build_roster().validate_record(&sign_record(join, signers))
    };
    let signers = [&invite_key, &issuer.key];
    assert_eq!(validate_join(Time(100), &invited, &signers), Ok(()));
    assert_fails!(validate_join(Time(101), &invited, &signers), Error::BadRecord(RecordError::InviteExpired(_)));
    assert_fails!(
        validate_join(Time(100), &uninvited, &signers),
        Error::BadRecord(RecordError::InviteNameMismatch { .. })
    );
    for signer in signers {
        assert_fails!(
            validate_join(Time(100), &invited, &[signer]),
            Error::BadRecord(RecordError::MissingSignatures(1))
        );
    }
}

#[test]
fn at_most_seven_replicas_are_witnesses_and_a_retirement_promotes_the_next() {
    let replicas = build_replicas(9);
    let mut cluster = Cluster::new("owner", &Vec::from_iter(&replicas));
    assert_eq!(cluster.build_policy().describe_quorum(), "4 of (r1, r2, r3, r4, r5, r6, r7)");
    assert_eq!(cluster.build_policy().logs().len(), 9);
    assert_eq!(cluster.build_roster().members()[7].role, Role::Writer);
    cluster.add_first_owner_command(OwnerCommand::Retire(replicas[1].build_retirement()));
    assert_eq!(cluster.build_policy().describe_quorum(), "4 of (r1, r3, r4, r5, r6, r7, r8)");
}

#[test]
fn two_replicas_with_one_witness_key_count_as_one_witness() {
    let original = Replica::new("a");
    let duplicate = Replica { witness_key: original.witness_key.clone(), ..Replica::new("duplicate") };
    assert_eq!(get_witness_names(&Cluster::new("owner", &[&original, &duplicate])), ["a"]);
}

#[test]
fn mirror_cannot_open_a_feed() {
    let [witness, mirror] = ["a", "mirror"].map(Replica::new);
    let mut cluster = Cluster::new("owner", &[&witness]);
    let admission = cluster.add_first_owner_command(mirror.build_admission(Role::Mirror));
    let trust_chain = vec![cluster.first_record.clone(), admission, mirror.sign_feed_opening()];
    let proof = build_proof(&mirror.feed_key, trust_chain, leaf::RECEIPT_KIND, &[&witness.witness_key]);
    assert_fails!(cluster.build_policy().verify(&proof), Error::UnknownLog(_));
}

#[test]
fn pinned_policy_verifies_new_proofs_across_joins_rotations_new_feeds_and_owner_changes() {
    let [a, b, c, d, e] = ["a", "b", "c", "d", "e"].map(Replica::new);
    let mut cluster = Cluster::new("owner", &[&a, &b, &c]);
    let policy = cluster.build_policy();
    let mut proofs = vec![cluster.build_proof(&c, &[&a, &c])];

    let (invite, invite_key) = cluster.add_invite("d", &a, Time(100));
    cluster.add_join(&invite, &d, &[&invite_key, &a.key]);
    proofs.push(cluster.build_proof(&d, &[&a, &b, &d]));

    let restored = a.with_feed("after a restore");
    cluster.records.push(restored.sign_feed_opening());
    proofs.push(cluster.build_proof(&restored, &[&a, &b]));

    let rotated = Replica::with_secret("c", "rotated");
    let replaces = Some(c.build_retirement());
    cluster.add_first_owner_command(OwnerCommand::Admit { keys: rotated.public_keys(), role: Role::Witness, replaces });
    cluster.records.push(rotated.sign_feed_opening());
    proofs.push(cluster.build_proof(&rotated, &[&a, &b, &rotated]));

    let [alice, bob] = ["alice", "bob"].map(derive_key);
    let owner_record = cluster.transfer_ownership(&[&alice, &bob], None);
    cluster.records.extend([sign_admission(&owner_record, &e, &[&alice, &bob]), e.sign_feed_opening()]);
    proofs.extend([&e, &d, &c].map(|writer| cluster.build_proof(writer, &[&a, &b])));

    for (index, proof) in proofs.iter().enumerate() {
        assert_eq!(policy.verify(proof).err(), None, "proof {index}");
    }
    assert_fails!(policy.verify(&cluster.build_proof(&e, &[&a, &d, &e])), Error::NoQuorum { .. });
    let retired_key = c.public_keys().witness;
    let retired_label = retired_key.label();
    assert!(policy.describe_weakness(&cluster.build_policy(), &[retired_key]).unwrap().contains(&retired_label));
}

#[test]
fn later_policy_verifies_an_earlier_proof_of_a_listed_feed() {
    let writer = Replica::new("a");
    let mut cluster = Cluster::new("owner", &[&writer]);
    let proof = cluster.build_proof(&writer, &[&writer]);
    cluster.transfer_ownership(&[&derive_key("alice")], None);
    assert!(cluster.build_policy().verify(&proof).is_ok());
}

#[test]
fn policy_without_its_owner_lines_trusts_only_listed_feeds() {
    let [listed, unlisted] = ["a", "b"].map(Replica::new);
    let mut cluster = Cluster::new("owner", &[&listed]);
    let policy_text = cluster.build_policy().to_string();
    cluster.admit_replica(&unlisted, Role::Writer);
    for removed_prefix in ["# owner ", "# owner-record "] {
        let policy: Policy = policy_text.replace(removed_prefix, "# ").parse().unwrap();
        assert!(policy.verify(&cluster.build_proof(&listed, &[&listed])).is_ok());
        assert_fails!(policy.verify(&cluster.build_proof(&unlisted, &[&listed])), Error::UnknownLog(_));
    }
}
