//! RFC 6962 Merkle trees: hashing, and building and verifying proofs.
//!
//! A proof is a list of subtree roots, each over a range of leaves. Building and verifying derive the same list of
//! ranges, so a proof has exactly one valid length.

use std::{cmp::Ordering, ops::Range};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Hash, Result,
    error::{ConsistencyError, InclusionError},
};

/// The byte that precedes a leaf in its hash.
pub(crate) const LEAF_PREFIX: u8 = 0;
/// The byte that precedes two children in their parent's hash.
const NODE_PREFIX: u8 = 1;

/// A Merkle tree's size and root.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Head {
    /// The number of leaves.
    pub size: u64,
    /// The root hash.
    pub root: Hash,
}

impl Head {
    /// The head of a tree with no leaves.
    pub fn empty() -> Self {
        Self { size: 0, root: compute_root(&[]) }
    }
}

/// Returns `SHA-256(00 ‖ entry)`.
pub fn hash_leaf(entry: &[u8]) -> Hash {
    Hash::digest_parts(&[&[LEAF_PREFIX], entry])
}

/// Returns `SHA-256(01 ‖ left ‖ right)`.
#[inline]
pub fn hash_children(left: &Hash, right: &Hash) -> Hash {
    let mut preimage = [NODE_PREFIX; 65];
    preimage[1..33].copy_from_slice(&left.0);
    preimage[33..].copy_from_slice(&right.0);
    Hash::digest(preimage)
}

/// Returns the root of the tree whose lowest level is `hashes`.
pub fn compute_root(hashes: &[Hash]) -> Hash {
    match hashes {
        [] => Hash::digest([]),
        [hash] => *hash,
        _ => {
            let (left, right) = hashes.split_at(get_left_subtree_size(hashes.len() as u64) as usize);
            hash_children(&compute_root(left), &compute_root(right))
        }
    }
}

/// Returns the largest power of two below `tree_size`, which must be at least 2.
fn get_left_subtree_size(tree_size: u64) -> u64 {
    1 << (tree_size - 1).ilog2()
}

/// The roots of the perfect subtrees along a tree's right edge (its peaks), which suffice to append leaves.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(u64, Vec<Hash>)", into = "(u64, Vec<Hash>)")]
pub struct Frontier {
    size: u64,
    /// One root for each set bit of `size`, largest subtree first.
    peaks: Vec<Hash>,
}

/// A serialized [`Frontier`] is too large, or its peaks do not fit its size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "a frontier needs a size below 2^63 and one hash for each set bit, but has size {size} and {peak_count} hashes"
)]
pub struct InvalidFrontier {
    size: u64,
    peak_count: usize,
}

impl Frontier {
    /// Reads the frontier of the first `size` leaves of a stored tree.
    pub fn from_nodes<N: NodeReader>(nodes: &mut N, size: u64) -> Result<Self, N::Error> {
        Ok(Self { size, peaks: read_peaks(nodes, 0..size)? })
    }

    /// The number of leaves.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the node at `level` and `index`, if it is one of the peaks.
    pub fn get_peak(&self, level: u32, index: u64) -> Option<Hash> {
        let node_count = self.size.checked_shr(level)?;
        let is_peak = node_count % 2 == 1 && index == node_count - 1;
        is_peak.then(|| self.peaks[index.count_ones() as usize])
    }

    /// Appends a leaf hash.
    pub fn push(&mut self, leaf: Hash) {
        self.push_with_callback(leaf, |_, _| {});
    }

    /// Appends a leaf hash, and calls `on_node` with the level and hash of the leaf and of each node that it completes.
    #[inline]
    pub fn push_with_callback(&mut self, leaf: Hash, mut on_node: impl FnMut(u32, Hash)) {
        let mut node = leaf;
        on_node(0, node);
        for level in 1..=self.size.trailing_ones() {
            let left = self.peaks.pop().expect("a frontier has one peak for each set bit of its size");
            node = hash_children(&left, &node);
            on_node(level, node);
        }
        self.peaks.push(node);
        self.size += 1;
    }

    /// The tree's size and root.
    pub fn head(&self) -> Head {
        Head { size: self.size, root: fold_peaks(&self.peaks) }
    }
}

impl TryFrom<(u64, Vec<Hash>)> for Frontier {
    type Error = InvalidFrontier;

    fn try_from((size, peaks): (u64, Vec<Hash>)) -> Result<Self, InvalidFrontier> {
        if peaks.len() != size.count_ones() as usize || size >= 1 << 63 {
            return Err(InvalidFrontier { size, peak_count: peaks.len() });
        }
        Ok(Self { size, peaks })
    }
}

impl From<Frontier> for (u64, Vec<Hash>) {
    fn from(frontier: Frontier) -> Self {
        (frontier.size, frontier.peaks)
    }
}

/// Returns the root of the tree that has these `peaks`.
fn fold_peaks(peaks: &[Hash]) -> Hash {
    peaks.iter().rev().copied().reduce(|right, left| hash_children(&left, &right)).unwrap_or_else(|| compute_root(&[]))
}

/// A stored tree, from which proofs are built.
pub trait NodeReader {
    /// Why a node could not be read.
    type Error;

    /// Returns the root of the perfect subtree over the leaves `index << level .. (index + 1) << level`.
    fn read_node(&mut self, level: u32, index: u64) -> Result<Hash, Self::Error>;
}

/// A tree given by its leaf hashes.
impl NodeReader for &[Hash] {
    type Error = Error;

    fn read_node(&mut self, level: u32, index: u64) -> Result<Hash> {
        let start = index << level;
        let end = (index + 1) << level;
        match self.get(start as usize..end as usize) {
            Some(leaves) => Ok(compute_root(leaves)),
            None => {
                let tree_size = self.len() as u64;
                Err(InclusionError::IndexOutOfRange { index: start.max(tree_size), tree_size }.into())
            }
        }
    }
}

/// Reads the roots of the perfect subtrees that make up `leaf_range`, largest first.
fn read_peaks<N: NodeReader>(nodes: &mut N, mut leaf_range: Range<u64>) -> Result<Vec<Hash>, N::Error> {
    let mut peaks = Vec::new();
    while !leaf_range.is_empty() {
        let level = (leaf_range.end - leaf_range.start).ilog2();
        peaks.push(nodes.read_node(level, leaf_range.start >> level)?);
        leaf_range.start += 1 << level;
    }
    Ok(peaks)
}

fn read_subtree_root<N: NodeReader>(nodes: &mut N, leaf_range: Range<u64>) -> Result<Hash, N::Error> {
    let leaf_count = leaf_range.end - leaf_range.start;
    if leaf_count.is_power_of_two() {
        return nodes.read_node(leaf_count.ilog2(), leaf_range.start / leaf_count);
    }
    Ok(fold_peaks(&read_peaks(nodes, leaf_range)?))
}

/// A subtree and the siblings on its path to the root, each as a range of leaves.
struct SubtreePath {
    subtree: Range<u64>,
    /// Lowest first.
    siblings: Vec<Range<u64>>,
}

/// Descends from the root toward leaf `index`, and stops at the leaf or at the first subtree that `is_target` accepts.
fn find_subtree_path(index: u64, tree_size: u64, is_target: impl Fn(&Range<u64>) -> bool) -> SubtreePath {
    let mut subtree = 0..tree_size;
    let mut siblings = Vec::with_capacity(32);
    while subtree.end - subtree.start > 1 && !is_target(&subtree) {
        let middle = subtree.start + get_left_subtree_size(subtree.end - subtree.start);
        if index < middle {
            siblings.push(middle..subtree.end);
            subtree.end = middle;
        } else {
            siblings.push(subtree.start..middle);
            subtree.start = middle;
        }
    }
    siblings.reverse();
    SubtreePath { subtree, siblings }
}

fn get_inclusion_ranges(index: u64, tree_size: u64) -> Vec<Range<u64>> {
    find_subtree_path(index, tree_size, |_| false).siblings
}

fn get_consistency_ranges(old_size: u64, new_size: u64) -> Vec<Range<u64>> {
    if old_size == 0 || old_size >= new_size {
        return Vec::new();
    }
    let SubtreePath { subtree, siblings: mut ranges } =
        find_subtree_path(old_size - 1, new_size, |subtree| subtree.end == old_size);
    // A subtree that starts at 0 is the whole old tree, whose root the verifier already has.
    if subtree.start > 0 {
        ranges.insert(0, subtree);
    }
    ranges
}

/// Builds the inclusion proof of leaf `index` in the tree of the first `tree_size` leaves.
pub fn prove_inclusion<N: NodeReader>(nodes: &mut N, index: u64, tree_size: u64) -> Result<Vec<Hash>, N::Error> {
    get_inclusion_ranges(index, tree_size).into_iter().map(|range| read_subtree_root(nodes, range)).collect()
}

/// Builds the proof that the tree of the first `new_size` leaves extends the tree of the first `old_size`.
pub fn prove_consistency<N: NodeReader>(nodes: &mut N, old_size: u64, new_size: u64) -> Result<Vec<Hash>, N::Error> {
    get_consistency_ranges(old_size, new_size).into_iter().map(|range| read_subtree_root(nodes, range)).collect()
}

/// Returns the root that the inclusion `proof` of `leaf` at `index` hashes to.
pub fn compute_root_from_proof(leaf: Hash, index: u64, tree_size: u64, proof: &[Hash]) -> Result<Hash> {
    if index >= tree_size {
        return Err(InclusionError::IndexOutOfRange { index, tree_size }.into());
    }
    let ranges = get_inclusion_ranges(index, tree_size);
    if ranges.len() != proof.len() {
        return Err(InclusionError::WrongPathLength { expected: ranges.len(), actual: proof.len() }.into());
    }
    Ok(ranges.iter().zip(proof).fold(leaf, |node, (range, sibling)| {
        if range.start < index { hash_children(sibling, &node) } else { hash_children(&node, sibling) }
    }))
}

/// Verifies that `leaf` is at `index` in the tree `head`.
pub fn verify_inclusion(leaf: Hash, index: u64, head: &Head, proof: &[Hash]) -> Result<()> {
    if compute_root_from_proof(leaf, index, head.size, proof)? != head.root {
        return Err(InclusionError::RootMismatch(index).into());
    }
    Ok(())
}

/// Verifies that the tree `new` extends the tree `old`, which must not be empty.
pub fn verify_consistency(old: &Head, new: &Head, proof: &[Hash]) -> Result<()> {
    if old.size == 0 || old.size > new.size {
        return Err(ConsistencyError::InvalidSizes { old_size: old.size, new_size: new.size }.into());
    }
    let ranges = get_consistency_ranges(old.size, new.size);
    if ranges.len() != proof.len() {
        return Err(ConsistencyError::WrongProofLength { expected: ranges.len(), actual: proof.len() }.into());
    }
    // Both roots start from the old tree's last subtree. The proof omits it if it is the whole old tree.
    let mut old_root = old.root;
    let mut new_root = old.root;
    for (range, hash) in ranges.iter().zip(proof) {
        match range.end.cmp(&old.size) {
            Ordering::Equal => {
                old_root = *hash;
                new_root = *hash;
            }
            Ordering::Less => {
                old_root = hash_children(hash, &old_root);
                new_root = hash_children(hash, &new_root);
            }
            Ordering::Greater => new_root = hash_children(&new_root, hash),
        }
    }
    if new_root != new.root {
        return Err(ConsistencyError::NewRootMismatch(new.size).into());
    }
    if old_root != old.root {
        return Err(ConsistencyError::OldRootMismatch(old.size).into());
    }
    Ok(())
}

/// Like [`verify_consistency`], but any tree extends the empty one, with an empty proof. A cosigner applies this rule
/// before it lets `new` follow `old`.
pub fn verify_extension(old: &Head, new: &Head, proof: &[Hash]) -> Result<()> {
    if old.size > 0 {
        return verify_consistency(old, new, proof);
    }
    if !proof.is_empty() {
        return Err(ConsistencyError::WrongProofLength { expected: 0, actual: proof.len() }.into());
    }
    if new.size == 0 && *new != Head::empty() {
        return Err(ConsistencyError::InvalidEmptyRoot(new.root).into());
    }
    Ok(())
}
