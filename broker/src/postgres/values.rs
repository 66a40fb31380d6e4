//! Converting a result set from PostgreSQL's text format to JSON.
//!
//! `bigint` and `numeric` become strings, because many JSON parsers would round them. Timestamps become RFC 3339. A
//! type with no JSON equivalent keeps PostgreSQL's text, which can be sent back as a parameter.

use std::{collections::HashMap, iter::Peekable, str::Chars};

use itertools::Itertools;
use postgres_protocol::{Oid, message::backend::DataRowBody};
use serde_json::value::RawValue;
use tokio_postgres::types::{Kind, Type};

use super::{
    session::{ColumnDescription, QueryResult, Session, iter_row_values},
    timeout::OPERATION_TIMEOUT,
};
use crate::protocol::Column;

/// Returns the oid, the name and, for an array, the element's base type of each type in `$1`.
///
/// Every name is qualified. Otherwise an operator that an agent has created could run outside the agent's transaction.
const DESCRIBE_TYPES_SQL: &str = "SELECT t.oid, \
    CASE WHEN e.oid IS NULL THEN pg_catalog.concat(t.typname) ELSE pg_catalog.concat(e.typname, '[]') END, \
    CASE WHEN e.typtype OPERATOR(pg_catalog.=) 'd' THEN e.typbasetype ELSE e.oid END \
    FROM pg_catalog.pg_type t LEFT JOIN pg_catalog.pg_type e ON e.typarray OPERATOR(pg_catalog.=) t.oid \
    WHERE t.oid OPERATOR(pg_catalog.=) ANY ($1)";

/// A result set in the form that an agent receives.
pub struct JsonResultSet {
    pub columns: Vec<Column>,
    /// An array of rows, each an array of values.
    pub rows: Box<RawValue>,
}

/// A column's type, which determines how its values are encoded.
#[derive(Clone)]
struct ColumnType {
    name: String,
    /// The type of the value, or of an array's elements.
    scalar: Type,
    is_array: bool,
}

impl JsonResultSet {
    /// Converts `result`, or returns `None` if it has no result set.
    ///
    /// Types that are not built in are looked up on `session`. If that is not possible, they are named by their oids.
    pub async fn from_query_result(result: &QueryResult, session: Option<&mut Session>) -> Option<Self> {
        let descriptions = result.columns.as_ref()?;
        let custom_types = match session {
            Some(session) => query_custom_types(descriptions, session).await,
            None => HashMap::new(),
        };
        let resolve_type = |oid: Oid| {
            ColumnType::from_built_in_oid(oid)
                .or_else(|| custom_types.get(&oid).cloned())
                .unwrap_or_else(|| ColumnType { name: oid.to_string(), scalar: Type::TEXT, is_array: false })
        };
        let types: Vec<_> = descriptions.iter().map(|description| resolve_type(description.type_oid)).collect();
        let rows = encode_json_array(result.rows.iter().map(|row| encode_row(row, &types)).collect());
        let columns = descriptions
            .iter()
            .zip(types)
            .map(|(description, column_type)| Column { name: description.name.clone(), type_name: column_type.name })
            .collect();
        Some(Self { columns, rows: RawValue::from_string(rows).ok()? })
    }
}

/// Looks up the types of `columns` that are not built in. The map is empty if the query fails.
async fn query_custom_types(columns: &[ColumnDescription], session: &mut Session) -> HashMap<Oid, ColumnType> {
    let oids = columns.iter().map(|column| column.type_oid).filter(|oid| Type::from_oid(*oid).is_none()).join(",");
    if oids.is_empty() {
        return HashMap::new();
    }
    let oid_array = format!("{{{oids}}}");
    match tokio::time::timeout(OPERATION_TIMEOUT, session.run_query(DESCRIBE_TYPES_SQL, &[&oid_array])).await {
        Ok(Ok(result)) => result.iter_text_rows().filter_map(parse_type_row).collect(),
        _ => HashMap::new(),
    }
}

/// Parses a row of [`DESCRIBE_TYPES_SQL`].
fn parse_type_row(row: Vec<String>) -> Option<(Oid, ColumnType)> {
    let [oid, name, element_oid] = row.try_into().ok()?;
    let scalar = element_oid.parse().ok().and_then(Type::from_oid).unwrap_or(Type::TEXT);
    Some((oid.parse().ok()?, ColumnType { name, scalar, is_array: !element_oid.is_empty() }))
}

fn encode_row(row: &DataRowBody, types: &[ColumnType]) -> String {
    let values = iter_row_values(row).zip(types).map(|(value, column_type)| match value {
        Some(bytes) => column_type.encode_value(&String::from_utf8_lossy(bytes)),
        None => "null".into(),
    });
    encode_json_array(values.collect())
}

fn encode_json_array(items: Vec<String>) -> String {
    format!("[{}]", items.join(","))
}

fn encode_json_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

impl ColumnType {
    fn from_built_in_oid(oid: Oid) -> Option<Self> {
        let built_in = Type::from_oid(oid)?;
        Some(match built_in.kind() {
            // The name excludes `int2vector` and `oidvector`, which do not use array syntax.
            Kind::Array(element) if built_in.name().starts_with('_') => Self {
                name: format!("{}[]", element.name()),
                scalar: element.clone(),
                // Boxes are separated by semicolons, so an array of them stays text.
                is_array: *element != Type::BOX,
            },
            _ => Self { name: built_in.name().into(), scalar: built_in, is_array: false },
        })
    }

    fn encode_value(&self, text: &str) -> String {
        if !self.is_array {
            return self.encode_scalar(text);
        }
        // An array whose lower bound is not 1 is written `[0:1]={…}`. JSON cannot express that, so it stays text.
        let array = text.strip_prefix('{').and_then(|rest| self.encode_array(&mut rest.chars().peekable()));
        array.unwrap_or_else(|| encode_json_string(text))
    }

    fn encode_scalar(&self, text: &str) -> String {
        match self.scalar {
            Type::BOOL => (text == "t").to_string(),
            // NaN and the infinities are not valid JSON, and become strings.
            Type::INT2 | Type::INT4 | Type::OID | Type::FLOAT4 | Type::FLOAT8 | Type::JSON | Type::JSONB
                if serde_json::from_str::<&RawValue>(text).is_ok() =>
            {
                text.into()
            }
            Type::TIMESTAMP | Type::TIMESTAMPTZ if !text.ends_with(" BC") => {
                let mut timestamp = text.replacen(' ', "T", 1);
                let has_hour_only_offset = matches!(text.bytes().nth_back(2), Some(b'+' | b'-'));
                if has_hour_only_offset {
                    timestamp.push_str(":00");
                }
                encode_json_string(&timestamp)
            }
            _ => encode_json_string(text),
        }
    }

    /// Consumes `input` from after an opening brace through its closing brace. PostgreSQL's limit of six dimensions
    /// bounds the recursion.
    fn encode_array(&self, input: &mut Peekable<Chars>) -> Option<String> {
        let mut elements = Vec::new();
        loop {
            let element = match input.next()? {
                '}' => return Some(encode_json_array(elements)),
                ',' => continue,
                '{' => self.encode_array(input)?,
                '"' => self.encode_scalar(&read_quoted_element(input)?),
                first => {
                    let mut text = String::from(first);
                    text.extend(input.peeking_take_while(|character| !matches!(character, ',' | '}')));
                    if text == "NULL" { "null".into() } else { self.encode_scalar(&text) }
                }
            };
            elements.push(element);
        }
    }
}

/// Consumes `input` from after an opening quote through its closing quote, and removes the backslash escapes.
fn read_quoted_element(input: &mut Peekable<Chars>) -> Option<String> {
    let mut text = String::new();
    loop {
        match input.next()? {
            '"' => return Some(text),
            '\\' => text.push(input.next()?),
            character => text.push(character),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_encoded_by_type() {
        let cases = [
            (Type::BOOL, "t", "true"),
            (Type::INT4, "-7", "-7"),
            (Type::INT8, "9007199254740993", r#""9007199254740993""#),
            (Type::FLOAT8, "NaN", r#""NaN""#),
            (Type::JSONB, r#"{"a": 1.10}"#, r#"{"a": 1.10}"#),
            (Type::TIMESTAMPTZ, "2026-01-02 03:04:05+01", r#""2026-01-02T03:04:05+01:00""#),
            (Type::TIMESTAMPTZ, "2026-01-02 03:04:05+05:30", r#""2026-01-02T03:04:05+05:30""#),
            (Type::TIMESTAMP, "0044-03-15 00:00:00 BC", r#""0044-03-15 00:00:00 BC""#),
            (Type::INT4_ARRAY, "{{1,2},{NULL,4}}", "[[1,2],[null,4]]"),
            (Type::TEXT_ARRAY, r#"{"a,\"b\\","NULL",c}"#, r#"["a,\"b\\","NULL","c"]"#),
            (Type::INT4_ARRAY, "[0:1]={1,2}", r#""[0:1]={1,2}""#),
            (Type::TEXT_ARRAY, r#"{"a"#, r#""{\"a""#),
        ];
        for (postgres_type, text, expected) in cases {
            assert_eq!(ColumnType::from_built_in_oid(postgres_type.oid()).unwrap().encode_value(text), expected);
        }
    }
}
