//! Simulates network partitions between real processes, without privileges.
//!
//! The processes connect to each other through TCP relays. A relay delays all traffic to and from an isolated process
//! until the partition is cleared.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, OnceLock},
    thread,
};

use parking_lot::{Condvar, Mutex};

use crate::process::{Cluster, ReplicaProcess};

const RELAY_BUFFER_BYTES: usize = 64 << 10;
/// The indexes of two columns of `/proc/net/tcp`.
const LOCAL_ADDRESS_COLUMN: usize = 1;
const INODE_COLUMN: usize = 9;

/// A set of relays that share one partition.
#[derive(Clone, Default)]
pub struct PartitionProxy(Arc<SharedState>);

#[derive(Default)]
struct SharedState {
    partition: Mutex<Partition>,
    partition_changed: Condvar,
}

#[derive(Default)]
struct Partition {
    isolated_pids: BTreeSet<u32>,
    /// Incremented on every change, so that a connection reads `/proc` only once for each partition.
    generation: u64,
}

/// A listening relay. It closes the connections that it accepts until its target is set and listening.
pub struct Relay {
    pub url: String,
    target: Arc<OnceLock<SocketAddr>>,
}

impl Relay {
    /// Forwards new connections to `url`. This may be called only once.
    pub fn set_target(&self, url: &str) {
        let address = url.trim_start_matches("http://").parse().expect("the target URL holds a socket address");
        self.target.set(address).expect("the relay has no target yet");
    }
}

impl PartitionProxy {
    /// Starts replicas that connect to each other only through relays. Clients connect to them directly.
    pub fn start_cluster(&self, replica_count: usize, flags: &[&str]) -> Cluster {
        Cluster::start_with(replica_count, |_, data_directory, join_flags| {
            let relay = self.start_relay();
            let all_flags = [join_flags, flags, &["--advertise", &relay.url]].concat();
            let replica = ReplicaProcess::start(data_directory, &all_flags);
            relay.set_target(&replica.url);
            replica
        })
    }

    /// Starts a relay on a free loopback port.
    pub fn start_relay(&self) -> Relay {
        let listener = TcpListener::bind("127.0.0.1:0").expect("bind a free port");
        let url = format!("http://{}", listener.local_addr().expect("read the relay's address"));
        let target = Arc::new(OnceLock::new());
        let relay = Relay { url, target: target.clone() };
        let proxy = self.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if let Some(&target_address) = target.get() {
                    // The target may be down. The client's connection is then closed.
                    let _ = proxy.relay_connection(&client, target_address);
                }
            }
        });
        relay
    }

    /// Isolates the processes `pids` from all that they reach through relays, and reconnects every other process.
    pub fn isolate_processes(&self, pids: impl IntoIterator<Item = u32>) {
        let mut partition = self.0.partition.lock();
        partition.isolated_pids = pids.into_iter().collect();
        partition.generation += 1;
        self.0.partition_changed.notify_all();
    }

    /// Reconnects every process, and delivers the delayed traffic.
    pub fn clear_partition(&self) {
        self.isolate_processes([]);
    }

    /// Connects to `target_address`, and starts one forwarding thread for each direction.
    fn relay_connection(&self, client: &TcpStream, target_address: SocketAddr) -> io::Result<()> {
        let server = TcpStream::connect(target_address)?;
        let endpoints = [client.peer_addr()?, target_address];
        for (source, destination) in [(client, &server), (&server, client)] {
            let source = source.try_clone()?;
            let destination = destination.try_clone()?;
            let proxy = self.clone();
            thread::spawn(move || proxy.forward_bytes(source, destination, &endpoints));
        }
        Ok(())
    }

    /// Copies `source` to `destination` until either closes. A partition delays the close as well as the data.
    fn forward_bytes(
        &self,
        mut source: TcpStream,
        mut destination: TcpStream,
        endpoints: &[SocketAddr; 2],
    ) -> io::Result<()> {
        destination.set_nodelay(true)?;
        let mut buffer = vec![0; RELAY_BUFFER_BYTES];
        let mut checked_generation = None;
        loop {
            let byte_count = source.read(&mut buffer).unwrap_or(0);
            checked_generation = Some(self.wait_until_reachable(endpoints, checked_generation));
            if byte_count == 0 {
                break;
            }
            if destination.write_all(&buffer[..byte_count]).is_err() {
                break;
            }
        }
        // `source` may have been reset already, and `destination` must still be shut down.
        let _ = source.shutdown(Shutdown::Both);
        destination.shutdown(Shutdown::Both)
    }

    /// Blocks while an isolated process owns one of `endpoints`, and returns the partition's generation.
    /// `checked_generation` is the result of the previous call for the same connection.
    fn wait_until_reachable(&self, endpoints: &[SocketAddr; 2], checked_generation: Option<u64>) -> u64 {
        let mut partition = self.0.partition.lock();
        while checked_generation != Some(partition.generation)
            && partition.isolated_pids.iter().any(|&pid| owns_any_address(pid, endpoints))
        {
            self.0.partition_changed.wait(&mut partition);
        }
        partition.generation
    }
}

/// Returns true if process `pid` has a TCP socket that is bound to one of `addresses`.
fn owns_any_address(pid: u32, addresses: &[SocketAddr; 2]) -> bool {
    let local_addresses: Vec<_> = addresses.iter().filter_map(format_proc_address).collect();
    let socket_table = fs::read_to_string("/proc/net/tcp").unwrap_or_default();
    let socket_names: BTreeSet<_> = socket_table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .filter(|row| local_addresses.iter().any(|address| address == row[LOCAL_ADDRESS_COLUMN]))
        .map(|row| format!("socket:[{}]", row[INODE_COLUMN]))
        .collect();
    let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else { return false };
    descriptors
        .flatten()
        .filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
        .any(|target| socket_names.contains(&*target.to_string_lossy()))
}

/// Formats an IPv4 address as `/proc/net/tcp` does. Returns `None` for IPv6, which that file does not list.
fn format_proc_address(address: &SocketAddr) -> Option<String> {
    let SocketAddr::V4(address) = address else { return None };
    Some(format!("{:08X}:{:04X}", u32::from_ne_bytes(address.ip().octets()), address.port()))
}
