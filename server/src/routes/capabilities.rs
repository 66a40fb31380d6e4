//! Minting and redeeming capabilities. Any replica forwards these requests to the shard's minter.

#[cfg(test)]
mod golden;

use std::sync::Arc;

use axum::{
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use counterfoil_api::{
    BatchItem, BatchItemResponse, ErrorCode, MAX_BATCH_ITEMS, MintResponse, ProblemDocument, RedeemResponse,
    RefusalDecision, RefusalOutcome, RefusedAction, TraceResponse,
};
use counterfoil_log::{Submission, ValidatedReceipt};
use counterfoil_mint::{ServiceError, ShardRequest, ShardResponse};
use counterfoil_shard::{SYSTEM_WRITER, signer::SignRequest};
use counterfoil_verify::{Hash, leaf::DECISION_KIND, shard::Redemption};
use futures_util::future::join_all;

use super::shard_response::{ShardParameter, to_http_response};
use crate::{
    app::App,
    auth::Writer,
    media_type,
    problem::Problem,
    request::{JsonBody, QueryParameters, validate_name_field},
};

/// The typical size of one item's response, which holds a proof.
const BATCH_ITEM_CAPACITY_BYTES: usize = 8 << 10;

/// Mint a capability. The response is sent once a majority of the shard's group has cosigned it.
#[utoipa::path(
    post, path = "/v1/capabilities",
    request_body(content = SignRequest, description = "A signed request for a capability"),
    responses(
        (status = 201, description = "The capability and its grant", body = MintResponse),
        (status = 202, description = "The trace of a request that is held", body = TraceResponse),
    ),
)]
pub async fn mint_capability(
    Writer(sender): Writer,
    State(app): State<Arc<App>>,
    JsonBody(request): JsonBody<SignRequest>,
) -> Result<Response, Problem> {
    forward_mint(&app, &sender, request).await.map(to_http_response)
}

/// Redeem a capability. A retry of the same attempt gets the first response, and has no second effect.
#[utoipa::path(
    post, path = "/v1/redemptions", params(ShardParameter),
    request_body(content = Redemption, description = "A signed attempt"),
    responses(
        (status = 201, description = "The redemption's proof", body = RedeemResponse),
        (status = 200, description = "The same proof, for a retry", body = RedeemResponse),
    ),
)]
pub async fn redeem_capability(
    Writer(sender): Writer,
    State(app): State<Arc<App>>,
    QueryParameters(ShardParameter { shard }): QueryParameters<ShardParameter>,
    JsonBody(redemption): JsonBody<Redemption>,
) -> Result<Response, Problem> {
    forward_redemption(&app, &sender, shard, redemption).await.map(to_http_response)
}

/// Mint and redeem many capabilities. If the body parses, each item succeeds or fails as it would on its own route.
#[utoipa::path(
    post, path = "/v1/batch",
    request_body(content = Vec<BatchItem>, description = "Up to 256 mints and redemptions"),
    responses((status = 200, description = "Each item's response, in order", body = Vec<BatchItemResponse>)),
)]
pub async fn run_batch(
    Writer(sender): Writer,
    State(app): State<Arc<App>>,
    JsonBody(items): JsonBody<Vec<BatchItem>>,
) -> Result<Response, Problem> {
    if items.len() > MAX_BATCH_ITEMS {
        let detail =
            format!("the batch has {} items, and the limit is {MAX_BATCH_ITEMS}; send it in parts", items.len());
        return Err(Problem::too_large(detail));
    }
    let forward_item = async |item| match item {
        BatchItem::Mint(request) => forward_mint(&app, &sender, request).await,
        BatchItem::Redeem { shard, redemption } => forward_redemption(&app, &sender, shard, redemption).await,
    };
    let results = join_all(items.into_iter().map(forward_item)).await;
    Ok(([(header::CONTENT_TYPE, media_type::JSON)], encode_batch_results(results)).into_response())
}

/// Encodes `results` as an array of [`BatchItemResponse`]. It concatenates bytes, because building a `RawValue` would
/// parse each of the minter's responses again.
fn encode_batch_results(results: Vec<Result<ShardResponse, Problem>>) -> Vec<u8> {
    let mut json = Vec::with_capacity(results.len() * BATCH_ITEM_CAPACITY_BYTES);
    json.push(b'[');
    for (index, result) in results.into_iter().enumerate() {
        let (status, body) = match result.map_err(ProblemDocument::from) {
            Ok(response) => (response.status.into(), response.json),
            Err(problem) => {
                (problem.status, serde_json::to_vec(&problem).expect("a problem serializes as JSON").into())
            }
        };
        if index > 0 {
            json.push(b',');
        }
        json.extend_from_slice(format!(r#"{{"status":{status},"body":"#).as_bytes());
        json.extend_from_slice(&body);
        json.push(b'}');
    }
    json.push(b']');
    json
}

async fn forward_mint(app: &App, sender: &str, request: SignRequest) -> Result<ShardResponse, Problem> {
    request.validate()?;
    let shard_request = ShardRequest::Mint(request);
    let ShardRequest::Mint(request) = &shard_request else { unreachable!("the variant is constructed above") };
    let error = match app.shard_service.route_request(&request.shard, &shard_request).await {
        Ok(response) => return Ok(response),
        Err(error) => error,
    };
    let action = RefusedAction::Mint {
        shard: request.shard.clone(),
        requester: request.requester.clone(),
        purpose: request.purpose.clone(),
        trace: request.id(),
    };
    Err(record_refusal(app, sender, action, error).await)
}

/// Forwards `redemption` to `expected_shard`, or else to the shard that its grant names.
async fn forward_redemption(
    app: &App,
    sender: &str,
    expected_shard: Option<String>,
    redemption: Redemption,
) -> Result<ShardResponse, Problem> {
    let shard = expected_shard.unwrap_or_else(|| redemption.grant.shard.clone());
    validate_name_field("attempt id", &redemption.attempt)?;
    validate_name_field("shard", &shard)?;
    validate_name_field("grant.shard", &redemption.grant.shard)?;
    let shard_request = ShardRequest::Redeem(redemption);
    let error = match app.shard_service.route_request(&shard, &shard_request).await {
        Ok(response) => return Ok(response),
        Err(error) => error,
    };
    let ShardRequest::Redeem(Redemption { grant, request, attempt, .. }) = shard_request else {
        unreachable!("the variant is constructed above")
    };
    let action = RefusedAction::Redeem { shard, epoch: grant.epoch, nonce: grant.nonce, request, attempt };
    Err(record_refusal(app, sender, action, error).await)
}

/// Counts `error`, logs it as a decision if its kind calls for one, and returns the problem to send.
async fn record_refusal(app: &App, sender: &str, action: RefusedAction, error: ServiceError) -> Problem {
    let code = error.code();
    app.counters.refusals.get_or_create(&[("code", code.to_string())]).inc();
    if !error.is_logged_as_decision() {
        return error.into();
    }
    // Without its majority, a shard cannot tell whether the request was stored and will still be committed.
    let outcome = if code == ErrorCode::NoMajority { RefusalOutcome::Unconfirmed } else { RefusalOutcome::Refused };
    let decision = RefusalDecision {
        action,
        outcome,
        code,
        detail: error.format_detail(),
        sender: sender.into(),
        time: app.replica.now(),
    };
    let problem = Problem::from(error);
    match log_decision(app, &decision).await {
        Some(decision_id) => problem.with_decision(decision_id),
        None => problem,
    }
}

/// Logs `decision` in this replica's own feed, which accepts entries even when the shard does not. Returns its id, or
/// `None` if the append failed.
async fn log_decision(app: &App, decision: &RefusalDecision) -> Option<Hash> {
    let receipt = ValidatedReceipt::new(DECISION_KIND, encode_decision(decision).into()).ok()?;
    let decision_id = receipt.id();
    let submission = Submission { writer: SYSTEM_WRITER.into(), kind: DECISION_KIND, receipts: vec![receipt] };
    let commit = app.submit_receipts(submission).await.ok()?;
    commit.await.ok()?;
    Some(decision_id)
}

/// Encodes `decision` as JSON with sorted keys.
fn encode_decision(decision: &RefusalDecision) -> String {
    let mut value = serde_json::to_value(decision).expect("a decision serializes as JSON");
    value.sort_all_objects();
    value.to_string()
}
