//! The lines of a bundle, which proves every match offline.

use std::collections::BTreeSet;

use counterfoil_api::ErrorCode;
use counterfoil_log::{
    block::Content,
    search::{HeadRef, Hit, Search},
};
use counterfoil_verify::{
    SignedCheckpoint,
    bundle::{self, BundleHeader, BundleMatch},
    leaf::Time,
    merkle,
    query::Query,
};

use crate::{
    app::App,
    feed_state::{find_last_cosigned_checkpoint, is_quorum_expected, wait_for_checkpoints},
    problem::Problem,
};

/// Returns the abbreviated head of `checkpoint`.
pub fn to_head_ref(checkpoint: &SignedCheckpoint) -> HeadRef {
    HeadRef::new(checkpoint.origin(), &checkpoint.head())
}

/// Returns the checkpoints that a bundle's proofs lead to, in the order of a search's heads. An open feed must have
/// the quorum for all its entries. A closed feed or a shard's is covered only as far as the quorum has cosigned it.
pub async fn collect_provable_checkpoints(app: &App) -> Result<Vec<SignedCheckpoint>, Problem> {
    let (open_feeds, closed_feeds): (Vec<_>, Vec<_>) =
        app.store().list_feeds().into_iter().partition(|feed| is_quorum_expected(app, feed.origin()));
    let mut checkpoints = wait_for_checkpoints(app, &open_feeds).await;
    let metadata = app.store().metadata();
    for checkpoint in &checkpoints {
        let signatures = &checkpoint.note().signatures;
        let has_quorum = metadata
            .roster
            .policy()
            .is_quorum_met(|key| signatures.iter().any(|signature| key.matches_signature(signature)));
        if !has_quorum {
            let detail = format!(
                "the quorum has not cosigned all of {}; try again when more replicas are up",
                checkpoint.origin()
            );
            return Err(Problem::new(ErrorCode::NoQuorum, detail));
        }
    }
    checkpoints.extend(closed_feeds.iter().filter_map(|feed| find_last_cosigned_checkpoint(app, feed)));
    checkpoints.sort_by_cached_key(to_head_ref);
    checkpoints.dedup_by_key(|checkpoint| to_head_ref(checkpoint));
    Ok(checkpoints)
}

/// Builds a bundle's first line, with the records that lead to the key of each of `checkpoints`.
pub fn build_header(
    app: &App,
    query: &Query,
    evaluated_at: Time,
    search: &Search,
    checkpoints: Vec<SignedCheckpoint>,
) -> Result<BundleHeader, Problem> {
    let metadata = app.store().metadata();
    let mut records = Vec::new();
    let mut record_ids = BTreeSet::new();
    for record in checkpoints.iter().flat_map(|checkpoint| metadata.roster.get_trust_chain(checkpoint.origin())) {
        let is_new = record_ids.insert(record.id());
        if is_new {
            records.push(record);
        }
    }
    let anchor = search.scope().find_anchor(query)?.map(|entry| String::from_utf8_lossy(entry.body()).into());
    Ok(BundleHeader {
        format: bundle::FORMAT.into(),
        at: evaluated_at,
        query: query.clone(),
        anchor,
        checkpoints,
        records,
    })
}

/// Builds the line that proves `hit` under its checkpoint in the header.
pub fn build_match(search: &Search, hit: &Hit) -> Result<BundleMatch, Problem> {
    let (feed, head) = &search.scope().heads[hit.head_index];
    let index = hit.matched_entry.index;
    let entry = hit.matched_entry.entry();
    let Content::Present { salt, body } = entry.content else { unreachable!("an erased entry matches no query") };
    let leaf = entry.encode_leaf();
    Ok(BundleMatch {
        id: hit.id,
        receipt: String::from_utf8_lossy(body).into(),
        leaf: String::from_utf8_lossy(&leaf).into(),
        salt,
        checkpoint: hit.head_index,
        index,
        path: feed.prove_inclusion(merkle::hash_leaf(&leaf), index, head)?,
    })
}
