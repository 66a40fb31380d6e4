//! Handles the requests that a member receives from its group and from a ceremony's coordinator.

use std::sync::Arc;

use counterfoil_log::{Chunk, CosignedHead, SignedHead};
use counterfoil_shard::group::{Incarnation, Vote, VoteError};
use counterfoil_verify::{
    record::{Change, Record},
    shard::{Ballot, DirectiveAction},
};

use super::{GroupMember, replay::UnsignedBatch};
use crate::{
    blocking::run_blocking,
    error::RequestError,
    peer::{
        error::PeerError,
        link::LinkId,
        network::PeerResult,
        wire::{MemberRequest, PeerResponse},
    },
};

/// Returns the record that members sign to endorse the epoch record `record` under `ballot`.
pub fn build_activation_record(record: &Record, ballot: Ballot) -> Record {
    Record::new(record.time(), Change::Activate { epoch: record.id(), ballot })
}

impl GroupMember {
    /// Handles a request that arrived on `link`.
    ///
    /// `drain_outbox` is awaited only for a freeze, after it is authorized and before it is promised. If this process
    /// is the minter, the future must stop it accepting requests. It returns false if a batch is still not final.
    pub async fn handle_request(
        self: Arc<Self>,
        link: LinkId,
        request: MemberRequest,
        drain_outbox: impl Future<Output = bool>,
    ) -> PeerResult {
        let mut has_undrained_outbox = false;
        if let MemberRequest::Freeze { authority, .. } = &request {
            if !self.is_freeze_authorized(authority) {
                return Err(RequestError::UnauthorizedFreeze.into());
            }
            has_undrained_outbox = !drain_outbox.await;
        }
        let caller = self.context.network.get_link_member(link);
        let caller_index = caller.and_then(|caller| self.epoch().find_member_index(&caller.keys.witness));
        run_blocking(move || self.dispatch_request(link, caller_index, request, has_undrained_outbox)).await
    }

    /// `caller_index` is the caller's index in the group, if it is a member.
    fn dispatch_request(
        &self,
        link: LinkId,
        caller_index: Option<usize>,
        request: MemberRequest,
        has_undrained_outbox: bool,
    ) -> PeerResult {
        let can_caller_mint = caller_index.is_some_and(|index| self.epoch().group[index].can_mint);
        let request_name: &'static str = (&request).into();
        match (request, caller_index) {
            (MemberRequest::CatchUp(incarnation), Some(index)) => self.handle_catch_up(index, incarnation),
            (MemberRequest::Cosign { proposer, signed_head, chunk, cosignatures }, Some(index))
                if can_caller_mint && proposer.member_index == index =>
            {
                self.handle_cosign(link, &proposer, signed_head, chunk.as_ref(), cosignatures.as_ref())
            }
            (MemberRequest::Freeze { ballot, .. }, _) => {
                let state_store = &self.context.state_store;
                let report = self.voter.lock().update_durably(state_store, |state| state.freeze(ballot))?;
                Ok(PeerResponse::Frozen { report, has_undrained_outbox })
            }
            (MemberRequest::Endorse { record, ballot }, _) if self.is_successor_record(&record) => {
                self.handle_endorse(record, ballot)
            }
            (MemberRequest::CommitNonces, _) if can_caller_mint => self.handle_commit_nonces(link),
            (MemberRequest::SignShare { base, frames, package }, _) if can_caller_mint => {
                self.handle_sign_share(link, base, &frames, &package)
            }
            _ => {
                let shard = self.epoch().shard.clone();
                Err(RequestError::UnauthorizedPeer { request_name, shard, epoch: self.epoch().epoch }.into())
            }
        }
    }

    fn handle_catch_up(&self, caller_index: usize, incarnation: Incarnation) -> PeerResult {
        let mut promises = self.voter.lock().update_durably(&self.context.state_store, |state| {
            Ok(state.record_incarnation(caller_index, incarnation))
        })?;
        // Add the heads that are stored but not cosigned. A minter that wrote without them would fork the feed.
        promises.heads.extend(self.context.store().list_branches(self.origin()).iter().map(|feed| feed.head()));
        Ok(PeerResponse::Promises(promises))
    }

    /// Stores `chunk`, replays it, votes, and cosigns, in that order.
    fn handle_cosign(
        &self,
        link: LinkId,
        proposer: &Vote,
        proposed: SignedHead,
        chunk: Option<&Chunk>,
        cosignatures: Option<&CosignedHead>,
    ) -> PeerResult {
        let store = self.context.store();
        if let Some(chunk) = chunk.filter(|chunk| chunk.origin == self.origin()) {
            let sender = self.context.network.get_link_member(link).ok_or(PeerError::NotLeader)?;
            store.import_chunk(chunk, &sender.keys.replica)?;
        }
        let feed = self.get_feed()?.ok_or(PeerError::Behind(0))?;
        let stored = feed.signed_head().ok_or(PeerError::Behind(0))?;
        if stored.head.size < proposed.head.size {
            return Err(PeerError::Behind(stored.head.size));
        }
        if stored.head != proposed.head {
            return Err(PeerError::VoteRejected(VoteError::DivergentHistory));
        }
        self.replay_feed(UnsignedBatch::Keep)?;
        if let Some(cosignatures) = cosignatures {
            store.add_cosignatures(self.origin(), cosignatures)?;
        }
        let (vote, cosignature) = self.cosign_head(proposer, &feed, stored)?;
        Ok(PeerResponse::Voted(vote, cosignature))
    }

    /// Syncs the endorsement, and only then signs it.
    fn handle_endorse(&self, record: Record, ballot: Ballot) -> PeerResult {
        let activation = build_activation_record(&record, ballot);
        let state_store = &self.context.state_store;
        let vote = self.voter.lock().update_durably(state_store, |state| state.endorse_record(ballot, record))?;
        Ok(PeerResponse::Voted(vote, self.context.replica.cosign_text(&activation.note().text)))
    }

    /// Returns true if `record` is the record of an epoch that follows this one, signed by two owners.
    fn is_successor_record(&self, record: &Record) -> bool {
        let Some(next_epoch) = record.epoch() else { return false };
        next_epoch.previous == Some(self.record_id())
            && next_epoch.is_successor_of(self.epoch())
            && self.context.store().metadata().roster.validate_record(record).is_ok()
    }

    /// Returns true if `authority` is a current owner's directive to freeze this epoch, or a successor record that
    /// the current owners authorize.
    fn is_freeze_authorized(&self, authority: &Record) -> bool {
        let metadata = self.context.store().metadata();
        match authority.change() {
            Change::Directive { action: DirectiveAction::Freeze { epoch: record_id }, .. } => {
                *record_id == self.record_id() && authority.is_signed_by_any(metadata.roster.policy().owners())
            }
            _ => {
                self.is_successor_record(authority)
                    && metadata.roster.get_owner_record().is_ok_and(|owners| owners.authorizes_command(authority))
            }
        }
    }
}
