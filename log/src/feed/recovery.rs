//! Opening a feed: reads only the newest segment, unless the index has to be rebuilt.
//!
//! The end of that segment may be an unfinished write, which is truncated. It counts as one only if it lies beyond the
//! `acknowledged` marker and also looks torn. Anything else is corruption: the files are left unchanged, and the feed
//! opens at its last valid head, closed to its writer.

use std::sync::{Arc, atomic::Ordering};

use counterfoil_verify::{SigningKey, VerifierKey};
use parking_lot::{Mutex, RwLock};

use super::{
    CORRUPT_SUFFIX, DataLoss, Feed, FeedDescriptor, FeedState, INDEX_DIRECTORY, MARKER_FILE, OpenSegment,
    SharedFeedState, cosigned,
    derived::{self, DerivedSegmentState},
    maintenance,
    marker::{read_acknowledged_size, write_acknowledged_size},
    tail::{OrphanedSegments, SegmentTail},
};
use crate::{
    Corruption, CorruptionCause, Error, Result, SignedHead,
    disk::{Access, Dir, File},
    index::{self, Run},
    segment::{self, ScanEnd, SegmentHeader, SegmentScan},
    signed_head::MAX_HEAD_FRAME_BYTES,
    tree::TreeFiles,
};

/// The newest usable segment.
struct NewestSegment {
    file: File,
    bytes: Vec<u8>,
    scan: SegmentScan,
    derived_state: DerivedSegmentState,
}

impl NewestSegment {
    fn read(file: File, bytes: Vec<u8>, first_index: u64) -> Result<Self> {
        let (scan, derived_state) = DerivedSegmentState::from_scan(first_index, |on_node, on_block| {
            segment::scan_segment(file.path(), &bytes, first_index, on_node, on_block)
        })?;
        Ok(Self { file, bytes, scan, derived_state })
    }

    /// Drops the entries after the last signed head, in memory only.
    fn truncate_to_signed_head(mut self) -> Result<Self> {
        if self.scan.valid_length == self.scan.signed_length {
            return Ok(self);
        }
        self.bytes.truncate(self.scan.signed_length as usize);
        Self::read(self.file, self.bytes, self.scan.header.frontier.size())
    }

    /// Checks that `key` signed the segment's last head.
    fn verify_last_head(&self, key: &VerifierKey) -> Result<()> {
        let Some(signed) = self.scan.last_signed_head else { return Ok(()) };
        let cause = CorruptionCause::InvalidHeadSignature { size: signed.head.size };
        signed.verify(key).map_err(|_| self.file.corruption_error(self.scan.signed_length, cause))
    }

    /// The corruption that shows that durable entries are missing, if any. `can_sign` keeps unsigned entries.
    fn find_data_loss(&self, acknowledged_size: u64, can_sign: bool) -> Option<Corruption> {
        let scan = &self.scan;
        let signed_size = scan.last_signed_head.map_or(scan.header.frontier.size(), |signed| signed.head.size);
        let size = if can_sign { scan.frontier.size() } else { signed_size };
        // A block is longer than a head, so a remnant this short can only be the signature, which can be made again.
        let mut bytes_past_head = self.bytes.iter().skip(scan.valid_length as usize + MAX_HEAD_FRAME_BYTES);
        let is_only_signature_lost =
            can_sign && scan.valid_length > scan.signed_length && bytes_past_head.all(|byte| *byte == 0);
        match &scan.end {
            ScanEnd::Corrupted(corruption) if !is_only_signature_lost => Some(corruption.clone()),
            _ if size >= acknowledged_size => None,
            ScanEnd::Corrupted(corruption) | ScanEnd::Torn(corruption) => Some(corruption.clone()),
            ScanEnd::Open | ScanEnd::Sealed => {
                let cause = CorruptionCause::MissingAcknowledgedEntries { size, acknowledged_size };
                Some(Corruption::new(self.file.path(), scan.valid_length, cause))
            }
        }
    }
}

impl Feed {
    /// Opens the feed in `directory`, recovering from any crash. `signer` is given for the feed that this replica was
    /// writing.
    pub(crate) fn open(
        shared: &Arc<SharedFeedState>,
        directory: Dir,
        descriptor: FeedDescriptor,
        parent: Option<Arc<Feed>>,
        signer: Option<&SigningKey>,
    ) -> Result<Self> {
        let start = descriptor.start_index();
        let index_directory = directory.child(INDEX_DIRECTORY);
        let build_first_header = || {
            let frontier = parent.as_ref().map(|parent| parent.compute_frontier(start)).transpose()?;
            Ok::<_, Error>(SegmentHeader { frontier: frontier.unwrap_or_default(), signed_head: None })
        };
        let marker = directory.open(MARKER_FILE, Access::Write)?;
        // A rename that a crash interrupted may be visible without being durable, so it is synced before anything
        // depends on it.
        directory.sync()?;
        directory.remove_staged_files()?;
        index_directory.remove_staged_files()?;
        let mut required_size = read_acknowledged_size(&directory)?;
        let mut segments = segment::list_segments(&directory)?;
        if segments.is_empty() {
            directory.replace(&segment::format_file_name(start), &build_first_header()?.encode_frame())?;
        }
        if segments.first() != Some(&start) {
            segments.insert(0, start);
        }

        let RestoredIndex { tree, runs, mut corruption } = restore_index(&directory, &segments)?;
        let first_index = runs.last().map_or(start, |run| run.span.end);
        let sealed: Vec<_> = segments.iter().copied().filter(|other| *other < first_index).collect();
        let file = directory.open(&segment::format_file_name(first_index), Access::Write)?;
        let bytes = file.read_all()?;
        let length = bytes.len();
        let mut newest = match NewestSegment::read(file, bytes, first_index) {
            Err(Error::Corrupted(header_corruption)) => {
                let header = match sealed.last().map(|previous| compute_next_header(&directory, *previous)) {
                    // The previous segment is corrupt too. Without the index, the feed opens before the first corrupt
                    // one.
                    Some(Err(Error::Corrupted(_))) => {
                        index::remove_stale_runs(&index_directory, &[])?;
                        return Self::open(shared, directory, descriptor, parent, signer);
                    }
                    Some(header) => header?,
                    None => build_first_header()?,
                };
                // A last segment that is only a header has lost no entries, so no peer would ever repair it.
                if length == header.encode_frame().len() && segments.last() == Some(&first_index) {
                    directory.replace(&segment::format_file_name(first_index), &header.encode_frame())?;
                } else {
                    corruption = corruption.or(Some(header_corruption));
                }
                NewestSegment::read(
                    directory.open(&segment::format_file_name(first_index), Access::Write)?,
                    header.encode_frame(),
                    first_index,
                )?
            }
            other => other?,
        };
        newest.verify_last_head(&descriptor.key)?;
        let corruption = corruption.or_else(|| newest.find_data_loss(required_size, signer.is_some()));
        if corruption.is_some() || signer.is_none() {
            newest = newest.truncate_to_signed_head()?;
        }

        let NewestSegment { file, mut bytes, scan, derived_state: DerivedSegmentState { tree_nodes, mem_index } } =
            newest;
        let SegmentScan {
            frontier, mut table, valid_length: length, last_signed_head: mut signed, signed_length, ..
        } = scan;
        let file = Arc::new(file);
        let mut tail = SegmentTail {
            file: file.clone(),
            marker_file: marker,
            length,
            padded_to: 0,
            small_commit_count: 0,
            idle_round_count: 0,
            unsynced_head_frame: Vec::new(),
            write_error: None,
            is_sealing: false,
            orphaned_segments: None,
            stored_bytes: None,
        };
        bytes.truncate(length as usize);
        if let Some(corruption) = &corruption {
            tracing::error!("{corruption}");
            required_size = required_size.max(frontier.size() + 1).max(segments[segments.len() - 1]);
            let first_indexes = segments.iter().rev().copied().filter(|other| *other >= first_index).collect();
            tail.orphaned_segments = Some(OrphanedSegments { first_indexes, valid_bytes: bytes });
        } else {
            // After a failed sync, the page cache can show bytes that never reached the disk, so they are written
            // again.
            let rewrite_offset = table
                .find_extent(required_size.saturating_sub(first_index + 1))
                .map_or(length, |(extent, _)| extent.offset());
            file.truncate(length)?;
            file.write(rewrite_offset, &bytes[rewrite_offset as usize..])?;
            file.sync()?;
            if let Some(key) = signer.filter(|_| length > signed_length) {
                let new_head = SignedHead::sign(key, frontier.head());
                table.add_head(new_head);
                tail.add_head(&new_head);
                signed = Some(new_head);
            }
            if frontier.size() > required_size
                && let Err(error) = write_acknowledged_size(&tail.marker_file, frontier.size())
            {
                tail.write_error = Some(error);
            }
        }

        let open = OpenSegment { first_index, file, table, tree_nodes, mem_index };
        let feed = Self {
            shared: shared.clone(),
            instance_id: shared.next_instance_id.fetch_add(1, Ordering::Relaxed),
            origin: descriptor.key.name().into(),
            key: descriptor.key,
            parent,
            start,
            closed: corruption.is_some().into(),
            maintenance: Mutex::new(maintenance::MaintenanceProgress::load(&directory, sealed.len())),
            tail: Mutex::new(tail),
            cosigned: Mutex::default(),
            tombstones: RwLock::default(),
            corruptions: Mutex::default(),
            state: RwLock::new(FeedState {
                frontier,
                signed,
                sealed,
                tree,
                runs,
                open,
                loss: corruption.map(|corruption| DataLoss { required_size, corruption }),
            }),
            directory,
        };
        *feed.cosigned.lock() = cosigned::CosignatureStore::load(&feed);
        Ok(feed)
    }

    /// Renames the corrupt end of the feed with [`CORRUPT_SUFFIX`], and leaves its valid prefix ready to be extended.
    pub(super) fn detach_orphaned_segments(&self, tail: &mut SegmentTail) -> Result<()> {
        let Some(OrphanedSegments { first_indexes, valid_bytes }) = &tail.orphaned_segments else { return Ok(()) };
        let state = self.state.read();
        let open_name = segment::format_file_name(state.open.first_index);
        let required_size = state.loss.as_ref().map_or(0, |loss| loss.required_size);
        drop(state);
        write_acknowledged_size(&tail.marker_file, required_size)?;
        tail.marker_file.sync()?;
        for name in first_indexes.iter().copied().map(segment::format_file_name).filter(|name| *name != open_name) {
            crate::disk::ignore_not_found(self.directory.rename(&name, &format!("{name}{CORRUPT_SUFFIX}")))?;
        }
        // The open segment is copied and not renamed, so that no crash can leave its valid prefix without a name.
        let corrupt_bytes = match self.directory.read(&open_name) {
            // The segment is in the bucket, and stays there until its entries are restored.
            Err(Error::Corrupted(_)) => None,
            other => other?,
        };
        if let Some(corrupt_bytes) = corrupt_bytes.filter(|bytes| bytes != valid_bytes) {
            self.directory.replace(&format!("{open_name}{CORRUPT_SUFFIX}"), &corrupt_bytes)?;
        }
        self.directory.replace(&open_name, valid_bytes)?;
        tail.file = Arc::new(self.directory.open(&open_name, Access::Write)?);
        tail.orphaned_segments = None;
        self.state.write().open.file = tail.file.clone();
        Ok(())
    }

    /// Discards lost entries. The corrupt files are kept under other names, and the feed stays closed.
    pub(crate) fn accept_loss(&self) -> Result<()> {
        let mut tail = self.tail.lock();
        if self.data_loss().is_some() {
            self.detach_orphaned_segments(&mut tail)?;
            write_acknowledged_size(&tail.marker_file, self.size())?;
            tail.marker_file.sync()?;
            self.state.write().loss = None;
        }
        Ok(())
    }
}

/// The header that the segment after the one starting at `previous` should have.
fn compute_next_header(directory: &Dir, previous: u64) -> Result<SegmentHeader> {
    let SegmentScan { frontier, last_signed_head: signed, .. } =
        segment::scan_sealed_file(directory, previous, |_, _| {}, |_| Ok(()))?;
    Ok(SegmentHeader { signed_head: signed.filter(|signed| signed.head == frontier.head()), frontier })
}

struct RestoredIndex {
    tree: TreeFiles,
    runs: Vec<Arc<Run>>,
    /// What stopped the rebuild before the last sealed segment.
    corruption: Option<Corruption>,
}

/// Opens the tree and the index of the sealed `segments`, and rebuilds what is missing up to the first corrupt one.
fn restore_index(directory: &Dir, segments: &[u64]) -> Result<RestoredIndex> {
    let index_directory = directory.child(INDEX_DIRECTORY);
    let start = segments[0];
    let mut runs = index::open_covering_runs(&index_directory, start..segments[segments.len() - 1])?;
    // The runs must end where a segment starts.
    let aligned_count =
        runs.iter().rposition(|run| segments.binary_search(&run.span.end).is_ok()).map_or(0, |last| last + 1);
    runs.truncate(aligned_count);
    let covered_size = runs.last().map_or(start, |run| run.span.end);
    let (mut tree, covered_size) = match TreeFiles::open(&index_directory, start, covered_size)? {
        Some(tree) => (tree, covered_size),
        None => (TreeFiles::empty(start), start),
    };
    runs.retain(|run| run.span.end <= covered_size);
    index::remove_stale_runs(&index_directory, &runs)?;
    for [first_index, end] in segments.array_windows().filter(|[first_index, _]| *first_index >= covered_size) {
        match derived::index_segment(directory, start, *first_index..*end) {
            Ok((extended_tree, run)) => {
                tree = extended_tree;
                runs.push(Arc::new(run));
            }
            Err(Error::Corrupted(corruption)) => return Ok(RestoredIndex { tree, runs, corruption: Some(corruption) }),
            Err(other) => return Err(other),
        }
    }
    Ok(RestoredIndex { tree, runs, corruption: None })
}
