//! A shard's events, as one JSON value per line. A member that replays the entries which the minter's ledger produces
//! must reach the same state.
#![no_main]

use std::{fs, sync::LazyLock};

use counterfoil_fuzz::{corpus::write_seeds, frames::list_block_payloads};
use counterfoil_log::block::Block;
use counterfoil_shard::{SYSTEM_WRITER, ledger::Ledger};
use counterfoil_verify::{
    Hash, Proof,
    leaf::{self, LeafHeader, Time},
    proof::ProofExtra,
    roster::{EpochFeed, Roster},
};
use serde_json::Value;

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/0.1.0");
/// At least this many of the fixture's events must apply, or the seed does not reach the ledger's rules.
const MIN_SEED_EVENTS: u64 = 5;

static SHARD: LazyLock<ShardFixture> = LazyLock::new(ShardFixture::load);

struct ShardFixture {
    feed: EpochFeed,
    /// The time of the fixture's capability, at which the fixture's requests are fresh.
    time: Time,
}

impl ShardFixture {
    fn load() -> Self {
        let proof_text = fs::read_to_string(format!("{FIXTURE_DIRECTORY}/proofs/capability.tlog-proof")).unwrap();
        let proof: Proof = proof_text.parse().unwrap();
        let extra = ProofExtra::from_proof(&proof).unwrap();
        let roster = Roster::from_chain(&extra.records).unwrap();
        let feed = roster.get_epoch_feed(proof.checkpoint.origin()).unwrap().clone();
        let (header_bytes, _) = leaf::split_leaf(extra.leaf).unwrap();
        Self { feed, time: LeafHeader::decode(header_bytes).unwrap().time }
    }
}

libfuzzer_sys::fuzz_target!(init: seed_corpus(), |data: &[u8]| {
    apply_events(data);
});

/// Applies the events in `data` to a minter's ledger, and replays the entries on a member's. Returns the number of
/// entries replayed.
fn apply_events(data: &[u8]) -> u64 {
    let ShardFixture { feed, time } = &*SHARD;
    let mut minter_ledger = Ledger::default();
    let mut member_ledger = Ledger::default();
    for event in data.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
        let batch = minter_ledger.size;
        let Ok(entry) = minter_ledger.apply_event(feed, *time, batch, event) else { continue };
        let header = LeafHeader { kind: entry.kind(), time: *time, writer: SYSTEM_WRITER };
        // A minter looks up the requester before `apply_event`, but a member does so during replay. Replay can
        // therefore reject an event that this target applied.
        let replay_result = member_ledger.replay_entry(feed, header, &entry.to_json(), &mut Vec::new());
        if replay_result.is_err() {
            return member_ledger.size;
        }
    }
    assert_eq!(minter_ledger.compute_hash(), member_ledger.compute_hash());
    member_ledger.size
}

fn seed_corpus() {
    let feed_directory = format!("{FIXTURE_DIRECTORY}/replica/feeds/{:.32}.00", Hash::digest(SHARD.feed.key.name()));
    let segment = fs::read(format!("{feed_directory}/0000000000000000.segment")).unwrap();
    let mut events = String::new();
    for block in list_block_payloads(&segment).into_iter().filter_map(Block::decode) {
        for entry in block.entries() {
            let body: Value = serde_json::from_slice(entry.body().unwrap()).unwrap();
            events += &format!("{}\n", body["event"]);
        }
    }
    let replayed_count = apply_events(events.as_bytes());
    assert!(replayed_count >= MIN_SEED_EVENTS, "only {replayed_count} of the fixture's events apply");
    write_seeds("ledger", [events]);
}
