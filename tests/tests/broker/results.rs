//! Types of results and parameters, limits on time and size, and error classification.

use counterfoil_tests::broker::BrokerFixture;
use serde_json::{Value, json};

use crate::support::{
    COUNT_SLEEPING_SESSIONS, assert_contains, assert_sqlstate, assert_status_and_cause, run_uncancellable_statement,
    sqlstate,
};

#[test]
fn results_and_parameters_keep_their_types() {
    let fixture = BrokerFixture::start();
    fixture.run_sql(
        "CREATE TYPE mood AS ENUM ('so so');
         ALTER DATABASE postgres SET DateStyle = 'German';
         ALTER DATABASE postgres SET TimeZone = 'Etc/GMT-2';
         ALTER DATABASE postgres SET bytea_output = 'escape'",
    );
    let broker = fixture.start_broker("a");
    let cases = [
        ("12345678901234567890.1234567890", "numeric", json!("12345678901234567890.1234567890")),
        ("9223372036854775807", "int8", json!("9223372036854775807")),
        ("-7", "int4", json!(-7)),
        ("0.1::float8 + 0.2", "float8", json!(0.300_000_000_000_000_04)),
        ("'NaN'::float8", "float8", json!("NaN")),
        ("true", "bool", json!(true)),
        ("NULL::int", "int4", Value::Null),
        ("'NULL'", "text", json!("NULL")),
        ("'2027-01-02 03:04:05.678901Z'::timestamptz", "timestamptz", json!("2027-01-02T05:04:05.678901+02:00")),
        ("'2027-01-02 03:04'::timestamp", "timestamp", json!("2027-01-02T03:04:00")),
        ("'-infinity'::timestamp", "timestamp", json!("-infinity")),
        ("'2027-01-02'::date", "date", json!("2027-01-02")),
        ("'90 minutes'::interval", "interval", json!("PT1H30M")),
        (r"'\x00ff'::bytea", "bytea", json!(r"\x00ff")),
        ("E'{\"a\":\\n[1, null]}'::json", "json", json!({"a": [1, null]})),
        ("ARRAY[[1, NULL], [3, 4]]", "int4[]", json!([[1, null], [3, 4]])),
        (r#"ARRAY['a,b', 'NULL', NULL, '', '"\{é']"#, "text[]", json!(["a,b", "NULL", null, "", "\"\\{é"])),
        ("ARRAY['{\"a\": 1}'::jsonb]", "jsonb[]", json!([{"a": 1}])),
        ("'{}'::int8[]", "int8[]", json!([])),
        ("'[0:1]={1,2}'::int[]", "int4[]", json!("[0:1]={1,2}")),
        ("ARRAY['so so'::mood]", "mood[]", json!(["so so"])),
        ("int4range(1, 5)", "int4range", json!("[1,5)")),
    ];
    let expressions = cases.each_ref().map(|(expression, ..)| *expression);
    let reply = broker.run_sql("read", &format!("SELECT {}", expressions.join(", ")));
    for (column_index, (expression, expected_type, expected_value)) in cases.into_iter().enumerate() {
        assert_eq!(reply["columns"][column_index]["type"], expected_type, "{expression}");
        assert_eq!(reply["rows"][0][column_index], expected_value, "{expression}");
    }

    let params = r#"[1, 9007199254740993, 0.10000000000000000001, true, null,
        {"n": 9007199254740993}, ["a\"", null], [1], "\\x01"]"#;
    let statement = "SELECT $1, $2, $3, $4, $5::int, $6, $7::text[], $8, $9";
    let json_output = broker
        .run_cli(&["sql", "shop/read", statement, "--params", params, "--types", ",,,,,,,JSONB,bytea", "--json"])
        .expect_success();
    let expected_rows = concat!(
        r#"[[1,"9007199254740993","0.10000000000000000001",true,null,"#,
        r#"{"n": 9007199254740993},["a\"",null],[1],"\\x01"]]"#
    );
    assert_contains(&json_output, expected_rows);

    let table = broker.run_cli(&["sql", "shop/read", "SELECT $1 AS text, NULL AS other", "\x1b[2J"]).expect_success();
    assert_eq!(table, "text       other\n\\u001b[2J  NULL\n");
}

#[test]
fn statement_over_its_time_or_size_limit_is_rolled_back() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let reply = broker.run_sql("quick", "INSERT INTO orders SELECT 1 FROM pg_sleep(600)");
    // Under load the broker's own timeout can expire before PostgreSQL's cancellation arrives.
    if reply["status"] == "refused" {
        assert_status_and_cause(&reply, "refused", "500ms");
    } else {
        assert_sqlstate(&reply, sqlstate::QUERY_CANCELED);
    }

    let endless_loop = "DO $$ BEGIN INSERT INTO orders VALUES (1); SET client_connection_check_interval = 0;
        LOOP BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP; END $$";
    assert_status_and_cause(&run_uncancellable_statement(&broker, endless_loop), "refused", "500ms");
    fixture.wait_for_sql_result(COUNT_SLEEPING_SESSIONS, "0");

    for expression in ["repeat('x', 50000000)", "generate_series(1, 1000)"] {
        let statement =
            format!("WITH added AS (INSERT INTO orders VALUES (1) RETURNING id) SELECT {expression} FROM added");
        assert_status_and_cause(&broker.run_sql("small", &statement), "refused", "1.0 KiB");
    }
    assert_eq!(broker.query_scalar("small", "SELECT count(*) FROM orders"), "0");
}

#[test]
fn errors_are_classified_by_sqlstate_not_by_message() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let cases = [
        (sqlstate::INSUFFICIENT_PRIVILEGE, "keine Berechtigung", 5),
        (sqlstate::SERIALIZATION_FAILURE, "Serialisierungsfehler", 4),
        (sqlstate::RAISE_EXCEPTION, "permission denied", 2),
    ];
    for (sqlstate, message, expected_exit_code) in cases {
        let statement = format!("DO $$ BEGIN RAISE '{message}' USING ERRCODE = '{sqlstate}'; END $$");
        let output = broker.run_cli(&["sql", "shop/write", &statement]);
        output.assert_exit_code(expected_exit_code).assert_output_contains(sqlstate);
    }

    drop(broker);
    fixture.run_sql(
        "CREATE OR REPLACE FUNCTION counterfoil.version() RETURNS int LANGUAGE plpgsql
         AS $$ BEGIN RAISE 'Funktion existiert nicht' USING ERRCODE = 'undefined_function'; END $$",
    );
    assert_contains(&fixture.expect_start_error("a"), "not installed");
}
