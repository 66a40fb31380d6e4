//! The query parameters that the search routes share.
//!
//! serde cannot parse them, because filters repeat and their order is kept. Instead each group of parameters removes
//! its own from a [`ParameterList`], and the rest become [`Filters`], which reject an unknown name.

mod filters;

use std::{convert::Infallible, str::FromStr};

use axum::{extract::FromRequestParts, http::request::Parts};
use counterfoil_log::search::HeadRefSet;
use strum::VariantNames;
use utoipa::{IntoParams, ToSchema};

pub use self::filters::Filters;
use crate::problem::Problem;

/// The decoded names and values of a query string, in order.
pub struct ParameterList(Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for ParameterList {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::parse(parts.uri.query().unwrap_or_default()))
    }
}

impl ParameterList {
    fn parse(query_string: &str) -> Self {
        Self(form_urlencoded::parse(query_string.as_bytes()).into_owned().collect())
    }

    /// Removes the parameter `name`, which may be given at most once.
    pub fn take_text(&mut self, name: &str) -> Result<Option<String>, Problem> {
        let mut values = self.0.extract_if(.., |(candidate, _)| candidate == name).map(|(_, value)| value);
        let first_value = values.next();
        if values.next().is_some() {
            return Err(Problem::invalid(format!("{name} can be given only once")));
        }
        Ok(first_value)
    }

    /// Removes the parameter `name`, and parses it as a variant of `T`.
    pub fn take_variant<T: FromStr + VariantNames>(&mut self, name: &str) -> Result<Option<T>, Problem> {
        let Some(value) = self.take_text(name)? else { return Ok(None) };
        match value.parse() {
            Ok(variant) => Ok(Some(variant)),
            Err(_) => Err(Problem::invalid(format!("{name} must be one of {}, not {value:?}", T::VARIANTS.join(", ")))),
        }
    }

    /// Removes the parameter `name`, and parses it as a set of heads.
    pub fn take_heads(&mut self, name: &str) -> Result<Option<Heads>, Problem> {
        let Some(value) = self.take_text(name)? else { return Ok(None) };
        Ok(Some(Heads(value.parse()?)))
    }

    /// Returns the parameters that have not been removed.
    pub fn into_filters(self) -> Filters {
        Filters::new(self.0)
    }
}

/// The `as_of` of an earlier response.
#[derive(ToSchema)]
#[schema(value_type = String, pattern = r"^([0-9a-fA-F]{16}\.(0|[1-9][0-9]{0,18})\.[0-9a-fA-F]{16}(_|$))*$")]
pub struct Heads(pub HeadRefSet);

/// The range of each feed that a query covers.
#[derive(Default, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct HeadRange {
    /// Include only what was logged after the heads of an earlier response.
    pub since: Option<Heads>,
    /// Evaluate at the heads of an earlier response.
    pub as_of: Option<Heads>,
}

impl HeadRange {
    /// Removes `as_of` and `since` from `parameters`.
    pub fn take_from(parameters: &mut ParameterList) -> Result<Self, Problem> {
        Ok(Self { as_of: parameters.take_heads("as_of")?, since: parameters.take_heads("since")? })
    }
}

#[cfg(test)]
mod tests {
    use counterfoil_api::SortOrder;
    use counterfoil_verify::leaf::Time;

    use super::*;

    #[test]
    fn variant_is_case_insensitive_and_given_at_most_once() {
        let take_order = |query_string| ParameterList::parse(query_string).take_variant::<SortOrder>("order").ok();
        assert_eq!(take_order(""), Some(None));
        assert_eq!(take_order("order=NEWEST"), Some(Some(SortOrder::Newest)));
        assert_eq!(take_order("order=random"), None);
        assert_eq!(take_order("order=oldest&order=oldest"), None);
    }

    #[test]
    fn filters_keep_their_order_and_reject_an_unknown_name() {
        let to_query = |query_string| ParameterList::parse(query_string).into_filters().to_query(Time(0));
        let parameters = to_query("text=a&where=b%3D1&text=c").unwrap().to_parameters();
        assert_eq!(Vec::from_iter(parameters.iter().map(|(name, _)| name)), ["text", "where", "text"]);
        assert!(to_query("order=oldest").is_err());
    }
}
