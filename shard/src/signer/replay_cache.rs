//! Detection of replayed requests.

use std::collections::BTreeSet;

use counterfoil_verify::{Hash, leaf::Time};
use serde::{Deserialize, Serialize};

/// The ids of received requests, each kept until its time leaves the freshness window.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReplayCache {
    /// Requests before this time have been evicted, so they stay stale even if a new register widens the window.
    #[serde(rename = "floor")]
    min_time_millis: u64,
    /// Each request's time in milliseconds, and its id.
    requests: BTreeSet<(u64, Hash)>,
}

impl ReplayCache {
    /// Returns true if `time` is within `window_millis` of `now`, and no request with that time can have been evicted.
    pub fn is_fresh(&self, time: Time, now: Time, window_millis: u64) -> bool {
        time.0 >= self.min_time_millis && time.0.abs_diff(now.0) <= window_millis
    }

    /// Returns true if the request with this `time` and `id` is in the cache.
    pub fn contains(&self, time: Time, id: Hash) -> bool {
        self.requests.contains(&(time.0, id))
    }

    /// The number of requests in the cache.
    pub fn request_count(&self) -> usize {
        self.requests.len()
    }

    /// Evicts the requests that are more than `window_millis` older than `now`.
    pub fn evict_stale(&mut self, now: Time, window_millis: u64) {
        self.min_time_millis = self.min_time_millis.max(now.0.saturating_sub(window_millis));
        while self.requests.first().is_some_and(|(time, _)| *time < self.min_time_millis) {
            self.requests.pop_first();
        }
    }

    /// Adds the request with this `time` and `id`.
    pub fn insert(&mut self, time: Time, id: Hash) {
        self.requests.insert((time.0, id));
    }
}
