//! Prometheus metrics. Gauges are computed from the status at each scrape, so the two cannot disagree.

mod families;
#[cfg(test)]
mod golden;
mod shards;

use counterfoil_api::{FeedStatus, PeerStatus, StatusResponse};
use prometheus_client::{encoding::text, metrics::gauge::Gauge, registry::Registry};

use self::families::{Labels, register_gauges, to_label};
use crate::{app::App, counters::Counters, status};

/// Renders every metric as OpenMetrics text.
pub fn render_metrics(app: &App, status: &StatusResponse) -> String {
    let mut registry = Registry::with_prefix("counterfoil");
    register_counters(&mut registry, &app.counters);
    register_replica_gauges(&mut registry, app, status);
    register_feed_gauges(&mut registry, &status.feeds);
    register_peer_gauges(&mut registry, &status.peers);
    registry.register("refusals", "Mints and redemptions refused through this replica", app.counters.refusals.clone());
    shards::register_shard_metrics(&mut registry, &status.shards, &app.shard_service.list_signer_statuses());

    let mut page = String::new();
    text::encode(&mut page, &registry).expect("writing to a String cannot fail");
    page
}

fn register_counters(registry: &mut Registry, counters: &Counters) {
    for (name, help, counter) in [
        ("receipts", "Receipts logged through this replica", &counters.receipts),
        ("duplicates", "Receipts that were duplicates", &counters.duplicates),
        ("failed_appends", "Append requests that failed", &counters.failed_appends),
        ("proofs", "Proofs served", &counters.proofs),
        ("gossip_sent_bytes", "Bytes of messages sent to peers", &counters.gossip_sent_bytes),
        ("scrubs", "Rounds of the scrub completed", &counters.scrubs),
    ] {
        registry.register(name, help, counter.clone());
    }
    registry.register("append_seconds", "Latency of append requests", counters.append_seconds.clone());
}

fn register_replica_gauges(registry: &mut Registry, app: &App, status: &StatusResponse) {
    let is_healthy = status::check_health(app).is_ok();
    let corruption_count = app.store().list_feeds().iter().map(|feed| feed.list_corruptions().len()).sum();
    for (name, help, value) in [
        ("healthy", "1 while the replica can append and serve", usize::from(is_healthy)),
        ("forks", "Feeds that have forked", status.forks.len()),
        ("damaged_files", "Files found corrupt and not yet repaired", corruption_count),
        ("alarms", "Alarms in the status", status.alarms.len()),
    ] {
        let gauge = Gauge::<i64>::default();
        gauge.set(value as i64);
        registry.register(name, help, gauge);
    }
}

fn register_feed_gauges(registry: &mut Registry, feeds: &[FeedStatus]) {
    let get_labels = |feed: &FeedStatus| -> Labels {
        vec![to_label("origin", &feed.origin), to_label("branch", feed.branch.as_deref().unwrap_or_default())]
    };
    let mut register_family = |name, help, get_value: fn(&FeedStatus) -> Option<u64>| {
        let samples = feeds.iter().filter_map(|feed| Some((get_labels(feed), get_value(feed)?)));
        register_gauges(registry, name, help, samples);
    };
    register_family("feed_entries", "Entries stored", |feed| Some(feed.size));
    register_family("feed_uncosigned_entries", "Entries awaiting the quorum", |feed| {
        feed.cosignable.then(|| feed.size - feed.cosigned_size)
    });
    register_family("feed_cosignature_age_seconds", "Time since the quorum cosigned", |feed| {
        feed.cosignature_age_seconds.filter(|_| feed.cosignable)
    });
}

fn register_peer_gauges(registry: &mut Registry, peers: &[PeerStatus]) {
    let mut register_family = |name, help, get_value: fn(&PeerStatus) -> Option<u64>| {
        let samples = peers.iter().filter_map(|peer| Some((vec![to_label("peer", &peer.name)], get_value(peer)?)));
        register_gauges(registry, name, help, samples);
    };
    register_family("peer_connected", "1 while there is a link to the peer", |peer| Some(peer.connected.into()));
    register_family("peer_lag_entries", "Entries that the peer lacks", |peer| peer.lag);
    register_family("peer_faults", "Forged or malformed messages from the peer", |peer| Some(peer.faults));
}
