//! A member as the holder of a share of the feed's FROST key. It replays each batch before it signs.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use counterfoil_log::block::Block;
use counterfoil_verify::{Head, leaf::Time};
use frost_ed25519::SigningPackage;

use super::{GroupMember, replay::UnsignedBatch};
use crate::{
    error::{KeyError, RequestError},
    keys::frost::KeyShare,
    peer::{error::PeerError, link::LinkId, network::PeerResult, wire::PeerResponse},
};

/// The most uncompressed bytes in a batch that a holder decodes.
const MAX_BATCH_BYTES: u64 = 8 << 20;
/// A holder signs no batch whose time is further than this from its own clock.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);

impl GroupMember {
    pub(super) fn handle_commit_nonces(&self, link: LinkId) -> PeerResult {
        let key_share = KeyShare::load(&self.context.key_store.files, &self.epoch().key)?;
        Ok(PeerResponse::FrostPackage(self.commit_nonces(link, &key_share)?))
    }

    /// Returns a signature share, if this holder's own replay of the batch in `frames`, which follows `base`, leads
    /// to the checkpoint in `package`. The link's nonces are consumed whatever the result.
    pub(super) fn handle_sign_share(&self, link: LinkId, base: Head, frames: &[u8], package: &[u8]) -> PeerResult {
        let nonces = self.nonces.lock().remove(&link).ok_or(PeerError::NotLeader)?;
        let package = SigningPackage::deserialize(package).map_err(KeyError::Frost)?;
        let head = self.replay_unsigned_batch(base, frames)?;
        if package.message() != head.to_checkpoint_text(self.origin()).as_bytes() {
            return Err(RequestError::CheckpointMismatch { base_size: base.size }.into());
        }
        let key_share = nonces.key_share().clone();
        let signature_share = nonces.sign_package(&package)?;
        let next_commitment = self.commit_nonces(link, &key_share)?;
        Ok(PeerResponse::SignatureShare(signature_share.serialize().into(), next_commitment))
    }

    /// Checks the batch in `frames` against the clock and the ledger rules, and returns the head that it leads to.
    fn replay_unsigned_batch(&self, base: Head, frames: &[u8]) -> Result<Head, PeerError> {
        let blocks = Block::decode_all(frames, base.size, MAX_BATCH_BYTES)
            .ok_or(KeyError::UnreadableBatch { base_size: base.size })?;
        self.get_unfrozen_vote()?;
        let mut replica = self.lock_replayed_ledger(UnsignedBatch::Discard)?;
        if replica.frontier.head() != base {
            return Err(PeerError::Behind(replica.frontier.size()));
        }
        let now = self.context.replica.now();
        let ledger_clock = replica.ledger.grants.clock();
        let are_times_acceptable = blocks.iter().flat_map(Block::entries).all(|entry| {
            entry.decode_header().is_some_and(|header| is_time_acceptable(header.time, now, ledger_clock))
        });
        if !are_times_acceptable {
            return Err(KeyError::ClockSkew { holder: self.info().name.clone(), limit: MAX_CLOCK_SKEW }.into());
        }
        Ok(replica.apply_unsigned_batch(&self.epoch_feed, &blocks)?)
    }

    /// Replaces the nonces for `link`, and returns the encoded commitment to the new ones.
    fn commit_nonces(&self, link: LinkId, key_share: &Arc<KeyShare>) -> Result<Bytes, KeyError> {
        let (nonces, commitment) = key_share.commit_nonces();
        let mut nonces_by_link = self.nonces.lock();
        nonces_by_link.retain(|link, _| self.context.network.is_link_open(*link));
        nonces_by_link.insert(link, nonces);
        Ok(commitment.serialize()?.into())
    }
}

/// The ledger's clock never goes back, so while it is ahead of `now`, entries carry exactly its time.
fn is_time_acceptable(entry_time: Time, now: Time, ledger_clock: Time) -> bool {
    let skew = Duration::from_millis(entry_time.0.abs_diff(now.0));
    skew <= MAX_CLOCK_SKEW || (entry_time == ledger_clock && ledger_clock > now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_time_is_near_now_or_equals_a_ledger_clock_that_is_ahead() {
        let now = Time(1_000_000);
        assert!(is_time_acceptable(Time(1_060_000), now, Time(0)));
        assert!(is_time_acceptable(Time(940_000), now, Time(0)));
        assert!(!is_time_acceptable(Time(1_060_001), now, Time(0)));
        assert!(is_time_acceptable(Time(5_000_000), now, Time(5_000_000)));
        assert!(!is_time_acceptable(Time(5_000_001), now, Time(5_000_000)));
        assert!(!is_time_acceptable(Time(500_000), now, Time(500_000)));
    }
}
