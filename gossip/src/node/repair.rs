//! Replacing a corrupt segment with the same entries from a peer. Peers are tried in round-robin order.

use std::{ops::Range, sync::Arc, time::Duration};

use counterfoil_log::{Chunk, Feed, Result};

use super::{Node, is_peer_fault};
use crate::{
    message::Message,
    transport::{LinkId, Transport},
};

/// A repair requests no more chunks once it has buffered more than this.
const MAX_BUFFERED_BYTES: usize = 96 << 20;
/// Added to each chunk's size, so that [`MAX_BUFFERED_BYTES`] also bounds the number of chunks.
const CHUNK_OVERHEAD_BYTES: usize = 64 << 10;

/// A download of one corrupt segment's entries from one peer.
pub(super) struct Repair {
    link: LinkId,
    feed: Arc<Feed>,
    /// The indexes of the entries to replace.
    span: Range<u64>,
    chunks: Vec<Chunk>,
    /// When the outstanding request times out.
    deadline: Duration,
}

impl Repair {
    /// The index of the first entry that has not been received.
    fn next_index(&self) -> u64 {
        self.chunks.last().map_or(self.span.start, |chunk| chunk.signed_head.head.size)
    }

    fn is_next_chunk(&self, link: LinkId, chunk: &Chunk) -> bool {
        self.link == link && **self.feed.origin() == chunk.origin && self.next_index() == chunk.base.size
    }

    fn is_buffer_full(&self) -> bool {
        let buffered_bytes: usize = self.chunks.iter().map(|chunk| chunk.frames.len() + CHUNK_OVERHEAD_BYTES).sum();
        buffered_bytes > MAX_BUFFERED_BYTES
    }
}

impl Node {
    /// Cancels a repair that has timed out. Then, if none is in progress, starts to repair one corrupt segment.
    pub(super) fn start_repair(&mut self, transport: &mut dyn Transport) -> Result<()> {
        if let Some(repair) = &self.repair {
            if self.now <= repair.deadline {
                return Ok(());
            }
            if let Some(peer) = self.peers.get_mut(&repair.link) {
                peer.record_failure();
            }
            self.repair = None;
        }
        let Some(link) = self.select_repair_link() else { return Ok(()) };
        let mut corrupt_spans: Vec<_> =
            self.store().list_feeds().into_iter().filter_map(|feed| Some((feed.find_corrupt_span()?, feed))).collect();
        if corrupt_spans.is_empty() {
            return Ok(());
        }
        // The choice is random, so that a segment that no peer can repair does not starve the others.
        let (span, feed) = self.remove_random(&mut corrupt_spans);
        self.last_repair_link = link;
        self.request_repair_chunk(Repair { link, feed, span, chunks: Vec::new(), deadline: self.now }, transport)
    }

    /// Cancels the repair in progress if it uses `link`.
    pub(super) fn cancel_repair(&mut self, link: LinkId) {
        if self.repair.as_ref().is_some_and(|repair| repair.link == link) {
            self.repair = None;
        }
    }

    /// Returns the first link after `last_repair_link`, wrapping around.
    fn select_repair_link(&self) -> Option<LinkId> {
        let following_peer = self.peers.range(self.last_repair_link + 1..).next();
        following_peer.or_else(|| self.peers.first_key_value()).map(|(link, _)| *link)
    }

    /// Requests the next chunk for `repair`, and makes it the repair in progress.
    fn request_repair_chunk(&mut self, mut repair: Repair, transport: &mut dyn Transport) -> Result<()> {
        let request = Message::FetchRequest {
            origin: repair.feed.origin().to_string(),
            target_head: repair.feed.compute_head(repair.span.end)?,
            known_heads: vec![repair.feed.compute_head(repair.next_index())?],
            is_repair: true,
        };
        transport.send(repair.link, &request);
        let timeout = self.peers.get(&repair.link).map(|peer| peer.response_timeout()).unwrap_or_default();
        repair.deadline = self.now + timeout;
        self.repair = Some(repair);
        Ok(())
    }

    /// Buffers `chunk` if it is the next chunk of the repair in progress. Passes the buffer to the store when the span
    /// is complete, the chunk is empty or the buffer is full.
    pub(super) fn on_repair_entries(
        &mut self,
        link: LinkId,
        chunk: Chunk,
        transport: &mut dyn Transport,
    ) -> Result<()> {
        let Some(mut repair) = self.repair.take_if(|repair| repair.is_next_chunk(link, &chunk)) else { return Ok(()) };
        let has_entries = chunk.signed_head.head.size > chunk.base.size;
        repair.chunks.push(chunk);
        if repair.next_index() < repair.span.end && has_entries && !repair.is_buffer_full() {
            return self.request_repair_chunk(repair, transport);
        }
        match self.store().repair_segment(&repair.feed, repair.span, &repair.chunks) {
            Err(error) if is_peer_fault(&error) => {
                self.penalize_peer(link, &error.to_string());
                Ok(())
            }
            result => result,
        }
    }
}
