//! Issuing access tokens, at most once for each idempotency key.

use counterfoil_api::{AccessScope, ErrorCode, IssuedToken, TokenRequest};
use counterfoil_log::{Replica, metadata::Token};
use counterfoil_verify::Hash;
use parking_lot::Mutex;

use crate::{idempotency::IdempotencyKey, problem::Problem};

/// The reason why no token was issued.
#[derive(Debug, thiserror::Error)]
pub enum IssueError {
    #[error("`scopes` is empty; a token needs at least one of the scopes read, write and admin")]
    NoScopes,
    #[error("this Idempotency-Key issued the token {token_id} with another name or other scopes; use a new key")]
    KeyReused { token_id: String },
    #[error("this Idempotency-Key issued a token that has been revoked; use a new key")]
    Revoked,
    #[error(transparent)]
    Log(#[from] counterfoil_log::Error),
}

impl From<IssueError> for Problem {
    fn from(error: IssueError) -> Self {
        match error {
            IssueError::NoScopes => Self::invalid(error),
            IssueError::KeyReused { .. } | IssueError::Revoked => Self::new(ErrorCode::IdempotencyConflict, error),
            IssueError::Log(error) => error.into(),
        }
    }
}

/// Issues tokens one at a time.
#[derive(Default)]
pub struct TokenIssuer {
    /// Held from the lookup of a secret until its entry is durable, so that concurrent retries log one entry.
    lock: Mutex<()>,
}

impl TokenIssuer {
    /// Logs a token with `issuer_name` as the writer, and returns its secret.
    ///
    /// With an `idempotency_key` the secret is derived instead of random. A retry derives it again, finds its hash
    /// among the logged tokens, and returns it without logging anything.
    pub fn issue_token(
        &self,
        replica: &Replica,
        issuer_name: &str,
        request: TokenRequest,
        idempotency_key: Option<&IdempotencyKey>,
    ) -> Result<IssuedToken, IssueError> {
        let TokenRequest { name, mut scopes } = request;
        scopes.sort();
        scopes.dedup();
        if scopes.is_empty() {
            return Err(IssueError::NoScopes);
        }
        let entropy = match idempotency_key {
            Some(key) => key.derive_token_entropy(&replica.signing_key()),
            None => replica.generate_random_hash(),
        };
        let secret = Token::format_secret(&entropy);

        let _guard = self.lock.lock();
        if !check_already_issued(replica, &secret, &name, &scopes)? {
            replica.issue_token(issuer_name, &name, scopes, &secret)?;
        }
        Ok(IssuedToken { name, token: secret.to_string() })
    }
}

/// Returns true if `secret` is an active token with `name` and `scopes`, false if it was never issued, and an error
/// if it is another token or a revoked one.
fn check_already_issued(
    replica: &Replica,
    secret: &str,
    name: &str,
    scopes: &[AccessScope],
) -> Result<bool, IssueError> {
    let secret_hash = Hash::digest(secret);
    let metadata = replica.store().metadata();
    if metadata.is_token_revoked(&secret_hash) {
        return Err(IssueError::Revoked);
    }
    match metadata.get_token(&secret_hash) {
        None => Ok(false),
        Some(token) if &*token.name == name && token.scopes == scopes => Ok(true),
        Some(token) => Err(IssueError::KeyReused { token_id: token.id() }),
    }
}
