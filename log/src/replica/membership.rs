//! Changing the cluster: logging owners' records, joining by invitation, and rotating a replica's key.

use counterfoil_verify::{
    Hash, SigningKey, VerifierKey,
    record::{Change, OwnerCommand, Record, Retirement},
    roster::Roster,
};
use rand::{SeedableRng, rngs::StdRng};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{
    Replica, ReplicaOptions,
    identity::{self, REPLICA_KEY_FILE, ReplicaSettings, WITNESS_KEY_FILE},
    writer::WriterState,
};
use crate::{
    InvalidInput, Refusal, Result,
    disk::Dir,
    metadata::{self, RosterEntry},
};

const INVITATION_FORMAT: &str = "counterfoil/invite/v1";
const NEXT_REPLICA_KEY_FILE: &str = "next-replica.key";
const NEXT_WITNESS_KEY_FILE: &str = "next-witness.key";

/// The content of an invite file: everything that a new replica needs to join. It contains a secret.
#[derive(Serialize, Deserialize)]
pub struct Invitation {
    format: String,
    pub cluster: Hash,
    /// The URL of the replica that accepts the invitation.
    pub url: String,
    /// The owners' invite command, possibly without all its signatures yet.
    invite: Record,
    secret: Zeroizing<String>,
}

impl Invitation {
    /// Creates an invitation from the `invite` record and the private `key` that the record names.
    pub fn new(cluster: Hash, url: String, invite: Record, key: &SigningKey) -> Self {
        Self { format: INVITATION_FORMAT.into(), cluster, url, invite, secret: key.to_secret_text() }
    }

    /// The key of the replica that accepts the invitation.
    pub fn get_issuer(&self) -> Result<&VerifierKey> {
        if self.format != INVITATION_FORMAT {
            return Err(InvalidInput::UnsupportedInvitation { format: self.format.clone() }.into());
        }
        match self.invite.command() {
            Some(OwnerCommand::Invite { issuer, .. }) => Ok(issuer),
            _ => Err(InvalidInput::MissingInvite.into()),
        }
    }

    /// Creates the new replica's keys in `directory`, and returns its replica key and the request for the issuer. It is
    /// idempotent.
    pub fn create_join_request(&self, directory: &Dir, options: &ReplicaOptions) -> Result<(SigningKey, Record)> {
        let invited_key = SigningKey::from_secret_text(&self.secret)?;
        directory.create()?;
        let _directory_lock = directory.lock()?;
        // The replica later uses the seed itself, so these keys must come from another random stream.
        let mut random = StdRng::from_seed(Hash::digest_parts(&[b"join", &*options.seed]).0);
        let (replica, witness) = identity::ensure_initial_keys(directory, invited_key.verifier().name(), &mut random)?;
        let join = Change::Join { invite: self.invite.id(), keys: identity::to_public_keys(&replica, &witness) };
        Ok((replica, Record::new(self.invite.time(), join).signed_with(&invited_key)))
    }

    /// Writes the settings of the replica with `key` to `directory`, if the issuer's `records` admit it.
    pub fn complete_join(&self, directory: &Dir, key: &VerifierKey, records: Vec<Record>) -> Result<()> {
        let mut roster = Roster::new(self.cluster);
        roster.extend(records.iter().cloned());
        if !roster.get_member(key.public_bytes()).is_some_and(|member| member.is_active()) {
            return Err(InvalidInput::NotAdmitted { name: key.name().into() }.into());
        }
        let mut settings = ReplicaSettings::default();
        settings.cluster = self.cluster;
        settings.records = records;
        settings.seed_urls = vec![self.url.clone()];
        settings.save(directory).map(drop)
    }
}

impl Replica {
    /// Logs a `record` that owners have signed, with `writer_name` in its leaf. Logging it again changes nothing.
    pub fn commit_record(&self, writer_name: &str, record: &Record) -> Result<()> {
        self.with_feed(&mut self.writer.lock(), |feed, key| {
            let metadata = self.store.metadata();
            if metadata.roster.get_record(&record.id()).is_some() {
                return Ok(());
            }
            validate_proposal(&metadata.roster, record)?;
            self.log_entry_to_feed(
                feed,
                key,
                metadata::ROSTER_KIND,
                writer_name,
                &RosterEntry { records: vec![record.clone()] },
            )
            .map(drop)
        })
    }

    /// Countersigns and logs `request`, the single use of an invite that this replica issued. `sender` is the public
    /// key that authenticated the request. Returns the roster's records, without tombstones, for the new replica.
    pub fn admit_replica(&self, request: &Record, sender: &[u8]) -> Result<Vec<Record>> {
        let Change::Join { invite, keys } = request.change() else {
            return Err(Refusal::NotAJoinRequest { record: request.id() }.into());
        };
        let invite = *invite;
        self.with_feed(&mut self.writer.lock(), |feed, key| {
            let metadata = self.store.metadata();
            let roster = &metadata.roster;
            let replica_key = self.signing_key();
            let Some((invite_record, OwnerCommand::Invite { expires, .. })) =
                roster.effective_commands().find(|(record, _)| record.id() == invite)
            else {
                return Err(Refusal::InviteNotEffective { invite }.into());
            };
            let join = request.signed_with(&replica_key);
            roster.validate_record(&join)?;
            if keys.replica.public_bytes() != sender || request.time() != invite_record.time() {
                return Err(Refusal::JoinRequestMismatch { invite }.into());
            }
            let uses_invite =
                |record: &&Record| matches!(record.change(), Change::Join { invite: used, .. } if *used == invite);
            match roster.records().find(uses_invite) {
                Some(earlier) if earlier.id() == join.id() => return Ok(()),
                Some(_) => return Err(Refusal::InviteUsed { invite }.into()),
                None => {}
            }
            if self.now() > *expires {
                return Err(Refusal::InviteExpired { invite, expires: *expires }.into());
            }
            let entry = RosterEntry { records: vec![join] };
            self.log_entry_to_feed(feed, key, metadata::ROSTER_KIND, replica_key.verifier().name(), &entry)?;
            Ok(())
        })?;
        let metadata = self.store.metadata();
        let is_tombstone = |record: &Record| matches!(record.command(), Some(OwnerCommand::Erase { .. }));
        Ok(metadata.roster.records().filter(|record| !is_tombstone(record)).cloned().collect())
    }

    /// The retirement of `key`, which keeps the heads of its feeds that this replica holds.
    pub fn build_retirement(&self, key: &VerifierKey) -> Retirement {
        let metadata = self.store.metadata();
        let origins = metadata.roster.feed_openings().iter().filter(|(_, opening)| opening.replica == *key);
        let feeds = origins.flat_map(|(origin, _)| self.store.list_branches(origin));
        Retirement {
            key: key.clone(),
            heads: feeds.filter_map(|feed| Some(feed.signed_head()?.to_checkpoint(feed.key(), &[]))).collect(),
        }
    }

    /// Creates the replica's next key, and returns the command that would replace the current key with it.
    pub fn prepare_rotation(&self, rotate_witness_key: bool) -> Result<OwnerCommand> {
        let _writer_guard = self.writer.lock();
        let member = self.get_member().filter(|member| member.is_active());
        let member = member.ok_or_else(|| Refusal::NotAMember { name: self.public_key().name().into() })?;
        let name = member.name();
        let mut witness_key = self.identity.read().witness_key.clone();
        let mut random = self.random.lock();
        if rotate_witness_key {
            let witness_name = identity::format_witness_name(name);
            witness_key = identity::ensure_key(&self.directory, NEXT_WITNESS_KEY_FILE, &witness_name, &mut random)?;
        }
        let replica_key = identity::ensure_key(&self.directory, NEXT_REPLICA_KEY_FILE, name, &mut random)?;
        let keys = identity::to_public_keys(&replica_key, &witness_key);
        Ok(OwnerCommand::Admit { keys, role: member.role, replaces: Some(self.build_retirement(&member.keys.replica)) })
    }

    /// Switches to the next key once owners have admitted it, and returns whether it did. Each step is idempotent, so a
    /// crash is harmless.
    pub(super) fn adopt_next_key(&self, writer: &mut WriterState) -> Result<bool> {
        if self.get_role().is_some() {
            return Ok(false);
        }
        let metadata = self.store.metadata();
        let next_key = identity::read_key(&self.directory, NEXT_REPLICA_KEY_FILE)?;
        let admitted = next_key.and_then(|key| Some((metadata.roster.get_member(key.verifier().public_bytes())?, key)));
        let Some((member, next_key)) = admitted.filter(|(member, _)| member.is_active()) else { return Ok(false) };
        // After the switch nothing could sign the old feed's last head again.
        writer.feed.iter().try_for_each(|(feed, _)| feed.flush())?;
        let open_feed = writer.feed.as_ref().map(|(feed, _)| feed).filter(|feed| !feed.is_closed());
        let mut identity = self.identity.write();
        identity.update_settings(&self.directory, |settings| {
            settings.records.extend(metadata.roster.get_credentials(next_key.verifier()));
            settings.pending_relog_origin =
                open_feed.map(|feed| feed.origin().to_string()).or(settings.pending_relog_origin.take());
            settings.feed_nonce = None;
        })?;
        let next_witness = identity::read_key(&self.directory, NEXT_WITNESS_KEY_FILE)?;
        if let Some(witness) = next_witness.filter(|key| key.cosignature_verifier() == member.keys.witness) {
            self.directory.replace(WITNESS_KEY_FILE, witness.to_secret_text().as_bytes())?;
            identity.witness_key = witness;
        }
        self.directory.remove(NEXT_WITNESS_KEY_FILE)?;
        self.directory.replace(REPLICA_KEY_FILE, next_key.to_secret_text().as_bytes())?;
        if let Some(feed) = open_feed {
            feed.close();
        }
        identity.replica_key = next_key;
        writer.feed = None;
        self.directory.remove(NEXT_REPLICA_KEY_FILE)?;
        tracing::info!("the replica now uses the key {}", identity.replica_key.verifier().label());
        Ok(true)
    }
}

/// Checks that `record` is signed, was proposed from the current `roster`, and leaves the cluster with a quorum.
fn validate_proposal(roster: &Roster, record: &Record) -> Result<()> {
    roster.validate_record(record)?;
    let is_current = match record.change() {
        Change::Command { owner_record, .. } => *owner_record == roster.get_owner_record()?.id(),
        Change::Owners { previous, retained_commands, .. } => {
            roster.owner_tips().iter().all(|tip| previous.contains(&tip.id()))
                && roster.effective_commands().all(|(command, _)| retained_commands.contains(&command.id()))
        }
        _ => return Err(Refusal::NotAnOwnerChange { record: record.id() }.into()),
    };
    if !is_current {
        return Err(Refusal::StaleProposal { record: record.id() }.into());
    }
    if let Some(epoch) = record.epoch() {
        if epoch.previous.is_some() {
            return Err(Refusal::CeremonyRecord { record: record.id() }.into());
        }
        if roster.shards().contains_key(&epoch.shard) {
            return Err(Refusal::ShardExists { shard: epoch.shard.clone() }.into());
        }
    }
    let mut updated_roster = roster.clone();
    updated_roster.extend([record.clone()]);
    if !updated_roster.policy().is_quorum_met(|_| true) {
        return Err(Refusal::NoWitnessLeft { record: record.id() }.into());
    }
    Ok(())
}
