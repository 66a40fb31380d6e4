//! Runs the real binary: single commands, replicas on free loopback ports, and clusters of replicas.

mod cluster;
mod command;
mod replica;

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

pub use cluster::{Cluster, wait_for_convergence};
pub use command::{CommandOutput, build_cli_command};
pub use replica::ReplicaProcess;
pub use rustix::process::Signal;

pub use crate::binary::BINARY_PATH;

// The documented exit codes of the command line.
pub const EXIT_VERIFICATION_FAILED: i32 = 1;
pub const EXIT_USAGE: i32 = 2;
pub const EXIT_NOT_FOUND: i32 = 3;
pub const EXIT_TRY_AGAIN: i32 = 4;
pub const EXIT_REFUSED: i32 = 5;

/// Returns a memory field of `/proc/PID/status`, such as `VmHWM`.
pub fn read_process_memory_kib(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("read the status of a running process");
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kib = value.and_then(|value| value.split_whitespace().next()?.parse().ok());
    kib.unwrap_or_else(|| panic!("the status of process {pid} has no numeric field {field}"))
}

/// Flips one bit in the middle byte of the file at `path`.
pub fn flip_middle_bit(path: &Path) {
    let size = path.metadata().expect("read the size of the file to corrupt").len();
    flip_bit_at(path, size / 2);
}

/// Flips the lowest bit of the byte at `offset`, without replacing the file.
pub fn flip_bit_at(path: &Path, offset: u64) {
    let file = File::options().read(true).write(true).open(path).expect("open the file to corrupt");
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).expect("read the byte to corrupt");
    byte[0] ^= 1;
    file.write_all_at(&byte, offset).expect("write the corrupt byte");
}
