//! Failures of the log, the shard, PostgreSQL and the broker, injected at each step of a request.

use std::thread;

use counterfoil_tests::{
    broker::{BrokerFixture, build_sql_call, expect_str},
    wait_until,
};
use serde_json::{Value, json};

use crate::{
    fault_proxy::{Fault, FaultProxy},
    support::{INSERT_ORDER, assert_contains, assert_status, assert_status_and_cause, wait_for_spare_logins},
};

/// The broker's COMMIT in PostgreSQL's wire protocol: the last byte of the message length, and the query.
const COMMIT_MESSAGE: &str = "\x0bCOMMIT\0";

/// Starts a proxy to PostgreSQL, and configures broker `a` to connect through it.
fn start_postgres_proxy(fixture: &BrokerFixture) -> FaultProxy {
    let proxy = FaultProxy::start(fixture.postgres.port);
    fixture.write_config("a", proxy.port, "");
    proxy
}

/// Waits for the outcome receipt of `request`, and returns its `outcome` field.
#[track_caller]
fn wait_for_outcome(fixture: &BrokerFixture, request: &Value) -> Value {
    fixture.wait_for_step(request, "outcome")["outcome"].take()
}

#[test]
fn nothing_runs_while_the_log_or_the_shard_is_unavailable() {
    let fixture = BrokerFixture::start();
    // A sequence advances even if its transaction is rolled back, so it detects any execution.
    fixture.run_sql("CREATE SEQUENCE executions; GRANT ALL ON executions TO shop_write");
    let proxy = FaultProxy::start_for_url(&fixture.first_replica().url);
    let broker = fixture.start_broker_with_url("a", &proxy.url());
    let advance_sequence = || broker.run_sql("write", "SELECT nextval('executions')");
    for pattern in [r#""step":"judged""#, r#"[{"mint":"#, r#"[{"redeem":"#, r#""step":"dispatched""#] {
        for fault in [Fault::CloseOnRequest, Fault::CloseOnResponse] {
            proxy.inject_fault(pattern, fault);
            assert_status_and_cause(&advance_sequence(), "not_run", &proxy.url());
        }
    }
    assert_eq!(fixture.run_sql("SELECT is_called FROM executions"), "f");
    let unacknowledged_dispatch = fixture.query_receipts(&["step=dispatched"]).remove(0);
    assert_eq!(wait_for_outcome(&fixture, &unacknowledged_dispatch["request"]), "not_run");
    wait_until("the outcomes of both dispatches", || fixture.query_receipts(&["step=outcome"]).len() == 2);

    proxy.inject_fault(r#""step":"outcome""#, Fault::CloseOnRequest);
    let reply = advance_sequence();
    assert_status(&reply, "committed");
    assert_eq!(reply["receipt"], Value::Null);
    assert_eq!(reply["rows"], json!([["1"]]));
    proxy.clear_fault();
    assert_eq!(wait_for_outcome(&fixture, &reply["request"]), "committed");
}

#[test]
fn broker_killed_during_commit_recovers_the_outcome_and_never_reruns_the_statement() {
    let fixture = BrokerFixture::start();
    let proxy = start_postgres_proxy(&fixture);
    let mut broker = fixture.start_broker("a");
    let cases = [(Fault::DropRequest, "rolled_back", "0"), (Fault::DropResponse, "committed", "1")];
    for (fault, expected_outcome, expected_order_count) in cases {
        proxy.inject_fault(COMMIT_MESSAGE, fault);
        let mut agent = broker.send_call(&build_sql_call("write", INSERT_ORDER));
        let request = agent.read_reply()["request"].take();
        proxy.wait_for_fault();
        proxy.clear_fault();
        // Later dispatches must not hide the unresolved one from recovery.
        for _ in 0..3 {
            assert_eq!(broker.query_scalar("read", "SELECT 1"), 1);
        }
        let trail = fixture.run_cli(&["broker", "trail", expect_str(&request), "--json"]).parse_json();
        assert_status(&trail, "dispatched");
        fixture.run_cli(&["broker", "trail", expect_str(&request)]).assert_output_contains("not known");

        drop(broker);
        broker = fixture.start_broker("a");
        assert_eq!(wait_for_outcome(&fixture, &request), expected_outcome);
        let status_reply = broker.call_and_wait(&json!({"status": request}));
        assert_status_and_cause(&status_reply, expected_outcome, "PostgreSQL reports");
        assert_eq!(fixture.count_orders(), expected_order_count);
    }

    drop(broker);
    fixture.start_broker("a").stop();
    // Each case has one write and three reads. The last restart must add no outcome.
    assert_eq!(fixture.query_receipts(&["step=outcome"]).len(), 8);
    assert_eq!(fixture.count_orders(), "1");
}

#[test]
fn unresolved_dispatch_is_recovered_after_a_thousand_later_dispatches() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let mut agent = broker.send_call(&json!({"tool": {"server": "notes", "name": "read", "params": {}}}));
    let request = agent.read_reply()["request"].take();
    assert_status(&agent.read_reply(), "dispatched");
    thread::scope(|scope| {
        for _ in 0..32 {
            scope.spawn(|| {
                for _ in 0..33 {
                    assert_eq!(broker.query_scalar("read", "SELECT 1"), 1);
                }
            });
        }
    });
    let last_reply = broker.run_sql("read", "SELECT 1");
    assert_eq!(fixture.wait_for_step(&last_reply["request"], "dispatched")["also_open"], json!([0]));

    drop(broker);
    let _restarted_broker = fixture.start_broker("a");
    assert_eq!(wait_for_outcome(&fixture, &request), "unknown");
}

#[test]
fn connection_loss_during_commit_is_unknown_until_postgres_reports_the_status() {
    let fixture = BrokerFixture::start();
    let proxy = start_postgres_proxy(&fixture);
    let broker = fixture.start_broker("a");
    for (fault, expected_outcome) in [(Fault::CloseOnRequest, "rolled_back"), (Fault::CloseOnResponse, "committed")] {
        proxy.inject_fault(COMMIT_MESSAGE, fault);
        let reply = broker.run_sql("own", INSERT_ORDER);
        assert_status_and_cause(&reply, "unknown", "do not send it again");
        assert_eq!(wait_for_outcome(&fixture, &reply["request"]), expected_outcome);
    }
    assert_eq!(fixture.count_orders(), "1");
}

#[test]
fn transaction_id_reused_after_a_postgres_crash_is_not_reported_as_committed() {
    let mut fixture = BrokerFixture::start();
    let proxy = start_postgres_proxy(&fixture);
    let broker = fixture.start_broker("a");
    // Once the spare logins exist, only the statement below allocates a transaction id.
    assert_eq!(broker.query_scalar("write", "SELECT 1"), 1);
    wait_for_spare_logins(&fixture);
    proxy.inject_fault("dropped statement", Fault::DropRequest);
    let mut agent = broker.send_call(&build_sql_call("write", "SELECT 'dropped statement'"));
    let request = agent.read_reply()["request"].take();
    proxy.wait_for_fault();
    drop(broker);
    let dispatch = fixture.wait_for_step(&request, "dispatched");
    let xid = expect_str(&dispatch["transaction"]["xid"]);

    fixture.postgres.crash();
    assert_contains(&fixture.expect_start_error("a"), "PostgreSQL");
    fixture.postgres.start_server().unwrap();
    // Each poll allocates and commits one transaction id.
    fixture.wait_for_sql_result(&format!("SELECT pg_current_xact_id() >= '{xid}'"), "t");
    // The id is reused unless a later id reached the disk before the crash.
    let is_xid_reused = fixture.run_sql(&format!("SELECT pg_xact_status('{xid}')")) == "committed";
    let expected_outcome = if is_xid_reused { "unknown" } else { "rolled_back" };
    let broker = fixture.start_broker("a");
    assert_eq!(wait_for_outcome(&fixture, &request), expected_outcome);

    fixture.postgres.crash();
    assert_status_and_cause(&broker.run_sql("write", INSERT_ORDER), "not_run", "PostgreSQL");
    fixture.postgres.start_server().unwrap();
    wait_until("the broker to reconnect", || broker.run_sql("write", INSERT_ORDER)["status"] == "committed");
    assert_eq!(fixture.count_orders(), "1");
}
