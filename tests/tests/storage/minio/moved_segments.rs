//! Moved segments support every operation that local segments do.

use std::fs;

use counterfoil_log::disk::Disk;
use counterfoil_tests::{faulty_disk::FaultyDisk, process::ReplicaProcess};
use counterfoil_verify::Hash;
use serde_json::{Value, json};

use crate::support::{
    EmbeddedReplica, StorageFixture, build_receipt, contains_bytes, count_receipts, decode_bodies, get_alarms,
    list_files, read_all_objects, wait_until_moved,
};

#[test]
#[ignore = "needs MinIO"]
fn moved_segments_serve_proofs_queries_audits_and_backups() {
    let fixture = StorageFixture::new();
    let mut replica = fixture.start_moving_replica("a", &[]);
    let mut ids = Vec::new();
    for numbers in [0..300, 300..600] {
        ids.extend(replica.append_receipts(numbers.map(build_receipt)));
        wait_until_moved(&replica);
    }
    fixture.restart_replica(&mut replica, &[]);
    let last_body = build_receipt(599).to_string().into_bytes();
    for content in list_files(&replica.data_directory).iter().flat_map(fs::read) {
        assert!(!decode_bodies(&content).contains(&last_body), "a moved body is still on the disk");
    }

    fixture.save_output("moved.tlog-proof", &replica, &["proof", &ids[299]]);
    replica.run_cli(["verify", "moved.tlog-proof"]).expect_success();
    assert!(replica.run_cli(["query", "n=400"]).expect_success().contains(&ids[400]));
    assert_eq!(count_receipts(&replica), 600);
    replica.run_cli(["audit", &replica.url]).expect_success();
    fixture.assert_audit_passes(&["a", "--dir", "a"]);
    assert_eq!(get_alarms(&replica), [""; 0]);

    let mut uploaded_content = Vec::new();
    for object in read_all_objects(&fixture.open_bucket("a")) {
        uploaded_content.extend(decode_bodies(&object));
        uploaded_content.push(object.to_vec());
    }
    for file_name in ["replica.key", "witness.key", "owner.key", "admin.token"] {
        let secret = fs::read(replica.data_directory.join(file_name)).unwrap();
        let is_uploaded = uploaded_content.iter().any(|content| contains_bytes(content, secret.trim_ascii()));
        assert!(!is_uploaded, "the bucket contains {file_name}");
    }

    fixture.run_cli(&["backup", "copy", "--dir", "a"]).expect_success();
    fixture.run_cli(&["restore", "copy", "--dir", "b"]).expect_success();
    assert!(!fixture.path("b/bucket.json").exists(), "a restored backup must not need a bucket");
    let restored = ReplicaProcess::start(&fixture.path("b"), &[]);
    assert_eq!(count_receipts(&restored), 600);
}

/// Builds a receipt of 3,000 hashes, which compresses to about 100 KiB.
fn build_large_receipt(number: u32) -> Value {
    let hashes = (0..3000).map(|index: u32| Hash::digest((number << 16 | index).to_le_bytes()).to_string());
    json!({"noise": hashes.collect::<String>()})
}

#[test]
#[ignore = "needs MinIO"]
fn the_cache_stays_within_its_limit_survives_a_restart_and_is_verified() {
    const CACHE_BYTES: usize = 600 << 10;
    let fixture = StorageFixture::new();
    let start_on_copy = |disk: &FaultyDisk| {
        let bucket = fixture.open_proxied_bucket("a");
        EmbeddedReplica::start_with_cache(&disk.simulate_restart(), bucket, CACHE_BYTES as u64)
    };
    let receipts: Vec<_> = (0..17).map(build_large_receipt).collect();
    let mut embedded = start_on_copy(&FaultyDisk::default());
    for batch in receipts.chunks(8) {
        embedded.append_receipts(batch.to_vec()).unwrap();
    }
    embedded.run_maintenance().unwrap();
    let bucket_bytes: usize = read_all_objects(embedded.archive.bucket()).iter().map(|object| object.len()).sum();
    assert!(bucket_bytes > 1400 << 10, "the bucket holds only {bucket_bytes} bytes");
    for receipt in &receipts[..12] {
        assert_eq!(embedded.read_body(receipt).unwrap().as_ref(), Some(receipt));
        let cached_bytes: usize = embedded.find_files("/cache/").iter().map(|(_, content)| content.len()).sum();
        assert!((1..=CACHE_BYTES).contains(&cached_bytes), "the cache holds {cached_bytes} bytes");
    }

    let cached_receipt = &receipts[11];
    let embedded = start_on_copy(&embedded.disk);
    let initial_request_count = fixture.proxy.count_requests("GET");
    assert_eq!(embedded.read_body(cached_receipt).unwrap().as_ref(), Some(cached_receipt));
    assert_eq!(fixture.proxy.count_requests("GET"), initial_request_count);

    for (path, _) in embedded.find_files("/cache/") {
        embedded.disk.corrupt_file(&path, |bytes| bytes.fill(7));
    }
    let embedded = start_on_copy(&embedded.disk);
    assert_eq!(embedded.read_body(cached_receipt).unwrap().as_ref(), Some(cached_receipt));
    assert_eq!(embedded.list_corruptions(), []);
}

#[test]
#[ignore = "needs MinIO"]
fn a_deleted_index_is_rebuilt_from_the_bucket() {
    let fixture = StorageFixture::new();
    let mut original = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_bucket("a"));
    original.fill_segments(0..30);
    original.run_maintenance().unwrap();
    for (path, _) in original.find_files("/index/") {
        original.disk.remove(&path).unwrap();
    }
    let restarted = EmbeddedReplica::start(&original.disk.simulate_restart(), fixture.open_bucket("a"));
    restarted.assert_receipts_readable(0..30);
    assert_eq!(restarted.count_local_segments(), 1);
    assert_eq!(restarted.list_corruptions(), []);
}
