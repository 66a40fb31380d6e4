//! The `feed` file, which identifies the feed or branch that a directory stores.

use counterfoil_verify::VerifierKey;
use serde::{Deserialize, Serialize};

use super::META_FILE;
use crate::{CorruptionCause, Error, Result, disk::Dir, frame, segment};

const FORMAT: &str = "counterfoil/feed/v1";

/// The key of a feed, and where a branch of it diverges.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FeedDescriptor {
    pub key: VerifierKey,
    /// For a branch: the number of its parent, and the first entry that differs.
    pub branch_point: Option<(usize, u64)>,
}

impl FeedDescriptor {
    /// Loads the descriptor in `directory`. Returns `None` if a crash left the directory without any content.
    pub fn load(directory: &Dir) -> Result<Option<Self>> {
        let path = directory.path().join(META_FILE);
        match frame::load_value::<String>(directory, META_FILE)? {
            None if segment::list_segments(directory)?.is_empty() => Ok(None),
            None => Err(Error::corrupted(&path, 0, CorruptionCause::MissingFile)),
            Some(format) if format != FORMAT => Err(Error::UnsupportedFormat(path)),
            Some(_) => Ok(frame::load_value::<(String, Self)>(directory, META_FILE)?.map(|(_, descriptor)| descriptor)),
        }
    }

    /// Creates `directory` and durably writes the descriptor in it.
    pub fn save(&self, directory: &Dir) -> Result<()> {
        directory.create()?;
        frame::save_value(directory, META_FILE, &(FORMAT, self))
    }

    /// The index of the first entry that the directory stores.
    pub fn start_index(&self) -> u64 {
        self.branch_point.map_or(0, |(_, start)| start)
    }
}
