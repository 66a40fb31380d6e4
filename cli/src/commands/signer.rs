//! `signer`: owners' directives to a shard's signer, and the signer's status.

mod setup;

use std::path::{Path, PathBuf};

use counterfoil_api::{PendingRequestStatus, PurposeStatus, RequesterStatus, SignerStatus};
use counterfoil_shard::signer::{REGISTER_TEMPLATE, Register, transitions::RequestState};
use counterfoil_verify::{
    Hash,
    shard::{DirectiveAction, Mode},
};
use serde_json::json;

use crate::{
    args::{ShardArg, parse_name},
    error::{CliError, CliResult, ExitKind},
    files, output,
    proposal::{ProposalArgs, Proposer},
    settings::Settings,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take a fresh replica to its first capability: second owner, shard, register, arming, and the first hold
    Setup(setup::Args),
    /// Show the purposes, the requesters and the held requests
    Show(ShardArg),
    /// Replace the register. With no file, print the current one, or the defaults if there is none
    Register {
        file: Option<PathBuf>,
        #[command(flatten)]
        args: DirectiveArgs,
    },
    /// Let a purpose sign
    Arm(PurposeArgs),
    /// Have a purpose decide and trace, but not sign
    Shadow(PurposeArgs),
    /// Stop a purpose before its next signature. One owner is enough
    Kill(PurposeArgs),
    /// End a kill. The purpose goes into shadow mode
    Lift(PurposeArgs),
    /// End the hold on a request. One owner is enough
    Release {
        id: Hash,
        #[command(flatten)]
        args: DirectiveArgs,
    },
    /// Put a suspended requester on probation
    Reinstate {
        #[arg(value_parser = parse_name)]
        requester: String,
        #[command(flatten)]
        args: DirectiveArgs,
    },
    /// Approve a policy file, such as a broker's, under a name
    Policy {
        #[arg(value_parser = parse_name)]
        name: String,
        file: PathBuf,
        #[command(flatten)]
        args: DirectiveArgs,
    },
}

#[derive(clap::Args)]
pub struct DirectiveArgs {
    #[command(flatten)]
    shard: ShardArg,
    #[command(flatten)]
    proposal: ProposalArgs,
}

#[derive(clap::Args)]
pub struct PurposeArgs {
    #[arg(value_parser = parse_name)]
    purpose: String,
    #[command(flatten)]
    args: DirectiveArgs,
}

pub fn run(settings: &Settings, command: Command) -> CliResult {
    let submit = |args: DirectiveArgs, action| {
        let report = Proposer::open(settings, &args.proposal)?.commit_directive(&args.shard.shard, action)?;
        settings.print_report(&report)
    };
    match command {
        Command::Setup(args) => setup::run(settings, args),
        Command::Show(ShardArg { shard }) => {
            let status = settings.create_client()?.get_signer_status(&shard)?;
            if settings.json { output::print_json(&status) } else { print_signer_status(&status) }
        }
        Command::Register { file: None, args } => print_register(settings, &args.shard.shard),
        Command::Register { file: Some(path), args } => {
            submit(args, DirectiveAction::Register { text: read_register(&path)?.text })
        }
        Command::Arm(PurposeArgs { purpose, args }) => {
            submit(args, DirectiveAction::Mode { purpose, mode: Mode::Armed })
        }
        Command::Shadow(PurposeArgs { purpose, args }) => {
            submit(args, DirectiveAction::Mode { purpose, mode: Mode::Shadow })
        }
        Command::Kill(PurposeArgs { purpose, args }) => submit(args, DirectiveAction::Kill { purpose }),
        Command::Lift(PurposeArgs { purpose, args }) => submit(args, DirectiveAction::LiftKill { purpose }),
        Command::Release { id, args } => submit(args, DirectiveAction::Release { request: id }),
        Command::Reinstate { requester, args } => submit(args, DirectiveAction::Reinstate { requester }),
        Command::Policy { name, file, args } => {
            let sha256 = Hash::digest(files::read_text_with_lf(&file)?);
            submit(args, DirectiveAction::Policy { name, sha256 })
        }
    }
}

fn read_register(path: &Path) -> CliResult<Register> {
    let text = files::read_text_with_lf(path)?;
    text.parse().map_err(|error| CliError::from_source(ExitKind::Usage, error).context(path.display()))
}

fn print_register(settings: &Settings, shard: &str) -> CliResult {
    let register = settings.create_client()?.get_signer_status(shard)?.register;
    let text = if register.is_empty() { REGISTER_TEMPLATE } else { &register };
    if settings.json { output::print_json(&json!({"register": text})) } else { output::print_lines(text) }
}

fn print_signer_status(status: &SignerStatus) -> CliResult {
    output::print_table(["PURPOSE", "KIND", "MODE", "KEY"], status.purposes.iter().map(format_purpose_row))?;
    output::print_line("")?;
    let requester_rows = status.requesters.iter().map(|requester| format_requester_row(requester, &status.open));
    output::print_table(["REQUESTER", "STATE", "IN INBOX", "LOCKED OUT UNTIL"], requester_rows)?;
    let held_requests = status.open.iter().filter(|pending| pending.state == RequestState::Held);
    let held_rows: Vec<_> = held_requests.map(format_held_row).collect();
    if held_rows.is_empty() {
        return Ok(());
    }
    output::print_line("")?;
    output::print_table(["HELD", "REQUESTER", "PURPOSE", "DESTINATION", "ASKS FOR"], held_rows)
}

fn format_purpose_row(purpose: &PurposeStatus) -> [String; 4] {
    let kind = purpose.kind.map_or("-".into(), |kind| format!("{kind:?}").to_lowercase());
    let alarm_suffix = if purpose.alarm.is_some() { " (ALARM)" } else { "" };
    [
        purpose.name.clone(),
        kind,
        format!("{}{alarm_suffix}", purpose.mode),
        purpose.key.as_deref().unwrap_or("-").into(),
    ]
}

fn format_requester_row(requester: &RequesterStatus, pending_requests: &[PendingRequestStatus]) -> [String; 4] {
    let inbox_count = pending_requests
        .iter()
        .filter(|pending| pending.requester == requester.name && pending.state == RequestState::Delivered)
        .count();
    let locked_until = requester.locked_until.map_or("-".into(), |time| time.to_string());
    [requester.name.clone(), requester.state.to_string(), inbox_count.to_string(), locked_until]
}

fn format_held_row(pending: &PendingRequestStatus) -> [String; 5] {
    let request = pending.request.as_ref();
    let destination = request.and_then(|request| request.destination.as_deref()).unwrap_or("-");
    let payload = request.and_then(|request| serde_json::to_string(&request.payload).ok()).unwrap_or_default();
    [pending.id.to_string(), pending.requester.clone(), pending.purpose.clone(), destination.into(), payload]
}
