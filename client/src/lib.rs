//! The client of Counterfoil's HTTP API.
//!
//! [`Client`] is async and needs a Tokio runtime. [`blocking::Client`] has the same methods for synchronous code.
//!
//! ```no_run
//! use counterfoil_client::{AppendOptions, Client, MintOptions, QueryOptions};
//! use counterfoil_verify::{Policy, SigningKey, query::Query};
//! use futures_util::TryStreamExt;
//!
//! # async fn example(token: &str, policy: Policy, key: SigningKey) -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::builder("https://a.example:4680,https://b.example:4680").token(token).policy(policy).build()?;
//!
//! // Append a receipt, and verify its inclusion proof under the policy.
//! let receipt = br#"{"action": "refund", "order": 1042}"#;
//! let appended = client.append_receipt(receipt, AppendOptions::default()).await?;
//! println!("{}", client.get_verified_proof(appended.id).await?.proof());
//!
//! // Run a query. The stream fetches pages as it is read.
//! let mut query = Query::default();
//! query.add_filter("where", "action=refund", counterfoil_api::now())?;
//! let mut matches = client.query_receipts(&QueryOptions::new(query));
//! while let Some(found) = matches.try_next().await? {
//!     println!("{} {}", found.id, found.receipt);
//! }
//!
//! // Mint a single-use capability for a request, and redeem it.
//! let capability = client.mint(&key, &MintOptions::new(appended.id)).await?;
//! let redeemed = client.redeem(&key, &capability, appended.id, "attempt-1").await?;
//! assert_eq!(redeemed.request(), appended.id);
//! # Ok(()) }
//! ```
//!
//! # Trust
//!
//! A minted capability, a [`Redeemed`] and a [`VerifiedProof`] have been verified under the client's policy. Without a
//! policy, the methods that return them fail with [`Error::PolicyRequired`] and send nothing. Every other response is
//! the replica's unverified statement, including those of [`Client::mint_unverified`] and
//! [`Client::redeem_unverified`].
//!
//! # Retries and failover
//!
//! A request goes to the URL that last worked. If that replica is unavailable, the request goes to the next URL, and
//! once every URL has failed the client backs off according to its [`RetryPolicy`]. A request that may have reached a
//! replica is repeated only if that cannot duplicate its effect. Each method that writes documents its rule.

#![warn(missing_docs)]

mod batcher;
pub mod blocking;
mod builder;
mod client;
mod error;
pub mod owner;
mod routes;
mod transport;
mod verifier;

pub use builder::ClientBuilder;
pub use client::Client;
pub use error::{Error, ErrorKind, ProofMismatch, Result};
pub use routes::{
    append::{AppendOptions, AppendQueue, AppendedBatch, AppendedReceipt, ReceiptBatch, ReceiptKind},
    capabilities::{MintOptions, Redeemed, UnverifiedRedemption},
    proofs::{ProofResponse, ProofVerdict, VerifiedProof},
    query::{ExportFormat, Grouping, QueryOptions},
    tail::{ReceiptRow, TailEvent},
};
pub use transport::RetryPolicy;

/// A stream of results. It sends nothing until it is polled, and ends after its first error.
pub type ResultStream<T> = futures_util::stream::BoxStream<'static, Result<T>>;
