//! A bucket that is unreachable or sends invalid responses is not treated as corrupt, and does not block appends.

use std::thread;

use counterfoil_api::ErrorCode;
use counterfoil_log::{BucketFailure, ErrorKind, Refusal};
use counterfoil_tests::{faulty_disk::FaultyDisk, wait_until};
use serde_json::{Value, json};

use crate::support::{
    EmbeddedReplica, FaultMode, IMMEDIATE_MOVE_FLAGS, SESSION_TOKEN_HEADER, StorageFixture, build_receipt,
    expect_bucket_failure, expect_refusal, get_alarms, to_duplicate, wait_for_alarm, wait_until_moved,
};

/// Starts a replica without a cache on a copy of `disk`, with its bucket behind the proxy.
fn start_on_copy(fixture: &StorageFixture, disk: &FaultyDisk) -> EmbeddedReplica {
    EmbeddedReplica::start_with_cache(&disk.simulate_restart(), fixture.open_proxied_bucket("a"), 0)
}

#[test]
#[ignore = "needs MinIO"]
fn no_outage_is_treated_as_corruption_or_blocks_an_append() {
    let fixture = StorageFixture::new();
    let mut original = start_on_copy(&fixture, &FaultyDisk::default());
    let duplicates: Vec<_> = original.fill_segments(0..20).iter().map(to_duplicate).collect();
    original.run_maintenance().unwrap();
    for (mode, should_scrub_first) in [
        (FaultMode::Respond(404), true),
        (FaultMode::Respond(200), false),
        (FaultMode::Respond(416), true),
        (FaultMode::Respond(403), false),
        (FaultMode::Respond(503), true),
        (FaultMode::Disconnect, false),
        (FaultMode::Respond(404), false),
    ] {
        fixture.proxy.set_mode(mode);
        let initial_request_count = fixture.proxy.count_requests("");
        let mut embedded = start_on_copy(&fixture, &original.disk);
        embedded.fill_segments(20..40);
        assert_eq!(embedded.fill_segments(0..20), duplicates);
        assert_eq!(fixture.proxy.count_requests(""), initial_request_count, "startup or an append used the bucket");

        if should_scrub_first {
            embedded.finish_scrub();
        }
        let read_error = embedded.read_receipt(12).unwrap_err();
        let audit_error = embedded.run_audit().unwrap_err();
        let upload_error = embedded.run_uploader().unwrap_err();
        for error in [read_error, audit_error, upload_error] {
            assert_eq!(error.kind(), ErrorKind::BucketUnavailable, "{mode:?}: {error}");
            assert!(!error.to_string().contains(SESSION_TOKEN_HEADER), "{error}");
        }
        assert_eq!(embedded.list_corruptions(), [], "{mode:?}");
        assert_eq!(embedded.count_moved_segments(), 2, "{mode:?}");

        fixture.proxy.set_mode(FaultMode::Forward);
        // The objects that earlier iterations uploaded are unknown to this copy of the disk.
        let result = embedded.run_maintenance();
        if result.is_err() {
            let refusal = expect_refusal(result);
            assert!(matches!(refusal, Refusal::UnknownObject { .. }), "{mode:?}: {refusal:?}");
        }
        embedded.assert_receipts_readable(0..40);
        assert_eq!(embedded.count_local_segments(), 1);
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_replica_starts_and_appends_while_its_bucket_is_unresponsive_then_catches_up() {
    let fixture = StorageFixture::new();
    let mut replica = fixture.start_moving_replica("a", &[]);
    let moved_id = replica.append_receipts((0..600).map(build_receipt)).remove(400);
    let moved_receipt_path = format!("/v1/receipts/{moved_id}");
    wait_until_moved(&replica);

    fixture.proxy.set_mode(FaultMode::Stall(""));
    fixture.restart_replica(&mut replica, &IMMEDIATE_MOVE_FLAGS);
    let new_id = replica.append_receipt(&build_receipt(600));
    replica.run_cli(["proof", &new_id]).expect_success();
    assert_eq!(replica.http_get("/healthz").status(), 200);
    let response = replica.http_get(&moved_receipt_path);
    assert_eq!(response.status(), 503);
    assert_eq!(response.json::<Value>().unwrap()["code"], json!(ErrorCode::Storage));
    let initial_request_count = fixture.proxy.count_requests("/segments/");
    assert_eq!(replica.http_get(&moved_receipt_path).status(), 503);
    assert_eq!(fixture.proxy.count_requests("/segments/"), initial_request_count, "the second read must fail fast");
    wait_for_alarm(&replica, &fixture.bucket_url("a"));

    fixture.proxy.set_mode(FaultMode::Respond(403));
    fixture.run_cli(&["audit", "a", "--dir", "a"]).assert_exit_code(4).assert_output_contains("403");

    fixture.proxy.set_mode(FaultMode::Forward);
    wait_until_moved(&replica);
    wait_until("the alarm to clear", || get_alarms(&replica).is_empty());
    replica.run_cli(["proof", &moved_id]).expect_success();
    let log = replica.read_log();
    assert!(!log.contains("damaged"), "{log}");
    assert!(!log.contains(&fixture.minio.secret_key), "the log contains the secret key");
}

#[test]
#[ignore = "needs MinIO"]
fn closing_a_bucket_cancels_a_stalled_request() {
    let fixture = StorageFixture::new();
    let bucket = fixture.open_proxied_bucket("a");
    fixture.proxy.set_mode(FaultMode::Stall(""));
    thread::scope(|scope| {
        let upload = scope.spawn(|| bucket.put("object", "bytes".into()));
        wait_until("the upload to begin", || fixture.proxy.count_requests("PUT") > 0);
        bucket.close();
        assert_eq!(expect_bucket_failure(upload.join().unwrap()), BucketFailure::Cancelled);
    });
}

#[test]
#[ignore = "needs MinIO"]
fn a_segment_stays_on_the_disk_until_its_object_has_been_read_back() {
    let fixture = StorageFixture::new();
    let mut embedded = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_proxied_bucket("a"));
    embedded.fill_segments(0..12);
    fixture.proxy.set_mode(FaultMode::DiscardSegments);
    let failure = expect_bucket_failure(embedded.run_maintenance());
    assert!(matches!(failure, BucketFailure::ReadBackMismatch { .. }), "{failure:?}");
    assert_eq!(embedded.count_local_segments(), 2);
    assert_eq!(embedded.count_moved_segments(), 0);

    fixture.proxy.set_mode(FaultMode::Forward);
    embedded.run_maintenance().unwrap();
    assert_eq!(embedded.count_local_segments(), 1);
    assert_eq!(embedded.count_moved_segments(), 1);
}

#[test]
#[ignore = "needs MinIO"]
fn one_unreadable_object_is_reported_and_blocks_nothing_else() {
    const FIRST_SEGMENT_PATTERN: &str = "/0000000000000000-";
    let fixture = StorageFixture::new();
    let mut embedded = start_on_copy(&fixture, &FaultyDisk::default());
    embedded.fill_segments(0..20);
    embedded.run_maintenance().unwrap();
    fixture.proxy.set_mode(FaultMode::Deny(FIRST_SEGMENT_PATTERN));
    embedded.finish_scrub();
    embedded.fill_segments(20..30);
    let refusal = expect_refusal(embedded.run_maintenance());
    assert!(
        matches!(&refusal, Refusal::UnreadableObject { key, .. } if key.contains(FIRST_SEGMENT_PATTERN)),
        "{refusal:?}"
    );
    embedded.assert_receipts_readable([12]);
    assert_eq!(embedded.count_local_segments(), 1);

    fixture.proxy.set_mode(FaultMode::Forward);
    embedded.run_maintenance().unwrap();
    assert_eq!(embedded.list_corruptions(), []);
}
