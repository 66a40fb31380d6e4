//! A group of three as a state machine, built from the production rules.
//!
//! Any process can wait indefinitely between two actions, which models pauses, partitions and lost messages. A head is
//! represented by the list of its entries, and there is one capability to redeem.
//!
//! A method that returns `Option<()>` returns `None` if its action is not enabled. The state may then be partly
//! modified, and the checker discards it.

use std::collections::BTreeSet;

use counterfoil_shard::{
    grants::GrantTable,
    group::{self, FreezeReport, Promises, Vote, VoteError, VoterState},
    ledger::check_fence,
};
use counterfoil_verify::{
    Hash,
    leaf::Time,
    shard::{Ballot, EpochNumber, FencingToken},
};

use crate::config::{ModelConfig, Safeguard};

const MEMBER_COUNT: usize = 3;
/// The number of times that each pair of processes exchanges promises when the group recovers.
const CATCH_UP_ROUNDS: usize = 3;

/// A takeover or a redemption.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Entry {
    pub token: u8,
    pub is_redemption: bool,
    /// The term that wrote the entry, which distinguishes two redemption attempts.
    term_number: u8,
}

type Head = Vec<Entry>;
type Voter = VoterState<Head, EpochRecord>;

/// A proposed record for the next epoch.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EpochRecord {
    coordinator_index: usize,
    pub cut: BTreeSet<Head>,
}

/// One process's period as minter. It has at most one batch in flight.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Term {
    number: u8,
    head: Head,
    /// Other members' votes for `head`, until it is committed.
    votes: BTreeSet<Vote>,
    is_committed: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Process {
    pub voter: Voter,
    term: Option<Term>,
}

/// The phase of a ceremony, and the responses collected in that phase.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Coordinator {
    Freezing(BTreeSet<FreezeReport<Head, EpochRecord>>),
    Endorsing(EpochRecord, BTreeSet<Vote>),
    Done,
}

/// The state of all processes, and the history that the properties need.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct GroupState {
    /// One process for each member, followed by the clone if there is one.
    pub processes: Vec<Process>,
    coordinators: Vec<Coordinator>,
    pub etcd_head: Head,
    /// The heads that were acknowledged to clients, excluding those that another of them extends.
    pub committed_heads: BTreeSet<Head>,
    pub activated_records: BTreeSet<EpochRecord>,
    term_count: u8,
    crash_count: u8,
    has_had_disk_fault: bool,
}

/// One step of the protocol. Each number is an index into `processes`, except `coordinator`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Crash(usize),
    Restore(usize),
    Clone(usize),
    CatchUp {
        process: usize,
        source: usize,
    },
    TakeOver(usize),
    Redeem(usize),
    /// Only a Byzantine minter does this.
    RedeemWithOldToken(usize),
    Cosign {
        minter: usize,
        process: usize,
    },
    /// A coordinator sends a freeze or an endorsement request, depending on its phase.
    CeremonyRequest {
        coordinator: usize,
        process: usize,
    },
}

impl GroupState {
    pub fn new(config: &ModelConfig) -> Self {
        let create_process = |index| Process { voter: Voter::new_initial(index, MEMBER_COUNT, 0), term: None };
        Self {
            processes: (0..MEMBER_COUNT).map(create_process).collect(),
            coordinators: vec![Coordinator::Freezing(BTreeSet::new()); config.ceremony_count],
            etcd_head: Head::new(),
            committed_heads: BTreeSet::new(),
            activated_records: BTreeSet::new(),
            term_count: 0,
            crash_count: 0,
            has_had_disk_fault: false,
        }
    }

    /// Appends the actions that may be enabled in this state to `actions`.
    pub fn list_actions(&self, config: &ModelConfig, actions: &mut Vec<Action>) {
        for (index, Process { voter, term }) in self.processes.iter().enumerate() {
            let can_mint = config.uses_etcd || voter.member_index == 0;
            let candidates = [
                (Action::Crash(index), self.crash_count < config.max_crashes),
                (Action::Restore(index), !self.has_had_disk_fault && config.can_restore_disk),
                (Action::Clone(index), !self.has_had_disk_fault && config.can_clone_disk),
                (Action::TakeOver(index), can_mint && term.is_none() && self.term_count < config.max_terms),
                (Action::Redeem(index), term.is_some()),
                (Action::RedeemWithOldToken(index), term.is_some() && config.has_byzantine_minter),
            ];
            actions.extend(candidates.into_iter().filter(|(_, is_allowed)| *is_allowed).map(|(action, _)| action));
            for other_index in (0..self.processes.len()).filter(|other_index| *other_index != index) {
                if voter.responded_members.is_some() {
                    actions.push(Action::CatchUp { process: index, source: other_index });
                }
                if term.as_ref().is_some_and(|term| !term.is_committed) {
                    actions.push(Action::Cosign { minter: index, process: other_index });
                }
            }
            for coordinator in 0..self.coordinators.len() {
                actions.push(Action::CeremonyRequest { coordinator, process: index });
            }
        }
    }

    pub fn apply_action(&mut self, config: &ModelConfig, action: Action) -> Option<()> {
        match action {
            Action::Crash(index) => {
                let voter = &self.processes[index].voter;
                self.processes[index] = self.start_process(config, voter.member_index, voter.promises.clone());
                self.crash_count += 1;
            }
            Action::Restore(index) => {
                self.processes[index] = self.start_process(config, index, Promises::new(MEMBER_COUNT));
                self.has_had_disk_fault = true;
            }
            Action::Clone(index) => {
                self.processes.push(self.start_process(config, index, Promises::new(MEMBER_COUNT)));
                self.has_had_disk_fault = true;
            }
            Action::CatchUp { process, source } => self.catch_up(config, process, source)?,
            Action::TakeOver(index) => self.take_over(config, index)?,
            Action::Redeem(index) => self.redeem_capability(config, index, 0)?,
            Action::RedeemWithOldToken(index) => self.redeem_capability(config, index, 1)?,
            Action::Cosign { minter, process } => self.request_cosignature(config, minter, process)?,
            Action::CeremonyRequest { coordinator, process } => {
                self.send_ceremony_request(config, coordinator, process)?;
            }
        }
        Some(())
    }

    /// Iterates over the heads that minters have written, whether or not they were committed.
    pub fn iter_written_heads(&self) -> impl Iterator<Item = &Head> {
        self.processes.iter().filter_map(|process| Some(&process.term.as_ref()?.head)).chain([&self.etcd_head])
    }

    /// Returns true if a new ceremony completes once each member has one process and no further fault occurs.
    pub fn can_complete_ceremony(&self, config: &ModelConfig) -> bool {
        let mut state = self.clone();
        if state.processes.len() > MEMBER_COUNT {
            let clone = state.processes.remove(MEMBER_COUNT);
            let member_index = clone.voter.member_index;
            state.processes[member_index] = clone;
        }
        // The remaining process may be superseded. It takes a new incarnation once the group sees no other process.
        let known_incarnations: Vec<_> =
            state.processes.iter().map(|process| process.voter.promises.incarnations.clone()).collect();
        for Process { voter, .. } in &mut state.processes {
            for incarnations in &known_incarnations {
                voter.merge_incarnations(incarnations);
            }
            if voter.get_vote() == Err(VoteError::Superseded) {
                voter.start_next_incarnation();
            }
        }
        for _ in 0..CATCH_UP_ROUNDS {
            for process_index in 0..MEMBER_COUNT {
                for source_index in 0..MEMBER_COUNT {
                    state.catch_up(config, process_index, source_index);
                }
            }
        }

        let coordinator_index = state.coordinators.len();
        state.coordinators.push(Coordinator::Freezing(BTreeSet::new()));
        // One pass over the processes for each of the two phases.
        for process_index in (0..MEMBER_COUNT).chain(0..MEMBER_COUNT) {
            state.send_ceremony_request(config, coordinator_index, process_index);
        }
        state.coordinators[coordinator_index] == Coordinator::Done
    }

    /// Creates a process for `member_index` whose disk holds `promises`.
    fn start_process(
        &self,
        config: &ModelConfig,
        member_index: usize,
        promises: Promises<Head, EpochRecord>,
    ) -> Process {
        let boot_id = 1 + u64::from(self.crash_count) + u64::from(self.has_had_disk_fault);
        let mut voter = Voter::new_recovering(member_index, boot_id, promises);
        if !config.is_enabled(Safeguard::CatchUpAfterStart) {
            voter.responded_members = None;
        }
        Process { voter, term: None }
    }

    /// Copies the promises of the process `source_index` to the process `process_index`, which is catching up.
    fn catch_up(&mut self, config: &ModelConfig, process_index: usize, source_index: usize) -> Option<()> {
        let voter = &self.processes[process_index].voter;
        let member_index = voter.member_index;
        let incarnation = voter.incarnation;
        let source_member_index = self.processes[source_index].voter.member_index;
        if source_member_index == member_index || voter.responded_members.as_ref()?.contains(&source_member_index) {
            return None;
        }
        let source = &mut self.processes[source_index].voter;
        if source.responded_members.is_some() && !config.is_enabled(Safeguard::RespondWhileCatchingUp) {
            return None;
        }
        let promises = if config.is_enabled(Safeguard::RecordIncarnations) {
            source.record_incarnation(member_index, incarnation)
        } else {
            source.clone().record_incarnation(member_index, incarnation)
        };
        self.processes[process_index].voter.merge_promises(source_member_index, promises);
        Some(())
    }

    /// Starts a term from etcd's head or the longest cosigned head, and writes the entry that increments the token.
    fn take_over(&mut self, config: &ModelConfig, index: usize) -> Option<()> {
        let process = &mut self.processes[index];
        let head = if config.uses_etcd {
            self.etcd_head.clone()
        } else {
            process.voter.promises.heads.iter().max_by_key(|head| head.len()).cloned().unwrap_or_default()
        };
        let token = head.last().map_or(1, |entry| entry.token + 1);
        self.term_count += 1;
        process.term = Some(Term { number: self.term_count, head, votes: BTreeSet::new(), is_committed: true });
        self.write_entry(config, index, Entry { token, is_redemption: false, term_number: self.term_count })
    }

    /// Writes a redemption whose fencing token is `token_age` less than the current one. A correct minter writes at
    /// most one redemption in a feed, and a Byzantine minter at most two.
    fn redeem_capability(&mut self, config: &ModelConfig, index: usize, token_age: u8) -> Option<()> {
        let term = self.processes[index].term.as_ref().filter(|term| term.is_committed)?;
        let token = term.head.last()?.token.checked_sub(token_age)?;
        let max_redemptions = if config.has_byzantine_minter { 2 } else { 1 };
        if term.head.iter().filter(|entry| entry.is_redemption).count() >= max_redemptions {
            return None;
        }
        self.write_entry(config, index, Entry { token, is_redemption: true, term_number: term.number })
    }

    /// Writes a batch of one entry through the fence, and cosigns it with the minter's own vote.
    fn write_entry(&mut self, config: &ModelConfig, index: usize, entry: Entry) -> Option<()> {
        let Process { voter, term } = &mut self.processes[index];
        let term = term.as_mut()?;
        let own_vote = voter.get_vote().ok()?;
        let is_fenced = config.uses_etcd && !config.can_restore_etcd && config.is_enabled(Safeguard::EtcdFence);
        if is_fenced && self.etcd_head != term.head {
            return None;
        }
        term.head.push(entry);
        term.votes.clear();
        term.is_committed = false;
        if config.uses_etcd {
            self.etcd_head = term.head.clone();
        }
        cosign_head(config, voter, &own_vote, &term.head).ok()?;
        Some(())
    }

    /// Sends the minter's batch to a process of another member, and commits the batch if it then has a majority.
    fn request_cosignature(&mut self, config: &ModelConfig, minter_index: usize, process_index: usize) -> Option<()> {
        let minter = &self.processes[minter_index];
        let minter_vote = minter.voter.get_vote().ok()?;
        let head = &minter.term.as_ref().filter(|term| !term.is_committed)?.head;
        if minter_vote.member_index == self.processes[process_index].voter.member_index || !is_replayable(config, head)
        {
            return None;
        }
        let head = head.clone();
        let result = cosign_head(config, &mut self.processes[process_index].voter, &minter_vote, &head);
        let term = self.processes[minter_index].term.as_mut()?;
        if let Ok(vote) = result {
            term.votes.insert(vote);
        }
        if is_majority(config, term.votes.iter().chain([&minter_vote])) {
            term.votes.clear();
            term.is_committed = true;
            self.committed_heads.retain(|committed| !head.starts_with(committed));
            if !self.committed_heads.iter().any(|committed| committed.starts_with(&head)) {
                self.committed_heads.insert(head);
            }
        }
        Some(())
    }

    /// Sends a coordinator's current request to a process, and starts the next phase once a majority has responded.
    fn send_ceremony_request(
        &mut self,
        config: &ModelConfig,
        coordinator_index: usize,
        process_index: usize,
    ) -> Option<()> {
        let ballot = Ballot { round: coordinator_index as u64, boot_id: 0 };
        let voter = &mut self.processes[process_index].voter;
        if !config.is_enabled(Safeguard::RejectLowerBallots) {
            voter.promises.freeze_ballot = voter.promises.freeze_ballot.min(Some(ballot));
        }
        let coordinator = &mut self.coordinators[coordinator_index];
        match coordinator {
            Coordinator::Freezing(reports) => {
                reports.insert(voter.freeze(ballot).ok()?);
                if is_majority(config, reports.iter().map(|report| &report.vote)) {
                    let record = select_record(config, coordinator_index, reports);
                    *coordinator = Coordinator::Endorsing(record, BTreeSet::new());
                }
            }
            Coordinator::Endorsing(record, votes) => {
                let has_endorsed_another = voter.promises.endorsed.as_ref().is_some_and(|(_, other)| other != record);
                if has_endorsed_another && !config.is_enabled(Safeguard::EndorseAnotherRecord) {
                    return None;
                }
                votes.insert(voter.endorse_record(ballot, record.clone()).ok()?);
                if is_majority(config, votes.iter()) {
                    self.activated_records.insert(record.clone());
                    *coordinator = Coordinator::Done;
                }
            }
            Coordinator::Done => return None,
        }
        Some(())
    }
}

/// Returns the record that a coordinator proposes after receiving `reports`.
fn select_record(
    config: &ModelConfig,
    coordinator_index: usize,
    reports: &BTreeSet<FreezeReport<Head, EpochRecord>>,
) -> EpochRecord {
    if config.is_enabled(Safeguard::AdoptEndorsedRecord)
        && let Some(record) = group::find_latest_endorsed_record(reports.iter())
    {
        return record.clone();
    }
    let mut cut = group::compute_cut(reports.iter());
    if !config.is_enabled(Safeguard::CutHasEveryHead) {
        cut = cut.into_iter().max_by_key(Vec::len).into_iter().collect();
    }
    EpochRecord { coordinator_index, cut }
}

/// Returns true if a member's replay accepts every entry of `head`.
fn is_replayable(config: &ModelConfig, head: &Head) -> bool {
    const NOW: Time = Time(1);
    const EXPIRES: Time = Time(2);
    let capability_id = Hash::default();
    let mut grants = GrantTable::default();
    grants.insert_grant(capability_id, EXPIRES);
    let mut expected_token = FencingToken(0);
    for entry in head {
        if entry.is_redemption {
            let result = grants.redeem_grant(capability_id, EXPIRES, NOW);
            if result.is_err() && config.is_enabled(Safeguard::ReplayRedemptions) {
                return false;
            }
        } else {
            expected_token = expected_token.next();
        }
        let actual_token = FencingToken(entry.token.into());
        let result = check_fence((EpochNumber::FIRST, expected_token), (EpochNumber::FIRST, actual_token));
        if result.is_err() && config.is_enabled(Safeguard::ReplayTokens) {
            return false;
        }
    }
    true
}

fn is_majority<'a>(config: &ModelConfig, votes: impl Iterator<Item = &'a Vote> + Clone) -> bool {
    if config.is_enabled(Safeguard::IgnoreSupersededVotes) {
        return group::is_majority(MEMBER_COUNT, votes);
    }
    let voters: BTreeSet<_> = votes.map(|vote| vote.member_index).collect();
    voters.len() > MEMBER_COUNT / 2
}

fn cosign_head(config: &ModelConfig, voter: &mut Voter, proposer: &Vote, head: &Head) -> Result<Vote, VoteError> {
    let freeze_ballot = voter.promises.freeze_ballot;
    if !config.is_enabled(Safeguard::FreezeStopsCosigning) {
        voter.promises.freeze_ballot = None;
    }
    let extends = |cosigned: &Head| head.starts_with(cosigned) || !config.is_enabled(Safeguard::CosignOnlyExtensions);
    let result = voter.cosign(proposer, head.clone(), extends);
    voter.promises.freeze_ballot = freeze_ballot;
    result
}
