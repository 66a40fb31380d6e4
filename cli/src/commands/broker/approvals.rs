//! `approvals`: listing the requests that wait for approval, and signing a response to one.

use std::{io::IsTerminal, ops::RangeInclusive};

use counterfoil_broker::{Error, approval::ApprovalRequest};
use counterfoil_verify::broker::Status;
use serde_json::{Value, json};

use super::support::with_journal;
use crate::{
    error::{CliError, CliResult, ExitKind},
    output,
    settings::Settings,
};

const DIGEST_PREFIX_LENGTHS: RangeInclusive<usize> = 12..=64;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show, in full, each request that waits for approval
    List,
    /// Show a request, and sign your approval of it with --key
    Approve(ResponseArgs),
    /// Show a request, and sign your rejection of it with --key
    Reject(ResponseArgs),
}

#[derive(clap::Args)]
pub struct ResponseArgs {
    /// The request's digest, or its first 12 digits or more
    #[arg(value_parser = parse_digest_prefix)]
    request: String,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
}

pub fn run(settings: &Settings, command: Command) -> CliResult {
    match command {
        Command::List => list_requests(settings),
        Command::Approve(args) => sign_response(settings, &args, Status::Approve),
        Command::Reject(args) => sign_response(settings, &args, Status::Reject),
    }
}

fn parse_digest_prefix(argument: &str) -> Result<String, &'static str> {
    if !DIGEST_PREFIX_LENGTHS.contains(&argument.len()) || !argument.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err("a request's digest must be 12 to 64 hex digits");
    }
    Ok(argument.to_ascii_lowercase())
}

fn list_requests(settings: &Settings) -> CliResult {
    let requests = with_journal(settings, async |journal| Ok(ApprovalRequest::list_pending(journal).await?))?;
    if settings.json {
        let waiting: Vec<_> = requests.iter().map(describe_request).collect();
        return output::print_json(&json!({"waiting": waiting}));
    }
    for ApprovalRequest { digest, prompt, evaluation_record, .. } in &requests {
        let expires = evaluation_record.expires.unwrap_or_default();
        // A prompt is printable ASCII, so it needs no escaping.
        output::write_bytes(format!("{prompt}Until {expires}: counterfoil approvals approve {digest:.12}\n\n"))?;
    }
    output::print_note(format_args!("{} waiting", output::format_count(requests.len(), "request")));
    Ok(())
}

fn describe_request(request: &ApprovalRequest) -> Value {
    let record = &request.evaluation_record;
    json!({"request": request.digest, "agent": record.agent, "expires": record.expires, "shown": request.prompt})
}

/// Shows the request, asks for confirmation, and logs the signed `response`.
fn sign_response(settings: &Settings, args: &ResponseArgs, response: Status) -> CliResult {
    let key = settings.load_key()?.ok_or_else(|| CliError::usage("give an approver's key with --key FILE"))?;
    with_journal(settings, async |journal| {
        let request = ApprovalRequest::find_pending(journal, &args.request).await?;
        // Signing first reports an unlisted key before the prompt. The signature is sent only after confirmation.
        let record = request.sign_response(&key, response)?;
        // On standard error, like the confirmation, so that it is visible when standard output is redirected.
        for line in request.prompt.lines() {
            output::print_note(line);
        }
        if !args.yes {
            confirm_response(response)?;
        }
        let receipt_id = journal.append_record(&record).await.map_err(Error::from)?;
        let digest = request.digest;
        if settings.json {
            return output::print_json(&json!({"request": digest, "answer": response, "receipt": receipt_id}));
        }
        output::print_line(format_args!("Signed: {response}. To see the outcome: counterfoil broker trail {digest}"))
    })
}

fn confirm_response(response: Status) -> CliResult {
    if !std::io::stdin().is_terminal() {
        return Err(CliError::usage("standard input is not a terminal, so it cannot confirm; pass --yes"));
    }
    let confirmation = dialoguer::Confirm::new().with_prompt(format!("Sign \"{response}\" over this text?"));
    let is_confirmed = confirmation.default(false).wait_for_newline(true).interact().map_err(CliError::usage)?;
    if !is_confirmed {
        return Err(CliError::new(ExitKind::Refused, "the response was not confirmed; nothing was signed"));
    }
    Ok(())
}
