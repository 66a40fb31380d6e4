//! A replica process that is started twice, terminated, killed, or out of disk space.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use counterfoil_api::ErrorCode;
use counterfoil_tests::{
    process::{BINARY_PATH, CommandOutput, ReplicaProcess, Signal},
    wait_until,
};
use counterfoil_verify::Hash;
use parking_lot::Mutex;
use reqwest::{Method, blocking::Response};
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};

use crate::support::{
    JSON, JSON_LINES, MIB, SingleReplica, assert_detail_contains, expect_json, expect_json_lines, expect_problem,
    finish_request, parse_proof,
};

/// Bounds a writer thread if the replica is never killed.
const MAX_BATCH_COUNT: usize = 100_000;

/// A receipt, and the append result that acknowledged it.
struct AcknowledgedReceipt {
    body: String,
    result: Value,
}

#[test]
fn second_process_on_the_same_data_directory_is_refused() {
    let replica = SingleReplica::start(&[]);
    for listen_address in ["127.0.0.1:0", replica.address()] {
        replica
            .run_cli(["serve", "--listen", listen_address])
            .assert_exit_code(5)
            .assert_output_contains(&format!("{} is in use", replica.data_directory.display()));
    }
    replica.run_cli(["status"]).assert_exit_code(0).assert_output_contains(&replica.url);
}

#[test]
fn sigterm_lets_a_request_in_progress_finish() {
    const CONTINUE_RESPONSE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
    let mut replica = SingleReplica::start(&[]);
    let body = r#"{"in_flight":true}"#;
    let mut upload = replica.begin_post(JSON, body.len(), &["Expect: 100-continue"]);
    let mut interim_response = [0; CONTINUE_RESPONSE.len()];
    upload.read_exact(&mut interim_response).unwrap();
    assert_eq!(interim_response, CONTINUE_RESPONSE);

    replica.send_signal(Signal::TERM);
    wait_until("the listener to close", || replica.build_anonymous_request(Method::GET, "/healthz").send().is_err());
    finish_request(upload, body.as_bytes()).assert_status(201);
    assert!(replica.stop().success());

    replica.restart_with_flags(&[]);
    assert_eq!(expect_json(replica.post_receipts("", JSON, body), 200)["duplicate"], true);
}

/// Appends batches of `batch_size` receipts until a request fails, and adds them to `acknowledged`.
///
/// A batch of one receipt also requests a proof.
fn append_until_killed(
    replica: &ReplicaProcess,
    writer_name: &str,
    batch_size: usize,
    acknowledged: &Mutex<Vec<AcknowledgedReceipt>>,
) {
    let path = if batch_size == 1 { "/v1/receipts?proof=true" } else { "/v1/receipts" };
    for batch_index in 0..MAX_BATCH_COUNT {
        let build_receipt = |index| json!({"writer": writer_name, "batch": batch_index, "index": index}).to_string();
        let receipts: Vec<_> = (0..batch_size).map(build_receipt).collect();
        let request = replica.build_request(Method::POST, path).header("content-type", JSON_LINES);
        let Ok(response_body) = request.body(receipts.join("\n")).send().and_then(Response::text) else { return };
        for (body, line) in receipts.into_iter().zip(response_body.lines()) {
            let result = serde_json::from_str(line).unwrap();
            acknowledged.lock().push(AcknowledgedReceipt { body, result });
        }
    }
}

#[test]
fn sigkill_under_load_loses_no_acknowledged_receipt_or_checkpoint() {
    const RECEIPTS_PER_ROUND: usize = 1500;
    let mut replica = SingleReplica::start(&[]);
    let acknowledged = Mutex::new(Vec::new());
    for round in 0..5 {
        let target_count = acknowledged.lock().len() + RECEIPTS_PER_ROUND;
        thread::scope(|scope| {
            let replica = &replica;
            let acknowledged = &acknowledged;
            for (writer_index, batch_size) in [1, 1, 1, 7, 100].into_iter().enumerate() {
                let writer_name = format!("{round}-{writer_index}");
                scope.spawn(move || append_until_killed(replica, &writer_name, batch_size, acknowledged));
            }
            wait_until("the round's receipts to be acknowledged", || acknowledged.lock().len() >= target_count);
            let pid = Pid::from_raw(replica.pid() as i32).unwrap();
            kill_process(pid, Signal::KILL).unwrap();
        });
        replica.restart_with_flags(&[]);
    }

    let acknowledged = acknowledged.into_inner();
    let bodies: Vec<_> = acknowledged.iter().map(|receipt| receipt.body.as_str()).collect();
    let repeated_results = expect_json_lines(replica.post_receipts("", JSON_LINES, bodies.join("\n")));
    assert_eq!(repeated_results.len(), acknowledged.len());
    for (repeated_result, AcknowledgedReceipt { result, .. }) in repeated_results.iter().zip(&acknowledged) {
        let expected =
            json!({"id": result["id"], "origin": result["origin"], "index": result["index"], "duplicate": true});
        assert_eq!(*repeated_result, expected);
    }
    assert_eq!(replica.get_status()["alarms"], json!([]));
    assert!(replica.stop().success());
    replica.run_cli(["audit", "replica"]).assert_exit_code(0);

    let feed = replica.open_data_directory().get_own_feed().unwrap();
    let results = acknowledged.iter().map(|receipt| &receipt.result);
    let proofs: Vec<_> = results.filter(|result| result["proof"].is_string()).map(parse_proof).collect();
    assert!(!proofs.is_empty());
    for proof in proofs {
        assert!(feed.contains_head(&proof.checkpoint.head()).unwrap(), "the checkpoint of entry {}", proof.index);
    }
}

/// Returns a command that mounts a 2 MiB tmpfs at `mount_point`, and then executes its arguments.
///
/// The mount is in the process's own namespace, so it is removed when the process exits.
fn build_tmpfs_command(mount_point: &Path) -> Command {
    let script = r#"mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(mount_point);
    command
}

#[test]
#[ignore = "needs root, to mount a tmpfs"]
fn full_disk_refuses_writes_serves_reads_and_recovers_as_root() {
    let temp_directory = tempfile::tempdir().unwrap();
    let mount_point = temp_directory.path().join("tmpfs");
    fs::create_dir(&mount_point).unwrap();
    // Fails with the error of `unshare` or `mount` if the privilege is missing.
    CommandOutput::capture(build_tmpfs_command(&mount_point).arg("true")).expect_success();

    let mut command = build_tmpfs_command(&mount_point);
    command.arg(&*BINARY_PATH);
    let mut replica = ReplicaProcess::start_with(command, &mount_point, "127.0.0.1:0", &[]);
    // From outside the replica's mount namespace, the tmpfs is reachable only through /proc.
    let data_directory = PathBuf::from(format!("/proc/{}/root{}", replica.pid(), mount_point.display()));
    replica.token = fs::read_to_string(data_directory.join("admin.token")).unwrap().trim().into();
    let first_id = replica.append_receipt(&json!({"first": true}));

    let incompressible_data: Vec<_> = (0..2000u32).map(|number| Hash::digest(number.to_le_bytes())).collect();
    let append_large_receipt = |number: u32| {
        let receipt = json!({"n": number, "data": incompressible_data});
        replica.build_request(Method::POST, "/v1/receipts").json(&receipt).send().unwrap()
    };
    let get_health_status = || replica.build_anonymous_request(Method::GET, "/healthz").send().unwrap().status();
    let has_alarms = || replica.get_status()["alarms"] != json!([]);

    let filler_path = data_directory.join("filler");
    fs::write(&filler_path, vec![1; MIB]).unwrap();
    let mut rejected_number = 0;
    let rejection = loop {
        let response = append_large_receipt(rejected_number);
        if response.status() != 201 {
            break response;
        }
        rejected_number += 1;
        assert!(rejected_number < 100, "the tmpfs is not full after {rejected_number} receipts");
    };
    assert_eq!(rejection.headers()["retry-after"], "1");
    assert_detail_contains(&expect_problem(rejection, 503, ErrorCode::Storage), "No space left");
    wait_until("the replica to report that it is unhealthy", || {
        let append_status = append_large_receipt(rejected_number).status();
        append_status == 503 && get_health_status() == 503 && has_alarms()
    });
    let proof_path = format!("/v1/receipts/{first_id}/proof");
    wait_until("a proof while the disk is full", || replica.http_get(&proof_path).status() == 200);

    fs::remove_file(filler_path).unwrap();
    wait_until("the replica to recover without a write request", || get_health_status() == 200 && !has_alarms());
    assert_eq!(append_large_receipt(0).status(), 200);
    assert_eq!(append_large_receipt(rejected_number - 1).status(), 200);
    assert_eq!(append_large_receipt(rejected_number).status(), 201);
    let mut audit_command = replica.build_command();
    audit_command.arg("audit").arg(&data_directory).arg("--policy").arg(data_directory.join("trust.policy"));
    CommandOutput::capture(&mut audit_command).expect_success();
}
