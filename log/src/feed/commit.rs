//! The write path: blocks, one sync, and only then the signature.
//!
//! Signing last means that no checkpoint exists, even in memory, for entries that a crash could lose. The signed head
//! is written after the blocks and becomes durable with the next sync; if it is lost, recovery signs again.

use std::{ops::Range, sync::Arc};

use counterfoil_verify::{Hash, SigningKey, leaf::LeafHasher, merkle::Frontier};

use super::{
    CORRUPT_SUFFIX, Feed, OpenSegment,
    derived::compute_index_keys,
    marker,
    tail::{BUSY_COMMIT_COUNT, SegmentTail},
};
use crate::{
    Error, InvalidInput, Result, SignedHead,
    block::{self, Block, Entry},
    disk::Access,
    frame,
    index::{MemIndex, Run},
    segment::{self, Extent, SegmentHeader, SegmentTable},
    tree::{PendingTreeNodes, TreeFiles},
};

/// A segment is sealed at this many accounted bytes.
const SEAL_AT_BYTES: u64 = 32 << 20;
/// A segment is sealed at this many field postings.
const SEAL_AT_FIELD_POSTINGS: usize = 1 << 20;
/// Below this many accounted bytes, using a second thread for a commit costs more than it saves.
const PARALLEL_COMMIT_BYTES: u64 = 512 << 10;
/// The size of the write that tests whether a failed disk works again.
const PROBE_BYTES: usize = 64 << 10;
/// An open segment's index and tree are in memory, so it is sealed after this many maintenance rounds without a
/// commit, provided that it has `IDLE_SEAL_BYTES` accounted bytes to justify the files.
const IDLE_SEAL_ROUNDS: u32 = 120;
const IDLE_SEAL_BYTES: u64 = 1 << 20;

/// What authorizes a commit.
#[derive(Clone, Copy)]
pub enum CommitAuthority<'a> {
    /// This replica writes the feed.
    Writer(&'a SigningKey),
    /// The writer signed this head, and the signature has been verified. The frames that the entries were decoded from
    /// may accompany it, with their blocks, which saves compressing them again.
    Peer(SignedHead, Option<(&'a [u8], &'a [Block])>),
}

/// Entries that have been hashed and compressed for a commit.
struct EncodedBatch {
    tree_nodes: PendingTreeNodes,
    frames: Vec<u8>,
    blocks: Vec<EncodedBlock>,
}

struct EncodedBlock {
    first_index: u64,
    entry_count: usize,
    /// Its frame within [`EncodedBatch::frames`].
    byte_range: Range<usize>,
}

impl EncodedBatch {
    /// Encodes `entries`, and extends `frontier` with their leaves.
    fn new(frontier: &mut Frontier, entries: &[Entry], authority: CommitAuthority) -> Self {
        let first_index = frontier.size();
        let mut hasher = LeafHasher::default();
        let leaves = entries.iter().map(|entry| entry.compute_leaf_hash(&mut hasher));
        let tree_nodes = PendingTreeNodes::from_leaves(frontier, leaves);
        let mut frames = Vec::new();
        let mut blocks = Vec::new();
        if let CommitAuthority::Peer(_, Some((peer_frames, peer_blocks))) = authority {
            frames.extend_from_slice(peer_frames);
            for (block, byte_range) in peer_blocks.iter().zip(frame::iter_frame_ranges(peer_frames)) {
                let indexes = block.indexes();
                blocks.push(EncodedBlock { first_index: indexes.start, entry_count: indexes.count(), byte_range });
            }
        } else {
            block::encode_blocks(&mut frames, first_index, entries, |first_index, byte_range, block_entries| {
                blocks.push(EncodedBlock { first_index, entry_count: block_entries.len(), byte_range });
            });
        }
        Self { tree_nodes, frames, blocks }
    }
}

impl Feed {
    /// Durably appends `entries` at `first_index`, which must be the feed's size. `ids` has the id of each, or is
    /// empty.
    pub(crate) fn commit_entries(
        &self,
        first_index: u64,
        entries: &[Entry],
        ids: &[Hash],
        authority: CommitAuthority,
    ) -> Result<SignedHead> {
        let mut tail = self.tail.lock();
        let mut frontier = self.state.read().frontier.clone();
        if frontier.size() != first_index || matches!(authority, CommitAuthority::Writer(_)) && self.is_closed() {
            return Err(Error::WriteConflict { origin: self.origin.clone(), index: first_index });
        }
        let accounted_bytes: u64 = entries.iter().map(Entry::accounted_bytes).sum();
        let mut encode_batch = || EncodedBatch::new(&mut frontier, entries, authority);
        let compute_keys = || compute_index_keys(first_index, entries, ids);
        let (batch, keys) = if accounted_bytes < PARALLEL_COMMIT_BYTES {
            (encode_batch(), compute_keys())
        } else {
            rayon::join(encode_batch, compute_keys)
        };
        let EncodedBatch { tree_nodes, mut frames, blocks } = batch;
        let head = frontier.head();
        if let CommitAuthority::Peer(signed, _) = authority {
            if signed.head != head {
                return Err(
                    InvalidInput::RootMismatch { origin: self.origin.to_string(), size: signed.head.size }.into()
                );
            }
            // A peer has entries that this replica did not write here, so appending as the writer could fork the feed.
            self.close();
            self.detach_orphaned_segments(&mut tail)?;
            frames.extend(signed.encode_frame());
        }
        self.prepare_for_write(&mut tail)?;

        let offset = tail.length as usize;
        if let Err(error) = tail.write_frames(&frames) {
            tail.write_error = Some(error.clone());
            return Err(error);
        }
        tail.length += frames.len() as u64;
        tail.unsynced_head_frame.clear();
        let signed = match authority {
            CommitAuthority::Peer(signed, _) => signed,
            CommitAuthority::Writer(key) => {
                let signed = SignedHead::sign(key, head);
                tail.add_head(&signed);
                signed
            }
        };
        tail.stored_bytes = tail.stored_bytes.map(|previous_bytes| previous_bytes + tail.length - offset as u64);
        let is_complete = self.state.read().loss.as_ref().is_none_or(|loss| head.size >= loss.required_size);
        if is_complete && let Err(error) = marker::write_acknowledged_size(&tail.marker_file, head.size) {
            tail.write_error = Some(error);
        }

        let mut state = self.state.write();
        let open = &mut state.open;
        for EncodedBlock { first_index: block_start, entry_count, byte_range } in blocks {
            let block_entries = entries[(block_start - first_index) as usize..][..entry_count].iter().copied();
            let file_range = offset + byte_range.start..offset + byte_range.end;
            open.table.blocks.push(Extent::new(block_start - open.first_index, file_range, block_entries));
        }
        open.table.accounted_bytes += accounted_bytes;
        open.table.add_head(signed);
        open.tree_nodes.append(tree_nodes);
        for (index, key) in keys {
            open.mem_index.add_key(open.first_index, index, key);
        }
        state.frontier = frontier;
        state.signed = Some(signed);
        if is_complete && state.loss.is_some() {
            state.loss = None;
            drop(state);
            tracing::info!("the feed {} has all of its lost entries again", self.origin);
            // The detached copies are no longer needed, and erasure removes any that this misses.
            let _ = self.directory.remove_by_suffix(CORRUPT_SUFFIX);
        }
        Ok(signed)
    }

    /// Recovers from a failed write and seals a full segment, so that the next write can follow.
    fn prepare_for_write(&self, tail: &mut SegmentTail) -> Result<()> {
        let result = self.recover_and_seal(tail);
        tail.write_error = result.clone().err();
        result
    }

    fn recover_and_seal(&self, tail: &mut SegmentTail) -> Result<()> {
        if tail.write_error.is_some() && !tail.is_sealing {
            tail.small_commit_count = 0;
            tail.truncate_to_length()?;
            tail.rewrite_head_frame()?;
            tail.file.sync()?;
        }
        tail.is_sealing |= self.is_open_segment_full();
        if tail.is_sealing { self.seal_segment(tail) } else { Ok(()) }
    }

    fn is_open_segment_full(&self) -> bool {
        let open = &self.state.read().open;
        open.tree_nodes.stored_level(0).len() as u64 >= self.shared.segment_entries
            || open.table.accounted_bytes >= SEAL_AT_BYTES
            || open.mem_index.field_count() >= SEAL_AT_FIELD_POSTINGS
    }

    /// Seals the open segment and opens the next. Each step is idempotent, and the next segment's file is created last.
    fn seal_segment(&self, tail: &mut SegmentTail) -> Result<()> {
        let state = self.state.read();
        let index_directory = self.index_directory();
        let open = &state.open;
        let next_index = state.frontier.size();
        if tail.padded_to > 0 {
            tail.truncate_to_length()?;
        }
        tail.rewrite_head_frame()?;
        tail.file.write(tail.length, &open.table.encode_frames(tail.length))?;
        tail.file.sync()?;
        index_directory.create()?;
        let tree = TreeFiles::write(&index_directory, self.start, open.first_index, &open.tree_nodes)?;
        let run = Run::write(
            &index_directory,
            open.first_index..next_index,
            open.mem_index.to_sorted_postings().into_iter().map(Ok),
        )?;
        let header = SegmentHeader { frontier: state.frontier.clone(), signed_head: state.signed }.encode_frame();
        drop(state);
        self.directory.replace(&segment::format_file_name(next_index), &header)?;
        tail.file = Arc::new(self.directory.open(&segment::format_file_name(next_index), Access::Write)?);
        tail.length = header.len() as u64;
        tail.unsynced_head_frame = Vec::new();
        tail.is_sealing = false;

        let table = SegmentTable::default();
        let tree_nodes = PendingTreeNodes::default();
        let mem_index = MemIndex::default();
        let mut state = self.state.write();
        let sealed = std::mem::replace(
            &mut state.open,
            OpenSegment { first_index: next_index, file: tail.file.clone(), table, tree_nodes, mem_index },
        );
        state.sealed.push(sealed.first_index);
        state.tree = tree;
        state.runs.push(Arc::new(run));
        Ok(())
    }

    /// Seals the open segment, so that it can be rewritten or moved.
    pub(crate) fn seal_open_segment(&self) -> Result<()> {
        let mut tail = self.tail.lock();
        self.detach_orphaned_segments(&mut tail)?;
        self.prepare_for_write(&mut tail)?;
        tail.is_sealing = !self.state.read().open.table.blocks.is_empty();
        self.prepare_for_write(&mut tail)
    }

    /// The disk failure that currently prevents appends, if any.
    pub fn write_error(&self) -> Option<Error> {
        self.tail.lock().write_error.clone()
    }

    /// Trims the padding of a feed that is no longer busy, and seals an idle one. After a failed write, tests whether
    /// the disk accepts writes again.
    pub(super) fn maintain_tail(&self) -> Result<()> {
        let mut tail = self.tail.lock();
        tail.idle_round_count = tail.idle_round_count.saturating_add(1);
        if tail.write_error.is_some() {
            return self.probe_disk(&mut tail);
        }
        let is_idle =
            tail.idle_round_count > IDLE_SEAL_ROUNDS && self.state.read().open.table.accounted_bytes >= IDLE_SEAL_BYTES;
        if is_idle && tail.orphaned_segments.is_none() {
            tail.is_sealing = true;
            return self.prepare_for_write(&mut tail);
        }
        let small_commit_count = std::mem::take(&mut tail.small_commit_count);
        if small_commit_count > BUSY_COMMIT_COUNT { Ok(()) } else { tail.trim_padding() }
    }

    fn probe_disk(&self, tail: &mut SegmentTail) -> Result<()> {
        self.prepare_for_write(tail)?;
        // Recovery needs no new space, so only a real write shows that a full disk has been freed.
        let probe_result = tail.file.write(tail.length, &[0; PROBE_BYTES]).and_then(|()| tail.file.sync());
        let result = probe_result.and(tail.truncate_to_length());
        tail.write_error = result.clone().err();
        result
    }

    /// Makes the last signature durable.
    pub(crate) fn flush(&self) -> Result<()> {
        let mut tail = self.tail.lock();
        tail.trim_padding()?;
        if tail.unsynced_head_frame.is_empty() {
            return Ok(());
        }
        let result = tail.rewrite_head_frame().and_then(|()| tail.file.sync()).and_then(|()| tail.marker_file.sync());
        if let Err(error) = result {
            tail.write_error = Some(error.clone());
            return Err(error);
        }
        tail.unsynced_head_frame.clear();
        Ok(())
    }

    /// The total size of the feed's segments, in bytes.
    pub fn get_stored_bytes(&self) -> Result<u64> {
        let mut tail = self.tail.lock();
        if tail.stored_bytes.is_none() {
            let sizes = segment::list_segments(&self.directory)?
                .into_iter()
                .map(|first_index| segment::open_segment(&self.directory, first_index)?.size());
            tail.stored_bytes = Some(sizes.sum::<Result<u64>>()?);
        }
        Ok(tail.stored_bytes.unwrap_or_default())
    }
}
