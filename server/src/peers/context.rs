//! The state that the gossip thread and the links share.

use std::sync::Arc;

use counterfoil_log::Replica;
use counterfoil_mint::ShardService;
use prometheus_client::metrics::counter::Counter;

use super::handle::GossipHandle;

/// The parts of a replica that its peer links use.
#[derive(Clone)]
pub struct PeerContext {
    pub replica: Arc<Replica>,
    pub gossip: Arc<GossipHandle>,
    pub shard_service: Arc<ShardService>,
    /// The bytes of gossip messages queued for peers.
    pub sent_bytes: Counter,
}
