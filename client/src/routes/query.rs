//! Queries: pages, counts, heads, placements and exports.

use counterfoil_api::{CountResponse, Coverage, LoggedReceipt, PlacementSelection, QueryPage, now};
use counterfoil_verify::{bundle::BundleHeader, query::Query};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};

use crate::{Client, Error, Result, ResultStream, transport::Request};

/// A query's filters, and the range and order of its results.
#[derive(Debug, Clone, Default)]
pub struct QueryOptions {
    /// The filters, all of which must match. The default matches every receipt and decision.
    pub query: Query,
    /// Evaluate at the heads of an earlier response: its [`Coverage::as_of`].
    pub as_of: Option<String>,
    /// Include only what was logged after the heads of an earlier response.
    pub since: Option<String>,
    /// For pages and exports: return the newest receipts first.
    pub newest_first: bool,
    /// For pages: the most receipts in one, from 1 to 10,000. The replica's default is 100.
    pub page_size: Option<u64>,
}

impl QueryOptions {
    /// Everything that matches `query` at the current heads, oldest first.
    pub fn new(query: Query) -> Self {
        Self { query, ..Self::default() }
    }

    pub(crate) fn to_request(&self, path: &str) -> Request {
        Request::get(path)
            .with_parameters(self.query.to_parameters())
            .with_optional_parameter("as_of", self.as_of.as_ref())
            .with_optional_parameter("since", self.since.as_ref())
    }

    fn to_ordered_request(&self, path: &str) -> Request {
        self.to_request(path).with_optional_parameter("order", self.newest_first.then_some("newest"))
    }
}

/// How a count is divided into groups.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Grouping {
    /// The total only.
    #[default]
    None,
    /// By the value at a path, or by `@writer` or `@kind`.
    Field(String),
    /// By the time logged, in buckets of a width such as `15m` or `1d`, or `auto`.
    Time(String),
}

/// The format of an export's lines.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ExportFormat {
    /// One JSON object for each receipt: a [`LoggedReceipt`], with the `origin` and `index` at which it matched.
    #[default]
    JsonLines,
    /// A header row, then one row for each receipt.
    Csv {
        /// The paths to show in place of the whole receipt, if any.
        columns: Vec<String>,
    },
}

impl Client {
    /// Returns one page of matches. `cursor` is the previous page's `next`, or `None` for the first page.
    pub async fn get_page(&self, options: &QueryOptions, cursor: Option<&str>) -> Result<QueryPage> {
        let request = options
            .to_ordered_request("/v1/receipts")
            .with_optional_parameter("limit", options.page_size)
            .with_optional_parameter("cursor", cursor);
        self.transport.fetch_json(request).await
    }

    /// Streams every page of matches. All pages cover the heads of the first, even after a failover.
    pub fn query_pages(&self, options: &QueryOptions) -> ResultStream<QueryPage> {
        let first = PageRequest { client: self.clone(), options: options.clone(), cursor: None };
        let fetch_next = async |request: Option<PageRequest>| {
            let Some(request) = request else { return Ok(None) };
            let page = request.client.get_page(&request.options, request.cursor.as_deref()).await?;
            let next = page.next.clone().map(|cursor| PageRequest { cursor: Some(cursor), ..request });
            Ok(Some((page, next)))
        };
        stream::try_unfold(Some(first), fetch_next).boxed()
    }

    /// Streams every match, fetching each page when it is needed.
    pub fn query_receipts(&self, options: &QueryOptions) -> ResultStream<LoggedReceipt> {
        let pages = self.query_pages(options);
        pages.map_ok(|page| stream::iter(page.receipts).map(Ok)).try_flatten().boxed()
    }

    /// Counts the matches, in total and by group.
    pub async fn count_receipts(&self, options: &QueryOptions, grouping: &Grouping) -> Result<CountResponse> {
        let request = options.to_request("/v1/counts");
        let request = match grouping {
            Grouping::None => request,
            Grouping::Field(path) => request.with_parameter("group_by", path),
            Grouping::Time(width) => request.with_parameter("bucket", width),
        };
        self.transport.fetch_json(request).await
    }

    /// Returns the heads that a query would cover, and how stale each is.
    pub async fn get_heads(&self, options: &QueryOptions) -> Result<Coverage> {
        self.transport.fetch_json(options.to_request("/v1/heads")).await
    }

    /// Returns the matching placements, in the form that a tombstone names them. It erases nothing.
    pub async fn select_placements(&self, options: &QueryOptions) -> Result<PlacementSelection> {
        self.transport.fetch_json(options.to_request("/v1/placements")).await
    }

    /// Streams every match from one response, as lines without their newlines. This is faster than pages.
    ///
    /// If the response is interrupted, the stream ends with an error, never with a silently short result.
    pub fn export_receipts(&self, options: &QueryOptions, format: &ExportFormat) -> ResultStream<String> {
        let mut request = options.to_ordered_request("/v1/export");
        if let ExportFormat::Csv { columns } = format {
            let columns = (!columns.is_empty()).then(|| columns.join(","));
            request = request.with_parameter("format", "csv").with_optional_parameter("columns", columns);
        }
        let transport = self.transport.clone();
        async move { Ok(transport.open_lines(request).await?.into_stream()) }.try_flatten_stream().boxed()
    }

    /// Streams the lines of an evidence bundle: a header, each match with its proof, and a trailer.
    ///
    /// The header carries the caller's query and the time of the request, whatever the replica echoes. The proofs are
    /// not verified: pass the lines to [`counterfoil_verify::bundle`]. A bundle takes neither `as_of` nor `since`.
    pub fn export_bundle(&self, options: &QueryOptions) -> ResultStream<String> {
        let request = options.to_ordered_request("/v1/export").with_parameter("format", "bundle");
        let transport = self.transport.clone();
        let query = options.query.clone();
        let open_bundle = async move {
            let requested_at = now();
            let mut reader = transport.open_lines(request).await?;
            let first_line = reader.read_line().await?.unwrap_or_default();
            let header = serde_json::from_str::<BundleHeader>(&first_line)
                .and_then(|header| serde_json::to_string(&BundleHeader { at: requested_at, query, ..header }))
                .map_err(|error| Error::from_response(reader.url(), error))?;
            Ok(stream::iter([Ok(header)]).chain(reader.into_stream()))
        };
        open_bundle.try_flatten_stream().boxed()
    }
}

/// The state of [`Client::query_pages`] between pages.
struct PageRequest {
    client: Client,
    options: QueryOptions,
    cursor: Option<String>,
}
