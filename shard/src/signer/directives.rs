//! Applies owner directives and pins purposes' keys. On error, the signer is unchanged.

use std::sync::Arc;

use counterfoil_verify::{
    Hash,
    leaf::{Time, validate_name},
    record::{Change, Record},
    shard::{DirectiveAction, DirectiveSignatures, Epoch, Mode},
    text,
};

use super::{PendingRequest, PurposeRecord, Signer, lifecycle::RequesterEvent, rules::hash_purpose};
use crate::{
    error::{DirectiveError, ShardError},
    limits::{MAX_FORMER_KEYS, MAX_POLICIES, MAX_PURPOSE_RECORDS, MAX_REQUESTER_RECORDS},
    register::{KeyBackend, Register},
    stored_text::{PurposeState, RequestState, RequesterState},
};

impl Signer {
    /// Verifies that enough of the directive signers of `epoch` signed `directive`, and applies it.
    pub fn apply_directive(&mut self, epoch: &Epoch, now: Time, directive: &Record) -> Result<(), ShardError> {
        let not_a_directive = || DirectiveError::NotADirective { record: directive.id() };
        let Change::Directive { shard, prior_directive_count, action } = directive.change() else {
            return Err(not_a_directive().into());
        };
        if *shard != epoch.shard {
            return Err(DirectiveError::WrongShard { actual: shard.clone(), expected: epoch.shard.clone() }.into());
        }
        let signatures = DirectiveSignatures::count(directive, epoch, None).ok_or_else(not_a_directive)?;
        signatures.require_complete().map_err(DirectiveError::Unauthorized)?;
        if !self.is_directive_current(action, *prior_directive_count) {
            let proposed_at = *prior_directive_count;
            return Err(DirectiveError::Outdated { proposed_at, current_count: self.directive_count }.into());
        }

        // An action can fail after it has changed some state, so it is applied to a copy.
        let mut updated = self.clone();
        if !matches!(action, DirectiveAction::Release { .. }) {
            updated.directive_count += 1;
        }
        updated.apply_action(now, action, directive.id())?;
        *self = updated;
        Ok(())
    }

    /// Anyone can copy a directive from the log, so none may take effect twice. Most must therefore name the current
    /// directive count. A kill must not fail because another directive was applied first, so it stays valid until a kill
    /// of its purpose is lifted. A release is tied to one hold instead.
    fn is_directive_current(&self, action: &DirectiveAction, prior_directive_count: u64) -> bool {
        match action {
            DirectiveAction::Kill { purpose } => {
                self.purposes.get(purpose).is_none_or(|record| prior_directive_count >= record.directive_count_at_lift)
            }
            DirectiveAction::Release { .. } => true,
            _ => prior_directive_count == self.directive_count,
        }
    }

    fn apply_action(&mut self, now: Time, action: &DirectiveAction, directive_id: Hash) -> Result<(), ShardError> {
        let directive_count = self.directive_count;
        match action {
            DirectiveAction::Register { text } => {
                let register = text.parse().map_err(|error| DirectiveError::InvalidRegister(Box::new(error)))?;
                self.replace_register(now, register)
            }
            DirectiveAction::Mode { purpose, mode } => self.update_purpose(purpose, |record| {
                if record.is_killed {
                    return Err(DirectiveError::PurposeKilled { purpose: purpose.clone() });
                }
                record.owner_mode = Some(*mode);
                record.alarm_request_id = None;
                Ok(())
            }),
            DirectiveAction::Kill { purpose } => self.update_purpose(purpose, |record| {
                if record.is_killed {
                    return Err(DirectiveError::AlreadyKilled { purpose: purpose.clone() });
                }
                record.is_killed = true;
                Ok(())
            }),
            DirectiveAction::LiftKill { purpose } => self.update_purpose(purpose, |record| {
                if !record.is_killed {
                    return Err(DirectiveError::NotKilled { purpose: purpose.clone() });
                }
                record.is_killed = false;
                record.owner_mode = Some(Mode::Shadow);
                record.directive_count_at_lift = directive_count;
                Ok(())
            }),
            DirectiveAction::Reinstate { requester } => match self.requesters.get_mut(requester) {
                Some(record) if record.state == RequesterState::Suspended => {
                    record.advance_state(&self.register, now, RequesterEvent::Reinstated)
                }
                _ => Err(DirectiveError::NotSuspended { requester: requester.clone() }.into()),
            },
            DirectiveAction::Release { request } => Ok(self.release_hold(*request, directive_id)?),
            DirectiveAction::Policy { name, sha256 } => Ok(self.approve_policy(name, *sha256)?),
            DirectiveAction::Freeze { .. } => Err(DirectiveError::UnexpectedFreeze.into()),
        }
    }

    /// Calls `update` on the record of `purpose`, which must be in the register, and then advances its state.
    fn update_purpose(
        &mut self,
        purpose: &str,
        update: impl FnOnce(&mut PurposeRecord) -> Result<(), DirectiveError>,
    ) -> Result<(), ShardError> {
        let is_registered = self.register.purposes.contains_key(purpose);
        let Some(record) = self.purposes.get_mut(purpose).filter(|_| is_registered) else {
            return Err(DirectiveError::UnknownPurpose { purpose: purpose.into() }.into());
        };
        update(record)?;
        record.advance_state(&self.register, purpose)
    }

    /// Ends one hold of the request `id`: its probation hold if it has one, and otherwise its destination hold.
    fn release_hold(&mut self, id: Hash, directive_id: Hash) -> Result<(), DirectiveError> {
        let directive_hash = directive_id.prefix_u64();
        let is_releasable = |pending: &&mut PendingRequest| {
            pending.state == RequestState::Held && !pending.is_released && pending.cleared_by != Some(directive_hash)
        };
        let pending = self.pending_requests.get_mut(&id).filter(is_releasable).ok_or(DirectiveError::NotHeld { id })?;
        match self.requesters.get_mut(&pending.requester) {
            Some(record) if record.has_probation_hold(&pending.purpose) => {
                record.cleared_purpose_hashes.push(hash_purpose(&pending.purpose));
                pending.cleared_by = Some(directive_hash);
            }
            _ => pending.is_released = true,
        }
        Ok(())
    }

    fn approve_policy(&mut self, name: &str, sha256: Hash) -> Result<(), DirectiveError> {
        validate_name(name).map_err(|error| DirectiveError::InvalidPolicyName(Box::new(error)))?;
        self.policies.insert(name.into(), sha256);
        if self.policies.len() > MAX_POLICIES {
            return Err(DirectiveError::TooManyPolicies { name: name.into() });
        }
        Ok(())
    }

    /// Installs `register`, retiring the purposes and requesters that it no longer lists.
    fn replace_register(&mut self, now: Time, register: Register) -> Result<(), ShardError> {
        self.migrate_purposes(&register)?;
        for (name, record) in &mut self.requesters {
            if !register.requesters.contains_key(name) {
                record.advance_state(&register, now, RequesterEvent::Removed)?;
            }
        }
        self.create_records(&register)?;
        for pending in self.pending_requests.values_mut() {
            let old_key = self.register.requesters.get(&pending.requester).map(|config| &config.key);
            let new_key = register.requesters.get(&pending.requester).map(|config| &config.key);
            pending.is_key_replaced |= old_key != new_key;
        }
        self.register = Arc::new(register);
        Ok(())
    }

    /// Checks each current purpose's change in `new_register`, and updates its record.
    fn migrate_purposes(&mut self, new_register: &Register) -> Result<(), ShardError> {
        for (name, old_config) in &self.register.purposes {
            let new_config = new_register.purposes.get(name);
            if new_config.is_some_and(|config| config.kind != old_config.kind || config.origin != old_config.origin) {
                return Err(DirectiveError::PurposeRedefined { purpose: name.clone() }.into());
            }
            let record = self.purposes.entry(name.clone()).or_default();
            let is_rekeyed = new_config.is_some_and(|config| config.key_backend != old_config.key_backend);
            let can_stay_armed = !is_rekeyed && new_config.is_some_and(|config| config.can_be_armed());
            if record.state == PurposeState::Armed && !can_stay_armed {
                return Err(DirectiveError::PurposeArmed { purpose: name.clone() }.into());
            }
            if is_rekeyed {
                record.unpin_key(&old_config.key_backend);
            }
            if record.former_key_hashes.len() > MAX_FORMER_KEYS {
                return Err(DirectiveError::TooManyFormerKeys { purpose: name.clone() }.into());
            }
            record.advance_state(new_register, name)?;
        }
        // An enrolled purpose has no transition to `retired`. It has never signed, so its record can be deleted.
        self.purposes
            .retain(|name, record| record.state != PurposeState::Enrolled || new_register.purposes.contains_key(name));
        Ok(())
    }

    /// Creates a record for each new purpose and requester in `register`. A retired name cannot be reused.
    fn create_records(&mut self, register: &Register) -> Result<(), DirectiveError> {
        for name in register.purposes.keys() {
            let record = self.purposes.entry(name.clone()).or_default();
            if record.state == PurposeState::Retired {
                return Err(DirectiveError::PurposeRetired { purpose: name.clone() });
            }
        }
        for name in register.requesters.keys() {
            let record = self.requesters.entry(name.clone()).or_default();
            if record.state == RequesterState::Retired {
                return Err(DirectiveError::RequesterRetired { requester: name.clone() });
            }
        }
        let requester_count = self.requesters.len();
        let purpose_count = self.purposes.len();
        if requester_count > MAX_REQUESTER_RECORDS || purpose_count > MAX_PURPOSE_RECORDS {
            return Err(DirectiveError::TooManyRecords { requester_count, purpose_count });
        }
        Ok(())
    }

    /// Returns true if `key_id` is a current or former key of any purpose other than `excluded_purpose`.
    pub fn is_key_used(&self, key_id: &str, excluded_purpose: Option<&str>) -> bool {
        let key_hash = hash_key_id(key_id);
        self.purposes
            .iter()
            .filter(|(name, _)| Some(name.as_str()) != excluded_purpose)
            .any(|(_, record)| record.key_id.as_deref() == Some(key_id) || record.former_key_hashes.contains(&key_hash))
    }

    /// Sets the key of a purpose that has none. The key must not be the shard's key or another purpose's.
    pub fn pin_key(&mut self, epoch: &Epoch, purpose: &str, key_id: &str) -> Result<(), ShardError> {
        let is_shard_key = key_id.ends_with(&text::encode_base64(epoch.key.public_bytes()));
        if is_shard_key || self.is_key_used(key_id, Some(purpose)) {
            return Err(ShardError::KeyInUse { purpose: purpose.into() });
        }
        let Some(record) = self.purposes.get_mut(purpose).filter(|record| record.key_id.is_none()) else {
            return Err(ShardError::KeyNotPinnable { purpose: purpose.into() });
        };
        record.key_id = Some(key_id.into());
        Ok(())
    }
}

impl PurposeRecord {
    /// Clears the pinned key, which is stored in `backend`. A register could assign a PKCS#11 or KMS key to another
    /// purpose, so such a key is recorded as a former key.
    fn unpin_key(&mut self, backend: &KeyBackend) {
        let key_id = self.key_id.take();
        if let Some(key_id) = key_id
            && *backend != KeyBackend::File
        {
            self.former_key_hashes.push(hash_key_id(&key_id));
        }
    }
}

fn hash_key_id(key_id: &str) -> u64 {
    Hash::digest(key_id).prefix_u64()
}
