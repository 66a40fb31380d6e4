//! Acknowledging committed receipts: waiting for their quorum, and encoding their results.

use std::time::Duration;

use axum::http::StatusCode;
use counterfoil_api::AppendResponse;
use counterfoil_log::{AppendResult, ProofResult, StoredEntry};
use counterfoil_verify::Hash;

use super::options::{AppendOptions, WaitCondition};
use crate::{
    app::App,
    feed_state::{PROOF_QUORUM_TIMEOUT, is_cosignable},
    problem::Problem,
    response::write_json_line,
};

/// How long `wait=quorum` waits.
const WAIT_QUORUM_TIMEOUT: Duration = Duration::from_secs(5);

/// Counts `results` in the metrics, and waits for their quorum if `options` asks for that. Returns 202 if
/// `wait=quorum` timed out, and otherwise `default_status`.
pub async fn acknowledge_results(
    app: &App,
    options: AppendOptions,
    ids: &[Hash],
    results: &[AppendResult],
    default_status: StatusCode,
) -> StatusCode {
    let duplicate_count = results.iter().filter(|result| result.is_duplicate).count() as u64;
    app.counters.duplicates.inc_by(duplicate_count);
    app.counters.receipts.inc_by(results.len() as u64 - duplicate_count);

    let timeout = match options.wait {
        Some(WaitCondition::Quorum) => WAIT_QUORUM_TIMEOUT,
        None if options.proof => PROOF_QUORUM_TIMEOUT,
        None => return default_status,
    };
    let mut cosigned_count = 0;
    let are_all_cosigned = || {
        cosigned_count += count_cosigned_prefix(app, &ids[cosigned_count..], &results[cosigned_count..]);
        cosigned_count == ids.len()
    };
    let has_quorum = app.gossip.wait_until(timeout, are_all_cosigned).await;
    if options.wait.is_some() && !has_quorum { StatusCode::ACCEPTED } else { default_status }
}

/// Returns the length of the longest prefix of `results` whose receipts can be proved under the quorum.
fn count_cosigned_prefix(app: &App, ids: &[Hash], results: &[AppendResult]) -> usize {
    let store = app.store();
    let metadata = store.metadata();
    let mut prefix_length = 0;
    for feed_results in results.chunk_by(|left, right| left.origin == right.origin) {
        let origin = &feed_results[0].origin;
        let open_feed = store.list_branches(origin).pop().filter(|_| is_cosignable(app, origin));
        let quorum_size = open_feed.map(|feed| feed.get_quorum_size(metadata.roster.policy()));
        for result in feed_results {
            let has_quorum = match quorum_size {
                Some(quorum_size) => result.index < quorum_size,
                // A receipt in a closed feed may have been logged again in another feed.
                None => {
                    store.find_placements(&ids[prefix_length]).is_ok_and(|placements| store.has_quorum(&placements))
                }
            };
            if !has_quorum {
                return prefix_length;
            }
            prefix_length += 1;
        }
    }
    prefix_length
}

/// Appends the response line of the receipt `id` to `output`.
pub fn write_result_line(
    app: &App,
    options: AppendOptions,
    id: Hash,
    result: &AppendResult,
    output: &mut Vec<u8>,
) -> Result<(), Problem> {
    let mut response = AppendResponse {
        id,
        origin: &result.origin,
        index: result.index,
        duplicate: result.is_duplicate,
        proof: None,
        quorum: None,
    };
    if options.proof
        && let Some(proof_result) = build_writer_proof(app, &id, result)?
    {
        response.proof = Some(proof_result.proof.to_string());
        response.quorum = Some(proof_result.has_quorum);
        app.counters.proofs.inc();
    }
    write_json_line(output, &response)
}

/// Proves the receipt `id`, preferably at the placement in `result`. Only placements by the same writer are used,
/// because a write-only token must learn nothing about other writers.
fn build_writer_proof(app: &App, id: &Hash, result: &AppendResult) -> Result<Option<ProofResult>, Problem> {
    let is_result_placement =
        |entry: &StoredEntry| *entry.feed.origin() == result.origin && entry.index == result.index;
    let mut placements = app.store().find_placements(id)?;
    let writer =
        placements.iter().find(|entry| is_result_placement(entry)).map(|entry| entry.header().writer.to_owned());
    placements.retain(|entry| Some(entry.header().writer) == writer.as_deref());
    placements.sort_by_key(|entry| !is_result_placement(entry));
    Ok(app.store().build_proof(&placements, true)?)
}
