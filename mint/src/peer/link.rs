//! One connection to another replica, and the calls that are pending on it.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    error::PeerError,
    wire::{PeerEnvelope, PeerRequest, PeerResponse, WireError, encode_postcard},
};

/// Identifies one connection to another replica. It is never zero.
pub type LinkId = u64;

/// The link id that stands for this process.
pub const LOCAL_LINK: LinkId = 0;

type WireResult = Result<PeerResponse, WireError>;

/// A connection to another replica.
pub struct Link {
    /// The replica key that the other end has proved it holds.
    pub public_key: Vec<u8>,
    enqueue: Box<dyn Fn(Bytes) -> bool + Send + Sync>,
    /// By request id.
    pending_calls: Mutex<HashMap<u64, oneshot::Sender<WireResult>>>,
}

/// Removes a pending call from its link when the caller stops waiting.
struct PendingCallGuard<'a> {
    link: &'a Link,
    request_id: u64,
}

impl Drop for PendingCallGuard<'_> {
    fn drop(&mut self) {
        self.link.pending_calls.lock().remove(&self.request_id);
    }
}

impl Link {
    /// `enqueue` queues a message without blocking, and returns false if it cannot.
    pub fn new(public_key: Vec<u8>, enqueue: impl Fn(Bytes) -> bool + Send + Sync + 'static) -> Self {
        Self { public_key, enqueue: Box::new(enqueue), pending_calls: Mutex::default() }
    }

    /// Queues an encoded [`PeerEnvelope`]. Returns false if the message was dropped.
    pub fn send_message(&self, message: Bytes) -> bool {
        (self.enqueue)(message)
    }

    /// Sends `request`, and waits at most `timeout` for its response.
    pub async fn call_peer(
        &self,
        request_id: u64,
        request: PeerRequest,
        timeout: Duration,
    ) -> Result<PeerResponse, PeerError> {
        let (sender, receiver) = oneshot::channel();
        self.pending_calls.lock().insert(request_id, sender);
        let _guard = PendingCallGuard { link: self, request_id };
        let is_sent = self.send_message(encode_postcard(&PeerEnvelope::Request(request_id, request)));
        if !is_sent {
            return Err(PeerError::NotLeader);
        }
        match tokio::time::timeout(timeout, receiver).await {
            Ok(Ok(result)) => result.map_err(PeerError::from_wire),
            Ok(Err(_)) | Err(_) => Err(PeerError::Timeout),
        }
    }

    /// Passes `result` to the caller of request `request_id`, if it is still waiting.
    pub fn complete_call(&self, request_id: u64, result: WireResult) {
        let sender = self.pending_calls.lock().remove(&request_id);
        if let Some(sender) = sender {
            let _ = sender.send(result);
        }
    }

    /// Makes every pending call fail with [`PeerError::Timeout`].
    pub fn abort_calls(&self) {
        self.pending_calls.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: PeerRequest = PeerRequest::GetInfo { epoch: None };

    #[tokio::test]
    async fn an_unsent_request_is_known_to_have_had_no_effect() {
        let link = Link::new(Vec::new(), |_| false);
        assert!(matches!(link.call_peer(1, REQUEST, Duration::MAX).await, Err(PeerError::NotLeader)));
        assert!(link.pending_calls.lock().is_empty());
    }

    #[tokio::test]
    async fn a_sent_request_without_a_response_has_an_unknown_outcome() {
        let link = Link::new(Vec::new(), |_| true);
        assert!(matches!(link.call_peer(1, REQUEST, Duration::ZERO).await, Err(PeerError::Timeout)));
        assert!(link.pending_calls.lock().is_empty());

        let (result, ()) =
            tokio::join!(biased; link.call_peer(2, REQUEST, Duration::MAX), async { link.abort_calls() });
        assert!(matches!(result, Err(PeerError::Timeout)));
    }
}
