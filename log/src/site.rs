//! Publishing feeds as static C2SP tlog-tiles logs, each under the SHA-256 of its origin.
//!
//! A checkpoint is written only after all its tiles, and only if it meets the quorum and extends the published one.

use std::{collections::BTreeMap, sync::Arc};

use counterfoil_verify::{
    Hash, SignedCheckpoint,
    tile::{self, Tile},
};

use crate::{
    Error, Feed, Refusal, Result, SignedHead, Store,
    bucket::{Bucket, Upload},
};

/// The number of entries whose tiles are written in one step, so that a long feed does not starve the others.
const STEP_ENTRIES: u64 = 64 * tile::WIDTH;

/// Publishes the cosigned entries of a store's feeds to a bucket.
pub struct TilePublisher {
    bucket: Arc<Bucket>,
    feeds: BTreeMap<Arc<str>, PublishProgress>,
}

#[derive(Default)]
struct PublishProgress {
    /// The checkpoint last written.
    text: String,
    /// The instance id of a branch, and the size up to which its full tiles have been written.
    tiled: Option<(u64, u64)>,
}

/// Every tile level: `None` for the entry bundles, then each level of hashes.
fn iter_levels() -> impl Iterator<Item = Option<u32>> {
    std::iter::once(None).chain((0..u64::BITS / tile::HEIGHT).map(Some))
}

/// How many full tiles a level has in a tree of `size` leaves.
fn count_full_tiles(level: Option<u32>, size: u64) -> u64 {
    (size >> (level.unwrap_or(0) * tile::HEIGHT)) / tile::WIDTH
}

fn iter_partial_tiles(size: u64) -> impl Iterator<Item = Tile> {
    iter_levels().filter_map(move |level| Tile::from_tree_size(level, count_full_tiles(level, size), size))
}

impl TilePublisher {
    pub fn new(bucket: Arc<Bucket>) -> Self {
        Self { bucket, feeds: BTreeMap::new() }
    }

    /// Publishes one step of each feed. Returns whether more work is due at once; the first error is returned only if
    /// none is.
    pub fn publish_feeds(&mut self, store: &Store) -> Result<bool> {
        let feeds = store.list_feeds();
        let mut has_more = false;
        let mut first_error = None;
        for branches in feeds.chunk_by(|left, right| left.origin() == right.origin()) {
            match self.publish_feed(store, branches) {
                Ok(is_behind) => has_more |= is_behind,
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.filter(|_| !has_more).map_or(Ok(has_more), Err)
    }

    /// Publishes one step of the feed with these `branches`, and returns whether more remain.
    fn publish_feed(&mut self, store: &Store, branches: &[Arc<Feed>]) -> Result<bool> {
        let metadata = store.metadata();
        let bucket = &self.bucket;
        let cosigned = branches.iter().filter_map(|feed| {
            let size = Some(feed.get_quorum_size(metadata.roster.get_quorum_policy(feed.origin())))
                .filter(|size| *size > 0)?;
            Some((feed, feed.get_cosigned_head(size)?))
        });
        let Some((feed, cosigned)) = cosigned.max_by_key(|(_, cosigned)| cosigned.signed_head.head) else {
            return Ok(false);
        };
        let text = cosigned.signed_head.to_checkpoint(feed.key(), &cosigned.cosignatures).to_string();
        let size = cosigned.size();
        let progress = self.feeds.entry(feed.origin().clone()).or_default();
        if progress.text == text {
            return Ok(false);
        }
        let prefix = Hash::digest(&**feed.origin()).to_string();
        let published_size = read_published_size(bucket, &prefix, feed)?;
        if published_size > size {
            return Ok(false);
        }

        let tiled =
            progress.tiled.filter(|(instance_id, _)| *instance_id == feed.instance_id()).map_or(0, |(_, size)| size);
        let step_start = tiled.max(published_size).min(size);
        let step_end = size.min(step_start + STEP_ENTRIES);
        let full = iter_levels().flat_map(|level| {
            (count_full_tiles(level, step_start)..count_full_tiles(level, step_end)).map(move |index| Tile {
                level,
                index,
                width: tile::WIDTH,
            })
        });
        let partial = iter_partial_tiles(size)
            .filter(|tile| step_end == size && !iter_partial_tiles(published_size).any(|old| old == *tile));
        let build_upload = |tile: Tile| {
            let bytes = feed.read_tile(tile)?.ok_or(Error::ReplicaBehind)?.into();
            let cache_control = "public, max-age=31536000, immutable";
            Ok(Upload {
                key: format!("{prefix}/{tile}"),
                bytes,
                content_type: "application/octet-stream",
                cache_control,
            })
        };
        bucket.put_all(full.chain(partial).map(build_upload).collect::<Result<_>>()?)?;
        progress.tiled = Some((feed.instance_id(), step_end));
        if step_end < size {
            return Ok(true);
        }
        let key = format!("{prefix}/checkpoint");
        let bytes = text.clone().into();
        bucket.put_all(vec![Upload {
            key,
            bytes,
            content_type: "text/plain; charset=utf-8",
            cache_control: "no-cache",
        }])?;
        progress.text = text;

        // Readers of an earlier checkpoint fall back to the full tile.
        let widened_tiles = iter_partial_tiles(published_size).map(|partial| Tile { width: tile::WIDTH, ..partial });
        for completed in widened_tiles.filter(|tile| tile.is_within_tree(size)) {
            for key in bucket.list(&format!("{prefix}/{completed}.p"))? {
                bucket.delete(&key)?;
            }
        }
        Ok(false)
    }
}

/// The size of the published checkpoint, which must belong to `feed` or to a replica that is further ahead.
fn read_published_size(bucket: &Bucket, prefix: &str, feed: &Feed) -> Result<u64> {
    let Some(bytes) = bucket.get(&format!("{prefix}/checkpoint"))? else { return Ok(0) };
    let checkpoint = str::from_utf8(&bytes).ok().and_then(|text| text.parse::<SignedCheckpoint>().ok());
    match checkpoint.and_then(|checkpoint| SignedHead::from_checkpoint(&checkpoint, feed.key())) {
        Some(SignedHead { head, .. }) if head.size > feed.size() || feed.contains_head(&head)? => Ok(head.size),
        _ => {
            let url = format!("{}/{prefix}/checkpoint", bucket.url());
            Err(Refusal::ForeignCheckpoint { url, origin: feed.origin().to_string() }.into())
        }
    }
}
