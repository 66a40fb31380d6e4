//! The name and bytes of every file in a data directory, and of every object in its bucket.
//!
//! Each golden file is a JSON object that maps a path to its content: text for keys and JSON, hex otherwise.

use std::{collections::BTreeMap, fs, ops::Range, path::Path, sync::Arc, time::Duration};

use counterfoil_verify::{
    Checkpoint, Hash, SigningKey,
    leaf::{LeafHeader, Time},
    receipt,
    record::{Change, OwnerCommand, Placements, Record, derive_feed_origin},
};
use object_store::memory::InMemory;
use serde_json::{Value, json};

use super::{TIME, assert_golden, build_signing_key, open_replica, read_golden, write_key_files};
use crate::{
    Feed, Replica,
    archive::Archive,
    block::{Content, Entry},
    bucket::Bucket,
    disk::Dir,
    feed::{self, CommitAuthority},
    store, stub,
};

type Files = BTreeMap<String, Vec<u8>>;

const BUCKET_URL: &str = "s3://bucket/prefix";
/// The indexes of the generated receipts. They span two index groups and two stored tree levels.
const RECEIPT_INDEXES: Range<u64> = 6..36;
const ERASED_INDEX: u64 = 7;
/// The last entry is the tombstone, alone in the open segment.
const ENTRY_COUNT: u64 = RECEIPT_INDEXES.end + 1;
const TOKEN_HASH: Hash = Hash([9; 32]);

fn build_receipt(index: u64) -> Value {
    json!({"order": index})
}

/// Commits `bodies` as one batch. Times and salts are derived from each entry's index.
fn commit_entries(replica: &Replica, feed: &Feed, key: &SigningKey, bodies: &[(&str, Value)]) {
    let first_index = feed.size();
    let encoded = Vec::from_iter(bodies.iter().zip(first_index..).map(|((kind, body), index)| {
        let header = LeafHeader { kind, time: Time(TIME.0 + index / 4 * 1000), writer: "ci" };
        // The key order of a `Value` depends on the `preserve_order` feature, and the canonical form does not.
        (header.encode(), [index as u8 + 1; 16], receipt::canonicalize_json(body.to_string().as_bytes()).unwrap())
    }));
    let entries = Vec::from_iter(encoded.iter().map(|(header, salt, body)| Entry {
        header: header.as_bytes(),
        content: Content::Present { salt: *salt, body },
    }));
    replica.store().commit_entries(feed, first_index, &entries, &[], CommitAuthority::Writer(key)).unwrap();
}

/// Writes a cosigned feed with a sealed segment, an erased receipt and an open segment.
fn populate_replica(replica: &Replica) {
    let roster = replica.store().metadata().roster.clone();
    let origin = derive_feed_origin(&replica.public_key(), build_signing_key("feed", 4).verifier().public_bytes());
    let key = build_signing_key(&origin, 4);
    let opening =
        Change::OpenFeed { replica: replica.public_key(), feed: key.verifier().clone(), nonce: Hash([5; 32]) };
    let mut records = replica.get_credentials();
    records.push(Record::new(TIME, opening).signed_with(&replica.signing_key()).signed_with(&key));

    let feed = replica.store().create_feed(key.verifier(), None).unwrap();
    let first_batch = [
        ("roster", json!({"records": records})),
        ("address", json!({"url": "https://alpha.example"})),
        ("token", json!({"issue": {"name": "ci", "scopes": ["write"], "sha256": TOKEN_HASH, "in_folder": true}})),
        ("case", json!({"case": "case-id"})),
        ("mint", json!({"subject": Hash([6; 32])})),
        // The array has enough values to fill a second page of the index run.
        ("decision", json!({"outcome": "allow", "request": {"values": Vec::from_iter(0..100)}})),
    ];
    commit_entries(replica, &feed, &key, &first_batch);
    let receipts = Vec::from_iter(RECEIPT_INDEXES.map(|index| ("receipt", build_receipt(index))));
    commit_entries(replica, &feed, &key, &receipts);
    feed.seal_open_segment().unwrap();

    let within = Checkpoint { origin, head: feed.head() };
    let placements = vec![Placements { checkpoint: within, indexes: vec![(ERASED_INDEX, ERASED_INDEX + 1)] }];
    let command = OwnerCommand::Erase { reason: "retention expired".into(), placements };
    let tombstone = Record::new(TIME, Change::Command { owner_record: roster.cluster_id(), command });
    let tombstone = tombstone.signed_with(&build_signing_key("owner", 1));
    commit_entries(replica, &feed, &key, &[("roster", json!({"records": [tombstone]}))]);

    replica.cosign_head(&feed, feed.signed_head().unwrap()).unwrap();
    replica.store().run_maintenance().unwrap();
    replica.store().scrub_next_segment();
    replica.store().flush().unwrap();
}

/// Asserts that `replica` holds what `populate_replica` wrote.
fn assert_populated(replica: &Replica) {
    let store = replica.store();
    let feed = store.list_feeds().pop().unwrap();
    assert_eq!(feed.size(), ENTRY_COUNT);
    assert_eq!(feed::read_acknowledged_size(feed.directory()).unwrap(), ENTRY_COUNT);
    assert_eq!(feed.get_quorum_size(store.metadata().roster.policy()), ENTRY_COUNT);
    assert_eq!(store.metadata().get_feed_address(feed.origin()), Some("https://alpha.example"));
    assert!(store.metadata().get_token(&TOKEN_HASH).unwrap().is_replica_bound);
    assert_eq!(store.find_entries_by_kind("case", |_, _| true).unwrap().len(), 1);
    assert_eq!(store.find_entries_by_subject(feed.origin(), &Hash([6; 32])).unwrap().len(), 1);

    let copied_entries = store::load_metadata_copy(replica.directory()).unwrap();
    assert!(copied_entries.iter().eq(store.metadata().applied_entries.iter().map(Arc::as_ref)));

    for index in RECEIPT_INDEXES.filter(|index| *index != ERASED_INDEX) {
        let body = build_receipt(index).to_string();
        let placements = store.find_placements(&receipt::id(body.as_bytes()).unwrap()).unwrap();
        assert_eq!(Vec::from_iter(placements.iter().map(|stored| stored.index)), [index]);
        let proof = store.build_proof(&placements, true).unwrap().unwrap().proof;
        assert_eq!(store.metadata().roster.policy().verify(&proof).unwrap().body(), Some(body.as_bytes()));
    }
    assert!(matches!(store.read_entry(&feed, ERASED_INDEX).unwrap().entry().content, Content::Erased { .. }));
    assert_eq!(feed.list_corruptions(), []);
}

fn read_files(directory: &Path) -> Files {
    let mut files = Files::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        if path.is_dir() {
            files.extend(read_files(&path).into_iter().map(|(child, bytes)| (format!("{name}/{child}"), bytes)));
        } else {
            files.insert(name.into(), fs::read(&path).unwrap());
        }
    }
    files
}

fn write_files(directory: &Path, files: Files) {
    for (name, bytes) in files {
        let path = directory.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}

fn is_text_file(name: &str) -> bool {
    name.ends_with(".json") || name.ends_with(".key")
}

#[track_caller]
fn assert_golden_files(file_name: &str, files: Files) {
    let contents = BTreeMap::from_iter(files.into_iter().map(|(name, bytes)| {
        let content = if is_text_file(&name) { String::from_utf8(bytes).unwrap() } else { const_hex::encode(bytes) };
        (name, content)
    }));
    assert_golden(file_name, &(serde_json::to_string_pretty(&contents).unwrap() + "\n"));
}

fn read_golden_files(file_name: &str) -> Files {
    let contents: BTreeMap<String, String> = serde_json::from_str(&read_golden(file_name)).unwrap();
    Files::from_iter(contents.into_iter().map(|(name, content)| {
        let bytes = if is_text_file(&name) { content.into_bytes() } else { const_hex::decode(content).unwrap() };
        (name, bytes)
    }))
}

fn open_archive(directory: &Path) -> Arc<Archive> {
    Archive::new(Dir::local(directory), Bucket::from_store(BUCKET_URL, Arc::new(InMemory::new())).unwrap()).unwrap()
}

#[test]
fn written_files_match_golden() {
    let directory = tempfile::tempdir().unwrap();
    let root = Dir::local(directory.path());
    write_key_files(&root);
    populate_replica(&open_replica(root));
    assert_golden_files("data-directory.json", read_files(directory.path()));
}

#[test]
fn golden_files_are_readable() {
    let directory = tempfile::tempdir().unwrap();
    write_files(directory.path(), read_golden_files("data-directory.json"));
    assert_populated(&open_replica(Dir::local(directory.path())));
}

#[test]
fn written_objects_and_stubs_match_golden() {
    let directory = tempfile::tempdir().unwrap();
    write_files(directory.path(), read_golden_files("data-directory.json"));
    // An unfinished binding supplies the holder id, which is otherwise random.
    let binding =
        json!({"format": "counterfoil/bucket/v1", "url": BUCKET_URL, "holder": Hash([8; 32]), "is_ready": false});
    fs::write(directory.path().join("bucket.json"), binding.to_string()).unwrap();
    let files_before = read_files(directory.path());

    let archive = open_archive(directory.path());
    let mut uploader = archive.attach_replica(&open_replica(archive.directory()), 1 << 20, false).unwrap();
    while uploader.run_maintenance(Duration::MAX).unwrap() {}

    let bucket = archive.bucket();
    let objects =
        bucket.list("").unwrap().into_iter().map(|key| (key.clone(), bucket.get(&key).unwrap().unwrap().into()));
    assert_golden_files("bucket-objects.json", objects.collect());
    let mut changed_files = read_files(directory.path());
    changed_files.retain(|name, bytes| files_before.get(name) != Some(bytes));
    assert_golden_files("bucket-local-files.json", changed_files);
    // Stubs do not record the chunk size, and the golden segment is smaller than one chunk.
    assert_eq!(stub::CHUNK_BYTES, 256 << 10);
}

#[test]
fn golden_objects_and_stubs_are_readable() {
    let directory = tempfile::tempdir().unwrap();
    let mut files = read_golden_files("data-directory.json");
    files.extend(read_golden_files("bucket-local-files.json"));
    files.retain(|name, _| !name.ends_with("/0000000000000000.segment") && !name.starts_with("cache/"));
    write_files(directory.path(), files);
    assert_eq!(Archive::load_bucket_url(&Dir::local(directory.path())).unwrap().as_deref(), Some(BUCKET_URL));

    let archive = open_archive(directory.path());
    for (key, bytes) in read_golden_files("bucket-objects.json") {
        archive.bucket().put(&key, bytes.into()).unwrap();
    }
    let replica = open_replica(archive.directory());
    let mut uploader = archive.attach_replica(&replica, 0, false).unwrap();
    uploader.run_maintenance(Duration::MAX).unwrap();
    assert_populated(&replica);
}
