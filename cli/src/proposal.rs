//! The flow of every command that owners must sign: propose, sign, commit.
//!
//! A command signs with the available keys, and commits if they are enough. Otherwise it writes the record to a
//! proposal file, which can be carried to the other owners.

use std::path::{Path, PathBuf};

use counterfoil_client::owner::{OwnerKey, ProposalOutcome, blocking::OwnerSession};
use counterfoil_verify::{Hash, SigningKey, record::Record, shard::DirectiveAction};
use serde_json::{Value, json};

use crate::{
    describe::describe_record,
    error::{CliError, CliResult, Context, ExitKind},
    files,
    output::{self, format_count},
    settings::Settings,
};

#[derive(clap::Args, Clone, Default)]
pub struct ProposalArgs {
    /// Where to write the proposal if it needs more signatures [default: ID.proposal]
    #[arg(long, value_name = "FILE")]
    proposal: Option<PathBuf>,
    /// Also sign with this owner key, for two people at one machine
    #[arg(long, value_name = "KEY")]
    second: Option<PathBuf>,
}

impl ProposalArgs {
    /// The arguments with only `--second`.
    pub fn from_second_key(second: Option<PathBuf>) -> Self {
        Self { proposal: None, second }
    }
}

/// What became of a record that a command proposed.
#[must_use = "a saved proposal has no effect"]
pub enum ProposalStatus {
    /// The record is in force.
    Committed { id: Hash },
    /// The record needs `missing_count` more signatures, and has been written to `path`.
    Saved { id: Hash, path: PathBuf, missing_count: usize },
}

impl ProposalStatus {
    /// Returns the JSON report. A saved proposal is an error, so that no script proceeds as if it were in force.
    pub fn into_report(self) -> CliResult<Value> {
        match self {
            Self::Committed { id } => Ok(build_commit_report(id)),
            Self::Saved { id, path, missing_count } => {
                let path = path.to_string_lossy();
                let details =
                    json!({"record": id, "committed": false, "proposal": path, "signatures_missing": missing_count});
                let message = "nothing changes until the proposal is signed and committed";
                Err(CliError::new(ExitKind::TryAgain, message).with_details(details))
            }
        }
    }
}

/// An owner session, with the keys and the proposal file that the command line selects.
pub struct Proposer {
    pub session: OwnerSession,
    settings: Settings,
    args: ProposalArgs,
}

impl Proposer {
    /// Connects to a replica and fetches its roster.
    pub fn open(settings: &Settings, args: &ProposalArgs) -> CliResult<Self> {
        let session = OwnerSession::open(&settings.create_client()?)?;
        Ok(Self { session, settings: settings.clone(), args: args.clone() })
    }

    /// Loads the first and second owner keys. The data directory's keys may no longer be owners', so they are optional.
    pub fn load_keys(&self) -> CliResult<Vec<OwnerKey>> {
        let classify = |key, is_explicit| if is_explicit { OwnerKey::Required(key) } else { OwnerKey::Optional(key) };
        let first = self.settings.load_key()?.map(|key| classify(key, self.settings.key.is_some()));
        let second = self.settings.load_second_owner_key(self.args.second.as_ref())?;
        let second = second.map(|key| classify(key, self.args.second.is_some()));
        Ok(first.into_iter().chain(second).collect())
    }

    /// Signs `record`, and commits it or saves it as a proposal.
    pub fn propose(&self, record: &Record) -> CliResult<ProposalStatus> {
        match self.session.propose(record, &self.load_keys()?)? {
            ProposalOutcome::Committed { record } => {
                print_committed(&self.settings, &record);
                Ok(ProposalStatus::Committed { id: record.id() })
            }
            ProposalOutcome::Pending { record, missing_count } => self.save_proposal(&record, missing_count),
        }
    }

    /// Proposes `record`, and fails unless it is committed. Returns the JSON report.
    pub fn commit(&self, record: &Record) -> CliResult<Value> {
        self.propose(record)?.into_report()
    }

    /// Like [`Proposer::commit`], for a directive to the signer of `shard`.
    pub fn commit_directive(&self, shard: &str, action: DirectiveAction) -> CliResult<Value> {
        self.commit(&self.session.build_directive(shard, action)?)
    }

    /// Writes a record that needs `missing_count` more signatures to the proposal file, and prints the next steps.
    pub fn save_proposal(&self, record: &Record, missing_count: usize) -> CliResult<ProposalStatus> {
        let path = self.args.proposal.clone().unwrap_or_else(|| format!("{:.12}.proposal", record.id()).into());
        files::create_secret_file(&path, record.as_str())?;
        if self.settings.find_key_file().is_none() {
            output::print_note("No owner key was found; --key FILE would sign with one.");
        }
        let missing = format_count(missing_count, "signature");
        output::print_note(format_args!("Proposed, and not yet in force: {}.", describe_record(record)));
        output::print_note(format_args!("It needs {missing} more. On an owner's machine, then here:"));
        output::print_note(format_args!("  counterfoil owner sign {} --key OWNER_KEY", path.display()));
        output::print_note(format_args!("  counterfoil owner commit {}", path.display()));
        Ok(ProposalStatus::Saved { id: record.id(), path, missing_count })
    }
}

/// Prints what a committed record did, unless `settings` are quiet.
pub fn print_committed(settings: &Settings, record: &Record) {
    settings.print_progress(format_args!("Committed: {}.", describe_record(record)));
}

/// Returns the JSON report for the committed record with `id`.
pub fn build_commit_report(id: Hash) -> Value {
    json!({"record": id, "committed": true})
}

/// Reads a proposal or ceremony file.
pub fn read_record(path: &Path) -> CliResult<Record> {
    let mut text = files::read_normalized_text(path)?;
    // An unsigned record ends in an empty line, which an editor may have removed.
    if !text.contains("\n\n") {
        text.push('\n');
    }
    text.parse().context(path.display())
}

/// Loads the owner key for a command that only signs. It is an error if there is none.
pub fn load_owner_key(settings: &Settings) -> CliResult<SigningKey> {
    settings.load_key()?.ok_or_else(|| CliError::usage("give your owner key with --key FILE"))
}
