//! The limits on one edit of a case.

use counterfoil_api::CaseEdit;

use super::error::CaseError;

/// The maximum length of a title or an assignee.
const MAX_LINE_CHARACTERS: usize = 200;
const MAX_NOTE_CHARACTERS: usize = 64 << 10;
/// The maximum number of receipts in `link` and `unlink` together.
const MAX_LINK_COUNT: usize = 1000;

/// Checks that `edit` changes something, has no blank title or note, and is within the size limits.
pub fn validate_edit(edit: &CaseEdit) -> Result<(), CaseError> {
    if *edit == CaseEdit::default() {
        return Err(CaseError::EmptyEdit);
    }
    for (field, value) in [("title", &edit.title), ("note", &edit.note)] {
        if value.as_ref().is_some_and(|text| text.trim().is_empty()) {
            return Err(CaseError::BlankField { field });
        }
    }
    for (field, value, limit) in [
        ("title", &edit.title, MAX_LINE_CHARACTERS),
        ("assignee", &edit.assignee, MAX_LINE_CHARACTERS),
        ("note", &edit.note, MAX_NOTE_CHARACTERS),
    ] {
        let length = value.as_ref().map_or(0, |text| text.chars().count());
        if length > limit {
            return Err(CaseError::FieldTooLong { field, length, limit });
        }
    }
    let count = edit.link.len() + edit.unlink.len();
    if count > MAX_LINK_COUNT {
        return Err(CaseError::TooManyLinks { count, limit: MAX_LINK_COUNT });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use counterfoil_verify::Hash;

    use super::*;

    fn validate_title(title: &str) -> Result<(), CaseError> {
        validate_edit(&CaseEdit { title: Some(title.into()), ..CaseEdit::default() })
    }

    #[test]
    fn empty_edit_and_blank_title_are_rejected_but_an_empty_assignee_is_not() {
        assert_matches!(validate_edit(&CaseEdit::default()), Err(CaseError::EmptyEdit));
        assert_matches!(validate_title(" \n"), Err(CaseError::BlankField { field: "title" }));
        validate_edit(&CaseEdit { assignee: Some(String::new()), ..CaseEdit::default() }).unwrap();
    }

    #[test]
    fn title_length_is_counted_in_characters() {
        validate_title(&"é".repeat(200)).unwrap();
        assert_matches!(validate_title(&"é".repeat(201)), Err(CaseError::FieldTooLong { length: 201, .. }));
    }

    #[test]
    fn links_and_unlinks_share_one_limit() {
        let mut edit = CaseEdit { link: vec![Hash::default(); 1000], ..CaseEdit::default() };
        validate_edit(&edit).unwrap();
        edit.unlink.push(Hash::default());
        assert_matches!(validate_edit(&edit), Err(CaseError::TooManyLinks { count: 1001, .. }));
    }
}
