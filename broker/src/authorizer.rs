//! From a request to a redeemed capability: evaluate the rules, wait for approval, mint and redeem.

use counterfoil_api::now;
use counterfoil_client::Redeemed;
use counterfoil_verify::{
    Hash, VerifierKey,
    broker::{Status, Step},
    leaf::Time,
    shard::Capability,
};
use humantime::format_duration;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

use crate::{
    approval::ApprovalRequest,
    approval_prompt::render_prompt,
    connection::Connection,
    error::{Error, Result, TerminalReply},
    journal::Journal,
    protocol::Reply,
    record::{LoggedRecord, Record},
    request::Request,
    rules::{Evaluation, Rules, Verdict},
    rules_guard::RulesGuard,
    shard_gateway::ShardGateway,
    ticket::Ticket,
};

/// Limit for each agent, so that none can flood the approvers.
const MAX_PENDING_APPROVALS: usize = 32;

/// Decides whether requests may be executed, and logs each decision before acting on it.
pub struct Authorizer {
    pub broker_name: String,
    pub rules: Rules,
    pub rules_guard: RulesGuard,
    pub journal: Journal,
    pub shard: ShardGateway,
    /// Cancelled when the broker starts to stop.
    pub shutdown: CancellationToken,
}

/// Counts one agent's requests that are waiting for approval.
pub struct ApprovalQuota(Semaphore);

/// A request, and its progress through authorization. Outside this module, it has been allowed or approved.
pub struct AuthorizedRequest {
    pub request: Request,
    pub is_manually_approved: bool,
    digest: Hash,
    /// The ids of the request's receipts so far.
    refs: Vec<Hash>,
}

/// An authorized request, and the proof that its capability was redeemed. Executing it consumes it.
pub struct RedeemedRequest {
    pub authorized: AuthorizedRequest,
    pub redeemed: Redeemed,
}

impl ApprovalQuota {
    pub fn new() -> Self {
        Self(Semaphore::new(MAX_PENDING_APPROVALS))
    }

    fn try_acquire(&self, agent: &str) -> Result<SemaphorePermit<'_>> {
        let permit = self.0.try_acquire();
        permit.map_err(|_| Error::TooManyPendingApprovals { agent: agent.into(), limit: MAX_PENDING_APPROVALS })
    }
}

impl Authorizer {
    /// Evaluates `request`, and waits for an approver if the rules require one. Progress is reported on `connection`.
    pub async fn authorize_request(
        &self,
        request: Request,
        connection: &mut Connection,
        approval_quota: &ApprovalQuota,
    ) -> Result<AuthorizedRequest, TerminalReply> {
        self.rules_guard.check_current()?;
        let digest = request.compute_digest()?;
        let mut candidate = AuthorizedRequest { request, is_manually_approved: false, digest, refs: Vec::new() };
        let evaluation_record = self.build_evaluation_record(&candidate);
        let needs_approval = evaluation_record.outcome == Some(Status::Waiting);
        let _permit = if needs_approval { Some(approval_quota.try_acquire(&candidate.request.agent)?) } else { None };

        let evaluation_id = self.journal.append_record(&evaluation_record).await?;
        candidate.refs.push(evaluation_id);
        let reply = Reply::from_record(&evaluation_record, Some(evaluation_id));
        if reply.status == Status::Denied {
            return Err(TerminalReply::new(reply));
        }
        // This reply carries the digest, with which an agent that loses its connection can query the outcome.
        let _ = connection.send(&Reply { more: true, ..reply }).await;

        if needs_approval {
            let approval_request = ApprovalRequest::from_record(evaluation_id, evaluation_record)
                .ok_or(Error::UnprintablePrompt { digest })?;
            candidate.refs = self.wait_for_approval(&approval_request, connection).await?;
            candidate.is_manually_approved = true;
        }
        Ok(candidate)
    }

    /// Mints a capability for `authorized`, and redeems it at once.
    pub async fn mint_and_redeem(&self, mut authorized: AuthorizedRequest) -> Result<RedeemedRequest, TerminalReply> {
        let capability = self.mint_capability(&mut authorized).await?;
        self.redeem_capability(authorized, &capability).await
    }

    /// Mints a capability for `authorized`, and returns the reply that carries it in a ticket.
    pub async fn issue_ticket(&self, mut authorized: AuthorizedRequest) -> Result<Reply, TerminalReply> {
        let capability = self.mint_capability(&mut authorized).await?;
        let AuthorizedRequest { request, is_manually_approved, digest, refs } = authorized;
        Ok(Reply {
            request: Some(digest),
            receipt: Some(capability.id()),
            ticket: Some(Ticket::new(&self.shard.key, request, &capability, refs, is_manually_approved)),
            ..Reply::new(Status::Held, format!("it can be run once, until {}", capability.grant().expires))
        })
    }

    /// Redeems the capability of a ticket that `agent` presents. The shard refuses if its request has been altered.
    pub async fn redeem_ticket(&self, agent: &str, ticket: Ticket) -> Result<RedeemedRequest, TerminalReply> {
        self.rules_guard.check_current()?;
        let capability: Capability =
            ticket.capability.parse().map_err(|error| Error::MalformedCapability(Box::new(error)))?;
        if !ticket.is_signed_by(self.shard.key.verifier(), &capability) {
            return Err(Error::InvalidTicketSignature.into());
        }
        let Ticket { mut request, refs, is_manually_approved, .. } = ticket;
        let digest = request.compute_digest()?;
        let is_own_ticket = request.agent == agent;
        // Receipts name the agent that is connected, whichever the ticket names.
        request.agent = agent.into();
        let candidate = AuthorizedRequest { request, is_manually_approved, digest, refs };
        let check = if is_own_ticket { self.check_ticket_rules(&candidate) } else { Err(Error::TicketOfOtherAgent) };
        match check {
            Ok(()) => self.redeem_capability(candidate, &capability).await,
            Err(error) => Err(self.abort_request(&candidate, error).await),
        }
    }

    /// Logs that `error` ended the request before its dispatch, if the log is available. Returns the last reply.
    pub async fn abort_request(&self, authorized: &AuthorizedRequest, error: Error) -> TerminalReply {
        let reply = Reply::from(error);
        let record = Record {
            outcome: Some(reply.status),
            reason: reply.message.clone(),
            ..self.build_record(authorized, Step::Stopped)
        };
        let receipt = self.journal.append_record(&record).await.ok();
        TerminalReply::new(Reply { request: Some(authorized.digest), receipt, ..reply })
    }

    /// Withdraws the approval requests that an earlier run of this broker left pending, since nothing waits for them.
    pub async fn withdraw_stale_approval_requests(&self) -> Result<()> {
        for ApprovalRequest { id, evaluation_record, .. } in ApprovalRequest::list_pending(&self.journal).await? {
            if evaluation_record.broker != self.broker_name {
                continue;
            }
            let withdrawal = Record {
                outcome: Some(Status::Withdrawn),
                reason: Some("the broker stopped".into()),
                ..evaluation_record.build_successor(id, Step::Approval)
            };
            self.journal.append_record(&withdrawal).await?;
        }
        Ok(())
    }

    /// Returns the request's next record, with the fields that every step has.
    pub fn build_record(&self, authorized: &AuthorizedRequest, step: Step) -> Record {
        Record {
            broker: self.broker_name.clone(),
            agent: authorized.request.agent.clone(),
            target: authorized.request.action.format_target(),
            request: Some(authorized.digest),
            refs: authorized.refs.clone(),
            ..Record::new(step)
        }
    }

    /// Applies the rules. The record's outcome is `Allowed`, `Denied` or `Waiting`.
    fn build_evaluation_record(&self, candidate: &AuthorizedRequest) -> Record {
        let request = &candidate.request;
        let Evaluation { verdict, reason } = self.rules.evaluate_request(request);
        let record = Record {
            reason: Some(reason),
            content: Some(request.clone()),
            rules: Some(self.rules.digest),
            ..self.build_record(candidate, Step::Evaluated)
        };
        match verdict {
            Verdict::Allow => Record { outcome: Some(Status::Allowed), ..record },
            Verdict::Deny => Record { outcome: Some(Status::Denied), ..record },
            Verdict::Ask => {
                let scope = request.action.scope().and_then(|(database, name)| self.rules.get_scope(database, name));
                match render_prompt(request, candidate.digest, scope) {
                    Ok(prompt) => Record {
                        outcome: Some(Status::Waiting),
                        prompt: Some(prompt),
                        approvers: self.rules.approvers.clone(),
                        expires: Some(Time(now().0 + self.rules.approval_timeout.as_millis() as u64)),
                        ..record
                    },
                    Err(error) => Record { outcome: Some(Status::Denied), reason: Some(error.to_string()), ..record },
                }
            }
        }
    }

    /// Waits for a response, and logs how the wait ended. After an approval, returns the ids of the request's receipts.
    async fn wait_for_approval(
        &self,
        request: &ApprovalRequest,
        connection: &mut Connection,
    ) -> Result<Vec<Hash>, TerminalReply> {
        let timeout = self.rules.approval_timeout;
        let mut record = tokio::select! {
            response = request.wait_for_response(&self.journal) => build_response_record(request, response),
            () = tokio::time::sleep(timeout) => {
                let reason = format!("nobody answered within the approval_timeout of {}", format_duration(timeout));
                build_approval_record(request, Status::Expired, reason)
            }
            () = connection.wait_closed() => {
                build_approval_record(request, Status::Withdrawn, "the agent disconnected".into())
            }
            () = self.shutdown.cancelled() => {
                build_approval_record(request, Status::Withdrawn, "the broker is stopping".into())
            }
        };
        let id = self.journal.append_record(&record).await?;
        if record.outcome != Some(Status::Approved) {
            return Err(TerminalReply::new(Reply::from_record(&record, Some(id))));
        }
        record.refs.push(id);
        Ok(record.refs)
    }

    /// Applies this broker's rules to a ticket's request, which a broker with other rules may have authorized.
    fn check_ticket_rules(&self, candidate: &AuthorizedRequest) -> Result<()> {
        let Evaluation { verdict, reason } = self.rules.evaluate_request(&candidate.request);
        match verdict {
            Verdict::Deny => Err(Error::TicketDenied { reason }),
            Verdict::Ask if !candidate.is_manually_approved => Err(Error::TicketNotApproved { reason }),
            Verdict::Ask | Verdict::Allow => Ok(()),
        }
    }

    async fn mint_capability(&self, authorized: &mut AuthorizedRequest) -> Result<Capability, TerminalReply> {
        match self.shard.mint_capability(authorized.digest).await {
            Ok(capability) => {
                authorized.refs.push(capability.id());
                Ok(capability)
            }
            Err(error) => Err(self.abort_request(authorized, error.into()).await),
        }
    }

    async fn redeem_capability(
        &self,
        mut authorized: AuthorizedRequest,
        capability: &Capability,
    ) -> Result<RedeemedRequest, TerminalReply> {
        match self.shard.redeem_capability(capability, authorized.digest).await {
            Ok(redeemed) => {
                authorized.refs.push(redeemed.id());
                Ok(RedeemedRequest { authorized, redeemed })
            }
            Err(error) => Err(self.abort_request(&authorized, error.into()).await),
        }
    }
}

/// Returns the record that ends the wait for `request` with `outcome`.
fn build_approval_record(request: &ApprovalRequest, outcome: Status, reason: String) -> Record {
    Record {
        outcome: Some(outcome),
        reason: Some(reason),
        ..request.evaluation_record.build_successor(request.id, Step::Approval)
    }
}

/// Returns the record that ends the wait for `request` with a verified `response`, whose signature it repeats.
fn build_response_record(request: &ApprovalRequest, response: LoggedRecord) -> Record {
    let Record { outcome, prompt, approver, signature, .. } = response.record;
    let outcome = if outcome == Some(Status::Approve) { Status::Approved } else { Status::Rejected };
    let reason = format!("by {}", approver.as_ref().map_or("", VerifierKey::name));
    let mut record = Record { prompt, approver, signature, ..build_approval_record(request, outcome, reason) };
    record.refs.push(response.id);
    record
}
