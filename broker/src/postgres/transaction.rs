//! One statement in its own transaction: begin, execute, inspect its effects, and only then commit.

use std::{ops::Range, time::Duration};

use bytesize::ByteSize;
use humantime::format_duration;
use postgres_protocol::escape::escape_identifier;
use tokio::time::timeout;

use super::{
    error::{PostgresError, Result},
    login_manager::AcquiredLogin,
    session::{MAX_INTERNAL_RESULT_BYTES, QueryError, QueryResult, TextParam},
    timeout::OPERATION_TIMEOUT,
    values::JsonResultSet,
};
use crate::{
    params::ParamError,
    record::{Sink, TransactionId},
    request::SqlAction,
    rules::Scope,
};

/// A statement can catch the error that `statement_timeout` raises. This much later, the broker ends its session.
const TERMINATION_DELAY: Duration = Duration::from_secs(1);

/// Runs after a statement that may write.
///
/// It first runs the deferred triggers and closes the cursors, which would otherwise run unchecked during the commit,
/// and undoes any change to `synchronous_commit`. It then counts the session's changes to `pg_trigger` (2620), and to
/// the catalogs of roles (1260), memberships (1261) and role defaults (2964). No grant prevents a role from changing
/// its own password or defaults. The statement may have changed `search_path`, so this qualifies every name and uses
/// no operator.
const INSPECT_WRITE_SQL: &str = "SET CONSTRAINTS ALL IMMEDIATE; CLOSE ALL; SET LOCAL synchronous_commit TO DEFAULT; \
    SELECT pg_catalog.pg_current_xact_id_if_assigned(), pg_catalog.pg_stat_get_xact_tuples_inserted(2620), \
    pg_catalog.pg_stat_get_xact_tuples_updated(1260), pg_catalog.pg_stat_get_xact_tuples_inserted(1260), \
    pg_catalog.pg_stat_get_xact_tuples_inserted(1261), pg_catalog.pg_stat_get_xact_tuples_updated(1261), \
    pg_catalog.pg_stat_get_xact_tuples_deleted(1261), pg_catalog.pg_stat_get_xact_tuples_inserted(2964), \
    pg_catalog.pg_stat_get_xact_tuples_updated(2964), pg_catalog.pg_stat_get_xact_tuples_deleted(2964)";
/// Runs after a statement that may only read. Some writes pass READ ONLY, but any write assigns a transaction id.
const INSPECT_READ_SQL: &str = "SELECT pg_catalog.pg_current_xact_id_if_assigned()";

/// An open transaction. Dropping it retires its login, unless the session has been reset.
pub struct Transaction {
    login: AcquiredLogin,
    pub sink: Sink,
    /// `None` if the scope only reads.
    pub id: Option<TransactionId>,
    statement_timeout: Duration,
    max_result_bytes: usize,
    /// Whether the transaction has ended, and has left nothing in the session that another request could observe.
    is_session_clean: bool,
}

/// How a transaction ended.
pub enum TransactionOutcome {
    /// A write was committed, or a read returned its result.
    Completed { row_count: Option<u64>, result_set: Option<JsonResultSet> },
    /// PostgreSQL reported an error. `message` may quote data.
    Failed { sqlstate: String, message: String },
    /// The broker did not commit, because the statement broke one of its rules.
    Refused(Violation),
    /// The connection failed before COMMIT was sent.
    Interrupted(QueryError),
    /// COMMIT was sent, and was not confirmed.
    InDoubt,
}

/// Why the broker refused to commit a statement.
#[derive(Debug, thiserror::Error)]
pub enum Violation {
    #[error(transparent)]
    InvalidParam(#[from] ParamError),
    #[error("the statement ran past this scope's limit of {}, and was rolled back", format_duration(*.limit))]
    Timeout { limit: Duration },
    #[error("the result is over this scope's limit of {limit}, so the statement was rolled back; select less data")]
    ResultTooLarge { limit: ByteSize },
    #[error("the statement wrote in a scope that only reads, and was rolled back")]
    WriteInReadOnlyScope,
    #[error("the statement left the broker's transaction")]
    LeftTransaction,
    #[error("the statement changed a role, and was rolled back")]
    ChangedRole,
    #[error("the statement made a trigger, which a sealed login may not do, and was rolled back")]
    CreatedTrigger,
}

/// The row that [`INSPECT_WRITE_SQL`] or [`INSPECT_READ_SQL`] returns. A missing count is treated as a change.
struct Inspection(QueryResult);

impl Inspection {
    const XID_COLUMN: usize = 0;
    const TRIGGER_COLUMN: usize = 1;
    const ROLE_COLUMNS: Range<usize> = 2..10;

    fn xid(&self) -> Option<&str> {
        self.0.get_first_row_value(Self::XID_COLUMN)
    }

    fn has_created_trigger(&self) -> bool {
        self.is_count_nonzero(Self::TRIGGER_COLUMN)
    }

    fn has_changed_role(&self) -> bool {
        Self::ROLE_COLUMNS.into_iter().any(|column_index| self.is_count_nonzero(column_index))
    }

    fn is_count_nonzero(&self, column_index: usize) -> bool {
        self.0.get_first_row_value(column_index) != Some("0")
    }
}

impl Transaction {
    /// Begins a transaction with the role and the timeout of `scope`. One that may write gets its id at once.
    pub(super) async fn begin(login: AcquiredLogin, sink: Sink, scope: &Scope) -> Result<Self> {
        // Constructed first, so that a failure to begin retires the login.
        let mut transaction = Self {
            login,
            sink,
            id: None,
            statement_timeout: scope.timeout,
            max_result_bytes: scope.max_result_bytes,
            is_session_clean: false,
        };
        // A login has no privileges without SET ROLE. The scope's role also owns what the statement creates, and is
        // the user that row security sees.
        let role = scope.role.as_deref().map_or("NONE".into(), escape_identifier);
        let begin = if scope.writes { "BEGIN; SELECT pg_catalog.pg_current_xact_id()" } else { "BEGIN READ ONLY" };
        let timeout_millis = scope.timeout.as_millis();
        let script = format!("{begin}; SET LOCAL ROLE {role}; SET LOCAL statement_timeout = {timeout_millis}");
        let result = timeout(OPERATION_TIMEOUT, transaction.login.session.run_script(&script)).await;
        let result = result.map_err(|_| PostgresError::QueryTimeout)??;
        transaction.id = result.get_first_row_value(0).map(|xid| TransactionId {
            xid: xid.into(),
            server_instance_id: transaction.login.server_instance_id.clone(),
        });
        Ok(transaction)
    }

    /// The name of the role that is logged in.
    pub fn user(&self) -> &str {
        &self.login.user
    }

    /// Runs the agent's statement, and ends the transaction.
    pub async fn run_statement(mut self, sql: &SqlAction) -> TransactionOutcome {
        let hard_timeout = self.statement_timeout + TERMINATION_DELAY;
        let result = match timeout(hard_timeout, self.execute_and_inspect(sql)).await {
            Ok(Ok(result)) => result,
            Ok(Err(outcome @ TransactionOutcome::Failed { .. })) => {
                let _ = timeout(OPERATION_TIMEOUT, self.roll_back()).await;
                return outcome;
            }
            // In the remaining cases `Drop` retires the login, which rolls the transaction back.
            Ok(Err(outcome)) => return outcome,
            Err(_) => return TransactionOutcome::Refused(Violation::Timeout { limit: self.statement_timeout }),
        };
        // A trigger that defers itself again runs during the commit, where `statement_timeout` does not apply.
        let end_timeout = OPERATION_TIMEOUT.min(hard_timeout);
        if self.id.is_some() {
            match timeout(end_timeout, self.end_transaction("COMMIT")).await {
                Ok(Ok(commit)) if commit.command_tag == "COMMIT" => {}
                Ok(Err(QueryError::Server { sqlstate, message })) => {
                    return TransactionOutcome::Failed { sqlstate, message };
                }
                _ => return TransactionOutcome::InDoubt,
            }
        } else {
            // A read never commits, so a write that passed READ ONLY cannot persist.
            let _ = timeout(end_timeout, self.end_transaction("ROLLBACK")).await;
        }
        let session = self.is_session_clean.then_some(&mut self.login.session);
        let result_set = JsonResultSet::from_query_result(&result, session).await;
        TransactionOutcome::Completed { row_count: result.parse_row_count(), result_set }
    }

    /// Executes the statement and checks its effects. The transaction stays open.
    async fn execute_and_inspect(&mut self, sql: &SqlAction) -> Result<QueryResult, TransactionOutcome> {
        let params = resolve_params(sql).map_err(TransactionOutcome::Refused)?;
        match self.exchange_statement(&sql.statement, &params).await {
            Ok((result, inspection)) => {
                self.check_effects(&inspection).map_err(TransactionOutcome::Refused)?;
                Ok(result)
            }
            Err(QueryError::Server { sqlstate, message }) => Err(TransactionOutcome::Failed { sqlstate, message }),
            Err(QueryError::ResultTooLarge { .. }) => {
                let limit = ByteSize(self.max_result_bytes as u64);
                Err(TransactionOutcome::Refused(Violation::ResultTooLarge { limit }))
            }
            Err(error @ QueryError::ConnectionLost(_)) => Err(TransactionOutcome::Interrupted(error)),
        }
    }

    /// Sends `statement` and the inspection query in one round trip, and reads both results.
    async fn exchange_statement(
        &mut self,
        statement: &str,
        params: &[TextParam<'_>],
    ) -> Result<(QueryResult, Inspection), QueryError> {
        let session = &mut self.login.session;
        session.queue_statement(statement, params)?;
        session.queue_script(if self.id.is_some() { INSPECT_WRITE_SQL } else { INSPECT_READ_SQL })?;
        match session.read_result(self.max_result_bytes).await {
            Ok(result) => Ok((result, Inspection(session.read_result(MAX_INTERNAL_RESULT_BYTES).await?))),
            Err(error @ QueryError::Server { .. }) => {
                // The inspection fails in the aborted transaction. Reading its result keeps the session usable.
                let _ = session.read_result(MAX_INTERNAL_RESULT_BYTES).await;
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    fn check_effects(&self, inspection: &Inspection) -> Result<(), Violation> {
        let Some(id) = &self.id else {
            return if inspection.xid().is_some() { Err(Violation::WriteInReadOnlyScope) } else { Ok(()) };
        };
        if inspection.xid() != Some(&id.xid) {
            return Err(Violation::LeftTransaction);
        }
        if inspection.has_changed_role() {
            return Err(Violation::ChangedRole);
        }
        // A trigger can defer itself past the inspection and then change its role. Unlike a leased role, a sealed
        // login can log in again.
        if self.sink == Sink::Sealed && inspection.has_created_trigger() {
            return Err(Violation::CreatedTrigger);
        }
        Ok(())
    }

    /// Rolls back after a failed statement.
    ///
    /// The statement's change counts outlast its transaction, and would be attributed to the session's next statement.
    /// So the session is clean only if they are all zero.
    async fn roll_back(&mut self) -> Result<(), QueryError> {
        self.end_transaction("ROLLBACK").await?;
        if !self.is_session_clean {
            return Ok(());
        }
        // This value remains if the inspection fails or times out.
        self.is_session_clean = false;
        let inspection = Inspection(self.login.session.run_script(INSPECT_WRITE_SQL).await?);
        self.is_session_clean = !inspection.has_created_trigger() && !inspection.has_changed_role();
        Ok(())
    }

    /// Runs `command`, which is COMMIT or ROLLBACK, and resets the session if another request will use it.
    async fn end_transaction(&mut self, command: &str) -> Result<QueryResult, QueryError> {
        let is_pooled = self.sink != Sink::Leased;
        let session = &mut self.login.session;
        session.queue_script(command)?;
        if is_pooled {
            session.queue_script("DISCARD ALL")?;
        }
        let result = session.read_result(MAX_INTERNAL_RESULT_BYTES).await?;
        self.is_session_clean =
            if is_pooled { session.read_result(MAX_INTERNAL_RESULT_BYTES).await.is_ok() } else { true };
        Ok(result)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if !self.is_session_clean {
            self.login.retire();
        }
    }
}

fn resolve_params(sql: &SqlAction) -> Result<Vec<TextParam<'_>>, Violation> {
    let params = sql.params.iter();
    params.map(|param| Ok(TextParam { type_oid: param.resolve_type_oid()?, value: param.value.as_deref() })).collect()
}
