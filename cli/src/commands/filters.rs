//! The flags that select receipts, for `query`, `erase` and `monitor`.

use counterfoil_verify::{leaf::Time, query::Query};

use crate::error::CliResult;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters, all of which must match")]
pub struct Filters {
    /// PATH=VALUE; PATH^=PREFIX; or PATH with <, <=, > or >= and a number or time
    #[arg(value_name = "PATH=VALUE")]
    conditions: Vec<String>,
    /// Text in any value, case-insensitive
    #[arg(long)]
    text: Vec<String>,
    /// The name of the token that logged the receipt
    #[arg(long)]
    writer: Option<String>,
    /// receipt or decision
    #[arg(long)]
    kind: Option<String>,
    /// Logged at or after: RFC 3339, a plain date in UTC, or how long ago, such as 24h
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// Logged before; a plain date includes that day
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
    /// Logged before; a plain date excludes that day
    #[arg(long, value_name = "TIME", conflicts_with = "to")]
    older_than: Option<String>,
    /// Has this id, or any of several
    #[arg(long)]
    id: Vec<String>,
    /// Lists this id in its refs
    #[arg(long, value_name = "ID")]
    refs: Option<String>,
    /// Is listed in the refs of this receipt
    #[arg(long, value_name = "ID")]
    refs_of: Option<String>,
    /// Matches either --refs or --refs-of
    #[arg(long, value_name = "ID")]
    related: Option<String>,
}

impl Filters {
    /// Builds the query. Relative times count back from `now`.
    pub fn to_query(&self, now: Time) -> CliResult<Query> {
        let parameters: [(&str, &[String]); _] = [
            ("where", &self.conditions),
            ("text", &self.text),
            ("writer", self.writer.as_slice()),
            ("kind", self.kind.as_slice()),
            ("from", self.from.as_slice()),
            ("to", self.to.as_slice()),
            ("older_than", self.older_than.as_slice()),
            ("id", &self.id),
            ("refs", self.refs.as_slice()),
            ("refs_of", self.refs_of.as_slice()),
            ("related", self.related.as_slice()),
        ];
        let mut query = Query::default();
        for (name, values) in parameters {
            for value in values {
                query.add_filter(name, value, now)?;
            }
        }
        Ok(query)
    }
}
