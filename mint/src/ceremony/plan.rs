//! Plans an epoch's record: a shard's first, or by steps 1 to 3 of a ceremony its next.

use std::{sync::Arc, time::Duration};

use counterfoil_api::{CeremonyPlan, ReadBack, ShardStatus};
use counterfoil_shard::ceremony::FreezeFindings;
use counterfoil_verify::{
    record::Change,
    roster::{EpochFeed, Roster},
    shard::{DirectiveAction, Epoch, majority_size},
};

use super::{
    coordinator::Coordinator,
    group::{GroupPlanner, OnlineWitness, OnlineWitnesses, list_active_witnesses},
    inventory::Inventory,
    quarantine::Quarantine,
};
use crate::{
    blocking::run_blocking,
    error::{CeremonyError, RequestError, ServiceError},
    peer::wire::{PeerRequest, PeerResponse},
};

const MIN_OWNERS: usize = 2;
const INFO_TIMEOUT: Duration = Duration::from_secs(1);

impl Coordinator {
    /// Returns the epoch for owners to sign. `status` is the shard's status, or `None` if the shard does not exist yet.
    ///
    /// For an existing shard this freezes the group, but only after every other check has passed and the new key exists.
    pub async fn plan_epoch(
        mut self,
        roster: &Roster,
        quarantine: Arc<Quarantine>,
        shard: &str,
        status: Option<ShardStatus>,
        plan: CeremonyPlan,
    ) -> Result<Epoch, ServiceError> {
        let previous = check_plan(roster, shard, status.as_ref(), &plan)?;
        let online_witnesses = self.find_online_witnesses(roster, previous).await;
        let voter_count = online_witnesses.values().filter(|witness| witness.info.can_vote).count();
        let has_majority = previous.is_none_or(|previous| voter_count >= majority_size(previous.epoch().group.len()));
        let unchecked = FreezeFindings { has_majority, ..FreezeFindings::default() }.check_preconditions(plan.force)?;

        let previous_epoch = previous.map(EpochFeed::epoch);
        let planner = GroupPlanner {
            context: &self.context,
            roster,
            plan: &plan,
            previous: previous_epoch,
            online_witnesses: &online_witnesses,
            is_forced: !unchecked.is_empty(),
        };
        let mut epoch = planner.draft_epoch(shard)?;
        epoch.validate()?;
        epoch.key = self.create_feed_key(&epoch, previous_epoch, &online_witnesses).await?;

        let (Some(previous), Some(authority), Some(status)) = (previous, &plan.freeze, status) else {
            return Ok(epoch);
        };
        let freeze = self.freeze_group(previous, authority).await?;
        let inventory = Inventory {
            context: self.context.clone(),
            quarantine,
            previous: previous.clone(),
            status,
            freeze,
            may_force: plan.force,
        };
        run_blocking(move || inventory.complete_epoch(epoch)).await
    }

    /// Asks every active witness whether it is up, and whether it has a vote in `previous`.
    async fn find_online_witnesses(&self, roster: &Roster, previous: Option<&EpochFeed>) -> OnlineWitnesses {
        let keys: Vec<_> = list_active_witnesses(roster).map(|member| member.keys.witness.clone()).collect();
        let request = PeerRequest::GetInfo { epoch: previous.map(|previous| previous.record.id()) };
        let mut online_witnesses = OnlineWitnesses::new();
        for reply in self.call_witnesses(&keys, request, INFO_TIMEOUT).await {
            let Ok(PeerResponse::Info(info)) = reply.result else { continue };
            let key = &keys[reply.index];
            // Of a replica and its clone, keep the process that has the vote.
            if info.can_vote || online_witnesses.get(key).is_none_or(|known| !known.info.can_vote) {
                online_witnesses.insert(key.clone(), OnlineWitness { link: reply.link, info });
            }
        }
        online_witnesses
    }
}

/// Checks the preconditions that need no freeze. Returns the epoch that the new one follows, if the shard exists.
fn check_plan<'a>(
    roster: &'a Roster,
    shard: &str,
    status: Option<&ShardStatus>,
    plan: &CeremonyPlan,
) -> Result<Option<&'a EpochFeed>, ServiceError> {
    Epoch::validate_reason(&plan.reason).map_err(CeremonyError::InvalidReason)?;
    let owners = roster.policy().owners();
    if owners.len() < MIN_OWNERS {
        return Err(CeremonyError::TooFewOwners { owner_count: owners.len() }.into());
    }
    let (status, freeze) = match (status, &plan.freeze) {
        (None, None) => return Ok(None),
        (None, Some(_)) => return Err(ServiceError::ShardNotFound { shard: shard.into() }),
        (Some(_), None) => return Err(CeremonyError::ShardExists { shard: shard.into() }.into()),
        (Some(status), Some(freeze)) => (status, freeze),
    };
    if !freeze.is_signed_by_any(owners) {
        return Err(RequestError::UnauthorizedFreeze.into());
    }
    if plan.read_back != Some(ReadBack { epoch: status.epoch, token: status.token }) {
        return Err(CeremonyError::ReadBackMismatch { epoch: status.epoch, token: status.token }.into());
    }
    match freeze.change() {
        Change::Directive { action: DirectiveAction::Freeze { epoch: record_id }, .. }
            if *record_id == status.record || status.rivals.contains(record_id) =>
        {
            Ok(roster.get_epoch_feed_by_record(record_id))
        }
        _ => Err(CeremonyError::StaleFreeze { epoch: status.epoch }.into()),
    }
}
