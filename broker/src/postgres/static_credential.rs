//! The one long-lived login that a broker has for a database: the provisioner's, or a sealed login.

use deadpool::managed::{Manager, Metrics, Pool, RecycleError, RecycleResult};
use parking_lot::RwLock;
use zeroize::Zeroizing;

use super::{
    error::{PostgresError, Result},
    server::ServerEndpoint,
    session::{QueryResult, Session},
    timeout::OPERATION_TIMEOUT,
};

const POOL_SIZE: usize = 4;

/// A long-lived login, and a pool of its sessions for the broker's own queries. Clones share both.
#[derive(Clone)]
pub struct StaticCredential {
    sessions: Pool<SessionManager>,
}

struct SessionManager {
    server: ServerEndpoint,
    user: String,
    /// `None` until a sealed login is unsealed.
    password: RwLock<Option<Zeroizing<String>>>,
}

impl StaticCredential {
    pub fn new(server: ServerEndpoint, user: &str, password: Option<Zeroizing<String>>) -> Self {
        let manager = SessionManager { server, user: user.into(), password: RwLock::new(password) };
        let sessions = Pool::builder(manager).max_size(POOL_SIZE).build();
        Self { sessions: sessions.expect("a pool without timeouts needs no runtime") }
    }

    pub fn server(&self) -> &ServerEndpoint {
        &self.sessions.manager().server
    }

    pub fn user(&self) -> &str {
        &self.sessions.manager().user
    }

    pub fn has_password(&self) -> bool {
        self.sessions.manager().password.read().is_some()
    }

    pub fn set_password(&self, password: Zeroizing<String>) {
        *self.sessions.manager().password.write() = Some(password);
    }

    /// Opens a session outside the pool.
    pub async fn connect(&self) -> Result<Session> {
        self.sessions.manager().connect().await
    }

    /// Runs one trusted statement on a pooled session.
    pub async fn run_query(&self, statement: &str, params: &[&str]) -> Result<QueryResult> {
        let query = async {
            let mut session = self.sessions.get().await?;
            Ok(session.run_query(statement, params).await?)
        };
        tokio::time::timeout(OPERATION_TIMEOUT, query).await.map_err(|_| PostgresError::QueryTimeout)?
    }
}

impl SessionManager {
    async fn connect(&self) -> Result<Session> {
        let password = self.password.read().clone();
        let password = password.ok_or_else(|| PostgresError::PasswordSealed { user: self.user.clone() })?;
        self.server.connect(&self.user, &password).await
    }
}

impl Manager for SessionManager {
    type Type = Session;
    type Error = PostgresError;

    async fn create(&self) -> Result<Session> {
        let mut session = self.connect().await?;
        // Asynchronous commit is safe here. A crash loses a role together with its lease row, and the commit of an
        // agent's statement flushes every earlier commit.
        session.run_script("SET synchronous_commit = off").await?;
        Ok(session)
    }

    async fn recycle(&self, session: &mut Session, _: &Metrics) -> RecycleResult<PostgresError> {
        if session.is_ready() { Ok(()) } else { Err(RecycleError::message("the session is closed or busy")) }
    }
}
