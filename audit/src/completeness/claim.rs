//! The query result that a completeness check tests.

use std::collections::BTreeSet;

use counterfoil_api::{LoggedReceipt, QueryPage};
use counterfoil_verify::{Checkpoint, Hash, Head, evidence::BundleFinding, leaf::Time, query::Query, receipt};

use crate::{Error, Result};

/// What a replica returned as the whole result of a query.
#[derive(Debug)]
pub struct ClaimedResult {
    pub(super) query: Query,
    pub(super) requested_at: Time,
    /// The heads at which the query was evaluated.
    pub(super) heads: Vec<Checkpoint>,
    /// The ids of all the receipts in the result.
    pub(super) ids: BTreeSet<Hash>,
    /// The receipts that came without a proof, and so must be found in the feeds.
    pub(super) unproved_receipts: Vec<LoggedReceipt>,
}

impl ClaimedResult {
    /// The result in a bundle that [`verify_bundle`](crate::verify_bundle) accepted.
    pub fn from_bundle(finding: BundleFinding) -> Self {
        let bundle = finding.bundle;
        Self {
            query: bundle.query,
            requested_at: finding.requested_at,
            heads: bundle.checkpoints.into_iter().map(|verified| verified.checkpoint).collect(),
            ids: bundle.ids,
            unproved_receipts: Vec::new(),
        }
    }

    /// Parses a saved [`QueryPage`], which must be the only page of a query without `since`.
    pub fn from_query_page(json: &str) -> Result<Self> {
        let QueryPage { receipts, next, coverage } =
            serde_json::from_str(json).map_err(|source| Error::MalformedQueryPage { source })?;
        if next.is_some() || coverage.since.is_some() {
            return Err(Error::PartialQueryPage);
        }
        for logged in &receipts {
            if receipt::id(logged.receipt.get().as_bytes()) != Ok(logged.id) {
                return Err(Error::ReceiptIdMismatch { id: logged.id });
            }
        }
        let heads = coverage
            .heads
            .into_iter()
            .filter(|covered| covered.size > 0)
            .map(|covered| Checkpoint { origin: covered.origin, head: Head { size: covered.size, root: covered.root } })
            .collect();
        Ok(Self {
            query: coverage.query,
            requested_at: coverage.at,
            heads,
            ids: receipts.iter().map(|logged| logged.id).collect(),
            unproved_receipts: receipts,
        })
    }
}
