//! Erasure: selecting receipts at fixed heads, previewing them, and committing tombstones.

use std::{fmt, str::FromStr};

use counterfoil_api::LoggedReceipt;
use counterfoil_verify::{
    leaf::Time,
    query::Query,
    record::{OwnerCommand, Record},
};

use super::{
    error::{OwnerError, Result},
    proposal::{OwnerKey, ProposalOutcome},
    session::OwnerSession,
};
use crate::{Grouping, QueryOptions};

const MAX_REASON_BYTES: usize = 1000;
const SAMPLE_SIZE: u64 = 5;

/// Identifies what a dry run matched, so that a later run erases exactly that. Its text is `TIME~FILTERS~HEADS`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ErasureConfirmation {
    time: Time,
    query_fingerprint: String,
    as_of: String,
}

impl ErasureConfirmation {
    /// The time of the dry run, from which the relative times in its filters count.
    pub fn time(&self) -> Time {
        self.time
    }
}

impl fmt::Display for ErasureConfirmation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}~{}~{}", self.time.0, self.query_fingerprint, self.as_of)
    }
}

impl FromStr for ErasureConfirmation {
    type Err = OwnerError;

    fn from_str(text: &str) -> Result<Self> {
        let [time, query_fingerprint, as_of] = text.split('~').collect::<Vec<_>>()[..] else {
            return Err(OwnerError::InvalidConfirmation);
        };
        let time = Time(time.parse().map_err(|_| OwnerError::InvalidConfirmation)?);
        Ok(Self { time, query_fingerprint: query_fingerprint.into(), as_of: as_of.into() })
    }
}

/// A valid request to erase the receipts that match a query.
#[derive(Debug, Clone)]
pub struct ErasureRequest {
    options: QueryOptions,
    time: Time,
    reason: String,
}

impl ErasureRequest {
    /// A request at the current heads. `time` is the one from which the relative times in `query` were resolved.
    pub fn new(query: Query, time: Time, reason: &str) -> Result<Self> {
        if reason.trim().is_empty() || reason.len() > MAX_REASON_BYTES {
            return Err(OwnerError::InvalidErasureReason { max_bytes: MAX_REASON_BYTES });
        }
        if query.is_empty() {
            return Err(OwnerError::EmptyErasureQuery);
        }
        Ok(Self { options: QueryOptions::new(query), time, reason: reason.into() })
    }

    /// Restricts the request to the heads of a dry run. It fails unless that run had the same filters.
    pub fn confirm(mut self, confirmation: ErasureConfirmation) -> Result<Self> {
        if confirmation.query_fingerprint != self.options.query.fingerprint() {
            return Err(OwnerError::ConfirmationMismatch);
        }
        self.options.as_of = Some(confirmation.as_of);
        Ok(self)
    }
}

/// The receipts that match an [`ErasureRequest`] at fixed heads.
#[derive(Debug, Clone)]
pub struct ErasureSelection {
    request: ErasureRequest,
    /// The number of receipts.
    pub receipt_count: u64,
    /// The value with which a later request selects the same receipts.
    pub confirmation: ErasureConfirmation,
}

/// The result of a dry run.
#[derive(Debug)]
pub struct ErasurePreview {
    /// The first five matches.
    pub sample: Vec<LoggedReceipt>,
    /// The number of receipts that would stay readable at a placement that does not match.
    pub partial_count: u64,
}

/// The progress of [`OwnerSession::erase_selection`].
#[derive(Debug, Clone, Copy)]
pub enum ErasureEvent<'a> {
    /// A tombstone is about to be signed.
    TombstoneBuilt {
        /// The number of its receipts that will stay readable at a placement that does not match.
        partial_count: u64,
    },
    /// This tombstone is in force.
    TombstoneCommitted(&'a Record),
}

/// The result of [`OwnerSession::erase_selection`].
#[derive(Debug, Clone)]
#[must_use = "a pending tombstone erases nothing"]
pub enum ErasureOutcome {
    /// Every selected receipt was erased.
    Erased {
        /// The number of receipts.
        receipt_count: u64,
        /// The committed tombstones.
        tombstones: Vec<Record>,
    },
    /// A tombstone needs more signatures.
    Pending {
        /// The tombstone, with the signatures that it has so far.
        record: Record,
        /// The number of signatures that it still needs.
        missing_count: usize,
        /// Whether more receipts match than this tombstone names.
        has_more: bool,
    },
}

impl OwnerSession {
    /// Counts the matches of `request`, and fixes the heads at which they are evaluated. It erases nothing.
    pub async fn select_erasure(&self, request: ErasureRequest) -> Result<ErasureSelection> {
        let counts = self.client.count_receipts(&request.options, &Grouping::None).await?;
        let query = &request.options.query;
        if counts.count == 0 && !query.ids().is_empty() {
            return Err(OwnerError::ReceiptNotFound);
        }
        let confirmation = ErasureConfirmation {
            time: request.time,
            query_fingerprint: query.fingerprint(),
            as_of: counts.coverage.as_of,
        };
        Ok(ErasureSelection {
            request: request.confirm(confirmation.clone())?,
            receipt_count: counts.count,
            confirmation,
        })
    }

    /// Shows what [`OwnerSession::erase_selection`] would erase.
    pub async fn preview_erasure(&self, selection: &ErasureSelection) -> Result<ErasurePreview> {
        let options = &selection.request.options;
        let partial_count = self.client.select_placements(options).await?.partly;
        let sample_options = QueryOptions { page_size: Some(SAMPLE_SIZE), ..options.clone() };
        let sample = self.client.get_page(&sample_options, None).await?.receipts;
        Ok(ErasurePreview { sample, partial_count })
    }

    /// Erases `selection` on every replica, permanently, with as many tombstones as it takes.
    pub async fn erase_selection(
        &self,
        selection: &ErasureSelection,
        keys: &[OwnerKey],
        mut report_progress: impl FnMut(ErasureEvent<'_>),
    ) -> Result<ErasureOutcome> {
        let ErasureRequest { options, reason, .. } = &selection.request;
        let mut receipt_count = 0u64;
        let mut tombstones = Vec::new();
        loop {
            let batch = self.client.select_placements(options).await?;
            if batch.receipts == 0 {
                break;
            }
            report_progress(ErasureEvent::TombstoneBuilt { partial_count: batch.partly });
            let command = OwnerCommand::Erase { reason: reason.clone(), placements: batch.placements };
            let tombstone = match self.propose(&self.build_command(command)?, keys).await? {
                ProposalOutcome::Committed { record } => record,
                ProposalOutcome::Pending { record, missing_count } => {
                    return Ok(ErasureOutcome::Pending { record, missing_count, has_more: batch.more });
                }
            };
            report_progress(ErasureEvent::TombstoneCommitted(&tombstone));
            tombstones.push(tombstone);
            receipt_count = receipt_count.saturating_add(batch.receipts);
            // The second condition ends the loop if the replica keeps reporting matches.
            if !batch.more || receipt_count > selection.receipt_count {
                break;
            }
        }
        Ok(ErasureOutcome::Erased { receipt_count, tombstones })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_query(condition: &str) -> Query {
        let mut query = Query::default();
        query.add_filter("where", condition, Time(0)).unwrap();
        query
    }

    #[test]
    fn a_request_needs_a_filter_and_a_reason() {
        assert!(matches!(ErasureRequest::new(Query::default(), Time(0), "GDPR"), Err(OwnerError::EmptyErasureQuery)));
        for reason in [" ".to_owned(), "x".repeat(MAX_REASON_BYTES + 1)] {
            let result = ErasureRequest::new(build_query("user=1"), Time(0), &reason);
            assert!(matches!(result, Err(OwnerError::InvalidErasureReason { .. })));
        }
    }

    #[test]
    fn a_confirmation_applies_only_to_the_filters_of_its_dry_run() {
        let text = format!("5~{}~heads", build_query("user=1").fingerprint());
        let confirmation: ErasureConfirmation = text.parse().unwrap();
        assert_eq!(confirmation.to_string(), text);

        let build_request = |condition| ErasureRequest::new(build_query(condition), Time(5), "GDPR").unwrap();
        let confirmed = build_request("user=1").confirm(confirmation.clone()).unwrap();
        assert_eq!(confirmed.options.as_of.as_deref(), Some("heads"));
        assert!(matches!(build_request("user=2").confirm(confirmation), Err(OwnerError::ConfirmationMismatch)));
        assert!(matches!("x~y~z".parse::<ErasureConfirmation>(), Err(OwnerError::InvalidConfirmation)));
    }
}
