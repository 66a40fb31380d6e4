//! A snapshot of a node's peers and alarms, for the status API and metrics.

use std::{collections::BTreeMap, sync::Arc};

use counterfoil_verify::{VerifierKey, leaf::Time};

/// The size of the longest branch of each feed, by origin.
pub type FeedSizes = Arc<BTreeMap<String, u64>>;

/// What a node knows about one member, across all links to it.
#[derive(Debug, Clone, Default)]
pub struct PeerStatus {
    pub is_connected: bool,
    /// When the last message from the member arrived.
    pub last_seen_at: Time,
    /// When the member last reported its feed sizes, and those sizes.
    pub reported_sizes: Option<(Time, FeedSizes)>,
    /// The number of forged or malformed messages that the member has sent.
    pub invalid_message_count: u64,
}

/// The result of [`Node::get_status`](crate::Node::get_status).
#[derive(Debug, Clone, Default)]
pub struct GossipStatus {
    /// The members that have connected since this process started, by replica key.
    pub peers: BTreeMap<VerifierKey, PeerStatus>,
    /// Problems that need an operator's attention.
    pub alarms: Vec<String>,
}
