//! The state that is derived from a set of valid records.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    member::{FeedOpening, Member, MemberStatus},
    shards::ShardIndex,
};
use crate::{
    Hash, Policy, VerifierKey,
    policy::{NO_QUORUM_NAME, Witness},
    quorum::MAX_WITNESSES,
    record::{Change, OwnerCommand, Record, Retirement, Role},
};

/// The earliest valid retirement of each key.
type Retirements<'a> = BTreeMap<&'a VerifierKey, &'a Retirement>;

/// It is rebuilt whenever the set of valid records changes. The accessors of `Roster` describe the fields.
#[derive(Debug, Clone, Default)]
pub(super) struct RosterView {
    pub owner_chain: Vec<Record>,
    pub owner_tips: Vec<Record>,
    pub effective_commands: Vec<Record>,
    pub members: Vec<Member>,
    /// Maps the bytes of a replica key to an index in `members`.
    member_index_by_key: BTreeMap<Vec<u8>, usize>,
    pub feed_openings: BTreeMap<String, FeedOpening>,
    pub cosigners: BTreeSet<VerifierKey>,
    pub policy: Policy,
    pub shard_index: ShardIndex,
}

impl RosterView {
    pub fn from_records(records_by_id: &BTreeMap<Hash, Record>) -> Self {
        let mut records: Vec<&Record> = records_by_id.values().collect();
        records.sort_by_key(|record| (record.time(), record.id()));
        let retirements = collect_retirements(&records);

        // Each step reads the fields that the earlier steps set.
        let mut view = Self::default();
        view.add_owner_records(&records);
        view.effective_commands = records.iter().copied().filter(|record| view.is_effective(record)).cloned().collect();
        view.add_members(view.collect_admissions(&records, records_by_id, &retirements));
        view.assign_witnesses();
        view.add_feed_openings(&records);
        view.policy = view.build_policy();
        view.add_external_witnesses(&records, &retirements);
        view.shard_index = ShardIndex::from_records(&records, |record| view.is_effective(record));
        view
    }

    pub fn get_member(&self, public_key: &[u8]) -> Option<&Member> {
        self.member_index_by_key.get(public_key).map(|index| &self.members[*index])
    }

    /// Finds the tips among the owner records, and sorts all of them topologically, with the oldest first where the
    /// order is free.
    fn add_owner_records(&mut self, records: &[&Record]) {
        let mut unsorted: Vec<(&Record, &Vec<Hash>)> = Vec::new();
        for record in records {
            if let Change::Owners { previous, .. } = record.change() {
                unsorted.push((record, previous));
            }
        }
        let superseded_ids: BTreeSet<&Hash> = unsorted.iter().flat_map(|(_, previous)| *previous).collect();
        let owner_records = unsorted.iter().map(|(record, _)| *record);
        self.owner_tips = owner_records.filter(|record| !superseded_ids.contains(&record.id())).cloned().collect();

        let mut sorted_ids = BTreeSet::new();
        while let Some(index) =
            unsorted.iter().position(|(_, previous)| previous.iter().all(|id| sorted_ids.contains(id)))
        {
            let (record, _) = unsorted.remove(index);
            sorted_ids.insert(record.id());
            self.owner_chain.push(record.clone());
        }
    }

    /// Returns true if `record` is a command that every owner tip authorizes. During a conflict no command cites every
    /// tip, so only the commands that all tips retain stay effective.
    fn is_effective(&self, record: &Record) -> bool {
        record.command().is_some() && self.owner_tips.iter().all(|tip| tip.authorizes_command(record))
    }

    /// Returns a member for each `Admit` command and each join, oldest first. One key may occur several times.
    fn collect_admissions(
        &self,
        records: &[&Record],
        records_by_id: &BTreeMap<Hash, Record>,
        retirements: &Retirements,
    ) -> Vec<Member> {
        let reused_invites = find_reused_invites(records);
        let build_member = |record: &Record| {
            let (keys, role, replaced_key, admission_records) = match record.change() {
                Change::Command { command: OwnerCommand::Admit { keys, role, replaces }, .. } => {
                    (keys, role, replaces.as_ref().map(|retirement| retirement.key.clone()), vec![record.clone()])
                }
                Change::Join { invite, keys } => {
                    let invite_record = records_by_id.get(invite)?;
                    let OwnerCommand::Invite { role, .. } = invite_record.command()? else { return None };
                    (keys, role, None, vec![invite_record.clone(), record.clone()])
                }
                _ => return None,
            };
            let command_record = &admission_records[0];
            let is_admission_effective =
                self.is_effective(command_record) && !reused_invites.contains(&command_record.id());
            let status = match retirements.get(&keys.replica) {
                Some(&retirement) => MemberStatus::Retired(retirement.clone()),
                None if is_admission_effective => MemberStatus::Active,
                None => MemberStatus::Suspended,
            };
            let keys = keys.clone();
            Some(Member { keys, role: *role, status, replaced_key, admission_records, is_admission_effective })
        };
        records.iter().copied().filter_map(build_member).collect()
    }

    /// Keeps each key's oldest effective admission, or its oldest admission if none is effective. Witnesses are chosen
    /// by age, so an ineffective admission must not give its earlier date to an effective one.
    fn add_members(&mut self, admissions: Vec<Member>) {
        let get_key_bytes = |member: &Member| member.keys.replica.public_bytes().to_vec();
        let effective_keys: BTreeSet<_> =
            admissions.iter().filter(|member| member.is_admission_effective).map(get_key_bytes).collect();
        for member in admissions {
            let key_bytes = get_key_bytes(&member);
            let is_superseded = !member.is_admission_effective && effective_keys.contains(&key_bytes);
            if !is_superseded && !self.member_index_by_key.contains_key(&key_bytes) {
                self.member_index_by_key.insert(key_bytes, self.members.len());
                self.members.push(member);
            }
        }
    }

    /// Demotes an active witness to a writer if `MAX_WITNESSES` older ones are active, or if one of them has its key.
    fn assign_witnesses(&mut self) {
        let mut assigned_keys = BTreeSet::new();
        for member in self.members.iter_mut().filter(|member| member.role == Role::Witness) {
            self.cosigners.insert(member.keys.witness.clone());
            if !member.is_active() {
                continue;
            }
            let key_bytes = member.keys.witness.public_bytes();
            if assigned_keys.len() == MAX_WITNESSES || assigned_keys.contains(key_bytes) {
                member.role = Role::Writer;
            } else {
                assigned_keys.insert(key_bytes.to_vec());
            }
        }
    }

    /// Keeps each origin's oldest opening by a member that may write.
    fn add_feed_openings(&mut self, records: &[&Record]) {
        for &record in records {
            if let Change::OpenFeed { replica, feed, nonce } = record.change()
                && let Some(member) = self.get_member(replica.public_bytes())
                && member.keys.replica == *replica
                && member.role != Role::Mirror
            {
                let opening =
                    FeedOpening { key: feed.clone(), replica: replica.clone(), nonce: *nonce, record: record.clone() };
                self.feed_openings.entry(feed.name().into()).or_insert(opening);
            }
        }
    }

    /// Returns the policy without external witnesses. It pins no owners during an owner conflict.
    fn build_policy(&self) -> Policy {
        let mut policy = Policy::default();
        if let [tip] = self.owner_tips.as_slice()
            && let Change::Owners { owners, .. } = tip.change()
        {
            policy.owner_record = Some(tip.id());
            policy.owners = owners.clone();
        }
        // A policy may list a key only once, even under two origins.
        let mut listed_keys = BTreeSet::new();
        for FeedOpening { key, replica, .. } in self.feed_openings.values() {
            let writer = self.get_member(replica.public_bytes());
            if writer.is_some_and(|writer| writer.is_admission_effective) && !listed_keys.contains(key.public_bytes()) {
                listed_keys.insert(key.public_bytes());
                policy.logs.push(key.clone());
            }
        }
        for member in self.members.iter().filter(|member| member.is_active() && member.role == Role::Witness) {
            add_witness(&mut policy, member.name(), &member.keys.witness, None);
        }
        policy.require_witness_majority();
        policy
    }

    /// Lists the effective, unretired external witnesses in the policy. They are not part of its quorum.
    fn add_external_witnesses(&mut self, records: &[&Record], retirements: &Retirements) {
        for record in records {
            let Some(OwnerCommand::ExternalWitness { key, url }) = record.command() else { continue };
            self.cosigners.insert(key.clone());
            if self.is_effective(record) && !retirements.contains_key(key) {
                add_witness(&mut self.policy, &format!("outside:{}", key.name()), key, Some(url));
            }
        }
    }
}

/// Lists `key` in `policy` unless it is listed already. A `name` that is taken or reserved gets a numeric suffix.
fn add_witness(policy: &mut Policy, name: &str, key: &VerifierKey, url: Option<&str>) {
    if policy.has_witness_key(key) {
        return;
    }
    let is_name_taken = name == NO_QUORUM_NAME || policy.witnesses.iter().any(|witness| witness.name == name);
    let name = if is_name_taken { format!("{name}:{}", policy.witnesses.len()) } else { name.into() };
    policy.witnesses.push(Witness { name, key: key.clone(), url: url.map(String::from) });
}

/// Returns the ids of the invites that more than one replica key has used.
fn find_reused_invites(records: &[&Record]) -> BTreeSet<Hash> {
    let mut keys_by_invite = BTreeMap::<Hash, BTreeSet<&VerifierKey>>::new();
    for record in records {
        if let Change::Join { invite, keys } = record.change() {
            keys_by_invite.entry(*invite).or_default().insert(&keys.replica);
        }
    }
    keys_by_invite.into_iter().filter(|(_, keys)| keys.len() > 1).map(|(invite_id, _)| invite_id).collect()
}

/// Includes a retirement even if a concurrent owner change did not retain it, which fails closed.
fn collect_retirements<'a>(records: &[&'a Record]) -> Retirements<'a> {
    let mut retirements = Retirements::new();
    for retirement in records.iter().filter_map(|record| record.command()?.retirement()) {
        retirements.entry(&retirement.key).or_insert(retirement);
    }
    retirements
}
