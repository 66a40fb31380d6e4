//! The replicas in a roster, and the feeds that they open.

use crate::{
    Hash, VerifierKey,
    record::{Record, ReplicaKeys, Retirement, Role},
};

/// Whether a replica may still take part in the cluster.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MemberStatus {
    /// The replica's admission is effective, and its key is not retired.
    Active,
    /// The replica's key was retired or replaced.
    Retired(Retirement),
    /// The replica's admission is not effective: an owner change did not retain it, or its invite was used twice.
    Suspended,
}

/// A replica that was admitted at some time.
#[derive(Debug, Clone)]
pub struct Member {
    /// The replica's public keys.
    pub keys: ReplicaKeys,
    /// The replica's role. A witness beyond the seventh is a writer.
    pub role: Role,
    /// Whether the replica may still take part.
    pub status: MemberStatus,
    /// The replica key that this member's key replaced.
    pub replaced_key: Option<VerifierKey>,
    /// The `Admit` command, or the invite and the join.
    pub(super) admission_records: Vec<Record>,
    /// Whether the admission is effective. A retirement does not change this, so old proofs still verify.
    pub(super) is_admission_effective: bool,
}

impl Member {
    /// The replica's name.
    pub fn name(&self) -> &str {
        self.keys.replica.name()
    }

    /// Returns true if the replica may still take part.
    pub fn is_active(&self) -> bool {
        self.status == MemberStatus::Active
    }
}

/// A feed that a member has opened.
#[derive(Debug, Clone)]
pub struct FeedOpening {
    /// The feed's key, whose name is the origin.
    pub key: VerifierKey,
    /// The key of the replica that writes the feed.
    pub replica: VerifierKey,
    /// The nonce from which the replica derived the feed's key.
    pub nonce: Hash,
    pub(super) record: Record,
}
