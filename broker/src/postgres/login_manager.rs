//! The lifecycle of a login: created in advance with no privileges, granted one scope, used or pooled, and removed.
//!
//! Each login has its own role and one session. The role loses LOGIN in the step that grants its scope, so no password
//! exists for a role with privileges, whatever a statement does.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    time::{Duration, Instant},
};

use deadpool::managed::{Manager, Metrics, Object, Pool, RecycleError, RecycleResult};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::TaskTracker;
use zeroize::Zeroizing;

use super::{
    error::{PostgresError, Result},
    login::{LeasedRole, Login},
    provisioner::{LoginAccess, Provisioner},
    server::build_server_info_columns,
    static_credential::StaticCredential,
};
use crate::rules::Scope;

/// How many logins are kept open in advance, without a scope.
const SPARE_LOGIN_COUNT: usize = 4;
const SPARE_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_DEDICATED_LOGINS: usize = 16;
/// Limit on the logins whose passwords agents hold.
const MAX_AGENT_LEASES: usize = 16;
/// The time that a lease allows beyond its statement's timeout, for logging the dispatch and for committing.
const LEASE_MARGIN: Duration = Duration::from_secs(15);

/// Creates the logins of one database.
pub struct LoginManager {
    pub credential: StaticCredential,
    /// `None` for a sealed database, whose sessions all use `credential`.
    pub provisioner: Option<Provisioner>,
    /// How long a spare or pooled login is used before it is replaced.
    rotation_interval: Duration,
    spares: Mutex<mpsc::Receiver<Login>>,
    dedicated_login_permits: Arc<Semaphore>,
    agent_lease_permits: Arc<Semaphore>,
    /// The task that creates spares, and those that remove roles.
    tasks: TaskTracker,
}

/// A login that one transaction holds.
pub enum AcquiredLogin {
    /// Retired when it is dropped.
    Dedicated(Login),
    /// Returned to its pool when it is dropped.
    Pooled(Object<ScopePoolManager>),
}

/// Creates and recycles the pooled logins of one scope.
pub struct ScopePoolManager {
    login_manager: Arc<LoginManager>,
    scope: Scope,
}

impl LoginManager {
    /// Creates the manager. With a `provisioner`, it starts creating spare logins.
    pub fn start(
        credential: StaticCredential,
        provisioner: Option<Provisioner>,
        rotation_interval: Duration,
    ) -> Arc<Self> {
        let (spare_sender, spare_receiver) = mpsc::channel(SPARE_LOGIN_COUNT);
        let manager = Arc::new(Self {
            credential,
            provisioner,
            rotation_interval,
            spares: Mutex::new(spare_receiver),
            dedicated_login_permits: Arc::new(Semaphore::new(MAX_DEDICATED_LOGINS)),
            agent_lease_permits: Arc::new(Semaphore::new(MAX_AGENT_LEASES)),
            tasks: TaskTracker::new(),
        });
        if manager.provisioner.is_some() {
            manager.tasks.spawn(manager.clone().run_spare_loop(spare_sender));
        }
        manager
    }

    /// Returns an empty pool of at most `max_size` logins with `scope`.
    pub fn create_pool(self: &Arc<Self>, scope: &Scope, max_size: usize) -> Pool<ScopePoolManager> {
        let manager = ScopePoolManager { login_manager: self.clone(), scope: scope.clone() };
        Pool::builder(manager).max_size(max_size).build().expect("a pool without timeouts needs no runtime")
    }

    /// Returns a login for one statement. It waits while [`MAX_DEDICATED_LOGINS`] exist.
    pub async fn acquire_dedicated_login(&self, scope: &Scope) -> Result<Login> {
        let permit = self.dedicated_login_permits.clone().acquire_owned().await.ok();
        let mut login = self.create_scoped_login(scope, Duration::ZERO).await?;
        if let Some(role) = &mut login.role {
            role.permit = permit;
        }
        Ok(login)
    }

    /// Creates a role with `scope` that an agent can log in as for `ttl`. Returns the role and its password.
    pub async fn lease_credentials(&self, scope: &Scope, ttl: Duration) -> Result<(LeasedRole, Zeroizing<String>)> {
        let permit = self.agent_lease_permits.clone().try_acquire_owned();
        let permit = permit.map_err(|_| PostgresError::TooManyLeases { limit: MAX_AGENT_LEASES })?;
        let (Some(provisioner), Some(scope_role)) = (&self.provisioner, &scope.role) else {
            return Err(PostgresError::NoRoleToLease);
        };
        let mut role = LeasedRole::new(provisioner, &self.tasks);
        role.permit = Some(permit);
        let password = provisioner.create_login(&role.name, LEASE_MARGIN).await?;
        provisioner.grant_scope(&role.name, scope_role, ttl, LoginAccess::Retained).await?;
        Ok((role, password))
    }

    /// Stops creating spares, retires the existing ones, and waits for all background tasks.
    pub async fn close(&self) {
        self.spares.lock().close();
        self.tasks.close();
        // Retiring a spare starts a task, and `run_spare_loop` may deliver one more spare during the first pass.
        for _ in 0..2 {
            while let Some(mut spare) = self.take_spare() {
                spare.retire();
            }
            self.tasks.wait().await;
        }
    }

    /// Keeps the channel of spares full until it is closed.
    async fn run_spare_loop(self: Arc<Self>, spare_sender: mpsc::Sender<Login>) {
        while let Ok(slot) = spare_sender.reserve().await {
            match self.open_login().await {
                Ok(login) => slot.send(login),
                // A request that finds no spare opens its own login, and so reports the error.
                Err(_) => tokio::time::sleep(SPARE_RETRY_DELAY).await,
            }
        }
    }

    fn take_spare(&self) -> Option<Login> {
        self.spares.lock().try_recv().ok()
    }

    /// Returns the first usable spare, and retires those before it.
    fn take_usable_spare(&self) -> Option<Login> {
        loop {
            let mut spare = self.take_spare()?;
            if spare.is_usable() {
                return Some(spare);
            }
        }
    }

    /// Returns a login with `scope`, whose last statement may start `reuse_period` from now.
    async fn create_scoped_login(&self, scope: &Scope, reuse_period: Duration) -> Result<Login> {
        let mut login = match self.take_usable_spare() {
            Some(spare) => spare,
            None => self.open_login().await?,
        };
        login.expires_at = Instant::now() + reuse_period;
        let server_info = if let (Some(provisioner), Some(scope_role)) = (&self.provisioner, &scope.role) {
            // The provisioner's session has warm caches, and returns the server's information ten times faster.
            let ttl = reuse_period + scope.timeout + LEASE_MARGIN;
            provisioner.grant_scope(&login.user, scope_role, ttl, LoginAccess::Revoked).await?
        } else {
            let query = format!("SELECT {}, pg_catalog.pg_backend_pid()", build_server_info_columns());
            let server_info = login.session.run_script(&query).await?;
            login.backend_pid = server_info.get_first_row_value(2).map(Into::into);
            server_info
        };
        let track_counts = server_info.get_first_row_value(1);
        if track_counts != Some("on") {
            return Err(PostgresError::TrackCountsOff);
        }
        login.server_instance_id = server_info.get_first_row_value(0).unwrap_or_default().into();
        Ok(login)
    }

    /// Opens a session under a new role with no privileges, or under the sealed login.
    async fn open_login(&self) -> Result<Login> {
        let expires_at = Instant::now() + self.rotation_interval;
        let Some(provisioner) = &self.provisioner else {
            let session = self.credential.connect().await?;
            return Ok(Login::new(session, None, expires_at, &self.credential, &self.tasks));
        };
        let role = LeasedRole::new(provisioner, &self.tasks);
        let password = provisioner.create_login(&role.name, self.rotation_interval + LEASE_MARGIN).await?;
        let session = self.credential.server().connect(&role.name, &password).await?;
        Ok(Login::new(session, Some(role), expires_at, &self.credential, &self.tasks))
    }
}

impl Manager for ScopePoolManager {
    type Type = Login;
    type Error = PostgresError;

    async fn create(&self) -> Result<Login> {
        self.login_manager.create_scoped_login(&self.scope, self.login_manager.rotation_interval).await
    }

    async fn recycle(&self, login: &mut Login, _: &Metrics) -> RecycleResult<PostgresError> {
        if login.is_usable() { Ok(()) } else { Err(RecycleError::message("the login is expired or disconnected")) }
    }
}

impl Deref for AcquiredLogin {
    type Target = Login;

    fn deref(&self) -> &Login {
        match self {
            Self::Dedicated(login) => login,
            Self::Pooled(login) => login,
        }
    }
}

impl DerefMut for AcquiredLogin {
    fn deref_mut(&mut self) -> &mut Login {
        match self {
            Self::Dedicated(login) => login,
            Self::Pooled(login) => login,
        }
    }
}
