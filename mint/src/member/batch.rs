//! The entries that a minter's ledger has applied ahead of its feed, from the first entry of a batch to its proofs.
//!
//! A [`PendingBatch`] collects entries, and is sealed into a [`SealedBatch`], which the leader commits. Each entry's
//! caller waits on a [`CommitHandle`]. If a batch is dropped before it is committed, its handles fail.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use counterfoil_log::{
    Feed,
    block::{self, Content},
};
use counterfoil_shard::{SYSTEM_WRITER, entry::Entry};
use counterfoil_verify::{
    Head, Proof, SignedCheckpoint,
    leaf::{LeafHasher, LeafHeader, Salt, Time},
    merkle::{self, Frontier},
    proof::ProofExtra,
    record::Record,
    shard::FencingToken,
};
use tokio::sync::watch;

use crate::error::ServiceError;

/// A batch is full at this size. With the entry that exceeds it, the batch stays under etcd's limit of 1.5 MiB for a
/// request, even if it does not compress.
const MAX_BATCH_BYTES: usize = 1 << 20;
/// How much a caller's deadline is extended at a time while the shard is making progress.
const DEADLINE_EXTENSION: Duration = Duration::from_millis(50);

type CommitSender = watch::Sender<Option<Arc<CommittedBatch>>>;

/// An entry in the form in which it is stored.
struct EncodedEntry {
    header: Arc<str>,
    salt: Salt,
    body: Vec<u8>,
}

impl EncodedEntry {
    fn as_block_entry(&self) -> block::Entry<'_> {
        block::Entry { header: self.header.as_bytes(), content: Content::Present { salt: self.salt, body: &self.body } }
    }
}

/// The last encoded leaf header, which consecutive entries of one kind and time share.
struct CachedHeader {
    kind: &'static str,
    time: Time,
    encoded: Arc<str>,
}

/// The entries of the minter's next batch.
#[derive(Default)]
pub struct PendingBatch {
    entries: Vec<EncodedEntry>,
    byte_count: usize,
    cached_header: Option<CachedHeader>,
    commit_sender: CommitSender,
    /// The handle of the term's latest entry, in this batch or an earlier one.
    pub last_handle: Option<CommitHandle>,
}

impl PendingBatch {
    pub fn entry_count(&self) -> u64 {
        self.entries.len() as u64
    }

    pub fn is_full(&self) -> bool {
        self.byte_count >= MAX_BATCH_BYTES
    }

    /// Adds an entry that the ledger applied at `time`.
    pub fn push_entry(&mut self, entry: &Entry, time: Time) -> CommitHandle {
        let header = self.encode_header(entry.kind(), time);
        let body = entry.to_json();
        self.byte_count += body.len() + header.len() + size_of::<Salt>();
        let handle = CommitHandle { offset: self.entries.len(), receiver: self.commit_sender.subscribe() };
        self.entries.push(EncodedEntry { header, salt: rand::random(), body });
        self.last_handle = Some(handle.clone());
        handle
    }

    fn encode_header(&mut self, kind: &'static str, time: Time) -> Arc<str> {
        if let Some(cached) = &self.cached_header
            && cached.kind == kind
            && cached.time == time
        {
            return cached.encoded.clone();
        }
        let encoded: Arc<str> = LeafHeader { kind, time, writer: SYSTEM_WRITER }.encode().into();
        self.cached_header = Some(CachedHeader { kind, time, encoded: encoded.clone() });
        encoded
    }

    /// Takes the entries, if there are any, and appends their leaves to `frontier`.
    pub(super) fn seal(&mut self, frontier: &mut Frontier, token: FencingToken) -> Option<SealedBatch> {
        if self.entries.is_empty() {
            return None;
        }
        let next_batch = Self { last_handle: self.last_handle.clone(), ..Self::default() };
        let Self { entries, commit_sender, .. } = std::mem::replace(self, next_batch);
        let first_index = frontier.size();
        let mut hasher = LeafHasher::default();
        for entry in &entries {
            frontier.push(entry.as_block_entry().compute_leaf_hash(&mut hasher));
        }
        Some(SealedBatch { first_index, entries, commit_sender, head: frontier.head(), token, snapshot: None })
    }
}

/// A batch that takes no more entries, and is not final yet.
pub struct SealedBatch {
    first_index: u64,
    entries: Vec<EncodedEntry>,
    commit_sender: CommitSender,
    /// The feed's head after this batch.
    pub head: Head,
    /// The ledger's fencing token after this batch.
    pub token: FencingToken,
    /// The ledger after this batch, if a snapshot is due. It must not be stored until the batch is final.
    pub snapshot: Option<Bytes>,
}

impl SealedBatch {
    /// Encodes the entries as the frames of a chunk.
    pub fn encode_frames(&self) -> Bytes {
        let entries: Vec<_> = self.entries.iter().map(EncodedEntry::as_block_entry).collect();
        let mut frames = Vec::new();
        block::encode_blocks(&mut frames, self.first_index, &entries, |_, _, _| {});
        frames.into()
    }

    /// Wakes the batch's callers. `checkpoint` must have the cosignatures of a majority of the group.
    pub fn publish_commit(self, feed: Arc<Feed>, trust_chain: Vec<Record>, checkpoint: SignedCheckpoint) {
        let Self { first_index, entries, commit_sender, head, .. } = self;
        let committed = CommittedBatch { first_index, entries, head, feed, trust_chain, checkpoint };
        commit_sender.send_replace(Some(Arc::new(committed)));
    }
}

/// A batch that a majority has cosigned, with all that the proofs of its entries need.
pub struct CommittedBatch {
    first_index: u64,
    entries: Vec<EncodedEntry>,
    head: Head,
    feed: Arc<Feed>,
    trust_chain: Vec<Record>,
    checkpoint: SignedCheckpoint,
}

/// Waits for one entry to become final.
#[derive(Clone)]
pub struct CommitHandle {
    /// The entry's index within its batch.
    offset: usize,
    receiver: watch::Receiver<Option<Arc<CommittedBatch>>>,
}

impl CommitHandle {
    /// Waits until the entry is final. After `deadline`, it waits only while `is_making_progress` returns true.
    pub async fn wait_for_commit(
        &mut self,
        mut deadline: Instant,
        is_making_progress: impl Fn() -> bool,
    ) -> Result<Arc<CommittedBatch>, ServiceError> {
        loop {
            match tokio::time::timeout_at(deadline.into(), self.receiver.wait_for(Option::is_some)).await {
                Ok(received) => return received.ok().and_then(|batch| batch.clone()).ok_or(ServiceError::NoMajority),
                Err(_) if is_making_progress() => deadline = Instant::now() + DEADLINE_EXTENSION,
                Err(_) => return Err(ServiceError::NoMajority),
            }
        }
    }

    /// Returns the text of the entry's proof. `batch` is what [`Self::wait_for_commit`] returned.
    pub fn build_proof(&self, batch: &CommittedBatch) -> Result<String, ServiceError> {
        let entry = &batch.entries[self.offset];
        let index = batch.first_index + self.offset as u64;
        let leaf = entry.as_block_entry().encode_leaf();
        let path = batch.feed.prove_inclusion(merkle::hash_leaf(&leaf), index, &batch.head)?;
        let extra =
            ProofExtra { leaf: &leaf, salt: entry.salt, records: batch.trust_chain.clone(), body: Some(&entry.body) };
        Ok(Proof { extra: Some(extra.encode()), index, path, checkpoint: batch.checkpoint.clone() }.to_string())
    }
}
