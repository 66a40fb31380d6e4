//! The transition tables of the signer's three state machines. Rows are in order of precedence.

pub use crate::stored_text::{PurposeState, RequestState, RequesterState};
use crate::{
    state_machine::{
        Condition::{AtLeast, AtLeastFact, AtMost, In, Is},
        Fact::*,
        StateMachine, Transition,
    },
    stored_text::Guard::{OwnerArm, SignAdmitted, SignArmed, SignFresh, SignKnownRequester, SignOwnerGo, SignRules},
};

/// Builds a table from rows of the form `From -> To when [conditions] guard [guards];`. A `From` of `*` matches every
/// state that is not terminal.
macro_rules! transitions {
    ($state:ident: $($from:tt -> $to:ident $(when [$($condition:expr),+])? $(guard [$($guard:expr),+])?;)+) => {
        &[$(Transition {
            from: transitions!(@from $state $from),
            to: $state::$to,
            conditions: &[$($($condition),+)?],
            guards: &[$($($guard),+)?],
        }),+]
    };
    (@from $state:ident *) => { None };
    (@from $state:ident $from:ident) => { Some($state::$from) };
}

/// A result is sent at most this many times, and then expires.
pub(super) const MAX_SEND_COUNT: u8 = 2;
/// The purpose states in which every request is refused.
const NOT_SIGNING: &[&str] = &["killed", "enrolled", "retired"];

/// The state machine of a sign request.
pub const REQUEST_MACHINE: StateMachine<RequestState> = StateMachine {
    initial_state: RequestState::Received,
    terminal_states: {
        use RequestState::*;
        &[Acked, Refused, Throttled, Shadowed, Expired]
    },
    required_facts: &[
        AdmissionOk,
        SignMode,
        RulesOk,
        HoldActive,
        KmsFailed,
        TtlLeft,
        Sent,
        AckSeen,
        AckLate,
        ResendDone,
        Sends,
    ],
    transitions: transitions! { RequestState:
        Received  -> Throttled when [Is(AdmissionOk, false)];
        Received  -> Admitted                                    guard [SignAdmitted, SignKnownRequester, SignFresh];
        Admitted  -> Refused   when [In(SignMode, NOT_SIGNING)];
        Admitted  -> Refused   when [Is(RulesOk, false)];
        Admitted  -> Checked                                     guard [SignRules];
        Checked   -> Held      when [Is(HoldActive, true)];
        Checked   -> Shadowed  when [In(SignMode, &["shadow"])];
        Checked   -> Refused   when [In(SignMode, NOT_SIGNING)];
        Checked   -> Refused   when [Is(RulesOk, false)];
        Checked   -> Refused   when [Is(KmsFailed, true)];
        Checked   -> Released                                    guard [SignArmed, SignRules, SignKnownRequester];
        Held      -> Expired   when [AtMost(TtlLeft, 0)];
        Held      -> Checked   when [Is(HoldActive, false)]      guard [SignRules];
        Released  -> Delivered when [Is(Sent, true)];
        Delivered -> Acked     when [Is(AckSeen, true)];
        Delivered -> Lost      when [Is(AckLate, true)];
        Lost      -> Delivered when [Is(ResendDone, true)];
        Lost      -> Expired   when [AtLeast(Sends, MAX_SEND_COUNT as u64)];
    },
};

/// The state machine of a requester.
pub const REQUESTER_MACHINE: StateMachine<RequesterState> = StateMachine {
    initial_state: RequesterState::Registered,
    terminal_states: &[RequesterState::Retired],
    required_facts: &[
        RegisterDropped,
        RequestsAdmitted,
        LockoutSeconds,
        LockoutMax,
        AgeDays,
        ProbationDays,
        RuleRefusals,
        OwnerReinstated,
    ],
    transitions: transitions! { RequesterState:
        *          -> Retired   when [Is(RegisterDropped, true)]                                 guard [OwnerArm];
        Registered -> Probation when [AtLeast(RequestsAdmitted, 1)];
        Probation  -> Suspended when [AtLeastFact(LockoutSeconds, LockoutMax)];
        Probation  -> Active    when [AtLeastFact(AgeDays, ProbationDays), AtMost(RuleRefusals, 0)];
        Active     -> Suspended when [AtLeastFact(LockoutSeconds, LockoutMax)];
        Suspended  -> Probation when [Is(OwnerReinstated, true)]                                 guard [OwnerArm];
    },
};

/// The state machine of a purpose.
pub const PURPOSE_MACHINE: StateMachine<PurposeState> = StateMachine {
    initial_state: PurposeState::Enrolled,
    terminal_states: &[PurposeState::Retired],
    required_facts: &[OwnerMode, Kill, RegisterDropped],
    transitions: transitions! { PurposeState:
        Enrolled -> Shadow  when [In(OwnerMode, &["shadow", "armed"])];
        Shadow   -> Killed  when [Is(Kill, true)];
        Armed    -> Killed  when [Is(Kill, true)];
        Shadow   -> Armed   when [In(OwnerMode, &["armed"])]                    guard [OwnerArm, SignOwnerGo];
        Armed    -> Shadow  when [In(OwnerMode, &["shadow"])]                   guard [OwnerArm];
        Killed   -> Shadow  when [Is(Kill, false), In(OwnerMode, &["shadow"])]  guard [OwnerArm];
        Shadow   -> Retired when [Is(RegisterDropped, true)]                    guard [OwnerArm];
        Killed   -> Retired when [Is(RegisterDropped, true)]                    guard [OwnerArm];
    },
};

impl Default for RequesterState {
    fn default() -> Self {
        REQUESTER_MACHINE.initial_state
    }
}

impl Default for PurposeState {
    fn default() -> Self {
        PURPOSE_MACHINE.initial_state
    }
}
