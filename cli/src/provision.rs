//! The setup steps that `dev`, `demo`, `signer setup` and `shard create` share.

use std::{path::Path, time::Duration};

use counterfoil_api::SignerMessage;
use counterfoil_client::{
    MintOptions,
    blocking::Client,
    owner::{
        InviteOptions, OwnerSet, PreparedInvite, ShardConfig,
        blocking::{check_convergence, check_shard_active},
    },
};
use counterfoil_log::Invitation;
use counterfoil_shard::{DEFAULT_PURPOSE, DEFAULT_SHARD, signer::REGISTER_TEMPLATE};
use counterfoil_verify::{
    Hash, SigningKey, VerifierKey,
    shard::{DirectiveAction, Mode},
};
use serde_json::Value;

use crate::{
    error::{CliError, CliResult},
    keys,
    proposal::{ProposalArgs, Proposer},
    requester,
    settings::Settings,
    wait::retry_until_ready,
};

/// The validity of an invite for a replica that this process is about to start.
const LOCAL_INVITE_TTL: Duration = Duration::from_mins(10);
const UNLIMITED_BUDGET: &str = "1000000000/s";

/// Returns the invitation with which a replica uses `invite`.
pub fn build_invitation(proposer: &Proposer, invite: &PreparedInvite) -> Invitation {
    let cluster_id = proposer.session.roster().cluster_id();
    Invitation::new(cluster_id, invite.issuer_url.clone(), invite.record.clone(), &invite.key)
}

/// Commits an invite with the default name and role, for a replica that this process is about to start.
pub fn invite_local_replica(settings: &Settings) -> CliResult<Invitation> {
    let proposer = Proposer::open(settings, &ProposalArgs::default())?;
    let invite = proposer.session.build_invite(&InviteOptions { name: None, role: None, ttl: LOCAL_INVITE_TTL })?;
    proposer.commit(&invite.record)?;
    Ok(build_invitation(&proposer, &invite))
}

/// Adds a second owner to a cluster that has one, and optionally a recovery key. Missing key files are created.
pub fn add_second_owner(settings: &Settings, key_path: &Path, recovery_key_path: Option<&Path>) -> CliResult {
    let proposer = Proposer::open(settings, &ProposalArgs::default())?;
    let mut owners = proposer.session.roster().policy().owners().to_vec();
    owners.push(keys::load_or_create_key(key_path, "second-owner")?.verifier().clone());
    let recovery_key = recovery_key_path.map(|path| keys::load_or_create_key(path, "recovery")).transpose()?;
    let owner_set = OwnerSet { owners, recovery: recovery_key.map(|key| key.verifier().clone()) };
    proposer.commit(&proposer.session.build_owner_change(owner_set, &[]))?;
    Ok(())
}

/// Creates `shard`, and waits until it is active. Returns the JSON report.
pub fn create_shard(settings: &Settings, args: &ProposalArgs, shard: &str, config: &ShardConfig) -> CliResult<Value> {
    let proposer = Proposer::open(settings, args)?;
    let report = proposer.commit(&proposer.session.build_shard(shard, config)?)?;
    wait_until_active(proposer.session.client(), shard)?;
    Ok(report)
}

/// Creates the default shard with `register`, makes the requester with `request_key` active, and arms the purpose.
pub fn create_armed_shard(
    settings: &Settings,
    args: &ProposalArgs,
    request_key: &SigningKey,
    register: String,
) -> CliResult {
    create_shard(settings, args, DEFAULT_SHARD, &ShardConfig::default())?;
    let proposer = Proposer::open(settings, args)?;
    let build_mode_action = |mode| DirectiveAction::Mode { purpose: DEFAULT_PURPOSE.into(), mode };
    proposer.commit_directive(DEFAULT_SHARD, DirectiveAction::Register { text: register })?;
    proposer.commit_directive(DEFAULT_SHARD, build_mode_action(Mode::Shadow))?;

    // A requester's first request starts its probation, which `register` sets to zero. In shadow mode it mints nothing.
    let client = requester::create_shard_client(settings)?;
    let options = MintOptions::new(Hash::default());
    retry_until_ready(|| {
        let message = SignerMessage::Request(options.sign_request(request_key));
        client.send_signer_message(&message).map_err(CliError::from_shard_request)
    })?;
    proposer.commit_directive(DEFAULT_SHARD, build_mode_action(Mode::Armed))?;
    Ok(())
}

/// Waits until the replica of `client` reports that `shard` is active.
pub fn wait_until_active(client: &Client, shard: &str) -> CliResult {
    retry_until_ready(|| check_shard_active(client, shard))
}

/// Waits until the replicas are linked and have cosigned the same entries. Returns their superroot.
pub fn wait_for_convergence(clients: &[Client]) -> CliResult<Hash> {
    retry_until_ready(|| check_convergence(clients))
}

/// Formats the register's table that lets `key` request `purposes`.
pub fn format_requester_table(key: &VerifierKey, purposes: &[&str], budget: &str) -> String {
    format!("\n[requester.{:?}]\nkey = \"{key}\"\npurposes = {purposes:?}\nbudget = \"{budget}\"\n", key.name())
}

/// Formats a register for evaluation, in which the requester `key` has no probation and no effective budget.
pub fn format_unlimited_register(key: &VerifierKey) -> String {
    let format_line = REGISTER_TEMPLATE.lines().next().unwrap_or_default();
    let budget_line = format!("budget = \"{UNLIMITED_BUDGET}\"");
    let purpose = format!("[purpose.{DEFAULT_PURPOSE}]\nkind = \"capability\"\n{budget_line}\nmax_ttl = \"24h\"\n");
    let requester = format_requester_table(key, &[DEFAULT_PURPOSE], UNLIMITED_BUDGET);
    format!("{format_line}\n\n[signer]\n{budget_line}\n\n[probation]\ndays = 0\n\n{purpose}{requester}")
}
