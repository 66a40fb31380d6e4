//! Response bodies: streaming them, and bounding the memory of those that clients have not read yet.

use std::{io, sync::Arc};

use axum::{
    body::{Body, HttpBody},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{permits::reserve_bytes, problem::Problem};

/// The size at which a streamed body's buffer is sent.
const STREAM_CHUNK_BYTES: usize = 256 << 10;
/// A socket's send buffer accepts this many bytes even if the client does not read, so they need no reservation.
const MAX_UNRESERVED_BYTES: usize = 32 << 10;

/// Response bytes that hold their reservation until the socket has accepted them.
struct ReservedChunk {
    bytes: Bytes,
    _reservation: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for ReservedChunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Reserves the memory of a large response from `budget`. If that is exhausted, a buffered response is replaced by a
/// 503, and a streamed one is aborted.
pub async fn reserve_response_memory(response: Response, budget: &Arc<Semaphore>) -> Response {
    let exact_length = response.body().size_hint().exact();
    if exact_length.is_some_and(|length| length <= MAX_UNRESERVED_BYTES as u64) {
        return response;
    }
    let (parts, body) = response.into_parts();
    if exact_length.is_none() {
        let budget = budget.clone();
        let chunks = body.into_data_stream().map(move |chunk| reserve_chunk(chunk, &budget));
        return Response::from_parts(parts, Body::from_stream(chunks));
    }
    match reserve_chunk(axum::body::to_bytes(body, usize::MAX).await, budget) {
        Ok(bytes) => Response::from_parts(parts, bytes.into()),
        Err(problem) => problem.into_response(),
    }
}

fn reserve_chunk(chunk: Result<Bytes, axum::Error>, budget: &Arc<Semaphore>) -> Result<Bytes, Problem> {
    let bytes = chunk.map_err(Problem::invalid)?;
    if bytes.len() <= MAX_UNRESERVED_BYTES {
        return Ok(bytes);
    }
    let reservation = reserve_bytes(budget, bytes.len())?;
    Ok(Bytes::from_owner(ReservedChunk { bytes, _reservation: reservation }))
}

/// Returns a body that `write_next` produces on the blocking pool as the client reads. `write_next` appends to its
/// buffer and returns whether more follows. `permit` is held until it has returned false or the body is dropped.
///
/// An error aborts the connection, so a client cannot mistake a partial body for a complete one.
pub fn stream_body(
    permit: OwnedSemaphorePermit,
    write_next: impl FnMut(&mut Vec<u8>) -> Result<bool, Problem> + Send + 'static,
) -> Body {
    Body::from_stream(stream::try_unfold(Some((write_next, permit)), |state| async move {
        let Some((mut write_next, permit)) = state else { return Ok(None) };
        let chunk_task = tokio::task::spawn_blocking(move || {
            let mut chunk = Vec::new();
            let mut has_more = true;
            while has_more && chunk.len() < STREAM_CHUNK_BYTES {
                has_more = write_next(&mut chunk)?;
            }
            let next_state = has_more.then_some((write_next, permit));
            Ok::<_, Problem>(Some((chunk, next_state)))
        });
        chunk_task.await.map_err(io::Error::other)?.map_err(io::Error::other)
    }))
}

/// Appends `value` and a newline to `output`.
pub fn write_json_line(output: &mut Vec<u8>, value: &impl Serialize) -> Result<(), Problem> {
    serde_json::to_writer(&mut *output, value).map_err(Problem::invalid)?;
    output.push(b'\n');
    Ok(())
}
