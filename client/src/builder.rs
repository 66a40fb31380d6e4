//! Configuration of a [`Client`].

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use counterfoil_api::is_loopback_host;
use counterfoil_verify::Policy;
use reqwest::{Certificate, Url, header::HeaderValue, redirect};

use crate::{
    Client, Error, Result, RetryPolicy,
    transport::{Endpoint, Endpoints, Transport},
    verifier::Verifier,
};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_MAX_RESPONSE_BYTES: usize = 256 << 20;
const MAX_REDIRECTS: usize = 10;

/// Builds a [`Client`]. Invalid settings are reported by [`ClientBuilder::build`].
#[derive(Debug, Clone)]
#[must_use]
pub struct ClientBuilder {
    urls: Vec<String>,
    authorization: Option<Result<HeaderValue>>,
    ca_bundle: Option<Vec<u8>>,
    /// Tokens for single URLs, which take precedence over `authorization`.
    url_authorizations: HashMap<String, Result<HeaderValue>>,
    /// CA bundles for single URLs, which take precedence over `ca_bundle`.
    url_ca_bundles: HashMap<String, Vec<u8>>,
    is_plain_http_allowed: bool,
    connect_timeout: Duration,
    timeout: Duration,
    retry_policy: RetryPolicy,
    max_response_bytes: usize,
    policy: Option<Policy>,
}

/// The properties of a URL that determine its HTTP client's configuration.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ConnectionKind {
    is_https: bool,
    is_loopback: bool,
}

impl Client {
    /// Returns a builder for one URL, or several separated by commas.
    pub fn builder(urls: &str) -> ClientBuilder {
        ClientBuilder::new(urls)
    }
}

impl ClientBuilder {
    /// Starts from one URL, or several separated by commas. They must belong to replicas of one cluster.
    pub fn new(urls: &str) -> Self {
        Self::from_urls(urls.split(','))
    }

    /// Starts from a list of URLs, each of which may contain commas.
    pub fn from_urls(urls: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            urls: urls.into_iter().map(|url| url.as_ref().trim().trim_end_matches('/').to_owned()).collect(),
            authorization: None,
            ca_bundle: None,
            url_authorizations: HashMap::new(),
            url_ca_bundles: HashMap::new(),
            is_plain_http_allowed: false,
            connect_timeout: DEFAULT_CONNECT_TIMEOUT,
            timeout: DEFAULT_REQUEST_TIMEOUT,
            retry_policy: RetryPolicy::default(),
            max_response_bytes: DEFAULT_MAX_RESPONSE_BYTES,
            policy: None,
        }
    }

    /// The URLs, without trailing slashes. They have not been validated.
    pub fn urls(&self) -> &[String] {
        &self.urls
    }

    /// Sets the bearer token, which is sent to every URL. A request with a token does not follow redirects.
    pub fn token(self, token: &str) -> Self {
        Self { authorization: Some(build_authorization(token)), ..self }
    }

    /// Sets a bearer token that is sent only to `url`, which is one of [`ClientBuilder::urls`].
    pub fn token_for_url(mut self, url: &str, token: &str) -> Self {
        self.url_authorizations.insert(url.into(), build_authorization(token));
        self
    }

    /// Trusts only the certificates in this PEM bundle for `url`, which is one of [`ClientBuilder::urls`].
    pub fn ca_bundle_for_url(mut self, url: &str, pem: impl Into<Vec<u8>>) -> Self {
        self.url_ca_bundles.insert(url.into(), pem.into());
        self
    }

    /// Trusts only the certificates in this PEM bundle, in place of the system's roots.
    pub fn ca_bundle(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { ca_bundle: Some(pem.into()), ..self }
    }

    /// Allows sending the token over plain HTTP to a host that is not loopback. The default is false.
    pub fn allow_plain_http(self, is_allowed: bool) -> Self {
        Self { is_plain_http_allowed: is_allowed, ..self }
    }

    /// Limits the time to establish a connection. The default is 5 seconds.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// Limits the duration of each attempt, or of each read from a streamed response. The default is 120 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets how often a request is retried once every URL has failed.
    pub fn retry_policy(self, retry_policy: RetryPolicy) -> Self {
        Self { retry_policy, ..self }
    }

    /// Limits the decompressed size of a response body that is held in memory. The default is 256 MiB.
    pub fn max_response_bytes(self, max_response_bytes: usize) -> Self {
        Self { max_response_bytes, ..self }
    }

    /// Sets the trust policy under which proofs are verified. Minting and redeeming require one.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy: Some(policy), ..self }
    }

    /// Validates the settings and builds the client. It sends no request, and needs no runtime.
    pub fn build(self) -> Result<Client> {
        let transport = Transport {
            endpoints: Arc::new(Endpoints::new(self.build_endpoints()?)),
            timeout: self.timeout,
            retry_policy: self.retry_policy,
            max_response_bytes: self.max_response_bytes,
        };
        let verifier = self.policy.map(|policy| Arc::new(Verifier::new(policy)));
        Ok(Client { transport, verifier, shard_batcher: None })
    }

    fn build_endpoints(&self) -> Result<Vec<Endpoint>> {
        if self.urls.is_empty() {
            return Err(Error::InvalidUrl { index: 0 });
        }
        let mut http_clients = HashMap::new();
        let mut endpoints = Vec::new();
        for (index, url) in self.urls.iter().enumerate() {
            let kind = classify_url(url).ok_or(Error::InvalidUrl { index })?;
            let ca_bundle = self.url_ca_bundles.get(url).or(self.ca_bundle.as_ref());
            let authorization = self.url_authorizations.get(url).or(self.authorization.as_ref());
            let has_token = authorization.is_some();
            let http = match http_clients.entry((kind, ca_bundle, has_token)) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let roots = ca_bundle.map(|pem| parse_ca_bundle(pem)).transpose()?;
                    entry.insert(self.build_http_client(kind, roots, has_token)?)
                }
            };
            let is_confidential = kind.is_https || kind.is_loopback;
            if has_token && !is_confidential && !self.is_plain_http_allowed {
                return Err(Error::PlainHttp { url: url.clone() });
            }
            let authorization = authorization.cloned().transpose()?;
            endpoints.push(Endpoint { url: url.as_str().into(), http: http.clone(), authorization });
        }
        Ok(endpoints)
    }

    fn build_http_client(
        &self,
        kind: ConnectionKind,
        roots: Option<Vec<Certificate>>,
        has_token: bool,
    ) -> Result<reqwest::Client> {
        // A redirect could resend an authorized request to a host, or over a scheme, that the caller did not choose.
        // Without a token, the URL may be a tiled log's or a webhook's, and those may redirect.
        let redirect_policy =
            if has_token { redirect::Policy::none() } else { redirect::Policy::limited(MAX_REDIRECTS) };
        // A `Referer` header would reveal a webhook's secret URL to the redirect's target.
        let mut builder =
            reqwest::Client::builder().redirect(redirect_policy).referer(false).connect_timeout(self.connect_timeout);
        // Loading the system's roots takes longer than a request, so plain HTTP gets an empty set.
        if let Some(roots) = roots.or_else(|| (!kind.is_https).then(Vec::new)) {
            builder = builder.tls_certs_only(roots);
        }
        // A proxy would take a loopback request, and its token, to another machine.
        if kind.is_loopback {
            builder = builder.no_proxy();
        }
        builder.build().map_err(|error| Error::Initialization { source: Arc::new(error) })
    }
}

fn build_authorization(token: &str) -> Result<HeaderValue> {
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| Error::InvalidToken)?;
    header.set_sensitive(true);
    Ok(header)
}

/// Returns `None` unless `url` is an HTTP or HTTPS URL without a password.
fn classify_url(url: &str) -> Option<ConnectionKind> {
    let url = Url::parse(url).ok()?;
    if !matches!(url.scheme(), "http" | "https") || url.password().is_some() {
        return None;
    }
    Some(ConnectionKind { is_https: url.scheme() == "https", is_loopback: is_loopback_host(url.host_str()?) })
}

fn parse_ca_bundle(pem: &[u8]) -> Result<Vec<Certificate>> {
    Certificate::from_pem_bundle(pem).ok().filter(|roots| !roots.is_empty()).ok_or(Error::InvalidCaBundle)
}
