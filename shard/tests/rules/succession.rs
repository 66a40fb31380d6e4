//! How a set of epoch records determines the current epoch, and how much of each epoch's feed applies.

use counterfoil_verify::{
    Checkpoint, Hash, Head,
    record::{Change, Record},
    roster::Roster,
    shard::{AppliedExtent, Ballot, Epoch, EpochNumber, derive_epoch_origin},
};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::fixture::{OWNERS, START_TIME, build_epoch, build_owners_record, derive_key, sign_epoch_record};

/// Derives the root from `reason`, so that records with different reasons have different cuts.
fn build_cut_head(size: u64, reason: &str) -> Head {
    Head { size, root: Hash::digest(reason) }
}

/// Builds the epoch that follows `previous`, and cuts its feed at `cut_size`.
fn build_next_epoch(previous: &Record, token: u64, cut_size: u64, reason: &str) -> Epoch {
    let number = previous.epoch().unwrap().epoch.0 + 1;
    let origin = derive_epoch_origin("main", &previous.id());
    let cut = vec![Checkpoint { origin, head: build_cut_head(cut_size, reason) }];
    Epoch { cut, reason: reason.into(), ..build_epoch(number, token, Some(previous.id())) }
}

fn sign_forced_record(epoch: Epoch) -> Record {
    sign_epoch_record(Epoch { forced: true, ..epoch }, &OWNERS)
}

/// Builds the activation of `record`, cosigned by `members`.
fn build_activation(record: &Record, members: &[&str]) -> Record {
    let change = Change::Activate { epoch: record.id(), ballot: Ballot { round: 1, boot_id: 1 } };
    let mut activation = Record::new(START_TIME, change);
    for member in members {
        let cosignature = derive_key(member).cosign(&activation.note().text, 1);
        activation = activation.with_signature(cosignature);
    }
    activation
}

/// Adds `records` one at a time, and the owners' record last.
fn build_roster(records: &[&Record]) -> Roster {
    let owners_record = build_owners_record();
    let mut roster = Roster::new(owners_record.id());
    for record in records.iter().copied().chain([&owners_record]) {
        roster.extend([record.clone()]);
    }
    roster
}

/// Returns the ids of the current epoch records. There are several if they tie.
fn list_tip_ids(records: &[&Record]) -> Vec<Hash> {
    build_roster(records).shards().get("main").iter().flat_map(|shard| shard.tips()).map(Record::id).collect()
}

#[test]
fn epoch_advances_only_by_one_with_two_owners_and_endorsement_or_force() {
    let first = sign_epoch_record(build_epoch(1, 1, None), &OWNERS);
    let next = sign_epoch_record(build_next_epoch(&first, 2, 5, "next"), &OWNERS);
    assert_eq!(list_tip_ids(&[&first, &next]), [first.id()], "no activation");
    for members in [&["a"][..], &["a", "non-member"]] {
        assert_eq!(list_tip_ids(&[&first, &next, &build_activation(&next, members)]), [first.id()], "{members:?}");
    }
    assert_eq!(list_tip_ids(&[&first, &next, &build_activation(&next, &["a", "c"])]), [next.id()]);

    let invalid_records = [
        sign_epoch_record(Epoch { forced: true, ..build_next_epoch(&first, 2, 5, "one owner") }, &["ada"]),
        sign_forced_record(Epoch { epoch: EpochNumber(3), ..build_next_epoch(&first, 2, 5, "skipped number") }),
        sign_forced_record(build_next_epoch(&first, 1, 5, "same token")),
    ];
    for record in &invalid_records {
        assert_eq!(list_tip_ids(&[&first, record, &build_activation(record, &["a", "b"])]), [first.id()], "{record}");
    }
}

#[test]
fn higher_epoch_then_higher_token_wins_in_any_record_order() {
    let first = sign_epoch_record(build_epoch(1, 1, None), &OWNERS);
    let left = sign_forced_record(build_next_epoch(&first, 2, 5, "left"));
    let right = sign_forced_record(build_next_epoch(&first, 2, 7, "right"));
    let higher_token = sign_forced_record(build_next_epoch(&first, 3, 4, "higher"));
    assert_eq!(list_tip_ids(&[&first, &left, &right]).len(), 2, "an exact tie is contested");
    assert_eq!(list_tip_ids(&[&first, &left, &right, &higher_token]), [higher_token.id()]);
    // Many records cover both orders of the record ids.
    for token in 3..20 {
        let competitor = sign_forced_record(build_next_epoch(&first, token, 4, "competitor"));
        assert_eq!(list_tip_ids(&[&first, &competitor, &left]), [competitor.id()]);
    }

    let resolving_epoch = Epoch { overrules: vec![right.id()], ..build_next_epoch(&left, 3, 2, "resolving") };
    let resolving = sign_epoch_record(resolving_epoch, &OWNERS);
    let activation = build_activation(&resolving, &["b", "c"]);
    let build_extent = |heads, successor: &Record| AppliedExtent::UpTo { heads, superseded_by: successor.id() };
    let expected_extents = [
        (&first, build_extent(vec![build_cut_head(5, "left")], &left)),
        (&left, build_extent(vec![build_cut_head(2, "resolving")], &resolving)),
        (&right, build_extent(vec![], &resolving)),
        (&higher_token, build_extent(vec![], &left)),
        (&resolving, AppliedExtent::All),
    ];
    let mut records = [&first, &left, &right, &higher_token, &resolving, &activation];
    let mut rng = StdRng::seed_from_u64(4);
    for _ in 0..40 {
        records.shuffle(&mut rng);
        let roster = build_roster(&records);
        for (record, expected) in &expected_extents {
            let origin = derive_epoch_origin("main", &record.id());
            assert_eq!(roster.get_applied_extent(&origin).as_ref(), Some(expected));
        }
    }
}

#[test]
fn epoch_reason_must_be_one_sentence() {
    for (reason, is_valid) in
        [("Moving to v1.2, e.g. for speed.", true), ("One. Two.", false), (" ", false), ("a\nb", false)]
    {
        assert_eq!(Epoch::validate_reason(reason).is_ok(), is_valid, "{reason:?}");
    }
}
