//! Sending mints and redemptions, alone or as a batch.

use counterfoil_api::{BatchItem, BatchItemResponse, MAX_BATCH_ITEMS};
use reqwest::StatusCode;

use super::{BatchSender, repeat_error};
use crate::{
    Error, Result,
    transport::{Request, Resend, Response, Transport},
};

/// Sends `item` to its own route.
pub(crate) async fn send_single_item(transport: &Transport, item: BatchItem) -> Result<Response> {
    let resend = select_resend_rule(std::slice::from_ref(&item));
    let request = match item {
        BatchItem::Mint(request) => Request::post_json("/v1/capabilities", &request, resend)?,
        BatchItem::Redeem { shard, redemption } => {
            Request::post_json("/v1/redemptions", &redemption, resend)?.with_optional_parameter("shard", shard)
        }
    };
    transport.fetch(request).await
}

/// A shard recognizes a repeated redemption by its attempt id, but rejects a repeated mint request as a replay. Each
/// error response to a redemption is logged as a decision, so it is returned to the caller without a backoff.
fn select_resend_rule(items: &[BatchItem]) -> Resend {
    if items.iter().any(|item| matches!(item, BatchItem::Mint(_))) { Resend::Never } else { Resend::UntilResponse }
}

pub(crate) struct ShardBatchSender(pub Transport);

impl ShardBatchSender {
    async fn try_send_batch(&self, items: &[BatchItem]) -> Result<Vec<Result<Response>>> {
        let batch = self.0.fetch(Request::post_json("/v1/batch", items, select_resend_rule(items))?).await?;
        let responses: Vec<BatchItemResponse> = batch.parse_json()?;
        if responses.len() != items.len() {
            let cause = format!("{} results for a batch of {} items", responses.len(), items.len());
            return Err(Error::from_response(&batch.url, cause));
        }
        let convert_response = |BatchItemResponse { status, body }: BatchItemResponse| {
            let body = batch.body.slice_ref(body.get().as_bytes());
            match StatusCode::from_u16(status) {
                Ok(status) if status.is_success() => Ok(Response { url: batch.url.clone(), status, body }),
                _ => Err(Error::from_status(&batch.url, status, &body)),
            }
        };
        let results: Vec<_> = responses.into_iter().map(convert_response).collect();
        // The batch itself has status 200, so the transport cannot see that this replica is cut off from the shard.
        if results.iter().all(|result| result.as_ref().is_err_and(super::is_outage)) {
            self.0.endpoints.mark_url_unavailable(&batch.url);
        }
        Ok(results)
    }
}

impl BatchSender for ShardBatchSender {
    type Item = BatchItem;
    type Output = Response;

    const MAX_ITEMS: usize = MAX_BATCH_ITEMS;
    const SENDS_ABANDONED_ITEMS: bool = false;

    async fn send_batch(&self, items: Vec<BatchItem>) -> Vec<Result<Response>> {
        self.try_send_batch(&items).await.unwrap_or_else(|error| repeat_error(&error, items.len()))
    }
}
