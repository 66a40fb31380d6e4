//! The local remainder of a segment that has moved to a bucket: enough to start, to append, and to verify what the
//! bucket returns.
//!
//! ```text
//! page of fingerprints… | the segment's retained frames | manifest | end
//! ```
//!
//! Fingerprints distinguish a duplicate receipt from a new one. The retained frames are the segment's table and the
//! blocks with metadata entries, which every start reads.

use std::ops::Range;

use counterfoil_verify::{
    Hash,
    leaf::{self, LeafHeader},
    receipt,
};
use serde::{Deserialize, Serialize};

use crate::{
    CorruptionCause, Error, Result,
    block::{Block, LeafHeaderReader},
    disk::{Access, Dir, File, ignore_not_found},
    frame::{self, Frame, FrameKind, HEADER_BYTES},
    metadata,
    segment::{self, STUB_EXTENSION, SegmentScan},
    segment_object::SegmentObject,
};

const FORMAT: &str = "counterfoil/moved/v1";
/// Objects are read, verified and cached in chunks of this size.
pub const CHUNK_BYTES: u64 = 256 << 10;
const PAGE_FINGERPRINTS: u64 = 256;
const PAGE_BYTES: u64 = HEADER_BYTES as u64 + PAGE_FINGERPRINTS * size_of::<Fingerprint>() as u64;

/// A hash of a receipt's id, kind and writer. It is compared only after 39 bits of the id match in the index: 135 bits
/// in all.
pub type Fingerprint = [u8; 12];

/// The file name of the stub of the segment that starts at `first_index`.
pub fn format_file_name(first_index: u64) -> String {
    format!("{first_index:016}{STUB_EXTENSION}")
}

pub fn compute_fingerprint(id: &Hash, kind: &str, writer: &str) -> Fingerprint {
    let hash = Hash::digest_parts(&[&id.0, kind.as_bytes(), b"\n", writer.as_bytes()]);
    std::array::from_fn(|byte| hash.0[byte])
}

/// Identifies a segment's object and its content. The field order is stored.
#[derive(Serialize, Deserialize)]
pub struct StubManifest {
    pub object: SegmentObject,
    pub length: u64,
    pub chunk_hashes: Vec<Hash>,
    /// The retained byte ranges of the segment, each with its offset in the stub.
    retained_ranges: Vec<(Range<u64>, u64)>,
}

/// Collects a stub during a scan of its segment.
#[derive(Default)]
pub struct StubBuilder {
    fingerprints: Vec<Fingerprint>,
    /// For each block, whether it is retained.
    is_block_retained: Vec<bool>,
}

impl StubBuilder {
    pub fn add_block(&mut self, block: &Block) {
        let mut header_reader = LeafHeaderReader::default();
        let mut is_retained = false;
        for entry in block.entries() {
            let header = header_reader.read(&entry);
            is_retained |= header.is_some_and(|header| metadata::is_metadata_kind(header.kind));
            let fingerprint = header.filter(|header| leaf::is_receipt_kind(header.kind)).and_then(
                |LeafHeader { kind, writer, .. }| {
                    Some(compute_fingerprint(&receipt::id(entry.body()?).ok()?, kind, writer))
                },
            );
            self.fingerprints.push(fingerprint.unwrap_or_default());
        }
        self.is_block_retained.push(is_retained);
    }

    /// Returns the manifest and the stub's bytes. `scan` is the scan of `segment`, whose blocks have all been added.
    pub fn finish(self, origin: &str, scan: &SegmentScan, segment: &[u8]) -> (StubManifest, Vec<u8>) {
        let mut bytes = Vec::new();
        let mut retained_ranges = Vec::new();
        let length = segment.len() as u64;
        for page in self.fingerprints.chunks(PAGE_FINGERPRINTS as usize) {
            frame::push_frame(&mut bytes, FrameKind::Page, |out| out.extend_from_slice(page.as_flattened()));
        }
        let blocks = scan.table.blocks.iter().zip(self.is_block_retained).filter(|(_, is_retained)| *is_retained);
        for range in blocks.map(|(extent, _)| extent.byte_range()).chain(std::iter::once(scan.valid_length..length)) {
            retained_ranges.push((range.clone(), bytes.len() as u64));
            bytes.extend_from_slice(&segment[range.start as usize..range.end as usize]);
        }
        let chunk_hashes = segment.chunks(CHUNK_BYTES as usize).map(Hash::digest).collect();
        let manifest =
            StubManifest { object: SegmentObject::new(origin, scan, segment), length, chunk_hashes, retained_ranges };
        let offset = bytes.len() as u64;
        frame::push_value(&mut bytes, FrameKind::Value, &(FORMAT, &manifest));
        frame::push_end(&mut bytes, offset);
        (manifest, bytes)
    }
}

/// A stub, open for reading. Its corruption is reported as its segment's, because repairing the segment replaces both.
pub struct Stub {
    file: File,
    first_index: u64,
}

impl Stub {
    /// Opens the stub of the segment that starts at `first_index`, or returns `None` if the segment has not moved.
    pub fn open(directory: &Dir, first_index: u64) -> Result<Option<Self>> {
        Ok(ignore_not_found(directory.open(&format_file_name(first_index), Access::Read))?
            .map(|file| Self { file, first_index }))
    }

    fn attribute_to_segment<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match error {
            Error::Corrupted(corruption) => {
                let segment_path = corruption.file.with_file_name(segment::format_file_name(self.first_index));
                Error::corrupted(&segment_path, 0, CorruptionCause::Stub(Box::new(corruption)))
            }
            other => other,
        })
    }

    pub fn read_manifest(&self) -> Result<StubManifest> {
        let read = frame::read_end(&self.file).and_then(|(offset, end)| {
            frame::read_frame(&self.file, FrameKind::Value, offset, end.saturating_sub(offset), |frame| {
                let is_known_format = frame.decode_value::<String>()? == FORMAT;
                if is_known_format {
                    frame.decode_value::<(String, StubManifest)>().map(|(_, manifest)| Some(manifest))
                } else {
                    Some(None)
                }
            })
        });
        self.attribute_to_segment(read)?.ok_or_else(|| Error::UnsupportedFormat(self.file.path().into()))
    }

    /// Reads the byte range `requested` of the segment, if the stub retains all of it.
    pub fn read_retained_range(&self, manifest: &StubManifest, requested: &Range<u64>) -> Option<Result<Vec<u8>>> {
        let contains_request =
            |(range, _): &&(Range<u64>, u64)| range.start <= requested.start && requested.end <= range.end;
        let (range, offset) = manifest.retained_ranges.iter().find(contains_request)?;
        Some(self.attribute_to_segment(
            self.file.read(offset + requested.start - range.start, (requested.end - requested.start) as usize),
        ))
    }

    /// Reads the fingerprint of entry `index`, in the segment that holds `span`.
    pub fn read_fingerprint(&self, span: &Range<u64>, index: u64) -> Result<Fingerprint> {
        let page = (index - span.start) / PAGE_FINGERPRINTS;
        let position = (index - span.start) % PAGE_FINGERPRINTS;
        let length = HEADER_BYTES as u64
            + PAGE_FINGERPRINTS.min(span.end - span.start - page * PAGE_FINGERPRINTS) * size_of::<Fingerprint>() as u64;
        let select_fingerprint = |frame: Frame| frame.payload.as_chunks().0.get(position as usize).copied();
        self.attribute_to_segment(frame::read_frame(
            &self.file,
            FrameKind::Page,
            page * PAGE_BYTES,
            length,
            select_fingerprint,
        ))
    }

    /// Checks every checksum.
    pub fn verify_checksums(&self) -> Result<()> {
        let bytes = self.file.read_all()?;
        let mut offset = 0;
        while offset < bytes.len() {
            let checksum_error = |_| self.file.corruption_error(offset as u64, CorruptionCause::ChecksumMismatch);
            offset += self.attribute_to_segment(Frame::parse_at(&bytes, offset).map_err(checksum_error))?.length();
        }
        Ok(())
    }
}
