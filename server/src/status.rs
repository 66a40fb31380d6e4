//! The replica's state, as `/v1/status`, `/healthz` and `/metrics` report it.

use std::sync::Arc;

use counterfoil_api::{
    FeedStatus, ForkStatus, PeerStatus, ReplicaStatus, ShardStatus, StatusResponse, format_error_chain,
};
use counterfoil_gossip::GossipStatus;
use counterfoil_log::{
    Feed, Result,
    metadata::{BASE_FORMAT_LEVEL, CURRENT_FORMAT_LEVEL, ClusterMetadata},
};
use counterfoil_verify::{
    Checkpoint, Hash, Head, Policy, VerifierKey, checkpoint,
    error::RecordError,
    record::Role,
    roster::{Member, MemberStatus, Roster},
};

use crate::{
    app::App,
    feed_state::{get_age_seconds, get_quorum_time, is_cosignable},
};

const SINGLE_WITNESS_NOTE: &str =
    "there is only one witness, so nobody would notice if its machine rewrote history; invite two more replicas";

/// The reason why a replica cannot append.
#[derive(Debug, thiserror::Error)]
pub enum HealthError {
    #[error("the replica is starting")]
    Starting,
    #[error("this replica is no longer a member of its cluster")]
    NotMember,
    #[error("the replica has no open feed")]
    NoOpenFeed,
    #[error("the disk takes no writes")]
    WriteFailed(#[source] counterfoil_log::Error),
}

/// Checks that the replica can append. A mirror never appends, so it is healthy once it has started.
pub fn check_health(app: &App) -> Result<(), HealthError> {
    if !app.started.is_cancelled() {
        return Err(HealthError::Starting);
    }
    let role = app.replica.get_role().ok_or(HealthError::NotMember)?;
    if role == Role::Mirror {
        return Ok(());
    }
    let feed = app.replica.get_own_feed().ok_or(HealthError::NoOpenFeed)?;
    match feed.write_error() {
        Some(error) => Err(HealthError::WriteFailed(error)),
        None => Ok(()),
    }
}

/// Collects the replica's status. It may read the disk.
pub fn build_status(app: &App) -> Result<StatusResponse> {
    let metadata = app.store().metadata();
    let roster = &metadata.roster;
    let gossip_status = app.gossip.status.lock().clone();
    let own_key = app.replica.public_key();
    // This is read both before and after the heads, so that `at_rest` is false if a pending write lands in between.
    let was_quiescent = app.replica.is_quiescent();

    let mut feeds = Vec::new();
    for feed in app.store().list_feeds() {
        feeds.push(build_feed_status(app, &feed, roster.get_quorum_policy(feed.origin()))?);
    }
    feeds.sort_by(|left, right| (&left.origin, &left.branch).cmp(&(&right.origin, &right.branch)));
    let forks = list_forks(&feeds);
    let peers = roster
        .members()
        .iter()
        .filter(|member| member.is_active() && member.keys.replica != own_key)
        .map(|member| build_peer_status(app, &metadata, &gossip_status, &feeds, member))
        .collect();
    let shards = app.shard_service.list_shard_statuses();
    let alarms = collect_alarms(app, roster, &gossip_status, &forks, &shards);
    let replica = ReplicaStatus {
        name: own_key.name().into(),
        format_level: metadata.get_format_level(&own_key),
        key: own_key,
        role: app.replica.get_role(),
        url: app.advertised_url.clone(),
        at_rest: was_quiescent && app.replica.is_quiescent(),
        outside_witness_key: get_external_witness_key(app)?,
    };
    Ok(StatusResponse {
        superroot: compute_superroot(&feeds),
        replica,
        format_level: metadata
            .list_format_levels()
            .iter()
            .map(|member| member.level)
            .min()
            .unwrap_or(BASE_FORMAT_LEVEL),
        quorum: roster.policy().describe_quorum(),
        feeds,
        peers,
        forks,
        shards,
        alarms,
        notes: collect_notes(&metadata),
    })
}

fn build_feed_status(app: &App, feed: &Arc<Feed>, policy: &Policy) -> Result<FeedStatus> {
    let head = feed.head();
    Ok(FeedStatus {
        origin: feed.origin().to_string(),
        size: head.size,
        root: head.root,
        vkey: feed.key().clone(),
        branch: app.store().compute_branch_id(feed)?,
        cosignable: is_cosignable(app, feed.origin()),
        cosigned_size: feed.get_quorum_size(policy).min(head.size),
        cosignature_age_seconds: get_quorum_time(feed, policy).map(|time| get_age_seconds(app, time)),
    })
}

/// Returns the origins that occur more than once in `sorted_feeds`, which is sorted by origin.
fn list_forks(sorted_feeds: &[FeedStatus]) -> Vec<ForkStatus> {
    sorted_feeds
        .chunk_by(|left, right| left.origin == right.origin)
        .filter(|branches| branches.len() > 1)
        .map(|branches| ForkStatus {
            origin: branches[0].origin.clone(),
            branches: branches.iter().filter_map(|feed| feed.branch.clone()).collect(),
        })
        .collect()
}

fn build_peer_status(
    app: &App,
    metadata: &ClusterMetadata,
    gossip_status: &GossipStatus,
    feeds: &[FeedStatus],
    member: &Member,
) -> PeerStatus {
    let stats = gossip_status.peers.get(&member.keys.replica);
    let lag = stats.and_then(|stats| stats.reported_sizes.as_ref()).map(|(_, peer_sizes)| {
        feeds.iter().map(|feed| feed.size.saturating_sub(peer_sizes.get(&feed.origin).copied().unwrap_or(0))).sum()
    });
    PeerStatus {
        name: member.name().into(),
        role: member.role,
        url: metadata.find_replica_address(&member.keys.replica).map(Into::into),
        connected: stats.is_some_and(|stats| stats.is_connected),
        format_level: metadata.get_format_level(&member.keys.replica),
        lag,
        last_heard_seconds: stats.map(|stats| get_age_seconds(app, stats.last_seen_at)),
        faults: stats.map_or(0, |stats| stats.invalid_message_count),
    }
}

fn compute_superroot(feeds: &[FeedStatus]) -> Hash {
    let checkpoints = feeds
        .iter()
        .filter(|feed| feed.size > 0)
        .map(|feed| Checkpoint { origin: feed.origin.clone(), head: Head { size: feed.size, root: feed.root } });
    checkpoint::compute_superroot(checkpoints.collect())
}

fn get_external_witness_key(app: &App) -> Result<Option<VerifierKey>> {
    if app.witness_logs.lock().is_none() {
        return Ok(None);
    }
    Ok(Some(app.replica.derive_external_witness_key()?.cosignature_verifier()))
}

/// Lists the conditions that need an operator.
fn collect_alarms(
    app: &App,
    roster: &Roster,
    gossip_status: &GossipStatus,
    forks: &[ForkStatus],
    shards: &[ShardStatus],
) -> Vec<String> {
    let mut alarms = Vec::new();
    if let Err(error) = check_health(app) {
        alarms.push(format_error_chain(&error));
    }
    alarms.extend(gossip_status.alarms.iter().cloned());
    for fork in forks {
        alarms.push(format!("{} has forked; `counterfoil fork` gives the evidence", fork.origin));
    }
    for corruption in app.store().list_feeds().iter().flat_map(|feed| feed.list_corruptions()) {
        alarms.push(format!("{corruption}; a peer or a backup can repair it"));
    }
    match roster.get_owner_record() {
        Ok(_) => {}
        Err(error @ counterfoil_verify::Error::BadRecord(RecordError::OwnerConflict { .. })) => {
            alarms.push(format!("{error}; `counterfoil owner settle` names both"));
        }
        Err(error) => alarms.push(error.to_string()),
    }
    alarms.extend(app.list_job_alarms());
    alarms.extend(app.shard_service.collect_alarms(shards));
    for member in roster.members().iter().filter(|member| member.status == MemberStatus::Suspended) {
        alarms.push(format!("the admission of {} is not in force; retire it, and invite it again", member.name()));
    }
    alarms
}

/// Lists the conditions that an operator should know of, but that are not faults.
fn collect_notes(metadata: &ClusterMetadata) -> Vec<String> {
    let mut notes = Vec::new();
    let members = metadata.roster.members();
    let witness_count = members.iter().filter(|member| member.is_active() && member.role == Role::Witness).count();
    if witness_count == 1 {
        notes.push(SINGLE_WITNESS_NOTE.into());
    }
    if let Err(outdated) = metadata.require_format_level(CURRENT_FORMAT_LEVEL) {
        notes.push(format!(
            "features of format level {} are unavailable until these replicas are upgraded or retired: {}",
            outdated.level,
            outdated.replicas.join(", ")
        ));
    }
    notes
}
