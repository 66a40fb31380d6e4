//! A request that can be sent more than once, and the rule for when it may be.

use bytes::Bytes;
use counterfoil_verify::leaf;
use reqwest::{Method, RequestBuilder, header::CONTENT_TYPE};
use serde::Serialize;

use super::Endpoint;
use crate::{Error, Result};

/// Where a request may be sent again once it may have reached a replica.
///
/// Until then, that is while connecting fails, every request may be retried at every URL.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resend {
    /// A repeat has no second effect on any replica.
    AnyReplica,
    /// As `AnyReplica`, but a replica that responds with an error status is not asked again.
    UntilResponse,
    /// As `AnyReplica`, but the repeat of a request that took effect is rejected with `refused` or `not_found`. After
    /// an attempt with an unknown outcome such a rejection proves nothing, so the earlier error is reported instead.
    RejectedIfApplied,
    /// Only the replica that received the request can recognize a repeat.
    SameReplica,
    /// A repeat has a second effect.
    Never,
}

pub(crate) struct Request {
    method: Method,
    /// Appended to the endpoint's base URL.
    path: String,
    parameters: Vec<(String, String)>,
    headers: Vec<(&'static str, String)>,
    /// The content type and the body.
    body: Option<(&'static str, Bytes)>,
    pub resend: Resend,
}

impl Request {
    pub fn new(method: Method, path: impl Into<String>, resend: Resend) -> Self {
        Self { method, path: path.into(), parameters: Vec::new(), headers: Vec::new(), body: None, resend }
    }

    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path, Resend::AnyReplica)
    }

    pub fn post_json(path: impl Into<String>, body: &(impl Serialize + ?Sized), resend: Resend) -> Result<Self> {
        let json = serde_json::to_vec(body).map_err(|error| Error::from_argument("request body", error))?;
        Ok(Self::new(Method::POST, path, resend).with_body("application/json", json.into()))
    }

    /// A POST with a new `Idempotency-Key`, which every attempt repeats.
    pub fn post_idempotent(path: impl Into<String>, body: &impl Serialize) -> Result<Self> {
        let key = format!("{:032x}", rand::random::<u128>());
        Ok(Self::post_json(path, body, Resend::SameReplica)?.with_header("idempotency-key", key))
    }

    pub fn with_body(self, content_type: &'static str, body: Bytes) -> Self {
        Self { body: Some((content_type, body)), ..self }
    }

    pub fn with_header(mut self, name: &'static str, value: String) -> Self {
        self.headers.push((name, value));
        self
    }

    pub fn with_parameter(self, name: &str, value: impl ToString) -> Self {
        self.with_optional_parameter(name, Some(value))
    }

    pub fn with_optional_parameter(self, name: &str, value: Option<impl ToString>) -> Self {
        self.with_parameters(value.map(|value| (name.to_owned(), value.to_string())))
    }

    pub fn with_parameters(mut self, parameters: impl IntoIterator<Item = (String, String)>) -> Self {
        self.parameters.extend(parameters);
        self
    }

    pub(super) fn to_builder(&self, endpoint: &Endpoint) -> RequestBuilder {
        let mut builder = endpoint.http.request(self.method.clone(), format!("{}{}", endpoint.url, self.path));
        if !self.parameters.is_empty() {
            builder = builder.query(&self.parameters);
        }
        for (name, value) in &self.headers {
            builder = builder.header(*name, value);
        }
        if let Some((content_type, body)) = &self.body {
            builder = builder.header(CONTENT_TYPE, *content_type).body(body.clone());
        }
        builder
    }
}

/// Returns `value` if it is a valid name, which needs no escaping in a URL path. `name` says what it names.
pub(crate) fn validate_path_segment<'a>(name: &'static str, value: &'a str) -> Result<&'a str> {
    leaf::validate_name(value).map_err(|error| Error::from_argument(name, error))?;
    Ok(value)
}
