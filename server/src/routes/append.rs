//! `POST /v1/receipts`, which logs one receipt or many.

mod acknowledgement;
mod bulk;
mod options;
mod validation;

use std::{sync::Arc, time::Instant};

use axum::{
    body::Body,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::Response,
};
use counterfoil_api::{AccessScope, AppendResponse, ErrorCode};
use counterfoil_log::{Submission, ValidatedReceipt};
use counterfoil_verify::receipt;

use self::{
    acknowledgement::{acknowledge_results, write_result_line},
    bulk::append_bulk,
    options::AppendOptions,
    validation::build_receipt_problem,
};
use crate::{
    app::App,
    auth, media_type,
    problem::Problem,
    request::{parse_query_parameters, read_body},
};

/// The allowance for whitespace around a receipt of the maximum size.
const MAX_PADDING_BYTES: usize = 4096;
/// The typical size of a response without a proof.
const RESPONSE_CAPACITY_BYTES: usize = 192;
/// The byte that precedes each receipt in `application/json-seq`.
const RECORD_SEPARATOR: u8 = 0x1e;

/// Log receipts. They are on disk and under a signed checkpoint before the response is sent.
#[utoipa::path(
    post, path = "/v1/receipts", params(AppendOptions),
    request_body(
        description = "One JSON object; or many, one per line or each after the byte 0x1E. One invalid receipt rejects all.",
        content((Object = "application/json"), (String = "application/x-ndjson"), (String = "application/json-seq")),
    ),
    responses(
        (status = 201, description = "Logged", body = AppendResponse),
        (status = 200, description = "A duplicate; or for many receipts, one line each, in order",
            content((AppendResponse = "application/json"), (String = "application/x-ndjson"))),
        (status = 202, description = "Stored here, but not yet cosigned by the quorum",
            content((AppendResponse = "application/json"), (String = "application/x-ndjson"))),
    ),
)]
pub async fn append_receipts(State(app): State<Arc<App>>, request: Request) -> Result<Response, Problem> {
    let started_at = Instant::now();
    let result = dispatch_append(&app, request).await;
    app.counters.append_seconds.observe(started_at.elapsed().as_secs_f64());
    if result.is_err() {
        app.counters.failed_appends.inc();
    }
    result
}

/// Authorizes and parses `request` without extractors, so that their failures are counted too.
async fn dispatch_append(app: &Arc<App>, request: Request) -> Result<Response, Problem> {
    let (parts, body) = request.into_parts();
    let writer = auth::authorize_request(app, &parts.headers, AccessScope::Write)?.name.clone();
    let options =
        if parts.uri.query().is_some() { parse_query_parameters(&parts.uri)? } else { AppendOptions::default() };
    let separator = match get_media_type(&parts.headers) {
        name if name.eq_ignore_ascii_case(media_type::JSON) => {
            return append_single(app, writer, options, &parts.headers, body).await;
        }
        name if name.eq_ignore_ascii_case(media_type::JSON_LINES) => b'\n',
        name if name.eq_ignore_ascii_case(media_type::JSON_SEQUENCE) => RECORD_SEPARATOR,
        name => {
            let detail = format!(
                "Content-Type {name:?} is not supported; send `Content-Type: application/json` for one receipt, or \
                 application/x-ndjson for many"
            );
            return Err(Problem::new(ErrorCode::UnsupportedMediaType, detail));
        }
    };
    // This future is boxed to keep that of a single append small.
    Box::pin(append_bulk(app, writer, options, &parts.headers, body, separator)).await
}

/// Returns the `Content-Type` without its parameters, or an empty string if there is none.
fn get_media_type(headers: &HeaderMap) -> &str {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    content_type.split(';').next().unwrap_or_default().trim()
}

async fn append_single(
    app: &Arc<App>,
    writer: Arc<str>,
    options: AppendOptions,
    headers: &HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let json = read_body(headers, body, receipt::MAX_BYTES + MAX_PADDING_BYTES, &app.limits.small_body_bytes).await?;
    let kind = options.leaf_kind();
    let receipt = ValidatedReceipt::new(kind, json.clone())
        .map_err(|error| build_receipt_problem(&json, 0..json.len(), error))?;
    let id = receipt.id();
    let commit = app.submit_receipts(Submission { writer, kind, receipts: vec![receipt] }).await?;
    let results = commit.await?;

    let default_status = if results[0].is_duplicate { StatusCode::OK } else { StatusCode::CREATED };
    let status = acknowledge_results(app, options, &[id], &results, default_status).await;
    let mut response_body = Vec::with_capacity(RESPONSE_CAPACITY_BYTES);
    write_result_line(app, options, id, &results[0], &mut response_body)?;
    let mut response = Response::new(Body::from(response_body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type::JSON));
    Ok(response)
}
