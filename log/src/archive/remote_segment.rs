//! Reading a segment that has moved: from its stub, from the cache, or else from the bucket.

use std::{io, ops::Range, path::PathBuf, sync::Arc};

use bytes::Bytes;
use counterfoil_verify::Hash;

use super::{Archive, cache::CacheLease};
use crate::{
    BucketFailure, CorruptionCause, Error, Result,
    disk::{Access, Dir, DiskFile, ignore_not_found},
    segment,
    stub::{CHUNK_BYTES, Stub, StubManifest},
};

/// A read-only file whose content is a segment in the bucket.
pub struct RemoteSegment {
    archive: Arc<Archive>,
    directory: Dir,
    path: PathBuf,
    stub: Stub,
    manifest: StubManifest,
    lease: CacheLease,
}

enum ObjectFault {
    Missing,
    Altered,
}

impl RemoteSegment {
    pub fn new(
        archive: &Arc<Archive>,
        directory: &Dir,
        first_index: u64,
        lease: CacheLease,
        stub: Stub,
    ) -> Result<Self> {
        let manifest = stub.read_manifest()?;
        let path = directory.path().join(segment::format_file_name(first_index));
        Ok(Self { archive: archive.clone(), directory: directory.clone(), path, stub, manifest, lease })
    }

    fn read_range(&self, requested: Range<u64>) -> Result<Bytes> {
        if requested == (0..self.manifest.length) {
            return self.download_segment();
        }
        if let Some(retained) = self.stub.read_retained_range(&self.manifest, &requested) {
            return retained.map(Into::into);
        }
        let mut bytes = Vec::new();
        for chunk_index in requested.start / CHUNK_BYTES..requested.end.div_ceil(CHUNK_BYTES) {
            let chunk = self.read_chunk(chunk_index as usize)?;
            let start = chunk_index * CHUNK_BYTES;
            let end = chunk.len().min((requested.end - start) as usize);
            bytes.extend_from_slice(&chunk[requested.start.saturating_sub(start) as usize..end]);
        }
        Ok(bytes.into())
    }

    /// Downloads and verifies the whole segment. Scrubs, audits and backups do so to check the bucket, so it bypasses
    /// the cache.
    pub fn download_segment(&self) -> Result<Bytes> {
        let StubManifest { object, length, chunk_hashes, .. } = &self.manifest;
        let Some(bytes) = self.archive.read_object(object.to_string(), None)? else {
            return Err(self.diagnose_fault(0, ObjectFault::Missing));
        };
        let mut found = bytes.chunks(CHUNK_BYTES as usize).map(Hash::digest);
        match chunk_hashes.iter().position(|expected| found.next() != Some(*expected)) {
            None if bytes.len() as u64 == *length => Ok(bytes),
            mismatch => Err(self.diagnose_fault(
                mismatch.map_or(*length, |chunk_index| chunk_index as u64 * CHUNK_BYTES),
                ObjectFault::Altered,
            )),
        }
    }

    fn read_chunk(&self, chunk_index: usize) -> Result<Bytes> {
        let StubManifest { object, length, chunk_hashes, .. } = &self.manifest;
        if let Some(cached) = self.archive.cache.get(&self.lease, &chunk_hashes[chunk_index]) {
            return Ok(cached);
        }
        let range = chunk_index as u64 * CHUNK_BYTES..(*length).min((chunk_index as u64 + 1) * CHUNK_BYTES);
        match self.archive.read_object(object.to_string(), Some(range.clone()))? {
            Some(bytes) if Hash::digest(&bytes) == chunk_hashes[chunk_index] => {
                self.archive.cache.put_with_memory_copy(&self.lease, &chunk_hashes[chunk_index], &bytes);
                Ok(bytes)
            }
            found => Err(self.diagnose_fault(
                range.start,
                if found.is_some() { ObjectFault::Altered } else { ObjectFault::Missing },
            )),
        }
    }

    /// The error for a wrong response. It is corruption only if the server still returns the claim, and the object is
    /// still the segment's.
    fn diagnose_fault(&self, offset: u64, fault: ObjectFault) -> Error {
        let bucket = &self.archive.bucket;
        let key = self.manifest.object.to_string();
        match self.archive.require_claim().and_then(|_| self.is_current()) {
            Ok(true) => {
                let url = format!("{}/{key}", bucket.url());
                let cause = match fault {
                    ObjectFault::Missing => CorruptionCause::MissingObject { url },
                    ObjectFault::Altered => CorruptionCause::AlteredObject { url },
                };
                Error::corrupted(&self.path, offset, cause)
            }
            Ok(false) => bucket.unavailable_error(BucketFailure::SegmentRewritten { key }),
            Err(error) => error,
        }
    }

    /// Whether the segment is still moved, and its stub still references the same object.
    fn is_current(&self) -> Result<bool> {
        let first_index = self.manifest.object.span.start;
        let is_local =
            ignore_not_found(self.directory.open(&segment::format_file_name(first_index), Access::Read))?.is_some();
        let current_manifest =
            Stub::open(&self.directory, first_index)?.map(|stub| stub.read_manifest()).transpose()?;
        Ok(!is_local
            && current_manifest.is_some_and(|current_manifest| current_manifest.object == self.manifest.object))
    }
}

impl DiskFile for RemoteSegment {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.checked_add(buffer.len() as u64).filter(|end| *end <= self.manifest.length);
        buffer.copy_from_slice(&self.read_range(offset..end.ok_or(io::ErrorKind::UnexpectedEof)?)?);
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.manifest.length)
    }
}

/// A moved segment of which nothing can be read.
pub struct UnreadableSegment;

impl DiskFile for UnreadableSegment {
    fn read_at(&self, buffer: &mut [u8], _: u64) -> io::Result<()> {
        if buffer.is_empty() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(0)
    }
}
