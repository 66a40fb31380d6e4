//! Approval requests and approvers' signed responses. Both travel through the log, for which an agent has no token.
//!
//! The signature is plain Ed25519 over four parts: the line `counterfoil approval v1`, the line `approve` or `reject`,
//! the request's digest on a line, and the prompt.

use std::time::Duration;

use counterfoil_api::now;
use counterfoil_verify::{
    Hash, SigningKey, VerifierKey,
    broker::{Status, Step},
    leaf::Time,
    text,
};

use crate::{
    error::{Error, Result},
    journal::{Filter, Journal},
    record::{LoggedRecord, Record, derive_request_status},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How far back the log is searched for pending requests. `approval_timeout` is at most an hour.
const SEARCH_PERIOD: Duration = Duration::from_hours(2);

/// A request that needs an approver's response.
pub struct ApprovalRequest {
    /// The receipt id of `evaluation_record`.
    pub id: Hash,
    /// The request's digest.
    pub digest: Hash,
    /// The text that an approver signs. It has only printable ASCII and newlines.
    pub prompt: String,
    /// The broker's record of applying the rules.
    pub evaluation_record: Record,
}

impl ApprovalRequest {
    /// Returns the requests that are waiting for a response, oldest first.
    pub async fn list_pending(journal: &Journal) -> Result<Vec<Self>> {
        let current_time = now();
        let candidate_filters = [
            Filter::Step(Step::Evaluated),
            Filter::Outcome(Status::Waiting),
            Filter::LoggedSince(Time(current_time.0.saturating_sub(SEARCH_PERIOD.as_millis() as u64))),
            Filter::ExpiresAfter(current_time),
        ];
        let mut pending = Vec::new();
        for evaluation in journal.find_records(&candidate_filters).await? {
            // Only the writer that opened a request can close it.
            let closing_filters =
                [Filter::Step(Step::Approval), Filter::RefersTo(evaluation.id), Filter::Writer(&evaluation.writer)];
            let mut records = journal.find_records(&closing_filters).await?;
            records.push(evaluation);
            if let Some((Status::Waiting, latest)) = derive_request_status(&records) {
                pending.extend(Self::from_record(latest.id, latest.record.clone()));
            }
        }
        Ok(pending)
    }

    /// Returns the only pending request whose digest, in lowercase hex, starts with `prefix`.
    pub async fn find_pending(journal: &Journal, prefix: &str) -> Result<Self> {
        let mut matches = Self::list_pending(journal).await?;
        matches.retain(|request| request.digest.to_string().starts_with(prefix));
        if matches.len() > 1 {
            return Err(Error::AmbiguousDigestPrefix { prefix: prefix.into(), match_count: matches.len() });
        }
        matches.pop().ok_or_else(|| Error::ApprovalNotFound { prefix: prefix.into() })
    }

    /// Signs `response`, which is [`Status::Approve`] or [`Status::Reject`]. Returns the record to append.
    pub fn sign_response(&self, key: &SigningKey, response: Status) -> Result<Record> {
        let approvers = &self.evaluation_record.approvers;
        if !approvers.contains(key.verifier()) {
            let approvers = approvers.iter().map(VerifierKey::label).collect();
            return Err(Error::NotAnApprover { key: key.verifier().label(), approvers });
        }
        let signature = key.sign_bytes(format_signed_text(response, self.digest, &self.prompt).as_bytes());
        Ok(Record {
            outcome: Some(response),
            prompt: Some(self.prompt.clone()),
            approver: Some(key.verifier().clone()),
            signature: Some(text::encode_base64(signature)),
            ..self.evaluation_record.build_successor(self.id, Step::ApproverResponse)
        })
    }

    /// Returns `None` unless `record` is a waiting evaluation whose prompt a terminal displays literally.
    pub(crate) fn from_record(id: Hash, record: Record) -> Option<Self> {
        if record.step != Step::Evaluated || record.outcome != Some(Status::Waiting) {
            return None;
        }
        let digest = record.request?;
        let prompt = record.prompt.clone()?;
        let is_printable = prompt.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~'));
        is_printable.then_some(Self { id, digest, prompt, evaluation_record: record })
    }

    /// Polls the log until it has a valid response to this request.
    pub(crate) async fn wait_for_response(&self, journal: &Journal) -> LoggedRecord {
        let filters = [Filter::Step(Step::ApproverResponse), Filter::Request(self.digest)];
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            // While the log is unavailable, the request stays pending until it expires.
            let responses = journal.find_records(&filters).await.unwrap_or_default();
            if let Some(response) = self.select_response(responses) {
                return response;
            }
        }
    }

    /// Returns the first valid rejection among `responses`, or else the first valid approval.
    fn select_response(&self, responses: Vec<LoggedRecord>) -> Option<LoggedRecord> {
        let valid_responses = responses.into_iter().filter(|response| self.is_valid_response(&response.record));
        valid_responses.min_by_key(|response| response.record.outcome == Some(Status::Approve))
    }

    /// Returns true if a listed approver signed `response` over this request's digest and prompt.
    fn is_valid_response(&self, response: &Record) -> bool {
        response.request == Some(self.digest)
            && response.prompt.as_ref() == Some(&self.prompt)
            && response.approver.as_ref().is_some_and(|key| self.evaluation_record.approvers.contains(key))
            && has_valid_signature(response)
    }
}

/// Returns true if the `approver` of `record` signed its outcome, digest and prompt.
///
/// `record` is an approver's response, or the broker's record of one. This does not check that the key is listed.
pub fn has_valid_signature(record: &Record) -> bool {
    let response = match record.outcome {
        Some(Status::Approve | Status::Approved) => Status::Approve,
        Some(Status::Reject | Status::Rejected) => Status::Reject,
        _ => return false,
    };
    let Record { approver: Some(key), signature: Some(signature), request: Some(digest), prompt: Some(prompt), .. } =
        record
    else {
        return false;
    };
    let signed_text = format_signed_text(response, *digest, prompt);
    text::decode_base64(signature).is_some_and(|signature| key.verify_bytes(signed_text.as_bytes(), &signature).is_ok())
}

fn format_signed_text(response: Status, digest: Hash, prompt: &str) -> String {
    format!("counterfoil approval v1\n{response}\n{digest}\n{prompt}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_key(name: &str) -> SigningKey {
        SigningKey::from_seed(name, &Hash::digest(name).0).unwrap()
    }

    fn create_request(approver: &str, digest_byte: u8, prompt: &str) -> Option<ApprovalRequest> {
        let record = Record {
            outcome: Some(Status::Waiting),
            request: Some(Hash([digest_byte; 32])),
            prompt: Some(prompt.into()),
            approvers: vec![create_key(approver).verifier().clone()],
            ..Record::new(Step::Evaluated)
        };
        ApprovalRequest::from_record(Hash::default(), record)
    }

    fn create_response(approver: &str, digest_byte: u8, prompt: &str, response: Status) -> LoggedRecord {
        let request = create_request(approver, digest_byte, prompt).unwrap();
        let record = request.sign_response(&create_key(approver), response).unwrap();
        LoggedRecord { id: Hash::default(), writer: approver.into(), record }
    }

    #[test]
    fn a_response_counts_only_for_its_key_digest_prompt_and_outcome() {
        let mut altered = create_response("ada", 1, "text", Status::Reject);
        altered.record.outcome = Some(Status::Approve);
        let invalid_responses = vec![
            create_response("bo", 1, "text", Status::Approve),
            create_response("ada", 2, "text", Status::Approve),
            create_response("ada", 1, "other text", Status::Approve),
            altered,
        ];
        assert!(create_request("ada", 1, "text").unwrap().select_response(invalid_responses).is_none());
    }

    #[test]
    fn a_rejection_overrides_an_approval() {
        let responses = [Status::Approve, Status::Reject].map(|status| create_response("ada", 1, "text", status));
        let selected = create_request("ada", 1, "text").unwrap().select_response(responses.into()).unwrap();
        assert_eq!(selected.record.outcome, Some(Status::Reject));
    }

    #[test]
    fn an_unlisted_key_cannot_sign() {
        let result = create_request("ada", 1, "text").unwrap().sign_response(&create_key("bo"), Status::Approve);
        assert!(matches!(result, Err(Error::NotAnApprover { .. })));
    }

    #[test]
    fn a_prompt_with_a_control_character_is_not_offered() {
        assert!(create_request("ada", 1, "text\u{1b}[2K").is_none());
    }
}
