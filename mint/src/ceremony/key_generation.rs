//! Has the new group create the key of its epoch's feed.

use std::{collections::BTreeMap, time::Duration};

use counterfoil_verify::{
    Hash, VerifierKey,
    shard::{Custody, Epoch},
};

use super::{
    coordinator::Coordinator,
    group::{OnlineWitnesses, list_witness_keys},
};
use crate::{
    error::{KeyError, ServiceError},
    peer::{
        error::PeerError,
        wire::{KeyRequest, PeerRequest, PeerResponse},
    },
};

const CREATE_KEY_TIMEOUT: Duration = Duration::from_secs(6);
const DKG_PART_TIMEOUT: Duration = Duration::from_secs(5);

impl Coordinator {
    /// Returns the public key for `epoch`, which is normally new.
    ///
    /// Generating a threshold key needs every holder. So if one is down, and the holders and the threshold are
    /// unchanged, the key of `previous` is kept.
    pub(super) async fn create_feed_key(
        &self,
        epoch: &Epoch,
        previous: Option<&Epoch>,
        online_witnesses: &OnlineWitnesses,
    ) -> Result<VerifierKey, ServiceError> {
        if epoch.custody != Custody::Frost {
            return self.create_single_key(epoch, online_witnesses).await;
        }
        let holders = list_witness_keys(epoch);
        let is_holder_down = epoch.group.iter().any(|member| member.boot_id.is_none());
        if is_holder_down
            && let Some(previous) = previous
            && list_witness_keys(previous) == holders
            && previous.thresholds.m_code == epoch.thresholds.m_code
        {
            return Ok(previous.key.clone());
        }
        self.generate_threshold_key(&holders, epoch.thresholds.m_code).await
    }

    /// Has the first minter that is up create the key.
    async fn create_single_key(
        &self,
        epoch: &Epoch,
        online_witnesses: &OnlineWitnesses,
    ) -> Result<VerifierKey, ServiceError> {
        let mut minters = epoch.group.iter().filter(|member| member.can_mint);
        let link =
            minters.find_map(|minter| online_witnesses.get(&minter.witness)).ok_or(ServiceError::NoResponse)?.link;
        let request = KeyRequest::CreateKey { shard: epoch.shard.clone(), custody: epoch.custody.clone() };
        match self.call_peer(link, PeerRequest::Key(request), CREATE_KEY_TIMEOUT).await {
            Ok(PeerResponse::PublicKey(key)) => Ok(key),
            Ok(_) => Err(ServiceError::NoResponse),
            Err(error) => Err(error.into_service_error()),
        }
    }

    /// Runs distributed key generation among `holders`, for a key with which any `threshold` of them can sign.
    async fn generate_threshold_key(
        &self,
        holders: &[VerifierKey],
        threshold: u16,
    ) -> Result<VerifierKey, ServiceError> {
        let session = Hash(rand::random());
        let begin = KeyRequest::DkgBegin { session, group: holders.into(), threshold };
        let mut packages = BTreeMap::new();
        for (member_index, response) in self.call_all_holders(holders, begin).await? {
            if let PeerResponse::FrostPackage(package) = response {
                packages.insert(member_index, package);
            }
        }
        self.call_all_holders(holders, KeyRequest::DkgDeal { session, packages }).await?;

        let mut keys = Vec::new();
        for response in self.call_all_holders(holders, KeyRequest::DkgFinish { session }).await?.into_values() {
            let PeerResponse::PublicKey(key) = response else { return Err(KeyError::DkgKeyMismatch.into()) };
            keys.push(key);
        }
        keys.dedup();
        let [key] = keys.try_into().map_err(|_| KeyError::DkgKeyMismatch)?;
        Ok(key)
    }

    /// Returns each holder's response by member index. It fails unless every holder succeeds.
    async fn call_all_holders(
        &self,
        holders: &[VerifierKey],
        request: KeyRequest,
    ) -> Result<BTreeMap<usize, PeerResponse>, ServiceError> {
        let mut responses = BTreeMap::new();
        for reply in self.call_witnesses(holders, PeerRequest::Key(request), DKG_PART_TIMEOUT).await {
            responses.insert(reply.index, reply.result.map_err(PeerError::into_service_error)?);
        }
        if responses.len() != holders.len() {
            return Err(
                KeyError::DkgHolderMissing { responded_count: responses.len(), holder_count: holders.len() }.into()
            );
        }
        Ok(responses)
    }
}
