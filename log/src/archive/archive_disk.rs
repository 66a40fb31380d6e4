//! The disk as the feeds see it: `N.moved` is listed, read and renamed as `N.segment`.
//!
//! A move writes the stub before it removes the file, and a rewrite does the reverse. So a crash can leave both, never
//! neither, and the file takes precedence.

use std::{
    any::Any,
    collections::BTreeSet,
    io,
    path::Path,
    sync::{Arc, atomic::Ordering},
};

use super::{
    Archive,
    remote_segment::{RemoteSegment, UnreadableSegment},
};
use crate::{
    Error, Result,
    disk::{Access, Dir, Disk, DiskFile},
    segment,
    stub::{self, Stub},
};

/// The local disk, with moved segments read from the archive's bucket.
pub struct ArchiveDisk(pub Arc<Archive>);

impl ArchiveDisk {
    fn disk(&self) -> &dyn Disk {
        self.0.local.disk()
    }

    /// If `path` names a segment: its directory on the local disk, and its first index.
    fn parse_segment_path(&self, path: &Path) -> Option<(Dir, u64)> {
        Some((self.0.local.with_path(path.parent()?), segment::parse_first_index(path.file_name()?.to_str()?)?))
    }

    /// Removes the stub and the cached chunks of a segment that has been rewritten. The sweep removes its object.
    fn remove_stub(&self, directory: &Dir, first_index: u64) -> Result<()> {
        if Stub::open(directory, first_index)?.is_some() {
            directory.sync()?;
            self.0.needs_sweep.store(true, Ordering::SeqCst);
            self.0.cache.invalidate_segment(&directory.path().join(segment::format_file_name(first_index)))?;
            directory.remove(&stub::format_file_name(first_index))?;
        }
        Ok(())
    }
}

fn is_missing<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

impl Disk for ArchiveDisk {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>> {
        let Some((directory, first_index)) = self.parse_segment_path(path) else {
            return self.disk().open(path, access);
        };
        let lease = self.0.cache.acquire_lease(path);
        let file = self.disk().open(path, Access::Read);
        if is_missing(&file)
            && let Some(stub) = Stub::open(&directory, first_index)?
        {
            let remote = RemoteSegment::new(&self.0, &directory, first_index, lease, stub);
            if access == Access::Read {
                return Ok(Box::new(remote?));
            }
            // Only a feed that has found corruption opens a sealed segment for writing. The stub of a corrupt object is
            // kept, so that restoring the object is enough to repair it.
            match remote.and_then(|remote| remote.download_segment()) {
                Err(Error::Corrupted(_)) => return Ok(Box::new(UnreadableSegment)),
                bytes => self
                    .0
                    .directory()
                    .with_path(directory.path())
                    .replace(&segment::format_file_name(first_index), &bytes?)?,
            }
        }
        // A rewrite may have recreated the file since the first attempt to open it.
        if access == Access::Read && !is_missing(&file) { file } else { self.disk().open(path, access) }
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let source_segment = self.parse_segment_path(from);
        let destination_segment = self.parse_segment_path(to);
        let Some((directory, first_index)) = source_segment.as_ref().or(destination_segment.as_ref()) else {
            return self.disk().rename(from, to);
        };
        let mut changes = self.0.changes.lock();
        if changes
            .uploading_path
            .as_deref()
            .is_some_and(|uploading_path| uploading_path == from || uploading_path == to)
        {
            changes.uploading_path = None;
        }
        changes.drained_directories.remove(directory.path());
        let renamed = self.disk().rename(from, to);
        if source_segment.is_some() && is_missing(&renamed) {
            self.0.cache.invalidate_segment(from)?;
            return self.disk().rename(&directory.path().join(stub::format_file_name(*first_index)), to);
        }
        renamed.and_then(|()| Ok(self.remove_stub(directory, *first_index)?))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.disk().remove(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        // One pass can miss both names of a segment that moves meanwhile.
        let names = [self.disk().list(directory)?, self.disk().list(directory)?].concat();
        let to_segment_name = |name: String| {
            name.strip_suffix(segment::STUB_EXTENSION)
                .and_then(|first_index| first_index.parse().ok())
                .map_or(name, segment::format_file_name)
        };
        Ok(names.into_iter().map(to_segment_name).collect::<BTreeSet<_>>().into_iter().collect())
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        self.disk().create_directory(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        self.disk().sync_directory(directory)
    }

    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Any + Send + Sync>>> {
        self.disk().lock(path)
    }
}
