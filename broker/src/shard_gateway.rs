//! The broker's requests to its shard, with their timeout and retries.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use counterfoil_client::{
    Client, Error as ClientError, ErrorKind, MintOptions, Redeemed, Result as ClientResult, RetryPolicy,
};
use counterfoil_verify::{Hash, SigningKey, shard::Capability};

use crate::{
    config::Config,
    random::generate_random_hex,
    rate_limiter::{MintRateLimiter, is_throttled},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RETRIES: usize = 2;

/// Mints and redeems capabilities with the broker's key. The client verifies each proof under its policy.
pub struct ShardGateway {
    client: Client,
    /// The requester and the holder of every capability. It also signs tickets.
    pub key: SigningKey,
    shard: String,
    purpose: String,
    rate_limiter: MintRateLimiter,
}

/// Why a request to the shard failed.
#[derive(Debug, thiserror::Error)]
pub enum ShardError {
    /// A redemption that fails this way may have spent its capability.
    #[error("the shard is unavailable ({code}): {0}", code = .0.to_code_string())]
    Unavailable(#[source] Box<ClientError>),
    /// The shard refused or holds the request, or its proof is invalid.
    #[error("the shard refused ({code}): {0}", code = .0.to_code_string())]
    Refused(#[source] Box<ClientError>),
}

impl ShardError {
    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Unavailable(_) => ErrorKind::Unavailable,
            Self::Refused(_) => ErrorKind::Refused,
        }
    }
}

impl From<ClientError> for ShardError {
    fn from(error: ClientError) -> Self {
        if is_unavailable(&error) { Self::Unavailable(Box::new(error)) } else { Self::Refused(Box::new(error)) }
    }
}

impl ShardGateway {
    /// Returns a gateway to the shard and the purpose in `config`. It must be called inside a Tokio runtime.
    pub fn new(client: &Client, key: SigningKey, config: &Config) -> Self {
        Self {
            client: client.clone().with_timeout(REQUEST_TIMEOUT).with_retry_policy(RetryPolicy::NONE).batching(),
            key,
            shard: config.shard.clone(),
            purpose: config.purpose.clone(),
            rate_limiter: MintRateLimiter::new(),
        }
    }

    /// Returns the digest of the file that the shard's owners have signed under `name`, if they have.
    pub async fn get_signed_rules_digest(&self, name: &str) -> Result<Option<Hash>, ShardError> {
        Ok(self.client.get_signed_policy_hash(&self.shard, name).await?)
    }

    /// Mints a capability for the request with this `digest`.
    pub async fn mint_capability(&self, digest: Hash) -> Result<Capability, ShardError> {
        let options =
            MintOptions { shard: self.shard.clone(), purpose: self.purpose.clone(), ..MintOptions::new(digest) };
        // A retry mints another capability. One whose response was lost is never redeemed.
        retry_if_unavailable(|| self.rate_limiter.run_rate_limited(self.client.mint(&self.key, &options))).await
    }

    /// Spends `capability` on the request with this `digest`.
    pub async fn redeem_capability(&self, capability: &Capability, digest: Hash) -> Result<Redeemed, ShardError> {
        // Only this call knows the attempt id, so a redemption reported as a repeat is one whose response it lost.
        let attempt_id = generate_random_hex::<16>();
        retry_if_unavailable(|| self.client.redeem(&self.key, capability, digest, &attempt_id)).await
    }
}

/// Returns true if `error` leaves the outcome open, as opposed to a refusal or a proof that does not verify.
fn is_unavailable(error: &ClientError) -> bool {
    match error {
        ClientError::UntrustedCertificate { .. } => true,
        ClientError::Verification(_) => false,
        _ => error.is_transient(),
    }
}

/// Retries through a short outage. A throttled request is not retried, since each attempt counts towards a lockout.
async fn retry_if_unavailable<T, Attempt>(send_request: impl FnMut() -> Attempt) -> Result<T, ShardError>
where
    Attempt: Future<Output = ClientResult<T>>,
{
    let backoff = ConstantBuilder::new().with_delay(RETRY_DELAY).with_max_times(MAX_RETRIES);
    let should_retry = |error: &ClientError| is_unavailable(error) && !is_throttled(error);
    Ok(send_request.retry(backoff).sleep(tokio::time::sleep).when(should_retry).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn count_attempts(status: u16) -> (usize, ErrorKind) {
        let mut attempt_count = 0;
        let result = retry_if_unavailable(|| {
            attempt_count += 1;
            std::future::ready(Err::<(), _>(ClientError::UnexpectedStatus { url: String::new(), status }))
        });
        let kind = result.await.unwrap_err().kind();
        (attempt_count, kind)
    }

    #[tokio::test]
    async fn only_an_unavailable_shard_is_retried() {
        assert_eq!(count_attempts(503).await, (3, ErrorKind::Unavailable));
        assert_eq!(count_attempts(409).await, (1, ErrorKind::Refused));
        assert_eq!(count_attempts(400).await, (1, ErrorKind::Refused));
    }
}
