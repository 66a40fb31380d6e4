//! The merged state and the history of one case.

use automerge::{ActorId, AutoCommit, AutomergeError, Change, ROOT, ReadDoc, transaction::Transactable};
use counterfoil_api::{Case, CaseChange, CaseEdit, CaseNote};
use counterfoil_verify::Hash;

// These keys are stored in Automerge changes.
const TITLE_KEY: &str = "title";
const STATUS_KEY: &str = "status";
const ASSIGNEE_KEY: &str = "assignee";
/// Followed by the id of a linked receipt.
const LINK_KEY_PREFIX: &str = "receipt/";

struct HistoryItem {
    change: CaseChange,
    /// The id derived from the request's idempotency key, if it had one.
    edit_id: Option<Hash>,
}

/// One case, as its entries define it.
#[derive(Default)]
pub struct CaseDocument {
    /// Every key is in the root map, so concurrent edits cannot create containers that hide each other.
    state: AutoCommit,
    /// Ordered by time, origin and index.
    history: Vec<HistoryItem>,
}

impl CaseDocument {
    /// Returns the case as the API shows it.
    pub fn to_case(&self, case_id: &str) -> Case {
        let history: Vec<_> = self.history.iter().map(|item| item.change.clone()).collect();
        Case {
            id: case_id.into(),
            title: self.get_text(TITLE_KEY).unwrap_or_default(),
            status: self.get_text(STATUS_KEY).and_then(|status| status.parse().ok()).unwrap_or_default(),
            assignee: self.get_text(ASSIGNEE_KEY).filter(|assignee| !assignee.is_empty()),
            notes: history.iter().filter_map(extract_note).collect(),
            receipts: self.state.keys(ROOT).filter_map(|key| key.strip_prefix(LINK_KEY_PREFIX)?.parse().ok()).collect(),
            history,
        }
    }

    fn get_text(&self, key: &str) -> Option<String> {
        let (value, _) = self.state.get(ROOT, key).ok()??;
        value.as_str().map(String::from)
    }

    /// Returns the logged edit that has the id `edit_id`.
    pub fn find_edit(&self, edit_id: &Hash) -> Option<&CaseEdit> {
        let item = self.history.iter().find(|item| item.edit_id.as_ref() == Some(edit_id))?;
        Some(&item.change.edit)
    }

    /// Builds the change that applies `edit` to the current state, without applying it. Returns `None` if `edit`
    /// changes no key.
    pub fn build_change(&self, edit: &CaseEdit, actor: ActorId) -> Result<Option<Change>, AutomergeError> {
        let mut draft = self.state.clone().with_actor(actor);
        if let Some(title) = &edit.title {
            draft.put(ROOT, TITLE_KEY, title.as_str())?;
        }
        if let Some(status) = edit.status {
            draft.put(ROOT, STATUS_KEY, status.to_string())?;
        }
        if let Some(assignee) = &edit.assignee {
            draft.put(ROOT, ASSIGNEE_KEY, assignee.as_str())?;
        }
        for receipt_id in &edit.unlink {
            draft.delete(ROOT, format!("{LINK_KEY_PREFIX}{receipt_id}"))?;
        }
        for receipt_id in &edit.link {
            draft.put(ROOT, format!("{LINK_KEY_PREFIX}{receipt_id}"), true)?;
        }
        let change_hash = draft.commit();
        Ok(change_hash.and_then(|hash| draft.get_change_by_hash(&hash)))
    }

    /// Merges `change` into the state. A change that Automerge rejects is skipped.
    pub fn merge_change(&mut self, change: Change) {
        let _ = self.state.apply_changes([change]);
    }

    /// Inserts `change` into the history, in order.
    pub fn add_to_history(&mut self, change: CaseChange, edit_id: Option<Hash>) {
        let position = self.history.partition_point(|item| {
            (item.change.time, &item.change.origin, item.change.index) <= (change.time, &change.origin, change.index)
        });
        self.history.insert(position, HistoryItem { change, edit_id });
    }
}

/// Notes are append-only, so they are read from the history. The author is the leaf's writer, which a client cannot
/// forge.
fn extract_note(change: &CaseChange) -> Option<CaseNote> {
    let text = change.edit.note.clone()?;
    Some(CaseNote { by: change.writer.clone(), time: change.time, text })
}
