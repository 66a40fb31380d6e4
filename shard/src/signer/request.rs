//! The messages that a requester signs: sign requests and acknowledgements.

use counterfoil_verify::{
    Hash, Head, SigningKey, VerifierKey,
    leaf::{Time, validate_name},
    text,
};
use serde::{Deserialize, Serialize};

use crate::{
    error::{RequestError, ShardError},
    limits::{MAX_DESTINATION_BYTES, MAX_HOLDER_NAME_BYTES, MAX_MAC_BYTES, MAX_PROOF_HASHES},
    register::PurposeKind,
};

/// The data to sign. It has exactly one of these fields.
// utoipa does not apply `deny_unknown_fields` to a variant's fields, so `max_properties` stands in for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum SignPayload {
    /// A capability that lets `holder` perform the request whose digest is `request`.
    #[cfg_attr(feature = "openapi", schema(max_properties = 3))]
    Capability {
        request: Hash,
        holder: VerifierKey,
        #[cfg_attr(feature = "openapi", schema(minimum = 1))]
        ttl_seconds: u64,
    },
    /// The checkpoint of `head`, with a consistency `proof` from the checkpoint of size `old`.
    #[cfg_attr(feature = "openapi", schema(max_properties = 3))]
    Checkpoint {
        head: Head,
        #[serde(rename = "old")]
        old_size: u64,
        #[cfg_attr(feature = "openapi", schema(max_items = 63))]
        proof: Vec<Hash>,
    },
    /// A SHA-256 digest.
    Digest(Hash),
    /// The input of a MAC.
    #[cfg_attr(feature = "openapi", schema(value_type = MacInput))]
    Mac(String),
}

/// 1 to 4,096 bytes, in base64.
#[cfg(feature = "openapi")]
#[derive(utoipa::ToSchema)]
#[schema(value_type = String, min_length = 4)]
struct MacInput(());

impl SignPayload {
    /// The kind of purpose that can sign this payload.
    pub fn kind(&self) -> PurposeKind {
        match self {
            Self::Capability { .. } => PurposeKind::Capability,
            Self::Checkpoint { .. } => PurposeKind::Checkpoint,
            Self::Digest(_) => PurposeKind::Digest,
            Self::Mac(_) => PurposeKind::Mac,
        }
    }

    /// Returns the bytes that the purpose's key signs. `origin` must come from the register, never from the requester.
    /// A capability has no such bytes, because the shard's key signs the checkpoint that includes its entry.
    pub fn to_signing_input(&self, origin: &str) -> Vec<u8> {
        match self {
            Self::Capability { .. } => Vec::new(),
            Self::Checkpoint { head, .. } => head.to_checkpoint_text(origin).into(),
            Self::Digest(digest) => digest.0.into(),
            Self::Mac(input) => text::decode_base64(input).unwrap_or_default(),
        }
    }

    /// Formats the payload's line in a request's signed text.
    fn format_signed_line(&self) -> String {
        match self {
            Self::Capability { request, holder, ttl_seconds } => format!("capability {request} {holder} {ttl_seconds}"),
            Self::Checkpoint { head, old_size, proof } => {
                let hashes: String = proof.iter().map(|hash| format!(" {hash}")).collect();
                format!("checkpoint {} {} {old_size}{hashes}", head.size, head.root)
            }
            Self::Digest(digest) => format!("digest {digest}"),
            Self::Mac(input) => format!("mac {input}"),
        }
    }

    fn validate(&self) -> Result<(), RequestError> {
        match self {
            Self::Capability { holder, .. }
                if !holder.is_signature_key() || holder.name().len() > MAX_HOLDER_NAME_BYTES =>
            {
                Err(RequestError::InvalidHolder)
            }
            Self::Capability { ttl_seconds: 0, .. } => Err(RequestError::ZeroTtl),
            Self::Checkpoint { proof, .. } if proof.len() > MAX_PROOF_HASHES => {
                Err(RequestError::ProofTooLong { hash_count: proof.len() })
            }
            Self::Mac(input) => match text::decode_base64(input) {
                Some(bytes) if (1..=MAX_MAC_BYTES).contains(&bytes.len()) => Ok(()),
                _ => Err(RequestError::InvalidMacInput),
            },
            _ => Ok(()),
        }
    }
}

/// A requester's signed request for a signature or a capability.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct SignRequest {
    #[cfg_attr(feature = "openapi", schema(value_type = counterfoil_verify::openapi::Name))]
    pub shard: String,
    /// The name of the key that signs this request.
    #[cfg_attr(feature = "openapi", schema(value_type = counterfoil_verify::openapi::Name))]
    pub requester: String,
    #[cfg_attr(feature = "openapi", schema(value_type = counterfoil_verify::openapi::Name))]
    pub purpose: String,
    pub time: Time,
    /// Distinguishes requests that are otherwise identical.
    #[cfg_attr(feature = "openapi", schema(value_type = counterfoil_verify::openapi::Name))]
    pub nonce: String,
    /// The recipient of the signature, as stated by the requester.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(min_length = 1, max_length = 256))]
    pub destination: Option<String>,
    pub payload: SignPayload,
    /// The requester's Ed25519 signature of the request's signed text, in base64.
    pub signature: String,
}

impl SignRequest {
    /// Creates a request with a random nonce, signed with `key`.
    pub fn new(
        key: &SigningKey,
        time: Time,
        [shard, purpose]: [&str; 2],
        destination: Option<String>,
        payload: SignPayload,
    ) -> Self {
        let mut request = Self {
            shard: shard.into(),
            requester: key.verifier().name().into(),
            purpose: purpose.into(),
            time,
            nonce: format!("{:016x}", rand::random::<u64>()),
            destination,
            payload,
            signature: String::new(),
        };
        request.signature = sign_text(key, &request.to_signed_text());
        request
    }

    /// Returns the text that the requester signs.
    pub fn to_signed_text(&self) -> String {
        let Self { shard, requester, purpose, nonce, .. } = self;
        let time = self.time.0;
        let destination = self.destination.as_deref().unwrap_or_default();
        let payload = self.payload.format_signed_line();
        format!("counterfoil/sign/v1\n{shard}\n{requester}\n{purpose}\n{time}\n{nonce}\n{destination}\n{payload}\n")
    }

    /// The SHA-256 of [`Self::to_signed_text`].
    pub fn id(&self) -> Hash {
        Hash::digest(self.to_signed_text())
    }

    /// Checks that the signed text is unambiguous and of bounded size. It does not verify the signature.
    pub fn validate(&self) -> Result<(), ShardError> {
        let names = [
            ("shard", &self.shard),
            ("requester", &self.requester),
            ("purpose", &self.purpose),
            ("nonce", &self.nonce),
        ];
        for (field, name) in names {
            validate_name(name).map_err(|error| RequestError::InvalidName { field, source: Box::new(error) })?;
        }
        if let Some(destination) = &self.destination
            && !is_valid_destination(destination)
        {
            return Err(RequestError::InvalidDestination { length: destination.len() }.into());
        }
        Ok(self.payload.validate()?)
    }
}

/// A requester's signed confirmation that it has received the result of a request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Ack {
    pub shard: String,
    pub requester: String,
    /// The id of the request.
    pub request: Hash,
    /// The requester's Ed25519 signature of the acknowledgement's signed text, in base64.
    pub signature: String,
}

impl Ack {
    /// Creates an acknowledgement for the request whose id is `request`, signed with `key`.
    pub fn new(key: &SigningKey, shard: &str, request: Hash) -> Self {
        let requester = key.verifier().name().into();
        let mut ack = Self { shard: shard.into(), requester, request, signature: String::new() };
        ack.signature = sign_text(key, &ack.to_signed_text());
        ack
    }

    /// Returns the text that the requester signs.
    pub fn to_signed_text(&self) -> String {
        format!("counterfoil/ack/v1\n{}\n", self.request)
    }
}

fn sign_text(key: &SigningKey, signed_text: &str) -> String {
    text::encode_base64(key.sign_bytes(signed_text.as_bytes()))
}

fn is_valid_destination(destination: &str) -> bool {
    (1..=MAX_DESTINATION_BYTES).contains(&destination.len()) && text::escape_unprintable(destination) == destination
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn build_key() -> SigningKey {
        SigningKey::from_seed("agent", &[1; 32]).unwrap()
    }

    fn build_request(destination: Option<&str>, payload: SignPayload) -> SignRequest {
        SignRequest::new(&build_key(), Time(1), ["main", "release"], destination.map(Into::into), payload)
    }

    fn find_validation_error(request: &SignRequest) -> Option<RequestError> {
        match request.validate() {
            Ok(()) => None,
            Err(ShardError::Request(error)) => Some(error),
            Err(other) => panic!("unexpected error: {other:?}"),
        }
    }

    #[test]
    fn fields_cannot_add_lines_to_signed_text() {
        let payload = SignPayload::Digest(Hash::default());
        let request = SignRequest { nonce: "a\nb".into(), ..build_request(None, payload.clone()) };
        assert_matches!(find_validation_error(&request), Some(RequestError::InvalidName { field: "nonce", .. }));
        for destination in ["", "a\nb", &"x".repeat(MAX_DESTINATION_BYTES + 1)] {
            let request = build_request(Some(destination), payload.clone());
            assert_matches!(find_validation_error(&request), Some(RequestError::InvalidDestination { .. }));
        }
    }

    #[test]
    fn payload_limits_are_enforced() {
        let find_error = |payload| find_validation_error(&build_request(None, payload));
        let capability =
            |holder, ttl_seconds| SignPayload::Capability { request: Hash::default(), holder, ttl_seconds };
        let checkpoint = |hash_count| SignPayload::Checkpoint {
            head: Head::empty(),
            old_size: 0,
            proof: vec![Hash::default(); hash_count],
        };
        let mac = |byte_count| SignPayload::Mac(text::encode_base64(vec![0; byte_count]));
        let key = build_key();

        assert_matches!(find_error(capability(key.verifier().clone(), 1)), None);
        assert_matches!(find_error(capability(key.verifier().clone(), 0)), Some(RequestError::ZeroTtl));
        assert_matches!(find_error(capability(key.cosignature_verifier(), 1)), Some(RequestError::InvalidHolder));
        assert_matches!(find_error(checkpoint(MAX_PROOF_HASHES)), None);
        assert_matches!(find_error(checkpoint(MAX_PROOF_HASHES + 1)), Some(RequestError::ProofTooLong { .. }));
        assert_matches!(find_error(mac(MAX_MAC_BYTES)), None);
        assert_matches!(find_error(mac(MAX_MAC_BYTES + 1)), Some(RequestError::InvalidMacInput));
        assert_matches!(find_error(mac(0)), Some(RequestError::InvalidMacInput));
    }
}
