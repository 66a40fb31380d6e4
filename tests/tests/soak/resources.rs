//! Detects leaks of memory and file descriptors in a long-running process.

use std::{collections::BTreeSet, fs, path::Path};

use counterfoil_tests::process::read_process_memory_kib;

const MAX_MEGABYTES: usize = 256;
const MAX_DESCRIPTORS: usize = 128;
const MAX_FEED_FILES: usize = 1024;
/// The growth that is allowed between two windows. Memory may also grow by a quarter.
const MEGABYTE_TOLERANCE: usize = 8;
const DESCRIPTOR_TOLERANCE: usize = 8;
/// The median of a shorter window is too noisy to compare.
const MIN_WINDOW_SAMPLES: usize = 3;

/// The resources that a process holds at one time.
#[derive(Debug, Clone, Copy)]
pub struct ResourceUsage {
    /// Anonymous resident memory.
    megabytes: usize,
    /// The open descriptors that `feed_file_count` does not count. These include a second descriptor for a feed file,
    /// and a descriptor for a deleted one.
    descriptor_count: usize,
    /// The distinct open feed files. They are counted separately, because each new feed and segment adds some.
    feed_file_count: usize,
}

impl ResourceUsage {
    pub fn read_from_process(pid: u32) -> Self {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        let open_paths: Vec<_> = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect();
        let feed_files: BTreeSet<_> = open_paths.iter().filter(|path| is_feed_file(path)).collect();
        Self {
            megabytes: (read_process_memory_kib(pid, "RssAnon") / 1000) as usize,
            descriptor_count: open_paths.len() - feed_files.len(),
            feed_file_count: feed_files.len(),
        }
    }

    fn is_within_limits(&self) -> bool {
        self.megabytes <= MAX_MEGABYTES
            && self.descriptor_count <= MAX_DESCRIPTORS
            && self.feed_file_count <= MAX_FEED_FILES
    }
}

fn is_feed_file(path: &Path) -> bool {
    path.iter().any(|component| component == "feeds") && path.exists()
}

/// Asserts that every sample is within the absolute limits. In a long run, also compares the median of the last third
/// of `samples` with that of the middle third. The first third is ignored, because caches are still filling.
#[track_caller]
pub fn assert_no_leak(samples: &[ResourceUsage]) {
    assert!(samples.iter().all(ResourceUsage::is_within_limits), "a sample exceeds a limit: {samples:?}");
    let window_size = samples.len().div_ceil(3);
    if window_size < MIN_WINDOW_SAMPLES {
        return;
    }
    let (earlier, later) = samples[samples.len() - 2 * window_size..].split_at(window_size);

    let get_megabytes = |usage: &ResourceUsage| usage.megabytes;
    let max_megabytes = compute_median(earlier, get_megabytes) * 5 / 4 + MEGABYTE_TOLERANCE;
    assert!(compute_median(later, get_megabytes) <= max_megabytes, "memory use grows: {samples:?}");

    let get_descriptor_count = |usage: &ResourceUsage| usage.descriptor_count;
    let max_descriptors = compute_median(earlier, get_descriptor_count) + DESCRIPTOR_TOLERANCE;
    assert!(compute_median(later, get_descriptor_count) <= max_descriptors, "the descriptor count grows: {samples:?}");
}

fn compute_median(samples: &[ResourceUsage], get_value: impl Fn(&ResourceUsage) -> usize) -> usize {
    let mut values: Vec<_> = samples.iter().map(get_value).collect();
    values.sort_unstable();
    values[values.len() / 2]
}
