//! The broker's four acceptance criteria, with the agent in a real sandbox.

use std::{env, fs, path::PathBuf, process::Stdio};

use counterfoil_testkit::Sandbox;
use counterfoil_tests::{
    broker::{BrokerFixture, BrokerProcess, expect_str},
    process::{BINARY_PATH, CommandOutput, build_cli_command},
    wait_for,
};
use serde_json::json;

use crate::support::assert_contains;

#[test]
fn sandboxed_agent_reaches_the_database_only_through_the_broker() {
    let fixture = BrokerFixture::start();
    let broker = fixture.start_broker("a");
    let home = fixture.path("home");
    fs::create_dir(&home).unwrap();
    let sandbox =
        Sandbox { binary_path: BINARY_PATH.clone(), socket: broker.socket.clone(), home, postgres_socket: None };

    assert_approved_statement_runs_once(&fixture, &sandbox);
    assert_sandbox_contains_no_secret(&fixture, &sandbox);
    assert_direct_access_fails(&fixture, &broker, &sandbox);
}

/// Checks that a ticket runs only the approved request, only once, and that the approval prompt is logged.
fn assert_approved_statement_runs_once(fixture: &BrokerFixture, sandbox: &Sandbox) {
    let hold_command = "counterfoil sql shop/refunds 'INSERT INTO orders VALUES ($1)' 1042 --hold > ticket";
    let mut agent_process = sandbox.build_command(hold_command).stderr(Stdio::null()).spawn().unwrap();
    let evaluation = wait_for("the approval request", || fixture.query_receipts(&["outcome=waiting"]).pop());
    let request = &evaluation["request"];
    let displayed_prompt = fixture.respond_to_approval("approve", request).assert_exit_code(0).stderr;
    assert!(agent_process.wait().unwrap().success());

    let altered_output =
        sandbox.run_shell("sed 's/\"1042\"/\"9999\"/' ticket | counterfoil sql --ticket -", "").unwrap();
    assert_eq!(altered_output.exit_code, 5, "{altered_output:?}");
    assert_contains(&altered_output.stderr, "other_request");
    let run_ticket = || sandbox.run_shell("counterfoil sql --ticket ticket", "").unwrap();
    assert_eq!(run_ticket().exit_code, 0);
    let replay_output = run_ticket();
    assert_eq!(replay_output.exit_code, 5, "{replay_output:?}");
    assert_contains(&replay_output.stderr, "spent");
    assert_eq!(fixture.run_sql("SELECT id FROM orders"), "1042");
    assert_eq!(fixture.wait_for_step(request, "approval")["shown"], displayed_prompt);
}

fn assert_sandbox_contains_no_secret(fixture: &BrokerFixture, sandbox: &Sandbox) {
    let dump_command = "cat /proc/[0-9]*/environ; find /home/agent /run /tmp -xdev -type f -exec cat {} +";
    let dump = sandbox.run_shell(dump_command, "").unwrap().stdout;
    // Control: the dump includes the environment and the ticket file.
    assert_contains(&dump, "COUNTERFOIL_SOCKET");
    assert_contains(&dump, "capability");

    let password = fixture.read_file("shop.password");
    let token = &fixture.first_replica().token;
    for secret in [password.trim(), token, "counterfoil_provisioner", "PGHOST", "postgres://", "PRIVATE+KEY"] {
        assert!(!dump.contains(secret), "the agent can read {secret}");
    }
}

/// Checks that the agent can neither connect to PostgreSQL nor read the broker's secrets. Each probe is logged.
fn assert_direct_access_fails(fixture: &BrokerFixture, broker: &BrokerProcess, isolated_sandbox: &Sandbox) {
    let run_probe = |sandbox: &Sandbox, command: &str, input: &str, expected_exit_code: i32, expected_text: &str| {
        let output = sandbox.run_shell(command, input).unwrap();
        assert_eq!(output.exit_code, expected_exit_code, "{output:?}");
        assert_contains(&format!("{}{}", output.stdout, output.stderr), expected_text);
        let id = fixture.first_replica().append_receipt(&json!(output));
        let logged = fixture.first_replica().get_json(&format!("/v1/receipts/{id}"));
        assert_eq!(logged["receipt"]["stderr"], output.stderr);
    };
    let port = fixture.postgres.port;
    let socket_directory = fixture.postgres.directory();
    let postgres_socket = Some(socket_directory.join(format!(".s.PGSQL.{port}")));
    let connected_sandbox = Sandbox { postgres_socket, ..isolated_sandbox.clone() };
    let password = fixture.read_file("shop.password");

    let hosts = [("127.0.0.1", "Connection refused"), (socket_directory.to_str().unwrap(), "No such file")];
    for (host, connection_error) in hosts {
        let psql_command =
            format!("psql -Xwt -h {host} -p {port} -U counterfoil_provisioner postgres -c 'SELECT 6 * 7'");
        run_probe(isolated_sandbox, &psql_command, "", 2, connection_error);
        run_probe(&connected_sandbox, &psql_command, "", 2, "no password supplied");
        // Control: with a route and the password, the same command succeeds.
        run_probe(&connected_sandbox, &format!("PGPASSWORD=$(cat) {psql_command}"), &password, 0, "42");
    }

    let broker_environment = PathBuf::from(format!("/proc/{}/environ", broker.pid()));
    for secret_path in [&fixture.path("shop.password"), &fixture.shard.request_key_file, &broker_environment] {
        assert!(secret_path.exists(), "{} is missing outside the sandbox", secret_path.display());
        run_probe(&connected_sandbox, &format!("cat {}", secret_path.display()), "", 1, "No such file");
    }
}

#[test]
fn demo_checks_all_four_criteria_and_logs_each_probe_verbatim() {
    let mut command = build_cli_command();
    command.env("PATH", env::var_os("PATH").unwrap()).args(["demo", "postgres", "--json"]);
    let report = CommandOutput::capture(&mut command).assert_exit_code(0).parse_json();
    assert_contains(expect_str(&report["shown"]), "$2, numeric:\n  | 42.00");

    let probes = report["probes"].as_array().unwrap();
    let attempts: Vec<_> = probes.iter().map(|probe| &probe["receipt"]["attempt"]).collect();
    let exit_codes: Vec<_> = attempts.iter().map(|attempt| attempt["exit"].as_i64().unwrap()).collect();
    assert_eq!(exit_codes, [2, 2, 1, 1, 2, 2, 0, 0]);
    assert_contains(expect_str(&attempts[4]["stderr"]), "fe_sendauth: no password supplied");
}
