//! A proxy between an MCP client and any stdio server, which has the broker authorize each `tools/call`.
//!
//! The server receives the canonical JSON that the proxy parsed, so the two cannot interpret one line differently.
//! Other messages are forwarded without authorization.

mod message;
mod stdio;

use std::{
    collections::HashMap,
    io,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    sync::Arc,
};

use counterfoil_verify::broker::Status;
use message::{
    ClientMessage, MessageError, MessageKind, ServerResponse, format_blocked_response, format_error_response,
};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use stdio::{LineWriter, read_line};
use tokio::{io::BufReader, process::Command, sync::oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    connection::Connection,
    error::{Error, Result},
    protocol::{Call, Reply, ToolCallReport},
    request::ToolAction,
};

const MAX_PENDING_CALLS: usize = 128;

struct Proxy {
    socket_path: PathBuf,
    server_name: String,
    client_writer: LineWriter,
    server_writer: LineWriter,
    /// The tool calls in progress, by the canonical JSON of their id.
    pending_calls: Mutex<HashMap<String, PendingCall>>,
    client_closed: CancellationToken,
    server_closed: CancellationToken,
    /// One task for each pending call.
    call_tasks: TaskTracker,
}

struct PendingCall {
    /// Cancelled when the client cancels the call, or the server closes its output.
    cancellation: CancellationToken,
    /// Set when the call is forwarded to the server.
    report_sender: Option<oneshot::Sender<ToolCallReport>>,
}

/// Why a tool call ended without a response from the server.
enum CallFailure {
    /// The broker did not dispatch the call. The client is told why.
    Blocked(Box<Reply>),
    /// The call was cancelled, or either side closed. The broker learns that from its connection closing.
    Abandoned,
}

/// Runs the MCP server `command` behind the proxy until it exits, and returns its exit status.
///
/// `socket_path` is the broker's socket for this agent, and `server_name` is the server's name in the broker's rules.
pub async fn run_proxy(socket_path: PathBuf, server_name: String, mut command: Command) -> Result<ExitStatus> {
    let result = run_server(socket_path, server_name, &mut command).await;
    result.map_err(|source| Error::ServerProcess { program: command.as_std().get_program().into(), source })
}

async fn run_server(socket_path: PathBuf, server_name: String, command: &mut Command) -> io::Result<ExitStatus> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let server_stdin = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let server_stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let (server_writer, _) = LineWriter::spawn(server_stdin);
    let (client_writer, client_writer_task) = LineWriter::spawn(tokio::io::stdout());
    let proxy = Arc::new(Proxy {
        socket_path,
        server_name,
        client_writer,
        server_writer,
        pending_calls: Mutex::default(),
        client_closed: CancellationToken::new(),
        server_closed: CancellationToken::new(),
        call_tasks: TaskTracker::new(),
    });
    let client_reader_task = tokio::spawn(proxy.clone().read_client_messages());

    let mut server_stdout = BufReader::new(server_stdout);
    while let Some(line) = read_line(&mut server_stdout).await {
        proxy.report_if_tool_response(&line);
        let _ = proxy.client_writer.write_line(line).await;
    }

    proxy.server_closed.cancel();
    client_reader_task.abort();
    proxy.call_tasks.close();
    proxy.call_tasks.wait().await;
    proxy.client_writer.close().await;
    proxy.server_writer.close().await;
    let _ = client_writer_task.await;
    child.wait().await
}

impl Proxy {
    /// Handles the client's messages until it closes standard input, and then closes the server's.
    async fn read_client_messages(self: Arc<Self>) {
        let mut stdin = BufReader::new(tokio::io::stdin());
        while let Some(line) = read_line(&mut stdin).await {
            if line.trim_ascii().is_empty() {
                continue;
            }
            let error_response = match ClientMessage::parse(&line) {
                Ok(message) => {
                    let result = self.handle_client_message(&message).await;
                    result.err().map(|error| format_error_response(message.id(), &error))
                }
                Err(error) => Some(format_error_response(RawValue::NULL, &error)),
            };
            if let Some(response) = error_response {
                let _ = self.client_writer.write_line(response).await;
            }
        }
        self.client_closed.cancel();
        self.server_writer.close().await;
    }

    async fn handle_client_message(self: &Arc<Self>, message: &ClientMessage) -> Result<(), MessageError> {
        match message.classify(&self.server_name)? {
            MessageKind::ToolCall(tool) => return self.start_tool_call(message, tool),
            MessageKind::Cancellation { request_id } => {
                if let Some(call) = self.pending_calls.lock().get(request_id.get()) {
                    call.cancellation.cancel();
                }
            }
            MessageKind::Other => {}
        }
        self.server_writer.write_line(message.to_line()).await.map_err(|_| MessageError::ServerStopped)
    }

    /// Registers the call, and spawns the task that handles it.
    fn start_tool_call(self: &Arc<Self>, message: &ClientMessage, tool: ToolAction) -> Result<(), MessageError> {
        let id = message.id().to_owned();
        let cancellation = self.server_closed.child_token();
        let mut pending_calls = self.pending_calls.lock();
        if pending_calls.contains_key(id.get()) {
            return Err(MessageError::DuplicateId { id });
        }
        if pending_calls.len() >= MAX_PENDING_CALLS {
            return Err(MessageError::TooManyCalls { limit: MAX_PENDING_CALLS });
        }
        pending_calls.insert(id.get().into(), PendingCall { cancellation: cancellation.clone(), report_sender: None });

        let proxy = self.clone();
        let line = message.to_line();
        self.call_tasks.spawn(async move {
            let result = proxy.authorize_and_forward(&id, tool, line, &cancellation).await;
            if let Err(CallFailure::Blocked(reply)) = result {
                let _ = proxy.client_writer.write_line(format_blocked_response(&id, &reply)).await;
            }
            proxy.pending_calls.lock().remove(id.get());
        });
        Ok(())
    }

    /// Forwards `line` to the server once the broker has dispatched `tool`, and reports the response to the broker.
    async fn authorize_and_forward(
        &self,
        id: &RawValue,
        tool: ToolAction,
        line: Vec<u8>,
        cancellation: &CancellationToken,
    ) -> Result<(), CallFailure> {
        let broker = Connection::connect(&self.socket_path).await;
        let mut broker = broker.map_err(|error| CallFailure::Blocked(Box::new(Error::from(error).into())))?;
        let call = Call::Tool(tool);
        let authorization = self.client_closed.run_until_cancelled(broker.send_call(&call, |_| {}));
        let reply = cancellation.run_until_cancelled(authorization).await.flatten().ok_or(CallFailure::Abandoned)?;
        if reply.status != Status::Dispatched {
            return Err(CallFailure::Blocked(Box::new(reply)));
        }

        let (report_sender, report_receiver) = oneshot::channel();
        self.pending_calls.lock().get_mut(id.get()).ok_or(CallFailure::Abandoned)?.report_sender = Some(report_sender);
        self.server_writer.write_line(line).await.map_err(|_| CallFailure::Abandoned)?;
        // A response that has arrived is reported, even if the server has exited since.
        let report = tokio::select! {
            biased;
            report = report_receiver => report.map_err(|_| CallFailure::Abandoned)?,
            () = cancellation.cancelled() => return Err(CallFailure::Abandoned),
        };
        broker.send_call(&report, |_| {}).await;
        Ok(())
    }

    /// If the server's `line` is the response to a forwarded tool call, passes its report to that call's task.
    fn report_if_tool_response(&self, line: &[u8]) {
        let Some(response) = ServerResponse::parse(line) else { return };
        let report_sender = self.pending_calls.lock().get_mut(&response.id).and_then(|call| call.report_sender.take());
        if let Some(report_sender) = report_sender {
            let _ = report_sender.send(response.build_report());
        }
    }
}
