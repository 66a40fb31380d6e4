//! The state of a brokered request, derived from the steps that a broker logs for it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::leaf::Time;

/// The steps that determine a request's status, from the latest to the earliest.
const DECIDING_STEPS: [Step; 5] = [Step::Outcome, Step::Dispatched, Step::Stopped, Step::Approval, Step::Evaluated];

/// The event that a broker's record describes. The serialized names are stored in the log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// A broker started.
    #[default]
    Started,
    /// Shareholders unsealed a login.
    Unsealed,
    /// The rules were applied to a request.
    #[serde(rename = "judged")]
    Evaluated,
    /// Someone signed an approval or a rejection. It has no effect until the broker has verified it.
    #[serde(rename = "answer")]
    ApproverResponse,
    /// The wait for an approver ended.
    Approval,
    /// An authorized request ended before it was dispatched.
    Stopped,
    /// A capability was redeemed, and the broker is about to execute the request.
    Dispatched,
    /// The execution ended.
    Outcome,
}

/// The status of a request, in a record or in a reply to an agent. The serialized names are stored in the log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// The call was malformed, and the rules were not applied to it.
    Invalid,
    /// The rules deny the request.
    Denied,
    /// The rules allow the request.
    Allowed,
    /// The request needs an approver's response.
    Waiting,
    /// An approver's positive response, not yet verified.
    Approve,
    /// An approver's negative response, not yet verified.
    Reject,
    /// The broker has verified an approval.
    Approved,
    /// The broker has verified a rejection.
    Rejected,
    /// No approver responded in time.
    Expired,
    /// The agent disconnected or the broker stopped before an approver responded.
    Withdrawn,
    /// A capability was minted, for the agent to present later.
    Held,
    /// The execution has started, and has no outcome yet.
    Dispatched,
    /// A service was unavailable, and nothing ran.
    NotRun,
    /// The capability was refused, or the statement broke a limit and was rolled back.
    Refused,
    /// PostgreSQL or the tool reported an error.
    Failed,
    /// The statement was interrupted, and changed nothing.
    RolledBack,
    /// The statement's transaction was committed.
    Committed,
    /// A statement in a read-only scope returned its result.
    Read,
    /// The tool returned a result.
    Returned,
    /// The lease has ended.
    Ended,
    /// Whether the request took effect is not known.
    #[default]
    Unknown,
    /// A call that is not a request succeeded.
    Ok,
    /// No request has the given digest.
    NotFound,
}

impl Status {
    /// Returns true if the request was executed successfully. An approval alone is not enough.
    pub fn is_executed(self) -> bool {
        matches!(self, Self::Committed | Self::Read | Self::Returned | Self::Ended)
    }
}

/// Writes the serialized name.
impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Writes the serialized name.
impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The fields of a broker's record that determine its request's state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepSummary {
    /// The record's `step`.
    pub step: Step,
    /// The record's `outcome`. A dispatch has none.
    pub outcome: Option<Status>,
    /// The record's `expires`: the deadline for an approver's response.
    pub expires: Option<Time>,
}

/// A request's status, and the record that determines it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestState {
    /// The status.
    pub status: Status,
    /// The index of the determining record.
    pub record_index: usize,
}

/// Derives a request's state at time `now` from its `records`, whose steps may be in any order.
///
/// The latest step determines it, and of several records with that step, the first. Returns `None` if no record is
/// one that a broker logs for a request. This checks neither who wrote a record nor any signature.
pub fn derive_request_state(records: &[StepSummary], now: Time) -> Option<RequestState> {
    let record_index = DECIDING_STEPS.iter().find_map(|step| records.iter().position(|record| record.step == *step))?;
    let record = &records[record_index];
    let status = match record.outcome {
        Some(Status::Waiting) if record.expires.is_some_and(|expires| expires <= now) => Status::Expired,
        Some(status) => status,
        None => Status::Dispatched,
    };
    Some(RequestState { status, record_index })
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAITING: StepSummary =
        StepSummary { step: Step::Evaluated, outcome: Some(Status::Waiting), expires: Some(Time(100)) };

    fn create_summary(step: Step, outcome: Option<Status>) -> StepSummary {
        StepSummary { step, outcome, expires: None }
    }

    fn derive_status(records: &[StepSummary], now: u64) -> Option<Status> {
        derive_request_state(records, Time(now)).map(|state| state.status)
    }

    #[test]
    fn the_latest_step_determines_the_state_in_any_order() {
        let approved = create_summary(Step::Approval, Some(Status::Approved));
        let dispatched = create_summary(Step::Dispatched, None);
        let committed = create_summary(Step::Outcome, Some(Status::Committed));
        let replay_refused = create_summary(Step::Stopped, Some(Status::Refused));
        assert_eq!(derive_status(&[approved, WAITING], 200), Some(Status::Approved));
        assert_eq!(derive_status(&[WAITING, dispatched, approved], 200), Some(Status::Dispatched));
        assert_eq!(
            derive_request_state(&[WAITING, committed, dispatched, replay_refused], Time(200)),
            Some(RequestState { status: Status::Committed, record_index: 1 })
        );
    }

    #[test]
    fn a_waiting_request_expires_at_its_deadline() {
        assert_eq!(derive_status(&[WAITING], 99), Some(Status::Waiting));
        assert_eq!(derive_status(&[WAITING], 100), Some(Status::Expired));
    }

    #[test]
    fn an_unverified_response_does_not_change_the_state() {
        let response = create_summary(Step::ApproverResponse, Some(Status::Approve));
        assert_eq!(derive_status(&[WAITING, response], 0), Some(Status::Waiting));
        assert_eq!(derive_status(&[response], 0), None);
    }
}
