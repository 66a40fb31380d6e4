//! Reading and writing the lines of MCP's stdio transport.

use std::io;

use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::mpsc,
    task::JoinHandle,
};

const MAX_LINE_BYTES: u64 = 64 << 20;
const WRITE_QUEUE_CAPACITY: usize = 16;

/// Reads a line with its newline. Returns `None` at the end of `input`, on an error, or at a line over the limit.
pub async fn read_line(input: &mut (impl AsyncBufRead + Unpin)) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let length = input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.ok()?;
    if length as u64 == MAX_LINE_BYTES {
        tracing::error!("an MCP message reached the limit of {MAX_LINE_BYTES} bytes, so its stream is closed");
        return None;
    }
    (length > 0).then_some(line)
}

/// A queue of lines for one output, so that the lines of concurrent tasks do not interleave.
pub struct LineWriter(mpsc::Sender<WriterCommand>);

enum WriterCommand {
    Write(Vec<u8>),
    Close,
}

impl LineWriter {
    /// Returns the queue, and the task that writes its lines to `output`.
    pub fn spawn(mut output: impl AsyncWrite + Unpin + Send + 'static) -> (Self, JoinHandle<io::Result<()>>) {
        let (sender, mut receiver) = mpsc::channel(WRITE_QUEUE_CAPACITY);
        let task = tokio::spawn(async move {
            while let Some(WriterCommand::Write(line)) = receiver.recv().await {
                output.write_all(&line).await?;
                output.flush().await?;
            }
            Ok(())
        });
        (Self(sender), task)
    }

    /// Queues `line`, which includes its newline. It fails once the output is closed.
    pub async fn write_line(&self, line: Vec<u8>) -> io::Result<()> {
        self.0.send(WriterCommand::Write(line)).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    /// Closes the output after the lines that are already queued.
    pub async fn close(&self) {
        let _ = self.0.send(WriterCommand::Close).await;
    }
}
