//! Periodic background jobs. Each has its own thread, so that a long index merge cannot delay a pending write.

use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::app::App;

const START_DELAY: Duration = Duration::from_millis(100);
const PENDING_WRITE_INTERVAL: Duration = Duration::from_millis(100);
const STORE_MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);
const FIRST_SCRUB_DELAY: Duration = Duration::from_secs(60);
/// The delay after each segment, which limits the scrub to a few percent of a core.
const SCRUB_SEGMENT_DELAY: Duration = Duration::from_secs(1);

/// Spawns the threads that write pending entries, maintain the store, and scrub it every `scrub_interval`.
pub fn spawn_maintenance_threads(app: &Arc<App>, scrub_interval: Duration) -> io::Result<[JoinHandle<()>; 3]> {
    let scrub_job = move |app: &App| scrub_segment(app, scrub_interval);
    Ok([
        spawn_periodic_job(app, "pending-writes", START_DELAY, write_pending_entries)?,
        spawn_periodic_job(app, "maintenance", START_DELAY, maintain_store)?,
        spawn_periodic_job(app, "scrub", FIRST_SCRUB_DELAY.min(scrub_interval), scrub_job)?,
    ])
}

fn write_pending_entries(app: &App) -> Duration {
    let result = app.replica.write_pending_entries();
    app.record_job_result("cannot write the feed", &result);
    let has_more = result.unwrap_or(false);
    if has_more { Duration::ZERO } else { PENDING_WRITE_INTERVAL }
}

fn maintain_store(app: &App) -> Duration {
    let result = app.store().run_maintenance();
    app.record_job_result("cannot maintain the feeds", &result);
    STORE_MAINTENANCE_INTERVAL
}

fn scrub_segment(app: &App, scrub_interval: Duration) -> Duration {
    let is_round_complete = app.store().scrub_next_segment();
    if !is_round_complete {
        return SCRUB_SEGMENT_DELAY.min(scrub_interval);
    }
    app.counters.scrubs.inc();
    scrub_interval
}

/// Spawns a thread that runs `job` after `initial_delay`, and again after each delay that `job` returns. The thread
/// exits when it wakes and [`App::stopped`] is cancelled, so shutdown must unpark it.
pub fn spawn_periodic_job(
    app: &Arc<App>,
    thread_name: &str,
    initial_delay: Duration,
    mut job: impl FnMut(&App) -> Duration + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let app = app.clone();
    thread::Builder::new().name(thread_name.into()).spawn(move || {
        thread::park_timeout(initial_delay);
        while !app.stopped.is_cancelled() {
            let delay = job(&app);
            thread::park_timeout(delay);
        }
    })
}
