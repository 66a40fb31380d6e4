//! Reading response bodies within a size limit, whole or line by line.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream};
use reqwest::StatusCode;
use serde::Deserialize;

use super::Deadline;
use crate::{Error, Result, ResultStream};

/// Limit on the memory reserved from `Content-Length` before the body arrives.
const MAX_PREALLOCATED_BYTES: usize = 8 << 20;
const MAX_LINE_BYTES: usize = 16 << 20;

/// A successful response with its whole body.
pub(crate) struct Response {
    /// The base URL of the replica that sent it.
    pub url: Arc<str>,
    pub status: StatusCode,
    pub body: Bytes,
}

impl Response {
    /// Reads a body of at most `limit` bytes, counted after decompression, within `deadline`.
    pub async fn read(
        url: Arc<str>,
        mut response: reqwest::Response,
        limit: usize,
        mut deadline: Deadline,
    ) -> Result<Self> {
        let content_length = response.content_length().unwrap_or(0).min(MAX_PREALLOCATED_BYTES as u64);
        let mut body = Vec::with_capacity(limit.min(content_length as usize));
        while let Some(chunk) =
            deadline.run(&url, response.chunk()).await?.map_err(|error| Error::from_connection(&url, error))?
        {
            deadline.record_progress(chunk.len());
            if chunk.len() > limit - body.len() {
                return Err(Error::ResponseTooLarge { url: url.to_string(), limit });
            }
            body.extend_from_slice(&chunk);
        }
        Ok(Self { url, status: response.status(), body: body.into() })
    }

    pub fn parse_json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|error| Error::from_response(&self.url, error))
    }
}

/// Splits a streamed body into lines.
pub(crate) struct LineReader {
    url: Arc<str>,
    response: reqwest::Response,
    read_timeout: Duration,
    /// Bytes that have arrived and have not been returned.
    unread: Bytes,
}

impl LineReader {
    pub fn new(url: Arc<str>, response: reqwest::Response, read_timeout: Duration) -> Self {
        Self { url, response, read_timeout, unread: Bytes::new() }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Returns the next line without its newline, or `None` at the end. A body that ends inside a line is an error.
    pub async fn read_line(&mut self) -> Result<Option<String>> {
        let mut line = Vec::new();
        loop {
            let newline_index = memchr::memchr(b'\n', &self.unread);
            let length = newline_index.unwrap_or(self.unread.len());
            if line.len() + length > MAX_LINE_BYTES {
                return Err(Error::ResponseTooLarge { url: self.url.to_string(), limit: MAX_LINE_BYTES });
            }
            line.extend_from_slice(&self.unread[..length]);
            if newline_index.is_some() {
                self.unread.advance(length + 1);
                return String::from_utf8(line).map(Some).map_err(|error| Error::from_response(&self.url, error));
            }
            self.unread.clear();
            match self.read_chunk().await? {
                Some(chunk) => self.unread = chunk,
                None if line.is_empty() => return Ok(None),
                None => return Err(Error::Truncated { url: self.url.to_string(), source: None }),
            }
        }
    }

    async fn read_chunk(&mut self) -> Result<Option<Bytes>> {
        match tokio::time::timeout(self.read_timeout, self.response.chunk()).await {
            Ok(Ok(chunk)) => Ok(chunk),
            Ok(Err(error)) => {
                Err(Error::Truncated { url: self.url.to_string(), source: Some(Arc::new(error.without_url())) })
            }
            Err(_) => Err(Error::Timeout { url: self.url.to_string(), timeout: self.read_timeout }),
        }
    }

    pub fn into_stream(self) -> ResultStream<String> {
        let read_next = async |mut reader: Box<Self>| Ok(reader.read_line().await?.map(|line| (line, reader)));
        stream::try_unfold(Box::new(self), read_next).boxed()
    }
}
