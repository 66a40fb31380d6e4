//! The `acknowledged` file, which records how many of a feed's entries are known to be durable.

use super::MARKER_FILE;
use crate::{
    Result,
    disk::{Dir, File},
    frame::{self, Frame, FrameKind},
};

/// Records that `size` entries are durable. It is not synced, so it may lag after a power loss, but it never leads.
pub(super) fn write_acknowledged_size(marker: &File, size: u64) -> Result<()> {
    let mut bytes = Vec::with_capacity(32);
    frame::push_end(&mut bytes, size);
    marker.write(0, &bytes)
}

/// The number of entries that the marker records as durable, or 0 if it is missing or corrupt.
pub fn read_acknowledged_size(directory: &Dir) -> Result<u64> {
    let bytes = directory.read(MARKER_FILE)?.unwrap_or_default();
    let frame = Frame::parse_at(&bytes, 0).ok().filter(|frame| frame.has_kind(FrameKind::End));
    Ok(frame.and_then(|frame| frame.payload.try_into().ok()).map_or(0, u64::from_le_bytes))
}
