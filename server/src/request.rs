//! Extractors for a request's body, parameters and headers.

mod body;

use std::sync::Arc;

use axum::{
    extract::{
        FromRequest, FromRequestParts, OptionalFromRequestParts, Path, Query, Request, rejection::PathRejection,
    },
    http::{Uri, request::Parts},
};
use counterfoil_api::{IDEMPOTENCY_KEY_HEADER, format_error_chain};
use counterfoil_verify::{leaf, openapi::Name};
use serde::de::DeserializeOwned;
use utoipa::{
    IntoParams, ToSchema,
    openapi::{
        Ref, Required,
        path::{Parameter, ParameterBuilder, ParameterIn},
    },
};

pub use self::body::read_body;
use crate::{app::App, auth, idempotency::IdempotencyKey, problem::Problem};

const MAX_JSON_BODY_BYTES: usize = 2 << 20;

/// Path parameters. A handler applies `?` to turn a rejection into a problem document.
pub type PathResult<T> = Result<Path<T>, PathRejection>;

/// A JSON body of at most [`MAX_JSON_BODY_BYTES`].
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<App>> for JsonBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Problem> {
        let (parts, body) = request.into_parts();
        let bytes = read_body(&parts.headers, body, MAX_JSON_BODY_BYTES, &app.limits.small_body_bytes).await?;
        serde_json::from_slice(&bytes).map(Self).map_err(Problem::invalid)
    }
}

/// Query parameters. `T` should deny unknown fields, so that a misspelt parameter is never ignored.
pub struct QueryParameters<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for QueryParameters<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        parse_query_parameters(&parts.uri).map(Self)
    }
}

/// Deserializes the query string of `uri`.
pub fn parse_query_parameters<T: DeserializeOwned>(uri: &Uri) -> Result<T, Problem> {
    let Query(parameters) = Query::try_from_uri(uri).map_err(|rejection| Problem::invalid(rejection.body_text()))?;
    Ok(parameters)
}

/// This extractor does not authenticate the bearer token, so a handler takes it after one from [`auth`].
impl<S: Sync> OptionalFromRequestParts<S> for IdempotencyKey {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, Problem> {
        let mut values = parts.headers.get_all(IDEMPOTENCY_KEY_HEADER).iter();
        let Some(value) = values.next() else { return Ok(None) };
        if values.next().is_some() {
            return Err(Problem::invalid(format!("{IDEMPOTENCY_KEY_HEADER} can be given only once")));
        }
        let key = String::from_utf8_lossy(value.as_bytes());
        validate_name_field(IDEMPOTENCY_KEY_HEADER, &key)?;
        Ok(Some(Self::new(&key, auth::get_bearer_secret(&parts.headers)?)))
    }
}

impl IntoParams for IdempotencyKey {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let header = ParameterBuilder::new()
            .name(IDEMPOTENCY_KEY_HEADER)
            .parameter_in(ParameterIn::Header)
            .required(Required::False)
            .description(Some("A random value. A retry with the same token, key and body has no second effect"))
            .schema(Some(Ref::from_schema_name(Name::name())));
        vec![header.build()]
    }
}

/// Checks that `value` is 1 to 64 name characters. The error names `field`.
pub fn validate_name_field(field: &str, value: &str) -> Result<(), Problem> {
    leaf::validate_name(value).map_err(|error| Problem::invalid(format!("{field}: {}", format_error_chain(&error))))
}
