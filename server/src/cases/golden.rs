//! Golden test for `case` entries, including the keys inside their Automerge changes.

use automerge::ActorId;
use counterfoil_api::{CaseEdit, CaseStatus};
use counterfoil_log::{Replica, ReplicaOptions, disk::Dir};
use counterfoil_verify::{Hash, text};
use serde_json::value::RawValue;

use super::{CaseEntry, CaseStore, document::CaseDocument};
use crate::golden::assert_golden;

#[test]
fn case_entries_match_golden() {
    let edits = [
        CaseEdit {
            title: Some("Refund audit".into()),
            status: Some(CaseStatus::Open),
            assignee: Some("auditor".into()),
            note: Some("First note".into()),
            link: vec![Hash([1; 32]), Hash([2; 32])],
            unlink: vec![],
        },
        CaseEdit { status: Some(CaseStatus::Investigating), unlink: vec![Hash([1; 32])], ..CaseEdit::default() },
        CaseEdit { status: Some(CaseStatus::Closed), ..CaseEdit::default() },
    ];
    let mut document = CaseDocument::default();
    let mut encoded = String::new();
    for (edit, actor_byte) in edits.iter().zip(1..=u8::MAX) {
        let change = document.build_change(edit, ActorId::from(vec![actor_byte; 16])).unwrap().unwrap();
        let entry = CaseEntry {
            case_id: "case-id".into(),
            edit: edit.clone(),
            encoded_change: text::encode_base64(change.raw_bytes()),
            edit_id: None,
        };
        encoded += &(serde_json::to_string(&entry).unwrap() + "\n");
        document.merge_change(change);
    }
    let golden = assert_golden("case-entries.jsonl", &encoded);

    let directory = tempfile::tempdir().unwrap();
    let replica = Replica::open(Dir::local(directory.path()), ReplicaOptions::new(counterfoil_api::now)).unwrap();
    for line in golden.lines() {
        replica.log_entry("case", "admin", &RawValue::from_string(line.into()).unwrap()).unwrap();
    }
    let case = CaseStore::default().get_case(&replica, "case-id").unwrap();
    assert_eq!(case.title, "Refund audit");
    assert_eq!(case.status, CaseStatus::Closed);
    assert_eq!(case.assignee.as_deref(), Some("auditor"));
    assert_eq!(case.receipts, [Hash([2; 32])]);
    assert_eq!(Vec::from_iter(case.history.into_iter().map(|change| change.edit)), edits);
}

#[test]
fn case_entry_with_edit_id_matches_golden() {
    let entry = CaseEntry {
        case_id: "case-id".into(),
        edit: CaseEdit { note: Some("Note".into()), ..CaseEdit::default() },
        encoded_change: String::new(),
        edit_id: Some(Hash([1; 32])),
    };
    assert_golden("case-entry-with-edit-id.json", &serde_json::to_string(&entry).unwrap());
}
