//! One `counterfoil serve` process, and the commands and HTTP requests that a test sends to it.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    sync::LazyLock,
};

use reqwest::{
    Method,
    blocking::{Client, RequestBuilder, Response},
};
use rustix::process::Signal;
use serde_json::Value;

use super::command::{CommandOutput, build_cli_command};
use crate::{
    child::{ChildGuard, open_log_file},
    wait_until,
};

static HTTP_CLIENT: LazyLock<Client> =
    LazyLock::new(|| Client::builder().no_proxy().tls_certs_only([]).build().expect("build the HTTP client"));

/// A `counterfoil serve` process, which is killed when this value is dropped.
pub struct ReplicaProcess {
    pub data_directory: PathBuf,
    pub url: String,
    /// The admin token.
    pub token: String,
    /// The flags that [`Self::restart`] passes, besides `--dir` and `--listen`.
    pub flags: Vec<String>,
    child: ChildGuard,
}

impl ReplicaProcess {
    /// Starts a replica on a free loopback port, and waits until it listens.
    pub fn start(data_directory: &Path, flags: &[&str]) -> Self {
        Self::start_with(build_cli_command(), data_directory, "127.0.0.1:0", flags)
    }

    /// Starts a replica, and waits until it listens. `command` is the binary, or a wrapper that executes it.
    pub fn start_with(mut command: Command, data_directory: &Path, listen_address: &str, flags: &[&str]) -> Self {
        command.args(["serve", "--json", "--listen", listen_address, "--dir"]).arg(data_directory).args(flags);
        command.stdout(Stdio::piped()).stderr(open_log_file(&get_log_path(data_directory)));
        let mut child = ChildGuard::spawn(&mut command);
        let first_line = child.read_first_line();
        let startup_report: Value = serde_json::from_str(&first_line).unwrap_or_default();
        let Some(url) = startup_report["url"].as_str() else {
            let log = fs::read_to_string(get_log_path(data_directory)).unwrap_or_default();
            panic!("the replica in {} did not start: {first_line}\n{log}", data_directory.display());
        };
        let token = fs::read_to_string(data_directory.join("admin.token")).unwrap_or_default();
        Self {
            data_directory: data_directory.into(),
            url: url.into(),
            token: token.trim().into(),
            flags: flags.iter().map(|&flag| flag.into()).collect(),
            child,
        }
    }

    /// Kills the process if it is running, and starts another with the same data directory and port.
    pub fn restart(&mut self) {
        self.kill();
        let (_, listen_address) = self.url.split_once("://").expect("the URL has a scheme");
        let flags: Vec<_> = self.flags.iter().map(String::as_str).collect();
        *self = Self::start_with(build_cli_command(), &self.data_directory, listen_address, &flags);
    }

    pub fn pid(&self) -> u32 {
        self.child.pid()
    }

    /// Sends `signal` if the process is running.
    pub fn send_signal(&mut self, signal: Signal) {
        if self.child.is_running() {
            self.child.send_signal(signal);
        }
    }

    /// Sends SIGTERM, and waits for the process to exit.
    pub fn stop(&mut self) -> ExitStatus {
        self.child.terminate()
    }

    /// Sends SIGKILL, and waits for the process to exit.
    pub fn kill(&mut self) {
        self.child.kill();
    }

    /// Copies the data directory to `destination` while the process is paused, which is equivalent to a disk snapshot.
    pub fn snapshot_data_directory(&mut self, destination: &Path) {
        self.send_signal(Signal::STOP);
        wait_until("every thread of the replica to pause", || are_all_threads_stopped(self.pid()));
        let mut copy_command = Command::new("cp");
        copy_command.arg("-a").arg(&self.data_directory).arg(destination);
        CommandOutput::capture(&mut copy_command).expect_success();
        self.send_signal(Signal::CONT);
    }

    /// Kills the process, moves `snapshot` over its data directory without `counterfoil restore`, and restarts it.
    pub fn restore_from(&mut self, snapshot: &Path) {
        self.kill();
        fs::remove_dir_all(&self.data_directory).expect("remove the data directory");
        fs::rename(snapshot, &self.data_directory).expect("move the snapshot to the data directory");
        self.restart();
    }

    /// Returns what every run of this replica has written to standard error.
    pub fn read_log(&self) -> String {
        fs::read_to_string(get_log_path(&self.data_directory)).unwrap_or_default()
    }

    /// The path of the policy in the data directory.
    pub fn policy_file(&self) -> PathBuf {
        self.data_directory.join("trust.policy")
    }

    /// Returns a command that uses this replica's data directory, and runs in the parent of that directory.
    pub fn build_command(&self) -> Command {
        let working_directory = self.data_directory.parent().expect("the data directory has a parent");
        let mut command = build_cli_command();
        command.env("COUNTERFOIL_DIR", &self.data_directory).current_dir(working_directory);
        command
    }

    /// Runs [`Self::build_command`] with `args`.
    pub fn run_cli<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> CommandOutput {
        CommandOutput::capture(self.build_command().args(args))
    }

    /// Returns a request without a token.
    pub fn build_anonymous_request(&self, method: Method, path: &str) -> RequestBuilder {
        HTTP_CLIENT.request(method, format!("{}{path}", self.url))
    }

    /// Returns a request with the admin token.
    pub fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        self.build_anonymous_request(method, path).bearer_auth(&self.token)
    }

    /// Sends a GET request with the admin token. The response may have any status.
    #[track_caller]
    pub fn http_get(&self, path: &str) -> Response {
        self.build_request(Method::GET, path).send().expect("send a GET request")
    }

    /// Sends a GET request with the admin token, asserts that it succeeds, and returns the JSON body.
    #[track_caller]
    pub fn get_json(&self, path: &str) -> Value {
        let response = self.http_get(path);
        let status = response.status();
        let body: Value = response.json().expect("the response body is JSON");
        assert!(status.is_success(), "GET {path} returned {status}: {body}");
        body
    }

    /// Returns the body of `GET /v1/status`.
    pub fn get_status(&self) -> Value {
        self.get_json("/v1/status")
    }

    /// Appends one receipt, and returns its id.
    #[track_caller]
    pub fn append_receipt(&self, receipt: &Value) -> String {
        let request = self.build_request(Method::POST, "/v1/receipts").json(receipt);
        let response = request.send().and_then(Response::text).expect("append a receipt");
        parse_receipt_id(&response)
    }

    /// Appends `receipts` in one request, and returns their ids.
    #[track_caller]
    pub fn append_receipts(&self, receipts: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
        let body: String = receipts.into_iter().map(|receipt| receipt.to_string() + "\n").collect();
        let request =
            self.build_request(Method::POST, "/v1/receipts").header("content-type", "application/x-ndjson").body(body);
        let response = request.send().and_then(Response::error_for_status).expect("append receipts");
        response.text().expect("read the response body").lines().map(parse_receipt_id).collect()
    }

    /// Invites the replica `name`, and starts it in a sibling of this replica's data directory.
    pub fn add_replica(&self, name: &str, invite_flags: &[&str], serve_flags: &[&str]) -> Self {
        let invite_path = self.create_invite(name, invite_flags);
        Self::start(&self.data_directory.with_file_name(name), &[&["--join", &invite_path], serve_flags].concat())
    }

    /// Invites the replica `name`, and returns the path of the invite file.
    pub(super) fn create_invite(&self, name: &str, flags: &[&str]) -> String {
        let invite_path = self.data_directory.with_file_name(format!("{name}.invite")).display().to_string();
        self.run_cli([&["invite", name, "--out", &invite_path], flags].concat()).expect_success();
        invite_path
    }
}

fn get_log_path(data_directory: &Path) -> PathBuf {
    data_directory.with_extension("log")
}

/// Returns true if every thread of process `pid` is stopped or has exited.
fn are_all_threads_stopped(pid: u32) -> bool {
    let Ok(threads) = fs::read_dir(format!("/proc/{pid}/task")) else { return true };
    threads.flatten().all(|thread| {
        // The state follows the parenthesized command name.
        fs::read_to_string(thread.path().join("stat")).ok().is_none_or(|stat| stat.contains(") T "))
    })
}

#[track_caller]
fn parse_receipt_id(response: &str) -> String {
    let json: Value = serde_json::from_str(response).unwrap_or_default();
    json["id"].as_str().unwrap_or_else(|| panic!("the append response has no id: {response}")).into()
}
