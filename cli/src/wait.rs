//! Polling for a condition.

use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};

use crate::error::{CliError, CliResult, ExitKind};

const POLL_INTERVAL: Duration = Duration::from_millis(25);
const READY_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `attempt` until it returns anything but an [`ExitKind::TryAgain`] error, for at most a minute.
pub fn retry_until_ready<T, E: Into<CliError>>(mut attempt: impl FnMut() -> Result<T, E>) -> CliResult<T> {
    let deadline = Instant::now() + READY_TIMEOUT;
    let backoff = ConstantBuilder::new().with_delay(POLL_INTERVAL).without_max_times();
    let should_retry = |error: &CliError| error.exit_kind() == ExitKind::TryAgain && Instant::now() < deadline;
    (|| attempt().map_err(Into::into)).retry(backoff).when(should_retry).call()
}
