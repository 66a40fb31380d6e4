//! The filters of a search, and their OpenAPI parameters.

use counterfoil_verify::{Hash, leaf::Time, openapi::Name, query::Query};
use utoipa::{
    IntoParams, ToSchema,
    openapi::{
        ArrayBuilder, ObjectBuilder, Ref, RefOr, Required, Schema, Type,
        path::{Parameter, ParameterBuilder, ParameterIn},
    },
};

const MAX_CONDITION_LENGTH: usize = 8192;
const TIME_EXPRESSION_PATTERN: &str = "^([0-9]{4}-[0-9]{2}-[0-9]{2}.*|(0|[1-9][0-9]{0,9})([sSmhHdDwW]|min))$";
const SEARCHABLE_KINDS: [&str; 5] = ["receipt", "decision", "mint", "redemption", "signer"];

/// The name and value of each filter, in the order given. They stay text until the query's time is known, because a
/// cursor may supply it.
pub struct Filters(Vec<(String, String)>);

impl Filters {
    pub fn new(names_and_values: Vec<(String, String)>) -> Self {
        Self(names_and_values)
    }

    /// Parses the filters. A relative time such as `24h` counts back from `evaluated_at`.
    pub fn to_query(&self, evaluated_at: Time) -> counterfoil_verify::Result<Query> {
        let mut query = Query::default();
        for (name, value) in &self.0 {
            query.add_filter(name, value, evaluated_at)?;
        }
        Ok(query)
    }
}

impl IntoParams for Filters {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let string = || ObjectBuilder::new().schema_type(Type::String);
        let condition = string().pattern(Some("[=<>]")).min_length(Some(2)).max_length(Some(MAX_CONDITION_LENGTH));
        let search_text = string().min_length(Some(1)).max_length(Some(MAX_CONDITION_LENGTH));
        let time = || string().pattern(Some(TIME_EXPRESSION_PATTERN));
        let id = || Ref::from_schema_name(Hash::name());
        vec![
            build_parameter(
                "where",
                ArrayBuilder::new().items(condition),
                "`PATH=VALUE`, or with `^=` (prefix), `<`, `<=`, `>` or `>=` (numbers and times).",
            ),
            build_parameter("text", ArrayBuilder::new().items(search_text), "Text in any value, in any letter case."),
            build_parameter("writer", Ref::from_schema_name(Name::name()), "The name of the token that logged it."),
            build_parameter(
                "kind",
                string().enum_values(Some(SEARCHABLE_KINDS)),
                "By default, receipts and decisions.",
            ),
            build_parameter("from", time(), "Logged at or after: RFC 3339, a date in UTC, or an age such as `24h`."),
            build_parameter("to", time(), "Logged before; a date includes that day."),
            build_parameter("older_than", time(), "Logged before; a date excludes that day."),
            build_parameter("id", ArrayBuilder::new().items(id()), "Any of these ids."),
            build_parameter("refs", id(), "Lists this id in its `refs`."),
            build_parameter("refs_of", id(), "Is listed in the `refs` of the receipt with this id."),
            build_parameter("related", id(), "Matches either `refs` or `refs_of` with this id."),
        ]
    }
}

fn build_parameter(name: &str, schema: impl Into<RefOr<Schema>>, description: &str) -> Parameter {
    ParameterBuilder::new()
        .name(name)
        .parameter_in(ParameterIn::Query)
        .required(Required::False)
        .description(Some(description))
        .schema(Some(schema))
        .build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documented_filters_are_those_that_the_parser_accepts() {
        let names = Vec::from_iter(Filters::into_params(|| None).into_iter().map(|parameter| parameter.name));
        assert_eq!(names, Query::PARAMETER_NAMES);

        let is_accepted = |name: &str, value: &str| Query::default().add_filter(name, value, Time(0)).is_ok();
        assert!(SEARCHABLE_KINDS.iter().all(|kind| is_accepted("kind", kind)));
        assert!(is_accepted("text", &"a".repeat(MAX_CONDITION_LENGTH)));
        assert!(!is_accepted("text", &"a".repeat(MAX_CONDITION_LENGTH + 1)));
    }
}
