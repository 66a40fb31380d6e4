//! What the demos share: three in-process replicas with temporary data, and the demos' output.

use std::{fmt::Display, path::PathBuf};

use counterfoil_client::blocking::Client;
use counterfoil_log::OWNER_KEY_FILE;
use counterfoil_server::{Config, Server};
use counterfoil_shard::DEFAULT_SHARD;
use counterfoil_verify::{Policy, SigningKey, VerifierKey};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{
    error::{CliError, CliResult},
    files, keys, output,
    proposal::ProposalArgs,
    provision, requester,
    runtime::create_server_runtime,
    settings::{REQUEST_KEY_FILE, SECOND_OWNER_KEY_FILE, Settings},
};

const REPLICA_COUNT: usize = 3;

/// Prints a demo's narration. With `--json` it prints nothing.
pub struct DemoPrinter {
    pub is_json: bool,
}

impl DemoPrinter {
    /// Prints an empty line and a step's heading.
    pub fn print_step(&self, heading: &str) -> CliResult {
        if self.is_json { Ok(()) } else { output::write_bytes(format!("\n{heading}\n")) }
    }

    /// Prints an indented line under the current step.
    pub fn print_detail(&self, text: impl Display) -> CliResult {
        if self.is_json { Ok(()) } else { output::print_line(format_args!("   {text}")) }
    }
}

/// Fails with [`build_demo_error`] unless `condition` is true.
pub fn ensure(condition: bool, failure_description: &str) -> CliResult {
    if condition { Ok(()) } else { Err(build_demo_error(failure_description)) }
}

/// Returns the error for a result that contradicts what the demo shows.
pub fn build_demo_error(description: &str) -> CliError {
    CliError::verification_failed(format!("the demo failed: {description}"))
}

/// Three replicas in this process. Their indexes start at 0, and their names at `replica-1`.
pub struct DemoCluster {
    pub servers: Vec<Server>,
    pub clients: Vec<Client>,
    runtime: Runtime,
    root: TempDir,
}

impl DemoCluster {
    /// Starts the replicas, and waits until they have converged.
    pub fn start() -> CliResult<Self> {
        let runtime = create_server_runtime()?;
        let mut cluster = Self { servers: Vec::new(), clients: Vec::new(), runtime, root: tempfile::tempdir()? };
        for index in 0..REPLICA_COUNT {
            let mut config = Config::new(cluster.data_directory(index));
            if index > 0 {
                config.invitation = Some(provision::invite_local_replica(&cluster.settings(0))?);
            }
            cluster.servers.push(cluster.runtime.block_on(Server::start(config))?);
            cluster.clients.push(cluster.settings(index).create_client()?);
        }
        provision::wait_for_convergence(&cluster.clients)?;
        Ok(cluster)
    }

    /// The data directory of the replica at `index`.
    pub fn data_directory(&self, index: usize) -> PathBuf {
        self.root.path().join(format!("replica-{}", index + 1))
    }

    /// The settings for commands to the replica at `index`.
    pub fn settings(&self, index: usize) -> Settings {
        Settings::from_directory(&self.data_directory(index))
    }

    /// Fetches the cluster's current policy from the first replica.
    pub fn fetch_policy(&self) -> CliResult<Policy> {
        Ok(self.clients[0].get_replica_policy()?.policy)
    }

    /// Creates a client of the replica at `index` that verifies mints and redemptions under the current policy.
    pub fn create_shard_client(&self, index: usize) -> CliResult<Client> {
        Ok(requester::create_shard_client(&self.settings(index))?.with_policy(self.fetch_policy()?))
    }

    /// Starts the default shard with the first replica as its minter. Returns the key of its one requester.
    pub fn start_shard(&self, format_register: impl FnOnce(&VerifierKey) -> String) -> CliResult<SigningKey> {
        let settings = self.settings(0);
        let directory = self.data_directory(0);
        let request_key = keys::create_key_file(&directory.join(REQUEST_KEY_FILE), "agent")?;
        provision::add_second_owner(&settings, &directory.join(SECOND_OWNER_KEY_FILE), None)?;
        provision::wait_for_convergence(&self.clients)?;
        let register = format_register(request_key.verifier());
        provision::create_armed_shard(&settings, &ProposalArgs::default(), &request_key, register)?;
        for client in &self.clients {
            provision::wait_until_active(client, DEFAULT_SHARD)?;
        }
        Ok(request_key)
    }

    /// Reads the two owners' keys. The second exists once the shard has been started.
    pub fn read_owner_keys(&self) -> CliResult<[SigningKey; 2]> {
        let read_key = |file_name| files::read_key(&self.data_directory(0).join(file_name));
        Ok([read_key(OWNER_KEY_FILE)?, read_key(SECOND_OWNER_KEY_FILE)?])
    }

    /// Stops every replica, and deletes its data.
    pub fn close(mut self) -> CliResult {
        self.stop_servers()?;
        Ok(std::fs::remove_dir_all(&self.root)?)
    }

    fn stop_servers(&mut self) -> CliResult {
        for server in self.servers.drain(..) {
            self.runtime.block_on(server.stop())?;
        }
        Ok(())
    }
}

/// A minter's thread must not outlive the runtime, even when a demo fails or its output is closed.
impl Drop for DemoCluster {
    fn drop(&mut self) {
        let _ = self.stop_servers();
    }
}
