//! Golden tests for what the server stores and publishes. Released versions read the bytes in `tests/golden`, so a
//! failure here is a compatibility break: fix the code, not the file.
//!
//! `openapi.json` and `metrics.txt` are snapshots that grow with the API. `UPDATE_SNAPSHOTS=1` rewrites those two.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use counterfoil_verify::{Hash, Head, SignedCheckpoint, SigningKey, witness};
use reqwest::StatusCode;

use crate::{Config, Server, TlsMode};

/// Asserts that `actual` equals the content of `tests/golden/{file_name}`, and returns that content.
#[track_caller]
pub(crate) fn assert_golden(file_name: &str, actual: &str) -> String {
    let path = get_golden_path(file_name);
    let expected = fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));
    assert!(actual == expected, "tests/golden/{file_name} differs from the encoded value {actual:?}");
    expected
}

/// Like [`assert_golden`], but first rewrites the file if `UPDATE_SNAPSHOTS` is `1`.
#[track_caller]
pub(crate) fn assert_snapshot(file_name: &str, actual: &str) {
    let path = get_golden_path(file_name);
    if env::var_os("UPDATE_SNAPSHOTS").is_some_and(|value| value == "1") {
        fs::write(&path, actual).unwrap();
    }
    assert!(
        actual == fs::read_to_string(&path).unwrap(),
        "tests/golden/{file_name} is out of date; rerun with UPDATE_SNAPSHOTS=1 and review the diff"
    );
}

fn get_golden_path(file_name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(file_name)
}

pub(crate) fn build_http_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn openapi_document_matches_snapshot() {
    let directory = tempfile::tempdir().unwrap();
    let server = Server::start(Config::new(directory.path())).await.unwrap();
    let response = build_http_client().get(format!("{}/openapi.json", server.url())).send().await.unwrap();
    let mut document: serde_json::Value = response.error_for_status().unwrap().json().await.unwrap();
    server.stop().await.unwrap();
    document.sort_all_objects();
    assert_snapshot("openapi.json", &format!("{document:#}\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn witnessed_log_state_matches_golden() {
    let log_key = SigningKey::from_seed("log.example", &[1; 32]).unwrap();
    let head = Head { size: 2, root: Hash([3; 32]) };
    let checkpoint =
        SignedCheckpoint::new("log.example", head, vec![log_key.sign(&head.to_checkpoint_text("log.example"))]);
    let request = witness::AddCheckpointRequest { old_size: 0, proof: vec![], checkpoint };

    let directory = tempfile::tempdir().unwrap();
    let policy = format!("log {}\nquorum none\n", log_key.verifier()).parse().unwrap();
    let server = Server::start(Config { witness_logs: Some(policy), ..Config::new(directory.path()) }).await.unwrap();
    let url = format!("{}/add-checkpoint", server.url());
    let send_request = async || build_http_client().post(&url).body(request.to_string()).send().await.unwrap();

    assert_eq!(send_request().await.status(), StatusCode::OK);
    let state_path = directory.path().join("witnessed").join(Hash::digest("log.example").to_string());
    assert_golden("witnessed-checkpoint.txt", &fs::read_to_string(state_path).unwrap());
    // The 409 response carries the size that the server reads from that file.
    let conflict = send_request().await;
    assert_eq!(conflict.status(), StatusCode::CONFLICT);
    assert_eq!(conflict.text().await.unwrap(), "2\n");
    server.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn url_and_tls_file_names_match_golden() {
    let directory = tempfile::tempdir().unwrap();
    let server = Server::start(Config { tls_mode: TlsMode::Generated, ..Config::new(directory.path()) }).await.unwrap();
    let read_file = |name: &str| fs::read_to_string(directory.path().join(name)).unwrap();
    assert_eq!(read_file("url"), format!("{}\n", server.url()));
    assert!(read_file("tls.crt").starts_with("-----BEGIN CERTIFICATE-----"));
    assert!(read_file("tls.key").starts_with("-----BEGIN PRIVATE KEY-----"));
    server.stop().await.unwrap();
}
