//! `proof`: fetches a receipt's proof and prints it.

use counterfoil_client::ProofResponse;
use counterfoil_verify::Hash;
use serde_json::json;

use crate::{
    error::{CliError, CliResult},
    output,
    settings::{Settings, warn_if_policy_weaker},
};

#[derive(clap::Args)]
pub struct Args {
    /// The receipt's id, as `append` printed it
    #[arg(value_parser = |id: &str| id.trim().parse::<Hash>())]
    id: Hash,
    /// Omit the content, for a proof that will be published and checked with `verify --receipt`
    #[arg(long)]
    no_body: bool,
}

pub fn run(settings: &Settings, args: &Args) -> CliResult {
    let mut client = settings.create_client()?;
    if let Some(policy) = settings.load_policy_for_client(&client)? {
        client = client.with_policy(policy);
    }
    let response = client.get_proof(args.id, !args.no_body)?;
    if let Some(policy) = client.policy() {
        warn_if_policy_weaker(&client, policy);
    }
    print_proof(settings, Some(args.id), response)
}

/// Prints a proof that passed its check or only lacks cosignatures. Returns the check's error, if there is one.
pub fn print_proof(settings: &Settings, id: Option<Hash>, response: ProofResponse) -> CliResult {
    let ProofResponse { proof, verdict } = response;
    let report = json!({"id": id, "proof": proof, "quorum": verdict.is_ok()});
    match verdict {
        Ok(_) if settings.json => output::print_json(&report),
        Ok(_) => output::write_bytes(proof.to_string()),
        Err(error) => {
            if error.is_transient() && !settings.json {
                output::write_bytes(proof.to_string())?;
            }
            Err(CliError::from(error).with_details(report))
        }
    }
}
