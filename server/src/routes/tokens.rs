//! Listing, issuing and revoking access tokens.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use counterfoil_api::{IssuedToken, RevokeResponse, TokenRequest, TokenSummary};
use counterfoil_log::metadata::ActiveToken;

use crate::{
    app::App,
    auth::Admin,
    idempotency::IdempotencyKey,
    problem::Problem,
    request::{JsonBody, PathResult},
};

/// List the active tokens.
#[utoipa::path(
    get, path = "/v1/tokens",
    responses((status = 200, description = "The tokens", body = Vec<TokenSummary>)),
)]
pub async fn list_tokens(_: Admin, State(app): State<Arc<App>>) -> Json<Vec<TokenSummary>> {
    let metadata = app.store().metadata();
    let summarize_token = |ActiveToken { token, issued_at, origin }: &ActiveToken| TokenSummary {
        name: token.name.to_string(),
        id: token.id(),
        scopes: token.scopes.clone(),
        issued: *issued_at,
        replica: metadata.roster.get_feed_writer(origin).map(|member| member.name().into()).unwrap_or_default(),
    };
    let mut summaries: Vec<_> = metadata.tokens().map(summarize_token).collect();
    summaries.sort_by(|left, right| (&left.name, left.issued).cmp(&(&right.name, right.issued)));
    Json(summaries)
}

/// Issue a token that every replica accepts.
#[utoipa::path(
    post, path = "/v1/tokens", params(IdempotencyKey), request_body = TokenRequest,
    responses((status = 201, description = "The token and its secret", body = IssuedToken)),
)]
pub async fn issue_token(
    Admin(issuer_name): Admin,
    State(app): State<Arc<App>>,
    idempotency_key: Option<IdempotencyKey>,
    JsonBody(request): JsonBody<TokenRequest>,
) -> Result<(StatusCode, Json<IssuedToken>), Problem> {
    app.run_write(move |app| {
        let token = app.token_issuer.issue_token(&app.replica, &issuer_name, request, idempotency_key.as_ref())?;
        Ok((StatusCode::CREATED, Json(token)))
    })
    .await
}

/// Revoke every token with this name, or the one with this id.
#[utoipa::path(
    delete, path = "/v1/tokens/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "The number of tokens revoked", body = RevokeResponse)),
)]
pub async fn revoke_tokens(
    Admin(revoker_name): Admin,
    State(app): State<Arc<App>>,
    path: PathResult<String>,
) -> Result<Json<RevokeResponse>, Problem> {
    let Path(name_or_id) = path?;
    app.run_write(move |app| match app.replica.revoke_tokens(&revoker_name, &name_or_id)? {
        // The value is not quoted, because a client may have sent a token's secret by mistake.
        0 => Err(Problem::not_found("no active token has that name or id")),
        revoked => Ok(Json(RevokeResponse { revoked })),
    })
    .await
}
