//! `verify` and `audit` on the log in the public test vectors that Tessera wrote.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver},
    thread,
};

use counterfoil_tests::{find_vectors_directory, process::CommandOutput};
use counterfoil_verify::{Error, Hash, Proof, SigningKey, error::TileError, merkle};

use crate::support::{CliFixture, assert_check_failed};

const ORIGIN: &str = "example.com/log/testdata";
const ENTRY_TILE: &str = "tile/entries/000.p/15";
const HASH_TILE: &str = "tile/0/000.p/15";

/// Returns a fixture whose pinned policy trusts Tessera's log, and that log's directory.
fn create_fixture() -> (CliFixture, PathBuf) {
    let vectors_directory = find_vectors_directory("tessera-log");
    let log_key = fs::read_to_string(vectors_directory.join("log.vkey")).unwrap();
    let fixture = CliFixture::new();
    fixture.write_file("pinned.policy", format!("log {}\nquorum none\n", log_key.trim()));
    (fixture, vectors_directory.join("log"))
}

/// A static file server on loopback.
struct FileServer {
    url: String,
    /// The request line and headers of each request.
    requests: Receiver<String>,
}

impl FileServer {
    /// Serves `directory`. `transform` maps a file's path and content to the response body, or to `None` for a 404.
    fn start(directory: &Path, transform: impl Fn(&str, Vec<u8>) -> Option<Vec<u8>> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let directory = directory.to_owned();
        let (sender, requests) = mpsc::channel();
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                let path = request.split(' ').nth(1).unwrap_or_default().trim_start_matches('/');
                let content = fs::read(directory.join(path)).ok().and_then(|bytes| transform(path, bytes));
                let status = if content.is_some() { "200 OK" } else { "404 Not Found" };
                let body = content.unwrap_or_default();
                let head = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
                // The test may have dropped the receiver, and the client may have disconnected.
                let _ = sender.send(request);
                let _ = stream.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        Self { url, requests }
    }
}

/// Audits `source` with a token in the environment, which must not be sent.
fn run_audit(fixture: &CliFixture, source: &str) -> CommandOutput {
    let args = ["audit", source, "--policy", "pinned.policy"];
    CommandOutput::capture(fixture.build_command().args(args).env("COUNTERFOIL_TOKEN", "cft_not_for_other_logs"))
}

#[test]
#[ignore = "needs the public test vectors"]
fn proof_verifies_with_its_raw_entry() {
    let (fixture, log_directory) = create_fixture();
    let tile = fs::read(log_directory.join(HASH_TILE)).unwrap();
    let leaves: Vec<_> = tile.as_chunks().0.iter().copied().map(Hash).collect();
    let path = merkle::prove_inclusion(&mut leaves.as_slice(), 1, 15).unwrap();
    let checkpoint = fs::read_to_string(log_directory.join("checkpoint")).unwrap().parse().unwrap();
    let proof_file = fixture.write_file("proof", Proof { extra: None, index: 1, path, checkpoint }.to_string());
    let verify_entry = |entry: &str| fixture.run_verify(&[proof_file, "--entry", fixture.write_file("entry", entry)]);
    verify_entry("two").assert_exit_code(0).assert_output_contains(&format!("entry 1 of {ORIGIN}"));
    for other_entry in ["one", "two\n"] {
        assert_check_failed(verify_entry(other_entry), "inclusion");
    }
    fixture.run_verify(&[proof_file]).assert_exit_code(2).assert_output_contains("--entry FILE");
}

#[test]
#[ignore = "needs the public test vectors"]
fn audit_passes_on_a_directory_and_over_http_and_sends_no_token() {
    let (fixture, log_directory) = create_fixture();
    let server = FileServer::start(&log_directory, |_, bytes| Some(bytes));
    for source in [log_directory.to_str().unwrap(), &server.url, &format!("{}/", server.url)] {
        run_audit(&fixture, source).assert_exit_code(0).assert_output_contains("Audit passed: 15 entries in 1 feed");
    }
    let requests = String::from_iter(server.requests.try_iter());
    assert!(requests.contains(&format!("GET /{ENTRY_TILE}")), "{requests}");
    assert!(!requests.contains("cft_"), "{requests}");
}

#[test]
#[ignore = "needs the public test vectors"]
fn audit_names_the_altered_or_missing_file() {
    let (fixture, log_directory) = create_fixture();
    let audit_with_flipped_bit = |target_path: &'static str, offset: usize| {
        let server = FileServer::start(&log_directory, move |path, mut bytes| {
            if path == target_path {
                bytes[offset] ^= 1;
            }
            Some(bytes)
        });
        run_audit(&fixture, &server.url)
    };
    let altered_entry = TileError::AlteredEntry { index: 1, tile_path: ENTRY_TILE.into() };
    assert_check_failed(audit_with_flipped_bit(ENTRY_TILE, 7), "tile")
        .assert_output_contains(&altered_entry.to_string());
    assert_check_failed(audit_with_flipped_bit(HASH_TILE, 7), "tile")
        .assert_output_contains(&TileError::RootMismatch.to_string());
    assert_check_failed(audit_with_flipped_bit("checkpoint", 26), "signature");

    let server = FileServer::start(&log_directory, |path, bytes| (!path.contains("entries")).then_some(bytes));
    run_audit(&fixture, &server.url).assert_exit_code(1).assert_output_contains(&format!("{ENTRY_TILE} is missing"));
    let empty_server = FileServer::start(&log_directory, |_, _| None);
    run_audit(&fixture, &empty_server.url)
        .assert_exit_code(3)
        .assert_output_contains(&empty_server.url)
        .assert_output_contains("checkpoint");
}

#[test]
#[ignore = "needs the public test vectors"]
fn audit_enforces_the_pinned_key_and_quorum() {
    let (fixture, log_directory) = create_fixture();
    let source = log_directory.to_str().unwrap();
    let same_name_key = SigningKey::from_seed(ORIGIN, &[1; 32]).unwrap();
    let quorum = format!("witness w {}\nquorum w", same_name_key.cosignature_verifier());
    fixture.write_file("pinned.policy", fixture.read_file("pinned.policy").replace("quorum none", &quorum));
    run_audit(&fixture, source).assert_exit_code(4).assert_output_contains("quorum check failed");
    fixture.write_file("pinned.policy", format!("log {}\nquorum none\n", same_name_key.verifier()));
    let unsigned = Error::Unsigned(same_name_key.verifier().label());
    assert_check_failed(run_audit(&fixture, source), "signature").assert_output_contains(&unsigned.to_string());
}
