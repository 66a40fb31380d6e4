//! A cluster of replica processes.

use std::{
    ffi::OsStr,
    fs,
    ops::Index,
    path::{Path, PathBuf},
};

use serde_json::Value;
use tempfile::TempDir;

use super::{
    command::{CommandOutput, build_cli_command},
    replica::ReplicaProcess,
};
use crate::wait_for;

/// Replicas named `replica-1`, `replica-2` and so on, in one temporary directory that also holds their policy.
pub struct Cluster {
    pub replicas: Vec<ReplicaProcess>,
    /// The policy that was exported after every replica had joined.
    pub policy_file: PathBuf,
    pub temp_directory: TempDir,
}

impl Cluster {
    /// Starts `replica_count` replicas with `flags`, and waits until they converge.
    pub fn start(replica_count: usize, flags: &[&str]) -> Self {
        Self::start_with(replica_count, |_, data_directory, join_flags| {
            ReplicaProcess::start(data_directory, &[join_flags, flags].concat())
        })
    }

    /// Starts each replica with `start_replica`, which receives the replica's index, its data directory, and the flags
    /// that make it join. Waits until the replicas converge.
    pub fn start_with(
        replica_count: usize,
        mut start_replica: impl FnMut(usize, &Path, &[&str]) -> ReplicaProcess,
    ) -> Self {
        let temp_directory = tempfile::tempdir().expect("create a temporary directory");
        let mut replicas = vec![start_replica(0, &temp_directory.path().join("replica-1"), &[])];
        for index in 1..replica_count {
            let name = format!("replica-{}", index + 1);
            let invite_path = replicas[0].create_invite(&name, &[]);
            replicas.push(start_replica(index, &temp_directory.path().join(name), &["--join", &invite_path]));
        }
        let cluster = Self { replicas, policy_file: temp_directory.path().join("pinned.policy"), temp_directory };
        cluster.pin_converged_policy();
        cluster
    }

    /// Waits until the replicas converge, and writes their current policy to `policy_file`.
    pub(crate) fn pin_converged_policy(&self) {
        wait_for_convergence(&self.replicas);
        let policy = self[0].run_cli(["policy", "export"]).expect_success();
        fs::write(&self.policy_file, policy).expect("write the policy");
    }

    /// The path of `name` in the temporary directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.temp_directory.path().join(name)
    }

    /// Runs a command under the pinned policy, with no replica and no token.
    pub fn run_offline<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> CommandOutput {
        let mut command = build_cli_command();
        command.current_dir(self.temp_directory.path()).env("COUNTERFOIL_POLICY", &self.policy_file).args(args);
        CommandOutput::capture(&mut command)
    }
}

impl Index<usize> for Cluster {
    type Output = ReplicaProcess;

    fn index(&self, index: usize) -> &ReplicaProcess {
        &self.replicas[index]
    }
}

/// Waits until the replicas have the same superroot, the quorum has cosigned every open feed, and no replica has a
/// background write pending. Returns the superroot.
#[track_caller]
pub fn wait_for_convergence<'a>(replicas: impl IntoIterator<Item = &'a ReplicaProcess>) -> String {
    let replicas: Vec<_> = replicas.into_iter().collect();
    wait_for("the replicas to converge", || {
        let statuses: Vec<_> = replicas.iter().map(|replica| replica.get_status()).collect();
        let superroot = &statuses[0]["superroot"];
        let has_converged = statuses.iter().all(|status| {
            status["superroot"] == *superroot && are_feeds_cosigned(status) && status["replica"]["at_rest"] == true
        });
        has_converged.then(|| superroot.as_str().unwrap_or_default().into())
    })
}

fn are_feeds_cosigned(status: &Value) -> bool {
    let is_cosigned = |feed: &Value| feed["cosignable"] == false || feed["cosigned_size"] == feed["size"];
    status["feeds"].as_array().is_some_and(|feeds| feeds.iter().all(is_cosigned))
}
