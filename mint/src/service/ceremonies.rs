//! The steps of a ceremony that clients ask this replica to coordinate.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use counterfoil_api::{CeremonyPlan, CeremonyReport};
use counterfoil_shard::ShardErrorKind;
use counterfoil_verify::{record::Record, shard::Epoch};

use super::ShardService;
use crate::{
    blocking::run_blocking,
    ceremony::{
        Coordinator,
        post_check::{Probe, log_report},
    },
    error::ServiceError,
    peer::request::{ShardRequest, ShardResponse},
};

/// How long the post-check waits for the new epoch's minter.
const NEW_MINTER_TIMEOUT: Duration = Duration::from_secs(20);

impl ShardService {
    /// Steps 1 to 3: returns the first or next epoch of `shard`, for owners to sign. An existing shard is frozen.
    pub async fn plan_epoch(self: &Arc<Self>, shard: &str, plan: CeremonyPlan) -> Result<Epoch, ServiceError> {
        let coordinator = self.acquire_coordinator().await;
        let metadata = self.context.store().metadata();
        let service = self.clone();
        let shard_name = shard.to_owned();
        let status = run_blocking(move || service.find_shard_status(&shard_name)).await;
        coordinator.plan_epoch(&metadata.roster, self.quarantine.clone(), shard, status, plan).await
    }

    /// Step 4: puts the signed epoch record `record` into effect, logging it as `writer`.
    ///
    /// Returns the record that took effect. That is another one if a majority may have endorsed it earlier.
    pub async fn activate_epoch(self: &Arc<Self>, writer: &str, record: Record) -> Result<Record, ServiceError> {
        self.acquire_coordinator().await.activate_epoch(writer, record).await
    }

    /// Steps 5 to 7 of the ceremony that began the current epoch of `shard`: runs the post-check, and logs the report
    /// as `writer`. If a report has already been logged, it returns that one.
    pub async fn finish_ceremony(self: &Arc<Self>, writer: &str, shard: &str) -> Result<CeremonyReport, ServiceError> {
        let epoch_feed = self.context.get_current_epoch(shard)?;
        let service = self.clone();
        let shard_name = shard.to_owned();
        let (reports, probe) = run_blocking(move || {
            let reports = service.get_shard_detail(&shard_name)?.sheets;
            Probe::choose(&service.context, &service.quarantine, &shard_name).map(|probe| (reports, probe))
        })
        .await?;
        if let Some(report) = reports.into_iter().find(|report| report.record == epoch_feed.record.id()) {
            return Ok(report);
        }
        let response = self.send_probe(shard, &probe).await?;
        let report = probe.check_response(&self.context, &epoch_feed, &response.json)?;
        let context = self.context.clone();
        let writer = writer.to_owned();
        run_blocking(move || log_report(&context, &writer, &report).map(|()| report)).await
    }

    /// Waits until this process runs no other step 1 to 4.
    async fn acquire_coordinator(self: &Arc<Self>) -> Coordinator {
        let round = self.ceremony_round.clone().lock_owned().await;
        Coordinator::new(self.context.clone(), self.clone(), round)
    }

    async fn send_probe(&self, shard: &str, probe: &Probe) -> Result<ShardResponse, ServiceError> {
        let request = ShardRequest::Probe(probe.entry_json.clone());
        let deadline = Instant::now() + NEW_MINTER_TIMEOUT;
        loop {
            match self.route_request(shard, &request).await {
                Err(error) if error.kind() == ShardErrorKind::NoMajority && Instant::now() < deadline => {}
                result => return result,
            }
        }
    }
}
