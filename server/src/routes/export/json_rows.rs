//! The JSON line of a match, which exports and tails share.

use counterfoil_api::{LoggedReceipt, MatchedReceipt};
use counterfoil_log::search::Hit;

use crate::{app::App, problem::Problem, routes::receipts::build_logged_receipt};

/// Encodes `hit` as a [`MatchedReceipt`] on one line, without a newline.
pub fn encode_json_row(app: &App, hit: &Hit) -> Result<String, Problem> {
    let LoggedReceipt { id, receipt, placements } = build_logged_receipt(app, hit.id, &hit.placements)?;
    let origin = hit.matched_entry.feed.origin().as_ref().into();
    let row = MatchedReceipt { origin, index: hit.matched_entry.index, id, receipt, placements };
    let json = serde_json::to_string(&row).map_err(Problem::invalid)?;
    if memchr::memchr2(b'\n', b'\r', json.as_bytes()).is_none() {
        return Ok(json);
    }
    // JSON strings cannot contain raw line breaks, so these are insignificant whitespace in the receipt.
    Ok(json.split(['\n', '\r']).map(str::trim_ascii).collect())
}
