//! Runs a workload on a replica while injecting disk faults, and checks the invariants after each fault.

use std::{ops::Range, panic};

use counterfoil_log::{Replica, Result};
use counterfoil_tests::faulty_disk::{DiskFault, FaultyDisk};
use rand::{SeedableRng, rngs::StdRng};

use crate::{
    invariants::InvariantChecker,
    support::{RECEIPT_COUNT, append_receipts, build_options, build_options_with_segment_size, start_replica},
};

/// What happens to the process after a fault.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RecoveryAction {
    /// The process keeps running. If it has crashed, it restarts.
    Continue,
    Restart,
    PowerLoss,
}

#[derive(Debug, Clone, Copy)]
pub struct PlannedFault {
    /// The number of disk operations that succeed first, counted from the start or from the previous fault.
    pub operation_offset: u64,
    pub fault: DiskFault,
    pub recovery: RecoveryAction,
}

/// A fault that has been injected into the disk.
struct PendingFault {
    operation: u64,
    recovery: RecoveryAction,
}

#[derive(Clone)]
pub enum Step {
    Append(Range<u32>),
    RunMaintenance,
    Flush,
}

pub struct Workload {
    pub segment_entries: u64,
    /// The number of leading steps that [`Self::get_operation_range`] excludes.
    pub setup_step_count: usize,
    pub steps: Vec<Step>,
}

impl Workload {
    /// Runs the first `step_count` steps without faults, and returns the disk.
    pub fn run_steps(&self, step_count: usize) -> FaultyDisk {
        let mut run = FaultRun::new(self.segment_entries, 0);
        run.run_steps(&self.steps[..step_count], &[]);
        run.disk
    }

    /// Returns the numbers of the disk operations that follow the setup steps in a run without faults.
    pub fn get_operation_range(&self) -> Range<u64> {
        let start = self.run_steps(self.setup_step_count).operation_count();
        let end = self.run_steps(self.steps.len()).operation_count();
        start..end
    }

    /// Runs every step with `faults`. `seed` decides which unsynced writes survive each power loss.
    pub fn assert_invariants_hold(&self, faults: &[PlannedFault], seed: u64) {
        let result = panic::catch_unwind(|| {
            let mut run = FaultRun::new(self.segment_entries, seed);
            run.run_steps(&self.steps, faults);
            run.check_final_state();
        });
        assert!(result.is_ok(), "an invariant was violated with seed {seed} and faults {faults:?}");
    }
}

struct FaultRun {
    disk: FaultyDisk,
    /// `None` while no process is running.
    replica: Option<Replica>,
    /// Whether `Replica::start` has succeeded in the current process.
    has_started: bool,
    open_count: u8,
    segment_entries: u64,
    checker: InvariantChecker,
    rng: StdRng,
}

impl FaultRun {
    fn new(segment_entries: u64, seed: u64) -> Self {
        Self {
            disk: FaultyDisk::default(),
            replica: None,
            has_started: false,
            open_count: 0,
            segment_entries,
            checker: InvariantChecker::default(),
            rng: StdRng::seed_from_u64(seed),
        }
    }

    /// Runs `steps`, and retries each step that a fault interrupts, as a client would.
    fn run_steps(&mut self, steps: &[Step], faults: &[PlannedFault]) {
        let mut remaining_faults = faults.iter();
        let mut pending_fault = self.inject_next_fault(&mut remaining_faults);
        for step in steps {
            let mut was_interrupted = false;
            let mut result = self.run_step(step);
            while let Some(PendingFault { operation, recovery }) = pending_fault
                && self.disk.operation_count() > operation
            {
                was_interrupted = true;
                self.apply_recovery_action(recovery);
                pending_fault = self.inject_next_fault(&mut remaining_faults);
                result = self.run_step(step);
            }
            result.expect("a step without a fault must succeed");
            if was_interrupted {
                // Later steps rewrite segments, which could hide that recovery left data only in the page cache.
                self.check_copy_after_power_loss();
            }
        }
    }

    fn inject_next_fault(&self, faults: &mut std::slice::Iter<PlannedFault>) -> Option<PendingFault> {
        let planned = faults.next()?;
        let operation = self.disk.operation_count() + planned.operation_offset;
        self.disk.inject_fault(operation, planned.fault);
        Some(PendingFault { operation, recovery: planned.recovery })
    }

    /// Opens the replica if no process is running, then runs `step`. Records the heads before and after it.
    fn run_step(&mut self, step: &Step) -> Result<()> {
        let replica = match self.replica.take() {
            Some(replica) => replica,
            None => self.open_replica()?,
        };
        self.checker.record_heads(&replica);
        let result = self.apply_step(&replica, step);
        self.checker.record_heads(&replica);
        self.replica = Some(replica);
        result
    }

    fn open_replica(&mut self) -> Result<Replica> {
        self.open_count += 1;
        self.has_started = false;
        let options = build_options_with_segment_size(self.segment_entries, self.open_count);
        Replica::open(self.disk.replica_directory(), options)
    }

    fn apply_step(&mut self, replica: &Replica, step: &Step) -> Result<()> {
        if !self.has_started {
            replica.start(None)?;
            self.checker.record_start(replica);
            self.has_started = true;
        }
        match step {
            Step::Append(numbers) => {
                let results = append_receipts(replica, numbers.clone())?;
                self.checker.record_append(replica, numbers.clone(), results);
                Ok(())
            }
            Step::RunMaintenance => replica.store().run_maintenance(),
            Step::Flush => replica.store().flush(),
        }
    }

    fn apply_recovery_action(&mut self, recovery: RecoveryAction) {
        self.checker.audit_disk(&self.disk);
        if recovery == RecoveryAction::PowerLoss {
            self.disk = self.disk.simulate_power_loss(&mut self.rng);
            self.replica = None;
            self.checker.audit_disk(&self.disk);
        } else if recovery == RecoveryAction::Restart || self.disk.has_crashed() {
            self.disk = self.disk.simulate_restart();
            self.replica = None;
        }
        self.disk.clear_faults();
    }

    /// Simulates a power loss on a copy of the disk, and checks a replica started on that copy. Returns both.
    fn check_copy_after_power_loss(&mut self) -> (FaultyDisk, Replica) {
        let disk = self.disk.simulate_power_loss(&mut self.rng);
        let replica = start_replica(&disk, build_options(u8::MAX));
        self.checker.check_replica(&replica);
        (disk, replica)
    }

    fn check_final_state(mut self) {
        self.disk.clear_faults();
        let (disk, replica) = self.check_copy_after_power_loss();
        let results = append_receipts(&replica, 0..RECEIPT_COUNT).unwrap();
        self.checker.record_append(&replica, 0..RECEIPT_COUNT, results);
        self.checker.audit_disk(&disk);
    }
}
