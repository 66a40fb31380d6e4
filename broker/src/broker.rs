//! A running broker: its startup and recovery, its accept loops, its periodic maintenance and its shutdown.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use counterfoil_client::Client;
use counterfoil_verify::{SigningKey, broker::Step, text::escape_unprintable};
use futures_util::future::join_all;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    agent_handler::AgentHandler,
    authorizer::Authorizer,
    config::{Config, FileReader},
    connection::Connection,
    dispatch_tracker::DispatchTracker,
    error::{Error, Result},
    executor::Executor,
    journal::{Filter, Journal},
    listener::Listener,
    postgres::{Database, SweepMode},
    record::Record,
    rules::Rules,
    rules_guard::RulesGuard,
    shard_gateway::ShardGateway,
    unseal_handler::UnsealHandler,
};

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
/// Only the broker's own user can submit shares.
const UNSEAL_SOCKET_MODE: u32 = 0o600;

/// A broker that is serving its sockets. Call [`Broker::stop`] to shut it down.
pub struct Broker {
    executor: Arc<Executor>,
    /// The accept loops, the connections and the maintenance task.
    tasks: TaskTracker,
}

/// The handler of one socket's connections.
enum Handler {
    Agent(AgentHandler),
    Unseal(UnsealHandler),
}

impl Broker {
    /// Cleans up after this broker's previous run, and starts serving.
    ///
    /// `client` needs a token and a trust policy. `key` requests and redeems the capabilities.
    pub async fn start(config: Config, read_file: FileReader<'_>, client: &Client, key: SigningKey) -> Result<Self> {
        if client.policy().is_none() {
            return Err(Error::PolicyRequired);
        }
        let rules = config.load_rules(read_file)?;
        let agents: Vec<_> = config.agent_sockets.keys().map(String::as_str).collect();
        for number in rules.find_rules_matching_no_agent(&agents) {
            tracing::warn!("rule {number} matches no agent of this broker; check its spelling against [agents]");
        }
        // Binding comes first, so that a second instance of this broker fails before it revokes the first one's roles.
        let listeners = bind_sockets(&config).await?;
        let databases = open_databases(&config, &rules, read_file).await?;

        let shard = ShardGateway::new(client, key, &config);
        let rules_guard = RulesGuard::new(&rules);
        rules_guard.compare_with_shard(&shard).await?;
        // Recovery needs the dispatches in sequence order, which two replicas' clocks could reverse. So the journal
        // does not fail over: it uses the first URL, after a restart too.
        let journal = Journal::new(&client.pin_each_replica()[0]);
        let writer = append_start_record(&journal, &config.name, &rules).await?;
        let dispatch_tracker = DispatchTracker::recover(journal.clone(), &config.name, &writer).await?;
        let shutdown = CancellationToken::new();
        let authorizer = Authorizer { broker_name: config.name, rules, rules_guard, journal, shard, shutdown };
        authorizer.withdraw_stale_approval_requests().await?;
        let executor = Arc::new(Executor { authorizer, dispatch_tracker, databases });
        executor.resolve_deferred_dispatches().await;

        let tasks = TaskTracker::new();
        for (listener, handler) in listeners {
            tasks.spawn(run_accept_loop(listener, Arc::new(handler), executor.clone(), tasks.clone()));
        }
        tasks.spawn(run_maintenance(executor.clone()));
        Ok(Self { executor, tasks })
    }

    /// Finishes the running statements, withdraws the pending approval requests, and drops this broker's roles.
    pub async fn stop(self) {
        self.executor.authorizer.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        join_all(self.executor.databases.values().map(Database::close)).await;
        self.executor.resolve_deferred_dispatches().await;
    }
}

impl Handler {
    async fn serve_connection(&self, executor: &Executor, connection: Connection) {
        match self {
            Self::Agent(handler) => handler.serve_connection(executor, connection).await,
            Self::Unseal(handler) => handler.serve_connection(executor, connection).await,
        }
    }
}

async fn bind_sockets(config: &Config) -> Result<Vec<(Listener, Handler)>> {
    let mut listeners = Vec::new();
    for (agent, path) in &config.agent_sockets {
        let listener = Listener::bind(path, config.socket_mode).await?;
        listeners.push((listener, Handler::Agent(AgentHandler::new(agent))));
    }
    if config.iter_sealed_databases().next().is_some() {
        let listener = Listener::bind(&config.unseal_socket, UNSEAL_SOCKET_MODE).await?;
        listeners.push((listener, Handler::Unseal(UnsealHandler::default())));
    }
    Ok(listeners)
}

async fn open_databases(
    config: &Config,
    rules: &Rules,
    read_file: FileReader<'_>,
) -> Result<BTreeMap<String, Database>> {
    let mut databases = BTreeMap::new();
    for (name, database_config) in &config.databases {
        let database = Database::open(name, database_config, &config.name, rules, read_file).await;
        databases.insert(name.clone(), database.map_err(|error| Error::from_database(name, error))?);
    }
    Ok(databases)
}

/// Logs a `started` record. Returns the writer name under which the log stores this broker's records.
async fn append_start_record(journal: &Journal, broker_name: &str, rules: &Rules) -> Result<String> {
    let record = Record { broker: broker_name.into(), rules: Some(rules.digest), ..Record::new(Step::Started) };
    let id = journal.append_record(&record).await?;
    let logged = journal.find_records(&[Filter::Id(id)]).await?.pop().ok_or(Error::StartRecordMissing { id })?;
    Ok(logged.writer)
}

/// Spawns a task for each connection, until the broker stops.
async fn run_accept_loop(listener: Listener, handler: Arc<Handler>, executor: Arc<Executor>, tasks: TaskTracker) {
    while let Some((connection, permit)) = executor.authorizer.shutdown.run_until_cancelled(listener.accept()).await {
        let handler = handler.clone();
        let executor = executor.clone();
        tasks.spawn(async move {
            handler.serve_connection(&executor, connection).await;
            drop(permit);
        });
    }
}

/// Runs the periodic jobs. Each has its own timer, so that an unresponsive log does not keep an expired role alive.
async fn run_maintenance(executor: Arc<Executor>) {
    let Authorizer { rules_guard, shard, shutdown, .. } = &executor.authorizer;
    let sweep_jobs = executor.databases.iter().map(|(name, database)| {
        run_periodically(shutdown, move || async move {
            database.sweep_logins(SweepMode::Expired).await.map_err(|error| Error::from_database(name, error))
        })
    });
    let dispatch_job = run_periodically(shutdown, || async {
        executor.resolve_deferred_dispatches().await;
        Ok(())
    });
    let rules_job = run_periodically(shutdown, || rules_guard.compare_with_shard(shard));
    tokio::join!(join_all(sweep_jobs), dispatch_job, rules_job);
}

/// Runs `job` every [`MAINTENANCE_INTERVAL`] until `shutdown`. An error is logged unless it repeats the previous one.
async fn run_periodically<Job>(shutdown: &CancellationToken, job: impl Fn() -> Job)
where
    Job: Future<Output = Result<()>>,
{
    let mut previous_warning = None;
    while shutdown.run_until_cancelled(tokio::time::sleep(MAINTENANCE_INTERVAL)).await.is_some() {
        let warning = job().await.err().map(|error| error.to_string());
        if warning != previous_warning
            && let Some(message) = &warning
        {
            tracing::warn!("{}", escape_unprintable(message));
        }
        previous_warning = warning;
    }
}
