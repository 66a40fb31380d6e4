//! The client for synchronous code. Each method runs the async client's method of the same name to completion.
//!
//! ```no_run
//! use counterfoil_client::{AppendOptions, Client, QueryOptions};
//!
//! # fn example(token: &str) -> counterfoil_client::Result<()> {
//! let client = Client::builder("http://127.0.0.1:4680").token(token).build_blocking()?;
//! client.append_receipt(br#"{"action": "login"}"#, AppendOptions::default())?;
//! for found in client.query_receipts(&QueryOptions::default()) {
//!     println!("{}", found?.id);
//! }
//! # Ok(()) }
//! ```

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use counterfoil_api::{
    ActivateResponse, Case, CaseEdit, CaseList, CeremonyPlan, CeremonyReport, CheckpointsResponse, CountResponse,
    Coverage, IssuedToken, LoggedReceipt, PlacementSelection, PolicyResponse, QueryPage, RecordsResponse,
    RevokeResponse, RotationRequest, RotationResponse, ShardDetail, SignerMessage, SignerStatus, StatusResponse,
    TokenRequest, TokenSummary, TraceResponse,
};
use counterfoil_shard::signer::SignPayload;
use counterfoil_verify::{
    Checkpoint, Hash, Head, Policy, SignedCheckpoint, SigningKey, VerifierKey,
    fork::Fork,
    record::Record,
    roster::Roster,
    shard::{Capability, Epoch, Redemption},
};
use futures_util::StreamExt;
use serde::Serialize;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::{
    AppendOptions, AppendedBatch, AppendedReceipt, ClientBuilder, Error, ExportFormat, Grouping, MintOptions,
    ProofResponse, QueryOptions, ReceiptBatch, Redeemed, Result, ResultStream, RetryPolicy, TailEvent,
    UnverifiedRedemption, VerifiedProof,
};

/// A blocking client of one cluster. Its clones share one runtime, and any number of threads may use it at once.
///
/// Its request methods panic if they are called from async code.
#[derive(Debug, Clone)]
pub struct Client {
    inner: crate::Client,
    runtime: Arc<BackgroundRuntime>,
}

/// The blocking form of a [`ResultStream`]. It ends after its first error.
#[must_use = "no request is sent until the iterator is advanced"]
pub struct ResultIter<T> {
    stream: ResultStream<T>,
    runtime: Arc<BackgroundRuntime>,
}

impl<T> Iterator for ResultIter<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        self.runtime.handle.block_on(self.stream.next())
    }
}

/// A runtime with one worker thread, which drives the connections between calls too. Otherwise a connection that the
/// replica has closed would stay in the pool, and fail the next request.
#[derive(Debug)]
struct BackgroundRuntime {
    handle: Handle,
    /// Taken on drop.
    runtime: Option<Runtime>,
}

impl Drop for BackgroundRuntime {
    fn drop(&mut self) {
        // A plain drop would wait for a pending DNS lookup, and would panic in async code.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl ClientBuilder {
    /// Validates the settings and builds a blocking client. It sends no request.
    pub fn build_blocking(self) -> Result<Client> {
        Client::from_async(self.build()?)
    }
}

impl Client {
    /// Returns a builder for one URL, or several separated by commas. Finish with [`ClientBuilder::build_blocking`].
    pub fn builder(urls: &str) -> ClientBuilder {
        ClientBuilder::new(urls)
    }

    /// Wraps an async client, and starts a runtime for it.
    pub fn from_async(inner: crate::Client) -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("counterfoil-client")
            .enable_all()
            .build()
            .map_err(|error| Error::Initialization { source: Arc::new(error) })?;
        let runtime = BackgroundRuntime { handle: runtime.handle().clone(), runtime: Some(runtime) };
        Ok(Self { inner, runtime: Arc::new(runtime) })
    }

    /// The async client that this one wraps.
    pub fn as_async(&self) -> &crate::Client {
        &self.inner
    }

    /// Runs `future` to completion on this client's runtime.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.runtime.handle.block_on(future)
    }

    /// See [`crate::Client::url`].
    pub fn url(&self) -> &str {
        self.inner.url()
    }

    /// See [`crate::Client::urls`].
    pub fn urls(&self) -> impl Iterator<Item = &str> {
        self.inner.urls()
    }

    /// See [`crate::Client::is_feed_url`].
    pub fn is_feed_url(&self) -> bool {
        self.inner.is_feed_url()
    }

    /// See [`crate::Client::policy`].
    pub fn policy(&self) -> Option<&Policy> {
        self.inner.policy()
    }

    /// See [`crate::Client::with_policy`].
    #[must_use]
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { inner: self.inner.with_policy(policy), ..self }
    }

    /// See [`crate::Client::with_timeout`].
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { inner: self.inner.with_timeout(timeout), ..self }
    }

    /// See [`crate::Client::with_retry_policy`].
    #[must_use]
    pub fn with_retry_policy(self, retry_policy: RetryPolicy) -> Self {
        Self { inner: self.inner.with_retry_policy(retry_policy), ..self }
    }

    /// See [`crate::Client::batching`]. It combines the calls of different threads.
    #[must_use]
    pub fn batching(self) -> Self {
        let _context = self.runtime.handle.enter();
        self.wrap_client(self.inner.clone().batching())
    }

    /// See [`crate::Client::pin_replica`].
    #[must_use]
    pub fn pin_replica(&self) -> Self {
        self.wrap_client(self.inner.pin_replica())
    }

    /// See [`crate::Client::pin_each_replica`].
    pub fn pin_each_replica(&self) -> Vec<Self> {
        self.inner.pin_each_replica().into_iter().map(|inner| self.wrap_client(inner)).collect()
    }

    /// See [`crate::Client::start_append_queue`]. Wait for an acknowledgement with [`Client::block_on`].
    pub fn start_append_queue(&self, options: AppendOptions) -> crate::AppendQueue {
        let _context = self.runtime.handle.enter();
        self.inner.start_append_queue(options)
    }

    /// See [`crate::Client::start_exhaustive_append_queue`].
    pub fn start_exhaustive_append_queue(&self, options: AppendOptions) -> crate::AppendQueue {
        let _context = self.runtime.handle.enter();
        self.inner.start_exhaustive_append_queue(options)
    }

    fn wrap_client(&self, inner: crate::Client) -> Self {
        Self { inner, runtime: self.runtime.clone() }
    }
}

/// Defines the blocking form of each async method, given its parameters and the type of its successful result.
macro_rules! define_blocking_methods {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) -> $output:ty;)*) => {
        impl Client {$(
            #[doc = concat!("See [`crate::Client::", stringify!($name), "`].")]
            pub fn $name(&self, $($parameter: $type),*) -> Result<$output> {
                self.block_on(self.inner.$name($($parameter),*))
            }
        )*}
    };
}

/// Defines the iterator form of each method that returns a stream, given its parameters and its item type.
macro_rules! define_iterator_methods {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) -> $item:ty;)*) => {
        impl Client {$(
            #[doc = concat!("See [`crate::Client::", stringify!($name), "`].")]
            pub fn $name(&self, $($parameter: $type),*) -> ResultIter<$item> {
                ResultIter { stream: self.inner.$name($($parameter),*), runtime: self.runtime.clone() }
            }
        )*}
    };
}

define_blocking_methods! {
    fn append_receipt(json: &[u8], options: AppendOptions) -> AppendedReceipt;
    fn append_batch(batch: ReceiptBatch, options: AppendOptions) -> AppendedBatch;

    fn get_receipt(id: Hash) -> LoggedReceipt;
    fn get_entry(origin: &str, index: u64) -> LoggedReceipt;
    fn get_verified_proof(id: Hash) -> VerifiedProof;
    fn get_proof(id: Hash, include_body: bool) -> ProofResponse;
    fn get_entry_proof(origin: &str, index: u64) -> ProofResponse;

    fn get_page(options: &QueryOptions, cursor: Option<&str>) -> QueryPage;
    fn count_receipts(options: &QueryOptions, grouping: &Grouping) -> CountResponse;
    fn get_heads(options: &QueryOptions) -> Coverage;
    fn select_placements(options: &QueryOptions) -> PlacementSelection;

    fn get_checkpoints() -> CheckpointsResponse;
    fn get_feed_chunk(origin: &str, start_index: u64, target: &Head) -> Bytes;
    fn get_fork_evidence(origin: &str) -> Fork;
    fn get_feed_file(origin: &str, path: &str) -> Option<Bytes>;
    fn get_file(path: &str) -> Option<Bytes>;

    fn get_status() -> StatusResponse;
    fn check_health() -> ();
    fn get_openapi_document() -> Bytes;
    fn get_replica_policy() -> PolicyResponse;
    fn find_policy_weakness(pinned: &Policy) -> Option<String>;
    fn get_records() -> RecordsResponse;
    fn get_roster() -> Roster;
    fn submit_record(record: &Record) -> ();
    fn prepare_rotation(request: &RotationRequest) -> RotationResponse;
    fn post_webhook(body: &(impl Serialize + Sync)) -> ();

    fn list_tokens() -> Vec<TokenSummary>;
    fn create_token(request: &TokenRequest) -> IssuedToken;
    fn revoke_tokens(name_or_id: &str) -> RevokeResponse;

    fn list_cases() -> CaseList;
    fn get_case(id: &str) -> Case;
    fn open_case(edit: &CaseEdit) -> Case;
    fn edit_case(id: &str, edit: &CaseEdit) -> Case;

    fn mint(key: &SigningKey, options: &MintOptions) -> Capability;
    fn redeem(key: &SigningKey, capability: &Capability, request: Hash, attempt: &str) -> Redeemed;
    fn redeem_at(shard: &str, redemption: &Redemption) -> Redeemed;
    fn mint_unverified(key: &SigningKey, options: &MintOptions) -> Capability;
    fn redeem_unverified(shard: &str, redemption: &Redemption) -> UnverifiedRedemption;

    fn sign(key: &SigningKey, shard_and_purpose: [&str; 2], destination: Option<String>, payload: SignPayload)
        -> TraceResponse;
    fn acknowledge_result(key: &SigningKey, result: &TraceResponse) -> TraceResponse;
    fn send_signer_message(message: &SignerMessage) -> TraceResponse;
    fn get_inbox(shard: &str, requester: &str) -> Vec<TraceResponse>;
    fn get_trace(id: &Hash) -> TraceResponse;
    fn check_purpose_origin(shard: &str, purpose: &str, origin: &str) -> ();
    fn assemble_signed_checkpoint(result: &TraceResponse, checkpoint: &Checkpoint) -> (SignedCheckpoint, VerifierKey);
    fn get_signer_status(shard: &str) -> SignerStatus;
    fn get_signed_policy_hash(shard: &str, name: &str) -> Option<Hash>;
    fn submit_directive(shard: &str, record: &Record) -> SignerStatus;

    fn get_shard(shard: &str) -> ShardDetail;
    fn plan_epoch(shard: &str, plan: &CeremonyPlan) -> Epoch;
    fn activate_epoch(record: &Record) -> ActivateResponse;
    fn run_post_check(shard: &str) -> CeremonyReport;
}

define_iterator_methods! {
    fn query_pages(options: &QueryOptions) -> QueryPage;
    fn query_receipts(options: &QueryOptions) -> LoggedReceipt;
    fn export_receipts(options: &QueryOptions, format: &ExportFormat) -> String;
    fn export_bundle(options: &QueryOptions) -> String;
    fn tail_receipts(options: &QueryOptions) -> TailEvent;
}
