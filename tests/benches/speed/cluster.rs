//! Several replicas: appends that wait for the quorum, catching up, and the time that real clusters take to converge.

use std::time::Duration;

use counterfoil_tests::{
    process::{Cluster, ReplicaProcess, wait_for_convergence},
    receipts::ReceiptGenerator,
    wait_for,
};
use serde_json::{Value, json};

use crate::{
    automerge_baseline::{self, Encoding},
    load::{self, AppendEndpoint},
    measure::{measure_median_duration, read_peak_megabytes, time_operation},
    report::{Measurement, format_milliseconds, format_rate, print_row, print_table_header},
};

const RUN_DURATION: Duration = Duration::from_secs(3);
/// Automerge needs several kilobytes of memory for each receipt, so it syncs no more than this many.
const MAX_AUTOMERGE_RECEIPTS: u64 = 50_000;

pub struct CatchUpStats {
    pub receipts_per_second: f64,
    pub peak_megabytes: u64,
}

pub fn run_section(generators: &[ReceiptGenerator], receipt_count: u64) {
    print_table_header("Replicas");
    report_quorum_appends(generators);
    report_catch_up(receipt_count);
    for replica_count in [3, 10] {
        report_convergence(replica_count);
    }
}

/// Measures appends with `wait=quorum` on three replicas, for each receipt size.
pub fn report_quorum_appends(generators: &[ReceiptGenerator]) {
    for &generator in generators {
        let cluster = Cluster::start(3, &[]);
        let post_receipts = |path, connection_count| {
            let endpoint = AppendEndpoint::from_replica(&cluster[0], path);
            load::post_receipts(endpoint, generator, connection_count, RUN_DURATION)
        };
        let size = generator.0;
        let latency = post_receipts("/v1/receipts?proof=true&wait=quorum", 1).median_latency;
        print_row(format!("submit to a proof cosigned by 2 of 3, {size} B"), Measurement::from_latency(latency, 5));
        let rate = post_receipts("/v1/receipts?wait=quorum", 64).requests_per_second;
        print_row(format!("append with `wait=quorum`, 64 at once, {size} B"), format_rate(rate));
    }
}

fn report_catch_up(receipt_count: u64) {
    let cluster = Cluster::start(1, &[]);
    load::append_in_bulk(&cluster[0], ReceiptGenerator::DEFAULT, receipt_count);
    let rate = measure_catch_up(&cluster[0], ReceiptGenerator::DEFAULT, receipt_count).receipts_per_second;
    drop(cluster);
    for (encoding, encoding_label) in [(Encoding::Fields, "fields"), (Encoding::OpaqueBytes, "opaque bytes")] {
        let automerge_rate = automerge_baseline::measure_sync_rate(receipt_count.min(MAX_AUTOMERGE_RECEIPTS), encoding);
        print_row(
            format!("catching up, beside Automerge with receipts as {encoding_label}"),
            Measurement::from_comparison(rate, "its", automerge_rate, 10.0),
        );
    }
}

fn report_convergence(replica_count: usize) {
    let cluster = Cluster::start(replica_count, &[]);
    let mut round = 0;
    let duration = measure_median_duration(9, || {
        round += 1;
        for replica in &cluster.replicas {
            replica.append_receipt(&json!({"round": round, "at": replica.url}));
        }
        wait_for_convergence(&cluster.replicas)
    });
    print_row(
        format!("{replica_count} processes each log a receipt, then all agree and cosign"),
        format_milliseconds(duration),
    );
}

/// Measures a new mirror as it fetches, verifies and indexes the `receipt_count` receipts of `source`.
pub fn measure_catch_up(source: &ReplicaProcess, generator: ReceiptGenerator, receipt_count: u64) -> CatchUpStats {
    let (duration, mut mirror) = time_operation(|| {
        let mirror = source.add_replica("mirror", &["--role", "mirror"], &[]);
        wait_for_feed_size(&mirror, receipt_count);
        mirror
    });
    // This fails unless the last receipt is indexed.
    mirror.get_json(&format!("/v1/receipts/{}", generator.compute_id(receipt_count - 1)));
    let peak_megabytes = read_peak_megabytes(&mirror);
    mirror.kill();
    std::fs::remove_dir_all(&mirror.data_directory).expect("remove the mirror's data directory");
    CatchUpStats { receipts_per_second: receipt_count as f64 / duration.as_secs_f64(), peak_megabytes }
}

/// Waits until `replica` has a feed of at least `min_size` entries. That may take longer than the timeout of
/// `wait_for`, so the timeout applies to each change of the superroot.
fn wait_for_feed_size(replica: &ReplicaProcess, min_size: u64) {
    let is_complete = |feed: &Value| feed["size"].as_u64() >= Some(min_size);
    let mut status = replica.get_status();
    while !status["feeds"].as_array().is_some_and(|feeds| feeds.iter().any(is_complete)) {
        status = wait_for("the mirror to fetch more entries", || {
            let new_status = replica.get_status();
            (new_status["superroot"] != status["superroot"]).then_some(new_status)
        });
    }
}
