//! The checksummed frame from which every binary file is built.
//!
//! ```text
//! CF 01 | kind u8 | length u32 | CRC-32 of payload u32 | CRC-32 of the nine bytes before u32 | payload
//! ```
//!
//! Integers are little-endian. The header has its own checksum so that a wrong length cannot pass for a short file.

use std::ops::Range;

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    CorruptionCause, Error, Result,
    disk::{Dir, File},
};

const MAGIC: [u8; 2] = [0xcf, 0x01];
const SECTOR_BYTES: usize = 512;
pub const HEADER_BYTES: usize = 15;
// The offsets of the header's fields.
const KIND_OFFSET: usize = 2;
const LENGTH_OFFSET: usize = 3;
const PAYLOAD_CRC_OFFSET: usize = 7;
const HEADER_CRC_OFFSET: usize = 11;

type Header = [u8; HEADER_BYTES];

/// What a frame's payload holds. The numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    /// A value that opens a segment, or is all of a small file.
    Value = 1,
    Block = 2,
    Head = 3,
    Table = 4,
    /// A number that ends a file and says how to read it.
    End = 5,
    Page = 6,
}

/// A frame whose checksums have been verified.
pub struct Frame<'a> {
    kind: u8,
    pub payload: &'a [u8],
}

/// Why bytes are not a valid frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameError {
    /// The bytes look like a write that a crash interrupted: too few, with a zeroed sector, or never a frame at all.
    Torn,
    /// The frame is complete, and a checksum does not match.
    Corrupted,
}

/// Appends a frame to `out`. `write_payload` appends its payload.
pub fn push_frame(out: &mut Vec<u8>, kind: FrameKind, write_payload: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.resize(start + HEADER_BYTES, 0);
    write_payload(out);
    let (header, payload) = out[start..].split_at_mut(HEADER_BYTES);
    header[..KIND_OFFSET].copy_from_slice(&MAGIC);
    header[KIND_OFFSET] = kind as u8;
    header[LENGTH_OFFSET..PAYLOAD_CRC_OFFSET].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    header[PAYLOAD_CRC_OFFSET..HEADER_CRC_OFFSET].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
    let header_crc = crc32fast::hash(&header[KIND_OFFSET..HEADER_CRC_OFFSET]);
    header[HEADER_CRC_OFFSET..].copy_from_slice(&header_crc.to_le_bytes());
}

fn read_header_field(header: &Header, offset: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|byte| header[offset + byte]))
}

fn read_payload_length(header: &Header) -> usize {
    read_header_field(header, LENGTH_OFFSET) as usize
}

/// Appends a frame whose payload is `value` in postcard.
pub fn push_value(out: &mut Vec<u8>, kind: FrameKind, value: &impl Serialize) {
    push_frame(out, kind, |out| {
        postcard::to_extend(value, out).expect("writing plain data to memory");
    });
}

/// Appends an end frame that holds `number`.
pub fn push_end(out: &mut Vec<u8>, number: u64) {
    push_frame(out, FrameKind::End, |out| out.extend(number.to_le_bytes()));
}

impl<'a> Frame<'a> {
    /// Parses the frame that starts at `offset` of `file`, a whole file's bytes.
    pub fn parse_at(file: &'a [u8], offset: usize) -> Result<Self, FrameError> {
        let (header, rest) = file[offset..].split_first_chunk::<HEADER_BYTES>().ok_or(FrameError::Torn)?;
        let classify_mismatch = |length: usize| {
            if ends_in_padding(file, offset + length) || has_zeroed_sector(file, offset, length) {
                FrameError::Torn
            } else {
                FrameError::Corrupted
            }
        };
        let has_magic = header[..KIND_OFFSET] == MAGIC;
        let header_crc = crc32fast::hash(&header[KIND_OFFSET..HEADER_CRC_OFFSET]);
        match (has_magic, header_crc == read_header_field(header, HEADER_CRC_OFFSET)) {
            (true, true) => {}
            (false, false) => return Err(FrameError::Torn),
            _ => return Err(classify_mismatch(HEADER_BYTES)),
        }
        let payload = rest.get(..read_payload_length(header)).ok_or(FrameError::Torn)?;
        if crc32fast::hash(payload) != read_header_field(header, PAYLOAD_CRC_OFFSET) {
            return Err(classify_mismatch(HEADER_BYTES + payload.len()));
        }
        Ok(Self { kind: header[KIND_OFFSET], payload })
    }

    pub fn has_kind(&self, kind: FrameKind) -> bool {
        self.kind == kind as u8
    }

    /// The length of the header and the payload, in bytes.
    pub fn length(&self) -> usize {
        HEADER_BYTES + self.payload.len()
    }

    /// Decodes a postcard value from the start of the payload.
    pub fn decode_value<T: DeserializeOwned>(&self) -> Option<T> {
        postcard::from_bytes(self.payload).ok()
    }
}

/// The byte range of each frame in `frames`, which must have been verified already.
pub fn iter_frame_ranges(frames: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let range_at = |start: usize| {
        let header = frames.get(start..)?.first_chunk()?;
        Some(start..start + HEADER_BYTES + read_payload_length(header))
    };
    std::iter::successors(range_at(0), move |previous| range_at(previous.end))
}

/// Whether the frame that ends at `end` runs into the zero padding that was written ahead of it.
fn ends_in_padding(file: &[u8], end: usize) -> bool {
    file.len() > end && file[end - 1..].iter().all(|byte| *byte == 0)
}

/// Whether a sector that the frame touches is zero from the frame's start, or its own, to its end or the file's.
fn has_zeroed_sector(file: &[u8], offset: usize, length: usize) -> bool {
    (offset / SECTOR_BYTES..(offset + length).div_ceil(SECTOR_BYTES)).any(|sector| {
        let bytes = &file[offset.max(sector * SECTOR_BYTES)..file.len().min((sector + 1) * SECTOR_BYTES)];
        bytes.iter().all(|byte| *byte == 0)
    })
}

/// Reads the frame of `kind` that fills `length` bytes at `offset`. If `decode` returns `None`, the file is corrupt.
pub fn read_frame<T>(
    file: &File,
    kind: FrameKind,
    offset: u64,
    length: u64,
    decode: impl FnOnce(Frame) -> Option<T>,
) -> Result<T> {
    let bytes = file.read(offset, length as usize)?;
    let frame = Frame::parse_at(&bytes, 0).ok().filter(|frame| frame.has_kind(kind) && frame.length() == bytes.len());
    frame.and_then(decode).ok_or_else(|| file.corruption_error(offset, CorruptionCause::ChecksumMismatch))
}

/// Reads the end frame of `file`, and returns its number and its offset.
pub fn read_end(file: &File) -> Result<(u64, u64)> {
    let length = HEADER_BYTES as u64 + size_of::<u64>() as u64;
    let offset = file.size()?.saturating_sub(length);
    read_frame(file, FrameKind::End, offset, length, |frame| {
        Some((u64::from_le_bytes(frame.payload.try_into().ok()?), offset))
    })
}

/// Replaces a small file that holds one value.
pub fn save_value(directory: &Dir, name: &str, value: &impl Serialize) -> Result<()> {
    let mut bytes = Vec::new();
    push_value(&mut bytes, FrameKind::Value, value);
    directory.replace(name, &bytes)
}

/// Reads a file that [`save_value`] wrote, or returns `None` if it is missing.
pub fn load_value<T: DeserializeOwned>(directory: &Dir, name: &str) -> Result<Option<T>> {
    let Some(bytes) = directory.read(name)? else { return Ok(None) };
    let value = Frame::parse_at(&bytes, 0).ok().and_then(|frame| frame.decode_value());
    value.map(Some).ok_or_else(|| Error::corrupted(&directory.path().join(name), 0, CorruptionCause::ChecksumMismatch))
}

/// Like [`load_value`], for a file that can be rebuilt: any failure gives the default value.
pub fn load_value_or_default<T: DeserializeOwned + Default>(directory: &Dir, name: &str) -> T {
    load_value(directory, name).ok().flatten().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_frames() -> Vec<u8> {
        let mut bytes = Vec::new();
        push_frame(&mut bytes, FrameKind::Block, |out| out.extend(b"first"));
        push_frame(&mut bytes, FrameKind::Block, |out| out.extend(b"second"));
        bytes
    }

    #[test]
    fn frame_ranges_cover_each_frame() {
        assert_eq!(Vec::from_iter(iter_frame_ranges(&encode_frames())), [0..20, 20..41]);
    }

    #[test]
    fn truncation_is_torn_and_a_flipped_bit_is_corruption() {
        let bytes = encode_frames();
        for position in 0..20 {
            assert_eq!(Frame::parse_at(&bytes[..position], 0).err(), Some(FrameError::Torn));
            let mut flipped = bytes.clone();
            flipped[position] ^= 0x10;
            assert_eq!(Frame::parse_at(&flipped, 0).err(), Some(FrameError::Corrupted), "byte {position}");
        }
    }
}
