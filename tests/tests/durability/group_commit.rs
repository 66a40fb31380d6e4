//! What is visible before, during and after the single sync of a commit.

use std::sync::{Arc, mpsc};

use counterfoil_log::{AppendResult, CommitQueue, ErrorKind, Replica, Result};
use counterfoil_tests::{
    faulty_disk::{DiskFault, FaultyDisk},
    wait_until,
};

use crate::{
    instrumented_disk::InstrumentedDisk,
    support::{
        audit_disk, build_options_with_segment_size, build_receipt, build_submission, get_policy, try_start_replica,
    },
};

type ResultReceiver = mpsc::Receiver<Result<Vec<AppendResult>>>;

/// Waits for the result of a submission of one receipt.
fn receive_result(receiver: &ResultReceiver) -> Result<AppendResult> {
    let mut results = receiver.recv().expect("the queue must respond to every accepted submission")?;
    Ok(results.remove(0))
}

struct QueueFixture {
    disk: InstrumentedDisk,
    replica: Arc<Replica>,
    queue: CommitQueue,
}

impl QueueFixture {
    fn new() -> Self {
        let disk = InstrumentedDisk::new(FaultyDisk::default());
        let options = build_options_with_segment_size(1 << 16, 0);
        let replica = Arc::new(try_start_replica(disk.replica_directory(), options).unwrap());
        let queue = CommitQueue::start(replica.clone(), || {}).unwrap();
        Self { disk, replica, queue }
    }

    /// Returns `None` if the queue is full.
    fn try_submit_receipt(&self, number: u32) -> Option<ResultReceiver> {
        let (sender, receiver) = mpsc::channel();
        let is_accepted = self.queue.submit(build_submission(number..number + 1), move |result| {
            // The receiver is gone if the test has already failed.
            let _ = sender.send(result);
        });
        is_accepted.then_some(receiver)
    }

    fn submit_receipt(&self, number: u32) -> ResultReceiver {
        self.try_submit_receipt(number).expect("the queue must have capacity")
    }

    /// Submits receipt 0, and calls `action` with its receiver while its sync is blocked.
    fn run_during_sync<T>(&self, action: impl FnOnce(&ResultReceiver) -> T) -> T {
        let sync_guard = self.disk.block_syncs();
        let initial_sync_count = self.disk.sync_count();
        let receiver = self.submit_receipt(0);
        wait_until("the sync to begin", || self.disk.sync_count() > initial_sync_count);
        let output = action(&receiver);
        drop(sync_guard);
        receive_result(&receiver).unwrap();
        output
    }
}

#[test]
fn a_single_write_takes_one_sync() {
    let fixture = QueueFixture::new();
    for number in 0..20 {
        let initial_sync_count = fixture.disk.sync_count();
        receive_result(&fixture.submit_receipt(number)).unwrap();
        assert_eq!(fixture.disk.sync_count() - initial_sync_count, 1);
    }
}

#[test]
fn writes_that_arrive_during_a_sync_share_the_next_and_are_deduplicated() {
    let fixture = QueueFixture::new();
    let initial_sync_count = fixture.disk.sync_count();
    let first_index = fixture.replica.get_own_feed().unwrap().size();
    let receivers: Vec<_> =
        fixture.run_during_sync(|_| (1..=100).chain([0, 50]).map(|number| fixture.submit_receipt(number)).collect());
    let results = receivers.iter().map(|receiver| receive_result(receiver).unwrap());
    let actual: Vec<_> = results.map(|result| (result.index - first_index, result.is_duplicate)).collect();
    let expected: Vec<_> = (1..=100).map(|offset| (offset, false)).chain([(0, true), (50, true)]).collect();
    assert_eq!(actual, expected);
    assert_eq!(fixture.disk.sync_count() - initial_sync_count, 2);
}

#[test]
fn nothing_is_acknowledged_signed_or_readable_before_its_sync_completes() {
    let fixture = QueueFixture::new();
    let feed = fixture.replica.get_own_feed().unwrap();
    let policy = get_policy(&fixture.replica);
    let initial = feed.signed_head().unwrap();
    fixture.run_during_sync(|receiver| {
        assert!(matches!(receiver.try_recv(), Err(mpsc::TryRecvError::Empty)));
        assert_eq!(feed.signed_head(), Some(initial));
        assert!(fixture.replica.store().find_placements(&build_receipt(0).id()).unwrap().is_empty());
        let head_on_disk = audit_disk(&fixture.disk.inner, &policy).feeds[0].head;
        assert_eq!(head_on_disk, initial.head, "a copy of the directory would hold a head that can be rolled back");
    });
    assert_eq!(feed.signed_head().unwrap().head.size, initial.head.size + 1);
}

#[test]
fn a_failed_sync_fails_every_write_that_shared_it() {
    // The blocked sync, the writes of its head and its marker, and the write of the next batch's blocks.
    const OPERATIONS_BEFORE_NEXT_SYNC: u64 = 4;
    let fixture = QueueFixture::new();
    let receivers = fixture.run_during_sync(|_| {
        let disk = &fixture.disk.inner;
        disk.inject_fault(disk.operation_count() + OPERATIONS_BEFORE_NEXT_SYNC, DiskFault::ErrorWithoutEffect);
        [1, 2, 2, 3].map(|number| fixture.submit_receipt(number))
    });
    for receiver in &receivers {
        assert_eq!(receive_result(receiver).unwrap_err().kind(), ErrorKind::Storage);
    }
    let retry_result = receive_result(&fixture.submit_receipt(2)).unwrap();
    assert!(!retry_result.is_duplicate);
}

#[test]
fn a_full_queue_rejects_immediately_and_completes_every_accepted_write() {
    let fixture = QueueFixture::new();
    let receivers: Vec<_> =
        fixture.run_during_sync(|_| (1..20_000).map_while(|number| fixture.try_submit_receipt(number)).collect());
    assert_eq!(receivers.len(), CommitQueue::CAPACITY);
    for receiver in &receivers {
        receive_result(receiver).unwrap();
    }
}
