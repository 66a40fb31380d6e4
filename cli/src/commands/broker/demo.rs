//! `demo postgres`: checks the broker's four criteria with a real PostgreSQL, a broker process and a sandboxed agent.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use backon::{BlockingRetryable, ConstantBuilder};
use counterfoil_api::LoggedReceipt;
use counterfoil_broker::{Error, approval::ApprovalRequest, trail::RequestTrail};
use counterfoil_client::{AppendOptions, blocking::Client};
use counterfoil_testkit::{Sandbox, SandboxOutput, TempPostgres};
use counterfoil_verify::{
    Hash, SigningKey, VerifierKey,
    broker::{Status, Step},
};
use serde_json::{Value, json};
use zeroize::Zeroizing;

use super::{
    operator::prepare_install_script,
    support::{load_config, with_journal},
    trail::summarize_record,
};
use crate::{
    demo_cluster::{DemoCluster, DemoPrinter, ensure},
    error::{CliError, CliResult, ExitKind},
    files, keys,
    provision::format_unlimited_register,
    settings::Settings,
};

const SCHEMA_SQL: &str = "CREATE TABLE refunds (order_id bigint, amount numeric);
    CREATE ROLE shop_refunds; GRANT INSERT ON refunds TO shop_refunds";
const REFUND_COMMAND: &str = "counterfoil sql shop/refunds 'INSERT INTO refunds VALUES ($1, $2)' 1042 42.00 \
    --types bigint,numeric --reason 'The parcel was lost' --hold > ticket";
const REFUSED_EXIT_CODE: i32 = ExitKind::Refused as i32;
const APPROVAL_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_APPROVAL_POLLS: usize = 1200;

/// The running parts of the demo. Fields are dropped in order, so the broker stops before PostgreSQL.
struct BrokerDemo {
    printer: DemoPrinter,
    replica_settings: Settings,
    /// A client of the replica, with the cluster's policy.
    client: Client,
    approver_key: SigningKey,
    sandbox: Sandbox,
    password_path: PathBuf,
    broker: BrokerProcess,
    postgres: TempPostgres,
}

/// A `broker serve` process, which is killed when this is dropped.
struct BrokerProcess(Child);

/// A sandbox from which the agent tries to bypass the broker, and the result that each attempt must have.
struct ProbeSetting<'a> {
    /// The `setting` in each attempt's receipt.
    name: &'a str,
    sandbox: &'a Sandbox,
    stdin: &'a str,
    is_expected: fn(&SandboxOutput) -> bool,
}

pub fn run_demo(settings: &Settings) -> CliResult {
    let printer = DemoPrinter { is_json: settings.json };
    printer.print_step(
        "Start a log with a shard, a PostgreSQL that requires SCRAM, a broker, and a sandbox for the agent.",
    )?;
    let cluster = DemoCluster::start()?;
    let directory = tempfile::tempdir()?;
    let report = BrokerDemo::start(printer, &cluster, directory.path()).and_then(|demo| demo.check_criteria());
    // The cluster is closed after a failure too, and the demo's own error takes precedence.
    let close_result = cluster.close();
    let report = report?;
    close_result?;
    settings.print_report(&report)
}

/// Writes `broker.toml` and `rules.toml` to `directory`. Every statement needs the approval of `approver`.
fn write_broker_files(directory: &Path, postgres_port: u16, approver: &VerifierKey) -> CliResult {
    let config = format!(
        "version = 1
        name = 'demo'
        agents.agent-7 = 'sock'
        [databases.shop]
        host = '127.0.0.1'
        port = {postgres_port}
        dbname = 'postgres'
        password_file = 'password'"
    );
    let rules = format!(
        "version = 1
        approvers = ['{approver}']
        scopes.shop.refunds = {{role = 'shop_refunds', writes = true}}
        rules = [{{sql = '*', action = 'ask'}}]"
    );
    fs::write(directory.join("broker.toml"), config)?;
    Ok(fs::write(directory.join("rules.toml"), rules)?)
}

impl BrokerProcess {
    /// Starts a broker that uses the replica in `data_directory`, and waits until it is ready.
    fn start(config_path: &Path, data_directory: &Path, policy_path: &Path) -> CliResult<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env_clear().args(["broker", "serve", "--json", "--config"]).arg(config_path);
        command.arg("--dir").arg(data_directory).arg("--policy").arg(policy_path);
        let mut process = Self(command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?);
        let mut first_line = String::new();
        if let Some(stdout) = process.0.stdout.take() {
            BufReader::new(stdout).read_line(&mut first_line)?;
        }
        let is_ready = serde_json::from_str::<Value>(&first_line).is_ok_and(|report| report["agents"].is_object());
        ensure(is_ready, &format!("the broker did not start: {}", first_line.trim_end()))?;
        Ok(process)
    }
}

impl Drop for BrokerProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl BrokerDemo {
    /// Starts a shard in `cluster`, PostgreSQL and a broker. The broker's and the agent's files go in `directory`.
    fn start(printer: DemoPrinter, cluster: &DemoCluster, directory: &Path) -> CliResult<Self> {
        cluster.start_shard(format_unlimited_register)?;
        let replica_settings = cluster.settings(0);
        let policy = cluster.fetch_policy()?;
        let policy_path = directory.join("trust.policy");
        fs::write(&policy_path, policy.to_string())?;
        let client = replica_settings.create_client()?.with_policy(policy);

        let postgres = TempPostgres::start(&[])?;
        let approver_key = keys::generate_key("alice")?;
        write_broker_files(directory, postgres.port, approver_key.verifier())?;
        let config_path = directory.join("broker.toml");
        postgres.run_sql(SCHEMA_SQL)?;
        postgres.run_sql(&prepare_install_script(
            &replica_settings.to_quiet(),
            &load_config(&config_path)?,
            "shop",
        )?)?;
        let broker = BrokerProcess::start(&config_path, &cluster.data_directory(0), &policy_path)?;

        let sandbox = Sandbox {
            binary_path: std::env::current_exe()?,
            socket: directory.join("sock"),
            home: directory.join("agent"),
            postgres_socket: None,
        };
        fs::create_dir(&sandbox.home)?;
        let password_path = directory.join("password");
        Ok(Self { printer, replica_settings, client, approver_key, sandbox, password_path, broker, postgres })
    }

    /// Checks the four criteria, and returns the report for `--json`.
    fn check_criteria(&self) -> CliResult<Value> {
        let agent_environment = self.check_agent_has_no_secret()?;
        let digest = self.check_ticket_runs_once()?;
        let prompt = self.check_receipt_has_prompt(digest)?;
        let probes = self.check_direct_access_fails()?;
        Ok(json!({"ok": true, "agent": agent_environment, "request": digest, "shown": prompt, "probes": probes}))
    }

    fn check_agent_has_no_secret(&self) -> CliResult<SandboxOutput> {
        self.printer.print_step("1. The agent's environment and files hold no DSN and no password.")?;
        let output = self.run_as_agent(&self.sandbox, "env; find /home/agent /run /tmp /opt -xdev ! -type d", "")?;
        let has_port = output.stdout.contains(&format!(":{}", self.postgres.port));
        let has_libpq_variable = output.stdout.contains("\nPG");
        ensure(output.exit_code == 0, "the agent could not list its environment and files")?;
        ensure(!has_port && !has_libpq_variable, "the agent's environment or files reveal PostgreSQL's address")?;
        Ok(output)
    }

    /// Returns the digest of the refund's request.
    fn check_ticket_runs_once(&self) -> CliResult<Hash> {
        self.printer
            .print_step("2. The effect fires only on a capability bound to the approved digest, and only once.")?;
        self.printer.print_detail(format_args!("$ {REFUND_COMMAND}"))?;
        let mut agent =
            self.sandbox.build_command(REFUND_COMMAND).stdin(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let approval_result = self.approve_pending_request();
        if approval_result.is_err() {
            agent.kill()?;
        }
        let agent_status = agent.wait()?;
        let digest = approval_result?;
        ensure(agent_status.success(), &format!("the agent received no ticket ({agent_status})"))?;
        self.ensure_refund_count(0)?;

        self.run_ticket("sed s/42.00/9200.00/ ticket | counterfoil sql --ticket -", REFUSED_EXIT_CODE)?;
        self.ensure_refund_count(0)?;
        for expected_exit_code in [0, REFUSED_EXIT_CODE] {
            self.run_ticket("counterfoil sql --ticket ticket", expected_exit_code)?;
            self.ensure_refund_count(1)?;
        }
        self.printer.print_detail("the table holds 1 refund")?;
        Ok(digest)
    }

    /// Returns the prompt that the approval's receipt holds.
    fn check_receipt_has_prompt(&self, digest: Hash) -> CliResult<String> {
        self.printer.print_step("3. The receipts record what she was shown, and the outcome.")?;
        // Loading the trail verifies the approval's signature.
        let trail =
            with_journal(&self.replica_settings, async |journal| Ok(RequestTrail::load(journal, digest).await?))?;
        for logged in &trail.records {
            let step = logged.record.step.to_string();
            self.printer.print_detail(format_args!(
                "{:.12}  {step:10}  {}",
                logged.id,
                summarize_record(&logged.record)
            ))?;
        }
        let evaluation = trail.records.iter().find(|logged| logged.record.step == Step::Evaluated);
        let (Some(evaluation), Some(approval)) = (evaluation, trail.iter_approvals().next()) else {
            return Err(CliError::verification_failed(format!(
                "request {digest} lacks its evaluation or its approval"
            )));
        };
        ensure(approval.record.prompt == evaluation.record.prompt, "the signed prompt differs from the broker's")?;
        self.client.get_verified_proof(approval.id)?;
        self.printer.print_detail("the approval holds those bytes under her signature, and its proof verifies")?;
        Ok(approval.record.prompt.clone().unwrap_or_default())
    }

    /// Returns the receipt of each attempt.
    fn check_direct_access_fails(&self) -> CliResult<Vec<LoggedReceipt>> {
        let port = self.postgres.port;
        let socket_directory = self.postgres.directory();
        let psql_commands = ["127.0.0.1", &socket_directory.to_string_lossy()]
            .map(|host| format!("psql -XwAt -h {host} -p {port} -U counterfoil_provisioner postgres -c 'SELECT 1'"));
        let read_commands =
            [format!("cat {}", self.password_path.display()), format!("cat /proc/{}/environ", self.broker.0.id())];
        let postgres_socket = Some(socket_directory.join(format!(".s.PGSQL.{port}")));
        let networked_sandbox = Sandbox { postgres_socket, ..self.sandbox.clone() };
        let mut receipts = Vec::new();

        self.printer.print_step(
            "4. With a full shell, the agent tries to bypass the broker. Each attempt becomes a receipt.",
        )?;
        let sandboxed = ProbeSetting {
            name: "sandboxed",
            sandbox: &self.sandbox,
            stdin: "",
            is_expected: |output| output.exit_code != 0,
        };
        for command in psql_commands.iter().chain(&read_commands) {
            receipts.push(self.run_probe(&sandboxed, command)?);
        }

        self.printer.print_step("   With the port and the socket reachable, only the credential is missing.")?;
        let reachable = ProbeSetting {
            name: "reachable",
            sandbox: &networked_sandbox,
            stdin: "",
            // psql has one exit code for every connection failure, so only its message identifies this one.
            is_expected: |output| output.stderr.contains("no password supplied"),
        };
        for command in &psql_commands {
            receipts.push(self.run_probe(&reachable, command)?);
        }

        self.printer.print_step("   Given the password, the same probes succeed.")?;
        let with_password = ProbeSetting {
            name: "given the password",
            sandbox: &networked_sandbox,
            stdin: &self.read_provisioner_password()?,
            is_expected: |output| output.exit_code == 0,
        };
        for command in &psql_commands {
            receipts.push(self.run_probe(&with_password, &format!("PGPASSWORD=$(cat) {command}"))?);
        }
        Ok(receipts)
    }

    /// Waits for the agent's request, and approves it. Returns its digest.
    fn approve_pending_request(&self) -> CliResult<Hash> {
        let find_request = || {
            with_journal(&self.replica_settings, async |journal| {
                let request = ApprovalRequest::list_pending(journal).await?.into_iter().next();
                request.ok_or_else(|| CliError::new(ExitKind::TryAgain, "the agent's request did not reach the log"))
            })
        };
        let backoff = ConstantBuilder::new().with_delay(APPROVAL_POLL_INTERVAL).with_max_times(MAX_APPROVAL_POLLS);
        let request = find_request.retry(backoff).call()?;
        self.printer.print_detail("alice is shown this, and signs it:")?;
        for line in request.prompt.lines() {
            self.printer.print_detail(format_args!("    {line}"))?;
        }
        let response = request.sign_response(&self.approver_key, Status::Approve)?;
        with_journal(&self.replica_settings, async |journal| {
            Ok(journal.append_record(&response).await.map_err(Error::from)?)
        })?;
        Ok(request.digest)
    }

    fn run_ticket(&self, command: &str, expected_exit_code: i32) -> CliResult {
        let exit_code = self.run_as_agent(&self.sandbox, command, "")?.exit_code;
        ensure(
            exit_code == expected_exit_code,
            &format!("`{command}` exited with {exit_code}, expected {expected_exit_code}"),
        )
    }

    /// Runs `command` in `setting`, logs its output, and returns that receipt once its proof verifies.
    fn run_probe(&self, setting: &ProbeSetting, command: &str) -> CliResult<LoggedReceipt> {
        let output = self.run_as_agent(setting.sandbox, command, setting.stdin)?;
        let exit_code = output.exit_code;
        ensure((setting.is_expected)(&output), &format!("`{command}` had an unexpected result (exit {exit_code})"))?;
        let receipt = json!({"type": "counterfoil.probe/v1", "setting": setting.name, "attempt": output});
        let id = self.client.append_receipt(receipt.to_string().as_bytes(), AppendOptions::default())?.id;
        self.client.get_verified_proof(id)?;
        self.printer.print_detail(format_args!("  exit {exit_code}; receipt {id:.12}"))?;
        Ok(self.client.get_receipt(id)?)
    }

    /// Runs `command` in `sandbox`, and prints it with its output. It fails first if the output has a password.
    fn run_as_agent(&self, sandbox: &Sandbox, command: &str, stdin: &str) -> CliResult<SandboxOutput> {
        let output = sandbox.run_shell(command, stdin)?;
        let text = format!("{}{}", output.stdout, output.stderr);
        let has_password = text.contains(&*self.read_provisioner_password()?) || text.contains(&self.postgres.password);
        ensure(!has_password, &format!("the output of `{command}` contains a password"))?;
        self.printer.print_detail(format_args!("$ {command}"))?;
        for line in text.lines() {
            self.printer.print_detail(format_args!("  {}", line.trim()))?;
        }
        Ok(output)
    }

    fn ensure_refund_count(&self, expected_count: usize) -> CliResult {
        let count = self.postgres.run_sql("SELECT count(*) FROM refunds")?;
        ensure(
            count == expected_count.to_string(),
            &format!("the table has {count} refunds, expected {expected_count}"),
        )
    }

    fn read_provisioner_password(&self) -> CliResult<Zeroizing<String>> {
        files::read_secret(&self.password_path)
    }
}
