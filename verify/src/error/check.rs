//! The ways in which a Merkle proof, a tile, a bundle or fork evidence can be invalid.

use crate::Hash;

/// Why an inclusion proof is invalid, or cannot be built.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InclusionError {
    /// The tree has no leaf at the index.
    #[error("index {index} is beyond the tree of size {tree_size}")]
    IndexOutOfRange {
        /// The leaf's index.
        index: u64,
        /// The number of leaves in the tree.
        tree_size: u64,
    },
    /// The path's length does not fit the index and the tree size.
    #[error("the path has {actual} hashes, but its index and tree size need {expected}")]
    WrongPathLength {
        /// The required number of hashes.
        expected: usize,
        /// The number of hashes in the path.
        actual: usize,
    },
    /// The leaf at this index and its path hash to another root than the signed one.
    #[error("the leaf at index {0} and its path do not lead to the signed root")]
    RootMismatch(u64),
}

/// Why a consistency proof is invalid.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConsistencyError {
    /// The old tree is empty, or larger than the new one.
    #[error("the old size {old_size} must be from 1 to the new size {new_size}")]
    InvalidSizes {
        /// The size of the old tree.
        old_size: u64,
        /// The size of the new tree.
        new_size: u64,
    },
    /// The proof's length does not fit the two tree sizes.
    #[error("the proof has {actual} hashes, but its tree sizes need {expected}")]
    WrongProofLength {
        /// The required number of hashes.
        expected: usize,
        /// The number of hashes in the proof.
        actual: usize,
    },
    /// The proof does not hash to the root of the old tree, which has this size.
    #[error("the proof does not lead to the old root, at size {0}")]
    OldRootMismatch(u64),
    /// The proof does not hash to the root of the new tree, which has this size.
    #[error("the proof does not lead to the new root, at size {0}")]
    NewRootMismatch(u64),
    /// A tree of size 0 has this root, which is not the hash of the empty string.
    #[error("{0} is not the root of the empty tree")]
    InvalidEmptyRoot(Hash),
}

/// Why a tiled log does not match its checkpoint. Tiles are named by their paths.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TileError {
    /// This tile holds neither its own width nor the full width of items.
    #[error("{0} has the wrong length")]
    WrongLength(String),
    /// The partial tiles on the tree's right edge do not hash to the root.
    #[error("the partial tiles do not hash to the checkpoint's root")]
    RootMismatch,
    /// This full tile does not hash to its entry in the parent tile.
    #[error("{0} does not match its parent")]
    ParentMismatch(String),
    /// An entry does not hash to its leaf.
    #[error("entry {index} in {tile_path} was altered")]
    AlteredEntry {
        /// The entry's index in the log.
        index: u64,
        /// The path of the entry bundle.
        tile_path: String,
    },
    /// The tree has no such tile.
    #[error("tile {index} of level {level} is beyond the tree")]
    TileOutOfRange {
        /// The tile's level.
        level: u32,
        /// The tile's index in that level.
        index: u64,
    },
    /// The tree has no such node.
    #[error("node {index} of level {level} is beyond the tree")]
    NodeOutOfRange {
        /// The node's height above the leaves.
        level: u32,
        /// The node's index in that level.
        index: u64,
    },
}

/// Why a bundle does not answer its query.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BundleError {
    /// The header lists no checkpoint.
    #[error("the bundle covers no feed")]
    NoCheckpoints,
    /// The match with this id refers to a checkpoint that the header lacks.
    #[error("the receipt {0} names no checkpoint of the bundle")]
    UnknownCheckpoint(Hash),
    /// The match that states this id has a body with another id.
    #[error("the receipt listed as {0} has another id")]
    IdMismatch(Hash),
    /// The receipt with this id does not match the query.
    #[error("the receipt {0} does not match the query")]
    NotAMatch(Hash),
    /// The receipt with this id is listed twice.
    #[error("the receipt {0} appears twice")]
    DuplicateReceipt(Hash),
    /// The trailer's count differs from the number of matches.
    #[error("the bundle should hold {expected} receipts, but holds {actual}")]
    WrongCount {
        /// The count in the trailer.
        expected: u64,
        /// The number of matches.
        actual: u64,
    },
}

/// Why two signed checkpoints are not a fork.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ForkError {
    /// The checkpoints have these two origins.
    #[error("the checkpoints are of two feeds, {0:?} and {1:?}")]
    DifferentOrigins(String, String),
    /// The longer checkpoint extends the shorter.
    #[error("the checkpoint of size {longer_size} extends the one of size {shorter_size}")]
    Consistent {
        /// The size of the shorter checkpoint.
        shorter_size: u64,
        /// The size of the longer checkpoint.
        longer_size: u64,
    },
}
