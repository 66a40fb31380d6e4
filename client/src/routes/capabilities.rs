//! Minting and redeeming capabilities.

use std::sync::Arc;

use counterfoil_api::{BatchItem, MintResponse, RedeemResponse, now};
use counterfoil_shard::{
    DEFAULT_PURPOSE, DEFAULT_SHARD,
    signer::{SignPayload, SignRequest},
};
use counterfoil_verify::{
    self as verify, Hash, Proof, SigningKey, VerifierKey,
    proof::ProofExtra,
    receipt,
    shard::{self, Capability, Redemption},
};
use reqwest::StatusCode;

use crate::{Client, Error, ProofMismatch, Result, batcher::shard::send_single_item, transport::Response};

const DEFAULT_TTL_SECONDS: u64 = 300;

/// The parameters of a mint request.
#[derive(Debug, Clone)]
pub struct MintOptions {
    /// The digest of the request that the capability will allow: the receipt id of its JSON.
    pub request: Hash,
    /// The shard that mints it.
    pub shard: String,
    /// The purpose in the signer's register.
    pub purpose: String,
    /// The key that can redeem it, if not the requester's.
    pub holder: Option<VerifierKey>,
    /// How long it stays valid.
    pub ttl_seconds: u64,
    /// Where it will be used, if the purpose requires a destination.
    pub destination: Option<String>,
}

impl MintOptions {
    /// The default shard and purpose, the requester as the holder, and five minutes of validity.
    pub fn new(request: Hash) -> Self {
        Self {
            request,
            shard: DEFAULT_SHARD.into(),
            purpose: DEFAULT_PURPOSE.into(),
            holder: None,
            ttl_seconds: DEFAULT_TTL_SECONDS,
            destination: None,
        }
    }

    /// Returns a mint request with the current time and a new nonce, signed with `key`.
    pub fn sign_request(&self, key: &SigningKey) -> SignRequest {
        let holder = self.holder.clone().unwrap_or_else(|| key.verifier().clone());
        let payload = SignPayload::Capability { request: self.request, holder, ttl_seconds: self.ttl_seconds };
        SignRequest::new(key, now(), [&self.shard, &self.purpose], self.destination.clone(), payload)
    }
}

/// Evidence, verified under a policy, that a capability was spent on a request. Only a client can construct it.
#[derive(Debug)]
pub struct Redeemed {
    id: Hash,
    request: Hash,
    proof: String,
    is_repeat: bool,
}

impl Redeemed {
    /// The id of the redemption's entry, which receipts can list in their `refs`.
    pub fn id(&self) -> Hash {
        self.id
    }

    /// The digest of the request that the capability was spent on.
    pub fn request(&self) -> Hash {
        self.request
    }

    /// The `.tlog-proof` of the redemption's entry.
    pub fn proof(&self) -> &str {
        &self.proof
    }

    /// Whether the replica reports that this attempt had succeeded before. The proof does not cover this.
    pub fn is_repeat(&self) -> bool {
        self.is_repeat
    }
}

/// A replica's claim that a capability was spent. The proof names the attempt, but has not been verified.
#[derive(Debug, Clone)]
pub struct UnverifiedRedemption {
    /// The id of the entry in the proof.
    pub id: Hash,
    /// The `.tlog-proof` of the redemption's entry.
    pub proof: String,
    /// Whether the replica reports that this attempt had succeeded before.
    pub is_repeat: bool,
}

impl Client {
    /// Mints a capability, and verifies it under the client's policy.
    ///
    /// The request is not repeated once it may have reached a replica. After a transient error, call this again: a
    /// capability whose response was lost expires unused.
    pub async fn mint(&self, key: &SigningKey, options: &MintOptions) -> Result<Capability> {
        let verifier = self.require_verifier()?;
        let capability = self.mint_unverified(key, options).await?;
        verifier.verify_shard_entry(capability.proof(), &capability.grant().record)?;
        Ok(capability)
    }

    /// Like [`Client::mint`], but needs no policy, and checks only that the grant matches the request.
    pub async fn mint_unverified(&self, key: &SigningKey, options: &MintOptions) -> Result<Capability> {
        let request = options.sign_request(key);
        let request_id = request.id();
        let response = self.send_shard_item(BatchItem::Mint(request)).await?;
        if response.status == StatusCode::ACCEPTED {
            return Err(Error::Held { trace: Arc::new(response.parse_json()?) });
        }
        let capability: Capability = response.parse_json::<MintResponse>()?.capability.parse()?;
        let grant = capability.grant();
        if grant.nonce != request_id || grant.request != options.request {
            return Err(ProofMismatch::Capability { request_id }.into());
        }
        Ok(capability)
    }

    /// Spends a capability on the request with digest `request`, and verifies the proof under the client's policy.
    ///
    /// `attempt` is 1 to 64 letters, digits, dots or dashes. Repeating an attempt returns its first result, so after a
    /// transient error call this again with the same `attempt` to learn the outcome. The client does that itself when
    /// a connection fails. When a replica responds with a transient error, it only tries the remaining URLs.
    pub async fn redeem(
        &self,
        key: &SigningKey,
        capability: &Capability,
        request: Hash,
        attempt: &str,
    ) -> Result<Redeemed> {
        let grant = capability.grant();
        self.redeem_at(&grant.shard, &Redemption::new(key, grant.clone(), request, attempt)).await
    }

    /// Like [`Client::redeem`], but fails unless the capability was minted by `shard`.
    pub async fn redeem_at(&self, shard: &str, redemption: &Redemption) -> Result<Redeemed> {
        let verifier = self.require_verifier()?;
        let RedeemResponse { proof, repeat } = self.send_redemption(shard, redemption).await?;
        let parsed_proof: Proof = proof.parse()?;
        let body = verifier.verify_shard_entry(&parsed_proof, &redemption.grant.record)?;
        let id = match_redemption_entry(body, shard, redemption)?;
        Ok(Redeemed { id, request: redemption.request, proof, is_repeat: repeat })
    }

    /// Like [`Client::redeem_at`], but needs no policy, and checks only that the proof's body names this attempt.
    ///
    /// A dishonest replica can forge the result, so verify the proof before acting on it.
    pub async fn redeem_unverified(&self, shard: &str, redemption: &Redemption) -> Result<UnverifiedRedemption> {
        let RedeemResponse { proof, repeat } = self.send_redemption(shard, redemption).await?;
        let parsed_proof: Proof = proof.parse()?;
        let (extra, _) = ProofExtra::parse_without_records(&parsed_proof)?;
        let id = match_redemption_entry(extra.body.ok_or(ProofMismatch::MissingBody)?, shard, redemption)?;
        Ok(UnverifiedRedemption { id, proof, is_repeat: repeat })
    }

    async fn send_redemption(&self, shard: &str, redemption: &Redemption) -> Result<RedeemResponse> {
        let item = BatchItem::Redeem { shard: Some(shard.into()), redemption: redemption.clone() };
        self.send_shard_item(item).await?.parse_json()
    }

    async fn send_shard_item(&self, item: BatchItem) -> Result<Response> {
        match &self.shard_batcher {
            Some(batcher) => batcher.submit(item)?.await,
            None => send_single_item(&self.transport, item).await,
        }
    }
}

/// Returns the id of the entry with `body`, if that entry records `redemption` at `shard`.
fn match_redemption_entry(body: &[u8], shard: &str, redemption: &Redemption) -> Result<Hash> {
    let is_this_attempt = shard::parse_subject(body) == Some(Hash::digest(redemption.to_signed_text()));
    // An honest replica refuses another shard's capability, but the caller must not depend on that.
    if !is_this_attempt || redemption.grant.shard != shard {
        return Err(ProofMismatch::Redemption { attempt: redemption.attempt.clone() }.into());
    }
    Ok(receipt::id(body).map_err(verify::Error::from)?)
}
