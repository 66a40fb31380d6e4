//! One immutable, sorted file of postings.
//!
//! ```text
//! page… | each page's first posting | Bloom filter of the exact keys | end (how many postings)
//! ```
//!
//! Opening a run reads nothing. The two parts after the pages are loaded when they are first needed.

use std::{ops::Range, sync::OnceLock};

use super::{IndexKey, Posting, SortedStream, bloom::BloomFilter};
use crate::{
    CorruptionCause, Result,
    disk::{Access, Dir, File},
    frame::{self, Frame, FrameKind, HEADER_BYTES},
};

const EXTENSION: &str = ".v1.index";
const POSTING_BYTES: u64 = size_of::<Posting>() as u64;
const PAGE_POSTINGS: u64 = 128;
const PAGE_BYTES: u64 = HEADER_BYTES as u64 + PAGE_POSTINGS * POSTING_BYTES;
const PAGES_PER_READ: u64 = 64;
const WRITE_BUFFER_BYTES: usize = 1 << 20;

/// An open run file.
pub struct Run {
    /// The indexes of the entries that the run covers.
    pub span: Range<u64>,
    file: File,
    posting_count: OnceLock<u64>,
    /// The first posting of each page.
    fences: OnceLock<Vec<Posting>>,
    bloom: OnceLock<BloomFilter>,
}

fn format_file_name(span: &Range<u64>) -> String {
    format!("{:016}-{:016}{EXTENSION}", span.start, span.end)
}

fn decode_postings(bytes: &[u8]) -> impl Iterator<Item = Posting> {
    bytes.as_chunks().0.iter().map(|bytes| Posting(u64::from_le_bytes(*bytes)))
}

fn push_postings(out: &mut Vec<u8>, kind: FrameKind, postings: &[Posting]) {
    frame::push_frame(out, kind, |out| out.extend(postings.iter().flat_map(|posting| posting.0.to_le_bytes())));
}

fn get_or_load<T>(cell: &OnceLock<T>, read: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(loaded) => Ok(loaded),
        None => read().map(|value| cell.get_or_init(|| value)),
    }
}

impl Run {
    pub fn parse_span(name: &str) -> Option<Range<u64>> {
        let (start, end) = name.strip_suffix(EXTENSION)?.split_once('-')?;
        Some(start.parse().ok()?..end.parse().ok()?).filter(|span| !span.is_empty())
    }

    pub fn open(directory: &Dir, span: Range<u64>) -> Result<Self> {
        let file = directory.open(&format_file_name(&span), Access::Read)?;
        Ok(Self { span, file, posting_count: OnceLock::new(), fences: OnceLock::new(), bloom: OnceLock::new() })
    }

    /// Durably writes sorted postings, in place of any run with the same span.
    pub fn write(
        directory: &Dir,
        span: Range<u64>,
        sorted_postings: impl Iterator<Item = Result<Posting>>,
    ) -> Result<Self> {
        directory.stage_file(&format_file_name(&span), |file| {
            let mut bloom = BloomFilter::with_capacity(span.end - span.start);
            let mut fences = Vec::new();
            let mut page = Vec::new();
            let mut out = Vec::new();
            let mut written_bytes = 0;
            let mut posting_count = 0;
            let mut sorted_postings = sorted_postings.peekable();
            while let Some(posting) = sorted_postings.next().transpose()? {
                if posting.key().is_exact() {
                    bloom.insert(posting.key());
                }
                page.push(posting);
                posting_count += 1;
                if page.len() as u64 == PAGE_POSTINGS || sorted_postings.peek().is_none() {
                    fences.push(page[0]);
                    push_postings(&mut out, FrameKind::Page, &page);
                    page.clear();
                }
                if out.len() >= WRITE_BUFFER_BYTES {
                    file.write(written_bytes, &out)?;
                    written_bytes += out.len() as u64;
                    out.clear();
                }
            }
            push_postings(&mut out, FrameKind::Table, &fences);
            frame::push_frame(&mut out, FrameKind::Value, |out| out.extend_from_slice(bloom.as_bytes()));
            frame::push_end(&mut out, posting_count);
            file.write(written_bytes, &out)
        })?;
        directory.publish_file(&format_file_name(&span))?;
        Self::open(directory, span)
    }

    pub fn remove(&self, directory: &Dir) -> Result<()> {
        directory.remove(&format_file_name(&self.span))
    }

    fn get_posting_count(&self) -> Result<u64> {
        let read_count = || {
            let (posting_count, offset) = frame::read_end(&self.file)?;
            if posting_count > offset / POSTING_BYTES {
                return Err(self
                    .file
                    .corruption_error(offset, CorruptionCause::PostingCountTooLarge { posting_count }));
            }
            Ok(posting_count)
        };
        get_or_load(&self.posting_count, read_count).copied()
    }

    /// The byte range of the fences. The pages end at its start, and the Bloom filter starts at its end.
    fn locate_fences(&self) -> Result<Range<u64>> {
        let posting_count = self.get_posting_count()?;
        let page_count = posting_count.div_ceil(PAGE_POSTINGS);
        let start = page_count * HEADER_BYTES as u64 + posting_count * POSTING_BYTES;
        Ok(start..start + HEADER_BYTES as u64 + page_count * POSTING_BYTES)
    }

    fn read_fences(&self) -> Result<Vec<Posting>> {
        let Range { start, end } = self.locate_fences()?;
        frame::read_frame(&self.file, FrameKind::Table, start, end - start, |frame| {
            Some(decode_postings(frame.payload).collect())
        })
    }

    fn read_bloom(&self) -> Result<BloomFilter> {
        let length = HEADER_BYTES as u64 + BloomFilter::byte_length(self.span.end - self.span.start);
        frame::read_frame(&self.file, FrameKind::Value, self.locate_fences()?.end, length, |frame| {
            Some(BloomFilter::from_bytes(frame.payload))
        })
    }

    fn read_pages(&self, pages: Range<u64>) -> Result<Vec<Posting>> {
        let start = pages.start * PAGE_BYTES;
        let end = self.locate_fences()?.start.min(pages.end * PAGE_BYTES);
        let bytes = self.file.read(start.min(end), end.saturating_sub(start) as usize)?;
        let mut found = Vec::with_capacity(bytes.len() / POSTING_BYTES as usize);
        for offset in (0..bytes.len()).step_by(PAGE_BYTES as usize) {
            let checksum_error =
                |_| self.file.corruption_error(start + offset as u64, CorruptionCause::ChecksumMismatch);
            found.extend(decode_postings(Frame::parse_at(&bytes, offset).map_err(checksum_error)?.payload));
        }
        Ok(found)
    }

    /// Appends the indexes recorded under `key` to `found`, in order.
    #[inline]
    pub fn find_indexes(&self, key: IndexKey, found: &mut Vec<u64>) -> Result<()> {
        if key == IndexKey::METADATA {
            for posting in self
                .iter_postings(1)
                .take_while(|posting| posting.as_ref().map_or(true, |posting| posting.key() == key))
            {
                found.push(self.span.start + posting?.offset());
            }
        } else if !key.is_exact() || get_or_load(&self.bloom, || self.read_bloom())?.may_contain(key) {
            let fences = get_or_load(&self.fences, || self.read_fences())?;
            let first_fence = fences.partition_point(|fence| fence.key() < key);
            let end = first_fence + fences[first_fence..].iter().take_while(|fence| fence.key() == key).count();
            let postings = self.read_pages(first_fence.saturating_sub(1) as u64..end as u64)?;
            let matching = postings.iter().filter(|posting| posting.key() == key);
            found.extend(matching.map(|posting| self.span.start + posting.offset()));
        }
        Ok(())
    }

    fn iter_postings(&self, pages_per_read: u64) -> impl Iterator<Item = Result<Posting>> {
        let mut page = 0;
        let mut buffer = Vec::new().into_iter();
        std::iter::from_fn(move || {
            if buffer.as_slice().is_empty() {
                match self.read_pages(page..page + pages_per_read) {
                    Ok(postings) => buffer = postings.into_iter(),
                    Err(error) => return Some(Err(error)),
                }
                page += pages_per_read;
            }
            buffer.next().map(Ok)
        })
    }

    /// Every key in order, with its entry's index.
    pub fn stream_postings(&self) -> SortedStream<'_> {
        let postings = self.iter_postings(PAGES_PER_READ);
        Box::new(postings.map(|posting| posting.map(|posting| (posting.key(), self.span.start + posting.offset()))))
    }

    /// Checks every checksum.
    pub fn verify_checksums(&self) -> Result<()> {
        frame::read_end(&self.file)?;
        self.read_fences()?;
        self.read_bloom()?;
        let pages_length = self.locate_fences()?.start;
        let mut starts = (0..pages_length.div_ceil(PAGE_BYTES)).step_by(PAGES_PER_READ as usize);
        starts.try_for_each(|page| self.read_pages(page..page + PAGES_PER_READ).map(drop))
    }
}
