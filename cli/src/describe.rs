//! Text for records and shards. Keys are shown in full, because anyone can give a key any name.

use counterfoil_api::{ShardStatus, format_error_chain};
use counterfoil_shard::signer::Register;
use counterfoil_verify::{
    record::{Change, OwnerCommand, Record},
    shard::{Custody, DirectiveAction, Epoch, Fence, Mode},
};
use itertools::Itertools;

use crate::{
    error::CliResult,
    output::{self, format_count},
};

/// Describes what a signature on `record` agrees to, as a verb phrase.
pub fn describe_record(record: &Record) -> String {
    match record.change() {
        Change::Owners { owners, recovery, retained_commands, .. } => {
            let owners = owners.iter().join(" and ");
            let recovery = recovery.as_ref().map_or("no recovery key".into(), |key| format!("the recovery key {key}"));
            let retained = format_count(retained_commands.len(), "earlier order");
            format!("make the owners {owners}, with {recovery}, keeping {retained} in force")
        }
        Change::Command { command, .. } => describe_command(command),
        Change::Directive { shard, action, .. } => {
            format!("have the signer of the shard {shard} {}", describe_directive(action))
        }
        Change::Activate { epoch, .. } => format!("endorse the record {epoch}"),
        Change::Join { keys, .. } => format!("use an invite for {}", keys.replica),
        Change::OpenFeed { feed, .. } => format!("open the feed {}", feed.name()),
    }
}

fn describe_command(command: &OwnerCommand) -> String {
    match command {
        OwnerCommand::Admit { keys, role, replaces } => {
            let replacement = replaces.as_ref().map(|old| format!(", in place of {}", old.key)).unwrap_or_default();
            format!("admit {} as a {role}, with the witness key {}{replacement}", keys.replica, keys.witness)
        }
        OwnerCommand::Invite { key, role, issuer, expires } => {
            format!("invite {} to join as a {role} through {}, until {expires}", key.name(), issuer.label())
        }
        OwnerCommand::Retire(retirement) => {
            let entry_count = retirement.heads.iter().map(|head| head.head().size).fold(0, u64::saturating_add);
            format!("retire {}, keeping {} of its feeds", retirement.key, format_count(entry_count, "entry"))
        }
        OwnerCommand::Epoch(epoch) => describe_epoch(epoch),
        OwnerCommand::ExternalWitness { key, url } => format!("ask {key} at {url} to cosign every feed"),
        OwnerCommand::Erase { reason, placements } => {
            let ranges = placements.iter().flat_map(|placements| placements.ranges_within(0..u64::MAX));
            let placement_count = ranges.map(|range| range.end - range.start).fold(0, u64::saturating_add);
            format!("erase the content of {} for good, because {reason:?}", format_count(placement_count, "placement"))
        }
    }
}

fn describe_directive(action: &DirectiveAction) -> String {
    match action {
        DirectiveAction::Register { text } => match text.parse::<Register>() {
            Ok(register) => format!(
                "use a register of {} and {}",
                format_count(register.purposes.len(), "purpose"),
                format_count(register.requesters.len(), "requester")
            ),
            Err(error) => format!("use a register that it will refuse ({})", format_error_chain(&error)),
        },
        DirectiveAction::Mode { purpose, mode: Mode::Armed } => format!("arm {purpose}"),
        DirectiveAction::Mode { purpose, mode: Mode::Shadow } => format!("put {purpose} in shadow"),
        DirectiveAction::Kill { purpose } => format!("kill {purpose}"),
        DirectiveAction::LiftKill { purpose } => format!("lift the kill of {purpose}, into shadow"),
        DirectiveAction::Reinstate { requester } => format!("reinstate {requester}, on probation"),
        DirectiveAction::Release { request } => format!("release the held request {request}"),
        DirectiveAction::Policy { name, sha256 } => format!("approve the policy {name} with the SHA-256 {sha256}"),
        DirectiveAction::Freeze { epoch } => format!("freeze the epoch with the record {epoch}"),
    }
}

/// Describes every authority that `epoch` grants, as a verb phrase.
pub fn describe_epoch(epoch: &Epoch) -> String {
    let Epoch { shard, epoch: number, token, thresholds, reason, key, .. } = epoch;
    let force_prefix = if epoch.forced { "FORCE, without its group, and " } else { "" };
    let group = epoch.group.iter().format_with(" and ", |member, write| {
        let role = if member.can_mint { " (minter)" } else { "" };
        write(&format_args!("{}{role} with {}", member.name, member.witness))
    });
    let backends = describe_backends(epoch.fence, &epoch.custody);
    let owners = epoch.directive_signers.iter().join(" and ");
    format!(
        "{force_prefix}begin epoch {number} of the shard {shard} with token {token}, because {reason:?}; \
         its group is {group}; {} of {} machines sign with the key {key}, {backends}; \
         {} of the owners {owners} direct its signer",
        thresholds.m_code, thresholds.n_code, thresholds.m_pol,
    )
}

/// Describes where a shard commits its batches and stores its key.
pub fn describe_backends(fence: Fence, custody: &Custody) -> String {
    let fence = if fence == Fence::Etcd { "on etcd" } else { "embedded" };
    match custody {
        Custody::File => format!("{fence}, key in a file"),
        Custody::Pkcs11(label) => format!("{fence}, key {label:?} in a PKCS#11 token"),
        Custody::Frost => format!("{fence}, threshold key"),
    }
}

/// Prints one row for each shard.
pub fn print_shard_table(shards: &[ShardStatus]) -> CliResult {
    let rows = shards.iter().map(|status| {
        [
            status.shard.clone(),
            status.epoch.to_string(),
            status.token.to_string(),
            status.state.to_string(),
            status.minter.as_deref().unwrap_or("-").into(),
            status.group.join(","),
            status.quarantined.to_string(),
        ]
    });
    output::print_table(["SHARD", "EPOCH", "TOKEN", "STATE", "MINTER", "GROUP", "QUARANTINED"], rows)
}
