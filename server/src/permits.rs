//! The semaphores that bound the memory and concurrency that clients can demand. In a memory budget, one permit is one
//! byte.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::problem::Problem;

/// How long a query or an export waits for a permit.
const QUERY_PERMIT_TIMEOUT: Duration = Duration::from_secs(10);

/// The limits that request handlers share. docs/http.md lists their values.
pub struct Limits {
    /// Memory for the bodies of requests other than bulk appends.
    pub small_body_bytes: Arc<Semaphore>,
    /// Memory for the bodies of bulk appends. It is separate so that they cannot starve single appends.
    pub bulk_body_bytes: Arc<Semaphore>,
    /// Memory for the results of bulk appends that have not been sent yet.
    pub bulk_result_bytes: Arc<Semaphore>,
    /// Memory for the bodies of `/add-checkpoint`. It is separate because that route needs no token.
    pub witness_body_bytes: Arc<Semaphore>,
    /// Queries being evaluated.
    pub queries: Arc<Semaphore>,
    /// Exports being streamed.
    pub exports: Arc<Semaphore>,
    /// Open tails.
    pub tails: Arc<Semaphore>,
    /// Ceremony steps in progress.
    pub ceremony_steps: Arc<Semaphore>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            small_body_bytes: Semaphore::new(32 << 20).into(),
            bulk_body_bytes: Semaphore::new(80 << 20).into(),
            bulk_result_bytes: Semaphore::new(80 << 20).into(),
            witness_body_bytes: Semaphore::new(4 << 20).into(),
            queries: Semaphore::new(4).into(),
            exports: Semaphore::new(4).into(),
            tails: Semaphore::new(256).into(),
            ceremony_steps: Semaphore::new(8).into(),
        }
    }
}

/// A memory budget has fewer free bytes than a request needs.
#[derive(Debug, thiserror::Error)]
#[error("too many large requests are in progress to reserve {requested_bytes} more bytes")]
pub struct BudgetExhausted {
    requested_bytes: usize,
}

impl From<BudgetExhausted> for Problem {
    fn from(error: BudgetExhausted) -> Self {
        Self::overloaded(error)
    }
}

/// Reserves `requested_bytes` of `budget` without waiting. Dropping the permit releases them.
pub fn reserve_bytes(budget: &Arc<Semaphore>, requested_bytes: usize) -> Result<OwnedSemaphorePermit, BudgetExhausted> {
    let permit_count = u32::try_from(requested_bytes).map_err(|_| BudgetExhausted { requested_bytes })?;
    budget.clone().try_acquire_many_owned(permit_count).map_err(|_| BudgetExhausted { requested_bytes })
}

/// Grows `reservation` to at least `total_bytes` without waiting. After an error it is unchanged.
pub fn grow_reservation(reservation: &mut OwnedSemaphorePermit, total_bytes: usize) -> Result<(), BudgetExhausted> {
    let missing_bytes = total_bytes.saturating_sub(reservation.num_permits());
    if missing_bytes > 0 {
        let addition = reserve_bytes(reservation.semaphore(), missing_bytes)?;
        reservation.merge(addition);
    }
    Ok(())
}

/// Waits for a permit of [`Limits::queries`] or [`Limits::exports`], which keep scans from starving appends.
pub async fn acquire_query_permit(semaphore: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, Problem> {
    match tokio::time::timeout(QUERY_PERMIT_TIMEOUT, semaphore.clone().acquire_owned()).await {
        Ok(Ok(permit)) => Ok(permit),
        _ => Err(Problem::overloaded(format_args!(
            "too many queries are in progress: this one waited {QUERY_PERMIT_TIMEOUT:?} to start"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservation_grows_within_the_budget_and_is_released_on_drop() {
        let budget = Arc::new(Semaphore::new(100));
        let mut reservation = reserve_bytes(&budget, 0).unwrap();
        grow_reservation(&mut reservation, 60).unwrap();
        grow_reservation(&mut reservation, 10).unwrap();
        assert_eq!(budget.available_permits(), 40);

        assert_eq!(grow_reservation(&mut reservation, 101).unwrap_err().requested_bytes, 41);
        assert!(reserve_bytes(&budget, usize::MAX).is_err());
        assert_eq!(budget.available_permits(), 40);

        drop(reservation);
        assert_eq!(budget.available_permits(), 100);
    }
}
