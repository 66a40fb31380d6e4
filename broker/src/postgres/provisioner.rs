//! Calls to the functions of `install.sql`, which create, grant and drop leased roles.

use std::{num::NonZeroU32, time::Duration};

use aws_lc_rs::{hmac, pbkdf2};
use counterfoil_client::ErrorKind;
use counterfoil_verify::{Hash, text::encode_base64};
use zeroize::Zeroizing;

use super::{
    error::{PostgresError, Result},
    server::build_server_info_columns,
    session::{QueryError, QueryResult},
    static_credential::StaticCredential,
};
use crate::random::generate_random_hex;

/// The value of `counterfoil.version()` in `install.sql`.
const FUNCTIONS_VERSION: &str = "1";
/// The SQLSTATEs of an unknown schema and of an unknown function.
const NOT_INSTALLED_SQLSTATES: [&str; 2] = ["3F000", "42883"];

/// Which leased roles a sweep drops.
#[derive(Clone, Copy)]
pub enum SweepMode {
    /// Those of any broker whose lease has expired.
    Expired,
    /// Also all of this broker's. None of them may be in use.
    ExpiredAndOwned,
}

/// Whether a role can open new sessions once it has its scope.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoginAccess {
    /// The role keeps only the session that the broker has opened.
    Revoked,
    /// The role keeps its password, which an agent receives.
    Retained,
}

/// The login that manages one broker's leased roles in one database.
#[derive(Clone)]
pub struct Provisioner {
    credential: StaticCredential,
    broker_name: String,
}

impl Provisioner {
    pub fn new(credential: StaticCredential, broker_name: &str) -> Self {
        Self { credential, broker_name: broker_name.into() }
    }

    /// Checks that the functions are installed, that the provisioner cannot create roles without them, and that each
    /// of `scope_roles` is listed and safe to grant.
    pub async fn check_installation(&self, scope_roles: impl Iterator<Item = &str>) -> Result<()> {
        let query = "SELECT counterfoil.version(), EXISTS (SELECT FROM pg_catalog.pg_roles \
                     WHERE (rolsuper OR rolcreaterole) AND pg_catalog.pg_has_role(oid, 'MEMBER'))";
        let result = self.run_installation_check(query, &[]).await?;
        let installed = result.get_first_row_value(0).unwrap_or_default();
        if installed != FUNCTIONS_VERSION {
            return Err(PostgresError::VersionMismatch { installed: installed.into(), expected: FUNCTIONS_VERSION });
        }
        let is_privileged = result.get_first_row_value(1) != Some("f");
        if is_privileged {
            return Err(PostgresError::PrivilegedProvisioner { user: self.credential.user().into() });
        }
        for role in scope_roles {
            self.run_installation_check("SELECT counterfoil.check_scope($1)", &[role]).await?;
        }
        Ok(())
    }

    /// Runs `query`, and attributes its failure to the installation where that is the likely cause.
    async fn run_installation_check(&self, query: &str, params: &[&str]) -> Result<QueryResult> {
        self.credential.run_query(query, params).await.map_err(|error| {
            let is_missing = error.sqlstate().is_some_and(|sqlstate| NOT_INSTALLED_SQLSTATES.contains(&sqlstate));
            match error {
                PostgresError::Query(source) if is_missing => PostgresError::NotInstalled(source),
                PostgresError::Query(source @ QueryError::Server { .. }) => PostgresError::InstallationRejected(source),
                _ if error.kind() == ErrorKind::Refused && self.credential.server().tls.is_none() => {
                    PostgresError::ProvisionerRejected { source: Box::new(error) }
                }
                _ => error,
            }
        })
    }

    /// Creates `role` with no privileges and a lease of `ttl`. Returns its password.
    pub async fn create_login(&self, role: &str, ttl: Duration) -> Result<Zeroizing<String>> {
        let password = Zeroizing::new(generate_random_hex::<32>());
        let params = [role, &compute_scram_verifier(&password), &self.broker_name, &ttl.as_secs_f64().to_string()];
        self.credential.run_query("SELECT counterfoil.create_login($1, $2, $3, $4)", &params).await?;
        Ok(password)
    }

    /// Makes `role` a member of `scope_role`, and renews its lease for `ttl`. The result's row starts with the columns
    /// of [`build_server_info_columns`].
    pub async fn grant_scope(
        &self,
        role: &str,
        scope_role: &str,
        ttl: Duration,
        access: LoginAccess,
    ) -> Result<QueryResult> {
        let may_log_in = access == LoginAccess::Retained;
        let params = [role, scope_role, &ttl.as_secs_f64().to_string(), &may_log_in.to_string()];
        let query = format!("SELECT {}, counterfoil.grant_scope($1, $2, $3, $4)", build_server_info_columns());
        self.credential.run_query(&query, &params).await
    }

    /// Drops `role`, which must have no session and be unable to open one.
    pub async fn drop_login(&self, role: &str) -> Result<()> {
        self.credential.run_query("SELECT counterfoil.drop_login($1)", &[role]).await?;
        Ok(())
    }

    /// Disables and drops `role`, in any state. If the drop fails, the role stays disabled until a later sweep.
    pub async fn revoke_login(&self, role: &str) -> Result<()> {
        self.credential.run_query("SELECT counterfoil.disable_login($1)", &[role]).await?;
        self.drop_login(role).await
    }

    /// Revokes the roles that `mode` selects. It continues after a failure, and returns the first.
    pub async fn sweep_logins(&self, mode: SweepMode) -> Result<()> {
        let query = "SELECT role FROM counterfoil.leases WHERE expires < now() OR broker = $1 \
                     ORDER BY expires DESC LIMIT 10000";
        let owner = match mode {
            // A broker's name is never empty, so this matches no lease.
            SweepMode::Expired => "",
            SweepMode::ExpiredAndOwned => &self.broker_name,
        };
        let roles: Vec<_> = self.credential.run_query(query, &[owner]).await?.iter_text_rows().flatten().collect();
        let mut first_error = None;
        for role in roles {
            if let Err(source) = self.revoke_login(&role).await {
                first_error.get_or_insert(PostgresError::DropRole { role, source: Box::new(source) });
            }
        }
        first_error.map_or(Ok(()), Err)
    }
}

/// Returns a SCRAM verifier (RFC 5802) with one iteration. Key stretching costs milliseconds, and adds nothing to a
/// `password` of 256 random bits.
fn compute_scram_verifier(password: &str) -> String {
    let salt = rand::random::<[u8; 16]>();
    let mut salted_password = Zeroizing::new([0; 32]);
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, NonZeroU32::MIN, &salt, password.as_bytes(), &mut *salted_password);
    let hmac_key = hmac::Key::new(hmac::HMAC_SHA256, &*salted_password);
    let stored_key = Hash::digest(hmac::sign(&hmac_key, b"Client Key"));
    let server_key = hmac::sign(&hmac_key, b"Server Key");
    format!("SCRAM-SHA-256$1:{}${}:{}", encode_base64(salt), stored_key.to_base64(), encode_base64(server_key))
}
