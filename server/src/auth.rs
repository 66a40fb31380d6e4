//! Bearer token authorization. A handler declares the scope that it needs by taking one of these extractors.

use std::sync::Arc;

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, header, request::Parts},
};
use counterfoil_api::{AccessScope, ErrorCode};
use counterfoil_log::metadata::Token;

use crate::{app::App, problem::Problem};

const BEARER_PREFIX: &[u8] = b"bearer ";

/// Returns the secret in the `Authorization` header, without checking that it belongs to a token.
pub fn get_bearer_secret(headers: &HeaderMap) -> Result<&[u8], Problem> {
    if let Some(value) = headers.get(header::AUTHORIZATION)
        && let Some((scheme, secret)) = value.as_bytes().split_at_checked(BEARER_PREFIX.len())
        && scheme.eq_ignore_ascii_case(BEARER_PREFIX)
    {
        return Ok(secret.trim_ascii());
    }
    Err(Problem::unauthenticated("send a token in the header `Authorization: Bearer TOKEN`"))
}

/// Returns the request's token if it is active and has `scope`.
pub fn authorize_request(app: &App, headers: &HeaderMap, scope: AccessScope) -> Result<Arc<Token>, Problem> {
    let Some(token) = app.replica.authenticate_token(get_bearer_secret(headers)?) else {
        return Err(Problem::unauthenticated("this token is unknown here, or has been revoked"));
    };
    if !token.has_scope(scope) {
        let detail = format!("the token {:?} lacks the {scope} scope; an admin can issue one that has it", token.name);
        return Err(Problem::new(ErrorCode::Forbidden, detail));
    }
    Ok(token)
}

/// Requires the read scope.
pub struct Reader;

impl FromRequestParts<Arc<App>> for Reader {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Problem> {
        authorize_request(app, &parts.headers, AccessScope::Read)?;
        Ok(Self)
    }
}

/// Requires the read scope, unless the feeds are public.
pub struct FeedReader;

impl FromRequestParts<Arc<App>> for FeedReader {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Problem> {
        if !app.public_feeds {
            authorize_request(app, &parts.headers, AccessScope::Read)?;
        }
        Ok(Self)
    }
}

/// Requires the write scope, and holds the token's name.
pub struct Writer(pub Arc<str>);

impl FromRequestParts<Arc<App>> for Writer {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Problem> {
        let token = authorize_request(app, &parts.headers, AccessScope::Write)?;
        Ok(Self(token.name.clone()))
    }
}

/// Requires the admin scope, and holds the token's name.
pub struct Admin(pub Arc<str>);

impl FromRequestParts<Arc<App>> for Admin {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Problem> {
        let token = authorize_request(app, &parts.headers, AccessScope::Admin)?;
        Ok(Self(token.name.clone()))
    }
}
