//! One entry of `[[rules]]`: what it matches, and the checks that it is not a mistake.

use serde::Deserialize;
use wildmatch::WildMatch;

use crate::{
    request::{Action, Request},
    statement::parse_verb,
};

/// A rule's decision, ordered from the least strict to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[serde(alias = "Allow", alias = "ALLOW")]
    Allow,
    /// An approver must sign the request.
    #[serde(alias = "Ask", alias = "ASK")]
    Ask,
    #[serde(alias = "Deny", alias = "DENY")]
    Deny,
}

/// A verdict, and the requests that it applies to. Patterns may contain the wildcards `*` and `?`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(rename = "action")]
    pub verdict: Verdict,
    /// A pattern of agent names. `None` matches every agent.
    agent: Option<String>,
    /// A pattern of `DATABASE/SCOPE`, for statements.
    sql: Option<String>,
    /// A pattern of `DATABASE/SCOPE`, for leases.
    lease: Option<String>,
    /// A pattern of `SERVER/TOOL`.
    tool: Option<String>,
    /// If set, a statement's first keyword must be one of these.
    verbs: Option<Vec<String>>,
    /// If set, a statement must equal one of these, apart from surrounding whitespace.
    statements: Option<Vec<String>>,
}

/// Why a rule is invalid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleDefect {
    #[error("it must have exactly one of sql, lease and tool")]
    TargetCount,
    #[error("verbs and statements require sql")]
    StatementFilterWithoutSql,
    #[error("an empty list of verbs or statements matches nothing; omit it to match everything")]
    EmptyList,
    #[error("each of verbs is one keyword, such as DELETE, but {verb:?} is not")]
    InvalidVerb { verb: String },
    #[error("it matches no scope with the pattern {pattern:?}; write DATABASE/SCOPE, with * for any part")]
    NoMatchingScope { pattern: String },
    #[error("the tool pattern {pattern:?} matches no tool; write SERVER/TOOL, with * for any part")]
    InvalidToolPattern { pattern: String },
    #[error("its agent or tool has a space at one end: {pattern:?}")]
    SurroundingWhitespace { pattern: String },
    #[error("a later rule would allow its statements with one space added; list the allowed statements instead")]
    BypassedByLaterRule,
    #[error("its action is ask, but there are no approvers; list their public keys")]
    NoApprovers,
}

/// How patterns are compared with the names in a request.
#[derive(Clone, Copy)]
pub enum CaseSensitivity {
    Sensitive,
    Insensitive,
}

impl CaseSensitivity {
    fn matches_pattern(self, pattern: &str, name: &str) -> bool {
        match self {
            Self::Sensitive => matches_pattern(pattern, name),
            Self::Insensitive => WildMatch::new_case_insensitive(pattern).matches(name),
        }
    }
}

fn matches_pattern(pattern: &str, name: &str) -> bool {
    WildMatch::new(pattern).matches(name)
}

impl Rule {
    /// Rejects a rule that can never match or is trivial to bypass, which is dangerous if the rule denies.
    ///
    /// `scope_targets` holds the `DATABASE/SCOPE` of every scope.
    pub fn validate(
        &self,
        scope_targets: &[String],
        later_rules: &[Self],
        has_approvers: bool,
    ) -> Result<(), RuleDefect> {
        if [&self.sql, &self.lease, &self.tool].into_iter().flatten().count() != 1 {
            return Err(RuleDefect::TargetCount);
        }
        self.validate_statement_filters()?;
        self.validate_patterns(scope_targets)?;
        if self.verdict != Verdict::Allow && later_rules.iter().any(|later| self.is_bypassed_by(later, scope_targets)) {
            return Err(RuleDefect::BypassedByLaterRule);
        }
        if self.verdict == Verdict::Ask && !has_approvers {
            return Err(RuleDefect::NoApprovers);
        }
        Ok(())
    }

    pub fn matches_request(&self, request: &Request, case: CaseSensitivity) -> bool {
        let target_pattern = match &request.action {
            Action::Sql(sql) if !self.matches_statement(&sql.statement) => return false,
            Action::Sql(_) => &self.sql,
            Action::Lease(_) => &self.lease,
            Action::Tool(_) => &self.tool,
        };
        let Some(target_pattern) = target_pattern else { return false };
        self.agent.as_ref().is_none_or(|pattern| case.matches_pattern(pattern, &request.agent))
            && case.matches_pattern(target_pattern, &request.action.format_target())
    }

    pub fn matches_agent(&self, agent: &str) -> bool {
        self.agent.as_ref().is_none_or(|pattern| matches_pattern(pattern, agent))
    }

    /// Returns true if this is a rule for statements in the scope `target`, written `DATABASE/SCOPE`.
    pub fn matches_sql_target(&self, target: &str) -> bool {
        self.sql.as_ref().is_some_and(|pattern| matches_pattern(pattern, target))
    }

    fn matches_statement(&self, statement: &str) -> bool {
        let verb = parse_verb(statement);
        let is_same_verb = |listed: &String| listed.eq_ignore_ascii_case(verb);
        let is_same_statement = |listed: &String| listed.trim_ascii() == statement.trim_ascii();
        self.verbs.as_ref().is_none_or(|verbs| verbs.iter().any(is_same_verb))
            && self.statements.as_ref().is_none_or(|statements| statements.iter().any(is_same_statement))
    }

    fn validate_statement_filters(&self) -> Result<(), RuleDefect> {
        if self.sql.is_none() && (self.verbs.is_some() || self.statements.is_some()) {
            return Err(RuleDefect::StatementFilterWithoutSql);
        }
        if [&self.verbs, &self.statements].into_iter().flatten().any(Vec::is_empty) {
            return Err(RuleDefect::EmptyList);
        }
        if let Some(verb) = self.verbs.iter().flatten().find(|verb| verb.is_empty() || parse_verb(verb) != *verb) {
            return Err(RuleDefect::InvalidVerb { verb: verb.clone() });
        }
        Ok(())
    }

    fn validate_patterns(&self, scope_targets: &[String]) -> Result<(), RuleDefect> {
        for pattern in self.sql.iter().chain(&self.lease) {
            if !scope_targets.iter().any(|target| matches_pattern(pattern, target)) {
                return Err(RuleDefect::NoMatchingScope { pattern: pattern.clone() });
            }
        }
        if let Some(pattern) = &self.tool
            && !pattern.contains(['/', '*'])
        {
            return Err(RuleDefect::InvalidToolPattern { pattern: pattern.clone() });
        }
        if let Some(pattern) = self.agent.iter().chain(&self.tool).find(|pattern| pattern.trim() != *pattern) {
            return Err(RuleDefect::SurroundingWhitespace { pattern: pattern.clone() });
        }
        Ok(())
    }

    /// Returns true if `later` allows another spelling of a statement that this rule lists.
    fn is_bypassed_by(&self, later: &Self, scope_targets: &[String]) -> bool {
        later.verdict == Verdict::Allow
            && later.statements.is_none()
            && self.statements.iter().flatten().any(|statement| later.matches_statement(statement))
            && self.may_share_agent_with(later)
            && later.may_share_agent_with(self)
            && scope_targets.iter().any(|target| self.matches_sql_target(target) && later.matches_sql_target(target))
    }

    /// Returns false only if this rule names one agent without wildcards, and `other` does not match that agent.
    fn may_share_agent_with(&self, other: &Self) -> bool {
        match &self.agent {
            Some(agent) if !agent.contains(['*', '?']) => other.matches_agent(agent),
            _ => true,
        }
    }
}
