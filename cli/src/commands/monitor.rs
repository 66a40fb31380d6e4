//! `monitor`: runs the monitor's rounds, prints their alerts, and saves the state between them.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use counterfoil_api::now;
use counterfoil_audit::{Alert, Monitor, MonitorOptions, MonitorState};
use counterfoil_client::blocking::Client;
use counterfoil_verify::duration::parse_duration;
use serde_json::json;

use super::filters::Filters;
use crate::{
    error::{CliError, CliResult, ExitKind},
    files,
    output::{self, format_count},
    settings::{Settings, warn_if_policy_weaker},
};

#[derive(clap::Args)]
pub struct Args {
    /// The file that stores what earlier checks observed. It is created on the first run
    #[arg(long, value_name = "FILE")]
    state: PathBuf,
    /// A replica to monitor. Give several, so that they are checked against each other [default: --url]
    #[arg(long, value_name = "URL")]
    replica: Vec<String>,
    /// Check once and exit
    #[arg(long)]
    once: bool,
    /// The interval between checks
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    interval: Duration,
    /// How long ago the quorum may last have cosigned a feed
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    max_age: Duration,
    /// POST each new alert here as JSON, and continue instead of exiting. A URL with a secret belongs in the variable
    #[arg(long, value_name = "URL", env = "COUNTERFOIL_WEBHOOK", hide_env_values = true)]
    webhook: Option<String>,
    /// Do not alert on this origin's fork, once it has been investigated
    #[arg(long, value_name = "ORIGIN")]
    allow_fork: Vec<String>,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    let policy = settings.load_policy()?;
    let mut state = load_state(&args.state)?;
    let options = MonitorOptions {
        max_age: args.max_age,
        allowed_forks: args.allow_fork.clone(),
        webhook_url: args.webhook.clone(),
        format_error: |error| CliError::from(error).to_string(),
    };
    let monitor = Monitor::new(policy.clone(), &create_clients(settings, &args.replica)?, options)?;
    warn_if_policy_weaker(&monitor.replicas()[0], &policy);

    loop {
        // The query is built for each round, because its relative times count back from now.
        let round = monitor.run_round(&state, &args.filters.to_query(now())?);
        let is_last_round = args.once || (args.webhook.is_none() && !round.alerts.is_empty());
        if !is_last_round {
            print_alerts(settings, &round.new_alerts)?;
        } else if !settings.json {
            print_alerts(settings, &round.alerts)?;
        }
        // The state advances only once the round's alerts have been printed and delivered.
        match round.next_state {
            Ok(next_state) => {
                next_state.save(&args.state)?;
                state = next_state;
            }
            Err(error) if is_last_round => return Err(error.into()),
            Err(error) => output::print_note(format_args!("warning: {error}")),
        }
        if is_last_round {
            return print_summary(settings, &round.alerts, state.feed_count(), monitor.replicas().len());
        }
        thread::sleep(args.interval);
    }
}

fn load_state(path: &Path) -> CliResult<MonitorState> {
    if path.exists() { files::parse_file(path) } else { Ok(MonitorState::default()) }
}

fn create_clients(settings: &Settings, urls: &[String]) -> CliResult<Vec<Client>> {
    if urls.is_empty() {
        return Ok(vec![settings.create_client()?]);
    }
    urls.iter().map(|url| settings.create_client_for_url(url)).collect()
}

fn print_alerts<'a>(settings: &Settings, alerts: impl IntoIterator<Item = &'a Alert>) -> CliResult {
    for alert in alerts {
        if settings.json {
            output::print_json(alert)?;
        } else {
            output::print_line(format_args!("ALERT {}: {}: {}", alert.kind, alert.subject, alert.detail))?;
        }
    }
    Ok(())
}

/// Prints the result of the last round, or returns an error if it has alerts.
fn print_summary(settings: &Settings, alerts: &BTreeSet<Alert>, feed_count: usize, replica_count: usize) -> CliResult {
    let report = json!({"ok": true, "alerts": alerts, "feeds": feed_count});
    if let Some(most_severe) = alerts.first() {
        let exit_kind =
            if most_severe.kind.is_inconclusive() { ExitKind::TryAgain } else { ExitKind::VerificationFailed };
        return Err(CliError::new(exit_kind, format_count(alerts.len(), "alert")).with_details(report));
    }
    if settings.json {
        return output::print_json(&report);
    }
    output::print_line(format_args!(
        "No alerts: {} checked on {}.",
        format_count(feed_count, "feed"),
        format_count(replica_count, "replica")
    ))
}
