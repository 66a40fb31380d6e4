//! `owner`: changing the owners, and signing and committing proposals.

use std::path::{Path, PathBuf};

use counterfoil_client::owner::{
    self, OwnerSet, ProposalSigners, RecoveryOption, blocking::commit_record, check_proposal_signatures,
};
use counterfoil_verify::{
    Hash, VerifierKey,
    record::{Change, Record},
    shard::DirectiveAction,
};
use serde_json::json;

use crate::{
    describe::describe_record,
    error::{CliError, CliResult, Context},
    files, output,
    proposal::{self, ProposalArgs, Proposer},
    settings::Settings,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the owners
    List,
    /// Add an owner. Once there are two, every change takes two signatures
    Add {
        /// The new owner's public key, or its file
        #[arg(value_name = "PUBLIC_KEY", value_parser = files::parse_public_key_arg)]
        owner: VerifierKey,
        /// A public key, kept offline, that can replace one lost owner key
        #[arg(long, value_name = "PUBLIC_KEY", value_parser = files::parse_public_key_arg)]
        recovery: Option<VerifierKey>,
        /// Proceed without a recovery key, although losing either of two owner keys then locks the cluster's roster
        #[arg(long, conflicts_with = "recovery")]
        no_recovery: bool,
        #[command(flatten)]
        proposal: ProposalArgs,
    },
    /// Remove an owner
    Retire {
        /// The owner's name or public key
        owner: String,
        #[command(flatten)]
        proposal: ProposalArgs,
    },
    /// Set the offline recovery key
    Recovery {
        #[arg(value_name = "PUBLIC_KEY", value_parser = files::parse_public_key_arg)]
        recovery: VerifierKey,
        #[command(flatten)]
        proposal: ProposalArgs,
    },
    /// Resolve a conflict between owner changes. The owners of each side must sign
    Settle {
        /// The public keys of the owners from now on
        #[arg(value_name = "PUBLIC_KEY", required = true, value_parser = files::parse_public_key_arg)]
        owners: Vec<VerifierKey>,
        #[arg(long, value_name = "PUBLIC_KEY", value_parser = files::parse_public_key_arg)]
        recovery: Option<VerifierKey>,
        /// Also keep in force this order, which an owner change made at the same time left out
        #[arg(long, value_name = "RECORD_ID")]
        keep: Vec<Hash>,
        #[command(flatten)]
        proposal: ProposalArgs,
    },
    /// Show what a proposal would do. Needs no network
    Show { file: PathBuf },
    /// Add your signature to a proposal. Needs no network
    Sign { file: PathBuf },
    /// Put a fully signed proposal into force
    Commit { file: PathBuf },
}

pub fn run(settings: &Settings, command: Command) -> CliResult {
    match command {
        Command::List => list_owners(settings),
        Command::Add { owner, recovery, no_recovery, proposal } => {
            let recovery = match recovery {
                Some(key) => RecoveryOption::Replace(key),
                None if no_recovery => RecoveryOption::AllowMissing,
                None => RecoveryOption::Keep,
            };
            change_owners(settings, &proposal, |owner_set| owner_set.add_owner(owner, recovery))
        }
        Command::Retire { owner, proposal } => {
            change_owners(settings, &proposal, |owner_set| owner_set.remove_owner(&owner))
        }
        Command::Recovery { recovery, proposal } => change_owners(settings, &proposal, |owner_set| {
            owner_set.recovery = Some(recovery);
            Ok(())
        }),
        Command::Settle { owners, recovery, keep, proposal } => {
            let proposer = Proposer::open(settings, &proposal)?;
            let record = proposer.session.build_owner_change(OwnerSet { owners, recovery }, &keep);
            settings.print_report(&proposer.commit(&record)?)
        }
        Command::Show { file } => show_proposal(settings, &file),
        Command::Sign { file } => sign_proposal(settings, &file),
        Command::Commit { file } => commit_proposal(settings, &file),
    }
}

/// Applies `edit` to the current owners, and proposes the result.
fn change_owners(
    settings: &Settings,
    args: &ProposalArgs,
    edit: impl FnOnce(&mut OwnerSet) -> owner::Result<()>,
) -> CliResult {
    let proposer = Proposer::open(settings, args)?;
    let mut owner_set = proposer.session.get_owner_set()?;
    edit(&mut owner_set)?;
    let record = proposer.session.build_owner_change(owner_set, &[]);
    settings.print_report(&proposer.commit(&record)?)
}

/// Returns the owners whose signatures can be checked offline: those of the pinned policy, if there is one.
fn load_pinned_owners(settings: &Settings) -> CliResult<Vec<VerifierKey>> {
    Ok(settings.load_optional_policy()?.map(|policy| policy.owners().to_vec()).unwrap_or_default())
}

fn show_proposal(settings: &Settings, path: &Path) -> CliResult {
    let record = proposal::read_record(path)?;
    let signers = check_proposal_signatures(&record, &load_pinned_owners(settings)?).context(path.display())?;
    print_proposal(settings, &record, &signers)
}

fn sign_proposal(settings: &Settings, path: &Path) -> CliResult {
    let key = proposal::load_owner_key(settings)?;
    let record = proposal::read_record(path)?;
    let owners = load_pinned_owners(settings)?;
    check_proposal_signatures(&record, &owners).context(path.display())?;
    let signed_record = record.signed_with(&key);
    std::fs::write(path, signed_record.as_str()).context(path.display())?;
    output::print_note(format_args!("Signed with {}.", key.verifier().label()));
    print_proposal(settings, &signed_record, &check_proposal_signatures(&signed_record, &owners)?)
}

fn commit_proposal(settings: &Settings, path: &Path) -> CliResult {
    let client = settings.create_client()?;
    let record = proposal::read_record(path)?;
    commit_record(&client, &record)?;
    proposal::print_committed(settings, &record);
    settings.print_report(&proposal::build_commit_report(record.id()))
}

fn print_proposal(settings: &Settings, record: &Record, signers: &ProposalSigners) -> CliResult {
    let ProposalSigners { verified, unchecked } = signers;
    if settings.json {
        return output::print_json(
            &json!({"record": record.id(), "change": record.change(), "signers": verified, "unchecked": unchecked}),
        );
    }
    output::print_line(format_args!("This proposal would {}.", describe_record(record)))?;
    if let Change::Directive { action: DirectiveAction::Register { text }, .. } = record.change() {
        output::print_lines(&format!("\n{text}\n"))?;
    }
    if !unchecked.is_empty() {
        let names = unchecked.join(", ");
        output::print_line(format_args!("Not checked, since no pinned policy has their keys: {names}"))?;
    }
    let names = if verified.is_empty() { "nobody known here".into() } else { verified.join(", ") };
    output::print_line(format_args!("Signed so far by: {names}"))
}

/// Lists the keys of the current owner record, or of each one in a conflict.
fn list_owners(settings: &Settings) -> CliResult {
    let roster = settings.create_client()?.get_roster()?;
    let sides = roster.owner_tips().iter().filter_map(|tip| Some((tip.id(), OwnerSet::from_record(tip)?)));
    if settings.json {
        let sides: Vec<_> =
            sides.map(|(id, side)| json!({"record": id, "owners": side.owners, "recovery": side.recovery})).collect();
        return output::print_json(&json!({"conflict": sides.len() > 1, "sides": sides}));
    }
    if let Err(conflict) = roster.get_owner_record() {
        output::print_note(CliError::from(conflict));
    }
    let mut rows = Vec::new();
    for (id, side) in sides {
        let build_row = |role: &str, key: &VerifierKey| [format!("{id:.12}"), role.into(), key.to_string()];
        rows.extend(side.owners.iter().map(|key| build_row("owner", key)));
        rows.extend(side.recovery.iter().map(|key| build_row("recovery", key)));
    }
    output::print_table(["RECORD", "ROLE", "KEY"], rows)
}
