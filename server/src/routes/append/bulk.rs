//! Appending many receipts in one request.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use axum::{
    body::Body,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use counterfoil_api::{MAX_REQUEST_BYTES, MAX_REQUEST_RECEIPTS};
use counterfoil_log::{AppendResult, Submission, ValidatedReceipt};
use counterfoil_verify::Hash;

use super::{
    acknowledgement::{acknowledge_results, write_result_line},
    options::AppendOptions,
    validation::{ReceiptIndex, validate_bulk_body},
};
use crate::{
    app::App, media_type, permits::reserve_bytes, problem::Problem, request::read_body, response::stream_body,
};

/// A bulk request is committed in batches of about this size, so that other writers can commit between them.
const BATCH_BYTES: u64 = 2 << 20;
const MAX_BATCHES_IN_FLIGHT: usize = 2;
/// The memory that each receipt takes until its result has been sent.
const RESULT_BYTES: usize = size_of::<(Hash, Range<u32>, AppendResult)>();

/// Logs the receipts in `body`, which are delimited by `separator`, and streams one result line for each.
pub async fn append_bulk(
    app: &Arc<App>,
    writer: Arc<str>,
    options: AppendOptions,
    headers: &HeaderMap,
    body: Body,
    separator: u8,
) -> Result<Response, Problem> {
    let kind = options.leaf_kind();
    let body = read_body(headers, body, MAX_REQUEST_BYTES, &app.limits.bulk_body_bytes).await?;
    let max_receipt_count = MAX_REQUEST_RECEIPTS.min(1 + memchr::memchr_iter(separator, &body).count());
    let reservation = reserve_bytes(&app.limits.bulk_result_bytes, RESULT_BYTES * max_receipt_count)?;
    let validate_body = {
        let body = body.clone();
        move |_: &App| validate_bulk_body(&body, separator, kind)
    };
    let ReceiptIndex { ids, ranges } = app.run_blocking(validate_body).await?;
    let results = commit_in_batches(app, writer, kind, body, &ids, ranges).await?;
    let status = acknowledge_results(app, options, &ids, &results, StatusCode::OK).await;

    let app = app.clone();
    let mut unsent_results = ids.into_iter().zip(results);
    let response_body = stream_body(reservation, move |output| {
        let Some((id, result)) = unsent_results.next() else { return Ok(false) };
        write_result_line(&app, options, id, &result, output)?;
        Ok(true)
    });
    Ok((status, [(header::CONTENT_TYPE, media_type::JSON_LINES)], response_body).into_response())
}

/// Commits the receipts at `ranges` in `body`, and returns their results in order. It consumes `body`, so that its
/// memory is released before the wait for the quorum.
async fn commit_in_batches(
    app: &App,
    writer: Arc<str>,
    kind: &'static str,
    body: Bytes,
    ids: &[Hash],
    ranges: Vec<Range<u32>>,
) -> Result<Vec<AppendResult>, Problem> {
    let mut receipts = ids
        .iter()
        .zip(ranges)
        .map(|(id, range)| ValidatedReceipt::with_id(*id, body.slice(range.start as usize..range.end as usize)));
    let mut results = Vec::with_capacity(ids.len());
    let mut commits = VecDeque::new();
    while let Some(batch) = take_batch(&mut receipts) {
        let commit = app.submit_receipts(Submission { writer: writer.clone(), kind, receipts: batch }).await?;
        commits.push_back(commit);
        if commits.len() == MAX_BATCHES_IN_FLIGHT
            && let Some(oldest_commit) = commits.pop_front()
        {
            results.extend(oldest_commit.await?);
        }
    }
    for commit in commits {
        results.extend(commit.await?);
    }
    Ok(results)
}

/// Takes receipts until they total [`BATCH_BYTES`]. Returns `None` if none is left.
fn take_batch(receipts: &mut impl Iterator<Item = ValidatedReceipt>) -> Option<Vec<ValidatedReceipt>> {
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    for receipt in receipts {
        batch_bytes += receipt.accounted_bytes();
        batch.push(receipt);
        if batch_bytes >= BATCH_BYTES {
            break;
        }
    }
    (!batch.is_empty()).then_some(batch)
}
