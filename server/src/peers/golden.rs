//! Golden tests for the peer handshake and link framing.

use counterfoil_gossip::{MAX_FIRST_MESSAGE_BYTES, Message};
use counterfoil_verify::SigningKey;
use reqwest::StatusCode;
use rustls::ProtocolVersion;

use super::{
    frame::{encode_frame, read_frame},
    handshake::{Direction, secure_stream},
};
use crate::{Config, Server, golden::build_http_client};

/// The DER encoding of an Ed25519 `SubjectPublicKeyInfo`, up to the key's 32 bytes.
const ED25519_SPKI_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

#[tokio::test]
async fn link_frame_matches_golden() {
    let message = Message::Shard(b"abc".as_slice().into());
    let mut golden: &[u8] = b"\x00\x00\x00\x05\x0b\x03abc";
    assert_eq!(encode_frame(&message), golden);
    assert_eq!(read_frame(&mut golden, MAX_FIRST_MESSAGE_BYTES).await.unwrap(), (message, 5));
}

#[tokio::test(flavor = "multi_thread")]
async fn handshake_matches_golden() {
    let directory = tempfile::tempdir().unwrap();
    let server = Server::start(Config::new(directory.path())).await.unwrap();
    let request = build_http_client()
        .get(format!("{}/v1/gossip", server.url()))
        .header("connection", "upgrade")
        .header("upgrade", "counterfoil-gossip/1");
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), StatusCode::SWITCHING_PROTOCOLS);
    assert_eq!(response.headers()["upgrade"], "counterfoil-gossip/1");

    let client_key = SigningKey::from_seed("beta", &[1; 32]).unwrap();
    let (mut stream, _) =
        secure_stream(response.upgrade().await.unwrap(), &client_key, Direction::Outbound).await.unwrap();
    let (_, session) = stream.get_ref();
    assert_eq!(session.protocol_version(), Some(ProtocolVersion::TLSv1_3));
    assert_eq!(session.alpn_protocol(), None);
    let expected_spki = [ED25519_SPKI_PREFIX, server.replica().public_key().public_bytes()].concat();
    assert_eq!(session.peer_certificates().unwrap(), [expected_spki.into()]);

    // The accepting replica sends `Hello` before it has received any message.
    let (first_message, _) = read_frame(&mut stream, MAX_FIRST_MESSAGE_BYTES).await.unwrap();
    let Message::Hello { credentials, .. } = first_message else { panic!("expected Hello, got {first_message:?}") };
    assert_eq!(credentials, server.replica().get_credentials());
    drop(stream);
    server.stop().await.unwrap();
}
