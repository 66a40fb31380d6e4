//! Starting and stopping a replica.

use std::{sync::Arc, thread, time::Duration};

use counterfoil_log::{Replica, disk::Dir};
use tokio::task;

use crate::{
    app::App,
    config::Config,
    error::StartError,
    external_witness, listener, maintenance,
    peers::{self, GossipHandle},
    routes,
    storage::{Storage, StorageJobs},
    tls::Endpoint,
};

/// The file in the data directory in which a running replica writes its URL, for clients on the same machine.
pub const URL_FILE: &str = "url";
/// How long shutdown waits for the requests in progress.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// How long shutdown waits for the quorum to cosign the last entries.
const FINAL_QUORUM_TIMEOUT: Duration = Duration::from_secs(1);
/// The same wait for a replica with no link, which only its own cosignature can end.
const UNLINKED_FINAL_QUORUM_TIMEOUT: Duration = Duration::from_millis(100);

/// A replica that is accepting requests.
pub struct Server {
    pub(crate) app: Arc<App>,
    local_url: String,
    listener_task: task::JoinHandle<()>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Server {
    /// Starts a replica, and returns once it can append.
    pub async fn start(config: Config) -> Result<Self, StartError> {
        let directory = Dir::local(&config.data_directory);
        directory.create()?;
        // The lock is tested before the port is bound, so that a second process reports the directory as in use.
        drop(directory.lock()?);
        let (socket, bound_address) = listener::bind_socket(config.listen_address)
            .map_err(|source| StartError::Listen { address: config.listen_address, source })?;
        let endpoint = Endpoint::new(&directory, &config, bound_address)?;

        // If `exists` fails, `Replica::open` reports the cause.
        if let Some(invitation) = &config.invitation
            && matches!(Replica::exists(&directory), Ok(false))
        {
            peers::join_cluster(invitation, &directory, &config.replica_options).await?;
        }
        let storage = Storage::open(&config.storage, &directory)?;
        let replica = Arc::new(Replica::open(storage.replica_directory(), config.replica_options.clone())?);
        if let Some(invitation) = &config.invitation
            && invitation.cluster != replica.store().metadata().roster.cluster_id()
        {
            let invited_cluster = invitation.cluster;
            return Err(StartError::ClusterMismatch { directory: config.data_directory, invited_cluster });
        }
        let storage_jobs = storage.attach_replica(&replica)?;

        let (gossip, gossip_inputs) = GossipHandle::new();
        let app = Arc::new(App::new(replica, gossip, endpoint.advertised_url, &config)?);
        let router = routes::build_router(app.clone());
        let listener_task =
            tokio::spawn(listener::serve_http(socket, endpoint.tls_acceptor, router, app.draining.clone()));
        let gossip_thread =
            peers::start_gossip(app.to_peer_context(), gossip_inputs, &app.stopped).map_err(StartError::Thread)?;

        let mut server = Self { app, local_url: endpoint.local_url, listener_task, threads: vec![gossip_thread] };
        if let Err(error) = server.enable_writes(config.scrub_interval, storage_jobs).await {
            // The start-up error is the cause, so an error during the shutdown is not reported.
            let _ = server.stop().await;
            return Err(error);
        }
        Ok(server)
    }

    /// Opens the replica's feed once gossip has synced it from the peers, then starts every job that writes.
    async fn enable_writes(&mut self, scrub_interval: Duration, storage_jobs: StorageJobs) -> Result<(), StartError> {
        let app = &self.app;
        app.gossip.wait_until_ready().await;
        app.replica.start(Some(&app.advertised_url))?;
        self.write_url_file()?;
        app.start_commit_queue().map_err(StartError::Thread)?;
        app.started.cancel();
        app.shard_service.start();
        self.threads.extend(maintenance::spawn_maintenance_threads(app, scrub_interval).map_err(StartError::Thread)?);
        self.threads.extend(storage_jobs.spawn_threads(app).map_err(StartError::Thread)?);
        let collector = external_witness::collect_cosignatures(app.clone());
        tokio::spawn(app.stopped.clone().run_until_cancelled_owned(collector));
        Ok(())
    }

    /// Writes [`URL_FILE`] unless it is current, so that a replica can restart on a full disk.
    fn write_url_file(&self) -> counterfoil_log::Result<()> {
        let directory = self.app.replica.directory();
        let content = format!("{}\n", self.local_url).into_bytes();
        if directory.read(URL_FILE)?.as_ref() != Some(&content) {
            directory.replace(URL_FILE, &content)?;
        }
        Ok(())
    }

    /// The URL for clients on this machine.
    pub fn url(&self) -> &str {
        &self.local_url
    }

    /// The replica that this server runs.
    pub fn replica(&self) -> &Arc<Replica> {
        &self.app.replica
    }

    /// Simulates or heals a network partition. While `is_isolated` is true, messages to and from peers are dropped
    /// without an error. Clients are unaffected.
    pub fn set_isolated(&self, is_isolated: bool) {
        self.app.gossip.set_isolated(is_isolated);
    }

    /// Finishes the requests in progress, replicates the last entries, and flushes the state that is saved lazily.
    pub async fn stop(self) -> counterfoil_log::Result<()> {
        let app = self.app;
        app.draining.cancel();
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.listener_task).await;
        app.shard_service.stop().await;
        app.stop_commit_queue();
        wait_for_final_quorum(&app).await;
        app.stopped.cancel();
        app.gossip.stop().await;
        let flush_task = task::spawn_blocking(move || {
            for handle in self.threads {
                handle.thread().unpark();
                let _ = handle.join();
            }
            app.replica.store().flush()
        });
        flush_task.await.unwrap_or(Ok(()))
    }
}

async fn wait_for_final_quorum(app: &App) {
    let Some(feed) = app.replica.get_own_feed() else { return };
    let timeout = if app.gossip.has_links() { FINAL_QUORUM_TIMEOUT } else { UNLINKED_FINAL_QUORUM_TIMEOUT };
    let has_quorum = || feed.get_quorum_size(app.store().metadata().roster.policy()) >= feed.size();
    app.gossip.wait_until(timeout, has_quorum).await;
}
