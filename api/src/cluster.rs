//! The cluster's checkpoints, policy and signed records.

use counterfoil_verify::{
    Hash, Policy, SignedCheckpoint, VerifierKey,
    record::{OwnerCommand, Record},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The checkpoints of every feed.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CheckpointsResponse {
    /// The head of every feed and branch, with the best cosignatures that the replica holds.
    pub checkpoints: Vec<SignedCheckpoint>,
    /// For each feed that has forked, is retired or is a shard's, the largest checkpoint that has the quorum.
    pub last_cosigned: Vec<SignedCheckpoint>,
}

/// The trust policy that the roster defines.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PolicyResponse {
    /// The policy.
    pub policy: Policy,
    /// The hash to compare out of band before pinning `policy`.
    pub fingerprint: Hash,
    /// The witness keys that no longer count toward the quorum.
    pub retired: Vec<VerifierKey>,
}

/// The signed records that define the roster.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RecordsResponse {
    /// The cluster's id.
    pub cluster: Hash,
    /// Every valid record.
    pub records: Vec<Record>,
}

/// A request that submits one record.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RecordRequest {
    /// The record, with its signatures.
    pub record: Record,
}

/// A request to generate the replica's next key.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RotationRequest {
    /// Whether to replace the witness key too.
    #[serde(default)]
    pub witness: bool,
}

/// A prepared key rotation.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RotationResponse {
    /// The command that admits the new key once owners sign it.
    pub order: OwnerCommand,
}
