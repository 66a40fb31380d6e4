//! `token`: issuing, listing and revoking bearer tokens.

use counterfoil_api::{TokenRequest, TokenSummary};
use counterfoil_verify::token::AccessScope;
use itertools::Itertools;

use crate::{
    args::parse_variant,
    error::CliResult,
    output::{self, format_count},
    settings::Settings,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a new token. It is shown only once
    Create {
        /// The writer that its receipts will name
        name: String,
        /// Any of read, write and admin
        #[arg(long, value_delimiter = ',', default_value = "read,write", value_parser = parse_scope)]
        scope: Vec<AccessScope>,
    },
    /// List the tokens that have not been revoked
    List,
    /// Revoke every token with this name, or the one with this id
    Revoke { name: String },
}

fn parse_scope(text: &str) -> Result<AccessScope, &'static str> {
    parse_variant(text.trim()).ok_or("the scopes are read, write and admin")
}

pub fn run(settings: &Settings, command: Command) -> CliResult {
    let client = settings.create_client()?;
    match command {
        Command::Create { name, scope } => {
            let issued = client.create_token(&TokenRequest { name, scopes: scope })?;
            if settings.json { output::print_json(&issued) } else { output::print_line(issued.token) }
        }
        Command::List => {
            let tokens = client.list_tokens()?;
            if settings.json {
                return output::print_json(&tokens);
            }
            output::print_table(["NAME", "ID", "SCOPES", "ISSUED", "ON"], tokens.into_iter().map(format_token_row))
        }
        Command::Revoke { name } => {
            let response = client.revoke_tokens(&name)?;
            if settings.json {
                return output::print_json(&response);
            }
            output::print_line(format_args!("Revoked {}.", format_count(response.revoked, "token")))
        }
    }
}

fn format_token_row(token: TokenSummary) -> [String; 5] {
    [token.name, token.id, token.scopes.iter().join(","), token.issued.to_string(), token.replica]
}
