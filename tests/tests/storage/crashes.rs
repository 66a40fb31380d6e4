//! Each disk fault at each disk operation of moving segments, erasing from a moved segment, and recovery.
//!
//! Every case needs its own copy of the bucket, so these tests use an in-memory object store.

use std::sync::Arc;

use counterfoil_log::bucket::Bucket;
use counterfoil_tests::faulty_disk::{DiskFault, FaultyDisk};
use object_store::memory::InMemory;
use rand::{SeedableRng, rngs::StdRng};

use crate::support::{EmbeddedReplica, SECRET_NUMBER, contains_secret, has_secret_object, to_duplicate};

const RECEIPT_COUNT: u32 = 20;

fn open_bucket(objects: &Arc<InMemory>) -> Bucket {
    Bucket::from_store("s3://memory", objects.clone()).unwrap()
}

/// For each fault and each disk operation, runs the due maintenance on copies of `initial_disk` and `initial_objects`,
/// then calls `check` with the surviving or restarted replica.
fn check_every_maintenance_fault(
    initial_disk: &FaultyDisk,
    initial_objects: &InMemory,
    check: impl Fn(&mut EmbeddedReplica),
) {
    for (fault, has_power_loss) in [
        (DiskFault::Crash, true),
        (DiskFault::Crash, false),
        (DiskFault::ErrorWithoutEffect, true),
        (DiskFault::ErrorAfterEffect, false),
        (DiskFault::NoSpace, false),
    ] {
        for operation_offset in 0..u64::MAX {
            let disk = initial_disk.simulate_restart();
            let objects = Arc::new(initial_objects.fork());
            let mut embedded = EmbeddedReplica::start(&disk, open_bucket(&objects));
            let operation = disk.operation_count() + operation_offset;
            disk.inject_fault(operation, fault);
            let result = embedded.run_maintenance();
            if disk.operation_count() <= operation {
                result.unwrap();
                assert!(operation_offset > 10, "maintenance took only {operation_offset} operations");
                break;
            }
            println!("{fault:?} at operation {operation_offset}");
            disk.clear_faults();
            if has_power_loss {
                let disk = disk.simulate_power_loss(&mut StdRng::seed_from_u64(operation_offset));
                embedded = EmbeddedReplica::start(&disk, open_bucket(&objects));
            } else if disk.has_crashed() {
                embedded = EmbeddedReplica::start(&disk.simulate_restart(), open_bucket(&objects));
            }
            check(&mut embedded);
            assert_eq!(embedded.list_corruptions(), []);
            assert_eq!(embedded.run_audit().unwrap(), [""; 0]);
            assert_eq!(embedded.count_local_segments(), 1);
            assert_eq!(embedded.archive.bucket().list("segments").unwrap().len(), embedded.count_moved_segments());
        }
    }
}

#[test]
fn a_fault_at_any_step_of_a_move_loses_nothing_and_only_delays_it() {
    let objects = Arc::new(InMemory::new());
    let initial = EmbeddedReplica::start(&FaultyDisk::default(), open_bucket(&objects));
    let duplicates: Vec<_> = initial.fill_segments(0..RECEIPT_COUNT).iter().map(to_duplicate).collect();
    let heads = initial.replica.store().list_heads();
    check_every_maintenance_fault(&initial.disk, &objects, |embedded| {
        // The first round checks the state that the fault left, and the second the state after maintenance.
        for _ in 0..2 {
            embedded.assert_receipts_readable(0..RECEIPT_COUNT);
            assert_eq!(embedded.fill_segments(0..RECEIPT_COUNT), duplicates);
            assert_eq!(embedded.replica.store().list_heads(), heads);
            embedded.run_maintenance().unwrap();
        }
    });
}

#[test]
fn a_fault_at_any_step_of_erasing_a_moved_body_only_delays_it() {
    let objects = Arc::new(InMemory::new());
    let mut initial = EmbeddedReplica::start(&FaultyDisk::default(), open_bucket(&objects));
    let placements = initial.fill_segments(0..RECEIPT_COUNT);
    initial.run_maintenance().unwrap();
    initial.erase_entry(&placements[SECRET_NUMBER as usize]);
    check_every_maintenance_fault(&initial.disk, &objects, |embedded| {
        embedded.assert_only_secret_erased(0..RECEIPT_COUNT);
        embedded.run_maintenance().unwrap();
        assert!(!has_secret_object(embedded.archive.bucket()));
        let durable_files = embedded.disk.simulate_power_loss(&mut StdRng::seed_from_u64(0)).read_all_files();
        assert!(!durable_files.values().any(contains_secret));
    });
}

#[test]
fn a_power_loss_at_any_step_of_a_recovery_only_delays_it() {
    let initial_objects = Arc::new(InMemory::new());
    let mut original = EmbeddedReplica::start(&FaultyDisk::default(), open_bucket(&initial_objects));
    let key_disk = original.restore_keys_to_new_disk();
    let placements = original.fill_segments(0..RECEIPT_COUNT);
    original.erase_entry(&placements[SECRET_NUMBER as usize]);
    original.run_maintenance().unwrap();
    for operation in 0..u64::MAX {
        println!("crash at operation {operation}");
        let disk = key_disk.simulate_restart();
        let objects = Arc::new(initial_objects.fork());
        disk.inject_fault(operation, DiskFault::Crash);
        // The recovery fails unless it needs fewer operations than `operation`.
        let _ = EmbeddedReplica::recover_from_bucket(&disk, open_bucket(&objects), 0);
        let has_crashed = disk.has_crashed();
        let disk = disk.simulate_power_loss(&mut StdRng::seed_from_u64(operation));
        let mut recovered = EmbeddedReplica::recover_from_bucket(&disk, open_bucket(&objects), 0).unwrap();
        recovered.run_maintenance().unwrap();

        let restarted = EmbeddedReplica::start(&disk.simulate_restart(), open_bucket(&objects));
        // The last four receipts and the tombstone's entry had not moved.
        restarted.assert_only_secret_erased(0..RECEIPT_COUNT - 4);
        assert_eq!(restarted.run_audit().unwrap(), [""; 0]);
        if !has_crashed {
            assert!(operation > 40, "the recovery took only {operation} operations");
            break;
        }
    }
}
