//! Capabilities, and the statement that a holder signs to redeem one.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Hash, Proof, Result, SigningKey, VerifiedReceipt, VerifierKey,
    error::ParseError,
    fencing::{EpochNumber, FencingToken},
    kind::{MINT_KIND, REDEMPTION_KIND},
    leaf::Time,
    proof::ProofExtra,
    receipt, text,
};

/// The values that a capability is bound to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Grant {
    /// The only shard at which the capability can be redeemed.
    #[cfg_attr(feature = "openapi", schema(value_type = crate::openapi::Name))]
    pub shard: String,
    /// The only epoch in which the capability can be redeemed.
    pub epoch: EpochNumber,
    /// The id of that epoch's record.
    pub record: Hash,
    /// The fencing token under which the capability was minted.
    pub token: FencingToken,
    /// The id of the sign request that asked for the capability.
    pub nonce: Hash,
    /// The digest of the request that the capability authorizes.
    pub request: Hash,
    /// The key that must sign the redemption.
    pub holder: VerifierKey,
    /// The first instant at which the capability is expired.
    pub expires: Time,
}

impl Grant {
    /// A hash of all the grant's fields.
    pub fn id(&self) -> Hash {
        let Self { shard, epoch, record, token, nonce, request, holder, expires: Time(expires_ms) } = self;
        Hash::digest(format!(
            "counterfoil/grant/v1\n{shard}\n{epoch}\n{record}\n{token}\n{nonce}\n{request}\n{holder}\n{expires_ms}\n"
        ))
    }
}

/// One attempt to redeem a capability.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Redemption {
    /// The capability's grant.
    pub grant: Grant,
    /// The digest of the request that is about to be executed.
    pub request: Hash,
    /// The attempt's idempotency key. Sending the same attempt again has no further effect.
    #[cfg_attr(feature = "openapi", schema(value_type = crate::openapi::Name))]
    pub attempt: String,
    /// The holder's Ed25519 signature of the grant's id, `request` and `attempt`, in base64.
    pub signature: String,
}

impl Redemption {
    /// Creates an attempt and signs it with `holder_key`.
    pub fn new(holder_key: &SigningKey, grant: Grant, request: Hash, attempt: &str) -> Self {
        let unsigned = Self { grant, request, attempt: attempt.into(), signature: String::new() };
        let signature = text::encode_base64(holder_key.sign_bytes(unsigned.to_signed_text().as_bytes()));
        Self { signature, ..unsigned }
    }

    /// Returns the text that the holder signs. Its hash is the subject of the redemption's entry.
    pub fn to_signed_text(&self) -> String {
        format!("counterfoil/redeem/v1\n{}\n{}\n{}\n", self.grant.id(), self.request, self.attempt)
    }
}

/// The fields of a shard entry that a verifier reads.
#[derive(Deserialize)]
struct PartialEntry {
    grant: Option<Grant>,
    #[serde(default)]
    event: PartialEvent,
}

#[derive(Default, Deserialize)]
struct PartialEvent {
    redeem: Option<Redemption>,
}

impl PartialEntry {
    fn parse(body: &[u8]) -> Option<Self> {
        serde_json::from_slice(body).ok()
    }
}

impl VerifiedReceipt<'_> {
    /// The grant, if the entry is a capability of its feed's epoch. Only redeeming it shows that it is still unredeemed.
    pub fn grant(&self) -> Option<Grant> {
        self.parse_shard_entry(MINT_KIND)?.grant.filter(|grant| self.is_of_feed_epoch(grant))
    }

    /// The redemption, if the entry redeems a capability of its feed's epoch.
    pub fn redemption(&self) -> Option<Redemption> {
        let redemption = self.parse_shard_entry(REDEMPTION_KIND)?.event.redeem;
        redemption.filter(|redemption| self.is_of_feed_epoch(&redemption.grant))
    }

    fn parse_shard_entry(&self, expected_kind: &str) -> Option<PartialEntry> {
        self.body().filter(|_| self.stamp().kind == expected_kind).and_then(PartialEntry::parse)
    }

    fn is_of_feed_epoch(&self, grant: &Grant) -> bool {
        self.epoch_record().is_some_and(|record| record.id() == grant.record)
    }
}

/// A mint entry with its unverified inclusion proof. Its text form is the proof file.
#[derive(Debug, Clone)]
pub struct Capability {
    proof: Proof,
    id: Hash,
    grant: Grant,
}

impl Capability {
    /// The proof of the mint entry.
    pub fn proof(&self) -> &Proof {
        &self.proof
    }

    /// The id of the mint entry, which receipts can list in their `refs`.
    pub fn id(&self) -> Hash {
        self.id
    }

    /// The unverified grant in the mint entry.
    pub fn grant(&self) -> &Grant {
        &self.grant
    }
}

impl FromStr for Capability {
    type Err = Error;

    fn from_str(file_content: &str) -> Result<Self> {
        let proof: Proof = file_content.parse()?;
        let (extra, _) = ProofExtra::parse_without_records(&proof)?;
        let body = extra.body.ok_or(ParseError::NotACapability)?;
        let grant = PartialEntry::parse(body).and_then(|entry| entry.grant).ok_or(ParseError::NotACapability)?;
        let id = receipt::id(body)?;
        Ok(Self { proof, id, grant })
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.proof.fmt(formatter)
    }
}
