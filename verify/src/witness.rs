//! C2SP tlog-witness: the `add-checkpoint` request, and the conditions under which a witness cosigns.
//!
//! A request is the line `old SIZE`, a consistency proof with one base64 hash on each line, an empty line, and a signed
//! checkpoint.

use std::{fmt, str::FromStr};

use crate::{Error, Hash, Head, Policy, Result, SignedCheckpoint, error::ParseError, merkle, text};

const MAX_PROOF_LINES: usize = 63;

/// A log's request for a cosignature.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AddCheckpointRequest {
    /// The size that the log believes the witness last cosigned.
    pub old_size: u64,
    /// The consistency proof from `old_size` to `checkpoint`.
    pub proof: Vec<Hash>,
    /// The checkpoint to cosign.
    pub checkpoint: SignedCheckpoint,
}

/// Why a witness does not cosign. The specification gives each variant an HTTP status.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum WitnessError {
    /// 404: the witness does not follow the log.
    #[error("the witness does not follow the checkpoint's log")]
    UnknownLog,
    /// 403: no trusted key signed the checkpoint.
    #[error(transparent)]
    NotSigned(Error),
    /// 400: the old size exceeds the checkpoint's size.
    #[error("the old size exceeds the checkpoint's size")]
    OldSizeTooLarge,
    /// 409: the witness last cosigned this size, which is not the old size.
    #[error("the old size is not the size that the witness last cosigned, {0}")]
    SizeConflict(u64),
    /// 422: the checkpoint does not extend the last cosigned one.
    #[error(transparent)]
    Inconsistent(Error),
}

impl AddCheckpointRequest {
    /// Checks the request for a witness that follows the logs of `policy`, and last cosigned `latest` for this log.
    pub fn validate(&self, policy: &Policy, latest: &Head) -> Result<(), WitnessError> {
        match policy.find_listed_signer(&self.checkpoint) {
            Ok(_) => verify_append_only(latest, self.old_size, &self.checkpoint.head(), &self.proof),
            Err(Error::UnknownLog(_)) => Err(WitnessError::UnknownLog),
            Err(error) => Err(WitnessError::NotSigned(error)),
        }
    }
}

/// Verifies that `new` extends `latest`, by a `proof` that the log built from `old_size`. Whoever signs or cosigns a
/// log's checkpoints applies this rule.
pub fn verify_append_only(latest: &Head, old_size: u64, new: &Head, proof: &[Hash]) -> Result<(), WitnessError> {
    if old_size > new.size {
        return Err(WitnessError::OldSizeTooLarge);
    }
    if old_size != latest.size {
        return Err(WitnessError::SizeConflict(latest.size));
    }
    merkle::verify_extension(latest, new, proof).map_err(WitnessError::Inconsistent)
}

/// Parses the lines before a request's empty line, and returns the old size and the consistency proof.
pub fn parse_consistency_proof(proof_section: &str) -> Result<(u64, Vec<Hash>)> {
    let mut lines = proof_section.split('\n');
    let old_size = lines.next().and_then(|line| text::parse_decimal(line.strip_prefix("old ")?));
    let old_size = old_size.ok_or(ParseError::WitnessRequestOldSize)?;
    let proof: Option<Vec<Hash>> = lines.map(Hash::from_base64).collect();
    let proof = proof.filter(|proof| proof.len() <= MAX_PROOF_LINES).ok_or(ParseError::WitnessRequestProof)?;
    Ok((old_size, proof))
}

impl FromStr for AddCheckpointRequest {
    type Err = Error;

    fn from_str(body: &str) -> Result<Self> {
        let (proof_section, checkpoint) = body.split_once("\n\n").ok_or(ParseError::WitnessRequestCheckpoint)?;
        let (old_size, proof) = parse_consistency_proof(proof_section)?;
        Ok(Self { old_size, proof, checkpoint: checkpoint.parse()? })
    }
}

impl fmt::Display for AddCheckpointRequest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "old {}", self.old_size)?;
        for hash in &self.proof {
            writeln!(formatter, "{}", hash.to_base64())?;
        }
        write!(formatter, "\n{}", self.checkpoint)
    }
}
