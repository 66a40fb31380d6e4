//! The minter's lease and fence in etcd. Each epoch has three keys:
//!
//! ```text
//! minter   the elected minter, for as long as its lease lasts
//! fence    the token and head of the last batch
//! outbox   that batch, which stays until the next is committed, and so until it is final
//! ```
//!
//! The lease only decides which minter tries. A batch is committed by a compare-and-swap of the fence, so a minter
//! that was paused past its lease writes nothing once its successor has written.

#[cfg(test)]
mod golden;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use counterfoil_log::Chunk;
use counterfoil_verify::{Hash, shard::FencingToken};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::etcd::{
    EtcdClient,
    proto::{Compare, Operation, Transaction},
};
use crate::error::{EtcdError, ServiceError};

/// The shortest TTL that etcd grants by default.
const LEASE_TTL: Duration = Duration::from_secs(2);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(400);
const REVOCATION_TIMEOUT: Duration = Duration::from_millis(400);
const ELECTION_RETRY_DELAY: Duration = Duration::from_millis(150);
/// etcd keeps every old outbox until its history is compacted, which the minter does after writing this much.
const COMPACTION_THRESHOLD_BYTES: usize = 4 << 20;
/// Added to the size of each batch, so that small batches are compacted too, about every thousand.
const REVISION_OVERHEAD_BYTES: usize = 4096;

/// The lease of an epoch's elected minter, with the fence value on which its next commit depends.
pub struct LeaderLease {
    etcd: Arc<EtcdClient>,
    record_id: Hash,
    lease_id: i64,
    renewal_task: AbortOnDropHandle<()>,
    /// The fence as this minter last read or wrote it.
    fence: Option<Bytes>,
    bytes_since_compaction: usize,
    /// The revision that was current at the last compaction. The next compaction goes only this far, so that the
    /// watches of etcd's other clients are not cancelled.
    next_compaction_revision: Option<i64>,
}

/// A conditional write of one key.
struct CompareAndSwap {
    key: Bytes,
    /// `None` requires the key to be absent.
    expected_value: Option<Bytes>,
    new_value: Bytes,
    lease_id: Option<i64>,
    /// Runs in the same transaction if the condition holds.
    extra_operation: Option<Operation>,
}

impl CompareAndSwap {
    /// Returns etcd's revision, or `None` if the key had neither the expected nor the new value.
    async fn execute(self, etcd: &EtcdClient) -> Result<Option<i64>, EtcdError> {
        let mut on_success = vec![Operation::put(self.key.clone(), self.new_value.clone(), self.lease_id)];
        on_success.extend(self.extra_operation);
        let transaction = Transaction {
            conditions: vec![Compare::value_equals(self.key.clone(), self.expected_value)],
            on_success,
            on_failure: vec![Operation::get(self.key)],
        };
        let response = etcd.execute_transaction(transaction).await?;
        // An earlier attempt whose response was lost may have been applied.
        let is_applied = response.succeeded || response.get_value(0) == Some(self.new_value);
        Ok(is_applied.then(|| response.header.unwrap_or_default().revision))
    }
}

impl LeaderLease {
    /// Tries to elect `member_name` as the minter of the epoch `record_id`. Returns `None` if another minter holds
    /// the lease, after [`ELECTION_RETRY_DELAY`] unless it lost a race for it.
    pub async fn try_acquire(
        etcd: &Arc<EtcdClient>,
        record_id: Hash,
        member_name: &str,
    ) -> Result<Option<Self>, EtcdError> {
        let minter_key = format_key(&record_id, "minter");
        let read = Transaction { on_success: vec![Operation::get(minter_key.clone())], ..Transaction::default() };
        let current_minter = etcd.execute_transaction(read).await?.get_value(0);
        if current_minter.is_some() {
            sleep(ELECTION_RETRY_DELAY).await;
            return Ok(None);
        }
        let lease_id = etcd.grant_lease(LEASE_TTL).await?.id;
        let lease = Self {
            etcd: etcd.clone(),
            record_id,
            lease_id,
            renewal_task: AbortOnDropHandle::new(tokio::spawn(renew_until_expired(etcd.clone(), lease_id))),
            fence: None,
            bytes_since_compaction: 0,
            next_compaction_revision: None,
        };
        let election = CompareAndSwap {
            key: minter_key,
            expected_value: None,
            new_value: format!("{member_name} {lease_id:x}").into(),
            lease_id: Some(lease_id),
            extra_operation: None,
        };
        let is_elected = election.execute(etcd).await?.is_some();
        Ok(is_elected.then_some(lease))
    }

    /// Returns true if the lease has expired, or may have.
    pub fn is_expired(&self) -> bool {
        self.renewal_task.is_finished()
    }

    /// Reads the fence, on which the next commit then depends. Returns the last batch that was committed.
    pub async fn read_fence(&mut self) -> Result<Option<Chunk>, ServiceError> {
        let reads = ["fence", "outbox"].map(|name| Operation::get(format_key(&self.record_id, name)));
        let transaction = Transaction { on_success: reads.into(), ..Transaction::default() };
        let response = self.etcd.execute_transaction(transaction).await?;
        self.fence = response.get_value(0);
        let Some(outbox) = response.get_value(1) else { return Ok(None) };
        Ok(Some(Chunk::decode(&outbox)?))
    }

    /// Atomically stores `batch` in the outbox and moves the fence to `token` and the batch's head, provided that no
    /// other minter has moved the fence.
    pub async fn commit_batch(&mut self, token: FencingToken, batch: &Chunk) -> Result<(), ServiceError> {
        let head = batch.signed_head.head;
        let fence = Bytes::from(format!("{token} {} {}", head.size, head.root));
        let outbox = Bytes::from(batch.encode());
        self.bytes_since_compaction += outbox.len() + REVISION_OVERHEAD_BYTES;
        let commit = CompareAndSwap {
            key: format_key(&self.record_id, "fence"),
            expected_value: self.fence.clone(),
            new_value: fence.clone(),
            lease_id: None,
            extra_operation: Some(Operation::put(format_key(&self.record_id, "outbox"), outbox, None)),
        };
        let Some(revision) = commit.execute(&self.etcd).await? else { return Err(ServiceError::Fenced { token }) };
        self.fence = Some(fence);
        self.compact_if_due(revision);
        Ok(())
    }

    fn compact_if_due(&mut self, current_revision: i64) {
        if let Some(revision) = self.next_compaction_revision {
            if self.bytes_since_compaction < COMPACTION_THRESHOLD_BYTES {
                return;
            }
            let etcd = self.etcd.clone();
            // The request fails harmlessly if another client has compacted further.
            tokio::spawn(async move { etcd.compact_history(revision).await });
        }
        self.next_compaction_revision = Some(current_revision);
        self.bytes_since_compaction = 0;
    }

    /// Revokes the lease, so that a standby can take over without waiting for it to expire.
    pub async fn resign(self) {
        // If the revocation fails, the lease expires.
        let _ = tokio::time::timeout(REVOCATION_TIMEOUT, self.etcd.revoke_lease(self.lease_id)).await;
        // The delay lets a standby try before this minter tries again.
        sleep(ELECTION_RETRY_DELAY).await;
    }
}

fn format_key(record_id: &Hash, name: &str) -> Bytes {
    format!("/counterfoil/v1/{record_id}/{name}").into()
}

/// Renews a lease until etcd reports that it has expired, or no renewal has succeeded for twice its TTL.
async fn renew_until_expired(etcd: Arc<EtcdClient>, lease_id: i64) {
    let mut renewed_at = Instant::now();
    while renewed_at.elapsed() < 2 * LEASE_TTL {
        match etcd.renew_lease(lease_id).await {
            Ok(lease) if lease.ttl_seconds <= 0 => return,
            Ok(_) => renewed_at = Instant::now(),
            Err(_) => {}
        }
        sleep(RENEWAL_INTERVAL).await;
    }
}
