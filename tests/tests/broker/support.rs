//! Statements, SQLSTATEs and assertions that the broker tests share.

use counterfoil_tests::{
    broker::{BrokerFixture, BrokerProcess, build_sql_call, expect_str},
    wait_for,
};
use serde_json::{Value, json};

pub const INSERT_ORDER: &str = "INSERT INTO orders VALUES (1)";
pub const COUNT_SLEEPING_SESSIONS: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";

/// PostgreSQL's error codes, under their condition names.
pub mod sqlstate {
    pub const FEATURE_NOT_SUPPORTED: &str = "0A000";
    pub const DIVISION_BY_ZERO: &str = "22012";
    pub const INVALID_TEXT_REPRESENTATION: &str = "22P02";
    pub const ACTIVE_SQL_TRANSACTION: &str = "25001";
    pub const READ_ONLY_SQL_TRANSACTION: &str = "25006";
    pub const INVALID_TRANSACTION_TERMINATION: &str = "2D000";
    pub const SERIALIZATION_FAILURE: &str = "40001";
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const SYNTAX_ERROR: &str = "42601";
    pub const QUERY_CANCELED: &str = "57014";
    pub const RAISE_EXCEPTION: &str = "P0001";
}

#[track_caller]
pub fn assert_status(reply: &Value, expected_status: &str) {
    assert_eq!(reply["status"], expected_status, "{reply}");
}

/// Asserts the status of `reply`, and that its message contains `expected_cause`.
///
/// A reply has no error code, so only its message distinguishes the causes of one status.
#[track_caller]
pub fn assert_status_and_cause(reply: &Value, expected_status: &str, expected_cause: &str) {
    assert_status(reply, expected_status);
    assert_contains(expect_str(&reply["message"]), expected_cause);
}

/// Asserts that PostgreSQL rejected the statement with `expected_sqlstate`.
#[track_caller]
pub fn assert_sqlstate(reply: &Value, expected_sqlstate: &str) {
    assert_status(reply, "failed");
    assert_eq!(reply["sqlstate"], expected_sqlstate, "{reply}");
}

#[track_caller]
pub fn assert_contains(text: &str, expected_substring: &str) {
    assert!(text.contains(expected_substring), "{expected_substring:?} is not in {text:?}");
}

/// Returns a call that requests a ticket for `statement` instead of running it.
pub fn build_hold_call(scope: &str, statement: &str) -> Value {
    let mut call = build_sql_call(scope, statement);
    call["sql"]["hold"] = true.into();
    call
}

/// Runs `statement`, which catches `query_canceled`, in the scope `quick`, whose timeout is 500 ms.
///
/// Under load the timeout can expire before the statement has entered its exception block. Such a run is repeated.
pub fn run_uncancellable_statement(broker: &BrokerProcess, statement: &str) -> Value {
    wait_for("the statement to enter its exception block", || {
        let reply = broker.run_sql("quick", statement);
        (reply["sqlstate"] != sqlstate::QUERY_CANCELED).then_some(reply)
    })
}

/// Waits until five logins exist: the one pooled login that was used, and the four that the broker creates in advance.
#[track_caller]
pub fn wait_for_spare_logins(fixture: &BrokerFixture) {
    fixture.wait_for_sql_result("SELECT count(*) FROM counterfoil.leases", "5");
}

/// Returns the log file of broker `a`, followed by all broker receipts.
pub fn read_log_and_receipts(fixture: &BrokerFixture) -> String {
    format!("{}{}", fixture.read_file("a.log"), json!(fixture.query_receipts(&[])))
}
