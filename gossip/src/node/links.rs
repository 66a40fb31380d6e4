//! Link handshakes and per-peer state. A non-member receives this replica's credentials and no feed data.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use counterfoil_verify::{Hash, Head, VerifierKey, leaf::Time, record::Record, text::escape_unprintable};

use super::Node;
use crate::{
    message::Message,
    status::FeedSizes,
    transport::{LinkId, Transport},
};

/// How long a new link may take to deliver its first message.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A member has several links if it was cloned, or if it restarted and its old link has not yet timed out.
const MAX_LINKS_PER_MEMBER: usize = 4;
/// The response timeout of a peer with no failures.
const BASE_RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_TIMEOUT_DOUBLINGS: u32 = 5;
/// A peer's rejection reason is truncated to this length.
const MAX_REASON_CHARS: usize = 200;

/// A link whose first message has not arrived.
pub(super) struct PendingLink {
    public_key: Vec<u8>,
    is_outbound: bool,
    connected_at: Duration,
}

/// The state of an established link to a member.
pub(super) struct Peer {
    pub key: VerifierKey,
    boot_id: Hash,
    is_outbound: bool,
    /// The heads that the peer advertises and this replica does not store, by origin.
    pub advertised_heads: BTreeMap<String, Vec<Head>>,
    /// Whether the peer's last digest differed from this replica's.
    pub has_digest_mismatch: bool,
    sent_position: Option<SentPosition>,
    /// The number of consecutive timeouts and invalid messages.
    pub failure_count: u32,
    /// No fetch from the peer starts before this time.
    pub backoff_until: Duration,
}

/// The size of this replica's own feed that a peer stores or has been sent.
struct SentPosition {
    origin: Arc<str>,
    size: u64,
}

/// Statistics for one member, which outlive its links.
#[derive(Default)]
pub(super) struct PeerStats {
    pub last_seen_at: Time,
    /// When the member last reported its feed sizes, and those sizes.
    pub reported_sizes: Option<(Time, FeedSizes)>,
    pub invalid_message_count: u64,
}

impl Peer {
    fn new(key: VerifierKey, boot_id: Hash, is_outbound: bool) -> Self {
        Self {
            key,
            boot_id,
            is_outbound,
            advertised_heads: BTreeMap::new(),
            has_digest_mismatch: false,
            sent_position: None,
            failure_count: 0,
            backoff_until: Duration::ZERO,
        }
    }

    /// How long the peer may take to respond. It doubles with each failure, so that a slow link still works when there
    /// is no other.
    pub fn response_timeout(&self) -> Duration {
        BASE_RESPONSE_TIMEOUT * (1 << self.failure_count.min(MAX_TIMEOUT_DOUBLINGS))
    }

    pub fn record_failure(&mut self) {
        self.failure_count = self.failure_count.saturating_add(1);
    }

    /// Returns how many entries of this replica's own feed `origin` the peer stores or has been sent, if known.
    pub fn get_sent_size(&self, origin: &str) -> Option<u64> {
        self.sent_position.as_ref().filter(|position| *position.origin == *origin).map(|position| position.size)
    }

    pub fn set_sent_size(&mut self, origin: &Arc<str>, size: u64) {
        self.sent_position = Some(SentPosition { origin: origin.clone(), size });
    }

    /// If two processes dial each other, both keep the link that the process with the lower boot id dialed.
    fn is_preferred_link(&self, own_boot_id: Hash) -> bool {
        self.is_outbound == (own_boot_id < self.boot_id)
    }
}

impl Node {
    /// Starts the handshake on a new link.
    pub(super) fn on_connected(
        &mut self,
        link: LinkId,
        public_key: Vec<u8>,
        is_outbound: bool,
        transport: &mut dyn Transport,
    ) {
        self.pending_links.insert(link, PendingLink { public_key, is_outbound, connected_at: self.now });
        transport.send(link, &Message::Hello { credentials: self.replica.get_credentials(), boot_id: self.boot_id });
    }

    /// Completes the handshake. The link stays open only if `message` is a `Hello` from another member process.
    pub(super) fn on_first_message(&mut self, link: LinkId, message: Message, transport: &mut dyn Transport) {
        let Some(PendingLink { public_key, is_outbound, .. }) = self.pending_links.remove(&link) else { return };
        match message {
            // This process dialed its own address.
            Message::Hello { boot_id, .. } if boot_id == self.boot_id => transport.close(link),
            Message::Hello { credentials, boot_id } => match self.authenticate_member(&public_key, &credentials) {
                Some(key) => self.add_peer(link, Peer::new(key, boot_id, is_outbound), transport),
                None => {
                    let reason = "the link's replica key is not a member of this cluster, or has been retired";
                    self.reject_link(link, &public_key, reason, transport);
                }
            },
            Message::Join(_) if !self.is_ready() => transport.close(link),
            Message::Join(request) => match self.replica.admit_replica(&request, &public_key) {
                Ok(records) => {
                    transport.send(link, &Message::JoinAccepted(records));
                    transport.close(link);
                }
                Err(error) => self.reject_link(link, &public_key, &error.to_string(), transport),
            },
            _ => transport.close(link),
        }
    }

    /// Returns the replica key of the active member with `public_key`. If the local roster does not list that member,
    /// `credentials` may prove its membership, and only the records that prove it are stored.
    fn authenticate_member(&self, public_key: &[u8], credentials: &[Record]) -> Option<VerifierKey> {
        let metadata = self.store().metadata();
        if let Some(member) = metadata.roster.get_member(public_key).filter(|member| member.is_active()) {
            return Some(member.keys.replica.clone());
        }
        let mut roster = metadata.roster.clone();
        roster.extend(credentials.iter().cloned());
        let key = roster.get_member(public_key).filter(|member| member.is_active())?.keys.replica.clone();
        self.store().add_records(&roster.get_credentials(&key));
        Some(key)
    }

    /// Registers `peer` and sends it a summary. Keeps one link for each remote process, and closes the member's oldest
    /// link if it would exceed [`MAX_LINKS_PER_MEMBER`].
    fn add_peer(&mut self, link: LinkId, peer: Peer, transport: &mut dyn Transport) {
        let member_links: Vec<_> = self.peers.iter().filter(|(_, other)| other.key == peer.key).collect();
        let replaced_link = match member_links.iter().find(|(_, other)| other.boot_id == peer.boot_id) {
            Some((duplicate_link, duplicate)) => {
                if duplicate.is_preferred_link(self.boot_id) && !peer.is_preferred_link(self.boot_id) {
                    transport.close(link);
                    return;
                }
                Some(**duplicate_link)
            }
            None if member_links.len() >= MAX_LINKS_PER_MEMBER => member_links.first().map(|(oldest, _)| **oldest),
            None => None,
        };
        self.peer_stats.entry(peer.key.clone()).or_default().last_seen_at = self.replica.now();
        self.peers.insert(link, peer);
        if let Some(replaced_link) = replaced_link {
            self.close_link(replaced_link, transport);
        }
        self.send_summary(link, transport);
    }

    /// Records that a message has arrived from the peer on `link`.
    pub(super) fn update_last_seen(&mut self, link: LinkId) {
        if let Some(peer) = self.peers.get(&link)
            && let Some(stats) = self.peer_stats.get_mut(&peer.key)
        {
            stats.last_seen_at = self.replica.now();
        }
    }

    /// Rejects `link` if its peer is no longer an active member.
    pub(super) fn close_link_if_retired(&mut self, link: LinkId, transport: &mut dyn Transport) {
        let Some(peer) = self.peers.get(&link) else { return };
        let metadata = self.store().metadata();
        if metadata.roster.get_member(peer.key.public_bytes()).is_some_and(|member| member.is_active()) {
            return;
        }
        let key = peer.key.clone();
        let reason = format!("the key of replica {} has been retired", key.name());
        self.reject_link(link, key.public_bytes(), &reason, transport);
    }

    /// Closes the links whose handshake has timed out or whose peer has been retired.
    pub(super) fn close_stale_links(&mut self, transport: &mut dyn Transport) {
        let timed_out_links: Vec<_> = self
            .pending_links
            .iter()
            .filter(|(_, pending)| self.now > pending.connected_at + HANDSHAKE_TIMEOUT)
            .map(|(link, _)| *link)
            .collect();
        for link in timed_out_links {
            self.close_link(link, transport);
        }
        let established_links: Vec<_> = self.peers.keys().copied().collect();
        for link in established_links {
            self.close_link_if_retired(link, transport);
        }
    }

    /// Sends `reason` and closes `link`. A retired key receives no more feeds, so the message includes the record that
    /// retired it, which may admit its successor.
    fn reject_link(&mut self, link: LinkId, public_key: &[u8], reason: &str, transport: &mut dyn Transport) {
        let records = self.store().metadata().roster.get_retirement_records(public_key);
        transport.send(link, &Message::Rejected { reason: reason.into(), records });
        self.close_link(link, transport);
    }

    /// Stores the `records` of a peer's rejection, raises an alarm and closes `link`.
    pub(super) fn on_rejected(
        &mut self,
        link: LinkId,
        reason: &str,
        records: &[Record],
        transport: &mut dyn Transport,
    ) {
        self.store().add_records(records);
        if let Some(peer) = self.peers.get(&link) {
            let reason: String = escape_unprintable(reason).chars().take(MAX_REASON_CHARS).collect();
            self.last_rejection = Some(format!("peer {} rejected this replica: {reason}", peer.key.name()));
        }
        self.close_link(link, transport);
    }

    fn close_link(&mut self, link: LinkId, transport: &mut dyn Transport) {
        transport.close(link);
        self.remove_link(link, transport);
    }

    /// Removes the state of a closed link, and reassigns its fetches.
    pub(super) fn remove_link(&mut self, link: LinkId, transport: &mut dyn Transport) {
        self.pending_links.remove(&link);
        self.peers.remove(&link);
        self.cancel_repair(link);
        self.fetches.retain(|_, fetch| fetch.link != link);
        self.start_fetches(transport);
    }

    /// Counts a message that an honest peer would not send, and starts no fetch from the peer for one response timeout.
    pub(super) fn penalize_peer(&mut self, link: LinkId, cause: &str) {
        let Some(peer) = self.peers.get_mut(&link) else { return };
        peer.record_failure();
        peer.backoff_until = self.now + peer.response_timeout();
        let stats = self.peer_stats.entry(peer.key.clone()).or_default();
        stats.invalid_message_count += 1;
        // Logging only at powers of two keeps a faulty peer from flooding the log.
        if stats.invalid_message_count.is_power_of_two() {
            tracing::warn!("rejected an invalid message from {}: {}", peer.key.name(), escape_unprintable(cause));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::golden::build_signing_key;

    fn build_peer(boot_id: Hash, is_outbound: bool) -> Peer {
        Peer::new(build_signing_key("peer", 1).verifier().clone(), boot_id, is_outbound)
    }

    #[test]
    fn response_timeout_doubles_up_to_limit() {
        let mut peer = build_peer(Hash::default(), true);
        for expected_seconds in [1, 2, 4, 8, 16, 32, 32] {
            assert_eq!(peer.response_timeout(), Duration::from_secs(expected_seconds));
            peer.record_failure();
        }
    }

    #[test]
    fn both_ends_prefer_link_dialed_by_lower_boot_id() {
        let lower_id = Hash([1; 32]);
        let higher_id = Hash([2; 32]);
        for is_dialed_by_lower in [true, false] {
            assert_eq!(build_peer(higher_id, is_dialed_by_lower).is_preferred_link(lower_id), is_dialed_by_lower);
            assert_eq!(build_peer(lower_id, !is_dialed_by_lower).is_preferred_link(higher_id), is_dialed_by_lower);
        }
    }

    #[test]
    fn sent_size_applies_to_one_origin() {
        let mut peer = build_peer(Hash::default(), true);
        peer.set_sent_size(&"first".into(), 7);
        assert_eq!(peer.get_sent_size("first"), Some(7));
        assert_eq!(peer.get_sent_size("second"), None);
    }
}
