//! This replica as a member of one epoch's group: it catches up, replays the feed, cosigns, freezes and endorses.

pub mod batch;
#[cfg(test)]
mod golden;
mod jobs;
mod maintenance;
mod promises;
mod replay;
mod requests;
mod share;

use std::{collections::HashMap, sync::Arc};

use counterfoil_log::{Feed, SignedHead};
use counterfoil_shard::group::{Incarnation, Vote, VoteError};
use counterfoil_verify::{
    Hash, Head,
    note::Signature,
    roster::EpochFeed,
    shard::{Epoch, EpochMember},
};
pub use jobs::Job;
use jobs::JobErrors;
use parking_lot::{Mutex, MutexGuard};
use promises::DurableVoter;
pub use replay::{LedgerReplica, UnsignedBatch};
pub use requests::build_activation_record;
use tokio_util::sync::CancellationToken;

use crate::{
    context::ShardContext,
    error::ServiceError,
    keys::frost::CommittedNonces,
    peer::{error::PeerError, link::LinkId},
    storage::state_store::StateKey,
};

/// This process's state as a member of one epoch's group.
pub struct GroupMember {
    pub context: Arc<ShardContext>,
    pub epoch_feed: EpochFeed,
    /// The index of this replica in the epoch's group.
    pub member_index: usize,
    // Locks are taken in the order of these fields.
    pub ledger_replica: Mutex<LedgerReplica>,
    voter: Mutex<DurableVoter>,
    /// The FROST nonces for the next signature share, by the link of the minter that will request it.
    nonces: Mutex<HashMap<LinkId, CommittedNonces>>,
    job_errors: JobErrors,
    /// Whether this process is serving requests as the minter, in any term.
    pub has_active_term: std::sync::atomic::AtomicBool,
    /// Cancelled when the epoch ends or the service stops.
    pub cancellation: CancellationToken,
}

impl GroupMember {
    /// Loads the member's stored promises. It may block.
    ///
    /// `was_superseded` says that a later process had replaced this one in the previous epoch. It then stays
    /// superseded, because that process may hold the new epoch's key.
    pub fn open(
        context: Arc<ShardContext>,
        epoch_feed: EpochFeed,
        member_index: usize,
        was_superseded: bool,
        cancellation: CancellationToken,
    ) -> Result<Arc<Self>, ServiceError> {
        let voter = DurableVoter::load(&context, &epoch_feed, member_index, was_superseded)?;
        Ok(Arc::new(Self {
            context,
            epoch_feed,
            member_index,
            ledger_replica: Mutex::default(),
            voter: Mutex::new(voter),
            nonces: Mutex::default(),
            job_errors: JobErrors::default(),
            has_active_term: false.into(),
            cancellation,
        }))
    }

    /// Returns the id of the epoch's record.
    pub fn record_id(&self) -> Hash {
        self.epoch_feed.record.id()
    }

    pub fn epoch(&self) -> &Epoch {
        self.epoch_feed.epoch()
    }

    /// Returns the origin of the epoch's feed.
    pub fn origin(&self) -> &str {
        self.epoch_feed.key.name()
    }

    /// Returns what the epoch's record says about this member.
    pub fn info(&self) -> &EpochMember {
        &self.epoch().group[self.member_index]
    }

    /// Returns the group's other members, each with its index.
    pub fn list_other_members(&self) -> impl Iterator<Item = (usize, &EpochMember)> {
        self.epoch().group.iter().enumerate().filter(|(index, _)| *index != self.member_index)
    }

    /// Returns the epoch's feed, or `None` before its first entry. It fails if the feed may not grow.
    pub fn get_feed(&self) -> Result<Option<Arc<Feed>>, ServiceError> {
        self.context.check_feed_writable(self.origin())?;
        let feed = self.context.store().list_branches(self.origin()).pop();
        match feed.as_ref().and_then(|feed| feed.data_loss()) {
            Some(corruption) => Err(counterfoil_log::Error::Corrupted(corruption).into()),
            None => Ok(feed),
        }
    }

    /// Replays the feed's new entries, and returns the locked ledger.
    ///
    /// It fails with [`PeerError::NotLeader`] while this process is the minter, whose ledger is ahead of the feed.
    pub fn lock_replayed_ledger(
        &self,
        unsigned_batch: UnsignedBatch,
    ) -> Result<MutexGuard<'_, LedgerReplica>, PeerError> {
        let mut replica = self.ledger_replica.lock();
        if replica.pending_batch.is_some() {
            return Err(PeerError::NotLeader);
        }
        let feed = self.get_feed()?;
        replica.replay_new_entries(&self.context.state_store, &self.epoch_feed, feed.as_deref(), unsigned_batch)?;
        Ok(replica)
    }

    /// Does the same as [`Self::lock_replayed_ledger`], and releases the lock.
    pub fn replay_feed(&self, unsigned_batch: UnsignedBatch) -> Result<(), PeerError> {
        self.lock_replayed_ledger(unsigned_batch).map(drop)
    }

    /// Stores a snapshot of the ledger if any entry has been applied since the last. It is called on shutdown.
    pub fn save_final_snapshot(&self) -> Result<(), ServiceError> {
        let snapshot = self.ledger_replica.lock().encode_snapshot_if_changed();
        snapshot.map_or(Ok(()), |snapshot| self.write_snapshot(&snapshot))
    }

    /// Stores an encoded snapshot of the ledger, and syncs.
    pub fn write_snapshot(&self, snapshot: &[u8]) -> Result<(), ServiceError> {
        self.context.state_store.write_bytes(StateKey::Snapshot(self.record_id()), snapshot)
    }

    /// Returns true if a ceremony has frozen this member.
    pub fn is_frozen(&self) -> bool {
        self.voter.lock().state.promises.freeze_ballot.is_some()
    }

    /// Returns the member's vote, unless it is catching up or superseded.
    pub fn get_vote(&self) -> Result<Vote, VoteError> {
        self.voter.lock().state.get_vote()
    }

    /// Returns the member's vote, if it has one and is not frozen.
    pub fn get_unfrozen_vote(&self) -> Result<Vote, PeerError> {
        let vote = self.get_vote().map_err(PeerError::VoteRejected)?;
        if self.is_frozen() {
            return Err(PeerError::VoteRejected(VoteError::Frozen));
        }
        Ok(vote)
    }

    /// Records in memory that the process `successor` has replaced this one, which then has no vote.
    pub fn record_successor(&self, successor: Incarnation) {
        self.voter.lock().state.record_incarnation(self.member_index, successor);
    }

    /// Votes for `head` of `feed`, if it extends every head that this member has promised. The caller must have
    /// replayed the entries up to `head`.
    pub fn vote_for_head(&self, proposer: &Vote, feed: Option<&Feed>, head: Head) -> Result<Vote, PeerError> {
        let is_in_feed = |promised: &Head| feed.is_some_and(|feed| feed.contains_head(promised).unwrap_or(false));
        let is_extended = |promised: &Head| promised.size == 0 || (promised.size <= head.size && is_in_feed(promised));
        self.voter.lock().update_durably(&self.context.state_store, |state| state.cosign(proposer, head, is_extended))
    }

    /// Votes for `signed_head`, and only then cosigns it. An existing cosignature of this member is reused.
    pub fn cosign_head(
        &self,
        proposer: &Vote,
        feed: &Feed,
        signed_head: SignedHead,
    ) -> Result<(Vote, Signature), PeerError> {
        let vote = self.vote_for_head(proposer, Some(feed), signed_head.head)?;
        let existing_cosignature = feed
            .get_cosigned_head(signed_head.head.size)
            .and_then(|cosigned| cosigned.find_cosignature(&self.info().witness).cloned());
        let cosignature = match existing_cosignature {
            Some(cosignature) => cosignature,
            None => self.context.replica.cosign_head(feed, signed_head)?.cosignatures.remove(0),
        };
        Ok((vote, cosignature))
    }

    /// Raises the alarm for `job` if `result` is an error, and clears it otherwise.
    pub fn record_job_result(&self, job: Job, result: Result<(), ServiceError>) {
        self.job_errors.record_result(&self.epoch().shard, job, result);
    }

    /// Returns each job whose last run failed, with the error's detail.
    pub fn list_job_errors(&self) -> Vec<(Job, jobs::JobError)> {
        self.job_errors.list_errors()
    }
}
