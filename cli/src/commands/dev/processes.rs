//! The `serve` processes that `dev` starts and stops.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{CliError, CliResult};

/// One replica's entry in the cluster file.
#[derive(Serialize, Deserialize)]
pub struct ReplicaInfo {
    pub url: String,
    #[serde(rename = "dir")]
    pub data_directory: PathBuf,
    pub pid: u32,
    /// The command line that restarts the replica on the same port.
    #[serde(rename = "command")]
    restart_command: Vec<String>,
}

impl ReplicaInfo {
    /// The `--listen` value that gives the replica the same URL again.
    pub fn listen_address(&self) -> &str {
        strip_scheme(&self.url)
    }
}

/// The child processes, which are terminated on drop.
#[derive(Default)]
pub struct ReplicaProcesses {
    children: Vec<Child>,
}

impl ReplicaProcesses {
    /// Starts `serve`, and waits until it is ready. Its standard error goes to a `.log` file beside `data_directory`.
    pub fn start_replica(
        &mut self,
        data_directory: &Path,
        listen_address: &str,
        invite_path: Option<&Path>,
    ) -> CliResult<ReplicaInfo> {
        let program = std::env::current_exe()?;
        let log_path = data_directory.with_extension("log");
        let log_file = File::options().create(true).append(true).open(&log_path)?;
        let mut command = Command::new(&program);
        command.args(["serve", "--json", "--listen", listen_address, "--dir"]).arg(data_directory);
        if let Some(invite_path) = invite_path {
            command.arg("--join").arg(invite_path);
        }
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log_file).spawn()?;
        let child = self.children.push_mut(child);

        let startup_report = read_startup_report(child)?;
        let Some(url) = startup_report["url"].as_str() else {
            let message = startup_report["error"]["message"].as_str().unwrap_or("the replica did not start");
            return Err(CliError::usage(message).context(log_path.display()));
        };
        let program = program.to_string_lossy();
        let restart_command =
            [&program, "serve", "--dir", &data_directory.to_string_lossy(), "--listen", strip_scheme(url)]
                .map(String::from)
                .into();
        Ok(ReplicaInfo { url: url.into(), data_directory: data_directory.into(), pid: child.id(), restart_command })
    }

    /// Removes the children that have exited, so that no signal goes to a reused process id.
    pub fn reap_exited(&mut self) {
        self.children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
    }
}

impl Drop for ReplicaProcesses {
    fn drop(&mut self) {
        self.reap_exited();
        for child in &self.children {
            let _ = kill_process(Pid::from_child(child), Signal::TERM);
            // A stopped process handles SIGTERM only once it continues.
            let _ = kill_process(Pid::from_child(child), Signal::CONT);
        }
        for child in &mut self.children {
            let _ = child.wait();
        }
    }
}

/// Reads the JSON line that `serve --json` prints when it is ready or has failed. Returns null if it printed none.
fn read_startup_report(child: &mut Child) -> CliResult<Value> {
    let first_line = child.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next()).transpose()?;
    Ok(serde_json::from_str(&first_line.unwrap_or_default()).unwrap_or_default())
}

fn strip_scheme(url: &str) -> &str {
    url.trim_start_matches("http://")
}
