//! The async client's state. Its request methods are in `routes`.

use std::{fmt, sync::Arc, time::Duration};

use counterfoil_verify::Policy;

use crate::{
    Error, Result, RetryPolicy,
    batcher::{Batcher, shard::ShardBatchSender},
    transport::{Endpoint, Endpoints, Transport},
    verifier::Verifier,
};

/// An async client of one cluster.
///
/// Cloning is cheap. Clones share their connections, and their record of which URL last worked.
#[derive(Clone)]
pub struct Client {
    pub(crate) transport: Transport,
    pub(crate) verifier: Option<Arc<Verifier>>,
    pub(crate) shard_batcher: Option<Batcher<ShardBatchSender>>,
}

impl Client {
    /// The URL that the next request goes to first.
    pub fn url(&self) -> &str {
        &self.transport.endpoints.get_preferred().url
    }

    /// Every URL, in the order given to the builder.
    pub fn urls(&self) -> impl Iterator<Item = &str> {
        self.transport.endpoints.iter().map(|endpoint| &*endpoint.url)
    }

    /// The policy under which proofs are verified, if the client has one.
    pub fn policy(&self) -> Option<&Policy> {
        self.verifier.as_deref().map(Verifier::policy)
    }

    /// Verifies proofs under `policy`, which replaces any earlier one.
    #[must_use]
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { verifier: Some(Arc::new(Verifier::new(policy))), ..self }
    }

    /// Replaces the [timeout](crate::ClientBuilder::timeout).
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.transport.timeout = timeout;
        self
    }

    /// Replaces the retry policy. With [`RetryPolicy::NONE`] a call tries each URL at most once and never sleeps.
    #[must_use]
    pub fn with_retry_policy(mut self, retry_policy: RetryPolicy) -> Self {
        self.transport.retry_policy = retry_policy;
        self
    }

    /// Sends the mints and redemptions that this client and its clones have pending in one request.
    ///
    /// A batch costs far less than one request each, but completes with its slowest item, so give each shard its own.
    /// Batches keep the timeout and retry policy that the client has now.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    #[must_use]
    pub fn batching(self) -> Self {
        Self { shard_batcher: Some(Batcher::start(ShardBatchSender(self.transport.clone()))), ..self }
    }

    /// Returns a client of the replica at [`Client::url`] alone, which does not fail over or batch.
    ///
    /// Use it for a sequence of calls that must all describe one replica, such as an audit. To pin a replica that is
    /// up, make one call first.
    #[must_use]
    pub fn pin_replica(&self) -> Self {
        self.pin_endpoint(self.transport.endpoints.get_preferred())
    }

    /// Returns one [pinned](Client::pin_replica) client for each URL.
    pub fn pin_each_replica(&self) -> Vec<Self> {
        self.transport.endpoints.iter().map(|endpoint| self.pin_endpoint(endpoint)).collect()
    }

    fn pin_endpoint(&self, endpoint: &Endpoint) -> Self {
        let endpoints = Arc::new(Endpoints::new(vec![endpoint.clone()]));
        let transport = Transport { endpoints, ..self.transport.clone() };
        Self { transport, verifier: self.verifier.clone(), shard_batcher: None }
    }

    pub(crate) fn require_verifier(&self) -> Result<&Verifier> {
        self.verifier.as_deref().ok_or(Error::PolicyRequired)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Client").field("urls", &Vec::from_iter(self.urls())).finish_non_exhaustive()
    }
}
