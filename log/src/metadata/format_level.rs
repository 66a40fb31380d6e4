//! Format levels: the newest messages, records and entries that each member can read.
//!
//! A replica logs its level as a `format` entry in its own feed. A feature that needs a level calls
//! [`ClusterMetadata::require_format_level`](super::ClusterMetadata::require_format_level) before it sends or stores
//! anything that a replica below that level cannot read.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use counterfoil_verify::{
    VerifierKey,
    record::Role,
    roster::{Member, MemberStatus, Roster},
};
use serde::{Deserialize, Serialize};

/// The level that Counterfoil 0.1.0 reads. It is implied for a member that has logged no level.
pub const BASE_FORMAT_LEVEL: u32 = 1;
/// The level that this build reads.
pub const CURRENT_FORMAT_LEVEL: u32 = 2;

/// The body of a `format` entry. Unknown fields are ignored, so later levels may add some.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FormatEntry {
    /// The highest level that the feed's writer reads.
    pub level: u32,
    /// Orders one replica's entries without a clock. A restore starts a new feed, so entry indexes cannot.
    pub sequence: u64,
}

/// The format level of one member.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemberFormatLevel {
    /// The member's current replica key, whose name is the member's name.
    pub replica: VerifierKey,
    /// The highest level that the member reads.
    pub level: u32,
}

/// A feature needs a format level that some members have not logged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("format level {level} is required; upgrade or retire these replicas first: {}", replicas.join(", "))]
pub struct UpgradeRequired {
    /// The required level.
    pub level: u32,
    /// The names of the members below `level`, sorted.
    pub replicas: Vec<String>,
}

/// The `format` entries of every feed, and the member levels that follow from them.
#[derive(Debug, Clone, Default)]
pub(super) struct FormatLevels {
    /// The entries of each origin, with their indexes. The branches of a forked feed can share an index.
    entries: BTreeMap<Arc<str>, Vec<(u64, FormatEntry)>>,
    /// The deciding entry of each member that counts, if it has one.
    members: Vec<(VerifierKey, Option<FormatEntry>)>,
}

impl FormatLevels {
    /// Records entry `index` of `origin`. It takes effect at the next [`Self::update_members`].
    pub fn add_entry(&mut self, origin: &Arc<str>, index: u64, entry: FormatEntry) {
        self.entries.entry(origin.clone()).or_default().push((index, entry));
    }

    /// Whether entry `index` of `origin` has been recorded.
    pub fn contains_entry(&self, origin: &str, index: u64) -> bool {
        self.entries.get(origin).is_some_and(|entries| entries.iter().any(|(recorded, _)| *recorded == index))
    }

    /// Recomputes the level of every unretired member. Mirrors are left out, because they have no feed to log one in.
    pub fn update_members(&mut self, roster: &Roster) {
        let members = roster.members().iter();
        self.members = members
            .filter(|member| !matches!(member.status, MemberStatus::Retired(_)) && member.role != Role::Mirror)
            .map(|member| (member.keys.replica.clone(), self.find_deciding_entry(roster, member)))
            .collect();
    }

    /// The latest entry of the newest key in `member`'s lineage that has logged one.
    fn find_deciding_entry(&self, roster: &Roster, member: &Member) -> Option<FormatEntry> {
        roster.get_member_lineage(&member.keys.replica).find_map(|writer| self.find_latest_entry(roster, writer))
    }

    /// The entry with the highest sequence number in the feeds of one key. A tie goes to the lower level.
    fn find_latest_entry(&self, roster: &Roster, writer: &Member) -> Option<FormatEntry> {
        let is_written_by_key =
            |origin: &str| roster.get_feed_writer(origin).is_some_and(|member| member.keys == writer.keys);
        // A replaced key may have been stolen, so only the entries that the owners kept count.
        let is_kept = |origin: &str, index: u64| match &writer.status {
            MemberStatus::Retired(retirement) => {
                retirement.heads.iter().any(|kept| kept.origin() == origin && index < kept.head().size)
            }
            MemberStatus::Active | MemberStatus::Suspended => true,
        };
        self.entries
            .iter()
            .filter(|(origin, _)| is_written_by_key(origin))
            .flat_map(|(origin, entries)| entries.iter().filter(|(index, _)| is_kept(origin, *index)))
            .map(|(_, entry)| *entry)
            .max_by_key(|entry| (entry.sequence, Reverse(entry.level)))
    }

    pub fn list_member_levels(&self) -> impl Iterator<Item = MemberFormatLevel> {
        self.members.iter().map(|(key, entry)| MemberFormatLevel { replica: key.clone(), level: get_level(*entry) })
    }

    pub fn get_member_level(&self, replica: &VerifierKey) -> Option<u32> {
        self.members.iter().find(|(key, _)| key == replica).map(|(_, entry)| get_level(*entry))
    }

    pub fn require_level(&self, level: u32) -> Result<(), UpgradeRequired> {
        let outdated = self.members.iter().filter(|(_, entry)| get_level(*entry) < level);
        let mut replicas: Vec<String> = outdated.map(|(key, _)| key.name().into()).collect();
        if replicas.is_empty() {
            return Ok(());
        }
        replicas.sort();
        Err(UpgradeRequired { level, replicas })
    }

    /// The entry that `replica` must log to be counted at `level`, unless it is counted at that level already.
    pub fn build_next_entry(&self, replica: &VerifierKey, level: u32) -> Option<FormatEntry> {
        let (_, latest) = self.members.iter().find(|(key, _)| key == replica)?;
        if get_level(*latest) == level {
            return None;
        }
        // No entry can supersede one with the highest sequence number, so logging more would never end.
        let sequence = latest.map_or(0, |entry| entry.sequence).checked_add(1)?;
        Some(FormatEntry { level, sequence })
    }
}

fn get_level(entry: Option<FormatEntry>) -> u32 {
    entry.map_or(BASE_FORMAT_LEVEL, |entry| entry.level.max(BASE_FORMAT_LEVEL))
}
