//! How old a head may be before it says nothing about the end of its feed.

use std::time::Duration;

use counterfoil_api::{Coverage, CoveredHead, now};
use counterfoil_verify::leaf::Time;

/// Peers confirm their heads twice a second, so a head that is older than this may be behind its writer.
const MAX_HEAD_AGE_SECONDS: u64 = 5;

/// Returns the heads of a query's response that their writers have not confirmed recently, according to the replica.
pub fn find_stale_heads(coverage: &Coverage) -> impl Iterator<Item = &CoveredHead> {
    coverage.heads.iter().filter(|head| head.stale_seconds.is_none_or(|seconds| seconds > MAX_HEAD_AGE_SECONDS))
}

/// Returns the time `max_age` ago. A cosignature from before that time is stale.
pub(crate) fn compute_cutoff(max_age: Duration) -> Time {
    let max_age_ms = u64::try_from(max_age.as_millis()).unwrap_or(u64::MAX);
    Time(now().0.saturating_sub(max_age_ms))
}
