//! Counterfoil's PostgreSQL credential broker, through which an agent acts without holding a credential.
//!
//! An agent sends a [`protocol::Call`] to its Unix socket. The [`Broker`] evaluates the request against the [`rules`],
//! waits for an [`approval`] if they require one, mints a capability for the request's digest, and redeems it. Only
//! then does it run the statement in [`postgres`]. Each step is logged as a [`record::Record`] before the next begins.
//!
//! The `Display` text of every error in this crate includes that of its source, because agents and the log receive
//! only that text.

mod agent_handler;
pub mod approval;
mod approval_prompt;
mod authorizer;
mod broker;
pub mod config;
pub mod connection;
mod dispatch_tracker;
mod error;
mod executor;
mod format_version;
#[cfg(test)]
mod golden;
pub mod journal;
mod listener;
pub mod mcp;
pub mod name;
pub mod params;
pub mod postgres;
pub mod protocol;
pub mod proxy;
mod random;
mod rate_limiter;
pub mod record;
pub mod request;
pub mod rules;
mod rules_guard;
mod shard_gateway;
pub mod shares;
mod statement;
pub mod ticket;
mod toml_file;
pub mod trail;
mod unseal_handler;

pub use broker::Broker;
pub use error::{Error, Result};
pub use toml_file::TomlError;
