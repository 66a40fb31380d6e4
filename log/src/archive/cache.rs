//! A cache of the most recently used chunks of moved segments, as files. Each is verified when read, so none is synced.

use std::{
    collections::{BTreeMap, VecDeque},
    path::Path,
};

use bytes::Bytes;
use counterfoil_verify::Hash;
use parking_lot::Mutex;

use crate::{
    Result,
    disk::{Access, Dir},
    stub::CHUNK_BYTES,
};

/// A scan reads hundreds of blocks from one chunk, so this many recent chunks stay in memory, already verified.
const MAX_MEMORY_CHUNKS: usize = 32;

/// A least-recently-used cache, keyed by segment and chunk hash.
pub struct ChunkCache {
    directory: Dir,
    state: Mutex<CacheState>,
}

#[derive(Default)]
struct CacheState {
    is_listed: bool,
    /// The most chunk files.
    capacity: usize,
    /// A logical clock that advances with each use and invalidation.
    clock: u64,
    last_used: BTreeMap<String, u64>,
    by_age: BTreeMap<u64, String>,
    in_memory: VecDeque<(String, Bytes)>,
    /// The clock value at which each rewritten segment's chunks were dropped, by file name prefix.
    invalidated_at: BTreeMap<String, u64>,
}

/// One reader's permission to cache chunks of a segment. It expires when the segment is rewritten, so that a slow read
/// cannot put an erased body back.
pub struct CacheLease {
    prefix: String,
    issued_at: u64,
}

impl CacheLease {
    fn format_file_name(&self, chunk_hash: &Hash) -> String {
        format!("{}{chunk_hash:.32}", self.prefix)
    }
}

fn format_name_prefix(segment: &Path) -> String {
    let [feed, first_index] =
        [segment.parent().and_then(Path::file_name), segment.file_stem()].map(Option::unwrap_or_default);
    format!("{}-{}-", feed.display(), first_index.display())
}

impl CacheState {
    fn touch(&mut self, name: &str) {
        self.remove(name);
        self.clock += 1;
        self.last_used.insert(name.into(), self.clock);
        self.by_age.insert(self.clock, name.into());
    }

    fn remove(&mut self, name: &str) {
        if let Some(last_used) = self.last_used.remove(name) {
            self.by_age.remove(&last_used);
        }
    }

    fn keep_in_memory(&mut self, name: String, bytes: &Bytes) {
        self.in_memory.truncate(MAX_MEMORY_CHUNKS - 1);
        self.in_memory.push_front((name, bytes.clone()));
    }

    fn is_lease_valid(&self, lease: &CacheLease) -> bool {
        self.invalidated_at.get(&lease.prefix).is_none_or(|invalidated_at| *invalidated_at <= lease.issued_at)
    }
}

impl ChunkCache {
    pub fn new(directory: Dir) -> Self {
        Self { directory, state: Mutex::default() }
    }

    /// Adopts the files of an earlier process, and enables caching up to `capacity_bytes`.
    pub fn open(&self, capacity_bytes: u64) -> Result<()> {
        self.directory.create()?;
        let mut state = self.state.lock();
        state.capacity = (capacity_bytes / CHUNK_BYTES) as usize;
        self.load_file_names(&mut state)?;
        let capacity = state.capacity;
        self.evict_down_to(&mut state, capacity)
    }

    fn load_file_names(&self, state: &mut CacheState) -> Result<()> {
        if !state.is_listed {
            for name in self.directory.list()? {
                state.touch(&name);
            }
            state.is_listed = true;
        }
        Ok(())
    }

    fn evict_down_to(&self, state: &mut CacheState, count: usize) -> Result<()> {
        while let Some(oldest) = state.by_age.values().next().filter(|_| state.by_age.len() > count).cloned() {
            self.directory.remove(&oldest)?;
            state.remove(&oldest);
        }
        Ok(())
    }

    pub fn acquire_lease(&self, segment: &Path) -> CacheLease {
        CacheLease { prefix: format_name_prefix(segment), issued_at: self.state.lock().clock }
    }

    /// The cached chunk with the hash `chunk_hash`, if it is intact.
    pub fn get(&self, lease: &CacheLease, chunk_hash: &Hash) -> Option<Bytes> {
        let name = lease.format_file_name(chunk_hash);
        let state = self.state.lock();
        if let Some((_, bytes)) = state.in_memory.iter().find(|(cached_name, _)| *cached_name == name) {
            return Some(bytes.clone());
        }
        if !state.last_used.contains_key(&name) {
            return None;
        }
        drop(state);
        let bytes = Bytes::from(self.directory.read(&name).ok()?.filter(|bytes| Hash::digest(bytes) == *chunk_hash)?);
        let mut state = self.state.lock();
        if state.last_used.contains_key(&name) {
            state.touch(&name);
            state.keep_in_memory(name, &bytes);
        }
        Some(bytes)
    }

    /// Caches a chunk that a reader is about to use, on disk and in memory.
    pub fn put_with_memory_copy(&self, lease: &CacheLease, chunk_hash: &Hash, bytes: &Bytes) {
        self.put(lease, chunk_hash, bytes);
        let mut state = self.state.lock();
        if state.is_lease_valid(lease) {
            state.keep_in_memory(lease.format_file_name(chunk_hash), bytes);
        }
    }

    /// Caches a chunk on disk. A write failure is ignored.
    pub fn put(&self, lease: &CacheLease, chunk_hash: &Hash, bytes: &[u8]) {
        let name = lease.format_file_name(chunk_hash);
        let mut state = self.state.lock();
        let Some(max_other_files) = state.capacity.checked_sub(1).filter(|_| state.is_lease_valid(lease)) else {
            return;
        };
        if self.evict_down_to(&mut state, max_other_files).is_ok() {
            // Even a file that a failure leaves half written must be counted, and found by an erasure.
            state.touch(&name);
            let file = self.directory.open(&name, Access::Write);
            let _ = file.and_then(|file| file.truncate(0).and_then(|()| file.write(0, bytes)));
        }
    }

    /// Durably removes every chunk of `segment`, and expires its leases.
    pub fn invalidate_segment(&self, segment: &Path) -> Result<()> {
        let prefix = format_name_prefix(segment);
        let mut state = self.state.lock();
        // A start that accepts data loss gets here before the cache is opened.
        self.load_file_names(&mut state)?;
        state.clock += 1;
        let now = state.clock;
        state.invalidated_at.insert(prefix.clone(), now);
        state.in_memory.retain(|(name, _)| !name.starts_with(&prefix));
        let names = state.last_used.range(prefix.clone()..).map(|(name, _)| name.clone());
        for name in names.take_while(|name| name.starts_with(&prefix)).collect::<Vec<_>>() {
            self.directory.remove(&name)?;
            state.remove(&name);
        }
        crate::disk::ignore_not_found(self.directory.sync()).map(drop)
    }
}
