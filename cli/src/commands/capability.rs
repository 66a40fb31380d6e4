//! `mint` and `redeem`.

use std::{path::PathBuf, time::Duration};

use counterfoil_client::{MintOptions, RetryPolicy, blocking::Client};
use counterfoil_shard::DEFAULT_PURPOSE;
use counterfoil_verify::{
    Hash, VerifierKey,
    duration::parse_duration,
    shard::{Capability, Redemption},
};
use serde_json::json;

use crate::{
    args::{ShardArg, parse_name},
    error::{CliError, CliResult, ExitKind},
    files, output,
    requester::{create_shard_client, read_request_digest},
    settings::Settings,
};

/// Limits the extra delay that an unresponsive replica causes before the request itself is sent.
const POLICY_FETCH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct MintArgs {
    /// The JSON request that the capability will allow
    #[arg(long, value_name = "FILE")]
    request: PathBuf,
    #[command(flatten)]
    shard: ShardArg,
    /// The purpose in the signer's register
    #[arg(long, default_value = DEFAULT_PURPOSE, value_parser = parse_name)]
    purpose: String,
    /// How long it stays valid
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    ttl: Duration,
    /// Who can redeem it [default: your key]
    #[arg(long, value_name = "PUBLIC_KEY", value_parser = files::parse_public_key_arg)]
    holder: Option<VerifierKey>,
    /// Its destination, if the purpose requires one
    #[arg(long)]
    destination: Option<String>,
}

#[derive(clap::Args)]
pub struct RedeemArgs {
    #[arg(value_name = "CAPABILITY_FILE")]
    capability: PathBuf,
    /// The JSON request that is about to be executed
    #[arg(long, value_name = "FILE")]
    request: PathBuf,
    /// Send this attempt, or send it again to learn how it ended. A repeat has no second effect [default: a new one]
    #[arg(long, value_name = "ID", value_parser = parse_name)]
    attempt: Option<String>,
    /// Accept only a capability of this shard [default: the one that minted it]
    #[arg(long, value_parser = parse_name)]
    shard: Option<String>,
}

/// Runs `mint`.
pub fn mint_capability(settings: &Settings, args: MintArgs) -> CliResult {
    let options = MintOptions {
        request: read_request_digest(&args.request)?,
        shard: args.shard.shard,
        purpose: args.purpose,
        holder: args.holder,
        ttl_seconds: args.ttl.as_secs(),
        destination: args.destination,
    };
    let key = settings.load_request_key()?;
    let client = create_client_with_policy(settings)?;
    let result =
        if client.policy().is_some() { client.mint(&key, &options) } else { client.mint_unverified(&key, &options) };
    let capability = result.map_err(CliError::from_shard_request)?;
    warn_if_unpinned(settings, &client, "capability");
    let text = capability.to_string();
    if settings.json {
        let report = json!({"ok": true, "id": capability.id(), "grant": capability.grant(), "capability": text});
        return output::print_json(&report);
    }
    output::write_bytes(text)
}

/// Runs `redeem`.
pub fn redeem_capability(settings: &Settings, args: RedeemArgs) -> CliResult {
    let capability: Capability = files::parse_file(&args.capability)?;
    let request_digest = read_request_digest(&args.request)?;
    let key = settings.load_request_key()?;
    let client = create_client_with_policy(settings)?;
    let is_new_attempt = args.attempt.is_none();
    let attempt = args.attempt.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
    // The id is printed before the request, so that the outcome can be queried even if this process is killed.
    if is_new_attempt {
        settings.print_progress(format_args!("Attempt {attempt}"));
    }

    let redemption = Redemption::new(&key, capability.grant().clone(), request_digest, &attempt);
    let shard = args.shard.as_deref().unwrap_or(&redemption.grant.shard);
    let print_result = |id: Hash, proof: &str, is_repeat: bool| {
        warn_if_unpinned(settings, &client, "redemption");
        if settings.json {
            let report = json!({"ok": true, "id": id, "attempt": attempt, "repeat": is_repeat, "proof": proof});
            return output::print_json(&report);
        }
        output::print_note(if is_repeat { "This attempt had redeemed it already." } else { "Redeemed." });
        output::write_bytes(proof)
    };
    let convert_error = |error| convert_redemption_error(error, &attempt);
    if client.policy().is_some() {
        let redeemed = client.redeem_at(shard, &redemption).map_err(convert_error)?;
        return print_result(redeemed.id(), redeemed.proof(), redeemed.is_repeat());
    }
    let unverified = client.redeem_unverified(shard, &redemption).map_err(convert_error)?;
    print_result(unverified.id, &unverified.proof, unverified.is_repeat)
}

fn convert_redemption_error(error: counterfoil_client::Error, attempt: &str) -> CliError {
    let error = CliError::from_shard_request(error).with_detail_field("attempt", attempt);
    if error.exit_kind() == ExitKind::TryAgain {
        return error.with_advice(format_args!("To learn how this attempt ended, add --attempt {attempt}"));
    }
    error
}

/// Creates a client with `--policy`, or else with the replica's policy. The data directory's policy may be outdated.
///
/// The client has no policy if the replica's cannot be fetched, as with a token that lacks the read scope.
fn create_client_with_policy(settings: &Settings) -> CliResult<Client> {
    let client = create_shard_client(settings)?;
    if let Some(path) = &settings.policy {
        return Ok(client.with_policy(files::parse_file(path)?));
    }
    let policy_client = client.clone().with_timeout(POLICY_FETCH_TIMEOUT).with_retry_policy(RetryPolicy::NONE);
    match policy_client.get_replica_policy() {
        Ok(response) => Ok(client.with_policy(response.policy)),
        Err(_) => Ok(client),
    }
}

/// Says what was not checked about the proof of `subject`, unless it was verified under `--policy`.
fn warn_if_unpinned(settings: &Settings, client: &Client, subject: &str) {
    if settings.policy.is_some() {
        return;
    }
    let limitation = match client.policy() {
        Some(_) => "was checked only under the replica's own policy",
        None => "was NOT verified, because the replica's policy could not be fetched",
    };
    output::print_note(format_args!(
        "note: the {subject}'s proof {limitation}; give --policy FILE to check it under yours"
    ));
}
