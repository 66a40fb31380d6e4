//! Checking that a query's result omits nothing, by running the query over every entry of every feed.

mod claim;
mod comparison;
mod matcher;

use std::time::Duration;

pub use claim::ClaimedResult;
use comparison::Comparison;
use counterfoil_client::blocking::Client;
use counterfoil_log::audit::AuditReport;
use counterfoil_verify::Policy;
use matcher::Matcher;

use crate::{ProgressCallback, Result, freshness::compute_cutoff, replay::replay_feeds};

/// The parameters of [`Source::check_completeness`](crate::Source::check_completeness).
#[derive(Debug, Clone, Copy)]
pub struct CompletenessOptions {
    /// How long ago the quorum may last have cosigned each open feed. An older feed is unconfirmed.
    pub max_age: Duration,
    /// The query was sent with `as_of`, so a match beyond the result's heads is not an omission.
    pub heads_only: bool,
}

pub(crate) fn check_completeness(
    client: &Client,
    policy: &Policy,
    claim: &ClaimedResult,
    options: CompletenessOptions,
    on_progress: ProgressCallback,
) -> Result<AuditReport> {
    let cutoff = compute_cutoff(options.max_age);
    let mut matcher = Matcher::new(client, &claim.query)?;
    let replay = replay_feeds(client, policy, &claim.heads, on_progress, |feed_index, blocks| {
        matcher.scan_blocks(feed_index, blocks);
    })?;
    if !replay.report.problems.is_empty() {
        return Ok(replay.report);
    }
    Ok(Comparison::new(claim, replay, options.heads_only).compare_matches(matcher, cutoff))
}
