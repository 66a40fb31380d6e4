//! Sends the minter's proposals to the group's other members, and collects their votes.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use counterfoil_log::CosignedHead;
use counterfoil_shard::group::{Vote, VoteError};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::term::{LeaderTerm, Proposal, ReceivedVote};
use crate::{
    blocking::run_blocking,
    error::ServiceError,
    peer::{
        error::PeerError,
        link::LinkId,
        wire::{MemberRequest, PeerRequest, PeerResponse},
    },
};

/// How often a member is asked for its vote when there is no new batch.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// How often the minter looks for new links and announces its leadership.
const ANNOUNCEMENT_INTERVAL: Duration = Duration::from_millis(100);
/// If no batch follows within this delay, a member is sent the other members' cosignatures of the last.
const COSIGNATURE_SYNC_DELAY: Duration = Duration::from_millis(10);
const RETRY_DELAY: Duration = Duration::from_millis(50);
const RPC_TIMEOUT: Duration = Duration::from_secs(3);

impl LeaderTerm {
    /// Runs a replication task for each link to another member, and announces the minter to every replica.
    ///
    /// It never returns. Dropping it aborts the tasks.
    pub(super) async fn run_replication(self: &Arc<Self>) {
        let mut tasks = JoinSet::new();
        let mut links_with_task = HashSet::new();
        loop {
            while let Some(Ok(closed_link)) = tasks.try_join_next() {
                links_with_task.remove(&closed_link);
                self.remove_vote(closed_link);
            }
            for (member_index, member) in self.member.list_other_members() {
                for link in self.member.context.network.find_witness_links(&member.witness) {
                    let is_new_link = links_with_task.insert(link);
                    if is_new_link {
                        tasks.spawn(self.clone().replicate_on_link(link, member_index));
                    }
                }
            }
            self.announce_leadership();
            sleep(ANNOUNCEMENT_INTERVAL).await;
        }
    }

    /// Keeps one process up to date, and requests its vote even when there is no new batch. Returns `link` once the
    /// link has closed.
    async fn replicate_on_link(self: Arc<Self>, link: LinkId, member_index: usize) -> LinkId {
        let mut proposals = self.proposal.subscribe();
        // How many entries the process holds, if that is known.
        let mut peer_size = None;
        while self.member.context.network.is_link_open(link) {
            let Some(proposal) = proposals.borrow_and_update().clone() else {
                let _ = timeout(HEARTBEAT_INTERVAL, proposals.changed()).await;
                continue;
            };
            let head = proposal.signed_head.head;
            let idle_delay = match self.request_vote(link, member_index, proposal, peer_size).await {
                Ok(vote) => {
                    self.votes.send_modify(|votes| {
                        votes.insert(link, ReceivedVote { vote, head, received_at: Instant::now() });
                    });
                    let is_heartbeat = peer_size == Some(head.size);
                    peer_size = Some(head.size);
                    if is_heartbeat { HEARTBEAT_INTERVAL } else { COSIGNATURE_SYNC_DELAY }
                }
                // Send the missing entries at once, unless the last attempt to do so made no progress.
                Err(PeerError::Behind(size)) if peer_size != Some(size) => {
                    peer_size = Some(size);
                    continue;
                }
                Err(error) => {
                    if let PeerError::VoteRejected(VoteError::ProposerSuperseded(successor)) = error {
                        self.member.record_successor(successor);
                    }
                    self.remove_vote(link);
                    peer_size = None;
                    sleep(RETRY_DELAY).await;
                    continue;
                }
            };
            let _ = timeout(idle_delay, proposals.changed()).await;
        }
        link
    }

    fn remove_vote(&self, link: LinkId) {
        self.votes.send_modify(|votes| {
            votes.remove(&link);
        });
    }

    /// Sends `proposal` with the entries that a process holding `peer_size` entries lacks. Stores the process's
    /// cosignature, and returns its vote.
    async fn request_vote(
        &self,
        link: LinkId,
        member_index: usize,
        proposal: Proposal,
        peer_size: Option<u64>,
    ) -> Result<Vote, PeerError> {
        let Proposal { signed_head, batch } = proposal;
        let member = &self.member;
        let feed = member.get_feed()?.ok_or(PeerError::NotLeader)?;
        let cosignatures = feed.get_cosigned_head(signed_head.head.size);
        let chunk = match peer_size {
            Some(size) if size >= signed_head.head.size => None,
            Some(size) if batch.as_ref().is_none_or(|batch| batch.base.size != size) => {
                let context = member.context.clone();
                Some(run_blocking(move || context.store().export_chunk(&feed, size, signed_head)).await?)
            }
            _ => batch,
        };
        let request = MemberRequest::Cosign { proposer: member.get_unfrozen_vote()?, signed_head, chunk, cosignatures };
        let request = PeerRequest::Member(member.record_id(), request);
        let voter = &member.epoch().group[member_index];
        match member.context.network.call_peer(link, request, RPC_TIMEOUT).await? {
            PeerResponse::Voted(vote, cosignature)
                if vote.member_index == member_index && voter.witness.matches_signature(&cosignature) =>
            {
                let cosigned_head = CosignedHead { signed_head, cosignatures: vec![cosignature] };
                member.context.store().add_cosignatures(member.origin(), &cosigned_head)?;
                Ok(vote)
            }
            _ => Err(ServiceError::InvalidVote { member: voter.name.clone() }.into()),
        }
    }
}
