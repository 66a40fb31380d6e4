//! Step 4 of a ceremony: has the group endorse the next epoch's record (phase 2 of Paxos), and logs it.

use counterfoil_log::metadata::{ROSTER_KIND, RosterEntry};
use counterfoil_shard::group;
use counterfoil_verify::{record::Record, roster::EpochFeed, shard::Epoch};

use super::coordinator::{Coordinator, MAX_ATTEMPTS, sleep_with_jitter};
use crate::{
    blocking::run_blocking,
    error::{CeremonyError, ServiceError},
    member::build_activation_record,
    peer::wire::{MemberRequest, PeerResponse},
};

/// An epoch record that may be logged.
struct Decision {
    record: Record,
    /// The signatures of a majority of the previous group. A forced record has none.
    activation: Option<Record>,
}

impl Coordinator {
    /// Puts the signed epoch record `record` into effect, logging it as `writer`.
    ///
    /// Returns the record that took effect. That is another one if a majority may have endorsed it earlier.
    pub async fn activate_epoch(mut self, writer: &str, record: Record) -> Result<Record, ServiceError> {
        let epoch = record.epoch().ok_or(CeremonyError::NotCeremonyRecord { record_id: record.id() })?;
        for attempt in 1..=MAX_ATTEMPTS {
            let Some(previous) = self.check_activation(&record, epoch)? else { return Ok(record) };
            let decision = if epoch.forced {
                Some(Decision { record: record.clone(), activation: None })
            } else {
                self.collect_endorsements(&previous, &record).await?
            };
            if let Some(decision) = decision {
                return self.log_decision(writer, decision).await;
            }
            sleep_with_jitter(attempt).await;
        }
        Err(CeremonyError::NotEndorsed { attempt_count: MAX_ATTEMPTS }.into())
    }

    /// Checks that `record`, which describes `epoch`, may take effect. Returns the epoch that it follows, or `None` if
    /// it has already taken effect.
    fn check_activation(&self, record: &Record, epoch: &Epoch) -> Result<Option<EpochFeed>, ServiceError> {
        let metadata = self.context.store().metadata();
        let roster = &metadata.roster;
        let previous_id = epoch.previous.ok_or(CeremonyError::NotCeremonyRecord { record_id: record.id() })?;
        let shard = roster
            .shards()
            .get(&epoch.shard)
            .ok_or_else(|| ServiceError::ShardNotFound { shard: epoch.shard.clone() })?;
        roster.validate_record(record).map_err(CeremonyError::InvalidRecord)?;
        if shard.get_record(&record.id()).is_some() {
            return Ok(None);
        }
        let names_every_tip =
            shard.tips().iter().all(|tip| tip.id() == previous_id || epoch.overrules.contains(&tip.id()));
        let previous = roster
            .get_epoch_feed_by_record(&previous_id)
            .filter(|previous| names_every_tip && epoch.is_successor_of(previous.epoch()))
            .ok_or(CeremonyError::StaleProposal { epoch: epoch.epoch })?;
        if !roster.get_owner_record().is_ok_and(|owners| owners.authorizes_command(record)) {
            return Err(CeremonyError::OwnersChanged { epoch: epoch.epoch }.into());
        }
        if epoch.forced && self.context.network.find_minter_link(&previous_id).is_some() {
            return Err(CeremonyError::ForceNotNeeded.into());
        }
        self.check_cut_keeps_final_batches(previous, epoch)?;
        Ok(Some(previous.clone()))
    }

    /// Checks that the cut of `next` includes every batch of `previous` that this replica knows to be final.
    fn check_cut_keeps_final_batches(&self, previous: &EpochFeed, next: &Epoch) -> Result<(), ServiceError> {
        // On a forked feed, a clone's cosignature can make a batch look final although no client was told so.
        let [feed] = &self.context.store().list_branches(previous.key.name())[..] else { return Ok(()) };
        let final_size = feed.get_quorum_size(&previous.quorum);
        let mut is_covered = final_size == 0;
        for checkpoint in next.cut.iter().filter(|checkpoint| checkpoint.head.size >= final_size) {
            is_covered |= checkpoint.head.size > feed.size() || feed.contains_head(&checkpoint.head)?;
        }
        if is_covered { Ok(()) } else { Err(CeremonyError::CutOmitsFinalBatch { final_size }.into()) }
    }

    /// Freezes the group of `previous`, and asks it to endorse `proposed`, or the latest record that a member has
    /// already endorsed. Returns `None` if no majority endorsed it under this ballot.
    async fn collect_endorsements(
        &mut self,
        previous: &EpochFeed,
        proposed: &Record,
    ) -> Result<Option<Decision>, ServiceError> {
        let freeze = self.freeze_group(previous, proposed).await?;
        if !freeze.has_majority {
            return Err(CeremonyError::GroupDown { epoch: previous.epoch().epoch }.into());
        }
        let record = group::find_latest_endorsed_record(freeze.reports.iter()).unwrap_or(proposed).clone();
        let mut activation = build_activation_record(&record, freeze.ballot);
        let mut votes = Vec::new();
        let request = MemberRequest::Endorse { record: record.clone(), ballot: freeze.ballot };
        for (member_index, response) in self.call_group(previous, request).await? {
            let witness = &previous.epoch().group[member_index].witness;
            if let PeerResponse::Voted(vote, signature) = response
                && vote.member_index == member_index
                && witness.matches_signature(&signature)
                && witness.verify(&activation.note().text, &signature).is_ok()
            {
                activation = activation.with_signature(signature);
                votes.push(vote);
            }
        }
        let is_endorsed = group::is_majority(previous.epoch().group.len(), votes.iter());
        Ok(is_endorsed.then_some(Decision { record, activation: Some(activation) }))
    }

    /// Logs the record and its activation in one entry, and returns the record.
    async fn log_decision(&self, writer: &str, decision: Decision) -> Result<Record, ServiceError> {
        let mut records = vec![decision.record.clone()];
        records.extend(decision.activation);
        let replica = self.context.replica.clone();
        let writer = writer.to_owned();
        run_blocking(move || replica.log_entry(ROSTER_KIND, &writer, &RosterEntry { records })).await?;
        self.context.notify_append();
        Ok(decision.record)
    }
}
