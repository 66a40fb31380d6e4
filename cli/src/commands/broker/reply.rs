//! Printing a broker's replies, and mapping them to exit statuses.

use counterfoil_broker::protocol::Reply;
use counterfoil_verify::{broker::Status, text::escape_unprintable};
use serde_json::value::RawValue;

use crate::{
    error::{CliError, CliResult, ExitKind},
    output,
};

/// Insufficient privilege, a write in a read-only transaction, and a statement timeout.
const REFUSAL_SQLSTATES: [&str; 3] = ["42501", "25006", "57014"];
/// A serialization failure and a deadlock.
const RETRYABLE_SQLSTATES: [&str; 2] = ["40001", "40P01"];
/// A longer value is printed in full, but does not widen its column in the other rows.
const MAX_COLUMN_WIDTH: usize = 60;

/// Returns the error for an unsuccessful `reply`. Its JSON form has the reply's fields.
pub fn build_reply_error(reply: &Reply) -> CliError {
    let mut message = reply.format_summary();
    if let Some(digest) = reply.request {
        message += &format!("; request {digest}");
    }
    CliError::new(select_exit_kind(reply), message).with_details(serde_json::to_value(reply).unwrap_or_default())
}

fn select_exit_kind(reply: &Reply) -> ExitKind {
    let sqlstate = reply.sqlstate.as_deref().unwrap_or_default();
    match reply.status {
        Status::Failed if REFUSAL_SQLSTATES.contains(&sqlstate) => ExitKind::Refused,
        Status::Failed if RETRYABLE_SQLSTATES.contains(&sqlstate) => ExitKind::TryAgain,
        Status::Failed | Status::Invalid => ExitKind::Usage,
        Status::NotFound => ExitKind::NotFound,
        Status::Denied | Status::Rejected | Status::Expired | Status::Withdrawn | Status::Refused => ExitKind::Refused,
        _ => ExitKind::TryAgain,
    }
}

/// Prints a note if an intermediate `reply` says that the request needs approval.
pub fn print_progress(reply: &Reply) {
    if reply.status == Status::Waiting
        && let Some(digest) = reply.request
    {
        output::print_note(format_args!("Waiting for a person to approve request {digest}"));
    }
}

/// Prints the result set of `reply` as a table, if it has one.
pub fn print_result_set(reply: &Reply) -> CliResult {
    let (Some(columns), Some(rows)) = (&reply.columns, &reply.rows) else { return Ok(()) };
    let header = columns.iter().map(|column| escape_unprintable(&column.name).into_owned()).collect();
    let mut table = vec![header];
    for row in serde_json::from_str::<Vec<Vec<&RawValue>>>(rows.get())? {
        table.push(row.into_iter().map(format_cell).collect());
    }
    output::write_bytes(format_table(&table, columns.len()))
}

/// Formats a JSON string without its quotes, `null` as `NULL`, and any other value as JSON.
fn format_cell(value: &RawValue) -> String {
    let text = match value.get() {
        "null" => "NULL".into(),
        json => serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()),
    };
    escape_unprintable(&text).into_owned()
}

/// Pads cells up to [`MAX_COLUMN_WIDTH`]. `comfy-table` would wrap or truncate a longer one.
fn format_table(rows: &[Vec<String>], column_count: usize) -> String {
    let mut widths = vec![0; column_count];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().clamp(*width, MAX_COLUMN_WIDTH);
        }
    }
    let mut text = String::new();
    for row in rows {
        let line: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        text.push_str(line.trim_end());
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exit_status_depends_on_the_status_and_the_sqlstate() {
        let cases = [
            (Status::Failed, Some("42501"), ExitKind::Refused),
            (Status::Failed, Some("40001"), ExitKind::TryAgain),
            (Status::Failed, Some("42601"), ExitKind::Usage),
            (Status::Expired, None, ExitKind::Refused),
            (Status::Approved, None, ExitKind::TryAgain),
            (Status::Unknown, None, ExitKind::TryAgain),
        ];
        for (status, sqlstate, expected) in cases {
            let reply = Reply { status, sqlstate: sqlstate.map(Into::into), ..Reply::default() };
            assert_eq!(select_exit_kind(&reply), expected, "{status}");
        }
    }

    #[test]
    fn a_long_value_is_complete_and_widens_its_column_only_to_the_limit() {
        let long_value = "x".repeat(70);
        let rows = [vec!["a".into(), "b".into()], vec![long_value.clone(), "1".into()]];
        assert_eq!(format_table(&rows, 2), format!("{:60}  b\n{long_value}  1\n", "a"));
    }
}
