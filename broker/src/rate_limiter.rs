//! Slows down minting after the shard throttles it, so that one agent cannot get the broker's key locked out.
//!
//! By default a shard locks a requester out after 100 requests over its budget in ten seconds, which would stop every
//! agent. At most 64 mints are in flight when the first is throttled, and later at most two a second are throttled.

use std::time::{Duration, Instant};

use counterfoil_api::ErrorCode;
use counterfoil_client::{Error as ClientError, Result as ClientResult};
use tokio::sync::{Mutex, Semaphore};

const MAX_CONCURRENT_MINTS: usize = 64;
/// How long a throttled mint keeps its permit and the serial lock.
const THROTTLED_DELAY: Duration = Duration::from_millis(500);
/// How long after a throttled mint the following ones run serially.
const BACKOFF_PERIOD: Duration = Duration::from_secs(10);

/// Limits the concurrency of one broker's mint requests.
pub struct MintRateLimiter {
    permits: Semaphore,
    serial_lock: Mutex<()>,
    last_throttled_at: parking_lot::Mutex<Option<Instant>>,
}

/// Returns true if the shard rejected a request because the requester is over its budget.
pub fn is_throttled(error: &ClientError) -> bool {
    error.code() == Some(&ErrorCode::Throttled)
}

impl MintRateLimiter {
    pub fn new() -> Self {
        Self {
            permits: Semaphore::new(MAX_CONCURRENT_MINTS),
            serial_lock: Mutex::new(()),
            last_throttled_at: parking_lot::Mutex::new(None),
        }
    }

    /// Runs `mint` once the limits allow it.
    pub async fn run_rate_limited<T>(&self, mint: impl Future<Output = ClientResult<T>>) -> ClientResult<T> {
        let _permit = self.permits.acquire().await;
        let is_backing_off = self.last_throttled_at.lock().is_some_and(|time| time.elapsed() < BACKOFF_PERIOD);
        let _serial_guard = if is_backing_off { Some(self.serial_lock.lock().await) } else { None };
        let result = mint.await;
        if result.as_ref().is_err_and(is_throttled) {
            *self.last_throttled_at.lock() = Some(Instant::now());
            tokio::time::sleep(THROTTLED_DELAY).await;
        }
        result
    }
}
