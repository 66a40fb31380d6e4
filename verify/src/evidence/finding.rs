//! Checking a proof or evidence of a fork, and what each shows.

use std::{borrow::Cow, str::FromStr};

use super::{EnvelopeSigner, EvidenceError, Subject, SubjectMatch};
use crate::{
    Hash, Head, Policy, Proof, VerifiedCheckpoint, VerifiedReceipt, VerifierKey, fork::Fork, leaf::Time, shard::Grant,
};

/// An evidence file that is small enough to parse whole. For a bundle, see [`super::verify_bundle_lines`].
#[derive(Debug, Clone)]
pub enum Evidence {
    /// An inclusion proof.
    Proof(Box<Proof>),
    /// Evidence of a fork.
    Fork(Box<Fork>),
}

/// What verified [`Evidence`] shows.
#[derive(Debug, Clone)]
pub enum EvidenceFinding<'a> {
    /// A Counterfoil entry was logged.
    Entry(Box<EntryFinding<'a>>),
    /// The bytes of [`Subject::RawEntry`] were logged.
    RawEntry {
        /// The entry's index in the log.
        index: u64,
        /// The checkpoint that includes the entry.
        checkpoint: Box<VerifiedCheckpoint>,
    },
    /// A feed's key signed two histories, so the feed cannot be trusted.
    Fork(Box<ForkFinding>),
}

/// A logged entry that matches the caller's subject and signer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EntryFinding<'a> {
    /// The entry.
    pub entry: VerifiedReceipt<'a>,
    /// The entry's index in its feed.
    pub index: u64,
    /// How the entry matches the subject. It is `None` for [`Subject::Any`].
    pub subject_match: Option<SubjectMatch>,
    /// Set if the entry is a capability or a redemption.
    pub capability: Option<CapabilityFinding>,
}

/// What the proof of a capability or of a redemption shows.
///
/// A capability's proof cannot show that it is unspent, or that its epoch is current. Only redeeming it can.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CapabilityFinding {
    /// What the capability grants.
    pub grant: Grant,
    /// The id of the attempt that spent the capability, if the entry is a redemption.
    pub attempt: Option<String>,
}

/// Two conflicting heads that one feed's key signed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ForkFinding {
    /// The feed's key.
    pub key: VerifierKey,
    /// The smaller signed head.
    pub shorter: Head,
    /// The larger signed head.
    pub longer: Head,
    /// The root that `longer` has at the size of `shorter`.
    pub other_root: Hash,
}

impl FromStr for Evidence {
    type Err = EvidenceError;

    fn from_str(text: &str) -> Result<Self, EvidenceError> {
        if text.trim_start().starts_with('{') {
            return serde_json::from_str(text).map(Self::Fork).map_err(|_| EvidenceError::UnknownFormat);
        }
        Ok(Self::Proof(Box::new(text.parse()?)))
    }
}

impl Evidence {
    /// Verifies the evidence under `policy`.
    ///
    /// A proof must also be of `subject`, and of an envelope that `signer` signed, if one is given. Evidence of a fork
    /// uses neither. A [`Subject::RawEntry`] is no envelope, so it fails if `signer` is given.
    pub fn verify(
        &self,
        policy: &Policy,
        subject: &Subject,
        signer: Option<&dyn EnvelopeSigner>,
    ) -> Result<EvidenceFinding<'_>, EvidenceError> {
        match (self, subject) {
            (Self::Fork(fork), _) => Ok(EvidenceFinding::Fork(Box::new(verify_fork(policy, fork)?))),
            (Self::Proof(_), Subject::RawEntry(_)) if signer.is_some() => Err(EvidenceError::NotAnEnvelope),
            (Self::Proof(proof), Subject::RawEntry(entry)) => {
                let checkpoint = Box::new(policy.verify_entry(proof, entry)?);
                Ok(EvidenceFinding::RawEntry { index: proof.index, checkpoint })
            }
            (Self::Proof(proof), _) => {
                Ok(EvidenceFinding::Entry(Box::new(verify_proof(policy, proof, subject, signer)?)))
            }
        }
    }
}

impl CapabilityFinding {
    fn from_entry(entry: &VerifiedReceipt) -> Option<Self> {
        match entry.redemption() {
            Some(redemption) => Some(Self { grant: redemption.grant, attempt: Some(redemption.attempt) }),
            None => Some(Self { grant: entry.grant()?, attempt: None }),
        }
    }

    /// Returns true if the grant has expired at `now`.
    pub fn is_expired(&self, now: Time) -> bool {
        self.grant.expires <= now
    }
}

fn verify_proof<'a>(
    policy: &Policy,
    proof: &'a Proof,
    subject: &Subject,
    signer: Option<&dyn EnvelopeSigner>,
) -> Result<EntryFinding<'a>, EvidenceError> {
    let entry = policy.verify(proof)?;
    let capability = CapabilityFinding::from_entry(&entry);
    let granted_request = capability.as_ref().map(|capability| capability.grant.request);
    let subject_match = subject.bind_entry(&entry, granted_request)?;
    if let Some(signer) = signer {
        // If the proof has no body, the subject's receipt has just been bound to the leaf, and replaces it.
        let body = entry.body().map(Cow::from).or_else(|| subject.to_receipt_json());
        signer.verify_envelope(&body.unwrap_or_default())?;
    }
    Ok(EntryFinding { entry, index: proof.index, subject_match, capability })
}

fn verify_fork(policy: &Policy, fork: &Fork) -> Result<ForkFinding, EvidenceError> {
    let key = policy.verify_fork(fork).map_err(EvidenceError::InvalidFork)?;
    Ok(ForkFinding { key, shorter: fork.shorter.head(), longer: fork.longer.head(), other_root: fork.other_root })
}
