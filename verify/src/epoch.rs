//! The epoch record: who holds a shard's key, who cosigns its feed, and where the previous epoch's feed ends.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    Checkpoint, Hash, Result, VerifierKey,
    error::EpochError,
    fencing::{EpochNumber, FencingToken},
    leaf::validate_name,
    quorum::MAX_WITNESSES,
};

const ORIGIN_PREFIX: &str = "counterfoil/shard:";
/// The maximum number of characters in a ceremony's reason.
const MAX_REASON_LENGTH: usize = 200;
/// Tokens stay below this value, so that a JSON parser that uses doubles reads them exactly.
const TOKEN_LIMIT: FencingToken = FencingToken(1 << 53);

/// Returns the origin of the feed of the epoch that the record `record_id` begins.
pub fn derive_epoch_origin(shard: &str, record_id: &Hash) -> String {
    format!("{ORIGIN_PREFIX}{shard}/{record_id:.32}")
}

/// Returns true if `origin` names a shard's feed. A replica's origin cannot match, since replica names have no colon.
pub fn is_epoch_origin(origin: &str) -> bool {
    origin.starts_with(ORIGIN_PREFIX)
}

/// A member of a shard's group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct EpochMember {
    /// The replica's name.
    pub name: String,
    /// The replica's witness key, which identifies the member.
    pub witness: VerifierKey,
    /// Whether the member may be the minter.
    #[serde(rename = "mints")]
    pub can_mint: bool,
    /// The boot id of the member's process when the record was created. No earlier process can have taken part in the
    /// epoch, so that process does not need to catch up before it votes.
    #[serde(rename = "boot")]
    pub boot_id: Option<u64>,
}

/// How many machines and owners must sign for a shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Thresholds {
    /// The number of machines that must sign a batch.
    pub m_code: u16,
    /// The number of machines that hold the key or a share of it.
    pub n_code: u16,
    /// The number of owners who must sign a change of register or policy.
    pub m_pol: u16,
    /// The number of owners who may sign such a change.
    pub n_pol: u16,
}

/// Where a minter commits a batch before it sends the batch's checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum Fence {
    /// On the minter's disk. Changing the minter takes a ceremony.
    Embedded,
    /// In etcd, which also elects the minter among the members that can mint.
    Etcd,
}

/// Where the private key of a shard's feed is stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum Custody {
    /// In a file on each member that can mint.
    File,
    /// In a PKCS#11 token, under this label.
    Pkcs11(String),
    /// As FROST shares, one for each member.
    Frost,
}

/// The content of an epoch record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Epoch {
    /// The shard's name.
    pub shard: String,
    /// The previous record's epoch number plus one. The first is 1.
    pub epoch: EpochNumber,
    /// The fencing token of the epoch's first batch.
    pub token: FencingToken,
    /// The id of the previous epoch record.
    pub previous: Option<Hash>,
    /// The ids of the records that tied with `previous`, and that this record supersedes.
    pub overrules: Vec<Hash>,
    /// Whether the record takes effect without the previous group's endorsement.
    pub forced: bool,
    /// The reason for the ceremony, in one sentence.
    pub reason: String,
    /// The key that signs the epoch's feed. Its signatures carry the feed's origin as their name.
    pub key: VerifierKey,
    /// Where the private key is stored.
    pub custody: Custody,
    /// Where batches are committed.
    pub fence: Fence,
    /// The replicas that cosign the epoch's feed.
    pub group: Vec<EpochMember>,
    /// How many signatures batches and directives need.
    pub thresholds: Thresholds,
    /// The `n_pol` owners who may sign directives.
    #[serde(rename = "stewards")]
    pub directive_signers: Vec<VerifierKey>,
    /// The heads at which the previous epoch's feed ends.
    pub cut: Vec<Checkpoint>,
    /// The hash of the signer state that the epoch starts from.
    pub state: Option<Hash>,
    /// The findings of steps 1 to 4 of the ceremony.
    pub evidence: Vec<String>,
    /// The preconditions that a forced ceremony could not check.
    pub unchecked: Vec<String>,
}

impl Epoch {
    /// Returns the index in `group` of the member whose witness key is `witness`.
    pub fn find_member_index(&self, witness: &VerifierKey) -> Option<usize> {
        self.group.iter().position(|member| member.witness == *witness)
    }

    /// Returns true if this is the same shard's next epoch after `previous`, with a higher token.
    pub fn is_successor_of(&self, previous: &Self) -> bool {
        self.shard == previous.shard
            && previous.epoch.0.checked_add(1) == Some(self.epoch.0)
            && self.token > previous.token
    }

    /// Checks that a ceremony's `reason` is one sentence of at most 200 characters.
    pub fn validate_reason(reason: &str) -> Result<()> {
        let reason = reason.trim();
        if reason.is_empty() || reason.chars().count() > MAX_REASON_LENGTH || reason.contains(char::is_control) {
            return Err(EpochError::InvalidReason.into());
        }
        // A full stop inside a sentence, as in "v1.2" or "e.g. a key", is not followed by a space and a capital.
        let second_sentence = reason
            .split_inclusive(['.', '!', '?'])
            .skip(1)
            .filter_map(|segment| segment.strip_prefix(' '))
            .find(|segment| segment.starts_with(char::is_uppercase));
        match second_sentence {
            Some(sentence) => Err(EpochError::SecondSentence(sentence.into()).into()),
            None => Ok(()),
        }
    }

    /// Checks every rule that does not depend on other records.
    pub fn validate(&self) -> Result<()> {
        validate_name(&self.shard)?;
        Self::validate_reason(&self.reason)?;
        for member in &self.group {
            validate_name(&member.name)?;
        }
        if !self.key.is_signature_key() {
            return Err(EpochError::InvalidKey(self.key.label()).into());
        }
        self.validate_counters()?;
        self.validate_group()?;
        Ok(self.validate_thresholds()?)
    }

    fn validate_counters(&self) -> Result<(), EpochError> {
        if self.previous.is_some() == (self.epoch == EpochNumber::FIRST) {
            return Err(EpochError::InvalidPrevious(self.epoch));
        }
        if self.epoch < EpochNumber::FIRST || !(FencingToken::FIRST..TOKEN_LIMIT).contains(&self.token) {
            return Err(EpochError::OutOfRange(self.epoch, self.token));
        }
        Ok(())
    }

    fn validate_group(&self) -> Result<(), EpochError> {
        let member_count = self.group.len();
        let witness_keys = self.group.iter().map(|member| &member.witness).filter(|key| key.is_cosignature_key());
        if !(1..=MAX_WITNESSES).contains(&member_count) || count_distinct_keys(witness_keys) != member_count {
            return Err(EpochError::InvalidGroup(member_count));
        }
        match (self.count_minters(), self.fence) {
            (1, _) | (2.., Fence::Etcd) => Ok(()),
            (minter_count, _) => Err(EpochError::InvalidMinterCount(minter_count)),
        }
    }

    fn validate_thresholds(&self) -> Result<(), EpochError> {
        let Thresholds { m_code, n_code, m_pol, n_pol } = self.thresholds;
        let is_code_threshold_valid = match self.custody {
            Custody::Frost => usize::from(n_code) == self.group.len() && (2..=n_code).contains(&m_code),
            Custody::File | Custody::Pkcs11(_) => usize::from(n_code) == self.count_minters() && m_code == 1,
        };
        if !is_code_threshold_valid {
            return Err(EpochError::InvalidCodeThreshold { m_code, n_code });
        }
        let is_policy_threshold_valid = (1..=n_pol).contains(&m_pol)
            && self.directive_signers.len() == usize::from(n_pol)
            && count_distinct_keys(&self.directive_signers) == usize::from(n_pol);
        if !is_policy_threshold_valid {
            return Err(EpochError::InvalidPolicyThreshold { m_pol, n_pol });
        }
        Ok(())
    }

    fn count_minters(&self) -> usize {
        self.group.iter().filter(|member| member.can_mint).count()
    }
}

/// Counts `keys` by their public bytes, so that one key under two names counts once.
pub(crate) fn count_distinct_keys<'a>(keys: impl IntoIterator<Item = &'a VerifierKey>) -> usize {
    keys.into_iter().map(VerifierKey::public_bytes).collect::<BTreeSet<_>>().len()
}
