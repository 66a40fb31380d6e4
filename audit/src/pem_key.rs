//! Envelope signers whose keys come from other tools. `counterfoil-verify` itself has only Ed25519.

use std::str::FromStr;

use aws_lc_rs::signature::{self, ParsedPublicKey, VerificationAlgorithm};
use counterfoil_verify::{Hash, evidence::EnvelopeSigner};
use rustls::pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};

use crate::{Error, Result};

/// An envelope does not name its algorithm, so each one that accepts the key is tried.
static ALGORITHMS: [&dyn VerificationAlgorithm; 7] = [
    &signature::ED25519,
    &signature::ECDSA_P256_SHA256_ASN1,
    &signature::ECDSA_P256_SHA256_FIXED,
    &signature::ECDSA_P384_SHA384_ASN1,
    &signature::ECDSA_P384_SHA384_FIXED,
    &signature::RSA_PSS_2048_8192_SHA256,
    &signature::RSA_PKCS1_2048_8192_SHA256,
];

/// An Ed25519, ECDSA or RSA key, parsed from a PEM `PUBLIC KEY` block.
#[derive(Debug, Clone)]
pub struct PemPublicKey {
    /// The key's `SubjectPublicKeyInfo`.
    der: Vec<u8>,
}

impl PemPublicKey {
    fn parse_for_each_algorithm(&self) -> impl Iterator<Item = ParsedPublicKey> {
        ALGORITHMS.iter().filter_map(|algorithm| ParsedPublicKey::new(*algorithm, &self.der).ok())
    }
}

impl FromStr for PemPublicKey {
    type Err = Error;

    fn from_str(pem: &str) -> Result<Self> {
        let der = SubjectPublicKeyInfoDer::from_pem_slice(pem.as_bytes()).map_err(|_| Error::UnsupportedPemKey)?;
        let key = Self { der: der.to_vec() };
        if key.parse_for_each_algorithm().next().is_none() {
            return Err(Error::UnsupportedPemKey);
        }
        Ok(key)
    }
}

impl EnvelopeSigner for PemPublicKey {
    fn format_label(&self) -> String {
        format!("the key whose SHA-256 is {}", Hash::digest(&self.der))
    }

    fn is_valid_signature(&self, message: &[u8], signature: &[u8]) -> bool {
        self.parse_for_each_algorithm().any(|key| key.verify_sig(message, signature).is_ok())
    }
}
