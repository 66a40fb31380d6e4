//! An in-memory disk, so that each input can have its own copy of a data directory.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    io::{ErrorKind, Result},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use counterfoil_log::disk::{Access, Dir, Disk, DiskFile};

/// A handle to an in-memory [`Disk`]. Directories are implicit, and every write is durable at once.
#[derive(Clone, Default)]
pub struct MemoryDisk(Arc<Mutex<BTreeMap<PathBuf, MemoryFile>>>);

#[derive(Clone, Default)]
struct MemoryFile(Arc<Mutex<Vec<u8>>>);

impl MemoryDisk {
    /// Creates a disk from the path and contents of each file.
    pub fn from_files(files: Vec<(PathBuf, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(path, bytes)| (path, MemoryFile(Arc::new(bytes.into()))));
        Self(Arc::new(Mutex::new(files.collect())))
    }

    /// Returns the path and contents of each file, ordered by path.
    pub fn read_all_files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        self.0.lock().unwrap().iter().map(|(path, file)| (path.clone(), file.0.lock().unwrap().clone())).collect()
    }

    /// Returns the data directory of a replica on this disk.
    pub fn replica_directory(&self) -> Dir {
        Dir::new(Arc::new(self.clone()), "/replica")
    }
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path, access: Access) -> Result<Box<dyn DiskFile>> {
        let mut files = self.0.lock().unwrap();
        Ok(Box::new(match access {
            Access::Read => files.get(path).ok_or(ErrorKind::NotFound)?.clone(),
            Access::Write => files.entry(path.into()).or_default().clone(),
        }))
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let mut files = self.0.lock().unwrap();
        let file = files.remove(from).ok_or(ErrorKind::NotFound)?;
        files.insert(to.into(), file);
        Ok(())
    }

    fn remove(&self, path: &Path) -> Result<()> {
        self.0.lock().unwrap().remove(path).ok_or(ErrorKind::NotFound)?;
        Ok(())
    }

    fn list(&self, directory: &Path) -> Result<Vec<String>> {
        let prefix = format!("{}/", directory.display());
        let get_child_name = |path: &PathBuf| Some(path.to_str()?.strip_prefix(&prefix)?.split('/').next()?.into());
        let names: BTreeSet<_> = self.0.lock().unwrap().keys().filter_map(get_child_name).collect();
        Ok(names.into_iter().collect())
    }

    fn create_directory(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    fn sync_directory(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    fn lock(&self, _: &Path) -> Result<Option<Box<dyn Any + Send + Sync>>> {
        Ok(Some(Box::new(())))
    }
}

impl DiskFile for MemoryFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let bytes = self.0.lock().unwrap();
        let range_bytes = bytes.get(offset as usize..).unwrap_or_default().get(..buffer.len());
        buffer.copy_from_slice(range_bytes.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.truncate(self.size()?.max(offset + bytes.len() as u64))?;
        self.0.lock().unwrap()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn size(&self) -> Result<u64> {
        Ok(self.0.lock().unwrap().len() as u64)
    }

    fn truncate(&self, size: u64) -> Result<()> {
        let mut bytes = self.0.lock().unwrap();
        bytes.truncate(size as usize);
        // In an unoptimised build, `resize` writes one byte at a time.
        let zeros = vec![0; size as usize - bytes.len()];
        bytes.extend_from_slice(&zeros);
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }
}
