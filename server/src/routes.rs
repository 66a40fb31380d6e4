//! The HTTP routes. The OpenAPI document is generated from the same list, and from each handler's doc comment.

mod append;
mod capabilities;
mod cases;
mod cluster;
mod console;
mod entries;
mod export;
mod feeds;
mod openapi;
mod parameters;
mod placements;
mod receipts;
mod records;
mod search;
mod search_request;
mod shard_response;
mod shards;
mod signer;
mod tail;
mod tokens;
mod witness;

use std::sync::Arc;

use axum::{
    Router,
    http::{Method, header},
    routing::get,
};
use counterfoil_api::ErrorCode;
use utoipa::OpenApi;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{app::App, media_type, peers, problem::Problem};

/// Builds the router of the API, the peer link and the console.
pub fn build_router(app: Arc<App>) -> Router {
    let (router, document) = OpenApiRouter::with_openapi(openapi::BaseDocument::openapi())
        .routes(routes!(append::append_receipts, search::search_receipts))
        .routes(routes!(search::count_receipts))
        .routes(routes!(search::get_heads))
        .routes(routes!(placements::select_placements))
        .routes(routes!(export::export_receipts))
        .routes(routes!(tail::tail_receipts))
        .routes(routes!(cases::list_cases, cases::create_case))
        .routes(routes!(cases::get_case, cases::edit_case))
        .routes(routes!(entries::get_entry))
        .routes(routes!(entries::get_entry_proof))
        .routes(routes!(receipts::get_receipt))
        .routes(routes!(receipts::get_receipt_proof))
        .routes(routes!(feeds::list_checkpoints))
        .routes(routes!(feeds::get_chunk))
        .routes(routes!(feeds::get_fork_evidence))
        .routes(routes!(feeds::get_checkpoint))
        .routes(routes!(feeds::get_tile))
        .routes(routes!(cluster::get_status))
        .routes(routes!(cluster::get_policy))
        .routes(routes!(cluster::check_health))
        .routes(routes!(cluster::get_metrics))
        .routes(routes!(records::list_records, records::commit_record))
        .routes(routes!(records::prepare_rotation))
        .routes(routes!(tokens::list_tokens, tokens::issue_token))
        .routes(routes!(tokens::revoke_tokens))
        .routes(routes!(capabilities::mint_capability))
        .routes(routes!(capabilities::redeem_capability))
        .routes(routes!(capabilities::run_batch))
        .routes(routes!(signer::send_signer_message))
        .routes(routes!(signer::get_inbox))
        .routes(routes!(signer::get_trace))
        .routes(routes!(signer::get_signer_status))
        .routes(routes!(signer::submit_directive))
        .routes(routes!(shards::get_shard))
        .routes(routes!(shards::plan_epoch))
        .routes(routes!(shards::activate_epoch))
        .routes(routes!(shards::run_post_check))
        .routes(routes!(witness::add_checkpoint))
        .split_for_parts();
    let document_json = openapi::render_document(document);
    router
        .route("/openapi.json", get(async move || ([(header::CONTENT_TYPE, media_type::JSON)], document_json)))
        .route(peers::LINK_PATH, get(cluster::upgrade_to_link))
        .merge(console::build_router())
        .fallback(reject_unknown_route)
        .method_not_allowed_fallback(reject_method)
        .with_state(app)
}

// Neither message quotes the URL, in which a client may have put a token by mistake.
async fn reject_unknown_route() -> Problem {
    Problem::not_found("there is no such route; /openapi.json lists the routes")
}

async fn reject_method(method: Method) -> Problem {
    Problem::new(ErrorCode::MethodNotAllowed, format!("this route does not accept the method {method}"))
}
