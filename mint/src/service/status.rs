//! What this replica knows of each shard, its signer and its requests. Every method may block.

use std::time::Instant;

use counterfoil_api::{ShardDetail, ShardState, ShardStatus, SignerStatus, TraceResponse};
use counterfoil_verify::{
    Hash,
    record::Record,
    shard::{FencingToken, Shard},
};

use super::{ShardService, membership::Membership};
use crate::{
    ceremony::post_check::list_reports, error::ServiceError, history::build_trace, leader::build_signer_status,
    member::GroupMember,
};

impl ShardService {
    /// Returns the status of every shard of the cluster.
    pub fn list_shard_statuses(&self) -> Vec<ShardStatus> {
        let metadata = self.context.store().metadata();
        metadata.roster.shards().iter().filter_map(|(name, shard)| self.build_shard_status(name, shard)).collect()
    }

    pub(super) fn find_shard_status(&self, name: &str) -> Option<ShardStatus> {
        self.build_shard_status(name, self.context.store().metadata().roster.shards().get(name)?)
    }

    /// Returns the status, epoch records, ceremony reports and superseded batches of the shard `name`.
    pub fn get_shard_detail(&self, name: &str) -> Result<ShardDetail, ServiceError> {
        let not_found = || ServiceError::ShardNotFound { shard: name.into() };
        let metadata = self.context.store().metadata();
        let shard = metadata.roster.shards().get(name).ok_or_else(not_found)?;
        Ok(ShardDetail {
            sheets: list_reports(self.context.store(), shard)?,
            status: self.build_shard_status(name, shard).ok_or_else(not_found)?,
            records: shard.activated_records().into(),
            quarantine: self.quarantine.list_batches(name)?,
        })
    }

    /// Returns the name and signer status of each shard whose group includes this replica, as far as it has replayed.
    pub fn list_signer_statuses(&self) -> Vec<(String, SignerStatus)> {
        let build_status = |Membership { member, active_term }| {
            (member.epoch().shard.clone(), build_signer_status(&member, active_term.get().as_deref()))
        };
        self.memberships.list_all().into_iter().map(build_status).collect()
    }

    /// Returns the trace of the sign request `request_id`, from whichever shard took it. It needs no minter.
    pub fn get_trace(&self, request_id: &Hash) -> Result<TraceResponse, ServiceError> {
        build_trace(self.context.store(), request_id)
    }

    /// Returns a message for each condition of `shards` that needs an operator.
    pub fn collect_alarms(&self, shards: &[ShardStatus]) -> Vec<String> {
        let mut alarms = Vec::new();
        if let Some(detail) = &*self.membership_error.lock() {
            alarms.push(format!("cannot join the group of a shard: {detail}"));
        }
        for status in shards {
            let shard_alarms = self.collect_shard_alarms(status);
            alarms.extend(shard_alarms.iter().map(|alarm| format!("shard {}: {alarm}", status.shard)));
        }
        alarms
    }

    fn collect_shard_alarms(&self, status: &ShardStatus) -> Vec<String> {
        let member = self.memberships.get(&status.record).map(|membership| membership.member);
        let epoch_error = self.context.get_current_epoch(&status.shard).err();
        let state_alarm = match &epoch_error {
            Some(error) => Some(error.format_detail()),
            None => find_state_alarm(status, member.as_deref()),
        };
        let mut alarms = Vec::from_iter(state_alarm);
        let Some(member) = member else { return alarms };
        for (job, error) in member.list_job_errors() {
            // A job that fails because of the shard's state would repeat that alarm.
            if epoch_error.as_ref().map(std::mem::discriminant) != Some(error.variant) {
                alarms.push(format!("{job}: {}", error.detail));
            }
        }
        for (name, purpose) in &member.ledger_replica.lock().ledger.signer.purposes {
            if let Some(request_id) = purpose.alarm_request_id {
                alarms.push(format!(
                    "sign-extends-only refused a checkpoint of {name}; see `counterfoil trace {request_id}`"
                ));
            }
        }
        alarms
    }

    /// Returns `None` if `shard` has no epoch record.
    fn build_shard_status(&self, name: &str, shard: &Shard) -> Option<ShardStatus> {
        let (record, conflicting_records) = shard.tips().split_first()?;
        let epoch = record.epoch()?;
        let network = &self.context.network;
        let member = self.memberships.get(&record.id()).map(|membership| membership.member);
        let route = network.get_route(&record.id());
        let minter_link = network.find_minter_link(&record.id());
        let can_vote = member.as_ref().is_some_and(|member| member.get_unfrozen_vote().is_ok());
        let (ledger_token, has_violation) = match &member {
            Some(member) => {
                let replica = member.ledger_replica.lock();
                (replica.ledger.token, replica.has_violation())
            }
            None => (FencingToken::default(), false),
        };
        let state = match self.context.get_current_epoch(name) {
            Err(ServiceError::Contested { .. }) => ShardState::Contested,
            Err(_) => ShardState::Stopped,
            Ok(_) if has_violation => ShardState::Stopped,
            Ok(_) if minter_link.is_some() => ShardState::Active,
            Ok(_) if route.is_frozen(Instant::now()) => ShardState::Frozen,
            Ok(_) => ShardState::NoMajority,
        };
        let minter = minter_link.filter(|_| state == ShardState::Active).and_then(|link| network.get_link_member(link));
        Some(ShardStatus {
            shard: name.into(),
            epoch: epoch.epoch,
            token: epoch.token.max(ledger_token).max(route.token),
            state,
            record: record.id(),
            rivals: conflicting_records.iter().map(Record::id).collect(),
            since: record.time(),
            forced: epoch.forced,
            minter: minter.map(|minter| minter.name().into()),
            group: epoch.group.iter().map(|member| member.name.clone()).collect(),
            votes: can_vote,
            fence: epoch.fence,
            custody: epoch.custody.clone(),
            thresholds: epoch.thresholds,
            // Corruption has an alarm of its own, and must not hide the status.
            quarantined: self.quarantine.list_batches(name).map_or(0, |batches| batches.len()),
        })
    }
}

/// Returns why the shard does not mint, or else why `member` has no part in it.
fn find_state_alarm(status: &ShardStatus, member: Option<&GroupMember>) -> Option<String> {
    let alarm = match status.state {
        ShardState::Frozen => "the shard is frozen until a ceremony ends; `counterfoil ceremony run` ends one",
        ShardState::NoMajority => "the shard has no minter with a majority of its group",
        _ if member.is_some_and(GroupMember::is_frozen) => {
            "an unfinished ceremony has frozen this member, which has no vote until a ceremony ends"
        }
        _ => return None,
    };
    Some(alarm.into())
}
