//! A shard's state, and the steps of a ceremony that this replica coordinates.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
};
use counterfoil_api::{ActivateResponse, CeremonyPlan, CeremonyReport, RecordRequest, ShardDetail};
use counterfoil_mint::ServiceError;
use counterfoil_verify::{openapi::Name, shard::Epoch};

use crate::{
    app::App,
    auth::{Admin, Reader},
    problem::Problem,
    request::{JsonBody, PathResult},
};

/// Get a shard's state, epoch records, ceremony reports and quarantine.
#[utoipa::path(
    get, path = "/v1/shards/{shard}", params(("shard" = String, Path)),
    responses((status = 200, description = "The shard", body = ShardDetail)),
)]
pub async fn get_shard(
    _: Reader,
    State(app): State<Arc<App>>,
    path: PathResult<String>,
) -> Result<Json<ShardDetail>, Problem> {
    let Path(shard) = path?;
    app.run_blocking(move |app| Ok(Json(app.shard_service.get_shard_detail(&shard)?))).await
}

/// Plan a shard's first or next epoch, for owners to sign. With an owner's `freeze`, this freezes the shard.
#[utoipa::path(
    post, path = "/v1/shards/{shard}/plan", params(("shard" = Name, Path)), request_body = CeremonyPlan,
    responses((status = 200, description = "The content of the epoch's record", body = Epoch)),
)]
pub async fn plan_epoch(
    _: Admin,
    State(app): State<Arc<App>>,
    path: PathResult<String>,
    JsonBody(plan): JsonBody<CeremonyPlan>,
) -> Result<Json<Epoch>, Problem> {
    let Path(shard) = path?;
    let service = app.shard_service.clone();
    run_detached(&app, async move { service.plan_epoch(&shard, plan).await }).await.map(Json)
}

/// Activate a ceremony's signed record. A retry has no second effect.
#[utoipa::path(
    post, path = "/v1/activations", request_body = RecordRequest,
    responses((status = 200, description = "The record that took effect", body = ActivateResponse)),
)]
pub async fn activate_epoch(
    Admin(writer): Admin,
    State(app): State<Arc<App>>,
    JsonBody(request): JsonBody<RecordRequest>,
) -> Result<Json<ActivateResponse>, Problem> {
    let service = app.shard_service.clone();
    let record = run_detached(&app, async move { service.activate_epoch(&writer, request.record).await }).await?;
    Ok(Json(ActivateResponse { record }))
}

/// Run the post-check of the ceremony that began the current epoch, and log its report.
#[utoipa::path(
    post, path = "/v1/shards/{shard}/post-check", params(("shard" = String, Path)),
    responses((status = 200, description = "The ceremony's report", body = CeremonyReport)),
)]
pub async fn run_post_check(
    Admin(writer): Admin,
    State(app): State<Arc<App>>,
    path: PathResult<String>,
) -> Result<Json<CeremonyReport>, Problem> {
    let Path(shard) = path?;
    let service = app.shard_service.clone();
    run_detached(&app, async move { service.finish_ceremony(&writer, &shard).await }).await.map(Json)
}

/// Runs a ceremony `step` in its own task, so that a client's disconnection cannot leave a group partly frozen.
async fn run_detached<T: Send + 'static>(
    app: &App,
    step: impl Future<Output = Result<T, ServiceError>> + Send + 'static,
) -> Result<T, Problem> {
    app.started.cancelled().await;
    let Ok(permit) = app.limits.ceremony_steps.clone().try_acquire_owned() else {
        return Err(Problem::overloaded("too many ceremony steps are in progress"));
    };
    let task = tokio::spawn(async move {
        let _permit = permit;
        step.await
    });
    let result = task.await.map_err(|_| Problem::shutting_down())?;
    Ok(result?)
}
