//! Executing a redeemed request, between its `dispatched` record and its `outcome` record.

use std::{collections::BTreeMap, time::Duration};

use counterfoil_verify::broker::{Status, Step};
use futures_util::future::join_all;

use crate::{
    authorizer::{Authorizer, RedeemedRequest},
    connection::{Connection, MAX_CALL_BYTES},
    dispatch_tracker::{Dispatch, DispatchTracker, UnresolvedDispatch},
    error::{Error, Result, TerminalReply},
    postgres::{Database, TransactionOutcome},
    protocol::{Reply, ToolCallReport},
    record::{Record, Sink},
    request::{Action, LeaseAction, SqlAction},
    rules::Scope,
};

/// How long the proxy may take to report a tool's response.
const TOOL_REPORT_TIMEOUT: Duration = Duration::from_hours(1);

/// Executes requests, each at most once.
pub struct Executor {
    pub authorizer: Authorizer,
    pub dispatch_tracker: DispatchTracker,
    /// By name.
    pub databases: BTreeMap<String, Database>,
}

impl Executor {
    /// Executes `request`, and returns its last reply. An error means that the execution did not start.
    pub async fn execute(&self, request: RedeemedRequest, connection: &mut Connection) -> Result<Reply, TerminalReply> {
        let result = match &request.authorized.request.action {
            Action::Sql(sql) => self.run_statement(&request, sql).await,
            Action::Lease(lease) => self.lease_credentials(&request, lease, connection).await,
            Action::Tool(_) => self.forward_tool_call(&request, connection).await,
        };
        match result {
            Ok(reply) => Ok(reply),
            Err(error) => Err(self.authorizer.abort_request(&request.authorized, error).await),
        }
    }

    /// Fails if `action` needs a database that is still sealed, before an approver is asked or a capability is spent.
    pub fn check_unsealed(&self, action: &Action) -> Result<()> {
        if let Some(database) = action.scope().and_then(|(name, _)| self.databases.get(name)) {
            database.check_unsealed()?;
        }
        Ok(())
    }

    /// Determines and logs the outcomes of the deferred dispatches. No request is executed again.
    pub async fn resolve_deferred_dispatches(&self) {
        let deferred = self.dispatch_tracker.take_deferred();
        join_all(deferred.into_iter().map(|dispatch| self.resolve_dispatch(dispatch))).await;
    }

    async fn run_statement(&self, request: &RedeemedRequest, sql: &SqlAction) -> Result<Reply> {
        let (database, scope) = self.get_database_and_scope(&sql.database, &sql.scope)?;
        let needs_own_role = request.authorized.is_manually_approved || scope.own_role;
        let transaction = database.begin_transaction(&request.redeemed, &sql.scope, scope, needs_own_role).await?;
        // The transaction's id is logged before the statement is sent, so that recovery can query its status.
        let record = Record {
            login: Some(transaction.user().into()),
            transaction: transaction.id.clone(),
            ..self.build_dispatch_record(request, transaction.sink)
        };
        let dispatch = self.dispatch_tracker.record_dispatch(record).await?;
        let outcome = transaction.run_statement(sql).await;
        Ok(self.report_transaction(dispatch, outcome, scope).await)
    }

    /// Logs how a transaction in `scope` ended, or defers it if that is not known. Returns the last reply.
    async fn report_transaction(&self, dispatch: Dispatch, outcome: TransactionOutcome, scope: &Scope) -> Reply {
        match outcome {
            TransactionOutcome::Completed { row_count, result_set } => {
                let status = if scope.writes { Status::Committed } else { Status::Read };
                let record = Record { row_count, ..dispatch.build_outcome_record(status, None) };
                let (columns, rows) = result_set.map(|result_set| (result_set.columns, result_set.rows)).unzip();
                Reply { columns, rows, ..self.report_outcome(record).await }
            }
            TransactionOutcome::Failed { sqlstate, message } => {
                // PostgreSQL's message may quote data, so it goes to the agent but not to the log.
                let record = Record { sqlstate: Some(sqlstate), ..dispatch.build_outcome_record(Status::Failed, None) };
                Reply { message: Some(message), ..self.report_outcome(record).await }
            }
            TransactionOutcome::Refused(violation) => {
                self.report_outcome(dispatch.build_outcome_record(Status::Refused, Some(violation.to_string()))).await
            }
            TransactionOutcome::Interrupted(error) => {
                self.report_outcome(dispatch.build_outcome_record(Status::RolledBack, Some(error.to_string()))).await
            }
            TransactionOutcome::InDoubt => {
                let message =
                    "PostgreSQL did not confirm the commit; check the request's status, and do not send it again";
                let reply = Reply {
                    request: dispatch.record.request,
                    receipt: Some(dispatch.id),
                    ..Reply::new(Status::Unknown, message)
                };
                self.dispatch_tracker.defer(UnresolvedDispatch::InDoubt(dispatch));
                reply
            }
        }
    }

    /// Sends the agent a login, and revokes it when the agent disconnects, the lease expires or the broker stops.
    async fn lease_credentials(
        &self,
        request: &RedeemedRequest,
        lease: &LeaseAction,
        connection: &mut Connection,
    ) -> Result<Reply> {
        let (database, scope) = self.get_database_and_scope(&lease.database, &lease.scope)?;
        let ttl = Duration::from_secs(lease.seconds);
        let (role, credentials) = database.lease_credentials(&request.redeemed, scope, ttl).await?;
        let record = Record {
            login: Some(credentials.user.clone()),
            ..self.build_dispatch_record(request, Sink::LeasedCredentials)
        };
        let dispatch = self.dispatch_tracker.record_dispatch(record).await?;
        let reply = Reply {
            more: true,
            login: Some(credentials),
            message: dispatch.record.caveat.clone(),
            ..Reply::from_record(&dispatch.record, Some(dispatch.id))
        };
        let _ = connection.send(&reply).await;
        // This erases the password from memory for the duration of the lease.
        drop(reply);

        let reason = tokio::select! {
            () = connection.wait_closed() => "the agent released the lease",
            () = tokio::time::sleep(ttl) => "the lease expired",
            () = self.authorizer.shutdown.cancelled() => "the broker is stopping",
        };
        let outcome = match role.revoke().await {
            Ok(()) => dispatch.build_outcome_record(Status::Ended, Some(reason.into())),
            Err(error) => {
                let reason = format!("{reason}, but its role is not yet removed: {error}");
                dispatch.build_outcome_record(Status::Unknown, Some(reason))
            }
        };
        Ok(self.report_outcome(outcome).await)
    }

    /// Tells the proxy to forward the call, and logs the outcome that the proxy reports.
    async fn forward_tool_call(&self, request: &RedeemedRequest, connection: &mut Connection) -> Result<Reply> {
        let dispatch =
            self.dispatch_tracker.record_dispatch(self.build_dispatch_record(request, Sink::Proxied)).await?;
        let _ = connection.send(&Reply { more: true, ..Reply::from_record(&dispatch.record, Some(dispatch.id)) }).await;
        let outcome = match self.receive_tool_report(connection).await {
            Some(ToolCallReport { is_error, response }) => {
                let status = if is_error { Status::Failed } else { Status::Returned };
                Record { response: Some(response), ..dispatch.build_outcome_record(status, None) }
            }
            None => dispatch.build_outcome_record(Status::Unknown, Some("the proxy did not report a response".into())),
        };
        Ok(self.report_outcome(outcome).await)
    }

    /// Returns `None` on a shutdown, a timeout, a disconnection or a malformed report.
    async fn receive_tool_report(&self, connection: &mut Connection) -> Option<ToolCallReport> {
        let receiving = tokio::time::timeout(TOOL_REPORT_TIMEOUT, connection.receive(MAX_CALL_BYTES));
        let received = self.authorizer.shutdown.run_until_cancelled(receiving).await?.ok()?;
        received?.ok()
    }

    async fn resolve_dispatch(&self, unresolved: UnresolvedDispatch) {
        let outcome = match unresolved {
            UnresolvedDispatch::UnloggedOutcome(outcome) => outcome,
            UnresolvedDispatch::InDoubt(dispatch) => match self.determine_outcome(&dispatch.record).await {
                Some((status, reason)) => dispatch.build_outcome_record(status, Some(reason.into())),
                None => return self.dispatch_tracker.defer(UnresolvedDispatch::InDoubt(dispatch)),
            },
        };
        self.dispatch_tracker.record_outcome(outcome).await;
    }

    /// Returns the status and the reason to log for an interrupted `dispatch`, or `None` if they are not known yet.
    async fn determine_outcome(&self, dispatch: &Record) -> Option<(Status, &'static str)> {
        if dispatch.sink == Some(Sink::Proxied) {
            return Some((Status::Unknown, "the broker stopped before the proxy reported"));
        }
        let Some(database) = dispatch.target.split_once('/').and_then(|(name, _)| self.databases.get(name)) else {
            return Some((Status::Unknown, "the broker stopped, and no longer serves this database"));
        };
        if dispatch.sink == Some(Sink::LeasedCredentials) {
            return Some((Status::Ended, "the broker stopped, and revoked the lease when it restarted"));
        }
        match &dispatch.transaction {
            Some(transaction) => database.get_transaction_status(transaction).await,
            None => Some((Status::RolledBack, "the broker stopped during this read")),
        }
    }

    fn get_database_and_scope(&self, database: &str, scope: &str) -> Result<(&Database, &Scope)> {
        let found = self.databases.get(database).zip(self.authorizer.rules.get_scope(database, scope));
        found.ok_or_else(|| Error::UnknownScope { database: database.into(), scope: scope.into() })
    }

    fn build_dispatch_record(&self, request: &RedeemedRequest, sink: Sink) -> Record {
        let record = self.authorizer.build_record(&request.authorized, Step::Dispatched);
        Record { sink: Some(sink), caveat: sink.caveat().map(Into::into), ..record }
    }

    /// Logs `outcome`, and returns the reply that reports it. The reply has no receipt id if the log is unavailable.
    async fn report_outcome(&self, outcome: Record) -> Reply {
        let reply = Reply::from_record(&outcome, None);
        let receipt = self.dispatch_tracker.record_outcome(outcome).await;
        Reply { receipt, ..reply }
    }
}
