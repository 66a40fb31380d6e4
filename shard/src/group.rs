//! The voting rules of a shard's group: what each member promises, and which votes form a majority.
//!
//! Any disk may have been restored or cloned, so a starting process does not trust its stored promises. It takes a new
//! *incarnation* of its member index, and cannot vote until enough other members have recorded that incarnation and
//! sent their own promises. "Enough" means that every majority includes one of them. For any vote, that member either
//! voted earlier, and the new process has copied its promise, or votes later, and its vote shows that the previous
//! incarnation must not be counted.
//!
//! The type parameter `H` is a head of the epoch's feed, and `R` is an epoch record. They are generic so that the model
//! in `tests/model` checks this same code.

use std::collections::BTreeSet;

use counterfoil_verify::shard::{Ballot, majority_size};
use serde::{Deserialize, Serialize};

/// Identifies one process of a member. A later process compares greater.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Incarnation {
    pub number: u64,
    pub boot_id: u64,
}

/// Identifies a voter, and the incarnations that it knows of.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Vote {
    pub member_index: usize,
    /// The latest known incarnation of each member, including the voter's own.
    pub incarnations: Vec<Incarnation>,
}

/// Returns true if `votes` come from a majority of `member_count` members. A vote is not counted if another vote lists
/// a later incarnation of its member.
pub fn is_majority<'a>(member_count: usize, votes: impl Iterator<Item = &'a Vote> + Clone) -> bool {
    let is_superseded = |vote: &Vote| {
        let incarnation = vote.incarnations.get(vote.member_index);
        votes.clone().any(|other| other.incarnations.get(vote.member_index) > incarnation)
    };
    let voters: BTreeSet<_> = votes
        .clone()
        .filter(|vote| vote.member_index < member_count && !is_superseded(vote))
        .map(|vote| vote.member_index)
        .collect();
    voters.len() >= majority_size(member_count)
}

/// The durable voting state of one member in one epoch.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Promises<H: Ord, R> {
    /// The latest known incarnation of each member.
    pub incarnations: Vec<Incarnation>,
    /// The next head that the member cosigns must extend each of these. A new minter's first entry increments the
    /// fencing token, so cosigning that entry is also the promise to reject older tokens.
    pub heads: BTreeSet<H>,
    /// The highest ceremony ballot that the member has received. Once this is set, the member cosigns nothing.
    pub freeze_ballot: Option<Ballot>,
    /// The epoch record that the member last endorsed, and its ballot.
    pub endorsed: Option<(Ballot, R)>,
}

impl<H: Ord, R> Promises<H, R> {
    /// Creates the state of a member that has promised nothing.
    pub fn new(member_count: usize) -> Self {
        Self {
            incarnations: vec![Incarnation::default(); member_count],
            heads: BTreeSet::new(),
            freeze_ballot: None,
            endorsed: None,
        }
    }
}

/// The reason why a member withholds its vote. Peers exchange this type, so the order of its variants is fixed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum VoteError {
    /// The voter has not yet received enough members' promises.
    CatchingUp,
    /// A later incarnation has replaced the voter.
    Superseded,
    /// This later incarnation has replaced the proposer.
    ProposerSuperseded(Incarnation),
    /// A ceremony has frozen the voter.
    Frozen,
    /// The proposed head does not extend a head that the voter has cosigned.
    DivergentHistory,
    /// The voter has received this higher ballot.
    HigherBallot(Ballot),
}

/// A member's response to a freeze.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FreezeReport<H: Ord, R> {
    pub vote: Vote,
    pub heads: BTreeSet<H>,
    pub endorsed: Option<(Ballot, R)>,
}

/// Returns the cut for the next epoch record. It contains every reported head, because the longest head may be on a
/// branch that was never committed.
pub fn compute_cut<'a, H: Ord + Clone + 'a, R: 'a>(
    reports: impl Iterator<Item = &'a FreezeReport<H, R>>,
) -> BTreeSet<H> {
    reports.flat_map(|report| report.heads.iter().cloned()).collect()
}

/// Returns the record endorsed under the highest ballot. A coordinator must propose it instead of its own record,
/// because a majority may already have endorsed it.
pub fn find_latest_endorsed_record<'a, H: Ord + 'a, R: 'a>(
    reports: impl Iterator<Item = &'a FreezeReport<H, R>>,
) -> Option<&'a R> {
    reports.filter_map(|report| report.endorsed.as_ref()).max_by_key(|(ballot, _)| *ballot).map(|(_, record)| record)
}

/// The voting state of one process.
///
/// The caller must make any change to `promises` durable before it sends the method's result. It must also validate
/// member indexes from peers: an index outside the group panics.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct VoterState<H: Ord, R> {
    pub member_index: usize,
    pub incarnation: Incarnation,
    pub promises: Promises<H, R>,
    /// While the process is catching up, the members that have sent their promises. `None` afterwards.
    pub responded_members: Option<BTreeSet<usize>>,
}

impl<H: Ord + Clone, R: Clone> VoterState<H, R> {
    /// Creates the state of the process whose `boot_id` is in the epoch record. That process has run since before the
    /// epoch began, so it cannot have lost a promise and does not catch up.
    pub fn new_initial(member_index: usize, member_count: usize, boot_id: u64) -> Self {
        let incarnation = Incarnation { number: 0, boot_id };
        let mut promises = Promises::new(member_count);
        promises.incarnations[member_index] = incarnation;
        Self { member_index, incarnation, promises, responded_members: None }
    }

    /// Creates the state of any other process, from the `promises` on its disk, and starts to catch up.
    pub fn new_recovering(member_index: usize, boot_id: u64, promises: Promises<H, R>) -> Self {
        let incarnation = Incarnation { number: 0, boot_id };
        let mut voter = Self { member_index, incarnation, promises, responded_members: None };
        voter.start_next_incarnation();
        voter
    }

    /// Takes the member's next incarnation number, and starts to catch up unless the group has only one member.
    pub fn start_next_incarnation(&mut self) {
        self.incarnation.number = self.promises.incarnations[self.member_index].number.saturating_add(1);
        self.promises.incarnations[self.member_index] = self.incarnation;
        self.responded_members = (self.member_count() > 1).then(BTreeSet::new);
    }

    /// Raises each member's known incarnation to the one in `incarnations`, if that is later.
    pub fn merge_incarnations(&mut self, incarnations: &[Incarnation]) {
        for (known, received) in self.promises.incarnations.iter_mut().zip(incarnations) {
            *known = (*known).max(*received);
        }
    }

    /// Records the `incarnation` of a member that is catching up, and returns the promises to send to it. A voter does
    /// this even while it is catching up itself; otherwise, after a power failure, every member would wait forever.
    pub fn record_incarnation(&mut self, member_index: usize, incarnation: Incarnation) -> Promises<H, R> {
        let known = &mut self.promises.incarnations[member_index];
        *known = (*known).max(incarnation);
        self.promises.clone()
    }

    /// Merges the promises that the member `sender_index` sent during catch-up. Catch-up ends when every majority
    /// includes a member that has responded, and restarts if `received` shows a later incarnation of this member.
    pub fn merge_promises(&mut self, sender_index: usize, received: Promises<H, R>) {
        let member_count = self.member_count();
        let Some(responded_members) = &mut self.responded_members else { return };
        let is_for_this_incarnation = received.incarnations.get(self.member_index) == Some(&self.incarnation);
        if is_for_this_incarnation && sender_index != self.member_index {
            responded_members.insert(sender_index);
        }
        let has_enough_responses = responded_members.len() > member_count - majority_size(member_count);

        self.merge_incarnations(&received.incarnations);
        let promises = &mut self.promises;
        promises.heads.extend(received.heads);
        promises.freeze_ballot = promises.freeze_ballot.max(received.freeze_ballot);
        if let Some((ballot, record)) = received.endorsed
            && promises.endorsed.as_ref().is_none_or(|(own_ballot, _)| ballot >= *own_ballot)
        {
            promises.endorsed = Some((ballot, record));
        }

        if self.is_superseded() {
            self.start_next_incarnation();
        } else if has_enough_responses {
            self.responded_members = None;
        }
    }

    /// Returns this process's vote, unless it is catching up or superseded.
    pub fn get_vote(&self) -> Result<Vote, VoteError> {
        if self.responded_members.is_some() {
            return Err(VoteError::CatchingUp);
        }
        if self.is_superseded() {
            return Err(VoteError::Superseded);
        }
        Ok(Vote { member_index: self.member_index, incarnations: self.promises.incarnations.clone() })
    }

    /// Votes for `head`, whose entries the caller has stored and replayed. `extends` returns true if `head` extends the
    /// head that is passed to it.
    pub fn cosign(&mut self, proposer: &Vote, head: H, extends: impl Fn(&H) -> bool) -> Result<Vote, VoteError> {
        self.merge_incarnations(&proposer.incarnations);
        let vote = self.get_vote()?;
        let latest_incarnation = self.promises.incarnations[proposer.member_index];
        if proposer.incarnations.get(proposer.member_index) != Some(&latest_incarnation) {
            return Err(VoteError::ProposerSuperseded(latest_incarnation));
        }
        if self.promises.freeze_ballot.is_some() {
            return Err(VoteError::Frozen);
        }
        if !self.promises.heads.iter().all(extends) {
            return Err(VoteError::DivergentHistory);
        }
        self.promises.heads = BTreeSet::from([head]);
        Ok(vote)
    }

    /// Promises to cosign no more heads and to reject ballots lower than `ballot`. This is phase 1 of Paxos.
    pub fn freeze(&mut self, ballot: Ballot) -> Result<FreezeReport<H, R>, VoteError> {
        let vote = self.get_vote()?;
        if let Some(higher_ballot) = self.promises.freeze_ballot.filter(|promised| *promised > ballot) {
            return Err(VoteError::HigherBallot(higher_ballot));
        }
        self.promises.freeze_ballot = Some(ballot);
        Ok(FreezeReport { vote, heads: self.promises.heads.clone(), endorsed: self.promises.endorsed.clone() })
    }

    /// Votes for `record` as the next epoch's record. This is phase 2 of Paxos.
    pub fn endorse_record(&mut self, ballot: Ballot, record: R) -> Result<Vote, VoteError> {
        let report = self.freeze(ballot)?;
        self.promises.endorsed = Some((ballot, record));
        Ok(report.vote)
    }

    fn member_count(&self) -> usize {
        self.promises.incarnations.len()
    }

    fn is_superseded(&self) -> bool {
        self.promises.incarnations[self.member_index] != self.incarnation
    }
}
