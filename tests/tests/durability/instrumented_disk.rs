//! A disk wrapper that counts reads and syncs, and can block syncs.

use std::{
    any::Any,
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use counterfoil_log::disk::{Access, Dir, Disk, DiskFile};
use counterfoil_tests::faulty_disk::FaultyDisk;
use parking_lot::{Mutex, MutexGuard};

/// The state that a disk shares with its open files.
#[derive(Default)]
struct Instrumentation {
    read_byte_count: AtomicU64,
    sync_count: AtomicU64,
    sync_lock: Mutex<()>,
}

impl Instrumentation {
    /// Counts a sync, then blocks until `sync_lock` is free.
    fn begin_sync(&self) {
        self.sync_count.fetch_add(1, Ordering::SeqCst);
        let _guard = self.sync_lock.lock();
    }
}

#[derive(Clone)]
pub struct InstrumentedDisk {
    pub inner: FaultyDisk,
    instrumentation: Arc<Instrumentation>,
}

impl InstrumentedDisk {
    pub fn new(inner: FaultyDisk) -> Self {
        Self { inner, instrumentation: Arc::default() }
    }

    pub fn replica_directory(&self) -> Dir {
        Dir::new(Arc::new(self.clone()), self.inner.replica_directory().path())
    }

    pub fn read_byte_count(&self) -> u64 {
        self.instrumentation.read_byte_count.load(Ordering::SeqCst)
    }

    /// The number of file and directory syncs that have begun.
    pub fn sync_count(&self) -> u64 {
        self.instrumentation.sync_count.load(Ordering::SeqCst)
    }

    /// Blocks every sync, before it takes effect, until the guard is dropped.
    pub fn block_syncs(&self) -> MutexGuard<'_, ()> {
        self.instrumentation.sync_lock.lock()
    }
}

impl Disk for InstrumentedDisk {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>> {
        let inner = self.inner.open(path, access)?;
        Ok(Box::new(InstrumentedFile { inner, instrumentation: self.instrumentation.clone() }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.inner.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.inner.remove(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        self.inner.list(directory)
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        self.inner.create_directory(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        self.instrumentation.begin_sync();
        self.inner.sync_directory(directory)
    }

    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Any + Send + Sync>>> {
        self.inner.lock(path)
    }
}

struct InstrumentedFile {
    inner: Box<dyn DiskFile>,
    instrumentation: Arc<Instrumentation>,
}

impl DiskFile for InstrumentedFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.instrumentation.read_byte_count.fetch_add(buffer.len() as u64, Ordering::SeqCst);
        self.inner.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.inner.write_at(bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.inner.truncate(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.instrumentation.begin_sync();
        self.inner.sync()
    }
}
