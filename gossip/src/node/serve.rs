//! Serving peers' requests for entries.

use counterfoil_log::Result;
use counterfoil_verify::Head;

use super::Node;
use crate::{
    message::Message,
    transport::{LinkId, Transport},
};

/// Only this many of a request's `known_heads` are considered.
const MAX_KNOWN_HEADS: usize = 2048;

impl Node {
    /// Responds with the next chunk toward `target_head`. Responds with [`Message::NotFound`] if there is no such
    /// chunk or reading it fails.
    pub(super) fn on_fetch_request(
        &mut self,
        link: LinkId,
        origin: String,
        target_head: Head,
        known_heads: &[Head],
        is_repair: bool,
        transport: &mut dyn Transport,
    ) -> Result<()> {
        let result = self.build_entries_message(&origin, &target_head, known_heads, is_repair);
        let Ok(Some(message @ Message::Entries { chunk, .. })) = &result else {
            transport.send(link, &Message::NotFound { origin, is_repair });
            return result.map(|_| ());
        };
        transport.send(link, message);
        if !is_repair
            && let Some(pending) = &self.pending_checkpoint
            && **pending.feed.origin() == origin
            && let Some(peer) = self.peers.get_mut(&link)
        {
            peer.set_sent_size(pending.feed.origin(), chunk.signed_head.head.size);
        }
        Ok(())
    }

    /// Exports the chunk that follows the largest of `known_heads` on the branch of `target_head`. Returns `None` if
    /// that branch is not stored, contains none of `known_heads`, or has nothing after the largest.
    fn build_entries_message(
        &self,
        origin: &str,
        target_head: &Head,
        known_heads: &[Head],
        is_repair: bool,
    ) -> Result<Option<Message>> {
        let Some(feed) = self.store().find_branch_with_head(origin, target_head)? else { return Ok(None) };
        let mut known_heads: Vec<_> = known_heads.iter().take(MAX_KNOWN_HEADS).collect();
        known_heads.sort();
        let Some(base) = known_heads.into_iter().rfind(|head| feed.contains_head(head).unwrap_or(false)) else {
            return Ok(None);
        };
        let Some(tip) = self.get_advertised_head(&feed).filter(|tip| base.size < tip.head.size) else {
            return Ok(None);
        };
        let chunk = Box::new(self.store().export_chunk(&feed, base.size, tip)?);
        let cosigned_checkpoints =
            if chunk.signed_head == tip && !is_repair { feed.list_cosigned_heads() } else { Vec::new() };
        Ok(Some(Message::Entries { chunk, tip: tip.head, cosigned_checkpoints, is_repair }))
    }
}
