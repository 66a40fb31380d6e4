//! Replicas in private network namespaces, which are partitioned under load and then reconnected.

use std::{
    collections::BTreeSet,
    path::Path,
    process::Command,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
};

use counterfoil_log::{Replica, ReplicaOptions, disk::Dir};
use counterfoil_tests::{
    SetOnDrop,
    process::{BINARY_PATH, CommandOutput, ReplicaProcess},
    wait_until,
};
use counterfoil_verify::{Policy, Proof, receipt};
use serde_json::{Value, json};

const REPLICA_COUNT: usize = 3;
const BATCH_SIZE: usize = 20;
/// Bounds the load on each replica.
const MAX_BATCH_COUNT: usize = 2000;
/// The number of further batches that count as progress.
const MIN_PROGRESS: usize = 3;
const NOT_FOUND_EXIT_CODE: i32 = 3;

#[test]
#[ignore = "needs root, to create network namespaces"]
fn replicas_partitioned_under_load_converge_to_one_superroot_as_root() {
    assert!(rustix::process::geteuid().is_root(), "network namespaces need root");
    let temp_directory = tempfile::tempdir().unwrap();
    let mut cluster = NamespacedCluster::start(temp_directory.path());
    cluster.wait_for_convergence();
    let policy: Policy = cluster.run_cli(0, &["policy", "export"]).expect_success().parse().unwrap();
    assert_eq!(policy.min_cosigner_count(), 2);

    let majority_receipt = r#"{"side":"majority"}"#;
    let minority_receipt = r#"{"side":"minority"}"#;
    let majority_id = compute_id(majority_receipt.as_bytes());
    let minority_id = compute_id(minority_receipt.as_bytes());
    let acknowledged_ids = cluster.run_under_load(|| {
        cluster.wait_for_appends();

        cluster.network.disconnect_replica(2);
        cluster.run_cli_with_input(0, &["append", "--wait", "-"], majority_receipt).assert_exit_code(0);
        cluster.run_cli_with_input(2, &["append", "-"], minority_receipt).assert_exit_code(0);
        wait_until("the peer links to time out", || [0, 1, 2].map(|index| cluster.count_links(index)) == [1, 1, 0]);
        cluster.wait_for_appends();
        // Neither receipt has crossed the partition.
        cluster.run_cli(2, &["proof", &majority_id]).assert_exit_code(NOT_FOUND_EXIT_CODE);
        cluster.run_cli(0, &["proof", &minority_id]).assert_exit_code(NOT_FOUND_EXIT_CODE);

        cluster.network.connect_replica(2);
        wait_until("the peer links to reconnect", || cluster.count_links(2) == 2);
        cluster.wait_for_appends();
    });
    cluster.wait_for_convergence();

    for (index, id) in [(1, &minority_id), (2, &majority_id)] {
        let proof: Proof = cluster.run_cli(index, &["proof", id]).expect_success().parse().unwrap();
        assert_eq!(policy.verify(&proof).unwrap().id().unwrap().to_string(), *id);
    }
    for (index, replica) in cluster.replicas.iter_mut().enumerate() {
        replica.kill();
        let stored_ids = read_receipt_ids(&replica.data_directory);
        let lost_id = acknowledged_ids.iter().find(|id| !stored_ids.contains(*id));
        assert_eq!(lost_id, None, "replica {index} lacks an acknowledged receipt");
        // The other two are `majority_receipt` and `minority_receipt`.
        assert_eq!(stored_ids.len(), acknowledged_ids.len() + 2);
    }
}

/// One replica in each namespace of a [`VirtualNetwork`].
struct NamespacedCluster {
    /// Declared before `network`, so that the replicas are killed before their namespaces are deleted.
    replicas: Vec<ReplicaProcess>,
    network: VirtualNetwork,
    /// The number of batches that each replica has acknowledged.
    batch_counts: [AtomicUsize; REPLICA_COUNT],
}

impl NamespacedCluster {
    fn start(parent_directory: &Path) -> Self {
        let mut cluster =
            Self { replicas: Vec::new(), network: VirtualNetwork::new(), batch_counts: Default::default() };
        for index in 0..REPLICA_COUNT {
            let data_directory = parent_directory.join(format!("replica-{}", index + 1));
            let invite_path = data_directory.with_extension("invite").display().to_string();
            let mut flags = Vec::new();
            if index > 0 {
                cluster.run_cli(0, &["invite", "--out", &invite_path]).expect_success();
                flags.extend(["--join", &invite_path]);
            }
            let listen_address = format!("{}:4680", format_ip_address(index));
            let command = cluster.network.build_cli_command(index);
            let replica = ReplicaProcess::start_with(command, &data_directory, &listen_address, &flags);
            assert_eq!(replica.url, format!("https://{listen_address}"));
            cluster.replicas.push(replica);
        }
        cluster
    }

    fn run_cli(&self, index: usize, args: &[&str]) -> CommandOutput {
        self.run_cli_with_input(index, args, "")
    }

    /// Runs a command in the namespace of replica `index`, with that replica's data directory.
    fn run_cli_with_input(&self, index: usize, args: &[&str], input: &str) -> CommandOutput {
        let mut command = self.network.build_cli_command(index);
        command.env("COUNTERFOIL_DIR", &self.replicas[index].data_directory).args(args);
        CommandOutput::capture_with_input(&mut command, input.as_bytes())
    }

    fn get_status(&self, index: usize) -> Value {
        self.run_cli(index, &["status", "--json"]).parse_json()
    }

    fn count_links(&self, index: usize) -> usize {
        self.get_status(index)["peers"].as_array().unwrap().iter().filter(|peer| peer["connected"] == true).count()
    }

    fn wait_for_convergence(&self) {
        wait_until("one superroot, with every feed cosigned", || {
            let statuses: Vec<_> = (0..REPLICA_COUNT).map(|index| self.get_status(index)).collect();
            statuses.iter().all(|status| {
                let feeds = status["feeds"].as_array().unwrap();
                status["superroot"] == statuses[0]["superroot"]
                    && feeds.len() == REPLICA_COUNT
                    && feeds.iter().all(|feed| feed["cosigned_size"] == feed["size"])
            })
        });
    }

    /// Appends to every replica while `scenario` runs. Returns the acknowledged ids.
    fn run_under_load(&self, scenario: impl FnOnce()) -> Vec<String> {
        let is_finished = &AtomicBool::new(false);
        thread::scope(|scope| {
            let stop_guard = SetOnDrop(is_finished);
            let spawn_writer = |index| scope.spawn(move || self.append_batches(index, is_finished));
            let writers: Vec<_> = (0..REPLICA_COUNT).map(spawn_writer).collect();
            scenario();
            drop(stop_guard);
            writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
        })
    }

    /// Appends to replica `index` until `is_finished` is set. Returns the acknowledged ids.
    fn append_batches(&self, index: usize, is_finished: &AtomicBool) -> Vec<String> {
        let mut acknowledged_ids = Vec::new();
        for batch in 0..MAX_BATCH_COUNT {
            if is_finished.load(Ordering::Relaxed) {
                break;
            }
            let build_receipt = |number| json!({"replica": index, "batch": batch, "number": number}).to_string();
            let receipts: Vec<_> = (0..BATCH_SIZE).map(build_receipt).collect();
            self.run_cli_with_input(index, &["append", "-"], &receipts.join("\n")).assert_exit_code(0);
            acknowledged_ids.extend(receipts.iter().map(|receipt| compute_id(receipt.as_bytes())));
            self.batch_counts[index].fetch_add(1, Ordering::SeqCst);
        }
        acknowledged_ids
    }

    /// Waits until every replica has acknowledged `MIN_PROGRESS` more batches.
    #[track_caller]
    fn wait_for_appends(&self) {
        let read_counts = || self.batch_counts.each_ref().map(|count| count.load(Ordering::SeqCst));
        let initial_counts = read_counts();
        wait_until("every replica to acknowledge appends", || {
            read_counts().into_iter().zip(initial_counts).all(|(count, initial)| count >= initial + MIN_PROGRESS)
        });
    }
}

/// One namespace for each replica, and a last one for the bridge between them. None has a route to any other network.
struct VirtualNetwork {
    namespaces: Vec<String>,
}

impl VirtualNetwork {
    fn new() -> Self {
        // Created first, so that a panic deletes the namespaces that exist by then.
        let mut network = Self { namespaces: Vec::new() };
        let network_id = rand::random::<u64>();
        for index in 0..=REPLICA_COUNT {
            let namespace = format!("counterfoil-{network_id:x}-{index}");
            run_ip(&format!("netns add {namespace}"));
            network.namespaces.push(namespace);
        }
        let bridge_namespace = network.bridge_namespace();
        run_ip(&format!("-n {bridge_namespace} link add name switch up type bridge"));
        for (index, namespace) in network.namespaces[..REPLICA_COUNT].iter().enumerate() {
            run_ip(&format!(
                "-n {bridge_namespace} link add name port{index} up type veth peer name eth0 netns {namespace}"
            ));
            run_ip(&format!("-n {namespace} address add {}/24 dev eth0", format_ip_address(index)));
            run_ip(&format!("-n {namespace} link set eth0 up"));
            run_ip(&format!("-n {namespace} link set lo up"));
            network.connect_replica(index);
        }
        network
    }

    fn bridge_namespace(&self) -> &str {
        &self.namespaces[REPLICA_COUNT]
    }

    fn connect_replica(&self, index: usize) {
        run_ip(&format!("-n {} link set port{index} master switch", self.bridge_namespace()));
    }

    /// Detaches the replica from the bridge. Its link stays up, so its packets are dropped silently, as in a real
    /// partition.
    fn disconnect_replica(&self, index: usize) {
        run_ip(&format!("-n {} link set port{index} nomaster", self.bridge_namespace()));
    }

    /// Returns a command that runs the binary in the namespace of replica `index`.
    fn build_cli_command(&self, index: usize) -> Command {
        let mut command = build_ip_command();
        command.env("HOME", "/nonexistent").args(["netns", "exec", &self.namespaces[index]]).arg(&*BINARY_PATH);
        command
    }
}

impl Drop for VirtualNetwork {
    fn drop(&mut self) {
        for namespace in &self.namespaces {
            let _ = build_ip_command().args(["netns", "delete", namespace]).status();
        }
    }
}

fn build_ip_command() -> Command {
    let mut command = Command::new("ip");
    command.env_clear().env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin");
    command
}

/// Runs `ip` with the space-separated `arguments`, and asserts that it succeeds.
#[track_caller]
fn run_ip(arguments: &str) {
    CommandOutput::capture(build_ip_command().args(arguments.split(' '))).assert_exit_code(0);
}

/// Returns the address of replica `index`, in the range that RFC 5737 reserves for documentation.
fn format_ip_address(index: usize) -> String {
    format!("192.0.2.{}", index + 1)
}

fn compute_id(json: &[u8]) -> String {
    receipt::id(json).unwrap().to_string()
}

/// Returns the id of every receipt in the data directory of a stopped replica.
fn read_receipt_ids(data_directory: &Path) -> BTreeSet<String> {
    let replica = Replica::open(Dir::local(data_directory), ReplicaOptions::new(counterfoil_api::now)).unwrap();
    let mut ids = BTreeSet::new();
    for feed in replica.store().list_feeds() {
        for block in feed.read_blocks(0..feed.size()).map(Result::unwrap) {
            let receipts = block.entries().filter(|entry| entry.is_receipt());
            ids.extend(receipts.map(|entry| compute_id(entry.body().unwrap())));
        }
    }
    ids
}
