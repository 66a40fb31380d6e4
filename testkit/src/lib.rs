//! Fixtures for running Counterfoil's broker: a temporary PostgreSQL server and a sandbox for an agent.
//!
//! `counterfoil demo postgres`, the tests and the benchmark use them. They are not meant for production.

mod postgres;
mod sandbox;

pub use postgres::TempPostgres;
pub use sandbox::{Sandbox, SandboxOutput};
