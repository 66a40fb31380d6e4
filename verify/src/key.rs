//! Named keys, in the text forms of C2SP signed-note.

use std::{fmt, str::FromStr, sync::Arc};

use ed25519_dalek::{PUBLIC_KEY_LENGTH, Signer, VerifyingKey};
use zeroize::Zeroizing;

use crate::{
    Error, Hash, Result,
    error::{KeyError, ParseError, Unsupported},
    signature::{Signature, TIMESTAMP_LENGTH, is_valid_key_name},
    text,
};

/// The type byte of a key that makes plain Ed25519 signatures.
const SIGNATURE_KEY_TYPE: u8 = 0x01;
/// The type byte of a key that makes timestamped Ed25519 cosignatures.
const COSIGNATURE_KEY_TYPE: u8 = 0x04;
const PRIVATE_KEY_PREFIX: &str = "PRIVATE+KEY+";

/// A named public key (a vkey): `name+hexID+base64(type ‖ key)`.
///
/// Keys of any type can be parsed and listed. Only Ed25519 signatures (01) and cosignatures (04) can be verified.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VerifierKey(Arc<VerifierKeyData>);

/// It is shared and holds its own encoding, because each mint and redemption clones and formats several keys.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
struct VerifierKeyData {
    name: String,
    key_id: [u8; 4],
    key_type: u8,
    public_bytes: Vec<u8>,
    vkey: String,
}

impl VerifierKey {
    fn new(name: &str, key_type: u8, public_bytes: &[u8]) -> Self {
        Self::with_key_id(name, compute_key_id(name, key_type, public_bytes), key_type, public_bytes)
    }

    fn with_key_id(name: &str, key_id: [u8; 4], key_type: u8, public_bytes: &[u8]) -> Self {
        let hex_id = const_hex::Buffer::<4>::new().const_format(&key_id);
        let material = text::encode_base64([&[key_type], public_bytes].concat());
        let vkey = [name, hex_id.as_str(), &material].join("+");
        Self(Arc::new(VerifierKeyData { name: name.into(), key_id, key_type, public_bytes: public_bytes.into(), vkey }))
    }

    /// Creates a signature key from a raw Ed25519 public key.
    pub fn from_ed25519(name: &str, public_bytes: &[u8; 32]) -> Self {
        Self::new(name, SIGNATURE_KEY_TYPE, public_bytes)
    }

    pub(crate) fn parse_vkey(vkey: &str) -> Result<Self, KeyError> {
        if vkey.starts_with(PRIVATE_KEY_PREFIX) {
            return Err(KeyError::UnexpectedPrivateKey);
        }
        let parts = KeyParts::parse(vkey)?;
        let key = Self::with_key_id(parts.name, parts.key_id, parts.key_type(), parts.key_bytes());
        // Keys of other types derive their IDs in other ways.
        if key.is_signature_key() || key.is_cosignature_key() {
            let expected_id = compute_key_id(parts.name, parts.key_type(), parts.key_bytes());
            if parts.key_id != expected_id || parts.key_bytes().len() != PUBLIC_KEY_LENGTH {
                return Err(KeyError::IdMismatch);
            }
        }
        Ok(key)
    }

    /// Returns true if `name` is not empty and has no plus sign, whitespace or control character.
    pub fn is_valid_name(name: &str) -> bool {
        is_valid_key_name(name)
    }

    /// Returns the same key under `name`, which also changes its key ID.
    #[must_use]
    pub fn with_name(&self, name: &str) -> Self {
        Self::new(name, self.0.key_type, &self.0.public_bytes)
    }

    /// The name on the key's signature lines.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// `name+hexID`, which identifies the key in messages.
    pub fn label(&self) -> String {
        format!("{}+{}", self.0.name, const_hex::encode(self.0.key_id))
    }

    /// The raw public key, without its name and type.
    pub fn public_bytes(&self) -> &[u8] {
        &self.0.public_bytes
    }

    /// Returns true if the key makes plain Ed25519 signatures.
    pub fn is_signature_key(&self) -> bool {
        self.0.key_type == SIGNATURE_KEY_TYPE
    }

    /// Returns true if the key makes timestamped Ed25519 cosignatures.
    pub fn is_cosignature_key(&self) -> bool {
        self.0.key_type == COSIGNATURE_KEY_TYPE
    }

    /// Returns true if `line` has this key's name and ID. It does not verify the signature.
    pub fn matches_signature(&self, line: &Signature) -> bool {
        line.key_id == self.0.key_id && line.name == self.0.name
    }

    /// Verifies the signature `line` over `text`. For a cosignature it returns the timestamp, in seconds since 1970.
    pub fn verify(&self, text: &str, line: &Signature) -> Result<Option<u64>> {
        match self.0.key_type {
            SIGNATURE_KEY_TYPE => {
                self.verify_bytes(text.as_bytes(), &line.bytes)?;
                Ok(None)
            }
            COSIGNATURE_KEY_TYPE => {
                let seconds = line.time().ok_or_else(|| Error::BadSignature(self.label()))?;
                self.verify_bytes(build_cosigned_text(text, seconds).as_bytes(), &line.bytes[TIMESTAMP_LENGTH..])?;
                Ok(Some(seconds))
            }
            _ => Err(self.build_unsupported_error()),
        }
    }

    /// Verifies a raw Ed25519 `signature` of `message`, under the strict rules.
    pub fn verify_bytes(&self, message: &[u8], signature: &[u8]) -> Result<()> {
        VerifyingKey::try_from(self.public_bytes())
            .and_then(|key| key.verify_strict(message, &signature.try_into()?))
            .map_err(|_| Error::BadSignature(self.label()))
    }

    /// Returns true if the key has small order, so that anyone can forge its signatures under non-strict rules.
    pub fn is_weak(&self) -> bool {
        VerifyingKey::try_from(self.public_bytes()).is_ok_and(|key| key.is_weak())
    }

    pub(crate) fn build_unsupported_error(&self) -> Error {
        Unsupported::SignatureType { key_type: self.0.key_type, key_label: self.label() }.into()
    }
}

impl FromStr for VerifierKey {
    type Err = Error;

    fn from_str(vkey: &str) -> Result<Self> {
        Ok(Self::parse_vkey(vkey).map_err(ParseError::PublicKey)?)
    }
}

impl fmt::Display for VerifierKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.vkey)
    }
}

impl fmt::Debug for VerifierKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.label())
    }
}

text::impl_serde_as_text!(VerifierKey);

/// A named Ed25519 private key. `Debug` shows only its label.
#[derive(Clone)]
pub struct SigningKey {
    secret: ed25519_dalek::SigningKey,
    verifier: VerifierKey,
}

impl SigningKey {
    /// Creates a key from its secret `seed`. Fails unless `name` passes [`VerifierKey::is_valid_name`].
    pub fn from_seed(name: &str, seed: &[u8; 32]) -> Result<Self> {
        if !is_valid_key_name(name) {
            return Err(ParseError::KeyName.into());
        }
        let secret = ed25519_dalek::SigningKey::from_bytes(seed);
        let verifier = VerifierKey::from_ed25519(name, secret.verifying_key().as_bytes());
        Ok(Self { secret, verifier })
    }

    /// Parses `PRIVATE+KEY+name+hexID+base64(01 ‖ seed)`, ignoring the whitespace around it.
    pub fn from_secret_text(secret_text: &str) -> Result<Self> {
        let Some(unprefixed) = secret_text.trim_ascii().strip_prefix(PRIVATE_KEY_PREFIX) else {
            return Err(ParseError::PrivateKey(KeyError::MissingPrivatePrefix).into());
        };
        let parts = KeyParts::parse(unprefixed).map_err(ParseError::PrivateKey)?;
        let (SIGNATURE_KEY_TYPE, Ok(seed)) = (parts.key_type(), parts.key_bytes().try_into()) else {
            return Err(ParseError::PrivateKey(KeyError::NotEd25519).into());
        };
        let key = Self::from_seed(parts.name, seed)?;
        if key.verifier.0.key_id != parts.key_id {
            return Err(ParseError::PrivateKey(KeyError::IdMismatch).into());
        }
        Ok(key)
    }

    /// Returns the line that [`Self::from_secret_text`] parses.
    pub fn to_secret_text(&self) -> Zeroizing<String> {
        let material = Zeroizing::new([&[SIGNATURE_KEY_TYPE], self.seed().as_slice()].concat());
        let encoded = Zeroizing::new(text::encode_base64(&*material));
        format!("{PRIVATE_KEY_PREFIX}{}+{}\n", self.verifier.label(), *encoded).into()
    }

    /// The secret seed.
    pub fn seed(&self) -> &[u8; 32] {
        self.secret.as_bytes()
    }

    /// The public key that verifies [`Self::sign`].
    pub fn verifier(&self) -> &VerifierKey {
        &self.verifier
    }

    /// The public key that verifies [`Self::cosign`].
    pub fn cosignature_verifier(&self) -> VerifierKey {
        VerifierKey::new(self.verifier.name(), COSIGNATURE_KEY_TYPE, self.verifier.public_bytes())
    }

    /// Returns the raw Ed25519 signature of `message`.
    pub fn sign_bytes(&self, message: &[u8]) -> [u8; 64] {
        self.secret.sign(message).to_bytes()
    }

    /// Signs a note's `text`.
    pub fn sign(&self, text: &str) -> Signature {
        Signature::from_key(&self.verifier, self.sign_bytes(text.as_bytes()).into())
    }

    /// Cosigns `checkpoint_text` with the timestamp `seconds`, counted from 1970.
    pub fn cosign(&self, checkpoint_text: &str, seconds: u64) -> Signature {
        let signature = self.sign_bytes(build_cosigned_text(checkpoint_text, seconds).as_bytes());
        Signature::from_key(&self.cosignature_verifier(), [seconds.to_be_bytes().as_slice(), &signature].concat())
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SigningKey({:?})", self.verifier)
    }
}

impl Signature {
    /// Creates the line for the signature `bytes` of `key`.
    pub fn from_key(key: &VerifierKey, bytes: Vec<u8>) -> Self {
        Self { name: key.name().into(), key_id: key.0.key_id, bytes }
    }
}

/// A message and a raw Ed25519 signature that has not been verified yet.
#[derive(Debug, Clone)]
pub struct SignedMessage {
    /// The key that must have signed.
    pub key: VerifierKey,
    /// The signed text.
    pub message: String,
    /// The signature, in base64.
    pub signature: String,
}

impl SignedMessage {
    /// Returns true if `signature` is the signature of `message` by `key`.
    pub fn is_valid(&self) -> bool {
        text::decode_base64(&self.signature)
            .is_some_and(|signature| self.key.verify_bytes(self.message.as_bytes(), &signature).is_ok())
    }
}

/// The parts of `name+hexID+base64(type ‖ key)`, for a public or a private key.
struct KeyParts<'a> {
    name: &'a str,
    key_id: [u8; 4],
    /// The type byte, then at least one byte of key.
    material: Zeroizing<Vec<u8>>,
}

impl<'a> KeyParts<'a> {
    fn parse(key_text: &'a str) -> Result<Self, KeyError> {
        let (name, rest) = key_text.split_once('+').ok_or(KeyError::MissingPart)?;
        let (hex_id, encoded) = rest.split_once('+').ok_or(KeyError::MissingPart)?;
        let material = text::decode_base64(encoded).filter(|bytes| bytes.len() > 1).ok_or(KeyError::InvalidMaterial)?;
        let material = Zeroizing::new(material);
        // The length check rejects the `0x` prefix that `const_hex` allows.
        if !is_valid_key_name(name) || hex_id.len() != 8 {
            return Err(KeyError::InvalidLabel);
        }
        let key_id = const_hex::decode_to_array(hex_id).map_err(|_| KeyError::InvalidLabel)?;
        Ok(Self { name, key_id, material })
    }

    fn key_type(&self) -> u8 {
        self.material[0]
    }

    fn key_bytes(&self) -> &[u8] {
        &self.material[1..]
    }
}

fn compute_key_id(name: &str, key_type: u8, public_bytes: &[u8]) -> [u8; 4] {
    let hash = Hash::digest_parts(&[name.as_bytes(), b"\n", &[key_type], public_bytes]);
    std::array::from_fn(|index| hash.0[index])
}

fn build_cosigned_text(checkpoint_text: &str, seconds: u64) -> String {
    format!("cosignature/v1\ntime {seconds}\n{checkpoint_text}")
}
