//! The token buckets that enforce the register's budgets, on the shard's clock.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use counterfoil_verify::leaf::Time;
use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};

use crate::{register::Budget, stored_text::ThrottleCode};

/// A clock in milliseconds that only [`TokenBuckets::advance_clock`] moves.
#[derive(Clone, Default)]
struct ManualClock(Arc<AtomicU64>);

impl Clock for ManualClock {
    type Instant = Duration;

    fn now(&self) -> Duration {
        Duration::from_millis(self.0.load(Ordering::Relaxed))
    }
}

/// Identifies a budget.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum BucketKey {
    /// All requests.
    Signer,
    Purpose(String),
    Requester(String),
    /// The part of a purpose's budget that a requester may use until it is active.
    ProbationShare {
        requester: String,
        purpose: String,
    },
}

impl BucketKey {
    /// The code for a request that exceeds this budget.
    fn throttle_code(&self) -> ThrottleCode {
        match self {
            Self::Signer => ThrottleCode::SignerBudget,
            Self::Purpose(_) => ThrottleCode::PurposeBudget,
            Self::Requester(_) | Self::ProbationShare { .. } => ThrottleCode::RequesterBudget,
        }
    }
}

struct Bucket {
    budget: Budget,
    limiter: RateLimiter<NotKeyed, InMemoryState, ManualClock, NoOpMiddleware<Duration>>,
}

impl Bucket {
    /// Creates a full bucket.
    fn new(budget: Budget, clock: &ManualClock) -> Self {
        let quota = Quota::with_period(budget.refill_interval()).expect("`refill_interval` is never zero");
        Self { budget, limiter: RateLimiter::direct_with_clock(quota.allow_burst(budget.count), clock.clone()) }
    }
}

/// A token bucket for each budget that has been charged.
#[derive(Default)]
pub struct TokenBuckets {
    clock: ManualClock,
    buckets: BTreeMap<BucketKey, Bucket>,
}

impl TokenBuckets {
    /// Advances the clock to `now`, if that is later.
    pub fn advance_clock(&mut self, now: Time) {
        self.clock.0.fetch_max(now.0, Ordering::Relaxed);
    }

    /// Takes one token from the bucket `key`. A bucket starts full when it is first used and when `budget` changes.
    pub fn charge(&mut self, key: BucketKey, budget: Budget) -> Result<(), ThrottleCode> {
        let code = key.throttle_code();
        let bucket = self.buckets.entry(key).or_insert_with(|| Bucket::new(budget, &self.clock));
        if bucket.budget != budget {
            *bucket = Bucket::new(budget, &self.clock);
        }
        bucket.limiter.check().map_err(|_| code)
    }
}
