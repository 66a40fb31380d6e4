//! What the commands that send mint, redeem and sign requests share.

use std::{path::Path, time::Duration};

use counterfoil_api::TraceResponse;
use counterfoil_client::{RetryPolicy, blocking::Client};
use counterfoil_shard::signer::transitions::RequestState;
use counterfoil_verify::{Hash, receipt};
use itertools::Itertools;
use serde_json::json;

use crate::{
    error::{CliError, CliResult, Context, ExitKind},
    input::read_single_receipt,
    settings::Settings,
};

const SHARD_REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_SHARD_REQUEST_RETRIES: u32 = 3;

/// Creates a client with the shorter timeout and backoff of shard requests. It has no policy.
pub fn create_shard_client(settings: &Settings) -> CliResult<Client> {
    let retry_policy = RetryPolicy { max_retries: MAX_SHARD_REQUEST_RETRIES, ..RetryPolicy::default() };
    Ok(settings.create_client()?.with_timeout(SHARD_REQUEST_TIMEOUT).with_retry_policy(retry_policy))
}

/// Returns the digest of the JSON request in a file. It is a receipt id, so layout and key order do not change it.
pub fn read_request_digest(path: &Path) -> CliResult<Hash> {
    compute_request_digest(&read_single_receipt(path)?).context(path.display())
}

/// Returns the digest of a JSON request.
pub fn compute_request_digest(json: &[u8]) -> CliResult<Hash> {
    receipt::id(json).map_err(|error| CliError::from_source(ExitKind::Usage, error))
}

/// Converts the state of a request that has no result into an error with the matching exit status.
pub fn require_result(trace: &TraceResponse) -> CliResult {
    let exit_kind = match trace.state {
        RequestState::Delivered | RequestState::Acked => return Ok(()),
        RequestState::Held | RequestState::Released | RequestState::Throttled => ExitKind::TryAgain,
        _ => ExitKind::Refused,
    };
    let explanation = [&trace.guard, &trace.cause, &trace.format_remedy()].into_iter().flatten().join("; ");
    let message = format!("the request {} is {}: {explanation}", trace.id, trace.state);
    Err(CliError::new(exit_kind, message).with_details(json!({"trace": trace})))
}
