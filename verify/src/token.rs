//! The scopes of access tokens, which are stored in the log and sent over the API.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A set of operations that an access token permits. `Admin` includes the other scopes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum AccessScope {
    /// Query receipts and fetch proofs.
    Read,
    /// Append receipts, mint and redeem.
    Write,
    /// Manage tokens and commit records.
    Admin,
}

impl fmt::Display for AccessScope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
