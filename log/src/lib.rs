//! Durable feeds, group commit and indexes.
//!
//! A [`Feed`] is one append-only log on disk. A [`Store`] is the union of the feeds that a replica holds, with the
//! [`ClusterMetadata`] derived from them. A [`Replica`] adds the keys, and writes one of those feeds.

pub mod archive;
pub mod audit;
pub mod backup;
pub mod block;
pub mod bucket;
mod commit_queue;
pub mod disk;
mod error;
mod feed;
mod frame;
#[cfg(test)]
mod golden;
mod index;
pub mod metadata;
mod replica;
pub mod search;
mod segment;
mod segment_object;
mod signed_head;
pub mod site;
mod store;
mod stub;
mod tree;

pub use commit_queue::CommitQueue;
pub use error::{BucketFailure, Corruption, CorruptionCause, Error, ErrorKind, InvalidInput, Refusal, Result};
pub use feed::{CosignedHead, Feed, StoredEntry};
pub use metadata::{ClusterMetadata, UpgradeRequired};
pub use replica::{
    ADMIN_TOKEN_FILE, AppendResult, Invitation, OWNER_KEY_FILE, POLICY_FILE, Replica, ReplicaOptions, Submission,
    ValidatedReceipt, WITNESSED_DIRECTORY,
};
pub use signed_head::SignedHead;
pub use store::{Chunk, ImportOutcome, ProofResult, Store, StoreLimits};
