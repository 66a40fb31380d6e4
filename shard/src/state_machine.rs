//! Table-driven state machines. From each state, the first transition whose conditions hold is taken.

use std::fmt::{self, Display};

use strum::EnumCount;

use crate::stored_text::Guard;

/// An input that the signer computes before it evaluates a machine. The names appear in the documented diagrams.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, EnumCount)]
pub enum Fact {
    /// Whether the request passed admission.
    #[strum(to_string = "admission.ok")]
    AdmissionOk,
    /// The state of the request's purpose.
    #[strum(to_string = "sign.mode")]
    SignMode,
    /// Whether the request satisfies its purpose's rules.
    #[strum(to_string = "rules.ok")]
    RulesOk,
    /// Whether a probation hold or a destination hold applies.
    #[strum(to_string = "hold.active")]
    HoldActive,
    /// Whether the key store failed to sign.
    #[strum(to_string = "kms.failed")]
    KmsFailed,
    /// The milliseconds until a held request expires.
    #[strum(to_string = "ttl.left")]
    TtlLeft,
    /// Whether the entry contains the result.
    #[strum(to_string = "sent")]
    Sent,
    /// Whether the requester has acknowledged the result.
    #[strum(to_string = "ack.seen")]
    AckSeen,
    /// Whether the acknowledgement of the latest send has timed out.
    #[strum(to_string = "ack.late")]
    AckLate,
    /// Whether the result has been sent again since it was last lost.
    #[strum(to_string = "resend.done")]
    ResendDone,
    /// The number of times that the result has been sent.
    #[strum(to_string = "sends")]
    Sends,
    /// Whether the register no longer lists the requester or purpose.
    #[strum(to_string = "register.dropped")]
    RegisterDropped,
    /// The number of requests that the current event admits.
    #[strum(to_string = "requests.admitted")]
    RequestsAdmitted,
    /// The length of the lockout that the current event starts, in seconds.
    #[strum(to_string = "lockout.s")]
    LockoutSeconds,
    /// The lockout length that suspends a requester, in seconds.
    #[strum(to_string = "lockout.max_s")]
    LockoutMax,
    /// The number of whole days since probation began.
    #[strum(to_string = "age.days")]
    AgeDays,
    /// The required length of probation, in days.
    #[strum(to_string = "probation.days")]
    ProbationDays,
    /// 1 if a rule refused a request within the last `probation.days`, and otherwise 0.
    #[strum(to_string = "refusals.rule")]
    RuleRefusals,
    /// Whether the current event reinstates the requester.
    #[strum(to_string = "owner.reinstated")]
    OwnerReinstated,
    /// The mode that the owners last set for the purpose, or `none`.
    #[strum(to_string = "owner.mode")]
    OwnerMode,
    /// Whether an owner has killed the purpose.
    #[strum(to_string = "kill")]
    Kill,
}

/// The value of a [`Fact`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FactValue {
    Bool(bool),
    Number(u64),
    Text(&'static str),
}

/// A map from facts to their values.
#[derive(Debug, Clone, Default)]
pub struct Facts([Option<FactValue>; Fact::COUNT]);

impl Facts {
    /// Creates a map in which only the facts in `values` are set.
    pub fn from_values(values: impl IntoIterator<Item = (Fact, FactValue)>) -> Self {
        let mut facts = Self::default();
        for (fact, value) in values {
            facts.0[fact as usize] = Some(value);
        }
        facts
    }

    fn get(&self, fact: Fact) -> Option<FactValue> {
        self.0[fact as usize]
    }

    fn get_number(&self, fact: Fact) -> Option<u64> {
        match self.get(fact) {
            Some(FactValue::Number(number)) => Some(number),
            _ => None,
        }
    }
}

/// A predicate on facts. It is false if a fact is unset or has another type.
#[derive(Debug, Clone, Copy)]
pub enum Condition {
    Is(Fact, bool),
    In(Fact, &'static [&'static str]),
    AtMost(Fact, u64),
    AtLeast(Fact, u64),
    /// The first fact is greater than or equal to the second.
    AtLeastFact(Fact, Fact),
}

impl Condition {
    fn is_satisfied(self, facts: &Facts) -> bool {
        match self {
            Self::Is(fact, expected) => facts.get(fact) == Some(FactValue::Bool(expected)),
            Self::In(fact, allowed) => {
                matches!(facts.get(fact), Some(FactValue::Text(text)) if allowed.contains(&text))
            }
            Self::AtMost(fact, max) => facts.get_number(fact).is_some_and(|number| number <= max),
            Self::AtLeast(fact, min) => facts.get_number(fact).is_some_and(|number| number >= min),
            Self::AtLeastFact(fact, min_fact) => {
                facts.get_number(min_fact).is_some_and(|min| Self::AtLeast(fact, min).is_satisfied(facts))
            }
        }
    }
}

impl Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Is(fact, true) => write!(f, "{fact}"),
            Self::Is(fact, false) => write!(f, "not {fact}"),
            Self::In(fact, allowed) => write!(f, "{fact} is {}", allowed.join(" or ")),
            Self::AtMost(fact, 0) => write!(f, "{fact} is 0"),
            Self::AtMost(fact, max) => write!(f, "{fact} ≤ {max}"),
            Self::AtLeast(fact, min) => write!(f, "{fact} ≥ {min}"),
            Self::AtLeastFact(fact, min_fact) => write!(f, "{fact} ≥ {min_fact}"),
        }
    }
}

/// One row of a state machine's table.
#[derive(Debug)]
pub struct Transition<S> {
    /// `None` matches every state that is not terminal.
    pub from: Option<S>,
    pub to: S,
    /// The transition is selected only if all of these hold.
    pub conditions: &'static [Condition],
    /// The guards that the caller must check before it applies the selected transition.
    pub guards: &'static [Guard],
}

impl<S> Transition<S> {
    /// Formats the conditions and guards for a diagram.
    fn format_label(&self) -> String {
        let conditions: Vec<_> = self.conditions.iter().map(Condition::to_string).collect();
        let conditions = if conditions.is_empty() { "otherwise".into() } else { conditions.join(" and ") };
        if self.guards.is_empty() {
            return conditions;
        }
        let guards: Vec<_> = self.guards.iter().map(Guard::into_str).collect();
        format!("{conditions} [{}]", guards.join(", "))
    }
}

/// A state machine over the state type `S`.
pub struct StateMachine<S: 'static> {
    pub initial_state: S,
    pub terminal_states: &'static [S],
    /// Evaluation fails if any of these is unset.
    pub required_facts: &'static [Fact],
    /// The transitions, in order of precedence.
    pub transitions: &'static [Transition<S>],
}

/// A state machine was evaluated without this required fact.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("no_facts: the state machine requires the fact {0}, which is unset")]
pub struct MissingFactError(pub Fact);

impl<S: Copy + PartialEq + Display> StateMachine<S> {
    /// Returns the first transition from `state` whose conditions hold, if any. It does not check guards.
    pub fn find_transition(&self, state: S, facts: &Facts) -> Result<Option<&Transition<S>>, MissingFactError> {
        if let Some(&fact) = self.required_facts.iter().find(|fact| facts.get(**fact).is_none()) {
            return Err(MissingFactError(fact));
        }
        Ok(self
            .transitions_from(state)
            .find(|transition| transition.conditions.iter().all(|condition| condition.is_satisfied(facts))))
    }

    /// Returns true if no transition leaves `state`.
    pub fn is_terminal(&self, state: S) -> bool {
        self.terminal_states.contains(&state)
    }

    /// Iterates over the transitions that leave `state`, in order of precedence.
    pub fn transitions_from(&self, state: S) -> impl Iterator<Item = &Transition<S>> {
        self.transitions.iter().filter(move |transition| match transition.from {
            Some(from) => from == state,
            None => !self.is_terminal(state),
        })
    }

    /// Renders the transitions from `states` as a Mermaid diagram. If a state has several, each is numbered by its
    /// precedence.
    pub fn render_diagram(&self, states: &[S]) -> String {
        let mut diagram = format!("stateDiagram-v2\n    [*] --> {}\n", self.initial_state);
        for &state in states {
            let is_numbered = self.transitions_from(state).count() > 1;
            for (index, transition) in self.transitions_from(state).enumerate() {
                let number = if is_numbered { format!("({}) ", index + 1) } else { String::new() };
                diagram += &format!("    {state} --> {}: {number}{}\n", transition.to, transition.format_label());
            }
        }
        for state in self.terminal_states {
            diagram += &format!("    {state} --> [*]\n");
        }
        diagram
    }
}
