//! `dev`, and the `cluster.json` that scripts rely on.

use std::{
    fs,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

use counterfoil_tests::{
    process::{CommandOutput, Signal, build_cli_command},
    wait_for, wait_until,
};
use rustix::process::{Pid, kill_process, test_kill_process};
use serde::Deserialize;

/// The content of `cluster.json`.
#[derive(Deserialize)]
struct ClusterManifest {
    token: String,
    policy: String,
    key: String,
    owners: [String; 2],
    replicas: Vec<ReplicaManifest>,
}

#[derive(Deserialize)]
struct ReplicaManifest {
    url: String,
    #[serde(rename = "dir")]
    data_directory: String,
    pid: i32,
    command: Vec<String>,
}

impl ReplicaManifest {
    fn pid(&self) -> Pid {
        Pid::from_raw(self.pid).unwrap()
    }

    fn is_running(&self) -> bool {
        test_kill_process(self.pid()).is_ok()
    }
}

impl ClusterManifest {
    fn run_cli(&self, replica_index: usize, args: &[&str]) -> CommandOutput {
        self.run_cli_with_input(replica_index, args, "")
    }

    fn run_cli_with_input(&self, replica_index: usize, args: &[&str], input: &str) -> CommandOutput {
        let mut command = build_cli_command();
        command
            .env("COUNTERFOIL_URL", &self.replicas[replica_index].url)
            .env("COUNTERFOIL_TOKEN", &self.token)
            .env("COUNTERFOIL_POLICY", &self.policy)
            .args(args);
        CommandOutput::capture_with_input(&mut command, input.as_bytes())
    }
}

/// A child process that gets SIGTERM on drop. SIGKILL would leave the replicas of `dev` running.
struct ChildGuard(Child);

impl ChildGuard {
    fn spawn(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    fn stop(&mut self) -> ExitStatus {
        if matches!(self.0.try_wait(), Ok(None)) {
            kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        }
        self.0.wait().unwrap()
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Starts `dev` in `directory`, and waits until it has written or replaced `cluster.json`.
fn start_dev(directory: &Path) -> (ChildGuard, ClusterManifest) {
    let read_manifest = || fs::read(directory.join("cluster.json")).ok();
    let old_manifest = read_manifest();
    let mut dev = ChildGuard::spawn(build_cli_command().args(["dev", "--replicas", "3", "--dir"]).arg(directory));
    let manifest = wait_for("cluster.json", || {
        assert_eq!(dev.0.try_wait().unwrap(), None, "dev did not stay in the foreground");
        read_manifest().filter(|manifest| Some(manifest) != old_manifest.as_ref())
    });
    (dev, serde_json::from_slice(&manifest).unwrap())
}

#[test]
fn dev_describes_a_ready_cluster_never_restarts_a_replica_and_stops_its_children() {
    let temp_directory = tempfile::tempdir().unwrap();
    let (mut dev, cluster) = start_dev(temp_directory.path());
    assert_eq!(cluster.replicas.len(), 3);
    assert!(Path::new(&cluster.key).is_file());
    for (index, replica) in cluster.replicas.iter().enumerate() {
        let status = cluster.run_cli(index, &["status", "--json"]).assert_exit_code(0).parse_json();
        let origins = status["feeds"].as_array().unwrap().iter().map(|feed| feed["origin"].as_str().unwrap());
        assert_eq!(origins.filter(|origin| !origin.contains("/shard:")).count(), 3);
        assert_eq!(status["shards"][0]["shard"], "main");
        assert_eq!(status["notes"].as_array().unwrap().len(), 0, "{status}");
        assert!(Path::new(&replica.data_directory).join("feeds").is_dir());
    }
    let proposal = temp_directory.path().join("proposal").display().to_string();
    cluster.run_cli(1, &["invite", "--key", &cluster.owners[0], "--proposal", &proposal]).assert_exit_code(4);
    cluster.run_cli(1, &["owner", "sign", &proposal, "--key", &cluster.owners[1]]).expect_success();
    cluster.run_cli(1, &["owner", "commit", &proposal]).expect_success();

    let third = &cluster.replicas[2];
    kill_process(third.pid(), Signal::KILL).unwrap();
    wait_until("the replica to exit", || !third.is_running());
    let id = cluster.run_cli_with_input(0, &["append", "-"], r#"{"while": "one is down"}"#).expect_success();
    cluster.run_cli(2, &["status"]).assert_exit_code(4);
    let mut restarted = ChildGuard::spawn(Command::new(&third.command[0]).args(&third.command[1..]));
    let proof = wait_for("a proof", || {
        let output = cluster.run_cli(2, &["proof", id.trim()]);
        (output.exit_code == 0).then_some(output.stdout)
    });
    cluster.run_cli_with_input(2, &["verify", "-"], &proof).expect_success();

    assert!(restarted.stop().success());
    assert!(dev.stop().success());
    assert!(!cluster.replicas.iter().any(ReplicaManifest::is_running));
    let (_dev, reopened) = start_dev(temp_directory.path());
    assert_eq!(reopened.token, cluster.token);
    reopened.run_cli(1, &["proof", id.trim()]).expect_success();
}
