//! What the monitor keeps between rounds, and its file format.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    str::FromStr,
};

use counterfoil_log::disk::Dir;
use counterfoil_verify::{SignedCheckpoint, leaf::Time};
use serde::{Deserialize, Serialize};

use super::alert::Alert;
use crate::{Error, Result};

const FORMAT: &str = "counterfoil/monitor/v1";

/// What earlier rounds observed. The default is the state before the first round. Parse a saved one with `str::parse`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MonitorState {
    pub(super) format: String,
    /// The largest checkpoint of each feed, by origin.
    pub(super) checkpoints: BTreeMap<String, SignedCheckpoint>,
    /// The largest size that each replica has served of each feed, by URL and then by origin.
    #[serde(rename = "shown")]
    pub(super) served_sizes: BTreeMap<String, BTreeMap<String, u64>>,
    /// When each feed was last known to be fully cosigned, or else when it was first seen, by origin.
    pub(super) fresh_at: BTreeMap<String, Time>,
    /// The heads up to which receipts have been matched against the query, as a `since` parameter.
    #[serde(rename = "matched")]
    pub(super) matched_heads: Option<String>,
    /// The alerts that the webhook has received, and that still apply.
    #[serde(rename = "sent")]
    pub(super) delivered_alerts: BTreeSet<Alert>,
}

impl MonitorState {
    /// How many feeds have a saved checkpoint.
    pub fn feed_count(&self) -> usize {
        self.checkpoints.len()
    }

    /// Replaces the file at `path` with this state, atomically and durably.
    pub fn save(&self, path: &Path) -> Result<()> {
        let absolute_path = std::path::absolute(path).map_err(|source| Error::File { path: path.into(), source })?;
        let (Some(directory), Some(file_name)) = (absolute_path.parent(), absolute_path.file_name()) else {
            return Err(Error::InvalidStatePath { path: path.into() });
        };
        let json = serde_json::to_vec_pretty(self).expect("every map in the state has string keys");
        Ok(Dir::local(directory).replace(&file_name.to_string_lossy(), &json)?)
    }
}

impl Default for MonitorState {
    fn default() -> Self {
        Self {
            format: FORMAT.into(),
            checkpoints: BTreeMap::new(),
            served_sizes: BTreeMap::new(),
            fresh_at: BTreeMap::new(),
            matched_heads: None,
            delivered_alerts: BTreeSet::new(),
        }
    }
}

impl FromStr for MonitorState {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        match serde_json::from_str::<Self>(json) {
            Ok(state) if state.format == FORMAT => Ok(state),
            _ => Err(Error::UnsupportedMonitorState),
        }
    }
}
