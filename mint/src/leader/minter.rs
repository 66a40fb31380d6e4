//! The minter thread: it acquires the shard, finalizes what the last minter left, then commits one batch at a time.
//!
//! A batch is signed, committed at the fence, stored locally, and only then sent to the group. The next batch begins
//! when this one is final, so the outbox never holds more than one. If the outcome of any step is unknown, the minter
//! steps down, and starts again from the state of the feed and the fence.

use std::{
    convert::Infallible,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use counterfoil_log::{Chunk, Feed, SignedHead};
use counterfoil_shard::{ShardErrorKind, entry::Event};
use counterfoil_verify::{
    Head, SignedCheckpoint,
    note::Signature,
    shard::{Fence, FencingToken, majority_size},
};
use tokio::time::{sleep, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    feed_signer::FeedSigner,
    term::{ActiveTerm, LeaderTerm},
};
use crate::{
    error::{EtcdError, ServiceError},
    history::find_handover_state,
    member::{
        GroupMember, Job, UnsignedBatch,
        batch::{PendingBatch, SealedBatch},
    },
    peer::error::PeerError,
    storage::lease::LeaderLease,
};

const TERM_RETRY_DELAY: Duration = Duration::from_millis(50);
/// How often a waiting minter checks its leadership and processes timers.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// On etcd, a minter that has had no majority for this long resigns, so that a standby can take over.
const MAJORITY_LOSS_TIMEOUT: Duration = Duration::from_millis(1500);

/// Starts the thread on which `member` tries to mint until it is cancelled. The thread holds `task_token` until then.
///
/// The minter blocks on disks and key stores between its calls, so it cannot run as an async task.
pub fn spawn_minter(
    member: Arc<GroupMember>,
    active_term: Arc<ActiveTerm>,
    task_token: TaskTrackerToken,
) -> io::Result<()> {
    let runtime = tokio::runtime::Handle::current();
    std::thread::Builder::new().name("minter".into()).spawn(move || {
        let _task_token = task_token;
        runtime.block_on(run_terms(member, active_term));
    })?;
    Ok(())
}

/// Runs one term after another, until `member` is cancelled.
async fn run_terms(member: Arc<GroupMember>, active_term: Arc<ActiveTerm>) {
    let cancellation = &member.cancellation;
    let mut own_token = None;
    while cancellation.run_until_cancelled(sleep(TERM_RETRY_DELAY)).await.is_some() {
        let end_cause = match cancellation.run_until_cancelled(Minter::acquire(&member, &active_term)).await {
            Some(Ok(minter)) => minter.run_term(&mut own_token).await,
            Some(Err(error)) => error,
            None => break,
        };
        let job_result = match end_cause {
            PeerError::Rejected(error)
                if matches!(error.kind(), ShardErrorKind::Overloaded | ShardErrorKind::InvalidRequest) =>
            {
                Err(error)
            }
            // The shard's state already shows every other cause.
            _ => Ok(()),
        };
        member.record_job_result(Job::Mint, job_result);
    }
}

/// The state that only the minter thread uses during one term.
struct Minter<'a> {
    member: &'a GroupMember,
    active_term: &'a ActiveTerm,
    term: Arc<LeaderTerm>,
    feed_signer: FeedSigner,
    /// Set on etcd. With the embedded fence, the fence is the feed's own head, which one lock guards.
    lease: Option<LeaderLease>,
    /// The head of all that this term has written, or found already written.
    head: Head,
    last_majority_at: Instant,
}

impl<'a> Minter<'a> {
    /// Starts a term, if the member has a vote, the feed's key, links to a majority, and on etcd the lease.
    async fn acquire(member: &'a Arc<GroupMember>, active_term: &'a ActiveTerm) -> Result<Self, PeerError> {
        let context = &member.context;
        let epoch = member.epoch();
        member.get_unfrozen_vote()?;
        member.replay_feed(UnsignedBatch::Keep)?;
        let feed_signer = FeedSigner::open(&context.key_store, epoch)?;
        let linked_members =
            epoch.group.iter().filter(|member| !context.network.find_witness_links(&member.witness).is_empty());
        if linked_members.count() < majority_size(epoch.group.len()) {
            return Err(PeerError::NotLeader);
        }
        let lease = match epoch.fence {
            Fence::Embedded => None,
            Fence::Etcd => {
                let etcd =
                    context.etcd.as_ref().ok_or_else(|| EtcdError::NotConfigured { shard: epoch.shard.clone() })?;
                let lease = LeaderLease::try_acquire(etcd, member.record_id(), &member.info().name).await?;
                Some(lease.ok_or(PeerError::NotLeader)?)
            }
        };
        let term = LeaderTerm::new(member.clone());
        Ok(Self {
            member,
            active_term,
            term,
            feed_signer,
            lease,
            head: Head::empty(),
            last_majority_at: Instant::now(),
        })
    }

    /// Serves until the term ends, steps down, and returns why it ended.
    ///
    /// `own_token` is the fencing token that this process last made final in the epoch.
    async fn run_term(mut self, own_token: &mut Option<FencingToken>) -> PeerError {
        let term = self.term.clone();
        let cancellation = &term.member.cancellation;
        let Err(end_cause) = tokio::select! {
            result = self.serve_requests(own_token) => result,
            () = term.run_replication() => Err(PeerError::NotLeader),
            () = cancellation.cancelled() => Err(PeerError::NotLeader),
        };
        self.active_term.clear();
        // This fails the callers of any pending entries. The next replay restores a ledger that includes them.
        self.member.ledger_replica.lock().pending_batch = None;
        if let Some(lease) = self.lease {
            lease.resign().await;
        }
        end_cause
    }

    async fn serve_requests(&mut self, own_token: &mut Option<FencingToken>) -> Result<Infallible, PeerError> {
        self.finalize_previous_batch().await?;
        let ledger_token = self.start_pending_batch()?;
        // If no other process has minted since this one did, there is nobody to fence off.
        if *own_token != Some(ledger_token) {
            self.commit_first_entry().await?;
            *own_token = Some(self.member.ledger_replica.lock().ledger.token);
        }
        tracing::info!("minting for the shard {} in epoch {}", self.member.epoch().shard, self.member.epoch().epoch);
        self.member.record_job_result(Job::Mint, Ok(()));
        self.active_term.set(&self.term);
        self.term.announce_leadership();

        let mut timers_due_at = Instant::now();
        loop {
            let _ = timeout(POLL_INTERVAL, self.term.batch_ready.notified()).await;
            self.check_leadership()?;
            if Instant::now() >= timers_due_at && self.term.has_majority() {
                timers_due_at = Instant::now() + POLL_INTERVAL;
                self.term.process_timers();
            }
            self.commit_pending_batch().await?;
        }
    }

    /// Makes final whatever an earlier term committed, in etcd's outbox or in the feed.
    async fn finalize_previous_batch(&mut self) -> Result<(), PeerError> {
        let member = self.member;
        if let Some(lease) = &mut self.lease
            && let Some(outbox) = lease.read_fence().await?
        {
            let store = member.context.store();
            store.import_chunk(&outbox, &member.epoch_feed.key)?;
            store.find_branch_with_head(member.origin(), &outbox.signed_head.head)?.ok_or(PeerError::Behind(0))?;
        }
        let feed = member.get_feed()?;
        let own_vote = member.get_unfrozen_vote()?;
        let signed_head = feed.as_ref().and_then(|feed| feed.signed_head());
        let Some((feed, signed_head)) = feed.zip(signed_head) else {
            // The feed is empty. The vote fails if the group has promised entries that this replica lacks.
            member.vote_for_head(&own_vote, None, Head::empty())?;
            return Ok(());
        };
        member.replay_feed(UnsignedBatch::Discard)?;
        member.cosign_head(&own_vote, &feed, signed_head)?;
        self.term.propose_head(signed_head, None);
        self.wait_for_majority(signed_head.head).await
    }

    /// Takes over the ledger, which must be at the head that has just become final. Returns its fencing token.
    fn start_pending_batch(&self) -> Result<FencingToken, PeerError> {
        let mut replica = self.member.lock_replayed_ledger(UnsignedBatch::Discard)?;
        if replica.frontier.head() != self.head {
            return Err(PeerError::NotLeader);
        }
        replica.pending_batch = Some(PendingBatch::default());
        Ok(replica.ledger.token)
    }

    /// Commits the entry that opens an empty feed, or that raises the fencing token above the last minter's.
    async fn commit_first_entry(&mut self) -> Result<(), PeerError> {
        let minter = self.member.info().name.clone();
        let event = if self.head.size == 0 {
            let store = self.member.context.store();
            let state = self.member.epoch().state.map(|hash| find_handover_state(store, hash)).transpose()?;
            Event::Open { minter, state }
        } else {
            Event::Takeover { minter }
        };
        self.term.write_event(event).map_err(|error| ServiceError::FirstEntryRejected(Box::new(error)))?;
        self.commit_pending_batch().await
    }

    /// Fails if the member has lost its vote or its lease, or if another process has written to the feed.
    fn check_leadership(&mut self) -> Result<(), PeerError> {
        self.member.get_unfrozen_vote()?;
        // Members cannot vote until the feed has a head.
        if self.term.has_majority() || self.head.size == 0 {
            self.last_majority_at = Instant::now();
        }
        let must_resign = self
            .lease
            .as_ref()
            .is_some_and(|lease| lease.is_expired() || self.last_majority_at.elapsed() > MAJORITY_LOSS_TIMEOUT);
        let feed_head = self.member.get_feed()?.map_or_else(Head::empty, |feed| feed.head());
        if must_resign || feed_head != self.head {
            return Err(ServiceError::NoMajority.into());
        }
        Ok(())
    }

    /// Signs, fences, stores, cosigns and replicates the pending entries, in that order, and then wakes their callers.
    async fn commit_pending_batch(&mut self) -> Result<(), PeerError> {
        let member = self.member;
        let Some(mut batch) = member.ledger_replica.lock().seal_pending_batch() else { return Ok(()) };
        let chunk = self.sign_batch(&batch).await?;
        let signed_head = chunk.signed_head;
        self.check_leadership()?;
        if let Some(lease) = &mut self.lease {
            lease.commit_batch(batch.token, &chunk).await?;
        }
        member.context.store().import_chunk(&chunk, &member.epoch_feed.key)?;
        let feed = member.get_feed()?.ok_or(PeerError::NotLeader)?;
        // The minter's cosignature is sent with the batch, so that the proof survives a minter that dies as it responds.
        member.cosign_head(&member.get_unfrozen_vote()?, &feed, signed_head)?;
        self.term.propose_head(signed_head, Some(chunk));
        self.wait_for_majority(signed_head.head).await?;

        let snapshot = batch.snapshot.take();
        self.publish_commit(batch, feed)?;
        if let Some(snapshot) = snapshot {
            member.write_snapshot(&snapshot)?;
        }
        Ok(())
    }

    /// Returns `batch` as a chunk whose head is signed by the epoch's key.
    async fn sign_batch(&mut self, batch: &SealedBatch) -> Result<Chunk, PeerError> {
        let origin = self.member.origin();
        let feed_key = &self.member.epoch_feed.key;
        let frames = batch.encode_frames();
        let signature = self.feed_signer.sign_head(&self.term, self.head, batch.head, &frames).await?;
        let checkpoint = SignedCheckpoint::new(origin, batch.head, vec![Signature::from_key(feed_key, signature)]);
        let signed_head = SignedHead::from_checkpoint(&checkpoint, feed_key)
            .ok_or_else(|| ServiceError::WrongFeedKey { origin: origin.into() })?;
        Ok(Chunk { origin: origin.into(), base: self.head, signed_head, frames, tombstone_records: Vec::new() })
    }

    /// Makes `head`, which this member has cosigned, the term's head, and waits until a majority has cosigned it.
    async fn wait_for_majority(&mut self, head: Head) -> Result<(), PeerError> {
        let mut votes = self.term.votes.subscribe();
        self.head = head;
        while !self.term.is_committed(head) {
            let _ = timeout(POLL_INTERVAL, votes.changed()).await;
            self.check_leadership()?;
        }
        Ok(())
    }

    /// Gives the callers of `batch` its checkpoint, provided that the stored cosignatures meet the epoch's quorum.
    fn publish_commit(&self, batch: SealedBatch, feed: Arc<Feed>) -> Result<(), ServiceError> {
        let cosigned = feed
            .get_cosigned_head(batch.head.size)
            .filter(|cosigned| cosigned.meets_quorum(&self.member.epoch_feed.quorum))
            .ok_or(ServiceError::NoMajority)?;
        let trust_chain = self.member.context.store().metadata().roster.get_trust_chain(self.member.origin());
        let checkpoint = cosigned.signed_head.to_checkpoint(feed.key(), &cosigned.cosignatures);
        batch.publish_commit(feed, trust_chain, checkpoint);
        Ok(())
    }
}
