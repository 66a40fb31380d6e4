//! Quorum sizes, shared by the cluster's witnesses and by shard groups.

/// The maximum number of replicas that cosign for a cluster or for a shard.
pub const MAX_WITNESSES: usize = 7;

/// Returns the smallest majority of `member_count` members.
pub fn majority_size(member_count: usize) -> usize {
    member_count / 2 + 1
}
