//! Audit cases, the only state that users edit concurrently.
//!
//! Each case is an Automerge document, and each of its changes is a `case` entry in some feed. Cases therefore
//! replicate with gossip, and edits from both sides of a partition merge. [`CaseStore`] only caches the entries.

mod document;
mod error;
#[cfg(test)]
mod golden;
mod validation;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use automerge::{ActorId, Change};
use counterfoil_api::{Case, CaseChange, CaseEdit};
use counterfoil_log::{Feed, Replica, StoredEntry};
use counterfoil_verify::{Hash, text};
use serde::{Deserialize, Serialize};

use self::{document::CaseDocument, error::CaseError, validation::validate_edit};

const CASE_KIND: &str = "case";
const CASE_ID_DIGITS: usize = 16;
const ACTOR_ID_BYTES: usize = 16;

/// The body of a `case` entry.
#[derive(Serialize, Deserialize)]
struct CaseEntry {
    #[serde(rename = "case")]
    case_id: String,
    /// The requested edit, which a person can read in the entry's proof.
    edit: CaseEdit,
    /// The Automerge change in base64. It is empty if the edit only adds a note.
    #[serde(rename = "automerge")]
    encoded_change: String,
    /// The id derived from the request's idempotency key, if it had one. Release 0.1.0 ignores this field.
    ///
    /// It cannot be the change's actor instead: a retry after a restore from backup would then reuse a sequence number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    edit_id: Option<Hash>,
}

/// Identifies an entry, even among the branches of a forked feed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EntryLocation {
    /// The feed's address in memory, which is unique because a store never drops a feed.
    feed_address: usize,
    index: u64,
}

impl EntryLocation {
    fn new(feed: &Arc<Feed>, index: u64) -> Self {
        Self { feed_address: Arc::as_ptr(feed).addr(), index }
    }
}

/// A request to create or edit a case.
pub struct EditRequest<'a> {
    /// The name of the calling token.
    pub writer: &'a str,
    pub edit: CaseEdit,
    /// The id derived from the request's idempotency key, if it has one.
    pub edit_id: Option<Hash>,
}

/// A cache of every case. Each method first applies the entries that have arrived since the last call.
#[derive(Default)]
pub struct CaseStore {
    documents: BTreeMap<String, CaseDocument>,
    applied_entries: BTreeSet<EntryLocation>,
}

impl CaseStore {
    /// Returns every case, most recently changed first.
    pub fn list_cases(&mut self, replica: &Replica) -> Result<Vec<Case>, CaseError> {
        self.apply_new_entries(replica)?;
        let mut cases: Vec<_> = self.documents.iter().map(|(case_id, document)| document.to_case(case_id)).collect();
        cases.sort_by_key(|case| Reverse(case.history.last().map(|change| change.time)));
        Ok(cases)
    }

    /// Returns the case with the id `case_id`.
    pub fn get_case(&mut self, replica: &Replica, case_id: &str) -> Result<Case, CaseError> {
        self.apply_new_entries(replica)?;
        Ok(self.get_document(case_id)?.to_case(case_id))
    }

    /// Creates a case, unless `request` is a retry, and returns it.
    pub fn create_case(&mut self, replica: &Replica, request: EditRequest) -> Result<Case, CaseError> {
        validate_edit(&request.edit)?;
        if request.edit.title.is_none() {
            return Err(CaseError::MissingTitle);
        }
        // A retry must name the case that its first attempt created.
        let id_source = request.edit_id.unwrap_or_else(|| replica.generate_random_hash());
        self.apply_new_entries(replica)?;
        self.log_edit(replica, &format!("{id_source:.CASE_ID_DIGITS$}"), request)
    }

    /// Edits the case `case_id`, unless `request` is a retry, and returns its current state.
    pub fn edit_case(&mut self, replica: &Replica, case_id: &str, request: EditRequest) -> Result<Case, CaseError> {
        validate_edit(&request.edit)?;
        self.apply_new_entries(replica)?;
        self.get_document(case_id)?;
        self.log_edit(replica, case_id, request)
    }

    fn get_document(&self, case_id: &str) -> Result<&CaseDocument, CaseError> {
        self.documents.get(case_id).ok_or_else(|| CaseError::CaseNotFound { case_id: case_id.into() })
    }

    fn log_edit(&mut self, replica: &Replica, case_id: &str, request: EditRequest) -> Result<Case, CaseError> {
        // This precedes the check of the links, because a linked receipt may have been erased since the first attempt.
        if self.check_already_logged(case_id, &request)? {
            return self.get_case(replica, case_id);
        }
        let EditRequest { writer, edit, edit_id } = request;
        for receipt_id in &edit.link {
            if replica.store().find_placements(receipt_id)?.is_empty() {
                return Err(CaseError::ReceiptNotFound { receipt_id: *receipt_id });
            }
        }
        // Each change has a new actor, so that a replica restored from a backup cannot reuse a sequence number.
        let actor = ActorId::from(&replica.generate_random_hash().0[..ACTOR_ID_BYTES]);
        let empty_document = CaseDocument::default();
        let document = self.documents.get(case_id).unwrap_or(&empty_document);
        let change = document.build_change(&edit, actor).map_err(|error| CaseError::Automerge(error.into()))?;
        let encoded_change = change.map(|change| text::encode_base64(change.raw_bytes())).unwrap_or_default();
        replica.log_entry(CASE_KIND, writer, &CaseEntry { case_id: case_id.into(), edit, encoded_change, edit_id })?;
        self.get_case(replica, case_id)
    }

    /// Returns true if an entry has the `edit_id` of `request`, and an error if that entry is another edit.
    fn check_already_logged(&self, case_id: &str, request: &EditRequest) -> Result<bool, CaseError> {
        let Some(edit_id) = &request.edit_id else { return Ok(false) };
        for (logged_case_id, document) in &self.documents {
            let Some(logged_edit) = document.find_edit(edit_id) else { continue };
            if logged_case_id != case_id || *logged_edit != request.edit {
                return Err(CaseError::KeyReused { case_id: logged_case_id.clone() });
            }
            return Ok(true);
        }
        Ok(false)
    }

    fn apply_new_entries(&mut self, replica: &Replica) -> Result<(), CaseError> {
        let is_new = |feed: &Arc<Feed>, index| !self.applied_entries.contains(&EntryLocation::new(feed, index));
        for stored_entry in replica.store().find_entries_by_kind(CASE_KIND, is_new)? {
            self.applied_entries.insert(EntryLocation::new(&stored_entry.feed, stored_entry.index));
            self.apply_entry(&stored_entry);
        }
        Ok(())
    }

    /// Applies one entry. Every replica skips a malformed body or change, so they still converge.
    fn apply_entry(&mut self, stored_entry: &StoredEntry) {
        let Ok(entry) = serde_json::from_slice::<CaseEntry>(stored_entry.body()) else { return };
        let document = self.documents.entry(entry.case_id).or_default();
        if let Some(change_bytes) = text::decode_base64(&entry.encoded_change)
            && let Ok(change) = Change::from_bytes(change_bytes)
        {
            document.merge_change(change);
        }
        let header = stored_entry.header();
        let change = CaseChange {
            origin: stored_entry.feed.origin().to_string(),
            index: stored_entry.index,
            writer: header.writer.into(),
            time: header.time,
            edit: entry.edit,
        };
        document.add_to_history(change, entry.edit_id);
    }
}
