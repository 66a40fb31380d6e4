//! `rules.toml`: the scopes, the approvers, and which requests are allowed. The first matching rule decides.

mod rule;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use bytesize::ByteSize;
use counterfoil_verify::{Hash, VerifierKey};
use humantime::format_duration;
use rule::{CaseSensitivity, Rule};
pub use rule::{RuleDefect, Verdict};
use serde::{Deserialize, Deserializer, de::Error};

use crate::{
    format_version::FormatVersion,
    name::{InvalidName, validate_name},
    request::{Action, Request},
    statement::{StatementError, validate_statement},
    toml_file::{TomlError, deserialize_duration, parse_toml},
};

const RESULT_SIZE_RANGE: RangeInclusive<ByteSize> = ByteSize::kib(1)..=ByteSize::mib(32);

/// The contents of `rules.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    #[serde(rename = "version")]
    _version: FormatVersion,
    /// The policy name under which owners may sign this file.
    #[serde(default = "default_name")]
    pub(crate) name: String,
    #[serde(default)]
    pub(crate) approvers: Vec<VerifierKey>,
    #[serde(default = "default_approval_timeout", deserialize_with = "deserialize_duration")]
    pub(crate) approval_timeout: Duration,
    /// By database name, then by scope name.
    #[serde(default)]
    scopes: BTreeMap<String, BTreeMap<String, Scope>>,
    #[serde(default)]
    rules: Vec<Rule>,
    /// The SHA-256 of the file, with CRLF replaced by LF.
    #[serde(skip)]
    pub(crate) digest: Hash,
}

/// A set of privileges in one database, and the limits on requests that use it.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scope {
    /// The PostgreSQL role that has the scope's grants. A sealed database's scopes have none.
    pub role: Option<String>,
    /// Shown to agents.
    #[serde(default)]
    pub description: String,
    /// Whether statements are committed.
    #[serde(default)]
    pub writes: bool,
    /// Whether every request gets its own role. One that a person approves always does.
    #[serde(default)]
    pub own_role: bool,
    /// Limit on a statement's duration.
    #[serde(default = "default_statement_timeout", deserialize_with = "deserialize_duration")]
    pub timeout: Duration,
    #[serde(rename = "max_result", default = "default_max_result_bytes", deserialize_with = "deserialize_result_size")]
    pub max_result_bytes: usize,
    #[serde(rename = "max_lease", default = "default_max_lease_duration", deserialize_with = "deserialize_duration")]
    pub max_lease_duration: Duration,
}

/// A scope, with its name and its database's name.
#[derive(Clone, Copy)]
pub(crate) struct ScopeEntry<'a> {
    pub database: &'a str,
    pub name: &'a str,
    pub scope: &'a Scope,
}

/// The result of applying the rules to a request.
pub struct Evaluation {
    pub verdict: Verdict,
    /// The text that is logged, such as `rule 3`.
    pub reason: String,
}

/// Why a rules file is invalid.
#[derive(Debug, thiserror::Error)]
pub enum RulesError {
    #[error(transparent)]
    Toml(#[from] TomlError),
    #[error(transparent)]
    ScopeName(#[from] InvalidName),
    /// `number` counts from 1.
    #[error("rule {number}: {source}")]
    Rule { number: usize, source: RuleDefect },
}

/// Why an action is denied whatever the rules say.
#[derive(Debug, thiserror::Error)]
enum ActionDefect {
    #[error("there is no scope {database}/{scope}")]
    UnknownScope { database: String, scope: String },
    #[error(transparent)]
    Statement(#[from] StatementError),
    #[error("a sealed database has no roles to lease")]
    SealedLease,
    #[error("a lease of this scope lasts from 1s to {}, not {seconds}s", format_duration(*.limit))]
    LeaseDuration { seconds: u64, limit: Duration },
}

impl Rules {
    /// Parses and validates the `text` of a rules file.
    pub fn parse(text: &str) -> Result<Self, RulesError> {
        let mut parsed: Self = parse_toml(text)?;
        parsed.digest = Hash::digest(text.replace("\r\n", "\n"));
        let mut targets = Vec::new();
        for entry in parsed.iter_scopes() {
            validate_name(entry.name)?;
            targets.push(format!("{}/{}", entry.database, entry.name));
        }
        for (index, rule) in parsed.rules.iter().enumerate() {
            rule.validate(&targets, &parsed.rules[index + 1..], !parsed.approvers.is_empty())
                .map_err(|source| RulesError::Rule { number: index + 1, source })?;
        }
        Ok(parsed)
    }

    /// Returns the numbers of the rules that apply to none of `agents`. They may be meant for another broker's agents.
    pub fn find_rules_matching_no_agent(&self, agents: &[&str]) -> Vec<usize> {
        let numbered_rules = self.rules.iter().zip(1..);
        numbered_rules
            .filter(|(rule, _)| !agents.iter().any(|agent| rule.matches_agent(agent)))
            .map(|(_, number)| number)
            .collect()
    }

    /// Iterates over the PostgreSQL roles of the scopes of `database`.
    pub fn iter_scope_roles(&self, database: &str) -> impl Iterator<Item = &str> {
        self.scopes.get(database).into_iter().flat_map(BTreeMap::values).filter_map(|scope| scope.role.as_deref())
    }

    /// Applies the rules to `request`.
    pub fn evaluate_request(&self, request: &Request) -> Evaluation {
        if let Err(defect) = self.validate_action(&request.action) {
            return Evaluation { verdict: Verdict::Deny, reason: defect.to_string() };
        }
        let exact_match = self.rules.iter().position(|rule| rule.matches_request(request, CaseSensitivity::Sensitive));
        let Some(exact_index) = exact_match else {
            return Evaluation { verdict: Verdict::Deny, reason: "no rule allows it".into() };
        };
        // A difference in letter case must not bypass an earlier, stricter rule.
        let exact_verdict = self.rules[exact_index].verdict;
        let stricter_index = self.rules[..exact_index].iter().position(|rule| {
            rule.verdict > exact_verdict && rule.matches_request(request, CaseSensitivity::Insensitive)
        });
        let index = stricter_index.unwrap_or(exact_index);
        Evaluation { verdict: self.rules[index].verdict, reason: format!("rule {}", index + 1) }
    }

    pub(crate) fn iter_scopes(&self) -> impl Iterator<Item = ScopeEntry<'_>> {
        self.scopes
            .iter()
            .flat_map(|(database, scopes)| scopes.iter().map(|(name, scope)| ScopeEntry { database, name, scope }))
    }

    pub(crate) fn get_scope(&self, database: &str, name: &str) -> Option<&Scope> {
        self.scopes.get(database)?.get(name)
    }

    /// Returns true if some rule allows or asks about SQL from `agent` in the scope.
    pub(crate) fn is_scope_available(&self, agent: &str, database: &str, scope: &str) -> bool {
        let target = format!("{database}/{scope}");
        self.rules
            .iter()
            .any(|rule| rule.verdict != Verdict::Deny && rule.matches_agent(agent) && rule.matches_sql_target(&target))
    }

    fn validate_action(&self, action: &Action) -> Result<(), ActionDefect> {
        let Some((database, name)) = action.scope() else { return Ok(()) };
        let Some(scope) = self.get_scope(database, name) else {
            return Err(ActionDefect::UnknownScope { database: database.into(), scope: name.into() });
        };
        let limit = scope.max_lease_duration;
        match action {
            Action::Sql(sql) => Ok(validate_statement(&sql.statement)?),
            Action::Lease(_) if scope.role.is_none() => Err(ActionDefect::SealedLease),
            Action::Lease(lease) if !(1..=limit.as_secs()).contains(&lease.seconds) => {
                Err(ActionDefect::LeaseDuration { seconds: lease.seconds, limit })
            }
            Action::Lease(_) | Action::Tool(_) => Ok(()),
        }
    }
}

fn deserialize_result_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    match String::deserialize(deserializer)?.parse::<ByteSize>() {
        Ok(size) if RESULT_SIZE_RANGE.contains(&size) => Ok(size.as_u64() as usize),
        _ => Err(D::Error::custom("max_result must be a size from \"1KiB\" to \"32MiB\"")),
    }
}

fn default_name() -> String {
    "broker".into()
}

fn default_approval_timeout() -> Duration {
    Duration::from_mins(10)
}

fn default_statement_timeout() -> Duration {
    Duration::from_secs(30)
}

fn default_max_result_bytes() -> usize {
    1 << 20
}

fn default_max_lease_duration() -> Duration {
    Duration::from_mins(10)
}
