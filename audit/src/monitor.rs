//! Following a cluster from saved state, and raising alerts for forks, rollbacks, stale feeds and matching receipts.

mod alert;
mod inspection;
mod state;

use std::{collections::BTreeSet, time::Duration};

pub use alert::{Alert, AlertKind};
use counterfoil_client::{ClientBuilder, blocking::Client};
use counterfoil_verify::{Policy, query::Query};
use inspection::Inspection;
use serde_json::json;
pub use state::MonitorState;

use crate::{Error, Result};

/// The parameters of a [`Monitor`]. It has no `Debug` form, because the webhook's URL is often a secret.
#[derive(Clone)]
pub struct MonitorOptions {
    /// How long ago the quorum may last have cosigned a feed. An older feed is [stale](AlertKind::Stale).
    pub max_age: Duration,
    /// The origins whose forks raise no alert. They count as closed, so they do not become stale.
    pub allowed_forks: Vec<String>,
    /// The URL to which new alerts are posted, as `{"text": …, "alerts": […]}`.
    pub webhook_url: Option<String>,
    /// Formats an error as the [`Alert::detail`] of a replica's alert, so that a caller can add its own advice.
    pub format_error: fn(Error) -> String,
}

impl MonitorOptions {
    /// Options with no allowed fork and no webhook.
    pub fn new(max_age: Duration) -> Self {
        Self { max_age, allowed_forks: Vec::new(), webhook_url: None, format_error: |error| error.to_string() }
    }
}

/// Checks a cluster's replicas against each other, and against what they served in earlier rounds.
///
/// ```no_run
/// use std::time::Duration;
///
/// use counterfoil_audit::{Monitor, MonitorOptions, MonitorState};
/// use counterfoil_verify::query::Query;
///
/// # use counterfoil_client::blocking::Client;
/// # fn example(policy: counterfoil_verify::Policy, client: Client) -> counterfoil_audit::Result<()> {
/// let monitor = Monitor::new(policy, &[client], MonitorOptions::new(Duration::from_secs(300)))?;
/// let round = monitor.run_round(&MonitorState::default(), &Query::default());
/// for alert in &round.alerts {
///     println!("{}: {}: {}", alert.kind, alert.subject, alert.detail);
/// }
/// round.next_state?.save("monitor.json".as_ref())?;
/// # Ok(()) }
/// ```
pub struct Monitor {
    policy: Policy,
    /// One pinned client for each URL, sorted by URL. It is not empty.
    replicas: Vec<Client>,
    options: MonitorOptions,
}

/// The result of one check of the cluster.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub struct Round {
    /// Every alert that applies now, most severe first.
    pub alerts: BTreeSet<Alert>,
    /// Those of `alerts` that the webhook had not received before this round.
    pub new_alerts: Vec<Alert>,
    /// The state for the next round, or the error if the webhook did not receive `new_alerts`.
    ///
    /// After an error, run the next round from the previous state, so that it raises the same alerts again.
    pub next_state: Result<MonitorState>,
}

impl Monitor {
    /// Creates a monitor of the replica at each URL of each of `clients`.
    pub fn new(policy: Policy, clients: &[Client], options: MonitorOptions) -> Result<Self> {
        let mut replicas: Vec<_> = clients.iter().flat_map(Client::pin_each_replica).collect();
        if replicas.is_empty() {
            return Err(Error::NoReplicas);
        }
        replicas.sort_by(|left, right| left.url().cmp(right.url()));
        replicas.dedup_by(|left, right| left.url() == right.url());
        Ok(Self { policy, replicas, options })
    }

    /// One client for each distinct URL, sorted by URL. There is at least one.
    pub fn replicas(&self) -> &[Client] {
        &self.replicas
    }

    /// Checks every replica once, and posts the new alerts to the webhook, if there is one.
    ///
    /// Unless `query` is empty, each receipt that matches it and was logged since the previous round raises an alert.
    pub fn run_round(&self, state: &MonitorState, query: &Query) -> Round {
        let MonitorOptions { max_age, allowed_forks, webhook_url, format_error } = &self.options;
        let inspection = Inspection::new(&self.policy, allowed_forks, *format_error, state.clone());
        let (alerts, next_state) = inspection.inspect_cluster(&self.replicas, *max_age, query);
        let new_alerts: Vec<_> = alerts.difference(&state.delivered_alerts).cloned().collect();
        let next_state = match webhook_url {
            Some(url) => {
                post_alerts(url, &new_alerts).map(|()| MonitorState { delivered_alerts: alerts.clone(), ..next_state })
            }
            None => Ok(next_state),
        };
        Round { alerts, new_alerts, next_state }
    }
}

fn post_alerts(webhook_url: &str, alerts: &[Alert]) -> Result<()> {
    if alerts.is_empty() {
        return Ok(());
    }
    let lines: Vec<_> = alerts.iter().map(|alert| format!("{}: {}", alert.subject, alert.detail)).collect();
    let body = json!({"text": lines.join("\n"), "alerts": alerts});
    let client = ClientBuilder::from_urls([webhook_url]).build_blocking()?;
    client.post_webhook(&body).map_err(|_| Error::WebhookFailed { alert_count: alerts.len() })
}
