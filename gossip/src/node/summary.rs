//! Anti-entropy: each round sends a digest to every peer, and exchanges summaries with a few whose digests differ.

#[cfg(test)]
mod golden;

use std::{collections::BTreeMap, sync::Arc};

use counterfoil_log::Feed;
use counterfoil_verify::Hash;

use super::Node;
use crate::{
    message::{FeedSummary, Message, encode_postcard},
    status::FeedSizes,
    transport::{LinkId, Transport},
};

const MAX_EXCHANGES_PER_ROUND: usize = 2;
const MAX_FEEDS_PER_SUMMARY: usize = 1 << 16;

/// This replica's state as of the last round.
#[derive(Default)]
pub(super) struct LocalSummary {
    digest: Hash,
    sizes: FeedSizes,
}

impl Node {
    /// Sends this replica's digest to every peer, and requests summaries from some peers whose digests differ.
    pub(super) fn exchange_digests(&mut self, transport: &mut dyn Transport) {
        let feeds = self.summarize_feeds();
        let digest = Hash::digest(encode_postcard(&feeds));
        self.summary = LocalSummary { digest, sizes: collect_feed_sizes(&feeds) };
        for link in self.peers.keys() {
            transport.send(*link, &Message::Digest(digest));
        }
        let mut mismatched_links: Vec<_> =
            self.peers.iter().filter(|(_, peer)| peer.has_digest_mismatch).map(|(link, _)| *link).collect();
        // The choice is random, because round-robin order would send every replica to the same peer at once.
        for _ in 0..MAX_EXCHANGES_PER_ROUND.min(mismatched_links.len()) {
            let link = self.remove_random(&mut mismatched_links);
            transport.send(link, &Message::Summary { feeds: feeds.clone(), is_reply_requested: true });
        }
    }

    /// Sends this replica's summary without requesting a reply.
    pub(super) fn send_summary(&self, link: LinkId, transport: &mut dyn Transport) {
        transport.send(link, &Message::Summary { feeds: self.summarize_feeds(), is_reply_requested: false });
    }

    /// Returns a summary of each branch that has a signed head, sorted so that equal states have equal digests.
    fn summarize_feeds(&self) -> Vec<FeedSummary> {
        let summarize_feed = |feed: Arc<Feed>| {
            Some(FeedSummary {
                origin: feed.origin().to_string(),
                head: self.get_advertised_head(&feed)?.head,
                cosignature_hash: hash_cosignatures(&feed),
            })
        };
        let mut feeds: Vec<_> = self.store().list_feeds().into_iter().filter_map(summarize_feed).collect();
        feeds.sort();
        feeds
    }

    /// Compares a peer's `digest` with the local one. An equal digest also reports the peer's feed sizes.
    pub(super) fn on_digest(&mut self, link: LinkId, digest: Hash) {
        let Some(peer) = self.peers.get_mut(&link) else { return };
        peer.has_digest_mismatch = digest != self.summary.digest;
        if !peer.has_digest_mismatch {
            peer.advertised_heads.clear();
            self.record_peer_sizes(link, self.summary.sizes.clone());
        }
    }

    /// Fetches the heads in `feeds` that are not stored, and sends the peer the cosignatures that it may lack.
    pub(super) fn on_summary(
        &mut self,
        link: LinkId,
        feeds: &[FeedSummary],
        is_reply_requested: bool,
        transport: &mut dyn Transport,
    ) {
        if feeds.len() > MAX_FEEDS_PER_SUMMARY {
            let cause = format!("summary lists {} feeds, and the limit is {MAX_FEEDS_PER_SUMMARY}", feeds.len());
            self.penalize_peer(link, &cause);
            return;
        }
        if is_reply_requested {
            self.send_summary(link, transport);
        }
        let mut missing_heads = BTreeMap::<String, Vec<_>>::new();
        for FeedSummary { origin, head, cosignature_hash } in feeds {
            let Ok(matching_branch) = self.store().find_branch_with_head(origin, head) else { continue };
            if matching_branch.is_none() {
                missing_heads.entry(origin.clone()).or_default().push(*head);
            }
            let Some(feed) = matching_branch.or_else(|| self.store().list_branches(origin).pop()) else { continue };
            let has_same_head = self.get_advertised_head(&feed).is_some_and(|advertised| advertised.head == *head);
            if (has_same_head || self.should_relay_cosignatures(link, origin))
                && hash_cosignatures(&feed) != *cosignature_hash
            {
                let message = Message::Cosignatures { origin: origin.clone(), checkpoints: feed.list_cosigned_heads() };
                transport.send(link, &message);
            }
        }
        if let Some(peer) = self.peers.get_mut(&link) {
            peer.advertised_heads = missing_heads;
            peer.has_digest_mismatch = false;
        }
        self.record_peer_sizes(link, collect_feed_sizes(feeds));
        self.start_fetches(transport);
    }

    /// Returns true if the cosignatures of `origin` may need `link` to reach the feed's writer. They are then sent even
    /// if the two ends have different heads, which under continuous writes they always do.
    fn should_relay_cosignatures(&self, link: LinkId, origin: &str) -> bool {
        let metadata = self.store().metadata();
        let Some(writer) = metadata.roster.get_feed_writer(origin) else {
            // A shard's minter sends cosignatures only to its group, so other replicas depend on relaying.
            return metadata.roster.get_epoch_feed(origin).is_some();
        };
        let writer_key = &writer.keys.replica;
        if self.peers.get(&link).is_some_and(|peer| peer.key == *writer_key) {
            return true;
        }
        *writer_key != self.replica.public_key() && self.peers.values().all(|peer| peer.key != *writer_key)
    }

    /// Records the feed `sizes` that the peer on `link` has reported.
    fn record_peer_sizes(&mut self, link: LinkId, sizes: FeedSizes) {
        let Some(peer) = self.peers.get_mut(&link) else { return };
        if let Some(pending) = &self.pending_checkpoint {
            // Pushed entries may still be in flight, so the sent size never decreases. The peer fetches any that were
            // lost.
            let origin = pending.feed.origin();
            let sent_size = peer.get_sent_size(origin).unwrap_or(0);
            let reported_size = sizes.get(&**origin).copied().unwrap_or(0);
            peer.set_sent_size(origin, sent_size.max(reported_size));
        }
        let stats = self.peer_stats.entry(peer.key.clone()).or_default();
        stats.reported_sizes = Some((self.replica.now(), sizes));
        self.last_rejection = None;
    }
}

/// Returns the size of the longest branch of each origin in `feeds`.
fn collect_feed_sizes(feeds: &[FeedSummary]) -> FeedSizes {
    let mut sizes = BTreeMap::new();
    for FeedSummary { origin, head, .. } in feeds {
        let max_size = sizes.entry(origin.clone()).or_insert(0);
        *max_size = head.size.max(*max_size);
    }
    sizes.into()
}

/// Hashes the cosignatures stored for `feed`. The writer's signature is excluded, because a writer can produce several
/// valid signatures for one head.
fn hash_cosignatures(feed: &Feed) -> u64 {
    let cosignatures_by_size: Vec<_> =
        feed.list_cosigned_heads().into_iter().map(|head| (head.size(), head.cosignatures)).collect();
    Hash::digest(encode_postcard(&cosignatures_by_size)).prefix_u64()
}
