//! `audit`: checks a replica or any tiled log, given by URL or directory, and prints the report.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use counterfoil_audit::{
    AuditReport, ClaimedResult, CompletenessOptions, Credentials, Error as AuditError, FeedReport, Progress, Source,
    Verdict,
};
use counterfoil_verify::{Policy, duration::parse_duration};

use super::verify::verify_bundle_file;
use crate::{
    error::{CliError, CliResult, Context, ExitKind},
    files,
    output::{self, ProgressUnit, format_count},
    settings::{Settings, warn_if_policy_weaker},
};

#[derive(clap::Args)]
pub struct Args {
    /// A replica's URL or directory, or any tlog-tiles URL or directory
    source: String,
    /// Do not fail on this origin's fork, once it has been investigated
    #[arg(long, value_name = "ORIGIN")]
    allow_fork: Vec<String>,
    /// Also check that this bundle, or saved response from /v1/receipts, omits nothing
    #[arg(long, value_name = "FILE")]
    complete: Option<PathBuf>,
    /// With --complete: how long ago the quorum may last have cosigned each feed
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    max_age: Duration,
    /// With --complete: the query was sent with as_of, so a match beyond its heads is not an omission
    #[arg(long, requires = "complete")]
    heads_only: bool,
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    let policy = settings.load_policy()?;
    let source = Source::open(&args.source, |credentials| match credentials {
        Credentials::Anonymous => settings.create_anonymous_client(&args.source),
        Credentials::Token => settings.create_client_for_url(&args.source),
    })?;
    if let Source::Replica(client) = &source {
        warn_if_policy_weaker(client, &policy);
    }
    let report = audit_source(&source, &policy, args)?;
    print_report(settings, &report, &args.allow_fork)
}

fn audit_source(source: &Source, policy: &Policy, args: &Args) -> CliResult<AuditReport> {
    let Some(path) = &args.complete else {
        return Ok(source.audit(policy, &create_progress_callback(source))?);
    };
    source.require_replica().context("--complete")?;
    let claim = read_claimed_result(policy, path).context(path.display())?;
    let options = CompletenessOptions { max_age: args.max_age, heads_only: args.heads_only };
    Ok(source.check_completeness(policy, &claim, options, &create_progress_callback(source))?)
}

fn read_claimed_result(policy: &Policy, path: &Path) -> CliResult<ClaimedResult> {
    match verify_bundle_file(policy, path, None)? {
        Some(finding) => Ok(ClaimedResult::from_bundle(finding)),
        None => Ok(ClaimedResult::from_query_page(&files::read_text(path)?)?),
    }
}

/// Returns a callback that owns a progress bar. Dropping the callback clears the bar.
fn create_progress_callback(source: &Source) -> impl Fn(Progress) + Sync {
    let unit = if matches!(source, Source::DataDirectory(_)) { ProgressUnit::Bytes } else { ProgressUnit::Entries };
    let progress_bar = output::create_progress_bar("auditing", unit, Some(0));
    move |progress| {
        progress_bar.set_length(progress.total);
        progress_bar.inc(progress.increment);
    }
}

/// Prints `report`, and returns an error unless the audit passed.
fn print_report(settings: &Settings, report: &AuditReport, allowed_forks: &[String]) -> CliResult {
    let verdict = Verdict::from_report(report, allowed_forks);
    let problems = list_problems(&verdict);
    if !settings.json {
        print_findings(report, &problems)?;
    }
    let mut json = serde_json::to_value(report)?;
    match verdict {
        Verdict::Failed { .. } => {
            let problem_count = format_count(problems.len(), "problem");
            let message = format!("the audit found {problem_count}; the first: {}", problems[0]);
            Err(CliError::verification_failed(message).with_details(json))
        }
        Verdict::Unconfirmed { reason } => {
            let message = format!("nothing is wrong so far, but {reason}; try again later");
            Err(CliError::new(ExitKind::TryAgain, message).with_details(json))
        }
        Verdict::Passed if settings.json => {
            json["ok"] = true.into();
            output::print_json(&json)
        }
        Verdict::Passed => match &report.confirmed {
            Some(statement) => output::print_line(format_args!("Complete: {statement}.")),
            None => output::print_line(format_args!(
                "Audit passed: {} in {} hashed and checked.",
                format_count(report.entry_count, "entry"),
                format_count(report.feeds.len(), "feed")
            )),
        },
    }
}

/// Returns one line for each problem and each fork. It is empty unless the audit failed.
fn list_problems(verdict: &Verdict) -> Vec<String> {
    let Verdict::Failed { problems, forked_origins } = verdict else { return Vec::new() };
    let forks = forked_origins
        .iter()
        .map(|origin| format!("{origin} has forked; once that is explained, pass --allow-fork with that origin"));
    problems.iter().cloned().chain(forks).collect()
}

fn print_findings(report: &AuditReport, problems: &[String]) -> CliResult {
    if !report.feeds.is_empty() {
        output::print_table(["FEED", "ENTRIES", "ERASED", "COSIGNED", "AT"], report.feeds.iter().map(format_feed_row))?;
    }
    for (label, lines) in [("note", &*report.notes), ("not confirmed", &*report.unconfirmed), ("WRONG", problems)] {
        for line in lines {
            output::print_line(format_args!("{label}: {line}"))?;
        }
    }
    Ok(())
}

fn format_feed_row(feed: &FeedReport) -> [String; 5] {
    [
        feed.origin.clone(),
        feed.head.size.to_string(),
        feed.erased_count.to_string(),
        feed.cosigned_size.to_string(),
        feed.cosigned_at.map(|time| time.to_string()).unwrap_or_default(),
    ]
}

/// Converts wrapped errors by their own rules, and adds the advice that names a flag or a command.
impl From<AuditError> for CliError {
    fn from(error: AuditError) -> Self {
        match error {
            AuditError::Client(error) => error.into(),
            AuditError::Verification(error) => error.into(),
            AuditError::Evidence(error) => error.into(),
            AuditError::Storage(error) => error.into(),
            AuditError::FeedDownload { origin, source } => Self::from(source).context(origin),
            AuditError::MalformedQueryPage { .. } => {
                Self::from_source(error.kind().into(), error).with_advice("A bundle cannot come through a pipe")
            }
            AuditError::PartialQueryPage => Self::from_source(error.kind().into(), error)
                .with_advice("Check a bundle from `query --bundle` instead"),
            _ => Self::from_source(error.kind().into(), error),
        }
    }
}
