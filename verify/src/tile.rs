//! C2SP tlog-tiles: tile paths, entry bundles, and verification of a tiled log against its checkpoint.

use std::{fmt, ops::Range, str::FromStr};

use crate::{
    Error, Hash, Head, Result,
    error::{ParseError, TileError},
    merkle::{self, Frontier, NodeReader},
    text,
};

/// The number of hashes or entries in a full tile.
pub const WIDTH: u64 = 256;
/// The number of tree levels that a tile spans.
pub const HEIGHT: u32 = 8;
/// The highest level that a tile path may name.
const MAX_LEVEL: u32 = 63;

/// The coordinates of a hash tile or of an entry bundle. Its text form is its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tile {
    /// The tile's level, or `None` for an entry bundle.
    pub level: Option<u32>,
    /// The tile's index in that level.
    pub index: u64,
    /// The number of hashes or entries, from 1 to 256.
    pub width: u64,
}

impl Tile {
    /// Returns tile `index` of `level` in a tree of `tree_size` leaves, if the tree has it.
    pub fn from_tree_size(level: Option<u32>, index: u64, tree_size: u64) -> Option<Self> {
        let level_hash_count = tree_size.checked_shr(level.unwrap_or(0) * HEIGHT)?;
        let width = level_hash_count.checked_sub(index.checked_mul(WIDTH)?)?.min(WIDTH);
        (width > 0).then_some(Self { level, index, width })
    }

    /// Returns true if a tree of `tree_size` leaves has all of this tile's hashes or entries.
    pub fn is_within_tree(&self, tree_size: u64) -> bool {
        Self::from_tree_size(self.level, self.index, tree_size).is_some_and(|widest| self.width <= widest.width)
    }

    /// The indexes of the tile's hashes or entries within their level. Both ends saturate at `u64::MAX`.
    pub fn index_range(&self) -> Range<u64> {
        let start = self.index.saturating_mul(WIDTH);
        start..start.saturating_add(self.width)
    }

    /// Parses `path`, and also accepts some non-canonical forms.
    fn parse_path(path: &str) -> Option<Self> {
        let (level, rest) = path.strip_prefix("tile/")?.split_once('/')?;
        let level = match level {
            "entries" => None,
            digits => Some(digits.parse().ok().filter(|level| *level <= MAX_LEVEL)?),
        };
        let (index, width) = match rest.split_once(".p/") {
            Some((index, width)) => (index, text::parse_decimal(width).filter(|width| *width > 0)?),
            None => (rest, WIDTH),
        };
        Some(Self { level, index: index.replace(['x', '/'], "").parse().ok()?, width })
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The index is written in groups of three digits, with an `x` before each group but the last.
        let mut index_path = format!("{:03}", self.index % 1000);
        let mut higher_digits = self.index / 1000;
        while higher_digits > 0 {
            index_path = format!("x{:03}/{index_path}", higher_digits % 1000);
            higher_digits /= 1000;
        }
        match self.level {
            Some(level) => write!(formatter, "tile/{level}/{index_path}")?,
            None => write!(formatter, "tile/entries/{index_path}")?,
        }
        if self.width < WIDTH {
            write!(formatter, ".p/{}", self.width)?;
        }
        Ok(())
    }
}

impl FromStr for Tile {
    type Err = Error;

    /// Accepts only the path that `Display` writes.
    fn from_str(path: &str) -> Result<Self> {
        Ok(Self::parse_path(path).filter(|tile| tile.to_string() == path).ok_or(ParseError::TilePath)?)
    }
}

/// Appends `entry`, of at most 65,535 bytes, to an entry bundle.
pub fn push_entry(bundle: &mut Vec<u8>, entry: &[u8]) -> Result<()> {
    let length = u16::try_from(entry.len()).map_err(|_| ParseError::EntryTooLarge(entry.len()))?;
    bundle.extend(length.to_be_bytes());
    bundle.extend(entry);
    Ok(())
}

/// Returns the first `tile.width` entries of `bundle`, which may be the partial or the full bundle.
pub fn parse_entries(tile: Tile, bundle: &[u8]) -> Result<Vec<&[u8]>> {
    let mut entries = Vec::new();
    let mut unparsed = bundle;
    while let Some((length, rest)) = unparsed.split_first_chunk()
        && let Some((entry, rest)) = rest.split_at_checked(u16::from_be_bytes(*length).into())
        && entries.len() < WIDTH as usize
    {
        entries.push(entry);
        unparsed = rest;
    }
    truncate_to_width(tile, entries, unparsed)
}

/// Returns the first `tile.width` hashes of `bytes`, which may be the partial or the full tile.
pub fn parse_hashes(tile: Tile, bytes: &[u8]) -> Result<Vec<Hash>> {
    let (hashes, unparsed) = bytes.as_chunks();
    truncate_to_width(tile, hashes.iter().copied().map(Hash).collect(), unparsed)
}

/// Fails if any bytes are `unparsed`, or if `items` has neither the tile's width nor the full width.
fn truncate_to_width<T>(tile: Tile, mut items: Vec<T>, unparsed: &[u8]) -> Result<Vec<T>> {
    if !unparsed.is_empty() || ![tile.width, WIDTH].contains(&(items.len() as u64)) {
        return Err(TileError::WrongLength(tile.to_string()).into());
    }
    items.truncate(tile.width as usize);
    Ok(items)
}

/// A reader of a tiled log that verifies each hash tile against a tree head before using it. `F` fetches one tile.
pub struct TiledLog<F> {
    head: Head,
    fetch_tile: F,
    /// For each level, the hashes of the partial tile on the right edge, verified against the root.
    partial_tiles: Vec<Vec<Hash>>,
    /// For each level, the full tile that was verified last.
    cached_tiles: Vec<Option<CachedTile>>,
}

#[derive(Clone)]
struct CachedTile {
    index: u64,
    hashes: Vec<Hash>,
}

impl<E: From<Error>, F: FnMut(Tile) -> Result<Vec<u8>, E>> TiledLog<F> {
    /// Fetches the partial tiles on the tree's right edge, and verifies them against `head`.
    pub fn open(head: Head, mut fetch_tile: F) -> Result<Self, E> {
        let mut partial_tiles = Vec::new();
        for level in 0..u64::BITS / HEIGHT {
            let full_tile_count = (head.size >> (level * HEIGHT)) / WIDTH;
            let hashes = match Tile::from_tree_size(Some(level), full_tile_count, head.size) {
                Some(tile) => parse_hashes(tile, &fetch_tile(tile)?)?,
                None => Vec::new(),
            };
            partial_tiles.push(hashes);
        }
        let mut log = Self { head, fetch_tile, cached_tiles: vec![None; partial_tiles.len()], partial_tiles };
        let frontier = Frontier::from_nodes(&mut log, head.size)?;
        if frontier.head() != head {
            return Err(Error::BadTile(TileError::RootMismatch).into());
        }
        Ok(log)
    }

    /// Returns the hashes of tile `index` of `level`, verified against the parent tile and so against the root.
    pub fn read_tile(&mut self, level: u32, index: u64) -> Result<&[Hash], E> {
        let Some(tile) = Tile::from_tree_size(Some(level), index, self.head.size) else {
            return Err(Error::BadTile(TileError::TileOutOfRange { level, index }).into());
        };
        if tile.width < WIDTH {
            return Ok(&self.partial_tiles[level as usize]);
        }
        let cached_tile = match self.cached_tiles[level as usize].take() {
            Some(cached_tile) if cached_tile.index == index => cached_tile,
            _ => {
                let hashes = parse_hashes(tile, &(self.fetch_tile)(tile)?)?;
                let expected_root = self.read_tile(level + 1, index / WIDTH)?[(index % WIDTH) as usize];
                if merkle::compute_root(&hashes) != expected_root {
                    return Err(Error::BadTile(TileError::ParentMismatch(tile.to_string())).into());
                }
                CachedTile { index, hashes }
            }
        };
        Ok(&self.cached_tiles[level as usize].insert(cached_tile).hashes)
    }

    /// Fetches entry bundle `bundle_index`, verifies each entry against the tree, and returns the number of entries.
    pub fn verify_bundle(&mut self, bundle_index: u64) -> Result<u64, E> {
        let leaf_hashes = self.read_tile(0, bundle_index)?.to_vec();
        let tile = Tile { level: None, index: bundle_index, width: leaf_hashes.len() as u64 };
        let bundle = (self.fetch_tile)(tile)?;
        let entries = parse_entries(tile, &bundle)?;
        for ((entry, leaf_hash), index) in entries.into_iter().zip(leaf_hashes).zip(tile.index_range()) {
            if merkle::hash_leaf(entry) != leaf_hash {
                return Err(Error::BadTile(TileError::AlteredEntry { index, tile_path: tile.to_string() }).into());
            }
        }
        Ok(tile.width)
    }
}

impl<E: From<Error>, F: FnMut(Tile) -> Result<Vec<u8>, E>> NodeReader for TiledLog<F> {
    type Error = E;

    fn read_node(&mut self, level: u32, index: u64) -> Result<Hash, E> {
        // Tiles store every eighth level. A node in between is computed from its descendants in the level below.
        let height_in_tile = level % HEIGHT;
        let first_descendant = index << height_in_tile;
        let hashes = self.read_tile(level / HEIGHT, first_descendant / WIDTH)?;
        let start = (first_descendant % WIDTH) as usize;
        match hashes.get(start..start + (1 << height_in_tile)) {
            Some(descendants) => Ok(merkle::compute_root(descendants)),
            None => Err(Error::BadTile(TileError::NodeOutOfRange { level, index }).into()),
        }
    }
}
