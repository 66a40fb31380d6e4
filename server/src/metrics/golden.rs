//! Snapshot of every metric's name, type and label names.

use std::collections::{BTreeMap, BTreeSet};

use counterfoil_verify::Hash;
use prometheus_client::{encoding::text, registry::Registry};
use serde_json::{from_value, json};

use super::{render_metrics, shards::register_shard_metrics};
use crate::{Config, Server, golden::assert_snapshot, status};

/// Renders the replica's metrics with one sample in each family, since an empty family has no label names.
fn render_replica_metrics(server: &Server) -> String {
    let mut status = status::build_status(&server.app).unwrap();
    status.feeds[0].cosignature_age_seconds = Some(1);
    let peer = json!({"name": "beta", "role": "witness", "connected": true, "lag": 0, "faults": 0});
    status.peers.push(from_value(peer).unwrap());
    server.app.counters.refusals.get_or_create(&[("code", "spent".into())]).inc();
    render_metrics(&server.app, &status)
}

/// Renders the metrics of one shard and its signer, with one sample in each family.
fn render_shard_metrics() -> String {
    let hash = Hash::default();
    let shard = json!({
        "shard": "main", "epoch": 1, "token": 1, "state": "active", "record": hash, "rivals": [],
        "since": "2027-01-02T08:00:00Z", "forced": false, "group": [], "votes": true, "fence": "embedded",
        "custody": "file", "thresholds": {"m_code": 1, "n_code": 1, "m_pol": 1, "n_pol": 1}, "quarantined": 0,
    });
    let signer = json!({
        "register": "", "directives": 0, "purposes": [{"name": "release", "mode": "armed"}], "requesters": [],
        "open": [], "policies": {}, "live": 0, "ended": {"held": 1}, "throttled": {"rate": 1},
    });
    let mut registry = Registry::with_prefix("counterfoil");
    register_shard_metrics(
        &mut registry,
        &[from_value(shard).unwrap()],
        &[("main".into(), from_value(signer).unwrap())],
    );
    let mut page = String::new();
    text::encode(&mut page, &registry).unwrap();
    page
}

/// Reduces OpenMetrics text to one `name type {labels}` line for each family, sorted by name.
fn describe_families(page: &str) -> String {
    let mut families = BTreeMap::<&str, BTreeSet<&str>>::new();
    let mut current_family = "";
    for line in page.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            current_family = name_and_type;
        } else if !line.starts_with('#') {
            let labels = line.split_once('{').map_or("", |(_, labels)| labels);
            let label_names = labels.split(',').filter_map(|label| Some(label.split_once('=')?.0));
            families.entry(current_family).or_default().extend(label_names);
        }
    }
    let lines =
        families.into_iter().map(|(family, labels)| format!("{family} {{{}}}\n", Vec::from_iter(labels).join(",")));
    lines.collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn metric_names_match_snapshot() {
    let directory = tempfile::tempdir().unwrap();
    let server = Server::start(Config::new(directory.path())).await.unwrap();
    let page = render_replica_metrics(&server) + &render_shard_metrics();
    server.stop().await.unwrap();
    assert_snapshot("metrics.txt", &describe_families(&page));
}
