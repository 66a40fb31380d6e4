//! Binding a verified entry to the receipt, artifact or request that the caller holds.

use std::borrow::Cow;

use super::EvidenceError;
use crate::{Hash, VerifiedReceipt, artifact::ArtifactReceipt, dsse::UnverifiedEnvelope, receipt};

/// What a proof must be a proof of.
#[derive(Debug, Clone)]
pub enum Subject {
    /// Any logged entry.
    Any,
    /// A receipt.
    Receipt {
        /// The receipt as an append would send it.
        json: Vec<u8>,
        /// The bytes of its file, if it has one. Another client may have logged them with their CRLF line endings.
        file_bytes: Option<Vec<u8>>,
    },
    /// A file that was logged as an artifact.
    Artifact(ArtifactReceipt),
    /// The raw leaf of a log that is not Counterfoil's.
    RawEntry(Vec<u8>),
    /// The digest of the request that a capability or a redemption must be for.
    Request(Hash),
}

/// What binding an entry to a [`Subject`] showed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SubjectMatch {
    /// The entry has the receipt's id.
    ReceiptId,
    /// The proof has no body, and its leaf commits to the receipt's bytes.
    ReceiptBytes,
    /// The entry is an envelope whose payload has the receipt's id.
    EnvelopePayload,
    /// The entry records the artifact's size and SHA-256. The name was not compared.
    ArtifactDigest,
    /// The proof has no body, and its leaf commits to the artifact's name, size and SHA-256.
    ArtifactNameAndDigest,
    /// The entry's grant is for the request.
    Request,
}

impl Subject {
    /// Returns the JSON that an append would send for a receipt or an artifact, and `None` for any other subject.
    pub fn to_receipt_json(&self) -> Option<Cow<'_, [u8]>> {
        match self {
            Self::Receipt { json, .. } => Some(json.into()),
            Self::Artifact(artifact) => Some(artifact.to_json().into()),
            Self::Any | Self::RawEntry(_) | Self::Request(_) => None,
        }
    }

    /// Checks that `entry` is this subject. `granted_request` is the request in the entry's grant, if it has one.
    ///
    /// Returns `None` if the subject puts no condition on a Counterfoil entry.
    pub(super) fn bind_entry(
        &self,
        entry: &VerifiedReceipt,
        granted_request: Option<Hash>,
    ) -> Result<Option<SubjectMatch>, EvidenceError> {
        match self {
            Self::Any | Self::RawEntry(_) => Ok(None),
            Self::Receipt { json, file_bytes } => bind_receipt(entry, json, file_bytes.as_deref()).map(Some),
            Self::Artifact(given) => bind_artifact(entry, given).map(Some),
            Self::Request(given) => bind_request(granted_request, *given).map(Some),
        }
    }
}

fn bind_receipt(
    entry: &VerifiedReceipt,
    json: &[u8],
    file_bytes: Option<&[u8]>,
) -> Result<SubjectMatch, EvidenceError> {
    if let Some(envelope) = entry.body().and_then(UnverifiedEnvelope::parse)
        && receipt::id(&envelope.payload) == receipt::id(json)
    {
        return Ok(SubjectMatch::EnvelopePayload);
    }
    if let Err(error) = entry.bind_receipt(json)
        && file_bytes.is_none_or(|bytes| entry.bind_receipt(bytes).is_err())
    {
        return Err(error.into());
    }
    Ok(if entry.body().is_some() { SubjectMatch::ReceiptId } else { SubjectMatch::ReceiptBytes })
}

fn bind_artifact(entry: &VerifiedReceipt, given: &ArtifactReceipt) -> Result<SubjectMatch, EvidenceError> {
    let Some(body) = entry.body() else {
        return match entry.bind_receipt(&given.to_json()) {
            Ok(_) => Ok(SubjectMatch::ArtifactNameAndDigest),
            Err(_) => Err(EvidenceError::ArtifactNotCommitted { name: given.artifact.name.clone() }),
        };
    };
    // Binding the entry to its own body rejects the kinds of entry that are not receipts.
    entry.bind_receipt(body)?;
    let envelope = UnverifiedEnvelope::parse(body);
    let json = envelope.as_ref().map_or(body, |envelope| &envelope.payload);
    let logged = serde_json::from_slice::<ArtifactReceipt>(json).map_err(|_| EvidenceError::NotAnArtifact)?.artifact;
    let given = &given.artifact;
    if logged.size != given.size || logged.sha256 != given.sha256 {
        return Err(EvidenceError::ArtifactMismatch { logged: logged.sha256, given: given.sha256 });
    }
    Ok(SubjectMatch::ArtifactDigest)
}

fn bind_request(granted: Option<Hash>, given: Hash) -> Result<SubjectMatch, EvidenceError> {
    let granted = granted.ok_or(EvidenceError::NotACapability)?;
    if granted != given {
        return Err(EvidenceError::RequestMismatch { granted, given });
    }
    Ok(SubjectMatch::Request)
}
