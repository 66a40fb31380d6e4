//! Signs the checkpoints of an epoch's feed, with one key or with the shares of several FROST key holders.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use counterfoil_verify::{
    Head,
    shard::{Custody, Epoch},
};
use frost_ed25519::{SigningPackage, round1::SigningCommitments, round2::SignatureShare};
use futures_util::future::join_all;

use super::term::LeaderTerm;
use crate::{
    error::{KeyError, ServiceError},
    keys::{
        BackendKey, KeyStore,
        frost::{KeyShare, to_identifier},
    },
    member::GroupMember,
    peer::{
        error::PeerError,
        link::LinkId,
        network::PeerResult,
        wire::{MemberRequest, PeerRequest, PeerResponse},
    },
};

const HOLDER_RPC_TIMEOUT: Duration = Duration::from_millis(600);
/// No new attempt at a threshold signature starts after this long.
const THRESHOLD_SIGNING_TIMEOUT: Duration = Duration::from_millis(1400);
/// A failed attempt is repeated after this delay, or sooner if a vote changes.
const RETRY_DELAY: Duration = Duration::from_millis(20);

/// The key of an epoch's feed.
pub enum FeedSigner {
    Single(Arc<dyn BackendKey>),
    Threshold(SigningCoordinator),
}

impl FeedSigner {
    /// Opens the key of `epoch`, or this replica's share of it. It may block.
    pub fn open(key_store: &KeyStore, epoch: &Epoch) -> Result<Self, ServiceError> {
        match &epoch.custody {
            Custody::Frost => Ok(Self::Threshold(SigningCoordinator {
                key_share: KeyShare::load(&key_store.files, &epoch.key)?,
                next_commitments: HashMap::new(),
                last_failed_link: None,
            })),
            custody => key_store.open_feed_key(&epoch.shard, custody, &epoch.key).map(Self::Single),
        }
    }

    /// Signs the checkpoint of `head`, to which the batch in `frames` leads from `base`. It may block.
    pub async fn sign_head(
        &mut self,
        term: &LeaderTerm,
        base: Head,
        head: Head,
        frames: &Bytes,
    ) -> Result<Vec<u8>, PeerError> {
        let checkpoint_text = head.to_checkpoint_text(term.member.origin());
        match self {
            Self::Single(key) => Ok(term.member.context.key_store.sign_message(&**key, checkpoint_text.as_bytes())?),
            Self::Threshold(coordinator) => coordinator.sign_with_retries(term, base, &checkpoint_text, frames).await,
        }
    }
}

/// Collects the shares of a threshold signature, one of which is the minter's own.
pub struct SigningCoordinator {
    key_share: Arc<KeyShare>,
    /// Each holder sends its next nonce commitment with its share, so that a batch takes one round trip.
    next_commitments: HashMap<LinkId, SigningCommitments>,
    /// The holder that failed most recently, which is chosen last.
    last_failed_link: Option<LinkId>,
}

impl SigningCoordinator {
    async fn sign_with_retries(
        &mut self,
        term: &LeaderTerm,
        base: Head,
        checkpoint_text: &str,
        frames: &Bytes,
    ) -> Result<Vec<u8>, PeerError> {
        let deadline = Instant::now() + THRESHOLD_SIGNING_TIMEOUT;
        let mut votes = term.votes.subscribe();
        loop {
            match self.try_sign(term, base, checkpoint_text, frames).await {
                Err(_) if Instant::now() < deadline => {}
                Err(PeerError::NotLeader) => {
                    return Err(KeyError::TooFewHolders { threshold: self.key_share.threshold() }.into());
                }
                result => return result,
            }
            let _ = tokio::time::timeout(RETRY_DELAY, votes.changed()).await;
        }
    }

    async fn try_sign(
        &mut self,
        term: &LeaderTerm,
        base: Head,
        checkpoint_text: &str,
        frames: &Bytes,
    ) -> Result<Vec<u8>, PeerError> {
        let member = &*term.member;
        let holders = self.choose_holders(term, base).ok_or(PeerError::NotLeader)?;
        let own_identifier = to_identifier(member.member_index);
        let (own_nonces, own_commitment) = self.key_share.commit_nonces();
        let mut commitments = BTreeMap::from([(own_identifier, own_commitment)]);
        for (member_index, link) in &holders {
            commitments.insert(to_identifier(*member_index), self.take_commitment(member, *link).await?);
        }

        let package = SigningPackage::new(commitments, checkpoint_text.as_bytes());
        let encoded_package = package.serialize().map_err(KeyError::Frost)?.into();
        let request = MemberRequest::SignShare { base, frames: frames.clone(), package: encoded_package };
        let calls = join_all(holders.values().map(|link| call_holder(member, *link, request.clone())));
        // The minter computes its own share after the requests are sent, while the holders compute theirs.
        let (results, own_share) = tokio::join!(calls, async { own_nonces.sign_package(&package) });

        let mut shares = BTreeMap::from([(own_identifier, own_share?)]);
        for ((member_index, link), result) in holders.into_iter().zip(results) {
            match result.and_then(decode_share_response) {
                Ok((share, next_commitment)) => {
                    shares.insert(to_identifier(member_index), share);
                    self.next_commitments.insert(link, next_commitment);
                }
                Err(error) => {
                    self.last_failed_link = Some(link);
                    return Err(error);
                }
            }
        }
        Ok(self.key_share.aggregate_shares(&package, &shares)?)
    }

    /// Chooses enough other holders among those that have voted for `base`, and returns their links by member index.
    fn choose_holders(&self, term: &LeaderTerm, base: Head) -> Option<BTreeMap<usize, LinkId>> {
        let network = &term.member.context.network;
        let votes = term.votes.borrow();
        let has_base = |link: &LinkId| base.size == 0 || votes.get(link).is_some_and(|received| received.head == base);
        let mut candidates = Vec::new();
        for (member_index, member) in term.member.list_other_members() {
            if let Some(link) = network.find_witness_links(&member.witness).into_iter().find(has_base) {
                candidates.push((member_index, link));
            }
        }
        candidates.sort_by_key(|(_, link)| Some(*link) == self.last_failed_link);
        let needed_count = usize::from(self.key_share.threshold()) - 1;
        Some(candidates.get(..needed_count)?.iter().copied().collect())
    }

    /// Returns the unused nonce commitment of the holder on `link`, and requests one if there is none.
    async fn take_commitment(&mut self, member: &GroupMember, link: LinkId) -> Result<SigningCommitments, PeerError> {
        if let Some(commitment) = self.next_commitments.remove(&link) {
            return Ok(commitment);
        }
        match call_holder(member, link, MemberRequest::CommitNonces).await {
            Ok(PeerResponse::FrostPackage(bytes)) => {
                Ok(SigningCommitments::deserialize(&bytes).map_err(KeyError::Frost)?)
            }
            Ok(_) => Err(PeerError::Timeout),
            Err(error) => {
                self.last_failed_link = Some(link);
                Err(error)
            }
        }
    }
}

async fn call_holder(member: &GroupMember, link: LinkId, request: MemberRequest) -> PeerResult {
    member.context.network.call_peer(link, PeerRequest::Member(member.record_id(), request), HOLDER_RPC_TIMEOUT).await
}

/// Returns a holder's signature share, and its commitment for the next.
fn decode_share_response(response: PeerResponse) -> Result<(SignatureShare, SigningCommitments), PeerError> {
    let PeerResponse::SignatureShare(share, next_commitment) = response else { return Err(PeerError::Timeout) };
    let share = SignatureShare::deserialize(&share).map_err(KeyError::Frost)?;
    let next_commitment = SigningCommitments::deserialize(&next_commitment).map_err(KeyError::Frost)?;
    Ok((share, next_commitment))
}
