//! The shard runtime: group members, the leader that mints, key stores and the ceremony.
//!
//! `counterfoil-shard` has the rules as pure functions. [`ShardService`] runs them in a replica, over the peer links
//! that the server adds to it.
//!
//! Each module uses only those above it, which `tests/layers.rs` checks:
//!
//! ```text
//! blocking   runs blocking work off the async threads
//! error      ServiceError and the errors that it wraps
//! peer       wire format, RPC, and the routes to each shard's minter
//! storage    the sled state store, etcd and the leader lease
//! keys       file, PKCS#11, KMS and FROST keys: bytes in, signature out
//! context    ShardContext, which holds all of the above for one replica
//! history    lookups in the logged entries of shards
//! member     ledger replay and voting
//! leader     batch commits, replication and request handlers
//! ceremony   the coordinator, the plan of an epoch, and quarantine
//! service    owns the members, routes requests and reports status
//! ```

mod blocking;
mod ceremony;
mod context;
pub mod error;
#[cfg(test)]
mod golden;
mod history;
mod keys;
mod leader;
mod member;
pub mod peer;
mod service;
pub mod storage;

pub use error::ServiceError;
pub use keys::Pkcs11Config;
pub use peer::{
    link::LinkId,
    request::{ResponseStatus, ShardRequest, ShardResponse},
};
pub use service::{ShardService, ShardServiceConfig};
pub use storage::etcd::EtcdConfig;
