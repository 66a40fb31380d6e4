//! The database, shard and configuration files that a broker needs.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use counterfoil_testkit::TempPostgres;
use serde_json::Value;

use super::process::BrokerProcess;
use crate::{
    child::{ChildGuard, open_log_file},
    process::{CommandOutput, ReplicaProcess, build_cli_command},
    shard::ShardFixture,
    wait_for, wait_until,
};

/// The tables and roles of the database `shop`.
const SCHEMA_SQL: &str = "
    CREATE TABLE orders (id bigint, note text);
    CREATE TABLE secrets (secret text);
    CREATE ROLE shop_read; GRANT SELECT ON orders TO shop_read;
    CREATE ROLE shop_write; GRANT SELECT, INSERT, UPDATE, DELETE ON orders TO shop_write;
    CREATE SCHEMA work; GRANT ALL ON SCHEMA work TO shop_write;";

const SCOPES_TOML: &str = r#"
[scopes.shop]
read = {role = "shop_read", description = "The orders"}
write = {role = "shop_write", writes = true}
own = {role = "shop_write", writes = true, own_role = true}
refunds = {role = "shop_write", writes = true}
loose = {role = "shop_write"}
quick = {role = "shop_write", writes = true, timeout = "500ms"}
small = {role = "shop_write", writes = true, max_result = "1KiB"}
"#;

const RULES_TOML: &str = r#"rules = [
    {action = "Deny", sql = "*", verbs = ["Truncate"]},
    {action = "ask", sql = "shop/refunds"},
    {action = "allow", sql = "*", agent = "agent-?"},
    {action = "allow", lease = "shop/write"},
    {action = "allow", tool = "notes/read*"},
    {action = "ask", tool = "notes/write"},
]"#;

/// A shard, a database named `shop`, the rules in `rules.toml`, the approver's key in `alice.key`, and the
/// configuration of the broker `a`.
///
/// No broker runs until [`Self::start_broker`] is called, so that a test can change these files first.
pub struct BrokerFixture {
    pub postgres: TempPostgres,
    pub shard: ShardFixture,
}

impl BrokerFixture {
    /// Starts one replica, and a PostgreSQL server that does not sync.
    pub fn start() -> Self {
        Self::start_with(1, &["fsync=off"])
    }

    /// Starts `replica_count` replicas and a PostgreSQL server concurrently.
    pub fn start_with(replica_count: usize, postgres_settings: &[&str]) -> Self {
        std::thread::scope(|scope| {
            let postgres_thread = scope.spawn(|| TempPostgres::start(postgres_settings));
            let shard = ShardFixture::start(replica_count);
            let start_result = postgres_thread.join().expect("the thread that starts PostgreSQL does not panic");
            Self::from_parts(shard, start_result.expect("start PostgreSQL, which scripts/test installs"))
        })
    }

    /// Writes the broker's files, creates the schema, and runs the SQL that `broker install` prints.
    pub fn from_parts(shard: ShardFixture, postgres: TempPostgres) -> Self {
        let fixture = Self { postgres, shard };
        let approver_key = fixture.run_cli(&["keygen", "alice.key"]).expect_success();
        let rules = format!("version = 1\napprovers = ['{}']\n{RULES_TOML}\n{SCOPES_TOML}", approver_key.trim());
        fixture.write_file("rules.toml", &rules);
        fixture.write_config("a", fixture.postgres.port, "");
        fixture.run_sql(SCHEMA_SQL);
        let install_sql = fixture.run_cli(&["broker", "install", "shop", "--config", "a.toml"]).expect_success();
        fixture.run_sql(&install_sql);
        fixture
    }

    pub fn first_replica(&self) -> &ReplicaProcess {
        &self.shard.cluster[0]
    }

    /// The path of `name` in the cluster's temporary directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.shard.cluster.path(name)
    }

    /// Writes the file `name` in the cluster's temporary directory.
    pub fn write_file(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap_or_else(|error| panic!("cannot write {name}: {error}"));
    }

    /// Reads the file `name` in the cluster's temporary directory.
    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("cannot read {name}: {error}"))
    }

    /// Replaces the first occurrence of `old_text` in the file `name`. Panics if there is none.
    pub fn replace_in_file(&self, name: &str, old_text: &str, new_text: &str) {
        let text = self.read_file(name);
        assert!(text.contains(old_text), "{name} does not contain {old_text:?}");
        self.write_file(name, &text.replacen(old_text, new_text, 1));
    }

    /// Writes `NAME.toml` for a broker whose database is at `port`, with `extra_toml` after the database's settings.
    pub fn write_config(&self, name: &str, port: u16, extra_toml: &str) {
        let agents = format!("agents = {{agent-7 = '{name}.sock', stranger = '{name}-stranger.sock'}}");
        let database =
            format!("host = '127.0.0.1'\nport = {port}\ndbname = 'postgres'\npassword_file = 'shop.password'");
        let config = format!("version = 1\nname = '{name}'\n{agents}\n[databases.shop]\n{database}\n{extra_toml}\n");
        self.write_file(&format!("{name}.toml"), &config);
    }

    /// Runs an operator's or approver's command against the first replica.
    pub fn run_cli(&self, args: &[&str]) -> CommandOutput {
        self.first_replica().run_cli(args)
    }

    /// Runs `script` as the superuser, and returns psql's output.
    #[track_caller]
    pub fn run_sql(&self, script: &str) -> String {
        self.postgres.run_sql(script).unwrap_or_else(|error| panic!("the superuser's SQL failed: {error}"))
    }

    /// Runs `query` as the superuser until its output is `expected`.
    #[track_caller]
    pub fn wait_for_sql_result(&self, query: &str, expected: &str) {
        wait_until(&format!("{query} to return {expected:?}"), || self.run_sql(query) == expected);
    }

    /// Returns the number of rows in the table `orders`, as psql prints it.
    pub fn count_orders(&self) -> String {
        self.run_sql("SELECT count(*) FROM orders")
    }

    /// Returns `ROLES|LEASES|SESSIONS`: the numbers of leased roles, lease rows and non-superuser sessions.
    ///
    /// Sessions are matched by role OID, because the session of a dropped role has no user name. OID 10 is the
    /// superuser.
    pub fn count_leased_resources(&self) -> String {
        self.run_sql(
            "SELECT (SELECT count(*) FROM pg_roles WHERE rolname ~ '^counterfoil_[0-9a-f]{24}$'),
                (SELECT count(*) FROM counterfoil.leases),
                (SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND usesysid <> 10)",
        )
    }

    /// Starts the broker that `NAME.toml` configures, connected to the first replica.
    pub fn start_broker(&self, name: &str) -> BrokerProcess {
        self.start_broker_with_url(name, &self.first_replica().url)
    }

    /// Starts the broker that `NAME.toml` configures, connected to the log and the shard at `url`.
    pub fn start_broker_with_url(&self, name: &str, url: &str) -> BrokerProcess {
        let log_file = open_log_file(&self.path(&format!("{name}.log")));
        let mut child = ChildGuard::spawn(self.build_serve_command(name, url).stdout(Stdio::piped()).stderr(log_file));
        let first_line = child.read_first_line();
        let startup_report: Value = serde_json::from_str(&first_line).unwrap_or_default();
        assert!(startup_report.get("agents").is_some(), "broker {name} did not start: {first_line:?}");
        BrokerProcess::new(self.path(&format!("{name}.sock")), child)
    }

    /// Returns the error message with which the broker `name` refuses to start. If it starts, kills it and panics.
    pub fn expect_start_error(&self, name: &str) -> String {
        let mut command = self.build_serve_command(name, &self.first_replica().url);
        let mut child = ChildGuard::spawn(command.stdout(Stdio::piped()));
        let first_line = child.read_first_line();
        let startup_report: Value = serde_json::from_str(&first_line).unwrap_or_default();
        let message = startup_report["error"]["message"].as_str();
        message.unwrap_or_else(|| panic!("broker {name} reported no start error: {first_line:?}")).into()
    }

    /// Returns the `broker serve` command for `NAME.toml` and the replica at `url`.
    pub fn build_serve_command(&self, name: &str, url: &str) -> Command {
        let mut command = build_cli_command();
        command.env("COUNTERFOIL_TOKEN", &self.first_replica().token).args(["broker", "serve", "--json", "--url", url]);
        command.arg("--policy").arg(&self.shard.cluster.policy_file).arg("--key").arg(&self.shard.request_key_file);
        command.arg("--config").arg(self.path(&format!("{name}.toml")));
        command
    }

    /// Returns the broker receipts that match `conditions`, oldest first. Each has its id in an added `id` field.
    pub fn query_receipts(&self, conditions: &[&str]) -> Vec<Value> {
        let parse_receipt = |line: &str| {
            let mut result: Value = serde_json::from_str(line).expect("a query result is JSON");
            let mut receipt = result["receipt"].take();
            receipt["id"] = result["id"].take();
            receipt
        };
        let output = self.run_cli(&[&["query", "type=counterfoil.broker/v1"], conditions].concat());
        output.stdout.lines().map(parse_receipt).collect()
    }

    /// Waits until the request `request_id` has a receipt for `step`, and returns the newest one.
    #[track_caller]
    pub fn wait_for_step(&self, request_id: &Value, step: &str) -> Value {
        let request_condition = format!("request={}", expect_str(request_id));
        let step_condition = format!("step={step}");
        wait_for(&format!("the {step} receipt of request {request_id}"), || {
            self.query_receipts(&[&request_condition, &step_condition]).pop()
        })
    }

    /// Runs `approvals approve` or `approvals reject`, as `subcommand` says, with the approver's key.
    pub fn respond_to_approval(&self, subcommand: &str, request_id: &Value) -> CommandOutput {
        self.run_cli(&["approvals", subcommand, expect_str(request_id), "--yes", "--key", "alice.key"])
    }
}

/// Returns `value` as a string. Panics if it has another type.
#[track_caller]
pub fn expect_str(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}
