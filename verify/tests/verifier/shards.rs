//! The validity of epoch records, and the signatures that directives need.

use counterfoil_verify::{
    Error, Hash, Result,
    error::{EpochError, RecordError},
    leaf::Time,
    record::{Change, OwnerCommand, Record},
    shard::{
        Custody, DirectiveAction, DirectiveSignatures, Epoch, EpochMember, EpochNumber, Fence, FencingToken, Thresholds,
    },
};

use crate::{
    assert_fails,
    fixture::{Cluster, derive_key, sign_record},
};

fn build_first_epoch() -> Epoch {
    let build_member = |name: &str| EpochMember {
        name: name.into(),
        witness: derive_key(name).cosignature_verifier(),
        can_mint: name == "a",
        boot_id: None,
    };
    Epoch {
        shard: "main".into(),
        epoch: EpochNumber::FIRST,
        token: FencingToken::FIRST,
        previous: None,
        overrules: vec![],
        forced: false,
        reason: "Create the shard, e.g. for v1.2.".into(),
        key: derive_key("shard").verifier().clone(),
        custody: Custody::File,
        fence: Fence::Embedded,
        group: ["a", "b", "c"].map(build_member).into(),
        thresholds: Thresholds { m_code: 1, n_code: 1, m_pol: 2, n_pol: 2 },
        directive_signers: ["alice", "bob"].map(|name| derive_key(name).verifier().clone()).into(),
        cut: vec![],
        state: None,
        evidence: vec![],
        unchecked: vec![],
    }
}

fn validate_edited(edit: fn(&mut Epoch)) -> Result<()> {
    let mut epoch = build_first_epoch();
    edit(&mut epoch);
    epoch.validate()
}

#[test]
fn each_epoch_rule_has_its_own_error() {
    assert_eq!(validate_edited(|_| {}), Ok(()));
    let assert_rejected = |edit, expected: EpochError| assert_eq!(validate_edited(edit), Err(expected.into()));
    assert_rejected(|epoch| epoch.reason = " ".into(), EpochError::InvalidReason);
    assert_rejected(|epoch| epoch.reason = "One. Two.".into(), EpochError::SecondSentence("Two.".into()));
    assert_rejected(|epoch| epoch.epoch = EpochNumber(2), EpochError::InvalidPrevious(EpochNumber(2)));
    assert_rejected(|epoch| epoch.previous = Some(Hash::default()), EpochError::InvalidPrevious(EpochNumber::FIRST));
    assert_rejected(|epoch| epoch.token = FencingToken(0), EpochError::OutOfRange(EpochNumber::FIRST, FencingToken(0)));
    assert_rejected(|epoch| epoch.group[2] = epoch.group[1].clone(), EpochError::InvalidGroup(3));
    assert_rejected(|epoch| epoch.group[1].can_mint = true, EpochError::InvalidMinterCount(2));
    assert_rejected(|epoch| epoch.custody = Custody::Frost, EpochError::InvalidCodeThreshold { m_code: 1, n_code: 1 });
    assert_rejected(|epoch| epoch.thresholds.m_pol = 3, EpochError::InvalidPolicyThreshold { m_pol: 3, n_pol: 2 });
}

#[test]
fn shard_needs_two_owners() {
    let mut cluster = Cluster::new("owner", &[]);
    let record = cluster.add_first_owner_command(OwnerCommand::Epoch(build_first_epoch().into()));
    assert_fails!(cluster.build_roster().validate_record(&record), Error::BadRecord(RecordError::ShardNeedsTwoOwners));
}

#[test]
fn directive_counts_only_signers_that_the_epoch_names_and_that_are_still_owners() {
    let epoch = build_first_epoch();
    let [alice, bob, carol] = ["alice", "bob", "carol"].map(derive_key);
    let count_missing = |action: &DirectiveAction, signers: &[_], current_owners| {
        let change = Change::Directive { shard: "main".into(), prior_directive_count: 0, action: action.clone() };
        let directive = sign_record(Record::new(Time(0), change), signers);
        DirectiveSignatures::count(&directive, &epoch, current_owners).unwrap().missing_count()
    };
    let kill = DirectiveAction::Kill { purpose: "release".into() };
    let lift = DirectiveAction::LiftKill { purpose: "release".into() };
    assert_eq!(count_missing(&kill, &[&alice], None), 0);
    assert_eq!(count_missing(&kill, &[&carol], None), 1);
    assert_eq!(count_missing(&lift, &[&alice, &carol], None), 1);
    assert_eq!(count_missing(&lift, &[&alice, &bob], None), 0);
    let owners_without_bob = [alice.verifier().clone(), carol.verifier().clone()];
    assert_eq!(count_missing(&lift, &[&alice, &bob, &carol], Some(&owners_without_bob)), 1);
}
