//! Errors of case operations.

use counterfoil_api::ErrorCode;
use counterfoil_verify::Hash;

use crate::problem::Problem;

/// The reason why a case cannot be read, created or edited.
#[derive(Debug, thiserror::Error)]
pub enum CaseError {
    #[error("an edit must change something")]
    EmptyEdit,
    #[error("`{field}` must not be blank")]
    BlankField { field: &'static str },
    #[error("`{field}` has {length} characters, and the limit is {limit}")]
    FieldTooLong { field: &'static str, length: usize, limit: usize },
    #[error("`link` and `unlink` name {count} receipts, and the limit is {limit}")]
    TooManyLinks { count: usize, limit: usize },
    #[error("a new case needs a title")]
    MissingTitle,
    #[error("no case here has the id {case_id:?}")]
    CaseNotFound { case_id: String },
    #[error("no receipt here has the id {receipt_id}")]
    ReceiptNotFound { receipt_id: Hash },
    #[error("this Idempotency-Key was used for another edit, of the case {case_id}; use a new key")]
    KeyReused { case_id: String },
    #[error("cannot encode the edit as an Automerge change")]
    Automerge(#[source] Box<automerge::AutomergeError>),
    #[error(transparent)]
    Log(#[from] counterfoil_log::Error),
}

impl From<CaseError> for Problem {
    fn from(error: CaseError) -> Self {
        let code = match error {
            CaseError::Log(error) => return error.into(),
            CaseError::EmptyEdit | CaseError::BlankField { .. } | CaseError::MissingTitle | CaseError::Automerge(_) => {
                ErrorCode::InvalidRequest
            }
            CaseError::FieldTooLong { .. } | CaseError::TooManyLinks { .. } => ErrorCode::TooLarge,
            CaseError::CaseNotFound { .. } | CaseError::ReceiptNotFound { .. } => ErrorCode::NotFound,
            CaseError::KeyReused { .. } => ErrorCode::IdempotencyConflict,
        };
        Self::from_error(code, &error)
    }
}
