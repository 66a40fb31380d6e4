//! `demo`: each feature on real replicas, with temporary data. Every line shows a result that was checked.

mod mint;
mod receipts;
mod signer;

use super::broker;
use crate::{error::CliResult, settings::Settings};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, value_name = "JOB", default_value = "receipts")]
    scenario: Scenario,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Scenario {
    /// Log receipts through a partition, and verify one offline
    Receipts,
    /// Refuse a double spend, a partitioned minter and a stale minter
    Mint,
    /// Take sign requests to each of their final states
    Signer,
    /// Let an agent act on PostgreSQL without holding a credential
    Postgres,
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    match args.scenario {
        Scenario::Receipts => receipts::run(settings),
        Scenario::Mint => mint::run(settings),
        Scenario::Signer => signer::run(settings),
        Scenario::Postgres => broker::run_demo(settings),
    }
}
