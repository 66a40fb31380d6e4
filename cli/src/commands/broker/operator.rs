//! `broker`: installing, serving, sealing and unsealing.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use counterfoil_broker::{
    Broker, Error,
    config::{Config, parse_password},
    connection::call_broker,
    postgres::build_install_script,
    record::SEALED_CAVEAT,
    shares::{Share, split_password},
};
use counterfoil_client::Client;
use counterfoil_verify::{Hash, broker::Status};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use serde_json::json;
use zeroize::Zeroizing;

use super::{
    reply::build_reply_error,
    support::{block_on, load_config, read_file},
    trail::print_trail,
};
use crate::{
    error::{CliError, CliResult},
    files, output,
    runtime::{create_server_runtime, listen_for_shutdown},
    settings::Settings,
};

/// The open-file limit that `serve` asks for.
const MAX_OPEN_FILES: u64 = 1 << 16;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the SQL that prepares a database, for a superuser to run. It creates the password file if that is missing
    Install {
        /// The database's name in the broker's configuration
        database: String,
        #[command(flatten)]
        config_args: ConfigArgs,
    },
    /// Serve the agents' sockets
    Serve(ConfigArgs),
    /// Split the password of a login that cannot be leased into shares. It is asked for, or read from standard input
    Seal(SealArgs),
    /// Give a running broker one share
    Unseal {
        /// A file from `broker seal`
        share: PathBuf,
        #[command(flatten)]
        config_args: ConfigArgs,
    },
    /// Show every receipt of a request, and its status
    Trail {
        /// The request's digest, or the id of any of its receipts
        id: Hash,
    },
}

#[derive(clap::Args)]
pub struct ConfigArgs {
    /// The broker's configuration
    #[arg(long, value_name = "FILE", default_value = "broker.toml", env = "COUNTERFOIL_BROKER")]
    config: PathBuf,
}

#[derive(clap::Args)]
pub struct SealArgs {
    /// The database's name in the broker's configuration
    database: String,
    /// The people who will hold a share each, written to DATABASE.HOLDER.share
    #[arg(required = true, num_args = 2..)]
    holders: Vec<String>,
    /// How many shares unseal the database
    #[arg(long, default_value_t = 2)]
    threshold: u8,
}

/// What `serve` reports once the broker is ready.
struct ReadyReport {
    name: String,
    agent_sockets: BTreeMap<String, PathBuf>,
    sealed_databases: Vec<String>,
}

pub fn run(settings: &Settings, command: Command) -> CliResult {
    match command {
        Command::Install { database, config_args } => {
            let script = prepare_install_script(settings, &load_config(&config_args.config)?, &database)?;
            if settings.json { output::print_json(&json!({"script": script})) } else { output::write_bytes(script) }
        }
        Command::Serve(args) => serve_broker(settings, load_config(&args.config)?),
        Command::Seal(args) => seal_password(settings, &args),
        Command::Unseal { share, config_args } => submit_share(settings, &load_config(&config_args.config)?, &share),
        Command::Trail { id } => print_trail(settings, id),
    }
}

/// Returns the install script for `database_name`, after creating its password file if that is missing.
pub fn prepare_install_script(settings: &Settings, config: &Config, database_name: &str) -> CliResult<String> {
    let database = config.get_database(database_name).map_err(Error::from)?;
    let rules = config.load_rules(&read_file).map_err(Error::from)?;
    let Some(path) = &database.password_file else {
        return Err(CliError::usage(format!("database {database_name} is sealed, and needs nothing installed")));
    };
    if !path.exists() {
        files::create_secret_file(path, &Zeroizing::new(format!("{}\n", Hash(rand::random()))))?;
        settings.print_progress(format_args!("Wrote a new password for {} to {}", database.user, path.display()));
    }
    let password = database.read_password(&read_file).map_err(Error::from)?.unwrap_or_default();
    Ok(build_install_script(database, &password, rules.iter_scope_roles(database_name)))
}

/// Runs a broker until SIGTERM or SIGINT.
fn serve_broker(settings: &Settings, config: Config) -> CliResult {
    tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).log_internal_errors(false).init();
    // This prevents a core dump, and stops other processes of the same user from reading the memory or environment.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(io::Error::from)?;
    let _ = rlimit::increase_nofile_limit(MAX_OPEN_FILES);
    let key = settings.load_request_key()?;
    let client = create_verifying_client(settings)?;
    let report = ReadyReport::from_config(&config);
    create_server_runtime()?.block_on(async {
        let shutdown_signal = listen_for_shutdown()?;
        let broker = Broker::start(config, &read_file, &client, key).await?;
        // The broker is stopped even if printing fails, so that it drops its roles.
        let print_result = report.print(settings);
        if print_result.is_ok() {
            shutdown_signal.await;
        }
        broker.stop().await;
        print_result
    })
}

/// Returns an async client with the pinned policy, which is required.
fn create_verifying_client(settings: &Settings) -> CliResult<Client> {
    let builder = settings.create_client_builder()?;
    let policy = settings.load_policy_for_client(&builder.clone().build_blocking()?)?.ok_or_else(|| {
        CliError::usage("give the trust policy with --policy FILE, so that capabilities can be checked")
    })?;
    Ok(builder.policy(policy).build()?)
}

impl ReadyReport {
    fn from_config(config: &Config) -> Self {
        Self {
            name: config.name.clone(),
            agent_sockets: config.agent_sockets.clone(),
            sealed_databases: config.iter_sealed_databases().map(Into::into).collect(),
        }
    }

    fn print(&self, settings: &Settings) -> CliResult {
        let Self { name, agent_sockets, sealed_databases } = self;
        if settings.json {
            return output::print_json(&json!({"name": name, "agents": agent_sockets, "sealed": sealed_databases}));
        }
        output::print_line(format_args!("{name} is ready"))?;
        for (agent, path) in agent_sockets {
            output::print_note(format_args!("  {agent}: {}", path.display()));
        }
        for database in sealed_databases {
            output::print_note(format_args!("  {database} waits for `counterfoil broker unseal`"));
        }
        Ok(())
    }
}

/// Writes one share file for each holder to the current directory.
fn seal_password(settings: &Settings, SealArgs { database, holders, threshold }: &SealArgs) -> CliResult {
    let password = parse_password(&read_password_input()?);
    let shares = split_password(database, &password, holders, *threshold).map_err(Error::from)?;
    let paths: Vec<_> = holders.iter().map(|holder| PathBuf::from(format!("{database}.{holder}.share"))).collect();
    // Every path is checked before any is written, so that shares of two splits are never mixed.
    if let Some(path) = paths.iter().find(|path| path.exists()) {
        return Err(CliError::usage(format!("{} already exists; move the earlier shares away", path.display())));
    }
    for (path, share) in paths.iter().zip(shares) {
        let json = Zeroizing::new(serde_json::to_string_pretty(&share)? + "\n");
        files::create_secret_file(path, &json)?;
    }
    if settings.json {
        return output::print_json(&json!({"shares": paths, "threshold": threshold, "caveat": SEALED_CAVEAT}));
    }
    output::print_note(format_args!(
        "Give each file to its holder and delete it here. Any {threshold} unseal it. {SEALED_CAVEAT}"
    ));
    paths.iter().try_for_each(|path| output::print_line(path.display()))
}

/// Prompts for the password on a terminal, and otherwise reads standard input.
fn read_password_input() -> CliResult<Zeroizing<String>> {
    if !io::stdin().is_terminal() {
        return Ok(files::read_text(Path::new("-"))?.into());
    }
    let prompt = dialoguer::Password::new().with_prompt("Password").with_confirmation("Again", "The passwords differ");
    Ok(prompt.interact().map_err(CliError::usage)?.into())
}

/// Sends the share in the file at `path` to the running broker.
fn submit_share(settings: &Settings, config: &Config, path: &Path) -> CliResult {
    let json = Zeroizing::new(files::read_text(path)?);
    // The parser's error is discarded, because it could quote the share.
    let share: Share = serde_json::from_str(&json).map_err(|_| {
        CliError::usage(format!("{} is not a version 1 share from `counterfoil broker seal`", path.display()))
    })?;
    let reply = block_on(call_broker(&config.unseal_socket, &share, |_| {}))?;
    if !matches!(reply.status, Status::Ok | Status::Waiting) {
        return Err(build_reply_error(&reply));
    }
    if settings.json { output::print_json(&reply) } else { output::print_line(reply.message.unwrap_or_default()) }
}
