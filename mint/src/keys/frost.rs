//! Threshold signatures with FROST (RFC 9591). The result is an ordinary Ed25519 signature.
//!
//! Nonces come from the operating system, exist only in memory and are consumed by their one use, so a restored disk
//! cannot bring one back.

#[cfg(test)]
mod golden;

use std::{collections::BTreeMap, sync::Arc};

use counterfoil_verify::{VerifierKey, text};
use frost_ed25519::{
    Identifier, SigningPackage,
    keys::{KeyPackage, PublicKeyPackage},
    round1::{self, SigningCommitments, SigningNonces},
    round2::{self, SignatureShare},
};
use rand_core::OsRng;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{
    backend::create_shard_verifier,
    file::{KeyFiles, format_file_name},
};
use crate::error::{KeyError, ServiceError};

const SHARE_FILE_FORMAT: &str = "counterfoil/frost-share/v1";

/// The contents of a share file, which are encoded with postcard.
#[derive(Serialize, Deserialize)]
struct ShareFile<'a> {
    format: &'a str,
    key_package: &'a [u8],
    public_key_package: &'a [u8],
}

/// Returns the FROST identifier of the holder at `member_index` in its group.
pub fn to_identifier(member_index: usize) -> Identifier {
    Identifier::try_from(member_index as u16 + 1).expect("an index plus one is not zero")
}

/// One holder's secret share of a key, and every holder's public share.
pub struct KeyShare {
    pub(super) key_package: KeyPackage,
    pub(super) public_key_package: PublicKeyPackage,
}

impl KeyShare {
    /// Reads this replica's share of `public_key`.
    pub fn load(files: &KeyFiles, public_key: &VerifierKey) -> Result<Arc<Self>, ServiceError> {
        let public_key = text::encode_base64(public_key.public_bytes());
        let share = Self::decode(&files.read_file(&public_key)?)
            .ok_or_else(|| KeyError::InvalidShareFile { file_name: format_file_name(&public_key) })?;
        Ok(Arc::new(share))
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let file = postcard::from_bytes::<ShareFile>(bytes).ok().filter(|file| file.format == SHARE_FILE_FORMAT)?;
        Some(Self {
            key_package: KeyPackage::deserialize(file.key_package).ok()?,
            public_key_package: PublicKeyPackage::deserialize(file.public_key_package).ok()?,
        })
    }

    /// Writes the share to its file, and returns the group's public key.
    pub fn save(&self, files: &KeyFiles) -> Result<VerifierKey, ServiceError> {
        let public_key = self.public_key_package.verifying_key().serialize().map_err(KeyError::Frost)?;
        let encoded_public_key = text::encode_base64(&public_key);
        files.write_file(&encoded_public_key, &self.encode()?)?;
        Ok(create_shard_verifier(&public_key).ok_or(KeyError::NotEd25519 { key: encoded_public_key })?)
    }

    fn encode(&self) -> Result<Zeroizing<Vec<u8>>, KeyError> {
        let key_package = Zeroizing::new(self.key_package.serialize()?);
        let public_key_package = self.public_key_package.serialize()?;
        let file =
            ShareFile { format: SHARE_FILE_FORMAT, key_package: &key_package, public_key_package: &public_key_package };
        Ok(Zeroizing::new(postcard::to_vec(&file).expect("plain data can be encoded in memory")))
    }

    /// Returns how many holders must sign.
    pub fn threshold(&self) -> u16 {
        *self.key_package.min_signers()
    }

    /// Generates the nonces for one signature share, and the commitment to them.
    pub fn commit_nonces(self: &Arc<Self>) -> (CommittedNonces, SigningCommitments) {
        let (nonces, commitment) = round1::commit(self.key_package.signing_share(), &mut OsRng);
        (CommittedNonces { key_share: self.clone(), nonces }, commitment)
    }

    /// Verifies the holders' `shares` for `package`, and combines them into an Ed25519 signature.
    pub fn aggregate_shares(
        &self,
        package: &SigningPackage,
        shares: &BTreeMap<Identifier, SignatureShare>,
    ) -> Result<Vec<u8>, KeyError> {
        Ok(frost_ed25519::aggregate(package, shares, &self.public_key_package)?.serialize()?)
    }
}

/// Nonces that a holder has committed to. Using them twice would reveal its share, so they cannot be cloned.
pub struct CommittedNonces {
    key_share: Arc<KeyShare>,
    nonces: SigningNonces,
}

impl CommittedNonces {
    pub fn key_share(&self) -> &Arc<KeyShare> {
        &self.key_share
    }

    /// Consumes the nonces to create this holder's signature share for `package`.
    pub fn sign_package(self, package: &SigningPackage) -> Result<SignatureShare, KeyError> {
        Ok(round2::sign(package, &self.nonces, &self.key_share.key_package)?)
    }
}
