//! The Tokio runtime and the signal handling of commands that run until they are stopped.

use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
};

use crate::error::CliResult;

/// Each blocking thread may hold a few megabytes of entries, so this limit bounds memory use.
const MAX_BLOCKING_THREADS: usize = 16;

/// Creates the multi-threaded runtime of a replica or a broker.
pub fn create_server_runtime() -> CliResult<Runtime> {
    // One core is left for the commit thread, because every writer waits while that thread is not scheduled.
    let worker_count = std::thread::available_parallelism()?.get().max(2) - 1;
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(worker_count).max_blocking_threads(MAX_BLOCKING_THREADS).enable_all();
    Ok(builder.build()?)
}

/// Installs handlers for SIGTERM and SIGINT, and returns a future that completes on either. It needs a runtime.
pub fn listen_for_shutdown() -> CliResult<impl Future<Output = ()>> {
    // With SIGXFSZ handled, a write past `ulimit -f` fails like a write to a full disk instead of ending the process.
    // The handler stays installed after its stream is dropped.
    let _file_size_exceeded = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
