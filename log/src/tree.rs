//! The stored Merkle tree: every fourth level, so that a proof reads one group of 16 hashes for each four levels.
//!
//! It is derived from the segments. The hashes of sealed segments are in files; the rest are in memory.

use std::ops::Range;

use counterfoil_verify::{Hash, merkle::Frontier};

use crate::{
    CorruptionCause, Result,
    disk::{Access, Dir, File, ignore_not_found},
};

/// The distance between stored levels. Stored level `n` is level `n * LEVEL_STRIDE` of the tree.
pub const LEVEL_STRIDE: u32 = 4;
pub const STORED_LEVEL_COUNT: usize = (u64::BITS / LEVEL_STRIDE) as usize;

const HASH_BYTES: u64 = size_of::<Hash>() as u64;

fn format_file_name(stored_level: usize) -> String {
    format!("tree-level-{}", stored_level as u32 * LEVEL_STRIDE)
}

/// The number of hashes at `stored_level` in a tree of `size` leaves.
pub fn count_level_hashes(stored_level: usize, size: u64) -> u64 {
    size >> (stored_level as u32 * LEVEL_STRIDE)
}

/// Hashes that have not been written to the files, by stored level.
#[derive(Default, Clone, PartialEq, Eq)]
pub struct PendingTreeNodes([Vec<Hash>; STORED_LEVEL_COUNT]);

impl PendingTreeNodes {
    /// Keeps `hash` if its tree `level` is a stored one.
    #[inline]
    pub fn add_node(&mut self, level: u32, hash: Hash) {
        if level.is_multiple_of(LEVEL_STRIDE) {
            self.0[(level / LEVEL_STRIDE) as usize].push(hash);
        }
    }

    /// Extends `frontier` by some leaves, and returns the hashes that this adds.
    pub fn from_leaves(frontier: &mut Frontier, leaves: impl Iterator<Item = Hash>) -> Self {
        let mut nodes = Self::default();
        for leaf in leaves {
            frontier.push_with_callback(leaf, |level, hash| nodes.add_node(level, hash));
        }
        nodes
    }

    pub fn append(&mut self, other: Self) {
        for (hashes, added_hashes) in self.0.iter_mut().zip(other.0) {
            hashes.extend(added_hashes);
        }
    }

    pub fn stored_level(&self, stored_level: usize) -> &[Hash] {
        &self.0[stored_level]
    }
}

/// The files of a tree whose first own leaf is `start`, which is 0 except in a branch.
pub struct TreeFiles {
    files: Vec<File>,
    start: u64,
}

impl TreeFiles {
    /// Opens the files for the leaves `start..end`, or returns `None` if one is missing or too short.
    pub fn open(directory: &Dir, start: u64, end: u64) -> Result<Option<Self>> {
        let mut files = Vec::new();
        for stored_level in iter_populated_levels(start, end) {
            let Some(file) = ignore_not_found(directory.open(&format_file_name(stored_level), Access::Read))? else {
                return Ok(None);
            };
            if file.size()? < compute_file_offset(stored_level, start, count_level_hashes(stored_level, end)) {
                return Ok(None);
            }
            files.push(file);
        }
        Ok(Some(Self { files, start }))
    }

    pub fn empty(start: u64) -> Self {
        Self { files: Vec::new(), start }
    }

    /// Durably writes `nodes`, which the leaves from `first_index` added, and returns the files as they then are.
    pub fn write(directory: &Dir, start: u64, first_index: u64, nodes: &PendingTreeNodes) -> Result<Self> {
        let end = first_index + nodes.0[0].len() as u64;
        let mut files = Vec::new();
        for stored_level in iter_populated_levels(start, end) {
            let file = directory.open(&format_file_name(stored_level), Access::Write)?;
            if !nodes.0[stored_level].is_empty() {
                let hashes: Vec<_> = nodes.0[stored_level].iter().map(|hash| hash.0).collect();
                let offset = compute_file_offset(stored_level, start, count_level_hashes(stored_level, first_index));
                file.write(offset, hashes.as_flattened())?;
                file.sync()?;
            }
            files.push(file);
        }
        Ok(Self { files, start })
    }

    /// Appends the hashes at `positions` of `stored_level` to `out`.
    pub fn read_hashes(&self, stored_level: usize, positions: Range<u64>, out: &mut Vec<Hash>) -> Result<()> {
        if !positions.is_empty() {
            let offset = compute_file_offset(stored_level, self.start, positions.start);
            let length = (positions.end - positions.start) * HASH_BYTES;
            let bytes = self.files[stored_level].read(offset, length as usize)?;
            out.extend(bytes.as_chunks().0.iter().copied().map(Hash));
        }
        Ok(())
    }

    /// Checks that the files hold `nodes`, which the leaves from `first_index` added.
    pub fn verify_hashes(&self, first_index: u64, nodes: &PendingTreeNodes) -> Result<()> {
        for (stored_level, expected) in nodes.0.iter().enumerate() {
            let first_position = count_level_hashes(stored_level, first_index);
            let mut stored = Vec::new();
            self.read_hashes(stored_level, first_position..first_position + expected.len() as u64, &mut stored)?;
            if let Some(mismatch) = stored.iter().zip(expected).position(|(stored, expected)| stored != expected) {
                let offset = compute_file_offset(stored_level, self.start, first_position + mismatch as u64);
                return Err(self.files[stored_level].corruption_error(offset, CorruptionCause::TreeHashMismatch));
            }
        }
        Ok(())
    }
}

/// The stored levels to which the leaves `start..end` add a hash.
fn iter_populated_levels(start: u64, end: u64) -> impl Iterator<Item = usize> {
    (0..STORED_LEVEL_COUNT).take_while(move |level| count_level_hashes(*level, end) > count_level_hashes(*level, start))
}

/// The offset of the hash at `position` of `stored_level`, in the file of a tree whose first own leaf is `start`.
fn compute_file_offset(stored_level: usize, start: u64, position: u64) -> u64 {
    (position - count_level_hashes(stored_level, start)).saturating_mul(HASH_BYTES)
}
