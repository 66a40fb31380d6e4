//! Witnessing logs outside the cluster (C2SP tlog-witness).

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use counterfoil_api::ErrorCode;
use counterfoil_log::{WITNESSED_DIRECTORY, disk::Dir};
use counterfoil_verify::{
    Hash, Head, SignedCheckpoint,
    witness::{AddCheckpointRequest, WitnessError},
};

use crate::{app::App, media_type, problem::Problem, request::read_body};

const MAX_REQUEST_BYTES: usize = 64 << 10;

/// Cosign a checkpoint of a log named by `serve --witness-logs`. The log's signature authenticates the request.
#[utoipa::path(
    post, path = "/add-checkpoint", security(()), request_body(content = String, content_type = "text/plain"),
    responses(
        (status = 200, description = "The cosignature", body = String, content_type = "text/plain"),
        (status = 409, description = "The size last cosigned", body = String, content_type = "text/x.tlog.size"),
    ),
)]
pub async fn add_checkpoint(State(app): State<Arc<App>>, request: Request) -> Result<Response, Problem> {
    // `try_lock` keeps this runtime thread from waiting for the disk. `cosign_checkpoint` repeats the check.
    if app.witness_logs.try_lock().is_some_and(|policy| policy.is_none()) {
        return Err(reject_unknown_log());
    }
    let (parts, body) = request.into_parts();
    let body = read_body(&parts.headers, body, MAX_REQUEST_BYTES, &app.limits.witness_body_bytes).await?;
    let request: AddCheckpointRequest = str::from_utf8(&body).map_err(Problem::invalid)?.parse()?;
    app.run_blocking(move |app| cosign_checkpoint(app, &request)).await
}

fn cosign_checkpoint(app: &App, request: &AddCheckpointRequest) -> Result<Response, Problem> {
    // The lock is held from reading the last checkpoint until the new one is durable.
    let policy_guard = app.witness_logs.lock();
    let policy = policy_guard.as_ref().ok_or_else(reject_unknown_log)?;
    let checkpoint = &request.checkpoint;
    let directory = app.replica.directory().child(WITNESSED_DIRECTORY);
    let file_name = Hash::digest(checkpoint.origin()).to_string();
    let last_head = read_last_head(&directory, &file_name)?;
    if let Err(error) = request.validate(policy, &last_head) {
        return reject_checkpoint(request, error);
    }
    directory.create()?;
    directory.replace(&file_name, checkpoint.to_string().as_bytes())?;

    // The protocol forbids the timestamp 0.
    let timestamp = app.replica.now().as_seconds().max(1);
    let cosignature = app.replica.derive_external_witness_key()?.cosign(&checkpoint.note().text, timestamp);
    Ok(([(header::CONTENT_TYPE, media_type::TEXT)], format!("{cosignature}\n")).into_response())
}

/// Returns the head of the checkpoint in `file_name`, or the empty head if the log has never been cosigned.
fn read_last_head(directory: &Dir, file_name: &str) -> Result<Head, Problem> {
    let Some(bytes) = directory.read(file_name)? else { return Ok(Head::empty()) };
    match String::from_utf8_lossy(&bytes).parse::<SignedCheckpoint>() {
        Ok(checkpoint) => Ok(checkpoint.head()),
        Err(_) => {
            let detail = format!("the log's last checkpoint, in {WITNESSED_DIRECTORY}/{file_name}, is corrupt");
            Err(Problem::new(ErrorCode::Damaged, detail))
        }
    }
}

/// Converts `error` to the response that the protocol specifies. That of a size conflict is not a problem document.
fn reject_checkpoint(request: &AddCheckpointRequest, error: WitnessError) -> Result<Response, Problem> {
    match error {
        WitnessError::SizeConflict(last_size) => {
            let headers = [(header::CONTENT_TYPE, media_type::TLOG_SIZE)];
            Ok((StatusCode::CONFLICT, headers, format!("{last_size}\n")).into_response())
        }
        WitnessError::UnknownLog => Err(reject_unknown_log()),
        WitnessError::NotSigned(cause) => Err(Problem::new(ErrorCode::Forbidden, cause)),
        WitnessError::Inconsistent(cause) => Err(Problem::new(ErrorCode::Inconsistent, cause)),
        WitnessError::OldSizeTooLarge => Err(Problem::invalid(format!(
            "the old size {} exceeds the checkpoint's size {}",
            request.old_size,
            request.checkpoint.head().size
        ))),
    }
}

fn reject_unknown_log() -> Problem {
    Problem::not_found("this replica does not witness that log; its operator can add it with --witness-logs")
}
