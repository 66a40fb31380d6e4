//! The replicas that a client can use, and which one it tries first.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

/// A replica's base URL, and the HTTP client and credentials that are configured for it.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub url: Arc<str>,
    pub http: reqwest::Client,
    pub authorization: Option<reqwest::header::HeaderValue>,
}

/// A non-empty ring of endpoints.
pub(crate) struct Endpoints {
    endpoints: Vec<Endpoint>,
    preferred_index: AtomicUsize,
}

impl Endpoints {
    pub fn new(endpoints: Vec<Endpoint>) -> Self {
        Self { endpoints, preferred_index: AtomicUsize::new(0) }
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Endpoint> {
        self.endpoints.iter()
    }

    pub fn len(&self) -> usize {
        self.endpoints.len()
    }

    pub fn get(&self, index: usize) -> &Endpoint {
        &self.endpoints[index]
    }

    pub fn get_next_index(&self, index: usize) -> usize {
        (index + 1) % self.len()
    }

    pub fn preferred_index(&self) -> usize {
        self.preferred_index.load(Ordering::Relaxed)
    }

    pub fn get_preferred(&self) -> &Endpoint {
        self.get(self.preferred_index())
    }

    pub fn set_preferred(&self, index: usize) {
        self.preferred_index.store(index, Ordering::Relaxed);
    }

    /// Moves the preference past `index`, unless a concurrent request has already moved it.
    pub fn mark_unavailable(&self, index: usize) {
        let next_index = self.get_next_index(index);
        let _ = self.preferred_index.compare_exchange(index, next_index, Ordering::Relaxed, Ordering::Relaxed);
    }

    pub fn mark_url_unavailable(&self, url: &str) {
        if let Some(index) = self.iter().position(|endpoint| *endpoint.url == *url) {
            self.mark_unavailable(index);
        }
    }
}
