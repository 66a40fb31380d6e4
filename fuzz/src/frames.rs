//! The frame layout of segments and chunks, which docs/formats.md specifies.

use std::ops::Range;

const HEADER_BYTES: usize = 15;
const MAGIC: u8 = 0xcf;
const KIND_OFFSET: usize = 2;
const LENGTH_FIELD: Range<usize> = 3..7;
const PAYLOAD_CHECKSUM_FIELD: Range<usize> = 7..11;
const HEADER_CHECKSUM_FIELD: Range<usize> = 11..HEADER_BYTES;
/// The kind of a frame whose payload is a block of entries.
const BLOCK_KIND: u8 = 2;

fn read_payload_length(header: &[u8; HEADER_BYTES]) -> usize {
    u32::from_le_bytes(header[LENGTH_FIELD].try_into().unwrap()) as usize
}

/// Returns `frames` with correct checksums, which a fuzzer cannot guess. It stops at the first byte that does not start
/// a frame header.
pub fn repair_checksums(frames: &[u8]) -> Vec<u8> {
    let mut bytes = frames.to_vec();
    let mut remaining = &mut bytes[..];
    while let Some((header @ [MAGIC, ..], after_header)) = remaining.split_first_chunk_mut::<HEADER_BYTES>() {
        let payload_length = read_payload_length(header).min(after_header.len());
        let (payload, after_payload) = after_header.split_at_mut(payload_length);
        header[PAYLOAD_CHECKSUM_FIELD].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        let header_checksum = crc32fast::hash(&header[KIND_OFFSET..HEADER_CHECKSUM_FIELD.start]);
        header[HEADER_CHECKSUM_FIELD].copy_from_slice(&header_checksum.to_le_bytes());
        remaining = after_payload;
    }
    bytes
}

/// Returns the payloads of the block frames in the valid segment file `segment`.
pub fn list_block_payloads(segment: &[u8]) -> Vec<&[u8]> {
    let mut payloads = Vec::new();
    let mut remaining = segment;
    while let Some((header @ [MAGIC, ..], after_header)) = remaining.split_first_chunk::<HEADER_BYTES>() {
        let (payload, after_payload) = after_header.split_at(read_payload_length(header));
        if header[KIND_OFFSET] == BLOCK_KIND {
            payloads.push(payload);
        }
        remaining = after_payload;
    }
    payloads
}
