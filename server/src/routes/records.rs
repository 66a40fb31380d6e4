//! The signed records that define the roster, and key rotation.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use counterfoil_api::{ErrorCode, RecordRequest, RecordsResponse, RotationRequest, RotationResponse};

use crate::{
    app::App,
    auth::{Admin, Reader},
    problem::Problem,
    request::JsonBody,
};

/// List every valid signed record.
#[utoipa::path(
    get, path = "/v1/records",
    responses((status = 200, description = "The records", body = RecordsResponse)),
)]
pub async fn list_records(_: Reader, State(app): State<Arc<App>>) -> Json<RecordsResponse> {
    let roster = &app.store().metadata().roster;
    Json(RecordsResponse { cluster: roster.cluster_id(), records: roster.records().cloned().collect() })
}

/// Log a record that owners have signed.
#[utoipa::path(
    post, path = "/v1/records", request_body = RecordRequest,
    responses((status = 204, description = "The record is logged, or was already")),
)]
pub async fn commit_record(
    Admin(writer): Admin,
    State(app): State<Arc<App>>,
    JsonBody(RecordRequest { record }): JsonBody<RecordRequest>,
) -> Result<StatusCode, Problem> {
    app.run_write(move |app| {
        let validation = app.store().metadata().roster.validate_record(&record);
        validation.map_err(|error| Problem::from_error(ErrorCode::Refused, &error))?;
        app.replica.commit_record(&writer, &record)?;
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

/// Generate this replica's next key, and return the command that admits it. Nothing changes until owners sign that.
#[utoipa::path(
    post, path = "/v1/rotation", request_body = RotationRequest,
    responses((status = 200, description = "The command for owners to sign", body = RotationResponse)),
)]
pub async fn prepare_rotation(
    _: Admin,
    State(app): State<Arc<App>>,
    JsonBody(request): JsonBody<RotationRequest>,
) -> Result<Json<RotationResponse>, Problem> {
    let order = app.run_write(move |app| Ok(app.replica.prepare_rotation(request.witness)?)).await?;
    Ok(Json(RotationResponse { order }))
}
