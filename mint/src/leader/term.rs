//! The state of one term as a shard's minter: the group's votes, and the writing of events to the pending batch.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use counterfoil_log::{Chunk, SignedHead};
use counterfoil_shard::{
    admission::AdmissionController,
    entry::{Entry, Event},
    group::{self, Vote},
    signer::{
        ApplyError, SignRequest,
        transitions::{REQUEST_MACHINE, RequestState},
    },
};
use counterfoil_verify::{Hash, Head, leaf::Time};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::verifier::BatchVerifier;
use crate::{
    error::{RequestError, ServiceError},
    member::{GroupMember, LedgerReplica, batch::CommitHandle},
    peer::{link::LinkId, routes::LEADER_TTL, wire::RoutingNotice},
};

/// How long a freeze waits for the last batch to become final.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// The term in which a member is serving requests, if there is one.
#[derive(Default)]
pub struct ActiveTerm(Mutex<Option<Arc<LeaderTerm>>>);

impl ActiveTerm {
    pub fn get(&self) -> Option<Arc<LeaderTerm>> {
        self.0.lock().clone()
    }

    /// Lets requests reach `term`, whose fencing token must be final.
    pub(super) fn set(&self, term: &Arc<LeaderTerm>) {
        term.member.has_active_term.store(true, Ordering::SeqCst);
        *self.0.lock() = Some(term.clone());
    }

    pub(super) fn clear(&self) {
        let term = self.0.lock().take();
        if let Some(term) = term {
            term.member.has_active_term.store(false, Ordering::SeqCst);
        }
    }

    /// Stops the term accepting events. Returns false if its last batch is not final within [`DRAIN_TIMEOUT`].
    pub async fn drain_outbox(&self) -> bool {
        let Some(term) = self.get() else { return true };
        term.is_draining.store(true, Ordering::SeqCst);
        term.wait_for_all_commits(Instant::now() + DRAIN_TIMEOUT).await.is_ok()
    }
}

/// The head that the minter asks its group to cosign.
#[derive(Clone)]
pub(super) struct Proposal {
    pub signed_head: SignedHead,
    /// The batch that led to the head, unless an earlier term wrote it.
    pub batch: Option<Chunk>,
}

/// The latest vote from one of the group's other processes.
pub(super) struct ReceivedVote {
    pub vote: Vote,
    pub head: Head,
    pub received_at: Instant,
}

/// An entry that the ledger has applied, and that is not final yet.
pub(super) struct WrittenEntry {
    pub entry: Entry,
    pub commit_handle: CommitHandle,
}

/// Why an event was not written.
pub(super) enum WriteError {
    Rejected(ServiceError),
    /// The key store must sign this request. The event is then written again, with the outcome.
    SignatureRequired(Box<SignRequest>),
}

impl WriteError {
    /// Converts the error where no signature is expected to be needed.
    pub fn into_service_error(self) -> ServiceError {
        match self {
            Self::Rejected(error) => error,
            Self::SignatureRequired(request) => RequestError::ChangedWhileSigning { request_id: request.id() }.into(),
        }
    }
}

impl From<ApplyError> for WriteError {
    fn from(error: ApplyError) -> Self {
        match error {
            ApplyError::Rejected(error) => Self::Rejected(error.into()),
            ApplyError::SignatureRequired(request) => Self::SignatureRequired(request),
        }
    }
}

/// One uninterrupted period in which this process is a shard's minter.
///
/// A task that holds one of these locks and the member's `ledger_replica` lock takes `ledger_replica` first.
pub struct LeaderTerm {
    pub(super) member: Arc<GroupMember>,
    /// Set by a freeze, after which no event is accepted.
    is_draining: AtomicBool,
    pub(super) proposal: watch::Sender<Option<Proposal>>,
    proposed_at: Mutex<Instant>,
    pub(super) votes: watch::Sender<HashMap<LinkId, ReceivedVote>>,
    /// Wakes the minter thread when the pending batch has an entry.
    pub(super) batch_ready: Notify,
    pub(super) verifier: Arc<BatchVerifier>,
    pub(super) admission: Mutex<AdmissionController>,
    /// The ids of the requests that a task is having the key store sign.
    pub(super) in_flight: Mutex<HashSet<Hash>>,
    /// How many requests have reached each terminal state in this term.
    pub(super) terminal_state_counts: Mutex<BTreeMap<RequestState, u64>>,
    /// When this term last tried to open the key of each purpose that has no pinned key.
    pub(super) last_key_lookups: Mutex<HashMap<String, Instant>>,
}

impl LeaderTerm {
    pub(super) fn new(member: Arc<GroupMember>) -> Arc<Self> {
        Arc::new(Self {
            member,
            is_draining: AtomicBool::new(false),
            proposal: watch::Sender::default(),
            proposed_at: Mutex::new(Instant::now()),
            votes: watch::Sender::default(),
            batch_ready: Notify::new(),
            verifier: Arc::default(),
            admission: Mutex::default(),
            in_flight: Mutex::default(),
            terminal_state_counts: Mutex::default(),
            last_key_lookups: Mutex::default(),
        })
    }

    /// Whether the member is serving requests. That may be in a later term, if a key store call outlived this one.
    pub(super) fn is_active(&self) -> bool {
        self.member.has_active_term.load(Ordering::SeqCst)
    }

    /// Has the replication tasks send `signed_head` to the group. It must be fenced and stored already.
    pub(super) fn propose_head(&self, signed_head: SignedHead, batch: Option<Chunk>) {
        *self.proposed_at.lock() = Instant::now();
        self.proposal.send_replace(Some(Proposal { signed_head, batch }));
    }

    /// Returns true if this member's vote and the received votes that `is_counted` accepts are a majority.
    fn is_majority(&self, is_counted: impl Fn(LinkId, &ReceivedVote) -> bool) -> bool {
        let Ok(own_vote) = self.member.get_unfrozen_vote() else { return false };
        let votes = self.votes.borrow();
        let counted_votes =
            votes.iter().filter(|(link, received)| is_counted(**link, received)).map(|(_, received)| &received.vote);
        group::is_majority(self.member.epoch().group.len(), counted_votes.chain([&own_vote]))
    }

    /// Returns true if a majority has voted for `head`, which this member must have cosigned.
    pub(super) fn is_committed(&self, head: Head) -> bool {
        self.is_majority(|_, received| received.head == head)
    }

    /// Returns true if a majority is still linked, and has voted within [`LEADER_TTL`].
    pub fn has_majority(&self) -> bool {
        let network = &self.member.context.network;
        self.is_majority(|link, received| received.received_at.elapsed() < LEADER_TTL && network.is_link_open(link))
    }

    /// Returns true if the term has a majority and proposed its last batch within [`LEADER_TTL`]. Callers extend their
    /// deadline while this is true, because the shard is only slow.
    pub(super) fn is_making_progress(&self) -> bool {
        self.has_majority() && self.proposed_at.lock().elapsed() < LEADER_TTL
    }

    /// Tells every replica to route requests here, if the term is active and has a majority.
    pub(super) fn announce_leadership(&self) {
        if self.is_active() && self.has_majority() {
            let token = self.member.ledger_replica.lock().ledger.token;
            let notice = RoutingNotice::Minting { epoch: self.member.record_id(), token };
            self.member.context.network.publish_notice(notice);
        }
    }

    /// Returns the replica's time, or the ledger's clock if that is later.
    pub(super) fn get_shard_time(&self, replica: &LedgerReplica) -> Time {
        self.member.context.replica.now().max(replica.ledger.grants.clock())
    }

    /// Locks the ledger, and writes `event`, which must need no signature from the key store.
    pub(super) fn write_event(&self, event: Event) -> Result<WrittenEntry, ServiceError> {
        self.write_event_locked(&mut self.member.ledger_replica.lock(), event).map_err(WriteError::into_service_error)
    }

    /// Applies `event` to the ledger, and adds its entry to the pending batch. An error changes neither.
    pub(super) fn write_event_locked(
        &self,
        replica: &mut LedgerReplica,
        event: Event,
    ) -> Result<WrittenEntry, WriteError> {
        let now = self.get_shard_time(replica);
        let Some(pending_batch) = &mut replica.pending_batch else {
            return Err(WriteError::Rejected(ServiceError::NoMajority));
        };
        if self.is_draining.load(Ordering::SeqCst) {
            return Err(WriteError::Rejected(ServiceError::Frozen));
        }
        if pending_batch.is_full() {
            return Err(WriteError::Rejected(RequestError::BatchFull.into()));
        }
        let batch_start = replica.ledger.size - pending_batch.entry_count();
        let entry = replica.ledger.apply_event(&self.member.epoch_feed, now, batch_start, event)?;
        let commit_handle = pending_batch.push_entry(&entry, now);
        if let Some(trace) = &entry.trace
            && REQUEST_MACHINE.terminal_states.contains(&trace.state)
        {
            *self.terminal_state_counts.lock().entry(trace.state).or_default() += 1;
        }
        self.batch_ready.notify_one();
        Ok(WrittenEntry { entry, commit_handle })
    }

    /// Waits until an entry is final, and returns its proof.
    pub(super) async fn wait_for_proof(
        &self,
        mut handle: CommitHandle,
        deadline: Instant,
    ) -> Result<String, ServiceError> {
        let batch = handle.wait_for_commit(deadline, || self.is_making_progress()).await?;
        handle.build_proof(&batch)
    }

    /// Waits until every entry written so far is final, so that a response that depends on them cannot be undone.
    pub(super) async fn wait_for_all_commits(&self, deadline: Instant) -> Result<(), ServiceError> {
        let last_handle = match &self.member.ledger_replica.lock().pending_batch {
            Some(pending_batch) => pending_batch.last_handle.clone(),
            None => return Err(ServiceError::NoMajority),
        };
        if let Some(mut handle) = last_handle {
            handle.wait_for_commit(deadline, || self.is_making_progress()).await?;
        }
        Ok(())
    }
}
