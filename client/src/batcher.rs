//! Combining pending calls into one request. There is no timer: a lone call is sent at once, and the calls that
//! arrive while a request is in flight form the next batch.

pub(crate) mod shard;

use counterfoil_api::ErrorCode;
use tokio::sync::{mpsc, oneshot};

use crate::{Error, Result};

const QUEUE_CAPACITY: usize = 4096;

/// Sends one kind of batch.
pub(crate) trait BatchSender: Send + Sync + 'static {
    type Item: Send;
    type Output: Send;

    const MAX_ITEMS: usize;
    /// Whether an item is still sent after its caller has dropped the future.
    const SENDS_ABANDONED_ITEMS: bool;

    /// Returns one result for each item, in order.
    fn send_batch(&self, items: Vec<Self::Item>) -> impl Future<Output = Vec<Result<Self::Output>>> + Send;

    /// Whether a batch that fails because of an outage also fails the items that are queued behind it.
    fn fails_queue_on_outage(&self) -> bool {
        true
    }
}

struct PendingCall<S: BatchSender> {
    item: S::Item,
    caller: oneshot::Sender<Result<S::Output>>,
}

/// The handle of a background task that sends batches one at a time. The task ends with the last clone.
pub(crate) struct Batcher<S: BatchSender>(mpsc::Sender<PendingCall<S>>);

impl<S: BatchSender> Clone for Batcher<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: BatchSender> Batcher<S> {
    /// Spawns the task on the current Tokio runtime.
    pub fn start(sender: S) -> Self {
        let (handle, queue) = mpsc::channel(QUEUE_CAPACITY);
        tokio::spawn(run_batch_loop(sender, queue));
        Self(handle)
    }

    /// Queues `item` before returning, so items are sent in the order of the calls.
    pub fn submit(&self, item: S::Item) -> Result<impl Future<Output = Result<S::Output>> + use<S>> {
        const QUEUE_FULL: Error = Error::QueueFull { capacity: QUEUE_CAPACITY };
        let (caller, result) = oneshot::channel();
        self.0.try_send(PendingCall { item, caller }).map_err(|_| QUEUE_FULL)?;
        Ok(async move { result.await.map_err(|_| QUEUE_FULL)? })
    }
}

async fn run_batch_loop<S: BatchSender>(sender: S, mut queue: mpsc::Receiver<PendingCall<S>>) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, S::MAX_ITEMS).await > 0 {
        batch.retain(|call| S::SENDS_ABANDONED_ITEMS || !call.caller.is_closed());
        if batch.is_empty() {
            continue;
        }
        let (items, callers): (Vec<_>, Vec<_>) = batch.drain(..).map(|call| (call.item, call.caller)).unzip();
        let results = sender.send_batch(items).await;
        // Otherwise each queued batch would in turn wait for the timeout of a dead replica or a lost majority.
        if sender.fails_queue_on_outage()
            && let Some(Err(outage)) = results.first()
            && results.iter().all(|result| result.as_ref().is_err_and(is_outage))
        {
            while let Ok(call) = queue.try_recv() {
                let _ = call.caller.send(Err(outage.clone()));
            }
        }
        for (caller, result) in callers.into_iter().zip(results) {
            let _ = caller.send(result);
        }
    }
}

fn is_outage(error: &Error) -> bool {
    error.is_unreachable() || error.code() == Some(&ErrorCode::NoMajority)
}

/// The results of a batch of `item_count` items whose request failed as a whole.
pub(crate) fn repeat_error<T>(error: &Error, item_count: usize) -> Vec<Result<T>> {
    (0..item_count).map(|_| Err(error.clone())).collect()
}
