//! What the builder accepts, and where the token may go.

use std::{io::Write, net::TcpListener, sync::Arc, thread};

use counterfoil_client::{Client, Error, ErrorKind};
use rustls::{ServerConfig, ServerConnection, StreamOwned, crypto::aws_lc_rs, pki_types::PrivateKeyDer};

use crate::mock::{MockResponse, MockServer, TOKEN, build_client, configure_client, read_request};

/// These clients are built and never used, so nothing connects to this URL.
const REMOTE_HTTP_URL: &str = "http://replica.invalid:4680";

#[test]
fn token_with_a_remote_plain_http_url_is_refused_unless_allowed() {
    for urls in [&[REMOTE_HTTP_URL][..], &["http://127.0.0.1:1", REMOTE_HTTP_URL]] {
        let error = configure_client(urls).build().unwrap_err();
        assert!(matches!(&error, Error::PlainHttp { url } if url == REMOTE_HTTP_URL), "{error:?}");
        assert!(configure_client(urls).allow_plain_http(true).build().is_ok());
    }
    assert!(Client::builder(REMOTE_HTTP_URL).build().is_ok());
    assert!(configure_client(&["http://localhost:1", "http://[::1]:1", "http://127.0.0.1:1"]).build().is_ok());
}

#[test]
fn invalid_settings_are_reported_without_their_secrets() {
    for invalid_url in ["", "replica.invalid", "ftp://replica.invalid", "https://user:secret@replica.invalid"] {
        let error = configure_client(&["http://127.0.0.1:1", invalid_url]).build().unwrap_err();
        assert!(matches!(error, Error::InvalidUrl { index: 1 }), "{error:?}");
    }
    let builder = configure_client(&["http://127.0.0.1:1"]);
    assert!(matches!(builder.clone().token("two\nlines").build(), Err(Error::InvalidToken)));
    assert!(matches!(builder.clone().ca_bundle("not PEM").build(), Err(Error::InvalidCaBundle)));
    assert!(!format!("{builder:?} {:?}", builder.clone().build()).contains(TOKEN));
}

#[test]
fn redirect_is_followed_without_a_token() {
    let target = MockServer::start([MockResponse::new(200, &[], "contents")]);
    let server = MockServer::start([MockResponse::new(302, &[&format!("location: {}/moved", target.url)], "")]);
    let client = Client::builder(&server.url).build_blocking().unwrap();
    assert_eq!(client.get_file("checkpoint").unwrap().unwrap(), "contents");
    let request = &target.get_requests()[0];
    assert_eq!(request.target, "/moved");
    assert!(!request.headers.contains_key("referer"));
}

#[test]
fn redirect_is_not_followed_with_a_token() {
    let target = MockServer::start([MockResponse::new(200, &[], "ok")]);
    let server = MockServer::start([MockResponse::new(307, &[&format!("location: {}/healthz", target.url)], "")]);
    let error = build_client(&[&server.url]).check_health().unwrap_err();
    assert!(matches!(error, Error::UnexpectedStatus { status: 307, .. }), "{error:?}");
    assert_eq!(server.get_requests()[0].headers["authorization"], format!("Bearer {TOKEN}"));

    let client = Client::builder(&server.url).token_for_url(&server.url, TOKEN).build_blocking().unwrap();
    assert!(matches!(client.check_health(), Err(Error::UnexpectedStatus { status: 307, .. })));
    assert_eq!(target.count_requests(), 0);
}

#[test]
fn name_that_would_change_the_path_is_refused_before_sending() {
    let server = MockServer::start([MockResponse::LOST]);
    let error = build_client(&[&server.url]).revoke_tokens("../records").unwrap_err();
    assert!(matches!(error, Error::InvalidArgument { .. }), "{error:?}");
    assert_eq!(server.count_requests(), 0);
}

#[test]
fn certificate_outside_the_ca_bundle_is_a_permanent_error() {
    let [served, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let private_key = PrivateKeyDer::try_from(served.signing_key.serialize_der()).unwrap();
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![served.cert.der().clone()], private_key)
        .unwrap();
    let config = Arc::new(config);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
            if read_request(&mut stream).is_ok() {
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").unwrap();
            }
        }
    });

    let check_health = |pem: String| configure_client(&[&url]).ca_bundle(pem).build_blocking().unwrap().check_health();
    let error = check_health(other.cert.pem()).unwrap_err();
    assert!(matches!(error, Error::UntrustedCertificate { .. }), "{error:?}");
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    check_health(served.cert.pem()).unwrap();
}
