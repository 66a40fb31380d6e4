//! The methods of [`Client`](crate::Client), one module for each group of routes.

pub mod append;
pub mod capabilities;
mod cases;
mod cluster;
mod feeds;
pub mod proofs;
pub mod query;
mod shards;
mod signed_checkpoints;
mod signer;
pub mod tail;
mod tokens;
