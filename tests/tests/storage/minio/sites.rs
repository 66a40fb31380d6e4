//! Feeds published as static tlog-tiles sites.

use std::{fs, ops::Range, path::Path, sync::Arc, thread};

use base64::{Engine, prelude::BASE64_STANDARD};
use counterfoil_log::{Refusal, bucket::Bucket, site::TilePublisher};
use counterfoil_tests::{faulty_disk::FaultyDisk, wait_until};
use counterfoil_verify::Hash;
use sha2::{Digest, Sha256};

use crate::support::{
    EmbeddedReplica, FaultMode, SECRET, StorageFixture, build_receipt, contains_bytes, contains_secret, expect_refusal,
    list_files, read_all_objects,
};

const TILE_WIDTH: u64 = 256;
const POLICY_FILE: &str = "pinned.policy";

fn parse_tree_size(checkpoint: &[u8]) -> u64 {
    String::from_utf8_lossy(checkpoint).lines().nth(1).unwrap().parse().unwrap()
}

/// Computes RFC 6962's tree hash without any of the product's code.
fn compute_root(leaves: &[Vec<u8>]) -> Vec<u8> {
    if let [leaf] = leaves {
        return Sha256::digest([&[0], &leaf[..]].concat()).to_vec();
    }
    let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
    Sha256::digest([vec![1], compute_root(left), compute_root(right)].concat()).to_vec()
}

/// Splits an entry bundle into its leaves, each of which has a 16-bit length prefix.
fn parse_entry_bundle(mut bundle: &[u8]) -> Vec<Vec<u8>> {
    let mut leaves = Vec::new();
    while let Some((length, remainder)) = bundle.split_first_chunk() {
        let (leaf, remainder) = remainder.split_at(u16::from_be_bytes(*length).into());
        leaves.push(leaf.to_vec());
        bundle = remainder;
    }
    leaves
}

/// Checks the entry bundles, tiles and checkpoint in `directory` against the tlog-tiles specification.
fn assert_site_conforms(directory: &Path) {
    let read_file = |name: &str| fs::read(directory.join(name)).unwrap();
    let checkpoint = String::from_utf8(read_file("checkpoint")).unwrap();
    let tree_size = parse_tree_size(checkpoint.as_bytes());
    let full_tile_count = tree_size / TILE_WIDTH;
    let partial_tile_name = format!("{full_tile_count:03}.p/{}", tree_size % TILE_WIDTH);
    let mut leaves = Vec::new();
    for tile_name in (0..full_tile_count).map(|index| format!("{index:03}")).chain([partial_tile_name]) {
        let tile_leaves = parse_entry_bundle(&read_file(&format!("tile/entries/{tile_name}")));
        let leaf_hashes: Vec<_> = tile_leaves.chunks(1).flat_map(compute_root).collect();
        assert_eq!(read_file(&format!("tile/0/{tile_name}")), leaf_hashes);
        leaves.extend(tile_leaves);
    }
    let (full_tiles, _) = leaves.as_chunks::<{ TILE_WIDTH as usize }>();
    let level_one_hashes: Vec<_> = full_tiles.iter().flat_map(|tile_leaves| compute_root(tile_leaves)).collect();
    assert_eq!(read_file(&format!("tile/1/000.p/{full_tile_count}")), level_one_hashes);
    let root = BASE64_STANDARD.encode(compute_root(&leaves));
    assert_eq!(checkpoint.lines().nth(2), Some(root.as_str()));
}

#[test]
#[ignore = "needs MinIO"]
fn a_site_in_a_directory_follows_the_feed_exposes_no_body_and_conforms_to_tlog_tiles() {
    let fixture = StorageFixture::new();
    let mut replica = fixture.start_moving_replica("a", &["--publish", "a/../site", "--publish-interval", "0s"]);
    let origin_hash = Hash::digest(replica.get_status()["feeds"][0]["origin"].as_str().unwrap());
    let relative_path = format!("site/{origin_hash}");
    let directory = fixture.path(&relative_path);
    for numbers in [0..10, 10..300, 300..17_000] {
        replica.append_receipts(numbers.map(build_receipt));
        let feed_size = replica.get_status()["feeds"][0]["size"].as_u64().unwrap();
        wait_until("the checkpoint to be published", || {
            fs::read(directory.join("checkpoint")).is_ok_and(|checkpoint| parse_tree_size(&checkpoint) == feed_size)
        });
        fixture.save_output(POLICY_FILE, &replica, &["policy", "export"]);
        fixture.assert_audit_passes(&[&relative_path, "--policy", POLICY_FILE]);
    }
    wait_until("superseded partial tiles to be deleted", || {
        ["tile/0/000.p", "tile/0/001.p", "tile/entries/001.p"].iter().all(|name| !directory.join(name).exists())
    });
    replica.stop();
    assert_site_conforms(&directory);
    for path in list_files(&directory) {
        let content = fs::read(&path).unwrap();
        assert!(!contains_bytes(&content, SECRET.as_bytes()), "{path:?} contains a plain body");
        assert!(!contains_secret(&content), "{path:?} contains an encoded body");
    }
}

/// Opens the part of the bucket prefix `site` that holds the feed of `embedded`.
fn open_feed_site(fixture: &StorageFixture, embedded: &EmbeddedReplica) -> Bucket {
    let origin_hash = Hash::digest(embedded.replica.get_own_feed().unwrap().origin().as_bytes());
    fixture.open_bucket(&format!("site/{origin_hash}"))
}

fn append_and_cosign(embedded: &EmbeddedReplica, numbers: Range<u32>) {
    embedded.append_receipts(numbers.map(build_receipt)).unwrap();
    let feed = embedded.replica.get_own_feed().unwrap();
    embedded.replica.cosign_head(&feed, feed.signed_head().unwrap()).unwrap();
}

#[test]
#[ignore = "needs MinIO"]
fn a_site_in_a_bucket_gets_a_checkpoint_only_with_its_quorum_and_after_its_tiles() {
    let fixture = StorageFixture::new();
    let embedded = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_bucket("a"));
    let feed_site = open_feed_site(&fixture, &embedded);
    let mut publisher = TilePublisher::new(Arc::new(fixture.open_proxied_bucket("site")));
    publisher.publish_feeds(embedded.replica.store()).unwrap();
    assert_eq!(feed_site.list("").unwrap(), [""; 0]);

    append_and_cosign(&embedded, 0..300);
    embedded.append_receipts([build_receipt(300)]).unwrap();
    fixture.proxy.set_mode(FaultMode::Stall("/tile/1/"));
    thread::scope(|scope| {
        let publication = scope.spawn(|| publisher.publish_feeds(embedded.replica.store()));
        wait_until("the other tiles to be uploaded", || feed_site.list("tile").unwrap().len() == 4);
        let premature_checkpoint = feed_site.get("checkpoint").unwrap();
        fixture.proxy.set_mode(FaultMode::Forward);
        publication.join().unwrap().unwrap();
        assert_eq!(premature_checkpoint, None);
    });
    let checkpoint = feed_site.get("checkpoint").unwrap().unwrap();
    assert_eq!(parse_tree_size(&checkpoint), embedded.replica.get_own_feed().unwrap().size() - 1);

    fs::write(fixture.path(POLICY_FILE), embedded.get_policy().to_string()).unwrap();
    fixture.assert_audit_passes(&[feed_site.url(), "--policy", POLICY_FILE]);
    feed_site.put("tile/entries/000", "garbage".into()).unwrap();
    fixture.run_cli(&["audit", feed_site.url(), "--policy", POLICY_FILE]).assert_exit_code(1);
    fixture.run_cli(&["audit", &fixture.bucket_url("site"), "--policy", POLICY_FILE]).assert_exit_code(3);
}

#[test]
#[ignore = "needs MinIO"]
fn a_site_is_never_rolled_back_or_moved_to_another_branch() {
    let fixture = StorageFixture::new();
    let original = EmbeddedReplica::start(&FaultyDisk::default(), fixture.open_bucket("a"));
    let feed_site = open_feed_site(&fixture, &original);
    let forked = EmbeddedReplica::start(&original.disk.simulate_restart(), fixture.open_bucket("a"));
    append_and_cosign(&original, 0..20);
    let mut original_publisher = TilePublisher::new(Arc::new(fixture.open_proxied_bucket("site")));
    original_publisher.publish_feeds(original.replica.store()).unwrap();
    let published_objects = read_all_objects(&feed_site);

    let mut forked_publisher = TilePublisher::new(Arc::new(fixture.open_bucket("site")));
    append_and_cosign(&forked, 100..110);
    forked_publisher.publish_feeds(forked.replica.store()).unwrap();
    append_and_cosign(&forked, 110..130);
    let refusal = expect_refusal(forked_publisher.publish_feeds(forked.replica.store()));
    assert!(matches!(refusal, Refusal::ForeignCheckpoint { .. }), "{refusal:?}");
    assert_eq!(read_all_objects(&feed_site), published_objects);
}
