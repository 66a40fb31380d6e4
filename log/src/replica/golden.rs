//! Golden tests for a replica's settings, derived keys and invitations.

use counterfoil_verify::{
    Hash,
    leaf::Time,
    record::{Change, OwnerCommand, Record, Role},
};

use super::{
    Invitation, ReplicaOptions,
    identity::{Identity, ReplicaSettings},
};
use crate::{
    disk::Dir,
    golden::{TIME, assert_golden, build_record, build_signing_key, open_replica, write_key_files},
};

#[test]
fn settings_match_golden() {
    let directory = tempfile::tempdir().unwrap();
    let root = Dir::local(directory.path());
    write_key_files(&root);
    let mut settings = ReplicaSettings::default();
    settings.cluster = Hash([1; 32]);
    settings.records = vec![build_record(2)];
    settings.seed_urls = vec!["https://beta.example".into()];
    settings.feed_nonce = Some(Hash([3; 32]));
    settings.pending_relog_origin = Some("previous-origin".into());
    settings.local_token_hash = Some(Hash([4; 32]));
    let settings = settings.save(&root).unwrap();

    assert_golden("replica.json", str::from_utf8(&root.read("replica.json").unwrap().unwrap()).unwrap());
    let decoded = Identity::load(&root).unwrap().unwrap().settings;
    assert_eq!(format!("{decoded:?}"), format!("{settings:?}"));
}

#[test]
fn derived_keys_match_golden() {
    let identity = Identity {
        settings: ReplicaSettings::default(),
        replica_key: build_signing_key("alpha", 1),
        witness_key: build_signing_key("witness", 2),
    };
    let feed_key = identity.derive_feed_key(&Hash([3; 32])).unwrap();
    let outside_witness_key = identity.derive_external_witness_key().unwrap();
    assert_golden("derived-keys.txt", &format!("{}\n{}\n", feed_key.verifier(), outside_witness_key.verifier()));
}

#[test]
fn invitation_matches_golden() {
    let invited_key = build_signing_key("beta", 4);
    let issuer = build_signing_key("alpha", 2).verifier().clone();
    let order = OwnerCommand::Invite {
        key: invited_key.verifier().clone(),
        role: Role::Witness,
        issuer: issuer.clone(),
        expires: Time(TIME.0 + 1000),
    };
    let record = Record::new(TIME, Change::Command { owner_record: Hash([5; 32]), command: order });
    let invitation = Invitation::new(Hash([6; 32]), "https://alpha.example".into(), record.clone(), &invited_key);

    let golden = assert_golden("invitation.json", &serde_json::to_string(&invitation).unwrap());
    let decoded: Invitation = serde_json::from_str(&golden).unwrap();
    assert_eq!(decoded.cluster, invitation.cluster);
    assert_eq!(decoded.url, invitation.url);
    assert_eq!(decoded.get_issuer().unwrap(), &issuer);
    let directory = tempfile::tempdir().unwrap();
    let (_, request) =
        decoded.create_join_request(&Dir::local(directory.path()), &ReplicaOptions::new(|| TIME)).unwrap();
    assert!(matches!(request.change(), Change::Join { invite, .. } if *invite == record.id()));
    request.note().verify(invited_key.verifier()).unwrap();
}

#[test]
fn file_names_during_key_rotation_match_golden() {
    let directory = tempfile::tempdir().unwrap();
    let root = Dir::local(directory.path());
    let replica = open_replica(root.clone());
    replica.start(None).unwrap();
    replica.prepare_rotation(true).unwrap();
    let expected = [
        "admin.token",
        "feeds",
        "lock",
        "next-replica.key",
        "next-witness.key",
        "owner.key",
        "replica.json",
        "replica.key",
        "trust.policy",
        "witness.key",
    ];
    assert_eq!(root.list().unwrap(), expected);
}
