//! Bearer tokens. Every route needs the admin scope.

use counterfoil_api::{IssuedToken, RevokeResponse, TokenRequest, TokenSummary};
use reqwest::Method;

use crate::{
    Client, Result,
    transport::{Request, Resend, validate_path_segment},
};

impl Client {
    /// Returns the tokens that have not been revoked, without their secrets.
    pub async fn list_tokens(&self) -> Result<Vec<TokenSummary>> {
        self.transport.fetch_json(Request::get("/v1/tokens")).await
    }

    /// Issues a token that works on every replica.
    ///
    /// The request has an idempotency key, and is retried only on the replica that may have received it.
    pub async fn create_token(&self, request: &TokenRequest) -> Result<IssuedToken> {
        self.transport.fetch_json(Request::post_idempotent("/v1/tokens", request)?).await
    }

    /// Revokes every token with this name, or the one with this id.
    ///
    /// It is retried on any replica. If a retry finds no such token, an earlier attempt may have revoked it, so the
    /// call fails with that attempt's transient error.
    pub async fn revoke_tokens(&self, name_or_id: &str) -> Result<RevokeResponse> {
        let path = format!("/v1/tokens/{}", validate_path_segment("token name", name_or_id)?);
        self.transport.fetch_json(Request::new(Method::DELETE, path, Resend::RejectedIfApplied)).await
    }
}
