//! Auditing any log in the C2SP tlog-tiles layout.

use std::{fs, io, path::PathBuf};

use counterfoil_client::blocking::Client;
use counterfoil_log::{
    audit::{AuditReport, FeedReport},
    bucket::Bucket,
};
use counterfoil_verify::{
    Policy, text,
    tile::{self, Tile, TiledLog},
};
use rayon::prelude::*;

use crate::{Error, Progress, ProgressCallback, Result};

/// The path of a tiled log's checkpoint, relative to the log's root.
pub(crate) const CHECKPOINT_FILE: &str = "checkpoint";

/// The location of a tiled log's files.
pub enum TileStore {
    /// A local directory.
    Directory(PathBuf),
    /// A prefix in an S3 bucket.
    Bucket(Box<Bucket>),
    /// The client's URL.
    Http(Client),
}

impl TileStore {
    /// Returns the file at `path` under the log's root, or `None` if it does not exist.
    pub(crate) fn read_file(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Directory(directory) => {
                let path = directory.join(path);
                match fs::read(&path) {
                    Ok(bytes) => Ok(Some(bytes)),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                    Err(source) => Err(Error::File { path, source }),
                }
            }
            Self::Bucket(bucket) => Ok(bucket.get(path)?.map(Vec::from)),
            Self::Http(client) => Ok(client.get_file(path)?.map(Vec::from)),
        }
    }
}

/// Reads `tile` through `read_file`. A log may delete a partial tile once the full one exists, so that is tried next.
pub(crate) fn read_tile(read_file: impl Fn(&str) -> Result<Option<Vec<u8>>>, tile: Tile) -> Result<Vec<u8>> {
    if let Some(bytes) = read_file(&tile.to_string())? {
        return Ok(bytes);
    }
    let full_tile = Tile { width: tile::WIDTH, ..tile };
    read_file(&full_tile.to_string())?.ok_or(Error::MissingTile { tile })
}

/// Verifies the log's checkpoint under `policy`, and then its entry bundles in parallel.
pub(crate) fn audit_tiles(store: &TileStore, policy: &Policy, on_progress: ProgressCallback) -> Result<AuditReport> {
    let checkpoint_bytes = store.read_file(CHECKPOINT_FILE)?.unwrap_or_default();
    let checkpoint_text = text::normalize_text(&String::from_utf8_lossy(&checkpoint_bytes));
    let verified = policy.verify_checkpoint(&checkpoint_text.parse()?)?;
    let head = verified.checkpoint.head;

    let open_log = || TiledLog::open(head, |tile| read_tile(|path| store.read_file(path), tile));
    // Opening checks the tree's right edge against the root, which is the only check that an empty log gets.
    open_log()?;
    // A `TiledLog` caches the tiles that it read last, so each of rayon's jobs opens its own.
    (0..head.size.div_ceil(tile::WIDTH)).into_par_iter().try_for_each_init(
        || None,
        |job_log, bundle_index| {
            let log = match job_log {
                Some(log) => log,
                None => job_log.insert(open_log()?),
            };
            let increment = log.verify_bundle(bundle_index)?;
            on_progress(Progress { increment, total: head.size });
            Ok::<_, Error>(())
        },
    )?;

    let feed = FeedReport {
        origin: verified.checkpoint.origin,
        head,
        erased_count: 0,
        cosigned_size: head.size,
        is_closed: false,
        cosigned_at: verified.cosigned_at,
    };
    Ok(AuditReport { feeds: vec![feed], entry_count: head.size, ..AuditReport::default() })
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    const PARTIAL_TILE: Tile = Tile { level: Some(0), index: 1, width: 8 };

    fn read_partial_tile(existing_paths: &[&str]) -> Result<Vec<u8>> {
        read_tile(|path| Ok(existing_paths.contains(&path).then(|| path.into())), PARTIAL_TILE)
    }

    #[test]
    fn full_tile_replaces_a_deleted_partial_tile() {
        assert_eq!(read_partial_tile(&["tile/0/001.p/8", "tile/0/001"]).unwrap(), b"tile/0/001.p/8");
        assert_eq!(read_partial_tile(&["tile/0/001"]).unwrap(), b"tile/0/001");
        assert_matches!(read_partial_tile(&[]), Err(Error::MissingTile { tile: PARTIAL_TILE }));
    }
}
