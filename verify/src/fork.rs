//! Evidence that one feed's key signed two histories.

use serde::{Deserialize, Serialize};

use crate::{
    Hash, Head, Policy, Result, SignedCheckpoint, VerifierKey,
    error::{ForkError, Format, Unsupported},
    merkle,
    record::Record,
};

/// The value of [`Fork::format`].
pub const FORMAT: &str = "counterfoil/fork/v1";

/// Two signed checkpoints of one feed, and a proof that the longer has another root at the shorter's size.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Fork {
    /// Always `counterfoil/fork/v1`.
    pub format: String,
    /// The records that lead to the feed's key.
    pub records: Vec<Record>,
    /// The checkpoint with the smaller size, or either one if the sizes are equal.
    pub shorter: SignedCheckpoint,
    /// The other checkpoint.
    pub longer: SignedCheckpoint,
    /// The root that the tree of `longer` has at the size of `shorter`.
    pub other_root: Hash,
    /// The consistency proof from `other_root` to `longer`.
    pub proof: Vec<Hash>,
}

impl Policy {
    /// Verifies that a feed forked, and returns the key that signed both checkpoints. No cosignature is needed.
    pub fn verify_fork(&self, fork: &Fork) -> Result<VerifierKey> {
        let Fork { format, records, shorter, longer, other_root, proof } = fork;
        if format != FORMAT {
            return Err(Unsupported::Version(Format::Fork).into());
        }
        if shorter.origin() != longer.origin() {
            return Err(ForkError::DifferentOrigins(shorter.origin().into(), longer.origin().into()).into());
        }
        let (_, feed_key) = self.resolve_feed_key(records, shorter.origin())?;
        shorter.note().verify(&feed_key)?;
        longer.note().verify(&feed_key)?;
        let shorter_size = shorter.head().size;
        merkle::verify_consistency(&Head { size: shorter_size, root: *other_root }, &longer.head(), proof)?;
        if *other_root == shorter.head().root {
            return Err(ForkError::Consistent { shorter_size, longer_size: longer.head().size }.into());
        }
        Ok(feed_key)
    }
}
