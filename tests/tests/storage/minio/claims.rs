//! Neither a wrong bucket URL nor a second data directory destroys what a bucket holds.

use std::fs;

use counterfoil_log::{Refusal, backup};
use counterfoil_tests::{faulty_disk::FaultyDisk, process::CommandOutput, workspace_root};

use crate::support::{
    EmbeddedReplica, IMMEDIATE_MOVE_FLAGS, SECRET_NUMBER, StorageFixture, UNLIMITED_CACHE_BYTES, build_receipt,
    count_receipts, expect_refusal, has_secret_object, wait_until_moved,
};

const PASSWORD: &str = "hunter2";

#[test]
#[ignore = "needs MinIO"]
fn a_bucket_of_another_data_directory_is_refused_with_advice() {
    let fixture = StorageFixture::new();
    let mut replica = fixture.start_moving_replica("a", &[]);
    let url = fixture.bucket_url("a");
    replica.run_cli(["invite", "b", "--role", "mirror", "--out", "b.invite"]).expect_success();
    let output = fixture.run_failing_serve("b", &["--join", "b.invite", "--bucket", &url]);
    output.assert_exit_code(5).assert_output_contains(&url).assert_output_contains("--recover");
    let empty_url = fixture.bucket_url("typo");
    let output = fixture.run_failing_serve("b", &["--bucket", &empty_url, "--recover"]);
    output.assert_exit_code(5).assert_output_contains(&empty_url);

    // Replica c founds another cluster, so `--recover` neither works nor is suggested.
    for flags in [&["--bucket", &url][..], &["--bucket", &url, "--recover"]] {
        let output = fixture.run_failing_serve("c", flags).assert_exit_code(5).assert_output_contains(&url);
        assert!(!output.stderr.contains("--recover"), "{output:?}");
    }
    let output = fixture.run_failing_serve("c", &["--bucket", "s3://no-such-bucket/c"]);
    output.assert_exit_code(4).assert_output_contains("NoSuchBucket");
    let output = fixture.run_failing_serve("c", &["--bucket", "directory"]);
    output.assert_exit_code(2).assert_output_contains("s3://BUCKET/PREFIX");
    let output = fixture.run_failing_serve("c", &["--bucket", &format!("s3://me:{PASSWORD}@host/c")]);
    let output = output.assert_exit_code(2).assert_output_contains("s3://BUCKET/PREFIX");
    assert!(!output.stderr.contains(PASSWORD), "{output:?}");
    let overlapping_flags = ["--bucket", &fixture.bucket_url("c/segments"), "--publish", &fixture.bucket_url("c")];
    let output = fixture.run_failing_serve("c", &overlapping_flags);
    output.assert_exit_code(2).assert_output_contains("--publish").assert_output_contains("--bucket");

    // A replica accepts a new URL only after its objects have been copied there.
    wait_until_moved(&replica);
    replica.stop();
    let new_url = fixture.bucket_url("new");
    let output = fixture.run_failing_serve("a", &["--bucket", &new_url]);
    output.assert_exit_code(5).assert_output_contains(&url).assert_output_contains(&new_url);
    let old_bucket = fixture.open_bucket("a");
    let new_bucket = fixture.open_bucket("new");
    for key in old_bucket.list("").unwrap() {
        new_bucket.put(&key, old_bucket.get(&key).unwrap().unwrap()).unwrap();
        old_bucket.delete(&key).unwrap();
    }
    fixture.restart_replica(&mut replica, &["--bucket", &new_url]);
    replica.stop();
    fixture.assert_audit_passes(&["a", "--dir", "a"]);

    fs::remove_file(fixture.path("a/bucket.json")).unwrap();
    let output = fixture.run_failing_serve("a", &[]);
    output.assert_exit_code(2).assert_output_contains("bucket.json").assert_output_contains("--recover");
    fixture.restart_replica(&mut replica, &["--bucket", &new_url, "--recover"]);
    replica.run_cli(["audit", &replica.url]).expect_success();
}

#[test]
#[ignore = "needs MinIO"]
fn invalid_aws_variables_are_rejected_without_printing_their_values() {
    let fixture = StorageFixture::new();
    let policy_file = workspace_root().join("verify/example/trust.policy");
    for (variable, value) in [
        ("AWS_ENDPOINT_URL", format!("127.0.0.1 {PASSWORD}")),
        ("AWS_ENDPOINT_URL", fixture.proxy.address.to_string()),
        ("AWS_ENDPOINT_URL", format!("http://me:{PASSWORD}@{}", fixture.proxy.address)),
        ("AWS_ALLOW_HTTP", "false".into()),
        ("AWS_ACCESS_KEY_ID", format!("{PASSWORD}\r")),
        ("AWS_SESSION_TOKEN", format!("{PASSWORD}\n")),
        ("AWS_REGION", "eu-west-1\r".into()),
    ] {
        let mut command = fixture.build_command();
        command.env(variable, value).args(["audit", &fixture.bucket_url("site"), "--policy"]).arg(&policy_file);
        let output = CommandOutput::capture(&mut command).assert_exit_code(2).assert_output_contains(variable);
        assert!(!output.stderr.contains(PASSWORD), "{output:?}");
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_replaced_data_directory_stops_writing_to_the_bucket() {
    let fixture = StorageFixture::new();
    let mut replaced = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_bucket("a"));
    replaced.fill_segments(0..12);
    replaced.run_maintenance().unwrap();
    let new_disk = FaultyDisk::default();
    backup::create_key_backup(&replaced.disk.replica_directory(), &new_disk.replica_directory()).unwrap();
    let mut successor = EmbeddedReplica::recover_from_bucket(&new_disk, fixture.open_bucket("a"), 0).unwrap();
    successor.run_maintenance().unwrap();

    let bucket = fixture.open_bucket("a");
    let initial_keys = bucket.list("").unwrap();
    replaced.fill_segments(12..30);
    let refusal = expect_refusal(replaced.run_maintenance());
    assert!(matches!(refusal, Refusal::BucketTakenOver { .. }), "{refusal:?}");
    assert_eq!(bucket.list("").unwrap(), initial_keys);
}

#[test]
#[ignore = "needs MinIO"]
fn a_rolled_back_data_directory_deletes_no_object_and_can_recover_the_rest() {
    let fixture = StorageFixture::new();
    let bucket = fixture.open_bucket("a");
    let mut original = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_bucket("a"));
    let placements = original.fill_segments(0..12);
    original.run_maintenance().unwrap();
    let snapshot = original.disk.simulate_restart();
    original.fill_segments(12..40);
    original.erase_entry(&placements[SECRET_NUMBER as usize]);
    original.run_maintenance().unwrap();
    let original_keys = bucket.list("segments").unwrap();

    // A snapshot that keeps appending reaches the size of the feed in the bucket, with different entries.
    let mut forked = EmbeddedReplica::start(&snapshot.simulate_restart(), fixture.open_bucket("a"));
    forked.fill_segments(100..160);
    let refusal = expect_refusal(forked.run_maintenance());
    assert!(matches!(refusal, Refusal::UnknownObject { .. }), "{refusal:?}");
    assert!(refusal.to_string().contains("--recover"), "{refusal}");
    let current_keys = bucket.list("segments").unwrap();
    assert!(original_keys.iter().all(|key| current_keys.contains(key)));
    for key in current_keys.iter().filter(|key| !original_keys.contains(key)) {
        bucket.delete(key).unwrap();
    }

    let mut recovered = EmbeddedReplica::recover_from_bucket(&snapshot, bucket, UNLIMITED_CACHE_BYTES).unwrap();
    recovered.run_maintenance().unwrap();
    recovered.assert_only_secret_erased(0..36);
    assert_eq!(recovered.run_audit().unwrap(), [""; 0]);
}

#[test]
#[ignore = "needs MinIO"]
fn a_data_directory_without_moved_segments_can_switch_buckets() {
    let fixture = StorageFixture::new();
    let mut replica = fixture.start_replica("a", &["--bucket", &fixture.bucket_url("first")]);
    replica.append_receipts((0..10).map(build_receipt));
    let new_url = fixture.bucket_url("second");
    fixture.restart_replica(&mut replica, &[&["--bucket", &new_url], &IMMEDIATE_MOVE_FLAGS[..]].concat());
    wait_until_moved(&replica);
    assert!(has_secret_object(&fixture.open_bucket("second")));
    assert_eq!(count_receipts(&replica), 10);
}
