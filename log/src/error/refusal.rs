//! Well-formed requests that this replica's role, a quota or the cluster's state forbids.

use counterfoil_verify::{Hash, leaf::Time};

/// Why a request was refused.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error("the replica {name} is a read-only mirror; write to another")]
    ReadOnlyMirror { name: String },
    #[error("the replica {name} is no longer a member; use another")]
    NotAMember { name: String },

    #[error("the record {record} is not a request to join")]
    NotAJoinRequest { record: Hash },
    #[error("the invite {invite} is not in force: it may still need a second owner's signature")]
    InviteNotEffective { invite: Hash },
    #[error("the request to use the invite {invite} does not match its sender's key or the invite's time")]
    JoinRequestMismatch { invite: Hash },
    #[error("the invite {invite} has been used; ask for a new one")]
    InviteUsed { invite: Hash },
    #[error("the invite {invite} has expired (at {expires}); ask for a new one")]
    InviteExpired { invite: Hash, expires: Time },
    #[error("the record {record} is neither an owner record nor an owners' command")]
    NotAnOwnerChange { record: Hash },
    #[error("the cluster has changed since the record {record} was proposed; propose it again")]
    StaleProposal { record: Hash },
    #[error("the record {record} is a ceremony's record; commit it with `counterfoil ceremony commit`")]
    CeremonyRecord { record: Hash },
    #[error("a shard has the name {shard} already; only a ceremony changes it")]
    ShardExists { shard: String },
    #[error("the record {record} would leave the cluster without a witness; invite another replica first")]
    NoWitnessLeft { record: Hash },

    #[error("{origin} has used up its quota of branches ({limit})")]
    BranchQuotaExceeded { origin: String, limit: usize },
    #[error("{writer} has used up its quota of space ({limit_bytes} bytes); raise --member-quota, or retire it")]
    SpaceQuotaExceeded { writer: String, limit_bytes: u64 },
    #[error("{writer} has used up its quota of feeds ({limit}); rotate its key, or retire it")]
    FeedQuotaExceeded { writer: String, limit: usize },

    #[error("{url} is not a checkpoint of {origin} as this replica holds it; keep a copy, then remove its directory")]
    ForeignCheckpoint { url: String, origin: String },
    #[error("cannot read {key}: {cause}; if that persists, delete the object and a peer will repair it")]
    UnreadableObject {
        key: String,
        #[source]
        cause: super::Error,
    },
    #[error("{url} belongs to another data directory, of {replica:?}; stop this replica, which that one replaces")]
    BucketTakenOver { url: String, replica: String },
    #[error(
        "{url} belongs to another data directory, of {replica:?}; give each replica its own prefix, or pass --recover \
         to replace that one"
    )]
    BucketClaimed { url: String, replica: String },
    #[error(
        "{url} belongs to another cluster; choose another prefix; to recover it, first restore that replica's keys or \
         join its cluster"
    )]
    ForeignBucket { url: String },
    #[error("this replica's segments are in {bound_url}; copy all of it to {url} first, or leave out --bucket")]
    BucketNotCopied { bound_url: String, url: String },
    #[error("{url} holds no segments; check the URL")]
    NothingToRecover { url: String },
    #[error("{url} holds unclaimed segments; pass --recover")]
    UnclaimedSegments { url: String },
    #[error(
        "cannot recover {url}, and no peer has it; put a good copy there and start again, or add --accept-loss to \
         continue without it and the rest of its feed"
    )]
    UnrecoverableObject { url: String },
    #[error(
        "{url} has entries that this replica lacks; if no peer sends them, restore any object that the log reports as \
         bad and start once with --recover; deleting the object discards them"
    )]
    UnknownObject { url: String },
}
