//! Arbitrary entries that a member signs into its feed. The input has leaf headers and bodies on alternate lines. The
//! target signs them and imports them as a chunk.
#![no_main]

use std::sync::LazyLock;

use counterfoil_fuzz::{
    corpus::write_seeds,
    memory_disk::MemoryDisk,
    replica::{SAMPLE_REPLICA, open_replica, run_workload},
    samples::{NOW, RECEIPTS, derive_key},
};
use counterfoil_log::{
    Chunk, ImportOutcome, SignedHead,
    block::{self, Content, Entry},
};
use counterfoil_verify::{
    Hash, Head, SigningKey,
    leaf::LeafHeader,
    merkle,
    record::{Change, Record, derive_feed_origin},
};

const TARGET_NAME: &str = "entries";
const MAX_INPUT_LINES: usize = 16;

static FEED: LazyLock<TestFeed> = LazyLock::new(TestFeed::new);

/// A second feed of the sample replica.
struct TestFeed {
    key: SigningKey,
    /// The body of its first entry, which holds the record that opens the feed.
    opening_body: String,
}

impl TestFeed {
    fn new() -> Self {
        let replica_key = SAMPLE_REPLICA.read_key("replica.key");
        // The feed key's name is the origin, which is derived from its public key.
        let unnamed_key = derive_key("feed");
        let origin = derive_feed_origin(replica_key.verifier(), unnamed_key.verifier().public_bytes());
        let key = SigningKey::from_seed(&origin, unnamed_key.seed()).unwrap();
        let change = Change::OpenFeed {
            replica: replica_key.verifier().clone(),
            feed: key.verifier().clone(),
            nonce: Hash::default(),
        };
        let record = Record::new(NOW, change).signed_with(&replica_key).signed_with(&key);
        Self { key, opening_body: serde_json::json!({"records": [record]}).to_string() }
    }
}

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| {
    let disk = SAMPLE_REPLICA.copy_disk();
    if import_entries(&disk, data).is_ok() {
        run_workload(&disk).unwrap();
    }
});

/// Imports [`FEED`]'s opening entry, followed by the entries in `data`, into the replica on `disk`.
fn import_entries(disk: &MemoryDisk, data: &[u8]) -> counterfoil_log::Result<ImportOutcome> {
    let opening_header = encode_header("roster");
    let mut lines = vec![opening_header.as_bytes(), FEED.opening_body.as_bytes()];
    lines.extend(data.split(|byte| *byte == b'\n').take(MAX_INPUT_LINES));
    let (line_pairs, _) = lines.as_chunks();
    let entries: Vec<_> = line_pairs
        .iter()
        .map(|&[header, body]| Entry { header, content: Content::Present { salt: [0; 16], body } })
        .collect();

    let leaf_hashes: Vec<_> = entries.iter().map(|entry| merkle::hash_leaf(&entry.encode_leaf())).collect();
    let head = Head { size: leaf_hashes.len() as u64, root: merkle::compute_root(&leaf_hashes) };
    let mut frames = Vec::new();
    block::encode_blocks(&mut frames, 0, &entries, |_, _, _| {});
    let chunk = Chunk {
        origin: FEED.key.verifier().name().into(),
        base: Head::empty(),
        signed_head: SignedHead::sign(&FEED.key, head),
        frames: frames.into(),
        tombstone_records: Vec::new(),
    };
    open_replica(disk).unwrap().store().import_chunk(&chunk, FEED.key.verifier())
}

fn encode_header(kind: &str) -> String {
    LeafHeader { kind, time: NOW, writer: "fuzz" }.encode()
}

fn seed_corpus() {
    let blocks = SAMPLE_REPLICA.chunk.decode_blocks().unwrap();
    let entries = block::collect_entries(&blocks);
    write_seeds(TARGET_NAME, entries.iter().map(|entry| [entry.header, entry.body().unwrap()].join(&b'\n')));

    let receipt_header = encode_header("receipt");
    let receipts: String = RECEIPTS.lines().take(4).map(|body| format!("{receipt_header}\n{body}\n")).collect();
    import_entries(&SAMPLE_REPLICA.copy_disk(), receipts.as_bytes())
        .expect("valid entries must be imported, or no input gets past the signature checks");
    let mint_entry = format!("{}\n{}", encode_header("mint"), serde_json::json!({"subject": Hash::default()}));
    write_seeds(TARGET_NAME, [receipts, mint_entry]);
}
