//! Reading and editing audit cases.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use counterfoil_api::{Case, CaseEdit, CaseList};

use crate::{
    app::App,
    auth::{Reader, Writer},
    cases::EditRequest,
    idempotency::IdempotencyKey,
    problem::Problem,
    request::{JsonBody, PathResult},
};

/// List every case.
#[utoipa::path(get, path = "/v1/cases", responses((status = 200, description = "The cases", body = CaseList)))]
pub async fn list_cases(_: Reader, State(app): State<Arc<App>>) -> Result<Json<CaseList>, Problem> {
    let cases = app.run_blocking(|app| Ok(app.cases.lock().list_cases(&app.replica)?)).await?;
    Ok(Json(CaseList { cases }))
}

/// Create a case. It needs a title.
#[utoipa::path(
    post, path = "/v1/cases", params(IdempotencyKey), request_body = CaseEdit,
    responses((status = 201, description = "The new case", body = Case)),
)]
pub async fn create_case(
    _: Reader,
    Writer(writer): Writer,
    State(app): State<Arc<App>>,
    idempotency_key: Option<IdempotencyKey>,
    JsonBody(edit): JsonBody<CaseEdit>,
) -> Result<(StatusCode, Json<Case>), Problem> {
    let edit_id = idempotency_key.map(|key| key.derive_case_edit_id());
    app.run_write(move |app| {
        let case = app.cases.lock().create_case(&app.replica, EditRequest { writer: &writer, edit, edit_id })?;
        Ok((StatusCode::CREATED, Json(case)))
    })
    .await
}

/// Get a case, with its history.
#[utoipa::path(
    get, path = "/v1/cases/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The case", body = Case)),
)]
pub async fn get_case(_: Reader, State(app): State<Arc<App>>, path: PathResult<String>) -> Result<Json<Case>, Problem> {
    let Path(case_id) = path?;
    app.run_blocking(move |app| Ok(Json(app.cases.lock().get_case(&app.replica, &case_id)?))).await
}

/// Edit a case.
#[utoipa::path(
    post, path = "/v1/cases/{id}", params(("id" = String, Path), IdempotencyKey), request_body = CaseEdit,
    responses((status = 200, description = "The case's current state", body = Case)),
)]
pub async fn edit_case(
    _: Reader,
    Writer(writer): Writer,
    State(app): State<Arc<App>>,
    path: PathResult<String>,
    idempotency_key: Option<IdempotencyKey>,
    JsonBody(edit): JsonBody<CaseEdit>,
) -> Result<Json<Case>, Problem> {
    let Path(case_id) = path?;
    let edit_id = idempotency_key.map(|key| key.derive_case_edit_id());
    app.run_write(move |app| {
        let case =
            app.cases.lock().edit_case(&app.replica, &case_id, EditRequest { writer: &writer, edit, edit_id })?;
        Ok(Json(case))
    })
    .await
}
