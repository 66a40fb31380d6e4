//! U2: a fork adds a verdict, removes no leaf, and leaves every receipt provable.

use std::sync::Arc;

use counterfoil_log::{Feed, ImportOutcome};
use counterfoil_tests::sim::{Simulation, StopMode};
use counterfoil_verify::Hash;

use crate::support::{MINUTE, SECOND, append_offline, export_chunks, export_own_chunks, get_own_feed, isolate_machine};

/// A cluster in which machine 2 has forked its feed. The machine is still isolated, so no replica has detected that.
struct ForkFixture {
    sim: Simulation,
    /// The branch that machine 2 wrote before it was restored.
    original_feed: Arc<Feed>,
    /// A receipt with a quorum, on the original branch.
    cosigned_id: Hash,
    /// A receipt with no quorum, at the same index on the second branch.
    uncosigned_id: Hash,
}

impl ForkFixture {
    fn new() -> Self {
        let mut sim = Simulation::new(1, 3);
        let backup = sim.create_backup(2);
        let original_feed = get_own_feed(&sim, 2);
        let cosigned_id = sim.append_receipts(2, 2)[0];
        sim.run_until_quiescent();
        isolate_machine(&mut sim, 2);
        sim.restore_backup(2, &backup);
        sim.run_until("machine 2 to start without its peers", MINUTE, |sim| sim.machines[2].is_accepting_writes());
        let uncosigned_id = sim.append_receipts(2, 3)[0];
        Self { sim, original_feed, cosigned_id, uncosigned_id }
    }
}

#[test]
fn both_branches_are_kept_and_provable_with_evidence_of_the_fork() {
    let ForkFixture { mut sim, original_feed, cosigned_id, uncosigned_id } = ForkFixture::new();
    let earlier_proof = sim.get_proof(0, &cosigned_id).unwrap();
    sim.network.clear_faults();
    sim.assert_invariants();
    sim.pinned_policy.verify(&earlier_proof).unwrap();
    for index in 0..3 {
        let store = sim.store(index);
        assert_eq!(store.list_branches(original_feed.origin()).len(), 2);
        let evidence = store.build_fork_evidence(original_feed.origin()).unwrap().unwrap();
        assert_eq!(sim.pinned_policy.verify_fork(&evidence).unwrap(), *original_feed.key());

        // Only the receipt with no quorum is logged again.
        assert_eq!(store.find_placements(&cosigned_id).unwrap().len(), 1);
        let placements = store.find_placements(&uncosigned_id).unwrap();
        assert_eq!(placements.len(), 2);
        assert_eq!(placements[0].header(), placements[1].header());
        for id in [cosigned_id, uncosigned_id] {
            let proof = sim.get_proof(index, &id).unwrap();
            assert_eq!(sim.pinned_policy.verify(&proof).unwrap().id(), Some(id));
        }
    }
}

#[test]
fn extensions_of_a_forked_feed_are_not_cosigned() {
    let ForkFixture { mut sim, original_feed, .. } = ForkFixture::new();
    let origin = original_feed.origin();
    let stale_copy = sim.open_replica_copy(2);
    sim.network.clear_faults();
    sim.run_until_quiescent();
    let get_cosigned_heads = |sim: &Simulation| [0, 1].map(|index| sim.get_cosigned_heads(index, origin));
    let initial_heads = get_cosigned_heads(&sim);

    append_offline(&mut sim, &stale_copy, 1);
    for chunk in export_own_chunks(&stale_copy, 0) {
        sim.store(0).import_chunk(&chunk, &stale_copy.public_key()).unwrap();
    }
    sim.run_for(2 * MINUTE);
    let extended_head = stale_copy.get_own_feed().unwrap().head();
    assert!(sim.store(1).find_branch_with_head(origin, &extended_head).unwrap().is_some());
    assert_eq!(get_cosigned_heads(&sim), initial_heads);
    for heads in initial_heads {
        assert_eq!(heads.last(), Some(&original_feed.head()));
    }
}

#[test]
fn a_fork_detected_after_a_rotation_leaves_the_kept_receipts_provable() {
    let ForkFixture { mut sim, uncosigned_id, .. } = ForkFixture::new();
    assert!(sim.rotate_key(2, 2));
    sim.run_for(SECOND);
    sim.network.clear_faults();
    sim.assert_invariants();
    assert!(sim.get_proof(0, &uncosigned_id).is_some());
}

#[test]
fn a_power_loss_after_closing_a_forked_feed_loses_none_of_its_entries() {
    // Each count leaves the random generator in a different state, so the power loss discards different data.
    for receipt_count in 1..=8 {
        let ForkFixture { mut sim, original_feed, uncosigned_id, .. } = ForkFixture::new();
        let original_branch = sim.store(0).list_branches(original_feed.origin()).remove(0);
        let last_chunk = export_chunks(sim.store(0), &original_branch, 0).pop().unwrap();
        let outcome = sim.store(2).import_chunk(&last_chunk, &sim.replica(0).public_key()).unwrap();
        assert_eq!(outcome, ImportOutcome::Forked);
        sim.append_receipts(2, receipt_count);
        sim.stop_machine(2, StopMode::PowerLoss);
        sim.start_machine(2);
        assert!(sim.has_receipt(2, &uncosigned_id));
    }
}

#[test]
fn concurrent_clones_move_to_separate_feeds() {
    let mut sim = Simulation::new(1, 3);
    let clone_index = sim.clone_machine(2);
    sim.run_until_quiescent();
    for _ in 0..20 {
        for index in [2, clone_index] {
            let ids = sim.append_receipts(index, 2);
            assert_eq!(ids.len(), 2);
        }
        sim.run_for(SECOND / 10);
    }
    sim.assert_invariants();
    assert_ne!(get_own_feed(&sim, 2).origin(), get_own_feed(&sim, clone_index).origin());
}
