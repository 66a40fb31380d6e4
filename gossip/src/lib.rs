//! Replicates feeds between replicas: sync, cosigning, fork detection and repair.
//!
//! A [`Node`] owns no socket and no timer. Its caller passes it [`Event`]s, the elapsed time and a [`Transport`], so
//! the same code runs over sockets and in a simulation. It does read and write the replica's store, so handling an
//! event can block on the disk. Messages may be lost or delayed: each exchange repeats until both sides agree.
//!
//! - A writer pushes each new checkpoint, with its entries, directly to every peer.
//! - Every [`ROUND_INTERVAL`], each replica sends every peer a digest of its state, and exchanges summaries with at
//!   most two peers whose digests differ. It then fetches each missing suffix from one peer at a time. Traffic is
//!   therefore linear in the number of feeds, not quadratic.
//! - A fork needs no message of its own: a head that does not extend the local head is fetched like any other.

#[cfg(test)]
mod golden;
mod message;
mod node;
mod status;
mod transport;

pub use message::{MAX_FIRST_MESSAGE_BYTES, MAX_MESSAGE_BYTES, Message};
pub use node::{Event, Node, ROUND_INTERVAL};
pub use status::{GossipStatus, PeerStatus};
pub use transport::{LinkId, Transport};
