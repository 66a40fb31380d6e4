//! Starts a member for each current epoch whose group includes this replica, and stops it when the epoch ends.

use std::{collections::BTreeMap, sync::Arc};

use counterfoil_shard::group::VoteError;
use counterfoil_verify::{Hash, roster::EpochFeed};
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    context::ShardContext,
    error::ServiceError,
    leader::{ActiveTerm, spawn_minter},
    member::GroupMember,
    storage::state_store::StateKey,
};

/// This process's part in one epoch.
#[derive(Clone)]
pub struct Membership {
    pub member: Arc<GroupMember>,
    /// Holds a term while this process is the epoch's minter.
    pub active_term: Arc<ActiveTerm>,
}

impl Membership {
    /// Starts the member's background loop, and its minter thread if it can mint.
    fn start(member: Arc<GroupMember>, tasks: &TaskTracker) -> Result<Self, ServiceError> {
        let active_term = Arc::new(ActiveTerm::default());
        tasks.spawn(member.cancellation.clone().run_until_cancelled_owned(member.clone().run_maintenance()));
        if member.info().can_mint {
            spawn_minter(member.clone(), active_term.clone(), tasks.token()).map_err(|error| {
                // The next update starts another member, so this one's loop must end.
                member.cancellation.cancel();
                ServiceError::SpawnMinter(error)
            })?;
        }
        Ok(Self { member, active_term })
    }
}

/// This process's memberships, by the id of the epoch's record.
#[derive(Default)]
pub struct Memberships(Mutex<BTreeMap<Hash, Membership>>);

impl Memberships {
    pub fn get(&self, record_id: &Hash) -> Option<Membership> {
        self.0.lock().get(record_id).cloned()
    }

    pub fn list_all(&self) -> Vec<Membership> {
        self.0.lock().values().cloned().collect()
    }

    pub fn take_all(&self) -> Vec<Membership> {
        std::mem::take(&mut *self.0.lock()).into_values().collect()
    }

    /// Leaves the epochs that have been superseded, and then joins the current ones. It blocks.
    pub fn sync_with_roster(
        &self,
        context: &Arc<ShardContext>,
        tasks: &TaskTracker,
        shutdown: &CancellationToken,
    ) -> Result<(), ServiceError> {
        let metadata = context.store().metadata();
        let witness = context.replica.witness_key();
        let tip_records = metadata.roster.shards().values().flat_map(|shard| shard.tips());
        let tips: Vec<_> =
            tip_records.filter_map(|record| metadata.roster.get_epoch_feed_by_record(&record.id())).collect();
        let ended_members = self.stop_members_except(&tips);
        for member in &ended_members {
            context.state_store.remove_value(StateKey::Snapshot(member.record_id()))?;
        }
        for tip in tips.into_iter().filter(|tip| self.get(&tip.record.id()).is_none()) {
            let Some(member_index) = tip.epoch().find_member_index(&witness) else { continue };
            let was_superseded = ended_members.iter().any(|ended| {
                ended.epoch().shard == tip.epoch().shard && ended.get_vote() == Err(VoteError::Superseded)
            });
            let member =
                GroupMember::open(context.clone(), tip.clone(), member_index, was_superseded, shutdown.child_token())?;
            let membership = Membership::start(member, tasks)?;
            self.0.lock().insert(tip.record.id(), membership);
        }
        Ok(())
    }

    /// Removes, cancels and returns the members of every epoch that is not among `tips`.
    fn stop_members_except(&self, tips: &[&EpochFeed]) -> Vec<Arc<GroupMember>> {
        let has_ended = |record_id: &Hash, _: &mut Membership| tips.iter().all(|tip| tip.record.id() != *record_id);
        let ended_members: Vec<_> =
            self.0.lock().extract_if(.., has_ended).map(|(_, membership)| membership.member).collect();
        for member in &ended_members {
            member.cancellation.cancel();
        }
        ended_members
    }
}
