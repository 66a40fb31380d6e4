//! Handles the calls on one agent's socket.

use counterfoil_verify::{Hash, broker::Status};

use crate::{
    authorizer::ApprovalQuota,
    connection::{Connection, MAX_CALL_BYTES},
    error::{Error, TerminalReply},
    executor::Executor,
    journal::{Filter, Journal},
    params::Param,
    protocol::{Call, Reply, ScopeInfo, SqlCall},
    record::derive_request_status,
    request::{Action, Request, SqlAction},
    rules::Rules,
};

/// The state that one agent's connections share.
pub struct AgentHandler {
    agent: String,
    approval_quota: ApprovalQuota,
}

impl AgentHandler {
    pub fn new(agent: &str) -> Self {
        Self { agent: agent.into(), approval_quota: ApprovalQuota::new() }
    }

    /// Handles calls until the agent disconnects or the broker stops. Neither interrupts a running statement.
    pub async fn serve_connection(&self, executor: &Executor, mut connection: Connection) {
        let shutdown = &executor.authorizer.shutdown;
        while let Some(received) = shutdown.run_until_cancelled(connection.receive(MAX_CALL_BYTES)).await.flatten() {
            let call = match received {
                Ok(call) => call,
                Err(error) => {
                    // The connection is closed, because the start of the next call is not known.
                    let _ = connection.send(&Reply::from(Error::from(error))).await;
                    return;
                }
            };
            let reply = match self.handle_call(executor, call, &mut connection).await {
                Ok(reply) => reply,
                Err(TerminalReply(reply)) => *reply,
            };
            let Ok(()) = connection.send(&reply).await else { return };
        }
    }

    /// Returns the last reply to `call`. Earlier replies are sent on `connection`.
    async fn handle_call(
        &self,
        executor: &Executor,
        call: Call,
        connection: &mut Connection,
    ) -> Result<Reply, TerminalReply> {
        let authorizer = &executor.authorizer;
        let (action, reason, is_ticket_requested) = match call {
            Call::Scopes {} => return Ok(self.list_scopes(&authorizer.rules)),
            Call::Status(digest) => return Ok(self.get_request_status(&authorizer.journal, digest).await),
            Call::Ticket(ticket) => {
                executor.check_unsealed(&ticket.request.action)?;
                let redeemed = authorizer.redeem_ticket(&self.agent, ticket).await?;
                return executor.execute(redeemed, connection).await;
            }
            Call::Sql(SqlCall { database, scope, statement, params, types, reason, hold }) => {
                let params = Param::from_json_values(&params, &types)?;
                (Action::Sql(SqlAction { database, scope, statement, params }), reason, hold)
            }
            Call::Lease { lease, reason } => (Action::Lease(lease), reason, false),
            Call::Tool(tool) => (Action::Tool(tool), None, false),
        };
        executor.check_unsealed(&action)?;
        let request = Request::new(&self.agent, action, reason);
        let authorized = authorizer.authorize_request(request, connection, &self.approval_quota).await?;
        if is_ticket_requested {
            return authorizer.issue_ticket(authorized).await;
        }
        let redeemed = authorizer.mint_and_redeem(authorized).await?;
        executor.execute(redeemed, connection).await
    }

    fn list_scopes(&self, rules: &Rules) -> Reply {
        let scopes = rules
            .iter_scopes()
            .filter(|entry| rules.is_scope_available(&self.agent, entry.database, entry.name))
            .map(|entry| ScopeInfo {
                database: entry.database.into(),
                scope: entry.name.into(),
                writes: entry.scope.writes,
                description: entry.scope.description.clone(),
            });
        Reply { status: Status::Ok, scopes: Some(scopes.collect()), ..Reply::default() }
    }

    async fn get_request_status(&self, journal: &Journal, digest: Hash) -> Reply {
        let records = match journal.find_records(&[Filter::Request(digest), Filter::Agent(&self.agent)]).await {
            Ok(records) => records,
            Err(error) => return Reply::new(Status::Unknown, error),
        };
        match derive_request_status(&records) {
            Some((status, latest)) => Reply { status, ..Reply::from_record(&latest.record, Some(latest.id)) },
            None => {
                let message =
                    format!("agent {} has made no request with digest {digest}; check the digest", self.agent);
                Reply::new(Status::NotFound, message)
            }
        }
    }
}
