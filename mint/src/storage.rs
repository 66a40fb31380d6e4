//! What a shard stores outside its feed: a member's state in sled, and the minter's lease and fence in etcd.

pub mod etcd;
pub(crate) mod lease;
pub(crate) mod state_store;
