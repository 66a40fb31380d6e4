//! What the routes that forward a request to a shard's minter share.

use axum::{
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use counterfoil_mint::ShardResponse;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::media_type;

/// The query parameter that selects a shard.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ShardParameter {
    /// The shard that handles the request.
    pub shard: Option<String>,
}

/// Converts the minter's response, whose JSON is passed on without being parsed.
pub fn to_http_response(ShardResponse { status, json }: ShardResponse) -> Response {
    let status = StatusCode::from_u16(status.into()).unwrap_or(StatusCode::OK);
    (status, [(header::CONTENT_TYPE, media_type::JSON)], json).into_response()
}
