//! The register: the owner-signed TOML document that configures the signer's limits, purposes and requesters.
//!
//! An omitted setting has the value shown in [`REGISTER_TEMPLATE`]. Members parse the register when they replay a feed,
//! so those defaults and the validation rules are part of the format.

mod config;
mod error;
mod values;

use std::{collections::BTreeMap, str::FromStr};

use counterfoil_verify::{VerifierKey, leaf::validate_name};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use toml::Spanned;

pub use self::{
    config::{LockoutConfig, ProbationConfig, PurposeConfig, PurposeKind, RequesterConfig, SignerLimits},
    error::{RegisterError, RegisterParseError},
    values::{Budget, DurationMillis, KeyBackend, MILLIS_PER_DAY, MILLIS_PER_SECOND},
};
use crate::limits::{
    MAX_ORIGIN_BYTES, MAX_PENDING_REQUESTS, MAX_REGISTER_BYTES, MAX_REGISTER_ESCAPES, MAX_REGISTER_PURPOSES,
};

/// A register that lists every default and has no requesters.
pub const REGISTER_TEMPLATE: &str = include_str!("register/template.toml");
const FORMAT: &str = "counterfoil/register/v1";
const MAX_FRESHNESS_WINDOW: DurationMillis = DurationMillis::from_seconds(600);
const MAX_CAPABILITY_TTL: DurationMillis = DurationMillis(MILLIS_PER_DAY);
/// The characters that [`MAX_REGISTER_ESCAPES`] limits.
const ESCAPED_CHARS: [char; 5] = ['"', '\\', '\n', '\r', '\t'];
/// Any `go` counts as approval, so values that look like a denial are rejected.
const NEGATIVE_APPROVALS: [&str; 6] = ["false", "no", "n", "none", "off", "0"];

/// A parsed and validated register. It serializes as its text.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Register {
    /// The text that the owners signed, or an empty string if they have not signed a register.
    pub text: String,
    pub limits: SignerLimits,
    pub probation: ProbationConfig,
    pub lockout: LockoutConfig,
    pub purposes: BTreeMap<String, PurposeConfig>,
    pub requesters: BTreeMap<String, RequesterConfig>,
}

/// The TOML structure of a register, with the positions that error messages need.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    format: Spanned<String>,
    signer: Option<Spanned<SignerLimits>>,
    #[serde(default)]
    probation: ProbationConfig,
    lockout: Option<Spanned<LockoutConfig>>,
    #[serde(default)]
    purpose: BTreeMap<Spanned<String>, PurposeConfig>,
    #[serde(default)]
    requester: BTreeMap<Spanned<String>, RequesterConfig>,
}

impl FromStr for Register {
    type Err = RegisterParseError;

    fn from_str(text: &str) -> Result<Self, RegisterParseError> {
        let error_at = |offset: usize, cause: RegisterError| RegisterParseError::new(text, offset, cause);
        if text.len() > MAX_REGISTER_BYTES {
            return Err(error_at(MAX_REGISTER_BYTES, RegisterError::TooLarge { size: text.len() }));
        }
        if let Some((offset, _)) = text.match_indices(ESCAPED_CHARS).nth(MAX_REGISTER_ESCAPES) {
            return Err(error_at(offset, RegisterError::TooManyEscapes));
        }
        let document: Document = toml::from_str(text).map_err(|error| {
            error_at(error.span().unwrap_or_default().start, RegisterError::Toml { message: error.message().into() })
        })?;
        if document.format.get_ref() != FORMAT {
            let offset = document.format.span().start;
            let cause = RegisterError::UnsupportedFormat { actual: document.format.into_inner(), expected: FORMAT };
            return Err(error_at(offset, cause));
        }

        let mut register = Self { text: text.into(), probation: document.probation, ..Self::default() };
        if let Some(limits) = document.signer {
            validate_limits(limits.get_ref()).map_err(|cause| error_at(limits.span().start, cause))?;
            register.limits = limits.into_inner();
        }
        if let Some(lockout) = document.lockout {
            validate_lockout(lockout.get_ref()).map_err(|cause| error_at(lockout.span().start, cause))?;
            register.lockout = lockout.into_inner();
        }
        for (name, purpose) in document.purpose {
            register.validate_purpose(name.get_ref(), &purpose).map_err(|cause| error_at(name.span().start, cause))?;
            register.purposes.insert(name.into_inner(), purpose);
        }
        for (name, requester) in document.requester {
            register
                .validate_requester(name.get_ref(), &requester)
                .map_err(|cause| error_at(name.span().start, cause))?;
            register.requesters.insert(name.into_inner(), requester);
        }
        Ok(register)
    }
}

impl Register {
    /// Checks that `config` is valid, and can be added to the purposes that are already in this register.
    fn validate_purpose(&self, name: &str, config: &PurposeConfig) -> Result<(), RegisterError> {
        validate_name(name).map_err(RegisterError::InvalidName)?;
        let purpose = name.to_owned();
        let is_checkpoint = config.kind == PurposeKind::Checkpoint;
        let has_external_key = config.key_backend != KeyBackend::File;
        if self.purposes.len() == MAX_REGISTER_PURPOSES {
            return Err(RegisterError::TooManyPurposes);
        }
        if config.kind == PurposeKind::Capability && has_external_key {
            return Err(RegisterError::CapabilityWithKey { purpose });
        }
        if is_checkpoint && matches!(config.key_backend, KeyBackend::Kms(_)) {
            return Err(RegisterError::CheckpointWithKms { purpose });
        }
        match &config.origin {
            None if is_checkpoint => return Err(RegisterError::MissingOrigin { purpose }),
            Some(_) if !is_checkpoint => return Err(RegisterError::UnexpectedOrigin { purpose }),
            Some(origin) if !is_valid_origin(origin) => return Err(RegisterError::InvalidOrigin { purpose }),
            _ => {}
        }
        if let Some(approval) = &config.owner_approval
            && NEGATIVE_APPROVALS.contains(&approval.trim().to_lowercase().as_str())
        {
            return Err(RegisterError::NegativeApproval { purpose, approval: approval.clone() });
        }
        let hold_timeout = self.limits.hold_timeout;
        if let Some(destination_hold) = config.destination_hold.filter(|duration| *duration >= hold_timeout) {
            return Err(RegisterError::DestinationHoldTooLong { purpose, destination_hold, hold_timeout });
        }
        if config.max_ttl > MAX_CAPABILITY_TTL {
            return Err(RegisterError::MaxTtlTooLong { purpose, max_ttl: config.max_ttl });
        }
        if has_external_key
            && let Some((other, _)) = self.purposes.iter().find(|(_, other)| other.key_backend == config.key_backend)
        {
            return Err(RegisterError::SharedPurposeKey { purpose, other_purpose: other.clone() });
        }
        Ok(())
    }

    /// Checks that `config` is valid, and can be added to the requesters that are already in this register.
    fn validate_requester(&self, name: &str, config: &RequesterConfig) -> Result<(), RegisterError> {
        validate_name(name).map_err(RegisterError::InvalidName)?;
        let requester = name.to_owned();
        let key = &config.key;
        if let Some(purpose) = config.purposes.iter().find(|purpose| !self.purposes.contains_key(*purpose)) {
            return Err(RegisterError::UnknownPurpose { requester, purpose: purpose.clone() });
        }
        if key.name() != name || !key.is_signature_key() {
            return Err(RegisterError::RequesterKeyMismatch { requester, key_name: key.name().into() });
        }
        if let Some((other, _)) =
            self.requesters.iter().find(|(_, other)| other.key.public_bytes() == key.public_bytes())
        {
            return Err(RegisterError::SharedRequesterKey { requester, other_requester: other.clone() });
        }
        Ok(())
    }
}

fn validate_limits(limits: &SignerLimits) -> Result<(), RegisterError> {
    if limits.freshness_window > MAX_FRESHNESS_WINDOW {
        return Err(RegisterError::FreshnessWindowTooLong { window: limits.freshness_window });
    }
    if !(1..=MAX_PENDING_REQUESTS).contains(&limits.inbox_capacity) {
        return Err(RegisterError::InvalidInboxCapacity { capacity: limits.inbox_capacity });
    }
    Ok(())
}

fn validate_lockout(config: &LockoutConfig) -> Result<(), RegisterError> {
    if config.initial_duration > config.max_duration {
        return Err(RegisterError::InitialLockoutTooLong {
            initial: config.initial_duration,
            max: config.max_duration,
        });
    }
    if config.violation_limit == 0 {
        return Err(RegisterError::ZeroViolationLimit);
    }
    Ok(())
}

/// The prefix `counterfoil/` is reserved, so that a purpose's key cannot sign a checkpoint for a cluster's own feed.
fn is_valid_origin(origin: &str) -> bool {
    VerifierKey::is_valid_name(origin) && origin.len() <= MAX_ORIGIN_BYTES && !origin.starts_with("counterfoil/")
}

impl Serialize for Register {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for Register {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        if text.is_empty() { Ok(Self::default()) } else { text.parse().map_err(de::Error::custom) }
    }
}
