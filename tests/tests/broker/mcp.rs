//! The `mcp` and `proxy` commands, driven by the official TypeScript SDK.

use std::{
    env, fs,
    os::unix::fs::symlink,
    process::{Command, Stdio},
};

use counterfoil_tests::{
    broker::{BrokerFixture, BrokerProcess, expect_str},
    process::{BINARY_PATH, CommandOutput, build_cli_command},
    wait_for, workspace_root,
};
use serde_json::{Value, json};

use crate::support::{INSERT_ORDER, assert_contains};

/// JSON-RPC's error code for an invalid request.
const INVALID_REQUEST_CODE: &str = "-32600";

/// Returns the entry `server_name` of the MCP configuration in docs/broker.md, with the socket path of `broker`.
fn read_documented_server_config(server_name: &str, broker: &BrokerProcess) -> Value {
    let manual = fs::read_to_string(workspace_root().join("docs/broker.md")).unwrap();
    let section = manual.split("```json\n").find(|section| section.contains("mcpServers")).unwrap();
    let (code_block, _) = section.split_once("```").unwrap();
    let config_text = code_block.replace("/run/counterfoil/agent-7.sock", broker.socket.to_str().unwrap());
    let mut config: Value = serde_json::from_str(&config_text).unwrap();
    config["mcpServers"][server_name].take()
}

/// Sends `calls` from an MCP client, while alice responds to each approval request with the next of `responses`.
///
/// Returns the client's report, which has the fields `tools` and `results`.
fn run_mcp_session(fixture: &BrokerFixture, server_config: &Value, calls: &Value, responses: &[&str]) -> Value {
    // The configuration looks up `counterfoil` in PATH, and COUNTERFOIL_BINARY may have another file name.
    let bin_directory = tempfile::tempdir().unwrap();
    symlink(&*BINARY_PATH, bin_directory.path().join("counterfoil")).unwrap();
    let search_path = format!("{}:{}", bin_directory.path().display(), env::var("PATH").unwrap());
    let mut command = Command::new("node");
    command.arg(workspace_root().join("tests/mcp/client.js")).args([server_config.to_string(), calls.to_string()]);
    command.env("PATH", search_path).current_dir(fixture.path("")).stdout(Stdio::piped());
    let client = command.spawn().expect("cannot start node, which scripts/test installs");
    for (index, response) in responses.iter().enumerate() {
        let evaluation =
            wait_for("an approval request", || fixture.query_receipts(&["outcome=waiting"]).into_iter().nth(index));
        fixture.respond_to_approval(response, &evaluation["request"]).expect_success();
    }
    let output = client.wait_with_output().unwrap();
    assert!(output.status.success(), "the MCP client failed ({}); it needs `npm ci` in tests/mcp", output.status);
    serde_json::from_slice(&output.stdout).unwrap()
}

fn build_sql_tool_call(scope: &str, statement: &str) -> Value {
    json!({"name": "sql", "arguments": {"database": "shop", "scope": scope, "statement": statement}})
}

#[test]
fn mcp_client_runs_sql_with_the_documented_configuration() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let mut call_with_params = build_sql_tool_call("refunds", "INSERT INTO orders VALUES ($1, $2) RETURNING *");
    call_with_params["arguments"]["params"] = json!(["9007199254740993", null]);
    let mut call_with_timeout = build_sql_tool_call("refunds", INSERT_ORDER);
    call_with_timeout["timeout"] = 3000.into();
    let calls = json!([
        {"name": "scopes", "arguments": {}},
        call_with_params,
        build_sql_tool_call("read", INSERT_ORDER),
        build_sql_tool_call("write", "TRUNCATE orders"),
        call_with_timeout,
    ]);

    let report = run_mcp_session(&fixture, &read_documented_server_config("postgres", &broker), &calls, &["approve"]);
    assert_eq!(report["tools"], json!(["scopes", "sql", "status"]));
    let results = &report["results"];
    let expected_results = [("ok", false), ("committed", false), ("failed", true), ("denied", true)];
    for (index, (expected_status, is_error)) in expected_results.into_iter().enumerate() {
        assert_eq!(results[index]["structuredContent"]["status"], expected_status, "{report}");
        assert_eq!(results[index]["isError"], is_error, "{report}");
    }
    assert_eq!(results[1]["structuredContent"]["rows"], json!([["9007199254740993", null]]));
    assert_contains(expect_str(&results[4]["thrown"]), "timed out");
    wait_for("the cancelled request to be withdrawn", || fixture.query_receipts(&["outcome=withdrawn"]).pop());
    assert_eq!(fixture.count_orders(), "1");
}

#[test]
fn proxy_applies_rules_approval_and_receipts_to_upstream_tools() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let mut server_config = read_documented_server_config("notes", &broker);
    let script_argument = server_config["args"].as_array_mut().unwrap().last_mut().unwrap();
    *script_argument = json!(workspace_root().join("tests/mcp/notes.js"));
    let build_call = |tool_name, note| json!({"name": tool_name, "arguments": {"note": note}});
    let calls = json!([
        build_call("write", "k\u{435}pt"),
        build_call("write", "rejected note"),
        build_call("erase", ""),
        build_call("read", ""),
        build_call("read_nothing", ""),
    ]);

    let report = run_mcp_session(&fixture, &server_config, &calls, &["approve", "reject"]);
    assert_eq!(report["tools"], json!(["erase", "read", "write"]));
    let get_result_text = |index: usize| expect_str(&report["results"][index]["content"][0]["text"]);
    assert_contains(get_result_text(1), "rejected: by alice");
    assert_contains(get_result_text(2), "denied: no rule");
    assert_eq!(get_result_text(3), "k\u{435}pt");

    let evaluation = fixture.query_receipts(&["outcome=waiting"]).remove(0);
    assert_contains(expect_str(&evaluation["shown"]), r#"{"arguments":{"note":"k\u{435}pt"}}"#);
    assert_eq!(fixture.wait_for_step(&evaluation["request"], "dispatched")["sink"], "proxied");
    let receipts = wait_for("three outcome receipts", || {
        let receipts = fixture.query_receipts(&["step=outcome"]);
        (receipts.len() >= 3).then_some(receipts)
    });
    let mut outcomes: Vec<_> =
        receipts.iter().map(|receipt| (expect_str(&receipt["target"]), expect_str(&receipt["outcome"]))).collect();
    outcomes.sort_unstable();
    assert_eq!(outcomes, [("notes/read", "returned"), ("notes/read_nothing", "failed"), ("notes/write", "returned")]);
}

#[test]
fn proxy_forwards_no_encoding_of_a_tool_call_without_a_broker() {
    let call_members = r#""id":1,"method":"tools/call","params":{"name":"erase"}"#;
    let call = format!("{{{call_members}}}");
    let invalid_lines = [
        format!("[{call}]"),
        format!(r#"{{{call_members},"method":"ping"}}"#),
        call.replace("method", "Method"),
        call.replace(r#""id":1,"#, ""),
        call.replace(r#""name":"erase""#, r#""name":"read","NAME":"erase""#),
    ];
    // A server that splits lines at CR would read the nested object as a tool call.
    let ping_with_nested_call = format!("{{\"method\":\"ping\",\"params\":\r{call}\r}}");
    let escaped_call = call.replace("tools/call", r"tools\/c\u0061ll");
    let input = format!("{}\n{ping_with_nested_call}\n{escaped_call}\n", invalid_lines.join("\n"));

    let temp_directory = tempfile::tempdir().unwrap();
    let mut command = build_cli_command();
    command.current_dir(&temp_directory);
    command.args(["proxy", "--socket", "absent.sock", "--", "/bin/sh", "-c", "cat > forwarded; exit 7"]);
    let output = CommandOutput::capture_with_input(&mut command, input.as_bytes())
        .assert_exit_code(7)
        .assert_output_contains("absent.sock");
    assert_eq!(output.stdout.matches(INVALID_REQUEST_CODE).count(), invalid_lines.len(), "{output:?}");
    let forwarded = fs::read_to_string(temp_directory.path().join("forwarded")).unwrap();
    assert_eq!(forwarded, format!("{{\"method\":\"ping\",\"params\":{call}}}\n"));
}
