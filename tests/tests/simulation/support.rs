//! Helpers shared by the simulation tests.

use std::{sync::Arc, time::Duration};

use counterfoil_log::{Chunk, Feed, Replica, Store};
use counterfoil_tests::sim::Simulation;
use counterfoil_verify::Hash;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);

/// Returns the feed that machine `index` currently writes to.
pub fn get_own_feed(sim: &Simulation, index: usize) -> Arc<Feed> {
    sim.replica(index).get_own_feed().unwrap()
}

/// Exports the entries of `feed` from `start_index` on, as the chunks that a peer would receive.
pub fn export_chunks(store: &Store, feed: &Feed, start_index: u64) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    let mut next_index = start_index;
    while next_index < feed.size() {
        let chunk = store.export_chunk(feed, next_index, feed.signed_head().unwrap()).unwrap();
        next_index = chunk.signed_head.head.size;
        chunks.push(chunk);
    }
    chunks
}

/// Like [`export_chunks`], for the feed that `replica` currently writes to.
pub fn export_own_chunks(replica: &Replica, start_index: u64) -> Vec<Chunk> {
    export_chunks(replica.store(), &replica.get_own_feed().unwrap(), start_index)
}

/// Appends `count` new receipts on `replica`, which is not connected to the network, and returns their ids.
pub fn append_offline(sim: &mut Simulation, replica: &Replica, count: usize) -> Vec<Hash> {
    let submission = sim.generate_receipts(count);
    let ids = submission.receipts.iter().map(|receipt| receipt.id()).collect();
    replica.append_submissions(&[submission]).remove(0).unwrap();
    ids
}

/// Partitions machine `index` from all the others, and runs until its links have timed out.
pub fn isolate_machine(sim: &mut Simulation, index: usize) {
    let all_indexes: Vec<_> = (0..sim.machines.len()).collect();
    sim.network.partition(&[index], &all_indexes);
    sim.run_until("the isolated machine's links to time out", MINUTE, |sim| {
        sim.machines[index].get_status().peers.values().all(|peer| !peer.is_connected)
    });
    sim.run_for(SECOND);
}
