//! Clients race for the same capabilities while faults are injected. The history of their responses is then checked.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use counterfoil_tests::{
    SetOnDrop,
    etcd::EtcdCluster,
    history::RedemptionHistory,
    partition_proxy::PartitionProxy,
    process::{ReplicaProcess, Signal},
    shard::{BlockingRequester, ShardFixture, get_shard_status},
    wait_until,
};
use counterfoil_verify::shard::Fence;
use parking_lot::RwLock;

const REPLICA_COUNT: usize = 3;
const CLIENT_COUNT: usize = 8;
/// Without a delay between a client's requests, the clients would starve the replicas of CPU time.
const REQUEST_DELAY: Duration = Duration::from_millis(25);
/// How many new redemptions show that the shard is serving.
const MIN_NEW_REDEMPTIONS: usize = 10;
/// How many lost responses show that a fault has affected the clients.
const MIN_LOST_RESPONSES: usize = 2;

/// The indexes of the current minter and of one other member.
struct Roles {
    minter_index: usize,
    other_index: usize,
}

/// Injects faults into a shard that clients are using.
struct FaultInjector<'a> {
    shard: ShardFixture,
    proxy: PartitionProxy,
    history: &'a RedemptionHistory,
    /// One requester for each running replica process, clones included.
    requesters: &'a RwLock<Vec<BlockingRequester>>,
    ceremony_count: usize,
}

impl FaultInjector<'_> {
    /// Injects each kind of replica fault in turn. `fence` is the shard's.
    fn inject_replica_faults(&mut self, fence: Fence) {
        self.restore_minter_from_snapshot(fence);
        self.pause_minter(fence);
        self.partition_minter(fence);
        for offset_from_minter in [0, 1] {
            self.clone_member(offset_from_minter);
        }
        let roles = self.wait_until_stable();
        self.shard.cluster.replicas[roles.other_index].restart();
        self.wait_until_stable();
    }

    fn restore_minter_from_snapshot(&mut self, fence: Fence) {
        let Roles { minter_index, other_index } = self.wait_until_stable();
        let snapshot_directory = self.shard.cluster.path("snapshot");
        self.shard.cluster.replicas[minter_index].snapshot_data_directory(&snapshot_directory);
        self.wait_for_redemptions(other_index);
        self.shard.cluster.replicas[minter_index].kill();
        self.wait_for_outage(fence, other_index);
        self.shard.cluster.replicas[minter_index].restore_from(&snapshot_directory);
    }

    fn pause_minter(&mut self, fence: Fence) {
        let Roles { minter_index, other_index } = self.wait_until_stable();
        self.shard.cluster.replicas[minter_index].send_signal(Signal::STOP);
        self.wait_for_outage(fence, other_index);
        self.shard.cluster.replicas[minter_index].send_signal(Signal::CONT);
    }

    /// With the embedded fence, a ceremony replaces the partitioned minter.
    fn partition_minter(&mut self, fence: Fence) {
        let Roles { minter_index, other_index } = self.wait_until_stable();
        self.proxy.isolate_processes([self.shard.cluster[minter_index].pid()]);
        self.wait_for_outage(fence, other_index);
        if fence == Fence::Embedded {
            self.run_ceremony(other_index);
            self.wait_for_redemptions(other_index);
        }
        self.proxy.clear_partition();
    }

    /// Runs a second process with a member's keys, and holds a ceremony while both are up.
    fn clone_member(&mut self, offset_from_minter: usize) {
        let cloned_index = (self.wait_until_stable().minter_index + offset_from_minter) % REPLICA_COUNT;
        let other_index = (cloned_index + 1) % REPLICA_COUNT;
        let clone_directory = self.shard.cluster.path(&format!("clone-{offset_from_minter}"));
        self.shard.cluster.replicas[cloned_index].snapshot_data_directory(&clone_directory);
        let flags: Vec<_> = self.shard.cluster[cloned_index].flags.iter().map(String::as_str).collect();
        let clone = ReplicaProcess::start(&clone_directory, &flags);
        let key = self.shard.create_requester(0).key;
        let requester = BlockingRequester::new(&clone.url, &self.shard.cluster[0].token, key, self.shard.read_policy());
        self.requesters.write().push(requester);

        self.wait_for_redemptions(other_index);
        self.run_ceremony(other_index);
        self.wait_for_redemptions(other_index);
        self.requesters.write().pop();
        drop(clone);
        // The clone may have created the new epoch's key, so another ceremony replaces that key.
        self.shard.wait_until_all_voting();
        self.run_ceremony(other_index);
    }

    fn run_ceremony(&mut self, replica_index: usize) {
        self.ceremony_count += 1;
        self.shard.run_ceremony(replica_index, &format!("Ceremony number {}.", self.ceremony_count), &[]);
    }

    /// Waits for new redemptions. A clone can fork the feed, so this runs a ceremony if the shard has stopped.
    fn wait_for_redemptions(&mut self, healthy_index: usize) {
        let target_count = self.history.redeemed_count() + MIN_NEW_REDEMPTIONS;
        wait_until("more redemptions", || {
            if get_shard_status(&self.shard.cluster[healthy_index], "main")["state"] == "stopped" {
                self.run_ceremony(healthy_index);
            }
            self.history.redeemed_count() >= target_count
        });
    }

    /// Waits until the minter's outage has affected the clients, and on etcd until a standby has taken over.
    fn wait_for_outage(&mut self, fence: Fence, healthy_index: usize) {
        let target_count = self.history.lost_response_count() + MIN_LOST_RESPONSES;
        wait_until("lost responses", || self.history.lost_response_count() >= target_count);
        if fence == Fence::Etcd {
            self.wait_for_redemptions(healthy_index);
        }
    }

    /// Waits until every member votes and the shard serves redemptions.
    fn wait_until_stable(&mut self) -> Roles {
        self.shard.wait_until_all_voting();
        self.wait_for_redemptions(0);
        let minter_index = self.shard.find_minter_index(0);
        Roles { minter_index, other_index: (minter_index + 1) % REPLICA_COUNT }
    }
}

/// Runs `inject_faults` while [`CLIENT_COUNT`] clients use `shard`, and then checks their history.
fn run_under_load(proxy: PartitionProxy, shard: ShardFixture, inject_faults: impl FnOnce(&mut FaultInjector)) {
    let history = &RedemptionHistory::default();
    let is_finished = &AtomicBool::new(false);
    let requesters = &RwLock::new((0..REPLICA_COUNT).map(|index| shard.create_requester(index)).collect::<Vec<_>>());
    let mut injector = FaultInjector { shard, proxy, history, requesters, ceremony_count: 0 };
    thread::scope(|scope| {
        let _stop_guard = SetOnDrop(is_finished);
        for client_index in 0..CLIENT_COUNT {
            scope.spawn(move || {
                while !is_finished.load(Ordering::Relaxed) {
                    // Each client uses one replica, so that an unresponsive replica does not block every client.
                    let requester = requesters.read().iter().cycle().nth(client_index).unwrap().clone();
                    history.run_random_operation(&requester);
                    thread::sleep(REQUEST_DELAY);
                }
            });
        }
        inject_faults(&mut injector);
    });
    history.assert_invariants(&injector.shard);
}

#[test]
fn embedded_nothing_is_redeemed_twice_and_nothing_final_is_lost() {
    let proxy = PartitionProxy::default();
    let shard = ShardFixture::from_cluster(proxy.start_cluster(REPLICA_COUNT, &[]), &[]);
    run_under_load(proxy, shard, |injector| injector.inject_replica_faults(Fence::Embedded));
}

#[test]
fn on_etcd_nothing_is_redeemed_twice_and_nothing_final_is_lost() {
    let proxy = PartitionProxy::default();
    let mut etcd = EtcdCluster::start(3);
    let mut relay_urls = Vec::new();
    for node in &etcd.nodes {
        let relay = proxy.start_relay();
        relay.set_target(&node.address.to_string());
        relay_urls.push(relay.url);
    }
    let shard = ShardFixture::from_cluster(proxy.start_cluster(REPLICA_COUNT, &["--etcd", &relay_urls.join(",")]), &[]);
    run_under_load(proxy, shard, |injector| {
        injector.inject_replica_faults(Fence::Etcd);

        etcd.nodes[0].kill();
        injector.wait_for_redemptions(0);
        etcd.nodes[0].restart();

        etcd.nodes[1].send_signal(Signal::STOP);
        injector.wait_for_redemptions(0);
        etcd.nodes[1].send_signal(Signal::CONT);

        injector.proxy.isolate_processes([etcd.nodes[2].pid()]);
        injector.wait_for_redemptions(0);
        injector.proxy.clear_partition();

        // Losing every key is the worst case of restoring an old etcd snapshot.
        wait_until("etcd to delete the keys", || {
            etcd.run_etcdctl(&["del", "--prefix", "/counterfoil/"]).exit_code == 0
        });
        injector.wait_until_stable();
    });
}
