//! Proofs and tiles from a growing tree that is partly in files and partly in memory.

use std::{sync::mpsc, thread};

use counterfoil_log::Feed;
use counterfoil_tests::faulty_disk::FaultyDisk;
use counterfoil_verify::{
    Hash, merkle,
    tile::{self, Tile},
};

use crate::support::{
    append_receipts, build_options, build_options_with_segment_size, build_receipt, get_policy, read_leaves,
    start_replica,
};

const TILE_WIDTH: usize = 256;

#[test]
fn proofs_built_during_appends_seals_and_merges_verify() {
    const RECEIPTS_PER_ROUND: u32 = 5;
    let replica = &start_replica(&FaultyDisk::default(), build_options(0));
    let store = replica.store();
    let feed = replica.get_own_feed().unwrap();
    let policy = get_policy(replica);
    // The channel is unbuffered, so the writer appends the next round while the proofs of this one are built.
    let (count_sender, acknowledged_counts) = mpsc::sync_channel(0);
    thread::scope(|scope| {
        let writer = scope.spawn(move || {
            for round in 1..=300 {
                let receipt_count = round * RECEIPTS_PER_ROUND;
                for number in receipt_count - RECEIPTS_PER_ROUND..receipt_count {
                    append_receipts(replica, number..number + 1).unwrap();
                }
                count_sender.send(receipt_count).unwrap();
            }
        });
        scope.spawn(move || {
            while !writer.is_finished() {
                store.run_maintenance().unwrap();
                thread::yield_now();
            }
        });
        let mut previous_head = feed.head();
        for receipt_count in acknowledged_counts {
            let signed = feed.signed_head().unwrap();
            replica.cosign_head(&feed, signed).unwrap();
            for number in [receipt_count - 1, receipt_count / 2] {
                let id = build_receipt(number).id();
                let entries = store.find_placements(&id).unwrap();
                let proof = store.build_proof(&entries, true).unwrap().unwrap().proof;
                assert_eq!(policy.verify(&proof).unwrap().id(), Some(id));
            }
            let consistency_proof = feed.prove_consistency(previous_head.size, &signed.head).unwrap();
            merkle::verify_extension(&previous_head, &signed.head, &consistency_proof).unwrap();
            previous_head = signed.head;
        }
    });
    assert_eq!(feed.list_corruptions(), []);
}

#[track_caller]
fn read_tile(feed: &Feed, tile: Tile) -> Vec<u8> {
    feed.read_tile(tile).unwrap().unwrap_or_else(|| panic!("the feed has no {tile}"))
}

#[test]
fn tiles_of_every_level_are_correct_and_partial_tiles_remain_readable() {
    let disk = FaultyDisk::default();
    let replica = start_replica(&disk, build_options_with_segment_size(10_000, 0));
    append_receipts(&replica, 0..100).unwrap();
    let partial_tile = Tile { level: Some(0), index: 0, width: 100 };
    let partial_tile_bytes = read_tile(&replica.get_own_feed().unwrap(), partial_tile);
    for batch_index in 0..23 {
        append_receipts(&replica, batch_index * 3000..(batch_index + 1) * 3000).unwrap();
    }

    let replica = start_replica(&disk.simulate_restart(), build_options_with_segment_size(10_000, 1));
    let feed = replica.get_own_feed().unwrap();
    assert_eq!(read_tile(&feed, partial_tile), partial_tile_bytes);
    let leaves = read_leaves(&feed);
    let mut level_hashes: Vec<Hash> = leaves.iter().map(|leaf| merkle::hash_leaf(leaf)).collect();
    for level in 0..=2 {
        assert!(!level_hashes.is_empty(), "level {level} is empty");
        for (index, expected) in (0..).zip(level_hashes.chunks(TILE_WIDTH)) {
            for width in [1, expected.len().div_ceil(3), expected.len()] {
                let tile = Tile { level: Some(level), index, width: width as u64 };
                assert_eq!(tile::parse_hashes(tile, &read_tile(&feed, tile)).unwrap(), expected[..width], "{tile}");
            }
        }
        let (full_tiles, remainder) = level_hashes.as_chunks::<TILE_WIDTH>();
        let oversized_tile =
            Tile { level: Some(level), index: full_tiles.len() as u64, width: remainder.len() as u64 + 1 };
        assert_eq!(feed.read_tile(oversized_tile).unwrap(), None);
        level_hashes = full_tiles.iter().map(|hashes| merkle::compute_root(hashes)).collect();
    }
    for (index, expected) in (0..).zip(leaves.chunks(TILE_WIDTH)) {
        for width in [1, expected.len()] {
            let bundle = Tile { level: None, index, width: width as u64 };
            assert_eq!(tile::parse_entries(bundle, &read_tile(&feed, bundle)).unwrap(), expected[..width]);
        }
    }
}
