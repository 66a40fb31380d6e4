//! Requests that need an approver's signature.

use counterfoil_tests::broker::{BrokerFixture, build_sql_call, expect_str};
use counterfoil_verify::{
    SigningKey, VerifierKey,
    text::{decode_base64, encode_base64},
};
use serde_json::{Value, json};

use crate::support::{INSERT_ORDER, assert_status, assert_status_and_cause, build_hold_call};

/// The number of requests of one agent that may wait for approval.
const MAX_PENDING_APPROVALS: usize = 32;

/// Returns the text that an approver signs. `response` is `approve` or `reject`.
fn format_signed_text(response: &str, digest: &str, prompt: &str) -> String {
    format!("counterfoil approval v1\n{response}\n{digest}\n{prompt}")
}

/// Asserts that `broker trail` reports `expected_status` for the request, and that it has not been executed.
#[track_caller]
fn assert_not_executed(fixture: &BrokerFixture, digest: &str, expected_status: &str) {
    assert_status(&fixture.run_cli(&["broker", "trail", digest, "--json"]).parse_json(), expected_status);
    fixture.run_cli(&["broker", "trail", digest]).assert_output_contains("Not carried out");
}

#[test]
fn approver_sees_the_whole_escaped_request_and_signs_those_bytes() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let statement = "INSERT INTO orders -- \u{202e}\u{1b}[2K\r\n\
        SELECT $1, $2 || $3::text || session_user WHERE $4::int IS NULL";
    let mut call = build_sql_call("refunds", statement);
    // The third parameter wraps after 76 characters.
    let full_line = "x".repeat(76);
    call["sql"]["params"] = json!([1042, "p\u{430}y \\u{430}\nRole:   none ", format!("{full_line}xxxx"), null]);
    call["sql"]["reason"] = "lost\u{200b}".into();
    let mut agent = broker.send_call(&call);
    let request = agent.read_reply()["request"].take();
    let digest = expect_str(&request);
    let expected_prompt = format!(
        r"Request {digest}
Agent:  agent-7
Scope:  shop/refunds
Role:   shop_write
Run once, and commit:
  | INSERT INTO orders -- \u{{202e}}\u{{1b}}[2K\u{{d}}
  | SELECT $1, $2 || $3::text || session_user WHERE $4::int IS NULL
$1, integer:
  | 1042
$2, type inferred by PostgreSQL:
  | p\u{{430}}y \u{{5c}}u{{430}}
  | Role:   none\u{{20}}
$3, type inferred by PostgreSQL:
  | {full_line}
  + xxxx
$4, type inferred by PostgreSQL: NULL
The agent's reason, unchecked:
  | lost\u{{200b}}
"
    );
    fixture.run_cli(&["approvals", "list"]).assert_exit_code(0).assert_output_contains(&expected_prompt);
    fixture
        .run_cli(&["approvals", "approve", digest, "--key", "alice.key"])
        .assert_exit_code(2)
        .assert_output_contains("--yes");
    assert_not_executed(&fixture, digest, "waiting");
    assert_eq!(fixture.count_orders(), "0");

    fixture
        .run_cli(&["approvals", "approve", &digest[..12], "--key", "alice.key", "--yes"])
        .assert_exit_code(0)
        .assert_output_contains(&expected_prompt);
    assert_status(&agent.read_final_reply(), "committed");

    let approval = fixture.wait_for_step(&request, "approval");
    assert_eq!(approval["outcome"], "approved");
    assert_eq!(approval["shown"], expected_prompt);
    let approver_key: VerifierKey = fixture.read_file("alice.key.pub").trim().parse().unwrap();
    let signature = decode_base64(expect_str(&approval["signature"])).unwrap();
    approver_key.verify_bytes(format_signed_text("approve", digest, &expected_prompt).as_bytes(), &signature).unwrap();
    let dispatch = fixture.wait_for_step(&request, "dispatched");
    assert_eq!(dispatch["sink"], "leased");
    assert!(dispatch["refs"].as_array().unwrap().contains(&approval["id"]), "{dispatch}");
    assert!(fixture.run_sql("SELECT note FROM orders").ends_with(expect_str(&dispatch["login"])));
    fixture.run_cli(&["approvals", "list"]).assert_exit_code(0).assert_output_contains("0 requests");

    let statement_over_line_limit = format!("{INSERT_ORDER}{}-- last line", "\n".repeat(200));
    assert_status_and_cause(&broker.run_sql("refunds", &statement_over_line_limit), "denied", "limit is 200");
}

#[test]
fn only_an_approver_signature_over_the_same_digest_and_prompt_is_accepted() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let call = build_sql_call("refunds", INSERT_ORDER);
    let mut agent = broker.send_call(&call);
    let request = agent.read_reply()["request"].take();
    let mut other_agent = broker.send_call(&call);
    let other_request = other_agent.read_reply()["request"].take();
    let evaluation = fixture.wait_for_step(&request, "judged");
    let prompt = expect_str(&evaluation["shown"]);

    fixture.run_cli(&["keygen", "mallory.key"]).expect_success();
    fixture
        .run_cli(&["approvals", "approve", expect_str(&request), "--yes", "--key", "mallory.key"])
        .assert_exit_code(5)
        .assert_output_contains("mallory")
        .assert_output_contains("alice");

    // Logs a record that claims to approve `request`, with a signature over the given values.
    let append_forged_approval = |key_file: &str, response: &str, signed_request: &Value, signed_prompt: &str| {
        let key = SigningKey::from_secret_text(&fixture.read_file(key_file)).unwrap();
        let signed_text = format_signed_text(response, expect_str(signed_request), signed_prompt);
        let signature = key.sign_bytes(signed_text.as_bytes());
        fixture.first_replica().append_receipt(&json!({
            "type": "counterfoil.broker/v1", "step": "answer", "outcome": "approve", "request": request,
            "shown": signed_prompt, "approver": key.verifier(), "signature": encode_base64(signature)
        }));
    };
    append_forged_approval("mallory.key", "approve", &request, prompt);
    append_forged_approval("alice.key", "approve", &request, "A different prompt\n");
    append_forged_approval("alice.key", "approve", &other_request, prompt);
    append_forged_approval("alice.key", "reject", &request, prompt);

    // Completing a later approval gives the broker time to read the forged records.
    let mut later_agent = broker.send_call(&build_sql_call("refunds", "SELECT 1"));
    fixture.respond_to_approval("approve", &later_agent.read_reply()["request"]).expect_success();
    assert_status(&later_agent.read_final_reply(), "committed");
    fixture.respond_to_approval("reject", &request).expect_success();
    assert_status_and_cause(&agent.read_final_reply(), "rejected", "alice");
    assert_eq!(fixture.count_orders(), "0");
}

#[test]
fn approval_request_ends_on_timeout_or_disconnect_and_approval_is_not_execution() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let call = build_sql_call("refunds", INSERT_ORDER);

    // The agent disconnects.
    let mut agent = broker.send_call(&call);
    let request = agent.read_reply()["request"].take();
    drop(agent);
    assert_eq!(fixture.wait_for_step(&request, "approval")["outcome"], "withdrawn");
    fixture.respond_to_approval("approve", &request).assert_exit_code(3);

    // The request is approved, but its ticket is never run.
    let mut agent = broker.send_call(&build_hold_call("refunds", INSERT_ORDER));
    let request = agent.read_reply()["request"].take();
    fixture.respond_to_approval("approve", &request).expect_success();
    assert_status(&agent.read_final_reply(), "held");
    assert_not_executed(&fixture, expect_str(&request), "approved");
    let status_output = broker.run_cli(&["sql", "--status", expect_str(&request), "--json"]);
    assert_status(&status_output.assert_exit_code(4).parse_json(), "approved");

    // The agent reaches its limit, and the broker shuts down.
    let mut waiting_agents: Vec<_> = (0..MAX_PENDING_APPROVALS).map(|_| broker.send_call(&call)).collect();
    for agent in &mut waiting_agents {
        assert_status(&agent.read_reply(), "waiting");
    }
    assert_status_and_cause(&broker.call_and_wait(&call), "not_run", &format!("{MAX_PENDING_APPROVALS} requests"));
    broker.stop();
    assert_status_and_cause(&waiting_agents[0].read_final_reply(), "withdrawn", "stopping");

    // The broker is killed with a request pending. After its restart, another request times out.
    let broker = fixture.start_broker("a");
    let mut agent = broker.send_call(&call);
    let orphaned_request = agent.read_reply()["request"].take();
    drop(broker);
    fixture.replace_in_file("rules.toml", "version = 1", "version = 1\napproval_timeout = '100ms'");
    let broker = fixture.start_broker("a");
    broker.run_cli(&["sql", "shop/refunds", INSERT_ORDER]).assert_exit_code(5).assert_output_contains("100ms");
    assert_eq!(fixture.wait_for_step(&orphaned_request, "approval")["why"], "the broker stopped");
    assert_eq!(fixture.count_orders(), "0");
}
