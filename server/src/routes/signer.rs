//! The signer: its requests and results, its traces, its state and its owners' directives.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    response::Response,
};
use counterfoil_api::{ErrorCode, InboxResponse, RecordRequest, SignerMessage, SignerStatus, TraceResponse};
use counterfoil_mint::ShardRequest;
use counterfoil_shard::DEFAULT_SHARD;
use counterfoil_verify::{Hash, record::Record};

use super::shard_response::{ShardParameter, to_http_response};
use crate::{
    app::App,
    auth::{Reader, Writer},
    problem::Problem,
    request::{JsonBody, PathResult, QueryParameters},
};

const MAX_DIRECTIVE_BYTES: usize = 256 << 10;

/// Request a signature, or acknowledge a result.
#[utoipa::path(
    post, path = "/v1/pipe/send",
    request_body(content = SignerMessage, description = "A signed `request`, or a signed `ack`"),
    responses((status = 200, description = "The request's trace, with its result if it has one", body = TraceResponse)),
)]
pub async fn send_signer_message(
    _: Writer,
    State(app): State<Arc<App>>,
    JsonBody(message): JsonBody<SignerMessage>,
) -> Result<Response, Problem> {
    match message {
        SignerMessage::Request(request) => {
            request.validate()?;
            let shard = request.shard.clone();
            forward_request(&app, &shard, ShardRequest::Sign(request)).await
        }
        SignerMessage::Ack(ack) => {
            let shard = ack.shard.clone();
            forward_request(&app, &shard, ShardRequest::Ack(ack)).await
        }
    }
}

/// Get the oldest 64 results that a requester has not acknowledged.
#[utoipa::path(
    get, path = "/v1/pipe/inbox/{who}", params(("who" = String, Path), ShardParameter),
    responses((status = 200, description = "The results", body = InboxResponse)),
)]
pub async fn get_inbox(
    _: Reader,
    State(app): State<Arc<App>>,
    path: PathResult<String>,
    QueryParameters(ShardParameter { shard }): QueryParameters<ShardParameter>,
) -> Result<Response, Problem> {
    let Path(requester) = path?;
    forward_request(&app, shard.as_deref().unwrap_or(DEFAULT_SHARD), ShardRequest::Inbox(requester)).await
}

/// Get each step of a sign request, the guard that stopped it, and the remedy. No minter is needed.
#[utoipa::path(
    get, path = "/v1/traces/{id}", params(("id" = Hash, Path)),
    responses((status = 200, description = "The trace", body = TraceResponse)),
)]
pub async fn get_trace(
    _: Reader,
    State(app): State<Arc<App>>,
    path: PathResult<String>,
) -> Result<Json<TraceResponse>, Problem> {
    let request_id: Hash = path?.parse()?;
    app.run_lookup(move |app| Ok(Json(app.shard_service.get_trace(&request_id)?))).await
}

/// Get the register, and the state of each purpose, requester and pending request.
#[utoipa::path(
    get, path = "/v1/shards/{shard}/signer", params(("shard" = String, Path)),
    responses((status = 200, description = "The signer's state", body = SignerStatus)),
)]
pub async fn get_signer_status(
    _: Reader,
    State(app): State<Arc<App>>,
    shard: PathResult<String>,
) -> Result<Response, Problem> {
    forward_request(&app, &shard?, ShardRequest::SignerStatus).await
}

/// Apply a directive that owners have signed.
#[utoipa::path(
    post, path = "/v1/shards/{shard}/directives", params(("shard" = String, Path)), request_body = RecordRequest,
    responses((status = 200, description = "The signer's state once the directive is committed", body = SignerStatus)),
)]
pub async fn submit_directive(
    _: Writer,
    State(app): State<Arc<App>>,
    shard: PathResult<String>,
    JsonBody(RecordRequest { record }): JsonBody<RecordRequest>,
) -> Result<Response, Problem> {
    check_directive_content(&app, &record)?;
    forward_request(&app, &shard?, ShardRequest::Directive(record)).await
}

/// Checks that `record` holds nothing that an owner did not write, because the whole record enters the shard's feed.
fn check_directive_content(app: &App, record: &Record) -> Result<(), Problem> {
    let signature_count = record.note().signatures.len();
    let owner_count = record.count_signers(app.store().metadata().roster.policy().owners());
    if owner_count < signature_count {
        let detail = format!(
            "owner-arm: only the present owners may sign a directive, and {owner_count} of its {signature_count} \
             signatures are theirs"
        );
        return Err(Problem::new(ErrorCode::Forbidden, detail));
    }
    let length = record.as_str().len();
    if length > MAX_DIRECTIVE_BYTES {
        let detail = format!("owner-arm: the directive has {length} bytes, and the limit is {MAX_DIRECTIVE_BYTES}");
        return Err(Problem::new(ErrorCode::Forbidden, detail));
    }
    Ok(())
}

async fn forward_request(app: &App, shard: &str, request: ShardRequest) -> Result<Response, Problem> {
    let response = app.shard_service.route_request(shard, &request).await?;
    Ok(to_http_response(response))
}
