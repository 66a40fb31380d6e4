//! The ledger rules of a shard and the state machines of its signer.
//!
//! A shard's feed is a sequence of [`entry::Entry`] values. The minter computes each entry by applying an
//! [`entry::Event`] to its [`ledger::Ledger`], and every member of the group recomputes it before voting under the
//! rules in [`group`]. Nothing here performs I/O or reads a clock: the caller supplies the time.
//!
//! The `openapi` feature implements `utoipa::ToSchema` for the types that appear in HTTP bodies.

pub mod admission;
pub mod ceremony;
pub mod entry;
mod error;
pub mod grants;
pub mod group;
pub mod ledger;
mod limits;
mod register;
pub mod signatures;
pub mod signer;
pub mod state_machine;
mod stored_text;

pub use error::{
    CeremonyError, DirectiveError, RedemptionError, ReplayError, RequestError, ShardError, ShardErrorKind,
};

/// The shard that a request addresses by default.
pub const DEFAULT_SHARD: &str = "main";
/// The purpose that a mint request uses by default.
pub const DEFAULT_PURPOSE: &str = "capability";
/// The writer name in the leaf headers of shard entries, refusal decisions and quarantine verdicts.
pub const SYSTEM_WRITER: &str = "counterfoil";
