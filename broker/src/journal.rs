//! Appending the broker's records to the log, and querying them.

use std::{future::ready, time::Duration};

use counterfoil_api::{LoggedReceipt, now};
use counterfoil_client::{
    AppendOptions, AppendQueue, Client, Error as ClientError, ErrorKind, QueryOptions, ReceiptKind, RetryPolicy,
};
use counterfoil_verify::{
    Hash,
    broker::{Status, Step},
    leaf::Time,
    query::Query,
};
use futures_util::{Stream, StreamExt, TryStreamExt};

use crate::record::{LoggedRecord, RECORD_TYPE, Record};

/// Limit on each HTTP request. A replica stops waiting for the quorum after five seconds.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE_SIZE: u64 = 500;
const MAX_FOUND_RECORDS: usize = 1000;

/// The broker's records in the log. Clones share their queues.
///
/// No request is retried. After a failed append the record may still have been logged.
#[derive(Clone)]
pub struct Journal {
    client: Client,
    receipt_queue: AppendQueue,
    decision_queue: AppendQueue,
}

/// Why a record cannot be appended, or a query failed.
#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("cannot encode the record: {0}")]
    Encode(#[from] serde_json::Error),
    #[error("the record cannot be logged: {0}")]
    InvalidRecord(#[source] Box<ClientError>),
    #[error("cannot build the query for the broker's records: {0}")]
    InvalidFilter(#[source] Box<counterfoil_verify::Error>),
    #[error("the log refused the request: {0}")]
    Refused(#[source] Box<ClientError>),
    #[error("the log is unavailable: {0}; check `counterfoil status`")]
    Unavailable(#[source] Box<ClientError>),
}

impl JournalError {
    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Encode(_) | Self::InvalidRecord(_) | Self::InvalidFilter(_) => ErrorKind::InvalidInput,
            Self::Refused(_) => ErrorKind::Refused,
            Self::Unavailable(_) => ErrorKind::Unavailable,
        }
    }
}

impl From<ClientError> for JournalError {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::InvalidArgument { .. } => Self::InvalidRecord(Box::new(error)),
            ClientError::TokenRequired { .. }
            | ClientError::Problem { status: 400..500, .. }
            | ClientError::UnexpectedStatus { status: 400..500, .. } => Self::Refused(Box::new(error)),
            _ => Self::Unavailable(Box::new(error)),
        }
    }
}

/// A condition on the records that a query returns.
#[derive(Clone, Copy)]
pub(crate) enum Filter<'a> {
    Id(Hash),
    /// The record's `refs` include this id.
    RefersTo(Hash),
    /// A token with this name appended the record.
    Writer(&'a str),
    /// The record was logged at this time or later.
    LoggedSince(Time),
    Broker(&'a str),
    Agent(&'a str),
    Request(Hash),
    Step(Step),
    Outcome(Status),
    ExpiresAfter(Time),
    Sequence(u64),
    HasSequence,
}

impl Filter<'_> {
    /// Returns the name and the value of the equivalent [`Query`] filter.
    fn to_parameter(self) -> (&'static str, String) {
        match self {
            Self::Id(id) => ("id", id.to_string()),
            Self::RefersTo(id) => ("refs", id.to_string()),
            Self::Writer(name) => ("writer", name.into()),
            Self::LoggedSince(time) => ("from", time.to_string()),
            Self::Broker(name) => ("where", format!("broker={name}")),
            Self::Agent(name) => ("where", format!("agent={name}")),
            Self::Request(digest) => ("where", format!("request={digest}")),
            Self::Step(step) => ("where", format!("step={step}")),
            Self::Outcome(status) => ("where", format!("outcome={status}")),
            Self::ExpiresAfter(time) => ("where", format!("expires>{time}")),
            Self::Sequence(sequence) => ("where", format!("sequence={sequence}")),
            Self::HasSequence => ("where", "sequence>=0".into()),
        }
    }
}

impl Journal {
    /// Returns a journal that uses the URLs and the token of `client`, with its own timeout and retry policy.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn new(client: &Client) -> Self {
        let client = client.clone().with_timeout(REQUEST_TIMEOUT).with_retry_policy(RetryPolicy::NONE);
        // One lost connection must not fail the records of other requests that have not been sent yet.
        let start_queue = |kind| client.start_exhaustive_append_queue(AppendOptions { kind, wait_for_quorum: true });
        let receipt_queue = start_queue(ReceiptKind::Receipt);
        let decision_queue = start_queue(ReceiptKind::Decision);
        Self { client, receipt_queue, decision_queue }
    }

    /// Appends `record`, and returns its id once the quorum has cosigned it.
    pub async fn append_record(&self, record: &Record) -> Result<Hash, JournalError> {
        let (id, acknowledgement) = self.enqueue_record(record)?;
        acknowledgement.await?;
        Ok(id)
    }

    /// Queues `record` before returning. Returns its id, and a future that completes once the quorum has cosigned it.
    ///
    /// Records of one kind are sent in the order in which they were queued, even if the future is dropped.
    pub(crate) fn enqueue_record(
        &self,
        record: &Record,
    ) -> Result<(Hash, impl Future<Output = Result<(), JournalError>> + use<>), JournalError> {
        let queue = if record.is_decision() { &self.decision_queue } else { &self.receipt_queue };
        let (id, appended) = queue.submit_receipt(serde_json::to_vec(record)?)?;
        let acknowledgement = async move {
            appended.await?;
            Ok(())
        };
        Ok((id, acknowledgement))
    }

    /// Streams the records that match all `filters`, newest first.
    pub(crate) fn scan_records(
        &self,
        filters: &[Filter],
    ) -> Result<impl Stream<Item = Result<LoggedRecord, JournalError>> + Unpin + use<>, JournalError> {
        let query = build_query(filters).map_err(|error| JournalError::InvalidFilter(Box::new(error)))?;
        let options = QueryOptions { newest_first: true, page_size: Some(PAGE_SIZE), ..QueryOptions::new(query) };
        let receipts = self.client.query_receipts(&options).map_err(JournalError::from);
        Ok(receipts.try_filter_map(|receipt| ready(Ok(parse_record(receipt)))))
    }

    /// Returns the newest [`MAX_FOUND_RECORDS`] records that match all `filters`, oldest first.
    pub(crate) async fn find_records(&self, filters: &[Filter<'_>]) -> Result<Vec<LoggedRecord>, JournalError> {
        let mut records: Vec<_> = self.scan_records(filters)?.take(MAX_FOUND_RECORDS).try_collect().await?;
        records.reverse();
        Ok(records)
    }
}

fn build_query(filters: &[Filter]) -> Result<Query, counterfoil_verify::Error> {
    let mut query = Query::default();
    let current_time = now();
    for filter in filters {
        let (name, value) = filter.to_parameter();
        query.add_filter(name, &value, current_time)?;
    }
    query.add_filter("where", &format!("type={RECORD_TYPE}"), current_time)?;
    Ok(query)
}

/// Returns `None` for a malformed record, which any writer can append.
fn parse_record(receipt: LoggedReceipt) -> Option<LoggedRecord> {
    let record = serde_json::from_str(receipt.receipt.get()).ok()?;
    let first_placement = receipt.placements.into_iter().next()?;
    Some(LoggedRecord { id: receipt.id, writer: first_placement.writer, record })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_filter_builds_a_valid_query() {
        let filters = [
            Filter::Id(Hash([1; 32])),
            Filter::RefersTo(Hash([2; 32])),
            Filter::Writer("token-1"),
            Filter::LoggedSince(now()),
            Filter::Broker("broker.1"),
            Filter::Agent("agent_7"),
            Filter::Request(Hash([3; 32])),
            Filter::Step(Step::Evaluated),
            Filter::Outcome(Status::NotRun),
            Filter::ExpiresAfter(now()),
            Filter::Sequence(4),
            Filter::HasSequence,
        ];
        assert_eq!(build_query(&filters).unwrap().to_parameters().len(), filters.len() + 1);
    }

    #[test]
    fn only_a_client_error_status_is_a_refusal() {
        let classify_status =
            |status| JournalError::from(ClientError::UnexpectedStatus { url: "".into(), status }).kind();
        assert_eq!(classify_status(403), ErrorKind::Refused);
        assert_eq!(classify_status(503), ErrorKind::Unavailable);
        assert_eq!(JournalError::from(ClientError::NoQuorum).kind(), ErrorKind::Unavailable);
    }
}
