//! The trace that an entry records for a request, and the remediation hint for each outcome.

use serde::{Deserialize, Serialize};

use crate::stored_text::{Guard, RequestState, StopCode, ThrottleCode};

/// The transitions of one request in one entry.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trace {
    pub requester: String,
    pub purpose: String,
    /// The states that the request entered, in order.
    pub steps: Vec<RequestState>,
    /// The request's state after those steps.
    pub state: RequestState,
    /// The check that refused, held or throttled the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<StopCode>,
    /// The reason why the request was refused or held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// Returns advice for a request that is in `state` and was stopped by `stop_code`. Hints are not stored in traces.
pub fn get_remediation_hint(state: RequestState, stop_code: Option<StopCode>) -> Option<&'static str> {
    let stop_hint = match stop_code {
        Some(StopCode::Guard(guard)) => get_guard_hint(guard),
        Some(StopCode::Throttle(code)) => get_throttle_hint(code),
        None => None,
    };
    match state {
        RequestState::Shadowed => Some("owners arm the purpose with `counterfoil signer arm PURPOSE`"),
        RequestState::Expired => Some("the request timed out, or a ceremony ended its epoch; send a new request"),
        RequestState::Delivered => Some("fetch the result with `counterfoil inbox --ack`"),
        RequestState::Refused => stop_hint.or(Some("change the request, or have owners change the register")),
        _ => stop_hint,
    }
}

const REINSTATE_HINT: &str = "owners run `counterfoil signer reinstate NAME`, or add the requester to the register";

fn get_guard_hint(guard: Guard) -> Option<&'static str> {
    Some(match guard {
        Guard::ProbationHold => "an owner releases the request with `counterfoil signer release ID`",
        Guard::DestinationHold => "wait for the hold to end, or have an owner run `counterfoil signer release ID`",
        Guard::SignKnownRequester => REINSTATE_HINT,
        Guard::SignArmed => "owners lift any kill with `counterfoil signer lift PURPOSE`, then arm the purpose",
        Guard::SignExtendsOnly => {
            "the requester cannot fix this: an owner must compare the requester's log with the last signed checkpoint"
        }
        Guard::SignKeyStore => "repair the key store, then send a new request; nothing was signed",
        _ => return None,
    })
}

fn get_throttle_hint(code: ThrottleCode) -> Option<&'static str> {
    Some(match code {
        ThrottleCode::UnknownRequester => "owners add the key with `counterfoil signer register FILE`",
        ThrottleCode::Suspended => REINSTATE_HINT,
        ThrottleCode::LockedOut => "send nothing until the lockout ends; each lockout is twice as long as the last",
        ThrottleCode::BadSignature => "sign with the key that the register lists for this requester",
        ThrottleCode::Stale => "check the clocks of the requester and the minter, then send a new request",
        ThrottleCode::Replay => "`counterfoil trace ID` shows the outcome of the first attempt",
        ThrottleCode::Shield => "wait until the purpose is no longer overloaded",
        ThrottleCode::RequesterBudget | ThrottleCode::PurposeBudget | ThrottleCode::SignerBudget => {
            "slow down, or have owners raise the budget in the register; a requester on probation has only a share"
        }
        ThrottleCode::InboxFull => "acknowledge results with `counterfoil inbox --ack`, or have held requests released",
        ThrottleCode::Busy => return None,
    })
}
