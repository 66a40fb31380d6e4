//! The member that mints: it decides requests, commits them in batches, and replicates each batch to its group.
//!
//! One thread runs the commit loop in [`minter`]. Each period for which it holds the shard is a [`term::LeaderTerm`], which
//! request handlers share.

mod feed_signer;
mod handlers;
mod minter;
mod purpose_keys;
mod replication;
mod signing;
mod status;
mod term;
mod timers;
mod verifier;

pub use minter::spawn_minter;
pub use status::build_signer_status;
pub use term::ActiveTerm;
