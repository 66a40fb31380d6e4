//! Bundles: the result of a query, with a proof of each match, as JSON Lines.
//!
//! The first line is a [`BundleHeader`], each further line a [`BundleMatch`], and the last a [`BundleTrailer`]. A bundle
//! proves that every receipt in it was logged and matches. Only a replay of the feeds can show that none is missing.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    Hash, Policy, Result, SignedCheckpoint, VerifiedCheckpoint,
    error::{BundleError, Format, Unsupported},
    leaf::{Salt, Time},
    query::Query,
    receipt,
    record::Record,
    roster::Roster,
    verify_leaf,
};

/// The value of [`BundleHeader::format`].
pub const FORMAT: &str = "counterfoil/bundle/v1";

/// The first line of a bundle: the query, and the checkpoints at which it ran.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BundleHeader {
    /// Always [`FORMAT`].
    pub format: String,
    /// When the query ran.
    pub at: Time,
    /// The query.
    pub query: Query,
    /// The body of the query's anchor receipt, if the query has one and it was found.
    pub anchor: Option<String>,
    /// The checkpoints that the result covers.
    pub checkpoints: Vec<SignedCheckpoint>,
    /// The records that lead to the checkpoints' keys, starting with the cluster's first record.
    pub records: Vec<Record>,
}

/// One matching receipt and its inclusion proof.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BundleMatch {
    /// The receipt's id.
    pub id: Hash,
    /// The receipt's logged bytes.
    pub receipt: String,
    /// The receipt's leaf.
    pub leaf: String,
    /// The salt of the leaf's commitment.
    #[serde(with = "const_hex")]
    pub salt: Salt,
    /// The index in [`BundleHeader::checkpoints`] of the checkpoint that `path` leads to.
    pub checkpoint: usize,
    /// The receipt's index in that feed.
    pub index: u64,
    /// The Merkle path.
    pub path: Vec<Hash>,
}

/// The last line of a bundle. A bundle without it is truncated.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BundleTrailer {
    /// The number of matches in the bundle.
    pub receipts: u64,
}

/// Verifies a bundle line by line. [`Policy::begin_bundle`] creates it.
#[derive(Debug)]
pub struct BundleVerifier {
    query: Query,
    checkpoints: Vec<VerifiedCheckpoint>,
    ids: BTreeSet<Hash>,
}

/// A bundle whose every line has been verified.
#[derive(Debug)]
#[non_exhaustive]
pub struct VerifiedBundle {
    /// The query.
    pub query: Query,
    /// The checkpoints that the bundle covers.
    pub checkpoints: Vec<VerifiedCheckpoint>,
    /// The ids of the proved receipts.
    pub ids: BTreeSet<Hash>,
}

impl Policy {
    /// Verifies a bundle's `header`, and returns the verifier for the remaining lines.
    pub fn begin_bundle(&self, header: &BundleHeader) -> Result<BundleVerifier> {
        if header.format != FORMAT {
            return Err(Unsupported::Version(Format::Bundle).into());
        }
        if header.checkpoints.is_empty() {
            return Err(BundleError::NoCheckpoints.into());
        }
        let roster = Roster::from_chain(&header.records)?;
        let mut query = header.query.clone();
        if let Some(anchor_body) = &header.anchor {
            query.resolve_anchor(anchor_body.as_bytes())?;
        }
        let checkpoints =
            header.checkpoints.iter().map(|checkpoint| self.verify_feed(&roster, checkpoint)).collect::<Result<_>>()?;
        Ok(BundleVerifier { query, checkpoints, ids: BTreeSet::new() })
    }
}

impl BundleVerifier {
    /// Verifies that the receipt in `line` was logged, matches the query, and is on no earlier line.
    pub fn verify_match(&mut self, line: &BundleMatch) -> Result<()> {
        let verified = self.checkpoints.get(line.checkpoint).ok_or(BundleError::UnknownCheckpoint(line.id))?;
        let head = &verified.checkpoint.head;
        let body = line.receipt.as_bytes();
        let (leaf_header, _) = verify_leaf(line.leaf.as_bytes(), &line.salt, Some(body), line.index, head, &line.path)?;
        if receipt::id(body)? != line.id {
            return Err(BundleError::IdMismatch(line.id).into());
        }
        if !self.query.matches_leaf_header(&leaf_header) || !self.query.matches_body(body) {
            return Err(BundleError::NotAMatch(line.id).into());
        }
        let is_new = self.ids.insert(line.id);
        if !is_new {
            return Err(BundleError::DuplicateReceipt(line.id).into());
        }
        Ok(())
    }

    /// Verifies the count in `trailer`.
    pub fn finish(self, trailer: &BundleTrailer) -> Result<VerifiedBundle> {
        let match_count = self.ids.len() as u64;
        if trailer.receipts != match_count {
            return Err(BundleError::WrongCount { expected: trailer.receipts, actual: match_count }.into());
        }
        Ok(VerifiedBundle { query: self.query, checkpoints: self.checkpoints, ids: self.ids })
    }
}
