//! The shards among a roster's records, and their feeds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::succession::Shard;
use crate::{
    Policy, VerifierKey,
    epoch::{Epoch, derive_epoch_origin},
    policy::Witness,
    record::{Change, Record},
};

/// The feed of one epoch of a shard.
#[derive(Debug, Clone)]
pub struct EpochFeed {
    /// The feed's key, whose name is the origin.
    pub key: VerifierKey,
    /// The epoch record.
    pub record: Record,
    /// A policy whose quorum is a majority of the epoch's group.
    pub quorum: Arc<Policy>,
    /// Whether the epoch record is effective under the current owners.
    pub is_effective: bool,
}

impl EpochFeed {
    /// The content of the epoch record.
    pub fn epoch(&self) -> &Epoch {
        self.record.epoch().expect("an EpochFeed is built from an epoch record")
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct ShardIndex {
    /// The shards that have an activated epoch.
    pub shards_by_name: BTreeMap<String, Shard>,
    /// The feed of every valid epoch record, activated or not.
    pub feeds_by_origin: BTreeMap<String, EpochFeed>,
}

impl ShardIndex {
    pub fn from_records(valid_records: &[&Record], is_effective: impl Fn(&Record) -> bool) -> Self {
        let mut endorsed_ids = BTreeSet::new();
        let mut records_by_shard = BTreeMap::<&str, Vec<&Record>>::new();
        let mut feeds_by_origin = BTreeMap::new();
        for &record in valid_records {
            if let Change::Activate { epoch: record_id, .. } = record.change() {
                endorsed_ids.insert(*record_id);
            }
            let Some(epoch) = record.epoch() else { continue };
            records_by_shard.entry(&epoch.shard).or_default().push(record);
            let origin = derive_epoch_origin(&epoch.shard, &record.id());
            let feed = EpochFeed {
                key: epoch.key.with_name(&origin),
                record: record.clone(),
                quorum: build_group_policy(epoch).into(),
                is_effective: is_effective(record),
            };
            feeds_by_origin.insert(origin, feed);
        }
        let shards_by_name = records_by_shard
            .into_iter()
            .map(|(name, records)| (name.to_owned(), Shard::from_records(records, &endorsed_ids)))
            .filter(|(_, shard)| !shard.tips().is_empty())
            .collect();
        Self { shards_by_name, feeds_by_origin }
    }
}

fn build_group_policy(epoch: &Epoch) -> Policy {
    let mut policy = Policy::default();
    for (index, member) in epoch.group.iter().enumerate() {
        // Two replicas may share a name, and one cosignature must not count for both.
        let is_name_taken = policy.witnesses.iter().any(|witness| witness.name == member.name);
        let name = if is_name_taken { format!("{}:{index}", member.name) } else { member.name.clone() };
        policy.witnesses.push(Witness { name, key: member.witness.clone(), url: None });
    }
    policy.require_witness_majority();
    policy
}
