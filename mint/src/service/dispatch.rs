//! Passes each peer request to the member, the key store or the minter that handles it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use counterfoil_verify::{Hash, leaf::validate_name, roster::Member};
use futures_util::future::BoxFuture;

use super::{ShardService, membership::Membership};
use crate::{
    blocking::run_blocking,
    error::RequestError,
    keys::dkg::{DealtShare, MAX_HOLDERS},
    peer::{
        error::PeerError,
        link::LinkId,
        network::{PeerResult, RequestHandler},
        wire::{KeyRequest, PeerInfo, PeerRequest, PeerResponse},
    },
};

const DKG_SHARE_TIMEOUT: Duration = Duration::from_secs(5);

impl RequestHandler for ShardService {
    fn handle_peer_request(self: Arc<Self>, link: LinkId, request: PeerRequest) -> BoxFuture<'static, PeerResult> {
        Box::pin(async move {
            // Only active members of the cluster may send requests.
            let caller = self.context.network.get_link_member(link).ok_or(PeerError::NotLeader)?;
            match request {
                PeerRequest::GetInfo { epoch } => Ok(PeerResponse::Info(self.build_peer_info(&caller, epoch))),
                PeerRequest::Member(record_id, request) => {
                    let Membership { member, active_term } =
                        self.memberships.get(&record_id).ok_or(PeerError::NotLeader)?;
                    member.handle_request(link, request, active_term.drain_outbox()).await
                }
                PeerRequest::Key(request) => self.handle_key_request(&caller, request).await,
                PeerRequest::Forward { epoch, json, timeout_ms } => {
                    let response =
                        self.handle_forwarded_request(&epoch, &json, Duration::from_millis(timeout_ms)).await?;
                    Ok(PeerResponse::Forwarded(response))
                }
            }
        })
    }
}

impl ShardService {
    fn build_peer_info(&self, caller: &Member, record_id: Option<Hash>) -> PeerInfo {
        let membership = record_id.and_then(|record_id| self.memberships.get(&record_id));
        PeerInfo {
            boot_id: self.context.boot_id,
            has_etcd: self.context.etcd.is_some(),
            can_vote: membership.is_some_and(|membership| membership.member.get_vote().is_ok()),
            link_count: self.context.network.find_links_by_key(caller.keys.replica.public_bytes()).len(),
        }
    }

    async fn handle_key_request(&self, caller: &Member, request: KeyRequest) -> PeerResult {
        let key_store = self.context.key_store.clone();
        match request {
            KeyRequest::CreateKey { shard, custody } => {
                validate_name(&shard)?;
                Ok(PeerResponse::PublicKey(key_store.create_feed_key(shard, &custody).await?))
            }
            KeyRequest::FetchKey { shard, public_key } => {
                let current = self.context.get_current_epoch(&shard)?;
                let caller_index = current.epoch().find_member_index(&caller.keys.witness);
                if !caller_index.is_some_and(|index| current.epoch().group[index].can_mint) {
                    return Err(RequestError::UnauthorizedKeyFetch { caller: caller.name().into(), shard }.into());
                }
                let secret_text = run_blocking(move || key_store.files.export_key(&shard, &public_key)).await?;
                Ok(PeerResponse::SecretKey(secret_text))
            }
            KeyRequest::DkgBegin { session, group, threshold } => {
                if group.len() > MAX_HOLDERS {
                    return Err(PeerError::NotLeader);
                }
                let witness = self.context.replica.witness_key();
                let member_index = group.iter().position(|holder| *holder == witness).ok_or(PeerError::NotLeader)?;
                let package = key_store.dkg_sessions.begin_session(session, group, member_index, threshold)?;
                Ok(PeerResponse::FrostPackage(package))
            }
            KeyRequest::DkgDeal { session, packages } => self.deal_dkg_shares(session, packages).await,
            KeyRequest::DkgShare { session, transcript, share } => {
                key_store.dkg_sessions.add_share(session, &caller.keys.witness, transcript, &share)?;
                Ok(PeerResponse::Done)
            }
            KeyRequest::DkgFinish { session } => {
                let key_share = key_store.dkg_sessions.finish_session(session)?;
                Ok(PeerResponse::PublicKey(run_blocking(move || key_share.save(&key_store.files)).await?))
            }
        }
    }

    /// Sends each other holder its secret share directly, so that the coordinator never sees one.
    async fn deal_dkg_shares(&self, session: Hash, packages: BTreeMap<usize, Bytes>) -> PeerResult {
        let network = &self.context.network;
        let dealt_shares = self.context.key_store.dkg_sessions.deal_shares(session, packages)?;
        for DealtShare { recipient, transcript, share } in dealt_shares {
            let link = network.find_witness_links(&recipient).pop().ok_or(PeerError::Timeout)?;
            let request = PeerRequest::Key(KeyRequest::DkgShare { session, transcript, share });
            network.call_peer(link, request, DKG_SHARE_TIMEOUT).await?;
        }
        Ok(PeerResponse::Done)
    }
}
