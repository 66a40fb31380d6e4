//! The batches that a ceremony has superseded. They follow from the set of entries alone, and each gets one verdict.

#[cfg(test)]
mod golden;

use std::{collections::HashMap, sync::Arc};

use counterfoil_api::{ErrorCode, QuarantinedBatch};
use counterfoil_log::{Feed, Submission, ValidatedReceipt};
use counterfoil_shard::SYSTEM_WRITER;
use counterfoil_verify::{Hash, Head, leaf::DECISION_KIND, receipt, roster::Roster, shard::EpochNumber};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;

use crate::{context::ShardContext, error::ServiceError, history::compute_batch_id};

/// The most verdicts that one call logs.
const MAX_VERDICTS_PER_APPEND: usize = 1024;

/// Lists superseded batches and logs their verdicts. Every method but `new` blocks.
pub struct Quarantine {
    context: Arc<ShardContext>,
    /// By shard name.
    caches: Mutex<HashMap<String, CachedBatches>>,
}

/// A shard's superseded batches, with the inputs from which they were computed.
#[derive(Default)]
struct CachedBatches {
    record_ids: Vec<Hash>,
    ranges: Vec<SupersededRange>,
    batches: Vec<QuarantinedBatch>,
}

/// The superseded entries of one branch, from `first_index` to `head`.
#[derive(Clone, Copy, PartialEq)]
struct SupersededRange {
    head: Head,
    first_index: u64,
    /// How many of the branch's entries have the cosignatures of a majority.
    final_size: u64,
}

/// A branch of an epoch's feed that extends past the cut of a later record.
struct SupersededBranch {
    feed: Arc<Feed>,
    epoch: EpochNumber,
    superseded_by: Hash,
    range: SupersededRange,
}

impl Quarantine {
    pub fn new(context: Arc<ShardContext>) -> Self {
        Self { context, caches: Mutex::default() }
    }

    /// Returns every superseded batch of `shard` that this replica holds, oldest first.
    pub fn list_batches(&self, shard: &str) -> Result<Vec<QuarantinedBatch>, ServiceError> {
        let metadata = self.context.store().metadata();
        let records = metadata.roster.shards().get(shard).into_iter().flat_map(|shard| shard.activated_records());
        let record_ids: Vec<_> = records.map(|record| record.id()).collect();
        let branches = self.find_superseded_branches(&metadata.roster, &record_ids)?;
        let ranges: Vec<_> = branches.iter().map(|branch| branch.range).collect();

        let mut caches = self.caches.lock();
        let cache = caches.entry(shard.into()).or_default();
        if cache.record_ids != record_ids || cache.ranges != ranges {
            let mut batches = Vec::new();
            for branch in &branches {
                batches.extend(branch.read_batches()?);
            }
            batches.sort_by_key(|batch| (batch.epoch, batch.first, batch.batch));
            *cache = CachedBatches { record_ids, ranges, batches };
        }
        for batch in cache.batches.iter_mut().filter(|batch| batch.verdict.is_none()) {
            batch.verdict = self.find_verdict(shard, batch, &cache.record_ids);
        }
        Ok(cache.batches.clone())
    }

    /// Logs the missing verdicts of the superseded batches of `shard`, and returns the updated list.
    pub fn log_verdicts(&self, shard: &str) -> Result<Vec<QuarantinedBatch>, ServiceError> {
        let batches = self.list_batches(shard)?;
        let receipts: Vec<_> = batches
            .iter()
            .filter(|batch| batch.verdict.is_none())
            .take(MAX_VERDICTS_PER_APPEND)
            .map(|batch| encode_verdict(shard, batch, batch.superseded_by))
            .filter_map(|verdict| ValidatedReceipt::new(DECISION_KIND, verdict.into()).ok())
            .collect();
        if receipts.is_empty() {
            return Ok(batches);
        }
        let submission = Submission { writer: SYSTEM_WRITER.into(), kind: DECISION_KIND, receipts };
        self.context.replica.append_submissions(&[submission]).remove(0)?;
        self.context.notify_append();
        self.list_batches(shard)
    }

    fn find_superseded_branches(
        &self,
        roster: &Roster,
        record_ids: &[Hash],
    ) -> Result<Vec<SupersededBranch>, ServiceError> {
        let store = self.context.store();
        let mut branches = Vec::new();
        for epoch_feed in record_ids.iter().filter_map(|record_id| roster.get_epoch_feed_by_record(record_id)) {
            for feed in store.list_branches(epoch_feed.key.name()) {
                let Some((first_index, superseded_by)) = store.find_first_superseded_entry(&feed)? else { continue };
                let range = SupersededRange {
                    head: feed.head(),
                    first_index: first_index.max(feed.start_index()),
                    final_size: feed.get_quorum_size(&epoch_feed.quorum),
                };
                branches.push(SupersededBranch { feed, epoch: epoch_feed.epoch().epoch, superseded_by, range });
            }
        }
        Ok(branches)
    }

    /// Returns the id of a logged verdict for `batch`. It may cite any of `record_ids`, because a verdict remains valid
    /// when the record that it cites is itself superseded.
    fn find_verdict(&self, shard: &str, batch: &QuarantinedBatch, record_ids: &[Hash]) -> Option<Hash> {
        let is_logged = |id: &Hash| self.context.store().find_placements(id).is_ok_and(|found| !found.is_empty());
        record_ids
            .iter()
            .filter_map(|record_id| receipt::id(&encode_verdict(shard, batch, *record_id)).ok())
            .find(is_logged)
    }
}

impl SupersededBranch {
    /// Splits the superseded entries into batches. The first of them begins a batch, whatever its body says.
    fn read_batches(&self) -> Result<Vec<QuarantinedBatch>, ServiceError> {
        #[derive(Deserialize)]
        struct EntryBatch {
            /// The index of the first entry of the entry's batch.
            batch: u64,
        }
        let mut batches: Vec<QuarantinedBatch> = Vec::new();
        for block in self.feed.read_blocks(self.range.first_index..self.range.head.size) {
            let block = block?;
            for (entry, index) in block.entries().zip(block.indexes()) {
                let parsed = serde_json::from_slice::<EntryBatch>(entry.body().unwrap_or_default());
                let begins_batch = parsed.is_ok_and(|parsed| parsed.batch == index);
                match batches.last_mut() {
                    Some(batch) if !begins_batch => batch.entries += 1,
                    _ => batches.push(QuarantinedBatch {
                        batch: compute_batch_id(&entry),
                        epoch: self.epoch,
                        origin: self.feed.origin().to_string(),
                        first: index,
                        entries: 1,
                        superseded_by: self.superseded_by,
                        was_final: index < self.range.final_size,
                        verdict: None,
                    }),
                }
            }
        }
        Ok(batches)
    }
}

/// Returns the JSON of the verdict that the record `superseded_by` quarantines `batch`.
///
/// Nothing in it depends on the replica that logs it, so replicas that race to do so log the same receipt.
fn encode_verdict(shard: &str, batch: &QuarantinedBatch, superseded_by: Hash) -> Vec<u8> {
    let verdict = json!({
        "outcome": "quarantined",
        "code": ErrorCode::StaleEpoch,
        "shard": shard,
        "epoch": batch.epoch,
        "batch": batch.batch,
        "origin": batch.origin,
        "first": batch.first,
        "entries": batch.entries,
        "superseded_by": superseded_by,
    });
    verdict.to_string().into()
}
