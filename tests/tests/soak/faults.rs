//! One round of faults. The workload must make progress during and after each fault.

use std::{
    fs,
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use counterfoil_tests::{
    broker::{BrokerFixture, BrokerProcess},
    etcd::EtcdCluster,
    partition_proxy::PartitionProxy,
    process::{ReplicaProcess, Signal, flip_bit_at},
    wait_until,
};
use rand::seq::IndexedRandom;
use reqwest::{Method, StatusCode};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::load::{REPLICA_COUNT, RESTORED_REPLICA_INDEX, Workload};

/// The replica that is never restarted. The replicas with lower indexes are killed in turn.
pub const STABLE_REPLICA_INDEX: usize = 2;
/// Round 0, and every round this many later, ends with a restore and a ceremony.
const ROUNDS_PER_RESTORE: usize = 8;
/// The number of further successes of one kind that count as progress.
const MIN_PROGRESS: usize = 6;
/// The offsets in a segment at which a bit may be flipped.
const CORRUPTION_OFFSETS: Range<usize> = 1000..4000;

/// The system under test, and the workload whose progress is checked.
pub struct FaultInjector<'a> {
    /// The broker `b`, which each round kills and restarts. It is `None` in between.
    pub restarted_broker: Option<BrokerProcess>,
    pub fixture: BrokerFixture,
    pub proxy: PartitionProxy,
    pub etcd: EtcdCluster,
    pub workload: &'a Workload,
}

impl FaultInjector<'_> {
    pub fn run_round(&mut self, round: usize) {
        let first_minter_index = self.find_minter_index();
        self.wait_for_recovery();
        self.kill_replica_and_etcd_node(round % STABLE_REPLICA_INDEX, round % self.etcd.nodes.len());
        self.pause_replica_and_kill_broker(first_minter_index);
        self.isolate_replica(self.find_minter_index());
        self.fill_disk(self.find_minter_index());
        self.corrupt_segment(round % REPLICA_COUNT);
        if round.is_multiple_of(ROUNDS_PER_RESTORE) {
            self.restore_from_backup(RESTORED_REPLICA_INDEX);
            self.fixture.shard.run_ceremony(STABLE_REPLICA_INDEX, &format!("Round {round} ends."), &[]);
            self.wait_for_recovery();
        }
    }

    fn kill_replica_and_etcd_node(&mut self, replica_index: usize, node_index: usize) {
        self.replica_mut(replica_index).kill();
        self.etcd.nodes[node_index].kill();
        self.wait_for_log_progress();
        self.replica_mut(replica_index).restart();
        self.etcd.nodes[node_index].restart();
        self.wait_for_recovery();
    }

    fn pause_replica_and_kill_broker(&mut self, replica_index: usize) {
        // Dropping the process sends SIGKILL.
        self.restarted_broker = None;
        self.replica_mut(replica_index).send_signal(Signal::STOP);
        self.wait_for_log_progress();
        self.replica_mut(replica_index).send_signal(Signal::CONT);
        self.wait_for_recovery();
        self.restarted_broker = Some(self.fixture.start_broker("b"));
    }

    fn isolate_replica(&self, replica_index: usize) {
        self.proxy.isolate_processes([self.replica(replica_index).pid()]);
        self.wait_for_log_progress();
        self.proxy.clear_partition();
        self.wait_for_recovery();
    }

    /// Sets the replica's file size limit to zero, which makes every write fail as on a full disk.
    fn fill_disk(&self, replica_index: usize) {
        let replica = self.replica(replica_index);
        set_file_size_limit(replica, Some(0));
        wait_until("the health check to fail", || !is_healthy(replica));
        self.wait_for_log_progress();
        set_file_size_limit(replica, None);
        wait_until("the health check to pass", || is_healthy(replica));
        self.wait_for_recovery();
    }

    /// Flips a bit in the first segment of a random feed, and waits until the repair replaces that file.
    fn corrupt_segment(&self, replica_index: usize) {
        let segments = list_corruptible_segments(&self.replica(replica_index).data_directory);
        let segment = segments.choose(&mut rand::rng()).expect("a feed is long enough to corrupt");
        let corrupt_inode = segment.metadata().unwrap().ino();
        flip_bit_at(segment, rand::random_range(CORRUPTION_OFFSETS) as u64);
        wait_until("the segment to be repaired", || {
            segment.metadata().is_ok_and(|metadata| metadata.ino() != corrupt_inode)
        });
        self.wait_for_recovery();
    }

    /// Replaces the replica's data directory with a backup that lacks its latest writes.
    fn restore_from_backup(&mut self, replica_index: usize) {
        let backup_path = self.fixture.path("backup");
        self.replica(replica_index).run_cli(["backup", "backup"]).expect_success();
        self.wait_for_full_progress();
        let replica = self.replica_mut(replica_index);
        replica.kill();
        fs::remove_dir_all(&replica.data_directory).unwrap();
        replica.run_cli(["restore", "backup"]).expect_success();
        fs::remove_dir_all(backup_path).unwrap();
        replica.restart();
        self.wait_for_recovery();
    }

    /// Waits for more receipts and redemptions. Statements are not required, because a fault may leave no broker with
    /// a working replica.
    #[track_caller]
    fn wait_for_log_progress(&self) {
        let before = self.workload.count_successes();
        wait_until("more receipts and redemptions", || {
            let current = self.workload.count_successes();
            current.receipts >= before.receipts + MIN_PROGRESS
                && current.redemptions >= before.redemptions + MIN_PROGRESS
        });
    }

    /// Waits for more receipts, redemptions and statements.
    #[track_caller]
    fn wait_for_full_progress(&self) {
        let min_statements = self.workload.count_successes().statements + MIN_PROGRESS;
        self.wait_for_log_progress();
        wait_until("more statements", || self.workload.count_successes().statements >= min_statements);
    }

    #[track_caller]
    fn wait_for_recovery(&self) {
        self.fixture.shard.wait_until_all_voting();
        self.wait_for_full_progress();
    }

    #[track_caller]
    fn find_minter_index(&self) -> usize {
        self.fixture.shard.find_minter_index(STABLE_REPLICA_INDEX)
    }

    fn replica(&self, index: usize) -> &ReplicaProcess {
        &self.fixture.shard.cluster[index]
    }

    fn replica_mut(&mut self, index: usize) -> &mut ReplicaProcess {
        &mut self.fixture.shard.cluster.replicas[index]
    }
}

/// `None` removes the limit.
fn set_file_size_limit(replica: &ReplicaProcess, max_bytes: Option<u64>) {
    let pid = Pid::from_raw(replica.pid() as i32);
    prlimit(pid, Resource::Fsize, Rlimit { current: max_bytes, maximum: None }).unwrap();
}

fn is_healthy(replica: &ReplicaProcess) -> bool {
    replica.build_anonymous_request(Method::GET, "/healthz").send().unwrap().status() == StatusCode::OK
}

/// Returns the first segment of each feed whose data extends beyond `CORRUPTION_OFFSETS`.
///
/// A busy feed ends in preallocated zeros, where a flipped bit would not be corruption.
fn list_corruptible_segments(data_directory: &Path) -> Vec<PathBuf> {
    let has_enough_data = |bytes: Vec<u8>| {
        let following_bytes = bytes.get(CORRUPTION_OFFSETS.end..CORRUPTION_OFFSETS.end + 64);
        following_bytes.is_some_and(|bytes| bytes.iter().any(|&byte| byte != 0))
    };
    let feeds = fs::read_dir(data_directory.join("feeds")).unwrap();
    let first_segments = feeds.map(|feed| feed.unwrap().path().join(format!("{:016}.segment", 0)));
    first_segments.filter(|path| fs::read(path).is_ok_and(has_enough_data)).collect()
}
