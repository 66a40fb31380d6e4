//! The live tail, as server-sent events. Each event's id is a cursor, so a client resumes exactly after it.

use std::{
    convert::Infallible,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Sse, sse::Event},
};
use counterfoil_api::{AccessScope, SortOrder};
use counterfoil_log::search::Search;
use futures_util::{StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;
use utoipa::IntoParams;

use super::{
    export::encode_json_row,
    parameters::{Filters, HeadRange, Heads, ParameterList},
    search_request::{SearchRequest, run_query},
};
use crate::{
    app::App,
    auth::{self, Reader},
    problem::Problem,
};

const POLL_INTERVAL: Duration = Duration::from_millis(25);
const HEADS_EVENT_INTERVAL: Duration = Duration::from_secs(10);
/// The size at which a batch of events is sent, which releases its query permit.
const MAX_BATCH_BYTES: usize = 128 << 10;

/// The parameter that sets the start of a tail.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct TailParameters {
    /// Start after the heads of an earlier response, or at the beginning if it is empty. The default is to start now.
    since: Option<Heads>,
}

impl TailParameters {
    fn take_from(parameters: &mut ParameterList) -> Result<Self, Problem> {
        if parameters.take_text("as_of")?.is_some() {
            return Err(Problem::invalid("a tail has no end, so it takes `since` but not `as_of`"));
        }
        Ok(Self { since: parameters.take_heads("since")? })
    }
}

/// Stream matches as they arrive: `receipt` events, and every ten seconds a `heads` event with their coverage.
#[utoipa::path(
    get, path = "/v1/tail",
    params(
        Filters, TailParameters,
        ("Last-Event-ID" = Option<String>, Header, description = "Resume after this event, with the same filters"),
    ),
    responses((status = 200, description = "The events", content_type = "text/event-stream")),
)]
pub async fn tail_receipts(
    _: Reader,
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    parameters: ParameterList,
) -> Result<impl IntoResponse, Problem> {
    let request = parse_tail_request(&app, &headers, parameters)?;
    let permit =
        app.limits.tails.clone().try_acquire_owned().map_err(|_| Problem::overloaded("too many tails are open"))?;
    let start_tail = move |app: &App| {
        let search = request.start_search(app)?;
        Ok(Tail { request, search: Some(search), heads_sent_at: None, headers, _permit: permit })
    };
    let tail = app.run_blocking(start_tail).await?;
    let batches = stream::unfold(tail, move |tail| wait_for_events(app.clone(), tail));
    Ok(Sse::new(batches.flat_map(stream::iter).map(Ok::<_, Infallible>)))
}

fn parse_tail_request(app: &App, headers: &HeaderMap, mut parameters: ParameterList) -> Result<SearchRequest, Problem> {
    let TailParameters { since } = TailParameters::take_from(&mut parameters)?;
    let filters = parameters.into_filters();
    if let Some(last_event_id) = headers.get("last-event-id") {
        let cursor = String::from_utf8_lossy(last_event_id.as_bytes());
        return SearchRequest::from_cursor(&cursor, &filters, SortOrder::Oldest);
    }
    let mut request = SearchRequest::new(app, &filters, HeadRange::default(), SortOrder::Oldest)?;
    request.since = since.map_or_else(|| request.as_of.clone(), |heads| heads.0);
    Ok(request)
}

/// Waits for the next batch of events. Returns `None`, which ends the stream, at shutdown, once the token is revoked,
/// or after an error.
async fn wait_for_events(app: Arc<App>, mut tail: Tail) -> Option<(Vec<Event>, Tail)> {
    while tail.search.is_none() && !tail.is_heads_event_due() {
        app.draining.run_until_cancelled(tokio::time::sleep(POLL_INTERVAL)).await?;
        if app.store().current_heads() != tail.request.as_of {
            break;
        }
    }
    if app.draining.is_cancelled() {
        return None;
    }
    auth::authorize_request(&app, &tail.headers, AccessScope::Read).ok()?;
    let read_batch = move |app: &App| {
        let events = tail.read_events(app)?;
        Ok((events, tail))
    };
    run_query(&app, read_batch).await.ok()
}

/// An open tail.
struct Tail {
    request: SearchRequest,
    /// The search between the request's `since` and `as_of`, until it is exhausted.
    search: Option<Search>,
    heads_sent_at: Option<Instant>,
    /// The request's headers, whose token is checked again before each batch.
    headers: HeaderMap,
    _permit: OwnedSemaphorePermit,
}

impl Tail {
    fn is_heads_event_due(&self) -> bool {
        self.heads_sent_at.is_none_or(|sent_at| sent_at.elapsed() >= HEADS_EVENT_INTERVAL)
    }

    /// Starts a search over the entries that have arrived since the last one.
    fn start_next_search(&mut self, app: &App) -> Result<Search, Problem> {
        self.request.since = mem::replace(&mut self.request.as_of, app.store().current_heads());
        self.request.positions = None;
        self.request.start_search(app)
    }

    fn read_events(&mut self, app: &App) -> Result<Vec<Event>, Problem> {
        let mut search = match self.search.take() {
            Some(search) => search,
            None => self.start_next_search(app)?,
        };
        let mut events = Vec::new();
        let mut batch_bytes = 0;
        while let Some(hit) = search.next_hit()? {
            let row = encode_json_row(app, &hit)?;
            let cursor = self.request.encode_cursor(&search.positions());
            batch_bytes += row.len() + cursor.len();
            events.push(Event::default().event("receipt").id(cursor).data(row));
            if batch_bytes >= MAX_BATCH_BYTES {
                self.search = Some(search);
                return Ok(events);
            }
        }
        if self.is_heads_event_due() {
            let cursor = self.request.encode_cursor(&search.positions());
            let coverage = self.request.build_coverage(app, search.scope());
            events.push(Event::default().event("heads").id(cursor).json_data(coverage).map_err(Problem::invalid)?);
            self.heads_sent_at = Some(Instant::now());
        }
        Ok(events)
    }
}
