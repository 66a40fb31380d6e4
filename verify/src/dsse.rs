//! DSSE envelopes: a receipt that its author signs before any log receives it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::value::RawValue;

use crate::{Result, SigningKey, fields::REPEATED_KEYS, receipt, text};

/// The `payloadType` of the envelopes that [`sign_envelope`] creates.
pub const PAYLOAD_TYPE: &str = "application/vnd.counterfoil.receipt+json";
const ENVELOPE_KEYS: [&str; 3] = ["payloadType", "payload", "signatures"];
/// An envelope's further signatures are ignored.
const MAX_SIGNATURES: usize = 64;

#[derive(Serialize, Deserialize)]
struct Envelope {
    #[serde(rename = "payloadType")]
    payload_type: String,
    payload: String,
    signatures: Vec<EnvelopeSignature>,
}

#[derive(Serialize, Deserialize)]
struct EnvelopeSignature {
    #[serde(default, rename = "keyid")]
    key_id: Option<String>,
    #[serde(rename = "sig")]
    signature: String,
}

/// The values of [`REPEATED_KEYS`].
#[derive(Default, Serialize, Deserialize)]
struct RepeatedFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    outcome: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refs: Option<Box<RawValue>>,
}

impl RepeatedFields {
    /// Returns no fields if `json` is not an object.
    fn from_json(json: &[u8]) -> Self {
        serde_json::from_slice(json).unwrap_or_default()
    }

    /// Returns true if each field that is present here has the same canonical form in `payload_fields`.
    fn is_subset_of(&self, payload_fields: &Self) -> bool {
        let canonicalize = |value: Option<&RawValue>| receipt::canonicalize_json(value?.get().as_bytes()).ok();
        [(&self.outcome, &payload_fields.outcome), (&self.refs, &payload_fields.refs)]
            .into_iter()
            .all(|(outer, inner)| outer.is_none() || canonicalize(outer.as_deref()) == canonicalize(inner.as_deref()))
    }
}

#[derive(Serialize)]
struct SignedReceipt {
    #[serde(flatten)]
    envelope: Envelope,
    #[serde(flatten)]
    repeated_fields: RepeatedFields,
}

/// Returns DSSE's pre-authentication encoding, which is the message that is signed.
fn encode_signed_message(payload_type: &str, payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {payload_type} {} ", payload_type.len(), payload.len()).as_bytes(), payload].concat()
}

/// Returns an envelope of the receipt `body`. It signs the canonical form, so the same receipt and key always give the
/// same envelope.
pub fn sign_envelope(body: &[u8], key: &SigningKey) -> Result<Vec<u8>> {
    let payload = receipt::canonicalize_json(body)?;
    let signature = text::encode_base64(key.sign_bytes(&encode_signed_message(PAYLOAD_TYPE, &payload)));
    let envelope = Envelope {
        payload_type: PAYLOAD_TYPE.into(),
        payload: text::encode_base64(&payload),
        signatures: vec![EnvelopeSignature { key_id: Some(key.verifier().label()), signature }],
    };
    let signed_receipt = SignedReceipt { envelope, repeated_fields: RepeatedFields::from_json(&payload) };
    Ok(serde_json::to_vec(&signed_receipt).expect("strings and raw JSON values always serialize"))
}

/// An envelope, from Counterfoil or another tool, whose signatures have not been verified.
pub struct UnverifiedEnvelope {
    /// The decoded payload.
    pub payload: Vec<u8>,
    signed_message: Vec<u8>,
    signatures: Vec<Vec<u8>>,
}

impl UnverifiedEnvelope {
    /// Parses the receipt `body` as an envelope. Returns `None` if it is not one, or if it has a field that its payload
    /// lacks: such a field would be displayed and queried as if the signer had written it.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let members: BTreeMap<String, IgnoredAny> = serde_json::from_slice(body).ok()?;
        let is_allowed = |key: &str| ENVELOPE_KEYS.contains(&key) || REPEATED_KEYS.contains(&key);
        if !members.keys().all(|key| is_allowed(key)) {
            return None;
        }
        let envelope: Envelope = serde_json::from_slice(body).ok()?;
        let payload = text::decode_base64_lenient(&envelope.payload)?;
        if !RepeatedFields::from_json(body).is_subset_of(&RepeatedFields::from_json(&payload)) {
            return None;
        }
        let signatures = envelope
            .signatures
            .iter()
            .take(MAX_SIGNATURES)
            .filter_map(|entry| text::decode_base64_lenient(&entry.signature))
            .collect();
        let signed_message = encode_signed_message(&envelope.payload_type, &payload);
        Some(Self { payload, signed_message, signatures })
    }

    /// Returns true if `is_valid(message, signature)` holds for any of the envelope's signatures.
    pub fn is_signed(&self, is_valid: impl Fn(&[u8], &[u8]) -> bool) -> bool {
        self.signatures.iter().any(|signature| is_valid(&self.signed_message, signature))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn envelope_with_an_unsigned_field_is_rejected() {
        let key = SigningKey::from_seed("author", &[1; 32]).unwrap();
        let envelope = String::from_utf8(sign_envelope(br#"{"outcome":"deny"}"#, &key).unwrap()).unwrap();
        assert!(UnverifiedEnvelope::parse(envelope.as_bytes()).is_some());
        for replacement in [r#""allow""#, r#""deny","refs":[]"#, r#""deny","actor":"root""#] {
            let altered = envelope.replace(r#""deny""#, replacement);
            assert!(UnverifiedEnvelope::parse(altered.as_bytes()).is_none(), "{altered}");
        }
    }
}
