//! Configuration files, TLS to PostgreSQL, and rules that the owners sign.

use std::{env, fs};

use counterfoil_tests::{broker::BrokerFixture, process::CommandOutput, wait_until};

use crate::support::{assert_contains, assert_status, assert_status_and_cause};

#[test]
fn tls_to_postgres_is_verified() {
    let fixture = BrokerFixture::start();
    let server_identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let other_identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    fixture.write_file("server.pem", &server_identity.cert.pem());
    fixture.write_file("other.pem", &other_identity.cert.pem());
    let expect_start_error_with = |tls_settings: &str| {
        fixture.write_config("a", fixture.postgres.port, tls_settings);
        fixture.expect_start_error("a")
    };
    assert_contains(&expect_start_error_with("ca = 'server.pem'"), "ssl = on");

    fixture.postgres.add_file("data/server.crt", &server_identity.cert.pem()).unwrap();
    fixture.postgres.add_file("data/server.key", &server_identity.signing_key.serialize_pem()).unwrap();
    fixture.run_sql("ALTER SYSTEM SET ssl = on; SELECT pg_reload_conf()");
    fixture.wait_for_sql_result("SHOW ssl", "on");
    for tls_settings in ["ca = 'other.pem'", "tls = true"] {
        assert_contains(&expect_start_error_with(tls_settings), "cannot trust PostgreSQL");
    }

    fixture.write_config("a", fixture.postgres.port, "ca = 'server.pem'");
    let broker = fixture.start_broker("a");
    for scope in ["read", "own"] {
        assert_eq!(broker.query_scalar(scope, "SELECT 1"), 1);
    }
    let broker_tls_query = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
        WHERE application_name = 'counterfoil'";
    assert_eq!(fixture.run_sql(broker_tls_query), "t");

    let session_tls_query = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let mut lease_command = broker.build_command();
    lease_command.env("PATH", env::var_os("PATH").unwrap());
    lease_command.args(["lease", "shop/write", "--", "psql", "-XAtc", session_tls_query]);
    assert_eq!(CommandOutput::capture(&mut lease_command).expect_success(), "t\n");

    drop(broker);
    fixture.replace_in_file("a.toml", "127.0.0.1", "localhost");
    assert_contains(&fixture.expect_start_error("a"), r#"not valid for name "localhost""#);
}

#[test]
fn configuration_errors_name_their_cause_and_windows_encoded_files_are_read() {
    let fixture = BrokerFixture::start();
    let invalid_edits = [
        ("a.toml", "version = 1", "version = 2", "version 2"),
        ("a.toml", "dbname", "password = 'hunter2'\ndbname", "line 7: unknown field `password`"),
        ("a.toml", "password_file", "#", "password_file or sealed"),
        ("a.toml", "shop.password", "absent", "`counterfoil broker install`"),
        ("a.toml", "shop.password", "alice.key.pub", "as counterfoil_provisioner"),
        ("rules.toml", "shop/refunds", "shop/refund", "rule 2: it matches no scope"),
        ("rules.toml", "Truncate", "Truncate Table", "rule 1: each of verbs"),
        ("rules.toml", r#"verbs = ["Truncate"]"#, r#"statements = ["TRUNCATE orders"]"#, "rule 1: a later rule"),
        ("rules.toml", "notes/write", "notes/write ", "rule 6: its agent or tool"),
        ("rules.toml", "approvers", "#", "no approvers"),
        ("rules.toml", "500ms", "2 days", "at most an hour"),
        ("rules.toml", r#"role = "shop_read", "#, "", "shop/read has no role"),
        ("rules.toml", "shop_read", "pg_monitor", "not listed as a scope"),
    ];
    for (file_name, original, replacement, expected_cause) in invalid_edits {
        let valid_text = fixture.read_file(file_name);
        fixture.replace_in_file(file_name, original, replacement);
        let message = fixture.expect_start_error("a");
        assert_contains(&message, expected_cause);
        assert!(!message.contains("hunter2"), "the error reveals the password: {message}");
        fixture.write_file(file_name, &valid_text);
    }
    fixture.run_sql("ALTER ROLE counterfoil_provisioner CREATEROLE");
    assert_contains(&fixture.expect_start_error("a"), "create roles");
    fixture.run_sql("ALTER ROLE counterfoil_provisioner NOCREATEROLE");

    // A deny rule matches the agent's name case-insensitively.
    fixture.replace_in_file("rules.toml", r#"action = "Deny", "#, r#"action = "Deny", agent = "Agent-7", "#);
    assert_status(&fixture.start_broker("a").run_sql("write", "TRUNCATE orders"), "denied");

    fixture.write_file("shop.password", &format!("\n{} \n", fixture.read_file("shop.password")));
    for file_name in ["a.toml", "rules.toml", "shop.password"] {
        let windows_text = format!("\u{feff}{}", fixture.read_file(file_name).replace('\n', "\r\n"));
        let utf16_bytes: Vec<_> = windows_text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        fs::write(fixture.path(file_name), utf16_bytes).unwrap();
    }
    // The install script is idempotent, and default privileges do not extend to its tables.
    fixture.run_sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO shop_write");
    let script = fixture.run_cli(&["broker", "install", "shop", "--config", "a.toml"]).expect_success();
    fixture.run_sql(&format!("DROP SCHEMA counterfoil CASCADE; {script}{script}"));
    let privilege_query = "SELECT has_table_privilege(oid, 'INSERT') FROM pg_class WHERE relname = 'scopes'";
    assert_eq!(fixture.start_broker("a").query_scalar("write", privilege_query), false);
}

#[test]
fn broker_refuses_rules_that_differ_from_the_signed_rules() {
    const MISMATCH_CAUSE: &str = "owners signed";
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let signed_rules = fixture.read_file("rules.toml") + "# As reviewed.\n";
    fixture.write_file("signed.toml", &signed_rules);
    fixture.shard.run_as_owners(0, &["signer", "policy", "broker", "signed.toml"]).expect_success();
    wait_until("the broker to detect the signed rules", || broker.run_sql("read", "SELECT 1")["status"] != "read");
    assert_status_and_cause(&broker.run_sql("read", "SELECT 1"), "refused", MISMATCH_CAUSE);

    drop(broker);
    assert_contains(&fixture.expect_start_error("a"), MISMATCH_CAUSE);
    fixture.write_file("rules.toml", &signed_rules.replace('\n', "\r\n"));
    assert_eq!(fixture.start_broker("a").query_scalar("read", "SELECT 1"), 1);
}
