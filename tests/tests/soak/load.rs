//! The soak's clients: writers, racing redeemers and agents. They record every acknowledged operation.

use std::{
    collections::BTreeSet,
    fmt,
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use counterfoil_tests::{
    broker::{AgentConnection, BrokerFixture, build_sql_call, expect_str},
    history::RedemptionHistory,
    process::{Cluster, wait_for_convergence},
    shard::BlockingRequester,
};
use parking_lot::Mutex;
use reqwest::{StatusCode, blocking::Client};
use serde_json::{Value, json};

pub const REPLICA_COUNT: usize = 3;
/// The replica that loses its disk and is restored from a backup.
pub const RESTORED_REPLICA_INDEX: usize = 1;
const BROKER_COUNT: usize = 2;
/// The pause after each operation. Without it the clients would starve the replicas of CPU time.
const OPERATION_DELAY: Duration = Duration::from_millis(40);

#[derive(Clone, Copy)]
pub enum ClientRole {
    Writer { replica_index: usize },
    Redeemer { replica_index: usize },
    Agent { broker_index: usize },
}

/// Returns one writer and two redeemers for each replica, and one agent for each broker.
pub fn list_clients() -> Vec<ClientRole> {
    let mut clients = Vec::new();
    for replica_index in 0..REPLICA_COUNT {
        clients.push(ClientRole::Writer { replica_index });
        clients.extend([ClientRole::Redeemer { replica_index }; 2]);
    }
    clients.extend((0..BROKER_COUNT).map(|broker_index| ClientRole::Agent { broker_index }));
    clients
}

/// The number of operations of each kind that have succeeded.
pub struct SuccessCounts {
    pub receipts: usize,
    pub redemptions: usize,
    pub statements: usize,
}

/// The state that all clients share.
pub struct Workload {
    http_client: Client,
    replica_urls: Vec<String>,
    token: String,
    /// One requester for each replica.
    requesters: Vec<BlockingRequester>,
    broker_sockets: [PathBuf; BROKER_COUNT],
    /// Makes each receipt and each row unique.
    next_number: AtomicUsize,
    acknowledged_ids: Mutex<Vec<String>>,
    pub redemption_history: RedemptionHistory,
    committed_count: AtomicUsize,
}

impl Workload {
    pub fn new(fixture: &BrokerFixture) -> Self {
        let cluster = &fixture.shard.cluster;
        Self {
            http_client: Client::builder().no_proxy().tls_certs_only([]).build().unwrap(),
            replica_urls: cluster.replicas.iter().map(|replica| replica.url.clone()).collect(),
            token: cluster[0].token.clone(),
            requesters: (0..REPLICA_COUNT).map(|index| fixture.shard.create_requester(index)).collect(),
            broker_sockets: ["a.sock", "b.sock"].map(|name| fixture.path(name)),
            next_number: AtomicUsize::new(0),
            acknowledged_ids: Mutex::default(),
            redemption_history: RedemptionHistory::default(),
            committed_count: AtomicUsize::new(0),
        }
    }

    /// Runs one operation, and then pauses. The operation may fail, because a fault may be in effect.
    pub fn run_operation(&self, client: ClientRole) {
        match client {
            ClientRole::Writer { replica_index } => self.append_receipt(replica_index),
            ClientRole::Redeemer { replica_index } => {
                self.redemption_history.run_random_operation(&self.requesters[replica_index]);
            }
            ClientRole::Agent { broker_index } => self.insert_row(broker_index),
        }
        std::thread::sleep(OPERATION_DELAY);
    }

    fn append_receipt(&self, replica_index: usize) {
        // Only a receipt that the quorum has acknowledged survives the loss of its writer's disk.
        let query = if replica_index == RESTORED_REPLICA_INDEX { "?wait=quorum" } else { "" };
        let url = format!("{}/v1/receipts{query}", self.replica_urls[replica_index]);
        let number = self.next_number.fetch_add(1, Relaxed);
        let request = self.http_client.post(url).bearer_auth(&self.token).json(&json!({"soak": true, "n": number}));
        let Ok(response) = request.send() else { return };
        if response.status() != StatusCode::CREATED {
            return;
        }
        let Ok(body) = response.json::<Value>() else { return };
        self.acknowledged_ids.lock().push(expect_str(&body["id"]).into());
    }

    fn insert_row(&self, broker_index: usize) {
        let Ok(mut connection) = AgentConnection::connect(&self.broker_sockets[broker_index]) else { return };
        let number = self.next_number.fetch_add(1, Relaxed);
        // `write` uses a pooled connection, and `own` leases a role.
        let scope = if number.is_multiple_of(2) { "write" } else { "own" };
        connection.send_call(&build_sql_call(scope, &format!("INSERT INTO orders VALUES ({number})")));
        let reply = connection.read_final_reply();
        if reply["status"] == "committed" {
            self.committed_count.fetch_add(1, Relaxed);
        }
    }

    pub fn count_successes(&self) -> SuccessCounts {
        SuccessCounts {
            receipts: self.acknowledged_ids.lock().len(),
            redemptions: self.redemption_history.redeemed_count(),
            statements: self.committed_count.load(Relaxed),
        }
    }

    /// Asserts that every replica has every acknowledged receipt, once the replicas have converged.
    pub fn assert_no_receipt_is_lost(&self, cluster: &Cluster) {
        wait_for_convergence(&cluster.replicas);
        let parse_id = |line: &str| expect_str(&serde_json::from_str::<Value>(line).unwrap()["id"]).to_owned();
        let acknowledged_ids = self.acknowledged_ids.lock();
        for replica in &cluster.replicas {
            let results = replica.run_cli(["query", "soak=true"]).expect_success();
            let stored_ids: BTreeSet<_> = results.lines().map(parse_id).collect();
            let lost_id = acknowledged_ids.iter().find(|id| !stored_ids.contains(*id));
            assert_eq!(lost_id, None, "{} lacks an acknowledged receipt", replica.url);
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let SuccessCounts { receipts, redemptions, statements } = self.count_successes();
        write!(formatter, "{receipts} receipts, {redemptions} redemptions, {statements} statements")
    }
}
