//! The state that request handlers and background jobs share, and the executors that run their blocking work.

use std::{collections::BTreeMap, error::Error, io, sync::Arc};

use counterfoil_api::format_error_chain;
use counterfoil_log::{AppendResult, CommitQueue, Replica, Store, Submission};
use counterfoil_mint::ShardService;
use counterfoil_verify::Policy;
use parking_lot::{Mutex, RwLock};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::{
    cases::CaseStore,
    config::Config,
    counters::Counters,
    error::StartError,
    peers::{GossipHandle, PeerContext},
    permits::Limits,
    problem::Problem,
    tokens::TokenIssuer,
};

const LOOKUP_THREAD_COUNT: usize = 4;

/// The shared state of a running replica.
pub struct App {
    pub replica: Arc<Replica>,
    pub gossip: Arc<GossipHandle>,
    pub shard_service: Arc<ShardService>,
    /// The URL that peers use.
    pub advertised_url: String,
    /// Whether checkpoints and tiles are served without a token.
    pub public_feeds: bool,
    /// The external logs that this replica witnesses. The lock is held while a checkpoint of one is cosigned.
    pub witness_logs: Mutex<Option<Policy>>,
    pub limits: Limits,
    pub cases: Mutex<CaseStore>,
    pub token_issuer: TokenIssuer,
    pub counters: Counters,
    /// Cancelled once the replica can write.
    pub started: CancellationToken,
    /// Cancelled when shutdown begins: no connection is accepted, and streams end.
    pub draining: CancellationToken,
    /// Cancelled after the requests have drained: background jobs exit.
    pub stopped: CancellationToken,
    /// `None` before start-up has finished and after shutdown has begun.
    commit_queue: RwLock<Option<CommitQueue>>,
    lookup_pool: rayon::ThreadPool,
    /// The latest error message of each failing background job, by its alarm prefix.
    job_errors: Mutex<BTreeMap<String, String>>,
}

impl App {
    pub fn new(
        replica: Arc<Replica>,
        gossip: Arc<GossipHandle>,
        advertised_url: String,
        config: &Config,
    ) -> Result<Self, StartError> {
        let on_append = {
            let gossip = gossip.clone();
            move || gossip.notify_appended()
        };
        let shard_service = ShardService::new(replica.clone(), config.mint.clone(), on_append)?;
        let lookup_pool = rayon::ThreadPoolBuilder::new()
            .num_threads(LOOKUP_THREAD_COUNT)
            .thread_name(|_| "lookup".into())
            .build()
            .map_err(|error| StartError::Thread(io::Error::other(error)))?;
        Ok(Self {
            replica,
            gossip,
            shard_service,
            advertised_url,
            public_feeds: config.public_feeds,
            witness_logs: Mutex::new(config.witness_logs.clone()),
            limits: Limits::default(),
            cases: Mutex::default(),
            token_issuer: TokenIssuer::default(),
            counters: Counters::default(),
            started: CancellationToken::new(),
            draining: CancellationToken::new(),
            stopped: CancellationToken::new(),
            commit_queue: RwLock::default(),
            lookup_pool,
            job_errors: Mutex::default(),
        })
    }

    pub fn store(&self) -> &Store {
        self.replica.store()
    }

    /// Returns the part of the state that peer links use.
    pub fn to_peer_context(&self) -> PeerContext {
        PeerContext {
            replica: self.replica.clone(),
            gossip: self.gossip.clone(),
            shard_service: self.shard_service.clone(),
            sent_bytes: self.counters.gossip_sent_bytes.clone(),
        }
    }

    /// Starts the thread that commits what [`Self::submit_receipts`] queues.
    pub fn start_commit_queue(&self) -> io::Result<()> {
        let gossip = self.gossip.clone();
        let queue = CommitQueue::start(self.replica.clone(), move || gossip.notify_appended())?;
        *self.commit_queue.write() = Some(queue);
        Ok(())
    }

    /// Closes the commit queue. Later submissions are rejected.
    pub fn stop_commit_queue(&self) {
        *self.commit_queue.write() = None;
    }

    /// Queues `submission`, and returns a future that yields its placements once they are durable.
    pub async fn submit_receipts(
        &self,
        submission: Submission,
    ) -> Result<impl Future<Output = Result<Vec<AppendResult>, Problem>> + use<>, Problem> {
        if self.commit_queue.read().is_none() {
            self.started.cancelled().await;
        }
        let (sender, receiver) = oneshot::channel();
        let on_commit = move |result| {
            // The receiver is gone if the client has disconnected.
            let _ = sender.send(result);
        };
        let is_queued = match &*self.commit_queue.read() {
            Some(queue) => queue.submit(submission, on_commit),
            None => false,
        };
        if !is_queued {
            return Err(Problem::overloaded("too many writes are waiting for the disk"));
        }
        Ok(async {
            let result = receiver.await.map_err(|_| Problem::shutting_down())?;
            Ok(result?)
        })
    }

    /// Runs `work`, which may wait for the disk, on tokio's blocking pool. It finishes even if the future is dropped.
    pub async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let app = self.clone();
        tokio::task::spawn_blocking(move || work(&app)).await.map_err(|_| Problem::shutting_down())?
    }

    /// Runs `work`, which does a few small reads, on the lookup pool. Under load the pool's threads never sleep,
    /// whereas [`Self::run_blocking`] wakes a thread for each call.
    pub async fn run_lookup<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let app = self.clone();
        let (sender, receiver) = oneshot::channel();
        self.lookup_pool.spawn(move || {
            // A connection has one request at a time, so skipping those of disconnected clients bounds the queue.
            if !sender.is_closed() {
                let _ = sender.send(work(&app));
            }
        });
        receiver.await.map_err(|_| Problem::shutting_down())?
    }

    /// Waits until the replica can write, then runs `work`, which logs entries directly, on the blocking pool.
    /// Once `work` has begun, it finishes and gossip is notified even if the client disconnects.
    pub async fn run_write<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        self.started.cancelled().await;
        self.run_blocking(|app| {
            let output = work(app)?;
            app.gossip.notify_appended();
            Ok(output)
        })
        .await
    }

    /// Records the result of a background job. An error is an alarm that starts with `alarm_prefix`, until the job
    /// next succeeds. Only the first of consecutive errors is logged.
    pub fn record_job_result<T, E: Error>(&self, alarm_prefix: &str, result: &Result<T, E>) {
        let Err(error) = result else {
            self.job_errors.lock().remove(alarm_prefix);
            return;
        };
        let message = format_error_chain(error);
        let previous_message = self.job_errors.lock().insert(alarm_prefix.into(), message.clone());
        if previous_message.is_none() {
            tracing::warn!("{alarm_prefix}: {message}");
        }
    }

    /// Returns an alarm for each background job whose last run failed.
    pub fn list_job_alarms(&self) -> Vec<String> {
        self.job_errors.lock().iter().map(|(prefix, message)| format!("{prefix}: {message}")).collect()
    }
}
