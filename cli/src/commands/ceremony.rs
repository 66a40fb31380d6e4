//! `ceremony`: taking a shard to its next epoch, step by step.

mod record_file;
mod sheet;
mod terminal;

use std::path::{Path, PathBuf};

use counterfoil_client::owner::{
    CeremonyOutcome, CeremonyRequest,
    blocking::{OwnerSession, commit_ceremony},
    sign_as_witness,
};
use counterfoil_verify::{Hash, shard::Epoch};
use record_file::read_ceremony_record;
use serde_json::json;
use terminal::TerminalParticipants;

use crate::{
    args::{ShardArg, ShardConfigArgs},
    error::{CliResult, Context},
    files,
    proposal::load_owner_key,
    settings::Settings,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Steps 1 to 3, by the coordinator: freeze the shard, and write the record for the witness to sign
    Propose {
        #[command(flatten)]
        args: ProposeArgs,
        /// Where to write it [default: ID.ceremony]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// By the witness: check the record, and sign it. Needs no network
    Sign(SignArgs),
    /// Steps 4 to 7: bump the epoch, and run the post-check. It is safe to repeat
    Commit {
        file: PathBuf,
        /// Refuse a record of any other shard
        #[arg(long)]
        shard: Option<String>,
    },
    /// All seven steps, for two people at one machine
    Run {
        #[command(flatten)]
        args: ProposeArgs,
        /// The coordinator's owner key
        #[arg(long, value_name = "KEY")]
        coordinator: PathBuf,
        /// The witness's owner key
        #[arg(long, value_name = "KEY")]
        second: PathBuf,
    },
    /// Print the one-page checklist
    Sheet(sheet::Args),
}

#[derive(clap::Args)]
pub struct ProposeArgs {
    #[command(flatten)]
    shard: ShardArg,
    /// The reason, in one sentence
    #[arg(long, value_name = "TEXT")]
    reason: String,
    /// If the group has lost its majority, proceed without it. Final entries may then be quarantined
    #[arg(long)]
    force: bool,
    /// If the shard is contested: the record whose entries are kept. Those of the others are quarantined
    #[arg(long, value_name = "RECORD")]
    keep: Option<Hash>,
    /// Do not prompt: accept the epoch and token that the replica reports
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    config: ShardConfigArgs,
}

impl From<ProposeArgs> for CeremonyRequest {
    fn from(args: ProposeArgs) -> Self {
        Self {
            shard: args.shard.shard,
            reason: args.reason,
            force: args.force,
            retained_record: args.keep,
            config: args.config.into(),
        }
    }
}

#[derive(clap::Args)]
pub struct SignArgs {
    file: PathBuf,
    /// Do not ask for the new epoch and token to be repeated
    #[arg(long)]
    yes: bool,
    /// The key is the recovery key, in place of an owner's
    #[arg(long)]
    recovery: bool,
    /// Refuse a record of any other shard
    #[arg(long)]
    shard: Option<String>,
}

pub fn run(settings: &Settings, command: Command) -> CliResult {
    match command {
        Command::Propose { args, out } => propose_record(settings, args, out),
        Command::Sign(args) => sign_record(settings, &args),
        Command::Commit { file, shard } => commit_record(settings, &file, shard.as_deref()),
        Command::Run { args, coordinator, second } => run_all_steps(settings, args, &coordinator, &second),
        Command::Sheet(args) => sheet::run(settings, &args),
    }
}

fn propose_record(settings: &Settings, args: ProposeArgs, output_path: Option<PathBuf>) -> CliResult {
    // Check that a file can be created before freezing the shard, which would otherwise stay frozen with no record.
    let probe_path = output_path.clone().unwrap_or_else(|| format!("{}.ceremony", std::process::id()).into());
    files::create_secret_file(&probe_path, "")?;
    std::fs::remove_file(probe_path)?;

    let session = OwnerSession::open(&settings.create_client()?)?;
    let coordinator = load_owner_key(settings)?;
    let mut participants = TerminalParticipants { settings, skips_prompts: args.yes };
    let ceremony = session.propose_ceremony(&args.into(), &coordinator, &mut participants)?;
    let record = ceremony.as_record();
    let path = output_path.unwrap_or_else(|| format!("{:.12}.ceremony", record.id()).into());
    files::create_secret_file(&path, record.as_str())?;

    participants.print_plan(ceremony.epoch());
    settings.print_progress("The freeze lasts until the record is committed. On the witness's machine, then here:");
    settings.print_progress(format_args!("  counterfoil ceremony sign {} --key WITNESS_KEY", path.display()));
    settings.print_progress(format_args!("  counterfoil ceremony commit {}", path.display()));
    let file = path.to_string_lossy();
    settings.print_report(&json!({"ok": true, "record": record.id(), "file": file, "epoch": ceremony.epoch()}))
}

fn sign_record(settings: &Settings, args: &SignArgs) -> CliResult {
    let path = args.file.display();
    let ceremony = read_ceremony_record(&args.file, args.shard.as_deref())?;
    let witness = load_owner_key(settings)?;
    ceremony.check_signers(witness.verifier(), args.recovery).context(&path)?;
    let signed = sign_as_witness(&ceremony, &witness, &mut TerminalParticipants { settings, skips_prompts: args.yes })?;
    let record = signed.as_record();
    std::fs::write(&args.file, record.as_str()).context(&path)?;
    settings
        .print_progress(format_args!("Signed. Take it back to the coordinator: counterfoil ceremony commit {path}"));
    settings.print_report(&json!({"ok": true, "record": record.id(), "signatures": record.note().signatures.len()}))
}

fn commit_record(settings: &Settings, path: &Path, shard: Option<&str>) -> CliResult {
    let client = settings.create_client()?;
    let ceremony = read_ceremony_record(path, shard)?;
    let outcome = commit_ceremony(&client, &ceremony, &mut TerminalParticipants { settings, skips_prompts: true })?;
    print_outcome(settings, &outcome)
}

fn run_all_steps(settings: &Settings, args: ProposeArgs, coordinator_path: &Path, witness_path: &Path) -> CliResult {
    let coordinator = files::read_key(coordinator_path)?;
    let witness = files::read_key(witness_path)?;
    let session = OwnerSession::open(&settings.create_client()?)?;
    let mut participants = TerminalParticipants { settings, skips_prompts: args.yes };
    let outcome = session.run_ceremony(&args.into(), &coordinator, &witness, &mut participants)?;
    print_outcome(settings, &outcome)
}

fn print_outcome(settings: &Settings, outcome: &CeremonyOutcome) -> CliResult {
    let Epoch { shard, epoch, token, forced, unchecked, evidence, .. } = outcome.record.epoch();
    settings.print_progress(format_args!(
        "Done. `counterfoil ceremony sheet --shard {shard} --epoch {epoch}` prints the sheet to sign and file."
    ));
    let evidence = [evidence.as_slice(), &outcome.report.evidence].concat();
    let mut report = json!({
        "ok": true, "shard": shard, "epoch": epoch, "token": token, "record": outcome.record.as_record().id(),
        "forced": forced, "unchecked": unchecked, "evidence": evidence,
    });
    if let Some(is_adopted) = outcome.is_adopted {
        report["adopted"] = is_adopted.into();
    }
    settings.print_report(&report)
}
