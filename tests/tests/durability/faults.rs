//! The fault matrix: each disk fault, at each disk operation of a workload, followed by each recovery action.

use counterfoil_log::{ErrorKind, Result};
use counterfoil_tests::faulty_disk::{DiskFault, FaultyDisk};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{
    fault_run::{PlannedFault, RecoveryAction, Step, Workload},
    support::{
        PopulatedReplica, RECEIPT_COUNT, SEGMENT_ENTRIES, append_receipts, audit_disk, build_options, build_receipt,
        find_files, get_policy, iter_batches, list_frame_offsets, start_replica,
    },
};

const DISK_FAULTS: [DiskFault; 4] =
    [DiskFault::Crash, DiskFault::ErrorWithoutEffect, DiskFault::ErrorAfterEffect, DiskFault::NoSpace];
const RECOVERY_ACTIONS: [RecoveryAction; 3] =
    [RecoveryAction::Continue, RecoveryAction::Restart, RecoveryAction::PowerLoss];
/// The most disk operations that recovery and the next write take, unless they seal a segment.
const MAX_RECOVERY_OPERATIONS: u64 = 16;

/// Covers the first start, sealing, an index merge and packing.
fn build_lifecycle_workload() -> Workload {
    let final_steps = [Step::RunMaintenance, Step::Append(RECEIPT_COUNT - 2..RECEIPT_COUNT + 1), Step::Flush];
    let steps = iter_batches().map(Step::Append).chain(final_steps).collect();
    Workload { segment_entries: SEGMENT_ENTRIES, setup_step_count: 0, steps }
}

/// Has enough single-receipt commits that the feed preallocates zeros, which it then trims when it seals the segment.
fn build_preallocation_workload() -> Workload {
    let batches = (0..33).map(|number| number..number + 1).chain([33..90, 90..91, 91..92]);
    let final_steps = [Step::RunMaintenance, Step::RunMaintenance, Step::Append(92..93)];
    let steps = batches.map(Step::Append).chain(final_steps).collect();
    Workload { segment_entries: 80, setup_step_count: 29, steps }
}

fn check_fault_at_every_operation(fault: DiskFault) {
    for workload in [build_lifecycle_workload(), build_preallocation_workload()] {
        for operation_offset in workload.get_operation_range() {
            for recovery in RECOVERY_ACTIONS {
                // After a crash, `Continue` is the same as `Restart`.
                if fault == DiskFault::Crash && recovery == RecoveryAction::Continue {
                    continue;
                }
                let planned = PlannedFault { operation_offset, fault, recovery };
                workload.assert_invariants_hold(&[planned], operation_offset);
            }
        }
    }
}

#[test]
fn the_workloads_seal_merge_pack_and_preallocate() {
    let preallocation = build_preallocation_workload();
    let disk = preallocation.run_steps(preallocation.setup_step_count + 3);
    let (_, open_segment) = &find_files(&disk, ".segment")[0];
    assert!(open_segment.ends_with(&[0; 4096]), "the open segment was not preallocated");

    let lifecycle = build_lifecycle_workload();
    let disk = lifecycle.run_steps(lifecycle.steps.len());
    let segments = find_files(&disk, ".segment");
    assert_eq!(segments.len(), 6);
    assert_eq!(find_files(&disk, ".index").len(), 2);
    let (_, first_segment) = &segments[0];
    assert!(list_frame_offsets(first_segment).len() < 8, "the single-receipt commits were not packed");
}

#[test]
fn invariants_hold_after_a_crash_at_any_operation() {
    check_fault_at_every_operation(DiskFault::Crash);
}

#[test]
fn invariants_hold_after_an_io_error_that_discards_any_operation() {
    check_fault_at_every_operation(DiskFault::ErrorWithoutEffect);
}

#[test]
fn invariants_hold_after_an_io_error_that_applies_any_operation() {
    check_fault_at_every_operation(DiskFault::ErrorAfterEffect);
}

#[test]
fn invariants_hold_after_the_disk_fills_at_any_operation() {
    check_fault_at_every_operation(DiskFault::NoSpace);
}

/// Testing every combination would take hours, so the faults are sampled by seed. `COUNTERFOIL_FAULT_ROUNDS` sets the
/// number of samples per operation.
#[test]
fn invariants_hold_after_further_faults_during_recovery() {
    let round_count = std::env::var("COUNTERFOIL_FAULT_ROUNDS").map_or(2, |value| value.parse().unwrap());
    for workload in [build_lifecycle_workload(), build_preallocation_workload()] {
        let first_offsets = std::iter::repeat_n(workload.get_operation_range(), round_count).flatten();
        for (first_offset, seed) in first_offsets.zip(0..) {
            let mut rng = StdRng::seed_from_u64(seed);
            let second_offset = rng.random_range(0..MAX_RECOVERY_OPERATIONS);
            let third_offset = rng.random_range(0..2 * MAX_RECOVERY_OPERATIONS);
            let faults = [first_offset, second_offset, third_offset].map(|operation_offset| PlannedFault {
                operation_offset,
                fault: DISK_FAULTS[rng.random_range(0..DISK_FAULTS.len())],
                recovery: RECOVERY_ACTIONS[rng.random_range(0..RECOVERY_ACTIONS.len())],
            });
            workload.assert_invariants_hold(&faults, seed);
        }
    }
}

#[test]
fn invariants_hold_after_any_fault_during_recovery_from_a_failed_sync() {
    let steps = vec![Step::Append(0..1), Step::Append(1..60)];
    let workload = Workload { segment_entries: 100, setup_step_count: 1, steps };
    let sync_operation = workload.get_operation_range().start + 1;
    let failed_syncs = RECOVERY_ACTIONS.map(|recovery| PlannedFault {
        operation_offset: sync_operation,
        fault: DiskFault::ErrorWithoutEffect,
        recovery,
    });
    for failed_sync in failed_syncs {
        for operation_offset in 0..MAX_RECOVERY_OPERATIONS {
            for fault in DISK_FAULTS {
                for recovery in RECOVERY_ACTIONS {
                    let second_fault = PlannedFault { operation_offset, fault, recovery };
                    workload.assert_invariants_hold(&[failed_sync, second_fault], operation_offset);
                }
            }
        }
    }
}

/// A rename whose directory was never synced appears complete to the next start.
#[test]
fn invariants_hold_after_a_power_loss_during_recovery_from_a_crash_in_the_first_start() {
    let workload = Workload { segment_entries: 100, setup_step_count: 0, steps: vec![Step::Append(0..1)] };
    let plan_crash = |operation_offset, recovery| PlannedFault { operation_offset, fault: DiskFault::Crash, recovery };
    for first_offset in workload.get_operation_range() {
        for second_offset in 0..MAX_RECOVERY_OPERATIONS {
            let faults = [
                plan_crash(first_offset, RecoveryAction::Restart),
                plan_crash(second_offset, RecoveryAction::PowerLoss),
            ];
            for sample_index in 0..3 {
                workload.assert_invariants_hold(&faults, first_offset * 100 + second_offset * 3 + sample_index);
            }
        }
    }
}

#[track_caller]
fn assert_storage_error<T: std::fmt::Debug>(result: Result<T>) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Storage, "{error}");
}

#[test]
fn after_a_failed_sync_the_feed_rejects_appends_until_recovery_succeeds() {
    let disk = FaultyDisk::default();
    let replica = start_replica(&disk, build_options(0));
    let feed = replica.get_own_feed().unwrap();
    let initial = feed.signed_head().unwrap();
    disk.inject_fault(disk.operation_count() + 1, DiskFault::ErrorWithoutEffect);
    assert_storage_error(append_receipts(&replica, 0..10));
    // Recovery has three operations: it truncates, rewrites the last head, and syncs.
    for operation_offset in 0..3 {
        disk.inject_fault(disk.operation_count() + operation_offset, DiskFault::ErrorWithoutEffect);
        assert_storage_error(append_receipts(&replica, 10..11));
        assert!(feed.write_error().is_some());
        assert_eq!(feed.signed_head(), Some(initial));
    }

    let results = append_receipts(&replica, 10..11).unwrap();
    assert_eq!(results[0].index, initial.head.size);
    let report = audit_disk(&disk, &get_policy(&replica));
    assert!(report.problems.is_empty(), "{report:#?}");
    let has_segment_note = report.notes.iter().any(|note| note.contains(".segment"));
    assert!(!has_segment_note, "the failed write was not truncated: {report:#?}");
}

#[test]
fn a_full_disk_serves_reads_across_restarts_and_resumes_writes_once_space_is_freed() {
    let populated = PopulatedReplica::new();
    let mut disk = populated.disk.simulate_restart();
    let mut replica = start_replica(&disk, build_options(1));
    disk.inject_fault(disk.operation_count(), DiskFault::NoSpace);
    for seed in 2..4 {
        assert_storage_error(append_receipts(&replica, 500..501));
        assert_storage_error(replica.store().run_maintenance());
        assert!(populated.get_feed(&replica).write_error().is_some());
        assert_eq!(replica.store().find_placements(&build_receipt(7).id()).unwrap().len(), 1);
        disk = disk.simulate_restart();
        replica = start_replica(&disk, build_options(seed));
    }
    assert_storage_error(append_receipts(&replica, 500..501));

    disk.clear_faults();
    replica.store().run_maintenance().unwrap();
    assert!(populated.get_feed(&replica).write_error().is_none(), "maintenance must clear the write error");
    let results = append_receipts(&replica, 500..501).unwrap();
    assert_eq!(&results[0].origin, populated.origin());
    assert_eq!(results[0].index, populated.leaves.len() as u64);
}

#[test]
fn the_first_start_after_an_upgrade_serves_reads_from_a_full_disk() {
    let mut disk = FaultyDisk::default();
    let mut old_options = build_options(1);
    old_options.format_level = counterfoil_log::metadata::BASE_FORMAT_LEVEL;
    let old_replica = start_replica(&disk, old_options);
    append_receipts(&old_replica, 0..1).unwrap();
    disk.inject_fault(disk.operation_count(), DiskFault::NoSpace);
    assert_storage_error(append_receipts(&old_replica, 1..2));
    disk = disk.simulate_restart();

    let replica = start_replica(&disk, build_options(2));
    assert_eq!(replica.store().find_placements(&build_receipt(0).id()).unwrap().len(), 1);
    assert!(!replica.is_quiescent(), "the format level must still be pending");
    assert_storage_error(replica.write_pending_entries());

    disk.clear_faults();
    replica.store().run_maintenance().unwrap();
    replica.write_pending_entries().unwrap();
    assert!(replica.is_quiescent());
}
