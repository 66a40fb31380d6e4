//! Collecting cosignatures of this replica's feeds from witnesses outside the cluster (C2SP tlog-witness).

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use counterfoil_log::{CosignedHead, Feed};
use counterfoil_verify::{VerifierKey, policy::Witness, text, witness::AddCheckpointRequest};
use reqwest::StatusCode;
use tokio::{task::JoinSet, time::sleep};

use crate::app::App;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The age at which a cosignature of an unchanged head is renewed.
const COSIGNATURE_TTL: Duration = Duration::from_mins(10);
const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// The first request may only learn, from a 409 response, the size that the witness last cosigned.
const MAX_ATTEMPTS: usize = 2;

/// The reason why a witness gave no cosignature.
#[derive(Debug, thiserror::Error)]
enum CosignError {
    #[error("the witness has cosigned {witness_size} entries of {origin}, but this replica has only {local_size}")]
    WitnessAhead { origin: Arc<str>, witness_size: u64, local_size: u64 },
    #[error("the witness's 409 response for {origin} holds no size")]
    MissingSize { origin: Arc<str> },
    #[error("the witness's response for {origin} holds no new cosignature by its key")]
    MissingCosignature { origin: Arc<str> },
    #[error("the witness responded {status} for {origin}; it may need that feed's key")]
    UnexpectedStatus { origin: Arc<str>, status: StatusCode },
    #[error("the witness responded 409 for {origin} {MAX_ATTEMPTS} times")]
    RepeatedConflict { origin: Arc<str> },
    #[error(transparent)]
    Http(#[from] reqwest::Error),
    #[error(transparent)]
    Log(#[from] counterfoil_log::Error),
}

/// Runs one task for each external witness in the policy, so that a slow witness delays no other. It never returns.
pub async fn collect_cosignatures(app: Arc<App>) {
    let mut tasks = JoinSet::new();
    let mut known_keys = BTreeSet::new();
    loop {
        for witness in list_external_witnesses(&app) {
            let is_new = known_keys.insert(witness.key.clone());
            if is_new {
                tasks.spawn(poll_witness(app.clone(), witness.key));
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn list_external_witnesses(app: &App) -> Vec<Witness> {
    app.store().metadata().roster.policy().witnesses().iter().filter(|witness| witness.url.is_some()).cloned().collect()
}

async fn poll_witness(app: Arc<App>, witness_key: VerifierKey) {
    let alarm_prefix = format!("no cosignature from {}", witness_key.name());
    let build_result =
        reqwest::Client::builder().timeout(REQUEST_TIMEOUT).redirect(reqwest::redirect::Policy::none()).build();
    app.record_job_result(&alarm_prefix, &build_result);
    let Ok(http_client) = build_result else { return };
    let mut client = WitnessClient { app: &app, http_client, witness_key, cosigned_sizes: BTreeMap::new() };
    loop {
        let result = client.update_feeds().await;
        app.record_job_result(&alarm_prefix, &result);
        sleep(if result.is_ok() { POLL_INTERVAL } else { RETRY_DELAY }).await;
    }
}

/// The client of one external witness.
struct WitnessClient<'a> {
    app: &'a App,
    http_client: reqwest::Client,
    witness_key: VerifierKey,
    /// By origin, the size that the witness is known to have cosigned last.
    cosigned_sizes: BTreeMap<Arc<str>, u64>,
}

impl WitnessClient<'_> {
    /// Requests a cosignature for each own feed that needs one, even after an error. Returns the last error.
    async fn update_feeds(&mut self) -> Result<(), CosignError> {
        // The owners may have changed the witness's URL or removed it.
        let witness = list_external_witnesses(self.app).into_iter().find(|witness| witness.key == self.witness_key);
        let Some(base_url) = witness.and_then(|witness| witness.url) else { return Ok(()) };
        let url = format!("{}/add-checkpoint", base_url.trim_end_matches('/'));
        let mut result = Ok(());
        for feed in self.app.replica.list_own_feeds() {
            if self.app.store().is_forked(feed.origin()) {
                continue;
            }
            let Some(cosigned_head) = self.find_head_to_cosign(&feed) else { continue };
            result = self.request_cosignature(&url, &feed, cosigned_head).await.and(result);
        }
        result
    }

    /// Returns the latest head of `feed` that has the cluster's quorum, unless the witness cosigned it recently.
    fn find_head_to_cosign(&self, feed: &Feed) -> Option<CosignedHead> {
        let quorum_size = feed.get_quorum_size(self.app.store().metadata().roster.policy());
        let cosigned_head = feed.get_cosigned_head(quorum_size)?;
        let cosigned_at = cosigned_head.find_cosignature(&self.witness_key).and_then(|signature| signature.time());
        let now = self.app.replica.now().as_seconds();
        let is_due = cosigned_at.is_none_or(|time| now.saturating_sub(time) > COSIGNATURE_TTL.as_secs());
        is_due.then_some(cosigned_head)
    }

    /// Sends `cosigned_head` to `url` with a consistency proof, and stores the cosignature in the response.
    async fn request_cosignature(
        &mut self,
        url: &str,
        feed: &Feed,
        mut cosigned_head: CosignedHead,
    ) -> Result<(), CosignError> {
        let origin = feed.origin().clone();
        let local_size = cosigned_head.size();
        let witness_size = self.cosigned_sizes.entry(origin.clone()).or_default();
        for _ in 0..MAX_ATTEMPTS {
            if *witness_size > local_size {
                return Err(CosignError::WitnessAhead { origin, witness_size: *witness_size, local_size });
            }
            let request = AddCheckpointRequest {
                old_size: *witness_size,
                proof: feed.prove_consistency(*witness_size, &cosigned_head.signed_head.head)?,
                checkpoint: cosigned_head.signed_head.to_checkpoint(feed.key(), &[]),
            };
            let response = self.http_client.post(url).body(request.to_string()).send().await?;
            let status = response.status();
            let body = read_truncated_text(response).await?;
            match status {
                StatusCode::CONFLICT => match text::parse_decimal(body.trim_end()) {
                    Some(size) => *witness_size = size,
                    None => return Err(CosignError::MissingSize { origin }),
                },
                StatusCode::OK => {
                    *witness_size = local_size;
                    cosigned_head.cosignatures.splice(..0, body.lines().filter_map(|line| line.parse().ok()));
                    return match self.app.store().add_cosignatures(&origin, &cosigned_head)? {
                        Some(_) => Ok(()),
                        None => Err(CosignError::MissingCosignature { origin }),
                    };
                }
                _ => return Err(CosignError::UnexpectedStatus { origin, status }),
            }
        }
        Err(CosignError::RepeatedConflict { origin })
    }
}

/// Reads the body of `response` until it ends or reaches [`MAX_RESPONSE_BYTES`].
async fn read_truncated_text(mut response: reqwest::Response) -> reqwest::Result<String> {
    let mut body = Vec::new();
    while body.len() < MAX_RESPONSE_BYTES {
        let Some(chunk) = response.chunk().await? else { break };
        body.extend_from_slice(&chunk);
    }
    Ok(String::from_utf8_lossy(&body).into_owned())
}
