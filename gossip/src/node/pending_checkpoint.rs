//! Publishing this replica's own feed.
//!
//! A quorum requires several witnesses to cosign the same checkpoint. Under load, a writer therefore advertises one
//! checkpoint at a time, and advances when that checkpoint has a quorum or [`QUORUM_TIMEOUT`] has passed.

use std::{sync::Arc, time::Duration};

use counterfoil_log::{CosignedHead, Feed, Result, SignedHead};

use super::Node;
use crate::{message::Message, transport::Transport};

/// How long a checkpoint without a quorum delays the next one.
const QUORUM_TIMEOUT: Duration = Duration::from_millis(500);

/// The checkpoint of this replica's own feed that peers are currently asked to cosign.
pub(super) struct PendingCheckpoint {
    pub feed: Arc<Feed>,
    signed_head: SignedHead,
    published_at: Duration,
    has_quorum: bool,
    /// Whether cosignatures have arrived since the last broadcast.
    has_unsent_cosignatures: bool,
}

impl Node {
    /// Returns the head of `feed` that peers see: the pending checkpoint if `feed` is this replica's open feed, and
    /// otherwise the latest head.
    pub(super) fn get_advertised_head(&self, feed: &Arc<Feed>) -> Option<SignedHead> {
        match &self.pending_checkpoint {
            Some(pending) if Arc::ptr_eq(&pending.feed, feed) && !feed.is_closed() => Some(pending.signed_head),
            _ => feed.signed_head(),
        }
    }

    /// Publishes the latest head of this replica's own feed, unless the pending checkpoint already is that head or is
    /// still waiting for its quorum.
    pub(super) fn advance_pending_checkpoint(&mut self, transport: &mut dyn Transport) -> Result<()> {
        let Some(feed) = self.get_open_own_feed() else { return Ok(()) };
        let Some(signed_head) = feed.signed_head() else { return Ok(()) };
        let previous = self.pending_checkpoint.as_ref().filter(|pending| Arc::ptr_eq(&pending.feed, &feed));
        if let Some(previous) = previous {
            let is_awaiting_quorum = !previous.has_quorum && self.now < previous.published_at + QUORUM_TIMEOUT;
            if previous.signed_head == signed_head || is_awaiting_quorum {
                return Ok(());
            }
        }
        let previous_size = previous.map(|previous| previous.signed_head.head.size);

        // `cosign_feed` cosigns the advertised head, so the new checkpoint must be set first.
        self.pending_checkpoint = Some(PendingCheckpoint {
            feed: feed.clone(),
            signed_head,
            published_at: self.now,
            has_quorum: false,
            has_unsent_cosignatures: false,
        });
        let own_cosignature = self.cosign_feed(&feed)?;
        let has_quorum = self.has_quorum(&feed, signed_head.head.size);
        if let Some(pending) = &mut self.pending_checkpoint {
            pending.has_quorum = has_quorum;
        }
        self.publish_checkpoint(&feed, previous_size, signed_head, own_cosignature, transport);
        Ok(())
    }

    /// Returns the feed that this replica writes, unless it is closed.
    fn get_open_own_feed(&self) -> Option<Arc<Feed>> {
        match &self.pending_checkpoint {
            Some(pending) if !pending.feed.is_closed() => Some(pending.feed.clone()),
            _ => self.replica.get_own_feed().filter(|feed| !feed.is_closed()),
        }
    }

    /// Pushes the new entries to each peer that has exactly `previous_size` entries, and advertises `signed_head` to
    /// the other peers. If the export fails, every peer gets the advertisement.
    fn publish_checkpoint(
        &mut self,
        feed: &Arc<Feed>,
        previous_size: Option<u64>,
        signed_head: SignedHead,
        own_cosignature: Option<CosignedHead>,
        transport: &mut dyn Transport,
    ) {
        let origin = feed.origin();
        let tip = signed_head.head;
        let chunk = previous_size
            .filter(|size| self.peers.values().any(|peer| peer.get_sent_size(origin) == Some(*size)))
            .and_then(|size| self.store().export_chunk(feed, size, signed_head).ok());
        let push = chunk.map(|chunk| {
            let end_size = chunk.signed_head.head.size;
            let cosigned_checkpoints = Vec::from_iter(own_cosignature);
            (end_size, Message::Entries { chunk: Box::new(chunk), tip, cosigned_checkpoints, is_repair: false })
        });
        for (link, peer) in &mut self.peers {
            match &push {
                Some((end_size, message)) if peer.get_sent_size(origin) == previous_size => {
                    transport.send(*link, message);
                    peer.set_sent_size(origin, *end_size);
                }
                _ => transport.send(*link, &Message::AdvertiseHead { origin: origin.to_string(), head: tip }),
            }
        }
    }

    /// Schedules a broadcast if `origin` is this replica's own feed. Cosignatures that complete the quorum are
    /// broadcast immediately, and others at the next tick.
    pub(super) fn on_cosignatures_added(&mut self, origin: &str, transport: &mut dyn Transport) {
        let Some(pending) = self.pending_checkpoint.as_ref().filter(|pending| **pending.feed.origin() == *origin)
        else {
            return;
        };
        let is_quorum_new = !pending.has_quorum && self.has_quorum(&pending.feed, pending.signed_head.head.size);
        if let Some(pending) = &mut self.pending_checkpoint {
            pending.has_unsent_cosignatures = true;
            pending.has_quorum |= is_quorum_new;
        }
        if is_quorum_new {
            self.broadcast_pending_cosignatures(transport);
        }
    }

    /// Sends the cosigned heads of this replica's own feed to every peer, if any cosignature is unsent.
    pub(super) fn broadcast_pending_cosignatures(&mut self, transport: &mut dyn Transport) {
        let Some(pending) = self.pending_checkpoint.as_mut().filter(|pending| pending.has_unsent_cosignatures) else {
            return;
        };
        pending.has_unsent_cosignatures = false;
        let origin = pending.feed.origin().to_string();
        let message = Message::Cosignatures { origin, checkpoints: pending.feed.list_cosigned_heads() };
        for link in self.peers.keys() {
            transport.send(*link, &message);
        }
    }

    /// Returns true if the cluster's quorum has cosigned at least `size` entries of `feed`.
    fn has_quorum(&self, feed: &Feed, size: u64) -> bool {
        feed.get_quorum_size(self.store().metadata().roster.policy()) >= size
    }
}
