//! One `counterfoil broker serve` process.

use std::{path::PathBuf, process::Command};

use serde_json::Value;

use super::agent::{AgentConnection, build_sql_call};
use crate::{
    child::ChildGuard,
    process::{CommandOutput, build_cli_command},
};

/// A `broker serve` process, which is killed when this value is dropped.
pub struct BrokerProcess {
    /// The socket of the agent `agent-7`.
    pub socket: PathBuf,
    child: ChildGuard,
}

impl BrokerProcess {
    pub(super) fn new(socket: PathBuf, child: ChildGuard) -> Self {
        Self { socket, child }
    }

    pub fn pid(&self) -> u32 {
        self.child.pid()
    }

    /// Sends `call` on a new connection, and returns the connection without waiting for a reply.
    pub fn send_call(&self, call: &Value) -> AgentConnection {
        let mut connection = AgentConnection::connect(&self.socket).expect("connect to the broker's socket");
        connection.send_call(call);
        connection
    }

    /// Sends `call` on a new connection, and returns the final reply.
    pub fn call_and_wait(&self, call: &Value) -> Value {
        self.send_call(call).read_final_reply()
    }

    /// Runs `statement` in `scope`, and returns the final reply.
    pub fn run_sql(&self, scope: &str, statement: &str) -> Value {
        self.call_and_wait(&build_sql_call(scope, statement))
    }

    /// Runs `statement` in `scope`, and returns the first column of the first row.
    #[track_caller]
    pub fn query_scalar(&self, scope: &str, statement: &str) -> Value {
        let mut reply = self.run_sql(scope, statement);
        assert!(reply["rows"][0].is_array(), "{statement} returned no row: {reply}");
        reply["rows"][0][0].take()
    }

    /// Returns an agent's command, whose only setting is the socket.
    pub fn build_command(&self) -> Command {
        let mut command = build_cli_command();
        command.env("COUNTERFOIL_SOCKET", &self.socket);
        command
    }

    /// Runs [`Self::build_command`] with `args`.
    pub fn run_cli(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::capture(self.build_command().args(args))
    }

    /// Sends SIGTERM, and asserts that the broker exits with status 0.
    pub fn stop(mut self) {
        let status = self.child.terminate();
        assert!(status.success(), "the broker ended with {status}");
    }
}
