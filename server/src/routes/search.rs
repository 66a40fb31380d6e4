//! Pages of matches, counts, and the heads that a query covers.

use std::sync::Arc;

use axum::{Json, extract::State};
use counterfoil_api::{CountGroup, CountResponse, Coverage, QueryPage, SortOrder};
use counterfoil_log::search::Grouping;
use counterfoil_verify::{query, text};
use utoipa::IntoParams;

use super::{
    parameters::{Filters, HeadRange, ParameterList},
    receipts::build_logged_receipt,
    search_request::{SearchRequest, parse_search_request, run_query},
};
use crate::{app::App, auth::Reader, problem::Problem};

const DEFAULT_PAGE_LIMIT: u64 = 100;
const MAX_PAGE_LIMIT: u64 = 10_000;
/// A page ends once its receipts total this many bytes.
const MAX_PAGE_BYTES: usize = 8 << 20;

/// The parameters that select a page. An empty `limit` or `cursor` counts as absent.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct PageParameters {
    /// `oldest` first (the default) or `newest`.
    order: Option<SortOrder>,
    /// The maximum number of receipts, 100 by default. A page also ends after 8 MiB.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<u64>,
    /// The `next` of the previous page, whose filters and order must be the same.
    cursor: Option<String>,
}

impl PageParameters {
    fn take_from(parameters: &mut ParameterList) -> Result<Self, Problem> {
        let limit = parameters.take_text("limit")?.filter(|limit| !limit.is_empty());
        Ok(Self {
            limit: limit.as_deref().map(parse_page_limit).transpose()?,
            order: parameters.take_variant("order")?,
            cursor: parameters.take_text("cursor")?.filter(|cursor| !cursor.is_empty()),
        })
    }
}

fn parse_page_limit(value: &str) -> Result<u64, Problem> {
    match text::parse_decimal(value) {
        Some(limit @ 1..=MAX_PAGE_LIMIT) => Ok(limit),
        _ => Err(Problem::invalid(format!(
            "limit must be from 1 to {MAX_PAGE_LIMIT}, not {value:?}; /v1/export streams every match"
        ))),
    }
}

/// Get a page of the receipts that match every filter.
#[utoipa::path(
    get, path = "/v1/receipts", params(Filters, HeadRange, PageParameters),
    responses((status = 200, description = "A page", body = QueryPage)),
)]
pub async fn search_receipts(
    _: Reader,
    State(app): State<Arc<App>>,
    mut parameters: ParameterList,
) -> Result<Json<QueryPage>, Problem> {
    let page = PageParameters::take_from(&mut parameters)?;
    let range = HeadRange::take_from(&mut parameters)?;
    let filters = parameters.into_filters();
    let order = page.order.unwrap_or_default();
    let request = match &page.cursor {
        Some(cursor) => SearchRequest::from_cursor(cursor, &filters, order)?,
        None => SearchRequest::new(&app, &filters, range, order)?,
    };
    let limit = page.limit.unwrap_or(DEFAULT_PAGE_LIMIT);
    run_query(&app, move |app| read_page(app, &request, limit)).await.map(Json)
}

fn read_page(app: &App, request: &SearchRequest, limit: u64) -> Result<QueryPage, Problem> {
    let mut search = request.start_search(app)?;
    let mut receipts = Vec::new();
    let mut page_bytes = 0;
    // A full page has a cursor only if another match follows, so the search reads one match ahead.
    let next = loop {
        let positions = search.positions();
        let Some(hit) = search.next_hit()? else { break None };
        if receipts.len() as u64 == limit || page_bytes >= MAX_PAGE_BYTES {
            break Some(request.encode_cursor(&positions));
        }
        page_bytes += hit.matched_entry.body().len();
        receipts.push(build_logged_receipt(app, hit.id, &hit.placements)?);
    };
    Ok(QueryPage { receipts, next, coverage: request.build_coverage(app, search.scope()) })
}

/// Get the heads that a query would cover now, and how stale each is.
#[utoipa::path(
    get, path = "/v1/heads", params(Filters, HeadRange),
    responses((status = 200, description = "The heads", body = Coverage)),
)]
pub async fn get_heads(
    _: Reader,
    State(app): State<Arc<App>>,
    parameters: ParameterList,
) -> Result<Json<Coverage>, Problem> {
    let request = parse_search_request(&app, parameters)?;
    app.run_blocking(move |app| Ok(Json(request.build_coverage(app, &request.resolve_scope(app)?)))).await
}

/// The parameters that divide a count into groups.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct GroupingParameters {
    /// Group by a path, `@writer` or `@kind`. It cannot be combined with `bucket`.
    #[param(min_length = 1)]
    group_by: Option<String>,
    /// Group by the time logged: a width such as `1h`, or `auto`.
    #[param(pattern = "^(auto|[1-9][0-9]{0,9}([sSmhHdDwW]|min))$")]
    bucket: Option<String>,
}

impl GroupingParameters {
    fn take_from(parameters: &mut ParameterList) -> Result<Self, Problem> {
        Ok(Self { group_by: parameters.take_text("group_by")?, bucket: parameters.take_text("bucket")? })
    }

    fn to_grouping(&self) -> Result<Grouping, Problem> {
        match (self.group_by.as_deref(), self.bucket.as_deref()) {
            (None, None) => Ok(Grouping::Ungrouped),
            (Some("@writer"), None) => Ok(Grouping::Writer),
            (Some("@kind"), None) => Ok(Grouping::Kind),
            (Some(path), None) if !path.is_empty() => Ok(Grouping::Field(path.into())),
            (None, Some("auto")) => Ok(Grouping::Time(None)),
            (None, Some(width)) if let Some(width) = query::parse_duration(width).filter(|width| !width.is_zero()) => {
                Ok(Grouping::Time(Some(width.as_secs())))
            }
            _ => Err(Problem::invalid(
                "give either group_by (a path, @writer or @kind) or bucket (such as 15m, 1h, 1d or auto)",
            )),
        }
    }
}

/// Count the receipts that match, in total and by group.
#[utoipa::path(
    get, path = "/v1/counts", params(Filters, HeadRange, GroupingParameters),
    responses((status = 200, description = "The counts", body = CountResponse)),
)]
pub async fn count_receipts(
    _: Reader,
    State(app): State<Arc<App>>,
    mut parameters: ParameterList,
) -> Result<Json<CountResponse>, Problem> {
    let grouping = GroupingParameters::take_from(&mut parameters)?.to_grouping()?;
    let request = parse_search_request(&app, parameters)?;
    run_query(&app, move |app| {
        let scope = request.resolve_scope(app)?;
        let counts = scope.count_matches(request.query.clone(), &grouping)?;
        Ok(Json(CountResponse {
            count: counts.total,
            groups: counts.groups.into_iter().map(|(key, count)| CountGroup { key, count }).collect(),
            bucket_seconds: counts.bucket_seconds,
            coverage: request.build_coverage(app, &scope),
        }))
    })
    .await
}
