//! Conditions on a receipt's content, such as `actor=agent-7` or `amount>=100`. All the conditions of a query are
//! evaluated in one pass over the receipt.

use std::{cmp::Ordering, fmt};

use jiff::Timestamp;

use super::time_expr;
use crate::{
    error::QueryError,
    fields::{self, PathMatchState, Scalar, Visitor},
    json::{Cursor, Token},
    leaf::Time,
    receipt::{self, Decimal},
};

/// The maximum number of conditions in one query.
pub const MAX_CONDITIONS: usize = 16;
/// The maximum number of bytes in a condition or a search text.
const MAX_LENGTH: usize = 8192;
/// The characters that get a backslash when a path is written.
const ESCAPED_PATH_CHARACTERS: &str = "\\=<>^!~ ";

/// A predicate that at least one field of a receipt must satisfy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Condition {
    /// The field's dotted path. It is empty for [`Predicate::Contains`], which applies to every field.
    path: String,
    predicate: Predicate,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Predicate {
    /// `path=text`. If `text` is a number, a numeric field is compared with `canonical_number` instead.
    Equals { text: String, canonical_number: Option<String> },
    /// `path^=prefix`.
    StartsWith(String),
    /// `path>=1.5`. `text` is `bound` as the user wrote it.
    CompareNumber { comparison: Comparison, text: String, bound: Decimal },
    /// `path<2027-01-31T09:00:00Z`.
    CompareTime { comparison: Comparison, bound: Timestamp },
    /// The `text` filter, in lower case. It is a case-insensitive substring search.
    Contains(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Comparison {
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    /// Returns true if a field that compares with the bound as `ordering` satisfies the comparison.
    fn accepts(self, ordering: Ordering) -> bool {
        match self {
            Self::Less => ordering.is_lt(),
            Self::LessOrEqual => ordering.is_le(),
            Self::Greater => ordering.is_gt(),
            Self::GreaterOrEqual => ordering.is_ge(),
        }
    }
}

#[derive(Debug, Clone, Copy)]
enum Operator {
    Equals,
    StartsWith,
    Compare(Comparison),
}

impl Operator {
    /// Each operator comes before any operator that is a prefix of it.
    const ALL: [Self; 6] = [
        Self::StartsWith,
        Self::Compare(Comparison::GreaterOrEqual),
        Self::Compare(Comparison::LessOrEqual),
        Self::Equals,
        Self::Compare(Comparison::Greater),
        Self::Compare(Comparison::Less),
    ];

    fn as_str(self) -> &'static str {
        match self {
            Self::Equals => "=",
            Self::StartsWith => "^=",
            Self::Compare(Comparison::Less) => "<",
            Self::Compare(Comparison::LessOrEqual) => "<=",
            Self::Compare(Comparison::Greater) => ">",
            Self::Compare(Comparison::GreaterOrEqual) => ">=",
        }
    }
}

impl Condition {
    pub(super) fn from_equality(path: &str, value: &str) -> Self {
        let canonical_number = is_json_number(value).then(|| receipt::canonicalize_number(value).into());
        Self { path: path.into(), predicate: Predicate::Equals { text: value.into(), canonical_number } }
    }

    pub(super) fn from_search_text(search_text: &str) -> Result<Self, QueryError> {
        let lowercase_text: String = to_lowercase_chars(search_text).take(MAX_LENGTH + 1).collect();
        if lowercase_text.is_empty() || lowercase_text.len() > MAX_LENGTH {
            return Err(QueryError::InvalidTextLength);
        }
        Ok(Self { path: String::new(), predicate: Predicate::Contains(lowercase_text) })
    }

    /// Parses a path, an operator and a value. In the path, a backslash escapes the next character.
    pub(super) fn parse(expression: &str, now: Time) -> Result<Self, QueryError> {
        let condition = Self::parse_expression(expression, now)?;
        // A bundle carries the normalized form, and could not be verified unless that parses to the same condition.
        let (_, normalized) = condition.to_parameter();
        if Self::parse_expression(&normalized, now).as_ref() != Ok(&condition) {
            return Err(QueryError::ConditionNotRepresentable);
        }
        Ok(condition)
    }

    fn parse_expression(expression: &str, now: Time) -> Result<Self, QueryError> {
        if expression.len() > MAX_LENGTH {
            return Err(QueryError::ConditionTooLong(expression.len()));
        }
        let (path, operator, value) = split_expression(expression)?;
        if path.is_empty() {
            return Err(QueryError::MissingPath(expression.into()));
        }
        let escaped_path = &expression[..expression.len() - value.len() - operator.as_str().len()];
        if escaped_path.ends_with(' ') && !expression.contains("\\ ") {
            return Err(QueryError::SpaceBeforeOperator(expression.into()));
        }
        let predicate = match operator {
            Operator::Equals => return Ok(Self::from_equality(&path, value)),
            Operator::StartsWith => Predicate::StartsWith(value.into()),
            Operator::Compare(comparison) => parse_comparison(comparison, value, now)?,
        };
        Ok(Self { path, predicate })
    }

    /// Returns the name and value of the query parameter that gives this condition.
    pub(super) fn to_parameter(&self) -> (&'static str, String) {
        let (operator, value): (Operator, &dyn fmt::Display) = match &self.predicate {
            Predicate::Contains(search_text) => return ("text", search_text.clone()),
            Predicate::Equals { text, .. } => (Operator::Equals, text),
            Predicate::StartsWith(prefix) => (Operator::StartsWith, prefix),
            Predicate::CompareNumber { comparison, text, .. } => (Operator::Compare(*comparison), text),
            Predicate::CompareTime { comparison, bound } => (Operator::Compare(*comparison), bound),
        };
        ("where", format!("{}{}{value}", escape_path(&self.path), operator.as_str()))
    }

    /// If the condition is an equality, returns its path and the distinct texts that a matching field can have.
    pub fn as_equality(&self) -> Option<(&str, impl Iterator<Item = &String>)> {
        let Predicate::Equals { text, canonical_number } = &self.predicate else { return None };
        let other_text = canonical_number.as_ref().filter(|number| *number != text);
        Some((&self.path, std::iter::once(text).chain(other_text)))
    }

    /// Returns text that occurs verbatim in every matching receipt that has no escape sequence and is not an envelope.
    fn get_required_literal(&self) -> Option<&str> {
        // A receipt may write a number in a non-canonical form, so text that could be part of a number does not count.
        let is_number_character = |character| matches!(character, '0'..='9' | '-' | '+' | '.' | 'e');
        match &self.predicate {
            Predicate::Equals { text, canonical_number: None } => Some(text),
            Predicate::StartsWith(prefix) if !prefix.chars().all(is_number_character) => Some(prefix),
            _ => None,
        }
    }

    #[inline]
    fn matches_field(&self, path_state: PathMatchState, value: &Scalar, lowercase_buffer: &mut String) -> bool {
        let field_text = &*value.text;
        match &self.predicate {
            Predicate::Contains(search_text) => {
                lowercase_buffer.clear();
                if field_text.is_ascii() {
                    lowercase_buffer.push_str(field_text);
                    lowercase_buffer.make_ascii_lowercase();
                } else {
                    lowercase_buffer.extend(to_lowercase_chars(field_text));
                }
                lowercase_buffer.contains(search_text)
            }
            _ if !path_state.is_full_match(&self.path) => false,
            Predicate::Equals { canonical_number: Some(number), .. } if value.is_number => field_text == number,
            Predicate::Equals { text, .. } => field_text == text,
            Predicate::StartsWith(prefix) => field_text.starts_with(prefix),
            Predicate::CompareNumber { comparison, bound, .. } => {
                is_json_number(field_text) && comparison.accepts(Decimal::from_json_number(field_text).cmp(bound))
            }
            Predicate::CompareTime { comparison, bound } => {
                time_expr::parse_absolute_time(field_text).is_some_and(|time| comparison.accepts(time.start.cmp(bound)))
            }
        }
    }
}

/// Splits `expression` at its first unescaped operator, and returns the unescaped path, the operator and the value.
fn split_expression(expression: &str) -> Result<(String, Operator, &str), QueryError> {
    let mut path = String::new();
    let mut characters = expression.chars();
    loop {
        for operator in Operator::ALL {
            if let Some(value) = characters.as_str().strip_prefix(operator.as_str()) {
                return Ok((path, operator, value));
            }
        }
        match characters.next() {
            Some('!' | '~') if characters.as_str().starts_with('=') => return Err(QueryError::UnknownOperator),
            Some('\\') => path.extend(characters.next()),
            Some(character) => path.push(character),
            None => return Err(QueryError::MissingOperator(expression.into())),
        }
    }
}

fn escape_path(path: &str) -> String {
    let mut escaped = String::with_capacity(path.len());
    for character in path.chars() {
        if ESCAPED_PATH_CHARACTERS.contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

/// Parses `value` as a number or, failing that, as a time expression.
fn parse_comparison(comparison: Comparison, value: &str, now: Time) -> Result<Predicate, QueryError> {
    if is_json_number(value) {
        return Ok(Predicate::CompareNumber {
            comparison,
            text: value.into(),
            bound: Decimal::from_json_number(value),
        });
    }
    let range = time_expr::parse_time_expression(value, now)?;
    let is_whole_day = !range.is_empty();
    // `<=` a date includes that whole day, and `>` a date excludes it.
    let (comparison, bound) = match comparison {
        Comparison::LessOrEqual if is_whole_day => (Comparison::Less, range.end),
        Comparison::Greater if is_whole_day => (Comparison::GreaterOrEqual, range.end),
        _ => (comparison, range.start),
    };
    Ok(Predicate::CompareTime { comparison, bound })
}

fn is_json_number(text: &str) -> bool {
    let first_token = Cursor::new(text.as_bytes()).and_then(|mut cursor| cursor.next_value());
    matches!(first_token, Ok(Token::Number(number)) if number == text)
}

/// Converts each character by itself. `str::to_lowercase` depends on where words end, which would break substring search.
fn to_lowercase_chars(text: &str) -> impl Iterator<Item = char> {
    text.chars().flat_map(char::to_lowercase)
}

/// Records which of `conditions` some field has satisfied.
struct ConditionEvaluator<'a> {
    conditions: &'a [Condition],
    is_satisfied: [bool; MAX_CONDITIONS],
    lowercase_buffer: String,
}

impl Visitor for ConditionEvaluator<'_> {
    /// One state for each condition.
    type Path = [PathMatchState; MAX_CONDITIONS];

    #[inline]
    fn enter_key(&mut self, mut path_states: Self::Path, key: &str) -> Self::Path {
        for (path_state, condition) in path_states.iter_mut().zip(self.conditions) {
            *path_state = path_state.enter_key(&condition.path, key);
        }
        path_states
    }

    #[inline]
    fn visit_scalar(&mut self, path_states: Self::Path, value: &Scalar) {
        for ((is_satisfied, path_state), condition) in
            self.is_satisfied.iter_mut().zip(path_states).zip(self.conditions)
        {
            if !*is_satisfied {
                *is_satisfied = condition.matches_field(path_state, value, &mut self.lowercase_buffer);
            }
        }
    }
}

/// Returns true if the receipt `body` satisfies all `conditions`, of which there are at most [`MAX_CONDITIONS`].
pub(super) fn matches_all_conditions(conditions: &[Condition], body: &[u8]) -> bool {
    if conditions.is_empty() {
        return true;
    }
    // A substring search rejects most receipts without parsing them.
    let is_absent = |text: &str| memchr::memmem::find(body, text.as_bytes()).is_none();
    let lacks_literal = conditions.iter().filter_map(Condition::get_required_literal).any(is_absent);
    if lacks_literal && memchr::memchr(b'\\', body).is_none() && is_absent("payloadType") {
        return false;
    }
    let mut evaluator =
        ConditionEvaluator { conditions, is_satisfied: [false; MAX_CONDITIONS], lowercase_buffer: String::new() };
    fields::visit_fields(body, [PathMatchState::ROOT; MAX_CONDITIONS], &mut evaluator);
    evaluator.is_satisfied.iter().take(conditions.len()).all(|is_satisfied| *is_satisfied)
}
