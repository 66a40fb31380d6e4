//! The state that owner operations share.

use counterfoil_api::now;
use counterfoil_verify::{
    VerifierKey,
    record::{Change, OwnerCommand, Record},
    roster::Roster,
};

use super::error::{OwnerError, Result};
use crate::Client;

/// One replica, and a snapshot of its roster.
///
/// The snapshot is not updated, so open a new session after committing a change of owners or a shard's epoch.
pub struct OwnerSession {
    pub(super) client: Client,
    pub(super) roster: Roster,
}

impl OwnerSession {
    /// Fetches the roster, with failover, and pins the replica that responded.
    ///
    /// Later calls do not fail over, because records are built from that replica's keys, heads and state.
    pub async fn open(client: &Client) -> Result<Self> {
        let roster = client.get_roster().await?;
        Ok(Self { client: client.pin_replica(), roster })
    }

    /// The roster as it was when the session was opened.
    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Returns the unsigned record of `command` under the current owners. It fails while owner changes conflict.
    pub fn build_command(&self, command: OwnerCommand) -> Result<Record> {
        let owner_record = self.get_owner_record()?.id();
        Ok(Record::new(now(), Change::Command { owner_record, command }))
    }

    pub(super) fn get_owner_record(&self) -> Result<&Record> {
        self.roster.get_owner_record().map_err(OwnerError::RecordRejected)
    }
}

/// Returns true if `name_or_key` is the name of `key`, or its full text.
pub(super) fn matches_name_or_key(key: &VerifierKey, name_or_key: &str) -> bool {
    key.name() == name_or_key || key.to_string() == name_or_key
}
