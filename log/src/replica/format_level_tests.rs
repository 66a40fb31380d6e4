//! Tests of format levels on replicas that exchange their feeds directly.

use counterfoil_verify::{
    leaf::Time,
    record::{Change, OwnerCommand, Record, Role},
};
use tempfile::TempDir;

use super::{Invitation, Replica, ReplicaOptions, identity};
use crate::{
    OWNER_KEY_FILE, UpgradeRequired, backup,
    disk::Dir,
    feed::INDEX_DIRECTORY,
    golden::{TIME, build_signing_key},
    index::{IndexKey, Posting, Run},
    metadata::{FORMAT_KIND, FormatEntry},
};

/// A directory that holds the data directory of each replica, under its name. `alpha` has the owner key.
struct ClusterFixture(TempDir);

impl ClusterFixture {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn get_directory(&self, name: &str) -> Dir {
        Dir::local(self.0.path().join(name))
    }

    fn open_replica(&self, name: &str, format_level: u32) -> Replica {
        let options = ReplicaOptions { name: name.into(), format_level, ..ReplicaOptions::new(|| TIME) };
        Replica::open(self.get_directory(name), options).unwrap()
    }

    fn start_replica(&self, name: &str, format_level: u32) -> Replica {
        let replica = self.open_replica(name, format_level);
        replica.start(None).unwrap();
        replica
    }

    fn commit_command(&self, replica: &Replica, command: OwnerCommand) -> Record {
        let owner = identity::read_key(&self.get_directory("alpha"), OWNER_KEY_FILE).unwrap().unwrap();
        let owner_record = replica.store().metadata().roster.cluster_id();
        let record = Record::new(TIME, Change::Command { owner_record, command }).signed_with(&owner);
        replica.commit_record("test", &record).unwrap();
        record
    }

    fn join_replica(&self, issuer: &Replica, name: &str, role: Role, format_level: u32) -> Replica {
        let invited_key = build_signing_key(name, name.as_bytes()[0]);
        let key = invited_key.verifier().clone();
        let command = OwnerCommand::Invite { key, role, issuer: issuer.public_key(), expires: Time(TIME.0 + 1000) };
        let invite = self.commit_command(issuer, command);
        let cluster = issuer.store().metadata().roster.cluster_id();
        let invitation = Invitation::new(cluster, "https://alpha.example".into(), invite, &invited_key);
        let directory = self.get_directory(name);
        let (key, request) = invitation.create_join_request(&directory, &ReplicaOptions::new(|| TIME)).unwrap();
        let records = issuer.admit_replica(&request, key.verifier().public_bytes()).unwrap();
        invitation.complete_join(&directory, key.verifier(), records).unwrap();
        self.start_replica(name, format_level)
    }
}

fn copy_feeds(source: &Replica, destination: &Replica) {
    for feed in source.store().list_feeds() {
        let chunk = source.store().export_chunk(&feed, 0, feed.signed_head().unwrap()).unwrap();
        destination.store().import_chunk(&chunk, &source.public_key()).unwrap();
    }
}

/// The names of the members that `replica` counts below level 2.
fn list_outdated(replica: &Replica) -> Vec<String> {
    replica.store().metadata().require_format_level(2).err().map(|error| error.replicas).unwrap_or_default()
}

fn count_format_entries(replica: &Replica) -> usize {
    let mut count = 0;
    for feed in replica.list_own_feeds() {
        let entries = (0..feed.size()).map(|index| replica.store().read_entry(&feed, index).unwrap());
        count += entries.filter(|entry| entry.header().kind == FORMAT_KIND).count();
    }
    count
}

#[test]
fn level_is_met_once_every_member_has_logged_it() {
    let cluster = ClusterFixture::new();
    let alpha = cluster.start_replica("alpha", 2);
    assert!(list_outdated(&alpha).is_empty());
    let beta = cluster.join_replica(&alpha, "beta", Role::Witness, 2);
    assert_eq!(list_outdated(&alpha), ["beta"], "a new member is at level 1 until its feed arrives");
    copy_feeds(&beta, &alpha);
    assert!(list_outdated(&alpha).is_empty());
    let expected = UpgradeRequired { level: 3, replicas: vec!["alpha".into(), "beta".into()] };
    assert_eq!(alpha.store().metadata().require_format_level(3), Err(expected));
}

#[test]
fn outdated_member_is_named_until_it_is_retired() {
    let cluster = ClusterFixture::new();
    let alpha = cluster.start_replica("alpha", 2);
    let beta = cluster.join_replica(&alpha, "beta", Role::Writer, 1);
    copy_feeds(&beta, &alpha);
    assert_eq!(count_format_entries(&beta), 0);
    assert_eq!(list_outdated(&alpha), ["beta"]);
    assert_eq!(alpha.store().metadata().get_format_level(&beta.public_key()), Some(1));
    cluster.commit_command(&alpha, OwnerCommand::Retire(alpha.build_retirement(&beta.public_key())));
    assert!(list_outdated(&alpha).is_empty());
}

#[test]
fn mirror_is_not_waited_for() {
    let cluster = ClusterFixture::new();
    let alpha = cluster.start_replica("alpha", 2);
    let mirror = cluster.join_replica(&alpha, "mirror", Role::Mirror, 2);
    assert!(list_outdated(&alpha).is_empty());
    assert!(mirror.is_quiescent());
}

#[test]
fn entry_in_another_feed_does_not_count() {
    let cluster = ClusterFixture::new();
    let alpha = cluster.start_replica("alpha", 2);
    let beta = cluster.join_replica(&alpha, "beta", Role::Writer, 1);
    copy_feeds(&beta, &alpha);
    alpha.log_entry(FORMAT_KIND, "beta", &FormatEntry { level: 2, sequence: 9 }).unwrap();
    assert_eq!(list_outdated(&alpha), ["beta"]);
}

#[test]
fn level_survives_restart_and_is_logged_again_only_when_it_changes() {
    let cluster = ClusterFixture::new();
    cluster.start_replica("alpha", 2).get_own_feed().unwrap().seal_open_segment().unwrap();
    assert!(list_outdated(&cluster.open_replica("alpha", 2)).is_empty());
    assert_eq!(count_format_entries(&cluster.start_replica("alpha", 2)), 1);
    assert_eq!(list_outdated(&cluster.start_replica("alpha", 1)), ["alpha"]);
    let alpha = cluster.start_replica("alpha", 2);
    assert!(list_outdated(&alpha).is_empty());
    assert_eq!(count_format_entries(&alpha), 3);
}

#[test]
fn level_follows_key_rotation() {
    let cluster = ClusterFixture::new();
    let alpha = cluster.start_replica("alpha", 2);
    let old_key = alpha.public_key();
    let rotation = alpha.prepare_rotation(false).unwrap();
    // This entry lies past the head that the rotation keeps.
    alpha.log_entry(FORMAT_KIND, "alpha", &FormatEntry { level: 1, sequence: 9 }).unwrap();
    cluster.commit_command(&alpha, rotation);
    assert!(list_outdated(&alpha).is_empty());
    alpha.write_pending_entries().unwrap();
    assert_ne!(alpha.public_key(), old_key);
    assert_eq!(alpha.store().metadata().get_format_level(&alpha.public_key()), Some(2));
    assert_eq!(alpha.store().metadata().list_format_levels().len(), 1);
}

#[test]
fn restored_replica_supersedes_entries_that_its_backup_lacked() {
    let cluster = ClusterFixture::new();
    drop(cluster.start_replica("alpha", 2));
    backup::create_backup(&cluster.get_directory("alpha"), &cluster.get_directory("backup"), |_| {}).unwrap();
    let downgraded = cluster.start_replica("alpha", 1);
    backup::restore_backup(&cluster.get_directory("backup"), &cluster.get_directory("restored"), |_| {}).unwrap();
    let restored = cluster.start_replica("restored", 2);
    copy_feeds(&downgraded, &restored);
    assert_eq!(list_outdated(&restored), ["alpha"]);
    assert!(!restored.is_quiescent());
    restored.write_pending_entries().unwrap();
    assert!(list_outdated(&restored).is_empty());
}

#[test]
fn entry_indexed_as_an_unknown_kind_is_found_by_maintenance() {
    let cluster = ClusterFixture::new();
    let alpha = cluster.start_replica("alpha", 2);
    let feed = alpha.get_own_feed().unwrap();
    feed.seal_open_segment().unwrap();
    // The run that version 0.1.0 writes for the opening, the format entry and the admin token.
    let keys = [(IndexKey::METADATA, 0), (IndexKey::METADATA, 2), (IndexKey::from_other_kind(FORMAT_KIND), 1)];
    let postings = keys.into_iter().map(|(key, offset)| Ok(Posting::new(key, offset)));
    Run::write(&feed.directory().child(INDEX_DIRECTORY), 0..3, postings).unwrap();
    drop(alpha);

    let alpha = cluster.open_replica("alpha", 2);
    assert_eq!(list_outdated(&alpha), ["alpha"]);
    alpha.store().run_maintenance().unwrap();
    assert!(list_outdated(&alpha).is_empty());
}
