//! Remote calls and routing notices over all of a replica's links.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use counterfoil_log::Replica;
use counterfoil_verify::{Hash, VerifierKey, roster::Member};
use futures_util::future::{BoxFuture, join_all};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;

use super::{
    error::PeerError,
    link::{LOCAL_LINK, Link, LinkId},
    routes::LeaderRoute,
    wire::{PeerEnvelope, PeerRequest, PeerResponse, RoutingNotice, encode_postcard},
};
use crate::error::RequestError;

/// Forwarded client requests have a limit of their own, so that a flood of them cannot keep out the group's votes.
const MAX_FORWARDED_REQUESTS: usize = 4096;
const MAX_OTHER_REQUESTS: usize = 256;
/// The first format level that has [`WireError::ResourceFailed`](super::wire::WireError::ResourceFailed).
const RESOURCE_FAILURE_LEVEL: u32 = 2;

/// The result of a [`PeerRequest`].
pub type PeerResult = Result<PeerResponse, PeerError>;

/// The server side of the peer protocol.
pub trait RequestHandler: Send + Sync + 'static {
    /// Handles a request that arrived on `link`, or that this process sent to itself on [`LOCAL_LINK`].
    fn handle_peer_request(self: Arc<Self>, link: LinkId, request: PeerRequest) -> BoxFuture<'static, PeerResult>;
}

/// One process's result for a request that was sent to several witnesses.
pub struct WitnessReply {
    /// The witness's index among those that were called.
    pub index: usize,
    pub link: LinkId,
    pub result: PeerResult,
}

/// A replica's links, and the route to each epoch's minter.
pub struct PeerNetwork {
    replica: Arc<Replica>,
    links: RwLock<HashMap<LinkId, Arc<Link>>>,
    /// By the id of the epoch's record.
    routes: Mutex<HashMap<Hash, LeaderRoute>>,
    next_request_id: AtomicU64,
    forwarded_request_permits: Arc<Semaphore>,
    other_request_permits: Arc<Semaphore>,
}

impl PeerNetwork {
    pub fn new(replica: Arc<Replica>) -> Self {
        Self {
            replica,
            links: RwLock::default(),
            routes: Mutex::default(),
            next_request_id: AtomicU64::new(0),
            forwarded_request_permits: Arc::new(Semaphore::new(MAX_FORWARDED_REQUESTS)),
            other_request_permits: Arc::new(Semaphore::new(MAX_OTHER_REQUESTS)),
        }
    }

    pub fn add_link(&self, link_id: LinkId, link: Link) {
        self.links.write().insert(link_id, Arc::new(link));
    }

    /// Removes a link, and fails the calls that are pending on it.
    pub fn remove_link(&self, link_id: LinkId) {
        let link = self.links.write().remove(&link_id);
        if let Some(link) = link {
            link.abort_calls();
        }
    }

    fn get_link(&self, link_id: LinkId) -> Option<Arc<Link>> {
        self.links.read().get(&link_id).cloned()
    }

    pub fn is_link_open(&self, link_id: LinkId) -> bool {
        link_id == LOCAL_LINK || self.links.read().contains_key(&link_id)
    }

    /// Returns the links to the other processes that hold the replica key `public_key`.
    pub fn find_links_by_key(&self, public_key: &[u8]) -> Vec<LinkId> {
        let links = self.links.read();
        links.iter().filter(|(_, link)| link.public_key == public_key).map(|(link_id, _)| *link_id).collect()
    }

    /// Returns the links to the processes that cosign with `witness`. A clone or a restart can give more than one.
    pub fn find_witness_links(&self, witness: &VerifierKey) -> Vec<LinkId> {
        if *witness == self.replica.witness_key() {
            return vec![LOCAL_LINK];
        }
        match self.replica.store().metadata().roster.find_active_witness(witness) {
            Some(member) => self.find_links_by_key(member.keys.replica.public_bytes()),
            None => Vec::new(),
        }
    }

    /// Returns the roster's entry for the replica at the other end of a link, if that replica is active.
    pub fn get_link_member(&self, link_id: LinkId) -> Option<Member> {
        let public_key = match link_id {
            LOCAL_LINK => self.replica.public_key().public_bytes().into(),
            _ => self.get_link(link_id)?.public_key.clone(),
        };
        self.replica.store().metadata().roster.get_member(&public_key).filter(|member| member.is_active()).cloned()
    }

    /// Handles a message from a link without blocking. A message that cannot be decoded is ignored.
    pub fn handle_message(&self, link_id: LinkId, message: &[u8], handler: &Arc<impl RequestHandler>) {
        let Some(link) = self.get_link(link_id) else { return };
        let Ok(envelope) = postcard::from_bytes(message) else { return };
        match envelope {
            PeerEnvelope::Response(request_id, result) => link.complete_call(request_id, result),
            PeerEnvelope::Notice(notice) => self.record_notice(link_id, notice),
            PeerEnvelope::Request(request_id, request) => {
                let (permits, limit) = match request {
                    PeerRequest::Forward { .. } => (&self.forwarded_request_permits, MAX_FORWARDED_REQUESTS),
                    _ => (&self.other_request_permits, MAX_OTHER_REQUESTS),
                };
                let Ok(permit) = permits.clone().try_acquire_owned() else {
                    let error = RequestError::TooManyPeerRequests { limit };
                    return send_response(&self.replica, &link, request_id, Err(error.into()));
                };
                let handler = handler.clone();
                let replica = self.replica.clone();
                tokio::spawn(async move {
                    let _permit = permit;
                    let result = handler.handle_peer_request(link_id, request).await;
                    send_response(&replica, &link, request_id, result);
                });
            }
        }
    }

    /// Sends `request` to another process. On [`LOCAL_LINK`] it fails with [`PeerError::NotLeader`].
    pub async fn call_peer(&self, link_id: LinkId, request: PeerRequest, timeout: Duration) -> PeerResult {
        let link = self.get_link(link_id).ok_or(PeerError::NotLeader)?;
        let request_id = self.next_request_id.fetch_add(1, Ordering::Relaxed);
        link.call_peer(request_id, request, timeout).await
    }

    /// Sends `request` concurrently to every other process that cosigns with one of `witnesses`, and returns the
    /// successful responses, each with its witness's index.
    pub async fn collect_responses<'a>(
        &self,
        witnesses: impl IntoIterator<Item = &'a VerifierKey>,
        request: PeerRequest,
        timeout: Duration,
    ) -> Vec<(usize, PeerResponse)> {
        let call = |link_id| self.call_peer(link_id, request.clone(), timeout);
        let replies = self.call_witnesses(witnesses, call).await;
        replies.into_iter().filter_map(|reply| Some((reply.index, reply.result.ok()?))).collect()
    }

    /// Runs `call` concurrently on the link to every process that cosigns with one of `witnesses`, including this one.
    pub async fn call_witnesses<'a, F: Future<Output = PeerResult>>(
        &self,
        witnesses: impl IntoIterator<Item = &'a VerifierKey>,
        call: impl Fn(LinkId) -> F,
    ) -> Vec<WitnessReply> {
        let mut replies = Vec::new();
        for (index, witness) in witnesses.into_iter().enumerate() {
            for link in self.find_witness_links(witness) {
                let result = call(link);
                replies.push(async move { WitnessReply { index, link, result: result.await } });
            }
        }
        join_all(replies).await
    }

    /// Records `notice` in this replica, and sends it on every link.
    pub fn publish_notice(&self, notice: RoutingNotice) {
        self.record_notice(LOCAL_LINK, notice);
        let message = encode_postcard(&PeerEnvelope::Notice(notice));
        for link in self.links.read().values() {
            // Notices are repeated, so one may be dropped.
            link.send_message(message.clone());
        }
    }

    /// Updates the route to an epoch's minter, if the sender of `notice` is in that epoch's group.
    fn record_notice(&self, link_id: LinkId, notice: RoutingNotice) {
        let (RoutingNotice::Minting { epoch: record_id, .. } | RoutingNotice::Frozen { epoch: record_id }) = notice;
        let metadata = self.replica.store().metadata();
        let Some(epoch_feed) = metadata.roster.get_epoch_feed_by_record(&record_id) else { return };
        let Some(sender) = self.get_link_member(link_id) else { return };
        if epoch_feed.epoch().find_member_index(&sender.keys.witness).is_some() {
            self.routes.lock().entry(record_id).or_default().record_notice(link_id, notice, Instant::now());
        }
    }

    /// Returns the route of the epoch whose record is `record_id`.
    pub fn get_route(&self, record_id: &Hash) -> LeaderRoute {
        self.routes.lock().get(record_id).copied().unwrap_or_default()
    }

    /// Returns the open link to a minter of the epoch `record_id` that has recently had a majority.
    pub fn find_minter_link(&self, record_id: &Hash) -> Option<LinkId> {
        self.get_route(record_id).get_minter_link(Instant::now()).filter(|link_id| self.is_link_open(*link_id))
    }
}

/// Queues a response. If the queue is full the response is dropped, and the caller times out.
fn send_response(replica: &Replica, link: &Link, request_id: u64, result: PeerResult) {
    let result = result.map_err(|error| error.into_wire(|| is_level_usable(replica, link, RESOURCE_FAILURE_LEVEL)));
    link.send_message(encode_postcard(&PeerEnvelope::Response(request_id, result)));
}

/// Returns true if every member has logged format `level`, including the replica on `link`.
///
/// A mirror logs no level and is not waited for, so it is only ever sent messages of the base level.
fn is_level_usable(replica: &Replica, link: &Link, level: u32) -> bool {
    let metadata = replica.store().metadata();
    let peer = metadata.roster.get_member(&link.public_key);
    let peer_level = peer.and_then(|peer| metadata.get_format_level(&peer.keys.replica));
    metadata.require_format_level(level).is_ok() && peer_level.is_some_and(|peer_level| peer_level >= level)
}
