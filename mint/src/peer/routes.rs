//! What the latest routing notices say about an epoch.

use std::time::{Duration, Instant};

use counterfoil_verify::shard::FencingToken;

use super::{link::LinkId, wire::RoutingNotice};

/// How long a routing notice or a member's vote counts.
pub const LEADER_TTL: Duration = Duration::from_millis(1200);
/// How long the minter must have been silent when a freeze notice arrives, for the shard to count as frozen.
const MIN_MINTER_SILENCE: Duration = Duration::from_millis(400);

#[derive(Debug, Clone, Copy)]
struct MinterNotice {
    link: LinkId,
    received_at: Instant,
}

/// The route to an epoch's minter.
#[derive(Debug, Clone, Copy, Default)]
pub struct LeaderRoute {
    minter: Option<MinterNotice>,
    /// The fencing token in the minter's latest notice.
    pub token: FencingToken,
    /// When the latest freeze notice arrived.
    frozen_at: Option<Instant>,
}

impl LeaderRoute {
    /// Records a notice that arrived on `link` at `now`.
    pub fn record_notice(&mut self, link: LinkId, notice: RoutingNotice, now: Instant) {
        match notice {
            RoutingNotice::Minting { token, .. } => {
                self.minter = Some(MinterNotice { link, received_at: now });
                self.token = token;
            }
            RoutingNotice::Frozen { .. } => self.frozen_at = Some(now),
        }
    }

    /// Returns true if a member has recently reported a freeze, and the minter has stopped sending notices.
    ///
    /// A frozen minority does not stop the other members, whose minter keeps sending notices.
    pub fn is_frozen(&self, now: Instant) -> bool {
        let Some(frozen_at) = self.frozen_at else { return false };
        let is_minter_silent = self.minter.is_none_or(|minter| frozen_at > minter.received_at + MIN_MINTER_SILENCE);
        now - frozen_at < LEADER_TTL && is_minter_silent
    }

    /// Returns the link of a minter that has recently had a majority, unless the shard is frozen.
    pub fn get_minter_link(&self, now: Instant) -> Option<LinkId> {
        let minter = self.minter?;
        (!self.is_frozen(now) && now - minter.received_at < LEADER_TTL).then_some(minter.link)
    }
}

#[cfg(test)]
mod tests {
    use counterfoil_verify::Hash;

    use super::*;

    const MINTING: RoutingNotice = RoutingNotice::Minting { epoch: Hash([0; 32]), token: FencingToken(3) };
    const FROZEN: RoutingNotice = RoutingNotice::Frozen { epoch: Hash([0; 32]) };

    #[test]
    fn a_minters_notice_expires() {
        let start = Instant::now();
        let mut route = LeaderRoute::default();
        route.record_notice(7, MINTING, start);
        assert_eq!(route.get_minter_link(start + LEADER_TTL / 2), Some(7));
        assert_eq!(route.get_minter_link(start + LEADER_TTL), None);
    }

    #[test]
    fn a_freeze_counts_only_once_the_minter_is_silent() {
        let start = Instant::now();
        let mut route = LeaderRoute::default();
        route.record_notice(7, MINTING, start);
        route.record_notice(8, FROZEN, start + MIN_MINTER_SILENCE);
        assert_eq!(route.get_minter_link(start + MIN_MINTER_SILENCE), Some(7));

        let later = start + 2 * MIN_MINTER_SILENCE;
        route.record_notice(8, FROZEN, later);
        assert!(route.is_frozen(later));
        assert_eq!(route.get_minter_link(later), None);
        assert!(!route.is_frozen(later + LEADER_TTL));
    }
}
