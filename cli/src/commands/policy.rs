//! `policy`: exporting a trust policy, and printing its fingerprint.

use serde_json::json;

use crate::{error::CliResult, output, settings::Settings};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the cluster's current policy, and a fingerprint to compare out of band
    Export,
    /// Print the fingerprint of the policy that you have pinned
    Fingerprint,
}

pub fn run(settings: &Settings, command: &Command) -> CliResult {
    let policy = match command {
        Command::Export => settings.create_client()?.get_replica_policy()?.policy,
        Command::Fingerprint => settings.load_policy()?,
    };
    // The replica's own fingerprint is ignored, so that this one always belongs to the printed policy.
    let fingerprint = policy.fingerprint();
    match command {
        _ if settings.json => output::print_json(&json!({"policy": policy, "fingerprint": fingerprint})),
        Command::Fingerprint => output::print_line(fingerprint),
        Command::Export => {
            output::print_note(format_args!("Fingerprint: {fingerprint}"));
            output::write_bytes(policy.to_string())
        }
    }
}
