//! Routes a client's request from any replica to the minter of its shard.

use std::time::{Duration, Instant};

use counterfoil_api::RedeemResponse;
use counterfoil_shard::{
    ShardErrorKind,
    ledger::{build_redemption_message, check_binding},
};
use counterfoil_verify::{
    Hash,
    roster::EpochFeed,
    shard::{Redemption, derive_epoch_origin},
};
use tokio::time::{sleep, sleep_until};

use super::ShardService;
use crate::{
    blocking::run_blocking,
    error::{RequestError, ServiceError},
    history::find_redemption_proof,
    peer::{
        error::PeerError,
        link::{LOCAL_LINK, LinkId},
        request::{ResponseStatus, ShardRequest, ShardResponse},
        wire::{PeerRequest, PeerResponse},
    },
};

/// How long a request waits for a majority. It leaves time to log the refusal within two seconds.
const MAJORITY_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long a forwarded request waits for a minter that still has its majority, such as one that waits for a key store.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(15);
/// How long after the deadline the minter's own refusal may take to arrive.
const FORWARD_GRACE_PERIOD: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

impl ShardService {
    /// Sends `request` to the minter of `shard`, in this process or another, and returns its response.
    ///
    /// A redemption attempt that has already succeeded gets its first proof again, even if there is no minter.
    pub async fn route_request(&self, shard: &str, request: &ShardRequest) -> Result<ShardResponse, ServiceError> {
        let ShardRequest::Redeem(redemption) = request else { return self.send_with_retries(shard, request).await };
        if redemption.grant.shard != shard {
            let minting_shard = redemption.grant.shard.clone();
            return Err(RequestError::WrongShard { minting_shard, requested_shard: shard.into() }.into());
        }
        match self.send_with_retries(shard, request).await {
            Ok(response) => Ok(response),
            Err(error) => self.find_previous_redemption(redemption, error).await,
        }
    }

    /// Repeats `request` for at most [`MAJORITY_TIMEOUT`], but only after attempts that are known to have had no effect.
    async fn send_with_retries(&self, shard: &str, request: &ShardRequest) -> Result<ShardResponse, ServiceError> {
        let deadline = Instant::now() + MAJORITY_TIMEOUT;
        loop {
            let epoch_feed = self.context.get_current_epoch(shard)?;
            let can_retry = Instant::now() < deadline;
            // The record of the capability's epoch may be on its way to this replica.
            let names_later_epoch = matches!(request, ShardRequest::Redeem(redemption) if redemption.grant.epoch > epoch_feed.epoch().epoch);
            match self.send_to_minter(&epoch_feed, request, deadline).await {
                Ok(response) => return Ok(response),
                Err(PeerError::Rejected(error)) => {
                    if !(can_retry && names_later_epoch && error.kind() == ShardErrorKind::StaleEpoch) {
                        return Err(error);
                    }
                }
                Err(PeerError::NotLeader) => {
                    if self.context.network.get_route(&epoch_feed.record.id()).is_frozen(Instant::now()) {
                        return Err(ServiceError::Frozen);
                    }
                    if !can_retry {
                        return Err(ServiceError::NoMajority);
                    }
                }
                Err(_) => return Err(ServiceError::NoMajority),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn send_to_minter(
        &self,
        epoch_feed: &EpochFeed,
        request: &ShardRequest,
        deadline: Instant,
    ) -> Result<ShardResponse, PeerError> {
        if let ShardRequest::Redeem(redemption) = request {
            check_binding(epoch_feed, redemption)?;
        }
        let record_id = epoch_feed.record.id();
        match self.context.network.find_minter_link(&record_id) {
            None => Err(PeerError::NotLeader),
            Some(LOCAL_LINK) => self.handle_as_minter(&record_id, request, deadline).await,
            Some(link) => self.forward_request(link, record_id, request, deadline).await,
        }
    }

    /// Sends `request` to the minter on `link`. After `deadline`, it waits only while that minter keeps announcing itself.
    async fn forward_request(
        &self,
        link: LinkId,
        record_id: Hash,
        request: &ShardRequest,
        deadline: Instant,
    ) -> Result<ShardResponse, PeerError> {
        let network = &self.context.network;
        let json = serde_json::to_vec(request).expect("a request is plain data").into();
        let timeout_ms = deadline.saturating_duration_since(Instant::now()).as_millis() as u64;
        let response =
            network.call_peer(link, PeerRequest::Forward { epoch: record_id, json, timeout_ms }, FORWARD_TIMEOUT);
        let minter_lost = async {
            sleep_until((deadline + FORWARD_GRACE_PERIOD).into()).await;
            while network.find_minter_link(&record_id) == Some(link) {
                sleep(POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            response = response => match response? {
                PeerResponse::Forwarded(response) => Ok(response),
                _ => Err(PeerError::Timeout),
            },
            () = minter_lost => Err(PeerError::Timeout),
        }
    }

    /// Handles the JSON of a [`ShardRequest`] that another replica forwarded.
    pub(super) async fn handle_forwarded_request(
        &self,
        record_id: &Hash,
        json: &[u8],
        timeout: Duration,
    ) -> Result<ShardResponse, PeerError> {
        let request = serde_json::from_slice(json)
            .map_err(|source| ServiceError::InvalidJson { subject: "the forwarded request", source })?;
        let deadline = Instant::now() + timeout.min(MAJORITY_TIMEOUT);
        match (self.handle_as_minter(record_id, &request, deadline).await, &request) {
            // The forwarding replica may not hold the entry of an earlier success yet.
            (Err(PeerError::Rejected(error)), ShardRequest::Redeem(redemption)) => {
                Ok(self.find_previous_redemption(redemption, error).await?)
            }
            (result, _) => result,
        }
    }

    /// Fails with [`PeerError::NotLeader`] unless this process is the epoch's minter and has a majority.
    async fn handle_as_minter(
        &self,
        record_id: &Hash,
        request: &ShardRequest,
        deadline: Instant,
    ) -> Result<ShardResponse, PeerError> {
        let term = self.memberships.get(record_id).and_then(|membership| membership.active_term.get());
        let term = term.filter(|term| term.has_majority()).ok_or(PeerError::NotLeader)?;
        Ok(term.handle_request(request, deadline).await?)
    }

    /// Returns the proof of an earlier success of the same attempt, or else `error`, with which it has just failed.
    async fn find_previous_redemption(
        &self,
        redemption: &Redemption,
        error: ServiceError,
    ) -> Result<ShardResponse, ServiceError> {
        let cannot_have_succeeded = matches!(
            error.kind(),
            ShardErrorKind::OtherHolder | ShardErrorKind::OtherRequest | ShardErrorKind::WrongShard
        );
        // A lookup would add to an overload.
        if cannot_have_succeeded || error.kind() == ShardErrorKind::Overloaded {
            return Err(error);
        }
        let context = self.context.clone();
        let origin = derive_epoch_origin(&redemption.grant.shard, &redemption.grant.record);
        let signed_redemption = build_redemption_message(redemption);
        match run_blocking(move || find_redemption_proof(context.store(), &origin, &signed_redemption)).await? {
            Some(proof) => Ok(ShardResponse::new(ResponseStatus::Ok, &RedeemResponse { proof, repeat: true })),
            None => Err(error),
        }
    }
}
