//! Recovery from the bucket and from peers after the loss of a disk.

use std::{fs, os::unix::process::ExitStatusExt, process::Stdio, time::Duration};

use counterfoil_log::{
    Chunk,
    bucket::{Bucket, Upload},
};
use counterfoil_tests::{
    faulty_disk::FaultyDisk,
    process::{Cluster, ReplicaProcess, Signal, wait_for_convergence},
    shard::ShardFixture,
    wait_until,
};
use counterfoil_verify::Hash;
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};

use crate::support::{
    EmbeddedReplica, FaultMode, IMMEDIATE_MOVE_FLAGS, SECRET, StorageFixture, build_receipt, count_receipts,
    find_secret_object, get_alarms, wait_until_moved,
};

const GARBAGE: &str = "garbage";

/// Uploads 1,000 objects whose keys sort before every segment, so that they fill the first page of a listing.
fn fill_first_listing_page(bucket: &Bucket) {
    let build_upload = |number| Upload {
        key: format!("segments/!{number}"),
        bytes: "x".into(),
        content_type: "text/plain",
        cache_control: "no-store",
    };
    for first_number in (0..1000).step_by(100) {
        bucket.put_all((first_number..first_number + 100).map(build_upload).collect()).unwrap();
    }
}

/// Starts the recovery of replica `a`, and sends SIGTERM while it waits for the second page of the listing.
fn interrupt_recovery(fixture: &StorageFixture) {
    const NEXT_PAGE_PATTERN: &str = "continuation-token";
    fixture.proxy.set_mode(FaultMode::Stall(NEXT_PAGE_PATTERN));
    let args = ["serve", "--dir", "a", "--listen", "127.0.0.1:0", "--recover", "--bucket", &fixture.bucket_url("a")];
    let mut child = fixture.build_command().args(args).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the request for the second page", || {
        assert_eq!(child.try_wait().unwrap(), None);
        fixture.proxy.count_requests(NEXT_PAGE_PATTERN) > 0
    });
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
    fixture.proxy.set_mode(FaultMode::Forward);
}

#[test]
#[ignore = "needs MinIO"]
fn a_replica_recovers_from_its_keys_a_paginated_bucket_and_its_peers() {
    let fixture = StorageFixture::new();
    let bucket = fixture.open_bucket("a");
    let mut original = fixture.start_moving_replica("a", &[]);
    let mut peer = original.add_replica("b", &[], &[]);
    let mut ids = original.append_receipts((0..30).map(build_receipt));
    peer.append_receipts((30..40).map(build_receipt));
    wait_for_convergence([&original, &peer]);
    wait_until_moved(&original);
    fixture.save_output("pinned.policy", &original, &["policy", "export"]);
    let backup_output = fixture.run_cli(&["backup", "keys", "--keys-only", "--dir", "a", "--json"]);
    assert_eq!(backup_output.assert_exit_code(0).parse_json()["entries"], 0);
    // These receipts do not move, so only the peer can restore them.
    fixture.restart_replica(&mut original, &[]);
    ids.extend(original.append_receipts((40..50).map(build_receipt)));
    wait_for_convergence([&original, &peer]);
    original.kill();
    peer.send_signal(Signal::STOP);
    fs::remove_dir_all(&original.data_directory).unwrap();

    fill_first_listing_page(&bucket);
    let output = fixture.run_failing_serve("a", &["--bucket", &fixture.bucket_url("a"), "--recover"]);
    output.assert_exit_code(2).assert_output_contains("restore").assert_output_contains("--join");
    fixture.run_cli(&["restore", "keys", "--dir", "a"]).expect_success();
    interrupt_recovery(&fixture);
    let recovered = fixture.start_moving_replica("a", &[]);
    assert_eq!(count_receipts(&recovered), 40);

    peer.send_signal(Signal::CONT);
    wait_for_convergence([&recovered, &peer]);
    assert_eq!(count_receipts(&recovered), 50);
    assert_eq!(recovered.get_status()["forks"], json!([]));
    let new_id = recovered.append_receipt(&build_receipt(50));
    for id in [&ids[0], &ids[39], &new_id] {
        wait_for_convergence([&recovered, &peer]);
        fixture.save_output("receipt.tlog-proof", &recovered, &["proof", id]);
        fixture.run_cli(&["verify", "receipt.tlog-proof", "--policy", "pinned.policy"]).expect_success();
    }
    assert!(bucket.get("segments/!0").unwrap().is_some(), "an object that is not a segment was deleted");
}

#[test]
#[ignore = "needs MinIO"]
fn without_the_keys_a_new_member_takes_over_the_bucket_and_repairs_a_corrupt_object_from_a_peer() {
    let fixture = StorageFixture::new();
    let founder = ReplicaProcess::start(&fixture.path("a"), &[]);
    let url = fixture.bucket_url("b");
    let bucket = fixture.open_bucket("b");
    let join_cluster = |name: &str, flags: &[&str]| {
        let invite_file = format!("{name}.invite");
        founder.run_cli(["invite", name, "--role", "writer", "--out", &invite_file]).expect_success();
        let join_flags = ["--join", &invite_file, "--bucket", &url];
        fixture.start_replica(name, &[&join_flags, &IMMEDIATE_MOVE_FLAGS, flags].concat())
    };
    let mut original = join_cluster("b", &[]);
    for numbers in [10..20, 0..10] {
        original.append_receipts(numbers.map(build_receipt));
        wait_for_convergence([&founder, &original]);
        wait_until_moved(&original);
    }
    original.kill();
    let corrupt_key = find_secret_object(&bucket);
    bucket.put(&corrupt_key, GARBAGE.into()).unwrap();

    founder.run_cli(["retire", "b"]).expect_success();
    let successor = join_cluster("c", &["--recover"]);
    let log = successor.read_log();
    assert!(log.contains("entries 0 to "), "the log names no recovered range: {log}");
    assert!(log.contains(&corrupt_key), "the log does not name {corrupt_key}: {log}");
    wait_for_convergence([&founder, &successor]);
    assert_eq!(count_receipts(&successor), 20);
    wait_until("the corrupt object to be replaced or deleted", || {
        bucket.get(&corrupt_key).unwrap().is_none_or(|object| object != GARBAGE)
    });
    wait_until("the alarm to clear", || get_alarms(&successor).is_empty());
    successor.run_cli(["audit", &successor.url]).expect_success();
}

#[test]
#[ignore = "needs MinIO"]
fn recovery_restores_every_branch_of_a_fork_and_a_repaired_segment_without_a_signed_head() {
    let fixture = StorageFixture::new();
    let mut original = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_bucket("a"));
    original.fill_segments(0..20);
    let forked = EmbeddedReplica::start(&original.disk.simulate_restart(), fixture.open_bucket("a"));
    original.fill_segments(20..40);
    forked.fill_segments(100..120);
    let feed = original.replica.get_own_feed().unwrap();
    // A peer has different segment boundaries, so one of its chunks can span two local segments.
    let chunks = original.export_chunks(&feed, 0);
    let [first, second, ..] = &chunks[..] else { panic!("expected at least 2 chunks, got {}", chunks.len()) };
    let frames = [&first.frames[..], &second.frames].concat().into();
    let spanning_chunk = Chunk { base: first.base, frames, ..second.clone() };
    original.replica.store().repair_segment(&feed, 0..first.signed_head.head.size, &[spanning_chunk]).unwrap();
    original.import_chunks(&forked.export_chunks(&forked.replica.get_own_feed().unwrap(), 0));
    let heads = original.replica.store().list_heads();
    assert_eq!(heads.len(), 2);
    while original.uploader.run_maintenance(Duration::ZERO).unwrap() {}

    let new_disk = original.restore_keys_to_new_disk();
    let mut recovered = EmbeddedReplica::recover_from_bucket(&new_disk, fixture.open_bucket("a"), 0).unwrap();
    recovered.run_maintenance().unwrap();
    let recovered_heads = recovered.replica.store().list_heads();
    assert!(heads.iter().all(|head| recovered_heads.contains(head)), "{recovered_heads:?} lacks one of {heads:?}");
    recovered.assert_receipts_readable((0..40).chain(100..120));
    assert_eq!(fixture.open_bucket("a").list("segments").unwrap().len(), recovered.count_moved_segments());
}

fn list_feeds(replica: &ReplicaProcess) -> Vec<Value> {
    replica.get_status()["feeds"].as_array().unwrap().clone()
}

#[test]
#[ignore = "needs MinIO"]
fn a_shard_feed_is_moved_published_and_recovered_like_any_other() {
    let fixture = StorageFixture::new();
    let mut shard = ShardFixture::from_cluster(Cluster::start(1, &[]), &[]);
    shard.create_requester(0).mint("a refund");
    let original = &mut shard.cluster.replicas[0];
    let flags = ["--bucket", &fixture.bucket_url("a"), "--publish", "site", "--publish-interval", "0s"];
    fixture.restart_replica(original, &[&flags[..], &IMMEDIATE_MOVE_FLAGS].concat());
    let original_feeds = list_feeds(original);
    assert_eq!(original_feeds.len(), 2);
    for feed in &original_feeds {
        let origin_hash = Hash::digest(feed["origin"].as_str().unwrap());
        let checkpoint_path = fixture.path(&format!("site/{origin_hash}/checkpoint"));
        wait_until("the feed's checkpoint to be published", || checkpoint_path.exists());
    }
    wait_until_moved(original);
    original.kill();

    let data_directory = original.data_directory.to_str().unwrap();
    fixture.run_cli(&["backup", "keys", "--keys-only", "--dir", data_directory]).expect_success();
    fixture.run_cli(&["restore", "keys", "--dir", "a"]).expect_success();
    let recovered_feeds = list_feeds(&fixture.start_moving_replica("a", &["--recover"]));
    for expected in original_feeds {
        let is_recovered =
            |feed: &Value| feed["origin"] == expected["origin"] && feed["size"].as_u64() >= expected["size"].as_u64();
        assert!(recovered_feeds.iter().any(is_recovered), "{expected} is not in {recovered_feeds:?}");
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_single_replica_recovers_without_its_records_but_needs_accept_loss_to_skip_a_corrupt_object() {
    let fixture = StorageFixture::new();
    let bucket = fixture.open_bucket("a");
    let mut original = fixture.start_moving_replica("a", &[]);
    for numbers in [10..20, 0..10] {
        original.append_receipts(numbers.map(build_receipt));
        wait_until_moved(&original);
    }
    original.kill();
    fixture.run_cli(&["backup", "keys", "--keys-only", "--dir", "a"]).expect_success();
    fs::remove_dir_all(&original.data_directory).unwrap();
    fixture.run_cli(&["restore", "keys", "--dir", "a"]).expect_success();
    let corrupt_key = find_secret_object(&bucket);
    for key in bucket.list("records").unwrap().iter().chain([&corrupt_key]) {
        bucket.put(key, GARBAGE.into()).unwrap();
    }

    let output = fixture.run_failing_serve("a", &["--bucket", &fixture.bucket_url("a"), "--recover"]);
    output.assert_exit_code(5).assert_output_contains(&corrupt_key).assert_output_contains("--accept-loss");
    let recovered = fixture.start_moving_replica("a", &["--recover", "--accept-loss"]);
    assert_eq!(count_receipts(&recovered), 10);
}

#[test]
#[ignore = "needs MinIO"]
fn an_erasure_survives_the_loss_of_the_end_of_its_feed() {
    let fixture = StorageFixture::new();
    let bucket = fixture.open_bucket("a");
    let mut original = fixture.start_moving_replica("a", &[]);
    original.append_receipts((0..10).map(build_receipt));
    wait_until_moved(&original);
    fixture.restart_replica(&mut original, &[]);
    fixture.run_cli(&["backup", "saved", "--dir", "a"]).expect_success();
    original.append_receipt(&json!({"subject": SECRET, "moved": false}));

    // The tombstone reaches the bucket, but the segments that the erasure rewrites do not.
    fixture.proxy.set_mode(FaultMode::DiscardSegments);
    let initial_record_count = bucket.list("records").unwrap().len();
    original.run_cli(["erase", &format!("subject={SECRET}"), "--reason", "requested", "--yes"]).expect_success();
    wait_until("the tombstone to be uploaded", || bucket.list("records").unwrap().len() > initial_record_count);
    original.kill();
    fixture.proxy.set_mode(FaultMode::Forward);

    fs::remove_dir_all(&original.data_directory).unwrap();
    fixture.run_cli(&["restore", "saved", "--dir", "a"]).expect_success();
    let recovered = fixture.start_moving_replica("a", &["--recover"]);
    let receipts = recovered.run_cli(["query"]).expect_success();
    assert_eq!(receipts.lines().count(), 9, "{receipts}");
    assert!(!receipts.contains(SECRET), "{receipts}");
}
