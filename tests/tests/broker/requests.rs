//! A request's validation, rule evaluation, rate limiting and receipts.

use counterfoil_tests::{
    broker::{AgentConnection, BrokerFixture, build_sql_call, expect_str},
    shard::UNLIMITED_REGISTER,
};
use counterfoil_verify::receipt;
use serde_json::json;

use crate::support::{INSERT_ORDER, assert_contains, assert_status, assert_status_and_cause, sqlstate};

#[test]
fn request_logs_linked_receipts_that_are_reachable_from_each_other() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let reply = broker
        .run_cli(&["sql", "shop/write", "INSERT INTO orders VALUES ($1, $2)", "-7", "it's", "--json"])
        .assert_exit_code(0)
        .parse_json();
    assert_eq!(fixture.run_sql("TABLE orders"), "-7|it's");

    let request = &reply["request"];
    let evaluation = fixture.wait_for_step(request, "judged");
    assert_eq!(evaluation["outcome"], "allowed");
    assert_eq!(evaluation["why"], "rule 3");
    assert_eq!(evaluation["agent"], "agent-7");
    assert_eq!(receipt::id(evaluation["content"].to_string().as_bytes()).unwrap().to_string(), *request);
    let dispatch = fixture.wait_for_step(request, "dispatched");
    let outcome = fixture.wait_for_step(request, "outcome");
    assert_eq!(outcome["outcome"], "committed");
    assert_eq!(outcome["row_count"], 1);
    assert_eq!(outcome["id"], reply["receipt"]);

    let [evaluation_id, mint_id, redemption_id, dispatch_id] = outcome["refs"].as_array().unwrap().as_slice() else {
        panic!("expected four refs in {outcome}");
    };
    assert_eq!(*evaluation_id, evaluation["id"]);
    assert_eq!(*dispatch_id, dispatch["id"]);
    for entry_id in [mint_id, redemption_id] {
        let shard_entry = fixture.first_replica().get_json(&format!("/v1/receipts/{}", expect_str(entry_id)));
        assert_contains(&shard_entry.to_string(), expect_str(request));
    }
    for id in [evaluation_id, mint_id, redemption_id, dispatch_id, &outcome["id"], request] {
        let trail = fixture.run_cli(&["broker", "trail", expect_str(id), "--json"]).assert_exit_code(0).parse_json();
        assert_status(&trail, "committed");
        assert_eq!(trail["receipts"].as_array().unwrap().len(), 3);
    }
    broker
        .run_cli(&["sql", "--status", expect_str(request)])
        .assert_exit_code(0)
        .assert_output_contains("committed, 1 row");

    // PostgreSQL's message can quote data, so the agent receives it and the log does not.
    let failed_reply = broker
        .run_cli(&["sql", "shop/write", "SELECT 'private'::text::int", "--json"])
        .assert_exit_code(2)
        .parse_json();
    assert_contains(expect_str(&failed_reply["message"]), "private");
    let failed_outcome = fixture.wait_for_step(&failed_reply["request"], "outcome");
    assert_eq!(failed_outcome["outcome"], "failed");
    assert_eq!(failed_outcome["sqlstate"], sqlstate::INVALID_TEXT_REPRESENTATION);
    assert!(!failed_outcome.to_string().contains("private"), "{failed_outcome}");
}

#[test]
fn first_matching_rule_applies_and_the_default_is_deny() {
    let fixture = BrokerFixture::start();
    let allowlist_rule = "{action = 'allow', agent = 'stranger', sql = 'shop/read', statements = ['TABLE orders']}";
    fixture.replace_in_file("rules.toml", "rules = [", &format!("rules = [{allowlist_rule},"));
    let broker = fixture.start_broker("a");
    let denied_reply = broker
        .run_cli(&["sql", "shop/write", "/* a /* nested */ comment */ (truncate orders", "--json"])
        .assert_exit_code(5)
        .parse_json();
    let denied_request = &denied_reply["request"];
    assert_eq!(fixture.wait_for_step(denied_request, "judged")["why"], "rule 2");
    assert_status_and_cause(&broker.run_sql("nowhere", "SELECT 1"), "denied", "shop/nowhere");

    let mut other_agent = AgentConnection::connect(&fixture.path("a-stranger.sock")).unwrap();
    let mut call_as_other_agent = |call| {
        other_agent.send_call(&call);
        other_agent.read_final_reply()
    };
    for call in [build_sql_call("write", INSERT_ORDER), build_sql_call("read", "TABLE orders LIMIT 1")] {
        assert_status_and_cause(&call_as_other_agent(call), "denied", "no rule");
    }
    assert_status(&call_as_other_agent(build_sql_call("read", "TABLE orders\n")), "read");
    let status_reply = call_as_other_agent(json!({"status": denied_request}));
    assert_status_and_cause(&status_reply, "not_found", expect_str(denied_request));
    assert_eq!(call_as_other_agent(json!({"scopes": {}}))["scopes"].as_array().unwrap().len(), 2);

    broker.run_cli(&["sql", "--scopes"]).assert_exit_code(0).assert_output_contains("The orders");
    assert_eq!(fixture.count_orders(), "0");
    assert_eq!(fixture.query_receipts(&["step=dispatched"]).len(), 1);
}

#[test]
fn malformed_or_oversized_call_is_rejected_and_the_broker_keeps_serving() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let build_call_with_field = |field: &str, value| {
        let mut call = build_sql_call("write", "SELECT $1");
        call["sql"][field] = value;
        call.to_string()
    };
    let nested_params = format!("{}0{}", "[".repeat(61), "]".repeat(61));
    let nested_call = format!(r#"{{"tool": {{"server": "notes", "name": "read", "params": {nested_params}}}}}"#);
    let invalid_calls = [
        ("SELECT 1".into(), "expected value"),
        (r#"{"sql": {"database": "shop", "scope": "read", "scope": "write"}}"#.into(), "duplicate"),
        (build_call_with_field("agent", json!("another")), "`agent`"),
        (build_call_with_field("statement", json!("SELECT 1\0; more")), "NUL"),
        (build_call_with_field("statement", json!("x".repeat(300 << 10))), "256 KiB"),
        (build_call_with_field("statement", json!("x".repeat(8 << 20))), "256 KiB"),
        (build_call_with_field("scope", json!("read\nScope: other")), r#""read\nScope: other""#),
        (build_call_with_field("params", json!([[[[[[[[1]]]]]]]])), "six dimensions"),
        (build_call_with_field("types", json!(["text"])), "types than parameters"),
        (nested_call, "64 levels"),
    ];
    for (call, expected_cause) in invalid_calls {
        let mut agent = AgentConnection::connect(&broker.socket).unwrap();
        agent.send_call(&call);
        assert_status_and_cause(&agent.read_final_reply(), "invalid", expected_cause);
    }
    let output = broker.run_cli(&["sql", "shop/read", "SELECT $1", "1", "--types", "monies", "--json"]);
    assert_status_and_cause(&output.assert_exit_code(2).parse_json(), "invalid", "monies");
    assert_eq!(broker.query_scalar("read", "SELECT 1"), 1);

    drop(broker);
    fixture
        .run_cli(&["sql", "--socket", "a.sock", "shop/read", "SELECT 1"])
        .assert_exit_code(4)
        .assert_output_contains("a.sock");
}

#[test]
fn agent_that_exceeds_the_mint_budget_does_not_lock_the_broker_out() {
    let fixture = BrokerFixture::start();
    let requester_table = fixture.shard.build_requester_table("client", r#"["capability"]"#, "40/s");
    fixture.shard.set_register("main", &format!("{UNLIMITED_REGISTER}{requester_table}")).expect_success();
    let broker = fixture.start_broker("a");
    let call = build_sql_call("read", "SELECT 1");
    let mut agents: Vec<_> = (0..220).map(|_| broker.send_call(&call)).collect();
    let replies: Vec<_> = agents.iter_mut().map(AgentConnection::read_final_reply).collect();
    assert!(replies.iter().any(|reply| reply["status"] == "read"));
    for reply in replies {
        assert!(!reply.to_string().contains("locked_out"), "{reply}");
    }
}
