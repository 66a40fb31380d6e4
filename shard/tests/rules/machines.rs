//! Compares each transition table with the same machine written as a `match`, for every state and fact combination.

use std::{collections::BTreeSet, fmt::Display};

use counterfoil_shard::{
    signer::transitions::{
        PURPOSE_MACHINE, PurposeState, REQUEST_MACHINE, REQUESTER_MACHINE, RequestState, RequesterState,
    },
    state_machine::{
        Fact::{self, *},
        FactValue::{self, Bool, Number, Text},
        Facts, MissingFactError, StateMachine, Transition,
    },
};
use strum::VariantArray;

use crate::SIGNER_DOCS;

const BOOLS: &[FactValue] = &[Bool(false), Bool(true)];

/// A fact, and the values to test it with.
type FactDomain<'a> = (Fact, &'a [FactValue]);

/// One value for each fact.
#[derive(Debug, Clone, Default)]
struct Assignment(Vec<(Fact, FactValue)>);

impl Assignment {
    fn get(&self, fact: Fact) -> FactValue {
        self.0.iter().find(|(assigned_fact, _)| *assigned_fact == fact).unwrap().1
    }

    fn is_true(&self, fact: Fact) -> bool {
        self.get(fact) == Bool(true)
    }

    fn get_number(&self, fact: Fact) -> u64 {
        let Number(number) = self.get(fact) else { panic!("{fact} is not a number") };
        number
    }

    fn get_text(&self, fact: Fact) -> &'static str {
        let Text(text) = self.get(fact) else { panic!("{fact} is not text") };
        text
    }
}

/// Returns the Cartesian product of `domains`.
fn list_assignments(domains: &[FactDomain]) -> Vec<Assignment> {
    let mut assignments = vec![Assignment::default()];
    for &(fact, values) in domains {
        assignments = assignments
            .iter()
            .flat_map(|prefix| values.iter().map(|value| Assignment([&prefix.0[..], &[(fact, *value)]].concat())))
            .collect();
    }
    assignments
}

/// Formats the target state of `transition`, followed by its guards.
fn format_transition<S: Display>(transition: &Transition<S>) -> String {
    transition.guards.iter().fold(transition.to.to_string(), |text, guard| format!("{text} {guard}"))
}

/// Asserts that `machine` agrees with `reference`, which maps a state's name and facts to the selected row's index and
/// its [`format_transition`] text. Comparing the index also checks the precedence between rows.
fn assert_matches_reference<S: Copy + PartialEq + Display + VariantArray>(
    machine: &StateMachine<S>,
    domains: &[FactDomain],
    reference: impl Fn(&str, &Assignment) -> Option<(usize, &'static str)>,
) {
    let assignments = list_assignments(domains);
    let mut selected_rows = BTreeSet::new();
    for assignment in &assignments {
        let facts = Facts::from_values(assignment.0.iter().copied());
        for &state in S::VARIANTS {
            let actual = machine.find_transition(state, &facts).unwrap().map(|transition| {
                let row = machine.transitions.iter().position(|row| std::ptr::eq(row, transition)).unwrap();
                (row, format_transition(transition))
            });
            let expected = reference(&state.to_string(), assignment).map(|(row, text)| (row, text.to_owned()));
            assert_eq!(actual, expected, "from {state} with {assignment:?}");
            selected_rows.extend(actual.map(|(row, _)| row));
        }
    }
    assert_eq!(selected_rows.len(), machine.transitions.len(), "a row was never selected");

    for &(missing_fact, _) in domains {
        let facts = Facts::from_values(assignments[0].0.iter().copied().filter(|(fact, _)| *fact != missing_fact));
        for &state in S::VARIANTS {
            assert_eq!(machine.find_transition(state, &facts).err(), Some(MissingFactError(missing_fact)));
        }
    }
}

#[test]
fn request_machine_selects_first_enabled_transition() {
    let domains: &[FactDomain] = &[
        (AdmissionOk, BOOLS),
        (RulesOk, BOOLS),
        (HoldActive, BOOLS),
        (KmsFailed, BOOLS),
        (Sent, BOOLS),
        (AckSeen, BOOLS),
        (AckLate, BOOLS),
        (ResendDone, BOOLS),
        (SignMode, &["enrolled", "shadow", "armed", "killed", "retired"].map(Text)),
        (TtlLeft, &[0, 1].map(Number)),
        (Sends, &[1, 2].map(Number)),
    ];
    assert_matches_reference(&REQUEST_MACHINE, domains, |state, facts| {
        let is_disabled = ["killed", "enrolled", "retired"].contains(&facts.get_text(SignMode));
        Some(match state {
            "received" if !facts.is_true(AdmissionOk) => (0, "throttled"),
            "received" => (1, "admitted sign-admitted sign-known-requester sign-fresh"),
            "admitted" if is_disabled => (2, "refused"),
            "admitted" if !facts.is_true(RulesOk) => (3, "refused"),
            "admitted" => (4, "checked sign-rules"),
            "checked" if facts.is_true(HoldActive) => (5, "held"),
            "checked" if facts.get_text(SignMode) == "shadow" => (6, "shadowed"),
            "checked" if is_disabled => (7, "refused"),
            "checked" if !facts.is_true(RulesOk) => (8, "refused"),
            "checked" if facts.is_true(KmsFailed) => (9, "refused"),
            "checked" => (10, "released sign-armed sign-rules sign-known-requester"),
            "held" if facts.get_number(TtlLeft) == 0 => (11, "expired"),
            "held" if !facts.is_true(HoldActive) => (12, "checked sign-rules"),
            "released" if facts.is_true(Sent) => (13, "delivered"),
            "delivered" if facts.is_true(AckSeen) => (14, "acked"),
            "delivered" if facts.is_true(AckLate) => (15, "lost"),
            "lost" if facts.is_true(ResendDone) => (16, "delivered"),
            "lost" if facts.get_number(Sends) >= 2 => (17, "expired"),
            _ => return None,
        })
    });
}

#[test]
fn requester_machine_selects_first_enabled_transition() {
    const LIMIT: u64 = 7;
    let values_around_limit = [LIMIT - 1, LIMIT, LIMIT + 1].map(Number);
    let domains: &[FactDomain] = &[
        (RegisterDropped, BOOLS),
        (OwnerReinstated, BOOLS),
        (RequestsAdmitted, &[0, 1].map(Number)),
        (RuleRefusals, &[0, 1].map(Number)),
        (LockoutSeconds, &values_around_limit),
        (AgeDays, &values_around_limit),
        (LockoutMax, &[Number(LIMIT)]),
        (ProbationDays, &[Number(LIMIT)]),
    ];
    assert_matches_reference(&REQUESTER_MACHINE, domains, |state, facts| {
        Some(match state {
            "retired" => return None,
            _ if facts.is_true(RegisterDropped) => (0, "retired owner-arm"),
            "registered" if facts.get_number(RequestsAdmitted) > 0 => (1, "probation"),
            "probation" if facts.get_number(LockoutSeconds) >= LIMIT => (2, "suspended"),
            "probation" if facts.get_number(AgeDays) >= LIMIT && facts.get_number(RuleRefusals) == 0 => (3, "active"),
            "active" if facts.get_number(LockoutSeconds) >= LIMIT => (4, "suspended"),
            "suspended" if facts.is_true(OwnerReinstated) => (5, "probation owner-arm"),
            _ => return None,
        })
    });
}

#[test]
fn purpose_machine_selects_first_enabled_transition() {
    let domains: &[FactDomain] =
        &[(OwnerMode, &["none", "shadow", "armed"].map(Text)), (Kill, BOOLS), (RegisterDropped, BOOLS)];
    assert_matches_reference(&PURPOSE_MACHINE, domains, |state, facts| {
        Some(match (state, facts.get_text(OwnerMode)) {
            ("enrolled", "shadow" | "armed") => (0, "shadow"),
            ("shadow", _) if facts.is_true(Kill) => (1, "killed"),
            ("armed", _) if facts.is_true(Kill) => (2, "killed"),
            ("shadow", "armed") => (3, "armed owner-arm sign-owner-go"),
            ("armed", "shadow") => (4, "shadow owner-arm"),
            ("killed", "shadow") if !facts.is_true(Kill) => (5, "shadow owner-arm"),
            ("shadow", _) if facts.is_true(RegisterDropped) => (6, "retired owner-arm"),
            ("killed", _) if facts.is_true(RegisterDropped) => (7, "retired owner-arm"),
            _ => return None,
        })
    });
}

#[test]
fn documented_diagrams_match_tables() {
    let expected = [
        REQUEST_MACHINE.render_diagram(RequestState::VARIANTS),
        REQUESTER_MACHINE.render_diagram(RequesterState::VARIANTS),
        PURPOSE_MACHINE.render_diagram(PurposeState::VARIANTS),
    ];
    let documented: Vec<_> =
        SIGNER_DOCS.split("```mermaid\n").skip(1).map(|section| section.split("```").next().unwrap()).collect();
    assert!(documented == expected, "docs/signer.md should show:\n{}", expected.join("\n"));
}
