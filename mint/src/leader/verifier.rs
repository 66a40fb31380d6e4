//! Verifies the signatures of concurrent requests in batches.

use std::sync::Arc;

use counterfoil_shard::signatures::verify_batch;
use counterfoil_verify::key::SignedMessage;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::blocking::run_blocking;

/// A smaller batch takes less time to verify than to pass to another thread.
const MIN_BLOCKING_BATCH_SIZE: usize = 8;

#[derive(Default)]
struct Queue {
    messages: Vec<SignedMessage>,
    /// One for each of `messages`.
    result_senders: Vec<oneshot::Sender<bool>>,
    /// Whether a task is draining the queue.
    has_task: bool,
}

/// Collects the signatures of requests that arrive together. Each waiting request adds one, which bounds the queue.
#[derive(Default)]
pub struct BatchVerifier {
    queue: Mutex<Queue>,
}

impl BatchVerifier {
    /// Returns true if the signature of `message` is valid.
    pub async fn verify_signature(self: &Arc<Self>, message: SignedMessage) -> bool {
        let (sender, receiver) = oneshot::channel();
        {
            let mut queue = self.queue.lock();
            queue.messages.push(message);
            queue.result_senders.push(sender);
            if !queue.has_task {
                queue.has_task = true;
                tokio::spawn(self.clone().drain_queue());
            }
        }
        receiver.await.unwrap_or(false)
    }

    async fn drain_queue(self: Arc<Self>) {
        // Let the other requests that are ready join the first batch.
        tokio::task::yield_now().await;
        while let Some(Queue { messages, result_senders, .. }) = self.take_batch() {
            let results = if messages.len() < MIN_BLOCKING_BATCH_SIZE {
                verify_each(&messages)
            } else {
                run_blocking(move || verify_each(&messages)).await
            };
            for (sender, is_valid) in result_senders.into_iter().zip(results) {
                // The caller may have disconnected.
                let _ = sender.send(is_valid);
            }
        }
    }

    /// Takes all that is queued. If it returns `None`, the calling task must end.
    fn take_batch(&self) -> Option<Queue> {
        let mut queue = self.queue.lock();
        let batch = std::mem::take(&mut *queue);
        queue.has_task = !batch.messages.is_empty();
        queue.has_task.then_some(batch)
    }
}

/// Verifies `messages` together, and one by one only if that fails.
fn verify_each(messages: &[SignedMessage]) -> Vec<bool> {
    let are_all_valid = verify_batch(messages);
    if are_all_valid || messages.len() == 1 {
        return vec![are_all_valid; messages.len()];
    }
    messages.chunks(1).map(verify_batch).collect()
}

#[cfg(test)]
mod tests {
    use counterfoil_verify::{VerifierKey, text::encode_base64};
    use futures_util::future::join_all;

    use super::*;
    use crate::golden::create_key;

    fn create_signed_message(number: usize) -> SignedMessage {
        let key = create_key("agent");
        let message = format!("request {number}");
        let signature = encode_base64(key.sign_bytes(message.as_bytes()));
        SignedMessage { key: key.verifier().clone(), message, signature }
    }

    #[tokio::test]
    async fn only_a_forgery_and_a_key_of_small_order_fail_in_a_batch() {
        let mut messages: Vec<_> = (0..20).map(create_signed_message).collect();
        messages[7].message.push('!');
        // With the identity point as the key and as R, and zero as S, the equation holds for any message.
        let mut identity_signature = [0; 64];
        identity_signature[0] = 1;
        messages[11].key = VerifierKey::from_ed25519("weak", identity_signature.first_chunk().unwrap());
        messages[11].signature = encode_base64(identity_signature);

        let verifier = Arc::new(BatchVerifier::default());
        let results = join_all(messages.into_iter().map(|message| verifier.verify_signature(message))).await;
        assert_eq!((0..20).filter(|index| !results[*index]).collect::<Vec<_>>(), [7, 11]);
    }

    #[tokio::test]
    async fn the_verifier_restarts_after_its_queue_is_empty() {
        let verifier = Arc::new(BatchVerifier::default());
        for number in 0..3 {
            assert!(verifier.verify_signature(create_signed_message(number)).await);
        }
    }
}
