//! A real etcd cluster on loopback addresses.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    process::Command,
};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{child::ChildGuard, process::CommandOutput, wait_until};

/// Returns a free port on a random loopback address. Outgoing connections use 127.0.0.1, so none can take the port
/// before the caller binds it.
pub fn find_free_address() -> SocketAddr {
    let ip_address = Ipv4Addr::new(127, rand::random_range(1..255), rand::random(), rand::random_range(2..255));
    TcpListener::bind((ip_address, 0)).and_then(|listener| listener.local_addr()).expect("bind a free port")
}

/// An etcd process, which is killed when this value is dropped.
pub struct EtcdNode {
    /// The address for clients.
    pub address: SocketAddr,
    command: Command,
    child: ChildGuard,
}

impl EtcdNode {
    pub fn pid(&self) -> u32 {
        self.child.pid()
    }

    /// Sends `signal`. The node must not have been killed.
    pub fn send_signal(&self, signal: Signal) {
        self.child.send_signal(signal);
    }

    /// Sends SIGKILL, and waits for the process to exit.
    pub fn kill(&mut self) {
        self.child.kill();
    }

    /// Kills the process if it is running, and starts another with the same data. Does not wait until it is healthy.
    pub fn restart(&mut self) {
        self.kill();
        self.child = ChildGuard::spawn(&mut self.command);
    }
}

/// The nodes of one etcd cluster, with their data in a temporary directory.
pub struct EtcdCluster {
    pub nodes: Vec<EtcdNode>,
    scheme: &'static str,
    /// The credentials and TLS flags that `etcdctl` needs.
    pub etcdctl_flags: Vec<String>,
    _temp_directory: TempDir,
}

impl EtcdCluster {
    /// Starts `node_count` nodes that serve plain HTTP, and waits until they are healthy.
    pub fn start(node_count: usize) -> Self {
        let addresses: Vec<_> = (0..node_count).map(|_| find_free_address()).collect();
        Self::start_at(&addresses, "http", &[], &[])
    }

    /// Starts one node for each of the client `addresses`, and waits until they are healthy.
    pub fn start_at(
        addresses: &[SocketAddr],
        scheme: &'static str,
        etcd_flags: &[&str],
        etcdctl_flags: &[&str],
    ) -> Self {
        let temp_directory = tempfile::tempdir().expect("create a temporary directory");
        let peer_urls: Vec<_> = addresses.iter().map(|_| format!("http://{}", find_free_address())).collect();
        let members: Vec<_> = peer_urls.iter().enumerate().map(|(index, url)| format!("node-{index}={url}")).collect();
        let mut nodes = Vec::new();
        for (index, &address) in addresses.iter().enumerate() {
            let name = format!("node-{index}");
            let client_url = format!("{scheme}://{address}");
            let peer_url = &peer_urls[index];
            let data_directory = temp_directory.path().join(&name);
            let log_file = File::create(data_directory.with_extension("log")).expect("create etcd's log file");
            let mut command = Command::new("etcd");
            command.args(["--name", &name, "--initial-cluster", &members.join(","), "--data-dir"]).arg(data_directory);
            command.args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url]);
            command.args(["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]);
            command.args(etcd_flags).stderr(log_file);
            let child = ChildGuard::spawn(&mut command);
            nodes.push(EtcdNode { address, command, child });
        }
        let etcdctl_flags = etcdctl_flags.iter().map(|&flag| flag.into()).collect();
        let cluster = Self { nodes, scheme, etcdctl_flags, _temp_directory: temp_directory };
        cluster.wait_until_healthy();
        cluster
    }

    /// Returns the comma-separated client URLs, as `--etcd` takes them.
    pub fn format_endpoints(&self) -> String {
        let urls: Vec<_> = self.nodes.iter().map(|node| format!("{}://{}", self.scheme, node.address)).collect();
        urls.join(",")
    }

    /// Runs `etcdctl` with every node as an endpoint.
    pub fn run_etcdctl(&self, args: &[&str]) -> CommandOutput {
        let mut command = Command::new("etcdctl");
        command.env_clear().args(["--endpoints", &self.format_endpoints()]).args(&self.etcdctl_flags).args(args);
        CommandOutput::capture(&mut command)
    }

    /// Waits until every node passes `etcdctl endpoint health`.
    #[track_caller]
    pub fn wait_until_healthy(&self) {
        wait_until("etcd to be healthy", || self.run_etcdctl(&["endpoint", "health"]).exit_code == 0);
    }
}
