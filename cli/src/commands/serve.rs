//! `serve`: running a replica.

mod shards;
mod storage;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use counterfoil_log::{ADMIN_TOKEN_FILE, Invitation, OWNER_KEY_FILE, POLICY_FILE, ReplicaOptions, StoreLimits};
use counterfoil_server::{CERTIFICATE_FILE, Config, Server, TlsMode};
use counterfoil_verify::duration::parse_duration;
use serde_json::json;
use tracing_subscriber::{filter::filter_fn, layer::SubscriberExt, util::SubscriberInitExt};
use url::Url;
use zeroize::Zeroizing;

use crate::{
    error::{CliError, CliResult},
    files, output,
    runtime::{create_server_runtime, listen_for_shutdown},
    settings::Settings,
};

const OPEN_FILE_LIMIT: u64 = 1 << 16;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on. Anything but loopback gets TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4680")]
    listen: SocketAddr,
    /// The URL at which peers reach this replica [default: from --listen]
    #[arg(long, value_name = "URL", value_parser = parse_http_url)]
    advertise: Option<String>,
    /// Join a cluster with this invite. It is ignored once the data directory has joined
    #[arg(long, value_name = "INVITE_FILE")]
    join: Option<PathBuf>,
    /// This replica's name, if it creates a cluster
    #[arg(long, default_value = "replica-1", conflicts_with = "join")]
    name: String,
    /// Use TLS on loopback too, with a generated certificate
    #[arg(long, group = "security")]
    tls: bool,
    /// Use this PEM certificate chain instead of a generated one
    #[arg(long, value_name = "FILE", group = "security", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve plain HTTP, because a proxy in front terminates TLS
    #[arg(long, group = "security")]
    behind_proxy: bool,
    /// Serve checkpoints and tiles without a token. They show writers and times, but no content
    #[arg(long)]
    public_feeds: bool,
    /// Witness the outside logs that this policy file lists
    #[arg(long, value_name = "FILE")]
    witness_logs: Option<PathBuf>,
    /// The maximum disk space for one other replica's feeds
    #[arg(long, value_name = "SIZE", default_value = "1TiB")]
    member_quota: ByteSize,
    /// The interval between checks of every segment
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    scrub_interval: Duration,
    /// Give up on damaged entries that no peer or backup has. The damaged files are kept
    #[arg(long)]
    accept_loss: bool,
    #[command(flatten)]
    shards: shards::ShardBackendArgs,
    #[command(flatten)]
    storage: storage::StorageArgs,
}

fn parse_http_url(text: &str) -> Result<String, &'static str> {
    let is_http = Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    is_http.then(|| text.into()).ok_or("the URL must start with http:// or https://")
}

pub fn run(settings: &Settings, args: Args) -> CliResult {
    initialize_logging();
    abort_on_panic();
    // The replica also runs with a lower limit.
    let _ = rlimit::increase_nofile_limit(OPEN_FILE_LIMIT);
    let data_directory = settings.resolve_data_directory()?;
    let config = build_config(args, &data_directory)?;
    create_server_runtime()?.block_on(async {
        // Until the replica has started, a signal ends the process: recovery from a bucket can take hours.
        let server = Server::start(config).await?;
        let shutdown = listen_for_shutdown()?;
        let print_result = print_ready(settings, &server, &data_directory);
        if print_result.is_ok() {
            shutdown.await;
        }
        tracing::info!("stopping");
        let stop_result = server.stop().await;
        print_result?;
        Ok(stop_result?)
    })
}

fn initialize_logging() {
    // Dependencies log their requests and credential lookups, which must not reach a replica's log.
    let own_crates = filter_fn(|metadata| metadata.target().starts_with("counterfoil"));
    let subscriber =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    subscriber.finish().with(own_crates).init();
}

/// Makes a panic in any thread end the process, so that the replica restarts from its durable state.
fn abort_on_panic() {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        std::process::abort();
    }));
}

fn build_config(args: Args, data_directory: &Path) -> CliResult<Config> {
    let tls_mode = match args.tls_cert.zip(args.tls_key) {
        Some((certificate_path, key_path)) => TlsMode::Provided {
            certificate: files::read_certificates(&certificate_path)?,
            key: files::read_secret(&key_path)?,
        },
        None if args.tls => TlsMode::Generated,
        None if args.behind_proxy => TlsMode::BehindProxy,
        None => TlsMode::Automatic,
    };
    // An invite is a secret, so operators delete it after use, while `--join` stays in their service file.
    let has_joined = data_directory.join(POLICY_FILE).exists();
    let invite_path = args.join.as_deref().filter(|path| !has_joined || path.exists());
    Ok(Config {
        listen_address: args.listen,
        advertised_url: args.advertise,
        tls_mode,
        public_feeds: args.public_feeds,
        witness_logs: args.witness_logs.map(|path| files::parse_file(&path)).transpose()?,
        scrub_interval: args.scrub_interval,
        invitation: invite_path.map(read_invitation).transpose()?,
        storage: args.storage.into_config(data_directory, args.join.is_some())?,
        replica_options: ReplicaOptions {
            name: args.name,
            accept_loss: args.accept_loss,
            limits: StoreLimits { member_quota_bytes: args.member_quota.as_u64(), ..StoreLimits::default() },
            ..ReplicaOptions::new(counterfoil_api::now)
        },
        mint: args.shards.into_config()?,
        data_directory: data_directory.into(),
    })
}

fn read_invitation(path: &Path) -> CliResult<Invitation> {
    let text = Zeroizing::new(files::read_text(path)?);
    // The parser's error is omitted, because it may quote the secret.
    serde_json::from_str(&text).map_err(|_| {
        CliError::usage("the file is not an invite; `counterfoil invite` writes one").context(path.display())
    })
}

/// Prints the replica's URL, and the purpose of each file that it has written for the operator.
fn print_ready(settings: &Settings, server: &Server, data_directory: &Path) -> CliResult {
    let name = server.replica().public_key().name().to_owned();
    if settings.json {
        return output::print_json(
            &json!({"name": name, "url": server.url(), "dir": data_directory.to_string_lossy()}),
        );
    }
    output::print_line(format_args!("{name} is ready at {}", server.url()))?;
    let file_purposes = [
        (POLICY_FILE, "what verifiers pin"),
        (ADMIN_TOKEN_FILE, "a token for the API"),
        (CERTIFICATE_FILE, "what clients pass to --ca"),
        (OWNER_KEY_FILE, "admits replicas; keep it somewhere safer than this machine"),
    ];
    for (file_name, purpose) in file_purposes {
        let path = data_directory.join(file_name);
        if path.exists() {
            output::print_note(format_args!("  {}: {purpose}", path.display()));
        }
    }
    Ok(())
}
