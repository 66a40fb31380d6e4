//! `invite`, `retire`, `rotate` and `witness`: changes to the cluster's membership.

use std::{path::PathBuf, time::Duration};

use counterfoil_client::owner::InviteOptions;
use counterfoil_verify::{VerifierKey, duration::parse_duration, record::Role};
use zeroize::Zeroizing;

use crate::{
    args::parse_variant,
    error::{CliError, CliResult},
    files, output,
    proposal::{ProposalArgs, Proposer},
    provision,
    settings::Settings,
};

#[derive(clap::Args)]
pub struct InviteArgs {
    /// The new replica's name [default: replica-N]
    name: Option<String>,
    /// witness, writer, or mirror (read-only) [default: witness, while there are fewer than seven]
    #[arg(long, value_parser = parse_role)]
    role: Option<Role>,
    /// How long the invite stays valid
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    expires: Duration,
    /// Write the invite here instead of printing it. It is a secret
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    proposal: ProposalArgs,
}

#[derive(clap::Args)]
pub struct RetireArgs {
    /// The name or public key of a replica or an outside witness
    name: String,
    #[command(flatten)]
    proposal: ProposalArgs,
}

#[derive(clap::Args)]
pub struct RotateArgs {
    /// Replace its witness key too. Policies pinned before then lose this witness
    #[arg(long)]
    witness_key: bool,
    #[command(flatten)]
    proposal: ProposalArgs,
}

#[derive(clap::Args)]
pub struct WitnessArgs {
    /// The witness's public key, or its file
    #[arg(value_name = "PUBLIC_KEY", value_parser = files::parse_public_key_arg)]
    witness_key: VerifierKey,
    /// Its URL, without /add-checkpoint
    #[arg(value_name = "WITNESS_URL")]
    witness_url: String,
    #[command(flatten)]
    proposal: ProposalArgs,
}

fn parse_role(text: &str) -> Result<Role, &'static str> {
    parse_variant(text).ok_or("the roles are witness, writer and mirror")
}

/// Runs `invite`. The invitation is kept for a saved proposal too, because it works once that is committed.
pub fn invite_replica(settings: &Settings, args: InviteArgs) -> CliResult {
    let proposer = Proposer::open(settings, &args.proposal)?;
    let options = InviteOptions { name: args.name, role: args.role, ttl: args.expires };
    let invite = proposer.session.build_invite(&options)?;
    let invitation = Zeroizing::new(serde_json::to_string(&provision::build_invitation(&proposer, &invite))? + "\n");
    let Some(path) = &args.out else {
        let status = proposer.propose(&invite.record)?;
        output::write_bytes(&*invitation)?;
        // The invitation is the command's only output, even with `--json`.
        status.into_report()?;
        return Ok(());
    };
    // The file is created first, so that no invite is committed whose secret cannot be saved.
    files::create_secret_file(path, &invitation)?;
    let status = match proposer.propose(&invite.record) {
        Ok(status) => status,
        Err(error) => {
            let _ = std::fs::remove_file(path);
            return Err(error);
        }
    };
    settings.print_progress(format_args!("On the new machine: counterfoil serve --join {}", path.display()));
    settings.print_report(&status.into_report()?)
}

/// Runs `retire`.
pub fn retire_member(settings: &Settings, args: &RetireArgs) -> CliResult {
    let proposer = Proposer::open(settings, &args.proposal)?;
    let record = proposer.session.build_retirement(&args.name)?;
    settings.print_report(&proposer.commit(&record)?)
}

/// Runs `rotate`.
pub fn rotate_key(settings: &Settings, args: &RotateArgs) -> CliResult {
    // With failover, an outage would decide whose key is replaced.
    let url_count = settings.create_client_builder()?.urls().len();
    if url_count > 1 {
        let message =
            format!("rotate replaces one replica's key, but {url_count} URLs were given; give one with --url");
        return Err(CliError::usage(message));
    }
    let proposer = Proposer::open(settings, &args.proposal)?;
    let record = proposer.session.build_rotation(args.witness_key)?;
    settings.print_report(&proposer.commit(&record)?)?;
    settings
        .print_progress("Earlier backups contain only the old key, so take a new one once the replica has switched.");
    Ok(())
}

/// Runs `witness`.
pub fn add_external_witness(settings: &Settings, args: WitnessArgs) -> CliResult {
    let proposer = Proposer::open(settings, &args.proposal)?;
    let record = proposer.session.build_external_witness(args.witness_key, args.witness_url)?;
    settings.print_report(&proposer.commit(&record)?)
}
