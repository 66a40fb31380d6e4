//! Keeps a ledger in step with an epoch's feed, by checking and applying each entry.

use std::sync::Arc;

use bytes::Bytes;
use counterfoil_log::{
    Feed,
    block::{Block, LeafHeaderReader},
};
use counterfoil_shard::{ledger::Ledger, signatures::verify_batch};
use counterfoil_verify::{Head, key::SignedMessage, leaf::LeafHasher, merkle::Frontier, roster::EpochFeed};

use super::batch::{PendingBatch, SealedBatch};
use crate::{
    error::{ReplayError, ServiceError},
    peer::wire::encode_postcard,
    storage::state_store::{ShardStateStore, StateKey},
};

const MIN_ENTRIES_PER_SNAPSHOT: u64 = 20_000;
/// A snapshot's cost grows with the grants and request ids in the ledger, so each of them delays it by this many
/// entries.
const SNAPSHOT_ENTRIES_PER_ITEM: u64 = 2;
/// Signatures are verified together once this many have accumulated.
const SIGNATURE_BATCH_SIZE: usize = 512;

/// What a replay does with a batch that this member applied for a FROST share, and that has not reached the feed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UnsignedBatch {
    /// It stays applied while the feed is at its base, so that it need not be replayed again when it arrives.
    Keep,
    /// It is rolled back, so that the ledger matches the feed exactly.
    Discard,
}

/// How a feed has broken the ledger rules.
struct Violation {
    /// A size up to which the feed is known to be valid.
    valid_size: u64,
    cause: Arc<ReplayError>,
}

/// A ledger, and the Merkle frontier of the entries that produced it.
#[derive(Default)]
pub struct LedgerReplica {
    pub ledger: Ledger,
    /// The tree of the entries that `ledger` has applied, except those in `pending_batch`.
    pub frontier: Frontier,
    /// Set while this process is the minter. It is here because an entry must be applied to `ledger` and added to
    /// the batch under one lock.
    pub pending_batch: Option<PendingBatch>,
    /// Set while `ledger` includes an unsigned batch: the head that the batch follows.
    unsigned_batch_base: Option<Head>,
    /// Set if `ledger` has applied entries that were not fully checked, and so must be restored from the snapshot.
    is_tainted: bool,
    /// Set permanently once the feed has broken the rules. `ledger` is unusable from then on.
    violation: Option<Violation>,
    last_snapshot_size: u64,
}

impl LedgerReplica {
    /// Returns the state after the first `size` entries of `feed`, or just before the first that breaks the rules.
    pub fn replay_to_size(
        state_store: &ShardStateStore,
        epoch_feed: &EpochFeed,
        feed: &Feed,
        size: u64,
    ) -> Result<Self, ServiceError> {
        let replay_prefix = |prefix_size| {
            let mut replica = Self::restore_snapshot(state_store, epoch_feed, Some(feed), prefix_size)?;
            match replica.replay_blocks(epoch_feed, feed, prefix_size) {
                Err(error) if !replica.has_violation() => Err(error),
                _ => Ok(replica),
            }
        };
        let replica = replay_prefix(size)?;
        let Some(Violation { mut valid_size, .. }) = replica.violation else { return Ok(replica) };
        // Signatures are verified in batches, so finding the invalid entry takes a binary search.
        let mut invalid_size = size.min(replica.frontier.size() + 1);
        while valid_size + 1 < invalid_size {
            let middle = valid_size.midpoint(invalid_size);
            if replay_prefix(middle)?.has_violation() {
                invalid_size = middle;
            } else {
                valid_size = middle;
            }
        }
        replay_prefix(valid_size)
    }

    /// Returns the stored snapshot if it is a prefix of `feed` of at most `max_size` entries, or else an empty state.
    fn restore_snapshot(
        state_store: &ShardStateStore,
        epoch_feed: &EpochFeed,
        feed: Option<&Feed>,
        max_size: u64,
    ) -> Result<Self, ServiceError> {
        let is_usable = |(frontier, _): &(Frontier, Ledger)| {
            frontier.size() <= max_size
                && feed.is_some_and(|feed| feed.contains_head(&frontier.head()).unwrap_or(false))
        };
        let snapshot = state_store.read_value(StateKey::Snapshot(epoch_feed.record.id()))?;
        let (frontier, ledger) = snapshot.filter(is_usable).unwrap_or_default();
        Ok(Self { last_snapshot_size: frontier.size(), frontier, ledger, ..Self::default() })
    }

    /// Returns true if the feed has broken the ledger rules.
    pub fn has_violation(&self) -> bool {
        self.violation.is_some()
    }

    /// Returns true if `ledger` is the result of exactly the entries in `frontier`. A minter that steps down with
    /// pending entries leaves it ahead.
    fn is_consistent(&self) -> bool {
        !self.is_tainted && self.ledger.size == self.frontier.size()
    }

    /// Applies the entries that `feed` has gained. If the ledger is not a prefix of `feed`, it restarts from the snapshot.
    pub(super) fn replay_new_entries(
        &mut self,
        state_store: &ShardStateStore,
        epoch_feed: &EpochFeed,
        feed: Option<&Feed>,
        unsigned_batch: UnsignedBatch,
    ) -> Result<(), ServiceError> {
        if let Some(violation) = &self.violation {
            return Err(violation.to_error(epoch_feed));
        }
        let head = feed.map_or_else(Head::empty, Feed::head);
        if unsigned_batch == UnsignedBatch::Keep && self.unsigned_batch_base == Some(head) {
            return Ok(());
        }
        self.unsigned_batch_base = None;
        let is_prefix = match feed {
            Some(feed) => feed.contains_head(&self.frontier.head())?,
            None => self.frontier.size() == 0,
        };
        if !is_prefix || !self.is_consistent() {
            *self = Self::restore_snapshot(state_store, epoch_feed, feed, head.size)?;
        }
        feed.map_or(Ok(()), |feed| self.replay_blocks(epoch_feed, feed, head.size))
    }

    /// Applies the entries of `feed` from the frontier up to `end_size`, and verifies their signatures.
    fn replay_blocks(&mut self, epoch_feed: &EpochFeed, feed: &Feed, end_size: u64) -> Result<(), ServiceError> {
        let mut valid_size = self.frontier.size();
        let mut blocks = feed.read_blocks(valid_size..end_size).peekable();
        let mut unverified = Vec::new();
        while let Some(block) = blocks.next() {
            let block = match block {
                Ok(block) => block,
                Err(error) => {
                    // Entries whose signatures are unverified must not stay applied.
                    self.is_tainted = true;
                    return Err(error.into());
                }
            };
            let is_verification_due = unverified.len() >= SIGNATURE_BATCH_SIZE || blocks.peek().is_none();
            let mut result = self.apply_block(epoch_feed, &block, &mut unverified);
            if result.is_ok() && is_verification_due {
                result = verify_signatures(&unverified);
                unverified.clear();
            }
            if let Err(cause) = result {
                let violation = self.violation.insert(Violation { valid_size, cause: Arc::new(cause) });
                return Err(violation.to_error(epoch_feed));
            }
            if is_verification_due {
                valid_size = self.frontier.size();
            }
        }
        Ok(())
    }

    /// Applies the entries of `block`, and adds their signatures to `unverified` for the caller to verify.
    fn apply_block(
        &mut self,
        epoch_feed: &EpochFeed,
        block: &Block,
        unverified: &mut Vec<SignedMessage>,
    ) -> Result<(), ReplayError> {
        let mut hasher = LeafHasher::default();
        let mut header_reader = LeafHeaderReader::default();
        for entry in block.entries() {
            let index = self.frontier.size();
            let Some((header, body)) = header_reader.read(&entry).zip(entry.body()) else {
                return Err(ReplayError::InvalidLeaf { index });
            };
            self.ledger
                .replay_entry(epoch_feed, header, body, unverified)
                .map_err(|source| ReplayError::InvalidEntry { index, source })?;
            self.frontier.push(entry.compute_leaf_hash(&mut hasher));
        }
        Ok(())
    }

    /// Checks and applies a batch whose checkpoint is not signed yet, and returns the head that it leads to.
    pub(super) fn apply_unsigned_batch(
        &mut self,
        epoch_feed: &EpochFeed,
        blocks: &[Block],
    ) -> Result<Head, ServiceError> {
        let base = self.frontier.head();
        let mut unverified = Vec::new();
        let result = blocks.iter().try_for_each(|block| self.apply_block(epoch_feed, block, &mut unverified));
        if let Err(error) = result.and_then(|()| verify_signatures(&unverified)) {
            self.is_tainted = true;
            return Err(ServiceError::InvalidBatch(error));
        }
        self.unsigned_batch_base = Some(base);
        Ok(self.frontier.head())
    }

    /// Moves the pending entries into the frontier, and returns them as a batch. Returns `None` if there are none.
    pub fn seal_pending_batch(&mut self) -> Option<SealedBatch> {
        let mut batch = self.pending_batch.as_mut()?.seal(&mut self.frontier, self.ledger.token)?;
        batch.snapshot = self.encode_snapshot_if_due();
        Some(batch)
    }

    /// Encodes a snapshot, if enough entries have been applied since the last to justify its cost.
    pub(super) fn encode_snapshot_if_due(&mut self) -> Option<Bytes> {
        let item_count = self.ledger.grants.live_count() + self.ledger.replay_cache.request_count();
        self.encode_snapshot_after(MIN_ENTRIES_PER_SNAPSHOT.max(SNAPSHOT_ENTRIES_PER_ITEM * item_count as u64))
    }

    /// Encodes a snapshot, if any entry has been applied since the last.
    pub(super) fn encode_snapshot_if_changed(&mut self) -> Option<Bytes> {
        self.encode_snapshot_after(1)
    }

    fn encode_snapshot_after(&mut self, min_new_entries: u64) -> Option<Bytes> {
        let is_valid = self.is_consistent() && !self.has_violation() && self.unsigned_batch_base.is_none();
        if !is_valid || self.ledger.size < self.last_snapshot_size + min_new_entries {
            return None;
        }
        self.last_snapshot_size = self.ledger.size;
        Some(encode_postcard(&(&self.frontier, &self.ledger)))
    }
}

impl Violation {
    fn to_error(&self, epoch_feed: &EpochFeed) -> ServiceError {
        ServiceError::InvalidFeed { shard: epoch_feed.epoch().shard.clone(), source: self.cause.clone() }
    }
}

fn verify_signatures(messages: &[SignedMessage]) -> Result<(), ReplayError> {
    if verify_batch(messages) { Ok(()) } else { Err(ReplayError::InvalidSignature) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::golden::create_hash;

    fn create_replica_with_one_entry() -> LedgerReplica {
        let mut replica = LedgerReplica::default();
        replica.frontier.push(create_hash(1));
        replica.ledger.size = 1;
        replica
    }

    #[test]
    fn a_small_change_is_snapshotted_only_on_request_and_only_once() {
        let mut replica = create_replica_with_one_entry();
        assert!(replica.encode_snapshot_if_due().is_none());
        assert!(replica.encode_snapshot_if_changed().is_some());
        assert!(replica.encode_snapshot_if_changed().is_none());
    }

    #[test]
    fn a_ledger_that_may_differ_from_the_feed_is_never_snapshotted() {
        let changes: [fn(&mut LedgerReplica); 4] = [
            |replica| replica.ledger.size += 1,
            |replica| replica.is_tainted = true,
            |replica| replica.unsigned_batch_base = Some(Head::empty()),
            |replica| {
                replica.violation = Some(Violation { valid_size: 0, cause: ReplayError::InvalidSignature.into() })
            },
        ];
        for change in changes {
            let mut replica = create_replica_with_one_entry();
            change(&mut replica);
            assert!(replica.encode_snapshot_if_changed().is_none());
        }
    }
}
