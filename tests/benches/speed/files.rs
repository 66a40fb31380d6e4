//! `append` of a file of real audit events, which vary more than the generated receipts.

use std::{
    fs::{self, File},
    path::Path,
};

use counterfoil_tests::{get_vectors_root, process::Cluster, receipts::derive_digest};
use counterfoil_verify::leaf::Time;
use serde_json::Value;

use crate::{
    measure::{measure_rate, sum_file_sizes},
    report::{format_rate, print_row, print_table_header},
};

const FIRST_EVENT_MILLISECONDS: u64 = 1_500_000_000_000;
const EVENT_INTERVAL_MILLISECONDS: u64 = 137;

pub fn run_section(event_count: u64) {
    let sample_path = get_vectors_root().join("audit-samples/kubernetes-audit.jsonl");
    if !sample_path.is_file() {
        eprintln!("NOT RUN: the `files` section, which needs {}", sample_path.display());
        return;
    }
    let lines = generate_events(&sample_path, event_count);
    let mut cluster = Cluster::start(1, &[]);
    let input_path = cluster.path("input.jsonl");
    fs::write(&input_path, &lines).expect("write the input file");
    // Otherwise the writeback of the input would compete with the replica's syncs.
    File::open(&input_path).and_then(|file| file.sync_all()).expect("sync the input file");
    let rate = measure_rate(event_count, || cluster[0].run_cli(["append", "input.jsonl"]).expect_success());
    cluster.replicas[0].stop();

    let event_size = lines.len() as u64 / event_count;
    print_table_header(&format!("{event_count} Kubernetes audit events of {event_size} bytes"));
    print_row("`append` of the file", format_rate(rate));
    let bytes_per_receipt = sum_file_sizes(&cluster[0].data_directory) / event_count;
    print_row("disk per receipt, with indexes", format!("{bytes_per_receipt} B"));
}

/// Returns `event_count` events as JSON Lines. They repeat those at `sample_path`, each with a unique id and time.
fn generate_events(sample_path: &Path, event_count: u64) -> String {
    let sample = fs::read_to_string(sample_path).expect("read the sample events");
    let events: Vec<Value> = sample.lines().map(|line| serde_json::from_str(line).expect("an event is JSON")).collect();
    let mut lines = String::new();
    for (number, mut event) in (0..event_count).zip(events.into_iter().cycle()) {
        event["auditID"] = derive_digest(number).into();
        event["timestamp"] = Time(FIRST_EVENT_MILLISECONDS + number * EVENT_INTERVAL_MILLISECONDS).to_string().into();
        lines += &event.to_string();
        lines.push('\n');
    }
    lines
}
