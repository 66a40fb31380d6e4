//! What this replica knows about a feed's cosignatures and freshness.

use std::{sync::Arc, time::Duration};

use counterfoil_log::Feed;
use counterfoil_verify::{Head, Policy, SignedCheckpoint, leaf::Time, roster::Member, shard::AppliedExtent};

use crate::app::App;

/// How long a request for a proof or a checkpoint waits for the quorum.
pub const PROOF_QUORUM_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns true if witnesses still cosign new entries of the feed `origin`.
pub fn is_cosignable(app: &App, origin: &str) -> bool {
    let roster = &app.store().metadata().roster;
    let is_open = roster.get_feed_writer(origin).is_some_and(Member::is_active)
        || roster.get_applied_extent(origin) == Some(AppliedExtent::All);
    is_open && !app.store().is_forked(origin)
}

/// Returns true if every entry of the feed `origin` can be expected to reach the quorum. That excludes a shard's feed,
/// whose last batch may be superseded by a ceremony instead.
pub fn is_quorum_expected(app: &App, origin: &str) -> bool {
    is_cosignable(app, origin) && app.store().metadata().roster.get_epoch_feed(origin).is_none()
}

/// Returns the latest time by which a quorum of `policy` had cosigned the largest checkpoint of `feed` that has one.
pub fn get_quorum_time(feed: &Feed, policy: &Policy) -> Option<Time> {
    let cosigned_head = feed.get_cosigned_head(feed.get_quorum_size(policy))?;
    policy.get_quorum_time(|key| cosigned_head.find_cosignature(key)?.time().map(Time::from_seconds))
}

/// Returns the whole seconds from `time` until now, or 0 if `time` is in the future.
pub fn get_age_seconds(app: &App, time: Time) -> u64 {
    Duration::from_millis(app.replica.now().0.saturating_sub(time.0)).as_secs()
}

/// Returns, for each of `feeds`, the best checkpoint that covers its current size. It first waits for their quorum,
/// for at most [`PROOF_QUORUM_TIMEOUT`].
pub async fn wait_for_checkpoints(app: &App, feeds: &[Arc<Feed>]) -> Vec<SignedCheckpoint> {
    let metadata = app.store().metadata();
    let sized_feeds: Vec<_> = feeds.iter().map(|feed| (feed, feed.size())).collect();
    let is_settled = |&(feed, size): &(&Arc<Feed>, u64)| {
        let policy = metadata.roster.get_quorum_policy(feed.origin());
        feed.get_quorum_size(policy) >= size || !is_cosignable(app, feed.origin())
    };
    app.gossip.wait_until(PROOF_QUORUM_TIMEOUT, || sized_feeds.iter().all(is_settled)).await;

    let find_checkpoint = |(feed, size): (&Arc<Feed>, u64)| {
        let policy = metadata.roster.get_quorum_policy(feed.origin());
        let (cosigned_head, _) = feed.find_best_cosigned_head(size, policy)?;
        Some(cosigned_head.signed_head.to_checkpoint(feed.key(), &cosigned_head.cosignatures))
    };
    sized_feeds.into_iter().filter_map(find_checkpoint).collect()
}

/// Returns the largest checkpoint of `feed` that has the quorum, unless [`is_quorum_expected`] is true of the feed.
pub fn find_last_cosigned_checkpoint(app: &App, feed: &Feed) -> Option<SignedCheckpoint> {
    if is_quorum_expected(app, feed.origin()) {
        return None;
    }
    let quorum_size = feed.get_quorum_size(app.store().metadata().roster.get_quorum_policy(feed.origin()));
    let cosigned_head = feed.get_cosigned_head(quorum_size)?;
    Some(cosigned_head.signed_head.to_checkpoint(feed.key(), &cosigned_head.cosignatures))
}

/// Returns the seconds since `feed` was last known to end at `head`, or `None` if that was never known.
pub fn get_stale_seconds(app: &App, feed: &Arc<Feed>, head: &Head) -> Option<u64> {
    let metadata = app.store().metadata();
    let origin = feed.origin();
    let confirmed_at = match metadata.roster.get_feed_writer(origin) {
        Some(writer) => find_writer_confirmation_time(app, feed, head, writer)?,
        None if metadata.roster.is_feed_retired(origin) => app.replica.now(),
        // A shard's feed has no single writer, so its group's cosignatures confirm it.
        None => get_quorum_time(feed, metadata.roster.get_quorum_policy(origin))?,
    };
    Some(get_age_seconds(app, confirmed_at))
}

/// Returns the latest time at which `writer` showed that `feed` ended at `head`, on a link or by cosigning `head`.
fn find_writer_confirmation_time(app: &App, feed: &Arc<Feed>, head: &Head, writer: &Member) -> Option<Time> {
    if feed.size() > head.size {
        // `head` was the end of the feed until the next entry was logged.
        return Some(app.store().read_entry(feed, head.size).ok()?.header().time);
    }
    if !writer.is_active() || writer.keys.replica == app.replica.public_key() {
        return Some(app.replica.now());
    }
    let reported_at = find_size_report_time(app, feed.origin(), head, writer);
    let cosigned_at = feed
        .get_cosigned_head(head.size)
        .and_then(|cosigned_head| cosigned_head.find_cosignature(&writer.keys.witness)?.time());
    reported_at.max(cosigned_at.map(Time::from_seconds))
}

/// Returns the time of the last sizes that `writer` reported, if its size for `origin` was within `head`.
fn find_size_report_time(app: &App, origin: &str, head: &Head, writer: &Member) -> Option<Time> {
    let status = app.gossip.status.lock();
    let (reported_at, sizes) = status.peers.get(&writer.keys.replica)?.reported_sizes.as_ref()?;
    (*sizes.get(origin)? <= head.size).then_some(*reported_at)
}
