//! Statements that try to exceed their scope, or to leave state for the next request.

use counterfoil_tests::broker::{BrokerFixture, expect_str};

use crate::support::{
    INSERT_ORDER, assert_sqlstate, assert_status, assert_status_and_cause, sqlstate, wait_for_spare_logins,
};

#[test]
fn statement_cannot_leave_its_transaction_or_role() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let denied_statements = [
        (&*format!("COMMIT; {INSERT_ORDER}"), "COMMIT"),
        ("-- a comment\r commit and chain", "COMMIT"),
        ("; COMMIT", "keyword"),
        ("PREPARE TRANSACTION 'later'", "PREPARE"),
        ("COPY orders FROM STDIN", "COPY"),
        ("RESET ROLE", "RESET"),
    ];
    let failing_statements = [
        (&*format!("{INSERT_ORDER}; {INSERT_ORDER}"), sqlstate::SYNTAX_ERROR),
        (&format!("DO $$ BEGIN {INSERT_ORDER}; COMMIT; END $$"), sqlstate::INVALID_TRANSACTION_TERMINATION),
    ];
    let unprivileged_statements = [
        "DO $$ BEGIN RESET ROLE; RESET SESSION AUTHORIZATION; PERFORM FROM secrets; END $$",
        "SELECT set_config('role', 'postgres', false)",
        "SELECT set_config('role', 'shop_read', false)",
        "SELECT set_config('session_authorization', 'counterfoil_provisioner', false)",
        "SELECT counterfoil.grant_scope(session_user, 'shop_read', 60, true)",
    ];
    // The same mechanisms, within the scope's privileges.
    let control_statements = [
        "DO $$ BEGIN RESET ROLE; RESET SESSION AUTHORIZATION; PERFORM FROM pg_class; END $$",
        "SELECT set_config('role', 'shop_write', false)",
        "SELECT set_config('session_authorization', session_user, false)",
    ];
    for scope in ["write", "own"] {
        for (statement, expected_cause) in denied_statements {
            assert_status_and_cause(&broker.run_sql(scope, statement), "denied", expected_cause);
        }
        for (statement, expected_sqlstate) in failing_statements {
            assert_sqlstate(&broker.run_sql(scope, statement), expected_sqlstate);
        }
        for statement in unprivileged_statements {
            assert_sqlstate(&broker.run_sql(scope, statement), sqlstate::INSUFFICIENT_PRIVILEGE);
        }
        for statement in control_statements {
            assert_status(&broker.run_sql(scope, statement), "committed");
        }
    }
    assert_eq!(fixture.count_orders(), "0");
}

/// The check that stops a write in a read-only scope.
#[derive(Clone, Copy)]
enum WriteGuard {
    /// PostgreSQL rejects the statement with this SQLSTATE.
    Postgres(&'static str),
    /// PostgreSQL performs the write. The broker detects it, and rolls the transaction back.
    Broker,
}

#[test]
fn read_only_scope_cannot_write_even_if_its_role_can() {
    const COUNT_WRITES: &str = "SELECT (SELECT count(*) FROM orders) + (SELECT count(*) FROM pg_largeobject_metadata)";
    const READ_ONLY_ERROR: WriteGuard = WriteGuard::Postgres(sqlstate::READ_ONLY_SQL_TRANSACTION);
    let fixture = BrokerFixture::start();
    fixture.run_sql(&format!(
        "CREATE FUNCTION add_order() RETURNS void SECURITY DEFINER LANGUAGE sql AS '{INSERT_ORDER}'"
    ));
    let broker = fixture.start_broker("a");

    // Before version 16, READ ONLY stops neither a reset of `transaction_read_only` nor a new large object.
    let is_before_version_16 = fixture.run_sql("SELECT current_setting('server_version_num')::int < 160000") == "t";
    let reset_guard =
        if is_before_version_16 { WriteGuard::Broker } else { WriteGuard::Postgres(sqlstate::FEATURE_NOT_SUPPORTED) };
    let large_object_guard = if is_before_version_16 { WriteGuard::Broker } else { READ_ONLY_ERROR };
    let reset_statement = "SELECT set_config('transaction_read_only', NULL, true), add_order()";
    let attempts = [
        (INSERT_ORDER, READ_ONLY_ERROR),
        (&format!("WITH added AS ({INSERT_ORDER} RETURNING id) TABLE added"), READ_ONLY_ERROR),
        ("SELECT add_order()", READ_ONLY_ERROR),
        (
            "SELECT set_config('transaction_read_only', 'off', true), add_order()",
            WriteGuard::Postgres(sqlstate::ACTIVE_SQL_TRANSACTION),
        ),
        (reset_statement, reset_guard),
        ("SELECT lo_from_bytea(0, 'content')", large_object_guard),
    ];
    // The role of `read` may only select. `loose` is read-only too, but has the role of `write`.
    for scope in ["read", "loose"] {
        for (statement, guard) in attempts {
            let reply = broker.run_sql(scope, statement);
            match guard {
                WriteGuard::Postgres(expected_sqlstate) => assert_sqlstate(&reply, expected_sqlstate),
                WriteGuard::Broker => assert_status_and_cause(&reply, "refused", "only reads"),
            }
        }
    }
    assert_eq!(fixture.run_sql(COUNT_WRITES), "0");

    // Control: in a scope that writes, each statement commits one write.
    for (expected_write_count, (statement, _)) in (1..).zip(attempts) {
        // From version 16, no transaction can reset `transaction_read_only`, so the control resets another setting.
        let control_statement = if statement == reset_statement && !is_before_version_16 {
            &statement.replace("transaction_read_only", "work_mem")
        } else {
            statement
        };
        assert_status(&broker.run_sql("write", control_statement), "committed");
        assert_eq!(fixture.run_sql(COUNT_WRITES), format!("{expected_write_count}"), "{control_statement}");
    }
}

#[test]
fn statement_cannot_alter_its_own_role() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let set_password = "ALTER ROLE CURRENT_USER PASSWORD 'mine'";
    let set_password_at_commit = format!(
        "DO $$ BEGIN CREATE TEMP TABLE events (n int);
         CREATE FUNCTION pg_temp.on_commit() RETURNS trigger LANGUAGE plpgsql
           AS $f$ BEGIN {set_password}; RETURN NULL; END $f$;
         CREATE CONSTRAINT TRIGGER on_commit AFTER INSERT ON events INITIALLY DEFERRED
           FOR EACH ROW EXECUTE FUNCTION pg_temp.on_commit();
         INSERT INTO events VALUES (1); END $$"
    );
    let attempts = [
        set_password,
        "ALTER ROLE CURRENT_USER SET search_path = work",
        &format!("DO $$ BEGIN {INSERT_ORDER}; BEGIN {set_password}; EXCEPTION WHEN OTHERS THEN NULL; END; END $$"),
        "DO $$ BEGIN RESET ROLE; ALTER ROLE SESSION_USER IN DATABASE postgres SET work_mem = '1GB'; END $$",
        "DO $$ BEGIN RESET ROLE; ALTER ROLE SESSION_USER PASSWORD 'mine'; END $$",
        &set_password_at_commit,
    ];
    for scope in ["write", "own"] {
        for statement in attempts {
            assert_status_and_cause(&broker.run_sql(scope, statement), "refused", "changed a role");
        }
    }
    assert_eq!(fixture.count_orders(), "0");
    assert_eq!(fixture.run_sql("SELECT count(*) FROM pg_db_role_setting"), "0");

    // The session's role has NOLOGIN and no password, so an undetected change would not allow a new login.
    let user = broker.query_scalar("write", "SELECT session_user");
    let login_query = format!("SELECT rolcanlogin, rolpassword FROM pg_authid WHERE rolname = '{}'", expect_str(&user));
    assert_eq!(fixture.run_sql(&login_query), "f|");

    drop(broker);
    fixture.run_sql("ALTER DATABASE postgres SET track_counts = off");
    let broker = fixture.start_broker("a");
    assert_status_and_cause(&broker.run_sql("write", set_password), "refused", "track_counts");
}

#[test]
fn pooled_login_keeps_no_session_state_and_causes_no_catalog_writes() {
    let fixture = BrokerFixture::start();
    fixture.write_config("a", fixture.postgres.port, "pool_size = 1");
    let broker = fixture.start_broker("a");
    let user = broker.query_scalar("write", "SELECT session_user");
    wait_for_spare_logins(&fixture);
    let role_versions_query = "SELECT string_agg(rolname || xmin, ' ' ORDER BY rolname) FROM pg_authid";
    let initial_role_versions = fixture.run_sql(role_versions_query);

    let create_session_state =
        "DO $$ BEGIN CREATE TEMP TABLE orders (id int); PERFORM pg_advisory_lock(1); LISTEN news;
        EXECUTE 'PREPARE saved AS SELECT 1'; SET search_path = work; SET app.user_id = 7; END $$";
    assert_status(&broker.run_sql("write", create_session_state), "committed");
    let session_state_query = "SELECT concat_ws('|', session_user, to_regclass('pg_temp.orders'),
        current_setting('search_path'), current_setting('app.user_id', true),
        (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'),
        (SELECT count(*) FROM pg_listening_channels()))";
    let expected_state = format!("{}|\"$user\", public||0|0|0", expect_str(&user));
    assert_eq!(broker.query_scalar("write", session_state_query), expected_state);

    assert_sqlstate(&broker.run_sql("write", "SELECT 1 / 0"), sqlstate::DIVISION_BY_ZERO);
    for _ in 0..20 {
        assert_status(&broker.run_sql("write", INSERT_ORDER), "committed");
    }
    assert_eq!(fixture.run_sql(role_versions_query), initial_role_versions);
}

#[test]
fn resetting_the_role_drops_its_grants_so_row_security_applies() {
    let fixture = BrokerFixture::start();
    fixture.run_sql(&format!(
        "{INSERT_ORDER}; ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
         CREATE POLICY hide ON orders USING (current_user <> 'shop_read')"
    ));
    let broker = fixture.start_broker("a");
    let read_as_role = |role: &str| {
        let statement =
            format!("SELECT set_config('role', '{role}', true), query_to_xml('TABLE orders', false, true, '')");
        broker.run_sql("read", &statement)
    };
    assert_sqlstate(&read_as_role("none"), sqlstate::INSUFFICIENT_PRIVILEGE);

    // Control: with the scope's role the statement runs, and the policy hides the row.
    let reply = read_as_role("shop_read");
    assert_status(&reply, "read");
    assert_eq!(reply["rows"][0][1], "");
}

#[test]
fn result_type_lookup_runs_no_agent_defined_operator() {
    let fixture = BrokerFixture::start();
    fixture.run_sql("CREATE TYPE mood AS ENUM ('calm'); GRANT USAGE ON SCHEMA work TO PUBLIC");
    let broker = fixture.start_broker("a");
    let create_operator = "DO $$ BEGIN
        CREATE FUNCTION work.override(name, text) RETURNS text LANGUAGE sql AS $f$ SELECT 'overridden' $f$;
        CREATE OPERATOR work.|| (FUNCTION = work.override, LEFTARG = name, RIGHTARG = text); END $$";
    assert_status(&broker.run_sql("own", create_operator), "committed");
    let reply = broker.run_sql("own", "SELECT '{calm}'::mood[], set_config('search_path', 'work', false)");
    assert_eq!(reply["columns"][0]["type"], "mood[]", "{reply}");
}

#[test]
fn role_change_in_a_failed_statement_is_not_attributed_to_the_next() {
    let fixture = BrokerFixture::start();
    fixture.write_config("a", fixture.postgres.port, "pool_size = 1");
    let broker = fixture.start_broker("a");
    let alter_role_and_fail = "DO $$ BEGIN ALTER ROLE CURRENT_USER PASSWORD 'mine'; RAISE 'failure'; END $$";
    for _ in 0..3 {
        assert_status(&broker.run_sql("write", INSERT_ORDER), "committed");
        assert_sqlstate(&broker.run_sql("write", alter_role_and_fail), sqlstate::RAISE_EXCEPTION);
    }
}
