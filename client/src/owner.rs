//! Operations that need owners' signatures: membership, owner changes, shards, directives, ceremonies and erasure.
//!
//! Most take two steps. A `build_*` method of [`OwnerSession`] returns an unsigned [`Record`], after checking whatever
//! the replica supplied for it. [`OwnerSession::propose`] then signs the record with the available keys, and commits it
//! if they are enough. Otherwise the record can be carried to the other owners, and passed to [`commit_record`].
//!
//! ```no_run
//! use counterfoil_client::owner::{OwnerKey, OwnerSession, ProposalOutcome};
//!
//! # async fn example(client: counterfoil_client::Client, key: counterfoil_verify::SigningKey)
//! # -> counterfoil_client::owner::Result<()> {
//! let session = OwnerSession::open(&client).await?;
//! let retirement = session.build_retirement("replica-3").await?;
//! let outcome = session.propose(&retirement, &[OwnerKey::Required(key)]).await?;
//! if let ProposalOutcome::Pending { record, missing_count } = outcome {
//!     println!("{missing_count} more owners must sign:\n{}", record.as_str());
//! }
//! # Ok(()) }
//! ```
//!
//! Nothing here prints or prompts. [`blocking`] has the same operations for synchronous code.
//!
//! [`Record`]: counterfoil_verify::record::Record

pub mod blocking;
mod ceremony;
mod ceremony_record;
mod erasure;
mod error;
mod health;
mod members;
mod owners;
mod proposal;
mod session;
mod shards;

pub use ceremony::{
    CeremonyEvent, CeremonyOutcome, CeremonyParticipants, CeremonyRequest, ReadBackPrompt, Unattended, commit_ceremony,
    sign_as_witness,
};
pub use ceremony_record::CeremonyRecord;
pub use erasure::{
    ErasureConfirmation, ErasureEvent, ErasureOutcome, ErasurePreview, ErasureRequest, ErasureSelection,
};
pub use error::{OwnerError, Result};
pub use health::{check_convergence, check_shard_active};
pub use members::{InviteOptions, PreparedInvite};
pub use owners::{OwnerSet, RecoveryOption};
pub use proposal::{OwnerKey, ProposalOutcome, ProposalSigners, check_proposal_signatures, commit_record};
pub use session::OwnerSession;
pub use shards::{ShardConfig, open_quarantine_case};
