//! Sealed logins: a fixed login whose password is split into shares.

use counterfoil_tests::{
    broker::{BrokerFixture, expect_str},
    process::CommandOutput,
};
use counterfoil_verify::text::{decode_base64, encode_base64};
use serde_json::{Value, json};

use crate::support::{
    COUNT_SLEEPING_SESSIONS, INSERT_ORDER, assert_contains, assert_status, assert_status_and_cause,
    read_log_and_receipts, run_uncancellable_statement,
};

const PASSWORD: &str = "correct hörse battery";
/// Part of the caveat that must accompany every use of a sealed login.
const CAVEAT: &str = "at rest only";
/// The command that a reply must name while the database is sealed.
const UNSEAL_ADVICE: &str = "counterfoil broker unseal";

/// Starts a fixture whose database has only the sealed login `legacy`. Any two of alice, bob and carol can unseal it.
fn start_sealed_fixture() -> BrokerFixture {
    let fixture = BrokerFixture::start();
    fixture.run_sql(&format!(
        "DROP SCHEMA counterfoil CASCADE; CREATE ROLE legacy LOGIN PASSWORD '{PASSWORD}' IN ROLE shop_write"
    ));
    fixture.replace_in_file("a.toml", "password_file = 'shop.password'", "user = 'legacy'\nsealed = true");
    let scopes = "scopes.shop = {write = {writes = true}, quick = {writes = true, timeout = '500ms'}}";
    fixture.write_file("rules.toml", &format!("version = 1\nrules = [{{action = 'allow', sql = '*'}}]\n{scopes}"));
    let mut command = fixture.first_replica().build_command();
    command.args(["broker", "seal", "shop", "alice", "bob", "carol"]);
    CommandOutput::capture_with_input(&mut command, format!("{PASSWORD}\r\n").as_bytes())
        .assert_exit_code(0)
        .assert_output_contains(CAVEAT);
    fixture
}

/// Runs `broker unseal` with the file `shop.{share_name}.share`.
fn submit_share(fixture: &BrokerFixture, share_name: &str) -> CommandOutput {
    fixture.run_cli(&["broker", "unseal", &format!("shop.{share_name}.share"), "--config", "a.toml"])
}

#[test]
fn unsealing_needs_a_threshold_of_distinct_holders_and_a_restart_reseals() {
    let fixture = start_sealed_fixture();
    let broker = fixture.start_broker("a");
    for _ in 0..2 {
        submit_share(&fixture, "alice").assert_exit_code(0).assert_output_contains("1 more");
    }
    assert_status_and_cause(&broker.run_sql("write", INSERT_ORDER), "not_run", UNSEAL_ADVICE);

    // An agent's socket does not accept shares.
    let share_text = fixture.read_file("shop.bob.share");
    let share: Value = serde_json::from_str(&share_text).unwrap();
    assert_status_and_cause(&broker.call_and_wait(&share), "invalid", "unknown variant");

    fixture.write_file("shop.renamed.share", &share_text.replace(r#""holder": "bob""#, r#""holder": "carol""#));
    submit_share(&fixture, "renamed").assert_exit_code(2).assert_output_contains(r#""carol""#);

    let encoded_share = expect_str(&share["share"]);
    let mut corrupt_bytes = decode_base64(encoded_share).unwrap();
    *corrupt_bytes.last_mut().unwrap() ^= 1;
    fixture.write_file("shop.corrupt.share", &share_text.replace(encoded_share, &encode_base64(corrupt_bytes)));
    submit_share(&fixture, "corrupt").assert_exit_code(5).assert_output_contains("shares for shop");

    // The failed recovery discarded alice's share.
    submit_share(&fixture, "carol").assert_exit_code(0).assert_output_contains("1 more");
    submit_share(&fixture, "bob").assert_exit_code(0).assert_output_contains("unsealed").assert_output_contains(CAVEAT);
    let reply = broker.run_sql("write", INSERT_ORDER);
    assert_status(&reply, "committed");
    assert_contains(expect_str(&fixture.wait_for_step(&reply["request"], "dispatched")["caveat"]), CAVEAT);
    assert_eq!(fixture.query_receipts(&["step=unsealed"])[0]["shareholders"], json!(["bob", "carol"]));
    assert!(!read_log_and_receipts(&fixture).contains("battery"), "the password was logged");

    let ticket = broker.run_cli(&["sql", "shop/write", INSERT_ORDER, "--hold"]).expect_success();
    fixture.write_file("ticket", &ticket);
    drop(broker);
    let broker = fixture.start_broker("a");
    let run_ticket = || broker.run_cli(&["sql", "--ticket", fixture.path("ticket").to_str().unwrap()]);
    run_ticket().assert_exit_code(4).assert_output_contains(UNSEAL_ADVICE);
    for holder in ["alice", "carol"] {
        submit_share(&fixture, holder).expect_success();
    }
    run_ticket().assert_exit_code(0).assert_output_contains("committed");
}

#[test]
fn statement_cannot_alter_a_sealed_login_or_exceed_its_timeout() {
    let fixture = start_sealed_fixture();
    let broker = fixture.start_broker("a");
    let read_password_verifier = || fixture.run_sql("SELECT rolpassword FROM pg_authid WHERE rolname = 'legacy'");
    let initial_verifier = read_password_verifier();
    for holder in ["alice", "bob"] {
        submit_share(&fixture, holder).expect_success();
    }

    let alter_directly = "DO $$ BEGIN ALTER ROLE legacy PASSWORD 'mine'; END $$";
    assert_status_and_cause(&broker.run_sql("write", alter_directly), "refused", "changed a role");
    let alter_in_twice_deferred_trigger = "DO $$ BEGIN CREATE TEMP TABLE events (n int);
        CREATE FUNCTION pg_temp.on_commit() RETURNS trigger LANGUAGE plpgsql AS $f$ BEGIN
          IF new.n = 1 THEN SET CONSTRAINTS ALL DEFERRED; INSERT INTO events VALUES (2);
          ELSE ALTER ROLE legacy PASSWORD 'mine'; END IF; RETURN NULL; END $f$;
        CREATE CONSTRAINT TRIGGER on_commit AFTER INSERT ON events INITIALLY DEFERRED
          FOR EACH ROW EXECUTE FUNCTION pg_temp.on_commit();
        INSERT INTO events VALUES (1); END $$";
    assert_status_and_cause(&broker.run_sql("write", alter_in_twice_deferred_trigger), "refused", "trigger");
    // PostgreSQL would evaluate a WITH HOLD cursor during the commit, if it were still open.
    let alter_in_held_cursor = "DO $$ BEGIN
        CREATE FUNCTION pg_temp.set_password() RETURNS void LANGUAGE sql AS $f$ ALTER ROLE legacy PASSWORD 'mine' $f$;
        EXECUTE 'DECLARE held CURSOR WITH HOLD FOR SELECT pg_temp.set_password()'; END $$";
    assert_status(&broker.run_sql("write", alter_in_held_cursor), "committed");
    assert_eq!(read_password_verifier(), initial_verifier);

    let endless_loop = "DO $$ BEGIN SET client_connection_check_interval = 0;
        LOOP BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP; END $$";
    assert_status_and_cause(&run_uncancellable_statement(&broker, endless_loop), "refused", "500ms");
    fixture.wait_for_sql_result(COUNT_SLEEPING_SESSIONS, "0");
}
