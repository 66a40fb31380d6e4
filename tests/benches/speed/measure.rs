//! Measures time, memory and disk space, and takes medians.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use counterfoil_tests::process::{ReplicaProcess, read_process_memory_kib};

/// The number of times that a comparison runs each side. The sides alternate, so that drift in the machine's speed
/// affects all of them.
pub const ROUND_COUNT: usize = 3;

/// Returns the duration and the result of `operation`.
pub fn time_operation<T>(operation: impl FnOnce() -> T) -> (Duration, T) {
    let start = Instant::now();
    let result = operation();
    (start.elapsed(), result)
}

/// Returns the duration of `operation`, and discards its result.
pub fn measure_duration<T>(operation: impl FnOnce() -> T) -> Duration {
    time_operation(operation).0
}

/// Returns the median duration of `run_count` runs of `operation`.
pub fn measure_median_duration<T>(run_count: usize, mut operation: impl FnMut() -> T) -> Duration {
    compute_median((0..run_count).map(|_| measure_duration(&mut operation)))
}

/// Returns the items per second of an `operation` that processes `item_count` items.
pub fn measure_rate<T>(item_count: u64, operation: impl FnOnce() -> T) -> f64 {
    item_count as f64 / measure_duration(operation).as_secs_f64()
}

/// Calls `run_round` [`ROUND_COUNT`] times. It returns one sample for each of `N` sides. Returns each side's median.
pub fn measure_medians<T: PartialOrd + Copy, const N: usize>(mut run_round: impl FnMut() -> [T; N]) -> [T; N] {
    let rounds: Vec<_> = (0..ROUND_COUNT).map(|_| run_round()).collect();
    std::array::from_fn(|side| compute_median(rounds.iter().map(|samples| samples[side])))
}

/// Returns the median of `samples`, or the upper of the two middle samples.
pub fn compute_median<T: PartialOrd + Copy>(samples: impl IntoIterator<Item = T>) -> T {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(|left, right| left.partial_cmp(right).expect("no sample is NaN"));
    samples[samples.len() / 2]
}

/// Returns the peak resident memory of `replica`.
pub fn read_peak_megabytes(replica: &ReplicaProcess) -> u64 {
    read_process_memory_kib(replica.pid(), "VmHWM") * 1024 / 1_000_000
}

/// Returns the size of the file at `path`, or the total size of the files under the directory at `path`.
pub fn sum_file_sizes(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| sum_file_sizes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |metadata| metadata.len()),
    }
}
