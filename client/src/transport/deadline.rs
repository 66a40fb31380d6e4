//! The time limit of one attempt.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::{Error, Result};

/// The timeout restarts after this many bytes of a body. A small response therefore has one fixed limit, however slowly
/// it trickles in, and a large one can still arrive over a slow link.
const RESTART_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    timeout: Duration,
    start: Instant,
    bytes_since_start: usize,
}

impl Deadline {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, start: Instant::now(), bytes_since_start: 0 }
    }

    /// Awaits `future`, or fails with [`Error::Timeout`] for `url`.
    pub async fn run<T>(&self, url: &str, future: impl Future<Output = T>) -> Result<T> {
        let Some(end) = self.start.checked_add(self.timeout) else { return Ok(future.await) };
        timeout_at(end, future).await.map_err(|_| Error::Timeout { url: url.into(), timeout: self.timeout })
    }

    pub fn record_progress(&mut self, byte_count: usize) {
        self.bytes_since_start += byte_count;
        if self.bytes_since_start >= RESTART_BYTES {
            *self = Self::new(self.timeout);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_substantial_progress_restarts_the_timeout() {
        let start = Instant::now() - Duration::from_secs(1);
        let mut deadline = Deadline { start, ..Deadline::new(Duration::from_secs(2)) };
        deadline.record_progress(RESTART_BYTES - 1);
        assert_eq!(deadline.start, start);
        deadline.record_progress(1);
        assert!(deadline.start > start);
    }
}
