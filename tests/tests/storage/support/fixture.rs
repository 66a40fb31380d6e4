//! Runs the binary against a private prefix of the MinIO bucket.

use std::{fs, path::PathBuf, process::Command};

use counterfoil_log::bucket::Bucket;
use counterfoil_tests::{
    process::{CommandOutput, ReplicaProcess, build_cli_command},
    wait_until,
};
use counterfoil_verify::Hash;
use serde_json::json;
use tempfile::TempDir;

use super::{
    content::{decode_bodies, list_files},
    fault_proxy::FaultProxy,
    minio_server::{BUCKET_NAME, MinioServer},
};

/// Flags that move every entry to the bucket immediately, and disable the disk cache.
pub const IMMEDIATE_MOVE_FLAGS: [&str; 4] = ["--move-after", "0s", "--cache-size", "0"];
const LISTEN_ADDRESS: &str = "127.0.0.1:0";

/// A temporary directory and a random bucket prefix. Commands run in the directory, and reach MinIO through `proxy`.
pub struct StorageFixture {
    pub minio: &'static MinioServer,
    pub proxy: FaultProxy,
    temp_directory: TempDir,
    base_url: String,
}

impl StorageFixture {
    pub fn new() -> Self {
        let minio = MinioServer::get_shared();
        Self {
            minio,
            proxy: FaultProxy::start(minio.address),
            temp_directory: tempfile::tempdir().unwrap(),
            base_url: format!("s3://{BUCKET_NAME}/{:.12}", Hash(rand::random())),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.temp_directory.path().join(name)
    }

    pub fn bucket_url(&self, prefix: &str) -> String {
        format!("{}/{prefix}", self.base_url)
    }

    /// Opens `prefix` directly, so that the proxy's faults do not apply.
    pub fn open_bucket(&self, prefix: &str) -> Bucket {
        self.minio.open_bucket(self.minio.address, &self.bucket_url(prefix))
    }

    pub fn open_proxied_bucket(&self, prefix: &str) -> Bucket {
        self.minio.open_bucket(self.proxy.address, &self.bucket_url(prefix))
    }

    pub fn build_command(&self) -> Command {
        let mut command = build_cli_command();
        command.envs(self.minio.build_environment(self.proxy.address)).current_dir(self.temp_directory.path());
        command
    }

    pub fn run_cli(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::capture(self.build_command().args(args))
    }

    /// Asserts that `audit` with `args` hashes at least one entry and finds no problem.
    #[track_caller]
    pub fn assert_audit_passes(&self, args: &[&str]) {
        let report = self.run_cli(&[&["audit", "--json"], args].concat()).assert_exit_code(0).parse_json();
        assert_eq!(report["problems"], json!([]), "{report}");
        assert!(report["entries"].as_u64() > Some(0), "{report}");
    }

    /// Runs `serve` on the data directory `name`, for a start that must fail. A timeout stops it if it does start.
    pub fn run_failing_serve(&self, name: &str, flags: &[&str]) -> CommandOutput {
        let mut command = Command::new("timeout");
        command.env_clear().envs(self.minio.build_environment(self.proxy.address));
        command.current_dir(self.temp_directory.path());
        command.arg("60").arg(build_cli_command().get_program());
        command.args(["serve", "--listen", LISTEN_ADDRESS, "--dir", name]).args(flags);
        CommandOutput::capture(&mut command)
    }

    /// Starts a replica on the data directory `name`.
    pub fn start_replica(&self, name: &str, flags: &[&str]) -> ReplicaProcess {
        ReplicaProcess::start_with(self.build_command(), &self.path(name), LISTEN_ADDRESS, flags)
    }

    /// Starts a replica that moves every entry immediately to the bucket prefix `name`.
    pub fn start_moving_replica(&self, name: &str, flags: &[&str]) -> ReplicaProcess {
        self.start_replica(name, &[&["--bucket", &self.bucket_url(name)], &IMMEDIATE_MOVE_FLAGS[..], flags].concat())
    }

    /// Stops `replica`, and replaces it with a new process that has only `flags`.
    pub fn restart_replica(&self, replica: &mut ReplicaProcess, flags: &[&str]) {
        replica.stop();
        *replica = ReplicaProcess::start_with(self.build_command(), &replica.data_directory, LISTEN_ADDRESS, flags);
    }

    /// Writes the standard output of the command `args` for `replica` to `file_name`.
    #[track_caller]
    pub fn save_output(&self, file_name: &str, replica: &ReplicaProcess, args: &[&str]) {
        fs::write(self.path(file_name), replica.run_cli(args).expect_success()).unwrap();
    }
}

/// Waits until each feed has exactly one local segment, and that segment has no entries.
#[track_caller]
pub fn wait_until_moved(replica: &ReplicaProcess) {
    wait_until("every entry to move to the bucket", || {
        let paths = list_files(&replica.data_directory.join("feeds"));
        let feed_count = paths.iter().filter(|path| path.ends_with("feed")).count();
        let segments: Vec<_> = paths.iter().filter(|path| path.extension() == Some("segment".as_ref())).collect();
        let is_empty = |path: &&PathBuf| fs::read(path).is_ok_and(|content| decode_bodies(&content).is_empty());
        segments.len() == feed_count && segments.iter().all(is_empty)
    });
}

pub fn get_alarms(replica: &ReplicaProcess) -> Vec<String> {
    serde_json::from_value(replica.get_status()["alarms"].take()).unwrap()
}

/// Waits for an alarm that names `bucket_url`.
#[track_caller]
pub fn wait_for_alarm(replica: &ReplicaProcess, bucket_url: &str) {
    wait_until("an alarm for the bucket", || get_alarms(replica).iter().any(|alarm| alarm.contains(bucket_url)));
}

#[track_caller]
pub fn count_receipts(replica: &ReplicaProcess) -> usize {
    replica.run_cli(["query"]).expect_success().lines().count()
}
