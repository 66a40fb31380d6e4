//! Deciding, after a failed attempt, whether to send a request again, where, and when.

use std::time::Duration;

use counterfoil_api::ErrorCode;

use super::{Endpoint, Endpoints, Request, Resend};
use crate::{Error, Result};

/// Largest random extension of a backoff delay, as a fraction of it, so that clients do not retry in step.
const MAX_JITTER: f64 = 0.25;

/// How a request is retried once every URL that it may use has failed. Failover itself is not delayed or counted.
///
/// The default is 5 retries, with delays that double from 100 ms, and a `max_delay` of 10 seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RetryPolicy {
    /// How many times the client backs off and tries again.
    pub max_retries: u32,
    /// The delay before the first retry. It doubles for each later one.
    pub initial_delay: Duration,
    /// The longest delay. A response whose `Retry-After` exceeds it is not retried.
    pub max_delay: Duration,
}

impl RetryPolicy {
    /// Tries each URL at most once, and never sleeps.
    pub const NONE: Self = Self { max_retries: 0, initial_delay: Duration::ZERO, max_delay: Duration::ZERO };

    /// Returns the delay that follows `retry_count` earlier retries, or `None` if no retry is allowed.
    fn compute_delay(&self, retry_count: u32, retry_after: Duration) -> Option<Duration> {
        if retry_count >= self.max_retries || retry_after > self.max_delay {
            return None;
        }
        let backoff = self.initial_delay.saturating_mul(2u32.saturating_pow(retry_count));
        let jitter = backoff.mul_f64(rand::random_range(0.0..MAX_JITTER));
        Some(backoff.saturating_add(jitter).clamp(retry_after, self.max_delay))
    }
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { max_retries: 5, initial_delay: Duration::from_millis(100), max_delay: Duration::from_secs(10) }
    }
}

pub(super) struct FailedAttempt {
    pub error: Error,
    /// False only if no connection was established.
    pub may_have_arrived: bool,
    pub retry_after: Option<Duration>,
}

impl From<Error> for FailedAttempt {
    fn from(error: Error) -> Self {
        Self { error, may_have_arrived: true, retry_after: None }
    }
}

/// The progress of one request through its attempts. A round tries each usable endpoint once.
pub(super) struct RetryState<'a> {
    resend: Resend,
    policy: RetryPolicy,
    endpoints: &'a Endpoints,
    endpoint_index: usize,
    /// Attempts that have failed in this round.
    round_failure_count: usize,
    /// The longest `Retry-After` in this round.
    round_retry_after: Duration,
    retry_count: u32,
    /// The latest error of an attempt that may have taken effect.
    ambiguous_error: Option<Error>,
    /// Whether a replica has responded with a transient error status.
    has_error_response: bool,
}

impl<'a> RetryState<'a> {
    pub fn new(request: &Request, policy: RetryPolicy, endpoints: &'a Endpoints) -> Self {
        Self {
            resend: request.resend,
            policy,
            endpoints,
            endpoint_index: endpoints.preferred_index(),
            round_failure_count: 0,
            round_retry_after: Duration::ZERO,
            retry_count: 0,
            ambiguous_error: None,
            has_error_response: false,
        }
    }

    /// The endpoint of the next attempt.
    pub fn endpoint(&self) -> &'a Endpoint {
        self.endpoints.get(self.endpoint_index)
    }

    pub fn record_success(&self) {
        // A first attempt leaves the preference alone, so that a slow response cannot undo a later failover.
        if self.round_failure_count > 0 || self.retry_count > 0 {
            self.endpoints.set_preferred(self.endpoint_index);
        }
    }

    /// Returns the delay before the next attempt, if it needs one, or the error with which the request fails.
    pub fn record_failure(&mut self, failure: FailedAttempt) -> Result<Option<Duration>> {
        let FailedAttempt { error, may_have_arrived, retry_after } = failure;
        let is_untrusted = matches!(error, Error::UntrustedCertificate { .. });
        if !error.is_transient() && !is_untrusted {
            return Err(self.select_final_error(error));
        }
        // Throttling applies to the caller, not to the replica, so it is no reason to fail over.
        let is_throttled =
            matches!(error, Error::Problem { status: 429, .. } | Error::UnexpectedStatus { status: 429, .. });
        if !is_throttled {
            self.endpoints.mark_unavailable(self.endpoint_index);
        }
        if may_have_arrived {
            if self.resend == Resend::Never {
                return Err(error);
            }
            self.has_error_response |= !error.is_unreachable();
            self.ambiguous_error = Some(error.clone());
        }
        self.round_failure_count += 1;
        self.round_retry_after = self.round_retry_after.max(retry_after.unwrap_or_default());

        let is_bound_to_replica = self.resend == Resend::SameReplica && self.ambiguous_error.is_some();
        if !is_bound_to_replica && !is_throttled {
            self.endpoint_index = self.endpoints.get_next_index(self.endpoint_index);
            if self.round_failure_count < self.endpoints.len() {
                return Ok(None);
            }
        }
        let is_answered = self.resend == Resend::UntilResponse && self.has_error_response;
        match self.policy.compute_delay(self.retry_count, self.round_retry_after) {
            Some(delay) if !is_answered && !is_untrusted => {
                self.retry_count += 1;
                self.round_failure_count = 0;
                self.round_retry_after = Duration::ZERO;
                Ok(Some(delay))
            }
            // A replica's own error says more than a failure to connect to another, and may have had an effect.
            _ => Err(self.ambiguous_error.take().unwrap_or(error)),
        }
    }

    /// Chooses between a permanent `error` and an earlier one that it may merely be the consequence of.
    fn select_final_error(&mut self, error: Error) -> Error {
        let may_be_repeat = self.resend == Resend::RejectedIfApplied
            && matches!(error.code(), Some(ErrorCode::Refused | ErrorCode::NotFound));
        self.ambiguous_error.take().filter(|_| may_be_repeat).unwrap_or(error)
    }
}
