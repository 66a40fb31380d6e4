//! The creation, rotation, leasing and removal of login roles.

use std::{
    process::{Command, Stdio},
    thread,
};

use counterfoil_tests::{
    broker::{AgentConnection, BrokerFixture, BrokerProcess, crash_loop, expect_str},
    process::CommandOutput,
    wait_until,
};
use serde_json::json;

use crate::support::{
    COUNT_SLEEPING_SESSIONS, INSERT_ORDER, assert_contains, assert_status, assert_status_and_cause,
    read_log_and_receipts, sqlstate,
};

/// A login that is leased to an agent. Closing `connection` ends the lease.
struct Lease {
    connection: AgentConnection,
    user: String,
    password: String,
}

/// Leases a login of the scope `write`.
fn acquire_lease(broker: &BrokerProcess, ttl_seconds: u64) -> Lease {
    let call = json!({"lease": {"lease": {"database": "shop", "scope": "write", "seconds": ttl_seconds}}});
    let mut connection = broker.send_call(&call);
    assert_status(&connection.read_reply(), "allowed");
    let login = connection.read_reply()["login"].take();
    Lease { connection, user: expect_str(&login["user"]).into(), password: expect_str(&login["password"]).into() }
}

fn build_psql_command(fixture: &BrokerFixture, user: &str, password: &str) -> Command {
    let mut command = fixture.postgres.build_psql_command();
    command.env("PGUSER", user).env("PGPASSWORD", password).env("PGDATABASE", "postgres");
    command
}

fn query_session_user(broker: &BrokerProcess, scope: &str) -> String {
    expect_str(&broker.query_scalar(scope, "SELECT session_user")).into()
}

#[track_caller]
fn wait_until_role_dropped(fixture: &BrokerFixture, role: &str) {
    fixture.wait_for_sql_result(&format!("SELECT count(*) FROM pg_roles WHERE rolname = '{role}'"), "0");
}

#[test]
fn each_own_role_statement_gets_a_distinct_role_under_concurrency() {
    let fixture = BrokerFixture::start();
    fixture.replace_in_file("rules.toml", "own_role = true", "own_role = true, timeout = '10m'");
    let broker = fixture.start_broker("a");
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for _ in 0..8 {
                    assert_status(&broker.run_sql("own", "INSERT INTO orders VALUES (1, session_user)"), "committed");
                }
            });
        }
    });
    assert_eq!(fixture.run_sql("SELECT count(DISTINCT note) FROM orders"), "64");
    // The leases last ten minutes, so this passes only if each role is dropped after its statement.
    fixture.wait_for_sql_result("SELECT count(*) FROM pg_roles JOIN orders ON note = rolname", "0");
    let expiry_query =
        "SELECT rolvaliduntil BETWEEN now() AND now() + '10m 15s' FROM pg_roles WHERE rolname = session_user";
    assert_eq!(broker.query_scalar("own", expiry_query), true);

    assert_status(&broker.run_sql("write", "CREATE TABLE work.shared ()"), "committed");
    assert_status(&broker.run_sql("own", "DROP TABLE work.shared"), "committed");

    // After RESET ROLE, a login has only the privileges of PUBLIC.
    fixture.run_sql("GRANT ALL ON SCHEMA work TO PUBLIC");
    let create_as_login = "DO $$ BEGIN RESET ROLE;
        CREATE TABLE work.owned AS SELECT session_user; GRANT SELECT ON work.owned TO shop_read;
        ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO shop_read; END $$";
    assert_status(&broker.run_sql("own", create_as_login), "committed");
    wait_until_role_dropped(&fixture, &fixture.run_sql("TABLE work.owned"));
    assert_eq!(fixture.run_sql("SELECT tableowner FROM pg_tables WHERE tablename = 'owned'"), "shop_write");

    broker.stop();
    wait_until("all roles, leases and sessions to be removed", || fixture.count_leased_resources() == "0|0|0");
}

#[test]
fn pooled_logins_rotate() {
    let fixture = BrokerFixture::start();
    fixture.write_config("a", fixture.postgres.port, "rotate = '300ms'\npool_size = 1");
    let broker = fixture.start_broker("a");
    let first_user = query_session_user(&broker, "read");
    wait_until("the pooled login to change", || query_session_user(&broker, "read") != first_user);
    wait_until_role_dropped(&fixture, &first_user);
}

#[test]
fn leased_login_has_a_caveat_and_its_sessions_end_with_it_even_after_set_role() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let psql_path = fixture.postgres.psql_path();
    let psql_program = psql_path.to_str().unwrap();
    broker
        .run_cli(&["lease", "shop/write", "--", psql_program, "-XAt", "-c", INSERT_ORDER, "-c", "TABLE secrets"])
        .assert_exit_code(1)
        .assert_output_contains("Weaker mode")
        .assert_output_contains("INSERT 0 1")
        .assert_output_contains("permission denied");
    let dispatch = fixture.query_receipts(&["sink=handed_out"]).remove(0);
    assert_contains(expect_str(&dispatch["caveat"]), "not bound to one request");
    assert_eq!(fixture.wait_for_step(&dispatch["request"], "outcome")["outcome"], "ended");

    broker.run_cli(&["lease", "shop/read", "--", "true"]).assert_exit_code(5).assert_output_contains("no rule");
    broker
        .run_cli(&["lease", "shop/write", "--ttl", "11m", "--", "true"])
        .assert_exit_code(5)
        .assert_output_contains("1s to 10m");
    let mut short_lease = acquire_lease(&broker, 1);
    assert_status_and_cause(&short_lease.connection.read_final_reply(), "ended", "expired");

    let Lease { connection: _connection, user, password } = acquire_lease(&broker, 600);
    let script = "BEGIN; ALTER ROLE CURRENT_USER PASSWORD 'mine'; SET ROLE shop_write; SELECT pg_sleep(600)";
    let mut command = build_psql_command(&fixture, &user, &password);
    let mut psql_process = command.args(["-c", script]).stderr(Stdio::null()).spawn().unwrap();
    fixture.wait_for_sql_result(COUNT_SLEEPING_SESSIONS, "1");
    fixture.run_sql(&format!("UPDATE counterfoil.leases SET expires = now() WHERE role = '{user}'"));
    wait_until("psql to exit", || psql_process.try_wait().unwrap().is_some());
    wait_until_role_dropped(&fixture, &user);
}

#[test]
fn undroppable_role_loses_its_privileges_and_a_missing_role_counts_as_dropped() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let Lease { connection: undroppable_connection, user: undroppable_user, password } = acquire_lease(&broker, 600);
    let Lease { connection: missing_connection, user: missing_user, .. } = acquire_lease(&broker, 600);
    // A role cannot be dropped while it owns an object in another database.
    let mut command = build_psql_command(&fixture, &undroppable_user, &password);
    CommandOutput::capture(command.args(["-d", "template1", "-c", "SELECT lo_create(4242)"])).expect_success();
    fixture.run_sql(&format!("DROP ROLE {missing_user}"));
    drop(undroppable_connection);
    drop(missing_connection);

    fixture.wait_for_sql_result(&format!("SELECT count(*) FROM counterfoil.leases WHERE role = '{missing_user}'"), "0");
    let privileges_query = format!(
        "SELECT rolcanlogin, pg_has_role(oid, 'shop_write', 'MEMBER') FROM pg_roles
         WHERE rolname = '{undroppable_user}'"
    );
    fixture.wait_for_sql_result(&privileges_query, "f|f");
    let expected_warning = format!("cannot drop {undroppable_user}");
    wait_until("a warning in the broker's log", || fixture.read_file("a.log").contains(&expected_warning));

    fixture.run_sql("\\c template1\nSELECT lo_unlink(4242)");
    wait_until_role_dropped(&fixture, &undroppable_user);
}

#[test]
fn broker_drops_its_own_and_expired_roles_but_not_those_of_a_live_broker() {
    let fixture = BrokerFixture::start();
    fixture.write_config("b", fixture.postgres.port, "");
    let broker_a = fixture.start_broker("a");
    let broker_b = fixture.start_broker("b");
    let user_of_a = query_session_user(&broker_a, "write");
    let user_of_b = query_session_user(&broker_b, "write");
    assert_contains(&fixture.expect_start_error("b"), "already serving");

    drop(broker_a);
    let restarted_a = fixture.start_broker("a");
    assert_eq!(fixture.run_sql(&format!("SELECT to_regrole('{user_of_a}')")), "");
    assert_eq!(query_session_user(&broker_b, "write"), user_of_b);

    let orphaned_user = query_session_user(&restarted_a, "write");
    drop(restarted_a);
    fixture.run_sql("UPDATE counterfoil.leases SET expires = now() WHERE broker = 'a'");
    wait_until_role_dropped(&fixture, &orphaned_user);
    assert_eq!(query_session_user(&broker_b, "write"), user_of_b);
}

#[test]
fn random_kills_leak_no_role_or_session_and_the_log_matches_the_table() {
    let kill_count = crash_loop::run_crash_loop(&BrokerFixture::start(), 150, 15);
    assert!(kill_count >= 2, "the broker was killed {kill_count} times");
}

#[test]
fn provisioner_cannot_escalate_privileges_and_no_password_is_logged() {
    let fixture = BrokerFixture::start_with(1, &["fsync=off", "log_statement=all"]);
    let broker = fixture.start_broker("a");
    let password_file_text = fixture.read_file("shop.password");
    let provisioner_password = password_file_text.trim();
    let run_as_provisioner = |statement: &str| {
        let mut command = build_psql_command(&fixture, "counterfoil_provisioner", provisioner_password);
        CommandOutput::capture(command.args(["-v", "VERBOSITY=verbose", "-c", statement]))
    };
    let login = format!("counterfoil_{}", "0".repeat(24));
    // Any valid SCRAM verifier will do. OID 10 is the bootstrap superuser.
    let verifier = fixture.run_sql("SELECT rolpassword FROM pg_authid WHERE oid = 10");
    run_as_provisioner(&format!("SELECT counterfoil.create_login('{login}', '{verifier}', 'x', 600)")).expect_success();

    fixture.run_sql("GRANT pg_read_server_files TO shop_read; CREATE ROLE unlisted");
    let attempts = [
        "CREATE ROLE another",
        "GRANT pg_execute_server_program TO CURRENT_USER",
        "TABLE orders",
        "INSERT INTO counterfoil.scopes VALUES ('unlisted')",
        "UPDATE counterfoil.leases SET role = 'postgres'",
        "SELECT counterfoil.end_sessions(10)",
        &format!("SELECT counterfoil.create_login('admin', '{verifier}', 'x', 60)"),
        &format!("SELECT counterfoil.grant_scope('{login}', 'unlisted', 60, true)"),
        &format!("SELECT counterfoil.grant_scope('{login}', 'shop_read', 60, true)"),
        "SELECT counterfoil.grant_scope(session_user, 'shop_write', 60, true)",
        &format!("SELECT counterfoil.grant_scope('{login}', 'shop_write', 60, true) FROM generate_series(1, 2)"),
    ];
    for statement in attempts {
        run_as_provisioner(statement).assert_exit_code(1).assert_output_contains(sqlstate::INSUFFICIENT_PRIVILEGE);
    }
    // These functions ignore a role that has no lease.
    run_as_provisioner("SELECT counterfoil.disable_login('postgres'), counterfoil.drop_login('unlisted')")
        .expect_success();
    assert_eq!(fixture.run_sql("SELECT to_regrole('unlisted')"), "unlisted");

    let lease = acquire_lease(&broker, 600);
    let logs = fixture.postgres.read_log() + &read_log_and_receipts(&fixture);
    assert!(logs.contains("SCRAM-SHA-256$1:"), "the logs do not include the creation of logins");
    assert!(logs.contains(&lease.user), "the logs do not name {}", lease.user);
    assert!(!logs.contains(&lease.password), "the leased password was logged");
    assert!(!logs.contains(provisioner_password), "the provisioner's password was logged");
}
