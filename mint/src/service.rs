//! The shard service of one replica: it owns the members, routes requests and reports status.

mod ceremonies;
mod dispatch;
mod membership;
mod routing;
mod status;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use counterfoil_log::Replica;
use membership::Memberships;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    blocking::run_blocking,
    ceremony::Quarantine,
    context::ShardContext,
    error::ServiceError,
    keys::Pkcs11Config,
    member::Job,
    peer::link::{Link, LinkId},
    storage::etcd::EtcdConfig,
};

const MEMBERSHIP_INTERVAL: Duration = Duration::from_millis(50);
const VERDICT_INTERVAL: Duration = Duration::from_millis(200);

/// The external services that a replica's shards may use.
#[derive(Default, Clone)]
pub struct ShardServiceConfig {
    /// Required to mint for a shard that is fenced by etcd.
    pub etcd: Option<EtcdConfig>,
    /// Required for keys in a PKCS#11 token.
    pub pkcs11: Option<Pkcs11Config>,
}

/// Takes part in the shards whose groups include this replica, and routes requests to every shard.
pub struct ShardService {
    context: Arc<ShardContext>,
    memberships: Memberships,
    /// The detail of the error with which the last update of `memberships` failed.
    membership_error: Mutex<Option<String>>,
    quarantine: Arc<Quarantine>,
    /// The last ceremony round that this process used or saw. A coordinator holds the lock while it runs.
    ceremony_round: Arc<tokio::sync::Mutex<u64>>,
    shutdown: CancellationToken,
    tasks: TaskTracker,
}

impl ShardService {
    /// Creates the service. It calls `on_append` whenever it has added entries to the replica's own feed.
    pub fn new(
        replica: Arc<Replica>,
        config: ShardServiceConfig,
        on_append: impl Fn() + Send + Sync + 'static,
    ) -> Result<Arc<Self>, ServiceError> {
        let context = Arc::new(ShardContext::new(replica, config.etcd.as_ref(), config.pkcs11, on_append)?);
        Ok(Arc::new(Self {
            quarantine: Arc::new(Quarantine::new(context.clone())),
            context,
            memberships: Memberships::default(),
            membership_error: Mutex::default(),
            ceremony_round: Arc::default(),
            shutdown: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }))
    }

    /// Starts to take part in shards. Call it once the replica may write.
    pub fn start(self: &Arc<Self>) {
        self.spawn_periodic_job(MEMBERSHIP_INTERVAL, Self::update_memberships);
        self.spawn_periodic_job(VERDICT_INTERVAL, Self::log_quarantine_verdicts);
    }

    /// Stops every member and minter, saves their ledgers, and closes the state store.
    pub async fn stop(self: &Arc<Self>) {
        self.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        let service = self.clone();
        run_blocking(move || {
            for membership in service.memberships.take_all() {
                // A snapshot only saves time at the next start.
                let _ = membership.member.save_final_snapshot();
            }
            service.context.state_store.close();
        })
        .await;
    }

    /// Adds a link whose other end has proved that it holds the replica key `public_key`.
    ///
    /// `link_id` must not be zero. `enqueue` queues a message without blocking, and returns false if it cannot.
    pub fn add_link(
        &self,
        link_id: LinkId,
        public_key: Vec<u8>,
        enqueue: impl Fn(Bytes) -> bool + Send + Sync + 'static,
    ) {
        self.context.network.add_link(link_id, Link::new(public_key, enqueue));
    }

    /// Removes a link that has closed, and fails the calls that are pending on it.
    pub fn remove_link(&self, link_id: LinkId) {
        self.context.network.remove_link(link_id);
    }

    /// Handles a message that arrived on a link, without blocking.
    pub fn handle_peer_message(self: &Arc<Self>, link_id: LinkId, message: &[u8]) {
        self.context.network.handle_message(link_id, message, self);
    }

    /// Runs the blocking `job` after each `interval` in which the cluster has a shard, until the service stops.
    fn spawn_periodic_job(self: &Arc<Self>, interval: Duration, job: fn(&Self)) {
        let service = self.clone();
        self.tasks.spawn(async move {
            while service.shutdown.run_until_cancelled(tokio::time::sleep(interval)).await.is_some() {
                if !service.context.store().metadata().roster.shards().is_empty() {
                    let service = service.clone();
                    run_blocking(move || job(&service)).await;
                }
            }
        });
    }

    fn update_memberships(&self) {
        let result = self.memberships.sync_with_roster(&self.context, &self.tasks, &self.shutdown);
        *self.membership_error.lock() = result.err().map(|error| error.format_detail());
    }

    /// Logs the missing verdicts of each shard whose current group includes this replica. A contested shard has no
    /// current group, because it is not known yet which batches have lost.
    fn log_quarantine_verdicts(&self) {
        let metadata = self.context.store().metadata();
        for (name, shard) in metadata.roster.shards() {
            let has_had_ceremony = shard.activated_records().len() > 1;
            if has_had_ceremony
                && let Some(record) = shard.current_record()
                && let Some(membership) = self.memberships.get(&record.id())
            {
                let result = self.quarantine.log_verdicts(name);
                membership.member.record_job_result(Job::LogVerdicts, result.map(drop));
            }
        }
    }
}
