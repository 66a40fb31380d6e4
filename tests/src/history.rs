//! Records the responses to clients that race to redeem the same capabilities, and checks them against the log.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicUsize, Ordering},
};

use counterfoil_api::ErrorCode;
use counterfoil_client::{ErrorKind, MintOptions};
use counterfoil_verify::{Hash, shard::Capability};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    process::{ReplicaProcess, wait_for_convergence},
    shard::{BlockingRequester, ShardFixture},
};

/// Most redemptions target one of this many newest capabilities, so that clients collide.
const CONTENDED_CAPABILITY_COUNT: usize = 3;

/// The responses that concurrent clients of one shard have received.
#[derive(Default)]
pub struct RedemptionHistory {
    minted: Mutex<Vec<Capability>>,
    /// The successful redemptions, by capability id.
    redemptions: Mutex<BTreeMap<Hash, BTreeSet<SuccessfulRedemption>>>,
    /// The attempts whose responses were lost, and which have not been sent again.
    unresolved_attempts: Mutex<Vec<Attempt>>,
    /// The number of attempts that were refused with `spent`.
    spent_count: AtomicUsize,
    lost_response_count: AtomicUsize,
}

struct Attempt {
    capability: Capability,
    id: String,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SuccessfulRedemption {
    attempt_id: String,
    entry_id: Hash,
}

impl RedemptionHistory {
    /// The number of capabilities that have been redeemed.
    pub fn redeemed_count(&self) -> usize {
        self.redemptions.lock().len()
    }

    /// The number of redemption requests that ended with a transient error.
    pub fn lost_response_count(&self) -> usize {
        self.lost_response_count.load(Ordering::Relaxed)
    }

    /// Mints a capability, repeats an attempt whose response was lost, or tries to redeem a random capability.
    pub fn run_random_operation(&self, requester: &BlockingRequester) {
        let attempt = match rand::random_range(0..8) {
            0 | 1 => return self.mint_capability(requester),
            2 => self.pop_unresolved_attempt(),
            3 => self.create_random_attempt(usize::MAX),
            _ => self.create_random_attempt(CONTENDED_CAPABILITY_COUNT),
        };
        if let Some(attempt) = attempt {
            self.send_attempt(requester, attempt);
        }
    }

    /// Resolves every lost response. Then asserts that no capability was redeemed twice, and that every replica has
    /// applied every acknowledged mint and redemption.
    pub fn assert_invariants(&self, shard: &ShardFixture) {
        while let Some(attempt) = self.pop_unresolved_attempt() {
            self.send_attempt(&shard.create_requester(0), attempt);
        }
        let redemptions = self.redemptions.lock();
        let double_spend = redemptions.iter().find(|(_, successes)| successes.len() > 1);
        assert_eq!(double_spend, None, "a capability was redeemed twice");

        let spent_count = self.spent_count.load(Ordering::Relaxed);
        let lost_count = self.lost_response_count();
        assert!(spent_count > 0, "no attempt was refused as spent, so the clients never collided");
        assert!(lost_count > 0, "no response was lost, so no fault affected the clients");

        wait_for_convergence(&shard.cluster.replicas);
        let mut acknowledged_ids: BTreeSet<_> = self.minted.lock().iter().map(Capability::id).collect();
        acknowledged_ids.extend(redemptions.values().flatten().map(|redemption| redemption.entry_id));
        for replica in &shard.cluster.replicas {
            let applied_ids = list_applied_ids(replica);
            let missing_id = acknowledged_ids.difference(&applied_ids).next();
            assert_eq!(missing_id, None, "an acknowledged entry is lost or quarantined on {}", replica.url);
        }
        println!(
            "{} acknowledged entries, {spent_count} refused as spent, {lost_count} responses lost",
            acknowledged_ids.len()
        );
    }

    /// A failure is ignored, because a mint may fail during a fault.
    fn mint_capability(&self, requester: &BlockingRequester) {
        if let Ok(capability) = requester.try_mint(&MintOptions::new(Hash::default())) {
            self.minted.lock().push(capability);
        }
    }

    fn pop_unresolved_attempt(&self) -> Option<Attempt> {
        self.unresolved_attempts.lock().pop()
    }

    /// Returns a new attempt for one of the `newest_count` newest capabilities, or `None` if none has been minted.
    fn create_random_attempt(&self, newest_count: usize) -> Option<Attempt> {
        let minted = self.minted.lock();
        if minted.is_empty() {
            return None;
        }
        let index = rand::random_range(minted.len().saturating_sub(newest_count)..minted.len());
        Some(Attempt { capability: minted[index].clone(), id: format!("{:x}", rand::random::<u64>()) })
    }

    fn send_attempt(&self, requester: &BlockingRequester, attempt: Attempt) {
        match requester.try_redeem(&attempt.capability, &attempt.id) {
            Ok(redeemed) => {
                let redemption = SuccessfulRedemption { attempt_id: attempt.id, entry_id: redeemed.id() };
                self.redemptions.lock().entry(attempt.capability.id()).or_default().insert(redemption);
            }
            Err(error) if error.is_transient() => {
                self.lost_response_count.fetch_add(1, Ordering::Relaxed);
                self.unresolved_attempts.lock().push(attempt);
            }
            Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::NotFound) => {
                if error.code() == Some(&ErrorCode::Spent) {
                    self.spent_count.fetch_add(1, Ordering::Relaxed);
                }
            }
            Err(error) => panic!("attempt {} failed with an unexpected error: {error}", attempt.id),
        }
    }
}

/// Returns the ids of the mints and redemptions on `replica` that are not quarantined.
fn list_applied_ids(replica: &ReplicaProcess) -> BTreeSet<Hash> {
    let mut ids = BTreeSet::new();
    for kind in ["mint", "redemption"] {
        for line in replica.run_cli(["query", "--kind", kind]).expect_success().lines() {
            let mut result: Value = serde_json::from_str(line).expect("a query result is JSON");
            if result["placements"][0]["superseded_by"].is_null() {
                ids.insert(serde_json::from_value(result["id"].take()).expect("a query result has an id"));
            }
        }
    }
    ids
}
