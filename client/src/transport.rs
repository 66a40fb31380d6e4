//! The HTTP transport: every request of the crate is sent, retried and failed over here.

mod deadline;
mod endpoints;
mod request;
mod response;
mod retry;

use std::{sync::Arc, time::Duration};

use deadline::Deadline;
pub(crate) use endpoints::{Endpoint, Endpoints};
pub(crate) use request::{Request, Resend, validate_path_segment};
use reqwest::{
    StatusCode,
    header::{AUTHORIZATION, RETRY_AFTER},
};
pub(crate) use response::{LineReader, Response};
pub use retry::RetryPolicy;
use retry::{FailedAttempt, RetryState};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Limit on the body of an error response. A longer one is not parsed as a problem document.
const MAX_PROBLEM_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Transport {
    pub endpoints: Arc<Endpoints>,
    pub timeout: Duration,
    pub retry_policy: RetryPolicy,
    pub max_response_bytes: usize,
}

impl Transport {
    /// Sends `request` and parses the response body as JSON.
    pub async fn fetch_json<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.fetch(request).await?.parse_json()
    }

    /// Sends `request` and reads the whole response. A failure while reading the body counts as a failed attempt.
    pub async fn fetch(&self, request: Request) -> Result<Response> {
        let read_body = |url, response, deadline| Response::read(url, response, self.max_response_bytes, deadline);
        self.send_with_retries(&request, read_body).await
    }

    /// Sends `request` and returns once the headers of a successful response have arrived.
    pub async fn open_lines(&self, request: Request) -> Result<LineReader> {
        let open = |url, response, _| std::future::ready(Ok(LineReader::new(url, response, self.timeout)));
        self.send_with_retries(&request, open).await
    }

    async fn send_with_retries<T, Reading: Future<Output = Result<T>>>(
        &self,
        request: &Request,
        read: impl Fn(Arc<str>, reqwest::Response, Deadline) -> Reading,
    ) -> Result<T> {
        let mut state = RetryState::new(request, self.retry_policy, &self.endpoints);
        loop {
            let endpoint = state.endpoint();
            let deadline = Deadline::new(self.timeout);
            let attempt = async {
                let response = self.send_once(endpoint, request, deadline).await?;
                Ok(read(endpoint.url.clone(), response, deadline).await?)
            };
            let failure = match attempt.await {
                Ok(output) => {
                    state.record_success();
                    return Ok(output);
                }
                Err(failure) => failure,
            };
            if let Some(delay) = state.record_failure(failure)? {
                tokio::time::sleep(delay).await;
            }
        }
    }

    /// Sends `request` to `endpoint`, and returns the response if its status is 2xx.
    async fn send_once(
        &self,
        endpoint: &Endpoint,
        request: &Request,
        deadline: Deadline,
    ) -> Result<reqwest::Response, FailedAttempt> {
        let url = &endpoint.url;
        let mut builder = request.to_builder(endpoint);
        if let Some(authorization) = &endpoint.authorization {
            builder = builder.header(AUTHORIZATION, authorization);
        }
        let response = deadline.run(url, builder.send()).await?.map_err(|error| {
            if error.is_builder() {
                return Error::from_argument("request", error.without_url()).into();
            }
            let may_have_arrived = !error.is_connect();
            FailedAttempt { error: Error::from_connection(url, error), may_have_arrived, retry_after: None }
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        if status == StatusCode::UNAUTHORIZED && endpoint.authorization.is_none() {
            return Err(Error::TokenRequired { url: url.to_string() }.into());
        }
        let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let body =
            Response::read(url.clone(), response, MAX_PROBLEM_BYTES, deadline).await.map(|response| response.body);
        Err(FailedAttempt {
            error: Error::from_status(url, status.as_u16(), &body.unwrap_or_default()),
            may_have_arrived: true,
            retry_after: retry_after.map(Duration::from_secs),
        })
    }
}
