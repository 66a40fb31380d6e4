//! Slow and very large input to `append`.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdin, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
};

use counterfoil_tests::{process::ReplicaProcess, wait_for};
use counterfoil_verify::Hash;
use serde_json::json;

use crate::support::{CliFixture, assert_append_summary, compress_gzip, compute_id, fetch_proof};

const MAX_REQUEST_BYTES: usize = 64 << 20;

/// An `append -` process whose standard input stays open.
struct AppendProcess {
    child: Child,
    stdin: ChildStdin,
    stdout_lines: Receiver<String>,
}

impl AppendProcess {
    fn spawn(replica: &ReplicaProcess) -> Self {
        let mut command = replica.build_command();
        command.args(["append", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let stdin = child.stdin.take().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, stdout_lines) = mpsc::channel();
        thread::spawn(move || stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, stdin, stdout_lines }
    }

    /// Writes `bytes` to standard input, and waits for the next id on standard output.
    fn write_and_read_id(&mut self, bytes: impl AsRef<[u8]>) -> String {
        self.stdin.write_all(bytes.as_ref()).unwrap();
        wait_for("an id", || self.stdout_lines.try_recv().ok())
    }

    /// Closes standard input, and returns the exit status.
    fn close_and_wait(mut self) -> Option<i32> {
        drop(self.stdin);
        self.child.wait().unwrap().code()
    }
}

#[test]
fn each_receipt_from_a_slow_pipe_is_logged_as_soon_as_it_is_complete() {
    let (_fixture, replica) = CliFixture::with_replica();
    let mut process = AppendProcess::spawn(&replica);
    // The first four writes end inside an escape, a UTF-8 sequence, a byte order mark and an array.
    let writes: [(&[u8], _); 5] = [
        (b"{\"n\":1}\n{\"n\":\"\\", json!({"n": 1})),
        (b"\"}\"}\n{\"n\":\"\xc3", json!({"n": "\"}"})),
        (b"\xa9\"}\n\xef\xbb", json!({"n": "é"})),
        (b"\xbf[{\"n\":4}", json!({"n": 4})),
        (b",{\"n\":5}]", json!({"n": 5})),
    ];
    for (bytes, receipt) in writes {
        let id = compute_id(&receipt);
        assert_eq!(process.write_and_read_id(bytes), id);
        assert_eq!(replica.get_json(&format!("/v1/receipts/{id}"))["receipt"], receipt);
    }
    assert_eq!(process.close_and_wait(), Some(0));
}

#[test]
fn gzip_from_a_slow_pipe_is_logged_incrementally() {
    let (_fixture, replica) = CliFixture::with_replica();
    let mut process = AppendProcess::spawn(&replica);
    for number in 0..3 {
        let receipt = json!({"n": number});
        assert_eq!(process.write_and_read_id(compress_gzip(format!("{receipt}\n"))), compute_id(&receipt));
    }
    assert_eq!(process.close_and_wait(), Some(0));
}

#[test]
fn append_exits_with_status_4_when_the_replica_stops_while_the_pipe_is_open() {
    let (_fixture, mut replica) = CliFixture::with_replica();
    let mut process = AppendProcess::spawn(&replica);
    process.write_and_read_id("{\"n\":1}\n");
    replica.stop();
    process.stdin.write_all(b"{\"n\":2}\n").unwrap();
    let exit_status = wait_for("append to exit", || process.child.try_wait().unwrap());
    assert_eq!(exit_status.code(), Some(4));
}

#[test]
fn array_larger_than_the_request_limit_is_logged_in_order() {
    let (fixture, replica) = CliFixture::with_replica();
    let filler = "x".repeat(8 << 10);
    // These receipts are canonical, so each id is the hash of the text.
    let receipts: Vec<_> = (0..10_000).map(|number| format!(r#"{{"filler":"{filler}","n":{number}}}"#)).collect();
    let array = format!("[{}]", receipts.join(","));
    assert!(array.len() > MAX_REQUEST_BYTES);
    let output = replica.run_cli(["append", fixture.write_file("large.json", array)]).assert_exit_code(0);
    assert_append_summary(&output, receipts.len(), 0);
    assert!(output.stdout.lines().eq(receipts.iter().map(|text| Hash::digest(text).to_string())));
    let proof_file = fixture.write_file("proof", fetch_proof(&replica, output.stdout.lines().last().unwrap()));
    fixture.run_verify(&[proof_file]).assert_exit_code(0);
}
