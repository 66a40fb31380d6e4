//! The live tail, read from server-sent events and resumed after a disconnection.

use std::time::Duration;

use counterfoil_api::{Coverage, LoggedReceipt};
use futures_util::{StreamExt, stream};

use crate::{
    Client, Error, QueryOptions, Result, ResultStream,
    transport::{LineReader, Transport},
};

const RECONNECT_DELAY: Duration = Duration::from_millis(500);
/// An idle tail sends its heads every ten seconds, so a shorter timeout would drop a healthy connection.
const MIN_READ_TIMEOUT: Duration = Duration::from_secs(30);

/// An item of [`Client::tail_receipts`].
#[derive(Debug)]
pub enum TailEvent {
    /// A receipt that matches.
    Receipt(ReceiptRow),
    /// What the events so far cover. It is sent on catching up, and then every ten seconds.
    Heads(Box<Coverage>),
    /// An attempt to reconnect failed with a transient error. The stream tries again when it is next polled.
    ReconnectFailed(Error),
}

/// A matching receipt as one line of JSON, in the format of [`ExportFormat::JsonLines`](crate::ExportFormat).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReceiptRow(String);

impl ReceiptRow {
    /// The line as the replica sent it.
    pub fn as_json(&self) -> &str {
        &self.0
    }

    /// Parses the line.
    pub fn parse(&self) -> serde_json::Result<LoggedReceipt> {
        serde_json::from_str(&self.0)
    }
}

impl Client {
    /// Streams matches as they are logged, from now or from [`QueryOptions::since`]. It takes no `as_of`.
    ///
    /// Once it has received an event, the stream resumes after that event whenever the connection drops, on any
    /// replica. From then on only a permanent error, such as a revoked token, ends it.
    pub fn tail_receipts(&self, options: &QueryOptions) -> ResultStream<TailEvent> {
        let mut transport = self.transport.clone();
        transport.timeout = transport.timeout.max(MIN_READ_TIMEOUT);
        let tail =
            Tail { transport, options: options.clone(), reader: None, last_event_id: None, has_connected: false };
        let read_next = async |mut tail: Box<Tail>| Ok(Some((tail.read_event().await?, tail)));
        stream::try_unfold(Box::new(tail), read_next).boxed()
    }
}

struct Tail {
    transport: Transport,
    options: QueryOptions,
    reader: Option<LineReader>,
    /// The cursor after the last event that was received whole.
    last_event_id: Option<String>,
    has_connected: bool,
}

impl Tail {
    async fn read_event(&mut self) -> Result<TailEvent> {
        loop {
            let reader = match &mut self.reader {
                Some(reader) => reader,
                None => match self.connect().await {
                    Ok(reader) => self.reader.insert(reader),
                    Err(error) if error.is_transient() && self.last_event_id.is_some() => {
                        return Ok(TailEvent::ReconnectFailed(error));
                    }
                    Err(error) => return Err(error),
                },
            };
            let event = match read_server_sent_event(reader).await {
                Ok(Some(event)) => event,
                Err(error) if !error.is_transient() => return Err(error),
                Ok(None) | Err(_) => {
                    self.reader = None;
                    continue;
                }
            };
            if event.id.is_some() {
                self.last_event_id = event.id;
            }
            match event.name.as_str() {
                "receipt" => return Ok(TailEvent::Receipt(ReceiptRow(event.data))),
                "heads" => {
                    let coverage = serde_json::from_str(&event.data);
                    return coverage.map(TailEvent::Heads).map_err(|error| Error::from_response(reader.url(), error));
                }
                _ => {}
            }
        }
    }

    async fn connect(&mut self) -> Result<LineReader> {
        if self.has_connected {
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
        self.has_connected = true;
        let mut request = self.options.to_request("/v1/tail");
        if let Some(id) = &self.last_event_id {
            request = request.with_header("last-event-id", id.clone());
        }
        self.transport.open_lines(request).await
    }
}

/// A server-sent event. A replica sends each field on one line.
#[derive(Default)]
struct ServerSentEvent {
    name: String,
    id: Option<String>,
    data: String,
}

/// Returns `None` if the response ends before the blank line that completes an event.
async fn read_server_sent_event(reader: &mut LineReader) -> Result<Option<ServerSentEvent>> {
    let mut event = ServerSentEvent::default();
    while let Some(line) = reader.read_line().await? {
        match line.split_once(": ") {
            Some(("event", name)) => event.name = name.into(),
            Some(("id", id)) => event.id = Some(id.into()),
            Some(("data", data)) => event.data = data.into(),
            None if line.is_empty() => return Ok(Some(event)),
            _ => {}
        }
    }
    Ok(None)
}
