//! Golden test for the hashes that peers compare. Replicas that compute them differently never see equal digests.

use std::sync::Arc;

use counterfoil_log::{
    Chunk, Replica, ReplicaOptions, SignedHead,
    block::{self, Content, Entry},
    disk::Dir,
    metadata::RosterEntry,
};
use counterfoil_verify::{
    Hash, Head,
    leaf::LeafHeader,
    merkle,
    record::{Change, Record, derive_feed_origin},
};

use crate::{
    LinkId, Message, Node, Transport,
    golden::{TIME, assert_golden, build_signing_key},
};

/// The transport of a node that has no links.
struct NullTransport;

impl Transport for NullTransport {
    fn send(&mut self, _: LinkId, _: &Message) {}

    fn close(&mut self, _: LinkId) {}
}

/// Opens a replica with fixed keys and a constant clock.
fn open_replica(root: Dir) -> Replica {
    for (file_name, key_name, seed) in
        [("owner.key", "owner", 1), ("replica.key", "alpha", 2), ("witness.key", "counterfoil/alpha/witness", 3)]
    {
        root.replace(file_name, build_signing_key(key_name, seed).to_secret_text().as_bytes()).unwrap();
    }
    Replica::open(root, ReplicaOptions { name: "alpha".into(), ..ReplicaOptions::new(|| TIME) }).unwrap()
}

/// Imports and cosigns a feed that holds only its opening record. An append would draw a random salt.
fn import_feed(replica: &Replica, seed: u8) {
    let origin = derive_feed_origin(&replica.public_key(), build_signing_key("feed", seed).verifier().public_bytes());
    let key = build_signing_key(&origin, seed);
    let opening =
        Change::OpenFeed { replica: replica.public_key(), feed: key.verifier().clone(), nonce: Hash([seed; 32]) };
    let records = vec![Record::new(TIME, opening).signed_with(&replica.signing_key()).signed_with(&key)];
    let body = serde_json::to_vec(&RosterEntry { records }).unwrap();
    let header = LeafHeader { kind: "roster", time: TIME, writer: "alpha" }.encode();
    let entry = Entry { header: header.as_bytes(), content: Content::Present { salt: [seed; 16], body: &body } };

    let mut frames = Vec::new();
    block::encode_blocks(&mut frames, 0, &[entry], |_, _, _| {});
    let signed_head = SignedHead::sign(&key, Head { size: 1, root: merkle::hash_leaf(&entry.encode_leaf()) });
    let chunk = Chunk { origin, base: Head::empty(), signed_head, frames: frames.into(), tombstone_records: vec![] };
    replica.store().import_chunk(&chunk, &replica.public_key()).unwrap();
    replica.cosign_head(&replica.store().list_branches(&chunk.origin)[0], signed_head).unwrap();
}

#[test]
fn summary_digest_matches_golden() {
    let directory = tempfile::tempdir().unwrap();
    let replica = open_replica(Dir::local(directory.path()));
    import_feed(&replica, 4);
    import_feed(&replica, 5);
    let mut node = Node::new(Arc::new(replica));
    node.exchange_digests(&mut NullTransport);

    let summaries = node.summarize_feeds();
    assert_eq!(summaries.len(), 2);
    let lines =
        String::from_iter(summaries.iter().map(|feed| format!("{} {:016x}\n", feed.origin, feed.cosignature_hash)));
    assert_golden("summary-digest.txt", &format!("{lines}digest {}\n", node.summary.digest));
}
