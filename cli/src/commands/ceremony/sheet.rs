//! `ceremony sheet`: the checklist, as plain text that fits one A4 or Letter page of 80 columns and 60 lines.

use std::path::PathBuf;

use counterfoil_client::owner::CeremonyRecord;
use counterfoil_shard::ceremony::CEREMONY_STEPS;
use counterfoil_verify::{record::Record, shard::Epoch, text::escape_unprintable};
use itertools::Itertools;
use serde_json::json;

use super::{record_file::read_ceremony_record, terminal::PROPOSAL_STEP_COUNT};
use crate::{
    args::ShardArg,
    error::{CliError, CliResult, ExitKind},
    output,
    settings::Settings,
};

const PAGE_WIDTH: usize = 80;
const INITIALS_BLANK: &str = "____ ____";
/// The width of a line before its initials.
const CHECKBOX_WIDTH: usize = PAGE_WIDTH - INITIALS_BLANK.len();
const SIGNATURE_BLANK_WIDTH: usize = 27;
/// The number of steps whose evidence is in the record. That of the others is in the post-check's report.
const RECORD_STEP_COUNT: usize = 4;
/// The number of initial steps that a forced ceremony cannot complete.
const FORCED_SKIPPED_STEP_COUNT: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// Fill it in as far as this record goes. Needs no network [default: a blank sheet]
    file: Option<PathBuf>,
    /// Fill it in from the ceremony that began this epoch
    #[arg(long, conflicts_with_all = ["file", "last"])]
    epoch: Option<u64>,
    /// Fill it in from the shard's last ceremony
    #[arg(long, conflicts_with = "file")]
    last: bool,
    #[command(flatten)]
    shard: ShardArg,
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    let sheet = match &args.file {
        Some(path) => format_sheet(Some(read_ceremony_record(path, None)?.as_record()), &[]),
        None if args.last || args.epoch.is_some() => fetch_sheet(settings, &args.shard.shard, args.epoch)?,
        None => format_sheet(None, &[]),
    };
    if settings.json { output::print_json(&json!({"sheet": sheet})) } else { output::write_bytes(sheet) }
}

/// Formats the sheet of the ceremony that began `epoch`, or of the last one.
fn fetch_sheet(settings: &Settings, shard: &str, epoch: Option<u64>) -> CliResult<String> {
    let detail = settings.create_client()?.get_shard(shard)?;
    let mut ceremonies = detail.records.into_iter().flat_map(CeremonyRecord::from_record);
    let Some(ceremony) = ceremonies.rfind(|ceremony| epoch.is_none_or(|epoch| epoch == ceremony.epoch().epoch.0))
    else {
        let message = format!("the shard {shard} has no such ceremony; `counterfoil shard show` lists the epochs");
        return Err(CliError::new(ExitKind::NotFound, message));
    };
    let record = ceremony.as_record();
    let report = detail.sheets.iter().find(|report| report.record == record.id());
    Ok(format_sheet(Some(record), report.map_or(&[], |report| &report.evidence)))
}

/// Formats a sheet that is filled in from `record` and the post-check's `report_evidence`, as far as they go.
fn format_sheet(record: Option<&Record>, report_evidence: &[String]) -> String {
    let epoch = record.and_then(Record::epoch);
    let is_forced = epoch.is_some_and(|epoch| epoch.forced);
    let mut page = Page::default();
    page.add_line(format!("COUNTERFOIL RE-ISSUE CEREMONY{}", if is_forced { ": FORCED" } else { "" }));
    page.add_line("Both initial each box. If one cannot be checked, STOP, and do not bump.");
    page.add_line("");
    let shard_and_time = epoch.zip(record).map(|(epoch, record)| format!("{}, on {}", epoch.shard, record.time()));
    page.add_field("Shard:   ", shard_and_time);
    page.add_field("Reason:  ", epoch.map(|epoch| epoch.reason.clone()));
    page.add_field("Record:  ", record.map(|record| record.id().to_string()));
    page.add_line("");

    page.add_line(format!("{:CHECKBOX_WIDTH$}Initials", "BEFORE YOU BEGIN"));
    let has_both_signatures = record.is_some_and(|record| record.note().signatures.len() >= 2);
    page.add_checkbox(has_both_signatures, "Two distinct owners are present, and the reason is one sentence.");
    page.add_checkbox(epoch.is_some() && !is_forced, "The current epoch, token and date have been read aloud.");
    if is_forced {
        page.add_paragraph(
            "    NOT CHECKED: ",
            "that the outbox is quiesced, that every batch has a verdict, \
             and that the values read back are the latest.",
        );
    }
    page.add_line("");
    add_steps(&mut page, epoch, report_evidence);
    page.add_line("");

    page.add_field("Tied records overruled: ", epoch.map(format_overruled_records));
    page.add_paragraph(
        "",
        "If two ceremonies ran, stop both. The higher epoch wins, then the higher token. \
         A tie takes a further ceremony, with one coordinator.",
    );
    page.add_line("");
    page.add_line(format!("Coordinator: {0}   Witness: {0}", "_".repeat(SIGNATURE_BLANK_WIDTH)));
    page.lines.join("\n") + "\n"
}

fn add_steps(page: &mut Page, epoch: Option<&Epoch>, report_evidence: &[String]) {
    let is_forced = epoch.is_some_and(|epoch| epoch.forced);
    let record_evidence = epoch.into_iter().flat_map(|epoch| epoch.evidence.iter().take(RECORD_STEP_COUNT));
    let evidence: Vec<_> = record_evidence.chain(report_evidence).collect();
    for (index, (name, action)) in CEREMONY_STEPS.iter().enumerate() {
        // A record that has not been committed has the values for step 4, but has not bumped the epoch.
        let has_run = index < evidence.len() && (index < PROPOSAL_STEP_COUNT || !report_evidence.is_empty());
        let was_skipped = is_forced && index < FORCED_SKIPPED_STEP_COUNT;
        page.add_checkbox(has_run && !was_skipped, &format!("{}. {}", index + 1, name.to_uppercase()));
        page.add_paragraph("    ", action);
        page.add_field("    > ", evidence.get(index).map(ToString::to_string));
    }
}

fn format_overruled_records(epoch: &Epoch) -> String {
    if epoch.overrules.is_empty() {
        return "none".into();
    }
    epoch.overrules.iter().map(|id| format!("{id:.16}")).join(", ")
}

#[derive(Default)]
struct Page {
    lines: Vec<String>,
}

impl Page {
    fn add_line(&mut self, text: impl Into<String>) {
        self.lines.push(text.into());
    }

    /// Adds `text` after `prefix`, wrapped to the page with a hanging indent.
    fn add_paragraph(&mut self, prefix: &str, text: &str) {
        let indent = " ".repeat(prefix.chars().count());
        let options = textwrap::Options::new(PAGE_WIDTH).initial_indent(prefix).subsequent_indent(&indent);
        self.lines.extend(textwrap::wrap(&escape_unprintable(text), options).into_iter().map(String::from));
    }

    /// Adds `value` after `label`, or a blank to write it in.
    fn add_field(&mut self, label: &str, value: Option<String>) {
        self.add_paragraph(label, &value.unwrap_or_else(|| "_".repeat(PAGE_WIDTH - label.len())));
    }

    fn add_checkbox(&mut self, is_checked: bool, label: &str) {
        let checkbox = format!("[{}] {label}", if is_checked { 'x' } else { ' ' });
        self.add_line(format!("{checkbox:CHECKBOX_WIDTH$}{INITIALS_BLANK}"));
    }
}
