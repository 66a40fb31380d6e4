//! Mutual TLS 1.3 with raw public keys (RFC 7250). Each side presents its replica key, so there is no CA.
//!
//! TLS proves only that the peer has the private half of that key. The gossip node decides whether it is a member.

use std::sync::Arc;

use counterfoil_verify::SigningKey;
use ed25519_dalek::pkcs8::{DecodePublicKey, EncodePrivateKey, EncodePublicKey};
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{aws_lc_rs, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::error::LinkError;
use crate::tls::get_crypto_provider;

/// rustls requires a server name, although no verifier here reads it.
const SERVER_NAME: &str = "counterfoil.invalid";

/// Which side opened a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// The peer connected, so this replica is the TLS server.
    Inbound,
    /// This replica connected, so it is the TLS client.
    Outbound,
}

/// Runs the TLS handshake on `stream` with `replica_key`. Returns the secured stream and the peer's public key.
pub async fn secure_stream<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    replica_key: &SigningKey,
    direction: Direction,
) -> Result<(TlsStream<S>, Vec<u8>), LinkError> {
    let certified_key = build_certified_key(replica_key)?;
    let stream: TlsStream<S> = match direction {
        Direction::Outbound => {
            let config = ClientConfig::builder_with_provider(get_crypto_provider())
                .with_protocol_versions(&[&TLS13])?
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(KeyPossessionVerifier))
                .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(certified_key)));
            let server_name = ServerName::try_from(SERVER_NAME).expect("SERVER_NAME is a valid DNS name");
            TlsConnector::from(Arc::new(config)).connect(server_name, stream).await?.into()
        }
        Direction::Inbound => {
            let config = ServerConfig::builder_with_provider(get_crypto_provider())
                .with_protocol_versions(&[&TLS13])?
                .with_client_cert_verifier(Arc::new(KeyPossessionVerifier))
                .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(certified_key)));
            TlsAcceptor::from(Arc::new(config)).accept(stream).await?.into()
        }
    };
    let (_, session) = stream.get_ref();
    let peer_key_der = session.peer_certificates().and_then(<[_]>::first).ok_or(LinkError::MissingPeerKey)?;
    let peer_key =
        ed25519_dalek::VerifyingKey::from_public_key_der(peer_key_der).map_err(|_| LinkError::MissingPeerKey)?;
    Ok((stream, peer_key.as_bytes().into()))
}

fn build_certified_key(replica_key: &SigningKey) -> Result<Arc<CertifiedKey>, LinkError> {
    let key = ed25519_dalek::SigningKey::from_bytes(replica_key.seed());
    let private_key_der = key.to_pkcs8_der()?;
    let public_key_der = key.verifying_key().to_public_key_der().map_err(ed25519_dalek::pkcs8::Error::from)?;
    let signer = aws_lc_rs::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(private_key_der.as_bytes()))?;
    Ok(Arc::new(CertifiedKey::new(vec![public_key_der.into_vec().into()], signer)))
}

/// Accepts any raw public key, and verifies only the handshake signature that proves its possession.
#[derive(Debug)]
struct KeyPossessionVerifier;

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_verifier_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("TLS 1.2 is not offered".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = get_crypto_provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &SubjectPublicKeyInfoDer::from(key.as_ref()),
                signature,
                &algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for KeyPossessionVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    signature_verifier_methods!();
}

impl ClientCertVerifier for KeyPossessionVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    signature_verifier_methods!();
}
