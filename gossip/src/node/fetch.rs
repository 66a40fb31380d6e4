//! Fetching the missing suffix of each feed, from one peer at a time.
//!
//! A peer keeps a fetch only while it delivers new entries. If it is silent or slow, or repeats a chunk, the fetch
//! moves to the next peer that advertises the feed. One peer can therefore delay a suffix only briefly.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use counterfoil_log::{Chunk, CosignedHead, Error, ErrorKind, ImportOutcome, Result};
use counterfoil_verify::Head;

use super::{Node, is_peer_fault};
use crate::{
    message::Message,
    transport::{LinkId, Transport},
};

const MAX_FETCHES_PER_LINK: usize = 4;
/// Maximum number of origins for which one peer's advertised heads are kept.
const MAX_ADVERTISED_ORIGINS: usize = 1 << 16;
/// How long an origin is not fetched after the store refuses a chunk, as it does when a quota is exceeded.
const QUOTA_RETRY_DELAY: Duration = Duration::from_secs(30);
/// How long an origin is not fetched after any other local failure, such as a disk error.
const DISK_RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long a blocked origin's alarm remains after its retry time.
const BLOCKED_ALARM_TTL: Duration = Duration::from_secs(30);
/// If a fetch's credit trails the clock by more than this, another peer may serve the next chunk.
const MAX_CREDIT_LAG: Duration = Duration::from_millis(250);
/// The credit for each byte of new entries. It sets the minimum throughput to 1 MB/s.
const CREDIT_MICROS_PER_BYTE: u64 = 1;
/// The minimum credit for each new entry, for entries that compress well.
const CREDIT_MICROS_PER_ENTRY: u64 = 20;
/// The credit for each byte of entries that are already stored. Such entries precede a fork point, and another peer
/// would only send them again, so they earn more.
const CREDIT_MICROS_PER_STORED_BYTE: u64 = 10;

/// A download of one feed's suffix from one peer.
pub(super) struct Fetch {
    pub link: LinkId,
    target_head: Head,
    /// The feed size at the end of the last chunk that continued this fetch.
    received_size: u64,
    /// The start time plus the credit that the received chunks have earned. Never later than [`Node::now`].
    credit_until: Duration,
    /// Whether the fetch has sent earlier heads to find the point where two branches diverge.
    is_probing: bool,
}

/// An origin whose entries the store failed to import.
pub(super) struct BlockedOrigin {
    retry_at: Duration,
    pub cause: String,
}

/// A peer that can serve a fetch. The least candidate is chosen, so the fields are in order of priority.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    failure_count: u32,
    size: Reverse<u64>,
    /// False for the feed's writer.
    is_relay: bool,
    fetch_count: usize,
    link: LinkId,
    head: Head,
}

/// The effect of a received chunk on the fetch that it belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FetchPace {
    /// The peer is fast enough, or the chunk is not an intermediate chunk of a fetch from that peer.
    Acceptable,
    /// The peer's throughput is too low, so the next chunk toward `target_head` was not requested.
    TooSlow { target_head: Head },
}

impl Node {
    /// Records that the peer on `link` has `head`, and fetches it if it is not stored.
    pub(super) fn on_advertised_head(&mut self, link: LinkId, origin: &str, head: Head, transport: &mut dyn Transport) {
        if let Some(peer) = self.peers.get_mut(&link)
            && peer.advertised_heads.len() < MAX_ADVERTISED_ORIGINS
        {
            peer.advertised_heads.insert(origin.into(), vec![head]);
        }
        self.start_fetch(origin, transport);
    }

    /// Calls [`Self::start_fetch`] for every origin that a peer advertises.
    pub(super) fn start_fetches(&mut self, transport: &mut dyn Transport) {
        let origins: BTreeSet<_> = self.peers.values().flat_map(|peer| peer.advertised_heads.keys().cloned()).collect();
        for origin in &origins {
            self.start_fetch(origin, transport);
        }
    }

    /// Starts to fetch `origin` from the best peer, unless it is already being fetched or is blocked.
    fn start_fetch(&mut self, origin: &str, transport: &mut dyn Transport) {
        let is_blocked = self.blocked_origins.get(origin).is_some_and(|blocked| self.now < blocked.retry_at);
        if is_blocked || self.fetches.contains_key(origin) {
            return;
        }
        self.prune_advertised_heads(origin);
        let Some(Candidate { link, head: target_head, .. }) = self.select_candidate(origin) else { return };
        let mut known_heads: Vec<_> = self.store().list_branches(origin).iter().map(|feed| feed.head()).collect();
        if known_heads.is_empty() {
            known_heads.push(Head::empty());
        }
        transport.send(link, &build_fetch_request(origin, target_head, known_heads));
        let fetch = Fetch { link, target_head, received_size: 0, credit_until: self.now, is_probing: false };
        self.fetches.insert(origin.into(), fetch);
    }

    /// Removes stored heads from the end of each peer's advertised heads for `origin`, and removes emptied lists.
    fn prune_advertised_heads(&mut self, origin: &str) {
        let store = self.replica.store();
        let is_stored = |head: &Head| matches!(store.find_branch_with_head(origin, head), Ok(Some(_)));
        for peer in self.peers.values_mut() {
            let Some(heads) = peer.advertised_heads.get_mut(origin) else { continue };
            while heads.last().is_some_and(is_stored) {
                heads.pop();
            }
            if heads.is_empty() {
                peer.advertised_heads.remove(origin);
            }
        }
    }

    /// Selects the best peer that advertises `origin`, is below its fetch limit and is not in backoff.
    fn select_candidate(&self, origin: &str) -> Option<Candidate> {
        let metadata = self.store().metadata();
        let writer_key = metadata.roster.get_feed_writer(origin).map(|member| &member.keys.replica);
        let candidates = self.peers.iter().filter_map(|(&link, peer)| {
            let head = *peer.advertised_heads.get(origin)?.last()?;
            let fetch_count = self.fetches.values().filter(|fetch| fetch.link == link).count();
            let is_available = fetch_count < MAX_FETCHES_PER_LINK && self.now >= peer.backoff_until;
            is_available.then(|| Candidate {
                failure_count: peer.failure_count,
                size: Reverse(head.size),
                is_relay: Some(&peer.key) != writer_key,
                fetch_count,
                link,
                head,
            })
        });
        candidates.min()
    }

    /// Reassigns the fetches that have timed out. A chunk that arrives late is still imported.
    pub(super) fn expire_fetches(&mut self, transport: &mut dyn Transport) {
        let expired_fetches: Vec<_> = self
            .fetches
            .iter()
            .filter(|(origin, fetch)| self.now > fetch.credit_until + self.get_fetch_timeout(origin, fetch))
            .map(|(origin, fetch)| (fetch.link, origin.clone()))
            .collect();
        for (link, origin) in expired_fetches {
            self.abandon_fetch(link, &origin);
        }
        self.blocked_origins.retain(|_, blocked| self.now < blocked.retry_at + BLOCKED_ALARM_TTL);
        self.start_fetches(transport);
    }

    /// Returns the shortest timeout among the serving peer and the peers that advertise `origin`, so that a slow
    /// peer's longer timeout does not delay a switch to a faster peer.
    fn get_fetch_timeout(&self, origin: &str, fetch: &Fetch) -> Duration {
        self.peers
            .iter()
            .filter(|(link, peer)| **link == fetch.link || peer.advertised_heads.contains_key(origin))
            .map(|(_, peer)| peer.response_timeout())
            .min()
            .unwrap_or_default()
    }

    /// Handles a peer whose branch contains none of the requested `known_heads`. Repeats the request once with earlier
    /// heads, at exponentially growing distances. A second failure abandons the fetch.
    pub(super) fn on_not_found(&mut self, link: LinkId, origin: &str, transport: &mut dyn Transport) -> Result<()> {
        let branches = self.store().list_branches(origin);
        let Some(fetch) = self.fetches.get_mut(origin).filter(|fetch| fetch.link == link) else { return Ok(()) };
        if fetch.is_probing || branches.is_empty() {
            self.abandon_fetch(link, origin);
            self.start_fetch(origin, transport);
            return Ok(());
        }
        fetch.is_probing = true;
        let mut known_heads = vec![Head::empty()];
        for feed in branches {
            for size in iter_probe_sizes(feed.size().min(fetch.target_head.size)) {
                known_heads.push(feed.compute_head(size)?);
            }
        }
        transport.send(link, &build_fetch_request(origin, fetch.target_head, known_heads));
        Ok(())
    }

    /// Ends the fetch of `origin` if it uses `link`. Forgets that peer's advertisement and counts a failure.
    fn abandon_fetch(&mut self, link: LinkId, origin: &str) {
        if self.fetches.get(origin).is_some_and(|fetch| fetch.link == link) {
            self.fetches.remove(origin);
        }
        if let Some(peer) = self.peers.get_mut(&link) {
            peer.advertised_heads.remove(origin);
            peer.record_failure();
        }
    }

    /// Imports a chunk that was fetched or pushed, and then continues, completes or reassigns its fetch.
    pub(super) fn on_entries(
        &mut self,
        link: LinkId,
        chunk: &Chunk,
        tip: Head,
        cosigned_checkpoints: &[CosignedHead],
        transport: &mut dyn Transport,
    ) -> Result<()> {
        let origin = &chunk.origin;
        let chunk_head = chunk.signed_head.head;
        let Some(sender_key) = self.peers.get(&link).map(|peer| peer.key.clone()) else { return Ok(()) };
        let pace = self.continue_fetch(link, chunk, tip, transport)?;
        let outcome = match self.store().import_chunk(chunk, &sender_key) {
            Ok(outcome) => outcome,
            Err(error) => {
                self.on_import_error(link, origin, &error);
                self.start_fetches(transport);
                return Ok(());
            }
        };
        if outcome == ImportOutcome::Forked {
            tracing::error!(
                "{origin} has forked: both branches are stored, and `counterfoil fork` prints the evidence"
            );
        }

        let has_more = chunk_head.size < tip.size;
        if let Some(feed) = self.store().find_branch_with_head(origin, &chunk_head)? {
            self.cosign_and_notify_writer(&feed, transport)?;
            self.blocked_origins.remove(origin);
            let is_success = outcome != ImportOutcome::AlreadyStored && !has_more && pace == FetchPace::Acceptable;
            if is_success && let Some(peer) = self.peers.get_mut(&link) {
                peer.failure_count = 0;
            }
        }
        self.on_cosignatures(link, origin, cosigned_checkpoints, transport)?;

        if let FetchPace::TooSlow { target_head } = pace {
            // No request is in flight between chunks, so switching peers wastes no bytes. The slow peer's head is
            // recorded again afterwards, so that it is used if no other peer is available.
            self.abandon_fetch(link, origin);
            self.start_fetch(origin, transport);
            self.on_advertised_head(link, origin, target_head, transport);
            return Ok(());
        }
        if self.is_fetch_complete(link, origin, chunk_head.size)? {
            self.fetches.remove(origin);
        }
        if has_more || outcome == ImportOutcome::MissingBase {
            self.on_advertised_head(link, origin, tip, transport);
        } else {
            self.start_fetches(transport);
        }
        Ok(())
    }

    /// Abandons the fetch. Penalizes the peer if its chunk is invalid, and otherwise blocks `origin` temporarily.
    fn on_import_error(&mut self, link: LinkId, origin: &str, error: &Error) {
        self.abandon_fetch(link, origin);
        if is_peer_fault(error) {
            self.penalize_peer(link, &error.to_string());
            return;
        }
        let delay = if error.kind() == ErrorKind::Refused { QUOTA_RETRY_DELAY } else { DISK_RETRY_DELAY };
        let blocked = BlockedOrigin { retry_at: self.now + delay, cause: error.to_string() };
        self.blocked_origins.insert(origin.into(), blocked);
    }

    /// Returns true if `origin` is being fetched over `link`, and the chunk that ends at `size` completed that fetch.
    fn is_fetch_complete(&self, link: LinkId, origin: &str, size: u64) -> Result<bool> {
        let Some(fetch) = self.fetches.get(origin).filter(|fetch| fetch.link == link) else { return Ok(false) };
        if size < fetch.target_head.size {
            return Ok(false);
        }
        Ok(self.store().find_branch_with_head(origin, &fetch.target_head)?.is_some())
    }

    /// If `chunk` is an intermediate chunk of a fetch over `link`, credits the peer and requests the next chunk. This
    /// runs before the import, so that the peer reads while this replica writes.
    fn continue_fetch(
        &mut self,
        link: LinkId,
        chunk: &Chunk,
        tip: Head,
        transport: &mut dyn Transport,
    ) -> Result<FetchPace> {
        let store = self.replica.store();
        let origin = &chunk.origin;
        let chunk_head = chunk.signed_head.head;
        let Some(fetch) = self.fetches.get_mut(origin) else { return Ok(FetchPace::Acceptable) };
        if fetch.link != link || chunk_head.size <= fetch.received_size {
            return Ok(FetchPace::Acceptable);
        }
        let target_head = if tip.size > fetch.target_head.size { tip } else { fetch.target_head };
        if chunk_head.size >= target_head.size {
            return Ok(FetchPace::Acceptable);
        }
        if chunk.base.size > 0 && store.find_branch_with_head(origin, &chunk.base)?.is_none() {
            return Ok(FetchPace::Acceptable);
        }

        let is_stored = store.find_branch_with_head(origin, &chunk_head)?.is_some();
        let entry_count = chunk_head.size.saturating_sub(chunk.base.size);
        let credit = compute_credit(chunk.frames.len() as u64, entry_count, is_stored);
        fetch.target_head = target_head;
        fetch.received_size = chunk_head.size;
        fetch.credit_until = fetch.credit_until.saturating_add(credit).min(self.now);
        if !is_stored && self.now > fetch.credit_until + MAX_CREDIT_LAG {
            return Ok(FetchPace::TooSlow { target_head });
        }
        transport.send(link, &build_fetch_request(origin, target_head, vec![chunk_head]));
        Ok(FetchPace::Acceptable)
    }
}

fn build_fetch_request(origin: &str, target_head: Head, known_heads: Vec<Head>) -> Message {
    Message::FetchRequest { origin: origin.into(), target_head, known_heads, is_repair: false }
}

/// Yields `size - 1`, `size - 2`, `size - 4` and so on, while the difference is not negative.
fn iter_probe_sizes(size: u64) -> impl Iterator<Item = u64> {
    (0..u64::BITS).map_while(move |exponent| size.checked_sub(1 << exponent))
}

/// Returns the time that a peer may take to deliver a chunk. `is_stored` is true if the chunk is already stored.
fn compute_credit(byte_count: u64, entry_count: u64, is_stored: bool) -> Duration {
    if is_stored {
        return Duration::from_micros(byte_count * CREDIT_MICROS_PER_STORED_BYTE);
    }
    let byte_credit = byte_count * CREDIT_MICROS_PER_BYTE;
    let entry_credit = entry_count.saturating_mul(CREDIT_MICROS_PER_ENTRY);
    Duration::from_micros(byte_credit.max(entry_credit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probe_distances_double() {
        assert_eq!(Vec::from_iter(iter_probe_sizes(16)), [15, 14, 12, 8, 0]);
        assert_eq!(iter_probe_sizes(0).count(), 0);
        assert_eq!(iter_probe_sizes(u64::MAX).count(), 64);
    }

    #[test]
    fn new_chunk_earns_larger_of_byte_and_entry_credit() {
        assert_eq!(compute_credit(1_000_000, 1, false), Duration::from_secs(1));
        assert_eq!(compute_credit(1, 50_000, false), Duration::from_secs(1));
        assert_eq!(compute_credit(1, u64::MAX, false), Duration::from_micros(u64::MAX));
    }

    #[test]
    fn stored_chunk_earns_credit_for_bytes_only() {
        assert_eq!(compute_credit(1_000_000, u64::MAX, true), Duration::from_secs(10));
    }
}
