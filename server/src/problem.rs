//! The error of a request handler, which is sent as an RFC 9457 problem document.

use std::fmt::Display;

use axum::{
    Json,
    extract::rejection::PathRejection,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use counterfoil_api::{ErrorCode, ProblemDocument, TombstoneInfo, format_error_chain};
use counterfoil_log::{ErrorKind, UpgradeRequired};
use counterfoil_mint::ServiceError;
use counterfoil_shard::ShardError;
use counterfoil_verify::Hash;

use crate::media_type;

/// A failed request. Programs read `code`, which determines the HTTP status, and people read `detail`.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    code: ErrorCode,
    detail: String,
    line: Option<u64>,
    tombstone: Option<Box<TombstoneInfo>>,
    decision: Option<Hash>,
}

impl Problem {
    pub fn new(code: ErrorCode, detail: impl ToString) -> Self {
        Self { code, detail: detail.to_string(), line: None, tombstone: None, decision: None }
    }

    /// A problem whose `detail` is `error` followed by its sources.
    pub fn from_error(code: ErrorCode, error: &dyn std::error::Error) -> Self {
        Self::new(code, format_error_chain(error))
    }

    pub fn invalid(detail: impl ToString) -> Self {
        Self::new(ErrorCode::InvalidRequest, detail)
    }

    pub fn not_found(detail: impl ToString) -> Self {
        Self::new(ErrorCode::NotFound, detail)
    }

    pub fn too_large(detail: impl ToString) -> Self {
        Self::new(ErrorCode::TooLarge, detail)
    }

    pub fn unauthenticated(detail: impl ToString) -> Self {
        Self::new(ErrorCode::Unauthenticated, detail)
    }

    /// A temporary failure, with advice to retry appended to `cause`.
    pub fn overloaded(cause: impl Display) -> Self {
        Self::new(ErrorCode::Overloaded, format!("{cause}; try again shortly"))
    }

    /// The task or thread that would have produced the response has exited.
    pub fn shutting_down() -> Self {
        Self::overloaded("the replica is stopping")
    }

    /// The entry has no body. `tombstone` is `None` if this replica lacks the record that erased it.
    pub fn erased(tombstone: Option<TombstoneInfo>) -> Self {
        let detail = match &tombstone {
            Some(tombstone) => format!("the owners erased this receipt, because {:?}", tombstone.reason),
            None => "the owners erased this receipt".into(),
        };
        Self { tombstone: tombstone.map(Box::new), ..Self::new(ErrorCode::Erased, detail) }
    }

    /// Adds the id of the decision that records this refusal.
    pub fn with_decision(self, decision_id: Hash) -> Self {
        Self { decision: Some(decision_id), ..self }
    }

    /// Adds the number of the invalid line of the request body, counted from 1.
    pub fn with_line(self, line: u64) -> Self {
        Self { detail: format!("line {line}: {}", self.detail), line: Some(line), ..self }
    }

    fn http_status(&self) -> StatusCode {
        StatusCode::from_u16(self.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }
}

impl From<counterfoil_log::Error> for Problem {
    fn from(error: counterfoil_log::Error) -> Self {
        let with_advice = |code, advice| Self::new(code, format!("{}; {advice}", format_error_chain(&error)));
        match error.kind() {
            ErrorKind::InvalidInput => Self::from_error(ErrorCode::InvalidRequest, &error),
            ErrorKind::Behind => Self::from_error(ErrorCode::Behind, &error),
            ErrorKind::Refused => Self::from_error(ErrorCode::Refused, &error),
            ErrorKind::Corrupt => {
                with_advice(ErrorCode::Damaged, "ask another replica, or try again once this one is repaired")
            }
            ErrorKind::Storage
            | ErrorKind::BucketUnavailable
            | ErrorKind::Locked
            | ErrorKind::Unsupported
            | ErrorKind::Conflict => {
                with_advice(ErrorCode::Storage, "the replica resumes by itself, and sending the request again is safe")
            }
        }
    }
}

impl From<UpgradeRequired> for Problem {
    fn from(error: UpgradeRequired) -> Self {
        Self::new(ErrorCode::UpgradeRequired, error)
    }
}

impl From<counterfoil_verify::Error> for Problem {
    fn from(error: counterfoil_verify::Error) -> Self {
        Self::from_error(ErrorCode::InvalidRequest, &error)
    }
}

impl From<ShardError> for Problem {
    fn from(error: ShardError) -> Self {
        Self::from_error(error.kind().into(), &error)
    }
}

impl From<ServiceError> for Problem {
    fn from(error: ServiceError) -> Self {
        Self::new(error.code(), error.format_detail())
    }
}

impl From<PathRejection> for Problem {
    fn from(rejection: PathRejection) -> Self {
        Self::invalid(rejection.body_text())
    }
}

impl From<Problem> for ProblemDocument {
    fn from(problem: Problem) -> Self {
        let status = problem.http_status();
        Self {
            r#type: "about:blank".into(),
            title: status.canonical_reason().unwrap_or_default().into(),
            status: status.as_u16(),
            code: problem.code,
            detail: problem.detail,
            line: problem.line,
            tombstone: problem.tombstone.map(|tombstone| *tombstone),
            decision: problem.decision,
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = self.http_status();
        let content_type = [(header::CONTENT_TYPE, media_type::PROBLEM_JSON)];
        let mut response = (status, content_type, Json(ProblemDocument::from(self))).into_response();
        match status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
            }
            StatusCode::UNAUTHORIZED => {
                response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            _ => {}
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_format_level_is_a_conflict_that_names_the_replicas() {
        let document =
            ProblemDocument::from(Problem::from(UpgradeRequired { level: 2, replicas: vec!["beta".into()] }));
        assert_eq!(document.code, ErrorCode::UpgradeRequired);
        assert_eq!(document.status, 409);
        assert!(document.detail.contains("beta"));
    }

    #[test]
    fn only_temporary_failures_have_retry_after() {
        let has_retry_after = |code| Problem::new(code, "").into_response().headers().contains_key(header::RETRY_AFTER);
        assert!(has_retry_after(ErrorCode::Overloaded));
        assert!(has_retry_after(ErrorCode::Throttled));
        assert!(!has_retry_after(ErrorCode::IdempotencyConflict));
    }
}
