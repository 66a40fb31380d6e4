//! Opening outbound links.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use counterfoil_api::format_error_chain;
use counterfoil_verify::text::escape_unprintable;
use reqwest::{StatusCode, header, redirect};
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    context::PeerContext,
    error::LinkError,
    frame::{LINK_PATH, LINK_PROTOCOL, LINK_TIMEOUT},
    handshake::Direction,
    link::run_link,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const REDIAL_DELAY: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Connects to the replica at `url`, and upgrades the connection. The stream is not yet secured.
pub async fn connect_to_peer(url: &str) -> Result<reqwest::Upgraded, LinkError> {
    // The outer connection's certificate is not verified: it carries no secret, only the link's own mutual TLS.
    let client = reqwest::Client::builder()
        .tls_danger_accept_invalid_certs(true)
        .no_proxy()
        .connect_timeout(CONNECT_TIMEOUT)
        .redirect(redirect::Policy::none())
        .build()
        .map_err(LinkError::Connect)?;
    let request = client
        .get(format!("{url}{LINK_PATH}"))
        .header(header::CONNECTION, "upgrade")
        .header(header::UPGRADE, LINK_PROTOCOL);
    let response =
        timeout(LINK_TIMEOUT, request.send()).await?.map_err(|error| LinkError::Connect(error.without_url()))?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(LinkError::NotUpgraded { status: response.status() });
    }
    response.upgrade().await.map_err(LinkError::Connect)
}

/// Keeps one connection attempt or link running for each URL that needs one. It never returns.
pub async fn maintain_links(context: PeerContext) {
    let mut tasks = BTreeMap::<String, JoinHandle<()>>::new();
    loop {
        tasks.retain(|_, task| !task.is_finished());
        if !context.gossip.is_isolated() {
            for url in list_urls_to_dial(&context) {
                tasks.entry(url).or_insert_with_key(|url| tokio::spawn(dial_peer(context.clone(), url.clone())));
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns the URLs of the active members that have no link, and the seed URLs while there is no link at all.
fn list_urls_to_dial(context: &PeerContext) -> BTreeSet<String> {
    let metadata = context.replica.store().metadata();
    let own_key = context.replica.public_key();
    let status = context.gossip.status.lock();
    let mut urls = BTreeSet::new();
    for member in metadata.roster.members() {
        let key = &member.keys.replica;
        let is_connected = status.peers.get(key).is_some_and(|peer| peer.is_connected);
        if member.is_active() && *key != own_key && !is_connected {
            urls.extend(metadata.find_replica_address(key).map(String::from));
        }
    }
    if !status.peers.values().any(|peer| peer.is_connected) {
        urls.extend(context.replica.seed_urls());
    }
    urls
}

/// Runs one link to `url`, then waits for [`REDIAL_DELAY`] so that the next attempt is not immediate.
async fn dial_peer(context: PeerContext, url: String) {
    let result = match connect_to_peer(&url).await {
        Ok(stream) => run_link(&context, stream, Direction::Outbound, None).await,
        Err(error) => Err(error),
    };
    match result {
        Ok(()) => tracing::debug!("closed the link to {}", escape_unprintable(&url)),
        Err(error) => {
            tracing::debug!("the link to {} failed: {}", escape_unprintable(&url), format_error_chain(&error))
        }
    }
    sleep(REDIAL_DELAY).await;
}
