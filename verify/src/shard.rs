//! Shards: the epoch records that say which replicas mint, the directives that control the signer, and capabilities.

mod authorization;
mod capability;

pub use authorization::{DirectiveSignatures, InsufficientSignatures};
pub use capability::{Capability, Grant, Redemption};

use crate::Hash;
pub use crate::{
    directive::{DirectiveAction, Mode},
    epoch::{Custody, Epoch, EpochMember, Fence, Thresholds, derive_epoch_origin, is_epoch_origin},
    fencing::{Ballot, EpochNumber, FencingToken},
    kind::{MINT_KIND, REDEMPTION_KIND, SIGNER_KIND, is_shard_kind},
    quorum::majority_size,
    roster::succession::{AppliedExtent, Shard},
};

/// Returns the id of the request or redemption attempt that a shard entry is about. If the entry has a `subject`, it
/// is the first member of `body`, so the rest is not parsed.
pub fn parse_subject(body: &[u8]) -> Option<Hash> {
    let hex = body.strip_prefix(br#"{"subject":""#)?.get(..64)?;
    str::from_utf8(hex).ok()?.parse().ok()
}
