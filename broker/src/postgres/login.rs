//! A leased role and a session, with the cleanup that runs when either is dropped.

use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use tokio_util::task::TaskTracker;

use super::{
    error::Result, provisioner::Provisioner, server::INSTANCE_ID_SQL, session::Session,
    static_credential::StaticCredential,
};
use crate::random::generate_random_hex;

/// A role that the provisioner creates. Dropping this revokes the role in the background. If that fails, a sweep
/// removes the role once its lease has expired.
pub struct LeasedRole {
    pub name: String,
    /// `None` once nothing is left to do on drop.
    provisioner: Option<Provisioner>,
    cleanup_tasks: TaskTracker,
    /// Counts the role against a limit until its revocation has finished.
    pub permit: Option<OwnedSemaphorePermit>,
}

impl LeasedRole {
    /// Chooses a random name. The caller then creates the role, so that it is revoked even if creating it is cancelled.
    pub fn new(provisioner: &Provisioner, cleanup_tasks: &TaskTracker) -> Self {
        Self {
            name: format!("counterfoil_{}", generate_random_hex::<12>()),
            provisioner: Some(provisioner.clone()),
            cleanup_tasks: cleanup_tasks.clone(),
            permit: None,
        }
    }

    /// Ends the role's sessions and drops the role.
    pub async fn revoke(mut self) -> Result<()> {
        match self.provisioner.take() {
            Some(provisioner) => provisioner.revoke_login(&self.name).await,
            None => Ok(()),
        }
    }

    /// Drops a role whose only session has ended, in one query. If that fails, `Drop` revokes the role.
    async fn remove_unused(mut self) {
        let Some(provisioner) = &self.provisioner else { return };
        let result = provisioner.drop_login(&self.name).await;
        if result.is_ok() {
            self.provisioner = None;
        }
    }
}

impl Drop for LeasedRole {
    fn drop(&mut self) {
        let Some(provisioner) = self.provisioner.take() else { return };
        let name = self.name.clone();
        let permit = self.permit.take();
        self.cleanup_tasks.spawn(async move {
            let _ = provisioner.revoke_login(&name).await;
            drop(permit);
        });
    }
}

/// One session in which agents' statements run, under a leased role or a sealed login. Dropping it retires it.
pub struct Login {
    pub session: Session,
    pub user: String,
    /// The value of [`INSTANCE_ID_SQL`]. It is set when the login gets its scope.
    pub server_instance_id: String,
    /// Set for a sealed login, whose session cannot be ended by revoking a role.
    pub backend_pid: Option<String>,
    /// `None` for a sealed login.
    pub role: Option<LeasedRole>,
    /// No statement may start after this time.
    pub expires_at: Instant,
    is_retired: bool,
    credential: StaticCredential,
    cleanup_tasks: TaskTracker,
}

impl Login {
    /// Wraps a `session` that is logged in as `role`, or else with `credential`.
    pub fn new(
        session: Session,
        role: Option<LeasedRole>,
        expires_at: Instant,
        credential: &StaticCredential,
        cleanup_tasks: &TaskTracker,
    ) -> Self {
        Self {
            session,
            user: role.as_ref().map_or(credential.user(), |role| &role.name).into(),
            server_instance_id: String::new(),
            backend_pid: None,
            role,
            expires_at,
            is_retired: false,
            credential: credential.clone(),
            cleanup_tasks: cleanup_tasks.clone(),
        }
    }

    pub fn is_expired(&self) -> bool {
        self.is_retired || Instant::now() >= self.expires_at
    }

    /// Returns true if the login has not expired and its session is idle.
    pub fn is_usable(&mut self) -> bool {
        !self.is_expired() && self.session.is_ready()
    }

    /// Ends the session, even if it is running a statement, and removes the role. Both happen in the background.
    pub fn retire(&mut self) {
        if self.is_retired {
            return;
        }
        self.is_retired = true;
        let session = self.session.take();
        let role = self.role.take();
        let backend_pid = self.backend_pid.take();
        let credential = self.credential.clone();
        let server_instance_id = self.server_instance_id.clone();
        self.cleanup_tasks.spawn(async move {
            let has_backend_exited = session.close().await;
            match (role, backend_pid) {
                (Some(role), _) if has_backend_exited => role.remove_unused().await,
                // Its `Drop` revokes the role, which also ends the backend.
                (Some(role), _) => drop(role),
                (None, Some(pid)) if !has_backend_exited => {
                    terminate_backend(&credential, &pid, &server_instance_id).await;
                }
                (None, _) => {}
            }
        });
    }
}

impl Drop for Login {
    fn drop(&mut self) {
        self.retire();
    }
}

/// Terminates a sealed login's backend if it is still busy. The other conditions guard against a reused `pid`.
async fn terminate_backend(credential: &StaticCredential, pid: &str, server_instance_id: &str) {
    let query = format!(
        "SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity \
         WHERE pid = $1 AND usename = session_user AND state <> 'idle' AND {INSTANCE_ID_SQL} = $2"
    );
    let _ = credential.run_query(&query, &[pid, server_instance_id]).await;
}
