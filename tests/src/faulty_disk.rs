//! An in-memory disk with fault injection. It models the page cache, so a power loss can discard unsynced data.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use counterfoil_log::disk::{Access, Dir, Disk, DiskFile};
use parking_lot::Mutex;
use rand::{RngExt, rngs::StdRng};

const SECTOR_BYTES: usize = 512;
const EIO: i32 = 5;
/// Each power loss uses one of these as the probability that an unsynced change survives.
const SURVIVAL_PROBABILITIES: [f64; 3] = [0.0, 0.5, 0.9];

/// A fault in one write, truncation, sync, rename, removal or creation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskFault {
    /// The operation fails with EIO and has no effect. As on Linux, a failed sync marks the dirty sectors clean.
    ErrorWithoutEffect,
    /// The operation takes effect, but fails with EIO.
    ErrorAfterEffect,
    /// The operation fails halfway with ENOSPC. Those that need space then fail until [`FaultyDisk::clear_faults`].
    NoSpace,
    /// The process crashes halfway through the operation, so later operations have no effect.
    Crash,
}

/// How much of an operation takes effect.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Full,
    /// A write stores half of its bytes, and a file creation completes. Other operations do nothing.
    Partial,
}

#[derive(Clone, Default)]
struct Inode {
    /// The contents that reads return.
    cached_bytes: Vec<u8>,
    /// The contents that survive a power loss.
    durable_bytes: Vec<u8>,
    dirty_sectors: BTreeSet<usize>,
}

impl Inode {
    /// Sets the durable length to `size`, persists each dirty sector for which `should_persist` returns true, and marks
    /// all sectors clean.
    fn write_back(&mut self, size: usize, mut should_persist: impl FnMut() -> bool) {
        self.durable_bytes.resize(size, 0);
        for sector in std::mem::take(&mut self.dirty_sectors) {
            if !should_persist() {
                continue;
            }
            let end = size.min(self.cached_bytes.len()).min((sector + 1) * SECTOR_BYTES);
            let start = end.min(sector * SECTOR_BYTES);
            self.durable_bytes[start..end].copy_from_slice(&self.cached_bytes[start..end]);
        }
    }

    /// Keeps each unsynced sector, and a change of length, with `survival_probability`.
    fn apply_power_loss(&mut self, rng: &mut StdRng, survival_probability: f64) {
        let durable_size = self.durable_bytes.len();
        let cached_size = self.cached_bytes.len();
        let intermediate_size = rng.random_range(durable_size.min(cached_size)..=durable_size.max(cached_size));
        let size = if rng.random_bool(survival_probability) {
            [intermediate_size, cached_size][rng.random_range(0..2)]
        } else {
            durable_size
        };
        self.write_back(size, || rng.random_bool(survival_probability));
        self.cached_bytes = self.durable_bytes.clone();
    }
}

#[derive(Clone, Copy)]
enum DirectoryEntry {
    File { inode_index: usize },
    Directory,
}

impl DirectoryEntry {
    fn inode_index(self) -> Option<usize> {
        match self {
            Self::File { inode_index } => Some(inode_index),
            Self::Directory => None,
        }
    }
}

#[derive(Clone, Default)]
struct DiskState {
    inodes: Vec<Inode>,
    /// The directory entries that lookups return.
    entries: BTreeMap<PathBuf, DirectoryEntry>,
    /// The directory entries that survive a power loss.
    durable_entries: BTreeMap<PathBuf, DirectoryEntry>,
    operation_count: u64,
    /// Pending faults, by operation number.
    faults: BTreeMap<u64, DiskFault>,
    is_full: bool,
    has_crashed: bool,
    /// The disk is locked while this has a strong reference.
    lock_guard: Weak<()>,
}

impl DiskState {
    /// Counts one operation and applies its fault, if any. Calls `apply` unless the operation has no effect.
    fn run_operation(&mut self, needs_space: bool, apply: impl FnOnce(&mut Self, Effect)) -> io::Result<()> {
        let io_error = || Err(io::Error::from_raw_os_error(EIO));
        if self.has_crashed {
            return io_error();
        }
        let fault = self.faults.remove(&self.operation_count);
        self.operation_count += 1;
        self.is_full |= fault == Some(DiskFault::NoSpace);
        self.has_crashed |= fault == Some(DiskFault::Crash);
        let (effect, result) = match fault {
            Some(DiskFault::ErrorWithoutEffect) => return io_error(),
            Some(DiskFault::ErrorAfterEffect) => (Effect::Full, io_error()),
            Some(DiskFault::Crash) => (Effect::Partial, io_error()),
            Some(DiskFault::NoSpace) => (Effect::Partial, Err(io::ErrorKind::StorageFull.into())),
            None if self.is_full && needs_space => return Err(io::ErrorKind::StorageFull.into()),
            None => (Effect::Full, Ok(())),
        };
        apply(self, effect);
        result
    }

    /// Like [`Self::run_operation`], for an operation that takes effect fully or not at all.
    fn run_atomic_operation(&mut self, needs_space: bool, apply: impl FnOnce(&mut Self)) -> io::Result<()> {
        self.run_operation(needs_space, |state, effect| {
            if effect == Effect::Full {
                apply(state);
            }
        })
    }

    /// Makes the directory entry for `path`, or its absence, durable.
    fn sync_entry(&mut self, path: &Path) {
        match self.entries.get(path) {
            Some(entry) => self.durable_entries.insert(path.into(), *entry),
            None => self.durable_entries.remove(path),
        };
    }

    /// Returns every path that has a cached or a durable directory entry.
    fn list_all_paths(&self) -> BTreeSet<PathBuf> {
        self.entries.keys().chain(self.durable_entries.keys()).cloned().collect()
    }

    fn find_inode_index(&self, path: &Path) -> Option<usize> {
        self.entries.get(path)?.inode_index()
    }

    fn apply_power_loss(&mut self, rng: &mut StdRng) {
        let survival_probability = SURVIVAL_PROBABILITIES[rng.random_range(0..SURVIVAL_PROBABILITIES.len())];
        for inode in &mut self.inodes {
            inode.apply_power_loss(rng, survival_probability);
        }
        for path in self.list_all_paths() {
            if rng.random_bool(survival_probability) {
                self.sync_entry(&path);
            }
        }
        // An entry is lost if any directory above it is lost.
        self.entries = self.durable_entries.clone();
        self.entries.retain(|path, _| {
            path.ancestors().all(|ancestor| ancestor.parent().is_none() || self.durable_entries.contains_key(ancestor))
        });
        self.durable_entries = self.entries.clone();
    }
}

/// A handle to an in-memory [`Disk`]. Clones share the same contents.
#[derive(Clone, Default)]
pub struct FaultyDisk(Arc<Mutex<DiskState>>);

impl FaultyDisk {
    /// Returns the data directory of a replica on this disk.
    pub fn replica_directory(&self) -> Dir {
        Dir::new(Arc::new(self.clone()), "/replica")
    }

    /// Returns the number of fallible operations attempted, which is also the number of the next one.
    pub fn operation_count(&self) -> u64 {
        self.0.lock().operation_count
    }

    /// Makes the operation numbered `operation_number` fail with `fault`.
    pub fn inject_fault(&self, operation_number: u64, fault: DiskFault) {
        self.0.lock().faults.insert(operation_number, fault);
    }

    /// Returns whether a [`DiskFault::Crash`] has occurred.
    pub fn has_crashed(&self) -> bool {
        self.0.lock().has_crashed
    }

    /// Ends an out-of-space condition, and cancels the pending faults.
    pub fn clear_faults(&self) {
        let mut state = self.0.lock();
        state.is_full = false;
        state.faults.clear();
    }

    /// Returns an independent copy of the disk as a new process would find it, page cache included.
    pub fn simulate_restart(&self) -> Self {
        let state = DiskState {
            operation_count: 0,
            faults: BTreeMap::new(),
            has_crashed: false,
            lock_guard: Weak::new(),
            ..self.0.lock().clone()
        };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Returns an independent copy of the disk after a power loss. `rng` decides which unsynced sectors, file lengths
    /// and directory entries survive.
    pub fn simulate_power_loss(&self, rng: &mut StdRng) -> Self {
        let disk = self.simulate_restart();
        disk.0.lock().apply_power_loss(rng);
        disk
    }

    /// Returns the contents of every file, by path.
    pub fn read_all_files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let state = self.0.lock();
        state
            .entries
            .iter()
            .filter_map(|(path, entry)| Some((path.clone(), state.inodes[entry.inode_index()?].cached_bytes.clone())))
            .collect()
    }

    /// Applies `modify` to the file at `path`, durably and without counting an operation. Panics if there is no file.
    pub fn corrupt_file(&self, path: &Path, modify: impl FnOnce(&mut Vec<u8>)) {
        let mut state = self.0.lock();
        let inode_index = state.find_inode_index(path).unwrap_or_else(|| panic!("{} is not a file", path.display()));
        let inode = &mut state.inodes[inode_index];
        modify(&mut inode.cached_bytes);
        inode.durable_bytes = inode.cached_bytes.clone();
    }
}

impl Disk for FaultyDisk {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn DiskFile>> {
        let mut state = self.0.lock();
        let has_parent = path.parent().is_some_and(|parent| state.entries.contains_key(parent));
        if access == Access::Write && has_parent && !state.entries.contains_key(path) {
            state.run_operation(true, |state, _| {
                state.entries.insert(path.into(), DirectoryEntry::File { inode_index: state.inodes.len() });
                state.inodes.push(Inode::default());
            })?;
        }
        let inode_index = state.find_inode_index(path).ok_or(io::ErrorKind::NotFound)?;
        Ok(Box::new(FaultyFile { disk: self.clone(), inode_index }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        let entry = *state.entries.get(from).ok_or(io::ErrorKind::NotFound)?;
        state.run_atomic_operation(false, |state| {
            state.entries.remove(from);
            state.entries.insert(to.into(), entry);
        })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        if !state.entries.contains_key(path) {
            return Err(io::ErrorKind::NotFound.into());
        }
        state.run_atomic_operation(false, |state| {
            state.entries.remove(path);
        })
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let state = self.0.lock();
        let children = state.entries.keys().filter(|path| path.parent() == Some(directory));
        Ok(children.filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect())
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        let needs_space = !state.entries.contains_key(directory);
        state.run_atomic_operation(needs_space, |state| {
            state.entries.insert(directory.into(), DirectoryEntry::Directory);
        })
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        self.0.lock().run_atomic_operation(false, |state| {
            for path in state.list_all_paths() {
                if path.parent() == Some(directory) {
                    state.sync_entry(&path);
                }
            }
        })
    }

    fn lock(&self, _: &Path) -> io::Result<Option<Box<dyn Any + Send + Sync>>> {
        let mut state = self.0.lock();
        if state.lock_guard.strong_count() > 0 {
            return Ok(None);
        }
        let guard = Arc::new(());
        state.lock_guard = Arc::downgrade(&guard);
        Ok(Some(Box::new(guard)))
    }
}

struct FaultyFile {
    disk: FaultyDisk,
    inode_index: usize,
}

impl DiskFile for FaultyFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let state = self.disk.0.lock();
        let start = offset as usize;
        let bytes = state.inodes[self.inode_index].cached_bytes.get(start..start + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.disk.0.lock();
        let start = offset as usize;
        let needs_space = start + bytes.len() > state.inodes[self.inode_index].cached_bytes.len();
        state.run_operation(needs_space, |state, effect| {
            let written_bytes = match effect {
                Effect::Full => bytes,
                Effect::Partial => &bytes[..bytes.len() / 2],
            };
            if written_bytes.is_empty() {
                return;
            }
            let end = start + written_bytes.len();
            let inode = &mut state.inodes[self.inode_index];
            inode.cached_bytes.resize(end.max(inode.cached_bytes.len()), 0);
            inode.cached_bytes[start..end].copy_from_slice(written_bytes);
            inode.dirty_sectors.extend(start / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES));
        })
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.0.lock().inodes[self.inode_index].cached_bytes.len() as u64)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.disk.0.lock().run_atomic_operation(false, |state| {
            let inode = &mut state.inodes[self.inode_index];
            inode.cached_bytes.resize(size as usize, 0);
            // A journaling file system never exposes truncated bytes, even after the file has grown over them.
            inode.durable_bytes.truncate(size as usize);
        })
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.0.lock();
        let result = state.run_atomic_operation(false, |state| {
            let inode = &mut state.inodes[self.inode_index];
            inode.write_back(inode.cached_bytes.len(), || true);
        });
        // A failed sync marks the dirty sectors clean. A crash leaves them in the page cache.
        if result.is_err() && !state.has_crashed {
            state.inodes[self.inode_index].dirty_sectors.clear();
        }
        result
    }
}
