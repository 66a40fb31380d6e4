//! Verification of checkpoints and proofs under a policy. Only these functions construct the `Verified` types.

use serde::Serialize;

use crate::{
    Checkpoint, Error, Hash, Head, Policy, Proof, Result, SignedCheckpoint, VerifierKey,
    error::RecordError,
    kind,
    leaf::{self, LeafHeader, Salt, Time},
    merkle,
    proof::ProofExtra,
    receipt,
    record::Record,
    roster::Roster,
};

/// A witness of the policy whose cosignature is valid.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Cosigner {
    /// The witness's name in the policy.
    pub name: String,
    /// The witness's key.
    pub key: VerifierKey,
    /// The cosignature's timestamp, if the key's type has one.
    pub time: Option<Time>,
}

/// A checkpoint that a trusted log signed and the quorum cosigned.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct VerifiedCheckpoint {
    /// The signed origin and head.
    #[serde(flatten)]
    pub checkpoint: Checkpoint,
    /// The log's key.
    pub log_key: VerifierKey,
    /// Each witness that cosigned, once.
    pub cosigners: Vec<Cosigner>,
    /// The latest time at which a quorum of the cosigners knew of no larger tree.
    pub cosigned_at: Option<Time>,
}

/// An entry that is proved to be in a log that the policy trusts.
#[derive(Debug, Clone)]
pub struct VerifiedReceipt<'a> {
    checkpoint: VerifiedCheckpoint,
    leaf_header: LeafHeader<'a>,
    salt: Salt,
    commitment: Hash,
    /// The entry's body and its id, unless the proof omits the body.
    body_and_id: Option<(&'a [u8], Hash)>,
    epoch_record: Option<Record>,
}

impl<'a> VerifiedReceipt<'a> {
    /// The checkpoint whose tree contains the entry.
    pub fn checkpoint(&self) -> &VerifiedCheckpoint {
        &self.checkpoint
    }

    /// The entry's kind, writer and logging time.
    pub fn stamp(&self) -> LeafHeader<'a> {
        self.leaf_header
    }

    /// The record of the entry's epoch, if the entry is in a shard's feed.
    pub fn epoch_record(&self) -> Option<&Record> {
        self.epoch_record.as_ref()
    }

    /// The entry's bytes, unless the proof omits them.
    pub fn body(&self) -> Option<&'a [u8]> {
        self.body_and_id.map(|(body, _)| body)
    }

    /// The entry's id, unless the proof omits the body.
    pub fn id(&self) -> Option<Hash> {
        self.body_and_id.map(|(_, id)| id)
    }

    /// Verifies that the entry is the receipt `json`, and returns its id. The comparison is by id if the proof has the
    /// body, and otherwise byte for byte.
    pub fn bind_receipt(&self, json: &[u8]) -> Result<Hash> {
        let given = receipt::id(json)?;
        if !kind::is_receipt_kind(self.leaf_header.kind) {
            return Err(Error::OtherKind(self.leaf_header.kind.into()));
        }
        match self.id() {
            Some(proved) if proved != given => Err(Error::OtherReceipt { proved, given }),
            None if leaf::compute_commitment(&self.salt, receipt::trim_whitespace(json)) != self.commitment => {
                Err(Error::OtherBytes)
            }
            _ => Ok(given),
        }
    }
}

/// Verifies that `leaf` is at `index` in the tree `head`, and that it commits to `body` if that is given. Returns the
/// leaf's header and commitment.
pub fn verify_leaf<'a>(
    leaf: &'a [u8],
    salt: &Salt,
    body: Option<&[u8]>,
    index: u64,
    head: &Head,
    path: &[Hash],
) -> Result<(LeafHeader<'a>, Hash)> {
    merkle::verify_inclusion(merkle::hash_leaf(leaf), index, head, path)?;
    let (encoded_header, commitment) = leaf::split_leaf(leaf)?;
    let leaf_header = LeafHeader::decode(encoded_header)?;
    if body.is_some_and(|body| leaf::compute_commitment(salt, body) != commitment) {
        return Err(Error::AlteredBody);
    }
    Ok((leaf_header, commitment))
}

impl Policy {
    /// Verifies a Counterfoil proof: the records, the log's signature, the Merkle path, the body, and the quorum.
    ///
    /// The quorum comes last, so that invalid evidence is never reported as merely incomplete.
    pub fn verify<'a>(&self, proof: &'a Proof) -> Result<VerifiedReceipt<'a>> {
        let ProofExtra { leaf, salt, records, body } = ProofExtra::from_proof(proof)?;
        let origin = proof.checkpoint.origin();
        let (roster, log_key) = self.resolve_feed_key(&records, origin)?;
        proof.checkpoint.note().verify(&log_key)?;
        let (leaf_header, commitment) =
            verify_leaf(leaf, &salt, body, proof.index, &proof.checkpoint.head(), &proof.path)?;
        let body_and_id = match body {
            Some(body) => Some((body, receipt::id(body)?)),
            None => None,
        };
        let epoch_record = roster.get_epoch_feed(origin).map(|feed| feed.record.clone());
        if epoch_record.is_some() != kind::is_shard_kind(leaf_header.kind) {
            return Err(RecordError::KindNotAllowed { kind: leaf_header.kind.into(), origin: origin.into() }.into());
        }
        let checkpoint = self.verify_feed_quorum(&roster, &proof.checkpoint, &log_key)?;
        Ok(VerifiedReceipt { checkpoint, leaf_header, salt, commitment, body_and_id, epoch_record })
    }

    /// Verifies any listed log's proof of the raw leaf `entry`. The `extra` line is ignored.
    pub fn verify_entry(&self, proof: &Proof, entry: &[u8]) -> Result<VerifiedCheckpoint> {
        let log_key = self.find_listed_signer(&proof.checkpoint)?;
        merkle::verify_inclusion(merkle::hash_leaf(entry), proof.index, &proof.checkpoint.head(), &proof.path)?;
        self.verify_quorum(&proof.checkpoint, log_key)
    }

    /// Verifies a checkpoint of a log that the policy lists.
    pub fn verify_checkpoint(&self, checkpoint: &SignedCheckpoint) -> Result<VerifiedCheckpoint> {
        let log_key = self.find_listed_signer(checkpoint)?;
        self.verify_quorum(checkpoint, log_key)
    }

    /// Verifies a checkpoint of a feed that the policy lists, or that `roster` leads to from the policy's owners.
    pub fn verify_feed(&self, roster: &Roster, checkpoint: &SignedCheckpoint) -> Result<VerifiedCheckpoint> {
        let log_key = roster.get_trusted_key(self, checkpoint.origin())?;
        checkpoint.note().verify(log_key)?;
        self.verify_feed_quorum(roster, checkpoint, log_key)
    }

    /// Returns the roster of `records` and the key of the feed `origin`. `records` must be exactly its trust chain.
    pub(crate) fn resolve_feed_key(&self, records: &[Record], origin: &str) -> Result<(Roster, VerifierKey)> {
        let roster = Roster::from_chain(records)?;
        let key = roster.get_trusted_key(self, origin)?.clone();
        let opens_other_key = roster.feed_openings().get(origin).is_some_and(|opening| opening.key != key);
        if opens_other_key || roster.get_trust_chain(origin) != records {
            return Err(RecordError::WrongTrustChain(origin.into()).into());
        }
        Ok((roster, key))
    }

    /// A replica's feed needs this policy's quorum. A shard's feed needs a majority of its group and, unless this
    /// policy has `quorum none`, one cosigner that this policy lists.
    fn verify_feed_quorum(
        &self,
        roster: &Roster,
        checkpoint: &SignedCheckpoint,
        log_key: &VerifierKey,
    ) -> Result<VerifiedCheckpoint> {
        let Some(epoch_feed) = roster.get_epoch_feed(checkpoint.origin()) else {
            return self.verify_quorum(checkpoint, log_key);
        };
        let verified = epoch_feed.quorum.verify_quorum(checkpoint, log_key)?;
        let requires_cosigner = !self.is_quorum_met(|_| false);
        let is_listed = |cosigner: &Cosigner| self.witnesses.iter().any(|witness| witness.key == cosigner.key);
        if requires_cosigner && !verified.cosigners.iter().any(is_listed) {
            let needed = "one of its own witnesses among the shard's; pin the cluster's current policy".into();
            return Err(Error::NoQuorum { needed, cosigners: Vec::new() });
        }
        Ok(verified)
    }

    /// Verifies the cosignatures of `checkpoint`. The caller has verified the signature of `log_key`.
    fn verify_quorum(&self, checkpoint: &SignedCheckpoint, log_key: &VerifierKey) -> Result<VerifiedCheckpoint> {
        let mut cosigners = Vec::new();
        let mut unsupported_keys = Vec::new();
        for witness in &self.witnesses {
            match checkpoint.note().verify_signatures_by(&witness.key) {
                Ok(None) => {}
                Ok(Some(seconds)) => cosigners.push(Cosigner {
                    name: witness.name.clone(),
                    key: witness.key.clone(),
                    time: seconds.map(Time::from_seconds),
                }),
                Err(Error::Unsupported(_)) => unsupported_keys.push(&witness.key),
                Err(error) => return Err(error),
            }
        }
        let find_cosigner = |key: &VerifierKey| cosigners.iter().find(|cosigner| cosigner.key == *key);
        if self.is_quorum_met(|key| find_cosigner(key).is_some()) {
            let cosigned_at = self.get_quorum_time(|key| find_cosigner(key)?.time);
            let checkpoint = Checkpoint { origin: checkpoint.origin().into(), head: checkpoint.head() };
            return Ok(VerifiedCheckpoint { checkpoint, log_key: log_key.clone(), cosigners, cosigned_at });
        }
        // An unsupported key is reported only if the verdict depends on it.
        if let Some(unsupported_key) = unsupported_keys.first()
            && self.is_quorum_met(|key| find_cosigner(key).is_some() || unsupported_keys.contains(&key))
        {
            return Err(unsupported_key.build_unsupported_error());
        }
        Err(Error::NoQuorum {
            needed: self.describe_quorum(),
            cosigners: cosigners.into_iter().map(|cosigner| cosigner.name).collect(),
        })
    }
}
