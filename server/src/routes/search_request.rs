//! A parsed search, its cursors, and the coverage of its response.

mod cursor;
#[cfg(test)]
mod golden;

use std::{collections::BTreeMap, sync::Arc};

use counterfoil_api::{Coverage, CoveredHead, SortOrder};
use counterfoil_log::search::{HeadRefSet, Search, SearchScope};
use counterfoil_verify::{Head, leaf::Time, query::Query};

use self::cursor::Cursor;
use super::parameters::{Filters, HeadRange, ParameterList};
use crate::{app::App, feed_state::get_stale_seconds, permits::acquire_query_permit, problem::Problem};

/// A query, with the heads and the position at which to evaluate it.
#[derive(Clone)]
pub struct SearchRequest {
    pub query: Query,
    /// The time of the first page, from which relative times count on every page.
    pub evaluated_at: Time,
    pub as_of: HeadRefSet,
    pub since: HeadRefSet,
    order: SortOrder,
    /// The position in each feed at which to resume, or `None` to start at the beginning.
    pub positions: Option<Vec<u64>>,
}

impl SearchRequest {
    /// Starts a search now. It is evaluated at the current heads unless `range` names others.
    pub fn new(app: &App, filters: &Filters, range: HeadRange, order: SortOrder) -> Result<Self, Problem> {
        let evaluated_at = app.replica.now();
        Ok(Self {
            query: filters.to_query(evaluated_at)?,
            evaluated_at,
            as_of: range.as_of.map_or_else(|| app.store().current_heads(), |heads| heads.0),
            since: range.since.map(|heads| heads.0).unwrap_or_default(),
            order,
            positions: None,
        })
    }

    /// Resumes a search at `encoded_cursor`, which must come from a search with the same `filters` and `order`.
    pub fn from_cursor(encoded_cursor: &str, filters: &Filters, order: SortOrder) -> Result<Self, Problem> {
        let reject_cursor =
            || Problem::invalid("that is not a cursor of this query; send the same filters and order with it");
        let cursor = Cursor::parse(encoded_cursor).ok_or_else(reject_cursor)?;
        let request = Self {
            query: filters.to_query(cursor.evaluated_at)?,
            evaluated_at: cursor.evaluated_at,
            as_of: cursor.as_of,
            since: cursor.since,
            order,
            positions: Some(cursor.positions),
        };
        if cursor.fingerprint != request.compute_fingerprint() {
            return Err(reject_cursor());
        }
        Ok(request)
    }

    /// Encodes the [`Cursor`] that resumes this search at `positions`.
    pub fn encode_cursor(&self, positions: &[u64]) -> String {
        cursor::encode_cursor(self.evaluated_at, &self.compute_fingerprint(), &self.as_of, &self.since, positions)
    }

    /// Computes the text that binds a cursor to this query and order.
    fn compute_fingerprint(&self) -> String {
        format!("{}{}", self.query.fingerprint(), u8::from(self.order == SortOrder::Newest))
    }

    /// Resolves `as_of` and `since` to ranges of this replica's feeds.
    pub fn resolve_scope(&self, app: &App) -> Result<SearchScope, Problem> {
        Ok(SearchScope::new(app.store(), &self.as_of, &self.since)?)
    }

    /// Starts iterating over the matches.
    pub fn start_search(&self, app: &App) -> Result<Search, Problem> {
        let is_newest_first = self.order == SortOrder::Newest;
        Ok(Search::new(self.resolve_scope(app)?, self.query.clone(), is_newest_first, self.positions.as_deref())?)
    }

    /// Describes what a response over `scope` covers. A feed that the roster lists but `scope` lacks has size 0.
    pub fn build_coverage(&self, app: &App, scope: &SearchScope) -> Coverage {
        let roster = &app.store().metadata().roster;
        let mut heads = BTreeMap::new();
        for (feed, head) in &scope.heads {
            let covered_head = CoveredHead {
                origin: feed.origin().to_string(),
                size: head.size,
                root: head.root,
                cosigned_size: feed.get_quorum_size(roster.get_quorum_policy(feed.origin())).min(head.size),
                stale_seconds: get_stale_seconds(app, feed, head),
            };
            heads.insert((feed.origin().as_ref(), *head), covered_head);
        }
        for origin in roster.feed_openings().keys() {
            if scope.heads.iter().any(|(feed, _)| **feed.origin() == **origin) {
                continue;
            }
            let Head { size, root } = Head::empty();
            let covered_head =
                CoveredHead { origin: origin.clone(), size, root, cosigned_size: 0, stale_seconds: None };
            heads.insert((origin, Head::empty()), covered_head);
        }
        Coverage {
            query: self.query.clone(),
            at: self.evaluated_at,
            as_of: self.as_of.to_string(),
            since: Some(self.since.to_string()).filter(|since| !since.is_empty()),
            heads: heads.into_values().collect(),
            missing_replicas: roster.find_writers_without_feed().map(|member| member.name().into()).collect(),
        }
    }
}

/// Parses `parameters` as only a [`HeadRange`] and [`Filters`], and starts a search in the default order.
pub fn parse_search_request(app: &App, mut parameters: ParameterList) -> Result<SearchRequest, Problem> {
    let range = HeadRange::take_from(&mut parameters)?;
    SearchRequest::new(app, &parameters.into_filters(), range, SortOrder::default())
}

/// Runs `work` on the blocking pool with a query permit. The permit is held until `work` returns, even if the client
/// disconnects.
pub async fn run_query<T: Send + 'static>(
    app: &Arc<App>,
    work: impl FnOnce(&App) -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    let permit = acquire_query_permit(&app.limits.queries).await?;
    app.run_blocking(move |app| {
        let _permit = permit;
        work(app)
    })
    .await
}
