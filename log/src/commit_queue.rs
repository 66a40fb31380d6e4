//! Group commit, with no timer: a single write is committed at once, and those that arrive during a sync share the
//! next.

use std::{
    sync::{Arc, mpsc},
    thread,
};

use crate::{AppendResult, Replica, Result, Submission, ValidatedReceipt, feed::MAX_COMMIT_BYTES};

type Reply = Box<dyn FnOnce(Result<Vec<AppendResult>>) + Send>;

/// The queue of a replica's commit thread, which exits once the queue is dropped and empty.
pub struct CommitQueue(mpsc::SyncSender<(Submission, Reply)>);

impl CommitQueue {
    /// How many submissions may wait.
    pub const CAPACITY: usize = 8192;

    /// Starts the commit thread. It calls `on_commit` after each batch, before the batch's replies.
    pub fn start(replica: Arc<Replica>, on_commit: impl Fn() + Send + 'static) -> std::io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel::<(Submission, Reply)>(Self::CAPACITY);
        thread::Builder::new().name("commit".into()).spawn(move || {
            while let Ok(first) = receiver.recv() {
                let mut submissions = Vec::new();
                let mut replies = Vec::new();
                let mut accounted_bytes = 0;
                for (submission, reply) in std::iter::once(first).chain(receiver.try_iter()) {
                    accounted_bytes += submission.receipts.iter().map(ValidatedReceipt::accounted_bytes).sum::<u64>();
                    submissions.push(submission);
                    replies.push(reply);
                    if accounted_bytes >= MAX_COMMIT_BYTES / 2 {
                        break;
                    }
                }
                let results = replica.append_submissions(&submissions);
                on_commit();
                for (reply, result) in replies.into_iter().zip(results) {
                    reply(result);
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// Queues a submission. Returns false, without calling `reply`, if the queue is full.
    #[must_use]
    pub fn submit(
        &self,
        submission: Submission,
        reply: impl FnOnce(Result<Vec<AppendResult>>) + Send + 'static,
    ) -> bool {
        self.0.try_send((submission, Box::new(reply))).is_ok()
    }
}
