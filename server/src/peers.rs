//! The gossip node's thread, and the links that carry its messages and those of shards.

mod context;
mod dial;
mod error;
mod frame;
#[cfg(test)]
mod golden;
mod handle;
mod handshake;
mod join;
mod link;
mod node_thread;
mod outbox;

pub use context::PeerContext;
pub use frame::{LINK_PATH, LINK_PROTOCOL};
pub use handle::GossipHandle;
pub use join::join_cluster;
pub use link::accept_link;
pub use node_thread::start_gossip;
