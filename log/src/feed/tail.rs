//! The write position in a feed's open segment.

use std::sync::Arc;

use crate::{Error, Result, SignedHead, disk::File, signed_head::MAX_HEAD_FRAME_BYTES};

/// A sync that does not extend the file takes half as long, so a busy feed writes this many zeros ahead.
const PADDING_BYTES: usize = 256 << 10;

/// A commit of fewer bytes is small.
const SMALL_COMMIT_BYTES: usize = PADDING_BYTES / 16;
/// A feed is busy once it has had more small commits than this since the last maintenance round.
pub const BUSY_COMMIT_COUNT: u32 = 32;

/// The end of the open segment, where the next commit is written.
pub(super) struct SegmentTail {
    pub file: Arc<File>,
    pub marker_file: File,
    /// The length of the valid bytes, including `unsynced_head_frame`.
    pub length: u64,
    /// The offset at which the zero padding ends, if that is past `length`.
    pub padded_to: u64,
    pub small_commit_count: u32,
    /// The number of maintenance rounds since the last commit.
    pub idle_round_count: u32,
    /// The last head's frame, which may not be durable yet.
    pub unsynced_head_frame: Vec<u8>,
    /// Set by a failed write or sync. Nothing past the last successful sync can then be trusted, even in the page
    /// cache.
    pub write_error: Option<Error>,
    /// Set once sealing has begun. The next segment may exist by then, so sealing must finish before any other write.
    pub is_sealing: bool,
    /// Set while corruption cuts off the end of the feed. The segments are detached once a peer sends their entries.
    pub orphaned_segments: Option<OrphanedSegments>,
    /// The total size of the feed's segments, computed on first use.
    pub stored_bytes: Option<u64>,
}

/// The segments from the first corrupt one onward.
pub(super) struct OrphanedSegments {
    /// Their first indexes, newest first, so that the open segment is last.
    pub first_indexes: Vec<u64>,
    /// The valid prefix of the open segment.
    pub valid_bytes: Vec<u8>,
}

impl SegmentTail {
    /// Writes a head for blocks that are already durable. A failure sets `write_error`, and does not undo the commit.
    pub fn add_head(&mut self, signed: &SignedHead) {
        self.unsynced_head_frame = signed.encode_frame();
        self.write_error = self.file.write(self.length, &self.unsynced_head_frame).err();
        self.length += self.unsynced_head_frame.len() as u64;
    }

    /// Durably writes `frames` at `length`, which the caller then advances.
    pub fn write_frames(&mut self, frames: &[u8]) -> Result<()> {
        let end = self.length + frames.len() as u64;
        let is_small = frames.len() < SMALL_COMMIT_BYTES;
        self.small_commit_count = self.small_commit_count.saturating_add(is_small.into());
        self.idle_round_count = 0;
        self.file.write(self.length, frames)?;
        if is_small && self.small_commit_count > BUSY_COMMIT_COUNT && end + MAX_HEAD_FRAME_BYTES as u64 > self.padded_to
        {
            self.padded_to = end + PADDING_BYTES as u64;
            self.file.write(end, &vec![0; PADDING_BYTES])?;
        }
        self.file.sync()
    }

    /// Truncates the file to its valid bytes.
    pub fn truncate_to_length(&mut self) -> Result<()> {
        // If the last head was never written, extending the file to `length` would make half of it look like
        // corruption.
        self.file.truncate(self.length.min(self.file.size()?))?;
        self.padded_to = 0;
        Ok(())
    }

    /// Removes the zero padding, unless the last write failed.
    pub fn trim_padding(&mut self) -> Result<()> {
        if self.padded_to > self.length && self.write_error.is_none() { self.truncate_to_length() } else { Ok(()) }
    }

    /// Writes the last head's frame again, in case a failed sync dropped it.
    pub fn rewrite_head_frame(&self) -> Result<()> {
        self.file.write(self.length - self.unsynced_head_frame.len() as u64, &self.unsynced_head_frame)
    }
}
