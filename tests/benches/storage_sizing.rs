//! Measures the costs in the "Sizing" section of docs/storage.md. It needs MinIO, and takes a few minutes.

#[path = "../tests/storage/support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the storage tests use the rest of the module")]
mod support;

use std::{
    fs,
    ops::Range,
    path::Path,
    time::{Duration, Instant},
};

use counterfoil_log::{Replica, ReplicaOptions, StoreLimits, Submission, ValidatedReceipt, disk::Dir};
use counterfoil_tests::{process::ReplicaProcess, receipts::ReceiptGenerator, wait_until};
use counterfoil_verify::{Hash, leaf::RECEIPT_KIND};
use reqwest::Method;
use support::{IMMEDIATE_MOVE_FLAGS, StorageFixture, list_files, wait_until_moved};

const RECEIPT_COUNT: u64 = 1 << 22;
const RECEIPTS_PER_REQUEST: u64 = 1 << 13;
const RECEIPTS_PER_COMMIT: u64 = 2048;

fn main() {
    measure_index_run_cost();

    let fixture = StorageFixture::new();
    let mut replica = populate_replica(&fixture);
    print_storage_sizes(&fixture);
    fixture.restart_replica(&mut replica, &[]);
    let uncached_latency = measure_median_proof_latency(&replica);
    let cached_latency = measure_median_proof_latency(&replica);
    println!("proof from the bucket: {uncached_latency:?}; from the cache: {cached_latency:?}");
    replica.stop();
    measure_audit(&fixture);
    measure_recovery(&fixture);
}

fn build_receipt(number: u64) -> ValidatedReceipt {
    ValidatedReceipt::new(RECEIPT_KIND, ReceiptGenerator::DEFAULT.generate_lines(number..number + 1).into()).unwrap()
}

/// Appends [`RECEIPT_COUNT`] receipts to replica `a`, waits until they are moved and published, and stops it.
fn populate_replica(fixture: &StorageFixture) -> ReplicaProcess {
    let flags = ["--bucket", &fixture.bucket_url("a"), "--cache-size", "0", "--publish", "site"];
    let mut replica = fixture.start_replica("a", &flags);
    for first_number in (0..RECEIPT_COUNT).step_by(RECEIPTS_PER_REQUEST as usize) {
        let body = ReceiptGenerator::DEFAULT.generate_lines(first_number..first_number + RECEIPTS_PER_REQUEST);
        let request = replica.build_request(Method::POST, "/v1/receipts");
        let response = request.header("content-type", "application/x-ndjson").body(body).send().unwrap();
        response.error_for_status().unwrap().bytes().unwrap();
    }
    let flags = [IMMEDIATE_MOVE_FLAGS, ["--publish", "site", "--publish-interval", "1s"]].concat();
    fixture.restart_replica(&mut replica, &flags);
    wait_until_moved(&replica);
    let feed = replica.get_status()["feeds"][0].take();
    let origin_hash = Hash::digest(feed["origin"].as_str().unwrap());
    let checkpoint_path = fixture.path(&format!("site/{origin_hash}/checkpoint"));
    let size_line = format!("\n{}\n", feed["size"]);
    wait_until("the checkpoint to be published", || {
        fs::read_to_string(&checkpoint_path).is_ok_and(|checkpoint| checkpoint.contains(&size_line))
    });
    replica.stop();
    replica
}

fn to_bytes_per_receipt(byte_count: u64) -> f64 {
    byte_count as f64 / RECEIPT_COUNT as f64
}

fn print_storage_sizes(fixture: &StorageFixture) {
    for (directory, pattern) in [("a", "tree-level"), ("a", ".index"), ("a", ".moved"), ("site", "tile")] {
        let paths = list_files(&fixture.path(directory));
        let matching_paths = paths.iter().filter(|path| path.to_string_lossy().contains(pattern));
        let byte_count = matching_paths.map(|path| path.metadata().unwrap().len()).sum();
        println!("{pattern}: {:.1} B per receipt", to_bytes_per_receipt(byte_count));
    }

    let bucket = fixture.open_bucket("a");
    let keys = bucket.list("segments").unwrap();
    let bucket_bytes = keys.iter().map(|key| bucket.get(key).unwrap().unwrap().len() as u64).sum();
    println!("bucket: {:.1} B per receipt, in {} objects", to_bytes_per_receipt(bucket_bytes), keys.len());

    let paths = list_files(&fixture.path("a"));
    let index_runs = paths.iter().filter(|path| path.extension() == Some("index".as_ref()));
    let resident_bytes = index_runs.map(|path| compute_resident_bytes(path)).sum();
    println!("memory: {:.2} B per receipt", to_bytes_per_receipt(resident_bytes));
}

/// Returns the bytes of an index run that stay in memory once it is used: all but its pages of postings. The run's
/// last eight bytes are its posting count.
fn compute_resident_bytes(run_path: &Path) -> u64 {
    const POSTING_BYTES: u64 = 8;
    const POSTINGS_PER_PAGE: u64 = 128;
    let content = fs::read(run_path).unwrap();
    let posting_count = u64::from_le_bytes(*content.last_chunk().unwrap());
    let page_header_bytes = posting_count.div_ceil(POSTINGS_PER_PAGE) * support::FRAME_HEADER_BYTES as u64;
    content.len() as u64 - posting_count * POSTING_BYTES - page_header_bytes
}

/// Requests the proofs of a fixed pseudorandom sample of receipts.
fn measure_median_proof_latency(replica: &ReplicaProcess) -> Duration {
    let mut latencies = Vec::new();
    for sample_index in 0..101_u64 {
        let number = Hash::digest(sample_index.to_le_bytes()).prefix_u64() % RECEIPT_COUNT;
        let id = build_receipt(number).id();
        let start_time = Instant::now();
        replica.http_get(&format!("/v1/receipts/{id}/proof")).error_for_status().unwrap();
        latencies.push(start_time.elapsed());
    }
    latencies.sort();
    latencies[latencies.len() / 2]
}

fn print_throughput(label: &str, elapsed: Duration) {
    println!("{label}: {:.0} receipts per second", RECEIPT_COUNT as f64 / elapsed.as_secs_f64());
}

fn measure_audit(fixture: &StorageFixture) {
    let start_time = Instant::now();
    fixture.run_cli(&["audit", "a", "--dir", "a"]).expect_success();
    print_throughput("audit", start_time.elapsed());
}

fn measure_recovery(fixture: &StorageFixture) {
    fixture.run_cli(&["backup", "keys", "--keys-only", "--dir", "a"]).expect_success();
    fixture.run_cli(&["restore", "keys", "--dir", "b"]).expect_success();
    let start_time = Instant::now();
    let recovered = fixture.start_replica("b", &["--bucket", &fixture.bucket_url("a"), "--recover"]);
    print_throughput("recovery", start_time.elapsed());
    let last_id = build_receipt(RECEIPT_COUNT - 1).id();
    assert_eq!(recovered.http_get(&format!("/v1/receipts/{last_id}")).status(), 200);
}

/// Each append looks its id up in every index run, and ten billion receipts make 600 runs of the largest size.
fn measure_index_run_cost() {
    for run_count in [1, 600] {
        let temp_directory = tempfile::tempdir().unwrap();
        // Each setup commit fills one segment.
        let setup_commits = 0..run_count + 1;
        let measured_commits = setup_commits.end..setup_commits.end + 25;
        measure_append_time(temp_directory.path(), RECEIPTS_PER_COMMIT, setup_commits);
        let append_time = measure_append_time(temp_directory.path(), 1 << 16, measured_commits);
        println!("{run_count} runs: {append_time:?} per append");
    }
}

/// Opens a replica in `directory` and makes one commit for each of `commit_indexes`. Returns the time per receipt of
/// the fastest commit.
fn measure_append_time(directory: &Path, segment_entries: u64, commit_indexes: Range<u64>) -> Duration {
    let options = ReplicaOptions {
        limits: StoreLimits { segment_entries, ..StoreLimits::default() },
        ..ReplicaOptions::new(counterfoil_api::now)
    };
    let replica = Replica::open(Dir::local(directory), options).unwrap();
    replica.start(None).unwrap();
    let mut min_commit_time = Duration::MAX;
    for commit_index in commit_indexes {
        let first_number = commit_index * RECEIPTS_PER_COMMIT;
        let receipts = (first_number..first_number + RECEIPTS_PER_COMMIT).map(build_receipt).collect();
        let submission = Submission { writer: "agent".into(), kind: RECEIPT_KIND, receipts };
        let start_time = Instant::now();
        replica.append_submissions(&[submission]).remove(0).unwrap();
        min_commit_time = min_commit_time.min(start_time.elapsed());
    }
    min_commit_time / RECEIPTS_PER_COMMIT as u32
}
