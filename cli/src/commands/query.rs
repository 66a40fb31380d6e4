//! `query`: prints, counts, follows or bundles the receipts that match the filters.

use std::{
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use counterfoil_api::{CountGroup, Coverage, now};
use counterfoil_audit::find_stale_heads;
use counterfoil_client::{ExportFormat, Grouping, QueryOptions, TailEvent, blocking::Client};
use counterfoil_verify::text::escape_unprintable;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{filters::Filters, verify::verify_bundle_file};
use crate::{
    error::{CliError, CliResult, Context},
    output::{self, ProgressUnit, format_count},
    settings::Settings,
};

/// The lines of a bundle that are not receipts: its header and its trailer.
const BUNDLE_FRAMING_LINES: u64 = 2;

#[derive(clap::Args)]
pub struct Args {
    /// Print the number of matches
    #[arg(long, group = "mode")]
    count: bool,
    /// Count by a field, by @writer or by @kind
    #[arg(long, value_name = "PATH", conflicts_with_all = ["bucket", "csv", "bundle", "follow"])]
    group_by: Option<String>,
    /// Count by time logged, such as 1h or 1d, or auto
    #[arg(long, value_name = "WIDTH", conflicts_with_all = ["csv", "bundle", "follow"])]
    bucket: Option<String>,
    /// Print CSV
    #[arg(long, group = "mode")]
    csv: bool,
    /// With --csv: paths to show instead of the whole receipt, separated by commas
    #[arg(long, value_name = "PATHS", requires = "csv")]
    columns: Option<String>,
    /// Write the matches with their proofs, for `verify` and `audit --complete`
    #[arg(long, value_name = "FILE", group = "mode", conflicts_with_all = ["as_of", "since"])]
    bundle: Option<PathBuf>,
    /// Print matches as they arrive, until stopped
    #[arg(long, short, group = "mode", conflicts_with_all = ["as_of", "newest"])]
    follow: bool,
    /// Newest first
    #[arg(long)]
    newest: bool,
    /// Stop after this many matches
    #[arg(long, conflicts_with_all = ["count", "group_by", "bucket", "bundle"])]
    limit: Option<u64>,
    /// Evaluate at the heads that an earlier query printed
    #[arg(long, value_name = "HEADS")]
    as_of: Option<String>,
    /// Only what has arrived since the heads that an earlier query printed
    #[arg(long, value_name = "HEADS")]
    since: Option<String>,
    #[command(flatten)]
    filters: Filters,
}

impl Args {
    /// Returns how to group the count, or `None` if no count was requested.
    fn to_grouping(&self) -> Option<Grouping> {
        match (&self.group_by, &self.bucket) {
            (Some(path), _) => Some(Grouping::Field(path.clone())),
            (None, Some(width)) => Some(Grouping::Time(width.clone())),
            (None, None) => self.count.then_some(Grouping::None),
        }
    }

    fn to_export_format(&self) -> ExportFormat {
        if !self.csv {
            return ExportFormat::JsonLines;
        }
        ExportFormat::Csv {
            columns: self.columns.iter().flat_map(|paths| paths.split(',')).map(String::from).collect(),
        }
    }
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    let options = QueryOptions {
        as_of: args.as_of.clone(),
        since: args.since.clone(),
        newest_first: args.newest,
        ..QueryOptions::new(args.filters.to_query(now())?)
    };
    let client = settings.create_client()?;
    let limit = args.limit.unwrap_or(u64::MAX);
    if let Some(path) = &args.bundle {
        return write_bundle(settings, &client, &options, path);
    }
    if args.follow {
        return follow_matches(&client, &options, limit);
    }
    match args.to_grouping() {
        Some(grouping) => print_counts(settings, &client, &options, &grouping),
        None => print_matches(&client, &options, &args.to_export_format(), limit),
    }
}

fn print_matches(client: &Client, options: &QueryOptions, format: &ExportFormat, limit: u64) -> CliResult {
    // An export does not report its heads, so they are fetched first and the export is evaluated at them.
    let coverage = client.get_heads(&QueryOptions { since: None, ..options.clone() })?;
    let export_options = QueryOptions { as_of: Some(coverage.as_of.clone()), ..options.clone() };
    let header_line_count = u64::from(matches!(format, ExportFormat::Csv { .. }));
    let max_line_count = usize::try_from(limit.saturating_add(header_line_count)).unwrap_or(usize::MAX);

    let mut stdout = BufWriter::new(io::stdout().lock());
    let mut line_count = 0u64;
    for line in client.export_receipts(&export_options, format).take(max_line_count) {
        writeln!(stdout, "{}", escape_unprintable(&line?)).map_err(output::map_stdout_error)?;
        line_count += 1;
    }
    stdout.flush().map_err(output::map_stdout_error)?;
    print_coverage(line_count.saturating_sub(header_line_count), &coverage, options);
    Ok(())
}

fn print_counts(settings: &Settings, client: &Client, options: &QueryOptions, grouping: &Grouping) -> CliResult {
    let response = client.count_receipts(options, grouping)?;
    if settings.json {
        return output::print_json(&response);
    }
    let rows = response.groups.iter().map(format_group_row);
    match grouping {
        Grouping::None => output::print_line(response.count)?,
        Grouping::Field(path) => output::print_table(["COUNT", path], rows)?,
        Grouping::Time(_) => output::print_table(["COUNT", "FROM"], rows)?,
    }
    print_coverage(response.count, &response.coverage, options);
    Ok(())
}

fn format_group_row(group: &CountGroup) -> [String; 2] {
    [group.count.to_string(), group.key.as_deref().unwrap_or("(none)").into()]
}

/// Prints the number of matches and the heads that they cover to standard error.
fn print_coverage(receipt_count: u64, coverage: &Coverage, options: &QueryOptions) {
    output::print_note(format_args!("{}, --as-of {}", format_count(receipt_count, "receipt"), coverage.as_of));
    if options.as_of.is_none() {
        warn_if_stale(coverage);
    }
}

fn warn_if_stale(coverage: &Coverage) {
    for head in find_stale_heads(coverage) {
        let age = match head.stale_seconds {
            Some(seconds) => format!("last {} ago", humantime::format_duration(Duration::from_secs(seconds))),
            None => "never".into(),
        };
        let origin = &head.origin;
        output::print_note(format_args!(
            "warning: {origin} may have more than this covers; its writer confirmed it {age}"
        ));
    }
    for name in &coverage.missing_replicas {
        output::print_note(format_args!("warning: nothing from {name} has reached this replica"));
    }
}

/// Downloads a bundle to a temporary file. It becomes `path` once it is whole and verifies under any pinned policy.
fn write_bundle(settings: &Settings, client: &Client, options: &QueryOptions, path: &Path) -> CliResult {
    let directory = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
    let temporary_file = NamedTempFile::new_in(directory).context(path.display())?;
    let line_count = download_bundle(client, options, temporary_file.as_file(), path)?;

    let policy = settings.load_policy_for_client(client)?;
    if let Some(policy) = &policy {
        let finding = verify_bundle_file(policy, temporary_file.path(), None).context("the replica's bundle")?;
        if finding.is_none() {
            let url = client.url();
            return Err(CliError::usage(format!(
                "the response from {url} is not a bundle; check that it is a Counterfoil replica"
            )));
        }
    }
    warn_if_stale(&client.get_heads(&QueryOptions::default())?);
    temporary_file.persist(path).map_err(io::Error::from).context(path.display())?;

    let receipt_count = line_count.saturating_sub(BUNDLE_FRAMING_LINES);
    if settings.json {
        let report = json!({"bundle": path.to_string_lossy(), "receipts": receipt_count, "verified": policy.is_some()});
        return output::print_json(&report);
    }
    let receipts = format_count(receipt_count, "receipt");
    output::print_line(format_args!("Wrote {receipts} with proofs to {}.", path.display()))
}

/// Writes the bundle's lines to `file`, and returns their number. `path` is used in errors.
fn download_bundle(client: &Client, options: &QueryOptions, file: impl Write, path: &Path) -> CliResult<u64> {
    let progress_bar = output::create_progress_bar("downloading", ProgressUnit::Bytes, None);
    let mut writer = BufWriter::new(progress_bar.wrap_write(file));
    let mut line_count = 0;
    for line in client.export_bundle(options) {
        writeln!(writer, "{}", line?).context(path.display())?;
        line_count += 1;
    }
    writer.flush().context(path.display())?;
    Ok(line_count)
}

/// Prints matches as they are logged, until `limit` have been printed. The client resumes after a disconnection.
fn follow_matches(client: &Client, options: &QueryOptions, limit: u64) -> CliResult {
    if limit == 0 {
        return Ok(());
    }
    let mut receipt_count = 0;
    for (event_index, event) in client.tail_receipts(options).enumerate() {
        let event = event?;
        if event_index == 0 {
            output::print_note("Following; Ctrl-C stops.");
        }
        match event {
            TailEvent::Receipt(row) => {
                output::print_line(row.as_json())?;
                receipt_count += 1;
            }
            TailEvent::Heads(coverage) => warn_if_stale(&coverage),
            TailEvent::ReconnectFailed(error) => output::print_note(format_args!("warning: {}", CliError::from(error))),
        }
        if receipt_count == limit {
            break;
        }
    }
    Ok(())
}
