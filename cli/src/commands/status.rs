//! `status` and `fork`. With several URLs, both describe the first replica that responds.

use std::time::Duration;

use counterfoil_api::{FeedStatus, PeerStatus, StatusResponse};

use crate::{
    describe::print_shard_table,
    error::{CliError, CliResult, ExitKind},
    output,
    settings::{Settings, warn_if_policy_weaker},
};

#[derive(clap::Args)]
pub struct ForkArgs {
    /// The feed's origin [default: the first that has forked]
    origin: Option<String>,
}

/// Runs `status`.
pub fn show_status(settings: &Settings) -> CliResult {
    let client = settings.create_client()?;
    let mut status = client.get_status()?;
    let client = client.pin_replica();
    let weakness = match settings.load_policy_for_client(&client)? {
        Some(pinned) => warn_if_policy_weaker(&client, &pinned),
        None => None,
    };
    if !settings.json {
        return print_status(&status);
    }
    if let Some(weakness) = weakness {
        status.notes.push(format!("your pinned policy is weaker than the cluster's: {weakness}"));
    }
    output::print_json(&status)
}

/// Runs `fork`.
pub fn show_fork_evidence(settings: &Settings, args: ForkArgs) -> CliResult {
    let client = settings.create_client()?;
    let origin = match args.origin {
        Some(origin) => origin,
        None => {
            let StatusResponse { replica, forks, .. } = client.get_status()?;
            let build_error = || CliError::new(ExitKind::NotFound, format!("{} knows of no fork", replica.name));
            forks.into_iter().next().ok_or_else(build_error)?.origin
        }
    };
    output::print_json(&client.get_fork_evidence(&origin)?)
}

fn print_status(status: &StatusResponse) -> CliResult {
    let replica = &status.replica;
    let role = replica.role.map_or("not a member".into(), |role| role.to_string());
    output::print_line(format_args!("replica    {} ({role}) at {}", replica.name, replica.url))?;
    output::print_line(format_args!("superroot  {}", status.superroot))?;
    output::print_line(format_args!("quorum     {}", status.quorum))?;
    if let Some(key) = &replica.outside_witness_key {
        output::print_line(format_args!("witnesses outside logs as {key}"))?;
    }
    output::print_line("")?;
    let feed_rows = status.feeds.iter().map(format_feed_row);
    output::print_table(["FEED", "ENTRIES", "COSIGNED", "LAST COSIGNED", "STATE"], feed_rows)?;
    if !status.peers.is_empty() {
        output::print_line("")?;
        output::print_table(["PEER", "ROLE", "LINK", "LAG", "HEARD", "URL"], status.peers.iter().map(format_peer_row))?;
    }
    if !status.shards.is_empty() {
        output::print_line("")?;
        print_shard_table(&status.shards)?;
    }
    if !status.alarms.is_empty() || !status.notes.is_empty() {
        output::print_line("")?;
    }
    for alarm in &status.alarms {
        output::print_line(format_args!("ALARM: {alarm}"))?;
    }
    for note in &status.notes {
        output::print_line(format_args!("note: {note}"))?;
    }
    Ok(())
}

fn format_feed_row(feed: &FeedStatus) -> [String; 5] {
    let state = match &feed.branch {
        Some(branch) => format!("forked, branch {branch}"),
        None if feed.cosignable => "ok".into(),
        None => "retired".into(),
    };
    let cosignature_age = format_age(feed.cosignature_age_seconds);
    [feed.origin.clone(), feed.size.to_string(), feed.cosigned_size.to_string(), cosignature_age, state]
}

fn format_peer_row(peer: &PeerStatus) -> [String; 6] {
    [
        peer.name.clone(),
        peer.role.to_string(),
        if peer.connected { "up" } else { "down" }.into(),
        peer.lag.map_or("?".into(), |lag| lag.to_string()),
        format_age(peer.last_heard_seconds),
        peer.url.clone().unwrap_or_default(),
    ]
}

fn format_age(seconds: Option<u64>) -> String {
    match seconds {
        Some(seconds) => format!("{} ago", humantime::format_duration(Duration::from_secs(seconds))),
        None => "never".into(),
    }
}
