//! Inviting and retiring replicas, rotating their keys, and adding outside witnesses.

use std::time::Duration;

use counterfoil_api::{RotationRequest, now};
use counterfoil_verify::{
    SigningKey, VerifierKey,
    leaf::{self, Time},
    record::{OwnerCommand, Record, Retirement, Role},
    roster::{MAX_WITNESSES, MemberStatus},
};
use zeroize::Zeroizing;

use super::{
    error::{OwnerError, Result},
    session::{OwnerSession, matches_name_or_key},
};

const MAX_INVITE_TTL: Duration = Duration::from_hours(366 * 24);

/// The parameters of an invite.
#[derive(Debug, Clone)]
pub struct InviteOptions {
    /// The new replica's name. The default is the first unused `replica-N`.
    pub name: Option<String>,
    /// Its role. The default is witness while the cluster has fewer than the maximum, and then writer.
    pub role: Option<Role>,
    /// How long the invite stays valid. It is capped at 366 days.
    pub ttl: Duration,
}

/// An invite that has not been signed, and the parts of the invitation that the new replica needs.
pub struct PreparedInvite {
    /// The record for owners to sign.
    pub record: Record,
    /// The secret with which the new replica joins, once.
    pub key: SigningKey,
    /// The URL of the replica through which it must join.
    pub issuer_url: String,
}

impl OwnerSession {
    /// Builds an invite for one replica to join through this session's replica.
    pub async fn build_invite(&self, options: &InviteOptions) -> Result<PreparedInvite> {
        let issuer = self.client.get_status().await?.replica;
        let name = options.name.clone().unwrap_or_else(|| self.find_unused_name());
        leaf::validate_name(&name)?;
        if self.roster.members().iter().any(|member| member.is_active() && member.name() == name) {
            return Err(OwnerError::AlreadyMember { name });
        }
        let role = self.select_role(options.role)?;
        let key = SigningKey::from_seed(&name, &Zeroizing::new(rand::random()))?;
        let expires = Time(now().0 + options.ttl.min(MAX_INVITE_TTL).as_millis() as u64);
        let command = OwnerCommand::Invite { key: key.verifier().clone(), role, issuer: issuer.key, expires };
        Ok(PreparedInvite { record: self.build_command(command)?, key, issuer_url: issuer.url })
    }

    /// Builds the retirement of a replica or an outside witness, which keeps its feeds up to their current heads.
    pub async fn build_retirement(&self, name_or_key: &str) -> Result<Record> {
        let key = self.find_member_key(name_or_key)?;
        let mut heads = self.client.get_checkpoints().await?.checkpoints;
        heads
            .retain(|head| self.roster.get_feed_writer(head.origin()).is_some_and(|writer| writer.keys.replica == key));
        self.build_command(OwnerCommand::Retire(Retirement { key, heads }))
    }

    /// Has this session's replica create its next key, and builds the record that admits it in place of the old one.
    pub async fn build_rotation(&self, rotate_witness_key: bool) -> Result<Record> {
        let command = self.client.prepare_rotation(&RotationRequest { witness: rotate_witness_key }).await?.order;
        let current_key = self.client.get_status().await?.replica.key;
        // The replica drafted this command, so it is checked before an owner's key signs it.
        let current_role = self.roster.get_member(current_key.public_bytes()).map(|member| member.role);
        let is_own_rotation = matches!(
            &command,
            OwnerCommand::Admit { role, replaces: Some(replaced), .. }
                if replaced.key == current_key && current_role == Some(*role)
        );
        if !is_own_rotation {
            return Err(OwnerError::UnexpectedRotation { replica: current_key.name().into() });
        }
        self.build_command(command)
    }

    /// Builds the record that has the outside witness at `url`, with the public key `key`, cosign every feed.
    pub fn build_external_witness(&self, key: VerifierKey, url: String) -> Result<Record> {
        self.build_command(OwnerCommand::ExternalWitness { key, url })
    }

    /// Returns the first `replica-N` that no member, past or present, and no effective invite has.
    fn find_unused_name(&self) -> String {
        let is_unused = |name: &String| {
            let mut commands = self.roster.effective_commands();
            let is_invited =
                commands.any(|(_, command)| matches!(command, OwnerCommand::Invite { key, .. } if key.name() == name));
            !is_invited && self.roster.members().iter().all(|member| member.name() != name)
        };
        (2..=u32::MAX).map(|number| format!("replica-{number}")).find(is_unused).unwrap_or_default()
    }

    fn select_role(&self, requested: Option<Role>) -> Result<Role> {
        let witnesses =
            self.roster.members().iter().filter(|member| member.is_active() && member.role == Role::Witness);
        let can_add_witness = witnesses.count() < MAX_WITNESSES;
        match requested {
            Some(Role::Witness) if !can_add_witness => Err(OwnerError::TooManyWitnesses),
            Some(role) => Ok(role),
            None if can_add_witness => Ok(Role::Witness),
            None => Ok(Role::Writer),
        }
    }

    /// Finds the one unretired replica or outside witness that `name_or_key` identifies.
    fn find_member_key(&self, name_or_key: &str) -> Result<VerifierKey> {
        let replicas = self.roster.members().iter().filter(|member| !matches!(member.status, MemberStatus::Retired(_)));
        let external_witnesses = self.roster.policy().witnesses().iter().filter(|witness| witness.url.is_some());
        let mut keys: Vec<_> = replicas
            .map(|member| &member.keys.replica)
            .chain(external_witnesses.map(|witness| &witness.key))
            .filter(|key| matches_name_or_key(key, name_or_key))
            .cloned()
            .collect();
        if keys.len() > 1 {
            return Err(OwnerError::AmbiguousMember { name: name_or_key.into(), keys });
        }
        keys.pop().ok_or_else(|| OwnerError::MemberNotFound { name: name_or_key.into() })
    }
}
