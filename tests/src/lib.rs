//! Fixtures that the system tests and the benchmark share: real processes, fault injection, the cluster simulation,
//! and the location of the public test vectors.

mod binary;
pub mod broker;
mod child;
pub mod etcd;
pub mod faulty_disk;
pub mod history;
pub mod ledger_fixture;
pub mod partition_proxy;
pub mod process;
pub mod receipts;
pub mod shard;
pub mod sim;
pub mod softhsm;

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

/// The longest that a test waits for one condition or one reply.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The root directory of the repository.
pub fn workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the test package has a parent directory")
}

/// Returns the directory of the public test vectors, which may not exist: `COUNTERFOIL_VECTORS`, or
/// `../shared/vectors` if that variable is unset.
pub fn get_vectors_root() -> PathBuf {
    match std::env::var_os("COUNTERFOIL_VECTORS") {
        Some(root) => root.into(),
        None => workspace_root().join("../shared/vectors"),
    }
}

/// Returns the subdirectory `name` of the public test vectors. Panics if it is missing.
#[track_caller]
pub fn find_vectors_directory(name: &str) -> PathBuf {
    let directory = get_vectors_root().join(name);
    assert!(directory.is_dir(), "the test vectors in {} are missing; see docs/building.md", directory.display());
    directory
}

/// Sets a flag when it is dropped, so that scoped threads that poll the flag stop even if the test panics.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Polls `probe` until it returns a value. Panics with `description` after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_for<T>(description: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out after {WAIT_TIMEOUT:?} waiting for {description}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Polls `condition` until it returns true. Panics with `description` after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for(description, || condition().then_some(()));
}
