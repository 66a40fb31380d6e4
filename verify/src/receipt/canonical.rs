//! The RFC 8785 writer.

use std::{borrow::Cow, cmp::Ordering, ops::Range};

use super::number::canonicalize_number;
use crate::json::{Cursor, JsonError, JsonErrorCause, RawString, Token};

/// The maximum nesting depth of a receipt, counting its top-level object.
pub const MAX_DEPTH: usize = 64;
/// The number of characters of a duplicate key that an error quotes.
const MAX_QUOTED_KEY_LENGTH: usize = 60;

/// One member of an object that is still open.
struct Member {
    /// The decoded key, as a range of [`Canonicalizer::keys`].
    key_range: Range<usize>,
    /// The canonical `"key":value,`, as a range of [`Canonicalizer::output`].
    output_range: Range<usize>,
    /// The offset of the member's value in the input, for errors.
    input_offset: usize,
}

/// Writes an object's members in input order, and reorders them when the object closes only if they are unsorted.
#[derive(Default)]
pub(super) struct Canonicalizer {
    /// The canonical form of the last document.
    pub output: Vec<u8>,
    /// Whether the last document has a top-level `outcome` key.
    pub has_outcome: bool,
    /// The decoded keys of all open objects, concatenated.
    keys: Vec<u8>,
    /// The members of all open objects, outermost first.
    members: Vec<Member>,
    /// A copy of the output of the object that is being reordered.
    reorder_buffer: Vec<u8>,
}

impl Canonicalizer {
    /// Replaces `output` with the canonical form of `json`.
    pub fn write_document(&mut self, json: &[u8]) -> Result<(), JsonError> {
        self.output.clear();
        self.keys.clear();
        self.members.clear();
        self.has_outcome = false;
        let mut cursor = Cursor::new(json)?;
        self.write_value(&mut cursor, 1)?;
        cursor.finish()
    }

    fn write_value(&mut self, cursor: &mut Cursor, depth: usize) -> Result<(), JsonError> {
        match cursor.next_value()? {
            Token::String(string) => {
                self.write_string(cursor, string)?;
            }
            Token::Number(text) => self.output.extend_from_slice(canonicalize_number(text).as_bytes()),
            Token::Literal(text) => self.output.extend_from_slice(text.as_bytes()),
            _ if depth > MAX_DEPTH => return Err(cursor.error_at_offset(JsonErrorCause::TooDeep)),
            Token::Object => self.write_object(cursor, depth)?,
            Token::Array => {
                self.output.push(b'[');
                while cursor.next_element()? {
                    self.write_value(cursor, depth + 1)?;
                    self.output.push(b',');
                }
                self.close_container(b']');
            }
        }
        Ok(())
    }

    /// Replaces the comma after the last item, if any, with `bracket`.
    fn close_container(&mut self, bracket: u8) {
        self.output.pop_if(|last| *last == b',');
        self.output.push(bracket);
    }

    /// Writes `string` and returns its decoded text.
    fn write_string<'a>(&mut self, cursor: &Cursor<'a>, string: RawString<'a>) -> Result<Cow<'a, str>, JsonError> {
        let decoded = cursor.decode_string(string)?;
        if string.has_escapes {
            // serde_json escapes exactly as RFC 8785 does.
            serde_json::to_writer(&mut self.output, &decoded).expect("writing a string to a Vec cannot fail");
        } else {
            self.output.push(b'"');
            self.output.extend_from_slice(decoded.as_bytes());
            self.output.push(b'"');
        }
        Ok(decoded)
    }

    fn write_object(&mut self, cursor: &mut Cursor, depth: usize) -> Result<(), JsonError> {
        self.output.push(b'{');
        let object_start = self.output.len();
        let keys_start = self.keys.len();
        let first_member_index = self.members.len();
        while let Some(raw_key) = cursor.next_key()? {
            let output_start = self.output.len();
            let key_start = self.keys.len();
            let input_offset = cursor.offset();
            let key = self.write_string(cursor, raw_key)?;
            self.has_outcome |= depth == 1 && key == "outcome";
            self.keys.extend_from_slice(key.as_bytes());
            self.output.push(b':');
            self.write_value(cursor, depth + 1)?;
            self.output.push(b',');
            self.members.push(Member {
                key_range: key_start..self.keys.len(),
                output_range: output_start..self.output.len(),
                input_offset,
            });
        }
        self.sort_members(first_member_index, object_start)?;
        self.keys.truncate(keys_start);
        self.members.truncate(first_member_index);
        self.close_container(b'}');
        Ok(())
    }

    /// Sorts the innermost open object, whose members start at `first_member_index` in `members` and at `object_start`
    /// in `output`. Fails if two of them have the same key.
    #[inline]
    fn sort_members(&mut self, first_member_index: usize, object_start: usize) -> Result<(), JsonError> {
        let members = &mut self.members[first_member_index..];
        let get_key = |member: &Member| &self.keys[member.key_range.clone()];
        if members.is_sorted_by(|left, right| compare_as_utf16(get_key(left), get_key(right)).is_lt()) {
            return Ok(());
        }
        members.sort_unstable_by(|left, right| compare_as_utf16(get_key(left), get_key(right)));
        if let Some([left, right]) = members.array_windows().find(|[left, right]| get_key(left) == get_key(right)) {
            let key = String::from_utf8_lossy(get_key(left)).chars().take(MAX_QUOTED_KEY_LENGTH).collect();
            let offset = left.input_offset.max(right.input_offset);
            return Err(JsonError { offset, cause: JsonErrorCause::DuplicateKey(key) });
        }
        self.reorder_buffer.clear();
        self.reorder_buffer.extend_from_slice(&self.output[object_start..]);
        self.output.truncate(object_start);
        for Member { output_range, .. } in members {
            let buffer_range = output_range.start - object_start..output_range.end - object_start;
            self.output.extend_from_slice(&self.reorder_buffer[buffer_range]);
        }
        Ok(())
    }
}

/// Orders UTF-8 strings by their UTF-16 code units. The two orders differ only in that U+E000 to U+FFFF, whose lead
/// bytes are 0xEE and 0xEF, come after the supplementary planes.
#[inline]
fn compare_as_utf16(left: &[u8], right: &[u8]) -> Ordering {
    let rank = |byte: u8| u16::from(byte) + if matches!(byte, 0xee | 0xef) { 0x100 } else { 0 };
    match left.iter().zip(right).find(|(left_byte, right_byte)| left_byte != right_byte) {
        Some((left_byte, right_byte)) => rank(*left_byte).cmp(&rank(*right_byte)),
        None => left.len().cmp(&right.len()),
    }
}
