//! Which epoch of a shard is current, and which entries are applied. Both depend only on the set of records, not on the
//! order in which they arrive.

use std::collections::BTreeSet;

use crate::{
    Hash, Head,
    epoch::{Epoch, derive_epoch_origin},
    fencing::{EpochNumber, FencingToken},
    record::Record,
};

/// How much of an epoch's feed is applied. The remaining entries are quarantined.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum AppliedExtent {
    /// The whole feed, because the epoch is current.
    All,
    /// Only the entries in the trees of `heads`.
    UpTo {
        /// The heads of the cut. An epoch that lost to another has none.
        heads: Vec<Head>,
        /// The id of the record that superseded the remaining entries.
        superseded_by: Hash,
    },
}

/// The activated epoch records of one shard.
#[derive(Debug, Clone, Default)]
pub struct Shard {
    /// In ascending order of rank, then of id.
    activated_records: Vec<Record>,
}

impl Shard {
    /// Activates a shard's valid epoch `records`. A first epoch is always activated. Any other must be the successor of
    /// an activated record, and be forced or among `endorsed_ids`, which a majority of the previous group has endorsed.
    pub fn from_records<'a>(records: impl IntoIterator<Item = &'a Record>, endorsed_ids: &BTreeSet<Hash>) -> Self {
        let mut records: Vec<_> = records.into_iter().filter(|record| record.epoch().is_some()).collect();
        records.sort_by_key(|record| (get_rank(record), record.id()));
        let mut shard = Self::default();
        for record in records {
            let epoch = get_epoch(record);
            let is_activated = epoch.previous.is_none_or(|previous_id| {
                let previous = shard.get_record(&previous_id).map(get_epoch);
                let is_successor = previous.is_some_and(|previous| epoch.is_successor_of(previous));
                is_successor && (epoch.forced || endorsed_ids.contains(&record.id()))
            });
            if is_activated {
                shard.activated_records.push(record.clone());
            }
        }
        shard
    }

    /// Every activated record, in ascending order of epoch number, then of token.
    pub fn activated_records(&self) -> &[Record] {
        &self.activated_records
    }

    /// Returns the activated record that has this `id`.
    pub fn get_record(&self, id: &Hash) -> Option<&Record> {
        self.activated_records.iter().find(|record| record.id() == *id)
    }

    /// The activated records with the highest epoch number and token. More than one is a tie.
    pub fn tips(&self) -> &[Record] {
        let Some(highest_rank) = self.activated_records.last().map(get_rank) else { return &[] };
        let first_tip_index = self.activated_records.partition_point(|record| get_rank(record) < highest_rank);
        &self.activated_records[first_tip_index..]
    }

    /// The current epoch record, unless records tie.
    pub fn current_record(&self) -> Option<&Record> {
        match self.tips() {
            [tip] => Some(tip),
            _ => None,
        }
    }

    /// Returns how much of the feed of the epoch `record` is applied. During a tie, the entries that any tip retains are.
    pub fn get_applied_extent(&self, record: &Record) -> AppliedExtent {
        let record_id = record.id();
        if self.tips().iter().any(|tip| tip.id() == record_id) {
            return AppliedExtent::All;
        }
        let epoch = get_epoch(record);
        let origin = derive_epoch_origin(&epoch.shard, &record_id);
        let successors: Vec<&Record> =
            self.iter_tip_lineages().filter(|other| get_epoch(other).previous == Some(record_id)).collect();
        let heads = successors
            .iter()
            .flat_map(|successor| &get_epoch(successor).cut)
            .filter(|checkpoint| checkpoint.origin == origin)
            .map(|checkpoint| checkpoint.head)
            .collect();
        // In order of preference: a successor, a record that overrules this one, the record that won at this epoch number.
        let superseding_record = successors
            .first()
            .copied()
            .or_else(|| self.iter_tip_lineages().find(|other| get_epoch(other).overrules.contains(&record_id)))
            .or_else(|| self.iter_tip_lineages().filter(|other| get_epoch(other).epoch >= epoch.epoch).last())
            .or(self.tips().first());
        AppliedExtent::UpTo { heads, superseded_by: superseding_record.map(Record::id).unwrap_or_default() }
    }

    /// Yields each tip, followed by its predecessors back to the first epoch.
    fn iter_tip_lineages(&self) -> impl Iterator<Item = &Record> {
        let get_predecessor = move |record: &&Record| self.get_record(&get_epoch(record).previous?);
        self.tips().iter().flat_map(move |tip| std::iter::successors(Some(tip), get_predecessor))
    }
}

fn get_epoch(record: &Record) -> &Epoch {
    record.epoch().expect("a Shard handles only epoch records")
}

fn get_rank(record: &Record) -> (EpochNumber, FencingToken) {
    let epoch = get_epoch(record);
    (epoch.epoch, epoch.token)
}
