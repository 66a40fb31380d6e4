//! Issuing, listing and revoking access tokens.

use counterfoil_verify::{leaf::Time, openapi::Name, token::AccessScope};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A request to issue a token.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    /// The writer name in the entries that the token logs. Several tokens may have the same name.
    #[schema(value_type = Name)]
    pub name: String,
    /// What the token may do.
    #[schema(min_items = 1)]
    pub scopes: Vec<AccessScope>,
}

/// A new token. No other response contains its secret.
// It does not implement `Debug`, so that the secret cannot reach a log.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    /// The token's name.
    pub name: String,
    /// The secret to send as `Authorization: Bearer`.
    pub token: String,
}

/// An active token, without its secret.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TokenSummary {
    /// The token's name.
    pub name: String,
    /// Distinguishes the token from others with the same name.
    pub id: String,
    /// The name of the replica that issued it.
    pub replica: String,
    /// What the token may do.
    pub scopes: Vec<AccessScope>,
    /// The time at which it was issued.
    pub issued: Time,
}

/// The result of a revocation.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RevokeResponse {
    /// The number of tokens that had the name or id.
    pub revoked: usize,
}
