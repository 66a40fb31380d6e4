//! A strict JSON tokenizer that borrows from its input. Receipt ids and queries are both built on it.

use std::{borrow::Cow, fmt};

/// Why a text is not an acceptable receipt, and where.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct JsonError {
    /// The byte offset of the error in the input.
    pub offset: usize,
    /// The violated rule.
    pub cause: JsonErrorCause,
}

impl JsonError {
    /// Returns the number of lines of `input` that end before the error.
    pub fn count_preceding_lines(&self, input: &[u8]) -> u64 {
        let preceding = &input[..self.offset.min(input.len())];
        memchr::memchr_iter(b'\n', preceding).count() as u64
    }
}

/// A rule of JSON syntax or of receipts.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JsonErrorCause {
    /// The input is not UTF-8.
    #[error("the text is not UTF-8; save it as UTF-8")]
    NotUtf8,
    /// The input has this character where the grammar requires something else.
    #[error("expected {0}, found {1:?}")]
    UnexpectedCharacter(Expected, char),
    /// The input ends where the grammar requires more.
    #[error("expected {0}, but the text ends")]
    UnexpectedEnd(Expected),
    /// A string has an invalid escape sequence or an unpaired surrogate.
    #[error("a string has an invalid escape, or half of a surrogate pair")]
    InvalidEscape,
    /// A string contains an unescaped control character.
    #[error("a string holds a raw line break or control character")]
    ControlCharacter,
    /// The input ends inside a string.
    #[error("a string is not closed")]
    UnclosedString,
    /// An object has this key twice. At most 60 characters of the key are kept.
    #[error("the key {0:?} appears twice in one object; keep one")]
    DuplicateKey(Box<str>),
    /// The nesting exceeds [`MAX_DEPTH`](crate::receipt::MAX_DEPTH).
    #[error("the receipt is nested more than 64 levels deep")]
    TooDeep,
    /// The receipt has this many bytes, which exceeds [`MAX_BYTES`](crate::receipt::MAX_BYTES).
    #[error("the receipt is over 1 MiB ({0} bytes); log a digest of large content instead")]
    TooLarge(usize),
    /// The top-level value is not an object.
    #[error("a receipt must be a JSON object, in braces")]
    NotAnObject,
    /// A decision has no top-level `outcome`.
    #[error("a decision must have an \"outcome\" key")]
    MissingOutcome,
}

/// What the grammar requires at the offset of a syntax error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expected {
    /// Any value.
    Value,
    /// An object key.
    Key,
    /// The colon after a key.
    Colon,
    /// A digit of a number.
    Digit,
    /// A comma or the end of the array.
    CommaOrArrayEnd,
    /// A comma or the end of the object.
    CommaOrObjectEnd,
    /// The end of the input.
    EndOfInput,
}

impl fmt::Display for Expected {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Value => "a value",
            Self::Key => "a key in double quotes",
            Self::Colon => "':'",
            Self::Digit => "a digit",
            Self::CommaOrArrayEnd => "',' or ']'",
            Self::CommaOrObjectEnd => "',' or '}'",
            Self::EndOfInput => "nothing after the object",
        })
    }
}

/// The text between a string's quotes, with its escape sequences undecoded.
#[derive(Debug, Clone, Copy)]
pub struct RawString<'a> {
    /// The text as it appears in the input.
    pub text: &'a str,
    /// Whether `text` contains a backslash.
    pub has_escapes: bool,
}

/// The start of a value: a whole scalar, or the opening bracket of a container.
#[derive(Debug, Clone, Copy)]
pub enum Token<'a> {
    /// `{`. Continue with [`Cursor::next_key`].
    Object,
    /// `[`. Continue with [`Cursor::next_element`].
    Array,
    /// A string.
    String(RawString<'a>),
    /// A number, as it appears in the input.
    Number(&'a str),
    /// `true`, `false` or `null`.
    Literal(&'a str),
}

/// A pull parser over one JSON text. The caller tracks the nesting.
#[derive(Debug, Clone)]
pub struct Cursor<'a> {
    text: &'a str,
    offset: usize,
    /// Whether the last token opened a container, so that no comma precedes the next item.
    is_at_first_item: bool,
}

impl<'a> Cursor<'a> {
    /// Creates a cursor at the start of `bytes`, which must be UTF-8.
    pub fn new(bytes: &'a [u8]) -> Result<Self, JsonError> {
        match str::from_utf8(bytes) {
            Ok(text) => Ok(Self { text, offset: 0, is_at_first_item: false }),
            Err(error) => Err(JsonError { offset: error.valid_up_to(), cause: JsonErrorCause::NotUtf8 }),
        }
    }

    /// The number of bytes consumed.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Creates an error at the current offset.
    #[cold]
    pub fn error_at_offset(&self, cause: JsonErrorCause) -> JsonError {
        JsonError { offset: self.offset, cause }
    }

    /// Reads the start of the next value.
    #[inline]
    pub fn next_value(&mut self) -> Result<Token<'a>, JsonError> {
        match self.skip_whitespace() {
            Some(b'"') => self.read_string().map(Token::String),
            Some(bracket @ (b'{' | b'[')) => {
                self.offset += 1;
                self.is_at_first_item = true;
                Ok(if bracket == b'{' { Token::Object } else { Token::Array })
            }
            Some(b'-' | b'0'..=b'9') => self.read_number().map(Token::Number),
            _ => self.read_literal().map(Token::Literal),
        }
    }

    /// Advances to the next element of the current array. Returns false, and consumes the `]`, if there is none.
    #[inline]
    pub fn next_element(&mut self) -> Result<bool, JsonError> {
        self.advance_to_item(b']', Expected::CommaOrArrayEnd)
    }

    /// Reads the next key of the current object, and its colon. Returns `None`, and consumes the `}`, if there is none.
    #[inline]
    pub fn next_key(&mut self) -> Result<Option<RawString<'a>>, JsonError> {
        if !self.advance_to_item(b'}', Expected::CommaOrObjectEnd)? {
            return Ok(None);
        }
        if self.skip_whitespace() != Some(b'"') {
            return Err(self.build_syntax_error(Expected::Key));
        }
        let key = self.read_string()?;
        self.skip_whitespace();
        if !self.consume_if(|byte| byte == b':') {
            return Err(self.build_syntax_error(Expected::Colon));
        }
        Ok(Some(key))
    }

    /// Checks that only whitespace remains.
    pub fn finish(&mut self) -> Result<(), JsonError> {
        match self.skip_whitespace() {
            None => Ok(()),
            Some(_) => Err(self.build_syntax_error(Expected::EndOfInput)),
        }
    }

    /// Decodes the escape sequences of `string`. It allocates only if there are any.
    #[inline]
    pub fn decode_string(&self, string: RawString<'a>) -> Result<Cow<'a, str>, JsonError> {
        if !string.has_escapes {
            return Ok(string.text.into());
        }
        serde_json::from_str::<String>(&["\"", string.text, "\""].concat())
            .map(Cow::Owned)
            .map_err(|_| self.error_at_offset(JsonErrorCause::InvalidEscape))
    }

    #[cold]
    fn build_syntax_error(&self, expected: Expected) -> JsonError {
        let found = self.text.get(self.offset..).and_then(|rest| rest.chars().next());
        self.error_at_offset(match found {
            Some(character) => JsonErrorCause::UnexpectedCharacter(expected, character),
            None => JsonErrorCause::UnexpectedEnd(expected),
        })
    }

    #[inline]
    fn peek_byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.offset).copied()
    }

    /// Skips whitespace, and returns the following byte without consuming it.
    #[inline]
    fn skip_whitespace(&mut self) -> Option<u8> {
        loop {
            match self.peek_byte() {
                Some(b' ' | b'\t' | b'\n' | b'\r') => self.offset += 1,
                other => return other,
            }
        }
    }

    /// Consumes the next byte if it satisfies `predicate`, and returns whether it did.
    #[inline]
    fn consume_if(&mut self, predicate: impl Fn(u8) -> bool) -> bool {
        let is_match = self.peek_byte().is_some_and(predicate);
        self.offset += usize::from(is_match);
        is_match
    }

    /// Consumes the comma before a container's next item and returns true, or consumes `closing_bracket` and returns
    /// false.
    #[inline]
    fn advance_to_item(&mut self, closing_bracket: u8, expected: Expected) -> Result<bool, JsonError> {
        self.skip_whitespace();
        let is_first_item = std::mem::take(&mut self.is_at_first_item);
        if self.consume_if(|byte| byte == closing_bracket) {
            return Ok(false);
        }
        if is_first_item || self.consume_if(|byte| byte == b',') {
            return Ok(true);
        }
        Err(self.build_syntax_error(expected))
    }

    #[inline]
    fn read_literal(&mut self) -> Result<&'a str, JsonError> {
        let rest = &self.text[self.offset..];
        let Some(literal) = ["true", "false", "null"].into_iter().find(|literal| rest.starts_with(literal)) else {
            return Err(self.build_syntax_error(Expected::Value));
        };
        self.offset += literal.len();
        Ok(literal)
    }

    /// Reads the string whose opening quote is the next byte.
    #[inline]
    fn read_string(&mut self) -> Result<RawString<'a>, JsonError> {
        let bytes = self.text.as_bytes();
        let start = self.offset + 1;
        let mut has_escapes = false;
        self.offset = start;
        loop {
            self.offset += count_unescaped_bytes(bytes.get(self.offset..).unwrap_or_default());
            match self.peek_byte() {
                Some(b'"') => break,
                Some(b'\\') => {
                    self.offset += 2;
                    has_escapes = true;
                }
                Some(_) => return Err(self.error_at_offset(JsonErrorCause::ControlCharacter)),
                None => return Err(self.error_at_offset(JsonErrorCause::UnclosedString)),
            }
        }
        self.offset += 1;
        Ok(RawString { text: &self.text[start..self.offset - 1], has_escapes })
    }

    fn read_number(&mut self) -> Result<&'a str, JsonError> {
        let start = self.offset;
        self.consume_if(|byte| byte == b'-');
        if !self.consume_if(|byte| byte == b'0') {
            self.consume_digits()?;
        }
        if self.consume_if(|byte| byte == b'.') {
            self.consume_digits()?;
        }
        if self.consume_if(|byte| byte == b'e' || byte == b'E') {
            self.consume_if(|byte| byte == b'+' || byte == b'-');
            self.consume_digits()?;
        }
        Ok(&self.text[start..self.offset])
    }

    /// Consumes one or more digits.
    fn consume_digits(&mut self) -> Result<(), JsonError> {
        let start = self.offset;
        while self.consume_if(|byte| byte.is_ascii_digit()) {}
        if self.offset == start {
            return Err(self.build_syntax_error(Expected::Digit));
        }
        Ok(())
    }
}

/// Returns the number of bytes before the first quote, backslash or control character. It tests eight bytes at a time.
#[inline]
pub fn count_unescaped_bytes(bytes: &[u8]) -> usize {
    /// 0x01 in every byte.
    const ONES: u64 = u64::MAX / 255;
    // Sets the high bit of each byte of `word` that is below `limit`. A borrow can also set it in higher bytes, so
    // only the lowest set bit is reliable.
    let mark_below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word & (ONES << 7);
    let mark_equal = |word: u64, byte: u8| mark_below(word ^ (ONES * u64::from(byte)), 1);

    let (words, remainder) = bytes.as_chunks();
    for (word_index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let marks = mark_below(word, b' ') | mark_equal(word, b'"') | mark_equal(word, b'\\');
        if marks != 0 {
            return word_index * 8 + marks.trailing_zeros() as usize / 8;
        }
    }
    words.len() * 8 + remainder.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..b' ')).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn count_unescaped_bytes_stops_at_each_special_byte_at_each_offset() {
        for byte in 0..=u8::MAX {
            let is_special = byte < b' ' || byte == b'"' || byte == b'\\';
            for offset in 0..19 {
                let mut bytes = [b'a'; 19];
                bytes[offset] = byte;
                assert_eq!(count_unescaped_bytes(&bytes), if is_special { offset } else { bytes.len() });
            }
        }
    }
}
