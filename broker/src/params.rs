//! A statement's parameters, converted from JSON to the types and text that PostgreSQL receives.

use std::{collections::HashMap, sync::LazyLock};

use postgres_protocol::Oid;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio_postgres::types::Type;

const MAX_PARAMS: usize = 10_000;
/// PostgreSQL's own limit on arrays.
const MAX_DIMENSIONS: usize = 6;
/// Every built-in type has an oid below this.
const BUILT_IN_OID_LIMIT: Oid = 10_000;
/// SQL's type names, and their names in PostgreSQL's catalog.
const TYPE_ALIASES: [(&str, &str); 12] = [
    ("bigint", "int8"),
    ("boolean", "bool"),
    ("char", "bpchar"),
    ("character varying", "varchar"),
    ("decimal", "numeric"),
    ("double precision", "float8"),
    ("int", "int4"),
    ("integer", "int4"),
    ("real", "float4"),
    ("smallint", "int2"),
    ("timestamp with time zone", "timestamptz"),
    ("timestamp without time zone", "timestamp"),
];

/// The oids of the built-in types, by catalog name.
static BUILT_IN_TYPES: LazyLock<HashMap<String, Oid>> = LazyLock::new(|| {
    let types = (0..BUILT_IN_OID_LIMIT).filter_map(Type::from_oid);
    types.map(|built_in| (built_in.name().into(), built_in.oid())).collect()
});

/// One parameter of a statement.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Param {
    /// If `None`, PostgreSQL infers the type from the statement, as it does for a quoted literal.
    #[serde(rename = "type")]
    pub(crate) type_name: Option<String>,
    /// The value in PostgreSQL's text format. `None` is NULL.
    pub(crate) value: Option<String>,
}

/// Why a statement's parameters are invalid.
#[derive(Debug, thiserror::Error)]
pub enum ParamListError {
    #[error("the statement has {value_count} parameters, and the limit is {MAX_PARAMS}")]
    TooManyValues { value_count: usize },
    #[error("give no more types than parameters: found {type_count} and {value_count}")]
    TooManyTypes { type_count: usize, value_count: usize },
    /// `number` counts from 1.
    #[error("${number}: {source}")]
    InvalidParam { number: usize, source: ParamError },
}

/// Why one parameter is invalid.
#[derive(Debug, thiserror::Error)]
pub enum ParamError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("an array has at most six dimensions")]
    TooManyDimensions,
    #[error("{type_name:.63} is not a built-in type; omit the type, and cast in the statement")]
    UnknownType { type_name: String },
}

impl Param {
    /// Converts JSON `values`. Where `type_names` has a non-empty name at a value's index, that is the value's type.
    pub fn from_json_values(values: &[Box<RawValue>], type_names: &[String]) -> Result<Vec<Self>, ParamListError> {
        let value_count = values.len();
        if value_count > MAX_PARAMS {
            return Err(ParamListError::TooManyValues { value_count });
        }
        if type_names.len() > value_count {
            return Err(ParamListError::TooManyTypes { type_count: type_names.len(), value_count });
        }
        let params = values.iter().enumerate().map(|(index, value)| {
            let type_name = type_names.get(index).map(|name| name.trim().to_ascii_lowercase());
            Self::from_json(value.get(), type_name.filter(|name| !name.is_empty()))
                .map_err(|source| ParamListError::InvalidParam { number: index + 1, source })
        });
        params.collect()
    }

    /// Returns the oid of the parameter's type, or `None` if PostgreSQL is to infer it.
    pub(crate) fn resolve_type_oid(&self) -> Result<Option<Oid>, ParamError> {
        let Some(type_name) = &self.type_name else { return Ok(None) };
        let array_element = type_name.strip_suffix("[]");
        let scalar_name = array_element.unwrap_or(type_name);
        let alias = TYPE_ALIASES.iter().find(|(sql_name, _)| *sql_name == scalar_name);
        let catalog_name = alias.map_or(scalar_name, |(_, catalog_name)| catalog_name);
        // The catalog names an array type after its element, with an underscore before it.
        let prefix = if array_element.is_some() { "_" } else { "" };
        match BUILT_IN_TYPES.get(&format!("{prefix}{catalog_name}")) {
            Some(oid) => Ok(Some(*oid)),
            None => Err(ParamError::UnknownType { type_name: type_name.clone() }),
        }
    }

    fn from_json(json: &str, type_name: Option<String>) -> Result<Self, ParamError> {
        let value = match type_name.as_deref() {
            Some("json" | "jsonb") if json.starts_with('[') => Some(json.into()),
            _ => convert_to_text(json, 0)?,
        };
        let param = Self { type_name: type_name.or_else(|| infer_literal_type(json).map(Into::into)), value };
        param.resolve_type_oid()?;
        Ok(param)
    }
}

/// Returns the type that the equivalent SQL literal has, or `None` if that depends on the statement.
fn infer_literal_type(json: &str) -> Option<&'static str> {
    match json.as_bytes().first()? {
        b'"' | b'n' | b'[' => None,
        b't' | b'f' => Some("boolean"),
        b'{' => Some("jsonb"),
        _ if json.parse::<i32>().is_ok() => Some("integer"),
        _ if json.parse::<i64>().is_ok() => Some("bigint"),
        _ => Some("numeric"),
    }
}

/// Converts a JSON value inside `depth` arrays to PostgreSQL's text format. A number keeps every digit.
fn convert_to_text(json: &str, depth: usize) -> Result<Option<String>, ParamError> {
    match json.as_bytes().first() {
        Some(b'n') => Ok(None),
        Some(b'"') => Ok(Some(serde_json::from_str(json)?)),
        Some(b'[') => Ok(Some(convert_to_array_literal(json, depth)?)),
        _ => Ok(Some(json.into())),
    }
}

fn convert_to_array_literal(json: &str, depth: usize) -> Result<String, ParamError> {
    if depth == MAX_DIMENSIONS {
        return Err(ParamError::TooManyDimensions);
    }
    let mut literals = Vec::new();
    for element in serde_json::from_str::<Vec<&RawValue>>(json)? {
        literals.push(match convert_to_text(element.get(), depth + 1)? {
            None => "NULL".into(),
            Some(nested_array) if element.get().starts_with('[') => nested_array,
            Some(text) => format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"")),
        });
    }
    Ok(format!("{{{}}}", literals.join(",")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert_value(json: &str, type_name: &str) -> Result<Param, ParamListError> {
        let value = RawValue::from_string(json.into()).unwrap();
        Ok(Param::from_json_values(&[value], &[type_name.into()])?.remove(0))
    }

    #[test]
    fn values_get_the_type_and_text_of_their_sql_literal() {
        let cases = [
            ("null", "", None, None),
            (r#""a\n""#, "", None, Some("a\n")),
            ("true", "", Some("boolean"), Some("true")),
            ("2147483648", "", Some("bigint"), Some("2147483648")),
            ("1.10", "", Some("numeric"), Some("1.10")),
            (r#"[["a\"\\"],[null]]"#, " Text[] ", Some("text[]"), Some(r#"{{"a\"\\"},{NULL}}"#)),
            ("[1]", "jsonb", Some("jsonb"), Some("[1]")),
        ];
        for (json, type_name, expected_type, expected_value) in cases {
            let param = convert_value(json, type_name).unwrap();
            assert_eq!(param.type_name.as_deref(), expected_type, "{json}");
            assert_eq!(param.value.as_deref(), expected_value, "{json}");
        }
    }

    #[test]
    fn an_alias_resolves_for_arrays_too() {
        let oid = convert_value("[1]", "bigint[]").unwrap().resolve_type_oid().unwrap();
        assert_eq!(oid, Some(Type::INT8_ARRAY.oid()));
    }

    #[test]
    fn unknown_types_and_deep_arrays_are_rejected() {
        use ParamListError::InvalidParam;
        assert!(convert_value("[[[[[[1]]]]]]", "").is_ok());
        let too_deep = convert_value("[[[[[[[1]]]]]]]", "");
        assert!(matches!(too_deep, Err(InvalidParam { number: 1, source: ParamError::TooManyDimensions })));
        let unknown = convert_value("1", "monies");
        assert!(matches!(unknown, Err(InvalidParam { source: ParamError::UnknownType { .. }, .. })));
    }
}
