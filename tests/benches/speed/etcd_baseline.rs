//! The baseline for mints and redemptions: put-if-absent transactions on etcd.

use std::{cell::Cell, time::Instant};

use bytes::Bytes;
use counterfoil_mint::storage::etcd::{
    EtcdClient, EtcdConfig,
    proto::{Compare, Operation, Transaction},
};
use counterfoil_tests::etcd::EtcdCluster;
use futures_util::future::join_all;

const TRANSACTION_COUNT: usize = 10_000;
const VALUE: &[u8] = &[b'x'; 400];
/// The index of the "is leader" column of `etcdctl endpoint status`.
const IS_LEADER_COLUMN: usize = 4;

/// Returns the transactions per second that `client_count` concurrent clients of etcd's leader achieve.
pub fn measure_put_if_absent_rate(etcd: &EtcdCluster, client_count: usize) -> f64 {
    let config = EtcdConfig { endpoints: vec![find_leader_endpoint(etcd)], ..EtcdConfig::default() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("start a tokio runtime");
    runtime.block_on(async {
        let client = EtcdClient::new(&config).expect("create the etcd client");
        let remaining_count = Cell::new(TRANSACTION_COUNT);
        let run_client = |_| async {
            while remaining_count.get() > 0 {
                remaining_count.update(|count| count - 1);
                let response = client.execute_transaction(build_put_if_absent()).await.expect("run a transaction");
                assert!(response.succeeded, "a random key already exists");
            }
        };
        let start = Instant::now();
        join_all((0..client_count).map(run_client)).await;
        TRANSACTION_COUNT as f64 / start.elapsed().as_secs_f64()
    })
}

fn find_leader_endpoint(etcd: &EtcdCluster) -> String {
    let status = etcd.run_etcdctl(&["endpoint", "status"]).expect_success();
    let leader_line = status.lines().find(|line| line.split(", ").nth(IS_LEADER_COLUMN) == Some("true"));
    let endpoint = leader_line.and_then(|line| line.split(',').next());
    endpoint.unwrap_or_else(|| panic!("etcd reports no leader: {status}")).into()
}

fn build_put_if_absent() -> Transaction {
    let key = Bytes::from(format!("nonce/{:032x}", rand::random::<u128>()));
    Transaction {
        conditions: vec![Compare::value_equals(key.clone(), None)],
        on_success: vec![Operation::put(key, Bytes::from_static(VALUE), None)],
        on_failure: Vec::new(),
    }
}
