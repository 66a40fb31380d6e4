//! Whole feeds: C2SP checkpoints and tiles for external tools, and chunks of entries for auditors.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::header,
    response::IntoResponse,
};
use counterfoil_api::CheckpointsResponse;
use counterfoil_log::Feed;
use counterfoil_verify::{Hash, Head, fork::Fork, tile::Tile};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::{
    app::App,
    auth::{FeedReader, Reader},
    feed_state::{find_last_cosigned_checkpoint, wait_for_checkpoints},
    media_type,
    problem::Problem,
    request::{PathResult, QueryParameters},
};

const PUBLIC_TILE_CACHE_CONTROL: &str = "public, max-age=31536000, immutable";
const PRIVATE_TILE_CACHE_CONTROL: &str = "private, max-age=31536000, immutable";

/// Returns the feed whose origin has the SHA-256 `feed_id`. Of a forked feed, it returns the branch that the quorum
/// has cosigned furthest.
pub fn find_feed(app: &App, feed_id: &str) -> Result<Arc<Feed>, Problem> {
    let origin_hash: Hash = feed_id.parse()?;
    let metadata = app.store().metadata();
    let branches = app.store().list_feeds().into_iter().filter(|feed| Hash::digest(&**feed.origin()) == origin_hash);
    let best_branch = branches
        .max_by_key(|feed| (feed.get_quorum_size(metadata.roster.get_quorum_policy(feed.origin())), feed.head()));
    best_branch.ok_or_else(|| {
        Problem::not_found(format!(
            "no feed here has an origin with the SHA-256 {origin_hash}; /v1/status lists the origins"
        ))
    })
}

/// List the checkpoint of every feed and branch.
#[utoipa::path(
    get, path = "/v1/feeds",
    responses((status = 200, description = "The checkpoints", body = CheckpointsResponse)),
)]
pub async fn list_checkpoints(_: Reader, State(app): State<Arc<App>>) -> Json<CheckpointsResponse> {
    let feeds = app.store().list_feeds();
    let checkpoints = wait_for_checkpoints(&app, &feeds).await;
    let last_cosigned = feeds.iter().filter_map(|feed| find_last_cosigned_checkpoint(&app, feed)).collect();
    Json(CheckpointsResponse { checkpoints, last_cosigned })
}

/// The query parameters that select a chunk.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ChunkParameters {
    /// The index of the first entry.
    from: u64,
    /// The size of the head that the client is reading up to.
    size: u64,
    /// That head's root, which selects the branch.
    root: Hash,
}

/// Get entries with their salts and bodies, up to the next signed head, as a binary chunk.
#[utoipa::path(
    get, path = "/v1/feeds/{feed}/entries",
    params(("feed" = Hash, Path, description = "SHA-256 of the origin"), ChunkParameters),
    responses((status = 200, description = "A chunk", content_type = "application/octet-stream")),
)]
pub async fn get_chunk(
    _: Reader,
    State(app): State<Arc<App>>,
    feed_id: PathResult<String>,
    QueryParameters(ChunkParameters { from, size, root }): QueryParameters<ChunkParameters>,
) -> Result<impl IntoResponse, Problem> {
    let origin = find_feed(&app, &feed_id?)?.origin().clone();
    app.run_blocking(move |app| {
        if let Some(feed) = app.store().find_branch_with_head(&origin, &Head { size, root })?
            && from < size
            && let Some(signed_head) = feed.signed_head()
        {
            let chunk = app.store().export_chunk(&feed, from, signed_head)?;
            return Ok(([(header::CONTENT_TYPE, media_type::BINARY)], chunk.encode()));
        }
        Err(Problem::not_found(format!("this replica has no entries {from}..{size} of {origin} under the root {root}")))
    })
    .await
}

/// Get evidence that a feed has forked, which `counterfoil verify` checks offline.
#[utoipa::path(
    get, path = "/v1/feeds/{feed}/fork", params(("feed" = Hash, Path, description = "SHA-256 of the origin")),
    responses((status = 200, description = "The evidence", body = Fork)),
)]
pub async fn get_fork_evidence(
    _: Reader,
    State(app): State<Arc<App>>,
    feed_id: PathResult<String>,
) -> Result<Json<Fork>, Problem> {
    let origin = find_feed(&app, &feed_id?)?.origin().clone();
    app.run_blocking(move |app| {
        let evidence = app.store().build_fork_evidence(&origin)?;
        evidence.map(Json).ok_or_else(|| Problem::not_found(format!("no fork of {origin} is known here")))
    })
    .await
}

/// Get a feed's checkpoint (C2SP tlog-tiles).
#[utoipa::path(
    get, path = "/feeds/{feed}/checkpoint", params(("feed" = Hash, Path, description = "SHA-256 of the origin")),
    responses((status = 200, description = "The signed checkpoint", body = String, content_type = "text/plain")),
)]
pub async fn get_checkpoint(
    _: FeedReader,
    State(app): State<Arc<App>>,
    feed_id: PathResult<String>,
) -> Result<impl IntoResponse, Problem> {
    let feed = find_feed(&app, &feed_id?)?;
    let last_cosigned = find_last_cosigned_checkpoint(&app, &feed);
    let latest = wait_for_checkpoints(&app, std::slice::from_ref(&feed)).await.pop();
    let Some(checkpoint) = last_cosigned.or(latest) else {
        return Err(Problem::new(
            counterfoil_api::ErrorCode::Damaged,
            format_args!("{} is being repaired; try again shortly", feed.origin()),
        ));
    };
    Ok(([(header::CONTENT_TYPE, media_type::TEXT), (header::CACHE_CONTROL, "no-cache")], checkpoint.to_string()))
}

/// Get a tile of hashes or a bundle of leaves (C2SP tlog-tiles).
#[utoipa::path(
    get, path = "/feeds/{feed}/tile/{*path}",
    params(
        ("feed" = Hash, Path, description = "SHA-256 of the origin"),
        ("path" = String, Path, example = "0/000.p/3",
            pattern = r"^(entries|[1-5]?[0-9]|6[0-3])/(x[0-9]{3}/)*[0-9]{3}(\.p/[1-9][0-9]{0,2})?$"),
    ),
    responses((status = 200, description = "The tile", content_type = "application/octet-stream")),
)]
pub async fn get_tile(
    _: FeedReader,
    State(app): State<Arc<App>>,
    path: PathResult<(String, String)>,
) -> Result<impl IntoResponse, Problem> {
    let Path((feed_id, tile_path)) = path?;
    let feed = find_feed(&app, &feed_id)?;
    let tile: Tile = format!("tile/{tile_path}").parse().map_err(Problem::not_found)?;
    let cache_control = if app.public_feeds { PUBLIC_TILE_CACHE_CONTROL } else { PRIVATE_TILE_CACHE_CONTROL };
    app.run_blocking(move |_| match feed.read_tile(tile)? {
        Some(bytes) => {
            Ok(([(header::CONTENT_TYPE, media_type::BINARY), (header::CACHE_CONTROL, cache_control)], bytes))
        }
        None => Err(Problem::not_found(format!("{} does not reach the tile {tile_path} yet", feed.origin()))),
    })
    .await
}
