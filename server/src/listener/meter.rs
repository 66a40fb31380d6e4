//! Accounting for hyper's read buffers. A connection's buffer grows with its largest request, authenticated or not,
//! and never shrinks.

use std::sync::Arc;

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::Response,
};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::permits::{BudgetExhausted, grow_reservation, reserve_bytes};

/// The memory for all read buffers, beyond their initial size.
pub const READ_BUFFER_BUDGET_BYTES: usize = 64 << 20;
/// The size limit of one read buffer, and so of a request's headers.
pub const MAX_READ_BUFFER_BYTES: usize = 128 << 10;
/// The initial size of a buffer needs no reservation, so that small requests succeed when the budget is exhausted.
const INITIAL_READ_BUFFER_BYTES: usize = 8 << 10;

struct BufferUsage {
    /// The bytes read since the last response, up to [`MAX_READ_BUFFER_BYTES`].
    request_bytes: usize,
    /// Covers the largest `request_bytes` so far.
    reservation: OwnedSemaphorePermit,
}

/// Estimates the size of one connection's read buffer, and reserves it.
pub struct ReadBufferMeter {
    /// `None` once the connection has been upgraded to a peer link, which has its own limits.
    usage: Mutex<Option<BufferUsage>>,
    /// Cancelled if the budget cannot cover the buffer. The connection must then be closed.
    pub budget_exhausted: CancellationToken,
}

impl ReadBufferMeter {
    /// Creates a meter over `budget`, which has [`READ_BUFFER_BUDGET_BYTES`] permits.
    pub fn new(budget: &Arc<Semaphore>) -> Result<Arc<Self>, BudgetExhausted> {
        let usage = BufferUsage { request_bytes: 0, reservation: reserve_bytes(budget, 0)? };
        Ok(Arc::new(Self { usage: Mutex::new(Some(usage)), budget_exhausted: CancellationToken::new() }))
    }

    /// Records that `byte_count` bytes were read from the socket.
    pub fn record_read(&self, byte_count: usize) {
        let Some(usage) = &mut *self.usage.lock() else { return };
        usage.request_bytes = MAX_READ_BUFFER_BYTES.min(usage.request_bytes + byte_count);
        // The buffer grows by doubling.
        let growth_bytes = 2 * usage.request_bytes.saturating_sub(INITIAL_READ_BUFFER_BYTES);
        let result = grow_reservation(&mut usage.reservation, growth_bytes);
        if result.is_err() {
            self.budget_exhausted.cancel();
        }
    }

    /// Records the end of a request. Adds `Connection: close` to `response` if this connection holds part of the
    /// budget and over half of the budget is in use.
    pub fn record_response(&self, response: &mut Response) {
        let mut usage = self.usage.lock();
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            *usage = None;
        }
        let Some(BufferUsage { request_bytes, reservation }) = &mut *usage else { return };
        *request_bytes = 0;
        if reservation.num_permits() > 0 && reservation.semaphore().available_permits() < READ_BUFFER_BUDGET_BYTES / 2 {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_closed_after_reading(meter: &ReadBufferMeter, byte_count: usize) -> bool {
        let mut response = Response::default();
        meter.record_read(byte_count);
        meter.record_response(&mut response);
        response.headers().contains_key(header::CONNECTION)
    }

    #[test]
    fn only_grown_buffers_are_closed_under_memory_pressure() {
        let budget = Arc::new(Semaphore::new(READ_BUFFER_BUDGET_BYTES));
        let large_meter = ReadBufferMeter::new(&budget).unwrap();
        let small_meter = ReadBufferMeter::new(&budget).unwrap();
        assert!(!is_closed_after_reading(&large_meter, MAX_READ_BUFFER_BYTES));

        let _remainder = reserve_bytes(&budget, budget.available_permits()).unwrap();
        assert!(is_closed_after_reading(&large_meter, 1));
        assert!(!is_closed_after_reading(&small_meter, INITIAL_READ_BUFFER_BYTES));
        assert!(!small_meter.budget_exhausted.is_cancelled());

        small_meter.record_read(INITIAL_READ_BUFFER_BYTES + 1);
        assert!(small_meter.budget_exhausted.is_cancelled());
    }
}
