//! Runs the state machines of requesters and purposes.
//!
//! Neither checks the guard `owner-arm`. Only directives enable the transitions that have it, and
//! [`Signer::apply_directive`] has already verified their signatures.

use counterfoil_verify::{leaf::Time, shard::Mode};

use super::{
    PurposeRecord, RequesterRecord, Signer,
    transitions::{PURPOSE_MACHINE, REQUESTER_MACHINE},
};
use crate::{
    error::{DirectiveError, ShardError},
    register::{MILLIS_PER_DAY, MILLIS_PER_SECOND, PurposeConfig, Register},
    state_machine::{
        Fact,
        FactValue::{Bool, Number, Text},
        Facts,
    },
    stored_text::{Guard, RequesterState},
};

/// An input to the requester machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RequesterEvent {
    /// One of the requester's requests was admitted.
    Admitted,
    /// A lockout started.
    LockedOut,
    /// The owners reinstated the requester.
    Reinstated,
    /// A new register does not list the requester.
    Removed,
}

impl RequesterRecord {
    /// Returns true unless the requester is suspended or retired.
    pub fn can_send_requests(&self) -> bool {
        !matches!(self.state, RequesterState::Suspended | RequesterState::Retired)
    }

    /// Applies transitions for `event` until none is enabled.
    pub(super) fn advance_state(
        &mut self,
        register: &Register,
        now: Time,
        event: RequesterEvent,
    ) -> Result<(), ShardError> {
        while let Some(transition) =
            REQUESTER_MACHINE.find_transition(self.state, &self.compute_facts(register, now, event))?
        {
            if self.state == RequesterState::Suspended {
                self.lockout_seconds = 0;
                self.locked_until = Time(0);
                self.cleared_purpose_hashes.clear();
            }
            self.state = transition.to;
            if self.state == RequesterState::Probation {
                self.probation_started_at = now;
            }
        }
        Ok(())
    }

    fn compute_facts(&self, register: &Register, now: Time, event: RequesterEvent) -> Facts {
        let probation_days = u64::from(register.probation.days);
        let count_days_since = |time: Time| now.0.saturating_sub(time.0) / MILLIS_PER_DAY;
        // Only a new lockout counts, so that lowering `lockout.max` does not suspend a requester for an old one.
        let lockout_seconds = if event == RequesterEvent::LockedOut { self.lockout_seconds } else { 0 };
        // Only recent refusals count, so that one refusal does not extend probation forever.
        let has_recent_refusal = self.last_rule_refusal.is_some_and(|time| count_days_since(time) < probation_days);
        Facts::from_values([
            (Fact::RegisterDropped, Bool(event == RequesterEvent::Removed)),
            (Fact::RequestsAdmitted, Number((event == RequesterEvent::Admitted).into())),
            (Fact::LockoutSeconds, Number(lockout_seconds)),
            (Fact::LockoutMax, Number(register.lockout.max_duration.as_seconds())),
            (Fact::AgeDays, Number(count_days_since(self.probation_started_at))),
            (Fact::ProbationDays, Number(probation_days)),
            (Fact::RuleRefusals, Number(has_recent_refusal.into())),
            (Fact::OwnerReinstated, Bool(event == RequesterEvent::Reinstated)),
        ])
    }
}

impl PurposeRecord {
    /// Applies transitions until none is enabled. `purpose` is the name of this record's purpose.
    pub(super) fn advance_state(&mut self, register: &Register, purpose: &str) -> Result<(), ShardError> {
        let config = register.purposes.get(purpose);
        let owner_mode = match self.owner_mode {
            None => "none",
            Some(Mode::Shadow) => "shadow",
            Some(Mode::Armed) => "armed",
        };
        let facts = Facts::from_values([
            (Fact::OwnerMode, Text(owner_mode)),
            (Fact::Kill, Bool(self.is_killed)),
            (Fact::RegisterDropped, Bool(config.is_none())),
        ]);
        while let Some(transition) = PURPOSE_MACHINE.find_transition(self.state, &facts)? {
            if transition.guards.contains(&Guard::SignOwnerGo) && !config.is_some_and(PurposeConfig::can_be_armed) {
                return Err(DirectiveError::MissingOwnerApproval { purpose: purpose.into() }.into());
            }
            self.state = transition.to;
            self.shadow_head = None;
        }
        Ok(())
    }
}

impl Signer {
    /// Locks out `requester` for twice as long as its previous lockout, within the register's bounds. A lockout of the
    /// maximum length suspends it.
    pub fn lock_out_requester(&mut self, now: Time, requester: &str) -> Result<(), ShardError> {
        let config = &self.register.lockout;
        let Some(record) = self.requesters.get_mut(requester) else {
            return Err(ShardError::LockoutOfUnknownRequester { requester: requester.into() });
        };
        let is_reset = now.0 > record.locked_until.0.saturating_add(config.reset_after.0);
        let previous_millis = if is_reset { 0 } else { record.lockout_seconds * MILLIS_PER_SECOND };
        let lockout_millis = (previous_millis * 2).clamp(config.initial_duration.0, config.max_duration.0);
        record.lockout_seconds = lockout_millis / MILLIS_PER_SECOND;
        record.locked_until = Time(now.0.saturating_add(record.lockout_seconds * MILLIS_PER_SECOND));
        record.advance_state(&self.register, now, RequesterEvent::LockedOut)
    }
}
