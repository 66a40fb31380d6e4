//! Streaming every match of a query: as JSON Lines, as CSV, or as a bundle of proofs.

mod bundle;
mod csv_rows;
mod json_rows;

use std::sync::Arc;

use axum::{
    extract::State,
    http::{HeaderName, header},
    response::{IntoResponse, Response},
};
use counterfoil_api::{ExportFormat, SortOrder};
use counterfoil_log::search::Search;
use counterfoil_verify::{SignedCheckpoint, bundle::BundleTrailer};
use utoipa::IntoParams;

pub use self::json_rows::encode_json_row;
use super::{
    parameters::{Filters, HeadRange, ParameterList},
    search_request::SearchRequest,
};
use crate::{
    app::App,
    auth::Reader,
    feed_state::get_stale_seconds,
    media_type,
    permits::acquire_query_permit,
    problem::Problem,
    response::{stream_body, write_json_line},
};

const AS_OF_HEADER: HeaderName = HeaderName::from_static("counterfoil-as-of");
const STALE_SECONDS_HEADER: HeaderName = HeaderName::from_static("counterfoil-stale-seconds");
const MAX_COLUMN_COUNT: usize = 64;

/// The parameters that set the format of an export.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct ExportParameters {
    /// `jsonl` (the default), `csv`, or `bundle` for evidence that verifies offline.
    format: Option<ExportFormat>,
    /// For CSV: up to 64 paths, joined by commas, to export instead of the whole receipt.
    columns: Option<String>,
    /// `oldest` first (the default) or `newest`.
    order: Option<SortOrder>,
}

impl ExportParameters {
    fn take_from(parameters: &mut ParameterList) -> Result<Self, Problem> {
        Ok(Self {
            format: parameters.take_variant("format")?,
            order: parameters.take_variant("order")?,
            columns: parameters.take_text("columns")?,
        })
    }

    fn parse_columns(&self) -> Result<Vec<String>, Problem> {
        let Some(column_list) = &self.columns else { return Ok(Vec::new()) };
        if self.format != Some(ExportFormat::Csv) {
            return Err(Problem::invalid("columns can be given only with format=csv"));
        }
        let columns: Vec<String> = column_list.split(',').map(|path| path.trim().into()).collect();
        if columns.len() > MAX_COLUMN_COUNT {
            let detail = format!("columns has {} paths, and the limit is {MAX_COLUMN_COUNT}", columns.len());
            return Err(Problem::invalid(detail));
        }
        Ok(columns)
    }
}

/// Stream every match. `Counterfoil-As-Of` names the heads, and `Counterfoil-Stale-Seconds` gives the age of each.
#[utoipa::path(
    get, path = "/v1/export", params(Filters, HeadRange, ExportParameters),
    responses((
        status = 200, description = "The matches. With `jsonl`, each line is a `MatchedReceipt`",
        content((String = "application/x-ndjson"), (String = "text/csv")),
    )),
)]
pub async fn export_receipts(
    _: Reader,
    State(app): State<Arc<App>>,
    mut parameters: ParameterList,
) -> Result<Response, Problem> {
    let options = ExportParameters::take_from(&mut parameters)?;
    let format = options.format.unwrap_or_default();
    let columns = options.parse_columns()?;
    let range = HeadRange::take_from(&mut parameters)?;
    if format == ExportFormat::Bundle && (range.as_of.is_some() || range.since.is_some()) {
        return Err(Problem::invalid(
            "a bundle covers everything up to the cosigned heads, so it takes neither as_of nor since",
        ));
    }
    let mut request = SearchRequest::new(&app, &parameters.into_filters(), range, options.order.unwrap_or_default())?;
    let permit = acquire_query_permit(&app.limits.exports).await?;
    let mut checkpoints = Vec::new();
    if format == ExportFormat::Bundle {
        checkpoints = bundle::collect_provable_checkpoints(&app).await?;
        request.as_of = checkpoints.iter().map(bundle::to_head_ref).collect();
    }

    let as_of = request.as_of.to_string();
    let start_export = move |app: &App| {
        let export = Export::start(app, &request, format, columns, checkpoints)?;
        let stale_seconds = format_stale_seconds(app, &export.search);
        Ok((export, stale_seconds))
    };
    let (mut export, stale_seconds) = app.run_blocking(start_export).await?;
    let content_type = if format == ExportFormat::Csv { media_type::CSV } else { media_type::JSON_LINES };
    let headers = [
        (header::CONTENT_TYPE, content_type.into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"receipts.{format}\"")),
        (AS_OF_HEADER, as_of),
        (STALE_SECONDS_HEADER, stale_seconds),
    ];
    let body = stream_body(permit, move |output| export.write_next_row(&app, output));
    Ok((headers, body).into_response())
}

/// Formats the staleness of each head that `search` covers, separated by commas.
fn format_stale_seconds(app: &App, search: &Search) -> String {
    let heads = search.scope().heads.iter();
    let ages: Vec<_> = heads
        .map(|(feed, head)| get_stale_seconds(app, feed, head).map_or("unknown".into(), |seconds| seconds.to_string()))
        .collect();
    ages.join(", ")
}

/// An export in progress.
struct Export {
    search: Search,
    format: ExportFormat,
    /// For CSV, the paths to export. If it is empty, the whole receipt is one column.
    columns: Vec<String>,
    /// The header line of a CSV file or a bundle, until it is written.
    pending_header: Vec<u8>,
    row_count: u64,
}

impl Export {
    /// Starts the search and encodes the header line. Only a bundle uses `checkpoints`.
    fn start(
        app: &App,
        request: &SearchRequest,
        format: ExportFormat,
        columns: Vec<String>,
        checkpoints: Vec<SignedCheckpoint>,
    ) -> Result<Self, Problem> {
        let search = request.start_search(app)?;
        let mut pending_header = Vec::new();
        match format {
            ExportFormat::JsonLines => {}
            ExportFormat::Csv => csv_rows::write_header(&mut pending_header, &columns)?,
            ExportFormat::Bundle => {
                let header = bundle::build_header(app, &request.query, request.evaluated_at, &search, checkpoints)?;
                write_json_line(&mut pending_header, &header)?;
            }
        }
        Ok(Self { search, format, columns, pending_header, row_count: 0 })
    }

    /// Appends the next match to `output`. Returns false, after a bundle's trailer, if there is none.
    fn write_next_row(&mut self, app: &App, output: &mut Vec<u8>) -> Result<bool, Problem> {
        output.append(&mut self.pending_header);
        let Some(hit) = self.search.next_hit()? else {
            if self.format == ExportFormat::Bundle {
                write_json_line(output, &BundleTrailer { receipts: self.row_count })?;
            }
            return Ok(false);
        };
        match self.format {
            ExportFormat::JsonLines => {
                output.extend_from_slice(encode_json_row(app, &hit)?.as_bytes());
                output.push(b'\n');
            }
            ExportFormat::Csv => csv_rows::write_row(output, &hit, &self.columns)?,
            ExportFormat::Bundle => write_json_line(output, &bundle::build_match(&self.search, &hit)?)?,
        }
        self.row_count += 1;
        Ok(true)
    }
}
