//! Reading a request body within limits of size, memory and time.

use std::{
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    http::{HeaderMap, HeaderValue, header},
};
use bytes::Bytes;
use counterfoil_api::ErrorCode;
use flate2::write::MultiGzDecoder;
use futures_util::StreamExt;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};

use crate::{
    permits::{BudgetExhausted, grow_reservation, reserve_bytes},
    problem::Problem,
};

/// A body may take this long, plus one second for each [`MIN_BYTES_PER_SECOND`] received.
const BASE_READ_TIMEOUT: Duration = Duration::from_secs(20);
const MIN_BYTES_PER_SECOND: usize = 64 << 10;
/// The memory that a gzip decoder allocates, whatever its input.
const GZIP_DECODER_BYTES: usize = 128 << 10;
/// The bytes of each body that need no reservation, so that small requests succeed when the budget is exhausted.
/// The connection limit bounds their total.
const UNRESERVED_BYTES: usize = 8 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The reason why a request body cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the body is over the limit of {} KiB; send it in parts", .max_bytes >> 10)]
    TooLarge { max_bytes: usize },
    #[error("the body arrived too slowly: {received_bytes} bytes in {elapsed:.0?}")]
    Timeout { received_bytes: usize, elapsed: Duration },
    #[error("Content-Encoding {0:?} is not supported; send the body plain, or with `Content-Encoding: gzip`")]
    UnsupportedEncoding(HeaderValue),
    #[error(transparent)]
    Budget(#[from] BudgetExhausted),
    #[error("cannot read the body: {0}")]
    Read(io::Error),
}

/// Recovers the error of a [`ReservedBuffer`], which [`Write`] wraps in an [`io::Error`].
impl From<io::Error> for BodyError {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Read)
    }
}

impl From<BodyError> for Problem {
    fn from(error: BodyError) -> Self {
        match error {
            BodyError::TooLarge { .. } => Self::too_large(error),
            BodyError::Timeout { .. } => Self::new(ErrorCode::Timeout, error),
            BodyError::UnsupportedEncoding(_) => Self::new(ErrorCode::UnsupportedMediaType, error),
            BodyError::Budget(error) => error.into(),
            BodyError::Read(_) => Self::invalid(error),
        }
    }
}

/// A buffer whose capacity is reserved from a memory budget until the buffer is dropped.
struct ReservedBuffer {
    bytes: Vec<u8>,
    max_bytes: usize,
    /// The request's `Content-Length`. It only caps growth: memory is allocated as bytes arrive.
    declared_bytes: usize,
    reservation: OwnedSemaphorePermit,
}

impl ReservedBuffer {
    fn ensure_capacity(&mut self, required_bytes: usize) -> Result<(), BodyError> {
        if required_bytes > self.max_bytes {
            return Err(BodyError::TooLarge { max_bytes: self.max_bytes });
        }
        if required_bytes > self.bytes.capacity() {
            let max_capacity = if required_bytes <= self.declared_bytes { self.declared_bytes } else { self.max_bytes };
            let new_capacity = (2 * self.bytes.capacity()).clamp(required_bytes, max_capacity);
            grow_reservation(&mut self.reservation, new_capacity.saturating_sub(UNRESERVED_BYTES))?;
            self.bytes.reserve_exact(new_capacity - self.bytes.len());
        }
        Ok(())
    }
}

impl Write for ReservedBuffer {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        self.ensure_capacity(self.bytes.len() + chunk.len()).map_err(io::Error::other)?;
        self.bytes.write(chunk)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsRef<[u8]> for ReservedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Reads a whole body, plain or gzip, of at most `max_bytes` before and after decompression, and strips a leading
/// byte order mark. Its memory is reserved from `budget` until the last slice of the result is dropped.
pub async fn read_body(
    headers: &HeaderMap,
    body: Body,
    max_bytes: usize,
    budget: &Arc<Semaphore>,
) -> Result<Bytes, BodyError> {
    let declared_bytes = body.size_hint().lower() as usize;
    if declared_bytes > max_bytes {
        return Err(BodyError::TooLarge { max_bytes });
    }
    let reservation = reserve_bytes(budget, 0)?;
    let mut buffer = ReservedBuffer { bytes: Vec::new(), max_bytes, declared_bytes, reservation };
    match headers.get(header::CONTENT_ENCODING).filter(|encoding| *encoding != "identity") {
        None => copy_body(body, &mut buffer, max_bytes).await?,
        Some(encoding) if encoding.as_bytes().eq_ignore_ascii_case(b"gzip") => {
            let _decoder_reservation = reserve_bytes(budget, GZIP_DECODER_BYTES)?;
            // The decoder is boxed to keep this future small for plain bodies.
            let mut decoder = Box::new(MultiGzDecoder::new(&mut buffer));
            copy_body(body, &mut *decoder, max_bytes).await?;
            decoder.try_finish()?;
        }
        Some(encoding) => return Err(BodyError::UnsupportedEncoding(encoding.clone())),
    }
    let start = if buffer.bytes.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    Ok(Bytes::from_owner(buffer).slice(start..))
}

async fn copy_body(body: Body, destination: &mut (dyn Write + Send), max_bytes: usize) -> Result<(), BodyError> {
    let started_at = Instant::now();
    let mut chunks = body.into_data_stream();
    let mut received_bytes = 0;
    loop {
        let elapsed = BASE_READ_TIMEOUT + Duration::from_secs((received_bytes / MIN_BYTES_PER_SECOND) as u64);
        let chunk = match timeout_at(started_at + elapsed, chunks.next()).await {
            Ok(Some(chunk)) => chunk.map_err(io::Error::other)?,
            Ok(None) => return Ok(()),
            Err(_) => return Err(BodyError::Timeout { received_bytes, elapsed }),
        };
        received_bytes += chunk.len();
        if received_bytes > max_bytes {
            return Err(BodyError::TooLarge { max_bytes });
        }
        destination.write_all(&chunk)?;
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use flate2::{Compression, write::GzEncoder};

    use super::*;

    #[tokio::test]
    async fn body_holds_its_reservation_until_dropped() {
        let budget = Arc::new(Semaphore::new(100));
        let read = async |length| read_body(&HeaderMap::new(), vec![b' '; length].into(), 1 << 20, &budget).await;
        let first_body = read(UNRESERVED_BYTES + 100).await.unwrap();
        assert_matches!(read(UNRESERVED_BYTES + 1).await, Err(BodyError::Budget(_)));
        read(UNRESERVED_BYTES).await.unwrap();
        drop(first_body);
        read(UNRESERVED_BYTES + 1).await.unwrap();
    }

    #[tokio::test]
    async fn size_limit_applies_after_decompression() {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&[b' '; 1001]).unwrap();
        let compressed = Bytes::from(encoder.finish().unwrap());
        let headers = HeaderMap::from_iter([(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))]);
        let budget = Arc::new(Semaphore::new(GZIP_DECODER_BYTES));
        let read = async |max_bytes| read_body(&headers, compressed.clone().into(), max_bytes, &budget).await;
        assert_eq!(read(1001).await.unwrap().len(), 1001);
        assert_matches!(read(1000).await, Err(BodyError::TooLarge { max_bytes: 1000 }));
    }
}
