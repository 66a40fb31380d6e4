//! Fixtures for the `golden` modules, which check the bytes that mint stores and sends against released encodings.
//!
//! Each file in `testdata/` has one encoded value on each line, binary ones with ASCII escapes. Replicas of different
//! releases share a cluster, so a line never changes.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use counterfoil_log::{Chunk, SignedHead};
use counterfoil_verify::{
    Hash, Head, SigningKey,
    leaf::Time,
    record::{Change, Record},
    shard::DirectiveAction,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::peer::wire::encode_postcard;

pub fn get_data_path(file_name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata").join(file_name)
}

/// Asserts that the file `testdata/{file_name}` consists of exactly the lines in `actual`.
#[track_caller]
pub fn assert_lines(file_name: &str, actual: &[String]) {
    let text = std::fs::read_to_string(get_data_path(file_name)).unwrap();
    let expected: Vec<_> = text.lines().collect();
    let matching_count = expected.iter().zip(actual).take_while(|(expected, actual)| expected == actual).count();
    assert!(
        expected == actual,
        "{file_name} differs at line {}; the code produces:\n{}\n",
        matching_count + 1,
        actual.join("\n")
    );
}

pub fn escape_bytes(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}

/// Encodes `value` with postcard, and asserts that decoding and encoding again gives the same bytes.
pub fn round_trip_postcard<T: Serialize + DeserializeOwned>(value: T) -> String {
    let bytes = encode_postcard(&value);
    let decoded: T = postcard::from_bytes(&bytes).unwrap();
    assert_eq!(encode_postcard(&decoded), bytes);
    escape_bytes(&bytes)
}

/// Encodes `value` as JSON, and asserts that decoding and encoding again gives the same text.
pub fn round_trip_json<T: Serialize + DeserializeOwned>(value: T) -> String {
    let json = serde_json::to_string(&value).unwrap();
    let decoded: T = serde_json::from_str(&json).unwrap();
    assert_eq!(serde_json::to_string(&decoded).unwrap(), json);
    json
}

pub fn create_hash(byte: u8) -> Hash {
    Hash([byte; 32])
}

pub fn create_key(name: &str) -> SigningKey {
    SigningKey::from_seed(name, &Hash::digest(name).0).unwrap()
}

pub fn create_head(size: u8) -> Head {
    Head { size: size.into(), root: create_hash(b'a' + size) }
}

pub fn create_record() -> Record {
    let change = Change::Directive {
        shard: "main".into(),
        prior_directive_count: 1,
        action: DirectiveAction::Freeze { epoch: create_hash(b'E') },
    };
    Record::new(Time(1000), change).signed_with(&create_key("owner"))
}

pub fn create_chunk() -> Chunk {
    Chunk {
        origin: "origin".into(),
        base: create_head(1),
        signed_head: SignedHead::sign(&create_key("feed"), create_head(2)),
        frames: Bytes::from_static(b"frames"),
        tombstone_records: vec![create_record()],
    }
}
