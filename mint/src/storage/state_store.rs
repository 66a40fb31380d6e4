//! What a member stores in sled for each epoch: its promises, and a snapshot of the ledger with its consumed set.
//!
//! Either may be lost. Promises are copied from the group at every start, and a ledger is replayed from its feed.

use std::path::PathBuf;

use counterfoil_verify::Hash;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use crate::{error::ServiceError, peer::wire::encode_postcard};

/// The name of sled's directory within the data directory.
pub const STATE_DIRECTORY: &str = "shards";
const CACHE_BYTES: u64 = 1 << 20;

/// A sled key. Each variant holds the id of an epoch's record.
#[derive(Clone, Copy)]
pub enum StateKey {
    Promises(Hash),
    Snapshot(Hash),
}

impl StateKey {
    /// The prefix carries the version of the value's format.
    fn encode(self) -> String {
        match self {
            Self::Promises(record_id) => format!("promises/v1/{record_id}"),
            Self::Snapshot(record_id) => format!("snapshot/v1/{record_id}"),
        }
    }
}

/// The sled database of a replica's shards. Every method but `new` may block.
pub struct ShardStateStore {
    directory: PathBuf,
    /// Opened on first use, so that a replica that is in no group has no such directory.
    database: Mutex<Option<sled::Db>>,
}

impl ShardStateStore {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, database: Mutex::default() }
    }

    /// Reads the value of `key`. A value that cannot be decoded counts as absent.
    pub fn read_value<T: DeserializeOwned>(&self, key: StateKey) -> Result<Option<T>, ServiceError> {
        let bytes = self.with_database(|database| database.get(key.encode()))?;
        Ok(bytes.and_then(|bytes| postcard::from_bytes(&bytes).ok()))
    }

    /// Encodes `value` with postcard, writes it and syncs.
    pub fn write_value(&self, key: StateKey, value: &impl Serialize) -> Result<(), ServiceError> {
        self.write_bytes(key, &encode_postcard(value))
    }

    /// Writes an encoded value and syncs.
    pub fn write_bytes(&self, key: StateKey, bytes: &[u8]) -> Result<(), ServiceError> {
        self.with_database(|database| {
            database.insert(key.encode(), bytes)?;
            database.flush()?;
            Ok(())
        })
    }

    /// Removes the value of `key`, without a sync.
    pub fn remove_value(&self, key: StateKey) -> Result<(), ServiceError> {
        self.with_database(|database| database.remove(key.encode()))?;
        Ok(())
    }

    /// Closes the database. The next operation opens it again.
    pub fn close(&self) {
        *self.database.lock() = None;
    }

    /// Runs `operation` on the database, which is opened if necessary.
    pub fn with_database<T>(&self, operation: impl FnOnce(&sled::Db) -> sled::Result<T>) -> Result<T, ServiceError> {
        match self.open_database().and_then(|database| operation(&database)) {
            Ok(output) => Ok(output),
            Err(source) => {
                // After a failed write, sled accepts no more until it has been reopened.
                self.close();
                Err(ServiceError::StateStore { directory: self.directory.clone(), source: Box::new(source) })
            }
        }
    }

    fn open_database(&self) -> sled::Result<sled::Db> {
        let mut database = self.database.lock();
        if let Some(database) = &*database {
            return Ok(database.clone());
        }
        let config = sled::Config::new().path(&self.directory).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        Ok(database.insert(config.open()?).clone())
    }
}
