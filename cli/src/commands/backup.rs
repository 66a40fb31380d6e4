//! `backup` and `restore`. They work on the data directory, and send no request.

use std::path::{Path, PathBuf};

use counterfoil_log::{OWNER_KEY_FILE, POLICY_FILE, archive, audit, backup, disk::Dir};
use counterfoil_verify::Policy;
use serde_json::json;

use crate::{
    error::{CliError, CliResult},
    files,
    output::{self, ProgressUnit, format_count},
    settings::Settings,
};

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The backup's directory. It gets every key in the data directory, and the admin token
    backup: PathBuf,
    /// Omit the entries, for a replica that can recover them from its bucket or its peers
    #[arg(long)]
    keys_only: bool,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// The backup's directory
    backup: PathBuf,
}

/// Runs `backup`.
pub fn create_backup(settings: &Settings, args: &BackupArgs) -> CliResult {
    let data_directory = settings.resolve_data_directory()?;
    let destination = Dir::local(&args.backup);
    if args.keys_only {
        backup::create_key_backup(&Dir::local(data_directory), &destination)?;
    } else {
        let progress = output::create_progress_bar("copying", ProgressUnit::Bytes, None);
        let source = archive::open_read_only(&data_directory)?;
        backup::create_backup(&source, &destination, |byte_count| progress.inc(byte_count))?;
    }
    if args.backup.join(OWNER_KEY_FILE).exists() {
        output::print_note(format_args!(
            "The backup holds {OWNER_KEY_FILE}, because the data directory does; guard it as you would that key."
        ));
    }
    check_and_report_copy(settings, "Backed up", &args.backup)
}

/// Runs `restore`.
pub fn restore_backup(settings: &Settings, args: &RestoreArgs) -> CliResult {
    let data_directory = settings.resolve_data_directory()?;
    let source = archive::open_read_only(&args.backup)?;
    let progress = output::create_progress_bar("copying", ProgressUnit::Bytes, None);
    backup::restore_backup(&source, &Dir::local(&data_directory), |byte_count| progress.inc(byte_count))?;
    progress.finish_and_clear();
    check_and_report_copy(settings, "Restored", &data_directory)
}

/// Audits the copy at `path`, and prints a summary that starts with `verb`.
fn check_and_report_copy(settings: &Settings, verb: &str, path: &Path) -> CliResult {
    let entry_count = if backup::has_feeds(&Dir::local(path))? { Some(audit_copy(path)?) } else { None };
    if settings.json {
        let report = json!({"ok": true, "dir": path.to_string_lossy(), "entries": entry_count.unwrap_or(0)});
        return output::print_json(&report);
    }
    let path = path.display();
    match entry_count.map(|count| format_count(count, "entry")) {
        Some(entries) => output::print_line(format_args!("{verb} {entries} to {path}, and checked them.")),
        None => output::print_line(format_args!("{verb} the keys and settings to {path}, and no entries.")),
    }
}

/// Hashes the copy at `path`, so that corruption is found before the copy is needed. Returns its number of entries.
fn audit_copy(path: &Path) -> CliResult<u64> {
    let policy: Policy = files::parse_file(&path.join(POLICY_FILE))?;
    let progress = output::create_progress_bar("checking", ProgressUnit::Bytes, None);
    let report = audit::audit_directory(&Dir::local(path), &policy, |byte_count, _| progress.inc(byte_count))?;
    // A copy holds the same forks as its source, so they are allowed.
    let known_forks = Vec::from_iter(report.forks.iter().cloned());
    if let counterfoil_audit::Verdict::Failed { problems: [problem, ..], .. } =
        counterfoil_audit::Verdict::from_report(&report, &known_forks)
    {
        return Err(CliError::verification_failed(format!("the copy was made, but does not pass an audit: {problem}")));
    }
    Ok(report.entry_count)
}
