//! A segment: one append-only file of a feed.
//!
//! ```text
//! header | (block… head)… | table | end
//! ```
//!
//! The header holds the tree's frontier, so a segment can be checked without those before it. Each head is a signed
//! checkpoint of all the blocks before it. Only a sealed segment has the table and the end.

use std::{ops::Range, path::Path};

use counterfoil_verify::{
    Hash,
    leaf::{LeafHasher, Time},
    merkle::Frontier,
};
use serde::{Deserialize, Serialize};

use crate::{
    CorruptionCause, Error, InvalidInput, Result, SignedHead,
    block::{self, Block, Entry, LeafHeaderReader},
    disk::{Access, Dir, File},
    error::Corruption,
    frame::{self, Frame, FrameError, FrameKind},
};

const FORMAT: &str = "counterfoil/segment/v1";
const EXTENSION: &str = ".segment";
/// A block with this many entries is not worth repacking.
pub const FULL_BLOCK_ENTRIES: u64 = 16;
/// Nor is a block frame of this length.
const FULL_BLOCK_BYTES: u32 = 4096;
/// The extension of the stub that replaces a segment once it has moved to a bucket.
pub const STUB_EXTENSION: &str = ".moved";
/// The table keeps signed heads about this many accounted bytes apart. Each step of sync moves from one to the next.
const HEAD_SPACING_BYTES: u64 = 2 << 20;
/// The most accounted bytes in a segment, whatever the size of its last commit.
pub const MAX_ACCOUNTED_BYTES: u64 = 128 << 20;

/// The file name of the segment that starts at `first_index`.
pub fn format_file_name(first_index: u64) -> String {
    format!("{first_index:016}{EXTENSION}")
}

/// The first index of the segment with this name.
pub fn parse_first_index(name: &str) -> Option<u64> {
    name.strip_suffix(EXTENSION)?.parse().ok()
}

/// The first index of each segment in `directory`, in order.
pub fn list_segments(directory: &Dir) -> Result<Vec<u64>> {
    let names = directory.list()?;
    // An archive disk lists stubs as segments. Without one, their entries would appear lost.
    if names.iter().any(|name| name.ends_with(STUB_EXTENSION)) {
        return Err(InvalidInput::MissingBucketBinding { path: directory.path().into() }.into());
    }
    Ok(names.iter().filter_map(|name| parse_first_index(name)).collect())
}

/// The first frame of a segment.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SegmentHeader {
    /// The tree before the segment's first entry.
    pub frontier: Frontier,
    /// The signed head of `frontier`, unless the segment is the first of its feed or branch.
    pub signed_head: Option<SignedHead>,
}

impl SegmentHeader {
    pub fn encode_frame(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        frame::push_value(&mut bytes, FrameKind::Value, &(FORMAT, self));
        bytes
    }
}

/// The location of a block, relative to the segment's first entry and first byte. The field order is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    entry_offset: u32,
    offset: u32,
    length: u32,
    /// The earliest and latest times logged, in seconds.
    seconds: (u32, u32),
}

fn to_stored_seconds(time: Time) -> u32 {
    time.as_seconds().try_into().unwrap_or(u32::MAX)
}

impl Extent {
    /// The extent of a block at the byte range `bytes`, whose `entries` start `entry_offset` entries into the segment.
    pub fn new<'a>(entry_offset: u64, bytes: Range<usize>, entries: impl Iterator<Item = Entry<'a>>) -> Self {
        let mut header_reader = LeafHeaderReader::default();
        let times = entries.filter_map(|entry| header_reader.read(&entry)).map(|header| to_stored_seconds(header.time));
        let seconds = times.fold((u32::MAX, 0), |(earliest, latest), time| (earliest.min(time), latest.max(time)));
        Self { entry_offset: entry_offset as u32, offset: bytes.start as u32, length: bytes.len() as u32, seconds }
    }

    /// Whether the block may hold an entry logged within `times`.
    pub fn overlaps_time_range(&self, times: &Range<Time>) -> bool {
        to_stored_seconds(times.start) <= self.seconds.1 && self.seconds.0 <= to_stored_seconds(times.end)
    }

    /// Reads the block from `file`, the segment that starts at `first_index`.
    pub fn read_block(&self, file: &File, first_index: u64) -> Result<Block> {
        let is_expected = |block: &Block| block.indexes().start == first_index + u64::from(self.entry_offset);
        let decode = |frame: Frame| Block::decode(frame.payload).filter(is_expected);
        frame::read_frame(file, FrameKind::Block, self.offset.into(), self.length.into(), decode)
    }

    /// Whether repacking the block's `count` entries with those of adjacent blocks would save little.
    pub fn is_full(&self, count: u64) -> bool {
        count >= FULL_BLOCK_ENTRIES || self.length >= FULL_BLOCK_BYTES
    }

    /// Appends the block's frame, which should hold `indexes`, without decompressing it.
    pub fn copy_frame(&self, file: &File, indexes: &Range<u64>, out: &mut Vec<u8>) -> Result<()> {
        frame::read_frame(file, FrameKind::Block, self.offset.into(), self.length.into(), |frame| {
            let is_expected = Block::parse_index_range(frame.payload).as_ref() == Some(indexes);
            is_expected.then(|| frame::push_frame(out, FrameKind::Block, |out| out.extend_from_slice(frame.payload)))
        })
    }

    pub fn offset(&self) -> u64 {
        self.offset.into()
    }

    pub fn byte_range(&self) -> Range<u64> {
        self.offset()..self.offset() + u64::from(self.length)
    }
}

/// The locations of a segment's blocks, and some of its signed heads. The field order is stored.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentTable {
    pub blocks: Vec<Extent>,
    /// Each head with the accounted bytes of the entries that it covers. The last is the latest.
    heads: Vec<(u64, SignedHead)>,
    pub accounted_bytes: u64,
}

impl SegmentTable {
    /// Records a head that covers every entry added so far. It replaces the previous head if that keeps the spacing.
    pub fn add_head(&mut self, signed: SignedHead) {
        let previous_head_bytes = self.heads.iter().nth_back(1).map_or(0, |(accounted_bytes, _)| *accounted_bytes);
        if self.accounted_bytes - previous_head_bytes <= HEAD_SPACING_BYTES {
            self.heads.pop();
        }
        self.heads.push((self.accounted_bytes, signed));
    }

    pub fn heads(&self) -> impl DoubleEndedIterator<Item = SignedHead> {
        self.heads.iter().map(|(_, signed)| *signed)
    }

    /// The block that holds the entry at `entry_offset`, and the entry offsets from its start to the next block's.
    pub fn find_extent(&self, entry_offset: u64) -> Option<(Extent, Range<u64>)> {
        let next_position = self.blocks.partition_point(|extent| u64::from(extent.entry_offset) <= entry_offset);
        let extent = *self.blocks[..next_position].last()?;
        Some((
            extent,
            extent.entry_offset.into()
                ..self.blocks.get(next_position).map_or(u64::MAX, |next| next.entry_offset.into()),
        ))
    }

    /// Whether single-entry commits have left so many small blocks that repacking the segment would pay.
    pub fn is_sparse(&self) -> bool {
        self.blocks.len() as u64 > 16 + 3 * self.accounted_bytes / block::TARGET_BYTES as u64
    }

    /// The frames that seal a segment of `length` bytes.
    pub fn encode_frames(&self, length: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        frame::push_value(&mut bytes, FrameKind::Table, self);
        frame::push_end(&mut bytes, length);
        bytes
    }
}

/// A sealed segment, open for reading.
pub struct SealedSegment {
    pub file: File,
    pub table: SegmentTable,
}

impl SealedSegment {
    pub fn open(directory: &Dir, first_index: u64) -> Result<Self> {
        let file = open_segment(directory, first_index)?;
        let (offset, end) = frame::read_end(&file)?;
        let table = frame::read_frame(&file, FrameKind::Table, offset, end.saturating_sub(offset), |frame| {
            frame.decode_value()
        })?;
        Ok(Self { file, table })
    }
}

/// Opens the segment that starts at `first_index`. It must exist, so a missing file is corruption.
pub fn open_segment(directory: &Dir, first_index: u64) -> Result<File> {
    let file = crate::disk::ignore_not_found(directory.open(&format_file_name(first_index), Access::Read))?;
    file.ok_or_else(|| {
        Error::corrupted(&directory.path().join(format_file_name(first_index)), 0, CorruptionCause::MissingFile)
    })
}

/// Encodes a whole sealed segment. `heads` must ascend, and lie within it.
pub fn encode_segment(header: &SegmentHeader, entries: &[Entry], heads: &[SignedHead]) -> Vec<u8> {
    let first_index = header.frontier.size();
    let mut bytes = header.encode_frame();
    let mut table = SegmentTable::default();
    let mut encoded_count = 0;
    for signed in heads.iter().map(Some).chain([None]) {
        let end = signed.map_or(entries.len(), |signed| (signed.head.size - first_index) as usize);
        block::encode_blocks(
            &mut bytes,
            first_index + encoded_count as u64,
            &entries[encoded_count..end],
            |index, byte_range, block_entries| {
                table.blocks.push(Extent::new(index - first_index, byte_range, block_entries.iter().copied()));
            },
        );
        table.accounted_bytes += entries[encoded_count..end].iter().map(Entry::accounted_bytes).sum::<u64>();
        if let Some(signed) = signed {
            bytes.extend(signed.encode_frame());
            table.add_head(*signed);
        }
        encoded_count = end;
    }
    bytes.extend(table.encode_frames(bytes.len() as u64));
    bytes
}

/// How a scan ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ScanEnd {
    /// At the end of the file, between two frames.
    Open,
    /// At a table and an end frame that match the blocks.
    Sealed,
    /// At what may be an unfinished write. Only the newest segment may end so.
    Torn(Corruption),
    Corrupted(Corruption),
}

/// The result of reading a segment from its start. Each block has been hashed, and each head compared with the tree.
pub struct SegmentScan {
    pub header: SegmentHeader,
    pub frontier: Frontier,
    pub table: SegmentTable,
    /// The length of the valid frames, without the table.
    pub valid_length: u64,
    /// The last signed head, or the header's if the segment has none.
    pub last_signed_head: Option<SignedHead>,
    /// The offset at which the frame of `last_signed_head` ends.
    pub signed_length: u64,
    pub end: ScanEnd,
}

/// Decodes the header of the segment at `path`, and returns it with the length of its frame.
fn decode_header(path: &Path, bytes: &[u8], first_index: u64) -> Result<(SegmentHeader, u64)> {
    let frame = Frame::parse_at(bytes, 0).map_err(|_| Error::corrupted(path, 0, CorruptionCause::ChecksumMismatch))?;
    if frame.decode_value::<String>().as_deref() != Some(FORMAT) {
        return Err(Error::UnsupportedFormat(path.into()));
    }
    let is_consistent = |header: &SegmentHeader| {
        header.frontier.size() == first_index
            && header.signed_head.is_none_or(|signed| signed.head == header.frontier.head())
    };
    let header = frame.decode_value::<(String, SegmentHeader)>().map(|(_, header)| header).filter(is_consistent);
    let header = header.ok_or_else(|| Error::corrupted(path, 0, CorruptionCause::HeaderMismatch { first_index }))?;
    Ok((header, frame.length() as u64))
}

/// Scans `bytes`, the segment at `path`, passing each tree node to `on_node` and each block to `on_block`.
///
/// A corrupt header is an error. Later corruption ends the scan, and is reported in [`SegmentScan::end`].
pub fn scan_segment(
    path: &Path,
    bytes: &[u8],
    first_index: u64,
    mut on_node: impl FnMut(u32, Hash),
    mut on_block: impl FnMut(Block) -> Result<()>,
) -> Result<SegmentScan> {
    let (header, header_length) = decode_header(path, bytes, first_index)?;
    let mut scan = SegmentScan {
        frontier: header.frontier.clone(),
        table: SegmentTable::default(),
        valid_length: header_length,
        last_signed_head: header.signed_head,
        signed_length: header_length,
        end: ScanEnd::Open,
        header,
    };
    let mut hasher = LeafHasher::default();
    while scan.valid_length < bytes.len() as u64 {
        let offset = scan.valid_length as usize;
        let index = scan.frontier.size();
        let corruption_here = |cause| Corruption::new(path, offset as u64, cause);
        let frame = match Frame::parse_at(bytes, offset) {
            Ok(frame) => frame,
            Err(error) => {
                let corruption = corruption_here(CorruptionCause::EntryChecksumMismatch { index });
                scan.end = match error {
                    FrameError::Torn => ScanEnd::Torn(corruption),
                    FrameError::Corrupted => ScanEnd::Corrupted(corruption),
                };
                break;
            }
        };
        if frame.has_kind(FrameKind::Table) {
            let is_sealed = bytes[offset..] == scan.table.encode_frames(scan.valid_length);
            scan.end = if is_sealed {
                ScanEnd::Sealed
            } else {
                ScanEnd::Torn(corruption_here(CorruptionCause::TableMismatch { index }))
            };
            break;
        }
        if frame.has_kind(FrameKind::Head) {
            let Some(signed) = frame.decode_value::<SignedHead>().filter(|signed| signed.head == scan.frontier.head())
            else {
                let unsigned_start = scan.last_signed_head.map_or(first_index, |signed| signed.head.size);
                let cause =
                    CorruptionCause::RootMismatch { first_index: unsigned_start, last_index: index.saturating_sub(1) };
                scan.end = ScanEnd::Corrupted(Corruption::new(path, scan.signed_length, cause));
                break;
            };
            scan.table.add_head(signed);
            scan.last_signed_head = Some(signed);
            scan.signed_length = scan.valid_length + frame.length() as u64;
        } else {
            let block = frame.has_kind(FrameKind::Block).then(|| Block::decode(frame.payload)).flatten();
            let Some(block) = block.filter(|block| block.indexes().start == index) else {
                scan.end = ScanEnd::Corrupted(corruption_here(CorruptionCause::UndecodableBlock { index }));
                break;
            };
            for entry in block.entries() {
                scan.frontier.push_with_callback(entry.compute_leaf_hash(&mut hasher), &mut on_node);
                scan.table.accounted_bytes += entry.accounted_bytes();
            }
            scan.table.blocks.push(Extent::new(index - first_index, offset..offset + frame.length(), block.entries()));
            on_block(block)?;
        }
        scan.valid_length += frame.length() as u64;
    }
    Ok(scan)
}

/// Like [`scan_segment`], for a segment file that must be sealed and intact.
pub fn scan_sealed_file(
    directory: &Dir,
    first_index: u64,
    on_node: impl FnMut(u32, Hash),
    on_block: impl FnMut(Block) -> Result<()>,
) -> Result<SegmentScan> {
    let file = open_segment(directory, first_index)?;
    scan_sealed_bytes(file.path(), &file.read_all()?, first_index, on_node, on_block)
}

/// Like [`scan_sealed_file`], for a segment whose `bytes` have been read already.
pub fn scan_sealed_bytes(
    path: &Path,
    bytes: &[u8],
    first_index: u64,
    on_node: impl FnMut(u32, Hash),
    on_block: impl FnMut(Block) -> Result<()>,
) -> Result<SegmentScan> {
    let scan = scan_segment(path, bytes, first_index, on_node, on_block)?;
    match scan.end {
        ScanEnd::Sealed => Ok(scan),
        ScanEnd::Open => Err(Error::corrupted(path, scan.valid_length, CorruptionCause::MissingTable)),
        ScanEnd::Torn(corruption) | ScanEnd::Corrupted(corruption) => Err(Error::Corrupted(corruption)),
    }
}
