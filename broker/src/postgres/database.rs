//! One configured database: its logins, its pools, and the entry points for agents' requests.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use counterfoil_client::Redeemed;
use counterfoil_verify::broker::Status;
use deadpool::managed::Pool;
use zeroize::Zeroizing;

use super::{
    error::{PostgresError, Result},
    login::LeasedRole,
    login_manager::{AcquiredLogin, LoginManager, ScopePoolManager},
    provisioner::{Provisioner, SweepMode},
    server::{INSTANCE_ID_SQL, ServerEndpoint},
    static_credential::StaticCredential,
    timeout::OPERATION_TIMEOUT,
    transaction::Transaction,
};
use crate::{
    config::{DatabaseConfig, FileReader},
    protocol::LeasedCredentials,
    record::{Sink, TransactionId},
    rules::{Rules, Scope},
};

/// The SQLSTATE with which `pg_xact_status` rejects a transaction id that has not been assigned yet.
const INVALID_PARAMETER_VALUE: &str = "22023";

/// A database that the broker serves.
pub struct Database {
    name: String,
    login_manager: Arc<LoginManager>,
    /// By scope name.
    pools: BTreeMap<String, Pool<ScopePoolManager>>,
}

impl Database {
    /// Checks the installation, and drops the roles left by an earlier run of `broker_name`. A sealed database is not
    /// contacted.
    pub async fn open(
        name: &str,
        config: &DatabaseConfig,
        broker_name: &str,
        rules: &Rules,
        read_file: FileReader<'_>,
    ) -> Result<Self> {
        let server = ServerEndpoint::from_config(config, read_file)?;
        let credential = StaticCredential::new(server, &config.user, config.read_password(read_file)?);
        let provisioner = (!config.sealed).then(|| Provisioner::new(credential.clone(), broker_name));
        if let Some(provisioner) = &provisioner {
            provisioner.check_installation(rules.iter_scope_roles(name)).await?;
            // A role that cannot be dropped must not prevent the start. The periodic sweep retries it, and warns.
            let _ = provisioner.sweep_logins(SweepMode::ExpiredAndOwned).await;
        }
        let login_manager = LoginManager::start(credential, provisioner, config.rotation_interval);
        let pools = rules
            .iter_scopes()
            .filter(|entry| entry.database == name)
            .map(|entry| (entry.name.to_owned(), login_manager.create_pool(entry.scope, config.pool_size)))
            .collect();
        Ok(Self { name: name.into(), login_manager, pools })
    }

    /// Returns true if the database is configured with `sealed = true`, whether or not it has been unsealed.
    pub fn is_sealed_tier(&self) -> bool {
        self.login_manager.provisioner.is_none()
    }

    /// Fails while the broker lacks the password of a sealed login.
    pub fn check_unsealed(&self) -> Result<()> {
        if !self.login_manager.credential.has_password() {
            return Err(PostgresError::Sealed { database: self.name.clone() });
        }
        Ok(())
    }

    /// Checks `password` by logging in with it.
    pub async fn verify_password(&self, password: &str) -> Result<()> {
        let credential = &self.login_manager.credential;
        let session = credential.server().connect(credential.user(), password).await?;
        session.close().await;
        Ok(())
    }

    /// Keeps the sealed login's `password` in memory until the broker stops.
    pub fn unseal(&self, password: Zeroizing<String>) {
        self.login_manager.credential.set_password(password);
    }

    /// Begins a transaction in `scope`, under a role of its own if `needs_own_role` and else under a pooled login.
    pub async fn begin_transaction(
        &self,
        _redeemed: &Redeemed,
        scope_name: &str,
        scope: &Scope,
        needs_own_role: bool,
    ) -> Result<Transaction> {
        let Some(pool) = self.pools.get(scope_name) else {
            return Err(PostgresError::UnknownScope { database: self.name.clone(), scope: scope_name.into() });
        };
        let sink = match (self.is_sealed_tier(), needs_own_role) {
            (true, _) => Sink::Sealed,
            (false, true) => Sink::Leased,
            (false, false) => Sink::Pooled,
        };
        let login = acquire_with_timeout(async {
            Ok(match sink {
                Sink::Leased => AcquiredLogin::Dedicated(self.login_manager.acquire_dedicated_login(scope).await?),
                _ => AcquiredLogin::Pooled(pool.get().await?),
            })
        });
        Transaction::begin(login.await?, sink, scope).await
    }

    /// Creates a login with `scope` that the agent itself can use for `ttl`.
    pub async fn lease_credentials(
        &self,
        _redeemed: &Redeemed,
        scope: &Scope,
        ttl: Duration,
    ) -> Result<(LeasedRole, LeasedCredentials)> {
        let (role, password) = acquire_with_timeout(self.login_manager.lease_credentials(scope, ttl)).await?;
        let server = self.login_manager.credential.server();
        let credentials = LeasedCredentials {
            host: server.host.clone(),
            port: server.port,
            dbname: server.dbname.clone(),
            tls: server.tls.is_some(),
            ca: server.ca_pem.clone(),
            user: role.name.clone(),
            password,
        };
        Ok((role, credentials))
    }

    /// Returns the outcome of an interrupted transaction and the reason to log. Returns `None` if the transaction is
    /// still in progress, or if the query fails.
    pub async fn get_transaction_status(&self, id: &TransactionId) -> Option<(Status, &'static str)> {
        let query = format!("SELECT pg_catalog.pg_xact_status($1::xid8), {INSTANCE_ID_SQL}");
        let result = match self.login_manager.credential.run_query(&query, &[&id.xid]).await {
            Ok(result) => result,
            // The id is in the future, so a crash has lost the whole transaction.
            Err(error) if error.sqlstate() == Some(INVALID_PARAMETER_VALUE) => {
                return Some((Status::RolledBack, "interrupted; PostgreSQL has no record of the transaction"));
            }
            Err(_) => return None,
        };
        let is_same_instance = result.get_first_row_value(1) == Some(&id.server_instance_id);
        Some(match result.get_first_row_value(0) {
            Some("in progress") => return None,
            Some("aborted") => (Status::RolledBack, "interrupted; PostgreSQL reports that the transaction aborted"),
            Some(_) if is_same_instance => {
                (Status::Committed, "interrupted; PostgreSQL reports that the transaction committed")
            }
            Some(_) => {
                (Status::Unknown, "interrupted; PostgreSQL has crashed since, and may have reused the transaction's id")
            }
            None => (Status::Unknown, "interrupted; PostgreSQL has discarded the transaction's status"),
        })
    }

    /// Retires the idle pooled logins that have expired, and drops the roles that `mode` selects.
    pub async fn sweep_logins(&self, mode: SweepMode) -> Result<()> {
        for pool in self.pools.values() {
            pool.retain(|login, _| !login.is_expired());
        }
        match &self.login_manager.provisioner {
            Some(provisioner) => provisioner.sweep_logins(mode).await,
            None => Ok(()),
        }
    }

    /// Closes every session, and drops this broker's roles. No transaction may be running.
    pub async fn close(&self) {
        for pool in self.pools.values() {
            pool.close();
        }
        self.login_manager.close().await;
        if let Err(error) = self.sweep_logins(SweepMode::ExpiredAndOwned).await {
            tracing::warn!("database {}: {error}", self.name);
        }
    }
}

async fn acquire_with_timeout<T>(acquisition: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(OPERATION_TIMEOUT, acquisition).await.map_err(|_| PostgresError::AcquireTimeout)?
}
