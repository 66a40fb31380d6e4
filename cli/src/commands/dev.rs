//! `dev`: a ready cluster of real processes on free loopback ports.

mod processes;

use std::{
    fs,
    path::{Path, PathBuf},
};

use counterfoil_api::ShardState;
use counterfoil_client::blocking::Client;
use counterfoil_log::{ADMIN_TOKEN_FILE, OWNER_KEY_FILE, POLICY_FILE, disk::Dir};
use counterfoil_shard::DEFAULT_SHARD;
use processes::{ReplicaInfo, ReplicaProcesses};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use zeroize::Zeroizing;

use crate::{
    error::{CliError, CliResult, Context, ExitKind},
    files, keys, output,
    proposal::ProposalArgs,
    provision,
    runtime::{create_server_runtime, listen_for_shutdown},
    settings::{REQUEST_KEY_FILE, SECOND_OWNER_KEY_FILE, Settings},
    wait::retry_until_ready,
};

/// Exists only while the cluster is ready, or after it has stopped.
const CLUSTER_FILE: &str = "cluster.json";
/// The name of [`CLUSTER_FILE`] during a restart, so that no script takes the cluster for ready.
const RESTARTING_CLUSTER_FILE: &str = "earlier-cluster.json";
const CLIENT_KEY_FILE: &str = "client.key";
const ANY_LOOPBACK_PORT: &str = "127.0.0.1:0";

#[derive(clap::Args)]
pub struct Args {
    /// How many replicas to run
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=32))]
    replicas: u8,
}

/// The contents of [`CLUSTER_FILE`].
#[derive(Serialize, Deserialize)]
struct ClusterInfo {
    token: String,
    #[serde(rename = "policy")]
    policy_path: PathBuf,
    #[serde(rename = "key")]
    request_key_path: PathBuf,
    #[serde(rename = "owners")]
    owner_key_paths: [PathBuf; 2],
    replicas: Vec<ReplicaInfo>,
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    let root = settings.dir.as_ref().ok_or_else(|| CliError::usage("give a directory for the cluster with --dir"))?;
    let root = std::path::absolute(root)?;
    let runtime = create_server_runtime()?;
    let root_directory = Dir::local(&root);
    root_directory.create()?;
    let _lock = root_directory.lock()?;
    let shutdown = runtime.block_on(async { listen_for_shutdown() })?;

    let mut processes = ReplicaProcesses::default();
    let cluster = start_cluster(&root, args.replicas, &mut processes)?;
    print_cluster(settings, &root.join(CLUSTER_FILE), &cluster)?;
    runtime.block_on(async {
        let mut child_exits = signal(SignalKind::child())?;
        let reap_children = async {
            while child_exits.recv().await.is_some() {
                processes.reap_exited();
            }
        };
        tokio::select! {
            () = shutdown => Ok(()),
            () = reap_children => Ok(()),
        }
    })
}

/// Creates or restarts the cluster in `root`, waits until it is ready, and writes its policy and [`CLUSTER_FILE`].
fn start_cluster(root: &Path, replica_count: u8, processes: &mut ReplicaProcesses) -> CliResult<ClusterInfo> {
    let root_directory = Dir::local(root);
    let cluster_path = root.join(CLUSTER_FILE);
    if cluster_path.exists() {
        root_directory.rename(CLUSTER_FILE, RESTARTING_CLUSTER_FILE)?;
    }
    let cluster = match root_directory.read(RESTARTING_CLUSTER_FILE)? {
        None => create_cluster(root, replica_count, processes)?,
        Some(bytes) => {
            let mut cluster: ClusterInfo = serde_json::from_slice(&bytes).context(cluster_path.display())?;
            for replica in &mut cluster.replicas {
                *replica = processes.start_replica(&replica.data_directory, replica.listen_address(), None)?;
            }
            cluster
        }
    };
    let clients = create_clients(&cluster.replicas)?;
    retry_until_ready(|| clients.iter().try_for_each(check_shard_started))?;
    provision::wait_for_convergence(&clients)?;

    let policy = clients[0].get_replica_policy()?.policy.to_string();
    for directory in cluster.replicas.iter().map(|replica| replica.data_directory.as_path()).chain([root]) {
        Dir::local(directory).replace(POLICY_FILE, policy.as_bytes())?;
    }
    root_directory.replace(CLUSTER_FILE, &serde_json::to_vec_pretty(&cluster)?)?;
    root_directory.remove(RESTARTING_CLUSTER_FILE)?;
    Ok(cluster)
}

/// Starts new replicas, and gives them two owners and an armed shard.
fn create_cluster(root: &Path, replica_count: u8, processes: &mut ReplicaProcesses) -> CliResult<ClusterInfo> {
    let first_directory = root.join("replica-1");
    let settings = Settings::from_directory(&first_directory);
    let mut replicas = vec![processes.start_replica(&first_directory, ANY_LOOPBACK_PORT, None)?];
    for number in 2..=replica_count {
        let data_directory = root.join(format!("replica-{number}"));
        let invite_path = data_directory.with_extension("invite");
        let invitation = Zeroizing::new(serde_json::to_string(&provision::invite_local_replica(&settings)?)?);
        files::create_secret_file(&invite_path, &invitation)?;
        replicas.push(processes.start_replica(&data_directory, ANY_LOOPBACK_PORT, Some(&invite_path))?);
        fs::remove_file(invite_path)?;
    }

    let second_key_path = root.join(SECOND_OWNER_KEY_FILE);
    provision::add_second_owner(&settings, &second_key_path, None)?;
    provision::wait_for_convergence(&create_clients(&replicas)?)?;

    let request_key_path = root.join(CLIENT_KEY_FILE);
    let request_key = keys::create_key_file(&request_key_path, "client")?;
    let proposal_args = ProposalArgs::from_second_key(Some(second_key_path.clone()));
    let register = provision::format_unlimited_register(request_key.verifier());
    provision::create_armed_shard(&settings, &proposal_args, &request_key, register)?;
    for replica in &replicas {
        files::create_secret_file(&replica.data_directory.join(REQUEST_KEY_FILE), &request_key.to_secret_text())?;
    }
    Ok(ClusterInfo {
        token: files::read_text(&first_directory.join(ADMIN_TOKEN_FILE))?.trim().into(),
        policy_path: root.join(POLICY_FILE),
        request_key_path,
        owner_key_paths: [first_directory.join(OWNER_KEY_FILE), second_key_path],
        replicas,
    })
}

fn create_clients(replicas: &[ReplicaInfo]) -> CliResult<Vec<Client>> {
    replicas.iter().map(|replica| Settings::from_directory(&replica.data_directory).create_client()).collect()
}

/// Fails while the default shard has no majority. A frozen or contested one passes: its ceremony needs the cluster up.
fn check_shard_started(client: &Client) -> CliResult {
    if client.get_shard(DEFAULT_SHARD)?.status.state == ShardState::NoMajority {
        let message = format!("the shard {DEFAULT_SHARD} did not start: it has no majority at {}", client.url());
        return Err(CliError::new(ExitKind::TryAgain, message));
    }
    Ok(())
}

fn print_cluster(settings: &Settings, cluster_path: &Path, cluster: &ClusterInfo) -> CliResult {
    if settings.json {
        return output::print_json(&json!({"cluster": cluster_path.to_string_lossy()}));
    }
    let rows = cluster
        .replicas
        .iter()
        .map(|replica| [replica.url.clone(), replica.pid.to_string(), replica.data_directory.display().to_string()]);
    output::print_table(["URL", "PID", "DIRECTORY"], rows)?;
    let cluster_path = cluster_path.display();
    output::print_line(format_args!("Ready; {cluster_path} has the token and keys. Ctrl-C stops the replicas."))?;
    output::print_line(format_args!("Try: counterfoil status --dir {}", cluster.replicas[0].data_directory.display()))
}
