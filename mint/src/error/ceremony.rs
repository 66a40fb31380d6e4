//! Errors of the steps that create a shard or change its epoch.

use counterfoil_shard::ShardErrorKind;
use counterfoil_verify::{
    Hash,
    shard::{EpochNumber, FencingToken},
};

/// Why an epoch cannot be planned, activated or post-checked.
#[derive(Debug, thiserror::Error)]
pub enum CeremonyError {
    #[error(transparent)]
    InvalidReason(counterfoil_verify::Error),
    #[error("a shard needs two distinct owners, but the cluster has {owner_count}; run `counterfoil owner add`")]
    TooFewOwners { owner_count: usize },
    #[error("shard {shard} already exists; only a ceremony changes it")]
    ShardExists { shard: String },
    #[error("the shard is at epoch {epoch} and token {token}, not at the values read back; start again")]
    ReadBackMismatch { epoch: EpochNumber, token: FencingToken },
    #[error("the directive is not a freeze of the shard's current epoch, {epoch}; start again")]
    StaleFreeze { epoch: EpochNumber },

    #[error("the group is empty; a group has 1 to 7 distinct witnesses")]
    EmptyGroup,
    #[error("{name:?} is not the name of exactly one witness; `counterfoil status` lists the replicas")]
    UnknownWitness { name: String },
    #[error("on etcd the minter is elected; omit --minter, or add --fence embedded")]
    MinterWithEtcd,
    #[error("--m-code {m_code} counts the holders of a threshold key; add --custody frost")]
    ThresholdWithoutFrost { m_code: u16 },
    #[error("a majority of the new group must be up, but {up_count} of {group_size} are; choose it with --group")]
    NewGroupDown { up_count: usize, group_size: usize },
    #[error("the minter {name:?} must be in the group, and up")]
    MinterUnavailable { name: String },
    #[error("no minter of the group was started with --etcd")]
    NoEtcdMinter,
    #[error("the new key {key_id} has signed for a purpose; give --custody another label")]
    KeyUsedByPurpose { key_id: String },

    #[error("record {record_id} is not the record of a ceremony")]
    NotCeremonyRecord { record_id: Hash },
    #[error("two distinct owners must sign the record")]
    InvalidRecord(#[source] counterfoil_verify::Error),
    #[error("another ceremony has ended since epoch {epoch} was proposed; start again from step 1")]
    StaleProposal { epoch: EpochNumber },
    #[error("the owners have changed since epoch {epoch} was proposed; start again from step 1")]
    OwnersChanged { epoch: EpochNumber },
    #[error("the group has its majority back; start again from step 1, without --force")]
    ForceNotNeeded,
    #[error("the record's cut omits a final batch, which ends at entry {final_size}; start again from step 1")]
    CutOmitsFinalBatch { final_size: u64 },
    #[error("a majority of the group of epoch {epoch} is not up; bring it back, or start again with --force")]
    GroupDown { epoch: EpochNumber },
    #[error("a majority of the group did not endorse the record in {attempt_count} attempts; commit it again")]
    NotEndorsed { attempt_count: u32 },

    #[error("shard {shard} has had no ceremony")]
    NoCeremony { shard: String },
    #[error("the post-check of epoch {epoch} failed: the old batch was not refused, or the epoch has changed")]
    PostCheckFailed { epoch: EpochNumber },
}

impl CeremonyError {
    pub(super) fn kind(&self) -> ShardErrorKind {
        match self {
            Self::StaleFreeze { .. } | Self::StaleProposal { .. } => ShardErrorKind::StaleEpoch,
            Self::NewGroupDown { .. } | Self::GroupDown { .. } | Self::NotEndorsed { .. } => ShardErrorKind::NoMajority,
            Self::EmptyGroup
            | Self::UnknownWitness { .. }
            | Self::MinterWithEtcd
            | Self::ThresholdWithoutFrost { .. }
            | Self::MinterUnavailable { .. }
            | Self::NoEtcdMinter
            | Self::NotCeremonyRecord { .. } => ShardErrorKind::InvalidRequest,
            Self::InvalidReason(_)
            | Self::TooFewOwners { .. }
            | Self::ShardExists { .. }
            | Self::ReadBackMismatch { .. }
            | Self::KeyUsedByPurpose { .. }
            | Self::InvalidRecord(_)
            | Self::OwnersChanged { .. }
            | Self::ForceNotNeeded
            | Self::CutOmitsFinalBatch { .. }
            | Self::NoCeremony { .. }
            | Self::PostCheckFailed { .. } => ShardErrorKind::Blocked,
        }
    }
}
