//! `lease`, `mcp` and `proxy`, and the arguments that they share with `sql`. They need only a broker's socket.

use std::{
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitStatus,
    str::FromStr,
    time::Duration,
};

use counterfoil_broker::{
    Error,
    connection::Connection,
    mcp,
    name::validate_name,
    protocol::{Call, LeasedCredentials},
    proxy,
    request::LeaseAction,
};
use counterfoil_verify::duration::parse_duration;
use tempfile::NamedTempFile;
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

use super::{
    reply::{build_reply_error, print_progress},
    support::block_on,
};
use crate::{
    error::{CliError, CliResult, Context, ExitKind},
    output,
    settings::Settings,
};

/// A shell reports a process that signal N has ended with the exit code 128 + N.
const SIGNAL_EXIT_CODE_BASE: i32 = 128;

#[derive(clap::Args)]
pub struct SocketArgs {
    /// The broker's socket for this agent
    #[arg(long, value_name = "PATH", env = "COUNTERFOIL_SOCKET")]
    pub socket: PathBuf,
}

#[derive(clap::Args)]
pub struct LeaseArgs {
    #[command(flatten)]
    broker: SocketArgs,
    /// The scope that the login will have
    #[arg(value_name = "DATABASE/SCOPE")]
    target: Target,
    /// How long the login lasts, unless the command ends first
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse_duration)]
    ttl: Duration,
    /// The reason for the request, which an approver sees
    #[arg(long)]
    reason: Option<String>,
    /// The command, which gets the login in PGUSER, PGPASSWORD and so on
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct ProxyArgs {
    #[command(flatten)]
    broker: SocketArgs,
    /// The server's name in the broker's rules [default: its program's]
    #[arg(long)]
    name: Option<String>,
    /// The MCP server's command
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// A `DATABASE/SCOPE` argument.
#[derive(Clone)]
pub struct Target {
    pub database: String,
    pub scope: String,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(argument: &str) -> Result<Self, Self::Err> {
        let (database, scope) =
            argument.split_once('/').ok_or("write DATABASE/SCOPE; `counterfoil sql --scopes` lists them")?;
        Ok(Self { database: database.into(), scope: scope.into() })
    }
}

/// Runs the command with a leased login, and exits with its status.
pub fn run_lease(settings: &Settings, args: LeaseArgs) -> CliResult {
    exit_with_status(block_on(run_with_lease(settings, args))??)
}

/// Serves MCP on standard input and output.
pub fn run_mcp(args: SocketArgs) -> CliResult {
    Ok(block_on(mcp::serve_stdio(args.socket))??)
}

/// Runs the MCP server behind the proxy, and exits with its status.
pub fn run_proxy(ProxyArgs { broker, name, command }: ProxyArgs) -> CliResult {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let program_name = Path::new(&command[0]).file_name().unwrap_or_default();
    let server_name = name.unwrap_or_else(|| program_name.to_string_lossy().into());
    validate_name(&server_name).map_err(|error| CliError::from_source(ExitKind::Usage, error).context("--name"))?;
    exit_with_status(block_on(proxy::run_proxy(broker.socket, server_name, build_command(&command)))??)
}

async fn run_with_lease(settings: &Settings, args: LeaseArgs) -> CliResult<ExitStatus> {
    let Target { database, scope } = args.target;
    let call = Call::Lease { lease: LeaseAction { database, scope, seconds: args.ttl.as_secs() }, reason: args.reason };
    // The lease lasts as long as this connection.
    let mut connection = Connection::connect(&args.broker.socket).await.map_err(Error::from)?;
    let reply = connection.send_call(&call, print_progress).await;
    let credentials = reply.login.as_ref().ok_or_else(|| build_reply_error(&reply))?;
    if !settings.json {
        output::print_note(reply.message.as_deref().unwrap_or_default());
    }
    let mut command = build_command(&args.command);
    let ca_file = NamedTempFile::new()?;
    set_libpq_environment(&mut command, credentials, ca_file.path())?;
    // Ctrl-C must not end this process, because the command may only cancel a query and continue.
    let _interrupt_handler = signal(SignalKind::interrupt())?;
    let status = command.status().await.context(args.command[0].display());
    connection.release_lease().await;
    status
}

/// Passes `credentials` in libpq's environment variables. Any root certificates are written to `ca_path`.
fn set_libpq_environment(command: &mut Command, credentials: &LeasedCredentials, ca_path: &Path) -> CliResult {
    command.env("PGHOST", &credentials.host).env("PGPORT", credentials.port.to_string());
    command.env("PGDATABASE", &credentials.dbname);
    command.env("PGUSER", &credentials.user).env("PGPASSWORD", &*credentials.password);
    if credentials.tls {
        command.env("PGSSLMODE", "verify-full");
    }
    if let Some(ca_pem) = &credentials.ca {
        std::fs::write(ca_path, ca_pem).context(ca_path.display())?;
        command.env("PGSSLROOTCERT", ca_path);
    }
    Ok(())
}

/// `command_line` is a required argument, so it is not empty.
fn build_command(command_line: &[OsString]) -> Command {
    let mut command = Command::new(&command_line[0]);
    command.args(&command_line[1..]);
    command
}

fn exit_with_status(status: ExitStatus) -> ! {
    let signal_exit_code = status.signal().map(|signal| SIGNAL_EXIT_CODE_BASE + signal);
    std::process::exit(status.code().or(signal_exit_code).unwrap_or(1))
}
