//! What a member stores in sled, as release 0.1.0 writes it: the directory's name, the keys, promises and snapshots.

use counterfoil_shard::group::Incarnation;
use counterfoil_verify::shard::{Ballot, FencingToken};

use super::{LedgerReplica, promises::StoredPromises};
use crate::{
    golden::{assert_lines, create_hash, create_record, escape_bytes, round_trip_postcard},
    storage::state_store::{STATE_DIRECTORY, ShardStateStore, StateKey},
};

#[test]
fn stored_promises_keep_their_bytes() {
    let promises = StoredPromises {
        incarnations: vec![Incarnation { number: 3, boot_id: 400 }],
        freeze_ballot: Some(Ballot { round: 5, boot_id: 6 }),
        endorsed: Some((Ballot { round: 7, boot_id: 8 }, create_record())),
    };
    assert_lines("promises.txt", &[round_trip_postcard(promises)]);
}

#[test]
fn sled_keys_and_snapshot_keep_their_bytes() {
    let mut replica = LedgerReplica::default();
    replica.frontier.push(create_hash(b'L'));
    replica.ledger.size = 1;
    replica.ledger.token = FencingToken(2);

    let directory = tempfile::tempdir().unwrap();
    let store = ShardStateStore::new(directory.path().into());
    store.write_value(StateKey::Promises(create_hash(1)), &"value").unwrap();
    store.write_bytes(StateKey::Snapshot(create_hash(2)), &replica.encode_snapshot_if_changed().unwrap()).unwrap();

    let mut lines = vec![STATE_DIRECTORY.to_owned()];
    for (key, value) in store.with_database(|database| database.iter().collect::<sled::Result<Vec<_>>>()).unwrap() {
        lines.extend([escape_bytes(&key), escape_bytes(&value)]);
    }
    assert_lines("sled.txt", &lines);
}
