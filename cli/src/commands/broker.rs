//! The commands of the PostgreSQL broker, for operators, agents and approvers.

mod agent;
mod approvals;
mod demo;
mod operator;
mod reply;
mod sql;
mod support;
mod trail;

pub use demo::run_demo;

use crate::{error::CliResult, settings::Settings};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the Postgres broker, which holds the credentials that agents do not
    #[command(subcommand)]
    Broker(operator::Command),
    /// Ask a broker to run one SQL statement
    Sql(sql::SqlArgs),
    /// Run a tool such as psql with a short-lived login. This is weaker than `sql`
    Lease(agent::LeaseArgs),
    /// Offer a broker's SQL to an MCP client, on standard input and output
    Mcp(agent::SocketArgs),
    /// Run any stdio MCP server, and have a broker authorize and log its tool calls
    Proxy(agent::ProxyArgs),
    /// List, approve and reject the requests that wait for approval
    #[command(subcommand)]
    Approvals(approvals::Command),
}

pub fn run(settings: &Settings, command: Command) -> CliResult {
    match command {
        Command::Broker(command) => operator::run(settings, command),
        Command::Sql(args) => sql::run(settings, args),
        Command::Lease(args) => agent::run_lease(settings, args),
        Command::Mcp(args) => agent::run_mcp(args),
        Command::Proxy(args) => agent::run_proxy(args),
        Command::Approvals(command) => approvals::run(settings, command),
    }
}
