//! Checking a whole evidence file: a proof, a bundle, or evidence of a fork.
//!
//! [`Policy::verify`](crate::Policy::verify) shows that some entry was logged. The functions here also bind that entry
//! to the caller's [`Subject`], and to the [`EnvelopeSigner`] that must have signed it.

mod bundle_lines;
mod error;
mod finding;
mod signer;
mod subject;
#[cfg(test)]
mod tests;

pub use bundle_lines::{BundleFinding, verify_bundle_lines};
pub use error::EvidenceError;
pub use finding::{CapabilityFinding, EntryFinding, Evidence, EvidenceFinding, ForkFinding};
pub use signer::EnvelopeSigner;
pub use subject::{Subject, SubjectMatch};
