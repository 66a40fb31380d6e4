//! The request, response and error types of the Counterfoil HTTP API.
//!
//! The server and its clients share these types, and the OpenAPI schemas are derived from them. Field names are the
//! JSON names, which are stable.

#![warn(missing_docs)]

mod capabilities;
mod cases;
mod ceremony;
mod clock;
mod cluster;
mod error_code;
mod problem;
mod receipts;
mod search;
mod shards;
mod signer;
mod status;
mod tokens;
mod transport;

pub use capabilities::*;
pub use cases::*;
pub use ceremony::*;
pub use clock::now;
pub use cluster::*;
pub use counterfoil_verify::{duration::parse_duration, token::AccessScope};
pub use error_code::ErrorCode;
pub use problem::*;
pub use receipts::*;
pub use search::*;
pub use shards::*;
pub use signer::*;
pub use status::*;
pub use tokens::*;
pub use transport::*;
