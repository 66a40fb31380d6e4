//! The three TLS modes: a generated certificate, a supplied certificate, and termination at a reverse proxy.

use std::{fs, net::TcpListener, path::Path};

use counterfoil_tests::process::{CommandOutput, build_cli_command};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::SingleReplica;

/// Runs `counterfoil append` as a remote client does: with a URL and a token, and without the data directory.
fn append_remotely(replica: &SingleReplica, url: &str, ca_path: Option<&Path>) -> CommandOutput {
    let mut command = build_cli_command();
    command.env("COUNTERFOIL_TOKEN", &replica.token).args(["append", "-", "--url", url]);
    if let Some(ca_path) = ca_path {
        command.arg("--ca").arg(ca_path);
    }
    CommandOutput::capture_with_input(&mut command, br#"{"over": "tls"}"#)
}

/// Writes `text` as UTF-16LE with a byte order mark and CRLF line endings, and returns the file's path.
fn write_windows_file(directory: &Path, file_name: &str, text: &str) -> String {
    let path = directory.join(file_name);
    let windows_text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let bytes: Vec<_> = windows_text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&path, bytes).unwrap();
    path.display().to_string()
}

#[test]
fn generated_certificate_must_be_pinned_and_survives_a_restart() {
    let mut replica = SingleReplica::start(&["--tls"]);
    let other_replica = SingleReplica::start(&["--tls"]);
    let pinned_certificate = replica.temp_directory.path().join("pinned.crt");
    fs::copy(replica.data_directory.join("tls.crt"), &pinned_certificate).unwrap();
    assert!(replica.url.starts_with("https://127.0.0.1:"));

    let other_certificate = other_replica.data_directory.join("tls.crt");
    for ca_path in [None, Some(other_certificate.as_path())] {
        append_remotely(&replica, &replica.url, ca_path).assert_exit_code(2).assert_output_contains("--ca");
    }
    let id = append_remotely(&replica, &replica.url, Some(&pinned_certificate)).expect_success();
    let plain_url = replica.url.replace("https", "http");
    append_remotely(&replica, &plain_url, None).assert_exit_code(4).assert_output_contains(&plain_url);

    replica.restart_with_flags(&["--tls"]);
    assert_eq!(append_remotely(&replica, &replica.url, Some(&pinned_certificate)).expect_success(), id);
    replica.run_cli(["status"]).assert_exit_code(0).assert_output_contains(&replica.url);
}

#[test]
fn supplied_certificate_is_trusted_through_its_ca() {
    let mut ca_params = CertificateParams::default();
    ca_params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca_params.distinguished_name.push(DnType::CommonName, "Test CA");
    let ca = CertifiedIssuer::self_signed(ca_params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &ca).unwrap();
    let temp_directory = tempfile::tempdir().unwrap();
    let directory = temp_directory.path();
    let ca_path = write_windows_file(directory, "ca.crt", &ca.pem());
    let certificate_path = write_windows_file(directory, "server.crt", &certificate.pem());
    let key_path = write_windows_file(directory, "server.key", &key.serialize_pem());
    let wrong_key_path = write_windows_file(directory, "wrong.key", &ca.key().serialize_pem());

    let mut replica = SingleReplica::start(&["--tls-cert", &certificate_path, "--tls-key", &key_path]);
    append_remotely(&replica, &replica.url, Some(ca_path.as_ref())).expect_success();
    assert!(!replica.data_directory.join("tls.crt").exists());

    replica.kill();
    replica
        .run_cli(["serve", "--listen", "127.0.0.1:0", "--tls-cert", &certificate_path, "--tls-key", &wrong_key_path])
        .assert_exit_code(2)
        .assert_output_contains("TLS");
}

#[test]
fn replica_behind_a_proxy_serves_plain_http_and_advertises_the_proxy() {
    let proxy_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_url = format!("https://{}", proxy_listener.local_addr().unwrap());
    let replica = SingleReplica::start(&["--behind-proxy", "--advertise", &proxy_url]);
    assert!(replica.url.starts_with("http://127.0.0.1:"));
    assert!(!replica.data_directory.join("tls.crt").exists());
    append_remotely(&replica, &replica.url, None).expect_success();
    assert_eq!(replica.get_status()["replica"]["url"], proxy_url);
    assert_eq!(replica.run_cli(["invite"]).assert_exit_code(0).parse_json()["url"], proxy_url);

    replica
        .run_cli(["serve", "--behind-proxy", "--tls"])
        .assert_exit_code(2)
        .assert_output_contains("'--behind-proxy'")
        .assert_output_contains("'--tls'");
}
