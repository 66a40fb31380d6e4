//! A sink that redeems capabilities itself, without a broker. Its effect is to print the request.
//!
//! Usage: `self_checking_sink URL POLICY KEY CAPABILITY REQUEST`, with a token in `COUNTERFOIL_TOKEN`. The last four
//! arguments are files. The capability must have been minted with `KEY` as its holder.

use std::{env, error::Error, fs};

use counterfoil_client::Client;
use counterfoil_verify::{Hash, Policy, SigningKey, receipt, shard::Capability};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    redeem_and_execute(&arguments, &env::var("COUNTERFOIL_TOKEN")?).await
}

/// Redeems the capability for the request, and only then performs the effect.
pub async fn redeem_and_execute(arguments: &[String], token: &str) -> Result<(), Box<dyn Error>> {
    let [url, policy_path, key_path, capability_path, request_path] = arguments else {
        return Err("expected the arguments URL POLICY KEY CAPABILITY REQUEST".into());
    };
    let policy: Policy = fs::read_to_string(policy_path)?.parse()?;
    let key = SigningKey::from_secret_text(&fs::read_to_string(key_path)?)?;
    let capability: Capability = fs::read_to_string(capability_path)?.parse()?;
    let request = fs::read_to_string(request_path)?;
    // The client verifies the redemption's proof under the policy, so the sink need not trust the replica.
    let client = Client::builder(url).token(token).policy(policy).build()?;

    // The digest is computed from the bytes that the sink acts on, and is never taken from the caller.
    let digest = receipt::id(request.as_bytes())?;
    // Repeating an attempt id returns its first result, so each run needs a new one.
    let attempt_id = Hash(rand::random()).to_string();
    let redeemed = client.redeem(&key, &capability, digest, &attempt_id).await;
    // The code, such as `spent`, tells a refusal from an outage.
    let redeemed = redeemed.map_err(|error| format!("{}: {error}", error.to_code_string()))?;
    println!("acting on {} under redemption {}", request.trim(), redeemed.id());
    Ok(())
}
