//! A client of etcd's gRPC API. Each request goes to one node, and to the next if that node fails or times out.

pub mod proto;

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use counterfoil_api::is_loopback_host;
use parking_lot::Mutex;
use prost::Message;
use proto::{AuthenticateRequest, AuthenticateResponse, Int64Request, LeaseResponse, Transaction, TransactionResponse};
use tonic::{
    Code, Request, Status,
    client::Grpc,
    metadata::AsciiMetadataValue,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_prost::ProstCodec;
use zeroize::Zeroizing;

use crate::error::EtcdError;

const REQUEST_TIMEOUT: Duration = Duration::from_millis(700);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// etcd checks a password with bcrypt, which is deliberately slow.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(3);

/// How to reach an etcd cluster.
#[derive(Clone, Default)]
pub struct EtcdConfig {
    /// The client URL of each node.
    pub endpoints: Vec<String>,
    /// The trusted CA certificates, in PEM. Without them, the system's roots are trusted.
    pub ca_pem: Option<String>,
    /// A client certificate and its key, in PEM.
    pub client_identity: Option<(String, Zeroizing<String>)>,
    /// A user name and its password.
    pub credentials: Option<(String, Zeroizing<String>)>,
}

/// A client that fails over between the nodes of an etcd cluster.
pub struct EtcdClient {
    nodes: Vec<Channel>,
    /// The node in use is this count modulo the number of nodes.
    failure_count: AtomicUsize,
    credentials: Option<(String, Zeroizing<String>)>,
    auth_token: Mutex<Option<AsciiMetadataValue>>,
}

impl EtcdClient {
    /// Validates `config`. Connections are opened on first use.
    pub fn new(config: &EtcdConfig) -> Result<Self, EtcdError> {
        Ok(Self {
            nodes: config.endpoints.iter().map(|url| create_channel(url, config)).collect::<Result<_, _>>()?,
            failure_count: AtomicUsize::new(0),
            credentials: config.credentials.clone(),
            auth_token: Mutex::default(),
        })
    }

    /// Runs `transaction`, which must be safe to repeat.
    pub async fn execute_transaction(&self, transaction: Transaction) -> Result<TransactionResponse, EtcdError> {
        self.call_any_node("/etcdserverpb.KV/Txn", transaction).await
    }

    /// Discards the history of all keys before `revision`.
    pub(super) async fn compact_history(&self, revision: i64) -> Result<(), EtcdError> {
        self.call_any_node("/etcdserverpb.KV/Compact", Int64Request { number: revision }).await
    }

    /// Creates a lease that lasts for `ttl`.
    pub(super) async fn grant_lease(&self, ttl: Duration) -> Result<LeaseResponse, EtcdError> {
        self.call_any_node("/etcdserverpb.Lease/LeaseGrant", Int64Request { number: ttl.as_secs() as i64 }).await
    }

    /// Renews a lease. The response has no positive TTL if the lease has expired.
    pub(super) async fn renew_lease(&self, lease_id: i64) -> Result<LeaseResponse, EtcdError> {
        self.call_any_node("/etcdserverpb.Lease/LeaseKeepAlive", Int64Request { number: lease_id }).await
    }

    /// Ends a lease, which deletes its keys.
    pub(super) async fn revoke_lease(&self, lease_id: i64) -> Result<(), EtcdError> {
        self.call_any_node("/etcdserverpb.Lease/LeaseRevoke", Int64Request { number: lease_id }).await
    }

    /// Makes one attempt for each node, and one more if an expired auth token may have cost an attempt.
    async fn call_any_node<Req: Message + Clone + 'static, Res: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: Req,
    ) -> Result<Res, EtcdError> {
        let attempt_count = self.nodes.len() + usize::from(self.credentials.is_some());
        let mut last_status = Status::unavailable("no endpoint is configured");
        for _ in 0..attempt_count {
            let failure_count = self.failure_count.load(Ordering::Relaxed);
            let Some(node_index) = failure_count.checked_rem(self.nodes.len()) else { break };
            last_status = match self.call_node(&self.nodes[node_index], path, request.clone()).await {
                Ok(response) => return Ok(response),
                Err(status) => status,
            };
            // Concurrent requests that fail on the same node advance the count only once.
            let _ = self.failure_count.compare_exchange(
                failure_count,
                failure_count + 1,
                Ordering::Relaxed,
                Ordering::Relaxed,
            );
            // An auth token expires when it is idle, and when etcd's users or roles change.
            if matches!(last_status.code(), Code::Unauthenticated | Code::InvalidArgument | Code::Unknown) {
                *self.auth_token.lock() = None;
            }
        }
        Err(EtcdError::Request(Box::new(last_status)))
    }

    /// Sends `request` to `node`, after authenticating if there are credentials and no auth token.
    async fn call_node<Req: Message + 'static, Res: Message + Default + 'static>(
        &self,
        node: &Channel,
        path: &'static str,
        request: Req,
    ) -> Result<Res, Status> {
        let mut auth_token = self.auth_token.lock().clone();
        if auth_token.is_none()
            && let Some((name, password)) = &self.credentials
        {
            let login = AuthenticateRequest { name: name.clone(), password: password.to_string() };
            let response: AuthenticateResponse =
                send_request(node, "/etcdserverpb.Auth/Authenticate", login, None, AUTHENTICATION_TIMEOUT).await?;
            auth_token = response.token.parse().ok();
            self.auth_token.lock().clone_from(&auth_token);
        }
        send_request(node, path, request, auth_token, REQUEST_TIMEOUT).await
    }
}

fn create_channel(url: &str, config: &EtcdConfig) -> Result<Channel, EtcdError> {
    // This check comes first, because the other errors show the URL.
    if url.contains('@') {
        return Err(EtcdError::CredentialsInUrl);
    }
    let invalid_endpoint = |source| EtcdError::InvalidEndpoint { url: url.into(), source };
    let endpoint = Endpoint::from_shared(url.to_owned()).map_err(invalid_endpoint)?;
    let endpoint = endpoint.connect_timeout(CONNECT_TIMEOUT).tcp_nodelay(true);
    let is_loopback = endpoint.uri().host().is_some_and(is_loopback_host);
    match endpoint.uri().scheme_str() {
        Some("https") => Ok(endpoint.tls_config(build_tls_config(config)).map_err(invalid_endpoint)?.connect_lazy()),
        Some("http") if config.credentials.is_some() && !is_loopback => {
            Err(EtcdError::PlaintextPassword { url: url.into() })
        }
        Some("http") => Ok(endpoint.connect_lazy()),
        _ => Err(EtcdError::UnsupportedScheme { url: url.into() }),
    }
}

fn build_tls_config(config: &EtcdConfig) -> ClientTlsConfig {
    let tls_config = match &config.ca_pem {
        Some(ca_pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca_pem)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    match &config.client_identity {
        Some((certificate_pem, key_pem)) => tls_config.identity(Identity::from_pem(certificate_pem, &**key_pem)),
        None => tls_config,
    }
}

/// Sends one message and reads one. On the wire, that is both a unary call and a keep-alive stream of one renewal.
async fn send_request<Req: Message + 'static, Res: Message + Default + 'static>(
    node: &Channel,
    path: &'static str,
    message: Req,
    auth_token: Option<AsciiMetadataValue>,
    timeout: Duration,
) -> Result<Res, Status> {
    let mut request = Request::new(message);
    if let Some(auth_token) = auth_token {
        request.metadata_mut().insert("token", auth_token);
    }
    let mut grpc = Grpc::new(node.clone());
    let exchange = async {
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        let path = path.try_into().expect("each gRPC path is a valid constant");
        grpc.unary(request, path, ProstCodec::default()).await.map(tonic::Response::into_inner)
    };
    match tokio::time::timeout(timeout, exchange).await {
        Ok(result) => result,
        Err(_) => Err(Status::unavailable(format!("no node responded within {timeout:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Creating a client opens no connection.
    fn create_client(url: &str) -> Result<EtcdClient, EtcdError> {
        let credentials = Some(("user".into(), String::from("password").into()));
        EtcdClient::new(&EtcdConfig { endpoints: vec![url.into()], credentials, ..EtcdConfig::default() })
    }

    #[tokio::test]
    async fn a_password_needs_https_except_on_loopback() {
        assert!(create_client("http://127.0.0.1:2379").is_ok());
        assert!(create_client("http://[::1]:2379").is_ok());
        assert!(matches!(create_client("http://etcd.invalid:2379"), Err(EtcdError::PlaintextPassword { .. })));
    }

    #[tokio::test]
    async fn an_endpoint_needs_a_scheme_and_no_credentials() {
        assert!(matches!(create_client("127.0.0.1:2379"), Err(EtcdError::UnsupportedScheme { .. })));
        assert!(matches!(create_client("http://user:pass word@127.0.0.1"), Err(EtcdError::CredentialsInUrl)));
    }
}
