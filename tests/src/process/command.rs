//! Runs a command to completion, and asserts on its result.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serde_json::Value;

use crate::binary::BINARY_PATH;

/// Returns a command for the binary with an empty environment, so that it reads none of the user's settings and has no
/// default data directory.
pub fn build_cli_command() -> Command {
    let mut command = Command::new(&*BINARY_PATH);
    command.env_clear().env("HOME", "/nonexistent").stdin(Stdio::null());
    command
}

/// The exit code and output of a finished command.
#[derive(Debug)]
pub struct CommandOutput {
    /// The exit code, or -1 if a signal ended the process.
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Runs `command` with an empty standard input.
    pub fn capture(command: &mut Command) -> Self {
        Self::capture_with_input(command, &[])
    }

    /// Runs `command` with `input` as its standard input.
    pub fn capture_with_input(command: &mut Command, input: &[u8]) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child =
            command.spawn().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        let mut stdin = child.stdin.take().expect("standard input is a pipe");
        let output = std::thread::scope(|scope| {
            // A write error is ignored, because the command may exit without reading all of its input.
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().expect("wait for the command")
        });
        Self {
            exit_code: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Asserts that the exit code is `expected`.
    #[track_caller]
    pub fn assert_exit_code(self, expected: i32) -> Self {
        assert_eq!(self.exit_code, expected, "stdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    /// Asserts that a command that ran with `--json` exited with `exit_code` because of a problem with `code`.
    #[track_caller]
    pub fn assert_problem(self, exit_code: i32, code: counterfoil_api::ErrorCode) -> Self {
        assert_eq!(self.parse_json()["problem"]["code"], code.to_string(), "{self:#?}");
        self.assert_exit_code(exit_code)
    }

    /// Asserts that standard output or standard error contains `expected`.
    #[track_caller]
    pub fn assert_output_contains(self, expected: &str) -> Self {
        assert!(self.stdout.contains(expected) || self.stderr.contains(expected), "{expected:?} is not in {self:#?}");
        self
    }

    /// Asserts that the exit code is 0, and returns standard output.
    #[track_caller]
    pub fn expect_success(self) -> String {
        self.assert_exit_code(0).stdout
    }

    /// Parses standard output as one JSON document.
    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("stdout is not JSON: {error}: {self:#?}"))
    }
}
