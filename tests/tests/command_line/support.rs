//! The fixture and the encoders that the command-line tests share.

use std::{fs, io::Write, iter, path::PathBuf, process::Command};

use counterfoil_tests::process::{CommandOutput, ReplicaProcess, build_cli_command};
use counterfoil_verify::Hash;
use flate2::{Compression, write::GzEncoder};
use serde_json::Value;
use tempfile::TempDir;

/// A temporary working directory, in which commands run with no replica and no settings.
pub struct CliFixture(TempDir);

impl CliFixture {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Also starts one replica in the subdirectory `replica`, and copies its policy to `pinned.policy`.
    pub fn with_replica() -> (Self, ReplicaProcess) {
        let fixture = Self::new();
        let replica = ReplicaProcess::start(&fixture.path("replica"), &[]);
        fs::copy(replica.policy_file(), fixture.path("pinned.policy")).unwrap();
        (fixture, replica)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes the file `name`, and returns `name` for use as an argument.
    pub fn write_file<'a>(&self, name: &'a str, contents: impl AsRef<[u8]>) -> &'a str {
        fs::write(self.path(name), contents).unwrap();
        name
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn build_command(&self) -> Command {
        let mut command = build_cli_command();
        command.current_dir(self.0.path());
        command
    }

    pub fn run_cli(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::capture(self.build_command().args(args))
    }

    /// Runs `verify` under `pinned.policy`.
    pub fn run_verify(&self, args: &[&str]) -> CommandOutput {
        self.run_cli(&[&["verify", "--policy", "pinned.policy"], args].concat())
    }
}

#[track_caller]
pub fn fetch_proof(replica: &ReplicaProcess, id: &str) -> String {
    replica.run_cli(["proof", id.trim()]).expect_success()
}

/// Asserts exit status 1, and that the output names `check_name`, such as `inclusion`, as the failed check.
#[track_caller]
pub fn assert_check_failed(output: CommandOutput, check_name: &str) -> CommandOutput {
    output.assert_exit_code(1).assert_output_contains(&format!("{check_name} check failed"))
}

/// Asserts the counts in the summary that `append` prints to standard error.
#[track_caller]
pub fn assert_append_summary(output: &CommandOutput, receipt_count: usize, duplicate_count: usize) {
    let (_, summary) = output.stderr.rsplit_once("Logged ").unwrap_or_else(|| panic!("no summary in {output:#?}"));
    let counts: Vec<usize> = summary.split(' ').filter_map(|word| word.parse().ok()).collect();
    assert_eq!(counts, [receipt_count, duplicate_count], "{summary}");
}

/// Computes a receipt's id with a JSON canonicalizer that is independent of the product's.
pub fn compute_id(receipt: &Value) -> String {
    Hash::digest(serde_json_canonicalizer::to_vec(receipt).unwrap()).to_string()
}

/// Returns the standard output that `append` is expected to print for `receipts`.
pub fn format_id_lines(receipts: &[Value]) -> String {
    receipts.iter().map(|receipt| compute_id(receipt) + "\n").collect()
}

pub fn format_json_lines(receipts: &[Value]) -> String {
    receipts.iter().map(|receipt| format!("{receipt}\n")).collect()
}

pub fn compress_gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Encodes `text` as UTF-16 with a byte order mark. `to_bytes` selects the byte order.
pub fn encode_utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    iter::once(0xfeff).chain(text.encode_utf16()).flat_map(to_bytes).collect()
}
