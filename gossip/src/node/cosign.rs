//! Cosigning feeds as a witness, and importing other witnesses' cosignatures.
//!
//! A witness cosigns only heads of the one branch that it stores durably. That branch only grows, so the witness
//! cannot cosign two histories, and needs no separate record of the heads that it has cosigned.

use std::sync::Arc;

use counterfoil_log::{CosignedHead, Feed, Result, SignedHead};
use counterfoil_verify::{record::Role, roster::MemberStatus};

use super::Node;
use crate::{
    message::Message,
    transport::{LinkId, Transport},
};

/// A witness renews its cosignature on an unchanged head once in each period of this length.
const RENEWAL_PERIOD_SECONDS: u64 = 60;
/// Only this many checkpoints, from the end of a message's list, are imported.
const MAX_CHECKPOINTS_PER_MESSAGE: usize = 64;

impl Node {
    /// Cosigns every feed that is due. A failure does not skip the remaining feeds; the first error is returned.
    pub(super) fn cosign_all_feeds(&self, transport: &mut dyn Transport) -> Result<()> {
        let mut result = Ok(());
        for feed in self.store().list_feeds() {
            let feed_result = self.cosign_and_notify_writer(&feed, transport);
            result = result.and(feed_result);
        }
        result
    }

    /// Cosigns `feed` if it is due, and sends the cosignature to the feed's writer, which broadcasts it.
    pub(super) fn cosign_and_notify_writer(&self, feed: &Arc<Feed>, transport: &mut dyn Transport) -> Result<()> {
        let Some(cosigned_head) = self.cosign_feed(feed)? else { return Ok(()) };
        let metadata = self.store().metadata();
        let Some(writer) = metadata.roster.get_feed_writer(feed.origin()) else { return Ok(()) };
        let message = Message::Cosignatures { origin: feed.origin().to_string(), checkpoints: vec![cosigned_head] };
        for (link, peer) in &self.peers {
            if peer.key == writer.keys.replica {
                transport.send(*link, &message);
            }
        }
        Ok(())
    }

    /// Cosigns the head of `feed`. Returns `None` if no head may be cosigned, or if this witness has already cosigned
    /// the head in the current renewal period.
    pub(super) fn cosign_feed(&self, feed: &Arc<Feed>) -> Result<Option<CosignedHead>> {
        let Some(signed_head) = self.find_cosignable_head(feed) else { return Ok(None) };
        if let Some(cosigned_at) = self.get_own_cosignature_time(feed, signed_head)
            && cosigned_at / RENEWAL_PERIOD_SECONDS >= self.replica.now().as_seconds() / RENEWAL_PERIOD_SECONDS
        {
            return Ok(None);
        }
        self.replica.cosign_head(feed, signed_head).map(Some)
    }

    /// Returns the head of `feed` that this replica may cosign now, if there is one.
    fn find_cosignable_head(&self, feed: &Arc<Feed>) -> Option<SignedHead> {
        if self.replica.get_role() != Some(Role::Witness)
            || self.store().is_forked(feed.origin())
            || feed.data_loss().is_some()
        {
            return None;
        }
        let metadata = self.store().metadata();
        if let Some(epoch) = metadata.roster.get_epoch_feed(feed.origin()) {
            // A shard's members cosign at the minter's request, under the shard's rules. Gossip only renews those
            // cosignatures.
            let quorum_head = feed.get_cosigned_head(feed.get_quorum_size(&epoch.quorum))?;
            let is_renewal = quorum_head.find_cosignature(&self.replica.witness_key()).is_some();
            return (is_renewal && !metadata.roster.is_feed_retired(feed.origin())).then_some(quorum_head.signed_head);
        }
        match &metadata.roster.get_feed_writer(feed.origin())?.status {
            MemberStatus::Active => self.get_advertised_head(feed),
            MemberStatus::Retired(retirement) => retirement
                .heads
                .iter()
                .filter_map(|checkpoint| SignedHead::from_checkpoint(checkpoint, feed.key()))
                .filter(|signed_head| feed.contains_head(&signed_head.head).unwrap_or(false))
                .max_by_key(|signed_head| signed_head.head),
            MemberStatus::Suspended => None,
        }
    }

    /// Returns the time of this witness's cosignature on `signed_head`, in Unix seconds.
    fn get_own_cosignature_time(&self, feed: &Feed, signed_head: SignedHead) -> Option<u64> {
        feed.get_cosigned_head(signed_head.head.size)?.find_cosignature(&self.replica.witness_key())?.time()
    }

    /// Imports the cosignatures in `checkpoints`, and penalizes the peer for each checkpoint that fails verification.
    pub(super) fn on_cosignatures(
        &mut self,
        link: LinkId,
        origin: &str,
        checkpoints: &[CosignedHead],
        transport: &mut dyn Transport,
    ) -> Result<()> {
        for checkpoint in checkpoints.iter().rev().take(MAX_CHECKPOINTS_PER_MESSAGE) {
            match self.store().add_cosignatures(origin, checkpoint) {
                Ok(Some(_)) => self.on_cosignatures_added(origin, transport),
                Ok(None) => {}
                Err(error) if error.as_verify_error().is_some() => self.penalize_peer(link, &error.to_string()),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
