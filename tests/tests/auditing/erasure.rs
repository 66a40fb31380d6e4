//! Erasure, checked through the API and in the replicas' files.

use std::{fs, path::Path};

use counterfoil_client::owner::OwnerError;
use counterfoil_log::{
    Replica, ReplicaOptions, StoreLimits, Submission, ValidatedReceipt,
    block::{Block, Content},
};
use counterfoil_tests::{
    faulty_disk::{DiskFault, FaultyDisk},
    process::{Cluster, ReplicaProcess, wait_for_convergence},
    wait_until,
};
use counterfoil_verify::{
    Checkpoint, Hash, SigningKey,
    record::{Change, OwnerCommand, Placements, Record},
};
use memchr::memmem;
use rand::{SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use crate::support::{query_ids, save_proof};

/// The value that must not remain on any disk.
const SECRET: &str = "person-4711";
/// The magic bytes and the kind that start a block frame. The payload's length follows them.
const BLOCK_FRAME_PREFIX: [u8; 3] = [0xcf, 0x01, 0x02];
const FRAME_HEADER_BYTES: usize = 15;
/// The bound on the crash points that the power-loss test tries.
const MAX_DISK_OPERATIONS: u64 = 10_000;

/// Returns the content of every file under `path`. It skips files that the replica deletes meanwhile.
fn read_files_recursively(path: &Path) -> Vec<Vec<u8>> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().flat_map(|entry| read_files_recursively(&entry.path())).collect(),
        Err(_) => fs::read(path).into_iter().collect(),
    }
}

/// Decodes the block frame at the start of `bytes`.
fn decode_block_frame(bytes: &[u8]) -> Option<Block> {
    let payload_length = u32::from_le_bytes(*bytes[BLOCK_FRAME_PREFIX.len()..].first_chunk()?);
    Block::decode(bytes.get(FRAME_HEADER_BYTES..)?.get(..payload_length as usize)?)
}

/// Returns true if `file` contains the index key of `id`, or a block with [`SECRET`] in a body.
fn contains_receipt_data(file: &[u8], id: &Hash) -> bool {
    // An index file stores the top 39 bits of an id in five little-endian bytes.
    let index_key = &(id.prefix_u64() >> 25).to_le_bytes()[..5];
    let has_secret = |block: Block| {
        block.entries().filter_map(|entry| entry.body()).any(|body| memmem::find(body, SECRET.as_bytes()).is_some())
    };
    let mut blocks =
        memmem::find_iter(file, &BLOCK_FRAME_PREFIX).filter_map(|offset| decode_block_frame(&file[offset..]));
    blocks.any(has_secret) || memmem::find(file, index_key).is_some()
}

fn is_on_disk(replica: &ReplicaProcess, id: &str) -> bool {
    let id = id.parse().unwrap();
    read_files_recursively(&replica.data_directory).iter().any(|file| contains_receipt_data(file, &id))
}

fn measure_disk_usage(replica: &ReplicaProcess) -> usize {
    read_files_recursively(&replica.data_directory).iter().map(Vec::len).sum()
}

#[test]
fn erased_body_is_removed_from_every_disk_and_never_replicated_back() {
    let mut cluster = Cluster::start(3, &[]);
    // Hashes compress poorly, so this receipt dominates the size of the data directory.
    let filler: String = (0..4000u32).map(|number| Hash::digest(number.to_le_bytes()).to_string()).collect();
    let secret_receipt = json!({"subject": SECRET, "filler": filler});
    let kept_id = cluster[0].append_receipt(&json!({"subject": "other"}));
    let erased_id = cluster[0].append_receipt(&secret_receipt);
    cluster[1].append_receipt(&secret_receipt);
    wait_for_convergence(&cluster.replicas);
    let placement = cluster[0].get_json(&format!("/v1/receipts/{erased_id}"))["placements"][0].take();
    let feed_hash = Hash::digest(placement["origin"].as_str().unwrap());
    let entry_path = format!("/v1/feeds/{feed_hash}/entries/{}", placement["index"]);
    let old_heads = cluster[0].get_json("/v1/heads")["as_of"].as_str().unwrap().to_owned();
    save_proof(&cluster, &cluster[0], &kept_id, "before.tlog-proof");
    cluster.replicas[2].stop();
    let initial_disk_usage = measure_disk_usage(&cluster[0]);

    let erase_args = ["erase", &format!("subject={SECRET}"), "--reason", "asked to be forgotten", "--json"];
    let dry_run = cluster[0].run_cli(erase_args).assert_exit_code(0).parse_json();
    assert_eq!(dry_run["dry_run"], true);
    assert_eq!(dry_run["receipts"], 1);
    assert!(cluster.replicas.iter().all(|replica| is_on_disk(replica, &erased_id)));
    let later_id = cluster[0].append_receipt(&json!({"subject": ["person-47", "11"]}));
    cluster[0]
        .run_cli([&erase_args[..], &["--confirm", dry_run["confirm"].as_str().unwrap()]].concat())
        .expect_success();
    assert_eq!(cluster[0].http_get(&format!("/v1/receipts/{erased_id}")).status(), 404);

    cluster.replicas[2].restart();
    let new_replica = cluster[0].add_replica("replica-4", &[], &[]);
    cluster.replicas.push(new_replica);
    wait_for_convergence(&cluster.replicas);
    for replica in &cluster.replicas {
        wait_until("the body to be removed from the disk", || !is_on_disk(replica, &erased_id));
        assert_eq!(query_ids(replica, &["--as-of", &old_heads]), [&*kept_id]);
        assert_eq!(query_ids(replica, &[]), [&*kept_id, &*later_id]);
        replica.run_cli(["proof", &erased_id]).assert_exit_code(3);
        let response = replica.http_get(&entry_path);
        assert_eq!(response.status(), 410);
        assert_eq!(response.json::<Value>().unwrap()["tombstone"]["reason"], "asked to be forgotten");
        let report = replica.run_cli(["audit", &replica.url, "--json"]).assert_exit_code(0).parse_json();
        let erased_count: u64 =
            report["feeds"].as_array().unwrap().iter().map(|feed| feed["erased"].as_u64().unwrap()).sum();
        assert_eq!(erased_count, 2);
    }
    assert!(measure_disk_usage(&cluster[0]) < initial_disk_usage / 2);
    save_proof(&cluster, &cluster[3], &kept_id, "after.tlog-proof");
    cluster.run_offline(["verify", "before.tlog-proof", "after.tlog-proof"]).expect_success();
    cluster.replicas[2].stop();
    cluster.run_offline(["audit", "replica-3"]).expect_success();
}

#[test]
fn erasure_requires_an_owner_a_filter_and_a_confirmation() {
    let cluster = Cluster::start(1, &[]);
    let replica = &cluster[0];
    let ids = replica.append_receipts([json!({"number": 1}), json!({"number": 2})]);
    let run_erase = |flags: &[&str]| replica.run_cli([&["erase", "--reason", "retention"], flags].concat());
    let assert_erases = |filters: &[&str], expected_count: u64| {
        let report = run_erase(&[filters, &["--yes", "--json"]].concat()).assert_exit_code(0).parse_json();
        assert_eq!(report["dry_run"], false, "{filters:?}");
        assert_eq!(report["receipts"], expected_count, "{filters:?}");
    };
    run_erase(&["--yes"]).assert_exit_code(2).assert_output_contains(&OwnerError::EmptyErasureQuery.to_string());
    replica.run_cli(["keygen", "non-owner.key"]).expect_success();
    run_erase(&["--id", &ids[0], "--yes", "--key", "non-owner.key"]).assert_exit_code(5);
    assert_erases(&["--older-than", "1d"], 0);
    let dry_run = run_erase(&["--id", &ids[0], "--json"]).assert_exit_code(0).parse_json();
    run_erase(&["--id", &ids[1], "--confirm", dry_run["confirm"].as_str().unwrap()])
        .assert_exit_code(2)
        .assert_output_contains(&OwnerError::ConfirmationMismatch.to_string());
    // `--older-than DATE` excludes that day.
    let (logged_date, _) = dry_run["sample"][0]["placements"][0]["time"].as_str().unwrap().split_once('T').unwrap();
    assert_erases(&["--older-than", logged_date], 0);
    assert_eq!(query_ids(replica, &[]), ids);

    run_erase(&["--id", &ids[0], "--yes"]).assert_exit_code(0).assert_output_contains("Erased 1 receipt");
    assert_eq!(query_ids(replica, &[]), [&*ids[1]]);
    // Entries of other kinds, such as the admin token's, are never erased.
    assert_erases(&["--older-than", "0s"], 1);
    let tokens = replica.run_cli(["token", "list", "--json"]).assert_exit_code(0).parse_json();
    assert_eq!(tokens.as_array().unwrap().len(), 1);
}

/// A receipt in the replica's own feed.
struct LoggedReceipt {
    id: Hash,
    index: u64,
}

fn open_replica(disk: &FaultyDisk) -> Replica {
    let options = ReplicaOptions {
        limits: StoreLimits { segment_entries: 8, ..StoreLimits::default() },
        ..ReplicaOptions::new(counterfoil_api::now)
    };
    Replica::open(disk.replica_directory(), options).unwrap()
}

fn append_receipt(replica: &Replica, number: u32, subject: &str) -> LoggedReceipt {
    let json = json!({"number": number, "subject": subject}).to_string();
    let receipt = ValidatedReceipt::new("receipt", json.into()).unwrap();
    let id = receipt.id();
    let submission = Submission { writer: "ci".into(), kind: "receipt", receipts: vec![receipt] };
    let results = replica.append_submissions(&[submission]).remove(0).unwrap();
    LoggedReceipt { id, index: results[0].index }
}

/// Commits a tombstone for `receipts`, and for entry 0, which is not a receipt and so must not be erased.
fn commit_tombstone(replica: &Replica, disk: &FaultyDisk, receipts: &[LoggedReceipt]) {
    let owner_key_bytes = disk.replica_directory().read("owner.key").unwrap().unwrap();
    let owner_key = SigningKey::from_secret_text(str::from_utf8(&owner_key_bytes).unwrap()).unwrap();
    let feed = replica.get_own_feed().unwrap();
    let checkpoint = Checkpoint { origin: feed.origin().to_string(), head: feed.head() };
    let mut indexes = vec![(0, 1)];
    indexes.extend(receipts.iter().map(|receipt| (receipt.index, receipt.index + 1)));
    let command = OwnerCommand::Erase { reason: "test".into(), placements: vec![Placements { checkpoint, indexes }] };
    let owner_record = replica.store().metadata().roster.cluster_id();
    let record = Record::new(replica.now(), Change::Command { owner_record, command }).signed_with(&owner_key);
    replica.commit_record("ci", &record).unwrap();
}

#[test]
fn power_loss_at_any_step_of_an_erasure_only_delays_it() {
    let initial_disk = FaultyDisk::default();
    let replica = open_replica(&initial_disk);
    replica.start(None).unwrap();
    let mut erased_receipts = Vec::new();
    let mut kept_receipts = Vec::new();
    for number in 0..43 {
        if number % 13 == 3 {
            erased_receipts.push(append_receipt(&replica, number, SECRET));
        } else {
            kept_receipts.push(append_receipt(&replica, number, "other"));
        }
    }
    replica.store().run_maintenance().unwrap();
    commit_tombstone(&replica, &initial_disk, &erased_receipts);

    let mut rng = StdRng::seed_from_u64(1);
    for step in 0..MAX_DISK_OPERATIONS {
        let crashing_disk = initial_disk.simulate_restart();
        let interrupted_replica = open_replica(&crashing_disk);
        crashing_disk.inject_fault(crashing_disk.operation_count() + step, DiskFault::Crash);
        // Maintenance fails if it reaches the injected crash.
        let _ = interrupted_replica.store().run_maintenance();
        let has_crashed = crashing_disk.has_crashed();

        let disk = crashing_disk.simulate_power_loss(&mut rng);
        let replica = open_replica(&disk);
        let count_placements = |receipt: &LoggedReceipt| replica.store().find_placements(&receipt.id).unwrap().len();
        assert!(erased_receipts.iter().all(|receipt| count_placements(receipt) == 0), "step {step}");
        replica.store().run_maintenance().unwrap();
        for file in disk.read_all_files().values() {
            assert!(!erased_receipts.iter().any(|receipt| contains_receipt_data(file, &receipt.id)), "step {step}");
        }
        assert!(kept_receipts.iter().all(|receipt| count_placements(receipt) == 1), "step {step}");
        let first_block = replica.get_own_feed().unwrap().read_block(0).unwrap();
        assert!(matches!(first_block.entry(0).content, Content::Present { .. }), "step {step}");
        if !has_crashed {
            assert!(step > 20, "the erasure took only {step} disk operations");
            return;
        }
    }
    panic!("the erasure did not finish within {MAX_DISK_OPERATIONS} disk operations");
}
