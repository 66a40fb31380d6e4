//! Numbered receipts, and searches for their bodies in files and objects.

use std::{
    fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use counterfoil_log::{block::Block, bucket::Bucket};
use serde_json::{Value, json};

/// The subject of receipt [`SECRET_NUMBER`], and of no other.
pub const SECRET: &str = "person-4711";
pub const SECRET_NUMBER: u32 = 3;
/// The magic byte, version and kind that start the frame of a block.
pub const BLOCK_FRAME_PREFIX: [u8; 3] = [0xcf, 0x01, 0x02];
/// The prefix, then four bytes each for the payload length, the payload checksum and the header checksum.
pub const FRAME_HEADER_BYTES: usize = 15;

pub fn build_receipt(number: u32) -> Value {
    let subject = if number == SECRET_NUMBER { SECRET } else { "other" };
    json!({"n": number, "subject": subject})
}

/// Lists the files under `path` recursively. Returns `path` itself if it is not a readable directory.
pub fn list_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().flat_map(|entry| list_files(&entry.path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// Downloads every object, except those that are deleted after the listing.
pub fn read_all_objects(bucket: &Bucket) -> Vec<Bytes> {
    bucket.list("").unwrap().iter().filter_map(|key| bucket.get(key).unwrap()).collect()
}

/// Reads the payload length from the header at the start of `frame`.
pub fn read_payload_length(frame: &[u8]) -> Option<usize> {
    let length_bytes = frame.get(BLOCK_FRAME_PREFIX.len()..)?.first_chunk()?;
    Some(u32::from_le_bytes(*length_bytes) as usize)
}

fn decode_block(frame: &[u8]) -> Option<Block> {
    let payload_end = FRAME_HEADER_BYTES + read_payload_length(frame)?;
    Block::decode(frame.get(FRAME_HEADER_BYTES..payload_end)?)
}

/// Returns the bodies in every block that can be decoded at any offset of `content`.
pub fn decode_bodies(content: &[u8]) -> Vec<Vec<u8>> {
    let mut bodies = Vec::new();
    for offset in memchr::memmem::find_iter(content, &BLOCK_FRAME_PREFIX) {
        let Some(block) = decode_block(&content[offset..]) else { continue };
        bodies.extend(block.entries().filter_map(|entry| Some(entry.body()?.to_vec())));
    }
    bodies
}

pub fn contains_bytes(haystack: &[u8], needle: &[u8]) -> bool {
    memchr::memmem::find(haystack, needle).is_some()
}

/// Whether a block in `content` has a body that contains [`SECRET`].
pub fn contains_secret(content: impl AsRef<[u8]>) -> bool {
    decode_bodies(content.as_ref()).iter().any(|body| contains_bytes(body, SECRET.as_bytes()))
}

pub fn has_secret_object(bucket: &Bucket) -> bool {
    read_all_objects(bucket).iter().any(contains_secret)
}

/// Returns the key of the segment object that contains [`SECRET`].
pub fn find_secret_object(bucket: &Bucket) -> String {
    let keys = bucket.list("segments").unwrap();
    let key = keys.into_iter().find(|key| contains_secret(bucket.get(key).unwrap().unwrap()));
    key.expect("a segment object must contain the secret")
}
