//! The rules that a record, or a chain of records, can violate.

use crate::{
    Hash,
    fencing::{EpochNumber, FencingToken},
    quorum::MAX_WITNESSES,
};

/// The violated rule in an [`Error::BadRecord`](super::Error::BadRecord).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// The roster has no owner record.
    #[error("the cluster's owner record is not known here yet")]
    NoOwnerRecord,
    /// This many owner records have no successor. A record that follows all of them resolves the conflict.
    #[error("{0} owner changes conflict; their owners must sign a record that settles them")]
    OwnerConflict(usize),
    /// The record lacks this many signatures.
    #[error("the record lacks {0} of the signatures that it needs")]
    MissingSignatures(usize),
    /// The signature lines are not strictly sorted by name and key ID.
    #[error("the record's signatures are repeated or out of order")]
    UnsortedSignatures,
    /// A signature line is by a key that may not sign the record.
    #[error("the key {key_name:?} is not an authorized signer of the record {record_id}")]
    UnauthorizedSigner {
        /// The name on the signature line.
        key_name: String,
        /// The signed record.
        record_id: Hash,
    },
    /// The cited record with this id is not among the valid records.
    #[error("the cited record {0} is not known here")]
    UnknownRecord(Hash),
    /// The cited record with this id must be an owner record.
    #[error("the cited record {0} is not an owner record")]
    NotAnOwnerRecord(Hash),
    /// The cited record with this id must be an invite.
    #[error("the cited record {0} is not an invite")]
    NotAnInvite(Hash),
    /// The cited record with this id must be an epoch record.
    #[error("the cited record {0} is not an epoch record")]
    NotAnEpoch(Hash),
    /// The owner list is empty, or the owner and recovery keys are not distinct Ed25519 keys.
    #[error("the owners must be one or more distinct Ed25519 keys, distinct from the recovery key too")]
    InvalidOwners,
    /// The owner record with this id follows no record, and is not this cluster's first.
    #[error("the owner record {0} founds another cluster")]
    OtherCluster(Hash),
    /// An epoch record cites an owner record with a single owner.
    #[error("a shard takes two owners, and the cluster has one")]
    ShardNeedsTwoOwners,
    /// The replica with this name has a replica key or a witness key of the wrong type.
    #[error("the keys of the replica {0:?} must be an Ed25519 key and an Ed25519 cosignature key")]
    InvalidReplicaKeys(String),
    /// A replica joins under another name than its invite's.
    #[error("the invite is for another name: {invited_name:?}, not {replica_name:?}")]
    InviteNameMismatch {
        /// The name of the invite's key.
        invited_name: String,
        /// The name of the joining replica.
        replica_name: String,
    },
    /// The join is dated after the expiry of the invite with this id.
    #[error("the invite {0} has expired")]
    InviteExpired(Hash),
    /// This origin is not the one that the replica key and the feed key derive.
    #[error("the feed origin {0:?} is not derived from the replica's and the feed's Ed25519 keys")]
    UnderivedOrigin(String),
    /// An activation endorses the first epoch record with this id.
    #[error("the record {0} begins a first epoch, which needs no endorsement")]
    FirstEpochActivation(Hash),
    /// A directive was submitted to the roster.
    #[error("the record is a directive, which must be sent to its shard")]
    UnexpectedDirective,
    /// The external witness key with this label is of the wrong type.
    #[error("the witness key {0} must be an Ed25519 cosignature key (type 04)")]
    InvalidWitnessKey(String),
    /// An external witness has an invalid URL, which is not quoted because it may hold a password.
    #[error("a witness needs an http or https URL of printable ASCII characters")]
    InvalidWitnessUrl,
    /// A tombstone has a blank reason.
    #[error("an erasure needs a reason")]
    MissingErasureReason,
    /// A tombstone's index ranges for the feed with this origin are not sorted.
    #[error("the erased index ranges of the feed {0:?} must ascend")]
    UnsortedErasureRanges(String),
    /// A proof's records are not exactly the trust chain of the feed with this origin.
    #[error("the records are not the ones that lead to the key of the feed {0:?}")]
    WrongTrustChain(String),
    /// A shard entry is in a replica's feed, or another entry is in a shard's feed.
    #[error("an entry of the kind {kind:?} is not allowed in the feed {origin:?}")]
    KindNotAllowed {
        /// The entry's kind.
        kind: String,
        /// The feed's origin.
        origin: String,
    },
    /// An epoch record is invalid in itself.
    #[error(transparent)]
    Epoch(#[from] EpochError),
}

/// A rule of [`Epoch::validate`](crate::shard::Epoch::validate).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EpochError {
    /// The reason is blank, too long, or contains a control character.
    #[error("the reason must be one sentence, of at most 200 characters")]
    InvalidReason,
    /// The reason continues with this second sentence.
    #[error("the reason must be one sentence, and {0:?} reads as a second")]
    SecondSentence(String),
    /// The shard key with this label is of the wrong type.
    #[error("the shard's key {0} must be Ed25519")]
    InvalidKey(String),
    /// This epoch has a previous record and is the first, or has none and is not the first.
    #[error("epoch {0} is invalid: epoch 1 must follow no record, and every other epoch must follow one")]
    InvalidPrevious(EpochNumber),
    /// The epoch number or the fencing token is out of range.
    #[error("epoch {0} or token {1} is out of range: both start at 1, and a token is below 2^53")]
    OutOfRange(EpochNumber, FencingToken),
    /// The group of this size is empty, too large, or repeats a key or has one of the wrong type.
    #[error("a group is 1 to {MAX_WITNESSES} distinct witnesses, and this one lists {0}")]
    InvalidGroup(usize),
    /// This number of minters is not allowed with the epoch's fence.
    #[error("a shard has one minter, or on etcd any number of its group; this one has {0}")]
    InvalidMinterCount(usize),
    /// The machine threshold does not fit the custody and the group.
    #[error(
        "the machine threshold {m_code} of {n_code} is invalid: a threshold key needs 2 or more of the group, and any \
         other key needs 1 minter"
    )]
    InvalidCodeThreshold {
        /// The number of machines that must sign.
        m_code: u16,
        /// The number of machines that hold the key or a share.
        n_code: u16,
    },
    /// The owner threshold does not fit the directive signers.
    #[error(
        "the owner threshold {m_pol} of {n_pol} is invalid: m_pol must be from 1 to the number of owners, and n_pol \
         the number of distinct owners listed"
    )]
    InvalidPolicyThreshold {
        /// The number of owners who must sign.
        m_pol: u16,
        /// The number of owners who may sign.
        n_pol: u16,
    },
}
