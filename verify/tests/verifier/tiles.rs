//! Tiled logs that are large enough to have full tiles and parent tiles.

use std::collections::BTreeMap;

use counterfoil_verify::{
    Error, Hash, Head, Result,
    error::{ParseError, TileError},
    merkle,
    tile::{self, Tile, TiledLog},
};

use crate::{
    assert_fails,
    fixture::{build_leaves, compute_head},
};

/// Each entry of [`build_leaves`] takes a 2-byte length and 8 bytes in a bundle.
const ENCODED_ENTRY_LENGTH: usize = 10;

/// The files of a log of fewer than 256,000 entries, laid out as tlog-tiles specifies.
struct LogFiles {
    head: Head,
    files_by_path: BTreeMap<String, Vec<u8>>,
}

impl LogFiles {
    fn new(tree_size: u64) -> Self {
        let build_file_name = |index: usize, width: usize| match width {
            256 => format!("{index:03}"),
            _ => format!("{index:03}.p/{width}"),
        };
        let mut files_by_path = BTreeMap::new();
        for (index, entries) in Vec::from_iter(0..tree_size).chunks(256).enumerate() {
            let bundle = entries.iter().flat_map(|entry| [&[0, 8][..], &entry.to_be_bytes()].concat());
            files_by_path.insert(format!("tile/entries/{}", build_file_name(index, entries.len())), bundle.collect());
        }
        let mut level_hashes = build_leaves(tree_size);
        let head = compute_head(&level_hashes);
        for level in 0..3 {
            for (index, hashes) in level_hashes.chunks(256).enumerate() {
                let bytes = hashes.iter().flat_map(|hash| hash.0).collect();
                files_by_path.insert(format!("tile/{level}/{}", build_file_name(index, hashes.len())), bytes);
            }
            let (full_tiles, _) = level_hashes.as_chunks::<256>();
            level_hashes = full_tiles.iter().map(|hashes| merkle::compute_root(hashes)).collect();
        }
        Self { head, files_by_path }
    }

    fn open_log(&self) -> Result<TiledLog<impl FnMut(Tile) -> Result<Vec<u8>>>> {
        TiledLog::open(self.head, |tile: Tile| Ok(self.files_by_path[&tile.to_string()].clone()))
    }

    /// Verifies every entry, and returns their number.
    fn verify_entries(&self) -> Result<u64> {
        let mut log = self.open_log()?;
        (0..self.head.size.div_ceil(256)).map(|bundle_index| log.verify_bundle(bundle_index)).sum()
    }

    fn get_file_mut(&mut self, path: &str) -> &mut Vec<u8> {
        self.files_by_path.get_mut(path).unwrap()
    }

    /// Replaces the first entry of a bundle, and its leaf hash too.
    fn replace_first_entry(&mut self, file_name: &str) {
        self.get_file_mut(&format!("tile/entries/{file_name}"))[2..ENCODED_ENTRY_LENGTH].copy_from_slice(b"replaced");
        self.get_file_mut(&format!("tile/0/{file_name}"))[..32].copy_from_slice(&merkle::hash_leaf(b"replaced").0);
    }
}

#[test]
fn logs_on_either_side_of_each_tile_boundary_verify_and_prove() {
    for tree_size in [1, 255, 256, 257, 512, 700, 65_535, 65_536, 65_537 + 256] {
        let files = LogFiles::new(tree_size);
        let leaves = build_leaves(tree_size);
        assert_eq!(files.verify_entries(), Ok(tree_size));
        for index in [0, tree_size / 2, tree_size - 1] {
            let path = merkle::prove_inclusion(&mut files.open_log().unwrap(), index, tree_size).unwrap();
            merkle::verify_inclusion(leaves[index as usize], index, &files.head, &path).unwrap();
        }
    }
}

#[test]
fn full_tile_must_match_its_parent() {
    let mut files = LogFiles::new(700);
    files.replace_first_entry("001");
    let expected = Some(Error::BadTile(TileError::ParentMismatch("tile/0/001".into())));
    assert_eq!(files.verify_entries().err(), expected);
    assert_eq!(merkle::prove_inclusion(&mut files.open_log().unwrap(), 257, 700).err(), expected);
}

#[test]
fn partial_tile_must_match_the_root() {
    let mut files = LogFiles::new(700);
    files.replace_first_entry("002.p/188");
    assert_fails!(files.verify_entries(), Error::BadTile(TileError::RootMismatch));
}

#[test]
fn changed_byte_or_length_in_any_file_is_detected() {
    let edits: [fn(&mut Vec<u8>); _] = [
        |file| file[5] ^= 1,
        |file| file.truncate(file.len() - 1),
        |file| file.push(0),
        |file| file.extend(Hash::default().0),
    ];
    for path in LogFiles::new(700).files_by_path.keys() {
        for edit in edits {
            let mut files = LogFiles::new(700);
            edit(files.get_file_mut(path));
            assert_fails!(files.verify_entries(), Error::BadTile(_));
        }
    }
}

#[test]
fn altered_entry_is_reported_with_its_index() {
    let mut files = LogFiles::new(700);
    files.get_file_mut("tile/entries/001")[44 * ENCODED_ENTRY_LENGTH + 2] ^= 1;
    let expected = TileError::AlteredEntry { index: 256 + 44, tile_path: "tile/entries/001".into() };
    assert_eq!(files.verify_entries(), Err(expected.into()));
}

#[test]
fn full_tile_is_accepted_for_a_partial_one() {
    let grown_log = LogFiles::new(512);
    let fetch_tile = |tile: Tile| -> Result<_> {
        Ok(match tile.level {
            Some(1) => grown_log.files_by_path["tile/1/000.p/2"][..32].to_vec(),
            _ => grown_log.files_by_path[&Tile { width: tile::WIDTH, ..tile }.to_string()].clone(),
        })
    };
    let mut log = TiledLog::open(compute_head(&build_leaves(300)), fetch_tile).unwrap();
    assert_eq!(log.verify_bundle(1), Ok(44));
}

#[test]
fn tile_has_one_path() {
    assert_eq!("tile/2/x001/x234/067.p/8".parse(), Ok(Tile { level: Some(2), index: 1_234_067, width: 8 }));
    assert_eq!("tile/entries/x001/000".parse(), Ok(Tile { level: None, index: 1000, width: 256 }));
    for path in ["0/0", "0/1000", "0/x000/001", "00/000", "+0/000", "64/000", "0/000.p/0", "0/000.p/256", "0/../000"] {
        assert_fails!(format!("tile/{path}").parse::<Tile>(), Error::Malformed(ParseError::TilePath));
    }
}

#[test]
fn tile_beyond_every_tree_has_an_empty_index_range() {
    let tile: Tile = "tile/entries/x018/x446/x744/x073/x709/x551/615".parse().unwrap();
    assert!(tile.index_range().is_empty());
}
