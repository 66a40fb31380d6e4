//! `broker trail`: printing the receipts and the status of one request.

use counterfoil_broker::{
    record::{LoggedRecord, Record},
    trail::RequestTrail,
};
use counterfoil_verify::{
    Hash, VerifierKey,
    broker::{Status, Step},
};
use serde_json::json;

use super::support::with_journal;
use crate::{error::CliResult, output, settings::Settings};

/// Prints the trail for `id`, which is a request's digest or the id of one of its receipts.
pub fn print_trail(settings: &Settings, id: Hash) -> CliResult {
    let trail = with_journal(settings, async |journal| Ok(RequestTrail::load(journal, id).await?))?;
    if settings.json {
        return output::print_json(
            &json!({"request": trail.digest, "status": trail.status, "receipts": trail.records}),
        );
    }
    for prompt in trail.iter_approvals().filter_map(|approval| approval.record.prompt.as_ref()) {
        prompt.lines().try_for_each(output::print_line)?;
        output::print_line("")?;
    }
    output::print_table(["TIME", "RECEIPT", "WRITER", "STEP", "SAYS"], trail.records.iter().map(format_row))?;
    output::print_line(format_status(trail.status))
}

/// Formats a record's outcome and details, separated by commas.
pub fn summarize_record(record: &Record) -> String {
    // An `approval` record already names the approver in its reason.
    let approver = record.approver.as_ref().filter(|_| record.step == Step::ApproverResponse);
    let parts = [
        record.outcome.map(|outcome| outcome.to_string()),
        approver.map(VerifierKey::label),
        record.reason.clone(),
        record.sink.map(|sink| sink.to_string()),
        record.login.as_ref().map(|login| format!("as {login}")),
        record.row_count.map(|row_count| output::format_count(row_count, "row")),
        record.sqlstate.as_ref().map(|sqlstate| format!("SQLSTATE {sqlstate}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn format_row(LoggedRecord { id, writer, record }: &LoggedRecord) -> [String; 5] {
    [record.time.to_string(), format!("{id:.12}"), writer.clone(), record.step.to_string(), summarize_record(record)]
}

fn format_status(status: Status) -> String {
    match status {
        _ if status.is_executed() => format!("Carried out: {status}."),
        Status::Dispatched | Status::Unknown => "Dispatched, but whether it took effect is not known.".into(),
        Status::Failed => "Tried, and failed.".into(),
        Status::Waiting | Status::Allowed | Status::Approved => format!("Not carried out so far: only {status}."),
        _ => format!("Not carried out: {status}."),
    }
}
