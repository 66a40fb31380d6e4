//! U1: merging stores is commutative, associative and idempotent, also when feeds are forked.

use std::{fmt::Debug, sync::LazyLock};

use counterfoil_log::{ImportOutcome, Replica, ReplicaOptions, StoreLimits};
use counterfoil_tests::{
    faulty_disk::FaultyDisk,
    sim::{Simulation, build_submission},
};
use counterfoil_verify::{Hash, leaf::Time, receipt};
use proptest::prelude::*;

use crate::support::export_chunks;

/// The number of distinct receipts. It is small, so that a receipt often has several placements.
const RECEIPT_COUNT: u8 = 24;
const STATE_COUNT: usize = 3;
/// A time after the simulation that produces [`CLUSTER_DISKS`] has ended.
const NOW: Time = Time(1_800_000_100_000);

/// The disks of a quiescent cluster of three replicas.
static CLUSTER_DISKS: LazyLock<Vec<FaultyDisk>> =
    LazyLock::new(|| Simulation::new(0, 3).machines.iter().map(|machine| machine.disk.simulate_restart()).collect());

/// A replica with no network, as an operand of a merge.
struct ReplicaState {
    disk: FaultyDisk,
    replica: Replica,
}

/// An operation on the states, which it identifies by index.
#[derive(Debug, Clone)]
enum Step {
    Write {
        index: usize,
        receipt_numbers: Vec<u8>,
    },
    /// Replaces `target` with a clone of `source`, so that their feed forks if both write to it.
    Clone {
        source: usize,
        target: usize,
    },
    Merge {
        source: usize,
        target: usize,
    },
}

fn format_receipt(number: u8) -> String {
    format!(r#"{{"number":{number}}}"#)
}

impl ReplicaState {
    /// Opens a replica on a copy of `disk`.
    fn open_copy(disk: &FaultyDisk, seed: usize) -> Self {
        let disk = disk.simulate_restart();
        let options = ReplicaOptions {
            limits: StoreLimits { segment_entries: 6, ..StoreLimits::default() },
            seed: Hash::digest(seed.to_le_bytes()).0.into(),
            ..ReplicaOptions::new(|| NOW)
        };
        let replica = Replica::open(disk.replica_directory(), options).unwrap();
        Self { disk, replica }
    }

    fn import_feeds(&self, source: &Self) {
        // The sender is never a feed's writer, so that the lower quota for a writer's own branches does not apply.
        let sender_key = source.replica.witness_key();
        let source_store = source.replica.store();
        for feed in source_store.list_feeds() {
            for chunk in export_chunks(source_store, &feed, 0) {
                let outcome = self.replica.store().import_chunk(&chunk, &sender_key).unwrap();
                assert_ne!(outcome, ImportOutcome::MissingBase);
            }
        }
    }

    /// Returns a copy of `self` that has imported every feed of `other`.
    fn merge_with(&self, other: &Self) -> Self {
        let merged = Self::open_copy(&self.disk, usize::MAX);
        merged.import_feeds(other);
        merged
    }

    /// Returns what a client can observe: the superroot, placements, fork evidence and policy.
    fn take_snapshot(&self) -> impl PartialEq + Debug + use<> {
        let store = self.replica.store();
        let placements: Vec<_> = (0..RECEIPT_COUNT)
            .map(|number| receipt::id(format_receipt(number).as_bytes()).unwrap())
            .flat_map(|id| store.find_placements(&id).unwrap())
            .map(|entry| (entry.sort_key(), store.find_entry_branch_id(&entry).unwrap()))
            .collect();
        let fork_evidence: Vec<_> =
            store.list_forked_origins().iter().map(|origin| store.build_fork_evidence(origin).unwrap()).collect();
        (store.compute_superroot(), placements, fork_evidence, store.metadata().roster.policy().to_string())
    }
}

/// Returns the states after `steps`. States 0 and 1 start as clones of one replica, and state 2 as another replica.
fn build_states(steps: &[Step]) -> [ReplicaState; STATE_COUNT] {
    let mut states = [
        ReplicaState::open_copy(&CLUSTER_DISKS[0], 0),
        ReplicaState::open_copy(&CLUSTER_DISKS[0], 1),
        ReplicaState::open_copy(&CLUSTER_DISKS[1], 2),
    ];
    for (step, seed) in steps.iter().zip(STATE_COUNT..) {
        match step {
            Step::Write { index, receipt_numbers } => {
                let submission = build_submission(receipt_numbers.iter().copied().map(format_receipt));
                states[*index].replica.append_submissions(&[submission]).remove(0).unwrap();
            }
            Step::Clone { source, target } => states[*target] = ReplicaState::open_copy(&states[*source].disk, seed),
            Step::Merge { source, target } => states[*target].import_feeds(&states[*source]),
        }
    }
    states
}

fn generate_steps() -> impl Strategy<Value = Vec<Step>> {
    let write = (0..STATE_COUNT, prop::collection::vec(0..RECEIPT_COUNT, 1..5))
        .prop_map(|(index, receipt_numbers)| Step::Write { index, receipt_numbers });
    let clone = (0..STATE_COUNT, 0..STATE_COUNT).prop_map(|(source, target)| Step::Clone { source, target });
    let merge = (0..STATE_COUNT, 0..STATE_COUNT).prop_map(|(source, target)| Step::Merge { source, target });
    prop::collection::vec(prop_oneof![6 => write, 1 => clone, 1 => merge], 0..20)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn merge_is_commutative(steps in generate_steps()) {
        let [a, b, _] = build_states(&steps);
        prop_assert_eq!(a.merge_with(&b).take_snapshot(), b.merge_with(&a).take_snapshot());
    }

    #[test]
    fn merge_is_associative(steps in generate_steps()) {
        let [a, b, c] = build_states(&steps);
        let left_grouped = a.merge_with(&b).merge_with(&c);
        let right_grouped = a.merge_with(&b.merge_with(&c));
        prop_assert_eq!(left_grouped.take_snapshot(), right_grouped.take_snapshot());
    }

    #[test]
    fn merge_is_idempotent(steps in generate_steps()) {
        let [a, b, _] = build_states(&steps);
        prop_assert_eq!(a.merge_with(&a).take_snapshot(), a.take_snapshot());
        let merged = a.merge_with(&b);
        prop_assert_eq!(merged.merge_with(&b).merge_with(&a).take_snapshot(), merged.take_snapshot());
    }

    #[test]
    fn merge_keeps_every_head_of_both_sides(steps in generate_steps()) {
        let [a, b, _] = build_states(&steps);
        let merged = a.merge_with(&b);
        for checkpoint in [a, b].iter().flat_map(|state| state.replica.store().list_heads()) {
            let branch = merged.replica.store().find_branch_with_head(&checkpoint.origin, &checkpoint.head).unwrap();
            prop_assert!(branch.is_some());
        }
    }
}

#[test]
fn writes_to_the_cloned_states_produce_a_fork() {
    let steps =
        [Step::Write { index: 0, receipt_numbers: vec![1] }, Step::Write { index: 1, receipt_numbers: vec![2, 3] }];
    let [a, b, _] = build_states(&steps);
    assert_eq!(a.merge_with(&b).replica.store().list_forked_origins().len(), 1);
}
