//! The bounded queue of frames for one peer.

use std::sync::Arc;

use counterfoil_gossip::{MAX_MESSAGE_BYTES, Message};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::frame::encode_frame;

/// Every frame reserves at least this many bytes, which bounds the number of queued frames as well as their size.
const MIN_RESERVED_BYTES: usize = MAX_MESSAGE_BYTES / 4096;

/// A frame that holds its share of the outbox's capacity until it is dropped.
pub struct QueuedFrame {
    pub bytes: Vec<u8>,
    _reservation: OwnedSemaphorePermit,
}

/// The sending end of a link. Dropping it closes the link once the queued frames have been written.
pub struct Outbox {
    sender: mpsc::UnboundedSender<QueuedFrame>,
    /// One permit for each byte.
    capacity: Arc<Semaphore>,
}

impl Outbox {
    /// Creates an outbox, and the receiver from which the link takes frames to write.
    pub fn new() -> (Self, mpsc::UnboundedReceiver<QueuedFrame>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { sender, capacity: Semaphore::new(MAX_MESSAGE_BYTES).into() }, receiver)
    }

    /// Queues `message`, and returns its frame's length. Returns `None`, and drops the message, if the queue is full
    /// or the link has closed.
    pub fn try_send(&self, message: &Message) -> Option<usize> {
        let bytes = encode_frame(message);
        let length = bytes.len();
        let reservation = self.capacity.clone().try_acquire_many_owned(length.max(MIN_RESERVED_BYTES) as u32).ok()?;
        self.sender.send(QueuedFrame { bytes, _reservation: reservation }).ok()?;
        Some(length)
    }

    /// Returns a handle that does not keep the link open.
    pub fn downgrade(&self) -> WeakOutbox {
        WeakOutbox { sender: self.sender.downgrade(), capacity: self.capacity.clone() }
    }
}

/// A handle to an [`Outbox`] that does not keep its link open.
pub struct WeakOutbox {
    sender: mpsc::WeakUnboundedSender<QueuedFrame>,
    capacity: Arc<Semaphore>,
}

impl WeakOutbox {
    /// Returns the outbox, unless it has been dropped.
    pub fn upgrade(&self) -> Option<Outbox> {
        Some(Outbox { sender: self.sender.upgrade()?, capacity: self.capacity.clone() })
    }
}
