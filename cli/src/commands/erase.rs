//! `erase`: a dry run, and then the tombstones that erase what it showed.

use counterfoil_api::now;
use counterfoil_client::owner::{ErasureConfirmation, ErasureEvent, ErasureOutcome, ErasureRequest, ErasureSelection};
use serde_json::json;

use super::filters::Filters;
use crate::{
    error::CliResult,
    output::{self, format_count},
    proposal::{self, ProposalArgs, Proposer},
    settings::Settings,
};

#[derive(clap::Args)]
pub struct Args {
    /// The reason. It is kept permanently, so it must not repeat what is being erased
    #[arg(long, value_name = "TEXT")]
    reason: String,
    /// Erase what the dry run showed. This is the value that it printed
    #[arg(long, value_name = "HEADS")]
    confirm: Option<String>,
    /// Erase whatever matches now, with no dry run, as a retention job would
    #[arg(long, conflicts_with = "confirm")]
    yes: bool,
    #[command(flatten)]
    proposal: ProposalArgs,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    let request = build_request(args)?;
    let proposer = Proposer::open(settings, &args.proposal)?;
    let selection = proposer.session.select_erasure(request)?;
    if args.confirm.is_none() && !args.yes {
        return print_dry_run(settings, &proposer, &selection);
    }
    erase_selection(settings, &proposer, &selection)
}

fn build_request(args: &Args) -> CliResult<ErasureRequest> {
    let confirmation: Option<ErasureConfirmation> = args.confirm.as_deref().map(str::parse).transpose()?;
    let time = confirmation.as_ref().map_or_else(now, ErasureConfirmation::time);
    let request = ErasureRequest::new(args.filters.to_query(time)?, time, &args.reason)?;
    match confirmation {
        Some(confirmation) => Ok(request.confirm(confirmation)?),
        None => Ok(request),
    }
}

fn print_dry_run(settings: &Settings, proposer: &Proposer, selection: &ErasureSelection) -> CliResult {
    let preview = proposer.session.preview_erasure(selection)?;
    warn_about_partial_erasure(preview.partial_count);
    let receipt_count = selection.receipt_count;
    let confirmation = selection.confirmation.to_string();
    if settings.json {
        return output::print_json(
            &json!({"dry_run": true, "receipts": receipt_count, "sample": preview.sample, "confirm": confirmation}),
        );
    }
    let receipts = format_count(receipt_count, "receipt");
    output::print_line(format_args!("Dry run: this would erase {receipts}, on every replica and for good."))?;
    for logged in &preview.sample {
        let time = logged.placements.first().map(|placement| placement.time).unwrap_or_default();
        output::print_line(format_args!("  {:.16}  {time}  {:.100}", logged.id, logged.receipt.get()))?;
    }
    if receipt_count > 0 {
        output::print_line(format_args!("To go ahead, run it again with: --confirm {confirmation}"))?;
    }
    Ok(())
}

fn erase_selection(settings: &Settings, proposer: &Proposer, selection: &ErasureSelection) -> CliResult {
    let outcome = proposer.session.erase_selection(selection, &proposer.load_keys()?, |event| match event {
        ErasureEvent::TombstoneBuilt { partial_count } => warn_about_partial_erasure(partial_count),
        ErasureEvent::TombstoneCommitted(record) => proposal::print_committed(settings, record),
    })?;
    match outcome {
        ErasureOutcome::Erased { receipt_count, tombstones } if settings.json => {
            let reports: Vec<_> = tombstones.iter().map(|record| proposal::build_commit_report(record.id())).collect();
            output::print_json(&json!({"dry_run": false, "receipts": receipt_count, "records": reports}))
        }
        ErasureOutcome::Erased { receipt_count, .. } => {
            output::print_line(format_args!("Erased {}.", format_count(receipt_count, "receipt")))
        }
        ErasureOutcome::Pending { record, missing_count, has_more } => {
            let status = proposer.save_proposal(&record, missing_count)?;
            if has_more {
                output::print_note(
                    "More receipts match than one tombstone can name: run this again once it is committed.",
                );
            }
            settings.print_report(&status.into_report()?)
        }
    }
}

fn warn_about_partial_erasure(receipt_count: u64) {
    if receipt_count > 0 {
        let receipts = format_count(receipt_count, "receipt");
        output::print_note(format_args!(
            "warning: {receipts} will stay readable at a placement whose writer, kind or time does not match"
        ));
    }
}
