//! C2SP tlog-policy files: which logs to trust, and whose cosignatures to require.
//!
//! ```text
//! # owner-record <hex>
//! # owner <vkey>
//! log <vkey>
//! witness <name> <vkey> [<url>]
//! group <name> <threshold> <member>...
//! quorum <name>
//! ```
//!
//! The two comment lines are Counterfoil's, and other tools skip them. They pin the owners, and the owner record from
//! which the keys of new feeds may be derived.

mod parser;

use std::fmt;

use crate::{Error, Hash, Result, SignedCheckpoint, VerifierKey, leaf::Time, quorum::majority_size, text};

/// The argument of a `quorum` line that requires no cosignature. No witness or group may have this name.
pub(crate) const NO_QUORUM_NAME: &str = "none";
/// The name of the group of a derived policy. Replica names have no colon, so it cannot collide with one.
const MAJORITY_GROUP_NAME: &str = "replicas:majority";

/// A witness that a policy lists.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Witness {
    /// The witness's name within the policy.
    pub name: String,
    /// The key that verifies the witness's cosignatures.
    pub key: VerifierKey,
    /// The URL at which the witness accepts checkpoints.
    pub url: Option<String>,
}

/// A group is satisfied if at least `threshold` of its members are. Members are witnesses or earlier groups.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Group {
    name: String,
    threshold: usize,
    members: Vec<String>,
}

/// The keys and the quorum that a verifier has pinned.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Policy {
    pub(crate) logs: Vec<VerifierKey>,
    pub(crate) witnesses: Vec<Witness>,
    /// In order of definition, so each group follows its members.
    groups: Vec<Group>,
    /// The witness or group that must be satisfied, or `None` for `quorum none`.
    quorum: Option<String>,
    pub(crate) owners: Vec<VerifierKey>,
    pub(crate) owner_record: Option<Hash>,
}

impl Policy {
    /// The keys of the listed logs. Each key's name is its log's origin.
    pub fn logs(&self) -> &[VerifierKey] {
        &self.logs
    }

    /// The listed witnesses.
    pub fn witnesses(&self) -> &[Witness] {
        &self.witnesses
    }

    /// The keys of the listed owners.
    pub fn owners(&self) -> &[VerifierKey] {
        &self.owners
    }

    /// A hash of the policy's normalized text, for comparison out of band. Layout and other comments do not affect it.
    pub fn fingerprint(&self) -> Hash {
        Hash::digest(self.to_string())
    }

    /// Returns true if the witnesses for which `has_cosigned` holds meet the quorum.
    pub fn is_quorum_met(&self, has_cosigned: impl Fn(&VerifierKey) -> bool) -> bool {
        let Some(quorum) = &self.quorum else { return true };
        let cosigners = self.witnesses.iter().filter(|witness| has_cosigned(&witness.key));
        let mut satisfied_names: Vec<&String> = cosigners.map(|witness| &witness.name).collect();
        for group in &self.groups {
            let satisfied_count = group.members.iter().filter(|member| satisfied_names.contains(member)).count();
            if satisfied_count >= group.threshold {
                satisfied_names.push(&group.name);
            }
        }
        satisfied_names.contains(&quorum)
    }

    /// Returns the latest time such that the witnesses that cosigned then or later meet the quorum.
    pub fn get_quorum_time(&self, get_cosignature_time: impl Fn(&VerifierKey) -> Option<Time>) -> Option<Time> {
        let times = self.witnesses.iter().filter_map(|witness| get_cosignature_time(&witness.key));
        times.filter(|time| self.is_quorum_met(|key| get_cosignature_time(key) >= Some(*time))).max()
    }

    /// Describes the quorum, as in `2 of (a, b, c)`.
    pub fn describe_quorum(&self) -> String {
        self.quorum.as_ref().map_or_else(|| "no witness".into(), |name| self.describe_member(name))
    }

    /// The smallest number of witnesses that can meet the quorum.
    pub fn min_cosigner_count(&self) -> usize {
        self.quorum.as_ref().map_or(0, |name| self.count_min_cosigners(name))
    }

    /// Describes how this policy accepts evidence that the cluster's `current` policy rejects, if it does.
    pub fn describe_weakness(&self, current: &Self, retired_keys: &[VerifierKey]) -> Option<String> {
        if let Some(witness) = self.witnesses.iter().find(|witness| retired_keys.contains(&witness.key)) {
            return Some(format!("it still counts the retired witness {}", witness.key.label()));
        }
        if self.min_cosigner_count() < current.min_cosigner_count() {
            let pinned_quorum = self.describe_quorum();
            return Some(format!(
                "it accepts {pinned_quorum}, where the cluster now needs {}",
                current.describe_quorum()
            ));
        }
        if self.owner_record.is_some() && self.owner_record != current.owner_record {
            return Some("the cluster's owners have changed since it was written".into());
        }
        None
    }

    /// Returns a listed log key that signed `checkpoint`. One origin may have several keys, and an invalid signature of
    /// any of them is an error.
    pub(crate) fn find_listed_signer(&self, checkpoint: &SignedCheckpoint) -> Result<&VerifierKey> {
        let mut signer = None;
        let mut first_unsigned_key = None;
        let mut unsupported_error = None;
        for key in self.logs.iter().filter(|key| key.name() == checkpoint.origin()) {
            match checkpoint.note().verify_signatures_by(key) {
                Ok(Some(_)) => signer = Some(key),
                Ok(None) => first_unsigned_key = first_unsigned_key.or(Some(key)),
                Err(error @ Error::Unsupported(_)) => unsupported_error = Some(error),
                Err(error) => return Err(error),
            }
        }
        match (signer, unsupported_error, first_unsigned_key) {
            (Some(key), ..) => Ok(key),
            (None, Some(error), _) => Err(error),
            (None, None, Some(key)) => Err(Error::Unsigned(key.label())),
            (None, None, None) => Err(Error::UnknownLog(checkpoint.origin().into())),
        }
    }

    /// Returns true if a listed witness has the public bytes of `key`, under any name or type.
    pub(crate) fn has_witness_key(&self, key: &VerifierKey) -> bool {
        self.witnesses.iter().any(|witness| witness.key.public_bytes() == key.public_bytes())
    }

    /// Sets the quorum to a majority of the witnesses listed so far.
    pub(crate) fn require_witness_majority(&mut self) {
        let members: Vec<String> = self.witnesses.iter().map(|witness| witness.name.clone()).collect();
        self.groups =
            vec![Group { name: MAJORITY_GROUP_NAME.into(), threshold: majority_size(members.len()), members }];
        self.quorum = Some(MAJORITY_GROUP_NAME.into());
    }

    fn find_group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.name == name)
    }

    /// Describes the witness or group `name`.
    fn describe_member(&self, name: &str) -> String {
        let Some(group) = self.find_group(name) else { return name.into() };
        let members: Vec<_> = group.members.iter().map(|member| self.describe_member(member)).collect();
        format!("{} of ({})", group.threshold, members.join(", "))
    }

    /// Returns the smallest number of witnesses that satisfies the witness or group `name`.
    fn count_min_cosigners(&self, name: &str) -> usize {
        let Some(group) = self.find_group(name) else { return 1 };
        let mut member_counts: Vec<_> = group.members.iter().map(|member| self.count_min_cosigners(member)).collect();
        member_counts.sort_unstable();
        member_counts.iter().take(group.threshold).sum()
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(owner_record) = &self.owner_record {
            writeln!(formatter, "# owner-record {owner_record}")?;
        }
        for owner in &self.owners {
            writeln!(formatter, "# owner {owner}")?;
        }
        for log in &self.logs {
            writeln!(formatter, "log {log}")?;
        }
        for Witness { name, key, url } in &self.witnesses {
            match url {
                Some(url) => writeln!(formatter, "witness {name} {key} {url}")?,
                None => writeln!(formatter, "witness {name} {key}")?,
            }
        }
        for Group { name, threshold, members } in &self.groups {
            writeln!(formatter, "group {name} {threshold} {}", members.join(" "))?;
        }
        writeln!(formatter, "quorum {}", self.quorum.as_deref().unwrap_or(NO_QUORUM_NAME))
    }
}

text::impl_serde_as_text!(Policy);
