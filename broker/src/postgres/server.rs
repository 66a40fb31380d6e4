//! Connecting to a PostgreSQL server, verifying its certificate, and logging in.

use std::{io, path::Path, sync::Arc};

use bytes::BytesMut;
use counterfoil_api::is_loopback_host;
use postgres_protocol::message::frontend;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UnixStream},
};
use tokio_postgres::{NoTls, config::SslMode};
use tokio_rustls::TlsConnector;

use super::{
    error::{PostgresError, Result},
    session::{Session, Stream},
    timeout::OPERATION_TIMEOUT,
};
use crate::config::{ConfigError, DatabaseConfig, FileReader};

/// Startup options override the defaults of a role or a database, and `DISCARD ALL` resets a session to them.
const STARTUP_OPTIONS: &str = "-c DateStyle=ISO -c IntervalStyle=iso_8601 -c bytea_output=hex -c extra_float_digits=1 \
    -c standard_conforming_strings=on -c client_min_messages=error -c idle_in_transaction_session_timeout=60s \
    -c client_connection_check_interval=1s";

/// An expression whose value changes whenever the server may reuse a transaction id.
///
/// Crash recovery resets the statistics, and a standby has its own. A clean restart keeps them, and reuses no id.
pub(super) const INSTANCE_ID_SQL: &str = "extract(epoch FROM pg_catalog.pg_stat_get_bgwriter_stat_reset_time())";

/// Returns two select-list expressions: the server's instance id, and its `track_counts` setting.
pub(super) fn build_server_info_columns() -> String {
    format!("{INSTANCE_ID_SQL}, pg_catalog.current_setting('track_counts')")
}

/// The address and TLS settings of one PostgreSQL database.
#[derive(Clone)]
pub struct ServerEndpoint {
    /// A host name, an IP address, or the absolute path of the directory of PostgreSQL's socket.
    pub host: String,
    pub port: u16,
    pub dbname: String,
    /// `None` if TLS is off.
    pub tls: Option<TlsConnector>,
    /// The certificates in the `ca` file, without its other contents, which may include a private key.
    pub ca_pem: Option<String>,
}

impl ServerEndpoint {
    /// TLS is on by default unless the server is local and `ca` is not set. The certificate is always verified.
    pub(super) fn from_config(config: &DatabaseConfig, read_file: FileReader) -> Result<Self> {
        let mut endpoint = Self {
            host: config.host.clone(),
            port: config.port,
            dbname: config.dbname.clone(),
            tls: None,
            ca_pem: None,
        };
        let is_local = endpoint.is_unix_socket() || is_loopback_host(&config.host);
        let uses_tls = config.tls.unwrap_or(config.ca_file.is_some() || !is_local);
        if !uses_tls {
            return Ok(endpoint);
        }
        if endpoint.is_unix_socket() {
            return Err(PostgresError::TlsOnUnixSocket);
        }
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?;
        let builder = match &config.ca_file {
            None => builder.with_platform_verifier()?,
            Some(path) => {
                let pem = read_file(path).map_err(ConfigError::Read)?;
                endpoint.ca_pem = Some(extract_certificates(&pem));
                builder.with_root_certificates(parse_root_certificates(&pem, path)?)
            }
        };
        endpoint.tls = Some(Arc::new(builder.with_no_client_auth()).into());
        Ok(endpoint)
    }

    /// Opens a session as `user`.
    pub async fn connect(&self, user: &str, password: &str) -> Result<Session> {
        let session = tokio::time::timeout(OPERATION_TIMEOUT, self.log_in(user, password)).await;
        session.map_err(|_| PostgresError::ConnectTimeout)?
    }

    fn is_unix_socket(&self) -> bool {
        self.host.starts_with('/')
    }

    async fn log_in(&self, user: &str, password: &str) -> Result<Session> {
        let mut stream = self.open_stream().await?;
        let mut config = tokio_postgres::Config::new();
        config.user(user).password(password).dbname(&self.dbname).application_name("counterfoil");
        // `open_stream` has already negotiated TLS.
        config.options(STARTUP_OPTIONS).ssl_mode(SslMode::Disable);
        // The driver only authenticates, and its client is dropped. The `session` module explains why.
        if let Err(source) = config.connect_raw(&mut stream, NoTls).await {
            return Err(PostgresError::LoginFailed { user: user.into(), source });
        }
        Ok(Session::new(stream))
    }

    async fn open_stream(&self) -> Result<Box<dyn Stream>> {
        if self.is_unix_socket() {
            let path = format!("{}/.s.PGSQL.{}", self.host, self.port);
            return Ok(Box::new(UnixStream::connect(path).await.map_err(PostgresError::Unreachable)?));
        }
        let mut tcp = TcpStream::connect((&*self.host, self.port)).await.map_err(PostgresError::Unreachable)?;
        tcp.set_nodelay(true).map_err(PostgresError::Unreachable)?;
        let Some(connector) = &self.tls else { return Ok(Box::new(tcp)) };
        let is_tls_offered = request_tls(&mut tcp).await.map_err(PostgresError::Unreachable)?;
        if !is_tls_offered {
            return Err(PostgresError::TlsNotOffered);
        }
        match connector.connect(ServerName::try_from(self.host.clone())?, tcp).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(PostgresError::UntrustedCertificate(error)),
            Err(error) => Err(PostgresError::Unreachable(error)),
        }
    }
}

/// Sends an SSLRequest message. Returns true if the server agrees to a TLS handshake.
async fn request_tls(tcp: &mut TcpStream) -> io::Result<bool> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    tcp.write_all(&request).await?;
    Ok(tcp.read_u8().await? == b'S')
}

/// Parses the certificates in `pem`, which was read from `path`. There must be at least one.
fn parse_root_certificates(pem: &str, path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    if roots.is_empty() {
        return Err(PostgresError::NoCertificate { path: path.into() });
    }
    Ok(roots)
}

/// Returns the `CERTIFICATE` blocks of `pem`, and nothing else.
fn extract_certificates(pem: &str) -> String {
    pem.split_inclusive("-----END CERTIFICATE-----")
        .filter_map(|chunk| chunk.get(chunk.rfind("-----BEGIN CERTIFICATE-----")?..))
        .flat_map(|block| [block, "\n"])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_endpoint(settings: &str) -> Result<ServerEndpoint> {
        let config = toml::from_str(&format!("dbname = 'shop'\n{settings}")).unwrap();
        ServerEndpoint::from_config(&config, &|_| Ok("no certificate".into()))
    }

    #[test]
    fn tls_is_off_by_default_for_a_local_server() {
        for host in ["localhost", "127.0.0.1", "::1", "/run/postgresql"] {
            assert!(create_endpoint(&format!("host = '{host}'")).unwrap().tls.is_none(), "{host}");
        }
    }

    #[test]
    fn unusable_tls_settings_are_rejected() {
        assert!(matches!(create_endpoint("host = '/run'\ntls = true"), Err(PostgresError::TlsOnUnixSocket)));
        assert!(matches!(create_endpoint("host = '::1'\nca = 'ca.pem'"), Err(PostgresError::NoCertificate { .. })));
    }

    #[test]
    fn only_certificates_are_extracted_from_a_ca_file() {
        let certificate = "-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----\n";
        let pem = format!("secret\n{certificate}secret\n{certificate}secret\n");
        assert_eq!(extract_certificates(&pem), certificate.repeat(2));
    }
}
