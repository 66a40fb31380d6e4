//! Queries on an open connection.
//!
//! `tokio-postgres` requests results only in binary format, and buffers a row of any size. The broker needs
//! PostgreSQL's text format for every type, and must reject an oversized row before reading it, so it uses the
//! driver's message codec directly.

use std::io;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use futures_util::FutureExt;
use postgres_protocol::{
    IsNull, Oid,
    message::{
        backend::{DataRowBody, ErrorResponseBody, Header, Message},
        frontend,
    },
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::timeout::OPERATION_TIMEOUT;

/// Limit on the result of each query that is not an agent's statement.
pub(super) const MAX_INTERNAL_RESULT_BYTES: usize = 1 << 20;
const READ_BUFFER_BYTES: usize = 4096;

/// A TCP, TLS or Unix stream.
pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for S {}

/// An authenticated connection. Queries can be queued, and their results are then read in order.
pub struct Session {
    stream: Box<dyn Stream>,
    read_buffer: BytesMut,
    write_buffer: BytesMut,
    /// How many queued queries have a result that has not been read to its end.
    pending_result_count: usize,
}

/// A statement's parameter, in text format.
pub(super) struct TextParam<'a> {
    /// `None` lets PostgreSQL infer the type.
    pub type_oid: Option<Oid>,
    /// `None` is NULL.
    pub value: Option<&'a str>,
}

/// The name and type of a result column.
pub(super) struct ColumnDescription {
    pub name: String,
    pub type_oid: Oid,
}

/// The result of a statement or a script, in text format.
#[derive(Default)]
pub struct QueryResult {
    /// `None` if the statement returns no result set.
    pub(super) columns: Option<Vec<ColumnDescription>>,
    pub(super) rows: Vec<DataRowBody>,
    /// The tag of the last statement, such as `UPDATE 3`.
    pub(super) command_tag: String,
}

/// Why a query failed.
#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    /// The server reported an error. `message` includes its detail and hint, and may quote data.
    #[error("{message} (SQLSTATE {sqlstate})")]
    Server { sqlstate: String, message: String },
    #[error("the connection to PostgreSQL failed: {0}")]
    ConnectionLost(#[from] io::Error),
    #[error("PostgreSQL's result is over the limit of {limit} bytes")]
    ResultTooLarge { limit: usize },
}

impl QueryError {
    fn from_error_response(body: &ErrorResponseBody) -> io::Result<Self> {
        let mut sqlstate = String::new();
        let mut message_parts = Vec::new();
        let mut fields = body.fields();
        while let Some(field) = fields.next()? {
            match field.type_() {
                b'C' => sqlstate = String::from_utf8_lossy(field.value_bytes()).into(),
                // The message, the detail and the hint.
                b'M' | b'D' | b'H' => message_parts.push(String::from_utf8_lossy(field.value_bytes()).into_owned()),
                _ => {}
            }
        }
        Ok(Self::Server { sqlstate, message: message_parts.join("; ") })
    }
}

/// Iterates over the values of `row`. `None` is NULL.
pub(super) fn iter_row_values(row: &DataRowBody) -> impl Iterator<Item = Option<&[u8]>> {
    row.ranges().iterator().map_while(Result::ok).map(|range| row.buffer().get(range?))
}

impl QueryResult {
    /// Returns a value of the first row, or `None` if it is NULL or absent.
    pub(super) fn get_first_row_value(&self, column_index: usize) -> Option<&str> {
        let value = iter_row_values(self.rows.first()?).nth(column_index).flatten()?;
        str::from_utf8(value).ok()
    }

    /// Iterates over the rows as text. NULL becomes the empty string.
    pub(super) fn iter_text_rows(&self) -> impl Iterator<Item = Vec<String>> {
        let to_text = |value: Option<&[u8]>| String::from_utf8_lossy(value.unwrap_or_default()).into_owned();
        self.rows.iter().map(move |row| iter_row_values(row).map(to_text).collect())
    }

    /// Returns the row count in the command tag, if it has one.
    pub(super) fn parse_row_count(&self) -> Option<u64> {
        self.command_tag.rsplit(' ').next()?.parse().ok()
    }

    fn add_message(&mut self, message: Message) -> io::Result<()> {
        match message {
            Message::RowDescription(body) => {
                let columns = body
                    .fields()
                    .map(|field| Ok(ColumnDescription { name: field.name().into(), type_oid: field.type_oid() }));
                self.columns = Some(columns.collect()?);
            }
            Message::DataRow(row) => self.rows.push(row),
            Message::CommandComplete(body) => self.command_tag = body.tag()?.into(),
            _ => {}
        }
        Ok(())
    }
}

impl Session {
    pub(super) fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, read_buffer: BytesMut::new(), write_buffer: BytesMut::new(), pending_result_count: 0 }
    }

    /// Moves the connection out, and leaves a closed session in its place.
    pub(super) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(Box::new(tokio::io::empty())))
    }

    /// Runs one or more trusted statements, which share one result.
    pub async fn run_script(&mut self, script: &str) -> Result<QueryResult, QueryError> {
        self.queue_script(script)?;
        self.read_result(MAX_INTERNAL_RESULT_BYTES).await
    }

    /// Runs one trusted statement. PostgreSQL infers the types of `params`.
    pub(super) async fn run_query(&mut self, statement: &str, params: &[&str]) -> Result<QueryResult, QueryError> {
        let params: Vec<_> = params.iter().map(|value| TextParam { type_oid: None, value: Some(value) }).collect();
        self.queue_statement(statement, &params)?;
        self.read_result(MAX_INTERNAL_RESULT_BYTES).await
    }

    /// Queues one or more trusted statements, which share one result.
    pub(super) fn queue_script(&mut self, script: &str) -> io::Result<()> {
        self.pending_result_count += 1;
        frontend::query(script, &mut self.write_buffer)
    }

    /// Queues `statement` in the extended query protocol, in which PostgreSQL rejects a second statement.
    pub(super) fn queue_statement(&mut self, statement: &str, params: &[TextParam]) -> io::Result<()> {
        self.pending_result_count += 1;
        let write_value = |param: &TextParam, buffer: &mut BytesMut| {
            let Some(value) = param.value else { return Ok(IsNull::Yes) };
            buffer.extend_from_slice(value.as_bytes());
            Ok(IsNull::No)
        };
        // The protocol encodes an unspecified type as 0.
        let type_oids = params.iter().map(|param| param.type_oid.unwrap_or(0));
        let buffer = &mut self.write_buffer;
        frontend::parse("", statement, type_oids, buffer)?;
        frontend::bind("", "", None, params, write_value, None, buffer).map_err(|_| io::ErrorKind::InvalidInput)?;
        frontend::describe(b'P', "", buffer)?;
        frontend::execute("", 0, buffer)?;
        frontend::sync(buffer);
        Ok(())
    }

    /// Sends the queued queries, and reads the next result, whose messages may total `limit` bytes.
    pub(super) async fn read_result(&mut self, limit: usize) -> Result<QueryResult, QueryError> {
        self.flush().await?;
        let mut remaining_bytes = limit;
        let mut result = Ok(QueryResult::default());
        loop {
            let message = self.read_message(&mut remaining_bytes).await?;
            match message.ok_or(QueryError::ResultTooLarge { limit })? {
                Message::ReadyForQuery(_) => {
                    self.pending_result_count -= 1;
                    return result;
                }
                Message::ErrorResponse(body) => result = Err(QueryError::from_error_response(&body)?),
                message => {
                    if let Ok(result) = &mut result {
                        result.add_message(message)?;
                    }
                }
            }
        }
    }

    /// Reads one message and subtracts its length from `remaining_bytes`. Returns `None` as soon as its header
    /// announces more than that.
    async fn read_message(&mut self, remaining_bytes: &mut usize) -> io::Result<Option<Message>> {
        loop {
            if let Some(header) = Header::parse(&self.read_buffer)? {
                let length = header.len() as usize;
                if length > *remaining_bytes {
                    return Ok(None);
                }
                if let Some(message) = Message::parse(&mut self.read_buffer)? {
                    *remaining_bytes -= length;
                    return Ok(Some(message));
                }
            }
            self.read_buffer.reserve(READ_BUFFER_BYTES);
            let byte_count = self.stream.read_buf(&mut self.read_buffer).await?;
            if byte_count == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed it"));
            }
        }
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.stream.write_all_buf(&mut self.write_buffer).await?;
        self.stream.flush().await
    }

    /// Returns true if every result has been read, and the server has neither sent data nor disconnected since.
    pub(super) fn is_ready(&mut self) -> bool {
        if self.pending_result_count > 0 || !self.read_buffer.is_empty() {
            return false;
        }
        let immediate_read = self.stream.read_buf(&mut self.read_buffer).now_or_never();
        immediate_read.is_none()
    }

    /// Closes the connection, after a Terminate message if the session is ready. Returns true if its backend process is
    /// known to have exited.
    pub(super) async fn close(mut self) -> bool {
        if !self.is_ready() {
            return false;
        }
        frontend::terminate(&mut self.write_buffer);
        let wait_for_disconnect = async {
            self.flush().await?;
            self.stream.read_buf(&mut self.read_buffer).await
        };
        tokio::time::timeout(OPERATION_TIMEOUT, wait_for_disconnect).await.is_ok()
    }
}
