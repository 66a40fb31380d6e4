//! A receipt by its id, and its proof.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use counterfoil_api::{ErrorCode, LoggedReceipt, Placement};
use counterfoil_log::StoredEntry;
use counterfoil_verify::Hash;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::IntoParams;

use crate::{
    app::App,
    auth::Reader,
    feed_state::PROOF_QUORUM_TIMEOUT,
    media_type,
    problem::Problem,
    request::{PathResult, QueryParameters},
};

/// Get a receipt and all its placements.
#[utoipa::path(
    get, path = "/v1/receipts/{id}", params(("id" = Hash, Path)),
    responses((status = 200, description = "The receipt", body = LoggedReceipt)),
)]
pub async fn get_receipt(
    _: Reader,
    State(app): State<Arc<App>>,
    path: PathResult<String>,
) -> Result<Json<LoggedReceipt>, Problem> {
    let id = path?.parse()?;
    app.run_lookup(move |app| build_logged_receipt(app, id, &find_receipt_placements(app, &id)?)).await.map(Json)
}

/// The query parameters of a receipt's proof.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ProofParameters {
    /// `false` omits the receipt's content.
    body: Option<bool>,
}

/// Get a receipt's `.tlog-proof`, after waiting up to a second for the quorum.
#[utoipa::path(
    get, path = "/v1/receipts/{id}/proof", params(("id" = Hash, Path), ProofParameters),
    responses(
        (status = 200, description = "The proof", body = String, content_type = "text/plain"),
        (status = 202, description = "A proof that lacks the quorum", body = String, content_type = "text/plain"),
    ),
)]
pub async fn get_receipt_proof(
    _: Reader,
    State(app): State<Arc<App>>,
    path: PathResult<String>,
    QueryParameters(parameters): QueryParameters<ProofParameters>,
) -> Result<Response, Problem> {
    let id = path?.parse()?;
    let include_body = parameters.body.unwrap_or(true);
    respond_with_proof(&app, include_body, move |app| find_receipt_placements(app, &id)).await
}

/// Returns the placements of the receipt `id`, of which there is at least one.
fn find_receipt_placements(app: &App, id: &Hash) -> Result<Vec<StoredEntry>, Problem> {
    let placements = app.store().find_placements(id)?;
    if placements.is_empty() {
        return Err(Problem::not_found(format!("no receipt here has the id {id}")));
    }
    Ok(placements)
}

/// Builds the API's view of the receipt `id`. `entries` must not be empty, because the first provides the body.
pub fn build_logged_receipt(app: &App, id: Hash, entries: &[StoredEntry]) -> Result<LoggedReceipt, Problem> {
    let json = String::from_utf8_lossy(entries[0].body()).into_owned();
    let receipt = RawValue::from_string(json).map_err(Problem::invalid)?;
    let placements = entries.iter().map(|entry| build_placement(app, entry)).collect::<Result<_, _>>()?;
    Ok(LoggedReceipt { id, receipt, placements })
}

fn build_placement(app: &App, entry: &StoredEntry) -> Result<Placement, Problem> {
    let header = entry.header();
    Ok(Placement {
        origin: entry.feed.origin().to_string(),
        index: entry.index,
        writer: header.writer.into(),
        time: header.time,
        kind: header.kind.into(),
        branch: app.store().find_entry_branch_id(entry)?,
        superseded_by: app.store().find_superseding_record(entry)?,
    })
}

/// A proof's text, and the placements from which it was chosen.
struct EncodedProof {
    text: String,
    has_quorum: bool,
    placements: Vec<StoredEntry>,
}

/// Responds with the proof of the best placement that `find_placements` returns. The status is 202 if the proof still
/// lacks the quorum after [`PROOF_QUORUM_TIMEOUT`].
pub async fn respond_with_proof(
    app: &Arc<App>,
    include_body: bool,
    find_placements: impl Fn(&App) -> Result<Vec<StoredEntry>, Problem> + Clone + Send + 'static,
) -> Result<Response, Problem> {
    let build_proof = move |app: &App| encode_proof(app, find_placements(app)?, include_body);
    let mut proof = app.run_lookup(build_proof.clone()).await?;
    if !proof.has_quorum {
        app.gossip.wait_until(PROOF_QUORUM_TIMEOUT, || app.store().has_quorum(&proof.placements)).await;
        proof = app.run_lookup(build_proof).await?;
    }
    app.counters.proofs.inc();
    let status = if proof.has_quorum { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok((status, [(header::CONTENT_TYPE, media_type::TEXT)], proof.text).into_response())
}

fn encode_proof(app: &App, placements: Vec<StoredEntry>, include_body: bool) -> Result<EncodedProof, Problem> {
    if let [entry] = &placements[..]
        && let Some(record_id) = app.store().find_superseding_record(entry)?
    {
        let detail = format!(
            "entry {} of {} is in quarantine: the ceremony with the record {record_id} superseded it",
            entry.index,
            entry.feed.origin()
        );
        return Err(Problem::new(ErrorCode::Quarantined, detail));
    }
    let Some(result) = app.store().build_proof(&placements, include_body)? else {
        return Err(Problem::new(ErrorCode::Damaged, "the receipt's feed is being repaired; try again shortly"));
    };
    Ok(EncodedProof { text: result.proof.to_string(), has_quorum: result.has_quorum, placements })
}
