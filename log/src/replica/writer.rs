//! Writing this replica's feed: deduplication, and opening a new feed when the current one closes.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use bytes::Bytes;
use counterfoil_verify::{
    Hash, SigningKey,
    json::JsonError,
    leaf::{self, LeafHeader},
    receipt,
    record::{Change, Record, Role, derive_feed_origin},
};
use foldhash::HashMap;
use rand::RngExt;
use serde::Serialize;

use super::Replica;
use crate::{
    Error, Feed, InvalidInput, Refusal, Result,
    block::{self, Content, Entry},
    feed::{CommitAuthority, EntryReader, MAX_COMMIT_BYTES},
    metadata::{self, AddressEntry, RosterEntry},
};

/// The most feed openings that are logged in one entry.
const OPENINGS_PER_ENTRY: usize = 256;

/// A receipt that has been validated, and its id.
#[derive(Debug, Clone)]
pub struct ValidatedReceipt {
    id: Hash,
    body: Bytes,
}

impl ValidatedReceipt {
    /// Validates `json` as a receipt, or as a decision if that is its `kind`.
    pub fn new(kind: &str, json: Bytes) -> Result<Self, JsonError> {
        Ok(Self::with_id(Self::validate_json(kind, &json)?, json))
    }

    /// Like [`Self::new`], but returns only the id.
    pub fn validate_json(kind: &str, json: &[u8]) -> Result<Hash, JsonError> {
        if kind == leaf::DECISION_KIND { receipt::compute_decision_id(json) } else { receipt::id(json) }
    }

    /// A receipt whose `id` [`Self::validate_json`] returned earlier.
    pub fn with_id(id: Hash, json: Bytes) -> Self {
        Self { id, body: json.slice_ref(receipt::trim_whitespace(&json)) }
    }

    pub fn id(&self) -> Hash {
        self.id
    }

    /// The approximate memory that the receipt's entry needs.
    pub fn accounted_bytes(&self) -> u64 {
        block::compute_accounted_bytes(&self.body)
    }
}

/// Receipts of one kind from one writer.
#[derive(Debug, Clone)]
pub struct Submission {
    pub writer: Arc<str>,
    /// [`leaf::RECEIPT_KIND`] or [`leaf::DECISION_KIND`].
    pub kind: &'static str,
    pub receipts: Vec<ValidatedReceipt>,
}

/// Where a receipt is logged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AppendResult {
    pub origin: Arc<str>,
    pub index: u64,
    /// Whether this writer had sent it before.
    pub is_duplicate: bool,
}

/// The state that the replica's writer lock protects.
pub(super) struct WriterState {
    pub feed: Option<(Arc<Feed>, SigningKey)>,
    url: Option<String>,
    /// The entries that have been logged again, by origin and branch number.
    pub relogged_ranges: BTreeMap<(Arc<str>, usize), Range<u64>>,
}

impl WriterState {
    pub fn new(feed: Option<(Arc<Feed>, SigningKey)>) -> Self {
        Self { feed, url: None, relogged_ranges: BTreeMap::new() }
    }
}

/// An entry that has no salt yet.
pub(super) struct UnsaltedEntry<'a> {
    pub header: &'a [u8],
    pub body: &'a [u8],
}

impl Replica {
    /// The feed being written, if one is open.
    pub fn get_own_feed(&self) -> Option<Arc<Feed>> {
        let nonce = self.identity.read().settings.feed_nonce?;
        let metadata = self.store.metadata();
        let key = self.public_key();
        let (origin, _) = metadata
            .roster
            .feed_openings()
            .iter()
            .find(|(_, opening)| opening.nonce == nonce && opening.replica == key)?;
        self.store.list_branches(origin).first().cloned()
    }

    /// Every feed and branch that this replica has written, under this key or an earlier one.
    pub fn list_own_feeds(&self) -> Vec<Arc<Feed>> {
        let metadata = self.store.metadata();
        let key = self.public_key();
        let keys: Vec<_> = metadata.roster.get_member_lineage(&key).map(|member| &member.keys.replica).collect();
        let is_own = |feed: &Arc<Feed>| match metadata.roster.feed_openings().get(&**feed.origin()) {
            Some(opening) => keys.contains(&&opening.replica),
            // Corruption can hide the entry that opens a feed, but the origin still identifies its writer.
            None => keys.iter().any(|key| derive_feed_origin(key, feed.key().public_bytes()) == **feed.origin()),
        };
        self.store.list_feeds().into_iter().filter(is_own).collect()
    }

    /// Logs `submissions`, and returns once they are durable and signed. Each submission gets its own result.
    pub fn append_submissions(&self, submissions: &[Submission]) -> Vec<Result<Vec<AppendResult>>> {
        let mut writer = self.writer.lock();
        let result = self.with_feed(&mut writer, |feed, key| self.append_to_feed(feed, key, submissions));
        result.unwrap_or_else(|error| vec![Err(error); submissions.len()])
    }

    /// Logs the receipts in `submissions` that are not duplicates to `feed`, in one batch.
    fn append_to_feed(
        &self,
        feed: &Feed,
        key: &SigningKey,
        submissions: &[Submission],
    ) -> Result<Vec<Result<Vec<AppendResult>>>> {
        let own_feeds = self.list_own_feeds();
        let time = self.now();
        let first_index = feed.size();
        let mut headers = HashMap::default();
        for Submission { writer, kind, .. } in submissions {
            headers.entry((writer, kind)).or_insert_with(|| LeafHeader { kind, time, writer }.encode());
        }
        let receipt_count = submissions.iter().map(|submission| submission.receipts.len()).sum();
        let mut entries = Vec::with_capacity(receipt_count);
        let mut ids = Vec::with_capacity(receipt_count);
        // Each writer and kind has one header, so the header's address stands for both in the key.
        let mut batch_indexes = HashMap::with_capacity_and_hasher(receipt_count, Default::default());
        let mut reader = EntryReader::default();
        let mut results = Vec::new();
        for submission in submissions {
            let placements = match find_submission_placements(&mut reader, &own_feeds, submission) {
                Ok(placements) => placements,
                Err(error) => {
                    results.push(Err(error));
                    continue;
                }
            };
            let header = headers[&(&submission.writer, &submission.kind)].as_bytes();
            let mut appended = Vec::with_capacity(placements.len());
            for (receipt, placement) in submission.receipts.iter().zip(placements) {
                if let Some(existing) = placement {
                    appended.push(existing);
                    continue;
                }
                let next_index = first_index + entries.len() as u64;
                let index = *batch_indexes.entry((receipt.id, header.as_ptr())).or_insert(next_index);
                let is_duplicate = index != next_index;
                if !is_duplicate {
                    entries.push(UnsaltedEntry { header, body: &receipt.body });
                    ids.push(receipt.id);
                }
                appended.push(AppendResult { origin: feed.origin().clone(), index, is_duplicate });
            }
            results.push(Ok(appended));
        }
        self.write_entries(feed, key, first_index, &entries, &ids)?;
        Ok(results)
    }

    /// Salts `unsalted` and commits the entries at `first_index`, in as many commits as their size requires.
    pub(super) fn write_entries(
        &self,
        feed: &Feed,
        key: &SigningKey,
        first_index: u64,
        unsalted: &[UnsaltedEntry],
        ids: &[Hash],
    ) -> Result<()> {
        let mut random = self.random.lock();
        let add_salt = |&UnsaltedEntry { header, body }| Entry {
            header,
            content: Content::Present { salt: random.random::<u128>().to_le_bytes(), body },
        };
        let entries: Vec<_> = unsalted.iter().map(add_salt).collect();
        drop(random);
        let mut committed_count = 0;
        while committed_count < entries.len() {
            let step = committed_count..committed_count + count_entries_in_commit(&entries[committed_count..]);
            let step_ids = ids.get(step.clone()).unwrap_or_default();
            self.store.commit_entries(
                feed,
                first_index + committed_count as u64,
                &entries[step.clone()],
                step_ids,
                CommitAuthority::Writer(key),
            )?;
            committed_count = step.end;
        }
        Ok(())
    }

    /// Logs one entry of `kind` that is not a receipt, with `writer_name` in its leaf and `body` as JSON.
    pub fn log_entry(&self, kind: &str, writer_name: &str, body: &impl Serialize) -> Result<AppendResult> {
        self.with_feed(&mut self.writer.lock(), |feed, key| self.log_entry_to_feed(feed, key, kind, writer_name, body))
    }

    pub(super) fn log_entry_to_feed(
        &self,
        feed: &Feed,
        key: &SigningKey,
        kind: &str,
        writer_name: &str,
        body: &impl Serialize,
    ) -> Result<AppendResult> {
        let body = serde_json::to_vec(body)
            .map_err(|cause| InvalidInput::UnserializableBody { kind: kind.into(), cause: cause.into() })?;
        leaf::validate_name(kind).and(leaf::validate_name(writer_name))?;
        receipt::id(&body).map_err(|cause| InvalidInput::InvalidBody { kind: kind.into(), cause: cause.into() })?;
        let header = LeafHeader { kind, time: self.now(), writer: writer_name }.encode();
        let index = feed.size();
        self.write_entries(feed, key, index, &[UnsaltedEntry { header: header.as_bytes(), body: &body }], &[])?;
        Ok(AppendResult { origin: feed.origin().clone(), index, is_duplicate: false })
    }

    /// Runs `write` on the replica's feed. If that feed is closed, even during the call, runs it on a new feed.
    pub(super) fn with_feed<T>(
        &self,
        writer: &mut WriterState,
        mut write: impl FnMut(&Feed, &SigningKey) -> Result<T>,
    ) -> Result<T> {
        let get_name = || self.public_key().name().into();
        match self.get_role() {
            Some(Role::Witness | Role::Writer) => {}
            Some(Role::Mirror) => return Err(Refusal::ReadOnlyMirror { name: get_name() }.into()),
            None => {
                let has_rotated = self.adopt_next_key(writer)?;
                if !has_rotated {
                    return Err(Refusal::NotAMember { name: get_name() }.into());
                }
            }
        }
        if let Some((feed, key)) = writer.feed.as_ref().filter(|(feed, _)| !feed.is_closed()) {
            match write(feed, key) {
                Err(Error::WriteConflict { .. }) => {}
                result => return result,
            }
        }
        // Once the settings name a new feed, nothing could sign this one's last head again.
        writer.feed.iter().try_for_each(|(feed, _)| feed.flush())?;
        writer.feed = None;
        let new_feed = self.open_feed(writer.url.as_deref())?;
        let (feed, key) = writer.feed.insert(new_feed);
        write(feed, key)
    }

    /// Creates a new feed, and logs its opening and `url` in it.
    fn open_feed(&self, url: Option<&str>) -> Result<(Arc<Feed>, SigningKey)> {
        let nonce = self.generate_random_hash();
        let replica = self.signing_key();
        let key = self.identity.read().derive_feed_key(&nonce)?;
        // The old feed must not be resumed after a crash, so the settings are written first.
        self.identity.write().update_settings(&self.directory, |settings| settings.feed_nonce = Some(nonce))?;
        let feed = self.store.create_feed(key.verifier(), None)?;
        let opening = Change::OpenFeed { replica: replica.verifier().clone(), feed: key.verifier().clone(), nonce };
        let mut records = self.get_credentials();
        records.push(Record::new(self.now(), opening).signed_with(&replica).signed_with(&key));
        self.log_entry_to_feed(
            &feed,
            &key,
            metadata::ROSTER_KIND,
            replica.verifier().name(),
            &RosterEntry { records },
        )?;
        if let Some(url) = url {
            // If this fails, `write_pending_entries` logs the address later, so the feed remains usable.
            let _ = self.log_entry_to_feed(
                &feed,
                &key,
                metadata::ADDRESS_KIND,
                replica.verifier().name(),
                &AddressEntry { url: url.into() },
            );
        }
        tracing::info!("opened the feed {}", feed.origin());
        Ok((feed, key))
    }

    /// Sets the address and writes the pending entries at start-up.
    ///
    /// A failure to log the format level is left to the next [`Self::write_pending_entries`], so that the first start
    /// after an upgrade still serves reads from a full disk.
    pub(super) fn announce_address(&self, url: Option<&str>) -> Result<()> {
        self.writer.lock().url = url.map(Into::into);
        let tolerate_storage_error = |error: Error| match error.kind() {
            crate::ErrorKind::Storage => Ok(()),
            _ => Err(error),
        };
        self.write_pending_entries_with(tolerate_storage_error).map(drop)
    }

    /// The feed openings that `own_feed` lacks. A witness logs them all, so that a server cannot hide a feed from an
    /// audit.
    fn get_unrecorded_openings(&self, own_feed: &Feed) -> Vec<Record> {
        let metadata = self.store.metadata();
        let is_witness = self.get_role() == Some(Role::Witness);
        let is_new = |origin: &&String| {
            is_witness
                && !metadata.has_recorded_opening(own_feed.origin(), origin)
                && !self.store.list_branches(origin).is_empty()
        };
        let unrecorded = metadata.roster.feed_openings().keys().filter(is_new).take(OPENINGS_PER_ENTRY);
        unrecorded.filter_map(|origin| metadata.roster.get_trust_chain(origin).pop()).collect()
    }

    /// Whether the replica has logged its format level and every feed opening, and so has no background writes pending.
    pub fn is_quiescent(&self) -> bool {
        let has_pending_openings =
            self.get_own_feed().is_some_and(|feed| !self.get_unrecorded_openings(&feed).is_empty());
        // A suspended member has no role, and logs nothing until it has one again.
        let has_pending_level = self.get_role().is_some()
            && self.store.metadata().build_format_entry(&self.public_key(), self.format_level).is_some();
        !has_pending_openings && !has_pending_level
    }

    /// Adopts a rotated key, logs a changed address or format level and new feed openings, and logs one block of
    /// unprovable entries again. Returns true if it should be called again immediately.
    pub fn write_pending_entries(&self) -> Result<bool> {
        self.write_pending_entries_with(Err)
    }

    fn write_pending_entries_with(&self, handle_format_error: fn(Error) -> Result<()>) -> Result<bool> {
        let mut writer = self.writer.lock();
        self.adopt_next_key(&mut writer)?;
        let Some(Role::Witness | Role::Writer) = self.get_role() else { return Ok(false) };
        let url = writer.url.clone();
        let own_key = self.public_key();
        self.with_feed(&mut writer, |feed, key| {
            let metadata = self.store.metadata();
            if let Some(url) = url.clone().filter(|url| metadata.get_feed_address(feed.origin()) != Some(url)) {
                self.log_entry_to_feed(feed, key, metadata::ADDRESS_KIND, own_key.name(), &AddressEntry { url })?;
            }
            if let Some(entry) = metadata.build_format_entry(&own_key, self.format_level) {
                let result = self.log_entry_to_feed(feed, key, metadata::FORMAT_KIND, own_key.name(), &entry);
                result.map(drop).or_else(handle_format_error)?;
            }
            let records = self.get_unrecorded_openings(feed);
            if !records.is_empty() {
                self.log_entry_to_feed(feed, key, metadata::ROSTER_KIND, own_key.name(), &RosterEntry { records })?;
            }
            Ok(())
        })?;
        self.relog_unprovable_entries(&mut writer)
    }
}

/// Finds the placement in `feeds` of the receipt `id` that `writer` sent earlier with the same `kind`, if there is one.
pub(super) fn find_existing_placement(
    reader: &mut EntryReader,
    feeds: &[Arc<Feed>],
    kind: &str,
    writer: &str,
    id: &Hash,
    body: &[u8],
) -> Result<Option<AppendResult>> {
    let mut remote_placement = None;
    let placements = reader.find_placements_where(feeds, id, Some(body), |feed, index| {
        let is_duplicate = feed.check_remote_duplicate(index, id, kind, writer)?;
        if is_duplicate == Some(true) {
            remote_placement.get_or_insert(AppendResult { origin: feed.origin().clone(), index, is_duplicate: true });
        }
        Ok(is_duplicate.is_none())
    })?;
    let local_placement =
        placements.into_iter().find(|stored| (stored.header().kind, stored.header().writer) == (kind, writer));
    Ok(remote_placement.or(local_placement.map(|stored| AppendResult {
        origin: stored.feed.origin().clone(),
        index: stored.index,
        is_duplicate: true,
    })))
}

/// Validates the writer name of `submission`, and finds the existing placement of each of its receipts.
fn find_submission_placements(
    reader: &mut EntryReader,
    feeds: &[Arc<Feed>],
    submission: &Submission,
) -> Result<Vec<Option<AppendResult>>> {
    let Submission { writer, kind, receipts } = submission;
    leaf::validate_name(writer)?;
    receipts
        .iter()
        .map(|receipt| find_existing_placement(reader, feeds, kind, writer, &receipt.id, &receipt.body))
        .collect()
}

/// The number of leading `entries` that fit in one commit, and at least one.
fn count_entries_in_commit(entries: &[Entry]) -> usize {
    let mut accounted_bytes = 0;
    for (count, entry) in entries.iter().enumerate() {
        accounted_bytes += entry.accounted_bytes();
        if accounted_bytes > MAX_COMMIT_BYTES {
            return count.max(1);
        }
    }
    entries.len()
}
