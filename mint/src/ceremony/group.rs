//! Chooses a new epoch's group, minters and thresholds. The plan overrides the previous epoch, which overrides defaults.

use std::collections::BTreeMap;

use counterfoil_api::CeremonyPlan;
use counterfoil_verify::{
    VerifierKey,
    record::Role,
    roster::{Member, Roster},
    shard::{Custody, Epoch, EpochMember, EpochNumber, Fence, FencingToken, Thresholds, majority_size},
};

use crate::{
    context::ShardContext,
    error::CeremonyError,
    peer::{link::LinkId, wire::PeerInfo},
};

/// How many owners must sign a directive, unless the plan or the previous epoch says otherwise.
const DEFAULT_DIRECTIVE_THRESHOLD: u16 = 2;

/// A witness process that responded to the coordinator.
pub struct OnlineWitness {
    pub link: LinkId,
    pub info: PeerInfo,
}

/// By witness key.
pub type OnlineWitnesses = BTreeMap<VerifierKey, OnlineWitness>;

pub fn list_active_witnesses(roster: &Roster) -> impl Iterator<Item = &Member> {
    roster.members().iter().filter(|member| member.is_active() && member.role == Role::Witness)
}

/// Returns the witness keys of the group of `epoch`, by member index.
pub fn list_witness_keys(epoch: &Epoch) -> Vec<VerifierKey> {
    epoch.group.iter().map(|member| member.witness.clone()).collect()
}

/// The inputs from which a new epoch's group is chosen.
pub struct GroupPlanner<'a> {
    pub context: &'a ShardContext,
    pub roster: &'a Roster,
    pub plan: &'a CeremonyPlan,
    pub previous: Option<&'a Epoch>,
    pub online_witnesses: &'a OnlineWitnesses,
    pub is_forced: bool,
}

impl<'a> GroupPlanner<'a> {
    /// Returns a first epoch of `shard` with the chosen group. Its key is a placeholder, which the caller replaces.
    pub fn draft_epoch(&self, shard: &str) -> Result<Epoch, CeremonyError> {
        let plan = self.plan;
        let members = self.choose_members()?;
        let default_fence = if self.context.etcd.is_some() { Fence::Etcd } else { Fence::Embedded };
        let fence = plan.fence.or(self.previous.map(|previous| previous.fence)).unwrap_or(default_fence);
        let custody = plan.custody.as_ref().or(self.previous.map(|previous| &previous.custody));
        let custody = custody.cloned().unwrap_or(Custody::File);
        if fence == Fence::Etcd && plan.minter.is_some() {
            return Err(CeremonyError::MinterWithEtcd);
        }
        if let Some(m_code) = plan.m_code
            && m_code != 1
            && custody != Custody::Frost
        {
            return Err(CeremonyError::ThresholdWithoutFrost { m_code });
        }
        let group = self.build_group(&members, fence)?;
        Ok(Epoch {
            shard: shard.into(),
            epoch: EpochNumber::FIRST,
            token: FencingToken::FIRST,
            previous: None,
            overrules: Vec::new(),
            forced: false,
            reason: plan.reason.trim().into(),
            key: self.context.replica.public_key(),
            thresholds: self.choose_thresholds(&group, &custody),
            custody,
            fence,
            group,
            directive_signers: self.roster.policy().owners().to_vec(),
            cut: Vec::new(),
            state: None,
            evidence: Vec::new(),
            unchecked: Vec::new(),
        })
    }

    /// Returns the members that the plan names, or else those of the previous group, or else every witness.
    fn choose_members(&self) -> Result<Vec<&'a Member>, CeremonyError> {
        if let Some(names) = &self.plan.group {
            if names.is_empty() {
                return Err(CeremonyError::EmptyGroup);
            }
            return names.iter().map(|name| self.find_witness_by_name(name)).collect();
        }
        // A forced ceremony omits the members that are down, or the new group would lack a majority too.
        let is_eligible = |member: &&Member| !self.is_forced || self.get_peer_info(member).is_some();
        let find_in_roster = |member: &EpochMember| {
            self.roster.find_active_witness(&member.witness).or_else(|| self.find_witness_by_name(&member.name).ok())
        };
        let previous_group = self.previous.iter().flat_map(|previous| &previous.group);
        let members: Vec<_> = previous_group.filter_map(find_in_roster).filter(is_eligible).collect();
        if members.is_empty() {
            return Ok(list_active_witnesses(self.roster).filter(is_eligible).collect());
        }
        Ok(members)
    }

    /// Decides which of `members` can mint: with the embedded fence exactly one, and on etcd all that have `--etcd`.
    fn build_group(&self, members: &[&Member], fence: Fence) -> Result<Vec<EpochMember>, CeremonyError> {
        let online_members: Vec<_> =
            members.iter().copied().filter(|member| self.get_peer_info(member).is_some()).collect();
        let group_down = CeremonyError::NewGroupDown { up_count: online_members.len(), group_size: members.len() };
        if online_members.len() < majority_size(members.len()) {
            return Err(group_down);
        }
        let embedded_minter = match &self.plan.minter {
            Some(name) => online_members
                .iter()
                .find(|member| member.name() == name)
                .ok_or_else(|| CeremonyError::MinterUnavailable { name: name.clone() })?,
            // Prefer a previous minter, and then this replica.
            None => online_members
                .iter()
                .min_by_key(|member| {
                    (!self.was_minter(member), member.keys.witness != self.context.replica.witness_key())
                })
                .ok_or(group_down)?,
        };
        let has_etcd = |member: &Member| self.get_peer_info(member).map(|info| info.has_etcd);
        if fence == Fence::Etcd && !online_members.iter().any(|member| has_etcd(member) == Some(true)) {
            return Err(CeremonyError::NoEtcdMinter);
        }
        let build_member = |member: &&Member| EpochMember {
            name: member.name().into(),
            witness: member.keys.witness.clone(),
            can_mint: match fence {
                Fence::Etcd => has_etcd(member).unwrap_or_else(|| self.was_minter(member)),
                Fence::Embedded => member.keys == embedded_minter.keys,
            },
            boot_id: self.get_peer_info(member).map(|info| info.boot_id),
        };
        Ok(members.iter().map(build_member).collect())
    }

    fn choose_thresholds(&self, group: &[EpochMember], custody: &Custody) -> Thresholds {
        let previous = self.previous.map(|previous| previous.thresholds);
        let n_pol = self.roster.policy().owners().len() as u16;
        let previous_m_pol = previous.map(|previous| previous.m_pol.min(n_pol));
        let m_pol = self.plan.m_pol.or(previous_m_pol).unwrap_or(DEFAULT_DIRECTIVE_THRESHOLD);
        if *custody != Custody::Frost {
            let minter_count = group.iter().filter(|member| member.can_mint).count();
            return Thresholds { m_code: 1, n_code: minter_count as u16, m_pol, n_pol };
        }
        let n_code = group.len() as u16;
        let previous_m_code =
            previous.filter(|previous| previous.m_code > 1).map(|previous| previous.m_code.min(n_code));
        let m_code = self.plan.m_code.or(previous_m_code).unwrap_or(majority_size(group.len()) as u16);
        Thresholds { m_code, n_code, m_pol, n_pol }
    }

    fn find_witness_by_name(&self, name: &str) -> Result<&'a Member, CeremonyError> {
        let matches: Vec<_> = list_active_witnesses(self.roster).filter(|member| member.name() == name).collect();
        match matches[..] {
            [member] => Ok(member),
            _ => Err(CeremonyError::UnknownWitness { name: name.into() }),
        }
    }

    /// Returns `None` if `member` is down.
    fn get_peer_info(&self, member: &Member) -> Option<PeerInfo> {
        self.online_witnesses.get(&member.keys.witness).map(|witness| witness.info)
    }

    fn was_minter(&self, member: &Member) -> bool {
        let mut previous_group = self.previous.iter().flat_map(|previous| &previous.group);
        previous_group.any(|previous_member| previous_member.can_mint && previous_member.name == member.name())
    }
}
