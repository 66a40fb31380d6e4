//! The response of `GET /v1/status`.

use counterfoil_verify::{Hash, VerifierKey, record::Role};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::shards::ShardStatus;

/// The state of a replica, and its view of the cluster.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct StatusResponse {
    /// A hash of all heads. Replicas with the same superroot hold the same entries.
    pub superroot: Hash,
    /// The responding replica.
    pub replica: ReplicaStatus,
    /// The lowest format level of the unretired members other than mirrors. No feature of a higher level is used.
    #[serde(default = "get_default_format_level")]
    pub format_level: u32,
    /// A description of the cosignatures that a proof needs.
    pub quorum: String,
    /// Every feed and branch that the replica holds, sorted by origin.
    pub feeds: Vec<FeedStatus>,
    /// The other active members.
    pub peers: Vec<PeerStatus>,
    /// The feeds that have forked.
    pub forks: Vec<ForkStatus>,
    /// The current epoch of every shard.
    pub shards: Vec<ShardStatus>,
    /// Conditions that need an operator.
    pub alarms: Vec<String>,
    /// Conditions that an operator should know of, but that are not faults.
    pub notes: Vec<String>,
}

/// A replica that reports no level runs release 0.1.0, which reads level 1.
fn get_default_format_level() -> u32 {
    1
}

/// The responding replica.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ReplicaStatus {
    /// The replica's name.
    pub name: String,
    /// The key that authenticates it to its peers.
    pub key: VerifierKey,
    /// Its role. Null if it is no longer a member.
    pub role: Option<Role>,
    /// The URL that peers use.
    pub url: String,
    /// Whether it has no pending entry to write. Until then its superroot can change without a request.
    pub at_rest: bool,
    /// The key with which it cosigns logs outside the cluster, if it witnesses any.
    pub outside_witness_key: Option<VerifierKey>,
    /// The format level that it has logged. Null for a mirror or a retired replica, and absent in 0.1.0.
    pub format_level: Option<u32>,
}

/// One feed, or one branch of a forked feed.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FeedStatus {
    /// The feed's origin.
    pub origin: String,
    /// The number of entries that the replica holds.
    pub size: u64,
    /// The Merkle root of those entries.
    pub root: Hash,
    /// The key that signs the feed's checkpoints.
    pub vkey: VerifierKey,
    /// The branch's id, if the feed has forked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// Whether witnesses still cosign new entries of the feed.
    pub cosignable: bool,
    /// The number of entries that the quorum has cosigned.
    pub cosigned_size: u64,
    /// The time since the quorum last cosigned the feed. Null if it never has.
    pub cosignature_age_seconds: Option<u64>,
}

/// Another member, as the responding replica sees it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PeerStatus {
    /// The peer's name.
    pub name: String,
    /// Its role.
    pub role: Role,
    /// The last URL that it logged, if any.
    pub url: Option<String>,
    /// Whether a link to it is open.
    pub connected: bool,
    /// The number of this replica's entries that it lacked at its last report, if it has reported.
    pub lag: Option<u64>,
    /// The time since its last message, if any has arrived.
    pub last_heard_seconds: Option<u64>,
    /// The number of its messages that were forged or malformed.
    pub faults: u64,
    /// The format level that it has logged, or 1 if none. Null for a mirror, and absent in 0.1.0.
    pub format_level: Option<u32>,
}

/// A feed that has forked.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ForkStatus {
    /// The feed's origin.
    pub origin: String,
    /// The id of each branch.
    pub branches: Vec<String>,
}

#[cfg(test)]
mod tests {
    use counterfoil_verify::SigningKey;
    use serde_json::json;

    use super::*;

    #[test]
    fn status_without_format_levels_parses() {
        let key = SigningKey::from_seed("alpha", &[1; 32]).unwrap();
        let status = json!({
            "superroot": Hash::default(), "quorum": "", "feeds": [], "forks": [], "shards": [], "alarms": [], "notes": [],
            "replica": {"name": "alpha", "key": key.verifier(), "role": "witness", "url": "", "at_rest": true},
            "peers": [{"name": "beta", "role": "witness", "connected": true, "faults": 0}],
        });
        let status: StatusResponse = serde_json::from_str(&status.to_string()).unwrap();
        assert_eq!(status.format_level, 1);
        assert_eq!(status.replica.format_level, None);
        assert_eq!(status.peers[0].format_level, None);
    }
}
