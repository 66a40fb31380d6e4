//! The agent's side of the broker's socket protocol.

use std::{
    fmt::Display,
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
};

use serde_json::{Value, json};

use crate::WAIT_TIMEOUT;

/// Returns the call that runs `statement` in `scope` of the database `shop`.
pub fn build_sql_call(scope: &str, statement: &str) -> Value {
    json!({"sql": {"database": "shop", "scope": scope, "statement": statement}})
}

/// One connection to a broker's socket.
pub struct AgentConnection(BufReader<UnixStream>);

impl AgentConnection {
    pub fn connect(socket_path: &Path) -> io::Result<Self> {
        let stream = UnixStream::connect(socket_path)?;
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// Sends `call` as one line. A write error is ignored, because tests kill the broker during calls.
    pub fn send_call(&mut self, call: &impl Display) {
        let _ = self.0.get_mut().write_all(format!("{call}\n").as_bytes());
    }

    /// Reads the next reply. Returns null if the connection has closed or the read times out.
    pub fn read_reply(&mut self) -> Value {
        let mut line = String::new();
        let _ = self.0.read_line(&mut line);
        serde_json::from_str(&line).unwrap_or_default()
    }

    /// Skips the replies that have `"more": true`, and returns the next one, as [`Self::read_reply`] does.
    pub fn read_final_reply(&mut self) -> Value {
        loop {
            let reply = self.read_reply();
            if reply["more"] != true {
                return reply;
            }
        }
    }
}
