//! What the feeds say about the cluster itself: its roster, its tokens, and its replicas' addresses and format levels.
//!
//! Like the roster, the metadata depends only on which entries are stored, not on the order in which they arrived.

mod format_level;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use counterfoil_verify::{
    Hash, VerifierKey,
    leaf::{self, LeafHeader, Time},
    record::{Change, Record},
    roster::{MemberStatus, Roster},
    token::AccessScope,
};
use format_level::FormatLevels;
pub use format_level::{BASE_FORMAT_LEVEL, CURRENT_FORMAT_LEVEL, FormatEntry, MemberFormatLevel, UpgradeRequired};
use serde::{Deserialize, Serialize};

/// The kind of an entry whose body is a [`RosterEntry`].
pub const ROSTER_KIND: &str = "roster";
/// The kind of an entry whose body is a [`TokenEntry`].
pub const TOKEN_KIND: &str = "token";
/// The kind of an entry whose body is an [`AddressEntry`].
pub const ADDRESS_KIND: &str = "address";
/// The kind of an entry whose body is a [`FormatEntry`].
pub const FORMAT_KIND: &str = "format";

/// Whether entries of `kind` are applied to the [`ClusterMetadata`].
#[inline]
pub(crate) fn is_metadata_kind(kind: &str) -> bool {
    matches!(kind, ROSTER_KIND | TOKEN_KIND | ADDRESS_KIND | FORMAT_KIND)
}

/// The body of a `roster` entry. A feed's first entry is one, with the records that lead to the feed's key.
#[derive(Debug, Serialize, Deserialize)]
pub struct RosterEntry {
    pub records: Vec<Record>,
}

/// The records in the body of a `roster` entry. A malformed body has none.
pub fn parse_roster_records(body: &[u8]) -> Vec<Record> {
    serde_json::from_slice::<RosterEntry>(body).map(|entry| entry.records).unwrap_or_default()
}

/// The body of an `address` entry: the URL of the feed's writer.
#[derive(Debug, Serialize, Deserialize)]
pub struct AddressEntry {
    pub url: String,
}

/// The body of a `token` entry.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenEntry {
    Issue(Token),
    Revoke { sha256: Vec<Hash> },
}

/// An access token, without its secret.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Token {
    /// The writer name in the leaves of the entries that the token sends.
    pub name: Arc<str>,
    pub scopes: Vec<AccessScope>,
    /// The hash of the secret, which is never logged.
    pub sha256: Hash,
    /// Whether the secret is in the data directory of the issuing replica, and so must expire when that one retires.
    #[serde(default, rename = "in_folder")]
    pub is_replica_bound: bool,
}

impl Token {
    /// Formats 32 secret bytes as a bearer token.
    pub fn format_secret(entropy: &Hash) -> zeroize::Zeroizing<String> {
        format!("cft_{entropy}").into()
    }

    /// A short id that distinguishes tokens with the same name.
    pub fn id(&self) -> String {
        format!("{:.12}", self.sha256)
    }

    /// Whether the token grants `scope`. The admin scope grants every other.
    pub fn has_scope(&self, scope: AccessScope) -> bool {
        self.scopes.contains(&scope) || self.scopes.contains(&AccessScope::Admin)
    }
}

/// A token that has been issued and is still valid.
#[derive(Debug, Clone)]
pub struct ActiveToken {
    pub token: Arc<Token>,
    pub issued_at: Time,
    /// The feed that logged it.
    pub origin: Arc<str>,
}

/// An entry of a metadata kind. `directory-v1` stores these with postcard, so the field order is fixed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct MetadataEntry {
    origin: Arc<str>,
    index: u64,
    kind: String,
    time: Time,
    body: bytes::Bytes,
}

impl MetadataEntry {
    pub fn new(origin: &Arc<str>, index: u64, header: LeafHeader, body: &[u8]) -> Self {
        Self { origin: origin.clone(), index, kind: header.kind.into(), time: header.time, body: body.to_vec().into() }
    }
}

/// A logged token issue. The field order sorts issues oldest first, identically on every replica.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct TokenIssue {
    time: Time,
    origin: Arc<str>,
    index: u64,
    token: Arc<Token>,
}

/// A logged address. The field order makes the last one in a feed the greatest.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct LoggedAddress {
    index: u64,
    time: Time,
    url: String,
}

/// The cluster's roster, tokens, addresses and format levels, derived from the metadata entries of every feed.
#[derive(Debug, Clone)]
pub struct ClusterMetadata {
    pub(crate) applied_entries: BTreeSet<Arc<MetadataEntry>>,
    pub roster: Roster,
    token_issues: BTreeSet<TokenIssue>,
    revoked_hashes: BTreeSet<Hash>,
    active_tokens: BTreeMap<Hash, ActiveToken>,
    /// The last address in each feed, by origin.
    addresses: BTreeMap<Arc<str>, LoggedAddress>,
    /// Pairs of a feed's origin and the origin of a feed whose opening it has logged.
    recorded_openings: BTreeSet<(Arc<str>, String)>,
    format_levels: FormatLevels,
}

impl ClusterMetadata {
    pub(crate) fn new(roster: Roster) -> Self {
        let mut format_levels = FormatLevels::default();
        format_levels.update_members(&roster);
        Self {
            applied_entries: BTreeSet::new(),
            roster,
            token_issues: BTreeSet::new(),
            revoked_hashes: BTreeSet::new(),
            active_tokens: BTreeMap::new(),
            addresses: BTreeMap::new(),
            recorded_openings: BTreeSet::new(),
            format_levels,
        }
    }

    /// Applies the `entries` that have not been applied yet. Every replica ignores a malformed body alike.
    pub(crate) fn apply_entries(&mut self, entries: impl IntoIterator<Item = MetadataEntry>) {
        let mut records = Vec::new();
        for entry in entries {
            let entry = Arc::new(entry);
            let is_new = self.applied_entries.insert(entry.clone());
            if !is_new {
                continue;
            }
            match entry.kind.as_str() {
                ROSTER_KIND => records.extend(self.apply_roster_entry(&entry)),
                ADDRESS_KIND => self.apply_address_entry(&entry),
                TOKEN_KIND => self.apply_token_entry(&entry),
                FORMAT_KIND => self.apply_format_entry(&entry),
                _ => {}
            }
        }
        self.add_records(&records);
    }

    /// Records the feed openings in a `roster` entry, and returns all of its records.
    fn apply_roster_entry(&mut self, entry: &MetadataEntry) -> Vec<Record> {
        let records = parse_roster_records(&entry.body);
        for record in &records {
            if let Change::OpenFeed { feed, .. } = record.change() {
                self.recorded_openings.insert((entry.origin.clone(), feed.name().into()));
            }
        }
        records
    }

    fn apply_address_entry(&mut self, entry: &MetadataEntry) {
        let Ok(AddressEntry { url }) = serde_json::from_slice(&entry.body) else { return };
        let address = LoggedAddress { index: entry.index, time: entry.time, url };
        let latest = self.addresses.entry(entry.origin.clone()).or_default();
        if address > *latest {
            *latest = address;
        }
    }

    fn apply_token_entry(&mut self, entry: &MetadataEntry) {
        match serde_json::from_slice(&entry.body) {
            Ok(TokenEntry::Issue(token)) if leaf::validate_name(&token.name).is_ok() => {
                let origin = entry.origin.clone();
                let issue = TokenIssue { time: entry.time, origin, index: entry.index, token: token.into() };
                self.token_issues.insert(issue);
            }
            Ok(TokenEntry::Revoke { sha256 }) => self.revoked_hashes.extend(sha256),
            _ => {}
        }
    }

    fn apply_format_entry(&mut self, entry: &MetadataEntry) {
        if let Ok(body) = serde_json::from_slice(&entry.body) {
            self.format_levels.add_entry(&entry.origin, entry.index, body);
        }
    }

    /// Adds `records` to the roster, and recomputes the tokens and format levels, which depend on it.
    pub(crate) fn add_records(&mut self, records: &[Record]) {
        self.roster.extend(records.iter().cloned());
        self.format_levels.update_members(&self.roster);
        let valid_issues = self.token_issues.iter().filter(|issue| {
            self.is_entry_authorized(&issue.origin, issue.index)
                && !self.revoked_hashes.contains(&issue.token.sha256)
                && (!issue.token.is_replica_bound || self.is_writer_in_service(&issue.origin))
        });
        // Hashes are public, so the first issue of a hash wins: a later entry cannot change the token's scopes.
        self.active_tokens = valid_issues
            .rev()
            .map(|TokenIssue { time, origin, token, .. }| {
                (token.sha256, ActiveToken { token: token.clone(), issued_at: *time, origin: origin.clone() })
            })
            .collect();
    }

    /// Whether the replica that wrote `origin` is still a member, under that key or a later one.
    fn is_writer_in_service(&self, origin: &str) -> bool {
        let Some(writer) = self.roster.get_feed_writer(origin) else { return false };
        let active_members = self.roster.members().iter().filter(|member| member.is_active());
        active_members
            .flat_map(|member| self.roster.get_member_lineage(&member.keys.replica))
            .any(|ancestor| ancestor.keys == writer.keys)
    }

    /// Whether the writer of `origin` is a member, or was one when it wrote entry `index`.
    pub fn is_entry_authorized(&self, origin: &str, index: u64) -> bool {
        match self.roster.get_feed_writer(origin).map(|member| &member.status) {
            Some(MemberStatus::Active) => true,
            Some(MemberStatus::Retired(retirement)) => {
                retirement.heads.iter().any(|kept| kept.origin() == origin && index < kept.head().size)
            }
            Some(MemberStatus::Suspended) | None => false,
        }
    }

    /// The active token whose secret has the hash `sha256`.
    pub fn get_token(&self, sha256: &Hash) -> Option<&Arc<Token>> {
        self.active_tokens.get(sha256).map(|active| &active.token)
    }

    /// The unrevoked replica-bound token with the hash `sha256`, after the origin of the feed that logged it.
    pub(crate) fn find_replica_bound_token(&self, sha256: &Hash) -> Option<(&Arc<str>, &Arc<Token>)> {
        if self.revoked_hashes.contains(sha256) {
            return None;
        }
        let mut issues = self.token_issues.iter();
        let issue = issues.find(|issue| issue.token.is_replica_bound && issue.token.sha256 == *sha256)?;
        Some((&issue.origin, &issue.token))
    }

    /// Returns true if the token whose secret has the hash `sha256` has been revoked. A revocation is permanent.
    pub fn is_token_revoked(&self, sha256: &Hash) -> bool {
        self.revoked_hashes.contains(sha256)
    }

    /// The active tokens.
    pub fn tokens(&self) -> impl Iterator<Item = &ActiveToken> {
        self.active_tokens.values()
    }

    /// Whether the feed `origin` has logged the record that opens the feed `opened_origin`.
    pub(crate) fn has_recorded_opening(&self, origin: &Arc<str>, opened_origin: &str) -> bool {
        self.recorded_openings.contains(&(origin.clone(), opened_origin.into()))
    }

    /// The address last logged in the feed `origin`.
    pub fn get_feed_address(&self, origin: &str) -> Option<&str> {
        self.addresses.get(origin).map(|address| address.url.as_str())
    }

    /// The address that `replica` last logged, under this key or else under a key that it replaced.
    pub fn find_replica_address(&self, replica: &VerifierKey) -> Option<&str> {
        self.roster.get_member_lineage(replica).find_map(|member| {
            let openings = self.roster.feed_openings().iter();
            openings
                .filter(|(_, opening)| opening.replica == member.keys.replica)
                .filter_map(|(origin, _)| self.addresses.get(origin.as_str()))
                .max_by_key(|address| address.time)
                .map(|address| address.url.as_str())
        })
    }

    /// Checks that every unretired member, mirrors aside, has logged at least `level`. It allocates only on failure.
    pub fn require_format_level(&self, level: u32) -> Result<(), UpgradeRequired> {
        self.format_levels.require_level(level)
    }

    /// The format level of the member with the key `replica`. A mirror, a retired key and an unknown key have none.
    pub fn get_format_level(&self, replica: &VerifierKey) -> Option<u32> {
        self.format_levels.get_member_level(replica)
    }

    /// The format level of every member that [`Self::require_format_level`] considers.
    pub fn list_format_levels(&self) -> Vec<MemberFormatLevel> {
        self.format_levels.list_member_levels().collect()
    }

    /// The `format` entry that `replica` must log to be counted at `level`, if it needs one.
    pub(crate) fn build_format_entry(&self, replica: &VerifierKey, level: u32) -> Option<FormatEntry> {
        self.format_levels.build_next_entry(replica, level)
    }

    /// Whether entry `index` of `origin` is a `format` entry that has been applied.
    pub(crate) fn has_format_entry(&self, origin: &str, index: u64) -> bool {
        self.format_levels.contains_entry(origin, index)
    }
}
