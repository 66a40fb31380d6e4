//! Runs blocking work from async code.

use tokio::task::JoinError;

/// Runs `work`, which may wait for a disk, on the blocking thread pool. A panic in `work` resumes in the caller.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(JoinError::try_into_panic) {
        Ok(output) => output,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the calling task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
