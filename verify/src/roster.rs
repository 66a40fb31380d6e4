//! A cluster's membership, as a pure function of a set of records, whatever order they arrive in.
//!
//! A record is *valid* once its signatures verify against the records that it cites, and it stays valid. A command is
//! *effective* while the current owner record is the one that it cites, or retains it, so owners who have been replaced
//! can add nothing. A retirement is the exception: it applies as soon as it is valid.

mod member;
mod shards;
pub(crate) mod succession;
mod validation;
mod view;

use std::collections::{BTreeMap, BTreeSet};

pub use member::{FeedOpening, Member, MemberStatus};
pub use shards::EpochFeed;
use succession::{AppliedExtent, Shard};
use view::RosterView;

pub use crate::quorum::MAX_WITNESSES;
use crate::{
    Error, Hash, Policy, Result, VerifierKey,
    epoch::derive_epoch_origin,
    error::RecordError,
    record::{Change, OwnerCommand, Record, Retirement, Role},
};

/// The maximum number of records that are kept until their dependencies arrive.
const MAX_PENDING_RECORDS: usize = 4096;

/// The valid records of one cluster, and the state derived from them.
#[derive(Debug, Clone)]
pub struct Roster {
    cluster_id: Hash,
    valid_records: BTreeMap<Hash, Record>,
    /// Records that cite a record that has not arrived.
    pending_records: Vec<Record>,
    view: RosterView,
}

impl Roster {
    /// Creates an empty roster for the cluster whose first owner record has the id `cluster_id`.
    pub fn new(cluster_id: Hash) -> Self {
        Self { cluster_id, valid_records: BTreeMap::new(), pending_records: Vec::new(), view: RosterView::default() }
    }

    /// Creates the roster of exactly `records`. They must start with a cluster's first owner record, and each must be
    /// valid given the earlier ones.
    pub fn from_chain(records: &[Record]) -> Result<Self> {
        let mut roster = Self::new(records.first().map(Record::id).unwrap_or_default());
        for record in records {
            roster.validate_record(record)?;
            roster.valid_records.insert(record.id(), record.clone());
        }
        roster.view = RosterView::from_records(&roster.valid_records);
        Ok(roster)
    }

    /// Adds the valid `records`, keeps those whose dependencies are missing for a later call, and discards the rest.
    /// Returns true if the set of valid records changed.
    pub fn extend(&mut self, records: impl IntoIterator<Item = Record>) -> bool {
        self.pending_records.extend(records);
        let mut has_changed = false;
        loop {
            let valid_count = self.valid_records.len();
            has_changed |= self.validate_pending_records();
            if self.valid_records.len() == valid_count {
                break;
            }
        }
        self.pending_records.truncate(MAX_PENDING_RECORDS);
        if has_changed {
            self.view = RosterView::from_records(&self.valid_records);
        }
        has_changed
    }

    /// Makes one pass over the pending records. Returns true if the set of valid records changed.
    fn validate_pending_records(&mut self) -> bool {
        let mut has_changed = false;
        for record in std::mem::take(&mut self.pending_records) {
            // One statement may arrive with different signatures. Every replica keeps the least encoding, so all agree.
            if self.get_record(&record.id()).is_some_and(|existing| existing.as_str() <= record.as_str()) {
                continue;
            }
            if !self.has_dependencies(&record) {
                self.pending_records.push(record);
            } else if self.validate_record(&record).is_ok() {
                self.valid_records.insert(record.id(), record);
                has_changed = true;
            }
        }
        has_changed
    }

    /// The id of the cluster's first owner record.
    pub fn cluster_id(&self) -> Hash {
        self.cluster_id
    }

    /// Returns the valid record that has this `id`.
    pub fn get_record(&self, id: &Hash) -> Option<&Record> {
        self.valid_records.get(id)
    }

    /// Every valid record, in order of id.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.valid_records.values()
    }

    /// The owner records that have no successor. More than one is a conflict.
    pub fn owner_tips(&self) -> &[Record] {
        &self.view.owner_tips
    }

    /// Every owner record, each after the records that it follows.
    pub fn owner_chain(&self) -> &[Record] {
        &self.view.owner_chain
    }

    /// Returns the current owner record. Fails if there is none, or if several conflict.
    pub fn get_owner_record(&self) -> Result<&Record> {
        match self.owner_tips() {
            [tip] => Ok(tip),
            [] => Err(RecordError::NoOwnerRecord.into()),
            tips => Err(RecordError::OwnerConflict(tips.len()).into()),
        }
    }

    /// The effective commands with their records, oldest first.
    pub fn effective_commands(&self) -> impl Iterator<Item = (&Record, &OwnerCommand)> {
        self.view.effective_commands.iter().filter_map(|record| Some((record, record.command()?)))
    }

    /// The retirements among the effective commands.
    pub fn retirements(&self) -> impl Iterator<Item = &Retirement> {
        self.effective_commands().filter_map(|(_, command)| command.retirement())
    }

    /// Every replica that was ever admitted, oldest first.
    pub fn members(&self) -> &[Member] {
        &self.view.members
    }

    /// Returns the member whose replica key has the bytes `public_key`.
    pub fn get_member(&self, public_key: &[u8]) -> Option<&Member> {
        self.view.get_member(public_key)
    }

    /// Returns the member that has `key`, then the members that it replaced, newest first.
    pub fn get_member_lineage(&self, key: &VerifierKey) -> impl Iterator<Item = &Member> {
        let get_predecessor = |member: &&Member| self.get_member(member.replaced_key.as_ref()?.public_bytes());
        // Replacements can form a cycle, so the length is bounded.
        std::iter::successors(self.get_member(key.public_bytes()), get_predecessor).take(self.members().len())
    }

    /// Returns the active member whose witness key is `key`.
    pub fn find_active_witness(&self, key: &VerifierKey) -> Option<&Member> {
        self.members().iter().find(|member| member.is_active() && member.keys.witness == *key)
    }

    /// The feeds that members have opened, by origin.
    pub fn feed_openings(&self) -> &BTreeMap<String, FeedOpening> {
        &self.view.feed_openings
    }

    /// Returns the member that writes the feed `origin`.
    pub fn get_feed_writer(&self, origin: &str) -> Option<&Member> {
        self.get_member(self.feed_openings().get(origin)?.replica.public_bytes())
    }

    /// Returns true if an effective command has ended the feed `origin`: the retirement of its writer's key, or the
    /// record of a later epoch.
    pub fn is_feed_retired(&self, origin: &str) -> bool {
        if let Some(writer) = self.get_feed_writer(origin)
            && self.retirements().any(|retirement| retirement.key == writer.keys.replica)
        {
            return true;
        }
        let Some(AppliedExtent::UpTo { superseded_by, .. }) = self.get_applied_extent(origin) else { return false };
        self.get_epoch_feed_by_record(&superseded_by).is_some_and(|feed| feed.is_effective)
    }

    /// Returns the origins that a replica should store: the opened feeds, and the Counterfoil feeds that `policy` lists.
    pub fn get_expected_origins<'a>(&'a self, policy: &'a Policy) -> BTreeSet<&'a str> {
        let listed = policy.logs().iter().map(VerifierKey::name).filter(|origin| origin.starts_with("counterfoil/"));
        self.feed_openings().keys().map(String::as_str).chain(listed).collect()
    }

    /// Returns the active members that may write, but have opened no known feed under their current key.
    pub fn find_writers_without_feed(&self) -> impl Iterator<Item = &Member> {
        let writers = self.members().iter().filter(|member| member.is_active() && member.role != Role::Mirror);
        writers.filter(|member| self.feed_openings().values().all(|opening| opening.replica != member.keys.replica))
    }

    /// The policy derived from the roster: every feed, and a majority of the witnesses.
    pub fn policy(&self) -> &Policy {
        &self.view.policy
    }

    /// Every key that has ever been a witness key, in the cluster or outside it.
    pub fn cosigners(&self) -> &BTreeSet<VerifierKey> {
        &self.view.cosigners
    }

    /// The shards that have an activated epoch, by name.
    pub fn shards(&self) -> &BTreeMap<String, Shard> {
        &self.view.shard_index.shards_by_name
    }

    /// Returns the epoch feed `origin`, whether or not its record is activated.
    pub fn get_epoch_feed(&self, origin: &str) -> Option<&EpochFeed> {
        self.view.shard_index.feeds_by_origin.get(origin)
    }

    /// Returns the feed of the epoch that the record `record_id` begins.
    pub fn get_epoch_feed_by_record(&self, record_id: &Hash) -> Option<&EpochFeed> {
        let epoch = self.get_record(record_id)?.epoch()?;
        self.get_epoch_feed(&derive_epoch_origin(&epoch.shard, record_id))
    }

    /// Returns how much of the feed `origin` is applied, if it is a shard's feed.
    pub fn get_applied_extent(&self, origin: &str) -> Option<AppliedExtent> {
        let feed = self.get_epoch_feed(origin)?;
        Some(self.shards().get(&feed.epoch().shard)?.get_applied_extent(&feed.record))
    }

    /// Returns the quorum of the feed `origin`: a majority of the group for a shard, and otherwise of the witnesses.
    pub fn get_quorum_policy(&self, origin: &str) -> &Policy {
        self.get_epoch_feed(origin).map_or(self.policy(), |feed| &feed.quorum)
    }

    /// Returns the records that prove the admission of `replica`: the owner chain, then its admission records.
    pub fn get_credentials(&self, replica: &VerifierKey) -> Vec<Record> {
        let member = self.get_member(replica.public_bytes());
        let admission_records = member.into_iter().flat_map(|member| &member.admission_records);
        self.owner_chain().iter().chain(admission_records).cloned().collect()
    }

    /// Returns the owner chain and the commands that retire the key `public_key`, or nothing if no command does.
    pub fn get_retirement_records(&self, public_key: &[u8]) -> Vec<Record> {
        let retires_key = |record: &&Record| {
            let retirement = record.command().and_then(OwnerCommand::retirement);
            retirement.is_some_and(|retirement| retirement.key.public_bytes() == public_key)
        };
        let commands: Vec<&Record> = self.records().filter(retires_key).collect();
        if commands.is_empty() {
            return Vec::new();
        }
        self.owner_chain().iter().chain(commands).cloned().collect()
    }

    /// Returns the records that lead to the key of the feed `origin`: its writer's credentials, then its opening. For a
    /// shard's feed they are the owner chain, then the epoch record.
    pub fn get_trust_chain(&self, origin: &str) -> Vec<Record> {
        if let Some(feed) = self.get_epoch_feed(origin) {
            return self.owner_chain().iter().chain([&feed.record]).cloned().collect();
        }
        let Some(opening) = self.feed_openings().get(origin) else { return Vec::new() };
        let mut chain = self.get_credentials(&opening.replica);
        chain.push(opening.record.clone());
        chain
    }

    /// Returns true if the owner record that `policy` pins is valid here, and names the policy's owners.
    pub fn descends_from(&self, policy: &Policy) -> bool {
        let pinned_record = policy.owner_record.and_then(|id| self.get_record(&id));
        matches!(pinned_record.map(Record::change), Some(Change::Owners { owners, .. }) if *owners == policy.owners)
    }

    /// Returns the key of the feed `origin`, if `policy` lists it or this roster leads to it from the policy's owners.
    pub fn get_trusted_key<'a>(&'a self, policy: &'a Policy, origin: &str) -> Result<&'a VerifierKey> {
        if let Some(listed_key) = policy.logs().iter().find(|key| key.name() == origin) {
            return Ok(listed_key);
        }
        let derived_key = self.get_effective_feed_key(origin).filter(|_| self.descends_from(policy));
        derived_key.ok_or_else(|| Error::UnknownLog(origin.into()))
    }

    /// Returns the key of the feed `origin`, if its epoch record or its writer's admission is effective.
    fn get_effective_feed_key(&self, origin: &str) -> Option<&VerifierKey> {
        if let Some(feed) = self.get_epoch_feed(origin) {
            return feed.is_effective.then_some(&feed.key);
        }
        let opening = self.feed_openings().get(origin)?;
        self.get_feed_writer(origin)?.is_admission_effective.then_some(&opening.key)
    }
}
