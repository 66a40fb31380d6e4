//! An erased body is removed from the bucket, the cache and the stub.

use std::{fs, path::Path, thread, time::Duration};

use counterfoil_log::{BucketFailure, disk::Access};
use counterfoil_tests::{faulty_disk::FaultyDisk, wait_until};

use crate::support::{
    EmbeddedReplica, FaultMode, SECRET, SECRET_NUMBER, StorageFixture, build_receipt, contains_secret, count_receipts,
    expect_bucket_failure, has_secret_object, list_files, wait_for_alarm, wait_until_moved,
};

fn has_secret_file(directory: &Path) -> bool {
    list_files(directory).iter().flat_map(fs::read).any(contains_secret)
}

#[test]
#[ignore = "needs MinIO"]
fn an_erased_body_is_removed_from_the_bucket_and_the_cache_even_after_an_outage() {
    let fixture = StorageFixture::new();
    let url = fixture.bucket_url("a");
    let bucket = fixture.open_bucket("a");
    let replica = fixture.start_replica("a", &["--bucket", &url, "--move-after", "0s"]);
    let ids = replica.append_receipts((0..10).map(build_receipt));
    let secret_id = &ids[SECRET_NUMBER as usize];
    wait_until_moved(&replica);
    wait_until("the body to be cached", || has_secret_file(&replica.data_directory.join("cache")));
    assert!(has_secret_object(&bucket));

    fixture.proxy.set_mode(FaultMode::Respond(403));
    replica.run_cli(["erase", "--id", secret_id, "--reason", "requested", "--yes"]).expect_success();
    assert_eq!(replica.http_get(&format!("/v1/receipts/{secret_id}")).status(), 404);
    wait_until("the body to be removed from the disk", || !has_secret_file(&replica.data_directory));
    wait_for_alarm(&replica, &url);

    fixture.proxy.set_mode(FaultMode::Forward);
    wait_until("the body to be removed from the bucket", || !has_secret_object(&bucket));
    wait_until_moved(&replica);
    assert!(!has_secret_file(&replica.data_directory));
    assert_eq!(count_receipts(&replica), 9);
    assert_eq!(replica.run_cli(["query", &format!("subject={SECRET}")]).stdout, "");
    fixture.assert_audit_passes(&["a", "--dir", "a"]);
}

#[test]
#[ignore = "needs MinIO"]
fn a_reader_opened_before_an_erasure_caches_nothing_and_reports_no_corruption() {
    let fixture = StorageFixture::new();
    let mut embedded = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_bucket("a"));
    let placements = embedded.fill_segments(0..12);
    embedded.run_maintenance().unwrap();
    let (stub_path, _) = embedded.find_files(".moved").remove(0);
    let feed_name = stub_path.parent().unwrap().file_name().unwrap().to_str().unwrap();
    let feed_directory = embedded.archive.directory().child("feeds").child(feed_name);
    let stale_reader = feed_directory.open("0000000000000000.segment", Access::Read).unwrap();

    embedded.erase_entry(&placements[SECRET_NUMBER as usize]);
    let second_results = embedded.append_receipts([build_receipt(SECRET_NUMBER)]).unwrap();
    assert!(!second_results[0].is_duplicate, "deduplication must not confirm a guess of an erased body");
    let third_results = embedded.append_receipts([build_receipt(SECRET_NUMBER)]).unwrap();
    embedded.erase_entry(&third_results[0]);
    embedded.replica.store().run_maintenance().unwrap();
    stale_reader.read(0, 8).unwrap();
    assert!(!embedded.disk.read_all_files().values().any(contains_secret));

    embedded.run_maintenance().unwrap();
    let failure = expect_bucket_failure(stale_reader.read(0, 8));
    assert!(matches!(failure, BucketFailure::SegmentRewritten { .. }), "{failure:?}");
}

#[test]
#[ignore = "needs MinIO"]
fn an_erasure_during_an_upload_is_not_undone_by_it() {
    let fixture = StorageFixture::new();
    let mut embedded = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_proxied_bucket("a"));
    let placements = embedded.fill_segments(0..12);
    embedded.erase_entry(&placements[SECRET_NUMBER as usize]);
    fixture.proxy.set_mode(FaultMode::Stall("/segments/"));
    thread::scope(|scope| {
        let upload = scope.spawn(|| embedded.uploader.run_maintenance(Duration::MAX));
        wait_until("the upload to begin", || fixture.proxy.count_requests("/segments/") > 0);
        embedded.replica.store().run_maintenance().unwrap();
        fixture.proxy.set_mode(FaultMode::Forward);
        upload.join().unwrap().unwrap();
    });
    embedded.run_maintenance().unwrap();
    assert!(!has_secret_object(&fixture.open_bucket("a")));
    assert!(!embedded.disk.read_all_files().values().any(contains_secret));
    embedded.assert_receipts_readable([4]);
    assert_eq!(embedded.count_local_segments(), 1);
}
