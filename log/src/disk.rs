//! The only module that writes, syncs and renames files. Tests replace [`Disk`] with one that injects faults.

use std::{
    any::Any,
    fs, io,
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{CorruptionCause, Error, Result};

/// Appended to the name of a staged file until it is published.
const STAGED_SUFFIX: &str = ".unfinished";
/// A longer read is checked against the file size before its buffer is allocated.
const MAX_UNCHECKED_READ_BYTES: usize = 2 << 20;

/// How a file is opened.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Creates the file if it is missing, readable by its owner alone.
    Write,
}

/// A file system. Data is durable only once its file is synced, and a name only once its directory is.
pub trait Disk: Send + Sync {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
    fn create_directory(&self, directory: &Path) -> io::Result<()>;
    fn sync_directory(&self, directory: &Path) -> io::Result<()>;
    /// Takes an exclusive lock that lasts until the returned value is dropped, or returns `None` if it is held.
    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Any + Send + Sync>>>;
}

/// An open file. A read-only implementation keeps the default methods.
pub trait DiskFile: Send + Sync {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;

    fn write_at(&self, _bytes: &[u8], _offset: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn truncate(&self, _size: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn sync(&self) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}

/// The local file system.
pub struct LocalDisk;

fn open_local(path: &Path, access: Access) -> io::Result<fs::File> {
    let write = access == Access::Write;
    fs::OpenOptions::new().read(true).write(write).create(write).mode(0o600).open(path)
}

impl Disk for LocalDisk {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(open_local(path, access)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        fs::File::open(directory)?.sync_all()
    }

    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Any + Send + Sync>>> {
        let file = open_local(path, Access::Write)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Box::new(file))),
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }
}

impl DiskFile for fs::File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// An open file whose errors include its path.
pub struct File {
    inner: Box<dyn DiskFile>,
    path: PathBuf,
}

impl File {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads exactly `length` bytes at `offset`. A file that is too short is corrupt.
    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let unexpected_end = || self.corruption_error(offset, CorruptionCause::UnexpectedEnd { length });
        // `length` may come from the file itself, so a large one is checked before the buffer is allocated.
        if length > MAX_UNCHECKED_READ_BYTES && offset.saturating_add(length as u64) > self.size()? {
            return Err(unexpected_end());
        }
        let mut buffer = vec![0; length];
        match self.inner.read_at(&mut buffer, offset) {
            Ok(()) => Ok(buffer),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(unexpected_end()),
            Err(error) => Err(Error::io(&self.path)(error)),
        }
    }

    /// Reads the whole file.
    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read(0, self.size()? as usize)
    }

    /// Writes all of `bytes` at `offset`, without syncing.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.inner.write_at(bytes, offset).map_err(Error::io(&self.path))
    }

    pub fn size(&self) -> Result<u64> {
        self.inner.size().map_err(Error::io(&self.path))
    }

    /// Sets the file's length to `size` bytes.
    pub fn truncate(&self, size: u64) -> Result<()> {
        self.inner.truncate(size).map_err(Error::io(&self.path))
    }

    /// Makes the file's data durable.
    pub fn sync(&self) -> Result<()> {
        self.inner.sync().map_err(Error::io(&self.path))
    }

    /// The error for corruption at `offset` of this file.
    pub fn corruption_error(&self, offset: u64, cause: CorruptionCause) -> Error {
        Error::corrupted(&self.path, offset, cause)
    }
}

/// A directory on a [`Disk`].
#[derive(Clone)]
pub struct Dir {
    disk: Arc<dyn Disk>,
    path: PathBuf,
}

impl Dir {
    pub fn new(disk: Arc<dyn Disk>, path: impl Into<PathBuf>) -> Self {
        Self { disk, path: path.into() }
    }

    /// The directory `path` on the local file system.
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self::new(Arc::new(LocalDisk), path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The subdirectory `name`, which need not exist.
    pub fn child(&self, name: &str) -> Self {
        Self { disk: self.disk.clone(), path: self.path.join(name) }
    }

    /// The directory `path` on the same disk.
    pub(crate) fn with_path(&self, path: &Path) -> Self {
        Self { disk: self.disk.clone(), path: path.into() }
    }

    pub(crate) fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    /// Creates the directory if it is missing, and syncs its parent.
    pub fn create(&self) -> Result<()> {
        self.disk.create_directory(&self.path).map_err(Error::io(&self.path))?;
        let parent = self.path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        self.disk.sync_directory(parent).map_err(Error::io(parent))
    }

    pub fn sync(&self) -> Result<()> {
        self.disk.sync_directory(&self.path).map_err(Error::io(&self.path))
    }

    /// The names in the directory, sorted. A missing directory has none.
    pub fn list(&self) -> Result<Vec<String>> {
        let mut names =
            ignore_not_found(self.disk.list(&self.path).map_err(Error::io(&self.path)))?.unwrap_or_default();
        names.sort();
        Ok(names)
    }

    /// Opens the file `name`.
    pub fn open(&self, name: &str, access: Access) -> Result<File> {
        let path = self.path.join(name);
        Ok(File { inner: self.disk.open(&path, access).map_err(Error::io(&path))?, path })
    }

    /// Reads the whole file `name`, or returns `None` if it is missing.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        ignore_not_found(self.open(name, Access::Read))?.map(|file| file.read_all()).transpose()
    }

    /// Replaces the file `name` atomically: a crash leaves either the old content or all of `bytes`.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.stage_file(name, |file| file.write(0, bytes))?;
        self.publish_file(name)
    }

    /// Durably writes the file that [`Self::publish_file`] will rename to `name`. A failure removes it, to free its
    /// space.
    pub fn stage_file(&self, name: &str, write_content: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let staged_name = format!("{name}{STAGED_SUFFIX}");
        let file = self.open(&staged_name, Access::Write)?;
        let result = file.truncate(0).and_then(|()| write_content(&file)).and_then(|()| file.sync());
        if result.is_err() {
            // The write error is the one to report, and the next start removes any staged file that remains.
            let _ = self.remove(&staged_name);
        }
        result
    }

    /// Durably renames the file that [`Self::stage_file`] wrote to `name`.
    pub fn publish_file(&self, name: &str) -> Result<()> {
        self.rename(&format!("{name}{STAGED_SUFFIX}"), name)
    }

    /// Renames a file, durably.
    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let to = self.path.join(to);
        self.disk.rename(&self.path.join(from), &to).map_err(Error::io(&to))?;
        self.sync()
    }

    /// Removes the file `name`, if it exists.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        ignore_not_found(self.disk.remove(&path).map_err(Error::io(&path))).map(drop)
    }

    /// Removes the files whose names end with `suffix`.
    pub fn remove_by_suffix(&self, suffix: &str) -> Result<()> {
        self.list()?.iter().filter(|name| name.ends_with(suffix)).try_for_each(|name| self.remove(name))
    }

    /// Removes the staged files that a crash left unpublished.
    pub fn remove_staged_files(&self) -> Result<()> {
        self.remove_by_suffix(STAGED_SUFFIX)
    }

    /// Locks the directory against other processes until the returned value is dropped.
    pub fn lock(&self) -> Result<Box<dyn Any + Send + Sync>> {
        let path = self.path.join("lock");
        self.disk.lock(&path).map_err(Error::io(&path))?.ok_or_else(|| Error::Locked(self.path.clone()))
    }
}

/// Turns a missing file or directory into `None`.
pub(crate) fn ignore_not_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}
