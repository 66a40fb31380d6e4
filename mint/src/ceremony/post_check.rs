//! Steps 5 to 7 of a ceremony: the new minter must reject a batch of an earlier epoch. The report is then logged.

use counterfoil_api::{CeremonyReport, ErrorCode, QuarantinedBatch};
use counterfoil_log::Store;
use counterfoil_shard::{
    ShardErrorKind,
    entry::{Entry, Event},
};
use counterfoil_verify::{roster::EpochFeed, shard::Shard};

use super::quarantine::Quarantine;
use crate::{
    context::ShardContext,
    error::{CeremonyError, ServiceError},
    history::compute_batch_id,
    peer::request::ProbeResponse,
};

/// The kind of the entry that holds a finished ceremony's report.
pub const CEREMONY_REPORT_KIND: &str = "ceremony";

/// An entry of an earlier epoch, for the new minter to reject.
pub struct Probe {
    pub entry_json: String,
    /// The superseded batch that begins with the entry, unless the entry was created for the check.
    batch: Option<QuarantinedBatch>,
}

impl Probe {
    /// Chooses the first entry of the latest superseded batch of `shard`. If there is none, it creates an entry as
    /// the previous epoch would have written it. It blocks.
    pub fn choose(context: &ShardContext, quarantine: &Quarantine, shard: &str) -> Result<Self, ServiceError> {
        let current = context.get_current_epoch(shard)?;
        let store = context.store();
        let metadata = store.metadata();
        let previous = current.epoch().previous.and_then(|id| metadata.roster.get_epoch_feed_by_record(&id));
        let previous = previous.ok_or_else(|| CeremonyError::NoCeremony { shard: shard.into() })?.epoch();
        let superseded_batches = quarantine.log_verdicts(shard)?;
        for batch in superseded_batches.into_iter().rev().filter(|batch| batch.epoch < current.epoch().epoch) {
            if let Some(entry_json) = read_first_entry(store, &batch)? {
                return Ok(Self { entry_json, batch: Some(batch) });
            }
        }
        let entry = Entry {
            subject: None,
            shard: shard.into(),
            epoch: previous.epoch,
            token: previous.token,
            batch: 0,
            event: Event::Tick {},
            trace: None,
            grant: None,
        };
        Ok(Self { entry_json: String::from_utf8_lossy(&entry.to_json()).into(), batch: None })
    }

    /// Returns the ceremony's report, if the minter's `response_json` shows that it rejected the probe as stale without
    /// changing its ledger, and `epoch_feed` is still current.
    pub fn check_response(
        &self,
        context: &ShardContext,
        epoch_feed: &EpochFeed,
        response_json: &[u8],
    ) -> Result<CeremonyReport, ServiceError> {
        let response: ProbeResponse = serde_json::from_slice(response_json)
            .map_err(|source| ServiceError::InvalidJson { subject: "the minter's response to the probe", source })?;
        let epoch = epoch_feed.epoch();
        if response.rejection != Some(ShardErrorKind::StaleEpoch)
            || response.ledger_hash_before != response.ledger_hash_after
            || context.get_current_epoch(&epoch.shard)?.record != epoch_feed.record
        {
            return Err(CeremonyError::PostCheckFailed { epoch: epoch.epoch }.into());
        }
        let signers: Vec<_> = epoch_feed.record.note().signatures.iter().map(|signature| &*signature.name).collect();
        let probe_description = match &self.batch {
            Some(batch) => {
                format!(
                    "The batch {:.16}, cited by the verdict {:.16},",
                    batch.batch,
                    batch.verdict.unwrap_or_default()
                )
            }
            None => "A probe batch, as none was superseded,".into(),
        };
        let evidence = vec![
            format!("Epoch {} and token {} are signed by {}.", epoch.epoch, epoch.token, signers.join(" and ")),
            format!("The first batch under them is {:.16}.", response.first_batch),
            format!(
                "{probe_description} was refused with {}. The state's hash was {:.16} before and after.",
                ErrorCode::StaleEpoch,
                response.ledger_hash_before
            ),
        ];
        Ok(CeremonyReport { record: epoch_feed.record.id(), evidence })
    }
}

/// Returns the body of the first entry of `batch`, if this replica holds it and it names the batch's epoch.
fn read_first_entry(store: &Store, batch: &QuarantinedBatch) -> Result<Option<String>, ServiceError> {
    for feed in store.list_branches(&batch.origin).iter().filter(|feed| batch.first < feed.size()) {
        let stored = store.read_entry(feed, batch.first)?;
        if compute_batch_id(&stored.entry()) == batch.batch
            && serde_json::from_slice::<Entry>(stored.body()).is_ok_and(|entry| entry.epoch == batch.epoch)
        {
            return Ok(Some(String::from_utf8_lossy(stored.body()).into()));
        }
    }
    Ok(None)
}

/// Logs `report` in this replica's feed as `writer`. It blocks.
pub fn log_report(context: &ShardContext, writer: &str, report: &CeremonyReport) -> Result<(), ServiceError> {
    context.replica.log_entry(CEREMONY_REPORT_KIND, writer, report)?;
    context.notify_append();
    Ok(())
}

/// Returns the reports that members have logged about the ceremonies of `shard`. It blocks.
pub fn list_reports(store: &Store, shard: &Shard) -> Result<Vec<CeremonyReport>, ServiceError> {
    let metadata = store.metadata();
    let entries = store
        .find_entries_by_kind(CEREMONY_REPORT_KIND, |feed, index| metadata.is_entry_authorized(feed.origin(), index))?;
    let reports = entries.iter().filter_map(|entry| serde_json::from_slice::<CeremonyReport>(entry.body()).ok());
    Ok(reports.filter(|report| shard.get_record(&report.record).is_some()).collect())
}
