//! Golden tests for what a replica stores. Released versions read the bytes in `tests/golden`, so a failure here is a
//! compatibility break: fix the code, not the file.

mod data_directory;

use std::{fs, path::Path, sync::Arc};

use counterfoil_verify::{
    Hash, Head, SigningKey,
    leaf::Time,
    record::{Change, Record},
    shard::Ballot,
    token::AccessScope,
};

use crate::{
    Chunk, Replica, ReplicaOptions, SignedHead,
    disk::Dir,
    frame,
    frame::{Frame, FrameKind},
    metadata,
    metadata::{AddressEntry, FormatEntry, RosterEntry, Token, TokenEntry},
    search::{HeadRef, HeadRefSet},
};

pub(crate) const TIME: Time = Time(1_800_000_000_123);

/// Asserts that `actual` equals the content of `tests/golden/{file_name}`, and returns that content.
#[track_caller]
pub(crate) fn assert_golden(file_name: &str, actual: &str) -> String {
    let expected = read_golden(file_name);
    assert!(actual == expected, "tests/golden/{file_name} differs from the encoded value {actual:?}");
    expected
}

fn read_golden(file_name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(file_name);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

pub(crate) fn build_signing_key(name: &str, seed: u8) -> SigningKey {
    SigningKey::from_seed(name, &[seed; 32]).unwrap()
}

pub(crate) fn build_record(byte: u8) -> Record {
    let change = Change::Activate { epoch: Hash([byte; 32]), ballot: Ballot { round: 1, boot_id: 2 } };
    Record::new(TIME, change).signed_with(&build_signing_key("owner", 1))
}

/// Writes the key files of the replica `alpha`, so that no key depends on the random number generator.
pub(crate) fn write_key_files(root: &Dir) {
    for (file_name, key_name, seed) in
        [("owner.key", "owner", 1), ("replica.key", "alpha", 2), ("witness.key", "counterfoil/alpha/witness", 3)]
    {
        root.replace(file_name, build_signing_key(key_name, seed).to_secret_text().as_bytes()).unwrap();
    }
}

/// Opens the replica `alpha` with a constant clock.
pub(crate) fn open_replica(root: Dir) -> Arc<Replica> {
    let options = ReplicaOptions { name: "alpha".into(), ..ReplicaOptions::new(|| TIME) };
    Arc::new(Replica::open(root, options).unwrap())
}

#[test]
fn frame_kinds_match_golden() {
    let kinds =
        [FrameKind::Value, FrameKind::Block, FrameKind::Head, FrameKind::Table, FrameKind::End, FrameKind::Page];
    let lines = kinds.map(|kind| {
        let mut bytes = Vec::new();
        frame::push_frame(&mut bytes, kind, |payload| payload.extend(b"payload"));
        const_hex::encode(bytes) + "\n"
    });
    let golden = assert_golden("frames.hex", &lines.concat());
    for (line, kind) in golden.lines().zip(kinds) {
        let bytes = const_hex::decode(line).unwrap();
        let decoded = Frame::parse_at(&bytes, 0).unwrap();
        assert!(decoded.has_kind(kind), "{line} is not a {kind:?} frame");
        assert_eq!(decoded.payload, b"payload");
    }
}

#[test]
fn chunk_matches_golden() {
    let chunk = Chunk {
        origin: "origin".into(),
        base: Head { size: 1, root: Hash([2; 32]) },
        signed_head: SignedHead::sign(&build_signing_key("origin", 3), Head { size: 400, root: Hash([5; 32]) }),
        frames: b"frames".as_slice().into(),
        tombstone_records: vec![build_record(6)],
    };
    let golden = assert_golden("chunk.hex", &const_hex::encode(chunk.encode()));
    assert_eq!(Chunk::decode(&const_hex::decode(golden).unwrap()).unwrap(), chunk);
}

#[test]
fn metadata_entries_match_golden() {
    assert_eq!([metadata::ROSTER_KIND, metadata::TOKEN_KIND, metadata::ADDRESS_KIND], ["roster", "token", "address"]);

    let records = vec![build_record(1), build_record(2)];
    let encoded = serde_json::to_string(&RosterEntry { records: records.clone() }).unwrap();
    assert_eq!(metadata::parse_roster_records(assert_golden("roster-entry.json", &encoded).as_bytes()), records);

    let address = AddressEntry { url: "https://alpha.example".into() };
    let golden = assert_golden("address-entry.json", &serde_json::to_string(&address).unwrap());
    assert_eq!(serde_json::from_str::<AddressEntry>(&golden).unwrap().url, address.url);

    let scopes = vec![AccessScope::Read, AccessScope::Write, AccessScope::Admin];
    let token = Token { name: "ci".into(), scopes, sha256: Hash([3; 32]), is_replica_bound: true };
    let entries = [
        TokenEntry::Issue(token.clone()),
        TokenEntry::Issue(Token { is_replica_bound: false, ..token }),
        TokenEntry::Revoke { sha256: vec![Hash([4; 32]), Hash([5; 32])] },
    ];
    let golden = assert_golden("token-entries.json", &serde_json::to_string(&entries).unwrap());
    let decoded: Vec<TokenEntry> = serde_json::from_str(&golden).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{entries:?}"));
}

#[test]
fn format_entry_matches_golden() {
    assert_eq!(metadata::FORMAT_KIND, "format");
    let entry = FormatEntry { level: 2, sequence: 1 };
    let golden = assert_golden("format-entry.json", &serde_json::to_string(&entry).unwrap());
    assert_eq!(serde_json::from_str::<FormatEntry>(&golden).unwrap(), entry);
}

#[test]
fn as_of_token_matches_golden() {
    let heads = HeadRefSet::from_iter([
        HeadRef::new("alpha", &Head { size: 10, root: Hash([1; 32]) }),
        HeadRef::new("beta", &Head { size: 20, root: Hash([2; 32]) }),
    ]);
    assert_eq!(assert_golden("as-of.txt", &heads.to_string()).parse::<HeadRefSet>().unwrap(), heads);
}
