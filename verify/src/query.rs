//! Queries over receipts. A server evaluates them, and an auditor checks the results, with this same code.

mod condition;
mod time_expr;

use std::{fmt, ops::Range};

pub use condition::{Condition, MAX_CONDITIONS};
use serde::{Deserialize, Serialize};
pub use time_expr::parse_duration;
use time_expr::{parse_time_expression, round_up_to_leaf_time};

use crate::{
    Error, Hash, Result,
    error::QueryError,
    fields,
    leaf::{self, LeafHeader, Time},
    receipt,
};

/// The maximum number of `id` filters in one query.
const MAX_IDS: usize = 1000;
/// The field in which a receipt lists the ids of related receipts.
const REFS_PATH: &str = "refs";

/// The direction in which a query follows `refs` from its anchor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefDirection {
    /// To the receipts that the anchor lists.
    Outgoing,
    /// To those, and to the receipts that list the anchor.
    Both,
}

/// The receipt whose `refs` a query follows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Anchor {
    /// The receipt's id.
    pub id: Hash,
    /// Which references match.
    pub direction: RefDirection,
    /// The sorted ids in the receipt's `refs`. It is empty until [`Query::resolve_anchor`] is called.
    pub referenced_ids: Vec<Hash>,
}

impl Anchor {
    /// Returns true if the receipt with this `id` and `body` is related to the anchor.
    fn is_related(&self, id: &Hash, body: &[u8]) -> bool {
        if self.referenced_ids.binary_search(id).is_ok() {
            return true;
        }
        self.direction == RefDirection::Both
            && condition::matches_all_conditions(&[build_refs_condition(&self.id)], body)
    }
}

/// A conjunction of filters. It is serialized as the API's parameters, with every time made absolute.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<(String, String)>", into = "Vec<(String, String)>")]
pub struct Query {
    conditions: Vec<Condition>,
    writer: Option<String>,
    kind: Option<String>,
    /// The inclusive start of the time range.
    from: Option<Time>,
    /// The exclusive end of the time range.
    to: Option<Time>,
    /// Unless this is empty, a match has one of these ids.
    ids: Vec<Hash>,
    anchor: Option<Anchor>,
}

impl Query {
    /// The filter names that [`Self::add_filter`] accepts.
    pub const PARAMETER_NAMES: [&str; 11] =
        ["where", "text", "writer", "kind", "from", "to", "older_than", "id", "refs", "refs_of", "related"];

    /// Adds the filter `name`. A relative time such as `24h` counts back from `now`. Discard the query after an error.
    pub fn add_filter(&mut self, name: &str, value: &str, now: Time) -> Result<()> {
        match name {
            "where" => self.conditions.push(Condition::parse(value, now)?),
            "text" => self.conditions.push(Condition::from_search_text(value)?),
            "refs" => self.conditions.push(build_refs_condition(&value.parse()?)),
            "writer" => {
                leaf::validate_name(value)?;
                set_once(&mut self.writer, "writer", value.into())?;
            }
            "kind" => {
                let kind = value.to_lowercase();
                if !leaf::is_searchable_kind(&kind) {
                    return Err(QueryError::UnknownKind(value.into()).into());
                }
                set_once(&mut self.kind, "kind", kind)?;
            }
            "from" => {
                let start = parse_time_expression(value, now)?.start;
                set_once(&mut self.from, "from", round_up_to_leaf_time(start))?;
            }
            "to" => {
                let end = parse_time_expression(value, now)?.end;
                set_once(&mut self.to, "to", round_up_to_leaf_time(end))?;
            }
            "older_than" => {
                let start = parse_time_expression(value, now)?.start;
                set_once(&mut self.to, "to or older_than", round_up_to_leaf_time(start))?;
            }
            "id" => self.ids.push(value.parse()?),
            "refs_of" => self.set_anchor(value.parse()?, RefDirection::Outgoing)?,
            "related" => self.set_anchor(value.parse()?, RefDirection::Both)?,
            _ => {
                let known_names = &Self::PARAMETER_NAMES;
                return Err(QueryError::UnknownParameter { name: name.into(), known_names }.into());
            }
        }
        if self.conditions.len() > MAX_CONDITIONS || self.ids.len() > MAX_IDS {
            return Err(QueryError::TooManyFilters.into());
        }
        if self.from.zip(self.to).is_some_and(|(from, to)| from > to) {
            return Err(QueryError::ReversedTimeRange.into());
        }
        Ok(())
    }

    fn set_anchor(&mut self, id: Hash, direction: RefDirection) -> Result<(), QueryError> {
        set_once(&mut self.anchor, "refs_of or related", Anchor { id, direction, referenced_ids: Vec::new() })
    }

    /// Returns the names and values of the parameters that give this query again, at any later time.
    pub fn to_parameters(&self) -> Vec<(String, String)> {
        let mut parameters: Vec<(&str, String)> = self.conditions.iter().map(Condition::to_parameter).collect();
        parameters.extend(self.writer.clone().map(|writer| ("writer", writer)));
        parameters.extend(self.kind.clone().map(|kind| ("kind", kind)));
        parameters.extend(self.from.map(|from| ("from", from.to_string())));
        parameters.extend(self.to.map(|to| ("to", to.to_string())));
        parameters.extend(self.ids.iter().map(|id| ("id", id.to_string())));
        if let Some(anchor) = &self.anchor {
            let name = match anchor.direction {
                RefDirection::Outgoing => "refs_of",
                RefDirection::Both => "related",
            };
            parameters.push((name, anchor.id.to_string()));
        }
        parameters.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    /// A short hash of the filters, independent of their order. It shows that a later request has the same query.
    pub fn fingerprint(&self) -> String {
        let mut parameters = self.to_parameters();
        parameters.sort();
        format!("{:.12}", Hash::digest(serde_json::json!(parameters).to_string()))
    }

    /// Returns true if the query has no filter, and so matches every receipt.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The conditions on a receipt's content.
    pub fn conditions(&self) -> &[Condition] {
        &self.conditions
    }

    /// The writer and the kind that a matching placement must have.
    pub fn writer_and_kind(&self) -> (Option<&str>, Option<&str>) {
        (self.writer.as_deref(), self.kind.as_deref())
    }

    /// The range in which a matching placement must have been logged.
    pub fn time_range(&self) -> Range<Time> {
        self.from.unwrap_or_default()..self.to.unwrap_or(Time(u64::MAX))
    }

    /// The ids of which a match must have one. If it is empty, any id matches.
    pub fn ids(&self) -> &[Hash] {
        &self.ids
    }

    /// The receipt whose `refs` the query follows.
    pub fn anchor(&self) -> Option<&Anchor> {
        self.anchor.as_ref()
    }

    /// Reads the anchor's `refs` from its `body`. The body is checked against the anchor's id, so it may come from an
    /// untrusted source.
    pub fn resolve_anchor(&mut self, body: &[u8]) -> Result<()> {
        let Some(anchor) = &mut self.anchor else { return Ok(()) };
        let given = receipt::id(body)?;
        if given != anchor.id {
            return Err(Error::OtherReceipt { proved: anchor.id, given });
        }
        let references = fields::get_values_at_path(body, REFS_PATH);
        anchor.referenced_ids = references.iter().filter_map(|reference| Hash::from_hex(&reference.text)).collect();
        anchor.referenced_ids.sort();
        Ok(())
    }

    /// Returns true if a placement's writer, kind and time match. Shard entries match only a query that selects by
    /// kind, by id or by anchor.
    #[inline]
    pub fn matches_leaf_header(&self, header: &LeafHeader) -> bool {
        let includes_shard_entries = || self.kind.is_some() || self.anchor.is_some() || !self.ids.is_empty();
        (leaf::is_receipt_kind(header.kind) || (includes_shard_entries() && leaf::is_searchable_kind(header.kind)))
            && self.writer.as_ref().is_none_or(|writer| writer == header.writer)
            && self.kind.as_ref().is_none_or(|kind| kind == header.kind)
            && self.time_range().contains(&header.time)
    }

    /// Returns true if the receipt `body` matches. The result is the same for all placements of one receipt.
    #[inline]
    pub fn matches_body(&self, body: &[u8]) -> bool {
        if !condition::matches_all_conditions(&self.conditions, body) {
            return false;
        }
        if self.ids.is_empty() && self.anchor.is_none() {
            return true;
        }
        let Ok(id) = receipt::id(body) else { return false };
        let matches_ids = self.ids.is_empty() || self.ids.contains(&id);
        matches_ids && self.anchor.as_ref().is_none_or(|anchor| anchor.is_related(&id, body))
    }
}

/// Returns the condition that a receipt lists `id` in its `refs`.
fn build_refs_condition(id: &Hash) -> Condition {
    Condition::from_equality(REFS_PATH, &id.to_string())
}

fn set_once<T>(slot: &mut Option<T>, parameter_name: &'static str, value: T) -> Result<(), QueryError> {
    if slot.is_some() {
        return Err(QueryError::RepeatedParameter(parameter_name));
    }
    *slot = Some(value);
    Ok(())
}

impl fmt::Display for Query {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return formatter.write_str("every receipt");
        }
        let filters: Vec<_> = self.to_parameters().iter().map(|(name, value)| format!("{name} {value:?}")).collect();
        formatter.write_str(&filters.join(", "))
    }
}

impl TryFrom<Vec<(String, String)>> for Query {
    type Error = Error;

    /// Parses the result of [`Query::to_parameters`], which has no relative times.
    fn try_from(parameters: Vec<(String, String)>) -> Result<Self> {
        let mut query = Self::default();
        for (name, value) in &parameters {
            query.add_filter(name, value, Time::default())?;
        }
        Ok(query)
    }
}

impl From<Query> for Vec<(String, String)> {
    fn from(query: Query) -> Self {
        query.to_parameters()
    }
}
