//! Offline verification of Counterfoil receipts, and of any log that follows the C2SP transparency-log formats.
//!
//! Every function is pure: the crate uses no disk, network, clock or async runtime. Checking a receipt takes its
//! [`Proof`] and a [`Policy`] that you pinned earlier.
//!
//! ```
//! use counterfoil_verify::{Policy, Proof};
//!
//! let policy: Policy = include_str!("../example/trust.policy").parse()?;
//! let proof: Proof = include_str!("../example/refund.tlog-proof").parse()?;
//!
//! let verified = policy.verify(&proof)?;
//! verified.bind_receipt(br#"{"order": 1042, "action": "refund"}"#)?;
//! assert_eq!(verified.stamp().writer, "admin");
//! assert!(verified.bind_receipt(br#"{"order": 1043, "action": "refund"}"#).is_err());
//! # Ok::<(), counterfoil_verify::Error>(())
//! ```
//!
//! | Layer | Modules |
//! |---|---|
//! | C2SP formats, for any log | [`merkle`], [`key`], [`note`], [`checkpoint`], [`tile`], [`witness`], [`policy`] |
//! | Receipts | [`json`], [`receipt`], [`fields`], [`dsse`], [`leaf`], [`query`] |
//! | Trust | [`record`], [`roster`], [`shard`] |
//! | Evidence | [`proof`], [`bundle`], [`fork`] |
//!
//! The `openapi` feature implements `utoipa::ToSchema` for the types that the HTTP API sends and receives.

#![warn(missing_docs)]

pub mod artifact;
pub mod broker;
pub mod bundle;
pub mod checkpoint;
mod directive;
pub mod dsse;
pub mod duration;
mod epoch;
pub mod error;
pub mod evidence;
mod fencing;
pub mod fields;
pub mod fork;
#[cfg(test)]
mod golden;
mod hash;
pub mod json;
pub mod key;
mod kind;
pub mod leaf;
pub mod merkle;
pub mod note;
#[cfg(feature = "openapi")]
pub mod openapi;
pub mod policy;
pub mod proof;
pub mod query;
mod quorum;
pub mod receipt;
pub mod record;
pub mod roster;
pub mod shard;
mod signature;
pub mod text;
pub mod tile;
pub mod token;
mod verdict;
pub mod witness;

pub use checkpoint::{Checkpoint, SignedCheckpoint};
pub use error::{Error, ErrorKind, Result};
pub use hash::Hash;
pub use key::{SigningKey, VerifierKey};
pub use merkle::Head;
pub use policy::Policy;
pub use proof::Proof;
pub use verdict::{Cosigner, VerifiedCheckpoint, VerifiedReceipt, verify_leaf};
