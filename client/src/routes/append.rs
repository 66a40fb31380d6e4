//! Appending receipts: one at a time, in bulk, or through a queue that forms batches.

use std::sync::Arc;

use bytes::Bytes;
use counterfoil_api::{AppendResponse, MAX_REQUEST_BYTES};
use counterfoil_verify::{Hash, leaf, receipt};
use reqwest::{Method, StatusCode};
use serde::Serialize;

use crate::{
    Client, Error, Result,
    batcher::{BatchSender, Batcher, repeat_error},
    transport::{Request, Resend, Response},
};

/// Precedes each receipt of a bulk request (RFC 7464), since a receipt may contain newlines.
const RECORD_SEPARATOR: u8 = 0x1e;
/// The separator before a receipt and the newline after it.
const FRAMING_BYTES: usize = 2;

/// The kind of entry that is appended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ReceiptKind {
    /// Any JSON object.
    #[default]
    Receipt,
    /// A JSON object with an `outcome` member.
    Decision,
}

impl ReceiptKind {
    /// The kind's name in leaves and queries.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Receipt => leaf::RECEIPT_KIND,
            Self::Decision => leaf::DECISION_KIND,
        }
    }

    fn compute_id(self, json: &[u8]) -> Result<Hash> {
        let id = match self {
            Self::Receipt => receipt::id(json),
            Self::Decision => receipt::compute_decision_id(json),
        };
        id.map_err(|error| Error::from_argument(self.as_str(), error))
    }
}

/// The parameters of an append.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AppendOptions {
    /// The kind of every entry in the request.
    pub kind: ReceiptKind,
    /// Wait up to five seconds for the quorum's cosignatures. Otherwise success means "on one replica's disk".
    pub wait_for_quorum: bool,
}

/// Where a receipt was logged.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct AppendedReceipt {
    /// The receipt's id.
    pub id: Hash,
    /// The origin of the feed that holds it.
    pub origin: Arc<str>,
    /// Its index in that feed.
    pub index: u64,
    /// Whether this writer had sent it before, possibly in an earlier attempt of the same call.
    pub duplicate: bool,
}

/// The result of a bulk append.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AppendedBatch {
    /// One acknowledgement for each receipt, in order.
    pub receipts: Vec<AppendedReceipt>,
    /// True if [`AppendOptions::wait_for_quorum`] was set and the quorum did not cosign every receipt in time.
    pub is_quorum_missing: bool,
}

/// Receipts encoded for one bulk request, which may hold 64 MiB and 1,000,000 receipts.
#[derive(Debug, Clone, Default)]
pub struct ReceiptBatch {
    body: Vec<u8>,
    ids: Vec<Hash>,
}

impl ReceiptBatch {
    /// Validates a receipt, adds it, and returns its id.
    pub fn push(&mut self, json: &[u8]) -> Result<Hash> {
        let id = ReceiptKind::Receipt.compute_id(json)?;
        self.push_with_id(id, json);
        Ok(id)
    }

    /// Adds a receipt whose id the caller has already computed, without parsing it again.
    ///
    /// With a wrong `id` the receipt is still logged, but the append fails with [`Error::InvalidResponse`].
    pub fn push_with_id(&mut self, id: Hash, json: &[u8]) {
        self.body.push(RECORD_SEPARATOR);
        self.body.extend_from_slice(json);
        self.body.push(b'\n');
        self.ids.push(id);
    }

    /// Adds every receipt of `other`.
    pub fn extend_from_batch(&mut self, other: &Self) {
        self.body.extend_from_slice(&other.body);
        self.ids.extend_from_slice(&other.ids);
    }

    /// The ids of the receipts, in order.
    pub fn ids(&self) -> &[Hash] {
        &self.ids
    }

    /// Each receipt's id and JSON, in order.
    pub fn iter(&self) -> impl Iterator<Item = (Hash, &[u8])> {
        let records = self.body.split(|byte| *byte == RECORD_SEPARATOR).skip(1);
        self.ids.iter().copied().zip(records.map(|record| record.strip_suffix(b"\n").unwrap_or(record)))
    }

    /// Returns true if the batch has no receipt.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// The size of the request body in bytes.
    pub fn byte_count(&self) -> usize {
        self.body.len()
    }
}

impl Client {
    /// Appends one receipt, a JSON object.
    ///
    /// It fails with [`Error::NoQuorum`] if the receipt was stored but the requested quorum did not cosign it in time.
    /// It is retried on any replica: a receipt is identified by its content, so a repeat adds at most a placement.
    pub async fn append_receipt(&self, json: &[u8], options: AppendOptions) -> Result<AppendedReceipt> {
        let id = options.kind.compute_id(json)?;
        let request = build_append_request(options).with_body("application/json", Bytes::copy_from_slice(json));
        let mut appended = parse_acknowledgements(&self.transport.fetch(request).await?, &[id])?;
        appended.receipts.pop().filter(|_| !appended.is_quorum_missing).ok_or(Error::NoQuorum)
    }

    /// Appends many receipts in one request, and checks that each is acknowledged.
    ///
    /// One invalid receipt makes the replica reject all of them. It is retried like [`Client::append_receipt`].
    pub async fn append_batch(&self, batch: ReceiptBatch, options: AppendOptions) -> Result<AppendedBatch> {
        let request = build_append_request(options).with_body("application/json-seq", batch.body.into());
        parse_acknowledgements(&self.transport.fetch(request).await?, &batch.ids)
    }

    /// Starts a queue that appends the receipts of concurrent callers in shared requests.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn start_append_queue(&self, options: AppendOptions) -> AppendQueue {
        let sender = AppendBatchSender { client: self.clone(), options, fails_queue_on_outage: true };
        AppendQueue { kind: options.kind, batcher: Batcher::start(sender) }
    }

    /// Like [`Client::start_append_queue`], but every receipt is sent, even if a request before it found no replica
    /// reachable. During an outage, each batch then waits for its own timeout.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn start_exhaustive_append_queue(&self, options: AppendOptions) -> AppendQueue {
        let sender = AppendBatchSender { client: self.clone(), options, fails_queue_on_outage: false };
        AppendQueue { kind: options.kind, batcher: Batcher::start(sender) }
    }
}

fn build_append_request(options: AppendOptions) -> Request {
    Request::new(Method::POST, "/v1/receipts", Resend::AnyReplica)
        .with_parameter("kind", options.kind.as_str())
        .with_optional_parameter("wait", options.wait_for_quorum.then_some("quorum"))
}

/// Parses one JSON line for each of `ids`, and checks that it names that id.
fn parse_acknowledgements(response: &Response, ids: &[Hash]) -> Result<AppendedBatch> {
    let mut lines = serde_json::Deserializer::from_slice(&response.body).into_iter::<AppendResponse>();
    let mut receipts = Vec::with_capacity(ids.len());
    let mut origin = Arc::<str>::default();
    for &id in ids {
        let Some(line) = lines.next().and_then(Result::ok).filter(|line| line.id == id) else {
            return Err(Error::from_response(&response.url, format!("it does not acknowledge receipt {id}")));
        };
        if *origin != *line.origin {
            origin = line.origin.into();
        }
        receipts.push(AppendedReceipt { id, origin: origin.clone(), index: line.index, duplicate: line.duplicate });
    }
    Ok(AppendedBatch { receipts, is_quorum_missing: response.status == StatusCode::ACCEPTED })
}

/// A bounded queue of receipts, which are sent in order. Those that are pending together share one request.
///
/// If a request finds no replica reachable, every receipt that is queued behind it fails with the same error,
/// unless the queue is from [`Client::start_exhaustive_append_queue`].
#[derive(Clone)]
pub struct AppendQueue {
    kind: ReceiptKind,
    batcher: Batcher<AppendBatchSender>,
}

impl AppendQueue {
    /// Validates and queues a receipt before returning. Returns its id, and a future of its acknowledgement.
    ///
    /// The receipt is sent even if the future is dropped. The future fails like [`Client::append_receipt`].
    pub fn submit_receipt(
        &self,
        json: Vec<u8>,
    ) -> Result<(Hash, impl Future<Output = Result<AppendedReceipt>> + Send + use<>)> {
        // An invalid receipt must not enter a batch, where it would fail the other callers' receipts.
        let id = self.kind.compute_id(&json)?;
        Ok((id, self.batcher.submit((id, json))?))
    }
}

struct AppendBatchSender {
    client: Client,
    options: AppendOptions,
    fails_queue_on_outage: bool,
}

impl BatchSender for AppendBatchSender {
    type Item = (Hash, Vec<u8>);
    type Output = AppendedReceipt;

    const MAX_ITEMS: usize = 128;
    const SENDS_ABANDONED_ITEMS: bool = true;

    fn fails_queue_on_outage(&self) -> bool {
        self.fails_queue_on_outage
    }

    async fn send_batch(&self, items: Vec<Self::Item>) -> Vec<Result<AppendedReceipt>> {
        let mut results = Vec::with_capacity(items.len());
        let mut items = items.into_iter().peekable();
        while items.peek().is_some() {
            let mut batch = ReceiptBatch::default();
            while let Some((id, json)) = items.next_if(|(_, json)| has_capacity(&batch, json)) {
                batch.push_with_id(id, receipt::trim_whitespace(&json));
            }
            let receipt_count = batch.ids.len();
            match self.client.append_batch(batch, self.options).await {
                Ok(appended) if appended.is_quorum_missing => {
                    results.extend(repeat_error(&Error::NoQuorum, receipt_count));
                }
                Ok(appended) => results.extend(appended.receipts.into_iter().map(Ok)),
                Err(error) => results.extend(repeat_error(&error, receipt_count)),
            }
        }
        results
    }
}

/// Returns true if `json` can join `batch` within the replica's limit on a request.
fn has_capacity(batch: &ReceiptBatch, json: &[u8]) -> bool {
    batch.is_empty() || batch.byte_count() + json.len() + FRAMING_BYTES <= MAX_REQUEST_BYTES
}
