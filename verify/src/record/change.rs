//! The content of records. Their JSON is signed, so every serde name here is fixed.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

use crate::{
    Checkpoint, Hash, SignedCheckpoint, VerifierKey, directive::DirectiveAction, epoch::Epoch, fencing::Ballot,
    leaf::Time,
};

/// A replica's role in its cluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum Role {
    /// Writes a feed, mirrors the other feeds, and cosigns.
    Witness,
    /// Writes a feed and mirrors the other feeds.
    Writer,
    /// Only mirrors feeds.
    Mirror,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// A replica's public keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ReplicaKeys {
    /// The key that opens feeds and authenticates peer links. Its name is the replica's name.
    pub replica: VerifierKey,
    /// The key that cosigns, if the replica is a witness.
    pub witness: VerifierKey,
}

/// The retirement of a key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Retirement {
    /// The key of a replica or of an external witness.
    pub key: VerifierKey,
    /// The final heads of the key's feeds. Members cosign nothing beyond them.
    pub heads: Vec<SignedCheckpoint>,
}

/// A set of entries in one feed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Placements {
    /// A checkpoint whose tree contains the entries. It identifies the branch of a forked feed.
    #[serde(rename = "within")]
    pub checkpoint: Checkpoint,
    /// The entries' indexes, as ascending half-open ranges.
    pub indexes: Vec<(u64, u64)>,
}

impl Placements {
    /// Returns the non-empty intersections of the index ranges with `bounds` and with the checkpoint's tree.
    pub fn ranges_within(&self, bounds: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let lower_bound = bounds.start;
        let upper_bound = bounds.end.min(self.checkpoint.head.size);
        let first_overlap = self.indexes.partition_point(|(_, end)| *end <= lower_bound);
        self.indexes[first_overlap..]
            .iter()
            .take_while(move |(start, _)| *start < upper_bound)
            .map(move |(start, end)| lower_bound.max(*start)..upper_bound.min(*end))
            .filter(|range| !range.is_empty())
    }
}

/// A decision of the owners, other than a change of owners.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum OwnerCommand {
    /// Admits a replica whose keys are known: the cluster's first, or one that rotates its keys.
    Admit {
        /// The replica's keys.
        keys: ReplicaKeys,
        /// The replica's role.
        role: Role,
        /// The retirement of the replica's previous key, in a rotation.
        replaces: Option<Retirement>,
    },
    /// Lets one replica join.
    Invite {
        /// The key that must sign the join. Its name is the joining replica's name.
        key: VerifierKey,
        /// The joining replica's role.
        role: Role,
        /// The key of the replica that accepts the join, and must also sign it.
        issuer: VerifierKey,
        /// The latest time that the join may have.
        expires: Time,
    },
    /// Retires a key.
    Retire(Retirement),
    /// Adds a witness outside the cluster.
    #[serde(rename = "outside_witness")]
    ExternalWitness {
        /// The witness's cosignature key.
        key: VerifierKey,
        /// The URL at which the witness accepts checkpoints.
        url: String,
    },
    /// A tombstone, which erases the bodies of entries.
    Erase {
        /// Why the bodies are erased.
        reason: String,
        /// The entries, by feed.
        placements: Vec<Placements>,
    },
    /// Begins a shard, or its next epoch.
    Epoch(Box<Epoch>),
}

impl OwnerCommand {
    /// The retirement that the command makes, directly or by replacing a key.
    pub fn retirement(&self) -> Option<&Retirement> {
        match self {
            Self::Retire(retirement) | Self::Admit { replaces: Some(retirement), .. } => Some(retirement),
            _ => None,
        }
    }
}

/// The content of a record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Change {
    /// An owner record, which sets the cluster's owners.
    Owners {
        /// The ids of the owner records that it follows: none for the cluster's first, several to settle a conflict.
        previous: Vec<Hash>,
        /// The owners' keys.
        owners: Vec<VerifierKey>,
        /// A key that can sign in place of one owner.
        recovery: Option<VerifierKey>,
        /// The ids of the earlier commands that stay effective.
        #[serde(rename = "keeps")]
        retained_commands: Vec<Hash>,
    },
    /// A command of the owners.
    #[serde(rename = "order")]
    Command {
        /// The id of the owner record that names the signers.
        #[serde(rename = "under")]
        owner_record: Hash,
        /// The command.
        #[serde(rename = "order")]
        command: OwnerCommand,
    },
    /// The single use of an invite.
    Join {
        /// The id of the invite's record.
        invite: Hash,
        /// The joining replica's keys.
        keys: ReplicaKeys,
    },
    /// A replica opens a feed.
    #[serde(rename = "open")]
    OpenFeed {
        /// The replica's key.
        replica: VerifierKey,
        /// The feed's key, whose name is the origin.
        feed: VerifierKey,
        /// The nonce from which the replica derived the feed's key.
        nonce: Hash,
    },
    /// Endorses an epoch record. A majority of the previous epoch's group cosigns it.
    Activate {
        /// The id of the endorsed record.
        epoch: Hash,
        /// The ceremony attempt in which the group endorsed it.
        ballot: Ballot,
    },
    /// A directive for a shard's signer. It is logged in the shard's feed, and is never part of the roster.
    #[serde(rename = "direct")]
    Directive {
        /// The shard's name.
        shard: String,
        /// The number of directives that the signer had applied when this one was created. It prevents replay.
        #[serde(rename = "basis")]
        prior_directive_count: u64,
        /// What the signer must do.
        #[serde(rename = "act")]
        action: DirectiveAction,
    },
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Head;

    #[test]
    fn ranges_are_clipped_to_the_bounds_and_the_tree() {
        let checkpoint = Checkpoint { origin: "feed".into(), head: Head { size: 10, root: Hash::default() } };
        let placements = Placements { checkpoint, indexes: vec![(0, 2), (3, 6), (6, 6), (8, 20)] };
        assert_eq!(Vec::from_iter(placements.ranges_within(4..100)), [4..6, 8..10]);
        assert_eq!(placements.ranges_within(2..3).count(), 0);
    }
}
