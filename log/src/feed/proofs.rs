//! Proofs and tiles. The stored tree has no checksums: whatever is read from it is checked against the signed root.

use std::ops::Range;

use counterfoil_verify::{
    Hash, Head,
    merkle::{self, Frontier, NodeReader},
    tile::{self, Tile},
};

use super::Feed;
use crate::{
    CorruptionCause, Error, InvalidInput, Result,
    tree::{self, LEVEL_STRIDE, STORED_LEVEL_COUNT},
};

/// The number of hashes at one stored level under each hash at the next.
const GROUP_WIDTH: u64 = 1 << LEVEL_STRIDE;

/// Reads the nodes of a feed's tree from `base_level` up, as a tree of their own.
struct TreeReader<'a> {
    feed: &'a Feed,
    frontier: Frontier,
    base_level: u32,
    /// For each stored level, the number and the hashes of the group that was last read.
    groups: [(u64, Vec<Hash>); STORED_LEVEL_COUNT],
}

impl NodeReader for TreeReader<'_> {
    type Error = Error;

    fn read_node(&mut self, level: u32, index: u64) -> Result<Hash> {
        let level = level + self.base_level;
        if let Some(peak) = self.frontier.get_peak(level, index) {
            return Ok(peak);
        }
        let stored_level = (level / LEVEL_STRIDE) as usize;
        let first_position = index << (level % LEVEL_STRIDE);
        let width = 1 << (level % LEVEL_STRIDE);
        let (group, hashes) = &mut self.groups[stored_level];
        if *group != first_position / GROUP_WIDTH || hashes.is_empty() {
            *group = first_position / GROUP_WIDTH;
            hashes.clear();
            let end = tree::count_level_hashes(stored_level, self.frontier.size()).min((*group + 1) * GROUP_WIDTH);
            self.feed.read_hashes(stored_level, *group * GROUP_WIDTH..end, hashes)?;
        }
        let descendants = hashes.get((first_position % GROUP_WIDTH) as usize..).and_then(|hashes| hashes.get(..width));
        let out_of_range =
            || InvalidInput::NodeOutOfRange { origin: self.feed.origin.to_string(), level, index }.into();
        descendants.map(merkle::compute_root).ok_or_else(out_of_range)
    }
}

impl Feed {
    fn create_tree_reader(&self) -> TreeReader<'_> {
        TreeReader {
            feed: self,
            frontier: self.state.read().frontier.clone(),
            base_level: 0,
            groups: Default::default(),
        }
    }

    /// Appends the hashes at `positions` of `stored_level` to `out`: from the parent, the files, then memory.
    fn read_hashes(&self, stored_level: usize, positions: Range<u64>, out: &mut Vec<Hash>) -> Result<()> {
        let clamp_positions = |from: u64, to: u64| positions.start.clamp(from, to)..positions.end.clamp(from, to);
        let own_start = tree::count_level_hashes(stored_level, self.start);
        if let Some(parent) = self.parent.as_ref().filter(|_| positions.start < own_start) {
            parent.read_hashes(stored_level, clamp_positions(0, own_start), out)?;
        }
        let state = self.state.read();
        let memory_start = tree::count_level_hashes(stored_level, state.open.first_index);
        let memory_hashes = state.open.tree_nodes.stored_level(stored_level);
        self.record_corruption(state.tree.read_hashes(stored_level, clamp_positions(own_start, memory_start), out))?;
        let memory_positions = clamp_positions(memory_start, memory_start + memory_hashes.len() as u64);
        out.extend_from_slice(
            &memory_hashes
                [(memory_positions.start - memory_start) as usize..(memory_positions.end - memory_start) as usize],
        );
        Ok(())
    }

    /// Records that the stored tree is corrupt, unless a proof built from it `is_valid`.
    fn require_valid_tree(&self, is_valid: bool) -> Result<()> {
        if is_valid {
            return Ok(());
        }
        // The wrong hash may be in a parent branch, which must then rebuild its tree too.
        if let Some(parent) = &self.parent {
            let _ = parent.require_valid_tree(false);
        }
        self.record_corruption(Err(Error::corrupted(
            self.index_directory().path(),
            0,
            CorruptionCause::TreeRootMismatch,
        )))
    }

    /// The frontier of the first `size` entries.
    pub(crate) fn compute_frontier(&self, size: u64) -> Result<Frontier> {
        let mut tree = self.create_tree_reader();
        if size == tree.frontier.size() {
            return Ok(tree.frontier);
        }
        if size > tree.frontier.size() {
            return Err(InvalidInput::SizeOutOfRange { origin: self.origin.to_string(), size }.into());
        }
        let frontier = Frontier::from_nodes(&mut tree, size)?;
        let current = tree.frontier.head();
        let proof = merkle::prove_consistency(&mut tree, size, current.size)?;
        self.require_valid_tree(merkle::verify_extension(&frontier.head(), &current, &proof).is_ok())?;
        Ok(frontier)
    }

    /// The head that the feed had at `size` entries.
    pub fn compute_head(&self, size: u64) -> Result<Head> {
        Ok(self.compute_frontier(size)?.head())
    }

    /// Whether `head` is this feed's, now or at an earlier size.
    pub fn contains_head(&self, head: &Head) -> Result<bool> {
        let current = self.head();
        Ok(*head == current || head.size < current.size && self.compute_head(head.size)? == *head)
    }

    /// The inclusion path from `leaf` at `index` to `head`, which the feed must contain.
    pub fn prove_inclusion(&self, leaf: Hash, index: u64, head: &Head) -> Result<Vec<Hash>> {
        let path = merkle::prove_inclusion(&mut self.create_tree_reader(), index, head.size)?;
        self.require_valid_tree(merkle::verify_inclusion(leaf, index, head, &path).is_ok())?;
        Ok(path)
    }

    /// The proof that `head`, which the feed must contain, extends the first `old_size` entries.
    pub fn prove_consistency(&self, old_size: u64, head: &Head) -> Result<Vec<Hash>> {
        let proof = merkle::prove_consistency(&mut self.create_tree_reader(), old_size, head.size)?;
        self.require_valid_tree(merkle::verify_extension(&self.compute_head(old_size)?, head, &proof).is_ok())?;
        Ok(proof)
    }

    /// The nodes at `positions` of the tree `level`, which must be a stored one, verified against the signed root.
    pub(crate) fn read_verified_hashes(&self, level: u32, positions: Range<u64>) -> Result<Vec<Hash>> {
        let expected = self.compute_head(positions.end << level)?.root;
        let mut hashes = Vec::new();
        self.read_hashes((level / LEVEL_STRIDE) as usize, positions.clone(), &mut hashes)?;
        let mut frontier =
            Frontier::from_nodes(&mut TreeReader { base_level: level, ..self.create_tree_reader() }, positions.start)?;
        for hash in &hashes {
            frontier.push(*hash);
        }
        self.require_valid_tree(frontier.head().root == expected)?;
        Ok(hashes)
    }

    /// Reads a C2SP tile or entry bundle of any width, or returns `None` if the feed is too short to fill it.
    pub fn read_tile(&self, tile: Tile) -> Result<Option<Vec<u8>>> {
        if !tile.is_within_tree(self.size()) {
            return Ok(None);
        }
        if let Some(level) = tile.level {
            let hashes = self.read_verified_hashes(level * tile::HEIGHT, tile.index_range())?;
            return Ok(Some(hashes.iter().flat_map(|hash| hash.0).collect()));
        }
        let mut bundle = Vec::new();
        for block in self.read_blocks(tile.index_range()) {
            block?.entries().try_for_each(|entry| tile::push_entry(&mut bundle, &entry.encode_leaf()))?;
        }
        Ok(Some(bundle))
    }
}
