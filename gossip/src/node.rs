//! One replica's gossip state, and the dispatch of events to the handlers in the child modules.

mod cosign;
mod fetch;
mod links;
mod pending_checkpoint;
mod repair;
mod serve;
mod summary;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use counterfoil_log::{Error, ErrorKind, Replica, Result, Store};
use counterfoil_verify::{Hash, VerifierKey, record::Role};

use self::{
    fetch::{BlockedOrigin, Fetch},
    links::{Peer, PeerStats, PendingLink},
    pending_checkpoint::PendingCheckpoint,
    repair::Repair,
    summary::LocalSummary,
};
use crate::{
    message::Message,
    status::{GossipStatus, PeerStatus},
    transport::{LinkId, Transport},
};

/// The interval between digest exchanges. The caller should send [`Event::Tick`] several times in each interval.
pub const ROUND_INTERVAL: Duration = Duration::from_millis(500);
/// How long a starting replica waits for members that have not reported their feed sizes.
const STARTUP_REPORT_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long a starting replica waits in total, even if a peer advertises an unknown head of the replica's own feed.
const STARTUP_SYNC_TIMEOUT: Duration = Duration::from_secs(10);

/// An input to [`Node::handle_event`].
#[derive(Debug)]
pub enum Event {
    /// A link opened, and the remote process proved that it holds the Ed25519 key `public_key`.
    Connected { link: LinkId, public_key: Vec<u8>, is_outbound: bool },
    /// A message arrived on `link`.
    Received { link: LinkId, message: Message },
    /// A link closed.
    Closed { link: LinkId },
    /// This replica's own feed grew.
    Appended,
    /// The periodic timer fired.
    Tick,
}

/// The gossip state machine of one replica.
pub struct Node {
    replica: Arc<Replica>,
    /// A random id that distinguishes this process from others with the same replica key.
    boot_id: Hash,
    /// The time since the node was created, as of the current event. All deadlines are on this clock.
    now: Duration,
    next_round_at: Duration,
    is_ready: bool,
    pending_links: BTreeMap<LinkId, PendingLink>,
    peers: BTreeMap<LinkId, Peer>,
    peer_stats: BTreeMap<VerifierKey, PeerStats>,
    summary: LocalSummary,
    pending_checkpoint: Option<PendingCheckpoint>,
    /// Fetches in progress. Each origin has at most one, so that no suffix is downloaded from two peers.
    fetches: BTreeMap<String, Fetch>,
    repair: Option<Repair>,
    /// The link that the last repair used. The next repair uses the following link.
    last_repair_link: LinkId,
    blocked_origins: BTreeMap<String, BlockedOrigin>,
    /// The alarm for the last [`Message::Rejected`] from a member. Cleared when any peer reports its feed sizes.
    last_rejection: Option<String>,
}

impl Node {
    /// Creates a node with no links.
    pub fn new(replica: Arc<Replica>) -> Self {
        Self {
            boot_id: replica.generate_random_hash(),
            replica,
            now: Duration::ZERO,
            next_round_at: Duration::ZERO,
            is_ready: false,
            pending_links: BTreeMap::new(),
            peers: BTreeMap::new(),
            peer_stats: BTreeMap::new(),
            summary: LocalSummary::default(),
            pending_checkpoint: None,
            fetches: BTreeMap::new(),
            repair: None,
            last_repair_link: 0,
            blocked_origins: BTreeMap::new(),
            last_rejection: None,
        }
    }

    /// Handles one event. `now` is the time since the node was created, and must never decrease.
    pub fn handle_event(&mut self, now: Duration, event: Event, transport: &mut dyn Transport) {
        self.now = now;
        let dispatch_result = self.dispatch_event(event, transport);
        let advance_result = self.advance_pending_checkpoint(transport);
        // The store records disk failures itself, and the next round retries.
        if let Err(error) = dispatch_result.and(advance_result) {
            tracing::debug!("gossip failed to handle an event: {error}");
        }
        if !self.is_ready {
            self.is_ready = self.is_startup_sync_complete();
        }
    }

    /// Returns true once the replica may write. A replica restored from a backup would fork its feed if it wrote
    /// before syncing that feed from its peers.
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Returns the status of each known peer, and the current alarms.
    pub fn get_status(&self) -> GossipStatus {
        let mut peers = BTreeMap::new();
        for (key, stats) in &self.peer_stats {
            let status = PeerStatus {
                is_connected: false,
                last_seen_at: stats.last_seen_at,
                reported_sizes: stats.reported_sizes.clone(),
                invalid_message_count: stats.invalid_message_count,
            };
            peers.insert(key.clone(), status);
        }
        for peer in self.peers.values() {
            peers.entry(peer.key.clone()).or_default().is_connected = true;
        }
        let alarms = self
            .blocked_origins
            .iter()
            .map(|(origin, blocked)| format!("cannot store more entries of {origin}: {}", blocked.cause))
            .chain(self.last_rejection.clone())
            .collect();
        GossipStatus { peers, alarms }
    }

    fn dispatch_event(&mut self, event: Event, transport: &mut dyn Transport) -> Result<()> {
        match event {
            Event::Connected { link, public_key, is_outbound } => {
                self.on_connected(link, public_key, is_outbound, transport);
            }
            Event::Received { link, message } if self.pending_links.contains_key(&link) => {
                self.on_first_message(link, message, transport);
            }
            Event::Received { link, message } => self.on_message(link, message, transport)?,
            Event::Closed { link } => self.remove_link(link, transport),
            // `handle_event` advances the pending checkpoint after every event.
            Event::Appended => {}
            Event::Tick => self.on_tick(transport)?,
        }
        Ok(())
    }

    fn on_message(&mut self, link: LinkId, message: Message, transport: &mut dyn Transport) -> Result<()> {
        self.update_last_seen(link);
        self.close_link_if_retired(link, transport);
        if !self.peers.contains_key(&link) {
            return Ok(());
        }
        match message {
            Message::Digest(digest) => self.on_digest(link, digest),
            Message::Summary { feeds, is_reply_requested } => {
                self.on_summary(link, &feeds, is_reply_requested, transport);
            }
            Message::AdvertiseHead { origin, head } => self.on_advertised_head(link, &origin, head, transport),
            Message::FetchRequest { origin, target_head, known_heads, is_repair } => {
                self.on_fetch_request(link, origin, target_head, &known_heads, is_repair, transport)?;
            }
            Message::Entries { chunk, is_repair: true, .. } => self.on_repair_entries(link, *chunk, transport)?,
            Message::Entries { chunk, tip, cosigned_checkpoints, .. } => {
                self.on_entries(link, &chunk, tip, &cosigned_checkpoints, transport)?;
            }
            Message::NotFound { is_repair: true, .. } => self.cancel_repair(link),
            Message::NotFound { origin, .. } => self.on_not_found(link, &origin, transport)?,
            Message::Cosignatures { origin, checkpoints } => {
                self.on_cosignatures(link, &origin, &checkpoints, transport)?;
            }
            Message::Rejected { reason, records } => self.on_rejected(link, &reason, &records, transport),
            Message::Shard(_) => {}
            Message::Hello { .. } | Message::Join(_) | Message::JoinAccepted(_) => {
                self.penalize_peer(link, &format!("handshake message on link {link}, which is already established"));
            }
        }
        Ok(())
    }

    /// Runs the periodic work. A step that fails does not skip the later steps; the first error is returned.
    fn on_tick(&mut self, transport: &mut dyn Transport) -> Result<()> {
        self.broadcast_pending_cosignatures(transport);
        self.expire_fetches(transport);
        if self.now < self.next_round_at {
            return Ok(());
        }
        self.next_round_at = self.now + ROUND_INTERVAL;
        self.close_stale_links(transport);
        let cosign_result = self.cosign_all_feeds(transport);
        self.exchange_digests(transport);
        let repair_result = self.start_repair(transport);
        cosign_result.and(repair_result)
    }

    /// Returns true if no peer is known to hold more of this replica's own feed, or if the wait has timed out.
    fn is_startup_sync_complete(&self) -> bool {
        let Some(own_feed) = self.replica.get_own_feed().filter(|feed| !feed.is_closed()) else { return true };
        if self.now >= STARTUP_SYNC_TIMEOUT {
            return true;
        }
        if self.peers.values().any(|peer| peer.advertised_heads.contains_key(&**own_feed.origin())) {
            return false;
        }
        self.now >= STARTUP_REPORT_TIMEOUT || self.have_all_members_reported()
    }

    /// Returns true if every other active member, except mirrors, has reported its feed sizes.
    fn have_all_members_reported(&self) -> bool {
        let metadata = self.store().metadata();
        let own_key = self.replica.public_key();
        metadata
            .roster
            .members()
            .iter()
            .filter(|member| member.is_active() && member.role != Role::Mirror && member.keys.replica != own_key)
            .all(|member| self.peer_stats.get(&member.keys.replica).is_some_and(|stats| stats.reported_sizes.is_some()))
    }

    fn store(&self) -> &Store {
        self.replica.store()
    }

    /// Removes a random element from `items`, which must not be empty. It draws from the replica's random source, so
    /// that a simulation can replay the choice.
    fn remove_random<T>(&self, items: &mut Vec<T>) -> T {
        let index = self.replica.generate_random_hash().prefix_u64() as usize % items.len();
        items.swap_remove(index)
    }
}

/// Returns true if `error` means that the data from a peer is invalid, as opposed to a local failure.
fn is_peer_fault(error: &Error) -> bool {
    error.kind() == ErrorKind::InvalidInput
}
