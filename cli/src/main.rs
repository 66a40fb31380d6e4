//! The `counterfoil` command: arguments, prompts, printing and exit statuses.

mod args;
mod commands;
mod demo_cluster;
mod describe;
mod error;
mod files;
mod input;
mod keys;
mod output;
mod proposal;
mod provision;
mod requester;
mod runtime;
mod settings;
mod wait;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use commands::{
    append, audit, backup, broker, capability, cases, ceremony, demo, dev, erase, keygen, members, monitor, owners,
    policy, proof, query, requests, serve, shards, signer, status, tokens, verify,
};
use error::{CliError, CliResult};
use settings::Settings;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A tamper-evident log of receipts and decisions, with proofs that verify offline.
#[derive(Parser)]
#[command(version, after_help = error::EXIT_CODES_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Subcommand)]
enum Command {
    /// Show the main workflow end to end, on temporary data
    Demo(demo::Args),
    /// Run a replica
    Serve(serve::Args),
    /// Run a cluster of replicas on this machine, for evaluation
    Dev(dev::Args),
    /// Log receipts, and print their ids
    Append(append::Args),
    /// Print a receipt's proof
    Proof(proof::Args),
    /// Check proofs or other evidence, offline
    Verify(verify::Args),
    /// Hash and check everything in a replica or a tiled log
    Audit(audit::Args),
    /// Search the receipts
    Query(query::Args),
    /// Watch a cluster for forks, rollbacks, stale feeds and matching receipts
    Monitor(monitor::Args),
    /// Erase the content of receipts on every replica. It starts with a dry run
    Erase(erase::Args),
    /// Manage audit cases
    #[command(subcommand)]
    Case(cases::Command),
    /// Print a single-use capability for a request
    Mint(capability::MintArgs),
    /// Spend a capability, and print the proof of that
    Redeem(capability::RedeemArgs),
    /// Ask the signer for a signature, a MAC or a signed checkpoint
    Sign(requests::SignArgs),
    /// Show the results that the signer holds for you
    Inbox(requests::InboxArgs),
    /// Show each step of a sign request, what stopped it, and the remedy
    Trace(requests::TraceArgs),
    /// Set up the signer, and direct it
    #[command(subcommand)]
    Signer(signer::Command),
    /// Create and show shards
    #[command(subcommand)]
    Shard(shards::Command),
    /// Take a shard to its next epoch
    #[command(subcommand)]
    Ceremony(ceremony::Command),
    #[command(flatten)]
    Broker(broker::Command),
    /// Show feeds, peers, shards and alarms
    Status,
    /// Print the evidence that a feed has forked
    Fork(status::ForkArgs),
    /// Generate a key, and print its public key
    Keygen(keygen::Args),
    /// Work with the trust policy
    #[command(subcommand)]
    Policy(policy::Command),
    /// Issue, list and revoke tokens
    #[command(subcommand)]
    Token(tokens::Command),
    /// Let one new replica join
    Invite(members::InviteArgs),
    /// Remove a replica or an outside witness
    Retire(members::RetireArgs),
    /// Replace a replica's key
    Rotate(members::RotateArgs),
    /// Have a witness outside the cluster cosign its feeds
    Witness(members::WitnessArgs),
    /// Change the owners, and sign and commit what needs two of them
    #[command(subcommand)]
    Owner(owners::Command),
    /// Copy a replica's data directory, even while it runs
    Backup(backup::BackupArgs),
    /// Restore a backup into an empty data directory
    Restore(backup::RestoreArgs),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn run_command(settings: &Settings, command: Command) -> CliResult {
    match command {
        Command::Demo(args) => demo::run(settings, &args),
        Command::Serve(args) => serve::run(settings, args),
        Command::Dev(args) => dev::run(settings, &args),
        Command::Append(args) => append::run(settings, &args),
        Command::Proof(args) => proof::run(settings, &args),
        Command::Verify(args) => verify::run(settings, &args),
        Command::Audit(args) => audit::run(settings, &args),
        Command::Query(args) => query::run(settings, &args),
        Command::Monitor(args) => monitor::run(settings, &args),
        Command::Erase(args) => erase::run(settings, &args),
        Command::Case(command) => cases::run(settings, command),
        Command::Mint(args) => capability::mint_capability(settings, args),
        Command::Redeem(args) => capability::redeem_capability(settings, args),
        Command::Sign(args) => requests::request_signature(settings, args),
        Command::Inbox(args) => requests::show_inbox(settings, &args),
        Command::Trace(args) => requests::show_trace(settings, &args),
        Command::Signer(command) => signer::run(settings, command),
        Command::Shard(command) => shards::run(settings, command),
        Command::Ceremony(command) => ceremony::run(settings, command),
        Command::Broker(command) => broker::run(settings, command),
        Command::Status => status::show_status(settings),
        Command::Fork(args) => status::show_fork_evidence(settings, args),
        Command::Keygen(args) => keygen::run(settings, args),
        Command::Policy(command) => policy::run(settings, &command),
        Command::Token(command) => tokens::run(settings, command),
        Command::Invite(args) => members::invite_replica(settings, args),
        Command::Retire(args) => members::retire_member(settings, &args),
        Command::Rotate(args) => members::rotate_key(settings, &args),
        Command::Witness(args) => members::add_external_witness(settings, args),
        Command::Owner(command) => owners::run(settings, command),
        Command::Backup(args) => backup::create_backup(settings, &args),
        Command::Restore(args) => backup::restore_backup(settings, &args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "counterfoil", &mut script);
            output::write_bytes(script)
        }
    }
}

fn main() -> ExitCode {
    let Cli { command, settings } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return report_parse_error(&error),
    };
    match run_command(&settings, command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => report_error(&error, settings.json),
    }
}

/// Prints help, the version or a usage error. With `--json`, a usage error is its first paragraph, as JSON.
fn report_parse_error(error: &clap::Error) -> ExitCode {
    let is_json = std::env::args_os().any(|argument| argument == "--json");
    if !is_json || !error.use_stderr() {
        error.exit();
    }
    let message: String = error.to_string().lines().take_while(|line| !line.is_empty()).collect();
    report_error(&CliError::usage(message), is_json)
}

fn report_error(error: &CliError, is_json: bool) -> ExitCode {
    output::print_error(error, is_json);
    ExitCode::from(error.exit_kind() as u8)
}
