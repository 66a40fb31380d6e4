//! `case`: audit cases.

use counterfoil_api::{Case, CaseEdit, CaseStatus};
use counterfoil_client::blocking::Client;
use counterfoil_verify::Hash;
use serde_json::json;

use super::proof;
use crate::{
    args::parse_variant,
    error::{CliError, CliResult, ExitKind},
    output,
    settings::Settings,
};

const CASE_ID_LENGTH: usize = 16;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Open a case, and print its id
    Open {
        title: String,
        #[command(flatten)]
        edit: EditArgs,
    },
    /// Change a case, or add a note to it
    Edit {
        #[arg(value_parser = parse_case_id)]
        id: String,
        #[arg(long)]
        title: Option<String>,
        /// Unlink a receipt
        #[arg(long, value_name = "ID")]
        unlink: Vec<Hash>,
        #[command(flatten)]
        edit: EditArgs,
    },
    /// List the cases
    List,
    /// Show a case and its history
    Show {
        #[arg(value_parser = parse_case_id)]
        id: String,
    },
    /// Print the proof of one change, numbered as in `show`
    Proof {
        #[arg(value_parser = parse_case_id)]
        id: String,
        change: usize,
    },
}

#[derive(clap::Args)]
pub struct EditArgs {
    /// open, investigating or closed
    #[arg(long, value_parser = parse_status)]
    status: Option<CaseStatus>,
    /// The assignee; "" for nobody
    #[arg(long)]
    assignee: Option<String>,
    #[arg(long)]
    note: Option<String>,
    /// Link a receipt
    #[arg(long, value_name = "ID")]
    link: Vec<Hash>,
}

impl From<EditArgs> for CaseEdit {
    fn from(EditArgs { status, assignee, note, link }: EditArgs) -> Self {
        Self { status, assignee, note, link, ..Self::default() }
    }
}

fn parse_case_id(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() == CASE_ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid.then(|| text.to_lowercase()).ok_or("a case's id is 16 hex digits; `counterfoil case list` shows them")
}

fn parse_status(text: &str) -> Result<CaseStatus, &'static str> {
    parse_variant(text).ok_or("the statuses are open, investigating and closed")
}

pub fn run(settings: &Settings, command: Command) -> CliResult {
    let client = settings.create_client()?;
    match command {
        Command::Open { title, edit } => {
            let case = client.open_case(&CaseEdit { title: Some(title), ..edit.into() })?;
            if settings.json { output::print_json(&case) } else { output::print_line(case.id) }
        }
        Command::Edit { id, title, unlink, edit } => {
            print_case(settings, &client.edit_case(&id, &CaseEdit { title, unlink, ..edit.into() })?)
        }
        Command::List => {
            let list = client.list_cases()?;
            if settings.json {
                return output::print_json(&list);
            }
            output::print_table(["CASE", "STATUS", "ASSIGNEE", "TITLE"], list.cases.into_iter().map(format_case_row))
        }
        Command::Show { id } => print_case(settings, &client.get_case(&id)?),
        Command::Proof { id, change } => print_change_proof(settings, client, &id, change),
    }
}

fn format_case_row(case: Case) -> [String; 4] {
    [case.id, case.status.to_string(), case.assignee.unwrap_or_default(), case.title]
}

fn print_case(settings: &Settings, case: &Case) -> CliResult {
    if settings.json {
        return output::print_json(case);
    }
    output::print_line(format_args!("{}  {}", case.id, case.title))?;
    output::print_line(format_args!("{}, with {}", case.status, case.assignee.as_deref().unwrap_or("nobody")))?;
    for id in &case.receipts {
        output::print_line(format_args!("receipt {id}"))?;
    }
    output::print_line("")?;
    let rows = case.history.iter().enumerate().map(|(index, change)| {
        [(index + 1).to_string(), change.time.to_string(), change.writer.clone(), json!(change.edit).to_string()]
    });
    output::print_table(["CHANGE", "TIME", "BY", "WHAT"], rows)
}

/// Prints the proof of the change with `change_number`, which counts from 1.
fn print_change_proof(settings: &Settings, mut client: Client, case_id: &str, change_number: usize) -> CliResult {
    let history = client.get_case(case_id)?.history;
    let change = change_number.checked_sub(1).and_then(|index| history.get(index)).ok_or_else(|| {
        CliError::new(ExitKind::NotFound, format!("the case {case_id} has no change with the number {change_number}"))
    })?;
    if let Some(policy) = settings.load_policy_for_client(&client)? {
        client = client.with_policy(policy);
    }
    proof::print_proof(settings, None, client.get_entry_proof(&change.origin, change.index)?)
}
