//! A real broker between a real shard and a temporary PostgreSQL server.

mod agent;
pub mod crash_loop;
mod fixture;
mod process;

pub use agent::{AgentConnection, build_sql_call};
pub use fixture::{BrokerFixture, expect_str};
pub use process::BrokerProcess;
