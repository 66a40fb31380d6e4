//! A sample replica on an in-memory disk, and a workload to run on a modified copy of it.

use std::{path::PathBuf, sync::LazyLock};

use counterfoil_log::{
    Chunk, Replica, ReplicaOptions, Result, Store, StoreLimits, Submission, ValidatedReceipt,
    audit::audit_directory,
    search::{HeadRefSet, Search, SearchScope},
};
use counterfoil_verify::{Policy, SigningKey, leaf::RECEIPT_KIND, query::Query, record::Record};

use crate::{
    memory_disk::MemoryDisk,
    samples::{NOW, RECEIPTS},
};

pub static SAMPLE_REPLICA: LazyLock<SampleReplica> = LazyLock::new(SampleReplica::new);

/// A replica that has logged [`RECEIPTS`] in several segments. It is identical in every run.
pub struct SampleReplica {
    /// The path and contents of each file, ordered by path.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    pub policy: Policy,
    pub records: Vec<Record>,
    /// The first chunk of its feed.
    pub chunk: Chunk,
}

impl SampleReplica {
    fn new() -> Self {
        let disk = MemoryDisk::default();
        let replica = open_replica(&disk).unwrap();
        replica.start(None).unwrap();
        for receipt in RECEIPTS.lines() {
            append_receipt(&replica, receipt).unwrap();
        }
        let store = replica.store();
        store.run_maintenance().unwrap();
        store.flush().unwrap();
        let feed = replica.get_own_feed().unwrap();
        let chunk = store.export_chunk(&feed, 0, feed.signed_head().unwrap()).unwrap();

        // The last segment ends in preallocated zeros, which would only slow each run.
        let mut files = disk.read_all_files();
        let (_, last_segment) = files
            .iter_mut()
            .rfind(|(path, _)| path.extension().is_some_and(|extension| extension == "segment"))
            .unwrap();
        while last_segment.ends_with(&[0; 32]) {
            last_segment.pop();
        }
        let roster = &store.metadata().roster;
        Self { files, policy: roster.policy().clone(), records: roster.records().cloned().collect(), chunk }
    }

    /// Returns a new disk with a copy of the replica's files.
    pub fn copy_disk(&self) -> MemoryDisk {
        MemoryDisk::from_files(self.files.clone())
    }

    /// Reads the secret key in the file `file_name` of the data directory.
    pub fn read_key(&self, file_name: &str) -> SigningKey {
        let bytes = self.copy_disk().replica_directory().read(file_name).unwrap().unwrap();
        SigningKey::from_secret_text(str::from_utf8(&bytes).unwrap()).unwrap()
    }
}

/// Opens the replica on `disk`, with small segments, a fixed clock and a fixed random seed.
pub fn open_replica(disk: &MemoryDisk) -> Result<Replica> {
    let limits = StoreLimits { segment_entries: 4, ..StoreLimits::default() };
    let options = ReplicaOptions { limits, seed: [1; 32].into(), ..ReplicaOptions::new(|| NOW) };
    Replica::open(disk.replica_directory(), options)
}

/// Audits, opens, searches, exports, scrubs and appends to the replica on `disk`. Returns an error only if
/// opening it or the final maintenance fails. The other operations may fail, but must not panic.
pub fn run_workload(disk: &MemoryDisk) -> Result<()> {
    let _ = audit_directory(&disk.replica_directory(), &SAMPLE_REPLICA.policy, |_, _| {});
    let replica = open_replica(disk)?;
    let store = replica.store();
    for filters in [vec![], vec![("where".into(), "actor=agent-7".into())]] {
        let _ = prove_matches(store, filters);
    }
    for feed in store.list_feeds() {
        if let Some(signed_head) = feed.signed_head() {
            let _ = store.export_chunk(&feed, 0, signed_head);
        }
    }
    while !store.scrub_next_segment() {}
    let _ = append_receipt(&replica, "{}");
    store.run_maintenance()
}

/// Searches `store` with `filters`, and builds a proof of each hit.
fn prove_matches(store: &Store, filters: Vec<(String, String)>) -> Result<()> {
    let scope = SearchScope::new(store, &store.current_heads(), &HeadRefSet::default())?;
    let mut search = Search::new(scope, Query::try_from(filters)?, false, None)?;
    while let Some(hit) = search.next_hit()? {
        let _ = store.build_proof(&hit.placements, true);
    }
    Ok(())
}

fn append_receipt(replica: &Replica, json: &str) -> Result<()> {
    let receipts = vec![ValidatedReceipt::new(RECEIPT_KIND, json.to_owned().into()).unwrap()];
    let submission = Submission { writer: "fuzz".into(), kind: RECEIPT_KIND, receipts };
    replica.append_submissions(&[submission]).remove(0)?;
    Ok(())
}
