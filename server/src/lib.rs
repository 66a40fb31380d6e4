//! A running replica: its HTTP API, its links to peers and its background jobs.
//!
//! [`Server::start`] takes a [`Config`] and returns once the replica can append.

mod app;
mod auth;
mod cases;
mod config;
mod counters;
mod error;
mod external_witness;
mod feed_state;
#[cfg(test)]
mod golden;
mod idempotency;
mod listener;
mod maintenance;
mod media_type;
mod metrics;
mod peers;
mod permits;
mod problem;
mod request;
mod response;
mod routes;
mod server;
mod status;
mod storage;
mod tls;
mod tokens;

pub use config::{Config, StorageConfig, TlsMode};
pub use error::{StartError, TlsError};
pub use listener::serve_http;
pub use server::{Server, URL_FILE};
pub use tls::CERTIFICATE_FILE;
