//! The names of segments in a bucket. A name fixes the content, so an object is never overwritten with other bytes.

use std::{fmt, ops::Range};

use bytes::Bytes;
use counterfoil_verify::Hash;
use serde::{Deserialize, Serialize};

use crate::{
    CorruptionCause, Error, Result,
    block::Block,
    bucket::Bucket,
    segment::{self, SegmentScan},
};

/// The key prefix of every segment object.
pub const SEGMENTS_PREFIX: &str = "segments";

/// The parts of a segment object's key, which `Display` formats. Stubs store the fields in this order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentObject {
    /// The prefix of the origin's hash; see [`format_origin_hash`].
    pub origin_hash: String,
    pub span: Range<u64>,
    /// The prefix of the feed's root at the end of `span`.
    pub root: u64,
    digest: Hash,
}

/// The hash prefix that stands for `origin` in object keys.
pub fn format_origin_hash(origin: &str) -> String {
    format!("{:.32}", Hash::digest(origin))
}

impl fmt::Display for SegmentObject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { origin_hash, span, root, digest } = self;
        write!(formatter, "{SEGMENTS_PREFIX}/{origin_hash}/{:016}-{:016}-{root:016x}-{digest}", span.start, span.end)
    }
}

impl SegmentObject {
    pub fn new(origin: &str, scan: &SegmentScan, bytes: &[u8]) -> Self {
        let span = scan.header.frontier.size()..scan.frontier.size();
        let root = scan.frontier.head().root.prefix_u64();
        Self { origin_hash: format_origin_hash(origin), span, root, digest: Hash::digest(bytes) }
    }

    /// Lists the segment objects under `prefix`, by feed and then by first index. Other objects are ignored.
    pub fn list(bucket: &Bucket, prefix: &str) -> Result<Vec<Self>> {
        Ok(bucket.list(prefix)?.iter().filter_map(|key| Self::parse(key)).collect())
    }

    fn parse(key: &str) -> Option<Self> {
        let [_, origin_hash, start, end, root, digest] = key.split(['/', '-']).collect::<Vec<_>>()[..] else {
            return None;
        };
        let span = start.parse().ok()?..end.parse().ok()?;
        let root = u64::from_str_radix(root, 16).ok()?;
        let object = Self { origin_hash: origin_hash.into(), span, root, digest: digest.parse().ok()? };
        (object.to_string() == key && !object.span.is_empty()).then_some(object)
    }

    /// Downloads the object and checks that it is an intact sealed segment. The caller must check which feed signed it.
    pub fn download(&self, bucket: &Bucket) -> Result<(SegmentScan, Vec<Block>)> {
        let key = self.to_string();
        let mut blocks = Vec::new();
        let path = std::path::PathBuf::from(format!("{}/{key}", bucket.url()));
        let bytes: Option<Bytes> = bucket.get(&key)?.filter(|bytes| Hash::digest(bytes) == self.digest);
        let bytes = bytes.ok_or_else(|| Error::corrupted(&path, 0, CorruptionCause::ObjectDigestMismatch))?;
        let mut accounted_bytes = 0;
        let collect_block = |block: Block| {
            accounted_bytes += block.accounted_bytes();
            blocks.push(block);
            let max_bytes = segment::MAX_ACCOUNTED_BYTES;
            if accounted_bytes > max_bytes {
                return Err(Error::corrupted(&path, 0, CorruptionCause::ObjectTooLarge { max_bytes }));
            }
            Ok(())
        };
        let scan = segment::scan_sealed_bytes(&path, &bytes, self.span.start, |_, _| {}, collect_block)?;
        Ok((scan, blocks))
    }
}
