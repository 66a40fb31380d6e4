//! The interface through which a node sends messages.

use crate::message::Message;

/// Identifies one connection to another process.
pub type LinkId = u64;

/// Delivers a node's outgoing messages. No method may block.
pub trait Transport {
    /// Queues `message` on `link`, or drops it if the link's queue is full.
    fn send(&mut self, link: LinkId, message: &Message);

    /// Closes `link` after sending the messages that are already queued.
    fn close(&mut self, link: LinkId);
}
