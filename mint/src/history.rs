//! Lookups in the entries that shards have logged. Any replica that holds the entries can do them, and each may block.

use counterfoil_api::{TraceResponse, TraceStep};
use counterfoil_log::{Store, StoredEntry, block};
use counterfoil_shard::{
    entry::{Entry, Event},
    signer::{SigningOutcome, get_remediation_hint, transitions::RequestState},
};
use counterfoil_verify::{Hash, key::SignedMessage, merkle, receipt, shard::REDEMPTION_KIND};

use crate::error::{RequestError, ServiceError};

/// The kind of the entry that carries the signer's state from one epoch to the next.
pub const HANDOVER_KIND: &str = "handover";

/// Returns the id of the batch that begins with `first_entry`: the hash of that leaf, which differs between the
/// branches of a forked feed.
pub fn compute_batch_id(first_entry: &block::Entry) -> Hash {
    merkle::hash_leaf(&first_entry.encode_leaf())
}

/// Returns the JSON of the signer state with `hash`, which a ceremony's coordinator logged.
pub fn find_handover_state(store: &Store, hash: Hash) -> Result<String, ServiceError> {
    let entries = store.find_entries_by_kind(HANDOVER_KIND, |_, _| true)?;
    match entries.iter().find(|entry| Hash::digest(entry.body()) == hash) {
        Some(entry) => Ok(String::from_utf8_lossy(entry.body()).into()),
        None => Err(ServiceError::HandoverMissing { hash }),
    }
}

/// Returns the proof of the final entry of feed `origin` that applied the attempt `signed_redemption`, if there is one
/// and the holder's signature is valid.
pub fn find_redemption_proof(
    store: &Store,
    origin: &str,
    signed_redemption: &SignedMessage,
) -> Result<Option<String>, ServiceError> {
    let entries = find_final_entries(store, origin, &Hash::digest(&signed_redemption.message))?;
    match entries.last() {
        Some(entry) if entry.header().kind == REDEMPTION_KIND && signed_redemption.is_valid() => {
            build_proof(store, entry)
        }
        _ => Ok(None),
    }
}

/// Builds the trace of the sign request `request_id` from the final entries of every epoch of every shard.
pub fn build_trace(store: &Store, request_id: &Hash) -> Result<TraceResponse, ServiceError> {
    let metadata = store.metadata();
    let records = metadata.roster.shards().values().flat_map(|shard| shard.activated_records());
    let mut steps = Vec::new();
    let mut signature = None;
    let mut capability = None;
    let mut latest = None;
    for epoch_feed in records.filter_map(|record| metadata.roster.get_epoch_feed_by_record(&record.id())) {
        for stored in find_final_entries(store, epoch_feed.key.name(), request_id)? {
            let Ok(Entry { shard, event, trace: Some(trace), grant, .. }) = serde_json::from_slice(stored.body())
            else {
                continue;
            };
            let entry_id = receipt::id(stored.body()).unwrap_or_default();
            let time = stored.header().time;
            steps.extend(trace.steps.iter().map(|state| TraceStep { state: *state, time, entry: entry_id }));
            if let Event::Resume { signing: Some(SigningOutcome::Sent(sent_signature)), .. } = event {
                signature = Some(sent_signature);
            } else if grant.is_some() {
                capability = build_proof(store, &stored)?;
            }
            latest = Some((shard, trace));
        }
    }
    let (shard, trace) = latest.ok_or(RequestError::TraceNotFound { request_id: *request_id })?;
    let remedy = match trace.state {
        RequestState::Acked => None,
        state => get_remediation_hint(state, trace.guard),
    };
    Ok(TraceResponse {
        id: *request_id,
        shard,
        requester: trace.requester,
        purpose: trace.purpose,
        state: trace.state,
        steps,
        guard: trace.guard.map(|code| code.to_string()),
        cause: trace.cause,
        remedy: remedy.map(Into::into),
        signature,
        capability,
    })
}

/// Returns the entries of feed `origin` about `subject` that are final and not in quarantine.
fn find_final_entries(store: &Store, origin: &str, subject: &Hash) -> Result<Vec<StoredEntry>, ServiceError> {
    let mut entries = store.find_entries_by_subject(origin, subject)?;
    entries.retain(|entry| {
        store.has_quorum(std::slice::from_ref(entry)) && matches!(store.find_superseding_record(entry), Ok(None))
    });
    Ok(entries)
}

fn build_proof(store: &Store, entry: &StoredEntry) -> Result<Option<String>, ServiceError> {
    let include_body = true;
    let result = store.build_proof(std::slice::from_ref(entry), include_body)?;
    Ok(result.map(|result| result.proof.to_string()))
}
