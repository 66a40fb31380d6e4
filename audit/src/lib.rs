//! Checking a Counterfoil cluster, or any C2SP tiled log, without trusting whoever serves it.
//!
//! - [`Source::audit`] hashes every entry of a replica, a data directory or a tiled log, and verifies the resulting
//!   heads under a [`Policy`](counterfoil_verify::Policy).
//! - [`Source::check_completeness`] also runs a query over every entry, to show that its result omits nothing.
//! - [`Monitor`] compares the replicas' checkpoints with each other and with its saved state, and raises [`Alert`]s.
//!
//! Every function blocks, so call it outside async code. Nothing is printed: progress goes to a callback.
//!
//! ```no_run
//! use counterfoil_audit::{Source, Verdict};
//! use counterfoil_client::Client;
//! use counterfoil_verify::Policy;
//!
//! # fn example(token: &str) -> Result<(), Box<dyn std::error::Error>> {
//! let policy: Policy = std::fs::read_to_string("trust.policy")?.parse()?;
//! let client = Client::builder("https://a.example:4680").token(token).build_blocking()?;
//!
//! let report = Source::Replica(client).audit(&policy, &|progress| eprintln!("hashed {}", progress.increment))?;
//! match Verdict::from_report(&report, &[]) {
//!     Verdict::Passed => println!("{} entries verify", report.entry_count),
//!     Verdict::Unconfirmed { reason } => println!("try again later: {reason}"),
//!     Verdict::Failed { problems, forked_origins } => println!("problems: {problems:?}; forks: {forked_origins:?}"),
//! }
//! # Ok(()) }
//! ```
//!
//! An audit that finds a replica's entries wrong returns them in its [`AuditReport`], so always read the [`Verdict`].
//! An [`Error`] means that the audit could not finish; its [`kind`](Error::kind) may still be a failed verification.

#![warn(missing_docs)]

mod bundle;
mod completeness;
mod error;
mod freshness;
mod monitor;
mod pem_key;
mod progress;
mod replay;
mod source;
mod tiles;
mod verdict;

pub use bundle::verify_bundle;
pub use completeness::{ClaimedResult, CompletenessOptions};
pub use counterfoil_client::ErrorKind;
pub use counterfoil_log::audit::{AuditReport, FeedReport};
pub use error::{Error, Result, classify_storage_error};
pub use freshness::find_stale_heads;
pub use monitor::{Alert, AlertKind, Monitor, MonitorOptions, MonitorState, Round};
pub use pem_key::PemPublicKey;
pub use progress::{Progress, ProgressCallback};
pub use source::{Credentials, Source};
pub use tiles::TileStore;
pub use verdict::Verdict;
