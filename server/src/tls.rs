//! TLS for clients, and the replica's URLs, whose scheme depends on it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use counterfoil_log::disk::Dir;
use rustls::{
    ServerConfig,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio_rustls::TlsAcceptor;
use zeroize::Zeroizing;

use crate::{
    config::{Config, TlsMode},
    error::{StartError, TlsError},
};

/// The file in the data directory that holds the generated certificate, which clients pin.
pub const CERTIFICATE_FILE: &str = "tls.crt";
const KEY_FILE: &str = "tls.key";

/// Returns the cryptography provider of every TLS connection.
pub fn get_crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// How a replica is reached.
pub struct Endpoint {
    /// `None` for plain HTTP.
    pub tls_acceptor: Option<TlsAcceptor>,
    /// The URL for peers.
    pub advertised_url: String,
    /// The URL for clients on this machine.
    pub local_url: String,
}

impl Endpoint {
    /// Configures the socket at `bound_address`. A generated certificate is kept in `directory`.
    pub fn new(directory: &Dir, config: &Config, bound_address: SocketAddr) -> Result<Self, StartError> {
        let uses_tls = match config.tls_mode {
            TlsMode::Automatic => !bound_address.ip().is_loopback(),
            TlsMode::BehindProxy => false,
            TlsMode::Generated | TlsMode::Provided { .. } => true,
        };
        let scheme = if uses_tls { "https" } else { "http" };
        let port = bound_address.port();
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let is_wildcard = bound_address.ip().is_unspecified();
        let local_address = if is_wildcard { (Ipv4Addr::LOCALHOST, port).into() } else { bound_address };
        let local_url = format!("{scheme}://{local_address}");
        let advertised_url = match &config.advertised_url {
            Some(url) => url.trim_end_matches('/').into(),
            None if is_wildcard => format!("{scheme}://{hostname}:{port}"),
            None => local_url.clone(),
        };

        if !uses_tls {
            return Ok(Self { tls_acceptor: None, advertised_url, local_url });
        }
        if let TlsMode::Provided { certificate, key } = &config.tls_mode {
            let tls_acceptor = build_acceptor(certificate.as_bytes(), key.as_bytes())?;
            // The operator's certificate is for the replica's public name, so local clients must use that too.
            return Ok(Self { tls_acceptor: Some(tls_acceptor), local_url: advertised_url.clone(), advertised_url });
        }
        let mut subject_names =
            vec!["localhost".into(), "127.0.0.1".into(), "::1".into(), bound_address.ip().to_string(), hostname];
        subject_names.extend(parse_url_host(&advertised_url));
        let tls_acceptor = load_or_generate_certificate(directory, subject_names)?;
        Ok(Self { tls_acceptor: Some(tls_acceptor), advertised_url, local_url })
    }
}

/// Returns the host of `url`, without the brackets of an IPv6 address.
fn parse_url_host(url: &str) -> Option<String> {
    let url = reqwest::Url::parse(url).ok()?;
    Some(url.host_str()?.trim_matches(['[', ']']).into())
}

/// Loads the certificate in `directory`. It is generated only once, so that clients' pins stay valid.
fn load_or_generate_certificate(directory: &Dir, subject_names: Vec<String>) -> Result<TlsAcceptor, StartError> {
    if directory.read(CERTIFICATE_FILE)?.is_none() {
        let generated = rcgen::generate_simple_self_signed(subject_names).map_err(TlsError::Generation)?;
        // The certificate is written last, because its presence implies the key's.
        directory.replace(KEY_FILE, generated.signing_key.serialize_pem().as_bytes())?;
        directory.replace(CERTIFICATE_FILE, generated.cert.pem().as_bytes())?;
    }
    let key_pem = Zeroizing::new(directory.read(KEY_FILE)?.unwrap_or_default());
    let certificate_pem = directory.read(CERTIFICATE_FILE)?.unwrap_or_default();
    Ok(build_acceptor(&certificate_pem, &key_pem)?)
}

fn build_acceptor(certificate_pem: &[u8], key_pem: &[u8]) -> Result<TlsAcceptor, TlsError> {
    let chain: Result<_, _> = CertificateDer::pem_slice_iter(certificate_pem).collect();
    let chain = chain.map_err(TlsError::InvalidCertificate)?;
    let key = PrivateKeyDer::from_pem_slice(key_pem).map_err(|_| TlsError::InvalidKey)?;
    let config = ServerConfig::builder_with_provider(get_crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(TlsError::Rejected)?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .map_err(TlsError::Rejected)?;
    Ok(Arc::new(config).into())
}
