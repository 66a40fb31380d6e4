//! Deriving tree nodes and index keys from a segment's entries.

use std::ops::Range;

use counterfoil_verify::Hash;

use crate::{
    CorruptionCause, Error, Result,
    block::{Block, Entry, LeafHeaderReader},
    disk::Dir,
    index::{IndexKey, MemIndex, Run, keys},
    segment::{self, SegmentScan},
    tree::{PendingTreeNodes, TreeFiles},
};

/// The keys of `entries`, which start at `first_index`, each after its entry's index. `ids` has the id of each entry,
/// or is empty.
pub(super) fn compute_index_keys(first_index: u64, entries: &[Entry], ids: &[Hash]) -> Vec<(u64, IndexKey)> {
    let mut index_keys = Vec::with_capacity(entries.len() * 16);
    let mut header_reader = LeafHeaderReader::default();
    for (position, entry) in entries.iter().enumerate() {
        if let Some((header, body)) = header_reader.read(entry).zip(entry.body()) {
            keys::visit_entry_keys(header, body, ids.get(position).copied(), |key| {
                index_keys.push((first_index + position as u64, key))
            });
        }
    }
    index_keys
}

/// The tree nodes and the index keys of one segment.
#[derive(Default)]
pub struct DerivedSegmentState {
    pub tree_nodes: PendingTreeNodes,
    pub mem_index: MemIndex,
}

impl DerivedSegmentState {
    /// Derives the state while `scan` reads the segment that starts at `first_index`.
    pub fn from_scan(
        first_index: u64,
        scan: impl FnOnce(&mut dyn FnMut(u32, Hash), &mut dyn FnMut(Block) -> Result<()>) -> Result<SegmentScan>,
    ) -> Result<(SegmentScan, Self)> {
        let Self { mut tree_nodes, mut mem_index } = Self::default();
        let scan = scan(&mut |level, hash| tree_nodes.add_node(level, hash), &mut |block| {
            add_index_keys(&mut mem_index, first_index, &block);
            Ok(())
        })?;
        Ok((scan, Self { tree_nodes, mem_index }))
    }
}

/// Adds the keys of `block` to the index of the segment that starts at `first_index`.
pub(super) fn add_index_keys(mem_index: &mut MemIndex, first_index: u64, block: &Block) {
    let keys = compute_index_keys(block.indexes().start, &block.entries().collect::<Vec<_>>(), &[]);
    for (index, key) in keys {
        mem_index.add_key(first_index, index, key);
    }
}

/// Writes the tree and the run of the sealed segment that holds `span`, in a branch that begins at `start`.
pub(super) fn index_segment(directory: &Dir, start: u64, span: Range<u64>) -> Result<(TreeFiles, Run)> {
    let (scan, derived_state) = DerivedSegmentState::from_scan(span.start, |on_node, on_block| {
        segment::scan_sealed_file(directory, span.start, on_node, on_block)
    })?;
    require_span_end(directory, &span, &scan)?;
    let index_directory = directory.child(super::INDEX_DIRECTORY);
    index_directory.create()?;
    let tree = TreeFiles::write(&index_directory, start, span.start, &derived_state.tree_nodes)?;
    Ok((tree, Run::write(&index_directory, span, derived_state.mem_index.to_sorted_postings().into_iter().map(Ok))?))
}

/// Checks that `scan` ended exactly at the end of `span`.
pub(super) fn require_span_end(directory: &Dir, span: &Range<u64>, scan: &SegmentScan) -> Result<()> {
    if scan.frontier.size() == span.end {
        return Ok(());
    }
    let cause = CorruptionCause::SegmentGap { end_index: scan.frontier.size(), next_index: span.end };
    Err(Error::corrupted(&directory.path().join(segment::format_file_name(span.start)), scan.valid_length, cause))
}
