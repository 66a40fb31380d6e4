//! All the records of one request.

use counterfoil_verify::{
    Hash,
    broker::{Status, Step},
};

use crate::{
    approval::has_valid_signature,
    error::{Error, Result},
    journal::{Filter, Journal},
    record::{LoggedRecord, derive_request_status},
};

/// The records of one request, as a replica reports them. Approval signatures are verified, but inclusion is not.
pub struct RequestTrail {
    /// The request's digest.
    pub digest: Hash,
    /// The request's current status.
    pub status: Status,
    /// Oldest first.
    pub records: Vec<LoggedRecord>,
}

impl RequestTrail {
    /// Loads the trail for `id`: a request's digest, or the id of its capability, its redemption or any of its records.
    pub async fn load(journal: &Journal, id: Hash) -> Result<Self> {
        let digest = resolve_digest(journal, id).await?;
        let records = journal.find_records(&[Filter::Request(digest)]).await?;
        let (status, _) = derive_request_status(&records).ok_or(Error::RequestNotFound { id })?;
        let trail = Self { digest, status, records };
        if let Some(approval) = trail.iter_approvals().find(|approval| !has_valid_signature(&approval.record)) {
            return Err(Error::InvalidApprovalSignature { id: approval.id });
        }
        Ok(trail)
    }

    /// Iterates over the records in which a broker reports the request as approved.
    pub fn iter_approvals(&self) -> impl Iterator<Item = &LoggedRecord> {
        let records = self.records.iter();
        records.filter(|logged| logged.record.step == Step::Approval && logged.record.outcome == Some(Status::Approved))
    }
}

/// Returns the request digest in a record that has or refers to `id`. If there is none, `id` is taken as the digest.
async fn resolve_digest(journal: &Journal, id: Hash) -> Result<Hash> {
    for filter in [Filter::Id(id), Filter::RefersTo(id)] {
        if let Some(logged) = journal.find_records(&[filter]).await?.first() {
            return Ok(logged.record.request.unwrap_or(id));
        }
    }
    Ok(id)
}
