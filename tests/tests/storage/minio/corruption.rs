//! Objects and stubs whose bytes differ from what was written.

use counterfoil_log::{Corruption, CorruptionCause, Error, bucket::Bucket, disk::Disk};
use counterfoil_tests::{faulty_disk::FaultyDisk, process::wait_for_convergence, wait_until};
use counterfoil_verify::Hash;

use crate::support::{
    BLOCK_FRAME_PREFIX, EmbeddedReplica, FRAME_HEADER_BYTES, IMMEDIATE_MOVE_FLAGS, SECRET_NUMBER, StorageFixture,
    build_receipt, count_receipts, find_secret_object, get_alarms, has_secret_object, read_all_objects,
    read_payload_length, wait_until_moved,
};

/// Starts a replica without a cache on a copy of `disk`.
fn start_on_copy(fixture: &StorageFixture, disk: &FaultyDisk) -> EmbeddedReplica {
    EmbeddedReplica::start_with_cache(&disk.simulate_restart(), fixture.open_bucket("a"), 0)
}

/// Starts a replica with receipts 0 to 29 and three moved segments, of which the second holds receipts 8 to 15.
fn start_populated_replica(fixture: &StorageFixture) -> EmbeddedReplica {
    let mut embedded = start_on_copy(fixture, &FaultyDisk::default());
    embedded.fill_segments(0..30);
    embedded.run_maintenance().unwrap();
    embedded
}

fn compute_checksum(bytes: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum().to_le_bytes()
}

/// Changes the first salt of the first block and recomputes the frame's checksums, so that only a hash detects it.
fn forge_segment(segment: &mut [u8]) {
    const FIRST_SALT_OFFSET: usize = 16;
    let frame_offset = memchr::memmem::find(segment, &BLOCK_FRAME_PREFIX).unwrap();
    let frame = &mut segment[frame_offset..];
    let payload_length = read_payload_length(frame).unwrap();
    let (header, payload) = frame.split_at_mut(FRAME_HEADER_BYTES);
    payload[FIRST_SALT_OFFSET] ^= 1;
    let payload_checksum = compute_checksum(&payload[..payload_length]);
    header[7..11].copy_from_slice(&payload_checksum);
    let header_checksum = compute_checksum(&header[2..11]);
    header[11..].copy_from_slice(&header_checksum);
}

fn modify_object(bucket: &Bucket, key: &str, modify: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = bucket.get(key).unwrap().unwrap().to_vec();
    modify(&mut bytes);
    bucket.put(key, bytes.into()).unwrap();
}

fn forge_object(bucket: &Bucket, key: &str) {
    modify_object(bucket, key, |bytes| forge_segment(bytes));
}

/// Whether `corruption` reports the object `key` as missing or altered.
fn is_object_corruption(corruption: &Corruption, key: &str) -> bool {
    matches!(
        &corruption.cause,
        CorruptionCause::MissingObject { url } | CorruptionCause::AlteredObject { url } if url.ends_with(key)
    )
}

#[track_caller]
fn assert_object_is_reported(embedded: &EmbeddedReplica, key: &str) {
    let corruptions = embedded.list_corruptions();
    assert!(corruptions.iter().any(|corruption| is_object_corruption(corruption, key)), "{key}: {corruptions:?}");
}

#[test]
#[ignore = "needs MinIO"]
fn a_forged_truncated_or_missing_object_is_never_served_and_is_found_by_scrub_and_audit() {
    let fixture = StorageFixture::new();
    let disk = start_populated_replica(&fixture).disk;
    let bucket = fixture.open_bucket("a");
    let key = bucket.list("segments").unwrap().remove(1);
    let original_object = bucket.get(&key).unwrap().unwrap();
    let corrupting_actions: [&dyn Fn(); 4] = [
        &|| forge_object(&bucket, &key),
        &|| modify_object(&bucket, &key, |bytes| bytes.truncate(bytes.len() / 2)),
        &|| modify_object(&bucket, &key, Vec::clear),
        &|| bucket.delete(&key).unwrap(),
    ];
    for corrupt_object in corrupting_actions {
        corrupt_object();
        let result = start_on_copy(&fixture, &disk).read_receipt(8);
        assert!(
            matches!(&result, Err(Error::Corrupted(corruption)) if is_object_corruption(corruption, &key)),
            "{result:?}"
        );
        let mut embedded = start_on_copy(&fixture, &disk);
        embedded.finish_scrub();
        assert_object_is_reported(&embedded, &key);
        let problems = embedded.run_audit().unwrap();
        assert!(matches!(&problems[..], [problem] if problem.contains(&key)), "{problems:?}");
        embedded.assert_receipts_readable([20]);
        embedded.append_receipts([build_receipt(99)]).unwrap();

        bucket.put(&key, original_object.clone()).unwrap();
        embedded.run_uploader().unwrap();
        assert_eq!(embedded.list_corruptions(), []);
        embedded.assert_receipts_readable([8]);
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_corrupt_object_is_repaired_from_a_peer() {
    let fixture = StorageFixture::new();
    let mut replica = fixture.start_moving_replica("a", &[]);
    let peer = replica.add_replica("b", &[], &[]);
    replica.append_receipts((0..20).map(build_receipt));
    wait_for_convergence([&replica, &peer]);
    wait_until_moved(&replica);
    let bucket = fixture.open_bucket("a");
    let key = find_secret_object(&bucket);
    forge_object(&bucket, &key);
    fixture.run_cli(&["audit", "a", "--dir", "a"]).assert_exit_code(1).assert_output_contains(&key);

    fixture.restart_replica(&mut replica, &[&IMMEDIATE_MOVE_FLAGS[..], &["--scrub-interval", "50ms"]].concat());
    let matches_digest_in_key = |key: &String| {
        let object = bucket.get(key).unwrap();
        object.is_some_and(|bytes| key.ends_with(&Hash::digest(bytes).to_string()))
    };
    wait_until("the corrupt object to be replaced", || {
        bucket.list("segments").unwrap().iter().all(matches_digest_in_key)
    });
    wait_until_moved(&replica);
    assert!(has_secret_object(&bucket), "the repaired segment was not uploaded");
    wait_until("the alarm to clear", || get_alarms(&replica).is_empty());
    wait_for_convergence([&replica, &peer]);
    assert_eq!(count_receipts(&replica), 20);
    replica.run_cli(["audit", &replica.url]).expect_success();
}

#[test]
#[ignore = "needs MinIO"]
fn a_flipped_bit_in_a_stub_is_detected_and_repaired_from_the_bucket() {
    let fixture = StorageFixture::new();
    let original = start_populated_replica(&fixture);
    let (stub_path, stub) = original.find_files(".moved").remove(1);
    let is_stub_corruption = |corruption: &Corruption| match &corruption.cause {
        CorruptionCause::Stub(inner) => inner.file == stub_path,
        _ => corruption.file == stub_path,
    };
    for offset in (20..stub.len()).step_by(stub.len() / 6).chain([stub.len() - 1]) {
        let disk = original.disk.simulate_restart();
        disk.corrupt_file(&stub_path, |bytes| bytes[offset] ^= 1);
        let mut embedded = start_on_copy(&fixture, &disk);
        assert_eq!(embedded.run_audit().unwrap().len(), 1, "byte {offset}");
        match embedded.append_receipts([build_receipt(8)]) {
            Ok(results) => assert!(results[0].is_duplicate, "byte {offset}"),
            Err(error) => assert!(matches!(error, Error::Corrupted(_)), "byte {offset}: {error}"),
        }
        embedded.finish_scrub();
        let corruptions = embedded.list_corruptions();
        assert!(corruptions.iter().any(is_stub_corruption), "byte {offset}: {corruptions:?}");

        embedded.run_uploader().unwrap();
        assert_eq!(embedded.list_corruptions(), []);
        embedded.assert_receipts_readable([8]);
    }
}

#[test]
#[ignore = "needs MinIO"]
fn a_corrupt_segment_does_not_move_and_blocks_no_other() {
    let fixture = StorageFixture::new();
    let mut embedded = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_bucket("a"));
    embedded.fill_segments(0..30);
    let (corrupt_path, _) = embedded.find_files(".segment").remove(1);
    embedded.disk.corrupt_file(&corrupt_path, |bytes| forge_segment(bytes));
    let result = embedded.run_maintenance();
    assert!(matches!(result, Err(Error::Corrupted(_))), "{result:?}");

    embedded.run_maintenance().unwrap();
    let (first_local_path, _) = embedded.find_files(".segment").remove(0);
    assert_eq!(first_local_path, corrupt_path);
    assert_eq!(embedded.count_moved_segments(), 2);
    assert_eq!(fixture.open_bucket("a").list("segments").unwrap().len(), 2);
}

#[test]
#[ignore = "needs MinIO"]
fn a_corrupt_object_found_during_an_index_rebuild_is_repaired_by_a_peer_or_by_restoring_it() {
    let fixture = StorageFixture::new();
    let original = start_populated_replica(&fixture);
    let origin = original.replica.get_own_feed().unwrap().origin().clone();
    let bucket = fixture.open_bucket("a");
    let key = bucket.list("segments").unwrap().remove(1);
    let original_object = bucket.get(&key).unwrap().unwrap();
    let disk = original.disk.simulate_restart();
    for (path, _) in original.find_files("/index/") {
        disk.remove(&path).unwrap();
    }
    forge_object(&bucket, &key);
    let mut corrupted = start_on_copy(&fixture, &disk);
    corrupted.run_maintenance().unwrap();
    assert_object_is_reported(&corrupted, &key);
    corrupted.assert_receipts_readable([1]);

    bucket.put(&key, original_object).unwrap();
    let restored = start_on_copy(&fixture, &corrupted.disk);
    assert_eq!(restored.list_corruptions(), []);
    restored.assert_receipts_readable(0..30);

    // The restored replica acts as the peer.
    let readable_size = corrupted.replica.store().list_branches(&origin)[0].size();
    let peer_feed = restored.replica.store().list_branches(&origin).remove(0);
    let chunks = restored.export_chunks(&peer_feed, readable_size);
    forge_object(&bucket, &key);
    corrupted.import_chunks(&chunks);
    corrupted.run_maintenance().unwrap();
    assert_eq!(corrupted.list_corruptions(), []);
    corrupted.assert_receipts_readable(0..30);
    assert_eq!(corrupted.run_audit().unwrap(), [""; 0]);
}

#[test]
#[ignore = "needs MinIO"]
fn an_object_with_bodies_erased_without_a_local_tombstone_is_not_used_for_repair() {
    let fixture = StorageFixture::new();
    let mut original = start_on_copy(&fixture, &FaultyDisk::default());
    let placements = original.fill_segments(0..30);
    original.run_maintenance().unwrap();
    // A copy of the data directory erases receipt 10, which replaces the object with one that lacks that body.
    let mut copy = start_on_copy(&fixture, &original.disk);
    copy.erase_entry(&placements[10]);
    copy.run_maintenance().unwrap();

    let mut restarted = start_on_copy(&fixture, &original.disk);
    restarted.finish_scrub();
    // The uploader attempts the repair, and may report the copy's objects as unknown.
    let _ = restarted.run_uploader();
    let result = restarted.read_receipt(10);
    assert!(matches!(result, Err(Error::Corrupted(_))), "{result:?}");
}

#[test]
#[ignore = "needs MinIO"]
fn a_corrupt_object_does_not_block_erasure_from_another() {
    let fixture = StorageFixture::new();
    let bucket = fixture.open_bucket("a");
    let mut original = start_on_copy(&fixture, &FaultyDisk::default());
    let first_segment = original.fill_segments(8..16);
    let second_segment = original.fill_segments(0..8);
    original.fill_segments(16..24);
    original.run_maintenance().unwrap();
    let first_key = bucket.list("segments").unwrap().remove(0);
    modify_object(&bucket, &first_key, Vec::clear);

    let mut restarted = start_on_copy(&fixture, &original.disk);
    restarted.erase_entry(&first_segment[0]);
    restarted.erase_entry(&second_segment[SECRET_NUMBER as usize]);
    for _ in 0..4 {
        let result = restarted.replica.store().run_maintenance();
        assert!(matches!(result, Err(Error::Corrupted(_))), "{result:?}");
        // The uploader may report the corrupt object too.
        let _ = restarted.run_uploader();
    }
    assert!(!has_secret_object(&bucket));
}

#[test]
#[ignore = "needs MinIO"]
fn an_altered_record_is_uploaded_again() {
    let fixture = StorageFixture::new();
    let disk = start_populated_replica(&fixture).disk;
    let bucket = fixture.open_bucket("a");
    let original_objects = read_all_objects(&bucket);
    for key in bucket.list("records").unwrap() {
        modify_object(&bucket, &key, |bytes| bytes[0] ^= 1);
    }
    start_on_copy(&fixture, &disk).run_maintenance().unwrap();
    assert!(read_all_objects(&bucket) == original_objects, "the records were not restored");
}
