//! Checks that a committed change has taken effect. A negative result has the kind `Unavailable`, so it can be polled.

use counterfoil_api::{FeedStatus, ShardState, StatusResponse};
use counterfoil_verify::Hash;

use super::error::{OwnerError, Result};
use crate::Client;

/// Fails unless the replica reports that `shard` is active.
pub async fn check_shard_active(client: &Client, shard: &str) -> Result<()> {
    match client.get_shard(shard).await?.status.state {
        ShardState::Active => Ok(()),
        state => Err(OwnerError::ShardNotActive { shard: shard.into(), state }),
    }
}

/// Returns the replicas' common superroot, if they report that they are linked and have cosigned the same entries.
///
/// `replicas` has one client for each replica of the cluster.
pub async fn check_convergence(replicas: &[Client]) -> Result<Hash> {
    let replica_count = replicas.len();
    let mut statuses = Vec::new();
    for replica in replicas {
        statuses.push(replica.get_status().await?);
    }
    let has_converged = |superroot: &Hash| {
        statuses.iter().all(|status| status.superroot == *superroot && is_settled(status, replica_count))
    };
    statuses
        .first()
        .map(|status| status.superroot)
        .filter(has_converged)
        .ok_or(OwnerError::NotConverged { replica_count })
}

/// Returns true if a replica is linked to every peer, and has nothing left to write or to have cosigned.
fn is_settled(status: &StatusResponse, replica_count: usize) -> bool {
    let linked_peer_count = status.peers.iter().filter(|peer| peer.connected && peer.url.is_some()).count();
    let is_feed_settled =
        |feed: &FeedStatus| !feed.cosignable || feed.cosigned_size == feed.size || awaits_ceremony(status, feed);
    status.replica.at_rest
        && status.feeds.len() >= replica_count
        && linked_peer_count + 1 >= replica_count
        && status.feeds.iter().all(is_feed_settled)
}

/// Returns true if `feed` belongs to a shard whose last batch cannot be cosigned before a ceremony.
fn awaits_ceremony(status: &StatusResponse, feed: &FeedStatus) -> bool {
    status
        .shards
        .iter()
        .filter(|shard| matches!(shard.state, ShardState::Frozen | ShardState::Contested | ShardState::Stopped))
        .any(|shard| feed.origin.starts_with(&format!("counterfoil/shard:{}/", shard.shard)))
}
