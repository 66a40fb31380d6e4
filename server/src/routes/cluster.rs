//! The state of the replica and its cluster, and the route that opens a peer link.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    http::{StatusCode, header},
    response::IntoResponse,
};
use counterfoil_api::{ErrorCode, PolicyResponse, StatusResponse};

use crate::{
    app::App,
    auth::Reader,
    media_type,
    metrics::render_metrics,
    peers::{LINK_PROTOCOL, accept_link},
    problem::Problem,
    status,
};

/// Get the replica's feeds, peers, forks, shards, format levels and alarms.
#[utoipa::path(get, path = "/v1/status", responses((status = 200, description = "The status", body = StatusResponse)))]
pub async fn get_status(_: Reader, State(app): State<Arc<App>>) -> Result<Json<StatusResponse>, Problem> {
    app.run_blocking(|app| Ok(Json(status::build_status(app)?))).await
}

/// Get the policy that the roster defines. Compare its fingerprint out of band before pinning it.
#[utoipa::path(get, path = "/v1/policy", responses((status = 200, description = "The policy", body = PolicyResponse)))]
pub async fn get_policy(_: Reader, State(app): State<Arc<App>>) -> Json<PolicyResponse> {
    let roster = &app.store().metadata().roster;
    let policy = roster.policy().clone();
    let retired = roster
        .cosigners()
        .iter()
        .filter(|key| policy.witnesses().iter().all(|witness| witness.key != **key))
        .cloned()
        .collect();
    Json(PolicyResponse { retired, fingerprint: policy.fingerprint(), policy })
}

/// Check health. The status is 200 while the replica can append and serve, even if its peers are down.
#[utoipa::path(
    get, path = "/healthz", security(()),
    responses((status = 200, description = "Healthy", body = String, content_type = "text/plain")),
)]
pub async fn check_health(State(app): State<Arc<App>>) -> Result<&'static str, Problem> {
    app.run_blocking(|app| match status::check_health(app) {
        Ok(()) => Ok("ok\n"),
        // The cause may name files, and this route needs no token.
        Err(_) => Err(Problem::new(ErrorCode::Unhealthy, "the replica cannot append; /v1/status gives the cause")),
    })
    .await
}

/// Get the Prometheus metrics.
#[utoipa::path(
    get, path = "/metrics",
    responses((status = 200, description = "The metrics", content_type = "application/openmetrics-text")),
)]
pub async fn get_metrics(_: Reader, State(app): State<Arc<App>>) -> Result<impl IntoResponse, Problem> {
    let page = app.run_blocking(|app| Ok(render_metrics(app, &status::build_status(app)?))).await?;
    Ok(([(header::CONTENT_TYPE, media_type::OPEN_METRICS)], page))
}

/// Upgrades the connection to a peer link, on which the peer authenticates with its key instead of a token.
pub async fn upgrade_to_link(State(app): State<Arc<App>>, mut request: Request) -> Result<impl IntoResponse, Problem> {
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != LINK_PROTOCOL) {
        let detail = format!("this route is for replicas, and needs the header `Upgrade: {LINK_PROTOCOL}`");
        return Err(Problem::unauthenticated(detail));
    }
    accept_link(app.to_peer_context(), hyper::upgrade::on(&mut request))?;
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, LINK_PROTOCOL)]))
}
