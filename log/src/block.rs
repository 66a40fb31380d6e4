//! Entries, and the compressed blocks that hold them on disk and between replicas.
//!
//! ```text
//! block:  first index u64 | count u32 | size of the records u32 | a 16-byte salt for each entry | zstd(records)
//! record: flags u8 | if NEW_HEADER: length u16, header | if ERASED: commitment, tombstone id; else: length u32, body
//! ```
//!
//! Salts are incompressible, so they are stored outside the zstd data. Commitments are recomputed, not stored.

use std::{cell::RefCell, ops::Range};

use counterfoil_verify::{
    Hash,
    leaf::{self, LeafHasher, LeafHeader, Salt},
    receipt,
};

use crate::frame::{self, Frame, FrameKind};

/// The uncompressed size at which a block is closed. It is small because each proof decompresses one block.
pub const TARGET_BYTES: usize = 16 << 10;
const MAX_ENTRIES: usize = 256;
const MAX_BYTES: usize = TARGET_BYTES + receipt::MAX_BYTES + (1 << 10);
const MAX_HEADER_BYTES: usize = 512;
/// Keeps arithmetic on the indexes in a peer's block from overflowing.
const MAX_FIRST_INDEX: u64 = (1 << 62) - 1;
/// The record flag for a leaf header that differs from the previous record's.
const NEW_HEADER: u8 = 1;
/// The record flag for an erased body.
const ERASED: u8 = 2;
/// The length of a commitment and a tombstone id.
const ERASED_CONTENT_BYTES: usize = 2 * size_of::<Hash>();
/// What an entry is accounted as beyond its body.
const ENTRY_OVERHEAD_BYTES: u64 = 128;

thread_local! {
    static COMPRESSOR: RefCell<zstd::bulk::Compressor<'static>> =
        RefCell::new(zstd::bulk::Compressor::new(1).expect("level 1 is valid"));
    static DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

/// One entry of a feed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry<'a> {
    /// The encoded [`LeafHeader`].
    pub header: &'a [u8],
    pub content: Content<'a>,
}

/// An entry's salted body, or what remains of it after erasure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content<'a> {
    Present { salt: Salt, body: &'a [u8] },
    Erased { commitment: Hash, tombstone: Hash },
}

impl<'a> Entry<'a> {
    /// The hash of the salt and the body.
    #[inline]
    pub fn compute_commitment(&self) -> Hash {
        match &self.content {
            Content::Present { salt, body } => leaf::compute_commitment(salt, body),
            Content::Erased { commitment, .. } => *commitment,
        }
    }

    /// The leaf: the header, followed by the commitment.
    pub fn encode_leaf(&self) -> Vec<u8> {
        leaf::encode_leaf(self.header, &self.compute_commitment())
    }

    /// The Merkle hash of the leaf.
    #[inline]
    pub fn compute_leaf_hash(&self, hasher: &mut LeafHasher) -> Hash {
        hasher.hash_leaf(self.header, &self.compute_commitment())
    }

    /// The body, unless it has been erased.
    pub fn body(&self) -> Option<&'a [u8]> {
        if let Content::Present { body, .. } = self.content { Some(body) } else { None }
    }

    /// Decodes the leaf header, unless it is malformed or has an unknown version.
    pub fn decode_header(&self) -> Option<LeafHeader<'a>> {
        LeafHeader::decode(self.header).ok()
    }

    /// Whether the entry is a user's receipt, and so can be erased.
    pub fn is_receipt(&self) -> bool {
        self.decode_header().is_some_and(|header| leaf::is_receipt_kind(header.kind))
    }

    /// The approximate memory that the entry needs. Batches, chunks and segments are bounded by the sum of these.
    pub fn accounted_bytes(&self) -> u64 {
        compute_accounted_bytes(self.body().unwrap_or_default())
    }
}

/// The [`Entry::accounted_bytes`] of an entry with this `body`.
pub fn compute_accounted_bytes(body: &[u8]) -> u64 {
    body.len() as u64 + ENTRY_OVERHEAD_BYTES
}

/// Decodes leaf headers, reusing the previous result while the bytes are the same.
#[derive(Default)]
pub struct LeafHeaderReader<'a>(Option<(&'a [u8], Option<LeafHeader<'a>>)>);

impl<'a> LeafHeaderReader<'a> {
    /// Like [`Entry::decode_header`].
    #[inline]
    pub fn read(&mut self, entry: &Entry<'a>) -> Option<LeafHeader<'a>> {
        match self.0 {
            Some((last, header)) if std::ptr::eq(last, entry.header) || last == entry.header => header,
            _ => self.0.insert((entry.header, entry.decode_header())).1,
        }
    }
}

/// Appends block frames that hold `entries` to `out`, and calls `on_block` with each one's first index, byte range in
/// `out` and entries.
pub fn encode_blocks(
    out: &mut Vec<u8>,
    mut first_index: u64,
    mut entries: &[Entry],
    mut on_block: impl FnMut(u64, Range<usize>, &[Entry]),
) {
    let mut records = Vec::with_capacity(2 * TARGET_BYTES);
    while !entries.is_empty() {
        records.clear();
        let mut count = 0;
        while count < entries.len().min(MAX_ENTRIES) && records.len() < TARGET_BYTES {
            let has_new_header = count == 0 || entries[count - 1].header != entries[count].header;
            push_record(&mut records, &entries[count], has_new_header);
            count += 1;
        }
        let start = out.len();
        frame::push_frame(out, FrameKind::Block, |out| {
            out.extend(first_index.to_le_bytes());
            out.extend((count as u32).to_le_bytes());
            out.extend((records.len() as u32).to_le_bytes());
            for entry in &entries[..count] {
                out.extend(if let Content::Present { salt, .. } = entry.content { salt } else { Salt::default() });
            }
            out.extend(COMPRESSOR.with_borrow_mut(|zstd| zstd.compress(&records)).expect("compressing in memory"));
        });
        on_block(first_index, start..out.len(), &entries[..count]);
        first_index += count as u64;
        entries = &entries[count..];
    }
}

fn push_record(records: &mut Vec<u8>, entry: &Entry, has_new_header: bool) {
    let header_flag = if has_new_header { NEW_HEADER } else { 0 };
    let erased_flag = if entry.body().is_none() { ERASED } else { 0 };
    records.push(header_flag | erased_flag);
    if has_new_header {
        records.extend((entry.header.len() as u16).to_le_bytes());
        records.extend_from_slice(entry.header);
    }
    match entry.content {
        Content::Present { body, .. } => {
            records.extend((body.len() as u32).to_le_bytes());
            records.extend_from_slice(body);
        }
        Content::Erased { commitment, tombstone } => records.extend(commitment.0.into_iter().chain(tombstone.0)),
    }
}

/// Where one entry's parts are in a block's records.
#[derive(Debug, Clone)]
struct Slot {
    header: Range<u32>,
    /// The body, or the commitment and tombstone id.
    content: Range<u32>,
    salt: Option<Salt>,
}

/// A bounds-checked read position in a block's records.
struct RecordCursor<'a> {
    records: &'a [u8],
    offset: usize,
}

impl RecordCursor<'_> {
    #[inline]
    fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = *self.records.get(self.offset..)?.first_chunk()?;
        self.offset += N;
        Some(bytes)
    }

    /// Advances by `length` bytes, at most `max_length`, and returns their range.
    #[inline]
    fn read_range(&mut self, length: usize, max_length: usize) -> Option<Range<u32>> {
        let start = self.offset;
        if length > max_length || start + length > self.records.len() {
            return None;
        }
        self.offset += length;
        Some(start as u32..self.offset as u32)
    }
}

/// Consecutive entries, decompressed.
#[derive(Debug, Clone, Default)]
pub struct Block {
    first_index: u64,
    records: Vec<u8>,
    slots: Vec<Slot>,
}

impl Block {
    /// Decodes a block frame's `payload`, which may come from a peer. Returns `None` if it is malformed or too large.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        let (first_index, rest) = payload.split_first_chunk()?;
        let (count, rest) = rest.split_first_chunk()?;
        let (size, rest) = rest.split_first_chunk()?;
        let first_index = u64::from_le_bytes(*first_index);
        let count = u32::from_le_bytes(*count);
        let size = u32::from_le_bytes(*size);
        if first_index > MAX_FIRST_INDEX || !(1..=MAX_ENTRIES).contains(&(count as usize)) || size as usize > MAX_BYTES
        {
            return None;
        }
        let (salts, compressed) = rest.split_at_checked(count as usize * size_of::<Salt>())?;
        let records = DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(compressed, size as usize)).ok()?;
        let mut slots = Vec::with_capacity(count as usize);
        let mut header = None;
        let mut cursor = RecordCursor { records: &records, offset: 0 };
        for salt in salts.as_chunks().0 {
            let [flags] = cursor.read_array()?;
            if flags > NEW_HEADER | ERASED {
                return None;
            }
            if flags & NEW_HEADER != 0 {
                let length = u16::from_le_bytes(cursor.read_array()?).into();
                header = Some(cursor.read_range(length, MAX_HEADER_BYTES)?);
            }
            let is_erased = flags & ERASED != 0;
            let length =
                if is_erased { ERASED_CONTENT_BYTES } else { u32::from_le_bytes(cursor.read_array()?) as usize };
            let content = cursor.read_range(length, receipt::MAX_BYTES)?;
            slots.push(Slot { header: header.clone()?, content, salt: (!is_erased).then_some(*salt) });
        }
        (cursor.offset == records.len()).then_some(Self { first_index, records, slots })
    }

    /// The index range that a block frame's `payload` declares, without decompressing it.
    pub(crate) fn parse_index_range(payload: &[u8]) -> Option<Range<u64>> {
        let (first_index, rest) = payload.split_first_chunk()?;
        let first_index = u64::from_le_bytes(*first_index);
        Some(first_index..first_index.checked_add(u32::from_le_bytes(*rest.first_chunk()?).into())?)
    }

    /// Decodes consecutive block frames that start at `first_index` and total at most `remaining_bytes` accounted
    /// bytes.
    pub fn decode_all(frames: &[u8], mut first_index: u64, mut remaining_bytes: u64) -> Option<Vec<Self>> {
        let mut blocks = Vec::new();
        let mut offset = 0;
        while offset < frames.len() {
            let frame = Frame::parse_at(frames, offset).ok().filter(|frame| frame.has_kind(FrameKind::Block))?;
            let block = Self::decode(frame.payload).filter(|block| block.first_index == first_index)?;
            remaining_bytes = remaining_bytes.checked_sub(block.accounted_bytes())?;
            first_index = block.indexes().end;
            offset += frame.length();
            blocks.push(block);
        }
        Some(blocks)
    }

    /// The feed indexes of the block's entries.
    pub fn indexes(&self) -> Range<u64> {
        self.first_index..self.first_index + self.slots.len() as u64
    }

    pub fn accounted_bytes(&self) -> u64 {
        self.entries().map(|entry| entry.accounted_bytes()).sum()
    }

    /// The entry at the feed index `index`, which must be within [`Self::indexes`].
    #[inline]
    pub fn entry(&self, index: u64) -> Entry<'_> {
        let slot = &self.slots[(index - self.first_index) as usize];
        let bytes = |range: &Range<u32>| &self.records[range.start as usize..range.end as usize];
        let content = bytes(&slot.content);
        let hash = |offset: usize| Hash(std::array::from_fn(|byte| content[offset + byte]));
        Entry {
            header: bytes(&slot.header),
            content: match slot.salt {
                Some(salt) => Content::Present { salt, body: content },
                None => Content::Erased { commitment: hash(0), tombstone: hash(size_of::<Hash>()) },
            },
        }
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = Entry<'_>> {
        self.indexes().map(|index| self.entry(index))
    }

    /// Drops the entries outside `indexes`.
    pub fn retain_range(&mut self, indexes: &Range<u64>) {
        self.slots.truncate(indexes.end.saturating_sub(self.first_index) as usize);
        let skipped_count = self.slots.len().min(indexes.start.saturating_sub(self.first_index) as usize);
        self.slots.drain(..skipped_count);
        self.first_index += skipped_count as u64;
    }

    /// Replaces a receipt's salt and body with its commitment. Other kinds of entry cannot be erased.
    pub fn erase_body(&mut self, index: u64, tombstone: Hash) {
        let entry = self.entry(index);
        if entry.body().is_some() && entry.is_receipt() {
            let commitment = entry.compute_commitment();
            let start = self.records.len() as u32;
            self.records.extend(commitment.0.into_iter().chain(tombstone.0));
            let slot = &mut self.slots[(index - self.first_index) as usize];
            slot.content = start..start + ERASED_CONTENT_BYTES as u32;
            slot.salt = None;
        }
    }
}

/// The entries of `blocks`, in order.
pub fn collect_entries(blocks: &[Block]) -> Vec<Entry<'_>> {
    blocks.iter().flat_map(Block::entries).collect()
}
