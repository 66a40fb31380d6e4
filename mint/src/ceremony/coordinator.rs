//! Calls a group on behalf of a ceremony, and freezes it under a ballot (phase 1 of Paxos).

use std::{sync::Arc, time::Duration};

use counterfoil_shard::{
    ShardErrorKind,
    group::{self, FreezeReport, VoteError},
};
use counterfoil_verify::{Head, VerifierKey, record::Record, roster::EpochFeed, shard::Ballot};
use tokio::sync::OwnedMutexGuard;

use super::group::list_witness_keys;
use crate::{
    context::ShardContext,
    error::ServiceError,
    peer::{
        error::PeerError,
        link::{LOCAL_LINK, LinkId},
        network::{PeerResult, RequestHandler, WitnessReply},
        wire::{MemberRequest, PeerRequest, PeerResponse},
    },
};

const RPC_TIMEOUT: Duration = Duration::from_secs(3);
/// The most ballots that a freeze tries, and the most freezes that an activation tries.
pub const MAX_ATTEMPTS: u32 = 8;
const MIN_BACKOFF_MS: u64 = 10;
const MAX_BACKOFF_MS_PER_ATTEMPT: u64 = 40;

/// The result of a freeze.
pub struct FreezeOutcome {
    pub ballot: Ballot,
    pub reports: Vec<FreezeReport<Head, Record>>,
    pub has_majority: bool,
    /// The member index of a minter whose last batch did not become final in time.
    pub undrained_minter_index: Option<usize>,
}

/// Runs one step of a ceremony. A process has at most one at a time.
pub struct Coordinator {
    pub(super) context: Arc<ShardContext>,
    /// Handles the requests that the coordinator sends to its own process.
    local_handler: Arc<dyn RequestHandler>,
    /// The highest round that this process has used or seen. Holding its lock excludes other coordinators.
    round: OwnedMutexGuard<u64>,
}

impl Coordinator {
    pub fn new(
        context: Arc<ShardContext>,
        local_handler: Arc<dyn RequestHandler>,
        round: OwnedMutexGuard<u64>,
    ) -> Self {
        Self { context, local_handler, round }
    }

    /// Sends `request` on `link`, which may be [`LOCAL_LINK`]. `timeout` applies only to other processes.
    pub(super) async fn call_peer(&self, link: LinkId, request: PeerRequest, timeout: Duration) -> PeerResult {
        match link {
            LOCAL_LINK => self.local_handler.clone().handle_peer_request(link, request).await,
            _ => self.context.network.call_peer(link, request, timeout).await,
        }
    }

    /// Sends `request` concurrently to every process that cosigns with one of `witnesses`, including this one.
    pub(super) async fn call_witnesses(
        &self,
        witnesses: &[VerifierKey],
        request: PeerRequest,
        timeout: Duration,
    ) -> Vec<WitnessReply> {
        self.context.network.call_witnesses(witnesses, |link| self.call_peer(link, request.clone(), timeout)).await
    }

    /// Sends `request` to the group of `epoch_feed`, and returns the successful responses with their member indexes.
    ///
    /// A member that has seen a higher ballot raises `round`. One that finds the request unauthorized fails the call.
    pub(super) async fn call_group(
        &mut self,
        epoch_feed: &EpochFeed,
        request: MemberRequest,
    ) -> Result<Vec<(usize, PeerResponse)>, ServiceError> {
        let witnesses = list_witness_keys(epoch_feed.epoch());
        let request = PeerRequest::Member(epoch_feed.record.id(), request);
        let mut responses = Vec::new();
        for reply in self.call_witnesses(&witnesses, request, RPC_TIMEOUT).await {
            match reply.result {
                Ok(response) => responses.push((reply.index, response)),
                Err(PeerError::VoteRejected(VoteError::HigherBallot(ballot))) => {
                    *self.round = ballot.round.max(*self.round);
                }
                Err(PeerError::Rejected(error)) if error.kind() == ShardErrorKind::Forbidden => return Err(error),
                Err(_) => {}
            }
        }
        Ok(responses)
    }

    /// Freezes the group of `epoch_feed` under a new ballot. Without a majority it tries once more, and then again for
    /// as long as another coordinator's round is higher, up to [`MAX_ATTEMPTS`] times.
    pub(super) async fn freeze_group(
        &mut self,
        epoch_feed: &EpochFeed,
        authority: &Record,
    ) -> Result<FreezeOutcome, ServiceError> {
        let mut undrained_minter_index = None;
        let mut attempt = 1;
        loop {
            *self.round = self.round.saturating_add(1);
            let ballot = Ballot { round: *self.round, boot_id: self.context.boot_id };
            let request = MemberRequest::Freeze { authority: authority.clone(), ballot };
            // The minter is frozen first, so that the others can still make its last batch final.
            if let Some(member_index) = self.freeze_minter(epoch_feed, request.clone()).await {
                undrained_minter_index = Some(member_index);
            }
            let mut reports = Vec::new();
            for (member_index, response) in self.call_group(epoch_feed, request).await? {
                if let PeerResponse::Frozen { report, .. } = response
                    && report.vote.member_index == member_index
                {
                    reports.push(report);
                }
            }
            let has_majority =
                group::is_majority(epoch_feed.epoch().group.len(), reports.iter().map(|report| &report.vote));
            let saw_higher_round = *self.round != ballot.round;
            let should_retry = !has_majority && (attempt == 1 || saw_higher_round);
            if !should_retry || attempt == MAX_ATTEMPTS {
                return Ok(FreezeOutcome { ballot, reports, has_majority, undrained_minter_index });
            }
            sleep_with_jitter(attempt).await;
            attempt += 1;
        }
    }

    /// Sends the freeze `request` to the minter, if there is one. Returns its member index if its outbox did not drain.
    async fn freeze_minter(&self, epoch_feed: &EpochFeed, request: MemberRequest) -> Option<usize> {
        let record_id = epoch_feed.record.id();
        let link = self.context.network.find_minter_link(&record_id)?;
        match self.call_peer(link, PeerRequest::Member(record_id, request), RPC_TIMEOUT).await {
            Ok(PeerResponse::Frozen { report, has_undrained_outbox: true }) => Some(report.vote.member_index),
            _ => None,
        }
    }
}

/// Waits for a random time that grows with `attempt`, so that two coordinators stop preempting each other.
pub async fn sleep_with_jitter(attempt: u32) {
    let delay_ms = rand::random_range(MIN_BACKOFF_MS..=MAX_BACKOFF_MS_PER_ATTEMPT * u64::from(attempt));
    tokio::time::sleep(Duration::from_millis(delay_ms)).await;
}
