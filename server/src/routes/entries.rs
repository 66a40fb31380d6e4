//! An entry by its feed and index, which is the only way to address an erased receipt.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    response::Response,
};
use counterfoil_api::{LoggedReceipt, TombstoneInfo};
use counterfoil_log::{Feed, StoredEntry, block::Content};
use counterfoil_verify::{Hash, receipt, record::OwnerCommand};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    feeds::find_feed,
    receipts::{build_logged_receipt, respond_with_proof},
};
use crate::{
    app::App,
    auth::Reader,
    problem::Problem,
    request::{PathResult, QueryParameters},
};

/// The query parameter that selects a branch.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct BranchParameter {
    /// The branch, if the feed has forked.
    branch: Option<String>,
}

/// Get the entry at one placement, of any kind. For an erased entry the status is 410, with its tombstone.
#[utoipa::path(
    get, path = "/v1/feeds/{feed}/entries/{index}",
    params(("feed" = Hash, Path, description = "SHA-256 of the origin"), ("index" = u64, Path), BranchParameter),
    responses((status = 200, description = "The entry, with only this placement", body = LoggedReceipt)),
)]
pub async fn get_entry(
    _: Reader,
    State(app): State<Arc<App>>,
    path: PathResult<(String, u64)>,
    QueryParameters(BranchParameter { branch }): QueryParameters<BranchParameter>,
) -> Result<Json<LoggedReceipt>, Problem> {
    let Path((feed_id, index)) = path?;
    app.run_lookup(move |app| {
        let entry = read_entry(app, &feed_id, branch.as_deref(), index)?;
        let id = receipt::id(entry.body()).map_err(Problem::invalid)?;
        build_logged_receipt(app, id, &[entry]).map(Json)
    })
    .await
}

/// Get the `.tlog-proof` of the entry at one placement, such as an edit of a case.
#[utoipa::path(
    get, path = "/v1/feeds/{feed}/entries/{index}/proof",
    params(("feed" = Hash, Path, description = "SHA-256 of the origin"), ("index" = u64, Path), BranchParameter),
    responses(
        (status = 200, description = "The proof", body = String, content_type = "text/plain"),
        (status = 202, description = "A proof that lacks the quorum", body = String, content_type = "text/plain"),
    ),
)]
pub async fn get_entry_proof(
    _: Reader,
    State(app): State<Arc<App>>,
    path: PathResult<(String, u64)>,
    QueryParameters(BranchParameter { branch }): QueryParameters<BranchParameter>,
) -> Result<Response, Problem> {
    let Path((feed_id, index)) = path?;
    let find_placements = move |app: &App| Ok(vec![read_entry(app, &feed_id, branch.as_deref(), index)?]);
    respond_with_proof(&app, true, find_placements).await
}

/// Reads the entry at `index`, which must not be erased.
fn read_entry(app: &App, feed_id: &str, branch_id: Option<&str>, index: u64) -> Result<StoredEntry, Problem> {
    let mut feed = find_feed(app, feed_id)?;
    if let Some(branch_id) = branch_id {
        feed = find_branch(app, feed.origin(), branch_id)?;
    }
    let size = feed.size();
    if index >= size {
        return Err(Problem::not_found(format!(
            "{} has {size} entries here, and none at index {index}",
            feed.origin()
        )));
    }
    let entry = app.store().read_entry(&feed, index)?;
    if let Content::Erased { tombstone, .. } = entry.entry().content {
        return Err(Problem::erased(describe_tombstone(app, tombstone)));
    }
    Ok(entry)
}

fn find_branch(app: &App, origin: &str, branch_id: &str) -> Result<Arc<Feed>, Problem> {
    let has_branch_id =
        |feed: &Arc<Feed>| app.store().compute_branch_id(feed).is_ok_and(|id| id.as_deref() == Some(branch_id));
    let branch = app.store().list_branches(origin).into_iter().find(has_branch_id);
    branch.ok_or_else(|| Problem::not_found(format!("{origin} has no branch {branch_id:?} here")))
}

fn describe_tombstone(app: &App, record_id: Hash) -> Option<TombstoneInfo> {
    let metadata = app.store().metadata();
    let record = metadata.roster.get_record(&record_id)?;
    let Some(OwnerCommand::Erase { reason, .. }) = record.command() else { return None };
    let signers = record.note().signatures.iter().map(|signature| signature.name.clone()).collect();
    Some(TombstoneInfo { record: record_id, reason: reason.clone(), time: record.time(), signers })
}
