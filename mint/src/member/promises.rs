//! A member's voting state, and the rule that a promise is synced before anyone learns of it.

use counterfoil_shard::group::{Incarnation, Promises, VoteError, VoterState};
use counterfoil_verify::{Hash, Head, record::Record, roster::EpochFeed, shard::Ballot};
use serde::{Deserialize, Serialize};

use crate::{
    context::ShardContext,
    error::ServiceError,
    peer::error::PeerError,
    storage::state_store::{ShardStateStore, StateKey},
};

/// The promises that are stored in sled, with postcard. Heads are not among them, because the feed holds every entry
/// that this member has cosigned.
#[derive(Default, Serialize, Deserialize)]
pub struct StoredPromises {
    pub incarnations: Vec<Incarnation>,
    pub freeze_ballot: Option<Ballot>,
    pub endorsed: Option<(Ballot, Record)>,
}

impl StoredPromises {
    fn from_promises(promises: &Promises<Head, Record>) -> Self {
        Self {
            incarnations: promises.incarnations.clone(),
            freeze_ballot: promises.freeze_ballot,
            endorsed: promises.endorsed.clone(),
        }
    }

    fn matches_promises(&self, promises: &Promises<Head, Record>) -> bool {
        self.incarnations == promises.incarnations
            && self.freeze_ballot == promises.freeze_ballot
            && self.endorsed == promises.endorsed
    }
}

/// The voting state of one member in one epoch.
pub struct DurableVoter {
    /// A change that a response depends on must go through [`Self::update_durably`].
    pub state: VoterState<Head, Record>,
    record_id: Hash,
    /// What this process last wrote. It starts empty, so the first update always writes.
    stored: StoredPromises,
}

impl DurableVoter {
    /// Creates the state with which this process joins the epoch. See [`super::GroupMember::open`].
    pub fn load(
        context: &ShardContext,
        epoch_feed: &EpochFeed,
        member_index: usize,
        was_superseded: bool,
    ) -> Result<Self, ServiceError> {
        let record_id = epoch_feed.record.id();
        let group = &epoch_feed.epoch().group;
        let stored: Option<StoredPromises> = context.state_store.read_value(StateKey::Promises(record_id))?;
        let state = match group[member_index].boot_id {
            // The record names this process, which cannot have forgotten anything.
            Some(boot_id) if boot_id == context.boot_id => VoterState::new_initial(member_index, group.len(), boot_id),
            Some(successor_boot_id) if was_superseded => VoterState {
                incarnation: Incarnation { number: 0, boot_id: context.boot_id },
                ..VoterState::new_initial(member_index, group.len(), successor_boot_id)
            },
            _ => {
                let mut promises = Promises::new(group.len());
                if let Some(stored) = stored.filter(|stored| stored.incarnations.len() == group.len()) {
                    promises.incarnations = stored.incarnations;
                    promises.freeze_ballot = stored.freeze_ballot;
                    promises.endorsed = stored.endorsed;
                }
                let branches = context.store().list_branches(epoch_feed.key.name());
                promises.heads.extend(branches.iter().map(|feed| feed.head()));
                VoterState::new_recovering(member_index, context.boot_id, promises)
            }
        };
        Ok(Self { state, record_id, stored: StoredPromises::default() })
    }

    /// Runs `update`, and syncs any changed promise before it returns the result, even if `update` fails.
    pub fn update_durably<T>(
        &mut self,
        state_store: &ShardStateStore,
        update: impl FnOnce(&mut VoterState<Head, Record>) -> Result<T, VoteError>,
    ) -> Result<T, PeerError> {
        let result = update(&mut self.state);
        self.sync_promises(state_store)?;
        result.map_err(PeerError::VoteRejected)
    }

    /// Writes and syncs the promises, if they differ from those last written.
    pub fn sync_promises(&mut self, state_store: &ShardStateStore) -> Result<(), ServiceError> {
        if !self.stored.matches_promises(&self.state.promises) {
            let promises = StoredPromises::from_promises(&self.state.promises);
            state_store.write_value(StateKey::Promises(self.record_id), &promises)?;
            self.stored = promises;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::golden::create_hash;

    const BALLOT: Ballot = Ballot { round: 2, boot_id: 7 };

    fn create_voter() -> DurableVoter {
        let state = VoterState::new_initial(0, 3, 7);
        DurableVoter { state, record_id: create_hash(1), stored: StoredPromises::default() }
    }

    #[test]
    fn a_freeze_is_not_reported_until_it_is_stored() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("shards");
        std::fs::write(&path, "a file in the place of sled's directory").unwrap();
        let state_store = ShardStateStore::new(path.clone());
        let mut voter = create_voter();

        let result = voter.update_durably(&state_store, |state| state.freeze(BALLOT));
        assert!(matches!(result, Err(PeerError::Rejected(ServiceError::StateStore { .. }))));

        // The repeated request changes nothing in memory, and must still write.
        std::fs::remove_file(&path).unwrap();
        voter.update_durably(&state_store, |state| state.freeze(BALLOT)).unwrap();
        let stored: StoredPromises = state_store.read_value(StateKey::Promises(voter.record_id)).unwrap().unwrap();
        assert_eq!(stored.freeze_ballot, Some(BALLOT));
    }
}
