//! Stored bytes that differ from what was written.

use std::{
    fmt,
    path::{Path, PathBuf},
};

/// Where stored bytes are corrupt, and how that was detected.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Corruption {
    pub file: PathBuf,
    /// The byte offset in `file`, or 0 if the whole file is affected.
    pub offset: u64,
    pub cause: CorruptionCause,
}

impl Corruption {
    pub(crate) fn new(file: &Path, offset: u64, cause: CorruptionCause) -> Self {
        Self { file: file.into(), offset, cause }
    }
}

impl fmt::Display for Corruption {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} is damaged at byte {}: {}", self.file.display(), self.offset, self.cause)
    }
}

/// The check that stored bytes failed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[non_exhaustive]
pub enum CorruptionCause {
    #[error("the file is missing")]
    MissingFile,
    #[error("the file is missing, though the directory holds feeds; restore it from a backup")]
    MissingSettings,
    #[error("the file cannot be parsed: {detail}")]
    Unparsable { detail: String },
    #[error("the bucket binding cannot be parsed; remove the file, then start with --bucket URL --recover")]
    UnparsableBinding,
    #[error("a read of {length} bytes passes the end of the file")]
    UnexpectedEnd { length: usize },
    #[error("a frame's checksum does not match")]
    ChecksumMismatch,
    #[error("a frame's checksum does not match, at or just after entry {index}")]
    EntryChecksumMismatch { index: u64 },
    #[error("the segment header does not match the first index {first_index} in the file name, or its own head")]
    HeaderMismatch { first_index: u64 },
    #[error("the segment table does not match the blocks, at or just after entry {index}")]
    TableMismatch { index: u64 },
    #[error("the sealed segment ends before its table")]
    MissingTable,
    #[error("a block cannot be decoded, at or just after entry {index}")]
    UndecodableBlock { index: u64 },
    #[error("entry {index} is not in the segment")]
    MissingEntry { index: u64 },
    #[error("entries {first_index} to {last_index} do not hash to their signed root")]
    RootMismatch { first_index: u64, last_index: u64 },
    #[error("the feed's key did not sign its head of size {size}")]
    InvalidHeadSignature { size: u64 },
    #[error("the segment ends at entry {end_index}, but the next segment starts at {next_index}")]
    SegmentGap { end_index: u64, next_index: u64 },
    #[error("the feed ends at {size} entries, but {acknowledged_size} were acknowledged")]
    MissingAcknowledgedEntries { size: u64, acknowledged_size: u64 },
    #[error("an earlier branch of this feed is missing")]
    MissingBranch,
    #[error("{0}; move the feed's directory out of feeds/, and a peer will send the feed again")]
    FeedDescriptor(Box<CorruptionCause>),
    #[error("a stored tree hash does not match the entries")]
    TreeHashMismatch,
    #[error("the stored tree does not lead to the signed root")]
    TreeRootMismatch,
    #[error("the index run claims {posting_count} postings, more than the file holds")]
    PostingCountTooLarge { posting_count: u64 },
    /// The stub of a segment is corrupt.
    #[error("{0}")]
    Stub(Box<Corruption>),
    #[error("the segment's object {url} is missing")]
    MissingObject { url: String },
    #[error("the segment's object {url} has been altered")]
    AlteredObject { url: String },
    #[error("the object is missing, or does not have the hash in its name")]
    ObjectDigestMismatch,
    #[error("the object holds more than the {max_bytes} bytes of entries that a segment can")]
    ObjectTooLarge { max_bytes: u64 },
}
