//! `sql`: an agent's statements, tickets and status queries. It needs only a broker's socket.

use std::path::{Path, PathBuf};

use counterfoil_broker::{
    connection::call_broker,
    protocol::{Call, Reply, ScopeInfo, SqlCall},
    ticket::Ticket,
};
use counterfoil_verify::Hash;
use serde_json::value::to_raw_value;

use super::{
    agent::{SocketArgs, Target},
    reply::{build_reply_error, print_progress, print_result_set},
    support::block_on,
};
use crate::{
    error::{CliError, CliResult, Context},
    files, output,
    settings::Settings,
};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct SqlArgs {
    #[command(flatten)]
    broker: SocketArgs,
    /// The scope to run the statement in
    #[arg(value_name = "DATABASE/SCOPE", required_unless_present = "other_call", requires = "statement")]
    target: Option<Target>,
    /// One statement, or - to read it from standard input
    statement: Option<String>,
    /// The values of $1, $2 and so on
    values: Vec<String>,
    /// The values as a JSON array instead, which can hold null, arrays and objects
    #[arg(long, value_name = "JSON", conflicts_with = "values")]
    params: Option<String>,
    /// The values' types, such as numeric,text[] [default: PostgreSQL infers them]
    #[arg(long, value_delimiter = ',')]
    types: Vec<String>,
    /// The reason for the request, which an approver sees
    #[arg(long)]
    reason: Option<String>,
    /// Do not run it yet. Print a ticket, which any of the brokers will run once
    #[arg(long)]
    hold: bool,
    /// Run a ticket
    #[arg(long, value_name = "FILE", group = "other_call", conflicts_with = "target")]
    ticket: Option<PathBuf>,
    /// Show the status of an earlier request
    #[arg(long, value_name = "DIGEST", group = "other_call", conflicts_with = "target")]
    status: Option<Hash>,
    /// List the scopes that this agent may ask for
    #[arg(long, group = "other_call", conflicts_with = "target")]
    scopes: bool,
}

pub fn run(settings: &Settings, args: SqlArgs) -> CliResult {
    let socket_path = args.broker.socket.clone();
    let call = args.into_call()?;
    let reply = block_on(call_broker(&socket_path, &call, print_progress))?;
    if !reply.is_success() {
        return Err(build_reply_error(&reply));
    }
    if settings.json {
        return output::print_json(&reply);
    }
    match reply.scopes {
        Some(scopes) => print_scopes(scopes),
        None => print_reply(&reply),
    }
}

impl SqlArgs {
    fn into_call(self) -> CliResult<Call> {
        if let Some(path) = &self.ticket {
            return Ok(Call::Ticket(read_ticket(path)?));
        }
        let (Some(Target { database, scope }), Some(statement)) = (self.target, self.statement) else {
            return Ok(self.status.map_or(Call::Scopes {}, Call::Status));
        };
        let statement = if statement == "-" { files::read_text(Path::new("-"))? } else { statement };
        let params = match &self.params {
            Some(json) => serde_json::from_str(json).context("--params must be a JSON array")?,
            None => self.values.iter().map(to_raw_value).collect::<Result<_, _>>()?,
        };
        let Self { types, reason, hold, .. } = self;
        Ok(Call::Sql(SqlCall { database, scope, statement, params, types, reason, hold }))
    }
}

fn read_ticket(path: &Path) -> CliResult<Ticket> {
    serde_json::from_str(&files::read_text(path)?)
        .map_err(|error| CliError::from(error).context(format!("{} is not a ticket from `sql --hold`", path.display())))
}

fn print_scopes(scopes: Vec<ScopeInfo>) -> CliResult {
    let rows = scopes.into_iter().map(|ScopeInfo { database, scope, writes, description }| {
        [format!("{database}/{scope}"), if writes { "yes" } else { "no" }.into(), description]
    });
    output::print_table(["SCOPE", "WRITES", "DESCRIPTION"], rows)
}

/// Prints the ticket or the result set to standard output, and a summary to standard error.
fn print_reply(reply: &Reply) -> CliResult {
    if let Some(ticket) = &reply.ticket {
        output::print_json(ticket)?;
    }
    print_result_set(reply)?;
    let mut summary = reply.format_summary();
    if let Some(row_count) = reply.row_count {
        summary += &format!(", {}", output::format_count(row_count, "row"));
    }
    output::print_note(format_args!("{summary}; request {}", reply.request.unwrap_or_default()));
    Ok(())
}
