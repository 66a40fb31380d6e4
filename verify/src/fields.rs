//! The fields of a receipt as queries see them: each scalar, with the path of keys that leads to it.
//!
//! Arrays add nothing to a path. The JSON inside a DSSE envelope appears under `payload`, and also at the top level, so
//! that signing a receipt does not hide it from a query or an erasure.

use std::borrow::Cow;

use crate::{
    json::{Cursor, JsonError, JsonErrorCause, Token},
    receipt::{self, MAX_DEPTH},
    text,
};

/// The top-level keys that a DSSE envelope repeats from its payload, because the log itself reads them.
pub(crate) const REPEATED_KEYS: [&str; 2] = ["outcome", "refs"];

/// A subset of [`REPEATED_KEYS`], as one flag for each key.
type RepeatedKeySet = [bool; REPEATED_KEYS.len()];

/// A string, number, `true`, `false` or `null`.
#[derive(Debug, Clone)]
pub struct Scalar<'a> {
    /// A string's decoded content, or any other value's canonical text.
    pub text: Cow<'a, str>,
    /// Whether the value is a JSON number.
    pub is_number: bool,
}

/// Receives the fields of a receipt from [`visit_fields`].
pub trait Visitor {
    /// The visitor's own representation of a path.
    type Path: Copy;

    /// Returns `path` extended by `key`.
    fn enter_key(&mut self, path: Self::Path, key: &str) -> Self::Path;

    /// Receives each scalar, in document order.
    fn visit_scalar(&mut self, path: Self::Path, value: &Scalar);
}

/// Passes each field of the receipt `body` to `visitor`. It stops at the first syntax error, without reporting it.
pub fn visit_fields<V: Visitor>(body: &[u8], root: V::Path, visitor: &mut V) {
    let envelope = Traversal::run(body, root, visitor, RepeatedKeySet::default());
    let Some((payload_path, encoded_payload)) = envelope.payload else { return };
    let payload = envelope.has_payload_type.then(|| text::decode_base64_lenient(&encoded_payload.text)).flatten();
    let Some(payload) = payload.filter(|payload| receipt::canonicalize_json(payload).is_ok()) else {
        return visitor.visit_scalar(payload_path, &encoded_payload);
    };
    // At the top level, the keys that the envelope repeats have been visited already.
    for (payload_root, skipped_keys) in [(payload_path, RepeatedKeySet::default()), (root, envelope.repeated_keys)] {
        let inner_envelope = Traversal::run(&payload, payload_root, visitor, skipped_keys);
        // An envelope inside an envelope is not decoded.
        if let Some((path, value)) = inner_envelope.payload {
            visitor.visit_scalar(path, &value);
        }
    }
}

/// The top-level members that decide whether a document is a DSSE envelope.
struct EnvelopeMembers<'a, Path> {
    /// The `payload` member. It has not been visited, because its base64 is not content if it encodes JSON.
    payload: Option<(Path, Scalar<'a>)>,
    has_payload_type: bool,
    repeated_keys: RepeatedKeySet,
}

/// One pass over one JSON document.
struct Traversal<'a, 'v, V: Visitor> {
    visitor: &'v mut V,
    envelope: EnvelopeMembers<'a, V::Path>,
    /// The top-level keys whose values are not passed to the visitor.
    skipped_keys: RepeatedKeySet,
}

impl<'a, 'v, V: Visitor> Traversal<'a, 'v, V> {
    fn run(
        json: &'a [u8],
        root: V::Path,
        visitor: &'v mut V,
        skipped_keys: RepeatedKeySet,
    ) -> EnvelopeMembers<'a, V::Path> {
        let envelope =
            EnvelopeMembers { payload: None, has_payload_type: false, repeated_keys: RepeatedKeySet::default() };
        let mut traversal = Self { visitor, envelope, skipped_keys };
        if let Ok(mut cursor) = Cursor::new(json) {
            // The fields before a syntax error still count.
            let _ = traversal.visit_value(&mut cursor, Some(root), 1, false);
        }
        traversal.envelope
    }

    /// Visits the next value. If `path` is `None`, it only skips the value.
    fn visit_value(
        &mut self,
        cursor: &mut Cursor<'a>,
        path: Option<V::Path>,
        depth: usize,
        is_payload: bool,
    ) -> Result<(), JsonError> {
        let scalar = match cursor.next_value()? {
            Token::String(string) => Scalar { text: cursor.decode_string(string)?, is_number: false },
            Token::Number(text) => Scalar { text: receipt::canonicalize_number(text), is_number: true },
            Token::Literal(text) => Scalar { text: text.into(), is_number: false },
            _ if depth > MAX_DEPTH => return Err(cursor.error_at_offset(JsonErrorCause::TooDeep)),
            Token::Array => {
                while cursor.next_element()? {
                    self.visit_value(cursor, path, depth + 1, false)?;
                }
                return Ok(());
            }
            Token::Object => {
                let is_top_level = depth == 1;
                while let Some(raw_key) = cursor.next_key()? {
                    let key = cursor.decode_string(raw_key)?;
                    let parent_path = if is_top_level { self.record_top_level_key(path, &key) } else { path };
                    let member_path = parent_path.map(|parent_path| self.visitor.enter_key(parent_path, &key));
                    self.visit_value(cursor, member_path, depth + 1, is_top_level && key == "payload")?;
                }
                return Ok(());
            }
        };
        match path {
            Some(path) if is_payload => self.envelope.payload = Some((path, scalar)),
            Some(path) => self.visitor.visit_scalar(path, &scalar),
            None => {}
        }
        Ok(())
    }

    /// Records `key` in `envelope`. Returns `path`, or `None` if the key's value must be skipped.
    #[inline]
    fn record_top_level_key(&mut self, path: Option<V::Path>, key: &str) -> Option<V::Path> {
        self.envelope.has_payload_type |= key == "payloadType";
        let Some(index) = REPEATED_KEYS.iter().position(|repeated_key| *repeated_key == key) else { return path };
        self.envelope.repeated_keys[index] = true;
        path.filter(|_| !self.skipped_keys[index])
    }
}

/// The progress of matching a sequence of keys against one dotted path: the number of matched bytes, counting a dot
/// after each key. A query copies one for each condition at every key, so a mismatch is a reserved value, not a tag.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PathMatchState(u16);

impl PathMatchState {
    pub const ROOT: Self = Self(0);
    const MISMATCH: Self = Self(u16::MAX);

    /// Returns the state after one more `key`.
    #[inline]
    pub fn enter_key(self, dotted_path: &str, key: &str) -> Self {
        let unmatched = dotted_path.as_bytes().get(self.0.into()..);
        match unmatched.and_then(|unmatched| unmatched.strip_prefix(key.as_bytes())) {
            Some(rest @ ([] | [b'.', ..])) => {
                (dotted_path.len() - rest.len() + 1).try_into().map_or(Self::MISMATCH, Self)
            }
            _ => Self::MISMATCH,
        }
    }

    /// Returns true if the keys so far are the whole of `dotted_path`.
    #[inline]
    pub fn is_full_match(self, dotted_path: &str) -> bool {
        usize::from(self.0) == dotted_path.len() + 1 && self != Self::MISMATCH
    }
}

/// Returns the scalars at `dotted_path` in the receipt `body`.
pub fn get_values_at_path(body: &[u8], dotted_path: &str) -> Vec<Scalar<'static>> {
    let mut collector = ValueCollector { dotted_path, values: Vec::new() };
    visit_fields(body, PathMatchState::ROOT, &mut collector);
    collector.values
}

struct ValueCollector<'a> {
    dotted_path: &'a str,
    values: Vec<Scalar<'static>>,
}

impl Visitor for ValueCollector<'_> {
    type Path = PathMatchState;

    fn enter_key(&mut self, state: PathMatchState, key: &str) -> PathMatchState {
        state.enter_key(self.dotted_path, key)
    }

    fn visit_scalar(&mut self, state: PathMatchState, value: &Scalar) {
        if state.is_full_match(self.dotted_path) {
            self.values.push(Scalar { text: value.text.to_string().into(), is_number: value.is_number });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_texts(body: &str, dotted_path: &str) -> Vec<String> {
        get_values_at_path(body.as_bytes(), dotted_path).into_iter().map(|value| value.text.into()).collect()
    }

    #[test]
    fn paths_ignore_arrays_and_match_dotted_keys() {
        let body = r#"{"a":[{"b":1.0},{"b":["x",null]}],"a.b":true,"ab":2}"#;
        assert_eq!(get_texts(body, "a.b"), ["1", "x", "null", "true"]);
        assert!(get_texts(body, "a").is_empty());
    }

    #[test]
    fn envelope_payload_is_visible_under_payload_and_once_at_the_top_level() {
        let payload = text::encode_base64(r#"{"actor":"ci","outcome":"allow"}"#);
        let envelope = format!(r#"{{"payloadType":"t","payload":"{payload}","outcome":"allow"}}"#);
        assert_eq!(get_texts(&envelope, "payload.actor"), ["ci"]);
        assert_eq!(get_texts(&envelope, "actor"), ["ci"]);
        assert_eq!(get_texts(&envelope, "outcome"), ["allow"]);
        assert!(get_texts(&envelope, "payload").is_empty());
        assert_eq!(get_texts(&format!(r#"{{"payload":"{payload}"}}"#), "payload"), [payload]);
    }
}
